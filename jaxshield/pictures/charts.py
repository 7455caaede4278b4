"""Charts of side effects, information, a fit's history, dependence and the strength of arcs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from jaxshield.display import clip, some
from jaxshield.errors import ModelError
from jaxshield.inference.side_effects import SideEffects
from jaxshield.learn.fitting.calibrate import Calibration
from jaxshield.learn.fitting.result import Fit
from jaxshield.learn.structure.measures import Dependence
from jaxshield.learn.structure.searching.strength import ArcStrength
from jaxshield.pictures.axes import (
    BAR_LABEL,
    LEGEND,
    bar_chart,
    chart,
    paired_probabilities,
    select_names,
)
from jaxshield.pictures.canvas import BLUE, LITERAL, ORANGE, Picture, text_width

_MOST_NAMED = 80
"""The most columns whose names a dependence matrix shows."""


def shifts(effects: SideEffects, nodes: Any, top: int) -> Picture:
    """Shielded beside conditioned beliefs, in the state of each node that moves most."""
    wanted = set(select_names(list(effects.shifts), nodes))
    names = [name for name in effects.shifts if name in wanted and effects.shielded.packed.size]
    found = [effects.widest(name) for name in names[:top]]
    labels = [
        f"{clip(name)} = {clip(gap.state, 20)}" + ("" if gap.row is None else f" (row {gap.row})")
        for name, gap in zip(names, found, strict=False)
    ]
    series = {side: [getattr(gap, side) for gap in found] for side in ("shielded", "conditioned")}
    return paired_probabilities(labels, "Side effects of conditioning", len(names), series)


def information(result: Mapping[str, Any], nodes: Any, top: int) -> Picture:
    """The largest values of `mutual_information`."""
    if not all(isinstance(value, float) for value in result.values()):
        raise ModelError(
            "plot draws a dictionary only as sensitivity, impact or mutual_information returned "
            "it, for one case. For evidence, pass the network first."
        )
    names = sorted(select_names(list(result), nodes), key=lambda name: -result[name])[:top]
    # What is left of a zero after rounding is no bar.
    values = [result[name] for name in names if result[name] >= 1e-12 * result[names[0]]]
    labels = list(map(clip, names[: len(values)]))
    figure, axes = bar_chart(labels, "What is most worth observing", len(labels), spacing=0.26)
    bars = axes.barh(range(len(values)), values, 0.7, color=BLUE)
    axes.bar_label(bars, fmt="%.3g", **BAR_LABEL)
    axes.set(xlim=(0, 1.2 * values[0] or 1), xlabel="mutual information (nats)")
    return figure


def history(result: Fit | Calibration) -> Picture:
    """The objective at each iteration."""
    figure, axes = chart(5.6, 3.2, repr(result).partition("\n")[0].replace(", ", ",\n"))
    marker = "o" if len(result.history) <= 50 else ""
    axes.plot(result.history, color=BLUE, marker=marker, markersize=3.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if isinstance(result, Fit):
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set(xlabel="iteration", ylabel="objective (higher is better)")
    else:
        scale = "log" if (result.history > 0).all() else "linear"
        axes.set(xlabel="round", ylabel="largest miss of a target", yscale=scale)
    return figure


def matrix(dependence: Dependence, nodes: Any) -> Picture:
    """The dependence of all pairs. The diagonal is blank, as entropies would drown the rest."""
    names = select_names(dependence.names, nodes)
    if len(names) < 2:
        raise ModelError("A dependence matrix needs at least two columns.")
    numbers = {name: number for number, name in enumerate(dependence.names)}
    places = [numbers[name] for name in names]
    values = dependence.values[np.ix_(places, places)]
    labels = [clip(name, 28) for name in names] if len(names) <= _MOST_NAMED else []
    side = max(0.17 * len(labels), 2.6) if labels else 6
    side += max((text_width(label, 8) for label in labels), default=30) / 72
    given = f" given {some(dependence.given, 3)}" if dependence.given else ""
    figure, axes = chart(side + 1.2, side + 0.5, f"Dependence{given}")
    np.fill_diagonal(values, np.nan)
    image = axes.imshow(values, cmap="Blues", vmin=0, vmax=np.nanmax(values) or 1)
    axes.set_facecolor("#dddddd")
    axes.spines[:].set_visible(False)
    if labels:
        axes.set_xticks(range(len(names)), labels, rotation=90, size=8, **LITERAL)
        axes.set_yticks(range(len(names)), labels, size=8, **LITERAL)
    else:
        axes.set(xlabel="column", ylabel="column")
    figure.colorbar(image, label="mutual information (nats)", shrink=0.8)
    return figure


def strengths(result: ArcStrength, nodes: Any, top: int) -> Picture:
    """A bar for each of the pairs that are most often joined, split by the arc's direction."""
    wanted = set(select_names(result.names, nodes))
    arcs = [arc for arc in result.strongest(None) if wanted.intersection(arc[:2])]
    labels = [f"{clip(parent)} → {clip(child)}" for parent, child, *_ in arcs[:top]]
    figure, axes = bar_chart(labels, "Strength of the arcs", len(arcs), spacing=0.26)
    joined, forward = np.array([arc[2:] for arc in arcs[:top]]).T
    places = np.arange(len(labels))
    axes.barh(places, forward, 0.7, color=BLUE, label="this way")
    bars = axes.barh(places, joined - forward, 0.7, forward, color=ORANGE, label="the other way")
    axes.bar_label(bars, [f"{share:.2f}" for share in joined], **BAR_LABEL)
    axes.set(xlim=(0, 1.1), xticks=np.linspace(0, 1, 6))
    axes.set_xlabel(f"share of {result.resamples:,} resamples")
    figure.legend(ncols=2, **LEGEND)
    return figure
