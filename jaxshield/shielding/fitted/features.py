"""What a wide fit sees of the shield nodes: a few features of each table row that they pick.

f depends on the shield nodes only through the rows that the members read in their tables. Members
with the same shield nodes as parents, the same *parent set*, read the same row: a row is a joint
state of that set. A fit sees each set's row through a few *features*, which are orthonormal
functions of the row, found from how f responds to it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Factor, RowFactors, Scope, Task
from jaxshield.segments import split, starts_of
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.problem import QUIET, Problem, soft_rows
from jaxshield.tracing import concrete

_PROBE_WEIGHT = 1e-14
"""The likelihood that `responses` gives to the rows which a state does not read. It is so small
that no two such rows matter at once, so a row's marginal over it is that row's ratio of f."""
_MOST_FEATURES = 8
"""The most features of one parent set."""


class ParentSets:
    """The distinct sets of shield nodes that are the parents of some member.

    Arrays over rows have those of all the sets end to end.

    Attributes:
        scopes: the shield nodes of each set, sorted.
        of_member: the set of each member that has one.
        heights: the number of rows, or joint states, of each set.
        starts: the first row of each set, and then the number of rows in all.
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
        """The sizes of some shield nodes."""
        return tuple([self.problem.sizes[variable] for variable in scope])

    def union(self, parent_sets: Sequence[int]) -> Scope:
        """The shield nodes of some sets, sorted."""
        return tuple(
            sorted({variable for parent_set in parent_sets for variable in self.scopes[parent_set]})
        )

    def split(self, stacked: np.ndarray) -> list[np.ndarray]:
        """An array over all rows, as one for each set."""
        return split(stacked, self.heights)

    def spread(self, parent_set: int, values: np.ndarray, scope: Scope) -> np.ndarray:
        """Values for one set's rows, shaped to broadcast over a sorted `scope` of shield nodes."""
        nodes = self.scopes[parent_set]
        return values.reshape([self.problem.sizes[v] if v in nodes else 1 for v in scope])

    def rows(self, states: np.ndarray) -> np.ndarray:
        """The row of each set at each of `states`, (sets, states), counted within the set."""
        columns = np.ascontiguousarray(states.T)
        found = [np.ravel_multi_index(tuple(columns[list(s)]), self.shape(s)) for s in self.scopes]
        return np.array(found, np.int32)

    def graph(self, rules: Gadget) -> FactorGraph:
        """The group's graph, with a variable for each set's row in place of the shield nodes.

        Those variables come first. `rules` is a gadget that enforces the constraints.
        """
        problem = self.problem
        shift = len(self.scopes) - problem.inputs
        factors = rules.factors(range(shift, len(problem.sizes) + shift), rules.given + shift)
        for scope, table, _ in problem.tables:
            axes = sorted(range(len(scope)), key=lambda axis: min(scope[axis], problem.inputs))
            variables = tuple([v + shift for v in scope if v >= problem.inputs])
            table = concrete(table).transpose(axes)
            if (parent_set := self.of_member.get(scope[-1])) is not None:
                variables, table = (
                    (parent_set, *variables),
                    table.reshape(-1, *table.shape[-len(variables) :]),
                )
            factors.append(Factor(variables, np.ascontiguousarray(table), True))
        return FactorGraph([*self.heights, *rules.sizes[problem.inputs :]], factors)

    def responses(self, states: np.ndarray) -> np.ndarray:
        """The change in ln f at each state if one set alone read another row: (rows, states).

        One backward pass gives them all, as marginals. A row that makes f zero counts as no change.
        """
        graph, rows = self.graph(self.problem.constraint), self.rows(states)
        alike, soft = defaultdict(list), []
        for parent_set, height in enumerate(self.heights):
            alike[height].append(parent_set)
        for height, members in alike.items():
            weights = np.where(rows[members].T[..., None] == np.arange(height), 1, _PROBE_WEIGHT)
            soft.append(RowFactors(tuple([(parent_set,) for parent_set in members]), weights))
        task = Task("marginals", tuple([(parent_set,) for parent_set in range(len(rows))]))
        ratios = concrete(solve(graph, soft_rows(tuple(soft)), task, QUIET).values) / _PROBE_WEIGHT
        np.put_along_axis(ratios, rows + self.starts[:-1, None], 1, axis=0)
        return np.log(np.where(ratios > 0, ratios, 1))


class Features:
    """For each parent set, the few functions of its row that span its `responses`.

    They are the responses' principal components. Under the prior each has a mean near 0 and a
    variance near 1, and those of one set are uncorrelated. They come in order of their effect on f.

    Args:
        states: drawn from the prior, to estimate how often each row is read.

    Attributes:
        tables: for each set, (its rows, its features).
        parent_set: the set of each feature, (features,).
    """

    def __init__(self, parent_sets: ParentSets, states: np.ndarray, responses: np.ndarray) -> None:
        self.parent_sets, self.tables, self._duals = (
            parent_sets,
            list[np.ndarray](),
            list[np.ndarray](),
        )
        for rows, changes in zip(
            parent_sets.rows(states), parent_sets.split(responses), strict=True
        ):
            shares = 0.95 * np.bincount(rows, minlength=len(changes)) / len(rows) + 0.05 / len(
                changes
            )
            roots = np.sqrt(shares)[:, None]
            basis, effects, _ = np.linalg.svd(
                roots * (changes - shares @ changes), full_matrices=False
            )
            basis = basis[:, effects > max(1e-5 * effects[0], 1e-11)][:, :_MOST_FEATURES]
            self.tables.append(basis / roots)
            self._duals.append(basis * roots)
        self._widths = [table.shape[1] for table in self.tables]
        self.parent_set = np.repeat(np.arange(len(self._widths)), self._widths)
        self._starts = starts_of(self._widths)

    def __len__(self) -> int:
        return len(self.parent_set)

    def column(self, feature: int) -> np.ndarray:
        """A feature's value in each row of its set."""
        parent_set = self.parent_set[feature]
        return self.tables[parent_set][:, feature - self._starts[parent_set]]

    def at(self, states: np.ndarray) -> np.ndarray:
        """The features' values at some states of the shield nodes, (features, states)."""
        pairs = zip(self.tables, self.parent_sets.rows(states), strict=True)
        return np.concatenate([table.T[:, rows] for table, rows in pairs])

    def slopes(self, responses: np.ndarray) -> np.ndarray:
        """The derivatives of ln f by the features, (features, states)."""
        pairs = zip(self._duals, self.parent_sets.split(responses), strict=True)
        return np.concatenate([dual.T @ changes for dual, changes in pairs])

    def by_row(self, weights: np.ndarray) -> list[np.ndarray]:
        """For `weights`, (features, sums), each set's share of the sums: (its rows, sums)."""
        pairs = zip(self.tables, split(weights, self._widths), strict=True)
        return [table @ part for table, part in pairs]
