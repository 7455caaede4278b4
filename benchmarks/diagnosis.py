"""Diagnostic networks of the QMR kind, from a cold start.

`python -m benchmarks.diagnosis` runs each job in a new process, on 600 diseases and 4,000 findings
of which 2,000 are off. "Build" covers imports and making the network, and "Query" the call. The
error is the largest relative one against Heckerman's Quickscore in 120-digit arithmetic, over the
evidence and a sample of the nodes. `python -m benchmarks.diagnosis dense` runs the jobs whose
description holds that word.
"""

import math
import sys
import time
from decimal import Decimal, localcontext
from itertools import product
from typing import Any

import numpy as np

import jaxshield as js
from benchmarks.measuring import cold_figures, heading, in_new_process, row

DISEASES, FINDINGS, OFF = 600, 4000, 2000
CAUSES = {"sparse": (5, 15), "dense": (50, 150)}
JOBS = [
    ("diseases", "sparse", 15, {}),
    ("diseases", "sparse", 20, {}),
    ("diseases", "dense", 15, {}),
    ("diseases", "dense", 20, {}),
    ("diseases", "sparse", 15, {"levels": 4}),
    ("diseases", "dense", 15, {"levels": 4}),
    ("diseases", "sparse", 15, {"risks": 2}),
    ("diseases", "dense", 15, {"risks": 2}),
    ("priors", "sparse", 0, {}),
    ("priors", "dense", 0, {}),
    ("all nodes", "sparse", 15, {}),
    ("100 rows", "sparse", 15, {}),
    ("most probable", "sparse", 15, {}),
    ("most probable", "dense", 20, {}),
    ("fit, 5 iterations on 50 rows", "sparse", 15, {}),
    ("refusal", "dense", 60, {}),
]


def network(
    diseases: int,
    findings: int,
    causes: tuple[int, int],
    levels: int = 2,
    risks: int = 0,
    seed: int = 0,
) -> js.Network:
    """Rare diseases D0, D1, ... that cause findings F0, F1, ... Each has all `risks` for parents.

    A dense network has weaker links, so that a disease shows as many findings as in a sparse one.
    """
    rng, above = np.random.default_rng(seed), [f"R{i}" for i in range(risks)]
    nodes = [js.Node(name, [0, 1], table=[0.7, 0.3]) for name in above]
    for i in range(diseases):
        priors = 10 ** rng.uniform(-3.5, -1.5, [2] * risks)
        nodes.append(js.Node(f"D{i}", [0, 1], above, np.stack([1 - priors, priors], axis=-1)))
    for i in range(findings):
        parents = rng.choice(diseases, rng.integers(causes[0], causes[1] + 1), replace=False)
        chances = rng.uniform(0.01, 0.5, len(parents) + 1) * min(1, 20 / sum(causes))
        chances[-1] = 10 ** rng.uniform(-4, -2)
        table: Any = js.noisy_or(chances[:-1], chances[-1])
        if levels > 2:
            shares = rng.dirichlet(np.ones(levels - 1), len(chances))
            rows = np.c_[1 - chances, chances[:, None] * shares]
            table = js.noisy_max([np.array([np.eye(levels)[0], x]) for x in rows[:-1]], rows[-1])
        nodes.append(js.Node(f"F{i}", range(levels), [f"D{j}" for j in parents], table))
    return js.Network(nodes)


def random_case(net: js.Network, on: int, off: int, seed: int = 0) -> dict[str, int]:
    rng, names = np.random.default_rng(seed), [name for name in net if name[0] == "F"]
    chosen = [names[i] for i in rng.permutation(len(names))[: on + off]]
    states = [int(rng.integers(1, len(net[name].states))) for name in chosen[:on]]
    return dict(zip(chosen, states + [0] * off, strict=True))


def quickscore(net: js.Network, case: dict[str, int]) -> Decimal:
    """P(case) by inclusion and exclusion, for `network`. It observes findings and diseases."""
    risks = [net[name].table for name in net if name[0] == "R"]
    with localcontext(prec=120):
        total = Decimal(0)
        for states in product([0, 1], repeat=len(risks)):
            priors = {
                name: [
                    Decimal(p) * (case.get(name, state) == state)
                    for state, p in enumerate(net[name].table[states])
                ]
                for name in net
                if name[0] == "D"
            }
            shares = [Decimal(table[state]) for table, state in zip(risks, states, strict=True)]
            total += _alternating_sum(net, case, priors) * math.prod(shares)
        return total


