"""The picture of arc strengths."""

from typing import Any

import numpy as np

from jaxshield.display import clip
from jaxshield.learn.structure.searching.strength import ArcStrength
from jaxshield.plot.canvas import BLUE, INK, ORANGE, Picture
from jaxshield.plot.charts import _chosen, bar_chart


def strengths(result: ArcStrength, nodes: Any, top: int) -> Picture:
    """A bar for each of the pairs that are most often joined, split by the arc's direction."""
    wanted = set(_chosen(result.names, nodes))
    arcs = [arc for arc in result.strongest(None) if wanted.intersection(arc[:2])]
    labels = [f"{clip(parent)} → {clip(child)}" for parent, child, *_ in arcs[:top]]
    figure, axes = bar_chart(labels, "Strength of the arcs", len(arcs), spacing=0.26)
    joined, forward = np.array([arc[2:] for arc in arcs[:top]]).T
    places = np.arange(len(labels))
    axes.barh(places, forward, 0.7, color=BLUE, label="this way")
    bars = axes.barh(places, joined - forward, 0.7, forward, color=ORANGE, label="the other way")
    axes.bar_label(bars, [f"{share:.2f}" for share in joined], padding=3, size=7.5, color=INK)
    axes.set(xlim=(0, 1.1), xticks=np.linspace(0, 1, 6))
    axes.set_xlabel(f"share of {result.resamples:,} resamples")
    figure.legend(loc="outside lower right", ncols=2, frameon=False, fontsize=9)
    return figure
