"""Rosters and `all_different`, from a cold start, against a permanent over subsets.

`python -m benchmarks.counting` runs all marginals of each model, with its nodes and constraints
in random order. Each run is a new process. Its time covers imports, building the network,
shielding and the query; its memory is the peak. `python -m benchmarks.counting different` runs
the models that have that word in their description.
"""

import itertools
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxshield as js
from benchmarks.measuring import cold_figures, cold_row, heading


class Model(NamedTuple):
    net: js.Network
    names: list[str]
    expected: Callable[[], tuple[np.ndarray, float]]
    """Gives the marginals of `names` end to end, and ln of the chance that the rules hold."""
    evidence: dict[str, str] | None = None


def permanent(
    weights: np.ndarray, takes: np.ndarray, low: int, high: int
) -> tuple[np.ndarray, float]:
    """P(person takes option), and ln of the total weight, by a sweep over how full each day is.

    Args:
        weights: (people, options).
        takes: (options, days): 1 for the days that an option takes.
        low: the fewest people on each day. `high` is the most.
    """
    places = high + 1
    fill = np.indices([places] * takes.shape[1], np.int8).reshape(takes.shape[1], -1).T
    sources = [np.flatnonzero((fill[:, take > 0] < high).all(axis=1)) for take in takes]
    moves = list(zip(sources, takes @ places ** np.arange(takes.shape[1])[::-1], strict=True))
    before, log_total = [np.eye(1, len(fill))[0]], 0.0
    for own in weights:
        state = np.zeros(len(fill))
        for weight, (source, shift) in zip(own, moves, strict=True):
            state[source + shift] += weight * before[-1][source]
        before.append(state / state.sum())
        log_total += np.log(state.sum())
    after, chances = 1.0 * (fill >= low).all(axis=1), np.zeros(weights.shape)
    log_total += np.log(before[-1] @ after)
    for person in reversed(range(len(weights))):
        state = np.zeros(len(fill))
        for option, (source, shift) in enumerate(moves):
            state[source] += (onward := weights[person, option] * after[source + shift])
            chances[person, option] = before[person][source] @ onward
        after = state / state.sum()
    return chances / chances.sum(axis=1, keepdims=True), log_total


def matchings(weights: np.ndarray) -> tuple[np.ndarray, float]:
    """`permanent` for nodes (rows) that take different labels, by a sweep over the labels."""
    nodes, labels = weights.shape
    options = np.c_[weights.T, np.ones(labels)]  # A label goes to a node, or to none.
    chances, log_total = permanent(options, np.eye(nodes + 1, nodes, dtype=int), 1, 1)
    return chances[:, :nodes].T, log_total


def _shuffled(nodes: list[js.Node], rules: list) -> js.Network:
    rng = np.random.default_rng(1)
    return js.Network(*[[own[i] for i in rng.permutation(len(own))] for own in (nodes, rules)])


def yes_no(people: int, days: int, a_day: int = 1, each: int = 1, causes: bool = False) -> Model:
    """A node for each person and day: `a_day` people on each day, and `each` days each at most.

    Args:
        causes: each person has a cause, which is observed.
    """
    rng, states = np.random.default_rng(0), ["yes", "no"]
    chances = rng.uniform(0.05, 0.6, (people, days, 2))
    seen = rng.integers(2, size=people) * causes
    names = np.array([[f"P{i}_D{j}" for j in range(days)] for i in range(people)], object)
    nodes = [js.Node(f"Keen{i}", states, table=[0.4, 0.6]) for i in range(people * causes)]
    for (i, j), name in np.ndenumerate(names):
        table = np.c_[chances[i, j], 1 - chances[i, j]]
        nodes.append(js.Node(name, states, [f"Keen{i}"] * causes, table if causes else table[0]))
    rules = [js.count_between(list(day), "yes", a_day, a_day) for day in names.T]
    rules += [js.count_between(list(person), "yes", high=each) for person in names]

    def expected() -> tuple[np.ndarray, float]:
        sets = [x for k in range(each + 1) for x in itertools.combinations(range(days), k)]
        takes = np.array([np.isin(range(days), own) for own in sets], int)
        on = chances[np.arange(people), None, :, seen]
        found, log_f = permanent(np.where(takes, on, 1 - on).prod(axis=2), takes, a_day, a_day)
        return np.stack([found @ takes, found @ (1 - takes)], axis=-1).ravel(), log_f

    evidence = {f"Keen{i}": states[code] for i, code in enumerate(seen)} if causes else None
    return Model(_shuffled(nodes, rules), list(names.ravel()), expected, evidence)


