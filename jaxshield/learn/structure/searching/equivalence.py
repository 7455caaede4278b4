"""Equivalence classes of graphs, and the distance between two."""

from collections.abc import Hashable, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Any, TypeVar

from jaxshield.errors import ModelError, listing, way_to_network
from jaxshield.model.network import Network

T = TypeVar("T", bound=Hashable)


def distance(a: Network, b: Network) -> int:
    """The structural Hamming distance between the equivalence classes of two networks.

    It counts the pairs of nodes that are joined in one class and not in the other, or are joined
    in another way: by the opposite arc, or by an arc where the other class leaves the direction
    open. Networks that no data could tell apart have distance 0. Nodes are matched by name.

    Example:
        >>> def network(**parents):
        ...     return js.Network([js.Node(x, [0, 1], list(parents.get(x, ""))) for x in "ABC"])
        >>> js.learn.distance(network(B="A", C="B"), network(A="B", B="C"))  # A chain, reversed.
        0
        >>> js.learn.distance(network(B="A", C="B"), network(B="AC"))
        2
    """
    first, second = (class_arcs(parents_of(net, "distance")) for net in (a, b))
    if odd := set(a.names) ^ set(b.names):
        raise ModelError(
            f"distance needs networks with the same nodes, and only one has {listing(sorted(odd))}."
        )
    return len({frozenset(arc) for arc in first ^ second})


def parents_of(net: Any, what: str) -> dict[str, tuple[str, ...]]:
    """`{name: parents}` of a network. `what` names the call, for the error if it is no network."""
    if not isinstance(net, Network):
        hint = way_to_network(net)
        raise ModelError(f"{what} takes a Network, not {type(net).__name__}.{hint}")
    return {node.name: node.parents for node in net.nodes}


def class_arcs(parents: Mapping[T, Sequence[T]]) -> set[tuple[T, T]]:
    """A graph's equivalence class (its CPDAG), as arcs. An undirected edge is there both ways.

    This is Chickering's labelling of the compelled arcs (UAI 1995), one child at a time.
    """
    place = {node: at for at, node in enumerate(TopologicalSorter(parents).static_order())}
    compelled: dict[T, set[T]] = {}
    arcs = set()
    for child in place:
        own = set(parents[child])
        compelled[child] = own
        if own:
            last = max(own, key=place.__getitem__)
            if compelled[last] <= own and own <= {last, *parents[last]}:
                compelled[child] = compelled[last]
        arcs |= {(parent, child) for parent in own}
        arcs |= {(child, parent) for parent in own - compelled[child]}
    return arcs
