"""Pictures of a dynamic network: one step of it, and its beliefs over time."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from jaxshield.display import clip
from jaxshield.errors import EvidenceError, OptionError
from jaxshield.evidence.sequence_encoding import as_sequences, take_sequence_reading
from jaxshield.evidence.timeline import Timeline
from jaxshield.inference.marginals import marginals
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.pictures.axes import select_names
from jaxshield.pictures.canvas import BLUE, GREY, INK, LITERAL, ORANGE, Picture, new_picture
from jaxshield.pictures.scene import compose

_MOST_SEQUENCES = 4
_MOST_NODES = 60
_MOST_COLUMNS = 2000
"""The most steps that are drawn. In a longer sequence, neighbouring steps are averaged."""
_COLOURS = (BLUE, ORANGE, "#b83a4b", "#3c8a4b", "#5b4b9a", "#7cc4b8", "#c9d1da", "#27496d")


def one_step(net: DynamicNetwork, nodes: Any, depth: int) -> Picture:
    """The arcs of a later step, with the nodes of the step before that it looks back at."""
    from jaxshield.pictures.drawing import draw

    step = net.transition
    titled = [
        node.replace(title=f"{clip(title, 26)}[t-1]")
        for node, number in zip(step.nodes[len(net) :], net.carried, strict=True)
        if (title := net.nodes[number].title)
    ]
    step = step.replace(nodes=({n.name: n for n in (*step.nodes, *titled)}).values())
    scene = compose(step, None, nodes, depth, {}, bars=False)
    return draw(scene.with_caption("[t-1]: in the step before"), stored=False)


def of_data(net: DynamicNetwork, data: Any, nodes: Any, top: int, options: Any) -> Picture:
    """A chart of the beliefs in the first few sequences. The others are not computed."""
    reading = take_sequence_reading(options)
    data = as_sequences(net.variables, data, options.get("ignore", ()), reading)
    names = select_names(net.names, nodes)
    shown = names[:top] if nodes is None else names
    beliefs = marginals(net, data[:_MOST_SEQUENCES], nodes=shown, **options)
    return _chart(beliefs, shown, len(names), len(data))


def of_beliefs(beliefs: Any, nodes: Any, top: int) -> Picture:
    """A chart of the result of `marginals` or `forecast`."""
    names = select_names(list(beliefs), nodes)
    shown = names[:top] if nodes is None else names
    return _chart(beliefs, shown, len(names), np.size(beliefs.lengths))


def _chart(beliefs: Any, names: Any, all_nodes: int, all_sequences: int) -> Picture:
    """A grid of charts, with a row for each node and a column for each sequence.

    The title says if these are fewer than `all_nodes` or `all_sequences`.
    """
    lengths, timeline = np.atleast_1d(beliefs.lengths)[:_MOST_SEQUENCES], beliefs.timeline
    if not (names and lengths.any()):
        raise EvidenceError("There is nothing to draw. Give at least one node and one step.")
    if len(names) > _MOST_NODES:
        raise OptionError(f"A picture over time has at most {_MOST_NODES} nodes. Ask for fewer.")
    figure = new_picture(3.2 * len(lengths) + 4.4, 1.15 * len(names) + 0.95)
    figure.set_layout_engine("constrained", w_pad=0.08, h_pad=0.06)
    grid = figure.subplots(len(names), len(lengths), sharex="col", sharey="row", squeeze=False)
    for column, length in enumerate(lengths.tolist()):
        starts = np.unique(np.linspace(0, length, _MOST_COLUMNS + 1).astype(int))
        edges, unit = _edges(timeline, column, length)
        for name, axes in zip(names, grid[:, column], strict=True):
            values = np.asarray(beliefs[name])
            values = values.reshape(-1, *values.shape[-2:])[column, :length]
            if length:
                means = np.add.reduceat(values, starts[:-1]) / np.diff(starts)[:, None]
                _draw(axes, edges[starts], means, beliefs.states(name))
        averaged = f" (means of about {length / _MOST_COLUMNS:,.0f} steps)"
        _time_axis(grid[-1, column], edges, unit + averaged * (length >= 1.5 * _MOST_COLUMNS))
        if all_sequences > 1 or timeline.labels is not None:
            grid[0, column].set_title(_title(timeline, column), size=9, color=INK, **LITERAL)
    for name, row in zip(names, grid, strict=True):
        row[0].set_ylabel(clip(name, 16), size=9, weight="bold", color=INK, **LITERAL)
        _legend(row[-1], beliefs.states(name))
    cut = [(len(lengths), all_sequences, "sequences"), (len(names), all_nodes, "nodes")]
    notes = [f", {shown} of {total:,} {what}" for shown, total, what in cut if shown < total]
    title = "Beliefs over time" + "".join(notes)
    figure.suptitle(title, x=0.01, ha="left", size=10, weight="bold", color=INK)
    return figure


def _title(timeline: Timeline, column: int) -> str:
    if timeline.labels is None:
        return f"sequence {column}"
    return f"{clip(timeline.labels.name or 'sequence', 20)} {clip(timeline.labels[column], 30)}"


def _edges(timeline: Timeline, column: int, length: int) -> tuple[np.ndarray, str]:
    """Where each step begins and the last one ends, and the name of that axis."""
    import pandas as pd

    steps = np.arange(length + 1) - 0.5
    if timeline.times is None or timeline.starts is None or length < 2:
        return steps, "step"
    times: Any = timeline.times[timeline.starts[column] :][:length]
    unit = clip(times.name or "time")
    if isinstance(times, pd.PeriodIndex):
        times = times.to_timestamp()
    if isinstance(times, pd.TimedeltaIndex):
        times, unit = times / pd.Timedelta("1h"), f"{unit} (hours)"
    if isinstance(times, pd.DatetimeIndex):
        times = (
            times.tz_localize(None) if times.tz_localize(None).is_unique else times.tz_convert(None)
        )
    if times.dtype.kind not in "iufM" or not times.is_monotonic_increasing:
        return steps, "step"
    points = times.to_numpy("datetime64[us]" if times.dtype.kind == "M" else float)
    halves = np.diff(points) / 2
    return np.r_[points[0] - halves[:1], points[:-1] + halves, points[-1] + halves[-1:]], unit


def _draw(axes: Axes, edges: np.ndarray, values: np.ndarray, states: Any) -> None:
    """The states' probabilities stacked, or where there are many, as shades of a row each."""
    if len(states) > len(_COLOURS):
        rows = np.arange(len(states) + 1) - 0.5
        axes.pcolormesh(edges, rows, values.T, cmap="Blues", vmin=0, vmax=1, rasterized=True)
        ticks = np.unique(np.linspace(0, len(states) - 1, 5).astype(int))
        axes.set_yticks(ticks, [clip(states[tick], 12) for tick in ticks], **LITERAL)
    else:
        closed = np.vstack([values, values[-1:]]).T
        axes.stackplot(edges, closed, colors=_COLOURS, step="post", linewidth=0)
        axes.set(ylim=(0, 1), yticks=[0, 0.5, 1])
    axes.set_xlim(edges[0], edges[-1])
    axes.spines[:].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=8)


def _time_axis(axes: Axes, edges: np.ndarray, unit: str) -> None:
    if edges.dtype.kind == "M":
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        axes.xaxis.get_offset_text().set_fontsize(8)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.set_xlabel(unit, size=8.5, **LITERAL)


def _legend(axes: Axes, states: Any) -> None:
    if len(states) > len(_COLOURS):
        patches, labels = [Patch(color="#08306b"), Patch(color="#f7fbff")], ["certain", "ruled out"]
    else:
        patches = [Patch(color=colour) for colour in _COLOURS[: len(states)]][::-1]
        labels = [clip(state, 20) for state in states][::-1]
    look = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "fontsize": 8}
    legend = axes.legend(patches, labels, ncols=1 + (len(labels) > 4), **look)
    for text in legend.get_texts():
        text.set(**LITERAL)
