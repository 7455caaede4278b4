"""Wide groups of constraints, from a cold start.

`python -m benchmarks.wide` runs each job below in a new process. Its time covers imports, building
the network, shielding and the query; its memory is the peak. Words after the command choose the
jobs whose titles hold them all, as in `python -m benchmarks.wide 2,000 rows`.

The error of an exact job is relative, against a formula or, where there is none, against the priors
of the causes, which a shield must keep. For sampling it is the largest standard error.
"""

import sys
from functools import partial
from itertools import pairwise

import numpy as np

import jaxshield as js
from benchmarks.measuring import cold_figures, cold_row, heading

KINDS = {
    "at least one": js.at_least_one,
    "at most one": js.at_most_one,
    "exactly one": js.exactly_one,
}
STATES = ["yes", "no"]


def formula(kind: str, priors: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """P(effect node on), for nodes that are on with `chances` (nodes, 2) given their own parents.

    At-least-one expands 1/f as a geometric series. The others use 1/x = integral of exp(-t x),
    by SciPy's adaptive quadrature.
    """
    from scipy.integrate import quad_vec

    weights = np.c_[priors, 1 - priors]

    def term(own: np.ndarray, factors: np.ndarray) -> np.ndarray:
        means = (weights * factors).sum(axis=1)
        return (weights * own * factors).sum(axis=1) * means.prod() / means.clip(1e-300)

    if kind == "at least one":
        return sum(term(chances, (1 - chances) ** power) for power in range(200))
    odds, offset = chances / (1 - chances), kind == "at most one"
    return quad_vec(
        lambda t: np.exp(-t * offset) * term(odds, np.exp(-t * odds)), 0, 200, epsrel=1e-12
    )[0]


def star(n: int, rules, rare: bool = True):
    """A network of effect nodes with a cause each, the causes' priors, and the effects' chances."""
    rng, nodes = np.random.default_rng(0), []
    priors, chances = rng.uniform(0.2, 0.8, n), rng.uniform([1.0, 0.1], [2.0, 0.6], (n, 2))
    chances /= n if rare else 2.5
    for i, (prior, chance) in enumerate(zip(priors, chances, strict=True)):
        nodes.append(js.Node(f"S{i}", STATES, table=[prior, 1 - prior]))
        nodes.append(js.Node(f"E{i}", STATES, [f"S{i}"], np.c_[chance, 1 - chance]))
    return js.Network(nodes, rules([f"E{i}" for i in range(n)])), priors, chances


def roster(people: int, days: int = 7):
    """One person a day, and a day each at most. Each person has a cause."""
    rng, nodes, week = np.random.default_rng(0), [], [f"day {day}" for day in range(days)]
    for i, prior in enumerate(rng.uniform(0.2, 0.8, people)):
        chances = rng.uniform([[1.0], [0.1]], [[2.0], [0.6]], (2, days)) / people
        nodes.append(js.Node(f"S{i}", STATES, table=[prior, 1 - prior]))
        table = np.c_[chances, 1 - chances.sum(axis=1)]
        nodes.append(js.Node(f"E{i}", [*week, "off"], [f"S{i}"], table))
    return js.Network(nodes, [js.exactly_one([f"E{i}" for i in range(people)], x) for x in week])


def relative(found, expected) -> float:
    return float((abs(found - expected) / np.maximum(expected, 1e-300)).max())


# Each job runs its query, and returns a function that gives its error.


def count(kind: str, n: int, rows: int = 0, export: bool = False, redundant: bool = False):
    """All marginals, with 40% of the causes observed in each of the `rows`."""

    def rules(names):
        return [KINDS[kind](names, "yes")] + [js.at_most_one(names[::2], "yes")] * redundant

    net, priors, chances = star(n, rules)
    codes = np.int8([-1, -1, -1, 0, 1])[
        np.random.default_rng(1).integers(5, size=(rows, n), dtype=np.int8)
    ]
    evidence = js.Cases([f"S{i}" for i in range(n)], codes) if rows else None
    model = js.shield(net).network if export else net
    found = js.marginals(model, evidence, nodes=net.names, progress=False).packed

    def error(at: int) -> float:
        given = np.where(codes[at] < 0, priors, 1 - codes[at]) if rows else priors
        expected = np.c_[given, formula(kind, given, chances)]
        return relative((found[at] if rows else found).reshape(n, 2, 2)[..., 0], expected)

    return lambda: max(map(error, {0, rows // 2, max(rows - 1, 0)}))


def best(kind: str, n: int):
    net, priors, chances = star(n, lambda names: [KINDS[kind](names, "yes")])
    found = js.most_probable(net, nodes=net.names[1::2], progress=False)

    def error() -> float:
        on = formula(kind, priors, chances)
        return relative(np.exp(found.log_probability), max(on.max(), 1 - on.sum()))

    return error


def between(n: int):
    net, priors, _ = star(n, lambda names: [js.count_between(names, "yes", 2, 4)])
    found = js.marginals(net, progress=False)
    return lambda: relative(found.packed[::4], priors)


def two_at_least_ones(names):
    return [js.at_least_one(part, "yes") for part in (names[:60], names[-60:])]


def no_neighbours(names):
    return [js.Constraint(pair, [[0, 1], [1, 1]]) for pair in pairwise(names)]


GROUPS = {
    "two at-least-ones over 60 of 100 nodes": lambda: star(100, two_at_least_ones)[0],
    "no two neighbours of 100": lambda: star(100, no_neighbours, rare=False)[0],
    "all equal over 30 nodes": lambda: star(30, lambda x: [js.all_equal(x)], rare=False)[0],
    "a roster of 40 people": partial(roster, 40),
    "a roster of 500 people": partial(roster, 500),
}


def sampled(group: str, samples: int):
    net = GROUPS[group]()
    evidence = {"S1": "yes", "E0": net["E0"].states[0]}
    found = js.marginals(net, evidence, method="sampling", samples=samples, progress=False)
    return lambda: found.stderr.packed.max()


JOBS = {}
JOBS["at least one of 1,000, no evidence"] = partial(count, "at least one", 1_000)
for kind in KINDS:
    JOBS[f"{kind} of 10,000, no evidence"] = partial(count, kind, 10_000)
JOBS["at least one of 10,000, one row"] = partial(count, "at least one", 10_000, 1)
JOBS["at least one of 10,000, 10 rows"] = partial(count, "at least one", 10_000, 10)
JOBS["at least one of 10,000, shield, then query"] = partial(count, "at least one", 10_000, 0, True)
for kind in KINDS:
    JOBS[f"{kind} of 10,000, 2,000 rows"] = partial(count, kind, 10_000, 2_000)
for kind in "exactly one", "at most one":
    JOBS[f"{kind} of 10,000, most probable effects"] = partial(best, kind, 10_000)
JOBS["exactly one of 10,000, with a redundant at-most-one"] = partial(
    count, "exactly one", 10_000, redundant=True
)
for n in 26, 28:
    JOBS[f"between 2 and 4 of {n}, hidden causes"] = partial(between, n)
for group in GROUPS:
    JOBS[f"{group}, evidence, 5,000 samples"] = partial(sampled, group, 5_000)
JOBS["a roster of 40 people, evidence, 50,000 samples"] = partial(
    sampled, "a roster of 40 people", 50_000
)


def run(title: str) -> dict[str, float | str]:
    error = JOBS[title]()
    return cold_figures() | {"error": f"{error():.0e}"}


def main() -> None:
    heading("Job", "Seconds", "Processor seconds", "Peak MB", "Error")
    for title in JOBS:
        if all(word in title for word in sys.argv[1:]):
            cold_row(title, run)


if __name__ == "__main__":
    main()
