"""Pausing Python's cycle collector while many small objects are made that form no cycles."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Switch the cycle collector off for a block of code, and back on if it was on.

    Making many objects sets off scans of the whole heap, which are slow once JAX is imported.
    """
    running = gc.isenabled()
    if running:  # Otherwise another thread may switch it on in between, and it would stay off.
        gc.disable()
    try:
        yield
    finally:
        if running:
            gc.enable()
