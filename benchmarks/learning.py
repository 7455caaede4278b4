"""The time to learn structure, against pgmpy. With --accuracy, each model's cross-validation."""

import argparse
import logging
import warnings
from importlib.util import find_spec

import numpy as np
import pandas as pd

import jaxshield as js
from benchmarks.inputs import data_folder
from benchmarks.measuring import best_seconds, heading, row, timed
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
    if folder := data_folder("tables"):
        return pd.read_csv(folder / f"{name}.csv", dtype=str, keep_default_na=False)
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

        return best_seconds(search)


def speed() -> None:
    blanks = table("mushroom")
    whole = blanks.replace("?", "unknown")
    peer = pgmpy_tree(whole) if find_spec("pgmpy") else None
    heading("Job", "Seconds", "pgmpy, arcs alone", "Times faster")
    for job, call in {
        "mushroom: arcs of the spanning tree": lambda: arcs_alone(whole),
        "mushroom: the tree with its tables": lambda: js.learn.spanning_tree(whole),
        "the same, with EM over its blanks": lambda: js.learn.spanning_tree(blanks),
    }.items():
        own = best_seconds(call)
        row(job, own, peer, peer and peer / own)

    cases, arcs = planted_tree(1000, 100_000, 4)
    spent, net = timed(js.learn.spanning_tree, cases)
    assert arcs_of(net) == arcs
    row("tree of 1,000 columns of 4 states, 100,000 rows", spent, None, None)

    frame = table("soybean")
    spent, _ = timed(js.learn.compare, frame, frame.columns[-1], progress=False)
    row("soybean: `learn.compare` of the usual models", spent, None, None)


def accuracy(names: list[str]) -> None:
    frames = {name: table(name) for name in names}
    found = [js.learn.compare(f, f.columns[-1]) for f in frames.values()]
    heading("Model", *names)
    for model in USUAL_MODELS:
        cells = [f"{100 * c[model].accuracy:.1f} / {c[model].log_loss:.3f}" for c in found]
        row(f"`{model}`", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", nargs="*", choices=TABLES, help="all tables by default")
    chosen = parser.parse_args().accuracy
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    if chosen is None:
        speed()
    elif data_folder("tables"):
        accuracy(chosen or TABLES)
    else:
        parser.error("--accuracy needs the public tables. Set JAXSHIELD_DATA to their folder.")


if __name__ == "__main__":
    main()
