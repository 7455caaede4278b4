"""A count split into blocks of members that are independent given the shield nodes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, Factor, Scope, Task
from jaxshield.packing import stack, unpack
from jaxshield.shielding.groups.counter import add_counter
from jaxshield.shielding.groups.gadget import LOG_RANGE, Gadget
from jaxshield.shielding.groups.membership import components, tied
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem
from jaxshield.shielding.groups.rules import Tally
from jaxshield.tracing import Array, Table, is_traced

_MOST_STATES = 2**14  # Of the shield nodes of a block of several members.


class Blocks(NamedTuple):
    """Blocks whose shield nodes have the same sizes."""

    scopes: list[Scope]
    chances: Array
    """(blocks, *sizes, 3): the probabilities that none, one and more of its nodes are on."""


def split_count(problem: Problem, tally: Tally) -> list[Blocks] | None:
    """The blocks of a count, or None if one of them depends on too many shield nodes.

    For "at least one", only the probability of none, and the sum of the other two, hold.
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
        Blocks([scope for scope, _ in alike], stack([chances for _, chances in alike]))
        for alike in several.values()
    ]


def by_block(batches: list[Blocks], arrays: Sequence[Array]) -> list[tuple[Scope, Array]]:
    """Each block's scope with its share of `arrays`, in the order of the shield nodes."""
    pairs = [
        pair
        for (scopes, _), array in zip(batches, arrays, strict=True)
        for pair in zip(scopes, array, strict=True)
    ]
    return sorted(pairs, key=lambda pair: max(pair[0], default=-1))


def _of_single(factors: list[Factor], masks: dict[int, np.ndarray]) -> Blocks:
    tables = stack([factor.table for factor in factors])
    on = np.array([masks[factor.scope[-1]] for factor in factors])
    on = on.reshape(len(factors), *[1] * (tables.ndim - 2), -1, 1)
    chances = (tables[..., None] * (on == np.arange(3))).sum(axis=-2)
    return Blocks([factor.scope[:-1] for factor in factors], chances)


def _of_several(
    problem: Problem, part: list[Factor], masks: dict[int, np.ndarray]
) -> tuple[Scope, Array] | None:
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
    factors = [Factor(tuple([place[v] for v in f.scope]), f.table, True) for f in part]
    graph = FactorGraph(gadget.sizes, factors + gadget.factors(), headroom=math.log(volume))
    task = Task("marginals", ((*range(len(shield)), count),))
    chances = volume * solve(graph, NO_EVIDENCE, task, UNCOMPILED).values.reshape(*shape, 3)
    if not graph.traced and graph.log_least < -LOG_RANGE and chances[..., :2].min() < 1e-250:
        return None  # Such a chance may have underflowed.
    return shield, chances


def _connected(problem: Problem, tables: list[Factor]) -> list[list[Factor]]:
    """The members' tables, in the parts that arcs among members join."""
    families = [tuple([v for v in table.scope if v >= problem.inputs]) for table in tables]
    labels = components(tied([()] * len(problem.sizes), families))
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

    def cut(factor: Factor) -> Factor:
        *parents, node = factor.scope
        if settled.keys().isdisjoint(parents):
            return factor
        index = tuple([settled.get(parent, slice(None)) for parent in parents])
        return Factor(
            (*[p for p in parents if p not in settled], node), unpack(factor.table)[index], True
        )

    return [cut(factor) for factor in reversed(kept)]


def _off_sides(table: Table, on: np.ndarray) -> list[np.ndarray]:
    """For each parent, a set of states, if the node is off just when all are in theirs."""
    if is_traced(table):
        return []
    off = table @ on == 0
    axes = set(range(off.ndim))
    sides = [off.any(axis=tuple(axes - {axis})) for axis in range(off.ndim)]
    certain = (off | (table @ ~on == 0)).all()
    return sides if certain and off.sum() == math.prod(side.sum() for side in sides) else []
