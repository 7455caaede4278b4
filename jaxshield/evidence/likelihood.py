"""Uncertain observations: a weight for each state of a node, or the states that it may be in."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxshield.errors import EvidenceError, ModelError, listing
from jaxshield.evidence.row_index import NO_INDEX, RowIndex
from jaxshield.model.alignment import Labels, is_labelled, is_pandas, label_order, last_axis_labels
from jaxshield.model.arrays import as_array, check_weights, permute
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import AnyOf, as_label, is_missing, one_or_many, plain
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd

Key = str | tuple[str, ...]
"""What a likelihood is about: one node, or several of one size."""


@jax.tree_util.register_pytree_node_class
class Likelihood(Frozen):
    """Uncertain evidence on a node: how likely the observation is under each of its states.

    It is a pytree, and queries can be differentiated by its numbers. Under a tuple of names it
    covers several nodes of one size at once, and is (names, states) or (rows, names, states).

    Args:
        weights: (states,), or (rows, states) for a table of such observations. A Series or a
            dictionary is read by its labels, and a frame by those of its columns.
        log: the weights' natural logarithms instead, such as a neural network's logits. -inf rules
            a state out, and so does a number more than 1e6 below the largest in its row.

    Attributes:
        weights, log: the array that was given, and None for the other.
        values: whichever of the two was given.
        states: the label of each position on the last axis, or None if they came without labels.
        index: the index of the pandas frame that the rows came from, or None.

    Example:
        >>> net = js.Network([js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])])
        >>> js.marginals(net, {"Rain": js.Likelihood([0.8, 0.2])})["Rain"].round(2).tolist()
        [0.5, 0.5]
    """

    weights: Array | None = None
    log: Array | None = None
    states: Labels | None = None
    row_index: RowIndex = NO_INDEX

    def __init__(self, weights: Any = None, *, log: Any = None) -> None:
        if (weights is None) == (log is None):
            raise EvidenceError("Give a Likelihood either weights or log=, their logarithms.")
        values = weights if log is None else log
        if is_labelled(values):
            if hasattr(values, "coords") and values.ndim > 2:
                raise EvidenceError(
                    "A Likelihood with three axes is read by position, as (rows, names, states). "
                    "Put the axes and their labels in that order, and pass .to_numpy()."
                )
            table = values.to_pandas() if hasattr(values, "coords") else values
            if is_pandas(table) and table.ndim == 2:
                self.__dict__["row_index"] = RowIndex(table.index)
            values, self.__dict__["states"] = as_evidence(
                last_axis_labels, values, "state", "A Likelihood"
            )
        field = "weights" if log is None else "log"
        self.__dict__[field] = _checked(values, log is not None, "A Likelihood")

    @classmethod
    def of(cls, values: Array, log: bool, states: Labels | None = None) -> "Likelihood":
        """For internal use: a likelihood whose numbers are neither checked nor copied."""
        return cls._trusted(**{"log" if log else "weights": values}, states=states)

    def tree_flatten(self) -> tuple[Any, Any]:
        """For JAX: the weights or their logarithms are the leaf."""
        return (self.weights, self.log), (self.states, self.row_index)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Likelihood":
        """For JAX: a likelihood that is not checked until a query takes it."""
        weights, log = leaves
        return cls._unchecked(weights=weights, log=log, states=static[0], row_index=static[1])

    def __repr__(self) -> str:
        states = "" if self.states is None else f", for {listing(self.states)}"
        return f"Likelihood({self.weights if self.log is None else f'log={self.log}'}{states})"

    @property
    def values(self) -> Array:
        """The weights or their logarithms, whichever was given."""
        values = self.weights if self.log is None else self.log
        assert values is not None
        return values

    @property
    def index(self) -> "pd.Index | None":
        """The index of the frame that the numbers came from."""
        return self.row_index.of(len(self.values)) if np.ndim(self.values) == 2 else None

    def with_values(self, values: Array) -> "Likelihood":
        """For internal use: a copy with other `values`, which are not checked, and no index."""
        return Likelihood.of(values, self.log is not None, self.states)

    def rows(self, key: Key) -> int | None:
        """For internal use: its number of rows under `key`, or None if it holds for every row."""
        shape, one = np.shape(self.values), (len(key),) if isinstance(key, tuple) else ()
        if len(shape) - len(one) not in (1, 2) or shape[-1 - len(one) : -1] != one:
            axes = f"{len(key)} names, states" if one else "states"
            raise EvidenceError(
                f"{subject(key)} has shape {shape}. It needs one weight a state: "
                f"({axes}) or (rows, {axes})."
            )
        return shape[0] if len(shape) - len(one) == 2 else None

    def by_name(self, names: tuple[str, ...]) -> "Likelihood":
        """For internal use: a copy with the rows of a frame in the order of `names`."""
        if (index := self.index) is None:
            return self
        if self.row_index == NO_INDEX:
            return self.with_values(self.values)
        order = as_evidence(label_order, list(index), "node", names, subject(names))
        return self.with_values(permute(self.values, {0: order}))

    def bind(self, key: Key, variables: Variables, nodes: Sequence[int]) -> "Likelihood":
        """For internal use: a checked copy, in the order of the states of the numbered `nodes`."""
        what, log = subject(key), self.log is not None
        values = _checked(self.values, log, what)
        if self.states is not None:
            # Nodes with the same states share a `LabelIndex`, and are matched once.
            representatives = {
                id(variables.state_indexes[node]): variables.names[node] for node in nodes
            }
            orders = {
                kind: as_evidence(label_order, self.states, name, variables[name], what)
                for kind, name in representatives.items()
            }
            places = np.array([orders[id(variables.state_indexes[node])] for node in nodes], int)
            if places.shape[-1] == values.shape[-1] and (np.diff(places) != 1).any():
                places = places[(None,) * (values.ndim - 2)] if values.ndim > 1 else places[0]
                values = namespace(values).take_along_axis(values, places, axis=-1)
        for node in nodes:
            if variables.sizes[node] != values.shape[-1]:
                raise EvidenceError(
                    f"{what} has shape {values.shape}. It needs one weight a state along its last "
                    f"axis, and {variables.names[node]!r} has {variables.sizes[node]} states."
                )
        return Likelihood.of(values, log)


@jax.tree_util.register_pytree_node_class
class OneOf(Frozen, AnyOf):
    """Evidence that a node is in one of some states. `one_of` makes it."""

    def tree_flatten(self) -> tuple[Any, Any]:
        # The text keeps the label True apart from the label 1.
        return (), (self.labels, repr(self))

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "OneOf":
        return cls._unchecked(labels=static[0])

    def __repr__(self) -> str:
        return f"one_of({list(self.labels)})"

    def bind(self, key: Key, variables: Variables, nodes: Sequence[int]) -> Likelihood:
        """A weight of 1 for each of the states, and of 0 for the others."""
        (node,) = nodes
        weights = np.zeros(variables.sizes[node])
        weights[variables.codes(node, self)] = 1
        return Likelihood.of(weights, log=False)


def one_of(labels: Any) -> OneOf:
    """Evidence that a node is in one of these states, without saying which. It holds for all rows.

    It also names several states in a finding, a count, `k_of_n`, `with_row` and `m[name, ...]`. For
    a node with bands, a number stands for its band.

    Example:
        >>> net = js.Network([js.Node("Pain", ["none", "mild", "severe"], table=[0.6, 0.3, 0.1])])
        >>> js.marginals(net, {"Pain": js.one_of(["mild", "severe"])})["Pain"].round(2).tolist()
        [0.0, 0.75, 0.25]
    """
    if isinstance(labels, Mapping) or any(map(is_traced, jax.tree.leaves(labels))):
        raise EvidenceError(
            "one_of takes a list of labels that are not traced. For weights, or states that "
            "differ from row to row, use a Likelihood."
        )
    chosen = one_or_many(labels)
    if not chosen or any(map(is_missing, chosen)):
        raise EvidenceError("one_of needs at least one label, and no blanks. List the states.")
    # As text, a float such as 1.125 could be read with its thousands marked.
    labels = [
        x if type(x) is float and not x.is_integer() else as_label(x) for x in map(plain, chosen)
    ]
    return OneOf._unchecked(labels=tuple(labels))


def check_uncertain(key: Any, value: Any) -> Likelihood | OneOf:
    """Check that `value` is uncertain evidence that `key`, a name or a tuple of names, can take.

    Under a tuple, the rows of a frame are put in the order of the names.
    """
    if isinstance(key, tuple) and key and isinstance(value, Likelihood):
        return value.by_name(key)
    if isinstance(key, tuple) or not isinstance(value, Likelihood | OneOf):
        raise EvidenceError(
            f"The evidence on {key!r} is a {type(value).__name__}. Give a name, or a tuple of "
            "names, and Likelihood(weights) or Likelihood(log=...)."
        )
    return value


def subject(key: Key) -> str:
    """The start of a message about the likelihood under a key."""
    return f"The Likelihood of {f'({listing(key, 4)})' if isinstance(key, tuple) else repr(key)}"


def as_evidence(check: Callable[..., Any], *arguments: Any) -> Any:
    """Call a check from `model`, and raise any `ModelError` as an `EvidenceError`."""
    try:
        return check(*arguments)
    except ModelError as error:
        raise EvidenceError(str(error)) from None


def _checked(values: Any, log: bool, what: str) -> Array:
    array = as_evidence(as_array if log else check_weights, values, what)
    if array.dtype.kind == "c":
        raise EvidenceError(f"{what} holds complex numbers. Give real ones.")
    if log and isinstance(array, np.ndarray):
        if not array.max(initial=0) < np.inf:
            where = np.argwhere(~(array < np.inf))[0].tolist()
            raise EvidenceError(
                f"{what} has the logarithm {array[tuple(where)]} at {where}. "
                "Each must be a finite number, or -inf for a weight of 0."
            )
        array.flags.writeable = False
    return array
