"""Greedy hill climbing: add, remove or reverse the arc that gains most, until none gains."""

from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from jaxshield.learn.fitting.optimisers.objective import Advance
from jaxshield.learn.structure.searching.families import AllowedFamilies
from jaxshield.learn.structure.searching.scores import members

_REMOVE, _REVERSE, _ADD = range(3)


def has_ancestor(graph: list[int], nodes: int, ancestor: int) -> bool:
    """Whether `ancestor` is in the set `nodes`, or is an ancestor of one of them."""
    waiting = nodes
    while waiting and not nodes >> ancestor & 1:
        node = waiting.bit_length() - 1
        new = graph[node] & ~nodes
        nodes |= new
        waiting ^= new | 1 << node
    return bool(nodes >> ancestor & 1)


class Move(NamedTuple):
    """A change to the arc from `parent` to `child`, as an entry of a heap.

    Attributes:
        loss: minus its gain, so that the best move is popped first.
        kind: `_REMOVE`, `_REVERSE` or `_ADD`.
        versions: how often the families that it changes had changed when it was scored. The move is
            out of date once that number has risen.
    """

    loss: float
    kind: int
    parent: int
    child: int
    versions: int


def climb(families: AllowedFamilies, start: list[int], advance: Advance) -> list[int]:
    """The local optimum that hill climbing reaches from the graph `start`.

    Moves wait in a heap. After a move only the families that it changed are scored again, and moves
    that are out of date are dropped as they are popped.
    """
    graph, nodes, tolerance = list(start), range(families.count), families.scores.tolerance
    children, versions = [0] * len(graph), [0] * len(graph)
    for child in nodes:
        for parent in members(graph[child]):
            children[parent] |= 1 << child
    additions = list(map(families.additions, nodes, graph))
    removals = list(map(families.removals, nodes, graph))
    # A node has many possible additions, so only its best is in the heap. The next is offered when
    # that one turns out to close a cycle. Moves that do are set aside in `cyclic`.
    waiting = list(map(iter, additions))
    moves: list[Move] = []
    cyclic: list[Move] = []

    def version(kind: int, parent: int, child: int) -> int:
        return versions[child] + versions[parent] * (kind == _REVERSE)

    def push(gain: float, kind: int, parent: int, child: int) -> None:
        heappush(moves, Move(-gain, kind, parent, child, version(kind, parent, child)))

    def offer_addition(child: int) -> None:
        if (parent := next(waiting[child], None)) is not None:
            push(additions[child].gain(parent), _ADD, parent, child)

    def offer_reversal(parent: int, child: int) -> None:
        if (gain := removals[child].get(parent, -inf) + additions[parent].gain(child)) > tolerance:
            push(gain, _REVERSE, parent, child)

    def offer(node: int) -> None:
        offer_addition(node)
        for parent, gain in removals[node].items():
            if gain >= 0:
                push(gain, _REMOVE, parent, node)
            offer_reversal(parent, node)
        for child in members(children[node]):
            offer_reversal(node, child)

    for node in nodes:
        offer(node)
    while moves:
        _, kind, parent, child, seen = move = heappop(moves)
        if seen != version(kind, parent, child):
            continue
        if (kind == _ADD and has_ancestor(graph, graph[parent], child)) or (
            kind == _REVERSE and has_ancestor(graph, graph[child] ^ 1 << parent, parent)
        ):
            cyclic.append(move)
            if kind == _ADD:
                offer_addition(child)
            continue
        arcs = [(parent, child), (child, parent)] if kind == _REVERSE else [(parent, child)]
        for above, node in arcs:
            graph[node] ^= 1 << above
            children[above] ^= 1 << node
            versions[node] += 1
            additions[node] = families.additions(node, graph[node])
            waiting[node] = iter(additions[node])
            removals[node] = families.removals(node, graph[node])
        for _, node in arcs:
            offer(node)
        while cyclic and kind != _ADD:  # A path is gone, so these may no longer close a cycle.
            heappush(moves, cyclic.pop())
        advance(1)
    return graph
