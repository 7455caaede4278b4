"""Counts that overlap, enforced together in one sweep over their variables.

This is dynamic programming along an order of the variables. Its state is the value so far of each
count that is begun and not finished: for a roster, the days that are taken. One transition table
from state to state would have the square of that many entries. So the state is factored: the counts
are kept in *clusters* of a few, each with its own chain of small hidden nodes, and a *step* moves
one or two clusters past a few variables. Steps that are alike share their table.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from jaxshield.engine.types import Factor
from jaxshield.model.sharing import seal
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.room import reserve
from jaxshield.shielding.groups.rules import Tally

_STEP_ENTRIES = 2**13
"""The size that a step's table may always have: its multiply-adds take about as long as starting a
contraction does."""
_SMALL_CLUSTER, _LARGE_CLUSTER = 9, 16
"""The most joint states of a cluster's counts, in a small sweep and in a large one."""
_LARGE_SWEEP = 2**12
"""States of a sweep, from which on fewer and larger steps save time and memory."""
_LARGEST_TIE = 2**18
"""The most entries in the factor of ones with which a query joins all clusters: see
`_Sweep.tie`."""

Values = tuple[tuple[int, ...], ...]
"""For each state of a cluster, the value of each of its counts. A finished count has the value
0."""


class _Change(NamedTuple):
    """What a step does to one count."""

    masks: tuple[bytes | None, ...]
    """For each variable of the step, the states that add 1. None if it is not counted."""
    least: int
    """Below this value, the variables that are left cannot reach the lower bound."""
    most: int
    """The highest value that is kept."""
    capped: bool
    """Values above `most` count as `most`. Otherwise they are forbidden."""
    finished: bool
    """The count has no variables after this step."""


class _StepTables(NamedTuple):
    """The tables of a step, which all steps over like clusters and variables share."""

    after: list[Values]
    """For each cluster, its states after the step."""
    moves: list[np.ndarray]
    """For each cluster, P(state after | state before, variables)."""
    allowed: np.ndarray
    """Over the states before and the variables: 1 where the counts can still hold."""
    product: np.ndarray
    """Of all those tables, with the states after as its last axes."""


class _Run(NamedTuple):
    """Neighbouring variables, and for each step past them the clusters that it moves."""

    variables: list[int]
    steps: list[list[int]]


def counter_states(tally: Tally) -> int:
    """The most values of a count that a sweep must tell apart at one time."""
    n = len(tally.scope)
    return max(1, 1 + min(tally.high if tally.high < n else tally.low, n - tally.low))


def add_sweep(gadget: Gadget, tallies: Sequence[Tally], order: Sequence[int], width: float) -> None:
    """Add helpers that enforce the counts.

    Args:
        order: all the counted variables.
        width: the most states that the sweep has in that order.
    """
    clusters = _clusters(
        tallies, order, _LARGE_CLUSTER if width >= _LARGE_SWEEP else _SMALL_CLUSTER
    )
    sweep, earlier, latest = _Sweep(gadget, tallies, clusters), set[int](), set[int]()
    for variables, steps in _runs(gadget.sizes, tallies, clusters, order, width):
        moving = set[int]().union(*steps)
        # If a cluster moves again, a new round of the clusters starts.
        if moving & earlier or (moving & latest and len(steps) > 1):
            sweep.tie()
            earlier, latest = set[int](), set[int]()
        for step in steps:
            sweep.move(step, variables)
        earlier, latest = earlier | (latest - moving), moving


