"""Moving between many traced tables and one packed vector, in as few operations as JAX allows."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.tracing import Array, Packed, Part, Table, as_one_call, is_traced, namespace

_FEW_ARRAYS = 8
"""Up to this many traced arrays are joined by plain JAX operations."""


def unpack(table: Table) -> Array:
    """A table as an array. A `Part` is cut out of its vector, and taken out of logarithms."""
    if not isinstance(table, Part):
        return table
    entries = table.packed.vector[table.start : table.start + table.size].reshape(table.shape)
    return jnp.exp(entries) if table.packed.log else entries


def join(arrays: Sequence[Array]) -> Array:
    """Arrays of floats, flattened and put end to end in one vector."""
    if not any(map(is_traced, arrays)):
        return np.concatenate([np.zeros(0), *[array.ravel() for array in arrays]])
    real = jnp.result_type(float)
    typed = [array if array.dtype == real else jnp.asarray(array, real) for array in arrays]
    return _joiner()(*typed) if len(typed) > _FEW_ARRAYS else _concatenate(*typed)


def _concatenate(*arrays: Array) -> jax.Array:
    return jax.lax.concatenate([jax.lax.reshape(array, (array.size,)) for array in arrays], 0)


@partial(jax.jit, static_argnums=1)
def _split(vector: Array, shapes: tuple[tuple[int, ...], ...]) -> list[jax.Array]:
    """The inverse of `_concatenate`: a vector cut into arrays of these shapes.

    XLA compiles a kernel for each slice whose start it knows. Here the starts come from a call that
    it does not look into, so slices of one shape share a kernel. An optimization barrier would not
    do, as jaxlib 0.10 removes those before it forms kernels.
    """
    starts = np.cumsum([0, *map(math.prod, shapes)], dtype=np.uint32)[:-1]
    vector, starts = as_one_call(lambda vector: (vector, list(starts)), vector)
    cut = partial(jax.lax.dynamic_slice_in_dim, vector, allow_negative_indices=False)
    return [
        cut(start, math.prod(shape)).reshape(shape)
        for start, shape in zip(starts, shapes, strict=True)
    ]


@cache
def _joiner() -> Callable[..., jax.Array]:
    """`_concatenate` as one JAX primitive, which traces and transposes faster for many arrays.

    JAX does not promise to keep the means of defining a primitive. Losing them costs only speed.
    """
    try:
        from jax.extend.core import Primitive
        from jax.interpreters import ad, batching, mlir
    except ImportError:
        return _concatenate

    def result_type(*arrays: Any) -> Any:
        return arrays[0].update(shape=(sum(array.size for array in arrays),), weak_type=False)

    def transpose(vector: Array, *arrays: Any) -> list[Array | None]:
        shapes = tuple([(x.aval if ad.is_undefined_primal(x) else x).shape for x in arrays])
        parts = _split(ad.instantiate_zeros(vector), shapes)
        return [
            part if ad.is_undefined_primal(x) else None
            for x, part in zip(arrays, parts, strict=True)
        ]

    def batch(arrays: Any, axes: Any) -> tuple[jax.Array, int]:
        return jax.vmap(_concatenate, tuple(axes))(*arrays), 0

    primitive = Primitive("join")
    primitive.def_impl(_concatenate)
    primitive.def_abstract_eval(result_type)
    ad.deflinear2(primitive, transpose)
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(_concatenate, multiple_results=False))
    return primitive.bind


def unstack(tables: Array) -> Sequence[Table]:
    """The tables along the first axis of an array. Traced ones stay packed."""
    if not is_traced(tables):
        return list(tables)
    packed, shape = Packed(tables.ravel()), tables.shape[1:]
    return [Part(packed, number * math.prod(shape), shape) for number in range(len(tables))]


def stack(tables: Sequence[Table]) -> Array:
    """Tables of one shape along a new first axis. Parts of one vector take one operation."""
    first, parts = tables[0], [table for table in tables if isinstance(table, Part)]
    if len(parts) < len(tables) or any(part.packed is not parts[0].packed for part in parts):
        return namespace(*tables).stack([unpack(table) for table in tables])
    places = np.add.outer([part.start for part in parts], np.arange(first.size))
    entries = parts[0].packed.vector[places].reshape(len(parts), *first.shape)
    return jnp.exp(entries) if parts[0].packed.log else entries