def by_person(people: int, days: int, a_day: int = 1) -> Model:
    """A node for each person, whose state is a day or "off"."""
    tables = np.random.default_rng(0).dirichlet([3] * (days + 1), people)
    names, labels = [f"P{i}" for i in range(people)], [f"D{j}" for j in range(days)]
    nodes = [js.Node(n, [*labels, "off"], table=t) for n, t in zip(names, tables, strict=True)]
    rules = [js.count_between(names, label, a_day, a_day) for label in labels]

    def expected() -> tuple[np.ndarray, float]:
        found, log_f = permanent(tables, np.eye(days + 1, days, dtype=int), a_day, a_day)
        return found.ravel(), log_f

    return Model(_shuffled(nodes, rules), names, expected)


def different(count: int, values: int, own: int | None = None) -> Model:
    """Nodes that are all different. With `own`, each has that many of the values as its states."""
    rng, names = np.random.default_rng(0), [f"X{i}" for i in range(count)]
    labels = np.array([rng.permutation(values)[:own] for _ in names])
    tables = rng.dirichlet([3] * labels.shape[1], count)
    nodes = [js.Node(name, labels[i].tolist(), table=tables[i]) for i, name in enumerate(names)]

    def expected() -> tuple[np.ndarray, float]:
        weights = np.zeros((count, values))
        np.put_along_axis(weights, labels, tables, axis=1)
        found, log_f = matchings(weights)
        return np.take_along_axis(found, labels, axis=1).ravel(), log_f

    return Model(_shuffled(nodes, [js.all_different(names)]), names, expected)


MODELS: dict[str, Callable[[], Model]] = {
    "2,000 people, 7 days, yes/no nodes": lambda: yes_no(2000, 7),
    "the same with observed causes": lambda: yes_no(2000, 7, causes=True),
    "2,000 people, 10 days, yes/no nodes": lambda: yes_no(2000, 10),
    "2,000 people, 7 days, two a day, two each at most": lambda: yes_no(2000, 7, 2, 2),
    "2,000 people, 7 days, a node a person": lambda: by_person(2000, 7),
    "2,000 people, 10 days, a node a person": lambda: by_person(2000, 10),
    "all different: 16 nodes, 16 values": lambda: different(16, 16),
    "all different: 16 nodes, each with 8 of 18 values": lambda: different(16, 18, 8),
    "all different: 12 nodes, 20 values": lambda: different(12, 20),
    "all different: 16 nodes, 24 values": lambda: different(16, 24),
    "all different: 10 nodes, 200 values": lambda: different(10, 200),
    "too large: 2,000 people, 15 days, yes/no nodes": lambda: yes_no(2000, 15),
    "too large: 2,000 people, 15 days, a node a person": lambda: by_person(2000, 15),
    "too large: 2,000 people, 30 days, yes/no nodes": lambda: yes_no(2000, 30),
    "too large: all different over 30 nodes": lambda: different(30, 30),
}


def run(name: str) -> dict[str, float | str]:
    net, names, expected, evidence = MODELS[name]()
    try:
        found = js.marginals(net, evidence, nodes=names, progress=False).packed
    except js.TooLarge:
        found = None
    figures, error = cold_figures(), "refused"
    if found is not None:
        exact = expected()[0]
        error = f"{(abs(found - exact) / exact.clip(1e-300)).max():.0e}"
    return figures | {"error": error}


def main() -> None:
    heading("Model", "Seconds", "Processor seconds", "Peak MB", "Relative error")
    for name in MODELS:
        if all(word in name for word in sys.argv[1:]):
            cold_row(name, run)


if __name__ == "__main__":
    main()
