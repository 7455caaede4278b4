"""Adding, removing and renaming nodes and arcs, and setting rows.

The methods of `Network` with the same names document these edits, and pass a checked network.
Removing an arc needs a query, so this is the one module of `model` that imports `inference`.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import align
from jaxshield.model.arrays import check_rows, table_to_vector
from jaxshield.model.constraints import over
from jaxshield.model.expansion import COMPACT, full_table, refuse_large
from jaxshield.model.experience import by_link
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import check_distinct, check_names
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax, noisy_max
from jaxshield.model.records import Mask, Seal, ShieldRecord
from jaxshield.model.structure import reach
from jaxshield.text import notify
from jaxshield.tracing import Array, is_traced, namespace

Priors = Callable[[tuple[str, ...]], np.ndarray]
"""Gives the joint distribution of some nodes without the findings, with an axis for each name."""


def edited(
    net: Network, changed: Sequence[Node], removed: str | None = None, **changes: Any
) -> Network:
    """The network with the `changed` nodes replaced or added by name, and one `removed`.

    `changes` are further arguments of `Network`. Raises `ShieldError` if a shield would be stale.
    """
    nodes = {node.name: node for node in (*net.nodes, *changed) if node.name != removed}
    result = net.replace(nodes=nodes.values(), **changes)
    result.checked()
    return result


def rebuilt(node: Node, move: Callable[[Any], Any], new_zeros: Any = None, **changes: Any) -> Node:
    """A copy of a network's node with the table `move(node.table)`, which keeps its fitted zeros.

    Args:
        move: maps the old table to the new one. It is also applied to the mask of fitted zeros.
        new_zeros: a mask in the shape of the new table, of further zeros that a fit may raise.
        changes: other arguments of `Node`.
    """
    kept = ("name", "states", "parents", "title", "position", "experience", "details")
    table = None if node.table is None else move(node.table)
    new = Node(**{field: getattr(node, field) for field in kept} | changes, table=table)
    leaves = jax.tree.leaves(new.table)
    if leaves and not any(map(is_traced, leaves)):
        moved = node._moved_zeros(move)
        free = False if moved is None else moved.array()
        if new_zeros is not None:
            free = free | table_to_vector(new_zeros).astype(bool)
        if np.any(free) and (free := free & (table_to_vector(leaves) == 0)).any():
            new.__dict__["_fitted_zeros"] = Mask.of(free)
    return new


def with_seals(net: Network, change: Callable[[Seal], Seal]) -> ShieldRecord | None:
    """The network's shield record, if it has one, with `change` applied to each seal."""
    if (record := net.structure.shielded) is None:
        return None
    return record.bound(record.binding._replace(seals=tuple(map(change, record.binding.seals))))


def priors_of(net: Network) -> Priors:
    """A network's priors, for one edit. Children with the same parents share one query."""

    @cache
    def prior(names: tuple[str, ...]) -> np.ndarray:
        from jaxshield.inference import priors

        return priors.prior(net, names)

    return prior


def with_node(net: Network, node: Node) -> Network:
    if not isinstance(node, Node):
        raise ModelError(f"with_node takes one Node, not a {type(node).__name__}.")
    if node.name in net and len(node.states) != len(net[node.name].states):
        tables = [c for c in net.children(node.name) if jax.tree.leaves(net[c].table)]
        if tables:
            raise ModelError(
                f"The tables of {listing(tables)} have rows for the present states of "
                f"{node.name!r}. Call with_states first, which makes them follow."
            )
    return edited(net, [node])


def without_node(net: Network, name: str) -> Network:
    name = net[name].name
    if rules := [rule for rule in net.constraints if name in rule.nodes]:
        raise ModelError(
            f"{name!r} is named by the constraint {listing(rules, 3)}, which would lose its "
            "meaning. Change or remove that first, with net.replace(constraints=...)."
        )
    prior = priors_of(net)
    return edited(
        net,
        [_without_parent(net, net[child], name, prior) for child in net.children(name)],
        removed=name,
        findings={other: label for other, label in net.findings.items() if other != name},
        helpers=net.helpers - {name},
    )


