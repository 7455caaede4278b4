"""Which nodes a network's constraints tie together, and which nodes are to be shielded."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from jaxshield.model.network import Network, Structure
from jaxshield.shielding.groups.order import together

Nodes = tuple[int, ...]


class Group(NamedTuple):
    """Effect nodes that share one normaliser f. Nodes are given by their numbers in the network."""

    members: Nodes
    """The constraints' nodes and all on directed paths between them, parents before children."""
    shield: Nodes
    """The members' parents that are not members themselves."""
    rules: tuple[int, ...]
    """Positions in the network's `constraints`."""
    absorbed: Nodes
    """The members that no constraint names."""


def groups_of(net: Network) -> tuple[Group, ...]:
    """The groups of a network's constraints, in the order of their first constraints.

    Constraints fall in one group where they overlap or would form a directed cycle.
    """
    if not net.constraints:
        return ()
    return _groups(net.structure, tuple([rule.nodes for rule in net.constraints]))


def dependencies_of(net: Network) -> list[Sequence[int]]:
    """For each node, its parents and, in a group, the next member round a ring.

    `reach(nodes, dependencies_of(net))` is then every node whose table bears on the distribution of
    `nodes`: their ancestors, the whole group of any member among those, its ancestors, and so on.
    """
    return tied(net.structure.parents, [group.members for group in groups_of(net)])


def tied(neighbours: Sequence[Sequence[int]], sets: Sequence[Nodes]) -> list[Sequence[int]]:
    """`neighbours` with a ring through each set, so that reaching one of its nodes reaches all."""
    rings: dict[int, list[int]] = {}
    for nodes in sets:
        for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
            rings.setdefault(node, []).append(following)
    return [(*own, *rings[node]) if node in rings else own for node, own in enumerate(neighbours)]


def components(neighbours: Sequence[Sequence[int]]) -> list[int]:
    """A label for each node's strongly connected component, by Kosaraju's two passes.

    Importing SciPy's graphs for this would take longer than most first queries do.
    """
    reverse: list[list[int]] = [[] for _ in neighbours]
    finished, entered = [], [False] * len(neighbours)
    pending = list(range(len(neighbours)))
    while pending:
        if (node := pending.pop()) < 0:
            finished.append(~node)
        elif not entered[node]:
            entered[node] = True
            pending += (~node, *neighbours[node])
            for other in neighbours[node]:
                reverse[other].append(node)
    labels = [-1] * len(neighbours)
    for first in reversed(finished):
        pending = [first]
        while pending:
            if labels[node := pending.pop()] < 0:
                labels[node] = first
                pending += reverse[node]
    return labels


def joined_sets(count: int, ties: Iterable[Nodes]) -> list[list[int]]:
    """The numbers below `count` in the sets that the ties join, all in rising order."""
    sets: dict[int, list[int]] = {}
    for number, label in enumerate(components(tied([()] * count, list(ties)))):
        sets.setdefault(label, []).append(number)
    return list(sets.values())


@lru_cache(maxsize=32)
def _groups(structure: Structure, rule_names: tuple[tuple[str, ...], ...]) -> tuple[Group, ...]:
    numbers, parents = structure.variables.numbers, structure.parents
    named = [tuple([numbers[name] for name in names]) for names in rule_names]
    labels = components(tied(parents, named))
    rules: dict[int, list[int]] = {}
    for position, nodes in enumerate(named):
        rules.setdefault(labels[nodes[0]], []).append(position)
    members: dict[int, list[int]] = {label: [] for label in rules}
    for node in structure.order:
        if labels[node] in members:
            members[labels[node]].append(node)
    for label, nodes in members.items():
        # Narrower rules have an order of their own to keep.
        if any(len(named[position]) == len(nodes) for position in rules[label]):
            members[label] = together(nodes, parents)
    mentioned = set().union(*named)
    return tuple(
        Group(
            tuple(nodes),
            tuple(dict.fromkeys(p for node in nodes for p in parents[node] if labels[p] != label)),
            tuple(rules[label]),
            tuple([node for node in nodes if node not in mentioned]),
        )
        for label, nodes in members.items()
    )
