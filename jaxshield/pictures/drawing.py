"""Drawing a `Scene` with Matplotlib. One unit of the axes is one point, so boxes fit their text."""

from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.patches import Ellipse, FancyBboxPatch, Polygon, Rectangle
from matplotlib.path import Path

from jaxshield.display import clip, probability_text
from jaxshield.pictures.canvas import (
    BLUE,
    GREY,
    INK,
    LITERAL,
    ORANGE,
    TRACK,
    Picture,
    new_picture,
    text_width,
)
from jaxshield.pictures.layout import Curve, arrange
from jaxshield.pictures.scene import Card, Scene


class BoxStyle(NamedTuple):
    """The box of one kind of card."""

    facecolor: str
    edgecolor: str
    linestyle: Any = "-"


STYLES = {
    "node": BoxStyle("white", "#8b95a1"),
    "evidence": BoxStyle("#fff3c9", "#b58a00"),
    "finding": BoxStyle("#dcf1df", "#3c8a4b"),
    "helper": BoxStyle("#f3f4f6", "#8b95a1", (0, (3, 2))),
    "constraint": BoxStyle("#fbe3e6", "#b83a4b"),
    "factor": BoxStyle(GREY, GREY),
    "decision": BoxStyle("#f5f9ff", BLUE),
    "utility": BoxStyle("#efe8fa", "#5b4b9a"),
}

_SHADES = (BLUE, "#a9c8e8", "#5b4b9a", "#7cc4b8", "#27496d", "#d6c9ee", "#3c8a8a", "#c9d1da")
"""The colours of successive states in the strip of an overview."""
_TITLE, _SMALL = 9, 7.5
"""Font sizes, in points."""
_PAD, _HEAD, _LINE, _BAR, _NUMBER, _STRIP = 6, 19, 11.5, 46, 27, 7
"""Lengths in a card, in points.

They are its padding, the heights of its title and of a row, the widths of a full bar and of a
number, and the height of the strip in an overview.
"""
_MARGIN, _LEGEND = 12, 22
"""The margin of the picture and the height of its legend, in points."""


