"""Rules over several nodes: counts, equality, or any table of weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import AxisLabels, axis_orders, is_labelled, tabulate
from jaxshield.model.arrays import check_weights, permute
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, LabelIndex, check_names, one_or_many, state_mask
from jaxshield.tracing import Array, is_traced

States = Mapping[str, tuple[Label, ...]]


def _check_nodes(nodes: Any) -> tuple[str, ...]:
    nodes = check_names(nodes, "The nodes of a constraint")
    if not nodes:
        raise ModelError("A constraint has no nodes. Name at least one.")
    return nodes


@jax.tree_util.register_pytree_node_class
class Constraint(Frozen):
    """A rule that gives a weight to each joint state of some nodes. 0 forbids a state.

    Args:
        nodes: the names of the nodes.
        table: (*nodes' states): weights of at least 0, with an axis for each node in order. A
            Series, a frame or a dictionary is read by its labels, and needs every joint state.

    Attributes:
        nodes: a tuple of the names.
        table: the weights, as a read-only array.

    Example:
        >>> coins = [js.Node(name, ["heads", "tails"], table=[0.5, 0.5]) for name in "AB"]
        >>> rule = js.Constraint(["A", "B"], [[0, 1], [1, 2]])
        >>> js.marginals(js.Network(coins, [rule]))["A"].round(2).tolist()
        [0.25, 0.75]
    """

    nodes: tuple[str, ...]
    table: Array
    _states: AxisLabels | None = None
    """The order in which `table` has each node's states, where that is known."""
    _labelled: bool = False
    """As `Node._labelled`: whether the user gave `_states`, and not a network."""

    def __init__(self, nodes: Sequence[str], table: Any) -> None:
        nodes = _check_nodes(nodes)
        what = f"The constraint on {listing(nodes)}"
        if is_labelled(table):
            table, labels = tabulate(table, dict.fromkeys(nodes), what)
            self.__dict__.update(_states=labels, _labelled=True)
        table = check_weights(table, what)
        if not is_traced(table) and not table.any():
            raise ModelError(f"{what} forbids everything. Give some state a weight above 0.")
        self.__dict__.update(nodes=nodes, table=table)

    def tree_flatten(self) -> tuple[Any, Any]:
        """For JAX: the table is the only leaf."""
        return (self.table,), (self.nodes, self._states, self._labelled)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Constraint":
        """For JAX: a constraint whose table is not checked."""
        nodes, states, labelled = static
        return cls._unchecked(nodes=nodes, table=leaves[0], _states=states, _labelled=labelled)

    def __repr__(self) -> str:
        return f"Constraint([{listing(self.nodes)}])"

    def bind(self, states: States) -> "Constraint":
        """For internal use: a copy that is checked and ordered by a network's `{name: states}`."""
        what = f"The constraint on {listing(self.nodes)}"
        table, axes = Constraint(self.nodes, self.table).table, {n: states[n] for n in self.nodes}
        if self._states is not None:
            orders = axis_orders(self._states, axes, what, renaming=not self._labelled)
            table = permute(table, orders)
        shape = tuple(map(len, axes.values()))
        if table.shape != shape:
            raise ModelError(f"{what} has shape {table.shape}. It needs one axis a node: {shape}.")
        return Constraint._unchecked(nodes=self.nodes, table=table, _states=tuple(axes.values()))


@jax.tree_util.register_static
@dataclass(frozen=True, repr=False)
class Count:
    """The rule that from `low` to `high` of the nodes are on. Node i is on in `labels[i]`."""

    nodes: tuple[str, ...]
    labels: tuple[tuple[Label, ...], ...]
    low: int
    high: int

    def __repr__(self) -> str:
        return f"count_between([{listing(self.nodes)}], low={self.low}, high={self.high})"

    def masks(self, states: States) -> list[np.ndarray]:
        """For each node, which of its states count as on."""
        pairs = zip(self.nodes, self.labels, strict=True)
        return [state_mask(states[name], labels) for name, labels in pairs]

    def bind(self, states: States) -> "Count":
        """This constraint, with each label as its node spells it."""
        spelled = []
        for name, labels in zip(self.nodes, self.labels, strict=True):
            positions = LabelIndex(states[name]).positions(labels, name, "A constraint counts")
            spelled.append(tuple(states[name][position] for position in positions))
        return Count(self.nodes, tuple(spelled), self.low, self.high)


@jax.tree_util.register_static
@dataclass(frozen=True, repr=False)
class Comparison:
    """The rule that the nodes' labels are all equal, or all different."""

    nodes: tuple[str, ...]
    equal: bool

    def __repr__(self) -> str:
        return f"all_{'equal' if self.equal else 'different'}([{listing(self.nodes)}])"

    def classes(self, states: States) -> list[np.ndarray]:
        """For each node, a number for each state. States with matching labels share a number."""
        known: list[Label] = []
        classes = []
        for name in self.nodes:
            of_node, index = LabelIndex(states[name]), LabelIndex(tuple(known))
            numbers = []
            for position, label in enumerate(states[name]):
                number = index.find(label)
                # The match must hold both ways, or "a" and "A" of one node would fall together.
                if number is None or of_node.find(known[number]) != position:
                    number = len(known)
                    known.append(label)
                numbers.append(number)
            classes.append(np.array(numbers))
        return classes

    def bind(self, states: States) -> "Comparison":
        """This constraint, checked against the states of its nodes."""
        if self.equal and not set.intersection(*(set(c.tolist()) for c in self.classes(states))):
            raise ModelError(f"{self} can never hold: its nodes have no label in common.")
        return self


AnyConstraint = Constraint | Count | Comparison
Counted = Sequence[str] | Mapping[str, Any]


def over(rule: AnyConstraint, nodes: Sequence[str]) -> AnyConstraint:
    """The same rule over nodes of other names, given in the order of `rule.nodes`."""
    if isinstance(rule, Constraint):
        return Constraint._trusted(**vars(rule) | {"nodes": tuple(nodes)})
    return replace(rule, nodes=tuple(nodes))


def count_between(
    nodes: Counted, state: Any = None, low: int = 0, high: int | None = None
) -> Count:
    """The constraint that from `low` to `high` of the nodes, bounds included, are in `state`.

    Args:
        nodes: their names. Where the states that count differ between nodes, give `{name: label or
            labels}` and no `state`.
        state: a label, or a list of labels that all count.
        low, high: by default 0 and the number of nodes.

    Example:
        >>> coins = [js.Node(name, ["heads", "tails"], table=[0.5, 0.5]) for name in "ABC"]
        >>> rule = js.count_between(["A", "B", "C"], "heads", low=2, high=3)
        >>> js.marginals(js.Network(coins, [rule]))["A"].round(2).tolist()
        [0.75, 0.25]
    """
    if isinstance(nodes, Mapping) != (state is None):
        raise ModelError("Give either a list of nodes and a state, or {name: label} alone.")
    names = _check_nodes(nodes)
    chosen = nodes if isinstance(nodes, Mapping) else dict.fromkeys(names, state)
    labels = tuple(one_or_many(chosen[name]) for name in names)
    if not all(labels):
        raise ModelError(f"No state of {names[labels.index(())]!r} is counted. Name at least one.")
    high = len(names) if high is None else high
    whole = isinstance(low, Integral) and isinstance(high, Integral)
    if not (whole and 0 <= low <= min(high, len(names))):
        raise ModelError(
            f"A count from {low!r} to {high!r} of {len(names)} nodes can never hold. Give whole "
            "numbers with 0 <= low <= high, and low at most the number of nodes."
        )
    return Count(names, labels, int(low), min(int(high), len(names)))


def at_least_one(nodes: Counted, state: Any = None) -> Count:
    """The constraint that at least one node is in `state`. The arguments are as in `count_between`.

    Example:
        >>> coins = [js.Node(name, ["heads", "tails"], table=[0.5, 0.5]) for name in "AB"]
        >>> net = js.Network(coins, [js.at_least_one(["A", "B"], "heads")])
        >>> js.marginals(net)["A"].round(2).tolist()
        [0.67, 0.33]
    """
    return count_between(nodes, state, low=1)


def at_most_one(nodes: Counted, state: Any = None) -> Count:
    """The constraint that at most one node is in `state`. The arguments are as in `count_between`.

    Example:
        >>> coins = [js.Node(name, ["heads", "tails"], table=[0.5, 0.5]) for name in "AB"]
        >>> net = js.Network(coins, [js.at_most_one({"A": "heads", "B": "tails"})])
        >>> js.marginals(net)["A"].round(2).tolist()
        [0.33, 0.67]
    """
    return count_between(nodes, state, high=1)


def exactly_one(nodes: Counted, state: Any = None) -> Count:
    """The constraint that exactly one node is in `state`. The arguments are as in `count_between`.

    Example:
        >>> doors = [js.Node(name, ["prize", "empty"], table=[0.5, 0.5]) for name in "ABCD"]
        >>> net = js.Network(doors, [js.exactly_one(["A", "B", "C", "D"], "prize")])
        >>> js.marginals(net)["A"].round(2).tolist()
        [0.25, 0.75]
    """
    return count_between(nodes, state, low=1, high=1)


def all_equal(nodes: Sequence[str]) -> Comparison:
    """The constraint that the named nodes all take the same label.

    Example:
        >>> coins = [js.Node(name, ["heads", "tails"], table=[0.75, 0.25]) for name in "AB"]
        >>> js.marginals(js.Network(coins, [js.all_equal(["A", "B"])]))["A"].round(2).tolist()
        [0.9, 0.1]
    """
    return Comparison(_check_nodes(nodes), equal=True)


def all_different(nodes: Sequence[str]) -> Comparison:
    """The constraint that no two of the named nodes take the same label.

    Example:
        >>> seats = [js.Node(name, [1, 2, 3], table=[0.5, 0.25, 0.25]) for name in "AB"]
        >>> net = js.Network(seats, [js.all_different(["A", "B"])])
        >>> js.marginals(net, {"A": 1})["B"].round(2).tolist()
        [0.0, 0.5, 0.5]
    """
    return Comparison(_check_nodes(nodes), equal=False)
