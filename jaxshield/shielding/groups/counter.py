"""Counting over many variables with small helper nodes, in place of one table over them all."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import pairwise

import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.errors import TooLarge
from jaxshield.model.sharing import seal
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.room import reserve
from jaxshield.tracing import Array, is_traced

_FAN_IN = 16
"""A counter takes more than two parents as long as they have at most so many joint states."""
_MOST_ENTRIES = 2**27
"""The most table entries in all the counters of one count."""

Addends = tuple[int, ...]
"""For each state of a variable, what it adds to a sum."""


def add_counter(
    gadget: Gadget,
    variables: Sequence[int],
    addends: Sequence[Sequence[int] | np.ndarray],
    cap: int,
    chain: bool = False,
) -> tuple[Scope, np.ndarray]:
    """Add deterministic hidden nodes that sum a whole number over the variables, up to `cap`.

    Args:
        addends: for each variable, what each of its states adds: a number from 0 up, or a mask.
        cap: sums above this count as this.
        chain: count one variable at a time, in order. By default the counters form a tree.

    Returns:
        A few variables, and the capped sum for each of their joint states. To weigh the counts,
        call `gadget.observe(role, scope, weights[total])` with these.
    """
    level = [(v, tuple(map(int, addend))) for v, addend in zip(variables, addends, strict=True)]
    entries = 0

    def merge(inputs: list[tuple[int, Addends]]) -> tuple[int, Addends]:
        nonlocal entries
        if len(inputs) == 1:
            return inputs[0]
        parents, terms = zip(*inputs, strict=True)
        states = min(sum(map(max, terms)), cap) + 1
        if (entries := entries + states * math.prod(map(len, terms))) > _MOST_ENTRIES:
            raise TooLarge(
                f"Counting up to {cap} over {len(variables)} nodes needs more than "
                f"{_MOST_ENTRIES:.1e} table entries. Use a lower bound or fewer nodes."
            )
        return gadget.add("count", parents, _adder(terms, cap)), tuple(range(states))

    if chain and len(level) > 2:
        level = [reduce(lambda so_far, more: merge([so_far, more]), level[:-1]), level[-1]]
    while len(runs := _runs(level)) > 1:
        level = [merge(run) for run in runs]
    scope, terms = zip(*level, strict=True)
    return scope, _total(terms, cap)


def add_table_counter(
    gadget: Gadget, addends: Sequence[tuple[Scope, Array]], cap: int
) -> tuple[Scope, np.ndarray]:
    """As `add_counter`, where each addend is a table over several variables, and may be traced.

    Each table gets a hidden node that takes its value. A traced one is a mask, or at most `cap`.
    """
    variables, values = [], []
    for scope, table in addends:
        if is_traced(table):
            levels = np.arange(2 if table.dtype == bool else cap + 1)
        elif not table.any():
            continue
        else:
            levels = np.union1d(table, [0])
        variables.append(gadget.add("worth", scope, 1.0 * (table[..., None] == levels)))
        values.append(levels)
    return add_counter(gadget, variables, values, cap) if variables else ((), np.array(0))


def _runs(level: list[tuple[int, Addends]]) -> list[list[tuple[int, Addends]]]:
    """One level of the tree, cut into the runs of neighbours that each feed one counter."""
    starts, volume = [0], 1
    for position, (_, addends) in enumerate(level):
        volume *= len(addends)
        if volume > _FAN_IN and position - starts[-1] >= 2:
            starts.append(position)
            volume = len(addends)
    return [level[start:stop] for start, stop in pairwise([*starts, len(level)])]


def _total(addends: tuple[Addends, ...], cap: int) -> np.ndarray:
    """The capped sum for each joint state of some variables, with an axis for each."""
    return np.minimum(sum(np.ix_(*addends)), cap)


def _adder(addends: tuple[Addends, ...], cap: int) -> np.ndarray:
    """The table of a counter: 1 where its state is the capped sum. Small ones are cached."""
    small = math.prod(map(len, addends)) <= 4096
    return (_shared_adder if small else _new_adder)(addends, cap)


def _new_adder(addends: tuple[Addends, ...], cap: int) -> np.ndarray:
    states = min(sum(map(max, addends)), cap) + 1
    remedy = "Use a lower bound or fewer nodes."
    reserve(states * math.prod(map(len, addends)), f"counting up to {cap}", remedy)
    return seal(np.eye(states)[_total(addends, cap)])


_shared_adder = lru_cache(maxsize=128)(_new_adder)
