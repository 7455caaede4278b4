"""A Bayesian network: nodes, constraints and findings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.display import MOST_ITEMS, MOST_ROWS, Sheet, clip, more, some
from jaxshield.errors import ModelError, check_choice, listing
from jaxshield.model.constraints import AnyConstraint, Constraint
from jaxshield.model.details import Details
from jaxshield.model.experience import Experience
from jaxshield.model.formulas import Formula
from jaxshield.model.frozen import Frozen, read_only
from jaxshield.model.gates import KOfN, k_of_n
from jaxshield.model.labels import AnyOf, Label, check_distinct
from jaxshield.model.node import Node
from jaxshield.model.node_collection import NodeCollection
from jaxshield.model.noisy import NoisyMax, NoisyOr
from jaxshield.model.records import Binding, Mask, ShieldRecord
from jaxshield.model.variables import Variables
from jaxshield.packing import unpack
from jaxshield.tracing import is_traced

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a network but its arrays: the static part of the pytree."""

    variables: Variables
    parents: tuple[tuple[int, ...], ...]
    order: tuple[int, ...]
    """The nodes' numbers, parents before children."""
    looks: tuple[tuple[str | None, tuple[float, float] | None], ...]
    findings: dict[str, Label]
    unsatisfiable: str
    helpers: frozenset[str]
    shielded: ShieldRecord | None
    fitted_zeros: tuple[tuple[int, Mask], ...] = ()
    """For some nodes, the entries that a fit left at 0, with the table's arrays laid end to end."""
    unconfirmed: frozenset[str] = frozenset()
    experience: tuple[tuple[int, np.ndarray], ...] = ()
    """That of each node which has any."""
    node_details: tuple[tuple[int, Details], ...] = ()
    details: Details | None = None

    @cached_property
    def unfitted(self) -> "Structure":
        """This without experience and fitted zeros, which is how a trace sees it.

        Each fit changes those, so equality leaves them out: fitted networks can be stacked, and
        share compiled code. That code keeps the structure that it was traced with, and would hand
        one network's to the next.
        """
        return replace(self, fitted_zeros=(), experience=())

    @property
    def binding(self) -> Binding:
        return Binding() if self.shielded is None else self.shielded.binding

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        rest = self.looks, self.unsatisfiable, self.helpers, self.shielded, self.binding
        texts = self.node_details, self.details
        return self.variables, self.parents, repr(self.findings), self.unconfirmed, rest, texts

    def __hash__(self) -> int:
        return hash(self._key[0])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    @cached_property
    def children(self) -> list[list[int]]:
        return _children(self.parents)


def _children(parents: Sequence[Sequence[int]]) -> list[list[int]]:
    children: list[list[int]] = [[] for _ in parents]
    for child, above in enumerate(parents):
        for parent in above:
            children[parent].append(child)
    return children


def reach(starts: Iterable[int], neighbours: Sequence[Sequence[int]]) -> set[int]:
    """The `starts` and all that follows from them: their ancestors, say, given the parents."""
    found = set(starts)
    pending = list(found)
    while pending:
        for other in neighbours[pending.pop()]:
            if other not in found:
                found.add(other)
                pending.append(other)
    return found


class _Unpacked:
    """The tables of a network that holds them as parts of one traced vector.

    Each access cuts them out anew: kept, they could outlive the trace that they were cut in.
    """

    def __get__(self, net: "Network", _: type | None = None) -> tuple[Any, ...]:
        return self if net is None else jax.tree.map(unpack, net.packed_tables)


class Structured(Frozen):
    """What networks and influence diagrams both read from their structure."""

    structure: Structure

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """Room for what is derived from this model's values, and lives as long as it does."""
        return {}

    @property
    def variables(self) -> Variables:
        return self.structure.variables

    @property
    def findings(self) -> Mapping[str, Label]:
        return MappingProxyType(self.structure.findings)

    @property
    def unconfirmed(self) -> frozenset[str]:
        """The nodes whose findings came from a file and have been neither kept nor dropped."""
        return self.structure.unconfirmed

    @property
    def details(self) -> Details | None:
        return self.structure.details

    @property
    def unsatisfiable(self) -> str:
        return self.structure.unsatisfiable

    @property
    def helpers(self) -> frozenset[str]:
        return self.structure.helpers


