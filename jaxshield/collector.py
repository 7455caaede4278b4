"""Pausing Python's cycle collector while many small objects are made that form no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Every so many new objects set off a scan of the whole heap, which JAX's modules make slow."""
    running = gc.isenabled()
    if running:  # Otherwise another thread may switch it on in between, and it would stay off.
        gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
