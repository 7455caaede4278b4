"""Checking the lists and findings that a model's constructor is given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxshield.errors import ModelError, listing
from jaxshield.model.constraints import AnyConstraint, Constraint
from jaxshield.model.formulas import Formula
from jaxshield.model.gates import KOfN, k_of_n
from jaxshield.model.labels import Label, check_distinct
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyOr
from jaxshield.model.variables import Variables


def check_items(items: Any, kind: Any, what: str) -> tuple[Any, ...]:
    """`items` as a tuple, each of which must be of the type `kind`. None gives an empty one.

    Args:
        what: their plural for an error message, such as "nodes".
    """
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


def node_numbers(variables: Variables, names: Sequence[str], complaint: str) -> tuple[int, ...]:
    """The numbers of names that are spelled exactly. `complaint` starts the error for another."""
    try:
        return tuple([variables.numbers[name] for name in names])
    except KeyError as error:
        name = error.args[0]
        raise ModelError(f"{complaint}, {name!r}. {variables.name_index.advice(name)}") from None


def expand_one_of(
    nodes: list[Node], findings: Mapping[str, Any]
) -> tuple[list[Node], dict[str, Any]]:
    """The nodes and findings, with each `one_of` finding replaced by a finding on a new child.

    The child is a gate that is "yes" in just the listed states of its parent.
    """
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


def check_findings(variables: Variables, findings: Mapping[str, Label]) -> dict[str, Label]:
    """The findings, with each name and label as the model spells it."""
    if not isinstance(findings, Mapping):
        raise ModelError(f"Findings must be {{name: label}}, not {findings!r}.")
    numbers = variables.select(findings)
    names = [variables.names[number] for number in numbers]
    check_distinct(names, "The findings")
    return {
        name: variables.states[name][variables.code(number, label, ModelError)]
        for name, number, label in zip(names, numbers, findings.values(), strict=True)
    }


def refuse_ambiguous_order(nodes: Sequence[Node], rules: Sequence[AnyConstraint]) -> None:
    """Refuse a table without labels over a node whose states `Node.replace` has reordered.

    Nothing shows whether such a table was written for the old order or for the new one.
    """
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
