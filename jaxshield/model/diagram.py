"""An influence diagram: chance nodes, decisions and utilities."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxshield.display import MOST_ITEMS, MOST_ROWS, Sheet, clip, more, some
from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import AxisLabels, axis_orders, is_labelled, new_order, tabulate
from jaxshield.model.arguments import check_items
from jaxshield.model.arrays import as_array, permute
from jaxshield.model.bands import Bands, bands_of, values_of
from jaxshield.model.constraints import AnyConstraint, States
from jaxshield.model.details import Details
from jaxshield.model.formulas import Formula
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, LabelIndex, as_tuple, check_distinct, check_names
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.node_collection import NodeCollection, children_by_name
from jaxshield.model.structure import Structure, Structured
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd

_MOST_UTILITY = 1e307
"""The most that the utilities may add up to in size, which leaves sums room below overflow."""


class Decision(Frozen):
    """A choice among `states`, made when the states of `parents` are known. Immutable.

    The other arguments are those of `Node`.

    Attributes:
        name: the decision's name.
        states: the labels of its options.
        parents: the names of the nodes that are known when it is taken.
        title, position, details: as in `Node`.

    Example:
        >>> decision = js.Decision("Umbrella", ["take", "leave"], ["Forecast"])
        >>> decision.states, decision.parents
        (('take', 'leave'), ('Forecast',))
    """

    name: str
    states: tuple[Label, ...]
    parents: tuple[str, ...]
    title: str | None
    position: tuple[float, float] | None
    details: Details | None

    def __init__(
        self,
        name: str,
        states: Sequence[Label] | Bands,
        parents: Sequence[str] = (),
        *,
        title: str | None = None,
        position: tuple[float, float] | None = None,
        values: Any = None,
        details: Details | None = None,
    ) -> None:
        looks = {"title": title, "position": position, "values": values, "details": details}
        self.__dict__.update(_decision_fields(Node(name, states, parents, **looks)))

    @property
    def bands(self) -> Bands | None:
        """The intervals that the states stand for, if they do."""
        return bands_of(self.states)

    @property
    def values(self) -> tuple[float, ...] | None:
        """A number for each state, or None if there are neither given nor default ones."""
        return values_of(self.states)

    def as_node(self, table: Any = None) -> Node:
        """A chance node in this decision's place, with P(choice | parents) as its table."""
        return Node(**vars(self), table=table)

    def replace(self, **changes: Any) -> "Decision":
        """A copy with some of the constructor's arguments changed."""
        return Decision(**vars(self) | changes)

    def __repr__(self) -> str:
        return "Decision" + repr(self.as_node()).removeprefix("Node")


def _decision_fields(node: Node) -> dict[str, Any]:
    fields = ("name", "states", "parents", "title", "position", "details")
    return {field: getattr(node, field) for field in fields}