@jax.tree_util.register_pytree_node_class
class Network(NodeCollection, Structured):
    """A discrete Bayesian network. Immutable, and a pytree of its tables and constraint weights.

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
        details: what a model file says of the network beside all this, kept for saving it again.
    """

    tables = _Unpacked()
    """One for each node. All but the networks of `of_parts` hold their own."""
    constraints: tuple[AnyConstraint, ...]
    _checked: "Network | bool"
    """True if it is known to be valid; else False, or its checked twin once that is made."""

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
        nodes = [node.checked() for node in _all_of(nodes, Node, "nodes")]
        if isinstance(findings, Mapping) and any(isinstance(x, AnyOf) for x in findings.values()):
            nodes, findings = _with_choices(nodes, findings)
        check_distinct([node.name for node in nodes], "The names of the nodes")
        variables = Variables({node.name: node.states for node in nodes})
        parents = tuple(
            _numbers(variables, node.parents, f"Node {node.name!r} has an unknown parent")
            for node in nodes
        )
        tables = tuple([node.bound_table(variables.states) for node in nodes])
        zeros = [node.bound_zeros(variables.states) for node in nodes]
        findings = _check_findings(variables, findings or {})
        helpers = frozenset(variables.names[number] for number in variables.select(helpers))
        structure = Structure(
            variables,
            parents,
            _parents_first(variables.names, parents),
            tuple((node.title, node.position) for node in nodes),
            findings,
            unsatisfiable,
            helpers,
            shielded,
            tuple([(number, mask) for number, mask in enumerate(zeros) if mask]),
            frozenset(unconfirmed).intersection(findings) - helpers,
            tuple(
                (number, counts)
                for number, node in enumerate(nodes)
                if node._experience and (counts := node.bound_experience(variables)) is not None
            ),
            tuple([(n, node.details) for n, node in enumerate(nodes) if node.details is not None]),
            details,
        )
        rules = _all_of(constraints, AnyConstraint, "constraints")
        for rule in rules:
            _numbers(variables, rule.nodes, "A constraint names an unknown node")
        _refuse_either_order(nodes, rules)
        self.__dict__.update(
            structure=structure,
            tables=tables,
            constraints=tuple(rule.bind(variables.states) for rule in rules),
            _checked=shielded is None,
        )

    def tree_flatten(self) -> tuple[Any, Structure]:
        return (self.tables, self.constraints), self.structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Any) -> "Network":
        if structure.experience or structure.fitted_zeros:
            arrays = jax.tree.leaves(leaves)
            structure = (
                structure.unfitted if not arrays or any(map(is_traced, arrays)) else structure
            )
        return cls._restored(structure, *leaves)

    @classmethod
    def _restored(cls, structure: Structure, tables: Any, constraints: Any) -> "Network":
        return cls._unchecked(
            structure=structure, tables=tables, constraints=constraints, _checked=False
        )

    @classmethod
    def of_parts(cls, structure: Structure, tables: Any, constraints: Any) -> "Network":
        """A traced network with `Part`s for arrays, which are valid as they are.

        Queries take the packed vectors whole, and so need no traced operation for each table.
        """
        fields = {
            "constraints": jax.tree.map(unpack, constraints),
            "traced": True,
            "_checked": True,
        }
        return cls._unchecked(structure=structure, packed_tables=tables, **fields)

    @cached_property
    def packed_tables(self) -> tuple[Any, ...]:
        """The tables, with any `Part` left as it is."""
        return self.tables

    def __reduce__(self) -> tuple[Any, ...]:
        return Network._restored, (self.structure, self.tables, self.constraints)

    def checked(self) -> "Network":
        """This network, validated: a `tree_map` may have spoilt its tables, an edit its shield."""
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
        # A node that was built anew around the same table keeps its marks too.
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

        It has a level of the index for each parent, and a column for each state. A noisy table or
        a gate is written out in full, if it is small enough.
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


def _editing() -> Any:
    """That module builds on this one."""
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


