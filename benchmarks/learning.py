"""The time to learn structure, against pgmpy. With --accuracy, each model's cross-validation."""

import argparse
import logging
import os
import time
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

import jaxshield as js
from benchmarks.readers import seconds
from jaxshield.learn.structure.builders import heaviest_tree
from jaxshield.learn.structure.comparison import USUAL_MODELS
from jaxshield.learn.structure.measures import all_pairs

TABLES = ["vote", "soybean", "car", "nursery", "mushroom"]


def planted_tree(columns: int, rows: int, states: int) -> tuple[js.Cases, set[tuple[str, str]]]:
    """Rows in which each column copies an earlier one half of the time, and those arcs."""
    rng, names, arcs = np.random.default_rng(0), [f"X{i}" for i in range(columns)], set()
    codes = rng.integers(0, states, (columns, rows), np.int8)
    for child in range(1, columns):
        parent = rng.integers(child)
        np.copyto(codes[child], codes[parent], where=rng.integers(0, 2, rows, bool))
        arcs.add((names[parent], names[child]))
    return js.Cases(names, codes.T, dict.fromkeys(names, range(states))), arcs


def table(name: str) -> pd.DataFrame:
    """A public table as text, "?" included, or a generated one of about its size."""
    if folder := os.environ.get("JAXSHIELD_DATA"):
        return pd.read_csv(Path(folder, "tables", f"{name}.csv"), dtype=str, keep_default_na=False)
    shape = (23, 8124, 5) if name == "mushroom" else (36, 683, 3)
    return planted_tree(*shape)[0].to_frame().astype(str)


def arcs_of(net: js.Network) -> set[tuple[str, str]]:
    return {(parent, node.name) for node in net.nodes for parent in node.parents}


def arcs_alone(frame: pd.DataFrame) -> dict[int, int]:
    cases = js.learn.read_cases(frame)
    return heaviest_tree(all_pairs(cases, range(len(cases.names))).information, 0)


def pgmpy_tree(frame: pd.DataFrame) -> float:
    """The seconds that pgmpy takes to find the arcs. It fits no tables."""
    with warnings.catch_warnings(action="ignore"):
        from pgmpy.estimators import TreeSearch

        def search() -> None:
            TreeSearch(frame, root_node=frame.columns[0], n_jobs=1).estimate(show_progress=False)

        return seconds(search)


def speed() -> None:
    blanks = table("mushroom")
    whole = blanks.replace("?", "unknown")
    theirs = pgmpy_tree(whole) if find_spec("pgmpy") else np.nan
    print("| Job | Seconds | pgmpy, arcs alone | Ratio |\n|---|---|---|---|")
    for job, call in {
        "mushroom: arcs of the spanning tree": lambda: arcs_alone(whole),
        "mushroom: the tree with its tables": lambda: js.learn.spanning_tree(whole),
        "the same, with EM over its blanks": lambda: js.learn.spanning_tree(blanks),
    }.items():
        ours = seconds(call)
        print(f"| {job} | {ours:.4f} | {theirs:.2f} | {theirs / ours:.0f} |", flush=True)

    cases, arcs = planted_tree(1000, 100_000, 4)
    start = time.perf_counter()
    net = js.learn.spanning_tree(cases)
    spent = time.perf_counter() - start
    assert arcs_of(net) == arcs
    print(f"| tree of 1,000 columns of 4 states, 100,000 rows | {spent:.1f} | - | - |", flush=True)


def comparison_speed() -> None:
    print("| Job | Seconds |\n|---|---|")
    frame, start = table("soybean"), time.perf_counter()
    js.learn.compare(frame, frame.columns[-1], progress=False)
    print(f"| soybean: learn.compare | {time.perf_counter() - start:.1f} |")


def accuracy(names: list[str]) -> None:
    frames = {name: table(name) for name in names}
    found = [js.learn.compare(f, f.columns[-1]) for f in frames.values()]
    print(f"| Model | {' | '.join(names)} |\n|---|{'---|' * len(names)}")
    for model in USUAL_MODELS:
        cells = [f"{100 * c[model].accuracy:.1f} / {c[model].log_loss:.3f}" for c in found]
        print(f"| `{model}` | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", nargs="*", choices=TABLES, help="all tables by default")
    parser.add_argument("--compare", action="store_true", help="time learn.compare on soybean")
    arguments = parser.parse_args()
    chosen = arguments.accuracy
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    if arguments.compare:
        comparison_speed()
    elif chosen is None:
        speed()
    elif "JAXSHIELD_DATA" in os.environ:
        accuracy(chosen or TABLES)
    else:
        parser.error("--accuracy needs the public tables. Set JAXSHIELD_DATA to their folder.")


if __name__ == "__main__":
    main()
