"""One library on one network, in a process of its own, so that nothing is cached or shared.

Each finding is printed as a line of JSON at once, and so survives if the process is stopped.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import peak_mb, timed
from benchmarks.workloads.libraries import LIBRARIES, Library, as_cases

CHECKED_ROWS = 2


def report(key: str, value: Any) -> None:
    print(json.dumps({key: value, "peak": peak_mb()}), flush=True)


def steady(make: Callable[[np.ndarray], Callable[[], Any]], codes: np.ndarray, span: float) -> Any:
    """Seconds a row, and the first answers: the best of the calls that fill about `span` seconds.

    The table grows until it fills that time, and no call sees the rows of the call before.
    """
    rows, rates, start, full = CHECKED_ROWS, [], 0, 0
    seconds, answers = timed(make(codes[:rows]))
    while full < 3:
        start = start + rows if start + 2 * rows <= len(codes) else 0
        rows = int(min(len(codes), max(rows, min(16 * rows, rows * span / 3 / seconds))))
        seconds, _ = timed(make(codes[min(start, len(codes) - rows) :][:rows]))
        rates.append(seconds / rows)
        full += seconds > span / 6 or rows == len(codes)
        if seconds > 3 * span and rows == CHECKED_ROWS:
            break
    return min(rates), np.asarray(answers).tolist()


def one_by_one(library: Library) -> Callable[[np.ndarray], Callable[[], Any]]:
    def make(codes: np.ndarray) -> Callable[[], Any]:
        cases = as_cases(library.states, codes)

        def run() -> list[np.ndarray]:
            answers = [library.case(evidence) for evidence in cases]
            return [np.concatenate(answer) for answer in answers[:CHECKED_ROWS]]

        return run

    return make


def main(name: str, folder: str, network: str, workloads: str, span: str, options: str) -> None:
    def load(stem: str) -> Library:
        states = json.loads(Path(folder, f"{stem}.json").read_text())
        return LIBRARIES[name](str(Path(folder, f"{stem}.bif")), states, **json.loads(options))

    load("tiny").case({"N0": "s0"})  # Imports aside: a library may put some off until first use.
    rows = {kind: np.load(Path(folder, f"{network}.{kind}.npy"), "r") for kind in "AB"}
    loading, library = timed(lambda: load(network))
    for workload in workloads.split(","):
        if workload == "D":
            (first,) = as_cases(library.states, rows["A"][:1])
            answering, _ = timed(lambda: library.case(first))  # noqa: B023
            report("D", loading + answering)
            report("start", answering)
        elif workload[0] == "E":
            run = library.table(np.array(rows[workload[1]][: int(workload[2:])]))
            report(workload, timed(run)[0])
        elif workload[0] in "FGN":
            codes = np.array(rows["B"][: int(workload[1:])])
            run = library.traced(codes, workload[0])
            first, best = timed(run)[0], min(timed(run)[0] for _ in range(3))
            report(f"compile {workload[0]}", first - best)
            if workload[0] != "N":  # The plain call compiles only once that has come to pay.
                plain, times = library.table(codes), [0.0]
                while len(times) < 6 or sum(times) < 4 * float(span):
                    times.append(timed(plain)[0])
                report(workload[0], best / min(times[1:]))
            if workload[0] == "F":
                np.testing.assert_allclose(run()[:2], library.table(codes[:2])(), atol=1e-9)
        else:
            make = one_by_one(library) if workload == "C" else library.table
            codes = np.array(rows["B"][:20_000] if workload == "C" else rows[workload][:200_000])
            rate, answers = steady(make, codes, float(span))
            if name == "jaxshield":  # Once more, since it compiles only when that has come to pay.
                longer = 6 if rate > 1e-3 else 1  # For rows to fill its lanes, and repay compiling.
                rate = min(rate, steady(make, codes, longer * float(span))[0])
                answers = np.asarray(make(codes[:64])()[:CHECKED_ROWS]).tolist()
            report(workload, rate)
            report(f"answers {workload}", answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
