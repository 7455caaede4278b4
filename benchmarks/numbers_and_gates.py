"""Measurements as evidence, and wide voting gates.

`python -m benchmarks.numbers_and_gates` bands a million rows of five distinct measurements in each
form of table, and then queries k-of-n gates. `python -m benchmarks.numbers_and_gates 100000` takes
another number of rows; a workbook gets a twentieth of them. Times are those of a first call.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from scipy.stats import binom

import jaxshield as js
from benchmarks.measuring import heading, row, timed

GATES = [(4, 40), (4, 400), (4, 4000), (40, 400), (200, 400), (3997, 4000)]


def measurements(rows: int, folder: Path) -> None:
    rng, bands = np.random.default_rng(0), js.Bands(np.linspace(0, 200, 11))
    frame = pd.DataFrame({f"X{i}": rng.uniform(0, 200, rows).round(5) for i in range(5)})
    signs = [js.Node(name, bands, ["Ill"], rng.dirichlet(np.ones(10), 2)) for name in frame]
    net = js.Network([js.Node("Ill", ["yes", "no"], table=[0.2, 0.8]), *signs])
    frame.to_parquet(folder / "cases.parquet")
    frame.to_csv(folder / "points.csv", index=False)
    frame.round(1).to_csv(folder / "short.csv", index=False, sep=";", decimal=",")
    frame.to_csv(folder / "commas.csv", index=False, sep=";", decimal=",")
    frame[: rows // 20].to_excel(folder / "cases.xlsx", index=False)
    forms = {
        "NumPy arrays": {name: frame[name].to_numpy() for name in frame},
        "pandas": frame,
        "Polars": pl.from_pandas(frame),
        "Arrow": pa.Table.from_pandas(frame),
        "Parquet": folder / "cases.parquet",
        "CSV, one decimal after a comma": folder / "short.csv",
        "CSV, five decimals after a point": folder / "points.csv",
        "CSV, five decimals after a comma": folder / "commas.csv",
        "Excel": folder / "cases.xlsx",
    }
    heading("Form", "Rows", "Seconds to encode", "Wrong cells")
    for form, data in forms.items():
        seconds, cases = timed(js.encode, net, data)
        numbers = frame.round(1) if "one decimal" in form else frame
        wrong = (cases.codes != (numbers[: len(cases)] // 20).clip(upper=9)).sum(axis=None)
        row(form, f"{len(cases):,}", f"{seconds:.2f}", wrong)


def gates() -> None:
    caption = "Seconds for queries on a `k_of_n` gate, and the error against the binomial:"
    heading("Gate", "All marginals", "Best state", "10,000 samples", "Error", caption=caption)
    for k, n in GATES:
        p, states = (k - 0.5) / n, ["failed", "works"]
        parts = [js.Node(f"C{i}", states, table=[p, 1 - p]) for i in range(n)]
        top = js.Node("Top", states, [part.name for part in parts], js.k_of_n(k, "failed"))
        net, seen = js.Network([*parts, top]), {"Top": "failed"}
        query, beliefs = timed(js.marginals, net, seen, progress=False)
        best = timed(js.most_probable, net, seen, progress=False)[0]
        drawing = timed(js.sample, net, 10_000, progress=False)[0]
        error = abs(np.exp(beliefs.log_evidence) / binom.sf(k - 1, n, p) - 1)
        row(f"{k:,} of {n:,}", *[f"{x:.2f}" for x in (query, best, drawing)], f"{error:.0e}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        measurements(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, Path(folder))
    gates()


if __name__ == "__main__":
    main()
