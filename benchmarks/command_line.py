"""The time of `jaxshield --help`, and the time and memory of large CSV files through `query`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import jaxshield as js

SCRIPT = "import sys; sys.argv[0] = 'jaxshield'; from jaxshield.cli import main; sys.exit(main())"
"""What the installed script runs."""

COMMAND = [sys.executable, "-c", SCRIPT]

BLOCK = 250_000
BLANKS = 0.7
RUNS = [(BLOCK, False), (4 * BLOCK, False), (4 * BLOCK, True)]
"""The rows, and whether a single node is asked for."""


def measure(*arguments: object) -> tuple[float, float, float]:
    """A command's seconds, its processor seconds, and its peak memory in MB."""
    start, before, peak = time.perf_counter(), os.times(), 0
    process = psutil.Popen([*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.005)
    seconds, after = time.perf_counter() - start, os.times()
    if process.returncode:
        raise RuntimeError(f"jaxshield {arguments} failed.")
    return seconds, sum(after[2:4]) - sum(before[2:4]), peak / 1e6


def sampled_lines(net: js.Network) -> list[str]:
    """Cases with most cells blank, so that hardly any two of a chunk are alike."""
    cases = js.sample(net, BLOCK)
    blank = np.random.default_rng(0).random(cases.codes.shape) < BLANKS
    columns = [
        np.array([*map(str, net[name].states), ""], object)[codes]
        for name, codes in zip(cases.names, np.where(blank, -1, cases.codes).T, strict=True)
    ]
    return list(map(",".join, zip(*columns, strict=True)))


def model() -> tuple[str, js.Network]:
    """alarm if it is at hand, and else a chain of its size."""
    if folder := os.environ.get("JAXSHIELD_DATA"):
        return "alarm", js.load(Path(folder, "networks", "alarm.bif.gz"))
    rng, nodes = np.random.default_rng(0), []
    for i in range(37):
        parents = [f"X{j}" for j in range(max(i - 2, 0), i)]
        table = rng.dirichlet(np.ones(3), [3] * len(parents))
        nodes.append(js.Node(f"X{i}", ["low", "normal", "high"], parents, table))
    return "a chain", js.Network(nodes)


def main() -> None:
    print("| Command | Seconds | Processor seconds | Peak memory, MB | Output, MB |")
    print("|---|--:|--:|--:|--:|")
    figures = "{:.2f} | {:.2f} | {:.0f}".format
    print(
        f"| `--help`, median of 5 | {figures(*sorted(measure('--help') for _ in range(5))[2])} | |"
    )
    name, net = model()
    lines = sampled_lines(net)
    with tempfile.TemporaryDirectory() as folder:
        path, cases, answers = (Path(folder, file) for file in ("net.bif", "in.csv", "out.csv"))
        js.save(net, path)
        for rows, single in RUNS:
            with open(cases, "w", encoding="utf-8") as file:
                file.write(",".join(["id", *net.names]) + "\n")
                file.writelines(f"{row},{lines[row % BLOCK]}\n" for row in range(rows))
            asked = ["--nodes", net.names[0]] if single else []
            measured = figures(*measure("query", path, cases, "-o", answers, *asked))
            what = f"`query` on {name}, {rows:,} rows, {'one node' if single else 'all nodes'}"
            print(f"| {what} | {measured} | {answers.stat().st_size / 1e6:.0f} |", flush=True)
            answers.unlink()


if __name__ == "__main__":
    main()
