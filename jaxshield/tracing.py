"""Telling JAX's tracers from concrete arrays, so that one piece of code serves both."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

if TYPE_CHECKING:
    from typing_extensions import TypeIs

Array: TypeAlias = np.ndarray | jax.Array
"""A NumPy array, or a JAX tracer under a transformation."""

SameArray = TypeVar("SameArray", np.ndarray, Array)
"""For a function that gives NumPy arrays for NumPy arrays, and tracers for tracers."""


@dataclass(frozen=True, eq=False)
class Packed:
    """Many traced tables, flattened and put end to end in one vector.

    Each traced operation takes time to compile, so tables are handled as one vector where they can
    be.

    Attributes:
        log: the vector holds the entries' logarithms.
        nonzero: the entries that can be other than 0, or None if all can.
    """

    vector: Array
    log: bool = False
    nonzero: np.ndarray | None = None


@dataclass(frozen=True, eq=False, slots=True)
class Part:
    """One table of a `Packed` vector. It costs nothing until `unpack` is called on it."""

    packed: Packed
    start: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Table: TypeAlias = Array | Part

_TRACED = Tracer, Part


@overload
def is_traced(value: Array | float | None) -> "TypeIs[jax.Array]": ...  # pyright: ignore[reportOverlappingOverload]
@overload
def is_traced(value: object) -> "TypeIs[jax.Array | Part]": ...
def is_traced(value: object) -> bool:
    """Whether `value` stands for an array inside `jit`, `vmap` or `grad`.

    Concrete JAX arrays become NumPy's as they enter the library, so an `Array` that is not traced
    is an `np.ndarray`.
    """
    return type(value) is not np.ndarray and isinstance(value, _TRACED)


def concrete(value: Table | None) -> np.ndarray:
    """`value` itself, typed as the NumPy array that it is in code that is never traced."""
    return cast(np.ndarray, value)


def namespace(*arrays: object) -> Any:
    """`jax.numpy` if any of the arrays is traced, else `numpy`."""
    return jnp if any(map(is_traced, arrays)) else np


def constant(value: Array) -> Array:
    """`value` with its gradient stopped, for a number such as a scale that cancels."""
    return jax.lax.stop_gradient(value) if is_traced(value) else value


def is_subnormal(array: Array) -> jax.Array:
    """Where a float is above 0 but so small that XLA's arithmetic takes it for 0."""
    info = np.finfo(array.dtype)
    bits = jax.lax.bitcast_convert_type(array, f"int{info.bits}")
    return (bits > 0) & (bits >> info.nmant == 0)


def as_one_call(function: Callable[..., Any], *arguments: Any, **hints: str) -> Any:
    """`function(*arguments)`, which XLA keeps as a call and does not inline.

    The hints are for speed alone, so this is a plain call if JAX no longer takes them.
    """
    try:
        from jax.experimental.xla_metadata import set_xla_metadata
    except ImportError:
        return function(*arguments)
    return set_xla_metadata(jax.jit(partial(function))(*arguments), inlineable="false", **hints)
