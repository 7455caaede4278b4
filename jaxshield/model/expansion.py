"""Noisy tables written out as small ordinary nodes, for the engine and for other tools."""

from collections.abc import Container
from weakref import WeakValueDictionary

import numpy as np

from jaxshield.errors import TooLarge
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.sharing import seal

_MOST_ENTRIES = 2**27
_HIGHER = WeakValueDictionary[tuple[int, ...], np.ndarray]()


def fresh_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or that with a number added if the name is taken."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def combining_entries(states: int) -> int:
    """The entries of the tables that take the higher of two among so many states."""
    return states**3


def _higher_of_two(ranks: tuple[int, ...]) -> np.ndarray:
    if (table := _HIGHER.get(ranks)) is None:
        winners = np.argsort(ranks)[np.maximum.outer(ranks, ranks)]
        table = _HIGHER[ranks] = seal(np.eye(len(ranks))[winners])
    return table


def noisy_nodes(node: Node, taken: set[str]) -> list[Node]:
    """A noisy node as a chain of ordinary ones, ending with the node itself.

    The leak and each link are the table of one helper node, in that order among the helpers; the
    rest take the higher of two states. The helpers' names are added to `taken`.
    """
    table: NoisyMax = node.table
    if not node.parents:
        return [node.replace(table=table.leak)]
    if combining_entries(len(node.states)) > _MOST_ENTRIES:
        raise TooLarge(
            f"The noisy table of {node.name!r} needs more than {_MOST_ENTRIES:.1e} entries to "
            "combine its causes. Give the node fewer states."
        )
    higher = _higher_of_two(tuple(table.ranks(node.states)))
    chain: list[Node] = []

    def add(role: str, parents: list[str], values: np.ndarray) -> str:
        name = fresh_name(f"{node.name}_{role}", taken)
        taken.add(name)
        chain.append(Node(name, node.states, parents, values))
        return name

    so_far = add("leak", [], table.leak)
    for number, (parent, link) in enumerate(zip(node.parents, table.links, strict=True), 1):
        pair = [so_far, add(f"link{number}", [parent], link)]
        if number < len(node.parents):
            so_far = add(f"max{number}", pair, higher)
    return [*chain, node.replace(parents=pair, table=higher)]


def expand_noisy(net: Network) -> Network:
    """The network without noisy tables: its nodes keep their places, and helpers follow them.

    The result has the same distribution only where no constraint's group holds a noisy node,
    since that node's parents change.
    """
    nodes, helpers, taken = [], [], set(net.names)
    for node in net.nodes:
        *chain, last = noisy_nodes(node, taken) if isinstance(node.table, NoisyMax) else [node]
        nodes.append(last)
        helpers += chain
    marks = net.helpers | {helper.name for helper in helpers}
    return net.replace(nodes=nodes + helpers, helpers=marks)
