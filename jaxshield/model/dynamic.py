"""A dynamic Bayesian network: one step of nodes, repeated over time."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.display import Sheet, more, some
from jaxshield.errors import ModelError, TooLarge, check_whole, listing
from jaxshield.model.arguments import check_items
from jaxshield.model.bands import bands_of, given_values, values_of
from jaxshield.model.constraints import AnyConstraint, over
from jaxshield.model.frozen import FrozenModel
from jaxshield.model.labels import check_distinct
from jaxshield.model.network import Network, trusted_copy
from jaxshield.model.node import Node
from jaxshield.model.node_collection import NodeCollection, children_by_name
from jaxshield.model.structure import Structure
from jaxshield.model.variables import Variables

if TYPE_CHECKING:
    import pandas as pd

MOST_UNROLLED = 5_000_000
"""The most nodes that `unroll` makes."""

LATER = "[t]"
"""The suffix that names a node's table at the later steps, as "[0]" names that at step 0."""

_BEFORE = "[t-1]"
"""The suffix that names a node one step earlier."""
_NOT_COPIED = {"position": None, "details": None}
"""The fields that the copies of a node in an unrolled network leave empty."""


def previous(name: str) -> str:
    """The name of a node one step earlier, to list among the parents in a `DynamicNetwork`.

    Example:
        >>> js.previous("State")
        'State[t-1]'
    """
    if not isinstance(name, str) or not name:
        raise ModelError(f"previous takes the name of a node, as text, not {name!r}.")
    if name.endswith(_BEFORE):
        raise ModelError(
            f"A node can look back one step only. To reach further, add a node that copies "
            f"{name!r}, and look back at that."
        )
    return name + _BEFORE


def earlier(parent: str) -> str | None:
    """The node that a name from `previous` stands for. None for any other name."""
    return parent.removesuffix(_BEFORE) if parent.endswith(_BEFORE) else None


def at_step(name: str, step: int) -> str:
    """The name of a node's copy in an unrolled network."""
    return f"{name}[{step}]"


class Steps(NamedTuple):
    """All of a dynamic network but its arrays: the static part of the pytree.

    The three structures are those of the `DynamicNetwork`'s networks of the same names.
    """

    template: Structure
    initial: Structure
    transition: Structure
    stand_ins: tuple[int, ...]
    """The nodes that have a table of their own at step 0."""
    carried: tuple[int, ...]
    """The nodes that the next step looks back at."""


