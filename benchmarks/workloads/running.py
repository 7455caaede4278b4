"""Running the workers on one network, and checking that their answers agree."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import jaxshield as js
from benchmarks.inputs import draw_rows

TABLE_SIZES = (1, 100, 10_000, 1_000_000)
TOLERANCE = 1e-5  # pyAgrum reads tables as float32.
_RESULT_BYTES = 2e9


def write_model(net: js.Network, stem: str, folder: Path) -> None:
    js.save(net, folder / f"{stem}.bif")
    states = {node.name: list(map(str, node.states)) for node in net.nodes}
    (folder / f"{stem}.json").write_text(json.dumps(states))


def _work(
    library: str, name: str, workloads: list[str], folder: Path, settings: Namespace
) -> dict[str, Any]:
    own = library == "jaxshield"
    arguments = [library, folder, name, ",".join(workloads), settings.span]
    command = [sys.executable, "-m", "benchmarks.workloads.worker", *map(str, arguments)]
    command.append(settings.options if own else "{}")
    try:
        done = subprocess.run(command, capture_output=True, timeout=None if own else settings.cap)
        output = done.stdout
        if done.returncode:
            cause = done.stderr.decode().strip().splitlines()[-1:]
            print(f"{library} failed on {name}: {''.join(cause)}", file=sys.stderr)
    except subprocess.TimeoutExpired as stopped:
        output = stopped.stdout or b""
    found: dict[str, Any] = {}
    for line in output.splitlines():
        found |= json.loads(line) if line.startswith(b"{") else {}
    return found


def measure(name: str, net: js.Network, folder: Path, settings: Namespace) -> dict[str, Any]:
    """`{library: {workload: seconds}}`: a row for A to C, and the whole job for D and E.

    F and G are ratios to the plain call.
    """
    write_model(net, name, folder)
    most = int(_RESULT_BYTES / 8 / sum(net.variables.sizes))
    sizes = [size for size in TABLE_SIZES if size <= most] if "E" in settings.workloads else []
    for kind in "AB":
        rows = draw_rows(net, max(*sizes, 0, min(most // 4, 200_000)), scattered=kind == "B")
        np.save(folder / f"{name}.{kind}.npy", rows)
    steady = [w for w in "ABC" if w in settings.workloads or (w != "C" and sizes)]
    traced = [w for w in "FGN" if w.replace("N", "G") in settings.workloads]
    steady = sorted({*steady, *"B" * bool(traced)})
    found = {
        library: _work(library, name, ["D", *steady], folder, settings)
        for library in ["jaxshield", *settings.peers]
    }
    own = found["jaxshield"]
    for workload in traced:  # Each compiles in a new process, on about a second of B's rows.
        rows = min(max(settings.span / own["B"], 16), most // 4, 100_000)
        got = _work("jaxshield", name, [f"{workload}{2 ** int(np.log2(rows))}"], folder, settings)
        own |= {key: value for key, value in got.items() if key != "peak"}
    for kind in "AB":
        for size in sizes:
            if size * own[kind] < settings.longest:
                cold = _work("jaxshield", name, [key := f"E{kind}{size}"], folder, settings)
                own[key] = cold[key]
                for peer in settings.peers:
                    if kind in found[peer]:  # A peer takes one row after another at its rate.
                        found[peer][key] = found[peer]["start"] + (size - 1) * found[peer][kind]
    for workload in steady:
        answers = {library: got.pop(f"answers {workload}", None) for library, got in found.items()}
        for peer in settings.peers:
            if answers[peer] is not None:
                gap = float(np.abs(np.subtract(answers[peer], answers["jaxshield"])).max())
                found[peer]["gap"] = max(gap, found[peer].get("gap", 0))
                if not gap <= TOLERANCE:
                    raise SystemExit(f"{name}, {workload}: {peer} differs by {gap:.2g}.")
    return found
