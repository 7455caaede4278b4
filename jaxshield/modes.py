"""JAX's global state: its devices, forked processes, and the caller's settings.

A call from and to NumPy must give the same answer whatever the caller has configured, so
jaxshield's JAX code runs inside `own_settings`.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias

import jax

from jaxshield.errors import OptionError

Device: TypeAlias = Any
"""A `jax.Device`, for which JAX declares no type."""

_forked = False


def _note_fork() -> None:
    """Runs in a new child process. If JAX no longer says whether it has started, assume so."""
    global _forked
    bridge = sys.modules.get("jax._src.xla_bridge")
    _forked = getattr(bridge, "backends_are_initialized", lambda: True)()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def forked() -> bool:
    """Whether this process was forked after JAX had started its threads. JAX would hang in it."""
    return _forked


def chosen_device() -> Device | str | None:
    """The device or platform that `jax.default_device` names."""
    return jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]


def default_platform() -> str:
    """Where JAX computes by default, or "cpu" if that device has no float64."""
    chosen = chosen_device()
    platform = getattr(chosen, "platform", chosen) or jax.default_backend()
    return platform if platform in ("gpu", "cuda", "rocm") else "cpu"


def local_devices(platform: str) -> list[Device]:
    """This process's devices, or just the one that `jax.default_device` names."""
    chosen = chosen_device()
    if getattr(chosen, "platform", None) == platform:
        return [chosen]
    return jax.local_devices(backend=platform)


def free_on_device(platform: str) -> float:
    """The bytes that are free on the fullest of `local_devices`, or 8 GiB if that is not known."""
    try:
        stats = [device.memory_stats() or {} for device in local_devices(platform)]
    except RuntimeError:  # A program is being exported for a platform that is not here.
        stats = [{}]
    return min(x.get("bytes_limit", 2**33) - x.get("bytes_in_use", 0) for x in stats)


@cache
def inline_cpu() -> Device:
    """A CPU device that runs a program on the calling thread.

    JAX's default CPU device hands all but the smallest programs to another thread, which takes
    longer than one case of a small network does. Making a client is not public in JAX, so the
    default device is the fallback.
    """
    default = jax.local_devices(backend="cpu")[0]
    try:
        from jaxlib.xla_client import make_cpu_client

        return make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]
    except (ImportError, TypeError):
        return default


@contextmanager
def numpy_rules() -> Iterator[None]:
    """Promote types and ranks as NumPy does, for code that adds to the caller's trace."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@contextmanager
def own_settings() -> Iterator[None]:
    """The JAX settings for work from and to NumPy, in place of the caller's.

    They are: float64, `jit` enabled, NumPy's promotion rules, transfers allowed, no checks for NaN
    or inf, no mesh, and a default device that has float64. In a process where JAX would hang, this
    raises `OptionError`.
    """
    if _forked:
        raise OptionError(
            "This call needs JAX, which hangs in a process that was forked after it had started. "
            'Make the workers with multiprocessing.get_context("spawn").'
        )
    with (
        jax.enable_x64(True),
        numpy_rules(),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.default_device(chosen_device() or _float64_device()),
        _no_mesh(),
    ):
        yield


def _float64_device() -> Device | None:
    """A CPU device if JAX's default backend has no float64, and otherwise None."""
    platform = default_platform()
    return None if platform == jax.default_backend() else local_devices(platform)[0]


@contextmanager
def _no_mesh() -> Iterator[None]:
    if jax.sharding.get_abstract_mesh().empty:
        yield
    else:
        with jax.set_mesh(None):
            yield
