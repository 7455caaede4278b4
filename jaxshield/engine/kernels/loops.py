"""Building blocks of the kernels that interpret arrays of instructions: loops, loads and sums."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.kernels.arithmetic import Plain, Wide, WideValue, shift, widen
from jaxshield.tracing import Array, as_one_call

State = TypeVar("State")


def loop(start: Any, stop: Any, step: Callable[[Any, State], State], state: State) -> State:
    """`fori_loop` with an unsigned counter, which XLA need not check for being negative."""
    return lax.fori_loop(jnp.uint32(start), jnp.uint32(stop), step, state)


def get(arrays: Any, number: Any) -> Any:
    """`array[number]` for each array of a pytree."""
    one = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda array: one(array, number), arrays)


def put(arrays: Any, number: Any, rows: Any) -> Any:
    """The arrays of a pytree, with `array[number]` replaced."""
    one = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return jax.tree.map(lambda array, row: one(array, row, number), arrays, rows)


def as_one_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which XLA emits for a CPU as one piece of code, not op by op.

    The function must use every argument: jaxlib 0.10 aborts the process on an unused one. XLA would
    leave one unused by moving a constant inside, which the barrier prevents.
    """
    arguments = lax.optimization_barrier(arguments)
    return as_one_call(function, *arguments, xla_cpu_small_call="true")


def as_stored(value: Any) -> Any:
    """A value in the form that a kernel stores: a wide one normalised by `widen`."""
    return widen(*value) if isinstance(value, WideValue) else value


def filled(arithmetic: Plain | Wide, shape: Sequence[int], number: float = 0.0) -> Any:
    """An array of stored numbers that are all the same."""
    value = as_stored(arithmetic.lift(np.array(number)))
    return jax.tree.map(lambda part: jnp.broadcast_to(part, shape), value)


def sum_of_products(terms: Sequence[Sequence[Any]], maximise: bool = False) -> Any:
    """The sum, or the largest, of some products of stored numbers.

    A wide product may have at most three factors, or the exponents of zeros would overflow.
    """

    def join(x: Array, y: Array) -> Array:
        return jnp.where(x > y, x, y) if maximise else x + y  # `maximum` is slow, to care for NaN.

    if not isinstance(terms[0][0], WideValue):
        return reduce(join, [reduce(jnp.multiply, factors) for factors in terms])
    mantissas = [reduce(jnp.multiply, [x.mantissa for x in factors]) for factors in terms]
    exponents = [reduce(jnp.add, [x.exponent for x in factors]) for factors in terms]
    top = reduce(jnp.maximum, exponents)
    return widen(
        reduce(join, map(shift, mantissas, [exponent - top for exponent in exponents])), top
    )
