"""States of a wide group's shield nodes, drawn from their prior and from its extremes.

f depends on the shield nodes only through the rows that the members read in their tables. Members
with the same shield nodes as parents read the same row, and form a *family*. A fit sees each
family's row through a few *features*: orthonormal functions of the row, found from how f responds.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.solve import explain, solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, RowFactors, Rows, Scope, Task
from jaxshield.errors import ShieldError
from jaxshield.reductions import relative_weights
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import Form, Gadget
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem, log_table
from jaxshield.tracing import concrete

_QUIET = Options(progress=False)
_TRACE = 1e-14
"""The weight of a family's other rows in a probe: too small for two to matter at once."""
_MOST_FEATURES = 8
_EXTREME_EVERY = 4
_MAIN_DIRECTIONS = 8
_MOST_MEASURED, _WORK_TO_MEASURE = 2**20, 2.5e10
"""Up to this many shield states and multiply-adds, an error is measured on all the states."""


def from_prior(
    base: Base, nodes: Sequence[int], length: int, rng: np.random.Generator
) -> np.ndarray:
    """States of some nodes, (length, nodes), by the tables alone: no findings or constraints."""
    structure, needed = base.plain.structure, base.above(nodes)
    drawn: dict[int, np.ndarray] = {}
    for node in filter(needed.__contains__, structure.order):
        below = concrete(base.factors[node].table).cumsum(axis=-1)[..., :-1]
        read = below[tuple([drawn[parent] for parent in structure.parents[node]])]
        drawn[node] = (read <= rng.random((length, 1))).sum(axis=1, dtype=np.int32)
    return np.array([drawn[node] for node in nodes]).T


def log_masses(graph: FactorGraph, states: np.ndarray) -> np.ndarray:
    """ln of a graph's mass for states of its first variables. The engine compiles if that pays."""
    columns = tuple(range(states.shape[1]))
    rows = Rows(columns, states, complete=frozenset(columns))
    return concrete(solve(graph, rows, MASS, _QUIET).log_mass)


def work_of(graph: FactorGraph, inputs: int) -> float:
    """The multiply-adds of a graph's mass for one state of its first variables."""
    one = Rows(tuple(range(inputs)), np.zeros((1, inputs), np.int8))
    return max(explain(graph, one, MASS, UNCOMPILED)[0].work[1], 1)


def graph_of(problem: Problem, gadget: Gadget) -> FactorGraph:
    """The graph whose mass is g, for a state of its first variables."""
    factors = gadget.factors(range(gadget.given), problem.inputs)
    factors += [Factor((v,), np.ones(size)) for v, size in enumerate(problem.shape)]
    sizes = [*problem.shape, *gadget.sizes[gadget.given :]]
    return FactorGraph(sizes, factors, observable=problem.inputs, log_scale=gadget.log_scale)


def on_all_states(problem: Problem, gadget: Gadget) -> np.ndarray | None:
    """ln(f g) wherever f is above 0, if that is quick to find."""
    if problem.volume > _MOST_MEASURED:
        return None
    graph = graph_of(problem, gadget)
    if problem.volume * work_of(graph, problem.inputs) > _WORK_TO_MEASURE:
        return None
    log_g = log_table(graph, NO_EVIDENCE, tuple(range(problem.inputs)))[0]
    return concrete(problem.log_f + log_g)[problem.log_f > -np.inf]


def possible(problem: Problem, log_f: np.ndarray) -> np.ndarray:
    """Which sampled states let the constraints hold. Raises `ShieldError` if none does."""
    if not (found := log_f > -np.inf).any():
        raise ShieldError(
            f"No sampled state of its causes lets {problem} hold, so there is nothing to fit. "
            "Check its bounds against the tables."
        )
    return found


def assessed(
    form: Form,
    log_f: np.ndarray,
    logs: np.ndarray,
    typical: np.ndarray,
    everywhere: np.ndarray | None = None,
) -> Form:
    """`form` with the error that fresh states show.

    Args:
        logs: ln(f g) at those states.
        typical: which of them are from the prior.
        everywhere: ln(f g) at all states, if they are few enough. The error is then theirs.
    """
    where = f"estimated on {len(logs)} fresh samples" if everywhere is None else "from all states"
    note = f"{form.note}; error {where}"
    if typical.any():
        left, before = (_variation(x[typical]) for x in (logs, log_f))
        note += f", {error_of(logs[typical]):.1e} on draws from the prior"
        note += f"; total variation {left:.1e} (conditioned: {before:.1e})"
    error = error_of(logs if everywhere is None else everywhere)
    return form._replace(error=error, certified=False, note=note)


def error_of(logs: np.ndarray) -> float:
    """max(f g) / min(f g) - 1, from ln(f g)."""
    return math.expm1(np.ptp(logs)) if logs.min() > logs.max() - 700 else math.inf


