"""From a finished circuit back to states: the best ones, or a draw from the posterior."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.circuit.choices import TracebackTables
from jaxshield.engine.kernels.arithmetic import Plain, Wide, pick
from jaxshield.tracing import Array


def first_entries(
    choices: TracebackTables, lanes: int, settled: Array | None
) -> tuple[Array, Array]:
    """The entry of each tensor at which a walk starts, and the states that a core has `settled`.

    Those states are returned in the graph's numbering, which includes the pruned ones.
    """
    chosen = jnp.broadcast_to(choices.firsts[:, None], (len(choices.firsts), lanes))
    if settled is None or choices.handover is None:
        return chosen, np.zeros((0, lanes), np.int32)
    tensors, starts, strides, entries, labels = map(jnp.asarray, choices.handover)
    places = starts[:, None] + (strides[..., None] * settled).sum(axis=1, dtype=np.int32)
    return chosen.at[tensors].set(entries[places]), jnp.take_along_axis(labels, settled, axis=1)


def walk(
    arithmetic: Plain | Wide,
    choices: TracebackTables,
    slots: Any,
    chosen: Array,
    uniforms: Array | None,
) -> Array:
    """The entry of each tensor that each row passes through, (tensors, lanes).

    From the roots down, each step takes one term of its result's entry, and so an entry of each
    operand. The states therefore belong together even under ties.

    Args:
        chosen: as `first_entries` gives them.
        uniforms: (steps, lanes), to draw each term by its share. None takes the largest.
    """
    lanes = lax.iota(np.int32, jax.tree.leaves(slots)[0].shape[1])

    def at(array: Array, places: Array) -> Array:
        return jnp.take(array, places, axis=-1, mode="clip")

    def step(number: Array, chosen: jax.Array) -> jax.Array:
        result, left, right, most = pick(choices.steps, number)
        slot, first, count = at(choices.entries, chosen[result])
        total = pick(slots, (slot, lanes))

        def consider(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            best, level = state
            a, b = (pick(slots, (factor, lanes)) for factor in at(choices.terms[2:], first + k))
            share = jnp.where(k < count, arithmetic.ratio(arithmetic.multiply(a, b), total), 0)
            if uniforms is None:
                return jnp.where(share > level, k, best), jnp.maximum(share, level)
            return jnp.where((share > 0) & (level <= uniforms[number]), k, best), level + share

        start = 0 * count, jnp.zeros(len(lanes), arithmetic.dtype)
        best, _ = lax.fori_loop(np.int32(0), jnp.where(most > 1, most, 0), consider, start)
        entries = at(choices.terms[:2], first + best)
        # The right operand may be the scalar 1, whose one entry is then written again.
        return chosen.at[left].set(entries[0]).at[right].set(entries[1])

    return lax.fori_loop(0, len(choices.steps), step, chosen) if len(choices.steps) else chosen


def states_of(choices: TracebackTables, chosen: Array, codes: Array) -> Array:
    """The states of a task's outputs, (outputs, lanes), from the entries that `walk` chose."""
    tensors, shifts, columns = choices.outputs
    states = jnp.take(choices.states, pick(chosen, tensors) + shifts[:, None], mode="clip")
    if not len(codes):
        return states
    return jnp.where(columns[:, None] < 0, states, pick(codes, jnp.maximum(columns, 0)))
