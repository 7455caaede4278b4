"""Every public function and command on a small input, a large one, and ten times that.

`python -m benchmarks.sweep [names]` runs all entries, or those of the names given. Each entry has
a process of its own and each size a new input, so planning and compiling are counted. The name
"service" checks that a process which keeps meeting new networks and evidence stops growing.
On a busy machine, set SWEEP_CLOCK=processor to report processor time.
"""

import gc
import io
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from typing import Any, NamedTuple

import psutil

import jaxshield as js
from benchmarks.sweep_entries import ENTRIES, RESULTS, Entry, band, blanked, case_of
from jaxshield.cli.parser import COMMANDS

PRELOADED = "pandas scipy.optimize scipy.sparse optax matplotlib.figure sklearn.base pgmpy.models"
"""Imported once for all entries, so that no figure includes them."""

PATIENCE = 100
STEEP = 20
"""Growth past this, for ten times the input, is marked."""

SERVICE = [("numpy", 1500, 1), ("auto", 4, 1500), ("jax", 80, 1)]
"""The backend; and in each of two halves, the networks and the patterns of evidence for each."""

SERVICE_SLACK_MB = 30


class Reading(NamedTuple):
    seconds: float
    processor: float
    megabytes: float
    """The most that the process grew during the call."""


def resident() -> float:
    return psutil.Process().memory_info().rss / 1e6


def measure(call: Callable[[], Any]) -> Reading:
    gc.collect()
    seen, done = [resident()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            seen.append(resident())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    start, busy = time.perf_counter(), time.process_time()
    result = call()
    seconds, processor = time.perf_counter() - start, time.process_time() - busy
    done.set()
    watcher.join()
    peak = max(*seen, resident())
    del result
    return Reading(seconds, processor, peak - seen[0])


def sizes(entry: Entry) -> list[int]:
    return [max(4, entry.large // 100), entry.large, 10 * entry.large]


def readings(number: int) -> list[Reading]:
    entry = ENTRIES[number]
    gc.freeze()  # Or each collection walks all the preloaded libraries.
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    unread = io.TextIOWrapper(io.BytesIO())
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(unread):
        return [measure(entry.prepare(size)) for size in sizes(entry)]


def serve(backend: str, networks: int, patterns: int) -> list[float]:
    """The process's memory after each half of its work. The first half fills the caches."""
    marks = []
    for half in range(2):
        for seed in range(half * networks, (half + 1) * networks):
            net = band(16, seed=seed, zeros=True)
            cases = blanked(js.sample(net, patterns, seed=seed, backend="numpy"), 0.6, seed)
            for row in range(patterns):
                js.marginals(net, case_of(net, cases[row : row + 1]), backend=backend)
        gc.collect()
        marks.append(resident())
    return marks


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, from a new process."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        result = pool.apply_async(function, arguments).get(PATIENCE)
        pool.close()
        pool.join()
    return result


def check_coverage(wanted: set[str]) -> None:
    public = {*js.__all__, "NetworkClassifier", *(f"learn.{name}" for name in js.learn.__all__)}
    errors = {name for name in js.__all__ if _is_error(getattr(js, name))}
    commands = {f"jaxshield {name}" for name in COMMANDS}
    known = {entry.name for entry in ENTRIES}
    if missing := (public | commands) - errors - RESULTS - known:
        sys.exit(f"benchmarks/sweep_entries.py has no entry for: {', '.join(sorted(missing))}.")
    if unknown := wanted - known - {"service"}:
        sys.exit(f"No entry is named {', '.join(sorted(unknown))}.")


def _is_error(item: Any) -> bool:
    return isinstance(item, type) and issubclass(item, Exception)


def print_entries(numbers: list[int]) -> list[str]:
    """Prints the table, and returns the failures."""
    print("| Call | Sizes | Small, s | Large, s | Ten times, s | Growth | Peak MB, large / ten |")
    print("|---|---|--:|--:|--:|--:|--:|")
    failures = []
    for number in numbers:
        entry = ENTRIES[number]
        label = f"`{entry.name}` {entry.variant}".strip()
        start = f"| {label} | {' / '.join(f'{n:,}' for n in sizes(entry))} {entry.unit} |"
        try:
            _, large, ten = found = apart(readings, number)
        except js.MissingPackage:
            print(start, "not installed | | | | |")
            continue
        except Exception as error:
            failures.append(f"{label}: {error!r}")
            print(start, "failed | | | | |", flush=True)
            continue
        clock = "processor" if os.environ.get("SWEEP_CLOCK") == "processor" else "seconds"
        times = [getattr(reading, clock) for reading in found]
        growth = times[2] / times[1]
        mark = "**" if growth > STEEP and times[2] > 0.1 else ""
        memory = f"{large.megabytes:.0f} / {ten.megabytes:.0f}"
        cells = [*(f"{t:.4f}" for t in times), f"{mark}{growth:.1f}x{mark}", memory]
        print(start, " | ".join(cells), "|", flush=True)
    return failures


def print_service() -> list[str]:
    print("\n| Service, backend | Networks | Queries | MB halfway | MB at the end |")
    print("|---|--:|--:|--:|--:|")
    failures = []
    for backend, networks, patterns in SERVICE:
        half, end = apart(serve, backend, networks, patterns)
        counts = f"{2 * networks:,} | {2 * networks * patterns:,}"
        print(f"| {backend} | {counts} | {half:.0f} | {end:.0f} |", flush=True)
        if end - half > SERVICE_SLACK_MB:
            failures.append(f"A service on the backend {backend} grew by {end - half:.0f} MB.")
    return failures


def main() -> None:
    wanted = set(sys.argv[1:])
    check_coverage(wanted)
    multiprocessing.set_forkserver_preload(["benchmarks.sweep_entries", *PRELOADED.split()])
    numbers = [n for n, entry in enumerate(ENTRIES) if not wanted or entry.name in wanted]
    failures = print_entries(numbers) if numbers else []
    if not wanted or "service" in wanted:
        failures += print_service()
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
