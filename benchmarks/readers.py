"""The time to read a model in each format, against pyAgrum, and to read a large CSV file."""

import logging
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import jaxshield as js
from jaxshield.evidence.files.reader import read_chunks

SUFFIXES = ["bif", "bifxml", "net", "xdsl", "uai", "dne", "json"]
PEER_SUFFIXES = SUFFIXES[:5]
CSV_ROWS = 1_000_000


def networks() -> dict[str, js.Network]:
    """Public networks if they are at hand, and one in which no table or number repeats."""
    rng, nodes = np.random.default_rng(0), []
    for i in range(500):
        parents = [f"X{j}" for j in rng.permutation(i)[:3]]
        table = rng.dirichlet(np.ones(4), [4] * len(parents))
        nodes.append(js.Node(f"X{i}", ["a", "b", "c", "d"], parents, table))
    found = {}
    if folder := os.environ.get("JAXSHIELD_DATA"):
        for name in "alarm", "munin", "diabetes":
            found[name] = js.load(Path(folder, "networks", f"{name}.bif.gz"))
    return found | {"random": js.Network(nodes)}


def seconds(call: Callable[[], object]) -> float:
    """The best of at least two runs, and of as many as fit in a third of a second."""
    times: list[float] = []
    while len(times) < 2 or sum(times) < 0.3:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def peer_cells(path: Path, ours: float) -> str:
    if path.suffix[1:] not in PEER_SUFFIXES or not find_spec("pyagrum"):
        return "- | -"
    import pyagrum

    try:
        theirs = seconds(partial(pyagrum.loadBN, str(path)))
    except pyagrum.GumException:
        return "fails | -"
    return f"{theirs * 1e3:.1f} | {theirs / ours:.1f}"


def stream_csv(net: js.Network, path: Path) -> float:
    """The seconds to turn a file of labels, some of them blank, into codes chunk by chunk."""
    rng, nodes = np.random.default_rng(0), net.nodes[:37]
    columns = [rng.choice([*node.states, ""], 10_000) for node in nodes]
    block = "".join(",".join(row) + "\n" for row in zip(*columns, strict=True))
    with open(path, "w", encoding="utf-8") as file:
        file.write(",".join(node.name for node in nodes) + "\n")
        file.writelines([block] * (CSV_ROWS // 10_000))
    start = time.perf_counter()
    for table in read_chunks(path, net.variables):
        js.encode(net, table)
    return time.perf_counter() - start


def main() -> None:
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    nets = networks()
    print("| Network | Format | MB | jaxshield, ms | pyAgrum, ms | Times faster |")
    print("|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, net in nets.items():
            for suffix in SUFFIXES:
                js.save(net, path := Path(folder, f"{name}.{suffix}"))
                ours, size = seconds(partial(js.load, path)), path.stat().st_size / 1e6
                peer = peer_cells(path, ours)
                print(f"| {name} | {suffix} | {size:.2f} | {ours * 1e3:.1f} | {peer} |", flush=True)
        name, path = next(iter(nets)), Path(folder, "cases.csv")
        ours = stream_csv(nets[name], path)
        size = path.stat().st_size / 1e6
        print(f"| {name} | csv, {CSV_ROWS:,} rows | {size:.0f} | {ours * 1e3:.0f} | - | - |")


if __name__ == "__main__":
    main()
