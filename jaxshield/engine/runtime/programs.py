"""Runs JAX functions from and to NumPy in float64, compiled once for each shape."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxshield.engine.runtime.cache import Cache
from jaxshield.modes import chosen_device, default_platform, own_settings

# XLA's search for the fastest products of matrices can take minutes, and saves little here.
GPU_OPTIONS: dict[str, Any] = {"xla_gpu_autotune_level": 0}

COMPILED: Cache[Any] = Cache(48)
_COMPILING = threading.RLock()  # Threads that need the same code compile it once.
_FEWEST_PINNED = 2**18
"""The bytes from which an array leaves a GPU through pinned memory."""


def on_cpu() -> bool:
    return default_platform() == "cpu"


def run(function: Callable[..., Any], *arguments: Any, brief: bool = False, **static: Any) -> Any:
    """`function(*arguments)` on the default device, from and to pytrees of NumPy arrays.

    Args:
        brief: the work is small beside compiling. On a CPU, compiling then takes half the time, and
            gives code that is half as fast.
        static: hashable keyword arguments, for which the code is compiled.
    """
    with own_settings():
        return to_host(compiled(function, *arguments, brief=brief, **static)(*arguments))


def compiled(
    function: Callable[..., Any], *arguments: Any, brief: bool = False, **static: Any
) -> Callable[..., Any]:
    """The compiled code for arguments of these shapes and types. Use it under `own_settings`."""
    leaves, structure = jax.tree.flatten(arguments)
    types = tuple([(np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves])
    key = function, structure, types, brief, chosen_device(), *static.items()
    with _COMPILING:
        # JAX keeps code for as long as its function lives, so it gets a short-lived one.
        return COMPILED.fetch(key, _compile, partial(function, **static), arguments, brief)


def to_host(arrays: Any) -> Any:
    """A pytree of device arrays as NumPy's. Large ones leave a GPU far faster by pinned memory."""

    def pinned(array: jax.Array) -> jax.Array:
        if array.nbytes < _FEWEST_PINNED:
            return array
        return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))

    return jax.device_get(arrays if on_cpu() else jax.tree.map(pinned, arrays))


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], brief: bool) -> Any:
    options: Any = {"xla_backend_optimization_level": 0} if brief else None
    return jax.jit(function).lower(*arguments).compile(options if on_cpu() else GPU_OPTIONS)
