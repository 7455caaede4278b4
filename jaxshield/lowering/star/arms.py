"""Finding the stars of a graph: a wide count, a few hub variables, and many small arms.

The hubs are the shield's hidden variable, and any cause that many counted nodes share. Given them,
and without the count, the graph falls into arms, such as a counted node with its causes and signs.
A counted node is *on* in the states that the count counts.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.kernels.arithmetic import broadcastable
from jaxshield.engine.types import Factor, Rows, Scope
from jaxshield.shielding.exact.shields import WideCount
from jaxshield.shielding.groups.gadget import LOG_RANGE
from jaxshield.shielding.groups.membership import joined_sets
from jaxshield.shielding.groups.problem import all_states
from jaxshield.tracing import concrete

_HUB_DEGREE = 12
"""A variable in more factors than this is a hub."""
_MOST_HUB_STATES = 2**12
"""The most joint states of a star's hubs. A graph with more is left to the engine."""
_MOST_ARM_STATES = 2**10
"""Likewise for the variables of one arm."""
_ARM = -1
"""The label of the axis that runs over the arms of a stack."""


class _Arm(NamedTuple):
    variables: list[int]
    factors: list[Factor]


class Arms(NamedTuple):
    """A stack of arms of one shape. An arm's variables are numbered from 0, and the hubs follow."""

    variables: np.ndarray
    """(arms, variables): their numbers in the graph."""
    shape: tuple[int, ...]
    """The number of states of each variable."""
    scopes: tuple[Scope, ...]
    tables: tuple[np.ndarray, ...]
    """For each scope, (arms, *its sizes)."""
    on: np.ndarray
    """(arms, joint states): how many of the counted nodes are on."""

    @property
    def states(self) -> np.ndarray:
        """All joint states of an arm, as (joint states, variables)."""
        return all_states(self.shape)

    def joint(self, hubs: tuple[int, ...], part: slice) -> np.ndarray:
        """The product of the tables of the arms in `part`, as (arms, joint states, states of the
        hubs).

        `hubs` has the number of states of each hub.
        """
        shape = len(self.variables[part]), *self.shape, *hubs
        axes, product = (_ARM, *range(len(shape) - 1)), np.ones([1] * len(shape))
        for scope, table in zip(self.scopes, self.tables, strict=True):
            product = product * broadcastable(table[part], (_ARM, *scope), axes)
        return np.broadcast_to(product, shape).reshape(shape[0], -1, math.prod(hubs))


class ArmEvidence(NamedTuple):
    """The evidence of some rows on a stack of arms.

    A *pattern* is the evidence on one arm: a state or a blank for each variable. Only the patterns
    that occur are numbered.
    """

    arms: Arms
    agrees: np.ndarray
    """(patterns, joint states): 1 where a state agrees with a pattern."""
    found: np.ndarray
    """(arms, rows): the number of the pattern that a row has on an arm."""

    @staticmethod
    def of(arms: Arms, rows: Rows) -> "ArmEvidence":
        column = np.full(max(arms.variables.max(initial=0), *rows.columns, 0) + 1, -1)
        column[list(rows.columns)] = np.arange(len(rows.columns))
        shape = [size + 1 for size in arms.shape]  # The first state is the blank.
        found = np.zeros((len(arms.variables), rows.length), np.min_scalar_type(math.prod(shape)))
        for places, size in zip(column[arms.variables].T, shape, strict=True):
            found *= size
            seen = np.flatnonzero(places >= 0)
            found[seen] += concrete(rows.codes).take(places[seen], 1).T.astype(found.dtype) + 1
        occurs = np.zeros(math.prod(shape), bool)
        occurs[found] = True
        codes = all_states(shape)[occurs, None] - 1
        agrees = ((codes < 0) | (codes == arms.states)).all(axis=2)
        return ArmEvidence(arms, 1.0 * agrees, (occurs.cumsum() - 1).astype(found.dtype)[found])


class Star(NamedTuple):
    """One connected part of a graph, as hubs and stacks of arms under a count."""

    hubs: Scope
    sizes: tuple[int, ...]
    """The number of states of each hub."""
    arms: list[Arms]
    """Each hub also has an arm of its own, which copies it, to take its evidence."""
    low: int
    """The fewest nodes that must be on: 0 or 1."""
    high: int | None
    """The most that may be on: 1, or None for no limit."""
    counted: Scope
    """The nodes that the count names."""


class Stars(NamedTuple):
    """The stars of a graph, and what lies outside them."""

    each: list[Star]
    others: list[int]
    """The factors that nothing joins to a star."""


