"""`decide` beside pyAgrum: pig breeding, a table of cases, and diagrams that are wide or long.

Run it with `python -m benchmarks.decisions`. The table of cases needs `decisions/decAsia.xml` in
`JAXSHIELD_DATA`. Each call of `decide` gets a new diagram, so only the engine's plans are reused
after the first.
"""

from functools import partial
from importlib.util import find_spec

import numpy as np

import jaxshield as js
from benchmarks.inputs import data_folder
from benchmarks.measuring import heading, row, timed

YN = ["yes", "no"]
ROWS, PEER_ROWS = 100_000, 2000


def pigs(months, remember=False):
    """Lauritzen and Nilsson's pig breeding. With `remember`, arcs spell out full memory."""
    nodes, known = [js.Node("Ill1", YN, table=[0.1, 0.9])], []
    falls_ill = np.array([[0.5, 0.9], [0.1, 0.2]])
    for month in range(1, months):
        ill, test, treat = f"Ill{month}", f"Test{month}", f"Treat{month}"
        nodes += [
            js.Node(test, YN, [ill], [[0.8, 0.2], [0.1, 0.9]]),
            js.Decision(treat, YN, [*known, test]),
            js.Utility(f"Cost{month}", [treat], [-100, 0]),
            js.Node(f"Ill{month + 1}", YN, [ill, treat], np.stack([falls_ill, 1 - falls_ill], -1)),
        ]
        known += [test, treat] * remember
    return js.InfluenceDiagram([*nodes, js.Utility("Price", [f"Ill{months}"], [300, 1000])])


def process(steps, states=20, options=4):
    """A Markov decision process with a reward at each step."""
    rng, nodes = np.random.default_rng(0), []
    moves = rng.dirichlet(np.ones(states), (states, options))
    for step in range(steps):
        before = [f"S{step - 1}", f"D{step - 1}"] if step else []
        nodes += [
            js.Node(f"S{step}", range(states), before, moves if step else moves[0, 0]),
            js.Decision(f"D{step}", range(options), [f"S{step}"]),
            js.Utility(f"U{step}", [f"S{step}", f"D{step}"], rng.normal(size=(states, options))),
        ]
    return js.InfluenceDiagram(nodes)


def many_utilities(count):
    """One decision, and a chain of hidden nodes with a utility on each."""
    rng, nodes = np.random.default_rng(0), [js.Decision("D", YN, ["X0"])]
    for n in range(count):
        parents = [f"X{n - 1}", "D"] if n else []
        nodes += [
            js.Node(f"X{n}", YN, parents, rng.dirichlet([1, 1], [2] * len(parents))),
            js.Utility(f"U{n}", [f"X{n}", "D"], rng.normal(size=(2, 2))),
        ]
    return js.InfluenceDiagram(nodes)


def budget(count):
    """Projects in turn, each with a forecast, of which a quarter can be funded."""
    rng, nodes = np.random.default_rng(0), []
    for n in range(count):
        nodes += [
            js.Node(f"Good{n}", YN, table=rng.dirichlet([2, 2])),
            js.Node(f"Sign{n}", YN, [f"Good{n}"], [[0.8, 0.2], [0.3, 0.7]]),
            js.Decision(f"D{n}", YN, [f"Sign{n}", *[f"D{n - 1}"] * bool(n)]),
            js.Utility(f"U{n}", [f"D{n}", f"Good{n}"], [[rng.uniform(5, 20), -5], [0, 0]]),
        ]
    rule = js.count_between([f"D{n}" for n in range(count)], "yes", high=count // 4)
    return js.InfluenceDiagram(nodes, [rule])


def peer_value(diagram, evidence=None):
    import pyagrum

    engine = pyagrum.ShaferShenoyLIMIDInference(diagram)
    if evidence:
        engine.setEvidence(evidence)
    engine.makeInference()
    return engine.MEU()["mean"]


def solve_diagrams(peer):
    # Each job has our diagram, the memory, and pyAgrum's diagram if it can solve one.
    jobs = {
        f"pigs, {n} months, full": (partial(pigs, n), "full", partial(pigs, n, remember=True))
        for n in (4, 8, 11)
    }
    jobs |= {f"pigs, {n} months, limited": (partial(pigs, n), "limited", None) for n in (4, 11, 50)}
    jobs |= {
        "process, 200 steps": (partial(process, 200), "full", None),
        "500 utilities": (partial(many_utilities, 500), "full", partial(many_utilities, 500)),
        "budget, 40 projects": (partial(budget, 40), "full", None),
    }
    heading(
        "Diagram", "Expected utility", "Exact", "First, s", "Later, s", "pyAgrum, s", "Its value"
    )
    for name, (make, memory, for_peer) in jobs.items():
        runs = [timed(partial(js.decide, memory=memory), make()) for _ in range(3)]
        (first, result), later = runs[0], min(seconds for seconds, _ in runs[1:])
        other = timed(peer_value, js.to_pyagrum(for_peer())) if peer and for_peer else (None, None)
        value, other_value = (x and f"{x:.4f}" for x in (result.expected_utility, other[1]))
        row(name, value, "yes" if result.exact else "no", first, later, other[0], other_value)


def solve_cases(peer, path):
    """Cases observe what no decision causes, with a fifth of the cells blank."""
    model = js.load(path)
    later = {decision.name for decision in model.decisions}
    for _ in model.nodes:
        later |= {node.name for node in model.nodes if later.intersection(node.parents)}
    names = [node.name for node in model.chance if node.name not in later]
    drawn = js.sample(js.decide(model, memory="limited").network, ROWS)
    codes = drawn.codes[:, [drawn.names.index(name) for name in names]]
    codes = np.where(np.random.default_rng(0).random(codes.shape) < 0.2, -1, codes)
    heading(f"{ROWS:,} cases on `{path.stem}`", "µs a case")
    for word in "first", "later":
        seconds, frame = timed(
            lambda: js.decide(model, js.Cases(names, codes), memory="limited").to_frame()
        )
        row(f"jaxshield, {word} call", 1e6 * seconds / ROWS)
    if peer:
        diagram = js.to_pyagrum(model)
        cases = [
            {name: int(code) for name, code in zip(names, case, strict=True) if code >= 0}
            for case in codes[:PEER_ROWS]
        ]
        seconds, values = timed(lambda: [peer_value(diagram, case) for case in cases])
        gap = abs(frame["expected_utility"][:PEER_ROWS] - values).max()
        row(f"pyAgrum, whose values differ by at most {gap:.0e}", 1e6 * seconds / PEER_ROWS)


def main():
    solve_diagrams(peer := find_spec("pyagrum"))
    if folder := data_folder("decisions"):
        solve_cases(peer, folder / "decAsia.xml")


if __name__ == "__main__":
    main()