@jax.tree_util.register_pytree_node_class
class Utility(Frozen):
    """What each joint state of `parents` is worth. The utilities of a diagram add.

    It is immutable, and a pytree of its table.

    Args:
        table: finite real numbers, with an axis for each parent in order. A Series, a frame or a
            dictionary is read by its labels, and needs every joint state.

    The other arguments are those of `Node`.

    Attributes:
        name: the utility's name.
        parents: the names of the nodes that it depends on.
        table: (*sizes of `parents`). In a diagram, each axis is in the order of that parent's
            states.
        title, position, details: as in `Node`.

    Example:
        >>> cost = js.Utility("Cost", ["Test"], {"yes": -10, "no": 0})
        >>> js.InfluenceDiagram([js.Decision("Test", ["no", "yes"]), cost])["Cost"].table.tolist()
        [0.0, -10.0]
    """

    name: str
    parents: tuple[str, ...]
    table: Array
    title: str | None
    position: tuple[float, float] | None
    details: Details | None
    _states: AxisLabels | None
    """The order in which `table` has each parent's states, where that is known."""
    _labelled: bool
    """Whether those labels came with the table, and not from a diagram that it was in."""

    def __init__(
        self,
        name: str,
        parents: Sequence[str],
        table: Any,
        *,
        title: str | None = None,
        position: tuple[float, float] | None = None,
        details: Details | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"A utility's name must be text and not empty, but is {name!r}.")
        parents = check_names(parents, f"The parents of {name!r}")
        what, labels = f"The table of {name!r}", None
        if isinstance(table, Formula):
            raise ModelError(
                f"{what} is a formula, which fills in probabilities. Give a number for each joint "
                "state of the parents, as an array or a dictionary."
            )
        if is_labelled(table):
            table, labels = tabulate(table, dict.fromkeys(parents), what)
        self.__dict__.update(
            name=name,
            parents=parents,
            table=_check_utilities(table, len(parents), what),
            title=title,
            position=None if position is None else as_tuple(position, f"The position of {name!r}"),
            details=details,
            _states=labels,
            _labelled=labels is not None,
        )

    def tree_flatten(self) -> tuple[Any, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "table"}
        return (self.table,), _Static(fields)

    @classmethod
    def tree_unflatten(cls, static: "_Static", leaves: Any) -> "Utility":
        return cls._unchecked(table=leaves[0], **static.fields)

    def replace(self, **changes: Any) -> "Utility":
        """A copy with some of the constructor's arguments changed.

        The table follows parents that are given in another order.
        """
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        new = Utility(**fields | changes)
        if "table" not in changes:
            axes = new_order(self.parents, new.parents, f"The parents of {self.name!r}")
            labels = self._states and tuple(
                [self._states[a] for a in axes or range(new.table.ndim)]
            )
            table = permute(new.table, {}, axes)
            new.__dict__.update(table=table, _states=labels, _labelled=self._labelled)
        return new

    def bind(self, states: States) -> "Utility":
        """For internal use: this utility, checked against and ordered by its parents' states."""
        what, axes = f"The table of {self.name!r}", {name: states[name] for name in self.parents}
        table = _check_utilities(self.table, len(axes), what)
        if self._states is not None:
            orders = axis_orders(self._states, axes, what, renaming=not self._labelled)
            table = permute(table, orders)
        if table.shape != (shape := tuple(map(len, axes.values()))):
            raise ModelError(
                f"{what} has shape {table.shape}. It needs {shape}: an axis for each of its "
                f"parents ({listing(self.parents)})."
            )
        bound = {"table": table, "_states": tuple(axes.values()), "_labelled": False}
        return Utility._unchecked(**vars(self) | bound)

    def __repr__(self) -> str:
        return f"Utility({self.name!r}, {list(self.parents)})"


