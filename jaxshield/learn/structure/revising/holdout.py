"""What the learners of hidden nodes share: rows that are held out, and the fits on the others."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import (
    EvidenceError,
    ModelError,
    OptionError,
    check_choice,
    check_whole,
    listing,
)
from jaxshield.evidence.cases import Cases
from jaxshield.inference.mass import log_evidence
from jaxshield.inference.sampling.exact import sample
from jaxshield.learn.fitting.fit import concrete_network, fit
from jaxshield.learn.structure.columns import keep_columns, one_row_each, states_of, target_number
from jaxshield.learn.structure.reading.states import LearnerOptions, cases_for
from jaxshield.learn.structure.revising.selection import search_pseudocount
from jaxshield.model.network import Network
from jaxshield.tracing import concrete

TRAININGS = ("likelihood", "backward", "forward", "alternating")

_HELD_OUT = 4  # One row in so many is held out.
_FEWEST_ROWS = 8
_TOLERANCE_A_ROW = 5e-5  # The tolerance of a fit, in nats a row.
_ITERATIONS = 60  # The most iterations of a fit.
_FEWEST_ITERATIONS = 21  # By then EM has made nearly all of its gain.
_WORK = 2e9  # The budget of a fit of all tables: iterations times rows times table entries.
_ALTERNATIONS = 3  # Rounds of forward and then backward training.


class Holdout:
    """A network and its data, split into rows to fit and rows to score.

    `what` names the call in errors. The other arguments are those of `add_hidden`.

    Attributes:
        cases: the columns that have some value. All other nodes are hidden.
        fitted, held: the positions of the rows to fit, and of those that are held out.
        smoothing: the pseudo-count of the fits that are scored, which is never 0.
    """

    def __init__(
        self,
        what: str,
        net: Network,
        data: Any,
        target: str | None,
        training: str,
        pseudocount: float,
        seed: int,
        ignore: Any,
        **reading: Unpack[LearnerOptions],
    ) -> None:
        check_choice("training", training, TRAININGS)
        seed = check_whole("seed", seed)
        self.net = net = concrete_network(net, what)
        if net.constraints or net.findings:
            raise ModelError(
                f"{what} changes the parents of nodes, and with them what a constraint or finding "
                "does. Call it on net.replace(constraints=[], findings={}), add them to the "
                "result, and fit that."
            )
        cases = one_row_each(cases_for(net, data, ignore, **reading), what)
        if len(cases) < _FEWEST_ROWS or cases.codes.max(initial=-1) < 0:
            raise EvidenceError(
                f"{what} judges by held-out rows, so it needs at least {_FEWEST_ROWS} rows with "
                "some values. Give it more data."
            )
        self.target = None if target is None else cases.names[target_number(cases, target)]
        self.cases = keep_columns(cases, np.flatnonzero(cases.codes.max(axis=0) >= 0).tolist())
        self.training, self.pseudocount, self.seed = training, pseudocount, seed
        self.smoothing = search_pseudocount(pseudocount)
        order = np.random.default_rng(seed).permutation(len(cases))
        self.held, self.fitted = np.split(order, [len(order) // _HELD_OUT])

    @cached_property
    def start(self) -> Network:
        """The network, refitted to the rows `fitted`."""
        return self.fit(self.net)

    def affordable(self, net: Network) -> int:
        """The iterations for a fit of all its tables: fewer where they and the data are large."""
        work = len(self.cases) * sum(table.size for table in net.tables)
        return int(np.clip(_WORK / work, _FEWEST_ITERATIONS, _ITERATIONS))

    def is_hidden(self, name: str) -> bool:
        return name not in states_of(self.cases)

    def completed(self) -> Cases:
        """All the rows, with a column for each node: hidden ones are drawn given the row."""
        hidden = list(filter(self.is_hidden, self.net.names))
        if not hidden:
            return self.cases
        drawn = sample(self.start, 1, self.cases, seed=self.seed)
        codes = drawn.codes.reshape(len(self.cases), -1)[:, list(map(drawn.names.index, hidden))]
        names = [*self.cases.names, *hidden]
        return Cases(names, np.hstack([self.cases.codes, codes]), self.net.variables)

    def _pseudocounts(self, net: Network, amount: float) -> dict[str, float]:
        # A hidden node's prior must not grow with its states, which would swamp small data.
        return {
            name: amount * (min(1, 2 / len(states)) if self.is_hidden(name) else 1)
            for name, states in net.variables.items()
        }

    def fit(
        self, net: Network, cases: Cases | None = None, iterations: int = _ITERATIONS
    ) -> Network:
        """The network fitted by likelihood to the rows `fitted`, as closely as a search needs."""
        return fit(
            net,
            _columns_of(net, self.cases if cases is None else cases)[self.fitted],
            pseudocount=self._pseudocounts(net, self.smoothing),
            seed=self.seed,
            max_iterations=iterations,
            tolerance=2 * _TOLERANCE_A_ROW * len(self.fitted),
            progress=False,
        ).network

    def scores(self, net: Network, cases: Cases | None = None) -> np.ndarray:
        """ln P(row) for each held-out row."""
        held = _columns_of(net, self.cases if cases is None else cases)[self.held]
        return concrete(log_evidence(net, held))

    def target_scores(self, net: Network) -> np.ndarray:
        """ln P(target given the rest) for each held-out row."""
        return self.scores(net) - log_evidence(net, self.cases[self.held], ignore=[self.target])

    def _fit_all(self, net: Network, tolerance_a_row: float, **options: Any) -> Network:
        """The network fitted to all the rows, the held-out ones too."""
        return fit(
            net,
            self.cases,
            pseudocount=self._pseudocounts(net, self.pseudocount),
            seed=self.seed,
            tolerance=tolerance_a_row * len(self.cases),
            **options,
        ).network

    def finish(self, net: Network, hidden: Sequence[str], iterations: int = _ITERATIONS) -> Network:
        """The final network: fitted to all the rows by likelihood, and then passed to `train`."""
        return self.train(self._fit_all(net, _TOLERANCE_A_ROW, max_iterations=iterations), hidden)

    def train(self, net: Network, hidden: Sequence[str]) -> Network:
        """Refit the tables of `hidden` and their children by squared error, as `training` asks."""
        if self.training == "likelihood" or not hidden:
            return net
        below = [node.name for node in net.nodes if set(node.parents) & set(hidden)]
        rounds = [self.training]
        if self.training == "alternating":
            rounds = ["forward", "backward"] * _ALTERNATIONS
        for direction in rounds:
            forward = [name for name in below if not self.is_hidden(name)]
            net = self._fit_all(
                net,
                _TOLERANCE_A_ROW / 10,
                loss="squared",
                targets=forward if direction == "forward" else self._above(net, hidden),
                frozen=set(net.names).difference(hidden, below),
                max_iterations=_ITERATIONS // len(rounds),
            )
        return net

    def _above(self, net: Network, hidden: Collection[str]) -> list[str]:
        """What backward training predicts: the target, or else the observed parents of `hidden`."""
        parents = [p for name in hidden for p in net[name].parents if not self.is_hidden(p)]
        if self.target is None and not parents:
            raise OptionError(
                f"training={self.training!r} predicts the parents of {listing(hidden)}, but none "
                'is observed. Name a target, or use training="likelihood".'
            )
        return parents if self.target is None else [self.target]


def _columns_of(net: Network, cases: Cases) -> Cases:
    return keep_columns(cases, [n for n, name in enumerate(cases.names) if name in net])


def clearly_worse(scores: np.ndarray, than: np.ndarray, errors: float) -> bool:
    """Whether the mean of paired scores falls short by more than so many standard errors."""
    differences = scores - than
    return bool(differences.mean() < -errors * differences.std() / np.sqrt(len(differences)))
