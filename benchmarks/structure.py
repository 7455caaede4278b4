"""Score-based search beside PyBNesian and pyAgrum, on rows of known networks with shuffled columns.

Every search gets a pandas frame of categorical columns. Our times include reading it and fitting
the tables; a peer's are those of its search alone. All graphs are scored by `learn.score`.
"""

import argparse
import json
import logging
import math
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jaxshield as js
from benchmarks.inputs import data_folder, find_networks
from benchmarks.measuring import CLOCK, heading, peak_mb, repeated, row, timed
from benchmarks.structure_peers import PEERS

NETWORKS = ["alarm", "insurance", "hepar2", "andes", "pigs"]
_REPEAT_BELOW = 1.0  # Seconds. Shorter searches, ours and the peers', are run again for the best.


class Result(NamedTuple):
    """A search's seconds and network. One that was stopped has the cap, and says why."""

    seconds: float
    found: js.Network | str


def shuffled_rows(net, rows, seed):
    cases = js.sample(net, rows, seed=seed)
    order = np.random.default_rng(seed).permutation(len(cases.names))
    return js.Cases([cases.names[n] for n in order], cases.codes[:, order], cases.states)


def with_arcs(net, arcs):
    parents = {name: [] for name in net.names}
    for parent, child in arcs:
        parents[child].append(parent)
    return js.Network([js.Node(name, net[name].states, parents[name]) for name in net.names])


def search(frame, effort):
    found = []

    def once():
        found.append(js.learn.search(frame, effort=effort, progress=False))

    return Result(min(repeated(once, 1, 5, _REPEAT_BELOW)), found[-1])


def peer(name, path, true, arguments):
    cap = arguments.cap if name == "PyBNesian" else arguments.pyagrum_cap
    script = Path(__file__).with_name("structure_peers.py")
    command = [sys.executable, script, name, path, str(_REPEAT_BELOW), str(cap)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == -signal.SIGALRM:
        if done.stdout:
            return Result(cap, f"stopped after {cap:g} s")
        return Result(math.nan, f"stopped while reading, after {cap:g} s")
    if done.returncode:
        absent = "ModuleNotFoundError" in done.stderr
        return Result(math.nan, "not installed" if absent else "failed")
    found = json.loads(done.stdout.splitlines()[-1])
    return Result(found[CLOCK], with_arcs(true, found["arcs"]))


def ratios(results):
    """PyBNesian's time over the climb's, and the default's over that. A cap gives bounds."""
    seconds, found = results.get("PyBNesian", Result(math.nan, ""))
    stopped = isinstance(found, str)
    if math.isnan(seconds) or (stopped and CLOCK != "wall"):
        return ["-", "-"]
    return [
        f"{'over ' * stopped}{seconds / results[0].seconds:.1f}",
        f"{'under ' * stopped}{results[1].seconds / seconds:.1f}",
    ]


def race(arguments, folder):
    heading(
        *("Network", "Rows", "`effort=0`", "default", *arguments.peers),
        *("PyBNesian / climb", "default / PyBNesian"),
        caption="Seconds / BIC less the true graph's / `learn.distance` from that graph:",
    )
    for name, true in find_networks(arguments.networks).items():
        unfinished = set()
        for rows in sorted(arguments.rows):
            cases, path = shuffled_rows(true, rows, arguments.seed), Path(folder, "rows.npz")
            np.savez(path, names=cases.names, codes=cases.codes, sizes=cases.states.sizes)
            frame, base = cases.to_frame(), js.learn.score(true, cases)
            results = {effort: search(frame, effort) for effort in (0, 1)}
            for other in arguments.peers:
                # PyBNesian always runs, as even a stopped run bounds the ratios.
                if (library := other.split()[0]) in unfinished - {"PyBNesian"}:
                    results[other] = Result(math.nan, "not run")
                else:
                    results[other] = peer(other, path, true, arguments)
                if isinstance(results[other].found, str):
                    unfinished.add(library)
            cells = [
                found
                if isinstance(found, str)
                else f"{seconds:.3g} / {js.learn.score(found, cases) - base:+,.0f} / "
                f"{js.learn.distance(found, true)}"
                for seconds, found in results.values()
            ]
            row(name, f"{rows:,}", *cells, *ratios(results))


def blanks(arguments):
    heading(
        *("Network", "Rows", "Structural EM", "Commonest value", "Complete rows", "True network"),
        caption="After learning with 20% blanks, the log-likelihood of fresh rows, in nats a row:",
    )
    rows = min(arguments.rows)
    for name, true in find_networks(arguments.networks[:3]).items():
        cases, fresh = (shuffled_rows(true, rows, arguments.seed + more) for more in (0, 1))
        blank = np.random.default_rng(arguments.seed).random(cases.codes.shape) < 0.2
        codes = np.where(blank, -1, cases.codes)
        commonest = [np.bincount(column[column >= 0]).argmax() for column in codes.T]
        cells = []
        for own in codes, np.where(blank, commonest, codes), codes[~blank.any(axis=1)]:
            if not len(own):
                cells.append("there are none")
                continue
            data = js.Cases(cases.names, own, cases.states)
            spent, net = timed(js.learn.search, data, progress=False)
            cells.append(f"{js.log_evidence(net, fresh).mean():.3f} in {spent:.1f} s")
        cells.append(f"{js.log_evidence(true, fresh).mean():.3f}")
        row(name, f"{rows:,}", *cells)


def main():
    usual = NETWORKS if data_folder("networks") else ["30", "100"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("networks", nargs="*", default=usual, help="public names, files, or numbers of nodes")
    add("--rows", nargs="+", type=int, default=[10_000, 100_000])
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--cap", type=float, default=100, help="the most seconds for a search of PyBNesian")
    add("--pyagrum-cap", type=float, default=12, help="the same for pyAgrum")
    add("--parts", nargs="+", choices=["race", "blanks"], default=["race", "blanks"])
    add("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("jaxshield").setLevel(logging.ERROR)
    if "race" in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            race(arguments, folder)
        print(f"\nThe process peaks at {peak_mb():.0f} MB, with the tables of rows.")
    if "blanks" in arguments.parts:
        blanks(arguments)


if __name__ == "__main__":
    main()
