"""The UAI 2014 competition instances against their published answers, with time and memory.

`python -m benchmarks.uai` runs all of them, and `python -m benchmarks.uai Grids_11` those named.
Each runs in a new process, so its time includes planning and its memory includes the imports.
The cost of its plan stands beside that of the greedy search alone.
"""

import math
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np

import jaxshield as js
from benchmarks.inputs import data_folder
from benchmarks.measuring import clock, heading, in_new_process, peak_mb, row
from benchmarks.orders import cost, greedy_cost

TOLERANCE = 1e-5


def published_marginals(path: Path) -> np.ndarray:
    """All marginals end to end. The file gives each variable's size before its probabilities."""
    numbers, found = iter(Path(f"{path}.MAR").read_text().split()[2:]), []
    for size in numbers:
        found += [float(next(numbers)) for _ in range(int(size))]
    return np.array(found)


def published_log10(path: Path) -> tuple[float, float]:
    """log10 of the partition function, and half a unit of its last digit."""
    value = Decimal(Path(f"{path}.PR").read_text().split()[-1])
    return float(value), 0.5 * 10.0 ** int(value.as_tuple().exponent)


def highest_log10(model: js.MarkovNetwork) -> float:
    """An upper bound on log10 Z: every joint state at the largest entry of each factor."""
    tops = [table.max() for _, table in model.factors]
    return np.log10([*tops, *model.variables.sizes]).sum()


def fits_its_file(path: Path, model: js.MarkovNetwork) -> bool:
    """False if the published answer is impossible, as those of relational_3 and 4 are."""
    expected, slack = published_log10(path)
    return expected - slack <= highest_log10(model)


def run(file: str) -> list[str | None]:
    """One row of the table."""
    path, start = Path(file), clock()
    model, evidence = js.load(path), js.load_evidence(f"{path}.evid")
    try:
        found = js.marginals(model, evidence, progress=False)
        log10 = js.log_partition(model, evidence, progress=False) / math.log(10)
    except js.TooLarge:
        cells = ["refused", None]
    else:
        error = abs(found.packed - published_marginals(path)).max()
        expected, slack = published_log10(path)
        verdict = "agrees" if error <= TOLERANCE and abs(log10 - expected) <= slack else "DIFFERS"
        fits = fits_its_file(path, model)
        cells = [verdict, f"{error:.0e}"] if fits else ["no valid published answer", None]
    cells += [f"{clock() - start:.1f}", f"{peak_mb():.0f}"]
    costs = [
        f"{x:.1e}" if x < math.inf else None
        for x in (cost(model, evidence), greedy_cost(model, evidence))
    ]
    return [path.stem, f"{len(model.names):,}", *cells, *costs]


def main() -> None:
    if (folder := data_folder("uai")) is None:
        sys.exit("Set JAXSHIELD_DATA to a folder whose uai/ holds the instances and their answers.")
    heading(
        *("Instance", "Variables", "Result", "Largest error", "Seconds", "Peak MB"),
        *("Multiply-adds", "By the greedy search"),
    )
    for path in [folder / f"{name}.uai" for name in sys.argv[1:]] or sorted(folder.glob("*.uai")):
        row(*in_new_process(run, str(path)))


if __name__ == "__main__":
    main()