@jax.tree_util.register_pytree_node_class
class DynamicNetwork(NodeCollection, FrozenModel):
    """One step of nodes, repeated over time. Immutable, and a pytree of its tables and weights.

    `net[name]` is a node of the step, and iterating gives the names.

    Args:
        nodes: the nodes of a step. A parent is a node of the same step, or `previous(name)`.
        first: for each node that looks back, one of the same name and states that stands in for it
            at step 0. Any other node may have one too.
        constraints: rules over the nodes of one step. They hold, shielded, at every step.

    Attributes:
        template: a `Network` with every table once: the nodes, their stand-ins as `"name[0]"`, and
            then a uniform root for each `previous(name)` in use. It holds the parameters, and its
            own distribution means nothing.

    Example:
        >>> wear = js.Node("Wear", ["good", "worn"], [js.previous("Wear")], [[0.9, 0.1], [0, 1]])
        >>> sign = js.Node("Sign", ["quiet", "loud"], ["Wear"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.DynamicNetwork([wear, sign], [js.Node("Wear", wear.states, table=[1, 0])])
        >>> js.marginals(net, {"Sign": ["quiet", "loud"]})["Wear", "worn"].round(2).tolist()
        [[0.0, 0.28]]
        >>> net.unroll(2).names
        ('Wear[0]', 'Sign[0]', 'Wear[1]', 'Sign[1]')
    """

    steps: Steps
    template: Network

    def __init__(
        self,
        nodes: Iterable[Node],
        first: Iterable[Node] = (),
        constraints: Iterable[AnyConstraint] = (),
    ) -> None:
        nodes, first = check_items(nodes, Node, "nodes"), check_items(first, Node, "first nodes")
        rules = check_items(constraints, AnyConstraint, "constraints")
        _check_step(nodes, rules)
        given = _stand_ins(nodes, first)
        wanted = {earlier(parent) for node in nodes for parent in node.parents}
        carried = tuple([number for number, node in enumerate(nodes) if node.name in wanted])
        roots = [_root(nodes[number]) for number in carried]
        transition = Network([*nodes, *roots], rules)
        try:
            initial = Network([given.get(node.name) or node for node in nodes], rules)
        except ModelError as error:
            raise ModelError(f"At step 0, with the nodes of first=: {error}") from None
        stand_ins = tuple([number for number, node in enumerate(nodes) if node.name in given])
        renamed = [_copy(initial.nodes[n], name=at_step(nodes[n].name, 0)) for n in stand_ins]
        if taken := [node.name for node in renamed if node.name in initial]:
            raise ModelError(f"The name {taken[0]!r} is that of another node at step 0. Change it.")
        template = Network(
            [*transition.nodes[: len(nodes)], *renamed, *roots],
            transition.constraints,
        )
        structures = template.structure, initial.structure, transition.structure
        self.__dict__.update(steps=Steps(*structures, stand_ins, carried), template=template)

    def tree_flatten(self) -> tuple[Any, Steps]:
        return (self.template.tables[: self.table_count], self.constraints), self.steps

    @classmethod
    def tree_unflatten(cls, steps: Steps, leaves: Any) -> "DynamicNetwork":
        tables, constraints = leaves
        roots = [_uniform(steps.initial.variables.sizes[node]) for node in steps.carried]
        template = Network.tree_unflatten(steps.template, ((*tables, *roots), constraints))
        return cls._trusted(steps=steps._replace(template=template.structure), template=template)

    def __reduce__(self) -> tuple[Any, ...]:
        return DynamicNetwork.tree_unflatten, self.tree_flatten()[::-1]

    def with_template(self, template: Network) -> "DynamicNetwork":
        """For internal use: a copy with another `template`, which must have the same nodes."""
        steps = self.steps._replace(template=template.structure)
        return DynamicNetwork._trusted(steps=steps, template=template)

    def checked(self) -> "DynamicNetwork":
        """This network, validated: `jax.tree.map` may have made its tables invalid."""
        return self if self.template.checked() is self.template else self._validated

    @cached_property
    def _validated(self) -> "DynamicNetwork":
        return self.with_template(self.template.checked())

    def replace(self, **changes: Any) -> "DynamicNetwork":
        """A copy with some of the constructor's arguments changed."""
        kept = {name: getattr(self, name) for name in ("nodes", "first", "constraints")}
        return DynamicNetwork(**kept | changes)

    @property
    def table_count(self) -> int:
        """For internal use: how many of the template's nodes hold parameters. Its roots follow."""
        return len(self) + len(self.steps.stand_ins)

    @cached_property
    def initial_sources(self) -> list[int]:
        """For internal use: for each node of `initial`, the template's node with its table."""
        stand_ins = {node: len(self) + place for place, node in enumerate(self.steps.stand_ins)}
        return [stand_ins.get(node, node) for node in range(len(self))]

    @property
    def transition_sources(self) -> list[int]:
        """For internal use: for each node of `transition`, the template's node with its table."""
        return [*range(len(self)), *range(self.table_count, len(self.template))]

    @cached_property
    def initial(self) -> Network:
        """Step 0 as a `Network`, with the nodes in the order of `names`."""
        return self._slice(self.steps.initial, self.initial_sources)

    @cached_property
    def transition(self) -> Network:
        """A later step as a `Network`: the nodes, and then a uniform root for each `previous`."""
        return self._slice(self.steps.transition, self.transition_sources)

    def _slice(self, structure: Structure, sources: Sequence[int]) -> Network:
        """One step as a network of that structure, with the tables of the template's `sources`."""
        template = self.template.checked()
        tables = [template.packed_tables[source] for source in sources]
        return trusted_copy(template, structure=structure, tables=tables)

    @collector_paused()
    def unroll(self, steps: int) -> Network:
        """The first `steps` steps as a `Network`, with nodes named like `"State[0]"`.

        All copies of a node share one table, and each step has the constraints.
        """
        steps = check_whole("steps", steps, 1)
        if steps * len(self) > MOST_UNROLLED:
            raise TooLarge(
                f"{steps:,} steps would make over {MOST_UNROLLED:,} nodes. Give the dynamic "
                "network itself to the query, which needs no copy of a step."
            )
        net, nodes, rules = self.checked(), [], []
        stand_ins = {node.name: node for node in net.first}
        for step in range(steps):
            names = {name: at_step(name, step) for name in net.names}
            names |= {previous(name): at_step(name, step - 1) for name in net.names}
            for node in net.nodes:
                node = node if step else stand_ins.get(node.name, node)
                parents = tuple([names[parent] for parent in node.parents])
                nodes.append(_copy(node, name=names[node.name], parents=parents, **_NOT_COPIED))
            rules += [over(rule, [names[name] for name in rule.nodes]) for rule in net.constraints]
        return Network(nodes, rules)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The nodes of a step, in the order in which they were given."""
        return self.template.nodes[: len(self)]

    @cached_property
    def first(self) -> tuple[Node, ...]:
        """The nodes that stand in for others at step 0."""
        stand_ins = self.template.nodes[len(self) : self.table_count]
        return tuple(
            _copy(node, name=self.names[number])
            for node, number in zip(stand_ins, self.steps.stand_ins, strict=True)
        )

    def children(self, name: str) -> tuple[str, ...]:
        """The names of the nodes that have this one as a parent, in a step after the first.

        For a node's name they are in its own step. For `previous(name)` they are in the next.
        """
        node = earlier(name) if isinstance(name, str) else None
        parent = self[name].name if node is None else previous(self[node].name)
        return tuple(self._children.get(parent, ()))

    @cached_property
    def _children(self) -> dict[str, list[str]]:
        return children_by_name(self.nodes)

    def table(self, name: str) -> "pd.DataFrame":
        """A node's table as in `Network.table`. That of a stand-in is under `"name[0]"`."""
        if name not in self.template.names[len(self) : self.table_count]:
            name = self[name].name
        return self.template.table(name)

    @property
    def constraints(self) -> tuple[AnyConstraint, ...]:
        """The rules that hold at every step."""
        return self.template.constraints

    @property
    def carried(self) -> tuple[int, ...]:
        """For internal use: the numbers of the nodes that the next step looks back at."""
        return self.steps.carried

    @property
    def variables(self) -> Variables:
        """`{name: states}` for the nodes of a step."""
        return self.steps.initial.variables

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the nodes of a step, in the order in which they were given."""
        return self.variables.names

    @property
    def traced(self) -> bool:
        """Whether any table or weight is a JAX tracer."""
        return self.template.traced

    def __getitem__(self, name: str) -> Node:
        return self.template.nodes[self.variables.number(name)]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.variables.numbers

    def _counts(self) -> dict[str, int]:
        parents = [parent for above in self.steps.template.parents[: len(self)] for parent in above]
        back = sum(parent >= len(self) for parent in parents)
        return {
            "nodes": len(self),
            "arcs": len(parents) - back,
            "arcs from the step before": back,
            "constraints": len(self.constraints),
        }

    def _sheet(self) -> Sheet:
        step = self.template._sheet()
        notes = more(len(self), "nodes", len(step.rows))
        notes += [note for note in step.notes if not note.endswith("more nodes")]
        if self.first:
            notes.append(f"with other tables at step 0: {some([n.name for n in self.first])}")
        return Sheet(repr(self), step.header, step.rows[: len(self)], notes)


def _check_step(nodes: Sequence[Node], rules: Sequence[AnyConstraint]) -> None:
    """Refuse nodes and constraints that use `previous` where they may not, or wrongly."""
    if not nodes:
        raise ModelError("A dynamic network has no nodes. Give it those of one step.")
    check_distinct([node.name for node in nodes], "The names of the nodes")
    variables = Variables({node.name: node.states for node in nodes})
    for node in nodes:
        if earlier(node.name) is not None:
            raise ModelError(
                f"The name {node.name!r} stands for a node of the step before, which only a parent "
                "can be. Give the node a name of its own."
            )
        for name in map(earlier, node.parents):
            if name is not None and name not in variables:
                raise ModelError(
                    f"Node {node.name!r} looks back at an unknown node, {name!r}. "
                    + variables.name_index.advice(name)
                )
    for rule in rules:
        if back := [name for name in rule.nodes if earlier(name) is not None]:
            raise ModelError(
                f"{rule!r} reaches into the step before, but a constraint holds within one step. "
                f"Put zeros in the table of a node that has {back[0]!r} for a parent."
            )


def _stand_ins(nodes: Sequence[Node], first: Sequence[Node]) -> dict[str, Node]:
    """The nodes of `first` by name, checked against those that they stand in for."""
    check_distinct([node.name for node in first], "The names in first=")
    variables = Variables({node.name: node.states for node in nodes})
    for node in first:
        if node.name not in variables:
            raise ModelError(
                f"first= holds {node.name!r}, which is not a node of the step. "
                + variables.name_index.advice(node.name)
            )
        if repr(node.states) != repr(states := variables[node.name]):
            raise ModelError(
                f"In first=, {node.name!r} has the states {listing(node.states)}. Give it those "
                f"that it has at later steps, in their order: {listing(states)}."
            )
        if node.bands not in (None, bands_of(states)):
            raise ModelError(f"In first=, {node.name!r} has other bands than at later steps.")
        if given_values(node.states) not in (None, values_of(states)):
            raise ModelError(
                f"In first=, {node.name!r} has other values than at later steps. They hold at "
                "every step, so give them to the node of the step."
            )
        if any(map(earlier, node.parents)):
            raise ModelError(
                f"In first=, {node.name!r} looks back, but nothing comes before step 0. "
                "Give it parents of its own step only."
            )
    # Bands and values belong to the variable, so a stand-in need not repeat them.
    given = {n.name: _copy(n, states=variables[n.name]) for n in first}
    if lacking := [n.name for n in nodes if any(map(earlier, n.parents)) and n.name not in given]:
        raise ModelError(
            f"Step 0 has no step before it, so each node that looks back needs a stand-in there. "
            f"Add {listing(lacking)} to first=, as in first=[Node({lacking[0]!r}, states, "
            "table=...)]. Leave out the table if it is to be fitted."
        )
    return given


def _copy(node: Node, **changes: Any) -> Node:
    """The node with changes that leave its table as it is, and so need no check."""
    return Node._trusted(**vars(node) | changes)


def _uniform(states: int) -> np.ndarray:
    return np.full(states, 1 / states)


def _root(node: Node) -> Node:
    """The node one step earlier, as a uniform root."""
    return Node(previous(node.name), node.states, table=_uniform(len(node.states)))
