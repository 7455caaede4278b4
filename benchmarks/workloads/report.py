"""The measurements as Markdown tables and a chart."""

import math
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks.workloads.running import TABLE_SIZES

Results = dict[str, dict[str, dict[str, Any]]]

TITLES = {
    "A": "A. Table, same columns",
    "B": "B. Table, scattered blanks",
    "C": "C. One case after another",
    "D": "D. File to first answer",
}
PEERS = {"pyagrum": "pyAgrum", "ck": "compiled-knowledge"}


def ratio(found: dict[str, dict[str, Any]], key: str, peers: Any = PEERS) -> float | None:
    """How many times faster than the fastest of `peers`."""
    times = [found[peer][key] for peer in peers if key in found.get(peer, {})]
    return min(times) / found["jaxshield"][key] if times and key in found["jaxshield"] else None


def _number(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    return f"{value:,.{max(0, 1 - math.floor(math.log10(value)))}f}{unit}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, rule, *rows])


def _ratios(results: Results, columns: dict[str, tuple[str, Any]]) -> str:
    cells = {name: [ratio(found, *c) for c in columns.values()] for name, found in results.items()}
    known = [[x for x in column if x] for column in zip(*cells.values(), strict=True)]
    cells["**geometric mean**"] = [geometric_mean(column) if column else None for column in known]
    cells["**worst**"] = [min(column, default=None) for column in known]
    rows = [[name, *(_number(x, "x") for x in row)] for name, row in cells.items()]
    return _table(["Network", *columns], rows)


def _traced(results: Results) -> str:
    keys = {"F": "F", "G": "G", "compile F": "Compiling F", "compile G": "Compiling G"}
    keys["compile N"] = "The same, logits by name"
    cells = {
        name: [own.get(key) for key in keys]
        for name, own in ((name, found["jaxshield"]) for name, found in results.items())
    }
    known = [[x for x in column if x] for column in zip(*cells.values(), strict=True)]
    cells["**geometric mean**"] = [geometric_mean(column) if column else None for column in known]
    cells["**worst**"] = [max(column, default=None) for column in known]
    rows = [[name, *map(_number, row, ["x", "x", "", "", ""])] for name, row in cells.items()]
    return _table(["Network", *keys.values()], rows)


def tables(results: Results, workloads: str) -> str:
    steady = [w for w in TITLES if w in workloads]
    columns = {w: (w, PEERS) for w in steady if w != "D"}
    columns |= {f"{w}, pyAgrum": (w, ["pyagrum"]) for w in steady if w in "CD"}
    parts = []
    if steady:
        parts += ["Times faster than the best peer, or the one named:", _ratios(results, columns)]
    if "E" in workloads:
        kinds = {"A": "same", "B": "scattered"}
        cold = {f"{n:,} {kinds[k]}": (f"E{k}{n}", PEERS) for k in kinds for n in TABLE_SIZES}
        parts += ["E, by rows and kind of columns, against the best peer:", _ratios(results, cold)]
    if "F" in workloads or "G" in workloads:
        parts += [
            "F and G, as times the plain call on the same rows, and seconds to compile:",
            _traced(results),
        ]
    if not steady:
        return "\n\n".join(parts)
    rows = []
    for name, found in results.items():
        sides = [found.get(library, {}) for library in ("jaxshield", *PEERS)]
        times = [" / ".join(_number(s.get(w) and s[w] * 1e3) for s in sides) for w in steady]
        peaks = " / ".join(_number(side.get("peak")) for side in sides)
        gap = max((side["gap"] for side in sides if "gap" in side), default=None)
        rows.append([name, *times, peaks, "-" if gap is None else f"{gap:.0e}"])
    parts += [
        "Milliseconds a case, as jaxshield / pyAgrum / compiled-knowledge:",
        _table(["Network", *steady, "Peak MB", "Largest difference"], rows),
    ]
    return "\n\n".join(parts)


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 0.26 * len(results) + 1.1), layout="constrained")
    for axes, (workload, title) in zip(
        figure.subplots(1, 4, sharey=True), TITLES.items(), strict=True
    ):
        ratios = [ratio(found, workload) or 1 for found in results.values()]
        colours = ["#2a78b5" if x >= 1 else "#d1603d" for x in ratios]
        bars = axes.barh(list(results), [x - 1 for x in ratios], left=1, color=colours)
        axes.bar_label(bars, [_number(x, "x") for x in ratios], padding=2, fontsize=8)
        axes.set(xscale="log", xlim=(0.2, 6 * max(ratios)), ylim=(len(ratios) - 0.4, -0.6))
        axes.set_title(title, fontsize=10, loc="left")
        axes.axvline(1, color="#444444", linewidth=0.8)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
    figure.supxlabel("Times faster than the best peer", fontsize=10)
    figure.savefig(path, dpi=110)
