"""The options that every query takes."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, TypedDict

import numpy as np
from jax.typing import DTypeLike
from opt_einsum.paths import get_path_fn

from jaxshield.errors import OptionError, check_choice, listing

WORK_LIMIT = 2e11
"""Multiply-adds for one case, a few minutes' work, past which a query is refused by default."""


class RunOptions(TypedDict, total=False):
    """The fields of `Options`, as the keyword arguments of a call."""

    backend: str
    dtype: DTypeLike
    optimize: str | Callable[..., Any] | None
    memory_limit: float | None
    work_limit: float
    progress: bool | None
    distributed: bool


@dataclass(frozen=True)
class Options:
    """How a query is run. None of these changes an exact answer beyond rounding.

    Every query takes these as keyword arguments; the class checks them and holds their defaults.
    Among best states that tie, and among samples, the options can change which are given.

    Args:
        backend: "jax" compiles, "numpy" does not, and "auto" compiles once that pays.
        dtype: "float64" or "float32". Under a JAX transformation the caller's precision holds.
        optimize: any opt_einsum optimiser, or its name, in place of the built-in search.
        memory_limit: bytes of working memory, the result aside. By default half of what is free,
            and at most 4 GiB on a CPU.
        work_limit: multiply-adds for one case, past which `TooLarge` is raised.
        progress: whether to show a bar. By default long work shows one on a terminal.
        distributed: share the rows among the processes of `jax.distributed`. Each must make the
            same call, and each gets the whole result.

    Example:
        >>> js.Options().backend
        'auto'
        >>> net = js.Network([js.Node("Rain", ["yes", "no"], table=[0.25, 0.75])])
        >>> js.marginals(net, backend="numpy", memory_limit=1e8)["Rain"].tolist()
        [0.25, 0.75]
    """

    backend: str = "auto"
    dtype: Any = "float64"
    optimize: Any = None
    memory_limit: float | None = None
    work_limit: float = WORK_LIMIT
    progress: bool | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        check_choice("backend", self.backend, ("auto", "jax", "numpy"))
        try:
            dtype = np.dtype(self.dtype).name
        except TypeError:
            dtype = self.dtype
        check_choice("dtype", dtype, ("float64", "float32"))
        object.__setattr__(self, "dtype", dtype)
        for name in ("memory_limit", "work_limit"):
            limit = getattr(self, name)
            positive = isinstance(limit, int | float | np.number) and limit > 0
            if not (positive or (name == "memory_limit" and limit is None)):
                raise OptionError(f"{name} must be a number above 0, such as 2e9, not {limit!r}.")
        if self.optimize is not None and not callable(self.optimize):
            try:
                get_path_fn(self.optimize)
            except (KeyError, TypeError, AttributeError):
                raise OptionError(
                    f"optimize={self.optimize!r} is not an opt_einsum optimiser. "
                    "Give a PathOptimizer, or a name such as 'greedy' or 'dp'."
                ) from None

    @staticmethod
    def of(given: RunOptions) -> "Options":
        """The options in a call's keyword arguments."""
        if not given:
            return DEFAULTS
        if unknown := given.keys() - _NAMES:
            raise OptionError(
                f"{listing(sorted(unknown))}: no such option. "
                f"Those common to all queries are {listing(_NAMES)}."
            )
        return Options(**given)


DEFAULTS = Options()
_NAMES = [field.name for field in fields(Options)]
