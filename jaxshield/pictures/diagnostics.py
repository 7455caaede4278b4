"""Charts that judge a network: sensitivity, impact, uncertainty, updates and calibration."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxshield.display import MOST_ITEMS, clip, probability_text
from jaxshield.errors import ModelError
from jaxshield.inference.impact import Impact
from jaxshield.inference.swings import Sensitivity
from jaxshield.learn.evaluation import Evaluation
from jaxshield.learn.fitting.update import Update
from jaxshield.learn.uncertainty import Uncertainty
from jaxshield.pictures.axes import (
    BAR_LABEL,
    LEGEND,
    bar_chart,
    chart,
    grouped_bars,
    paired_probabilities,
    select_names,
)
from jaxshield.pictures.canvas import (
    BLUE,
    GREY,
    INK,
    LITERAL,
    ORANGE,
    TRACK,
    Picture,
    ordered_colours,
)

_RARE = 1e-3
"""If a probability is below this, the axis of a chart of intervals is logarithmic."""
_MOST_STATES, _MOST_INTERVALS = 24, 200
"""The most intervals that are drawn for one node, and in the whole chart."""


def swings(result: Sensitivity, nodes: Any, top: int, change: float) -> Picture:
    """A tornado chart: the change in the answer when each entry is lowered and raised."""
    answer, found = result.swings(change, top, nodes)
    if not found:
        raise ModelError(f"No entry of these tables moves {result.target}, so there is no chart.")
    labels = [f"{swing.entry} = {swing.value:.3g}" for swing in found]
    title = f"Sensitivity of {result.target} = {probability_text(answer)}"
    figure, axes = bar_chart(labels, title, len(labels), spacing=0.26)
    shifts = np.array([[swing.lower, swing.higher] for swing in found]).T - answer
    for values, colour, side in zip(shifts, (ORANGE, BLUE), ("lower", "higher"), strict=True):
        key = f"entry {100 * change:g}% {side}"
        bars = axes.barh(range(len(values)), values, 0.7, color=colour, label=key)
        axes.bar_label(bars, list(map(_shift, values)), **BAR_LABEL)
    _around_zero(axes, shifts, "change in the answer")
    figure.legend(ncols=2, **LEGEND)
    return figure


def impacts(result: Impact, nodes: Any, top: int) -> Picture:
    """A chart of how far each finding moves each state. Of two states, only the first is shown."""
    _need_one_case(result.beliefs.packed, "impact")
    wanted = set(select_names(list(result), nodes))
    names = [name for name in result if name in wanted]
    labels, title = list(map(result.finding, names[:top])), f"Impact on {clip(result.node)}"
    states = result.beliefs.states(result.node)
    shifts = np.array([result[name] for name in names[:top]]).reshape(-1, len(states)).T
    most = np.argsort(-abs(shifts).max(axis=1, initial=0), kind="stable")[:MOST_ITEMS]
    shown = [0] if len(states) == 2 else sorted(most.tolist())
    figure, axes = bar_chart(labels, title, len(names), spacing=0.13 + 0.13 * len(shown))
    keys = [
        f"P({clip(states[state], 20)}) = {probability_text(result.beliefs.packed[state].item())}"
        for state in shown
    ]
    series = list(zip(keys, shifts[shown], ordered_colours(len(shown)), strict=True))
    grouped_bars(figure, axes, series, _shift)
    _around_zero(axes, shifts[shown], "posterior, less that without the finding")
    return figure


def intervals(result: Uncertainty, nodes: Any, top: int, level: float) -> Picture:
    """A chart of the nodes with the widest intervals.

    Of two states only the first is shown, or the second if that is below 1%.
    """
    beliefs = result.beliefs
    _need_one_case(beliefs.packed, "uncertainty")
    bounds = {name: result.interval(name, level) for name in select_names(list(beliefs), nodes)}
    widths = {name: (high - low).max() for name, (low, high) in bounds.items()}
    uncertain = [name for name in bounds if nodes is not None or widths[name] > 0] or list(bounds)
    ranked = sorted(uncertain, key=lambda name: -widths[name])[:top]
    lines = np.cumsum([min(len(beliefs[name]), _MOST_STATES) for name in ranked])
    widest = set(ranked[: (lines <= _MOST_INTERVALS).sum()])
    labels, numbers = [], []
    for name in filter(widest.__contains__, bounds):
        posterior, states = beliefs[name], beliefs.states(name)
        most = np.sort(np.argsort(-posterior, kind="stable")[:_MOST_STATES])
        for state in [int(posterior[1] < 0.01)] if len(posterior) == 2 else most:
            labels.append(f"{clip(name)} = {clip(states[state], 20)}")
            numbers.append([posterior[state], bounds[name][0][state], bounds[name][1][state]])
    title = f"Posteriors with {100 * level:g}% intervals"
    title += f" ({len(widest)} widest of {len(uncertain):,} nodes)" * (len(widest) < len(uncertain))
    figure, axes = bar_chart(labels, title, len(labels), spacing=0.24, beside=2)
    (middle, low, high), rows = np.transpose(numbers), range(len(labels))
    axes.hlines(rows, low, high, color=BLUE, linewidth=5, alpha=0.45)
    axes.plot(middle, rows, "o", color=BLUE, markersize=4.5, clip_on=False)
    if (least := middle[middle > 0].min(initial=1)) < _RARE:
        left = max(min(low[low > 0].min(initial=1), least) / 2, least * 1e-4)
        axes.set(xscale="log", xlim=(left, min(1, 2 * max(high.max(), middle.max()))))
    else:
        axes.set_xlim(0, min(1, 1.1 * max(high.max(), middle.max())) or 1)
    axes.set_xlabel("probability")
    axes.grid(axis="x", color=TRACK)
    texts = ["{} ({} to {})".format(*(probability_text(x, 3) for x in line)) for line in numbers]
    beside = axes.secondary_yaxis("right")
    beside.set_yticks(rows, texts, size=7.5, color=INK)
    beside.tick_params(length=0)
    beside.spines[:].set_visible(False)
    return figure


def changes(result: Update, nodes: Any, top: int) -> Picture:
    """The entries that an update moved most, before and after."""
    if not (found := result.changes(top, nodes)):
        raise ModelError("The update changed none of these tables, so there is no chart.")
    series = {side: [getattr(change, side) for change in found] for side in ("before", "after")}
    labels = [change.entry for change in found]
    return paired_probabilities(labels, "What the update moved most", len(labels), series)


def calibration(result: Evaluation) -> Picture:
    """A reliability diagram: how often each state came true, by its predicted probability.

    Of two states, only the rarer is shown.
    """
    counts = np.bincount(result.truth, result.weights, len(result.states))
    most = np.sort(np.argsort(-counts, kind="stable")[:MOST_ITEMS])
    shown = [int(counts.argmin())] if len(counts) == 2 else most.tolist()
    figure, axes = chart(4.8, 5.1, f"Calibration of {clip(result.target)}")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
    lines = []
    for state, colour in zip(shown, ordered_colours(len(shown)), strict=True):
        predicted, observed, weight = result.calibration(result.states[state])
        lines += axes.plot(predicted, observed, color=colour, linewidth=1.2)
        sizes = 8 + 200 * weight / weight.sum()
        axes.scatter(predicted, observed, sizes, color=colour, clip_on=False, zorder=3)
    axes.set(xlim=(0, 1), ylim=(0, 1), ylabel="share that came true")
    scores = ", ".join(f"{what} {probability_text(x, 3)}" for what, x in result.scores().items())
    axes.set_xlabel("predicted probability (a dot's area grows with its rows)")
    figure.supxlabel(f"{len(result.rows):,} rows: {scores}", size=8.5, color=INK)
    keys = [clip(result.states[state], 20) for state in shown]
    for text in axes.legend(lines, keys, frameon=False, fontsize=9).get_texts():
        text.set(**LITERAL)
    return figure


def _shift(value: float) -> str:
    return f"{value:+.3g}" if value else "0"


def _around_zero(axes: Axes, values: np.ndarray, label: str) -> None:
    """Set up the x axis for bars on both sides of 0, with room for their labels."""
    low, high = values.min(initial=0), values.max(initial=0)
    room = 0.22 * (high - low) or 1
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.set(xlim=(low - room * (low < 0), high + room), xlabel=label)
    axes.locator_params(axis="x", nbins=5)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:z.3g}")


def _need_one_case(packed: Any, what: str) -> None:
    if packed.ndim > 1 or np.isnan(packed).any():
        raise ModelError(f"A picture shows one possible case. Call {what} with {{name: label}}.")
