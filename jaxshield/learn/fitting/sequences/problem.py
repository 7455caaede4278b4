"""Fitting a dynamic network: the tables of its template, to sequences.

The optimisers are those of a `Network`. Only what is counted, and the likelihood, differ.
"""

from collections.abc import Set
from functools import cached_property

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.types import Rows
from jaxshield.errors import ImpossibleEvidence, listing
from jaxshield.inference.sequences.beliefs import sequence_log_evidence
from jaxshield.inference.sequences.query import SequenceQuery
from jaxshield.learn.fitting.counts import count, countable
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.losses import Loss
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.learn.fitting.problem import FitProblem
from jaxshield.learn.fitting.sequences.data import SequenceData, from_rows
from jaxshield.learn.fitting.sequences.gradients import SequenceDerivatives
from jaxshield.learn.fitting.sequences.losses import SequenceLoss, UserSequenceLoss
from jaxshield.learn.fitting.settings import Settings
from jaxshield.lowering.gradients import grouped
from jaxshield.model.network import Network
from jaxshield.model.structure import reach
from jaxshield.shielding.groups.membership import dependencies_of
from jaxshield.tracing import concrete


class SequenceProblem(FitProblem):
    """A `FitProblem` whose `net` is the template of `dynamic`, and whose rows are sequences."""

    ROWS = "sequences"
    data: SequenceData  # pyright: ignore[reportIncompatibleVariableOverride]

    def __init__(
        self, parameters: Parameters, data: SequenceData, drop: bool, options: Options
    ) -> None:
        self.dynamic = data.net
        super().__init__(parameters, data, drop, options)

    def _find_normalisers(self) -> None:
        net = self.dynamic
        self.coupled = grouped(net.transition) | self._at_first(grouped(net.initial))

    def _at_first(self, nodes: Set[int | None]) -> set[int]:
        """The nodes of the template whose tables some nodes use at step 0."""
        return {self.dynamic.initial_sources[node] for node in nodes if node is not None}

    @property
    def _uses(self) -> list[tuple[Data, set[int]]]:
        """The first steps and the later ones, each with the tables that they use."""
        nodes = set(range(len(self.dynamic)))
        return [(self.data.first, self._at_first(nodes)), (self.data.later, nodes)]

    @cached_property
    def complete(self) -> set[int]:
        lacking = [used - countable(self.net, data.complete) for data, used in self._uses]
        return set(range(self.dynamic.table_count)).difference(self.coupled, *lacking)

    @cached_property
    def counts(self) -> np.ndarray:
        first, later = (count(self.parameters, x, used & self.complete) for x, used in self._uses)
        return first + later

    @property
    def all_complete(self) -> bool:
        return len(self.complete) == self.dynamic.table_count and not self.data.rows.soft

    @cached_property
    def informed(self) -> set[int | None]:
        net, data = self.dynamic, self.data
        soft = set().union(*data.rows.soft_scopes)
        # Go up from the observed nodes, first within the later steps. There a root is a copy of a
        # node at the previous step, so it leads to that node at another later step, and at step 0.
        above = [*dependencies_of(net.transition)[: len(net)], *zip(net.carried)]
        seen = {node for node in data.later.seen if node < len(net)} | soft
        later = reach(seen, above) if data.later.rows.length else set()
        carried = {net.carried[node - len(net)] for node in later if node >= len(net)}
        seen = {node for node in data.first.seen if node < len(net)} | soft
        first = reach(seen | carried, dependencies_of(net.initial))
        return {None, *self._at_first(first), *[node for node in later if node < len(net)]}

    @property
    def cases(self) -> Data:
        return self.data.later if self.data.later.rows.length else self.data.first

    def expectation(
        self, values: np.ndarray, options: Options
    ) -> tuple[SequenceDerivatives, Rows, float]:
        net = self.dynamic.with_template(self.parameters.network(values))
        return SequenceDerivatives(net, self.parameters.moving, options), self.data.distinct, 0.0

    def loss(self, values: np.ndarray, settings: Settings, options: Options) -> Loss:
        parameters = self.parameters
        if callable(settings.loss):
            return UserSequenceLoss(self.dynamic, parameters, settings.loss, options)
        derive, rows, _ = self.expectation(values, options)
        counts = values * parameters.gathered(
            concrete(derive(parameters.entries(values), rows).direct)
        )
        return SequenceLoss(derive, parameters, settings, counts)

    def log_evidence(self, net: Network, rows: Rows) -> np.ndarray:
        model = self.dynamic.with_template(net)
        return concrete(sequence_log_evidence(model, from_rows(rows), **vars(self.options)))

    def _check_model(self, net: Network) -> None:
        """Nothing to check: a dynamic network has no findings, so its mass is never 0."""

    def _impossible_error(self, net: Network, row: int, remedy: str) -> ImpossibleEvidence:
        seen, labels = from_rows(self.data.rows.take([row])), self.data.labels
        query = SequenceQuery(self.dynamic.with_template(net), seen, dict(vars(self.options)))
        named = "" if labels is None else f", {listing(labels[list(self.dropped[:1])].tolist())},"
        where = f"The first{named} fails at its step {query.answer('mass').possible[0]}."
        return ImpossibleEvidence(f"{self._impossible_cause()} {where} {remedy}", self.dropped)
