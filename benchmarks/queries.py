"""sample beside pyAgrum, and most_probable and sensitivity beside marginals.

`python -m benchmarks.queries` runs the public networks, and names after it choose among them.
Times are those of repeated calls, with a fifth of the nodes observed, the same in every case.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec

import jaxshield as js
from benchmarks.inputs import draw_rows, find_networks
from benchmarks.measuring import best_seconds, heading, row, timed

SAMPLES = 100_000
PEER_DRAWS = 2_000_000
"""pyAgrum's time grows with the rows alone, so it draws about this many states and is scaled."""
TABLE_WORK = 2e8
SPAN = 0.6
COLUMNS = (
    *("sample, ms", "pyAgrum / sample", "Rows", "marginals, ms", "most_probable / marginals"),
    *("marginals of one case, ms", "sensitivity / marginals"),
)


def steady(call: Callable[[], object]) -> float:
    """The time of a call, once repeats have had the chance to get it compiled."""
    start = time.perf_counter()
    while time.perf_counter() < start + SPAN:
        call()
    return best_seconds(call)


def peer_sampling(net: js.Network) -> float | None:
    if not find_spec("pyagrum"):
        return None
    import pyagrum

    rows, generator = min(SAMPLES, PEER_DRAWS // len(net)), pyagrum.BNDatabaseGenerator
    model = js.to_pyagrum(net)
    return timed(generator(model).drawSamples, rows)[0] * SAMPLES / rows


def measure(net: js.Network) -> list[float | None]:
    ours, theirs = best_seconds(lambda: js.sample(net, SAMPLES)), peer_sampling(net)
    codes = draw_rows(net, 2000, scattered=False)
    seen = codes[0] >= 0
    cases = js.Cases(list(itertools.compress(net.names, seen)), codes[:, seen], net.variables)
    table = cases[: max(4, int(TABLE_WORK / js.plan(net, cases[:1]).cost))]
    beliefs = steady(lambda: js.marginals(net, table))
    best = steady(lambda: js.most_probable(net, table))

    singles = itertools.cycle(table[:20].to_frame().to_dict("records"))
    node = net.nodes[int(seen.argmin())]
    state = node.states[js.marginals(net, nodes=node.name)[node.name].argmax()]
    one = steady(lambda: js.marginals(net, next(singles)))
    slopes = steady(lambda: js.sensitivity(net, node.name, state, next(singles)))
    sampling = [1e3 * ours, theirs and theirs / ours]
    return [*sampling, len(table), 1e3 * beliefs, best / beliefs, 1e3 * one, slopes / one]


def main() -> None:
    heading("Network", *COLUMNS)
    lines = []
    for name, net in find_networks(sys.argv[1:]).items():
        lines.append(measure(net))
        row(name, *lines[-1])
    means = [
        statistics.geometric_mean(column) if " / " in title and all(column) else ""
        for title, column in zip(COLUMNS, zip(*lines, strict=True), strict=True)
    ]
    row("**geometric mean**", *means)


if __name__ == "__main__":
    main()
