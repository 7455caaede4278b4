"""Running linear algebra on one thread, where the matrices are small."""

from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any


def one_blas_thread(scipy: bool = True) -> AbstractContextManager[Any]:
    """A context in which NumPy's and SciPy's BLAS use one thread.

    On small matrices their threads only wait for each other, for long if the cores are busy.
    With `scipy=False` only NumPy's is sure to be limited, which saves importing SciPy's.
    """
    return _thread_pools(scipy).limit(limits=1, user_api="blas")


@cache
def _thread_pools(scipy: bool) -> Any:
    from threadpoolctl import ThreadpoolController

    if scipy:  # A controller knows only the libraries that are loaded already.
        import_module("scipy.linalg")
    return ThreadpoolController()