class _Sweep:
    """A sweep under construction: adds steps to a gadget, and tracks each cluster's latest node."""

    def __init__(self, gadget: Gadget, tallies: Sequence[Tally], clusters: list[list[int]]) -> None:
        self.gadget, self.tallies, self.clusters = gadget, tallies, clusters
        self.left = [
            {variable: mask.tobytes() for variable, mask in zip(t.scope, t.masks, strict=True)}
            for t in tallies
        ]
        """For each count, the masks of the variables that are still to come."""
        self.values: list[Values] = [((0,) * len(cluster),) for cluster in clusters]
        self.nodes: dict[int, int] = {}
        """The latest hidden node of each cluster that has several states."""
        self._tables, self._ones = cache(_tables), cache(_ones)

    def move(self, clusters: list[int], variables: list[int]) -> None:
        """Add the step that moves some clusters past some variables."""
        gadget, nodes = self.gadget, self.nodes
        tables = self._tables(
            tuple([gadget.sizes[variable] for variable in variables]),
            tuple([self.values[cluster] for cluster in clusters]),
            tuple([tuple([self._count(c, variables) for c in self.clusters[b]]) for b in clusters]),
        )
        before, after = [], []
        for cluster, values, move in zip(clusters, tables.after, tables.moves, strict=True):
            previous = [nodes.pop(cluster)] if cluster in nodes else []
            before += previous
            self.values[cluster] = values
            if len(values) > 1:
                nodes[cluster] = gadget.add("count", previous + variables, move)
                after.append(nodes[cluster])
        gadget.observe("constraint", before + variables, tables.allowed)
        gadget.merge(after, tables.product)

    def tie(self) -> None:
        """Join the clusters' latest nodes by a factor of ones, or by one a pair if it is large.

        That changes no answer. It shows a greedy planner, the engine's or that of a tool which
        reads an export, where to cut. Without it they follow each cluster's chain, to far larger
        tensors. Pairs keep an export small, but a plan holds each node until its last pair is done.
        So a query takes the one factor up to a far larger size.
        """
        gadget, nodes = self.gadget, tuple(self.nodes.values())
        size_of, first = gadget.sizes.__getitem__, len(gadget.observed)
        states = math.prod(shape := tuple(map(size_of, nodes)))
        whole = len(nodes) > 1 and states <= _LARGE_SWEEP
        for scope in [nodes] if whole else combinations(nodes, 2):
            gadget.observe("constraint", scope, self._ones(tuple(map(size_of, scope))))
        if len(nodes) > 2 and _LARGE_SWEEP < states <= _LARGEST_TIE:
            run = slice(first, len(gadget.observed))
            gadget.joined.append((run, Factor(nodes, self._ones(shape))))

    def _count(self, count: int, variables: list[int]) -> _Change:
        """What a step past these variables does to a count. They are struck off its `left`."""
        (scope, _, low, high), left = self.tallies[count], self.left[count]
        low *= bool(left)  # A count that finished earlier has been checked, and set to 0.
        masks = tuple([left.pop(variable, None) for variable in variables])
        capped = high >= len(scope)
        return _Change(masks, max(low - len(left), 0), low if capped else high, capped, not left)


def _clusters(tallies: Sequence[Tally], order: Sequence[int], most: int) -> list[list[int]]:
    """The counts in clusters of up to `most` joint states, each open over much the same stretch."""
    position = {variable: place for place, variable in enumerate(order)}
    places = [[position[variable] for variable in tally.scope] for tally in tallies]
    clusters: list[list[int]] = []
    unfilled: list[tuple[list[int], int, int]] = []
    for first, last, count in sorted((min(p), max(p), i) for i, p in enumerate(places)):
        unfilled = [entry for entry in unfilled if entry[2] >= first]
        for cluster, start, stop in unfilled:
            alike = 2 * (min(last, stop) - first) >= max(last, stop) - start
            if alike and _states(tallies, [*cluster, count]) <= most:
                cluster.append(count)
                break
        else:
            clusters.append([count])
            unfilled.append((clusters[-1], first, last))
    return clusters


def _states(tallies: Sequence[Tally], cluster: list[int]) -> int:
    return math.prod([counter_states(tallies[count]) for count in cluster])


