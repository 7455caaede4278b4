"""A Markov network: variables and non-negative factors, with no arcs."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax

from jaxshield.display import Sheet, clip, first, more, some
from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import align
from jaxshield.model.arrays import check_weights
from jaxshield.model.bands import numeric_states
from jaxshield.model.frozen import FrozenModel
from jaxshield.model.labels import Label, check_names
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced


@jax.tree_util.register_pytree_node_class
class MarkovNetwork(FrozenModel):
    """A distribution proportional to a product of factors. Immutable, and a pytree of its tables.

    Args:
        variables: `{name: states}`.
        factors: `(names, table)` pairs. A table is (*names' states), with weights of at least 0. A
            Series, a frame or a dictionary is read by its labels.

    Attributes:
        variables: a mapping `{name: states}`.
        names: a tuple of the variables' names.
        factors: a tuple of `(names, read-only array)` pairs.
        traced: whether any table is a JAX tracer.

    Example:
        >>> states = {"A": ["up", "down"], "B": ["up", "down"]}
        >>> net = js.MarkovNetwork(states, [(["A", "B"], [[3, 1], [1, 3]])])
        >>> js.marginals(net, {"A": "up"})["B"].round(2).tolist()
        [0.75, 0.25]
    """

    variables: Variables
    factors: tuple[tuple[tuple[str, ...], Array], ...]

    def __init__(
        self,
        variables: Mapping[str, Sequence[Label]],
        factors: Iterable[tuple[Sequence[str], Any]],
    ) -> None:
        if not isinstance(variables, Mapping):
            raise ModelError("The variables of a Markov network must be {name: states}.")
        if isinstance(factors, Mapping) or not isinstance(factors, Iterable):
            raise ModelError("The factors of a Markov network must be a list of (names, table).")
        names = check_names(variables, "The variables")
        known = Variables({name: numeric_states(variables[name], name) for name in names})
        checked = tuple(_check_factor(known, factor) for factor in factors)
        self.__dict__.update(variables=known, factors=checked, _validated=None)

    def tree_flatten(self) -> tuple[Any, Any]:
        """For JAX: the tables are the leaves."""
        scopes = tuple(names for names, _ in self.factors)
        return [table for _, table in self.factors], (self.variables, scopes)

    @classmethod
    def tree_unflatten(cls, static: Any, tables: Any) -> "MarkovNetwork":
        """For JAX: a network that is validated on first use."""
        variables, scopes = static
        return cls._unchecked(variables=variables, factors=tuple(zip(scopes, tables, strict=True)))

    def __reduce__(self) -> tuple[Any, ...]:
        return MarkovNetwork.tree_unflatten, self.tree_flatten()[::-1]

    @cached_property
    def _validated(self) -> "MarkovNetwork | None":
        """A validated copy. The constructor sets this to None, as its result needs none."""
        return MarkovNetwork(self.variables.states, self.factors)

    def checked(self) -> "MarkovNetwork":
        """This network with its tables validated, which they are not after `jax.tree.map`."""
        return self._validated or self

    @cached_property
    def traced(self) -> bool:
        """Whether any table is a JAX tracer."""
        return any(is_traced(table) for _, table in self.factors)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the variables, in the order in which they were given."""
        return self.variables.names

    def __repr__(self) -> str:
        return f"MarkovNetwork(variables: {len(self.variables)}, factors: {len(self.factors)})"

    def _repr_html_(self) -> str:
        rows = [[clip(name), some(states)] for name, states in first(self.variables.items())]
        notes = more(len(self.variables), "variables")
        return Sheet(repr(self), ["variable", "states"], rows, notes).html()


def _check_factor(variables: Variables, factor: Any) -> tuple[tuple[str, ...], Array]:
    if not isinstance(factor, Sequence) or len(factor) != 2:
        raise ModelError(f"A factor must be a pair (names, table), not {factor!r}.")
    numbers = variables.select(check_names(factor[0], "The variables of a factor"))
    names = check_names([variables.names[n] for n in numbers], "The variables of a factor")
    what = f"The factor on {listing(names)}"
    table = check_weights(align(factor[1], {name: variables[name] for name in names}, what), what)
    shape = tuple(variables.sizes[number] for number in numbers)
    if table.shape != shape:
        raise ModelError(f"{what} has shape {table.shape}. It needs one axis a variable: {shape}.")
    return names, table
