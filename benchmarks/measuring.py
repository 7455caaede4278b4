"""Clocks, memory, new processes and Markdown tables, for all benchmarks.

Times are by the wall clock. On a busy machine, set BENCHMARK_CLOCK=processor for the processor time
of all threads. Peers' processes import this module, so it does not import jaxshield.
"""

import json
import os
import re
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

CLOCK = "processor" if os.environ.get("BENCHMARK_CLOCK") == "processor" else "wall"
clock = time.process_time if CLOCK == "processor" else time.perf_counter


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """The seconds of one call, and its result."""
    start = clock()
    result = function(*arguments, **options)
    return clock() - start, result


def repeated(call: Callable[[], Any], least: int, most: int, span: float) -> list[float]:
    """The seconds of `least` calls, and of up to `most` while they total under `span` seconds."""
    times: list[float] = []
    while len(times) < least or (len(times) < most and sum(times) < span):
        times.append(timed(call)[0])
    return times


def best_seconds(call: Callable[[], Any]) -> float:
    """The best of at least two calls, and of as many as fit in a third of a second."""
    return min(repeated(call, 2, sys.maxsize, 0.3))


def peak_mb() -> float:
    """The most memory that this process has held."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage gives the parent's peak if that is higher.
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def in_new_process(function: Callable[..., Any], *arguments: Any, **variables: str) -> Any:
    """The result of a benchmark's function in a new interpreter, with nothing imported or cached.

    Arguments and result are plain values. `variables` are added to its environment.
    """
    module = sys.modules[function.__module__].__spec__.name
    code = f"import json, {module} as m; print(json.dumps(m.{function.__name__}(*{arguments!r})))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    return json.loads(output.splitlines()[-1])


def cold_figures() -> dict[str, float]:
    """For a job in a new process: the time of day, its processor seconds, and its peak memory."""
    return {"ended": time.time(), "busy": time.process_time(), "peak": peak_mb()}


def cold_row(title: str, job: Callable[[str], dict[str, Any]]) -> None:
    """Print the time from a process's start to its `cold_figures`, those figures, and its error."""
    start, done = time.time(), in_new_process(job, title)
    seconds = [f"{x:.1f}" for x in (done["ended"] - start, done["busy"])]
    row(title, *seconds, f"{done['peak']:.0f}", done["error"])


def heading(*columns: str, caption: str = "") -> None:
    """Start a table, whose first column names its rows."""
    print(f"\n{caption}\n" if caption else "")
    row(*columns)
    print("|---" + "|--:" * (len(columns) - 1) + "|")


def row(*cells: Any) -> None:
    """Print a row of a table. Floats get three digits, and None is a dash."""
    texts = [f"{float(f'{x:.3g}'):,g}" if isinstance(x, float) else x for x in cells]
    print("|", " | ".join("-" if x is None else str(x) for x in texts), "|", flush=True)
