"""Pictures of results: side effects, sensitivities, a fit's history and a dependence matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxshield.display import clip, some
from jaxshield.errors import ModelError, TooLarge
from jaxshield.inference.side_effects import SideEffects
from jaxshield.learn.fitting.calibrate import Calibration
from jaxshield.learn.fitting.result import Fit
from jaxshield.learn.structure.measures import Dependence
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.variables import Variables
from jaxshield.plot.canvas import BLUE, GREY, INK, LITERAL, ORANGE, Picture, new_picture, text_width

_MOST_BARS, _MOST_NAMED = 200, 80


def shifts(effects: SideEffects, nodes: Any, top: int) -> Picture:
    """Shielded beside conditioned beliefs, in the state of each node that moves most."""
    wanted = set(_chosen(list(effects.shifts), nodes))
    names = [name for name in effects.shifts if name in wanted and effects.shielded.packed.size]
    found = [effects.widest(name) for name in names[:top]]
    labels = [
        f"{clip(name)} = {clip(gap.state, 20)}" + ("" if gap.row is None else f" (row {gap.row})")
        for name, gap in zip(names, found, strict=False)
    ]
    figure, axes = _bar_chart(labels, "Side effects of conditioning", len(names), spacing=0.36)
    for side, colour, offset in ("shielded", BLUE, -0.2), ("conditioned", ORANGE, 0.2):
        values = [getattr(gap, side) for gap in found]
        bars = axes.barh(np.arange(len(found)) + offset, values, 0.38, color=colour, label=side)
        axes.bar_label(bars, fmt="%.3f", padding=3, size=7.5, color=INK)
    axes.set(xlim=(0, 1.1), xticks=np.linspace(0, 1, 6), xlabel="probability")
    figure.legend(loc="outside lower right", ncols=2, frameon=False, fontsize=9)
    return figure


def tornado(result: Mapping[str, Any], nodes: Any, top: int, source: Network | None) -> Picture:
    """The largest derivatives of `sensitivity`, or the values of `mutual_information`."""
    try:
        arrays = {name: np.asarray(result[name], float) for name in _chosen(list(result), nodes)}
    except (TypeError, ValueError) as error:
        if isinstance(error, ModelError):
            raise
        raise ModelError(
            "plot draws a dictionary only if it is the result of sensitivity or "
            "mutual_information. For evidence, pass the network first."
        ) from None
    entries = [entry for name in arrays for entry in _entries(name, arrays[name], top, source)]
    entries = sorted(entries, key=lambda entry: -abs(entry[1]))[:top]
    # What is left of a zero after rounding is no bar.
    entries = [entry for entry in entries if abs(entry[1]) >= 1e-12 * abs(entries[0][1])]
    labels, values = [label for label, _ in entries], np.array([value for _, value in entries])
    if any(array.ndim for array in arrays.values()):
        title, unit = "Sensitivity", "derivative of the posterior by the table entry"
    else:
        title, unit = "What is most worth observing", "mutual information (nats)"
    figure, axes = _bar_chart(labels, title, len(labels), spacing=0.26)
    bars = axes.barh(range(len(values)), values, 0.7, color=np.where(values < 0, ORANGE, BLUE))
    axes.bar_label(bars, fmt="%.3g", padding=3, size=7.5, color=INK)
    axes.axvline(0, color=GREY, linewidth=0.8)
    low, high = values.min(initial=0), values.max(initial=0)
    room = 0.2 * (high - low) or 1
    axes.set(xlim=(low - room * (low < 0), high + room), xlabel=unit)
    return figure


def _entries(name: str, slopes: np.ndarray, top: int, source: Network | None) -> list[tuple]:
    """The steepest entry of each of the steepest rows. The rest of a row moves against it."""
    if not slopes.ndim:
        return [(clip(name), float(slopes))]
    rows = np.nan_to_num(slopes).reshape(-1, slopes.shape[-1])
    # Rounding keeps the last bit from choosing between the two states of a binary node.
    states = abs(rows).astype(np.float32).argmax(axis=1)
    values = rows[np.arange(len(rows)), states]
    entries = []
    for row in np.argsort(-abs(values), kind="stable")[:top]:
        index = [*map(int, np.unravel_index(row, slopes.shape[:-1])), int(states[row])]
        label = f"{clip(name)}{index}" if source is None else _entry(source, name, slopes, index)
        entries.append((label, values[row]))
    return entries


def _entry(net: Network, name: str, slopes: np.ndarray, index: list[int]) -> str:
    """The name of an entry of a table, as a conditional probability."""
    node = net[name]
    if noisy := isinstance(node.table, NoisyMax):
        links = [f"{p}={state} alone" for p in node.parents for state in net.variables[p]]
        axes: list[Sequence[Any]] = [[*links, "leak"], node.states]
    else:
        axes = [[f"{p}={state}" for state in net.variables[p]] for p in node.parents]
        axes.append(node.states)
    if slopes.shape != tuple(map(len, axes)):
        raise ModelError(
            f"The derivatives of {name!r} have shape {slopes.shape}, unlike its "
            f"{'noisy ' * noisy}table. Plot those of one case, with the network they came from."
        )
    *given, state = [axis[position] for axis, position in zip(axes, index, strict=True)]
    return f"P({clip(name)}={clip(state, 20)}{' | ' * bool(given)}{clip(', '.join(given), 70)})"


def history(result: Fit | Calibration) -> Picture:
    """The objective at each iteration."""
    figure, axes = _chart(5.6, 3.2, repr(result).partition("\n")[0].replace(", ", ",\n"))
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
    names = _chosen(dependence.names, nodes)
    if len(names) < 2:
        raise ModelError("A dependence matrix needs at least two columns.")
    numbers = {name: number for number, name in enumerate(dependence.names)}
    places = [numbers[name] for name in names]
    values = dependence.values[np.ix_(places, places)]
    labels = [clip(name, 28) for name in names] if len(names) <= _MOST_NAMED else []
    side = max(0.17 * len(labels), 2.6) if labels else 6
    side += max((text_width(label, 8) for label in labels), default=30) / 72
    given = f" given {some(dependence.given, 3)}" if dependence.given else ""
    figure, axes = _chart(side + 1.2, side + 0.5, f"Dependence{given}")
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


def _chosen(names: Sequence[str], nodes: Any) -> Sequence[str]:
    if nodes is None:
        return names
    return [names[number] for number in Variables(dict.fromkeys(names, ())).select(nodes)]


def _chart(width: float, height: float, title: str) -> tuple[Picture, Axes]:
    figure = new_picture(width, height)
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    axes = figure.add_subplot()
    axes.set_title(title, loc="left", size=10, weight="bold", color=INK, **LITERAL)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=8.5)
    return figure, axes


def _bar_chart(labels: list[str], title: str, total: int, spacing: float) -> tuple[Picture, Axes]:
    """Axes with a named row for each bar, the first at the top."""
    if not labels:
        raise ModelError("This result is empty, so there is nothing to draw.")
    if len(labels) > _MOST_BARS:
        raise TooLarge(f"A chart has at most {_MOST_BARS} bars. Lower top=.")
    title += f" ({len(labels)} largest of {total:,})" * (total > len(labels))
    width = 4.6 + max(text_width(label, 8.5) for label in labels) / 72
    figure, axes = _chart(width, 1.3 + spacing * len(labels), title)
    axes.set_yticks(range(len(labels)), labels, **LITERAL)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    return figure, axes
