"""`update`, `uncertainty`, `impact` and `evaluate` on small and large networks.

Run it with `python -m benchmarks.judging [NETWORK ...]`, which takes files, or names in the folder
`networks/` of `JAXSHIELD_DATA`. Each cell has the seconds of the first call and of the best later
one.
"""

import sys

import numpy as np

import jaxshield as js
from benchmarks.inputs import find_networks, public_or_generated
from benchmarks.measuring import heading, repeated, row

NAMES = ("asia", "alarm", "hepar2", "andes", "pigs", "munin")
ROWS, FEW_ROWS, DRAWS = 10_000, 100, 1000


def jobs(net):
    """Cases observe the same fifth of the nodes, and the target is the first of the others."""
    rng, whole = np.random.default_rng(0), js.sample(net, ROWS)
    order = rng.permutation(len(net))[: len(net) // 5 + 2]
    target, *seen = names = [whole.names[column] for column in order]
    scored, inputs = js.Cases(names, whole.codes[:, order]), whole.codes[:, order[1:]]
    case = {name: net[name].states[code] for name, code in zip(seen, inputs[0], strict=True)}
    few = whole.codes[:FEW_ROWS]
    holes = js.Cases(whole.names, np.where(rng.random(few.shape) < 0.1, -1, few))
    return {
        f"update, {ROWS:,} rows": lambda: js.update(net, whole, 10),
        f"update, {FEW_ROWS} with blanks": lambda: js.update(net, holes, 10),
        f"uncertainty, {DRAWS:,} draws": lambda: js.uncertainty(
            net, case, experience=50, draws=DRAWS
        ),
        "impact, a case": lambda: js.impact(net, target, case),
        f"impact, {FEW_ROWS} rows": lambda: js.impact(
            net, target, js.Cases(seen, inputs[:FEW_ROWS])
        ),
        f"evaluate, {ROWS:,} rows": lambda: js.evaluate(net, scored, target).scores(),
    }


def cell(job):
    first, *later = repeated(job, 2, 5, 5.0)
    return f"{first:.2g} / {min(later):.2g}"


def main():
    networks = find_networks(sys.argv[1:]) if sys.argv[1:] else public_or_generated(*NAMES)
    for number, (name, net) in enumerate(networks.items()):
        work = jobs(net)
        if not number:
            heading(
                "Network", "Nodes", *work, caption="Seconds of the first call / of a later one:"
            )
        row(name, f"{len(net):,}", *map(cell, work.values()))


if __name__ == "__main__":
    main()