def _alternating_sum(net: js.Network, case: dict[str, int], priors: dict[str, Any]) -> Decimal:
    """P(finding = r) is P(at most r) less P(at most r - 1), and each of those factorises."""

    def at_most(name: str, rank: int) -> tuple[Decimal, dict[str, Decimal]]:
        node = net[name]
        rows = [node.table.leak, *[link[1] for link in node.table.links]]
        leak, *links = [sum(map(Decimal, x[: rank + 1].tolist()), Decimal(0)) for x in rows]
        return leak, dict(zip(node.parents, links, strict=True))

    scale, present = Decimal(1), {name: own[1] for name, own in priors.items()}
    for leak, links in (at_most(n, 0) for n, rank in case.items() if n[0] == "F" and not rank):
        scale *= leak
        for name, chance in links.items():
            present[name] *= chance
    on = [[at_most(n, r), at_most(n, r - 1)] for n, r in case.items() if n[0] == "F" and r]
    # The diseases below which the same findings are on give one small table together.
    tables: dict[tuple[int, ...], Any] = {}
    for name, weight in present.items():
        axes = tuple([i for i, own in enumerate(on) if name in own[0][1]])
        table = np.array(weight)
        for axis in axes:
            table = np.multiply.outer(table, np.array([links[name] for _, links in on[axis]]))
        tables[axes] = tables.get(axes, 1) * (priors[name][0] + table)
    terms = np.array(scale * tables.pop((), 1))
    for i, ((leak, _), (lower_leak, _)) in enumerate(on):
        terms = np.multiply.outer(terms, np.array([leak, -lower_leak]))
        for axes in (axes for axes in tables if axes[-1] == i):
            terms = terms * tables[axes].reshape([1 + (j in axes) for j in range(i + 1)])
    return terms.sum()


def error_of(net: js.Network, case: dict[str, int], found: Any, names: list[str]) -> float:
    """The largest relative error of P(case), and of P(node = 1 given it) for the nodes `names`."""
    total = quickscore(net, case)
    ratios = [found[name] / float(quickscore(net, case | {name: 1}) / total) for name in names]
    return max(abs(found["evidence"] - float(total.ln())), *[abs(x - 1) for x in ratios], 0)


def log_joint(net: js.Network, states: dict[str, int]) -> float:
    """ln P(states), which cover the diseases and any findings of a noisy-or network."""
    total = 0.0
    for name, state in states.items():
        table, parents = net[name].table, net[name].parents
        if parents:
            pairs = zip(table.links, parents, strict=True)
            off = table.leak[0] * np.prod([link[states[parent], 0] for link, parent in pairs])
            table = [off, 1 - off]
        total += np.log(table[state])
    return total


def run(job: str, kind: str, on: int, shape: dict[str, int]) -> dict[str, float]:
    """When the build and the query ended, the peak memory by then, and the error."""
    net = network(DISEASES, FINDINGS, CAUSES[kind], **shape)
    rows = int(job.split()[-2]) if job.endswith("rows") else 1
    cases = [random_case(net, on, OFF * bool(on), seed) for seed in range(rows)]
    case, diseases = cases[-1], [f"D{i}" for i in range(DISEASES)]
    built = time.time()
    found: Any = None
    if job == "most probable":
        found = js.most_probable(net, case)
    elif job.startswith("fit"):
        found = js.fit(net, cases, max_iterations=5, progress=False)
    else:
        nodes = None if job in ("priors", "all nodes") else diseases
        try:
            found = js.marginals(net, cases if rows > 1 else case, nodes=nodes, progress=False)
        except js.TooLarge:
            assert job == "refusal"
    figures = cold_figures() | {"built": built}
    if job == "refusal":
        assert found is None
        error = 0.0
    elif job == "most probable":
        error = abs(found.log_probability - log_joint(net, found.states))
    elif job.startswith("fit"):
        logs = js.log_evidence(found.network, cases)
        error = abs(logs.sum() / found.log_likelihood - 1)
        error = max(error, error_of(found.network, case, {"evidence": logs[-1]}, []))
    else:
        last = {name: np.ravel(found[name, 1])[-1] for name in found if name not in case}
        names = [max(diseases, key=last.__getitem__), *list(last)[-1:] * (on < 20)]
        error = error_of(net, case, last | {"evidence": np.ravel(found.log_evidence)[-1]}, names)
    return figures | {"error": error}


def main() -> None:
    heading("Query", "Network", "On", "Build, s", "Query, s", "Peak MB", "Error")
    for job, kind, on, shape in JOBS:
        network = ", ".join([kind, *[f"{number} {what}" for what, number in shape.items()]])
        if all(word in f"{job} {network} {on}" for word in sys.argv[1:]):
            start, done = time.time(), in_new_process(run, job, kind, on, shape)
            seconds = [f"{x:.1f}" for x in (done["built"] - start, done["ended"] - done["built"])]
            error = None if job == "refusal" else f"{done['error']:.0e}"
            row(job, network, on, *seconds, f"{done['peak']:.0f}", error)


if __name__ == "__main__":
    main()
