"""Running a circuit on a CPU: one instruction after another, each on a vector of rows."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.circuit.circuit import SPARE, ZERO, Batch, Circuit, Stage
from jaxshield.engine.circuit.sparse import firsts
from jaxshield.engine.kernels.arithmetic import WideValue, shift, widen
from jaxshield.tracing import Array

# At level 3 LLVM unrolls a loop over a few lanes before it can vectorise it, and leaves it scalar.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}


def encode(circuit: Circuit, lanes: int) -> tuple[np.ndarray, list[range]]:
    """Instructions (c, d, a, b, e, f) that mean c = d + a * b + e * f, and those of each stage."""
    kept = circuit.accumulators()
    stages = [_pack([x for x in circuit.batches if x.stage == stage], kept) for stage in Stage]
    bounds = pairwise([0, *accumulate(map(len, stages))])
    return np.concatenate(stages), [range(*pair) for pair in bounds]


def _pack(batches: list[Batch], accumulators: np.ndarray) -> np.ndarray:
    """Two terms an instruction, and then one that does nothing, to flush the last result."""
    if not batches:
        return np.zeros((0, 6), np.uint32)
    target, a, b = np.hstack([batch.terms for batch in batches])
    new = firsts(target)
    places = np.arange(len(target), dtype=np.int32)
    heads = np.flatnonzero((places - np.maximum.accumulate(places * new)) & 1 == 0)
    paired = ~np.append(new, True)[heads + 1]
    second = heads + paired
    packed = np.zeros((len(heads) + 1, 6), np.uint32)
    packed[-1, 0] = SPARE
    packed[:-1, 0] = written = target[heads]
    packed[:-1, 1] = np.where(new[heads] & ~accumulators[written], ZERO, written)
    packed[:-1, 2], packed[:-1, 3] = a[heads], b[heads]
    packed[:-1, 4], packed[:-1, 5] = a[second] * paired, b[second] * paired
    return packed


def _get(arrays: Any, number: Array | np.uint32) -> Any:
    get = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda array: get(array, number), arrays)


def _put(arrays: Any, number: Array, rows: Any) -> Any:
    put = partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    return jax.tree.map(lambda array, row: put(array, row, number), arrays, rows)


def as_one_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, which XLA emits as one piece of code, not operation by operation.

    The function must use every argument: jaxlib 0.10 aborts the process on an unused one. XLA would
    leave one unused by moving a constant inside, which the barrier prevents.
    """
    try:
        from jax.experimental.xla_metadata import set_xla_metadata
    except ImportError:
        return function(*arguments)
    called = jax.jit(partial(function))(*lax.optimization_barrier(arguments))
    return set_xla_metadata(called, xla_cpu_small_call="true", inlineable="false")


def _combine(maximise: bool, d: Any, a: Any, b: Any, e: Any, f: Any) -> Any:
    def join(x: Array, y: Array) -> Array:
        return jnp.where(x > y, x, y) if maximise else x + y  # `maximum` is slow, to care for NaN.

    if not isinstance(d, WideValue):
        return join(join(a * b, e * f), d)
    terms = [d, *(WideValue(x[0] * y[0], x[1] + y[1]) for x, y in ((a, b), (e, f)))]
    top = reduce(jnp.maximum, [term.exponent for term in terms])
    return widen(reduce(join, [shift(term.mantissa, term.exponent - top) for term in terms]), top)


def run(slots: Any, code: Array, stretch: range, maximise: bool = False) -> Any:
    """The slots, (slots, lanes), after a stretch of instructions."""

    def loop(slots: Any, code: Array) -> Any:
        def step(number: Array, state: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
            # A result is stored one step late. Reads and the write are then separate loops over
            # separate memory, which is what lets the compiler vectorise them.
            slots, target, result = state
            slots, operands = _put(slots, target, result), _get(code, number)
            read = [_get(slots, operands[i]) for i in range(1, 6)]
            return slots, operands[0], _combine(maximise, *read)

        state = slots, np.uint32(SPARE), _get(slots, np.uint32(ZERO))
        return lax.fori_loop(np.uint32(stretch.start), np.uint32(stretch.stop), step, state)[0]

    return as_one_function(loop, slots, code) if stretch else slots