def _runs(
    sizes: Sequence[int],
    tallies: Sequence[Tally],
    clusters: list[list[int]],
    order: Sequence[int],
    width: float,
) -> list[_Run]:
    """The steps of a sweep, each with a table small beside its overhead or the sweep's `width`.

    A variable in many clusters takes several steps, and neighbours in the same clusters share one.
    """
    # The most entries of a step past one variable, and of one that several variables share.
    most = max(_STEP_ENTRIES, min(4 * width, 2 * _STEP_ENTRIES), width)
    shared = min(most, 32 * max(width, 16))  # Each row of a table pays for a step's entries.
    squares = [_states(tallies, cluster) ** 2 for cluster in clusters]
    clusters_of: dict[int, dict[int, None]] = {variable: {} for variable in order}
    for number, cluster in enumerate(clusters):
        for count in cluster:
            for variable in tallies[count].scope:
                clusters_of[variable][number] = None

    def parts(variable: int) -> Iterator[tuple[list[int], int]]:
        """The clusters of each step past a variable, with the entries of that step's table."""
        part, entries = [], sizes[variable]
        for cluster in clusters_of[variable]:
            if part and entries * squares[cluster] > most:
                yield part, entries
                part, entries = [], sizes[variable]
            part.append(cluster)
            entries *= squares[cluster]
        yield part, entries

    runs: list[_Run] = []
    latest = math.inf  # The entries of the last step, if it can take more variables.
    for variable in filter(clusters_of.get, order):
        steps, entries = map(list, zip(*parts(variable), strict=True))
        if latest * sizes[variable] <= shared and steps == runs[-1].steps:
            runs[-1].variables.append(variable)
            latest *= sizes[variable]
        else:
            runs.append(_Run([variable], steps))
            latest = entries[0] if len(steps) == 1 else math.inf
    return runs


def _tables(
    shape: tuple[int, ...], before: tuple[Values, ...], changes: tuple[tuple[_Change, ...], ...]
) -> _StepTables:
    """The step of some clusters past variables of this `shape`.

    A cluster with a single state has no axis in the tables.
    """
    after, targets = zip(*map(_advance, [shape] * len(before), before, changes), strict=True)
    starts, ends = [len(values) for values in before], [len(values) for values in after]
    _reserve(2 * math.prod([*starts, *shape, *ends]))
    product, moves = np.zeros((*starts, *shape, *ends)), []
    given = np.indices((*starts, *shape)).reshape(len(starts) + len(shape), -1)
    found = np.array(
        [to[given[cluster], *given[len(starts) :]] for cluster, to in enumerate(targets)]
    )
    product[*np.vstack([given, found])[:, (found >= 0).all(axis=0)]] = 1
    for to, end in zip(targets, ends, strict=True):
        moves.append(seal(np.eye(end)[np.maximum(to if len(to) > 1 else to[0], 0)]))
    parents = [*[n for n in starts if n > 1], *shape]
    allowed = product.reshape(*parents, -1).sum(axis=-1)
    product = product.reshape(*parents, *[n for n in ends if n > 1])
    return _StepTables(list(after), moves, seal(allowed), seal(product))


def _advance(
    shape: tuple[int, ...], before: Values, changes: tuple[_Change, ...]
) -> tuple[Values, np.ndarray]:
    """The transition of one cluster past variables of this `shape`.

    Returns:
        The states that it can reach, and the number of the next one for each state before and each
        state of the variables: (states before, *shape), with -1 where a count fails.
    """
    totals = np.zeros((len(before), *shape, len(changes)), int)
    totals += np.reshape(before, (len(before), *[1] * len(shape), -1))
    possible = np.ones(totals.shape[:-1], bool)
    for count, (masks, least, most, capped, finished) in enumerate(changes):
        total = totals[..., count]
        for axis, mask in enumerate(masks):
            if mask is not None:
                total += np.frombuffer(mask, bool).reshape(-1, *[1] * (len(shape) - 1 - axis))
        possible &= (least <= total) & (capped | (total <= most))
        np.minimum(total, 0 if finished else most, out=total)
    reached, numbers = np.unique(totals[possible], axis=0, return_inverse=True)
    targets = np.full(possible.shape, -1)
    targets[possible] = numbers.ravel()
    return tuple(map(tuple, reached.tolist())) or before[:1], targets


def _ones(shape: tuple[int, ...]) -> np.ndarray:
    _reserve(math.prod(shape))
    return seal(np.ones(shape))


def _reserve(entries: int) -> None:
    reserve(entries, "counts that overlap", "Use lower bounds, or fewer counts on the same nodes.")
