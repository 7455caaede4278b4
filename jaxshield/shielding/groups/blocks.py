"""A count split into *blocks*: sets of members that are independent given the shield nodes.

Without arcs among the members, each is a block. The closed forms of 1/f and the zeros of a wide
count need only each block's probabilities of having none, one and more of its nodes on.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, Factor, Scope, Task
from jaxshield.packing import stack, unpack
from jaxshield.shielding.groups.counter import add_counter
from jaxshield.shielding.groups.gadget import LOG_RANGE, Gadget
from jaxshield.shielding.groups.membership import component_labels
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem
from jaxshield.shielding.groups.rules import Tally, renumbered_tables
from jaxshield.tracing import Array, Table, is_traced

_MOST_STATES = 2**14
"""The most joint states of the shield nodes above a block of several members."""


class BlockBatch(NamedTuple):
    """Blocks whose shield nodes have the same sizes."""

    scopes: list[Scope]
    """The shield nodes above each block."""
    chances: Array
    """(blocks, *sizes, 3): the probabilities that none, one and more of its nodes are on."""


def split_count(problem: Problem, tally: Tally) -> list[BlockBatch] | None:
    """The blocks of a count, or None if one of them depends on too many shield nodes.

    For "at least one", arcs are cut first, after which only the probability of none, and the sum of
    the other two, are right.
    """
    masks = dict(zip(tally.scope, tally.masks, strict=True))
    tables = list(problem.tables)
    if problem.independent:
        parts = [[table] for table in tables]
    else:
        if (tally.low, tally.cap) == (1, 1):
            tables = _cut_arcs(problem, masks)
        parts = _connected(problem, tables)
    single: dict[tuple[int, ...], list[Factor]] = {}
    several: dict[tuple[int, ...], list[tuple[Scope, Array]]] = {}
    for part in parts:
        if not any(table.scope[-1] in masks for table in part):
            continue
        if len(part) == 1:
            single.setdefault(part[0].table.shape, []).append(part[0])
        elif (block := _of_several(problem, part, masks)) is None:
            return None
        else:
            several.setdefault(block[1].shape, []).append(block)
    return [_of_single(alike, masks) for alike in single.values()] + [
        BlockBatch([scope for scope, _ in alike], stack([chances for _, chances in alike]))
        for alike in several.values()
    ]


def by_block(batches: list[BlockBatch], arrays: Sequence[Array]) -> list[tuple[Scope, Array]]:
    """Each block's scope with its entry of `arrays`, sorted by the block's last shield node.

    Args:
        arrays: for each batch, an array with a first axis of blocks.
    """
    pairs = [
        pair
        for (scopes, _), array in zip(batches, arrays, strict=True)
        for pair in zip(scopes, array, strict=True)
    ]
    return sorted(pairs, key=lambda pair: max(pair[0], default=-1))


def _of_single(factors: list[Factor], masks: dict[int, np.ndarray]) -> BlockBatch:
    """Blocks of one member each, from their tables, which have one shape."""
    tables = stack([factor.table for factor in factors])
    on = np.array([masks[factor.scope[-1]] for factor in factors])
    on = on.reshape(len(factors), *[1] * (tables.ndim - 2), -1, 1)
    chances = (tables[..., None] * (on == np.arange(3))).sum(axis=-2)
    return BlockBatch([factor.scope[:-1] for factor in factors], chances)


def _of_several(
    problem: Problem, part: list[Factor], masks: dict[int, np.ndarray]
) -> tuple[Scope, Array] | None:
    """The shield nodes and the chances of one block of several members, by inference on it."""
    variables = sorted({variable for factor in part for variable in factor.scope})
    shield = tuple([variable for variable in variables if variable < problem.inputs])
    shape = [problem.sizes[variable] for variable in shield]
    if (volume := math.prod(shape)) > _MOST_STATES:
        return None
    place = {variable: number for number, variable in enumerate(variables)}
    counted = [variable for variable in variables if variable in masks]
    gadget = Gadget([problem.sizes[variable] for variable in variables])
    scope, total = add_counter(gadget, [place[v] for v in counted], [masks[v] for v in counted], 2)
    count = gadget.add("count", scope, np.eye(3)[total])
    factors = renumbered_tables(part, place)
    graph = FactorGraph(gadget.sizes, factors + gadget.factors(), headroom=math.log(volume))
    task = Task("marginals", ((*range(len(shield)), count),))
    chances = volume * solve(graph, NO_EVIDENCE, task, UNCOMPILED).values.reshape(*shape, 3)
    if not graph.traced and graph.log_least < -LOG_RANGE and chances[..., :2].min() < 1e-250:
        return None  # Such a chance may have underflowed.
    return shield, chances


def _connected(problem: Problem, tables: list[Factor]) -> list[list[Factor]]:
    """The members' tables, in the parts that arcs among members join."""
    families = [tuple([v for v in table.scope if v >= problem.inputs]) for table in tables]
    labels = component_labels(len(problem.sizes), families)
    parts: dict[int, list[Factor]] = {}
    for table in tables:
        parts.setdefault(labels[table.scope[-1]], []).append(table)
    return list(parts.values())


def _cut_arcs(problem: Problem, masks: dict[int, np.ndarray]) -> list[Factor]:
    """Tables with fewer arcs and the same probability that all are off. Updates `masks`.

    A node with one way to be off is in that state for its children. A node that is off exactly
    when each of its parents is, as in a noisy-or, is replaced by those parents.
    """
    kept, needed, settled = [], set(), {}
    for factor in reversed(problem.tables):
        *parents, node = factor.scope
        if node in masks and len(off := np.flatnonzero(~masks[node])) == 1:
            settled[node] = off[0]
        free = node in masks and (node in settled or node not in needed)
        if free and min(parents, default=-1) >= problem.inputs:
            sides = _off_sides(factor.table, masks[node])
            for parent, side in zip(parents, sides, strict=False):
                masks[parent] = ~side | masks.get(parent, False)
            if sides:
                del masks[node]
                continue
        kept.append(factor)
        needed.update(parents)
    return [with_parents_fixed(factor, settled) for factor in reversed(kept)]


def with_parents_fixed(factor: Factor, states: Mapping[int, int | np.integer]) -> Factor:
    """A conditional table without those of its parents that `states` gives a state."""
    *parents, node = factor.scope
    if states.keys().isdisjoint(parents):
        return factor
    index = tuple([states.get(parent, slice(None)) for parent in parents])
    scope = (*[parent for parent in parents if parent not in states], node)
    return Factor(scope, unpack(factor.table)[index], True)


def _off_sides(table: Table, on: np.ndarray) -> list[np.ndarray]:
    """If a node is a deterministic "or" of its parents: for each, the states that leave it off.

    Otherwise an empty list.
    """
    if is_traced(table):
        return []
    off = table @ on == 0
    axes = set(range(off.ndim))
    sides = [off.any(axis=tuple(axes - {axis})) for axis in range(off.ndim)]
    certain = (off | (table @ ~on == 0)).all()
    return sides if certain and off.sum() == math.prod(side.sum() for side in sides) else []
