"""Positions for nodes that have none, without a drawing library."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, product

from jaxshield.model.network import Network
from jaxshield.model.node import Node

Point = tuple[float, float]

_GAP = 40
"""The space between boxes, in pixels. Also the side of the cells that are marked as taken."""
_SWEEPS = 3
"""How often the layers are reordered, upwards and then downwards, to uncross the arcs."""
_FEW_NEW, _MANY_NEW = 40, 500
"""Up to _FEW_NEW nodes without a position are always placed among the others.

So are up to _MANY_NEW, if the others outnumber them. More get layers of their own, to the right.
"""
_WIDE, _DEEP = 24, 80
"""The nodes in a row, and the rows in a column, before they wrap. Both grow in a huge network."""


def positions(net: Network, given: Sequence[Point | None], y_upwards: bool) -> list[Point]:
    """The centre of each node: the one `given`, or one that is clear of all others.

    Args:
        y_upwards: whether y grows towards the top of the page.
    """
    sizes = list(map(_size, net.nodes))
    placed = {node: point for node, point in enumerate(given) if point}
    down = downward_sign(net, placed, y_upwards)
    if placed and len(net) - len(placed) <= min(max(len(placed), _FEW_NEW), _MANY_NEW):
        return _among(net, placed, sizes, down)
    points = _layered(net, sizes)
    left = max([x + sizes[node][0] for node, (x, _) in placed.items()], default=0)
    top = 0 if down > 0 else max(y for _, y in points) + 2 * _GAP
    return [
        placed.get(n, (round(left + x), round(top + down * y))) for n, (x, y) in enumerate(points)
    ]


def downward_sign(net: Network, placed: Mapping[int, Point], y_upwards: bool) -> float:
    """1 if y grows down the page, else -1: whichever way the arcs between `placed` nodes run.

    The tools that write one format disagree about this, but their users all draw parents above
    children. `y_upwards`, the format's own convention, decides if the arcs do not.
    """
    parents = net.structure.parents
    drop = sum(y - placed[p][1] for n, (_, y) in placed.items() for p in parents[n] if p in placed)
    return math.copysign(1, drop or (-1 if y_upwards else 1))


def _mean(numbers: list[float]) -> float:
    return sum(numbers) / len(numbers)


def _size(node: Node) -> Point:
    """The width and height of a node that is drawn with a bar for each state, with its margin."""
    title = len(str(node.title or node.name))
    label = max(map(len, map(str, node.states)))
    width = max(7 * min(title, 60) + 20, 7 * min(label, 20) + 100)
    return width + _GAP, 20 + 14 * min(len(node.states), 50) + _GAP


def _layered(net: Network, sizes: list[Point]) -> list[Point]:
    """Parents above children, and each node near the mean of its neighbours (after Sugiyama)."""
    parents, children = net.structure.parents, net.structure.children
    layers = _layers(net)
    x = [0.0] * len(net)
    for layer in layers:
        _spread(layer, dict.fromkeys(layer, 0.0), sizes, x)
    most = max(_WIDE, 2 * math.isqrt(len(net)))
    for neighbours, sweep in [(children, layers[::-1]), (parents, layers)] * _SWEEPS:
        for layer in sweep:
            wanted = {
                n: sum(map(x.__getitem__, near)) / len(near) if (near := neighbours[n]) else x[n]
                for n in layer
            }
            layer.sort(key=wanted.__getitem__)
            for row in _rows(layer, most):
                _spread(row, wanted, sizes, x)
    rows = [row for layer in layers for row in _rows(layer, most)]
    points, left, deep = [(0.0, 0.0)] * len(net), _GAP / 2, max(_DEEP, most)
    for start in range(0, len(rows), deep):
        column, top = rows[start : start + deep], _GAP / 2
        shift = left - min(x[row[0]] - sizes[row[0]][0] / 2 for row in column)
        for row in column:
            height = max(sizes[node][1] for node in row) + _GAP / 2
            for node in row:
                points[node] = x[node] + shift, top + height / 2
            top += height
        left = shift + max(x[row[-1]] + sizes[row[-1]][0] / 2 for row in column) + _GAP
    return points


def _layers(net: Network) -> list[list[int]]:
    """The nodes in layers, by their longest path from a root.

    A node with more children than parents moves down to just above its highest child.
    """
    structure, depth = net.structure, [0] * len(net)
    for node in structure.order:
        depth[node] = max([depth[parent] + 1 for parent in structure.parents[node]], default=0)
    for node in reversed(structure.order):
        if len(below := structure.children[node]) > len(structure.parents[node]):
            depth[node] = min(depth[child] for child in below) - 1
    layers: list[list[int]] = [[] for _ in range(max(depth) + 1)]
    for node, level in enumerate(depth):
        layers[level].append(node)
    return layers


def _rows(layer: list[int], most: int) -> list[list[int]]:
    """A layer split into rows of at `most` so many nodes, in turn, so neighbours stay close."""
    rows = math.ceil(len(layer) / most)
    return [layer[row::rows] for row in range(rows)]


def _spread(row: list[int], wanted: dict[int, float], sizes: list[Point], x: list[float]) -> None:
    """Set `x` as near to what is `wanted` as keeps the row in order and its boxes apart.

    Once the widths to its left are subtracted from each node's x, the results must only not
    decrease. That is isotonic regression, which is solved by pooling adjacent violators.
    """
    pools: list[tuple[float, int]] = []  # The sum and the number of the values in each.
    offsets, left = [], 0.0
    for node in row:
        width = sizes[node][0]
        offsets.append(offset := left + width / 2)
        left += width
        total, size = wanted[node] - offset, 1
        while pools and pools[-1][0] * size > total * pools[-1][1]:
            before = pools.pop()
            total, size = total + before[0], size + before[1]
        pools.append((total, size))
    means = [mean for total, size in pools for mean in [total / size] * size]
    for node, offset, mean in zip(row, offsets, means, strict=True):
        x[node] = mean + offset


def _among(net: Network, placed: dict[int, Point], sizes: list[Point], down: float) -> list[Point]:
    """Each new node at the first free place beyond its parents, or before its children.

    Args:
        down: the sign of y from a parent to its child.
    """
    parents, children = net.structure.parents, net.structure.children
    taken = {cell for node, point in placed.items() for cell in _cells(point, sizes[node])}
    xs, ys = zip(*placed.values(), strict=True)
    # Tools show nothing at negative coordinates, unless they use them.
    corner = min(*xs, 2 * _GAP), min(*ys, _GAP)
    aside = min(xs), max(ys) + 3 * _GAP
    searches: dict[tuple[int, int], Iterator[Point]] = {}
    for node in net.structure.order:
        if node in placed:
            continue
        above = [placed[parent] for parent in parents[node]]
        x, y = aside
        if near := above or [placed[child] for child in children[node] if child in placed]:
            way = down if above else -down
            x, y = _mean([p[0] for p in near]), way * (max(way * p[1] for p in near) + 3 * _GAP)
        # Nodes that want the same place go on with one search.
        start = round(x / _GAP), round(y / _GAP)
        for point in searches.setdefault(start, _around(*start, corner)):
            if taken.isdisjoint(_cells(point, sizes[node])):
                placed[node] = point
                taken.update(_cells(point, sizes[node]))
                break
    return [placed[node] for node in range(len(net))]


def _cells(centre: Point, size: Point) -> Iterator[tuple[int, ...]]:
    """The cells of the grid that a box covers."""
    spans = [(c - (s - _GAP) / 2, c + (s - _GAP) / 2) for c, s in zip(centre, size, strict=True)]
    return product(*[range(int(low // _GAP), int(high // _GAP) + 1) for low, high in spans])


def _around(column: int, row: int, corner: Point) -> Iterator[Point]:
    """Points ever further from a cell, first to its sides, and none before the `corner`."""
    for ring in count():
        for rise in range(ring + 1):
            steps = {(across, up) for across in (ring - rise, rise - ring) for up in (rise, -rise)}
            for across, up in sorted(steps, reverse=True):
                x, y = (column + 2 * across) * _GAP, (row + 2 * up) * _GAP
                if x >= corner[0] and y >= corner[1]:
                    yield x, y
