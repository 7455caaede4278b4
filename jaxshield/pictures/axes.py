"""What the charts of results share: titled axes, rows of bars, and the choice of nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxshield.display import probability_text
from jaxshield.errors import ModelError, TooLarge
from jaxshield.model.variables import Variables
from jaxshield.pictures.canvas import (
    BLUE,
    GREY,
    INK,
    LITERAL,
    ORANGE,
    Picture,
    new_picture,
    text_width,
)

BAR_LABEL: dict[str, Any] = {"padding": 3, "size": 7.5, "color": INK}
"""The look of the number at the end of a bar."""
LEGEND: dict[str, Any] = {"loc": "outside lower right", "frameon": False, "fontsize": 9}
"""The look of a legend below a chart."""
_MOST_BARS = 200
"""The most rows of a bar chart."""


def select_names(names: Sequence[str], nodes: Any) -> Sequence[str]:
    """The names that the user's `nodes=` chooses, or all of them if it is None."""
    if nodes is None:
        return names
    return [names[number] for number in Variables(dict.fromkeys(names, ())).select(nodes)]


def chart(width: float, height: float, title: str) -> tuple[Picture, Axes]:
    """A figure, of a size in inches, with one titled pair of axes."""
    figure = new_picture(width, height)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    axes = figure.add_subplot()
    axes.set_title(title, loc="left", size=10, weight="bold", color=INK, **LITERAL)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=8.5)
    return figure, axes


def bar_chart(
    labels: list[str], title: str, total: int, spacing: float, beside: float = 0
) -> tuple[Picture, Axes]:
    """Axes with a labelled row for each bar, the first at the top.

    Args:
        total: how many bars there were before the largest were chosen. The title says so.
        spacing: the height of a row, in inches.
        beside: more width, in inches, for text to the right.
    """
    if not labels:
        raise ModelError("This result is empty, so there is nothing to draw.")
    if len(labels) > _MOST_BARS:
        raise TooLarge(f"A chart has at most {_MOST_BARS} bars. Lower top=.")
    if total > len(labels):
        title += f" ({len(labels)} largest of {total:,})"
    width = max(4.6 + beside, text_width(title, 10, "bold") / 72 + 0.5)
    width += max(text_width(label, 8.5) for label in labels) / 72
    figure, axes = chart(width, 1.3 + spacing * len(labels), title)
    axes.set_yticks(range(len(labels)), labels, **LITERAL)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    return figure, axes


def grouped_bars(
    figure: Picture,
    axes: Axes,
    series: Sequence[tuple[str, Any, Any]],
    text: Callable[[float], str],
) -> None:
    """Draw a bar in each row for each (legend key, values, colour), labelled by `text(value)`."""
    step = 0.8 / len(series)
    for place, (_, values, colour) in enumerate(series):
        rows = np.arange(len(values)) - 0.4 + step * (place + 0.5)
        bars = axes.barh(rows, values, 0.95 * step, color=colour)
        axes.bar_label(bars, list(map(text, values)), **BAR_LABEL)
    keys, columns = [key for key, _, _ in series], min(len(series), 3)
    legend = figure.legend([bars[0] for bars in axes.containers], keys, ncols=columns, **LEGEND)
    for label in legend.get_texts():
        label.set(**LITERAL)


def paired_probabilities(
    labels: list[str], title: str, total: int, series: Mapping[str, Sequence[float]]
) -> Picture:
    """A chart with a bar from each of two `series` for each label.

    The axis runs from 0 to 1, unless all the probabilities are small.
    """
    figure, axes = bar_chart(labels, title, total, spacing=0.36)
    both = list(zip(series, series.values(), (BLUE, ORANGE), strict=True))
    grouped_bars(figure, axes, both, lambda value: probability_text(value, 3))
    if 0 < (largest := max(map(max, series.values()))) < 0.05:
        axes.set(xlim=(0, 1.25 * largest), xlabel="probability")
    else:
        axes.set(xlim=(0, 1.15), xticks=np.linspace(0, 1, 6), xlabel="probability")
    return figure
