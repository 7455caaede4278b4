"""Choosing the order in which variables are eliminated, as optimisers for opt_einsum."""

import math
import random
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Set
from heapq import heapify, heappop, heappush

from jaxshield.engine.plan.elimination import Elimination
from jaxshield.errors import Intractable

Neighbours = dict[int, set[int]]

_HUB = 48
"""A variable with more neighbours than this is never a good next choice, so its fill-in is not
counted.
"""
_INFINITE_COST = 1e30
"""Multiply-adds that stand for "no order was found"."""
_SECONDS_PER_VISIT = 6e-7
"""The time to look at one neighbour, by which the search estimates its own time."""
_LONGEST_SEARCH = 4.0
"""Seconds."""
_OUT_OF_REACH, _SEARCH_OUT_OF_REACH = 1e13, 0.4
"""Multiply-adds that restarts seldom bring within reach, and the seconds of search that such a cost
still gets.
"""
_MOST_LINKING = 3e7
"""The most set members to go through in adding fill-in edges, which is a few seconds' work."""
_SWEEP_SECONDS = 0.5
"""The time of `MinFill._sweep`, most of which goes to importing SciPy."""


class MinFill(Elimination):
    """Greedy elimination by fill-in, with as many restarts as the work ahead justifies.

    The search counts its own steps instead of reading a clock, so that plans are reproducible.

    Args:
        worth: the seconds of search that saving one multiply-add is worth.
        last: variables to eliminate after all others.
    """

    def __init__(self, worth: float = 0.0, last: Set[int] = frozenset()) -> None:
        self.worth, self.last = worth, last
        self._visits = self._linking = 0
        self._given_up_at = _INFINITE_COST

    def order(self, scopes: Iterable[Collection[int]], sizes: Mapping[int, int]) -> list[int]:
        """The cheapest elimination order found."""
        graph: Neighbours = defaultdict(set)
        for scope in scopes:
            for variable in scope:
                graph[variable].update(scope)
        for variable, others in graph.items():
            others.discard(variable)
        start = self._remove_simplicial(graph)
        if not graph:
            return start
        best, cost = self._greedy(graph, sizes, 0, _INFINITE_COST)
        for trial in range(1, 3 * len(graph) + 2):
            most = _SEARCH_OUT_OF_REACH if trial > 2 and cost > _OUT_OF_REACH else _LONGEST_SEARCH
            if self._visits * _SECONDS_PER_VISIT >= min(cost * self.worth, most):
                break
            if trial == 2 and cost * self.worth > _SWEEP_SECONDS:
                order, found = self._sweep(graph, sizes, cost)
            elif trial == 1 and cost > _OUT_OF_REACH and len({sizes[v] for v in graph}) == 1:
                continue  # Weighting by size would repeat the first pass.
            elif self._linking < _MOST_LINKING:
                order, found = self._greedy(graph, sizes, trial, cost)
            else:
                continue
            if found < cost:
                best, cost = order, found
        if cost >= _INFINITE_COST:
            least = 10.0 ** int(math.log10(self._given_up_at))
            raise Intractable(f"Exact inference needs over {least:.0e} multiply-adds a case.")
        return start + best

    def _remove_simplicial(self, graph: Neighbours) -> list[int]:
        """Eliminate the variables whose neighbours are all linked already, which is always optimal.

        They are removed from `graph`, and returned in order.
        """
        order, last = [], self.last
        pending = sorted(graph, key=lambda variable: len(graph[variable]))
        for variable in pending:
            others = graph.get(variable)
            if others is None or len(others) > _HUB or (variable in last and not others <= last):
                continue
            for other in others:
                if len(others - graph[other]) > 1:
                    break
            else:
                order.append(variable)
                del graph[variable]
                for other in others:
                    graph[other].remove(variable)
                pending += others
        return order

    def _greedy(
        self, core: Neighbours, sizes: Mapping[int, int], trial: int, bound: float
    ) -> tuple[list[int], float]:
        """One greedy order and its cost. The pass stops as soon as the cost reaches `bound`.

        Even trials count fill-in edges, and odd ones weight them by the sizes of their variables.
        From trial 3 on, the scores get random noise.
        """
        graph, size_of, last = _FillIn(core, sizes, trial % 2 == 1), sizes.__getitem__, self.last
        jitter = random.Random(trial).random if trial > 2 else None
        spread = (0.2, 0.6, 1.5)[trial % 3]

        def score(variable: int) -> tuple[bool, float, float, int]:
            others = graph.neighbours[variable]
            if len(others) > _HUB:
                return variable in last, math.inf, len(others), variable
            self._visits += len(others) + 2
            fill = graph.fill(variable) * (1 + spread * jitter() if jitter else 1)
            return variable in last, fill, math.prod(map(size_of, others)), variable

        scores = {variable: score(variable) for variable in core}
        heap = list(scores.values())
        heapify(heap)
        self._linking += sum(map(len, core.values()))
        order, cost = [], 0.0
        while scores:
            entry = heappop(heap)
            variable = entry[-1]
            if scores.get(variable) is not entry:
                continue
            del scores[variable]
            order.append(variable)
            if (cost := cost + graph.cost(variable)) >= bound:
                return order, max(cost, _INFINITE_COST)
            # Linking many neighbours takes far longer than the count of visits suggests.
            if len(others := graph.neighbours[variable]) > _HUB // 2:
                near = map(graph.neighbours.__getitem__, others)
                self._linking += sum([len(others - linked) * len(linked) for linked in near])
                if len(others) > _HUB and self._linking > _MOST_LINKING and cost > _OUT_OF_REACH:
                    self._given_up_at = min(self._given_up_at, cost)
                    return order, _INFINITE_COST
            for other in graph.eliminate(variable):
                scores[other] = entry = score(other)
                heappush(heap, entry)
        return order, cost

    def _sweep(
        self, core: Neighbours, sizes: Mapping[int, int], bound: float
    ) -> tuple[list[int], float]:
        """The reverse Cuthill-McKee order and its cost. It suits grids and time slices."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        variables = list(core)
        place = {variable: i for i, variable in enumerate(variables)}
        pairs = [(place[a], place[b]) for a in variables for b in core[a]]
        links = csr_array(([1] * len(pairs), tuple(zip(*pairs, strict=True))), [len(core)] * 2)
        order = [variables[i] for i in reverse_cuthill_mckee(links, symmetric_mode=True)]
        order.sort(key=self.last.__contains__)
        graph, cost = _FillIn(core, sizes, False), 0.0
        for variable in order:
            if (cost := cost + graph.cost(variable)) >= bound:
                return order, _INFINITE_COST
            self._visits += len(graph.eliminate(variable))
        return order, cost


class _FillIn:
    """A graph under elimination, which keeps each variable's fill-in up to date.

    The fill-in is the number of pairs of its neighbours that are not linked. If `weighted`, each
    pair counts as the product of its two sizes.
    """

    def __init__(self, core: Neighbours, sizes: Mapping[int, int], weighted: bool) -> None:
        self.neighbours = {variable: set(others) for variable, others in core.items()}
        self._sizes, self._weight = sizes, sizes if weighted else dict.fromkeys(core, 1)
        self._total = (lambda some: sum(map(sizes.__getitem__, some))) if weighted else len
        self._fills: dict[int, int] = {}  # Only those that were asked for: a hub's is costly.

    def cost(self, variable: int) -> float:
        """The joint states of a variable and its neighbours."""
        clique = variable, *self.neighbours[variable]
        return min(math.prod(map(self._sizes.__getitem__, clique)), _INFINITE_COST)

    def fill(self, variable: int) -> int:
        if variable not in self._fills:
            graph, weight, others = self.neighbours, self._weight, self.neighbours[variable]
            missing = [weight[v] * (self._total(others - graph[v]) - weight[v]) for v in others]
            self._fills[variable] = sum(missing) // 2
        return self._fills[variable]

    def eliminate(self, variable: int) -> set[int]:
        """Remove a variable and link its neighbours. Returns those whose score has changed."""
        graph, fills, weight, total = self.neighbours, self._fills, self._weight, self._total
        others = graph.pop(variable)
        changed = set(others)
        for a in others:
            graph[a].remove(variable)
            if a in fills:
                fills[a] -= weight[variable] * total(graph[a] - others)
        for a in others if fills.get(variable) != 0 else ():
            for b in others - graph[a] - {a}:
                changed |= (common := graph[a] & graph[b])
                for other in filter(fills.__contains__, common):
                    fills[other] -= weight[a] * weight[b]
                for end, new in (a, b), (b, a):
                    if end in fills:
                        fills[end] += weight[new] * total(graph[end] - common)
                    graph[end].add(new)
        return changed
