"""The class `Network`. Its edits are carried out by `editing` and `restating`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.display import MOST_ITEMS, MOST_ROWS, Sheet, clip, more, some
from jaxshield.errors import check_choice
from jaxshield.model.arguments import (
    check_findings,
    check_items,
    expand_one_of,
    node_numbers,
    refuse_ambiguous_order,
)
from jaxshield.model.constraints import AnyConstraint
from jaxshield.model.details import Details
from jaxshield.model.experience import Experience
from jaxshield.model.frozen import read_only
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import AnyOf, Label, check_distinct
from jaxshield.model.node import Node
from jaxshield.model.node_collection import NodeCollection
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.records import Mask, ShieldRecord
from jaxshield.model.structure import Structure, Structured, parents_first
from jaxshield.model.variables import Variables
from jaxshield.packing import unpack
from jaxshield.tracing import is_traced

if TYPE_CHECKING:
    import pandas as pd


class _Unpacked:
    """The attribute `tables` of a network whose tables are `Part`s of one traced vector.

    Each access slices them out anew, because cached slices could outlive the trace that made them.
    Any other network has `tables` in its `__dict__`, which takes precedence over this descriptor.
    """

    def __get__(self, net: "Network", _: type | None = None) -> tuple[Any, ...]:
        return self if net is None else jax.tree.map(unpack, net.packed_tables)


@jax.tree_util.register_pytree_node_class
class Network(NodeCollection, Structured):
    """A discrete Bayesian network. Immutable, and a pytree of its tables and constraint weights.

    `net[name]` is a `Node`. `len`, `in` and iteration go by the names of the nodes.

    Args:
        nodes: the nodes, in any order.
        constraints: rules over the nodes. Queries shield the rules' causes from them.
        findings: `{name: label}` that holds in every query. `one_of(labels)` in place of a label
            adds a child such as "Size is small or medium", which takes the finding "yes".
        unsatisfiable: "error" refuses a constraint that some possible state of its parents makes
            impossible; "exclude" rules such parent states out.
        helpers: names of nodes that only serve the representation, and are summed out.
        shielded: set by `shield` on the network that it makes. Such a network is refused once the
            tables that its shield covers have changed. None makes it a plain network.
        unconfirmed: set by `load`: names of nodes whose findings a file had entered, until the
            caller has chosen to keep or drop them.
        details: what else a model file says of the network, kept for saving it again.

    Attributes:
        nodes: a tuple of the `Node`s, in the order given.
        names: their names, in that order.
        variables: a mapping `{name: states}`.
        tables: one for each node: an array (*parents' states, states), a noisy table, a gate or
            None.
        constraints: a tuple of the constraints.
        findings, unsatisfiable, helpers, unconfirmed, details: as in the arguments.
        shielded: None, or for a network that `shield` made, a record with the `error`, `certified`
            and `log_findings` of its `Shielded`. Raises `ShieldError` if the shield is stale.
        traced: whether any table or weight is a JAX tracer.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> grass = js.Node("Grass", ["wet", "dry"], ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([rain, grass])
        >>> net.names, net["Grass"].table.shape
        (('Rain', 'Grass'), (2, 2))
        >>> net.without_node("Rain")["Grass"].table.round(2).tolist()
        [0.26, 0.74]
    """

    tables = _Unpacked()
    constraints: tuple[AnyConstraint, ...]
    _checked: "Network | bool"
    """True if the network is known to be valid. Else False, or the copy that `checked` has made."""

    def __init__(
        self,
        nodes: Iterable[Node],
        constraints: Iterable[AnyConstraint] = (),
        findings: Mapping[str, Label] | None = None,
        unsatisfiable: str = "error",
        *,
        helpers: Iterable[str] = (),
        shielded: ShieldRecord | None = None,
        unconfirmed: Iterable[str] = (),
        details: Details | None = None,
    ) -> None:
        check_choice("unsatisfiable", unsatisfiable, ("error", "exclude"))
        nodes = [node.checked() for node in check_items(nodes, Node, "nodes")]
        if isinstance(findings, Mapping) and any(isinstance(x, AnyOf) for x in findings.values()):
            nodes, findings = expand_one_of(nodes, findings)
        check_distinct([node.name for node in nodes], "The names of the nodes")
        variables = Variables({node.name: node.states for node in nodes})
        parents = tuple(
            node_numbers(variables, node.parents, f"Node {node.name!r} has an unknown parent")
            for node in nodes
        )
        tables = tuple([node.bound_table(variables.states) for node in nodes])
        zeros = [node.bound_zeros(variables.states) for node in nodes]
        findings = check_findings(variables, findings or {})
        helpers = frozenset(variables.names[number] for number in variables.select(helpers))
        structure = Structure(
            variables=variables,
            parents=parents,
            order=parents_first(variables.names, parents),
            looks=tuple((node.title, node.position) for node in nodes),
            findings=findings,
            unsatisfiable=unsatisfiable,
            helpers=helpers,
            shielded=shielded,
            fitted_zeros=tuple([(number, mask) for number, mask in enumerate(zeros) if mask]),
            unconfirmed=frozenset(unconfirmed).intersection(findings) - helpers,
            experience=tuple(
                (number, counts)
                for number, node in enumerate(nodes)
                if node._experience and (counts := node.bound_experience(variables)) is not None
            ),
            node_details=tuple(
                [(n, node.details) for n, node in enumerate(nodes) if node.details is not None]
            ),
            details=details,
        )
        rules = check_items(constraints, AnyConstraint, "constraints")
        for rule in rules:
            node_numbers(variables, rule.nodes, "A constraint names an unknown node")
        refuse_ambiguous_order(nodes, rules)
        self.__dict__.update(
            structure=structure,
            tables=tables,
            constraints=tuple(rule.bind(variables.states) for rule in rules),
            _checked=shielded is None,
        )

    def tree_flatten(self) -> tuple[Any, Structure]:
        """For JAX: the tables and constraints are the leaves, and the structure is static."""
        return (self.tables, self.constraints), self.structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Any) -> "Network":
        """For JAX: a network from `(tables, constraints)`, which is validated on first use."""
        if structure.experience or structure.fitted_zeros:
            arrays = jax.tree.leaves(leaves)
            if not arrays or any(map(is_traced, arrays)):
                structure = structure.unfitted
        return cls._restored(structure, *leaves)

    @classmethod
    def _restored(cls, structure: Structure, tables: Any, constraints: Any) -> "Network":
        return cls._unchecked(
            structure=structure, tables=tables, constraints=constraints, _checked=False
        )

    @classmethod
    def of_parts(cls, structure: Structure, tables: Any, constraints: Any) -> "Network":
        """For internal use: a traced network whose arrays are `Part`s of packed vectors.

        They must be valid. Queries take the vectors whole, and so need no traced operation for each
        table.
        """
        return cls._unchecked(
            structure=structure,
            packed_tables=tables,
            constraints=jax.tree.map(unpack, constraints),
            traced=True,
            _checked=True,
        )

    @cached_property
    def packed_tables(self) -> tuple[Any, ...]:
        """For internal use: `tables`, except that a `Part` is not sliced out of its vector."""
        return self.tables

    def __reduce__(self) -> tuple[Any, ...]:
        return Network._restored, (self.structure, self.tables, self.constraints)

    def checked(self) -> "Network":
        """This network with its tables and its shield validated. Every query calls this.

        The constructor checks tables, but `jax.tree.map` can put any numbers in their place, and an
        edit can make a shield stale.
        """
        if self._checked is True:
            return self
        if self._checked is False:
            states = self.variables.states
            tables = tuple(node.checked().bound_table(states) for node in self.nodes)
            rules = tuple(rule.bind(states) for rule in self.constraints)
            valid = trusted_copy(self, tables=tables, constraints=rules, checked=True)
            if self.structure.shielded is not None:
                from jaxshield.model.binding import check_shield

                valid = trusted_copy(valid, tables=check_shield(valid))
            self.__dict__["_checked"] = valid
        return self.__dict__["_checked"]

    def replace(self, **changes: Any) -> "Network":
        """A copy with some of the constructor's arguments changed."""
        arguments = ("nodes", "constraints", "findings", "unsatisfiable", "helpers", "details")
        kept: dict[str, Any] = {name: getattr(self, name) for name in arguments}
        kept |= {"shielded": self.structure.shielded, "unconfirmed": self.unconfirmed}
        net = Network(**kept | changes)
        # A node that was built anew around the same table keeps its fitted zeros too.
        same = {
            number: mask
            for node, mask in self.structure.fitted_zeros
            if (number := net.variables.numbers.get(self.names[node])) is not None
            and _same_table(self.tables[node], net.tables[number])
        }
        return with_fitted_zeros(net, same | dict(net.structure.fitted_zeros)) if same else net

    def with_node(self, node: Node) -> "Network":
        """A copy with this node added, or in the place of the one that has its name."""
        return _editing().with_node(self.checked(), node)

    def without_node(self, name: str) -> "Network":
        """A copy without a node and its finding. Each child loses its arc as in `without_arc`."""
        return _editing().without_node(self.checked(), name)

    def rename(self, names: Mapping[str, str]) -> "Network":
        """A copy with nodes renamed by `{old: new}`, wherever they are named."""
        return _editing().rename(self.checked(), names)

    def with_arc(self, parent: str, child: str) -> "Network":
        """A copy with the same distribution, in which `child` has `parent` as its last parent.

        Each row is repeated for the parent's states, and its experience is shared among them. A
        noisy table gets a link without effect, and `k_of_n` a parent that it does not count.
        """
        return _editing().with_arc(self.checked(), parent, child)

    def without_arc(self, parent: str, child: str) -> "Network":
        """A copy without an arc, which keeps P(child given its other parents).

        The rows are averaged by P(parent given the others), without the findings, and their
        experience is added up. A noisy table or a gate keeps its form if the parent is
        independent of the others, and is otherwise written out in full.
        """
        return _editing().without_arc(self.checked(), parent, child)

    def with_states(self, name: str, states: Any) -> "Network":
        """A copy in which a node has other states. Tables, findings and constraints follow.

        A state that is added has probability 0, and uniform rows in the node's children. Where a
        state is dropped, the node's rows are normalised. Where states are merged, the children's
        rows are averaged by those states' probabilities, given each child's other parents.

        Args:
            states: the labels, which are matched to the old ones. If their number is the same and
                none has moved, a new label renames its place. Or `{old: new}`, to rename or
                merge. Or `Bands`, which share out the node's old bands by their overlap, unless
                they keep a label for another interval.
        """
        from jaxshield.model.restating import with_states

        return with_states(self.checked(), name, states)

    def with_row(self, name: str, given: Any, probabilities: Any) -> "Network":
        """A copy with one row of a node's table set.

        Args:
            given: `{parent: label}` for all parents, or their labels in order. `one_of(labels)`
                in place of a label sets several rows.
            probabilities: (states,), or `{label: probability}`, or one label that is certain.
        """
        return _editing().with_row(self.checked(), name, given, probabilities)

    def children(self, name: str) -> tuple[str, ...]:
        """The names of the nodes that have this one as a parent."""
        return tuple([self.names[n] for n in self.structure.children[self.variables.number(name)]])

    def table(self, name: str) -> "pd.DataFrame":
        """A node's table as a pandas frame, which `Node` takes back.

        It has a row for each joint state of the parents, with a level of the index for each parent,
        and a column for each state. A noisy table or a gate is written out in full, if it is small
        enough.
        """
        from jaxshield.model.views import table_frame

        return table_frame(self.checked(), name)

    @cached_property
    @collector_paused()
    def nodes(self) -> tuple[Node, ...]:
        """The nodes, in the order in which they were given."""
        structure, names = self.structure, self.names
        labels = tuple(self.variables.states.values())
        zeros = {names[node]: mask for node, mask in structure.fitted_zeros}
        nodes = tuple(
            Node._trusted(
                name=name,
                states=self.variables.states[name],
                parents=tuple(names[parent] for parent in parents),
                table=table,
                title=title,
                position=position,
                _checked=self._checked is True,
                _parent_states=tuple([labels[parent] for parent in parents]),
                _fitted_zeros=zeros.get(name),
            )
            for name, parents, table, (title, position) in zip(
                names, structure.parents, self.tables, structure.looks, strict=True
            )
        )
        for number, counts in structure.experience:
            node = nodes[number]
            node.__dict__["_experience"] = Experience(counts, node._parent_states)
        for number, details in structure.node_details:
            nodes[number].__dict__["details"] = details
        return nodes

    @cached_property
    def traced(self) -> bool:
        """Whether any table or weight is a JAX tracer."""
        return any(map(is_traced, jax.tree.leaves((self.tables, self.constraints))))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the nodes, in the order in which they were given."""
        return self.structure.variables.names

    @property
    def shielded(self) -> ShieldRecord | None:
        """What `shield` guarantees of this network. Raises `ShieldError` if that is stale."""
        return self.structure.shielded and self.checked().structure.shielded

    def __getitem__(self, name: str) -> Node:
        return self.nodes[self.variables.number(name)]

    def __contains__(self, name: object) -> bool:
        return name in self.variables.numbers

    def _counts(self) -> dict[str, int]:
        return {
            "nodes": len(self),
            "arcs": sum(map(len, self.structure.parents)),
            "constraints": len(self.constraints),
            "findings": len(self.findings),
        }

    def _sheet(self) -> Sheet:
        """The table of nodes that printing and notebooks show."""
        rows = []
        for node in self.nodes[:MOST_ROWS]:
            gate = node.table if isinstance(node.table, KOfN) else None
            marks = {
                f"finding: {clip(self.findings.get(node.name))}": node.name in self.findings,
                "helper": node.name in self.helpers,
                "noisy": isinstance(node.table, NoisyMax),
                repr(gate): gate is not None,
                "no table": node.table is None,
            }
            remark = ", ".join(mark for mark in marks if marks[mark])
            rows.append([clip(node.name), some(node.states), some(node.parents), remark])
        notes = [*more(len(self), "nodes"), *map(repr, self.constraints[:MOST_ITEMS])]
        notes += more(len(self.constraints), "constraints", MOST_ITEMS)
        return Sheet(repr(self), ["node", "states", "parents", ""], rows, notes)


def _editing() -> ModuleType:
    """The module `editing`, imported late because it imports this one."""
    from jaxshield.model import editing

    return editing


def trusted_copy(
    net: Network,
    *,
    structure: Structure | None = None,
    tables: Iterable[Any] | None = None,
    constraints: tuple[AnyConstraint, ...] | None = None,
    checked: bool | None = None,
) -> Network:
    """A copy of `net` with some fields replaced, made without the constructor's validation.

    The caller vouches that the fields fit one another. A copy of a network of packed tables (see
    `Network.of_parts`) is packed too, so its `tables` may be taken from `net.packed_tables`.

    Args:
        tables: one for each node of the structure. A writable array among them is copied.
        checked: whether the copy counts as validated, with its shield. If not, its first use
            validates it. By default it counts as `net` does.
    """
    packed = "tables" not in vars(net)
    tables = net.packed_tables if tables is None else read_only(tuple(tables))
    return Network._trusted(
        structure=net.structure if structure is None else structure,
        constraints=net.constraints if constraints is None else constraints,
        _checked=net._checked is True if checked is None else checked,
        **({"packed_tables": tables, "traced": True} if packed else {"tables": tables}),
    )


def with_fitted_zeros(net: Network, masks: Mapping[int, Mask]) -> Network:
    """The network with these as its `Structure.fitted_zeros`."""
    zeros = tuple(sorted(masks.items()))
    return trusted_copy(net, structure=replace(net.structure, fitted_zeros=zeros))


def with_experience(net: Network, experience: Mapping[int, np.ndarray]) -> Network:
    """The network with new experience for some nodes: sealed arrays that fit their tables."""
    known = tuple(sorted({**dict(net.structure.experience), **experience}.items()))
    return trusted_copy(net, structure=replace(net.structure, experience=known))


def without_experience(net: Network, nodes: set[int]) -> Network:
    """The network with no experience for some nodes."""
    kept = tuple([pair for pair in net.structure.experience if pair[0] not in nodes])
    return trusted_copy(net, structure=replace(net.structure, experience=kept))


def _same_table(first: Any, second: Any) -> bool:
    """Whether two tables are one object, or hold equal concrete arrays."""
    if first is second:
        return True
    left, right = jax.tree.leaves(first), jax.tree.leaves(second)
    concrete = len(left) == len(right) and not any(map(is_traced, left + right))
    return concrete and all(map(np.array_equal, left, right))