class _Static:
    """All of a utility but its table: the static part of the pytree.

    The fields are compared as text, since the labels 1 and True are equal as values.
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self._key = repr(list(fields.values())), fields["details"]

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


def _check_utilities(values: Any, axes: int, what: str) -> Array:
    """A table of utilities as a read-only array of finite numbers, with so many axes."""
    table = as_array(values, what)
    if table.ndim != axes:
        raise ModelError(
            f"{what} has shape {table.shape}. It needs an axis for each of its {axes} parents, "
            "and no other."
        )
    if not is_traced(table):
        if not np.isfinite(table).all():
            raise ModelError(
                f"{what} has the entry {table[~np.isfinite(table)][0]}. Utilities must be finite; "
                "to forbid a choice, use a constraint."
            )
        table.flags.writeable = False
    return table


AnyNode = Node | Decision | Utility


class _Roles(NamedTuple):
    """The names of all nodes in their given order, and those of the decisions."""

    names: tuple[str, ...]
    decisions: tuple[str, ...]


@jax.tree_util.register_pytree_node_class
class InfluenceDiagram(NodeCollection, Structured):
    """A decision problem. Immutable, and a pytree of its tables, constraint weights and utilities.

    `model[name]` is a node of any of the three kinds, and iterating gives the names.

    Args:
        nodes: `Node`s, `Decision`s and `Utility`s, in any order.
        constraints: rules over chance nodes, decisions or both. The causes of chance nodes are
            shielded, and a choice under which a rule might not hold is forbidden.
        findings: `{name: label}` that holds in every query. On a decision, the choice made.

    The other arguments are those of `Network`.

    Attributes:
        utilities: the `Utility` nodes, in the order in which they were given.
        skeleton: a `Network` of all but the utilities. The decisions are nodes without tables.
        variables: `{name: states}` for the chance nodes and the decisions.
        findings, unsatisfiable, helpers, unconfirmed, details: as in `Network`.

    Example:
        >>> model = js.InfluenceDiagram([
        ...     js.Node("Rain", ["yes", "no"], table=[0.3, 0.7]),
        ...     js.Decision("Umbrella", ["take", "leave"]),
        ...     js.Utility("Comfort", ["Umbrella", "Rain"], [[70, 80], [0, 100]]),
        ... ])
        >>> model
        InfluenceDiagram(chance nodes: 1, decisions: 1, utilities: 1)
        >>> js.decide(model).action
        'take'
    """

    skeleton: Network
    utilities: tuple[Utility, ...]
    _roles: _Roles
    _checked: bool

    def __init__(
        self,
        nodes: Iterable[AnyNode],
        constraints: Iterable[AnyConstraint] = (),
        findings: Mapping[str, Label] | None = None,
        unsatisfiable: str = "error",
        *,
        helpers: Iterable[str] = (),
        unconfirmed: Iterable[str] = (),
        details: Details | None = None,
    ) -> None:
        nodes = check_items(nodes, AnyNode, "nodes")
        rules = check_items(constraints, AnyConstraint, "constraints")
        check_distinct([node.name for node in nodes], "The names of the nodes")
        utilities = [node for node in nodes if isinstance(node, Utility)]
        _refuse_uses({utility.name for utility in utilities}, nodes, rules, findings)
        skeleton = Network(
            [
                node.as_node() if isinstance(node, Decision) else node
                for node in nodes
                if not isinstance(node, Utility)
            ],
            rules,
            findings,
            unsatisfiable,
            helpers=helpers,
            unconfirmed=unconfirmed,
            details=details,
        )
        names = dict.fromkeys([*(node.name for node in nodes), *skeleton.names])
        decisions = [node.name for node in nodes if isinstance(node, Decision)]
        self.__dict__.update(
            skeleton=skeleton,
            utilities=_bound(utilities, skeleton.variables),
            _roles=_Roles(tuple(names), tuple(decisions)),
            _checked=True,
        )

    def tree_flatten(self) -> tuple[Any, _Roles]:
        return (self.skeleton, self.utilities), self._roles

    @classmethod
    def tree_unflatten(cls, roles: _Roles, leaves: Any) -> "InfluenceDiagram":
        return cls._trusted(skeleton=leaves[0], utilities=leaves[1], _roles=roles, _checked=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return InfluenceDiagram.tree_unflatten, self.tree_flatten()[::-1]

    def checked(self) -> "InfluenceDiagram":
        """This diagram, validated: `jax.tree.map` may have made its tables invalid."""
        return self if self._checked else self._validated

    @cached_property
    def _validated(self) -> "InfluenceDiagram":
        return InfluenceDiagram._trusted(
            skeleton=self.skeleton.checked(),
            utilities=_bound(self.utilities, self.variables),
            _roles=self._roles,
            _checked=True,
        )

    def replace(self, **changes: Any) -> "InfluenceDiagram":
        """A copy with some of the constructor's arguments changed."""
        arguments = "nodes constraints findings unsatisfiable helpers unconfirmed details"
        return InfluenceDiagram(**{a: getattr(self, a) for a in arguments.split()} | changes)

    def with_node(self, node: AnyNode) -> "InfluenceDiagram":
        """A copy with this node added, or in the place of the one that has its name."""
        (node,) = check_items([node], AnyNode, "nodes")
        return self.replace(nodes=(self._by_name | {node.name: node}).values())

    def children(self, name: str) -> tuple[str, ...]:
        """The names of the nodes that have this one as a parent."""
        return tuple(self._children.get(self[name].name, ()))

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        return children_by_name(self.nodes)

    def table(self, name: str) -> "pd.DataFrame | pd.Series":
        """A chance node's table as a pandas frame, or a utility's as a Series."""
        node = self.checked()[name]
        if isinstance(node, Decision):
            raise ModelError(f"{name!r} is a decision, and has no table. See decide(...).policy.")
        if isinstance(node, Node):
            return self.skeleton.table(name)
        import pandas as pd

        levels = [self.variables[parent] for parent in node.parents]
        index = pd.MultiIndex.from_product(levels, names=node.parents) if levels else None
        return pd.Series(np.ravel(node.table), index, name=node.name)

    @cached_property
    def _by_name(self) -> dict[str, AnyNode]:
        nodes: dict[str, AnyNode] = {n.name: n for n in (*self.skeleton.nodes, *self.utilities)}
        for name in self._roles.decisions:
            nodes[name] = Decision._trusted(**_decision_fields(self.skeleton[name]))
        return {name: nodes[name] for name in self.names}

    @property
    def nodes(self) -> tuple[AnyNode, ...]:
        """The nodes of all three kinds, in the order in which they were given."""
        return tuple(self._by_name.values())

    @property
    def chance(self) -> tuple[Node, ...]:
        """The chance nodes, in the order in which they were given."""
        return tuple([node for node in self.nodes if isinstance(node, Node)])

    @property
    def decisions(self) -> tuple[Decision, ...]:
        """The decisions, in the order in which they were given."""
        return tuple([node for node in self.nodes if isinstance(node, Decision)])

    @cached_property
    def traced(self) -> bool:
        """Whether any table, weight or utility is a JAX tracer."""
        return self.skeleton.traced or any(is_traced(u.table) for u in self.utilities)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the nodes of all three kinds, in the order of `nodes`."""
        return self._roles.names

    @cached_property
    def structure(self) -> Structure:  # pyright: ignore[reportIncompatibleVariableOverride]
        """For internal use: the skeleton's structure, which does not have the utilities."""
        return self.skeleton.structure

    @property
    def constraints(self) -> tuple[AnyConstraint, ...]:
        """The rules over chance nodes and decisions."""
        return self.skeleton.constraints

    def __getitem__(self, name: str) -> AnyNode:
        if name in self:
            return self._by_name[name]
        index = LabelIndex(self.names)
        if (number := index.find(name)) is None:
            raise ModelError(f"The model has no node {name!r}. {index.advice(name)}")
        return self._by_name[self.names[number]]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._by_name

    def _counts(self) -> dict[str, int]:
        return {
            "chance nodes": len(self.skeleton) - len(self._roles.decisions),
            "decisions": len(self._roles.decisions),
            "utilities": len(self.utilities),
            "constraints": len(self.constraints),
            "findings": len(self.findings),
        }

    def _sheet(self) -> Sheet:
        rows = []
        for node in self.nodes[:MOST_ROWS]:
            kind = "chance" if isinstance(node, Node) else type(node).__name__.lower()
            states = some(self.variables.get(node.name, ()))
            found = (
                f"finding: {clip(self.findings[node.name])}" if node.name in self.findings else ""
            )
            rows.append([clip(node.name), kind, states, some(node.parents), found])
        notes = [*more(len(self), "nodes"), *map(repr, self.constraints[:MOST_ITEMS])]
        notes += more(len(self.constraints), "constraints", MOST_ITEMS)
        return Sheet(repr(self), ["node", "kind", "states", "parents", ""], rows, notes)


