"""Where boxes and arcs go, by the Graphviz that comes with pygraphviz. Lengths are in points.

Graphviz is given numbers and sizes alone, so no user's text passes through DOT.
"""

from typing import Any, NamedTuple

import numpy as np
import pygraphviz

from jaxshield.pictures.scene import Scene

_INCH, _GAP, _WIDE = 72, 22, 1400
"""In points: an inch, the least space between boxes, and the width past which layers may not do."""
_MOST_ROUTED = 250
"""With more links than this they are straight, as routing them around the boxes is slow."""
_MOST_SPARSE = 25
"""Stored positions are ignored if the picture would be this many times its boxes' area."""


class Curve(NamedTuple):
    """The control points of a chain of cubic curves, and the tip of its arrow if it has one."""

    points: np.ndarray
    tip: np.ndarray | None


def arrange(scene: Scene, sizes: np.ndarray, stored: bool) -> tuple[np.ndarray, list[Curve]]:
    """The centre of each card, (cards, 2) with y upwards, and the curve of each link.

    Args:
        sizes: the width and height of each card, (cards, 2).
        stored: whether to use the cards' own positions, where those make a good picture.
    """
    routed = not scene.overview and len(scene.links) <= _MOST_ROUTED
    if stored and (centres := _stored_centres(scene, sizes)) is not None:
        return _run("nop", scene, sizes, routed, centres)
    if routed and scene.directed:
        centres, curves = _run("dot", scene, sizes, routed)
        width, height = np.ptp(centres, axis=0) + sizes.max(axis=0)
        # Dozens of siblings in one layer make a ribbon that no screen can show.
        if width <= max(_WIDE, 3 * height):
            return centres, curves
    return _run("neato", scene, sizes, routed)


def _run(
    engine: str, scene: Scene, sizes: np.ndarray, routed: bool, centres: Any = ()
) -> tuple[np.ndarray, list[Curve]]:
    """Lay out with a Graphviz engine: "dot" in layers, "neato" by springs, "nop" at `centres`.

    With `routed`, links bend around the boxes.
    """
    graph = pygraphviz.AGraph(directed=True, splines="true" if routed else "line")
    graph.graph_attr.update(nodesep="0.22", ranksep="0.42")
    graph.graph_attr.update(overlap="vpsc", sep="+12", maxiter="100", pack="true")
    graph.node_attr.update(shape="box", label="", fixedsize="true")
    length = (sizes[:, 0].mean() + 60) / _INCH * (1 + len(sizes) / 800)
    graph.edge_attr.update(arrowsize="0.5" if scene.overview else "0.7", len=f"{length:.2f}")
    for number, (width, height) in enumerate(sizes / _INCH):
        shape = scene.cards[number].shape
        graph.add_node(number, width=f"{width:.4f}", height=f"{height:.4f}", shape=shape)
    for number, (x, y) in enumerate(centres):
        graph.get_node(number).attr["pos"] = f"{x:.2f},{y:.2f}"
    for tail, head in scene.links:
        arrow = scene.directed and scene.cards[head].kind != "constraint"
        graph.add_edge(tail, head, dir="forward" if arrow else "none")
    graph.layout(engine)
    centres = np.array([_point(graph.get_node(n).attr["pos"]) for n in range(len(sizes))])
    return centres, [_curve(graph.get_edge(*link).attr["pos"]) for link in scene.links]


def _point(text: str) -> list[float]:
    return [float(part) for part in text.split(",")[-2:]]


def _curve(text: Any) -> Curve:
    """The curve in an edge's `pos`, which starts with "e,x,y" if there is an arrow."""
    words = text.split()
    tip = np.array(_point(words.pop(0))) if words[0].startswith("e,") else None
    return Curve(np.array([_point(word) for word in words]), tip)


def _stored_centres(scene: Scene, sizes: np.ndarray) -> np.ndarray | None:
    """The stored positions, stretched until no boxes touch, or None if they will not do."""
    cards = scene.cards
    known = [number for number, card in enumerate(cards) if card.position is not None]
    missing = [number for number, card in enumerate(cards) if card.position is None]
    if len(known) < max(2, len(missing)):
        return None
    points = np.array([cards[number].position for number in known], float) * (1, -1)
    if not np.isfinite(points).all() or len(np.unique(points, axis=0)) < len(points):
        return None
    centres = np.full(sizes.shape, np.nan)
    centres[known] = _stretched(points - points.min(axis=0), sizes[known])
    extent = np.ptp(centres[known], axis=0) + sizes.max(axis=0)
    if not extent.prod() <= _MOST_SPARSE * (sizes + _GAP).prod(axis=1).sum():
        return None
    for number in missing:
        near = centres[[sum(link) - number for link in scene.links if number in link]]
        centres[number] = _free_place(near[~np.isnan(near[:, 0])], sizes[number], centres, sizes)
    return centres


def _stretched(points: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The points, scaled so that no boxes touch, at the one of a few aspects with least area."""
    one, other = np.triu_indices(len(points), 1)
    apart = abs(points[one] - points[other]) / ((sizes[one] + sizes[other]) / 2 + _GAP)
    aspects = [np.array([ratio, 1.0]) for ratio in (1, 1.5, 2 / 3, 2, 0.5, 3)]
    options = [points * aspect / (apart * aspect).max(axis=1).min() for aspect in aspects]
    return min(options, key=lambda each: (np.ptp(each, axis=0) + sizes.max(axis=0)).prod())


def _free_place(
    near: np.ndarray, size: np.ndarray, centres: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """The first clear place straight below the cards `near`, or else below all the others."""
    near = near if len(near) else centres[~np.isnan(centres[:, 0])]
    place = np.array([near[:, 0].mean(), near[:, 1].min()])
    room = (sizes + size) / 2 + _GAP
    place[1] -= _GAP
    while (blocking := (abs(centres - place) < room).all(axis=1)).any():
        place[1] = (centres - room)[blocking, 1].min() - _GAP / 2
    return place
