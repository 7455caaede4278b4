"""A contraction tree that changes by rotations, (A B) C to (A C) B, under simulated annealing.

A rotation changes one tensor and the cost of two steps, so it is priced from four scopes. Scopes
are Python integers, used as sets of bits. A variable has as many bits as the logarithm of its size,
in some unit, so counting a scope's bits gives the logarithm of its volume.
"""

import copy
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence, Set

import numpy as np

from jaxshield.engine.plan.elimination import Path
from jaxshield.engine.plan.tree import NOTHING, Tree

_LARGE_TENSOR = 2.0**25
"""A step or tensor with more entries is likely to need slicing, so its score rises faster."""
_LARGEST = 1e60  # Volumes stop here, so that scores stay finite.
_ROUNDING = 0.03  # The mean relative error of the variables' sizes, as their bits give them.
_SECONDS_A_SWEEP, _SECONDS_A_MOVE, _SECONDS_A_BIT = 5e-6, 4e-7, 1.5e-10
"""The time of a sweep: a fixed part, one for each move, and one for each move and bit of scope."""


def _bits_by_size(sizes: Sequence[int]) -> tuple[dict[int, int], float]:
    """The number of bits for each size of variable, and the logarithm that one bit stands for.

    The unit is the largest with which the sizes are rounded well enough.
    """
    counts = Counter(size for size in sizes if size > 1)
    logs, weights = np.log([*counts] or [2]), [*counts.values()] or [1]
    units = logs.min() / np.arange(1, 16, 0.125)[:, None]
    errors = np.average(abs(np.rint(logs / units) * units - logs), axis=1, weights=weights)
    unit = units[np.argmax(errors <= max(_ROUNDING, errors.min())), 0].item()
    return {size: max(1, round(math.log(size) / unit)) for size in {*sizes}}, unit


def sweep_seconds(scopes: Sequence[Collection[int]], sizes: Sequence[int]) -> float:
    """The time to try one rotation at each step of a tree with these leaves."""
    present = [sizes[variable] for variable in set[int]().union(*scopes)]
    bits = sum(map(_bits_by_size(present)[0].__getitem__, present))
    return _SECONDS_A_SWEEP + len(scopes) * (_SECONDS_A_MOVE + _SECONDS_A_BIT * bits)


class RotatingTree:
    """The steps of a `Tree` that have two operands. Its nodes keep the numbers of their tensors.

    Args:
        maximised: variables that the tree drops after all sums. No rotation mixes the two stages.
    """

    def __init__(self, tree: Tree, maximised: Set[int]) -> None:
        variables = sorted(set[int]().union(*tree.scopes))
        widths, unit = _bits_by_size([tree.sizes[variable] for variable in variables])
        bits, used = {}, 0
        for variable in variables:
            bits[variable] = ((1 << widths[tree.sizes[variable]]) - 1) << used
            used += widths[tree.sizes[variable]]
        volumes = np.exp(np.minimum(np.arange(used + 1) * unit, math.log(_LARGEST)))
        self._prices: list[float] = (
            volumes * np.maximum(1, volumes / _LARGE_TENSOR) ** 0.5
        ).tolist()
        """What a step or a tensor adds to the score, by the number of its bits."""
        self._maximised = sum(bits[variable] for variable in variables if variable in maximised)
        self._summed = (1 << used) - 1 - self._maximised
        self._scopes = scopes = [sum(map(bits.__getitem__, scope)) for scope in tree.scopes]
        self._leaves = len(scopes) - len(tree.steps)
        self._children = [NOTHING] * 2 * len(scopes)
        """Those of node n are at 2n and 2n + 1."""
        self._costs = [0.0] * len(scopes)
        node = list(range(len(scopes)))
        for left, right, result, _, _ in tree.steps:
            if right == NOTHING:
                node[result] = node[left]
                scopes[node[left]] = scopes[result]
            else:
                self._children[2 * result : 2 * result + 2] = node[left], node[right]
                self._costs[result] = self._prices[(scopes[left] | scopes[right]).bit_count()]
        self._steps = [step.result for step in tree.steps if step.right != NOTHING]
        self._roots = [node[root] for root in tree.roots]

    @property
    def score(self) -> float:
        """What the search lowers: the steps' multiply-adds plus the entries of their results."""
        stored = (self._prices[self._scopes[node].bit_count()] for node in self._steps)
        return sum(self._costs) + sum(stored)

    def annealed(
        self, sweeps: int, hot: float, cold: float, random: np.random.Generator
    ) -> "RotatingTree":
        """A copy after so many tries at each step, while the temperature falls.

        At temperature T, a rotation that makes the score of its two steps r times as high is taken
        with probability r ** (-1 / T). Cheap steps thus move as freely as dear ones.
        """
        other = copy.copy(self)
        other._scopes, other._children = self._scopes[:], self._children[:]
        other._costs = self._costs[:]
        steps = np.array(self._steps, int)
        for temperature in np.geomspace(hot, cold, sweeps).tolist():
            uniform = 1 - random.random((3, len(steps)))
            sides = (uniform[:2] > 0.5).astype(int)
            places, limits = 2 * steps + sides[0], uniform[2] ** -temperature
            other._sweep(zip(places.tolist(), sides[1].tolist(), limits.tolist(), strict=True))
        return other

    def _sweep(self, moves: Iterator[tuple[int, int, float]]) -> None:
        """Try each move, in place.

        A move has the place of (A B) among the children, which of its two children is A, and the
        highest ratio of new score to old at which to rotate.
        """
        children, scopes, costs, price = self._children, self._scopes, self._costs, self._prices
        maximised, summed = self._maximised, self._summed
        mixed = bool(maximised and summed)
        for place, side, limit in moves:
            lower = children[place]
            if not costs[lower]:  # A leaf: try its sibling.
                place ^= 1
                lower = children[place]
                if not costs[lower]:
                    continue
            upper, inner = place >> 1, 2 * lower + side
            b, c = children[inner ^ 1], children[place ^ 1]
            both = scopes[children[inner]] | scopes[c]
            first = price[both.bit_count()]
            limit *= costs[upper] + costs[lower] + price[scopes[lower].bit_count()]
            if first > limit:
                continue
            scope = both & (scopes[b] | scopes[upper])
            if mixed:
                if (scopes[children[inner]] | scopes[b]) & summed and not scopes[lower] & summed:
                    continue  # The sums end at this tensor, and the maxima begin.
                if both & summed:
                    scope |= both & maximised
            second = price[(scope | scopes[b]).bit_count()]
            if first + second + price[scope.bit_count()] <= limit:
                children[inner ^ 1], children[place ^ 1] = c, b
                scopes[lower], costs[lower], costs[upper] = scope, first, second

    def steps(self) -> Path:
        """The contractions, depth first. Each result takes the next free number."""
        visited, pending = [], self._roots[:]
        while pending:
            visited.append(node := pending.pop())
            if self._costs[node]:
                pending += self._children[2 * node : 2 * node + 2]
        path: Path = []
        tensors: dict[int, int] = {}
        for node in reversed(visited):
            children = self._children[2 * node : 2 * node + 2]
            path.append(tuple([tensors[x] for x in children]) if self._costs[node] else (node,))
            # A step with one operand sums what no other tensor has, before any maximum. `Tree`
            # leaves it out if there is nothing to sum.
            if self._maximised and self._summed:
                path.append((self._leaves + len(path) - 1,))
            tensors[node] = self._leaves + len(path) - 1
        return [*path, tuple([tensors[root] for root in self._roots])]
