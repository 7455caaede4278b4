"""Which states each row of a block leaves possible, by arc consistency over a core's boundary.

Each state has one 64-bit word, with a bit for each row, so all rows are pruned at once.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.kernels.loops import as_one_function, get, loop, put
from jaxshield.segments import starts_of
from jaxshield.tracing import Array

MOST_LANES = 64
"""The rows that fit in a word."""
_SWEEPS = 4
"""Passes over all tensors, forward and back in turn. Further ones rule out little more."""


class Supports(NamedTuple):
    """Which states each entry of the boundary has. All variables' states are numbered in one
    series.

    Attributes:
        tensors: (tensors + 1, 3): a tensor's first entry, its first place in `states`, its rank.
        entries: (entries, rank): the states of each entry.
        states: those of each tensor's variables.
    """

    tensors: np.ndarray
    entries: np.ndarray
    states: np.ndarray


def supports_of(scopes: list[list[int]], sizes: np.ndarray) -> Supports:
    """The `Supports` of tensors with these scopes, whose entries lie end to end."""
    firsts, rank = starts_of(sizes), max(1, *map(len, scopes))
    entries, states = [], []
    for scope in scopes:
        grid = np.indices(sizes[scope].tolist()).reshape(len(scope), sizes[scope].prod())
        entries.append(np.pad(grid.T + firsts[scope], [(0, 0), (0, rank - len(scope))]))
        states.append([firsts[v] + state for v in scope for state in range(sizes[v])])
    starts = [[0, *accumulate(map(len, parts))] for parts in (entries, states)]
    tensors = np.transpose([*starts, [*map(len, scopes), 0]])
    arrays = tensors, np.concatenate(entries), [*(state for group in states for state in group), 0]
    return Supports(*(np.array(array, np.uint32, order="C") for array in arrays))


def possible_by_row(supports: Supports, values: Array, live: Array, states: int) -> Array:
    """A word for each state, with a bit for each `live` row in which no tensor rules it out.

    Args:
        values: the tensors' entries, (entries, lanes).
    """
    bits = live.astype(np.uint64) << lax.iota(np.uint64, len(live))
    nonzero = jnp.where(values != 0, bits, 0).sum(axis=1)
    memory = jnp.concatenate([jnp.full(states, bits.sum()), jnp.zeros(states, np.uint64), nonzero])
    return as_one_function(partial(_sweep, states), memory, supports)[:states]


def _sweep(states: int, memory: Any, supports: Supports) -> Any:
    """`memory` after the sweeps. A state stays possible if each tensor has a nonzero entry with it.

    `memory` has a word for each state, another for each state with the rows in which the present
    tensor supports it, and a word for each entry. It is one array because XLA would copy separate
    ones within the loops.
    """
    count = len(supports.tensors) - 1

    def prune(turn: Any, memory: Any) -> Any:
        place = turn % count
        tensor = jnp.where(turn // count % 2, count - 1 - place, place)  # There and back.
        current, following = get(supports.tensors, tensor), get(supports.tensors, tensor + 1)

        def entry(number: Any, memory: Any) -> Any:
            word = 2 * states + number

            def restrict(axis: Any, memory: Any) -> Any:
                state = get(get(supports.entries, number), axis)
                return put(memory, word, get(memory, word) & get(memory, state))

            def support(axis: Any, memory: Any) -> Any:
                seen = states + get(get(supports.entries, number), axis)
                return put(memory, seen, get(memory, seen) | get(memory, word))

            for step in restrict, support:
                memory = loop(0, jnp.where(get(memory, word), current[2], 0), step, memory)
            return memory

        def keep(place: Any, memory: Any) -> Any:
            state = get(supports.states, place)
            memory = put(memory, state, get(memory, states + state))
            return put(memory, states + state, np.uint64(0))

        return loop(current[1], following[1], keep, loop(current[0], following[0], entry, memory))

    return loop(0, _SWEEPS * count, prune, memory)
