"""What a caller can do when exact inference is refused, in the terms of the call that was made."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import jax

from jaxshield.errors import Intractable, unrolled
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.tracing import is_traced

P = ParamSpec("P")
T = TypeVar("T")

Remedy = str | Callable[[Mapping[str, Any]], str | None]
"""A clause to follow "You can", or a function of the call's arguments that gives one or None."""

OBSERVE = "observe more nodes that have children"

EXACT_SHIELDS: dict[str, Remedy] = dict.fromkeys(["fitted", "method"], lambda given: None)
"""Turns off the advice to fit a shield or to sample, for a call that changes or varies tables."""

_NEED_UNROLLING = ("fitted", "method", "condition")
"""The remedies that a dynamic network has only once it is unrolled."""


def advises(**remedies: Remedy) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that puts remedies into the `Intractable` errors of a public function.

    The engine knows why it refuses, but not which arguments the user's call has. So each remedy is
    named for the argument that it needs, which also lets the command line keep those that it has. A
    function that takes `**options` also advises raising the limit that was met. Where one public
    function calls another, only the outer one advises.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def advised(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except Intractable as error:
                if _called_by_library(inspect.currentframe()):
                    raise
                signature = inspect.signature(function)
                given = signature.bind(*args, **kwargs).arguments
                general = {k: x if isinstance(x, str) else x(given) for k, x in remedies.items()}
                limits = error.limits if "options" in signature.parameters else ()
                # The refusal's own remedies are the more precise, where this call can use them.
                specific = {k: x for k, x in error.remedies.items() if general.get(k, x)}
                if isinstance(given.get("net"), DynamicNetwork):
                    specific |= {
                        k: f"{specific[k]} on {unrolled()}"
                        for k in _NEED_UNROLLING
                        if k in specific
                    }
                general = {k: x for k, x in general.items() if k not in (*specific, *error.futile)}
                error.remedies = {name: f"raise {name}=" for name in limits} | specific
                error.remedies |= {k: x for k, x in general.items() if x}
                raise

        return advised

    return decorate


def _called_by_library(frame: FrameType | None) -> bool:
    """Whether the function running in `frame` was called by jaxshield, and not by a user's code.

    The command line counts as a user.
    """
    caller = frame and frame.f_back
    package = str(caller.f_globals.get("__name__")).split(".") if caller else []
    return package[:1] == ["jaxshield"] and package[1:2] != ["cli"]


def fewer_nodes(given: Mapping[str, Any]) -> str | None:
    """The advice to ask for fewer nodes, unless the call asks for just one."""
    nodes = given.get("nodes")
    one = isinstance(nodes, str) or (isinstance(nodes, list | tuple) and len(nodes) < 2)
    return (
        None
        if one or isinstance(given.get("net"), InfluenceDiagram)
        else "ask for fewer nodes with nodes="
    )


def approximate(given: Mapping[str, Any]) -> str | None:
    """The approximate methods of `marginals` that take this model and evidence."""
    net = given["net"]
    if isinstance(net, InfluenceDiagram):
        return None
    if isinstance(net, DynamicNetwork):
        return f'approximate with method="loopy" on {unrolled()}'
    arrays = jax.tree.leaves(given.get("evidence"))
    # Loopy propagation would undo a saved shield, and needs each group as one table.
    plain = not (getattr(net, "shielded", None) or getattr(net, "constraints", None))
    methods = ['method="sampling"'] * (
        not (getattr(net, "traced", False) or any(map(is_traced, arrays)))
    )
    methods += ['method="loopy"'] * plain
    return f"approximate with {' or '.join(methods)}" if methods else None


def other_nodes(given: Mapping[str, Any]) -> str | None:
    """The advice on `nodes=` for `most_probable`, where either maxima or sums may be dear."""
    if given.get("nodes") is None:
        return "name the nodes that matter with nodes=, which sums out the others"
    return "name fewer nodes with nodes=, or leave that out so that none is summed"
