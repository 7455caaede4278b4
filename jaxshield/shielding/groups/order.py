"""An order of a wide group's members in which those that share a cause stand together.

A count runs through the members in order, and inference must carry each cause along from the first
member that depends on it to the last.
"""

from collections.abc import Sequence
from itertools import accumulate

Parents = Sequence[Sequence[int]]

_GENERATIONS = 2
"""How many generations of the members' ancestors are looked at."""
_FEW_MEMBERS = 16
"""A group of up to so many members keeps its order."""
_FEW_CARRIED = 4
"""So does one in which no more than so many causes are carried at a time."""


def together(members: list[int], parents: Parents) -> list[int]:
    """The members, parents still before children, in another order if that carries fewer causes."""
    if len(members) <= _FEW_MEMBERS or (carried := _most_carried(members, parents)) <= _FEW_CARRIED:
        return members
    rank = _depth_first(members, parents)
    for node in members:
        rank[node] = max([rank[node], *[rank.get(parent, 0) for parent in parents[node]]])
    other = sorted(members, key=rank.__getitem__)
    return other if _most_carried(other, parents) < carried else members


def _children(members: list[int], parents: Parents) -> dict[int, list[int]]:
    """The members and their near ancestors, with the children of each among them, nearest first."""
    children, newest = {node: list[int]() for node in members}, members
    for _ in range(_GENERATIONS):
        known = len(children)
        for node in newest:
            for parent in parents[node]:
                children.setdefault(parent, []).append(node)
        newest = list(children)[known:]
    return children


def _most_carried(members: list[int], parents: Parents) -> int:
    """The cutwidth of an order: the most nodes with children on both sides of one place in it."""
    place = {node: number for number, node in enumerate(members)}
    children, changes = _children(members, parents), [0] * len(members)
    for node, below in children.items():
        if node not in place:
            place[node] = place[below[0]]
    for node, below in children.items():
        places = [place[each] for each in (node, *below)]
        changes[min(places)] += 1
        changes[max(places)] -= 1
    return max(accumulate(changes))


def _depth_first(members: list[int], parents: Parents) -> dict[int, int]:
    """Each member's place in a depth-first search that follows arcs both ways."""
    children, found = _children(members, parents), dict[int, int]()
    pending = members[::-1]
    while pending:
        if (node := pending.pop()) in children and node not in found:
            found[node] = len(found)
            pending += [*parents[node], *reversed(children[node])]
    return {node: found[node] for node in members}
