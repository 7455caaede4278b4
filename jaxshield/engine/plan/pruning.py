"""What a query can do without: barren factors, and states that zeros rule out."""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from itertools import chain

import numpy as np

from jaxshield.engine.graph import GraphStructure


def needed_factors(structure: GraphStructure, needed: Collection[int]) -> list[int]:
    """The numbers of the factors that are not barren.

    A conditional table is barren if its variable is not `needed` and is in no other factor that is
    left. It then sums to 1, whatever the states of its parents.
    """
    scopes = structure.scopes
    if len(needed) == len(structure.sizes):
        return list(range(len(scopes)))
    holders = Counter(chain.from_iterable(scopes))
    table_of = {
        scopes[f][-1]: f for f, conditional in enumerate(structure.conditional) if conditional
    }
    pending = [variable for variable in table_of if holders[variable] == 1]
    barren = set()
    for variable in pending:
        if variable in table_of and variable not in needed:
            barren.add(table_of[variable])
            for parent in scopes[table_of[variable]][:-1]:
                holders[parent] -= 1
                if holders[parent] == 1:
                    pending.append(parent)
    return [factor for factor in range(len(scopes)) if factor not in barren]


def possible_states(
    structure: GraphStructure, factors: Collection[int], known: Mapping[int, np.ndarray]
) -> dict[int, np.ndarray]:
    """The states that remain possible, for each variable that loses any, by arc consistency.

    A state remains if each of the `factors` has a nonzero entry with it, among the remaining states
    of its other variables. No variable is left without a state: where it would be, the mass comes
    out as 0 anyway.

    Args:
        known: the states to start from, for the variables that have lost some already.
    """
    possible, scopes = dict(known), structure.scopes
    full = structure.reduce(np.logical_and, structure.nonzero).tolist()
    pending = deque(factor for factor in factors if not full[factor])
    waiting = set(pending)
    users: dict[int, list[int]] = {}
    for factor in pending:
        for variable in scopes[factor]:
            users.setdefault(variable, []).append(factor)
    while pending:
        factor = pending.popleft()
        waiting.remove(factor)
        support = structure.part(structure.nonzero, factor)
        for axis, variable in enumerate(scopes[factor]):
            if variable in possible:
                support = support.take(possible[variable], axis)
        coordinates = support.nonzero() if support.ndim else ()
        for variable, size, used in zip(scopes[factor], support.shape, coordinates, strict=True):
            if size > 1 and len(kept := np.bincount(used).nonzero()[0]) < size:
                if not len(kept):
                    return possible
                possible[variable] = possible[variable][kept] if variable in possible else kept
                woken = [f for f in users[variable] if f != factor and f not in waiting]
                waiting.update(woken)
                pending += woken
    return possible
