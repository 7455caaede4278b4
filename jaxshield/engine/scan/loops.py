"""Loops over time with the interface of `jax.lax.scan`, one for each way that a scan is run.

`body(carry, inputs of one step)` returns the next carry and the step's outputs. A loop returns the
last carry, and the outputs stacked along a first axis.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.kernels.loops import get, loop, put
from jaxshield.tracing import Array, as_one_call

Body = Callable[[Any, Any], tuple[Any, Any]]


def on_numpy(body: Body, carry: Any, inputs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """A Python loop over NumPy arrays."""
    arrays, structure = jax.tree.flatten(inputs)
    outputs, layout = [], None
    for turn in range(len(arrays[0]))[:: -1 if reverse else 1]:
        carry, found = body(carry, structure.unflatten([array[turn] for array in arrays]))
        parts, found_layout = jax.tree.flatten(found)
        if layout is None:
            outputs = [np.empty((len(arrays[0]), *x.shape), x.dtype) for x in parts]
            layout = found_layout
        for output, part in zip(outputs, parts, strict=True):
            output[turn] = part
    return carry, jax.tree.unflatten(layout, outputs)


def differentiable(body: Body, carry: Any, inputs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """A loop that JAX can differentiate. That stores each step's carry, and recomputes the rest."""
    return lax.scan(jax.checkpoint(body, prevent_cse=False), carry, inputs, reverse=reverse)


def compiled(body: Body, carry: Any, inputs: Any, reverse: bool = False) -> tuple[Any, Any]:
    """A loop of a fixed length, inside the caller's trace."""
    return lax.scan(body, carry, inputs, reverse=reverse)


def counted(
    count: Array | None,
    body: Body,
    carry: Any,
    inputs: Any,
    reverse: bool = False,
    *,
    small: bool = False,
) -> tuple[Any, Any]:
    """A compiled loop that runs only its first `count` steps, so one program serves many lengths.

    The outputs of the other steps are 0. With None for `count`, all steps run.

    In reverse, the last input must be the output of such a loop. A single output of the same shape
    is written over it, which halves the memory that the two loops pass through.

    Args:
        small: a CPU takes longer to start a step's operations than to run them, so XLA should emit
            the loop as one piece of code, which jaxlib 0.12 does for a loop of a few calls.
            `as_one_function` would force that, but it can abort the process on an arbitrary body.
    """
    (*others, stored), structure = jax.tree.flatten(inputs)
    length, body = len(stored), jax.jit(body, inline=True)
    turns: Any = lax.optimization_barrier(jnp.uint32(length)) if count is None else count
    shapes, layout = jax.tree.flatten(jax.eval_shape(body, carry, get(inputs, np.uint32(0)))[1])
    call = as_one_call if small else lambda work: work()

    def turn(number: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        number = turns - 1 - number if reverse else number
        seen = call(lambda: get(inputs, number))
        carry, found = call(lambda: body(state[0], seen))
        return carry, put(state[1], number, found)

    def overwriting(number: Array, state: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        """The next turn's input is read after the write, or XLA would copy the array each turn."""
        number, (carry, array, current) = turns - 1 - number, state
        carry, found = body(carry, structure.unflatten([*get(others, number), current]))
        array = put(array, number, *jax.tree.leaves(found))
        return carry, array, get(array, number - 1)

    kinds = [((length, *x.shape), x.dtype) for x in shapes]
    if reverse and not small and kinds == [(stored.shape, stored.dtype)]:
        carry, array, _ = loop(0, turns, overwriting, (carry, stored, get(stored, turns - 1)))
        return carry, layout.unflatten([array])
    return loop(0, turns, turn, (carry, layout.unflatten([jnp.zeros(*x) for x in kinds])))
