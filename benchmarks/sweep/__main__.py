"""Every public function, method and command on a small input, a usual one, and ten times that.

`python -m benchmarks.sweep [names]` runs all entries, or those of the names given, such as `fit`,
`Network.with_arc` or "jaxshield query". Each entry has a process of its own and each size a new
input, so planning and compiling are counted. The name "service" checks that a process which keeps
meeting new networks and evidence stops growing. On a busy machine, set SWEEP_CLOCK=processor to
report processor time.
"""

import multiprocessing
import sys

from benchmarks.sweep.coverage import uncovered
from benchmarks.sweep.entries import ENTRIES
from benchmarks.sweep.measuring import in_new_process, readings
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


def print_entries(numbers: list[int]) -> list[str]:
    """Prints the table, and returns the failures."""
    print("| Call | Sizes | Small, s | Usual, s | Ten times, s | Growth | Peak MB, usual / ten |")
    print("|---|---|--:|--:|--:|--:|--:|")
    failures = []
    for number in numbers:
        entry = ENTRIES[number]
        label = f"`{entry.name}` {entry.variant}".strip()
        start = f"| {label} | {' / '.join(f'{n:,}' for n in entry.sizes)} {entry.unit} |"
        try:
            _, usual, ten = found = in_new_process(readings, number)
        except ImportError:
            print(start, "not installed | | | | |")
            continue
        except Exception as error:
            failures.append(f"{label}: {error!r}")
            print(start, "failed | | | | |", flush=True)
            continue
        growth = ten.seconds / usual.seconds
        mark = "**" if growth > STEEP and ten.seconds > NOTICEABLE else ""
        memory = f"{usual.megabytes:.0f} / {ten.megabytes:.0f}"
        times = [f"{reading.seconds:.4f}" for reading in found]
        print(start, " | ".join([*times, f"{mark}{growth:.1f}x{mark}", memory]), "|", flush=True)
    return failures


def main() -> None:
    wanted = set(sys.argv[1:])
    if missing := uncovered(ENTRIES):
        sys.exit(f"benchmarks/sweep/entries/ has no entry for: {', '.join(missing)}.")
    if unknown := wanted - {entry.name for entry in ENTRIES} - {"service"}:
        sys.exit(f"No entry is named {', '.join(sorted(unknown))}.")
    multiprocessing.set_forkserver_preload(PRELOADED)
    numbers = [n for n, entry in enumerate(ENTRIES) if not wanted or entry.name in wanted]
    failures = print_entries(numbers) if numbers else []
    if not wanted or "service" in wanted:
        failures += print_services()
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