def _variation(log_weights: np.ndarray) -> float:
    """The total variation between a distribution and the same reweighted, from its samples."""
    weights, _ = relative_weights(log_weights)
    return float(np.abs(weights / weights.mean() - 1).mean() / 2)


class Families:
    """The sets of shield nodes that are the parents of some member. Their rows are stacked.

    Attributes:
        scopes: the shield nodes of each family, sorted.
        of_member: the family of each member that has one.
        starts: the first row of each family, and then the number of rows.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, numbers = problem, dict[Scope, int]()
        self.of_member: dict[int, int] = {}
        for table in problem.tables:
            if scope := tuple(sorted(v for v in table.scope if v < problem.inputs)):
                self.of_member[table.scope[-1]] = numbers.setdefault(scope, len(numbers))
        self.scopes = list(numbers)
        self.heights = [math.prod(self.shape(scope)) for scope in self.scopes]
        self.starts = np.cumsum([0, *self.heights])

    def shape(self, scope: Scope) -> Scope:
        return tuple([self.problem.sizes[variable] for variable in scope])

    def union(self, families: Sequence[int]) -> Scope:
        return tuple(sorted({variable for family in families for variable in self.scopes[family]}))

    def split(self, stacked: np.ndarray) -> list[np.ndarray]:
        return np.split(stacked, self.starts[1:-1])

    def spread(self, family: int, values: np.ndarray, scope: Scope) -> np.ndarray:
        """Values for a family's rows, with an axis for each shield node in the sorted `scope`."""
        own = self.scopes[family]
        return values.reshape([self.problem.sizes[v] if v in own else 1 for v in scope])

    def rows(self, states: np.ndarray) -> np.ndarray:
        """The row that each family reads, (families, states), counted within the family."""
        columns = np.ascontiguousarray(states.T)
        found = [np.ravel_multi_index(tuple(columns[list(s)]), self.shape(s)) for s in self.scopes]
        return np.array(found, np.int32)

    def graph(self, rules: Gadget) -> FactorGraph:
        """The group with a variable for each family's row, first, in place of the shield nodes."""
        problem = self.problem
        shift = len(self.scopes) - problem.inputs
        factors = rules.factors(range(shift, len(problem.sizes) + shift), rules.given + shift)
        for scope, table, _ in problem.tables:
            axes = sorted(range(len(scope)), key=lambda axis: min(scope[axis], problem.inputs))
            own = tuple([v + shift for v in scope if v >= problem.inputs])
            table = concrete(table).transpose(axes)
            if (family := self.of_member.get(scope[-1])) is not None:
                own, table = (family, *own), table.reshape(-1, *table.shape[-len(own) :])
            factors.append(Factor(own, np.ascontiguousarray(table), True))
        return FactorGraph([*self.heights, *rules.sizes[problem.inputs :]], factors)

    def responses(self, states: np.ndarray) -> np.ndarray:
        """The change in ln f if one family alone read another row: (rows, states).

        One backward pass gives them all, as marginals. A row that makes f zero counts as no change.
        """
        graph, rows = self.graph(self.problem.constraint), self.rows(states)
        alike, soft = defaultdict(list), []
        for family, height in enumerate(self.heights):
            alike[height].append(family)
        for height, members in alike.items():
            weights = np.where(rows[members].T[..., None] == np.arange(height), 1, _TRACE)
            soft.append(RowFactors(tuple([(family,) for family in members]), weights))
        task = Task("marginals", tuple([(family,) for family in range(len(rows))]))
        cases = Rows((), np.zeros((len(states), 0), np.int8), tuple(soft))
        ratios = concrete(solve(graph, cases, task, _QUIET).values) / _TRACE
        np.put_along_axis(ratios, rows + self.starts[:-1, None], 1, axis=0)
        return np.log(np.where(ratios > 0, ratios, 1))


