"""Runs the fits' JAX functions in float64, compiled once for each shape."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxshield.engine.runtime.cache import Cache
from jaxshield.modes import chosen_device, default_platform, own_settings

COMPILED: Cache[Any] = Cache(48)


def on_cpu() -> bool:
    return default_platform() == "cpu"


def run(function: Callable[..., Any], *arguments: Any, brief: bool = False) -> Any:
    """`function(*arguments)` on the default device, from and to pytrees of NumPy arrays.

    Args:
        brief: the work is small beside compiling. On a CPU that is then done in half the time,
            for code that is half as fast.
    """
    leaves, structure = jax.tree.flatten(arguments)
    shapes = tuple(np.shape(leaf) for leaf in leaves)
    key = function, structure, shapes, brief, chosen_device()
    with own_settings():
        return jax.device_get(COMPILED.fetch(key, _compile, function, arguments, brief)(*arguments))


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], brief: bool) -> Any:
    options: Any = {"xla_backend_optimization_level": 0} if brief and on_cpu() else None
    # JAX keeps what it compiled for as long as the function lives, so it gets a short-lived one.
    return jax.jit(partial(function)).lower(*arguments).compile(options)
