"""Which nodes a network's constraints tie into groups, and which nodes are to be shielded."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from jaxshield.model.network import Network
from jaxshield.model.structure import Structure, reach, tied
from jaxshield.shielding.groups.order import together

Nodes = tuple[int, ...]

_MOST_VISITS = 2**16
"""Nodes that the searches for groups may visit, beyond four visits a node, before SciPy takes over.
That takes well under the time that importing `scipy.sparse` does."""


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


def component_labels(count: int, links: Sequence[Nodes]) -> list[int]:
    """For each number below `count`, the least number in its connected component.

    Args:
        links: sets of numbers that are connected to each other.
    """
    neighbours, labels = tied([()] * count, links), [-1] * count
    for first in range(count):
        if labels[first] < 0:
            for number in reach([first], neighbours):
                labels[number] = first
    return labels


def joined_sets(count: int, links: Iterable[Nodes]) -> list[list[int]]:
    """The components of `component_labels` as lists of numbers, all in rising order."""
    sets: dict[int, list[int]] = {}
    for number, label in enumerate(component_labels(count, list(links))):
        sets.setdefault(label, []).append(number)
    return list(sets.values())


def _group_labels(structure: Structure, named: Sequence[Nodes]) -> list[int]:
    """A label for each node, which the members of a group share with no other node.

    With each constraint's nodes tied in a ring, a group is a strongly connected component: the
    nodes that are both above and below one of its constraints. A search up and one back down find
    each. That takes linear time if groups come after those above them, as in an unrolled sequence.
    If many do not, SciPy takes over.

    Args:
        named: the nodes of each constraint.
    """
    parents, firsts = tied(structure.parents, named), [nodes[0] for nodes in named]
    labels, pending = [-1] * len(parents), set(firsts)
    visits_left = _MOST_VISITS + 4 * len(parents)
    for first in filter(pending.__contains__, firsts):
        above = reach([first], parents)
        if (visits_left := visits_left - len(above)) < 0:
            return _strong_components(tied(structure.parents, named))
        children: Any = {node: [] for node in above}
        for node in above:
            for parent in parents[node]:
                children[parent].append(node)
        for node in (members := reach([first], children)):
            labels[node] = first
        pending -= members
        if pending and pending.isdisjoint(above):  # No later search need pass these nodes.
            for node in above:
                parents[node] = ()
    return labels


def _strong_components(neighbours: Sequence[Sequence[int]]) -> list[int]:
    """A label for each node's strongly connected component, in linear time."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = len(neighbours)
    tails = np.repeat(np.arange(count, dtype=np.int32), list(map(len, neighbours)))
    heads = np.fromiter(chain.from_iterable(neighbours), np.int32)
    arcs = coo_array((np.ones(len(heads)), (tails, heads)), (count, count))
    return connected_components(arcs.tocsr(), connection="strong")[1].tolist()


@lru_cache(maxsize=32)
def _groups(structure: Structure, rule_names: tuple[tuple[str, ...], ...]) -> tuple[Group, ...]:
    """`groups_of`, cached by what it depends on. `rule_names` has the nodes of each constraint."""
    numbers, parents = structure.variables.numbers, structure.parents
    named = [tuple([numbers[name] for name in names]) for names in rule_names]
    labels = _group_labels(structure, named)
    rules: dict[int, list[int]] = {}
    for position, nodes in enumerate(named):
        rules.setdefault(labels[nodes[0]], []).append(position)
    members: dict[int, list[int]] = {label: [] for label in rules}
    for node in structure.order:
        if labels[node] in members:
            members[labels[node]].append(node)
    for label, nodes in members.items():
        # Reorder only for a rule over the whole group. Narrower rules follow the declared order.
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
