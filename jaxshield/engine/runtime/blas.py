"""Running linear algebra on one thread, where the matrices are small."""

from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any


def one_blas_thread() -> AbstractContextManager[Any]:
    """A context in which NumPy's and SciPy's BLAS use one thread.

    On small matrices their threads only wait for each other, for long if the cores are busy.
    """
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    import_module("scipy.linalg")  # A controller knows only the libraries that are loaded already.
    return ThreadpoolController()