def rename(net: Network, names: Mapping[str, str]) -> Network:
    if not hasattr(names, "items"):
        raise ModelError(f"rename takes {{old name: new name}}, not a {type(names).__name__}.")
    old = [net[name].name for name, _ in names.items()]
    check_distinct(old, "The nodes to rename")
    new = dict(zip(old, check_names([x for _, x in names.items()], "The new names"), strict=True))
    if clash := [name for name in new.values() if not name or (name in net and name not in new)]:
        raise ModelError(f"The name {clash[0]!r} is empty or taken. Choose another.")

    def renamed(names: Collection[str]) -> tuple[str, ...]:
        return tuple([new.get(name, name) for name in names])

    def renamed_node(old: Node) -> Node:
        fields = {"name": new.get(old.name, old.name), "parents": renamed(old.parents)}
        return Node._trusted(**vars(old) | fields)

    return Network(
        map(renamed_node, net.nodes),
        [over(rule, renamed(rule.nodes)) for rule in net.constraints],
        dict(zip(renamed(net.findings), net.findings.values(), strict=True)),
        net.unsatisfiable,
        helpers=renamed(net.helpers),
        shielded=with_seals(net, lambda seal: seal._replace(name=new.get(seal.name, seal.name))),
        unconfirmed=renamed(net.unconfirmed),
        details=net.details,
    )


def with_arc(net: Network, parent: str, child: str) -> Network:
    node, parent, numbers = net[child], net[parent].name, net.variables.numbers
    if parent in node.parents:
        raise ModelError(f"{parent!r} is a parent of {node.name!r} already.")
    if numbers[node.name] in reach([numbers[parent]], net.structure.parents):
        raise ModelError(
            f"An arc from {parent!r} to {node.name!r} would close a cycle. Remove an arc on the "
            "path that leads back first."
        )
    size, experience = len(net.variables[parent]), node.experience
    if not isinstance(node.table, (*COMPACT, type(None))):
        refuse_large(node.name, size * node.table.size, "Give it a noisy table or k_of_n.")

    def move(table: Any) -> Any:
        if isinstance(table, KOfN):
            return replace(table, labels=(*table.labels, ()))
        if isinstance(table, NoisyMax):
            idle = np.tile(np.equal(table.ranks(node.states), 0), (size, 1))
            return noisy_max([*table.links, idle * 1.0], table.leak, order=table.order)
        return table[..., None, :].repeat(size, axis=-2)

    if parts := by_link(experience, node.table):
        experience = np.hstack([*parts[:-1], np.zeros(size), parts[-1]])
    elif experience is not None and not isinstance(node.table, COMPACT):
        shape = [len(net.variables[name]) for name in (*node.parents, parent)]
        experience = np.broadcast_to(experience[..., None] / size, shape)
    elif experience is not None and experience.ndim:
        experience = experience[..., None].repeat(size, axis=-1) / size
    new = rebuilt(node, move, parents=(*node.parents, parent), experience=experience)
    return edited(net, [_with_gate_notice(new)])


def _with_gate_notice(new: Node) -> Node:
    """The node itself. For a gate, a notice says that an edit to its arcs changes no votes."""
    if isinstance(new.table, KOfN):
        notify(
            "%r keeps its distribution, as %r. To change which parents vote, use with_node with "
            "node.replace(parents=...).",
            new.name,
            new.table,
        )
    return new


def without_arc(net: Network, parent: str, child: str) -> Network:
    node, parent = net[child], net[parent].name
    if parent not in node.parents:
        raise ModelError(
            f"There is no arc from {parent!r} to {node.name!r}, whose parents are "
            f"{listing(node.parents) or 'none'}."
        )
    return edited(net, [_without_parent(net, node, parent, priors_of(net))])


def _without_parent(net: Network, node: Node, parent: str, prior: Priors) -> Node:
    """The node without the parent X: P(node | others) = sum_x P(node | others, x) P(x | others)."""
    axis, experience = node.parents.index(parent), node.experience
    others = _without(node.parents, axis)
    if parts := by_link(experience, node.table):
        experience = np.hstack(_without(parts, axis))
    elif experience is not None and experience.ndim:
        experience = experience.sum(axis=axis)
    if isinstance(node.table, COMPACT):
        if (move := _absorbing_parent(net, node, axis, prior)) is not None:
            return _with_gate_notice(rebuilt(node, move, parents=others, experience=experience))
        remedy = (
            f"It is needed to keep P({node.name} given its other parents), as those depend on "
            f"{parent!r}. To drop that parent's part instead, use with_node with "
            "node.replace(parents=...), or with a new table."
        )
        return _without_parent(net, _written_out(net, node, remedy), parent, prior)
    if node.table is None or _is_constant_along(node.table, axis):
        return rebuilt(node, lambda t: t.take(0, axis=axis), parents=others, experience=experience)
    joint = prior(node.parents)
    # Where the other parents' states cannot occur, the parent's own distribution stands in.
    marginal = joint.sum(axis=_without(range(joint.ndim), axis), keepdims=True)
    weights = np.where(joint.sum(axis=axis, keepdims=True) > 0, joint, marginal)
    weights = (weights / weights.sum(axis=axis, keepdims=True))[..., None]
    return rebuilt(node, lambda t: (t * weights).sum(axis), parents=others, experience=experience)


