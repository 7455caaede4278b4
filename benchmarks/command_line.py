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
from benchmarks.inputs import public_or_generated, with_blanks
from benchmarks.measuring import heading, row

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
    cases = with_blanks(js.sample(net, BLOCK), BLANKS)
    columns = [
        np.array([*map(str, net[name].states), ""], object)[codes]
        for name, codes in zip(cases.names, cases.codes.T, strict=True)
    ]
    return list(map(",".join, zip(*columns, strict=True)))


def figures(seconds: float, processor: float, megabytes: float) -> list[str]:
    return [f"{seconds:.2f}", f"{processor:.2f}", f"{megabytes:.0f}"]


def main() -> None:
    heading("Command", "Seconds", "Processor seconds", "Peak MB", "Output, MB")
    row("`--help`, median of 5", *figures(*sorted(measure("--help") for _ in range(5))[2]), None)
    name, net = public_or_generated("alarm").popitem()
    lines = sampled_lines(net)
    with tempfile.TemporaryDirectory() as folder:
        path, cases, answers = (Path(folder, file) for file in ("net.bif", "in.csv", "out.csv"))
        js.save(net, path)
        row(f"`query` on {name}, one case", *figures(*measure("query", path)), None)
        for rows, single in RUNS:
            with open(cases, "w", encoding="utf-8") as file:
                file.write(",".join(["id", *net.names]) + "\n")
                file.writelines(f"{n},{lines[n % BLOCK]}\n" for n in range(rows))
            asked = ["--nodes", net.names[0]] if single else []
            measured = figures(*measure("query", path, cases, "-o", answers, *asked))
            what = f"`query` on {name}, {rows:,} rows, {'one node' if single else 'all nodes'}"
            row(what, *measured, f"{answers.stat().st_size / 1e6:.0f}")
            answers.unlink()


if __name__ == "__main__":
    main()
