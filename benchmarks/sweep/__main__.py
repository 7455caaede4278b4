"""Every public function, method and command on a small input, a usual one, and ten times that.

`python -m benchmarks.sweep [names]` runs all entries, or those of the names given, such as `fit`,
`Network.with_arc` or "jaxshield query". Each entry has a process of its own and each size a new
input, so planning and compiling are counted. The name "service" checks that a process which keeps
meeting new networks and evidence stops growing. --brief prints only the slow and the steep entries.
"""

import argparse
import multiprocessing
import statistics
import sys

from benchmarks.measuring import heading, row
from benchmarks.sweep.coverage import uncovered
from benchmarks.sweep.entries import ENTRIES
from benchmarks.sweep.measuring import in_forked_process, readings
from benchmarks.sweep.service import print_services

PRELOADED = [
    *["benchmarks.sweep.measuring", "matplotlib.figure", "openpyxl", "optax", "pandas"],
    *["pgmpy.models", "pyarrow.parquet", "scipy.optimize", "scipy.sparse", "sklearn.base"],
]
"""Imported once for all entries, so that no figure includes them."""

STEEP = 20
"""Growth past this, for ten times the input, is marked."""

NOTICEABLE = 0.1
"""Seconds below which no growth is marked."""

SLOW = 1.0
"""Seconds, at ten times the usual size, from which --brief prints an entry."""


def print_entries(numbers: list[int], brief: bool) -> list[str]:
    """Prints the table, and returns the failures."""
    heading("Call", "Sizes", "Small, s", "Usual, s", "Ten times, s", "Growth", "MB, usual / ten")
    failures, growths = [], []
    for number in numbers:
        entry = ENTRIES[number]
        label = f"`{entry.name}` {entry.variant}".strip()
        sizes = f"{' / '.join(f'{n:,}' for n in entry.sizes)} {entry.unit}"
        try:
            _, usual, ten = found = in_forked_process(readings, number)
        except ImportError:
            row(label, sizes, "not installed")
            continue
        except Exception as error:
            failures.append(f"{label}: {error!r}")
            row(label, sizes, "failed")
            continue
        growths.append(growth := ten.seconds / usual.seconds)
        mark = "**" if growth > STEEP and ten.seconds > NOTICEABLE else ""
        if mark or ten.seconds >= SLOW or not brief:
            times = [f"{reading.seconds:.4f}" for reading in found]
            memory = f"{usual.megabytes:.0f} / {ten.megabytes:.0f}"
            row(label, sizes, *times, f"{mark}{growth:.1f}x{mark}", memory)
    if growths:
        median = statistics.median(growths)
        print(f"\nOver {len(growths)} entries, the median growth is {median:.1f}x.")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--brief", action="store_true")
    settings = parser.parse_args()
    wanted = set(settings.names)
    if missing := uncovered(ENTRIES):
        sys.exit(f"benchmarks/sweep/entries/ has no entry for: {', '.join(missing)}.")
    if unknown := wanted - {entry.name for entry in ENTRIES} - {"service"}:
        sys.exit(f"No entry is named {', '.join(sorted(unknown))}.")
    multiprocessing.set_forkserver_preload(PRELOADED)
    numbers = [n for n, entry in enumerate(ENTRIES) if not wanted or entry.name in wanted]
    failures = print_entries(numbers, settings.brief) if numbers else []
    if not wanted or "service" in wanted:
        failures += print_services()
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
