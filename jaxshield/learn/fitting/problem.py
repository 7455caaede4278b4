"""A fit's network and data, checked against each other: what can be counted, and what cannot."""

from functools import cached_property

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.types import NO_EVIDENCE, Rows
from jaxshield.errors import ImpossibleEvidence, spelled
from jaxshield.inference.conflicts import counted_rows, impossible_error
from jaxshield.learn.fitting.counts import count, countable
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.losses import (
    Likelihood,
    Loss,
    SquaredError,
    UserLoss,
    log_mass_of,
    run_query,
)
from jaxshield.learn.fitting.optimisers.em import Derive
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.learn.fitting.settings import Settings
from jaxshield.lowering.gradients import ByCase, grouped, with_fixed_shields
from jaxshield.lowering.graphs import lower_apart
from jaxshield.model.expansion import COMPACT
from jaxshield.model.network import Network
from jaxshield.model.structure import reach
from jaxshield.shielding.groups.membership import dependencies_of, groups_of
from jaxshield.tracing import concrete


class FitProblem:
    """The parameters of a fit with its data, and what can be worked out before any iteration.

    It sorts the nodes into those that counting fits, those that need iterations and those that the
    data says nothing about, and builds the E-step or the loss for the second kind. Rows that no
    values of the parameters make possible are refused, or left out if `drop` is set.

    In a set of nodes, None stands for the weights of the constraints.

    Attributes:
        coupled: the nodes whose tables enter a normaliser, such as a shield or P(findings).
            Counting and EM would be biased for them.
        dropped: the positions of the impossible rows that were left out.
    """

    ROWS = "rows"  # What messages call the rows of the data.

    def __init__(self, parameters: Parameters, data: Data, drop: bool, options: Options) -> None:
        self.parameters, self.data, self.options = parameters, data, options
        self.net = parameters.net
        self.dropped: tuple[int, ...] = ()
        self._find_normalisers()
        if self._may_be_impossible():
            self._check_rows(drop)

    def _find_normalisers(self) -> None:
        """Set `coupled`."""
        net = self.net
        self._dependencies = dependencies_of(net)
        self._normalising = list(net.variables.select(net.findings))
        if net.unsatisfiable == "exclude":
            self._normalising += [group.members[0] for group in groups_of(net)]
        self.coupled = grouped(net) | reach(self._normalising, self._dependencies)

    @cached_property
    def complete(self) -> set[int]:
        """The nodes that counting fits: not coupled, and always observed with their parents."""
        return countable(self.net, self.data.complete) - self.coupled

    @cached_property
    def counts(self) -> np.ndarray:
        """The counts of the `complete` nodes, as a vector like the parameters."""
        return count(self.parameters, self.data, self.complete)

    def rough_counts(self) -> np.ndarray:
        """A stand-in for the expected counts, to scale the steps of a gradient fit.

        Tables whose axes are always observed are counted. Each row of any other table is taken to
        have all the cases behind it.
        """
        parameters, nodes = self.parameters, countable(self.net, self.data.complete)
        rest = parameters.mask({None, *range(len(self.net))} - nodes) * parameters.given
        return count(parameters, self.data, nodes) + rest * self.data.weighted.weighting.sum()

    @property
    def all_complete(self) -> bool:
        return len(self.complete) == len(self.net) and not self.data.rows.soft

    @cached_property
    def informed(self) -> set[int | None]:
        """The nodes whose tables the likelihood of the rows depends on."""
        return {None, *reach([*self.data.seen, *self._normalising], self._dependencies)}

    def needs_iteration(self, by_counts: bool) -> set[int | None]:
        """The nodes that the data informs, without the `complete` ones if those are counted."""
        return self.informed - self.complete if by_counts else self.informed

    def names_to_fit(self, nodes: set[int | None]) -> list[str]:
        """For messages: the names of those among some nodes that have a free entry."""
        found = self.parameters.moving & nodes
        names = [self.net.names[node] for node in sorted(n for n in found if n is not None)]
        return names + ["the weights of a constraint"] * (None in found)

    def fix_closed_form(self, by_counts: bool) -> np.ndarray:
        """Fix the tables that need no iteration at their best values. Returns a mask of them.

        A row becomes its pseudo-counts, plus its counts if `by_counts`, normalised. A row with
        neither stays as it was given.
        """
        parameters = self.parameters
        closed_form = parameters.free & ~parameters.mask(self.needs_iteration(by_counts))
        weights = parameters.prior + (self.counts if by_counts else 0)
        values = parameters.normalised(weights, parameters.given)
        parameters.fix(parameters.sums(closed_form * 1.0) > 0, values)
        return closed_form

    @property
    def cases(self) -> Data:
        """The data with a column for each node that it shows, to count starting tables from."""
        return self.data

    def expectation(self, values: np.ndarray, options: Options) -> tuple[Derive, Rows, float]:
        """What `EMStep` needs to start from `values`: its `derive`, `rows` and `log_total`."""
        net, rows = self.parameters.network(values), self.data.distinct
        lowered = lower_apart(net, rows, range(len(net)), options)
        if (leaves := lowered.leaves) is None:
            derive = with_fixed_shields(net, lowered.graph, options)
        else:
            derive = ByCase(net, leaves, with_fixed_shields(leaves.rest, lowered.graph, options))
        # EM only moves tables that shields, and the mass without evidence, do not depend on.
        log_total = 0.0 if lowered.normalised else float(log_mass_of(net, options))
        return derive, rows._replace(soft=rows.soft + lowered.row_factors), log_total

    def loss(self, values: np.ndarray, settings: Settings, options: Options) -> Loss:
        """What a gradient fit from `values` minimises."""
        if callable(settings.loss):
            return UserLoss(self.parameters, settings.loss, options)
        kind = SquaredError if settings.loss == "squared" else Likelihood
        targets, known = settings.targets, self.data.complete.difference(settings.targets)
        rows, counts = self.data.rows, self.rough_counts
        return kind(self.parameters, values, rows, options, targets, known, counts)

    def log_evidence(self, net: Network, rows: Rows) -> np.ndarray:
        """ln P(row | findings) for each row, which is -inf for an impossible one."""
        return concrete(run_query(net, rows, (), self.options).log_mass)

    def log_likelihood(self, values: np.ndarray) -> float:
        if self.all_complete:
            with np.errstate(divide="ignore"):
                return float((np.log(values[self.counts > 0]) * self.counts[self.counts > 0]).sum())
        rows = self.data.distinct
        logs = self.log_evidence(self.parameters.network(values), rows)
        return float((logs * rows.weighting).sum())

    def unseen(self, empty: np.ndarray) -> dict[str, np.ndarray]:
        """For each table with an entry in the mask `empty`, a mask of such rows: (*parents)."""
        net = self.net
        return {
            net.names[node]: np.any(self.parameters.view(empty, blocks[0]), axis=-1)
            for node, blocks in enumerate(self.parameters.of_node)
            if not isinstance(net.tables[node], COMPACT) and empty[blocks[0].span].any()
        }

    def _may_be_impossible(self) -> bool:
        """A cheap test that can rule out impossible rows without a query."""
        net, parameters = self.net, self.parameters
        zeros = (parameters.given == 0) & ~parameters.free
        if self.all_complete:
            return bool(self.counts[zeros].any())
        return bool(net.constraints or net.findings or self.data.rows.soft or zeros.any())

    def _check_rows(self, drop: bool) -> None:
        """Refuse or drop the rows that have probability 0 even with every free entry above 0."""
        parameters, data = self.parameters, self.data
        given = parameters.given
        net = parameters.network(parameters.normalised(given + 0.01 * (given == 0), given))
        self._check_model(net)
        bad = self.log_evidence(net, data.rows) == -np.inf
        if not bad.any():
            return
        self.dropped = tuple(data.positions[bad].tolist())
        if not drop:
            remedy = f'Correct the {self.ROWS}, or pass impossible="drop" to leave them out.'
            raise self._impossible_error(net, int(bad.argmax()), remedy)
        self.data = data.without(bad)
        for derived in "complete", "counts":  # These were cached for the old rows.
            self.__dict__.pop(derived, None)

    def _check_model(self, net: Network) -> None:
        if log_mass_of(net, self.options) == -np.inf:
            cause = (
                "The model itself has probability 0: its findings, constraints and zeros rule out "
                "every state."
            )
            remedy = "Remove or loosen one of them."
            raise impossible_error(net, NO_EVIDENCE, self.options, cause, remedy)

    def _impossible_error(self, net: Network, row: int, remedy: str) -> ImpossibleEvidence:
        cause, first = f"{self._impossible_cause()} Take the first.", self.data.rows.take([row])
        return impossible_error(net, first, self.options, cause, remedy, self.dropped)

    def _impossible_cause(self) -> str:
        net, free = self.net, spelled("keep_zeros=False", "--free-zeros")
        causes = {
            "break a constraint": net.constraints,
            "contradict a finding": net.findings,
            f"meet a zero in a table ({free} lets tables lose theirs)": any(
                not np.all(leaf)
                for leaf, block in zip(self.parameters.leaves, self.parameters.blocks, strict=True)
                if block.node is not None
            ),
        }
        cause = " or ".join(text for text, holds in causes.items() if holds)
        return (
            f"{counted_rows(self.dropped, unit=self.ROWS)} are impossible whatever is fitted: "
            f"they {cause or 'have a likelihood of 0'}."
        )
