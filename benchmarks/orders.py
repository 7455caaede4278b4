"""What annealing saves over the greedy search alone, and how long planning takes.

`python -m benchmarks.orders` plans tables with scattered blanks on the public networks, generated
pedigrees, and the linkage instances with their variables shuffled. It then times some refusals.
"""

import math
from contextlib import suppress
from itertools import combinations, product

import numpy as np

import jaxshield as js
from benchmarks.inputs import data_folder, draw_rows, find_networks
from benchmarks.measuring import clock, heading, row, timed
from jaxshield.engine.plan.ordering import MinFill
from jaxshield.engine.runtime.solver import solvers

ROWS = 10_000
PEDIGREES = (30, 5), (60, 3), (150, 3), (14, 40), (17, 25), (20, 12)
"""People and loci."""


def cost(model, evidence=None, **options) -> float:
    try:
        return js.plan(model, evidence, **options).cost
    except js.TooLarge:
        return math.inf


def greedy_cost(model, evidence=None) -> float:
    """The cost without annealing, after a greedy search as long as that of the default plan."""
    if cost(model, evidence) == math.inf:
        return math.inf
    worth = max(plan.worth for plan in solvers()[-1].planner.plans.values())
    return cost(model, evidence, optimize=MinFill(worth))


def markov(sizes, scopes) -> js.MarkovNetwork:
    rng = np.random.default_rng(0)
    factors = [([f"X{v}" for v in s], rng.random([sizes[v] for v in s]) + 0.1) for s in scopes]
    return js.MarkovNetwork({f"X{v}": range(size) for v, size in enumerate(sizes)}, factors)


def pedigree(people: int, loci: int, seed: int) -> js.MarkovNetwork:
    """The graph of a linkage analysis with inbreeding: alleles, and a chain for each meiosis."""
    rng, parents, couples = np.random.default_rng(seed), [None, None], [(0, 1)]
    while len(parents) < people:
        child, fate = len(parents), rng.random()
        parents.append(couples[-1 - rng.integers(min(4, len(couples)))])
        if fate < 0.15 and child > 6:
            couples.append((child, rng.integers(2, child)))
        elif fate < 0.45:
            parents.append(None)
            couples.append((child, child + 1))
    sizes, scopes, meioses = [], [], {}
    for _ in range(loci):
        states, alleles = int(rng.integers(2, 6)), []
        for person, couple in enumerate(parents):
            alleles.append((len(sizes), len(sizes) + 1))
            typed = rng.random() < 0.5
            sizes += [2 if typed else states] * 2
            scopes += [alleles[-1]] * typed
            for side, parent in enumerate(couple or ()):
                scopes.append((*alleles[parent], len(sizes), alleles[-1][side]))
                scopes.append((*meioses.get((person, side), ()), len(sizes)))
                meioses[person, side] = (len(sizes),)
                sizes.append(2)
    return markov(sizes, scopes)


def shuffled(model: js.MarkovNetwork, seed: int) -> js.MarkovNetwork:
    rng, factors = np.random.default_rng(seed), list(model.factors)
    variables = list(zip(model.names, map(range, model.variables.sizes), strict=True))
    rng.shuffle(factors)
    rng.shuffle(variables)
    return js.MarkovNetwork(dict(variables), factors)


def grid(side: int) -> js.MarkovNetwork:
    across = [(i * side + j, i * side + j + 1) for i, j in product(range(side), range(side - 1))]
    return markov([2] * side**2, across + [(v, v + side) for v in range(side**2 - side)])


def random_graph(size: int, degree: int) -> js.MarkovNetwork:
    rng = np.random.default_rng(0)
    pairs = [pair for pair in combinations(range(size), 2) if rng.random() < degree / size]
    return markov([2] * size, pairs)


def compare(name: str, model, evidence=None) -> None:
    seconds, default = timed(cost, model, evidence)
    greedy = greedy_cost(model, evidence)
    row(name, f"{greedy:.2e}", f"{default:.2e}", greedy / default, f"{seconds:.1f}")


def main() -> None:
    heading("Model", "Greedy, multiply-adds", "Default", "Ratio", "Seconds of `plan`")
    for name, net in find_networks([]).items():
        compare(f"{name}, {ROWS:,} rows", net, js.Cases(net.names, draw_rows(net, ROWS, True)))
    for people, loci in PEDIGREES:
        compare(f"{people} people, {loci} loci", pedigree(people, loci, seed=people * loci))
    for path in sorted(folder.glob("linkage*.uai")) if (folder := data_folder("uai")) else ():
        for seed in range(3):
            compare(f"{path.stem}, shuffle {seed}", shuffled(js.load(path), seed))
    heading("Too large", "Seconds to refuse")
    hard = {f"grid of {side} by {side}": grid(side) for side in (32, 40, 70, 150)}
    hard |= {
        f"{n} nodes of degree {d}": random_graph(n, d) for n, d in ((60, 30), (150, 6), (999, 8))
    }
    for name, model in hard.items():
        start, outcome = clock(), ""
        with suppress(js.TooLarge):
            js.marginals(model)
            outcome = ", NOT REFUSED"
        row(name, f"{clock() - start:.1f}{outcome}")


if __name__ == "__main__":
    main()