def _refuse_uses(
    utilities: set[str], nodes: Sequence[AnyNode], rules: Sequence[AnyConstraint], findings: Any
) -> None:
    """Refuse a utility where a variable with states is needed."""
    for node in nodes:
        if used := [name for name in node.parents if name in utilities]:
            raise ModelError(
                f"The utility {used[0]!r} has the child {node.name!r}, but a utility has no states "
                f"to depend on. Give {node.name!r} the parents of {used[0]!r} instead. Utilities "
                "add without a node for their sum."
            )
    named = {"A constraint": [name for rule in rules for name in rule.nodes]}
    named["A finding"] = list(findings) if isinstance(findings, Mapping) else []
    for what, names in named.items():
        if used := [name for name in names if name in utilities]:
            raise ModelError(
                f"{what} names the utility {used[0]!r}, which has no states. Name its parents."
            )


def _bound(utilities: Iterable[Utility], variables: Variables) -> tuple[Utility, ...]:
    """The utilities, each checked against and ordered by the states of its parents."""
    bound = []
    for utility in utilities:
        for name in utility.parents:
            if name not in variables.numbers:
                raise ModelError(
                    f"The utility {utility.name!r} has an unknown parent, {name!r}. "
                    f"{variables.name_index.advice(name)}"
                )
        bound.append(utility.bind(variables.states))
    if sum(float(abs(u.table).max()) for u in bound if not is_traced(u.table)) > _MOST_UTILITY:
        raise ModelError(
            f"The utilities can add up to more than {_MOST_UTILITY:g} in size, and their sums "
            "could overflow. Use a larger unit; to forbid a choice, use a constraint."
        )
    return tuple(bound)