def _absorbing_parent(
    net: Network, node: Node, axis: int, prior: Priors
) -> Callable[[Any], Any] | None:
    """A function that removes the parent at `axis` from a noisy table or a gate, or None.

    The parent's effect, averaged over its prior, joins the leak or the gate's `others`. That is
    exact only if the parent has no effect, or is independent of the other parents.
    """
    from jaxshield.inference.priors import is_apart

    table, parent = node.table, node.parents[axis]
    if gate := isinstance(table, KOfN):
        on = table.masks([net.variables[name] for name in node.parents])[axis]
        link = np.stack([~on, on], axis=1) * 1.0
    else:
        link = table.links[axis]
    if _is_constant_along(link, 0):
        chances = np.eye(len(link))[0]
    elif is_apart(net, parent, _without(node.parents, axis)):
        chances = prior((parent,))
    else:
        return None

    def move(table: Any) -> Any:
        if gate:
            others = np.convolve(table.others, chances @ link)
            others = others if table.labels[axis] else others[:-1]
            return replace(
                table, labels=_without(table.labels, axis), others=tuple(others.tolist())
            )
        both = noisy_max([(chances @ table.links[axis])[None]], table.leak, order=table.order)
        leak = both.in_full(node.states)[0]
        return noisy_max(_without(table.links, axis), leak, order=table.order)

    return move


def _written_out(net: Network, node: Node, remedy: str) -> Node:
    """A noisy node or a gate with an ordinary table."""
    table = full_table(node, net.variables, remedy)
    notify("The table of %r was %r, and is now written out in full.", node.name, node.table)
    # A full row mixes the links, so the counts of those say nothing about it.
    experience = None if by_link(node.experience, node.table) else node.experience
    return node.replace(table=table, experience=experience)


def _is_constant_along(table: Array, axis: int) -> bool:
    """Whether a concrete table is the same at each position of an axis."""
    return not is_traced(table) and bool((table == table.take([0], axis=axis)).all())


def _without(items: Sequence[Any], place: int) -> tuple[Any, ...]:
    """`items` without the one at `place`."""
    return (*items[:place], *items[place + 1 :])


def with_row(net: Network, name: str, given: Any, probabilities: Any) -> Network:
    node, variables = net[name], net.variables
    shape = [len(variables[name]) for name in (*node.parents, node.name)]
    what = f"The new row of {node.name!r}"
    rows = np.ix_(*_chosen_states(net, node, given))
    if np.isscalar(probabilities):
        probabilities = {
            node.states[variables.code(variables.number(name), probabilities, ModelError)]: 1
        }
    row = align(probabilities, {node.name: node.states}, what, fill=0)
    if (row := check_rows(row, what)).shape != (shape[-1],):
        raise ModelError(f"{what} has shape {row.shape}. Give one for {listing(node.states)}.")
    if isinstance(node.table, COMPACT):
        node = _written_out(net, node, "Give the node a new table with with_node.")
    elif node.table is None:
        refuse_large(node.name, math.prod(shape), "Give it a noisy table or k_of_n.")
        node = node.replace(table=np.full(shape, 1 / shape[-1]), experience=node.experience)
        if node.parents:
            notify("%r had no table, so its other rows are uniform.", node.name)
    chosen = np.zeros(shape, bool)
    chosen[rows] = True
    return edited(net, [rebuilt(node, lambda t: namespace(t, row).where(chosen, row, t))])


def _chosen_states(net: Network, node: Node, given: Any) -> list[list[int]]:
    """For each parent, the positions of the states that `given` names."""
    variables, parents = net.variables, net.variables.select(node.parents)
    if hasattr(given, "items"):
        pairs = [(variables.number(name), label) for name, label in given.items()]
    else:
        labels = given if isinstance(given, list | tuple) else [given] * (given is not None)
        fits = len(labels) == len(parents)
        pairs = list(zip(parents, labels, strict=True)) if fits else None
    if pairs is None or sorted(number for number, _ in pairs) != sorted(parents):
        raise ModelError(
            f"A row of {node.name!r} is chosen by a state of each of its parents "
            f"({listing(node.parents) or 'it has none'}), not by {given!r}. For several states "
            "of a parent, use one_of."
        )
    return [variables.codes(parent, dict(pairs)[parent], ModelError) for parent in parents]