@collector_paused()
def stars_of(graph: FactorGraph, counts: Sequence[WideCount]) -> Stars:
    """The connected parts of a concrete graph that are stars, each under its widest count."""
    scopes, parts = graph.structure.scopes, dict[int, list[int]]()
    labels = _labels(scopes)
    for number, scope in enumerate(scopes):
        parts.setdefault(labels[scope[0]] if scope else -1, []).append(number)
    widest = sorted(counts, key=lambda count: len(count.tally.scope))
    stars = []
    for label, count in {labels[count.tally.scope[0]]: count for count in widest}.items():
        if star := _star(graph, [graph.factors[number] for number in parts[label]], count):
            stars.append(star)
            del parts[label]
    return Stars(stars, sorted(chain(*parts.values())))


def _star(graph: FactorGraph, factors: list[Factor], count: WideCount) -> Star | None:
    """The star of some connected factors.

    None if its hubs or one of its arms have too many states, or the product of an arm's tables
    could underflow.
    """
    tally, sizes, counters = count.tally, graph.sizes, set(count.counters)
    if not counters:
        return None
    uncounted = [factor for factor in factors if counters.isdisjoint(factor.scope)]
    degrees = Counter(chain.from_iterable([factor.scope for factor in uncounted]))
    masks = dict(zip(tally.scope, tally.masks, strict=True))
    uncounted += [Factor((v,), np.eye(sizes[v])[s]) for v, s in graph.fixed.items() if v in degrees]
    shared = [v for v, degree in degrees.items() if degree > _HUB_DEGREE and v not in masks]
    hubs = tuple(sorted(shared))
    if math.prod(hub_sizes := tuple([sizes[hub] for hub in hubs])) > _MOST_HUB_STATES:
        return None
    alike: dict[tuple[tuple[int, ...], tuple[Scope, ...]], list[_Arm]] = {}
    for variables, tables in _arms(uncounted, hubs):
        place = {variable: local for local, variable in enumerate((*variables, *hubs))}
        scopes = tuple([tuple([place[v] for v in table.scope]) for table in tables])
        shape = tuple([sizes[variable] for variable in variables])
        alike.setdefault((shape, scopes), []).append(_Arm(variables, tables))
    for local, (hub, size) in enumerate(zip(hubs, hub_sizes, strict=True), 1):
        if hub < graph.observable:
            copy = _Arm([hub], [Factor((hub, hub), np.eye(size))])
            alike.setdefault(((size,), ((0, local),)), []).append(copy)
    if any(math.prod(shape) > _MOST_ARM_STATES for shape, _ in alike):
        return None
    arms = [_stacked(*key, members, masks) for key, members in alike.items()]
    if any(_log_smallest(each) < -LOG_RANGE for each in arms):
        return None
    return Star(hubs, hub_sizes, arms, tally.low, None if tally.cap == 1 else 1, tally.scope)


def _labels(scopes: Sequence[Scope]) -> dict[int, int]:
    """For each variable of some scopes, the number of its connected component."""
    variables = list(dict.fromkeys(chain.from_iterable(scopes)))
    place = {variable: number for number, variable in enumerate(variables)}
    sets = joined_sets(len(place), [tuple([place[v] for v in scope]) for scope in scopes])
    return {variables[member]: label for label, members in enumerate(sets) for member in members}


def _arms(factors: list[Factor], hubs: Scope) -> list[_Arm]:
    """The variables and factors of each arm. A factor on hubs alone is an arm without variables."""
    scopes = [tuple([v for v in factor.scope if v not in hubs]) for factor in factors]
    labels, found = _labels(scopes), dict[int, tuple[dict[int, None], list[Factor]]]()
    for number, (scope, factor) in enumerate(zip(scopes, factors, strict=True)):
        variables, tables = found.setdefault(labels[scope[0]] if scope else ~number, ({}, []))
        variables.update(dict.fromkeys(scope))
        tables.append(factor)
    return [_Arm(list(variables), tables) for variables, tables in found.values()]


def _stacked(
    shape: tuple[int, ...],
    scopes: tuple[Scope, ...],
    members: list[_Arm],
    masks: dict[int, np.ndarray],
) -> Arms:
    """Arms of one shape as a stack. `masks` has the states in which each counted node is on."""
    variables = np.array([arm.variables for arm in members], int).reshape(len(members), len(shape))
    columns = zip(*[arm.factors for arm in members], strict=True)
    tables = tuple([np.array([concrete(factor.table) for factor in column]) for column in columns])
    on = np.zeros((len(members), math.prod(shape)), np.int8)
    for column, size, states in zip(variables.T.tolist(), shape, all_states(shape).T, strict=True):
        never = np.zeros(size, bool)
        on += np.array([masks.get(variable, never) for variable in column])[:, states]
    return Arms(variables, shape, scopes, tables, on)


def _log_smallest(arms: Arms) -> float:
    """A lower bound on ln of the entries of `Arms.joint` that are not 0."""
    return sum([math.log(table.min(where=table > 0, initial=1)) for table in arms.tables])