class Features:
    """For each family, the few functions of its row that span its `responses`.

    Under the prior each has a mean near 0 and a variance near 1, and those of one family are
    uncorrelated. They come in order of their effect on f.

    Attributes:
        tables: for each family, (its rows, its features).
        family: the family of each feature.
    """

    def __init__(self, families: Families, states: np.ndarray, responses: np.ndarray) -> None:
        self.families, self.tables, self._duals = families, list[np.ndarray](), list[np.ndarray]()
        for rows, own in zip(families.rows(states), families.split(responses), strict=True):
            shares = 0.95 * np.bincount(rows, minlength=len(own)) / len(rows) + 0.05 / len(own)
            roots = np.sqrt(shares)[:, None]
            basis, effects, _ = np.linalg.svd(roots * (own - shares @ own), full_matrices=False)
            basis = basis[:, effects > max(1e-5 * effects[0], 1e-11)][:, :_MOST_FEATURES]
            self.tables.append(basis / roots)
            self._duals.append(basis * roots)
        widths = [table.shape[1] for table in self.tables]
        self.family, self._starts = (
            np.repeat(np.arange(len(widths)), widths),
            np.cumsum([0, *widths]),
        )

    def __len__(self) -> int:
        return len(self.family)

    def column(self, feature: int) -> np.ndarray:
        """A feature's value in each row of its family."""
        family = self.family[feature]
        return self.tables[family][:, feature - self._starts[family]]

    def at(self, states: np.ndarray) -> np.ndarray:
        """(features, states)."""
        pairs = zip(self.tables, self.families.rows(states), strict=True)
        return np.concatenate([table.T[:, rows] for table, rows in pairs])

    def slopes(self, responses: np.ndarray) -> np.ndarray:
        """The derivatives of ln f by the features, (features, states)."""
        pairs = zip(self._duals, self.families.split(responses), strict=True)
        return np.concatenate([dual.T @ own for dual, own in pairs])

    def by_row(self, weights: np.ndarray) -> list[np.ndarray]:
        """Weighted sums of the features, (features, sums), as (rows, sums) for each family."""
        pairs = zip(self.tables, np.split(weights, self._starts[1:-1]), strict=True)
        return [table @ own for table, own in pairs]


class Draw(NamedTuple):
    """Shield states where f is above 0."""

    states: np.ndarray
    """(states, shield nodes)."""
    log_f: np.ndarray
    pushed: np.ndarray
    """The share of the shield nodes that were set to an extreme. 0 for a state from the prior."""

    def joined(self, other: "Draw") -> "Draw":
        return Draw(*map(np.concatenate, zip(self, other, strict=True)))


class Drawer:
    """Draws states. Every fourth is pushed towards an extreme, some of them all the way.

    The extremes are those of ln f, those of the sums of features along which its slope changes
    most, those of random blends of these, and the first and the last states of all nodes.
    """

    def __init__(self, problem: Problem, base: Base, rng: np.random.Generator) -> None:
        self.problem, self._base, self._rng = problem, base, rng
        self._effects = np.zeros((1, problem.inputs, max(problem.shape)))
        self._absent = np.arange(max(problem.shape)) >= np.array(problem.shape)[:, None]

    def prior(self, length: int) -> np.ndarray:
        return from_prior(
            self._base, self.problem.numbers[: self.problem.inputs], length, self._rng
        )

    def aim(self, features: Features, slopes: np.ndarray) -> None:
        """Find the extremes from the `slopes` of ln f at some states."""
        mean, families = slopes.mean(axis=1, keepdims=True), features.families
        basis, spreads, _ = np.linalg.svd(slopes - mean, full_matrices=False)
        main = basis[:, spreads > 0.02 * spreads.max(initial=0)][:, :_MAIN_DIRECTIONS]
        directions = np.hstack([mean / (np.linalg.norm(mean) or 1), main])
        self._effects = np.zeros((directions.shape[1], *self._absent.shape))
        for scope, sums in zip(families.scopes, features.by_row(directions), strict=True):
            table = sums.T.reshape(-1, *families.shape(scope))
            for axis, node in enumerate(scope, 1):
                own = table.swapaxes(1, axis).reshape(len(table), table.shape[axis], -1)
                self._effects[:, node, : own.shape[1]] += own.mean(axis=2)

    def draw(self, length: int, every: int = _EXTREME_EVERY) -> Draw:
        states, pushed, rng = self.prior(length), np.zeros(length), self._rng
        chosen = np.arange(every - 1, length, every)
        ends = self._ends(len(chosen))
        pushed[chosen] = np.minimum(rng.uniform(0, 1.03, len(chosen)), 1)
        pushed[chosen[: 4 + 2 * len(self._effects)]] = 1
        moved = rng.random(ends.shape) < pushed[chosen, None]
        states[chosen] = np.where(moved, ends, states[chosen])
        log_f = log_masses(self.problem.graph, states)
        kept = possible(self.problem, log_f)
        return Draw(states[kept], log_f[kept], pushed[kept])

    def _ends(self, length: int) -> np.ndarray:
        """Extreme states. The first ones, and half of the rest, are not blends."""
        count, rng, shape = len(self._effects), self._rng, np.array(self.problem.shape)
        blends = np.vstack([np.eye(count), -np.eye(count), rng.normal(size=(length // 4, count))])
        ends = [np.zeros_like(shape), shape - 1]
        for blend in blends:
            ends.append(
                np.where(self._absent, -np.inf, np.tensordot(blend, self._effects, 1)).argmax(1)
            )
        plain, places = 2 + 2 * count, np.arange(length)
        blended = (places >= plain) & (rng.random(length) < 0.5)
        return np.array(ends)[
            np.where(blended, rng.integers(len(ends), size=length), places % plain)
        ]