def _refuse_either_order(nodes: Sequence[Node], rules: Sequence[AnyConstraint]) -> None:
    """Refuse a table that goes by position over states which `Node.replace` has moved."""
    if not (moved := {node.name: node for node in nodes if node._former_states}):
        return
    tables = [
        (f"The table of {node.name!r}", node.parents, node._parent_states)
        for node in nodes
        if not isinstance(node.table, NoisyOr | KOfN | Formula | None)
    ]
    tables += [(repr(r), r.nodes, r._states) for r in rules if isinstance(r, Constraint)]
    for what, names, labels in tables:
        for axis, name in enumerate(names):
            if name in moved and (labels is None or labels[axis] is None):
                raise ModelError(
                    f"{what} has no labels for {name!r}, whose states were reordered from "
                    f"{listing(moved[name]._former_states or ())}, and may be meant for either "
                    "order. For the former, build the network first and reorder the node in it. "
                    "For the new one, give the table by labels, or build the reordered node anew: "
                    "Node(n.name, n.states, n.parents, n.table)."
                )


def _same_table(first: Any, second: Any) -> bool:
    if first is second:
        return True
    ours, theirs = jax.tree.leaves(first), jax.tree.leaves(second)
    concrete = len(ours) == len(theirs) and not any(map(is_traced, ours + theirs))
    return concrete and all(map(np.array_equal, ours, theirs))


def _all_of(items: Any, kind: Any, what: str) -> tuple[Any, ...]:
    if items is None:
        return ()
    if not isinstance(items, Iterable):
        raise ModelError(f"A network takes a list of {what}. Put {items!r} in one.")
    if hasattr(items, "nodes") and kind is Node:
        raise ModelError(f"A network takes a list of {what}, not a network. Pass its .nodes.")
    items = tuple(items)
    for item in items:
        if not isinstance(item, kind):
            decides = kind is Node and type(item).__name__ in ("Decision", "Utility")
            remedy = "Build an InfluenceDiagram of them." if decides else "Remove it."
            raise ModelError(f"A network's {what} hold {item!r}, which is not one. {remedy}")
    return items


def _numbers(variables: Variables, names: Sequence[str], complaint: str) -> tuple[int, ...]:
    try:
        return tuple([variables.numbers[name] for name in names])
    except KeyError as error:
        name = error.args[0]
        raise ModelError(f"{complaint}, {name!r}. {variables.name_index.advice(name)}") from None


def _parents_first(names: Sequence[str], parents: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if all(parent < child for child, above in enumerate(parents) for parent in above):
        return tuple(range(len(names)))
    children, waiting = _children(parents), list(map(len, parents))
    named = dict.fromkeys([n for child, above in enumerate(parents) for n in (child, *above)])
    order = [node for node in named if not waiting[node]]
    for node in order:
        for child in children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                order.append(child)
    if len(order) < len(names):
        try:
            TopologicalSorter(dict(enumerate(parents))).prepare()
        except CycleError as error:
            cycle = listing(names[number] for number in error.args[1])
            raise ModelError(
                f"The arcs form a cycle through {cycle}. Remove one of them."
            ) from None
    return tuple(order)


def _with_choices(
    nodes: list[Node], findings: Mapping[str, Any]
) -> tuple[list[Node], dict[str, Any]]:
    """Each finding of several states as one on a new child, which is "yes" in just those."""
    variables, plain = Variables({node.name: node.states for node in nodes}), {}
    for name, label in findings.items():
        number = variables.number(name)
        codes, parent = variables.codes(number, label, ModelError), variables.names[number]
        if len(codes) > 1:
            labels = [variables[parent][code] for code in codes]
            name, label = f"{parent} is {' or '.join(map(str, labels))}", "yes"
            if name not in variables:
                nodes = [*nodes, Node(name, ["yes", "no"], [parent], k_of_n(1, labels))]
        plain[name] = label
    return nodes, plain


def _check_findings(variables: Variables, findings: Mapping[str, Label]) -> dict[str, Label]:
    if not isinstance(findings, Mapping):
        raise ModelError(f"Findings must be {{name: label}}, not {findings!r}.")
    numbers = variables.select(findings)
    names = [variables.names[number] for number in numbers]
    check_distinct(names, "The findings")
    return {
        name: variables.states[name][variables.code(number, label, ModelError)]
        for name, number, label in zip(names, numbers, findings.values(), strict=True)
    }
