"""One peer's search on one table, for `benchmarks.structure`. It prints its arcs and times as JSON.

It has a process of its own, which can be stopped at a cap on time.
"""

import json
import signal
import sys
import time

import numpy as np
import pandas as pd

_IMPORT_SECONDS = 1


def pybnesian_climb(frame):
    import pybnesian as pbn

    def search():
        start = pbn.DiscreteBN(list(frame.columns))
        return pbn.GreedyHillClimbing().estimate(pbn.ArcOperatorSet(), pbn.BIC(frame), start).arcs()

    return search


def pyagrum_search(frame, tabu):
    import pyagrum as gum

    # Reading the frame takes pyAgrum long, and is left out of its time.
    learner = gum.BNLearner(frame)
    learner.useScoreBIC()
    learner.useNoPrior()
    if tabu:
        learner.useLocalSearchWithTabuList()
    else:
        learner.useGreedyHillClimbing()

    def search():
        arcs = learner.learnDAG().arcs()
        return [(learner.nameFromId(parent), learner.nameFromId(child)) for parent, child in arcs]

    return search


PEERS = {
    "PyBNesian": pybnesian_climb,
    "pyAgrum": lambda frame: pyagrum_search(frame, tabu=False),
    "pyAgrum tabu": lambda frame: pyagrum_search(frame, tabu=True),
}


def main(peer, path, repeat_below, cap):
    """An alarm ends the process once reading the frame, or one search, takes `cap` seconds."""
    with np.load(path) as saved:
        columns = zip(saved["names"].tolist(), saved["codes"].T, saved["sizes"], strict=True)
    frame = pd.DataFrame(
        {
            name: pd.Categorical.from_codes(
                codes, pd.Index([f"s{state}" for state in range(size)], dtype=object)
            )
            for name, codes, size in columns
        }
    )
    walls, processors = [], []
    while not walls or (sum(walls) < float(repeat_below) and len(walls) < 5):
        signal.setitimer(signal.ITIMER_REAL, float(cap) + _IMPORT_SECONDS)
        search = PEERS[peer](frame)
        print("searching", flush=True)
        signal.setitimer(signal.ITIMER_REAL, float(cap))
        wall, processor = time.perf_counter(), time.process_time()
        arcs = list(search())
        walls.append(time.perf_counter() - wall)
        processors.append(time.process_time() - processor)
        signal.setitimer(signal.ITIMER_REAL, 0)
    print(json.dumps({"arcs": arcs, "wall": min(walls), "processor": min(processors)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