def draw(scene: Scene, stored: bool) -> Picture:
    """The picture of a scene, at its stored positions if `stored` and it has them."""
    sizes = np.array([_size(card, scene.overview) for card in scene.cards])
    centres, curves = arrange(scene, sizes, stored)
    points = np.vstack([centres - sizes / 2, centres + sizes / 2, *(r.points for r in curves)])
    low, high = points.min(axis=0) - _MARGIN, points.max(axis=0) + _MARGIN
    keys = _legend(scene)
    widths = [text_width(text, _SMALL) + (28 if style else 14) for text, style in keys]
    spare = max(sum(widths) + _MARGIN - (high - low)[0], 0) / 2
    low, high = low - (spare, _LEGEND * bool(keys)), high + np.array([spare, 0])

    figure = new_picture(*(high - low) / 72)
    axes = figure.add_axes((0, 0, 1, 1), xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    axes.set_axis_off()
    painter = _Painter(axes)
    painter.links(curves, [scene.cards[head] for _, head in scene.links])
    for card, centre, size in zip(scene.cards, centres, sizes, strict=True):
        painter.card(card, centre - size / 2, size, scene.overview)
    x, y = low + _MARGIN
    for (text, style), width in zip(keys, widths, strict=True):
        if style:
            axes.add_artist(Rectangle((x, y - 4), 10, 8, linewidth=0.8, **style._asdict()))
        painter.text(x + 14 * bool(style), y, text, color=GREY)
        x += width
    painter.finish()
    return figure


def _title(card: Card, overview: bool) -> tuple[str, float, str]:
    """The text, font size and weight of a card's title."""
    return (clip(card.title, 18), _SMALL, "normal") if overview else (card.title, _TITLE, "bold")


def _size(card: Card, overview: bool) -> tuple[float, float]:
    """The width and height of a card, in points."""
    if card.kind == "factor":
        return 8, 8
    width = text_width(*_title(card, overview)) + 2 * _PAD
    width += 2 * text_width(f"+{card.hidden:,}", _SMALL) * bool(card.hidden)
    if card.shape == "diamond":  # Twice as large as the text that it holds.
        width = max(width, text_width(card.footer, _SMALL) + 2 * _PAD)
        return 1.6 * width + _PAD, 2 * (_HEAD + _LINE * bool(card.footer))
    if card.shape == "ellipse":
        return 1.2 * width + _PAD, _HEAD + 8
    if card.kind == "constraint" or not card.rows:
        return width + _PAD, _HEAD + 2
    if overview:
        return max(width, 36), _HEAD + _STRIP
    labels = max(text_width(row.label, _SMALL) for row in card.rows)
    body = labels + _BAR + _column(card) * len(card.rows[0].values) + 3 * _PAD
    body = max(body, text_width(card.footer, _SMALL) + 2 * _PAD if card.footer else 0)
    return max(width, body), _HEAD + _LINE * (len(card.rows) + bool(card.footer)) + 4


def _column(card: Card) -> float:
    """The width of a column of probabilities. It is wider if one needs an exponent."""
    numbers = [probability_text(value, 3) for row in card.rows for value in row.values]
    longest = max(numbers, key=len, default="")
    return _NUMBER if len(longest) <= 5 else text_width(longest, _SMALL) + 6


def _legend(scene: Scene) -> list[tuple[str, BoxStyle | None]]:
    """The entries of the legend, each a text and the style of its swatch if it has one."""
    kinds = {card.kind for card in scene.cards} - {"node"}
    keys: list[tuple[str, BoxStyle | None]] = []
    first = next((card for card in scene.cards if card.rows), scene.cards[0])
    if scene.overview and first.rows:
        keys += [("shares of the states, in their order", BoxStyle(BLUE, BLUE))]
    elif first.rows and len(first.rows[0].values) > 1:
        keys += [("shielded", BoxStyle(BLUE, BLUE)), ("conditioned", BoxStyle(ORANGE, ORANGE))]
    keys += [(kind, style) for kind, style in STYLES.items() if kind in kinds]
    keys += [("+n: neighbours not shown", None)] * any(card.hidden for card in scene.cards)
    return keys + [(scene.caption, None)] * bool(scene.caption)


class _Painter:
    """Draws on the axes, and gathers the many small bars into one collection."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self.corners: list[Any] = []
        self.colours: list[str] = []

    def text(self, x: float, y: float, text: str, **look: Any) -> None:
        look = {"size": _SMALL, "color": INK, "va": "center_baseline", "zorder": 4} | look
        self.axes.text(x, y, text, **look, **LITERAL)

    def bar(self, x: float, y: float, width: float, height: float, colour: str) -> None:
        self.corners.append([(x, y), (x + width, y), (x + width, y + height), (x, y + height)])
        self.colours.append(colour)

    def finish(self) -> None:
        """Draw the bars and arrowheads that have been gathered."""
        bars = PolyCollection(self.corners, facecolors=self.colours, linewidths=0, zorder=3)
        self.axes.add_collection(bars, autolim=False)

    def links(self, curves: list[Curve], heads: list[Card]) -> None:
        """Draw each link, in a style that depends on the card at its head."""
        paths = [Path(p, [Path.MOVETO] + [Path.CURVE4] * (len(p) - 1)) for p, _ in curves]
        colours = [STYLES[c.kind].edgecolor if c.kind == "constraint" else GREY for c in heads]
        lines = PathCollection(paths, facecolors="none", edgecolors=colours, linewidths=0.8)
        lines.set_linestyle(["--" if card.shape == "rectangle" else "-" for card in heads] or "-")
        self.axes.add_collection(lines, autolim=False)
        for points, tip in curves:
            if tip is not None:
                across = (tip - points[-1])[::-1] * (0.36, -0.36)
                self.corners.append([tip, points[-1] + across, points[-1] - across])
                self.colours.append(GREY)

    def card(self, card: Card, corner: np.ndarray, extent: np.ndarray, overview: bool) -> None:
        """Draw a card, given its lower left `corner` and its width and height."""
        (x, y), (width, height) = corner, extent
        shape = f"round,pad=0,rounding_size={9 if card.kind == 'constraint' else 3}"
        look = STYLES[card.kind]._asdict() | {"linewidth": 0.9, "zorder": 2}
        if card.chosen:
            look |= {"linewidth": 1.8, "edgecolor": INK}
        centre, top = corner + extent / 2, y + height
        if card.shape == "diamond":
            points = centre + extent / 2 * [(1, 0), (0, 1), (-1, 0), (0, -1)]
            self.axes.add_artist(Polygon(points, **look))
        elif card.shape == "ellipse":
            self.axes.add_artist(Ellipse(tuple(centre), width, height, **look))
        else:
            shape = "square,pad=0" if card.shape == "rectangle" else shape
            self.axes.add_artist(FancyBboxPatch((x, y), width, height, shape, **look))
        if card.shape in ("diamond", "ellipse"):  # Their text is in the middle.
            top = centre[1] + 10 + _LINE / 2 * bool(card.footer)
        title, size, weight = _title(card, overview)
        ink = GREY if card.kind == "helper" else INK
        self.text(x + width / 2, top - 10, title, size=size, weight=weight, ha="center", color=ink)
        if card.hidden:
            inset = width / 6 if card.shape == "diamond" else 4
            self.text(x + width - inset, top - 10, f"+{card.hidden:,}", ha="right", color=GREY)
        if overview:
            self._strip(card, x + 4, y + 4, width - 8)
        else:
            self._rows(card, x + _PAD, x + width - _PAD, top - _HEAD - _LINE / 2)

    def _strip(self, card: Card, x: float, y: float, width: float) -> None:
        """Draw the states' probabilities side by side in one bar, for an overview."""
        for row, colour in zip(card.rows, cycle(_SHADES)):
            self.bar(x, y, width * row.values[0], _STRIP - 1, colour)
            x += width * row.values[0]

    def _rows(self, card: Card, left: float, right: float, y: float) -> None:
        """Draw a label, bar and number for each state, from the height `y` downwards."""
        column = _column(card)
        for label, values in card.rows:
            start, thick = right - column * len(values) - _BAR, 8 / len(values)
            self.text(left, y, label)
            self.bar(start, y - 4, _BAR, 8, TRACK)
            inks = [INK] if len(values) == 1 else [BLUE, "#a85f00"]
            for n, (value, colour, ink) in enumerate(
                zip(values, (BLUE, ORANGE), inks, strict=False)
            ):
                self.bar(start, y + 4 - thick * (n + 1), _BAR * value, thick, colour)
                edge = start + _BAR + column * (n + 1)
                self.text(edge, y, probability_text(value, 3), ha="right", color=ink)
            y -= _LINE
        if card.footer:
            self.text((left + right) / 2, y, card.footer, ha="center", color=GREY)
