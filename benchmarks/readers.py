"""The time to read a model in each format, against pyAgrum, and to read a large CSV file."""

import logging
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import jaxshield as js
from benchmarks.inputs import find_networks, public_or_generated
from benchmarks.measuring import best_seconds, clock, heading, row
from jaxshield.evidence.files.reader import read_chunks

SUFFIXES = ["bif", "bifxml", "net", "xdsl", "uai", "dne", "json"]
PEER_SUFFIXES = SUFFIXES[:5]
CSV_ROWS = 1_000_000


def peer_seconds(path: Path) -> float | None:
    if path.suffix[1:] not in PEER_SUFFIXES or not find_spec("pyagrum"):
        return None
    import pyagrum

    return best_seconds(partial(pyagrum.loadBN, str(path)))


def cell(net: js.Network, path: Path) -> str:
    js.save(net, path)
    own, peer = best_seconds(partial(js.load, path)), peer_seconds(path)
    return f"{1e3 * own:.1f}" + (f" ({peer / own:.1f}x)" if peer else "")


def stream_csv(net: js.Network, path: Path) -> float:
    """The seconds to turn a file of labels, some of them blank, into codes chunk by chunk."""
    rng, nodes = np.random.default_rng(0), net.nodes[:37]
    columns = [rng.choice([*node.states, ""], 10_000) for node in nodes]
    block = "".join(",".join(cells) + "\n" for cells in zip(*columns, strict=True))
    with open(path, "w", encoding="utf-8") as file:
        file.write(",".join(node.name for node in nodes) + "\n")
        file.writelines([block] * (CSV_ROWS // 10_000))
    start = clock()
    for table in read_chunks(path, net.variables):
        js.encode(net, table)
    return clock() - start


def main() -> None:
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    nets = public_or_generated("alarm", "munin", "diabetes") | find_networks(["500"])
    caption = "Milliseconds to read a model, and how many times faster that is than pyAgrum:"
    heading("Network", *[f".{suffix}" for suffix in SUFFIXES], caption=caption)
    with tempfile.TemporaryDirectory() as folder:
        for name, net in nets.items():
            row(name, *[cell(net, Path(folder, f"{name}.{suffix}")) for suffix in SUFFIXES])
        name, path = next(iter(nets)), Path(folder, "cases.csv")
        seconds, size = stream_csv(nets[name], path), path.stat().st_size / 1e6
        print(
            f"\n{CSV_ROWS:,} rows of `{name}`, {size:.0f} MB of CSV, are read in {seconds:.1f} s."
        )


if __name__ == "__main__":
    main()
