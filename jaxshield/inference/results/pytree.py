"""Declaring a result class as a dataclass that passes through `jit`, `vmap` and `tree_map`.

    @result
    class Answer:
        values: Array  # A leaf: JAX may put a tracer, or any other object, in its place.
        names: tuple[str, ...] = static()
        labels: "pd.Index | None" = dropped(default=None)

JAX rebuilds a result by calling its class, so a `__post_init__` must not look into the leaves.
"""

from dataclasses import MISSING, dataclass, field, fields
from typing import Any, TypeVar, dataclass_transform

import jax

from jaxshield.tracing import is_traced

_Class = TypeVar("_Class", bound=type)


def has_values(leaf: Any) -> bool:
    """Whether a leaf can be printed: it is no tracer, and no mere shape from `jax.eval_shape`."""
    return not (is_traced(leaf) or isinstance(leaf, jax.ShapeDtypeStruct))


def static(*, default: Any = MISSING) -> Any:
    """A field that is part of the tree's structure: hashable, and compiled for by its value."""
    return field(default=default, metadata={"role": "static"})


def dropped(*, default: Any) -> Any:
    """A field that is no part of the tree: a result that JAX has rebuilt has the `default`."""
    return field(default=default, metadata={"role": "dropped"})


@dataclass_transform(eq_default=False, field_specifiers=(field, static, dropped))
def result(cls: _Class) -> _Class:
    """Make a class a dataclass and a pytree. It keeps its own `__eq__` and `__repr__`.

    A field with `init=False` is a constant of the class, and stays out of the tree.
    """
    made: Any = dataclass(cls, eq=False, repr=False)
    names: dict[str, list[str]] = {"leaf": [], "static": [], "dropped": []}
    for entry in fields(made):
        if entry.init:
            names[entry.metadata.get("role", "leaf")].append(entry.name)
    return jax.tree_util.register_dataclass(made, names["leaf"], names["static"], names["dropped"])
