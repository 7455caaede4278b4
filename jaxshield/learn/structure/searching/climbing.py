"""Greedy hill climbing: add, remove or reverse the arc that gains most, until none gains."""

from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from jaxshield.learn.fitting.optimisers.objective import Advance
from jaxshield.learn.structure.searching.families import AllowedFamilies
from jaxshield.learn.structure.searching.scores import members

_REMOVE, _REVERSE, _ADD = range(3)


def has_ancestor(graph: list[int], nodes: int, ancestor: int) -> bool:
    """Whether a node is in a set, or above one of its nodes."""
    waiting = nodes
    while waiting and not nodes >> ancestor & 1:
        node = waiting.bit_length() - 1
        new = graph[node] & ~nodes
        nodes |= new
        waiting ^= new | 1 << node
    return bool(nodes >> ancestor & 1)


class Move(NamedTuple):
    """A change to the arc from `parent` to `child`. It lapses when their parents change."""

    loss: float
    kind: int
    parent: int
    child: int
    versions: int


def climb(families: AllowedFamilies, start: list[int], advance: Advance) -> list[int]:
    """The graph at which a climb from `start` ends. `advance` is told of each step."""
    graph, nodes, tolerance = list(start), range(families.count), families.scores.tolerance
    children, versions = [0] * len(graph), [0] * len(graph)
    for child in nodes:
        for parent in members(graph[child]):
            children[parent] |= 1 << child
    additions = list(map(families.additions, nodes, graph))
    removals = list(map(families.removals, nodes, graph))
    # The heap holds a node's additions only down to the best that is not known to close a cycle.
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
