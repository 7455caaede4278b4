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

_FAN_IN = 16  # Joint states of a counter's parents, up to which it takes more than two.
_MOST_ENTRIES = 2**27

Worths = tuple[int, ...]


def add_counter(
    gadget: Gadget,
    variables: Sequence[int],
    worths: Sequence[Sequence[int] | np.ndarray],
    cap: int,
    chain: bool = False,
) -> tuple[Scope, np.ndarray]:
    """Add hidden nodes that sum what the variables' states are worth, up to `cap`.

    Args:
        worths: for each variable, a whole number from 0 up for each of its states (or a mask).
        cap: sums above this count as this.
        chain: count one variable at a time, in order. By default the counters form a tree.

    Returns:
        A few variables, and the capped sum for each of their joint states. To weigh the counts,
        call `gadget.observe(role, scope, weights[total])` with these.
    """
    level = [(v, tuple(map(int, worth))) for v, worth in zip(variables, worths, strict=True)]
    entries = 0

    def merge(inputs: list[tuple[int, Worths]]) -> tuple[int, Worths]:
        nonlocal entries
        if len(inputs) == 1:
            return inputs[0]
        parents, own = zip(*inputs, strict=True)
        states = min(sum(map(max, own)), cap) + 1
        if (entries := entries + states * math.prod(map(len, own))) > _MOST_ENTRIES:
            raise TooLarge(
                f"Counting up to {cap} over {len(variables)} nodes needs more than "
                f"{_MOST_ENTRIES:.1e} table entries. Use a lower bound or fewer nodes."
            )
        return gadget.add("count", parents, _adder(own, cap)), tuple(range(states))

    if chain and len(level) > 2:
        level = [reduce(lambda so_far, more: merge([so_far, more]), level[:-1]), level[-1]]
    while len(runs := _runs(level)) > 1:
        level = [merge(run) for run in runs]
    scope, own = zip(*level, strict=True)
    return scope, _total(own, cap)


def add_table_counter(
    gadget: Gadget, worths: Sequence[tuple[Scope, Array]], cap: int
) -> tuple[Scope, np.ndarray]:
    """As `add_counter`, for worths that are tables over any variables, and may be traced.

    Traced worths are masks, or at most `cap`.
    """
    variables, own = [], []
    for scope, table in worths:
        if is_traced(table):
            levels = np.arange(2 if table.dtype == bool else cap + 1)
        elif not table.any():
            continue
        else:
            levels = np.union1d(table, [0])
        variables.append(gadget.add("worth", scope, 1.0 * (table[..., None] == levels)))
        own.append(levels)
    return add_counter(gadget, variables, own, cap) if variables else ((), np.array(0))


def _runs(level: list[tuple[int, Worths]]) -> list[list[tuple[int, Worths]]]:
    """Neighbours in twos, or more at a time where they have few states."""
    starts, volume = [0], 1
    for position, (_, worths) in enumerate(level):
        volume *= len(worths)
        if volume > _FAN_IN and position - starts[-1] >= 2:
            starts.append(position)
            volume = len(worths)
    return [level[start:stop] for start, stop in pairwise([*starts, len(level)])]


def _total(worths: tuple[Worths, ...], cap: int) -> np.ndarray:
    return np.minimum(sum(np.ix_(*worths)), cap)


def _adder(worths: tuple[Worths, ...], cap: int) -> np.ndarray:
    small = math.prod(map(len, worths)) <= 4096
    return (_shared_adder if small else _new_adder)(worths, cap)


def _new_adder(worths: tuple[Worths, ...], cap: int) -> np.ndarray:
    states = min(sum(map(max, worths)), cap) + 1
    remedy = "Use a lower bound or fewer nodes."
    reserve(states * math.prod(map(len, worths)), f"counting up to {cap}", remedy)
    return seal(np.eye(states)[_total(worths, cap)])


_shared_adder = lru_cache(maxsize=128)(_new_adder)
