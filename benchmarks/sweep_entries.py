"""What `benchmarks.sweep` times. In each entry the job is proportional to the size."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxshield as js
from jaxshield.cli import main

STATES = ["low", "mid", "high"]
RESULTS = {"learn", "learn.Comparison", "learn.Dependence", "learn.Revision", "learn.Step"}
"""Public names that do no work of their own."""


class Entry(NamedTuple):
    name: str
    variant: str
    unit: str
    large: int
    prepare: Callable[[int], Callable[[], Any]]
    """Makes an input of a size, and returns the call to time."""


ENTRIES: list[Entry] = []


def add(title: str, large: int, unit: str, arguments: Callable[[int], Any], **options: Any) -> None:
    """An entry that calls the public name that `title` starts with, on `arguments(size)`."""
    name, _, variant = title.partition(" ")

    def prepare(size: int) -> Callable[[], Any]:
        function = getattr(js.learn if "." in name else js, name.rpartition(".")[2])
        return partial(function, *arguments(size), **options)

    ENTRIES.append(Entry(name, variant, unit, large, prepare))


def add_command(line: str, large: int, unit: str) -> None:
    """An entry for a command, whose model or table of cases grows."""

    def run() -> None:
        if main(line.split()):
            raise RuntimeError(f"jaxshield {line} failed.")

    def prepare(size: int) -> Callable[[], None]:
        js.save(band(size if unit == "nodes" else 20), "net.bif")
        if unit == "rows":
            table(size, 0).to_frame().to_csv("cases.csv", index=False)
        return run

    ENTRIES.append(Entry(f"jaxshield {line.split()[0]}", "", unit, large, prepare))


def names(count: int) -> list[str]:
    return [f"X{i}" for i in range(count)]


def nodes(count: int, seed: int = 0, zeros: bool = False) -> list[js.Node]:
    """Each node has two of the three before it as parents, so cliques stay small."""
    rng, made = np.random.default_rng([count, seed]), []
    for i in range(count):
        parents = [f"X{i - 1}", f"X{max(0, i - rng.integers(2, 4))}"][: min(i, 2)]
        weights = rng.dirichlet(np.ones(3), [3] * len(parents)) + 0.02
        weights[..., 0] *= rng.random(weights.shape[:-1]) > 0.3 * zeros
        made.append(js.Node(f"X{i}", STATES, parents, weights / weights.sum(-1, keepdims=True)))
    return made


def band(count: int, seed: int = 0, zeros: bool = False) -> js.Network:
    return js.Network(nodes(count, seed, zeros))


def constrained(count: int, seed: int = 0) -> js.Network:
    """A band with a constraint in every ten nodes."""
    rules = [js.at_least_one([f"X{i}", f"X{i + 1}"], "high") for i in range(2, count - 1, 10)]
    return js.Network(nodes(count, seed), rules)


def wide(count: int) -> js.Network:
    """One constraint on `count` nodes, each with a cause of its own."""
    causes = [js.Node(f"C{i}", [0, 1], table=[0.3, 0.7]) for i in range(count)]
    rows = np.random.default_rng(count).dirichlet([5, 5], (count, 2))
    effects = [js.Node(f"X{i}", [0, 1], [f"C{i}"], rows[i]) for i in range(count)]
    return js.Network(causes + effects, [js.at_least_one(names(count), 1)])


def star(count: int) -> js.Network:
    rows = np.random.default_rng(count).dirichlet([5, 5, 5], (count, 3))
    leaves = [js.Node(f"X{i}", STATES, ["X0"], rows[i]) for i in range(1, count)]
    return js.Network([js.Node("X0", STATES, table=rows[0, 0]), *leaves])


def noisy(count: int) -> js.Network:
    causes = [js.Node(name, [0, 1], table=[0.9, 0.1]) for name in names(count)]
    effect = js.Node("Effect", [0, 1], names(count), js.noisy_or(np.full(count, 0.01)))
    return js.Network([*causes, effect])


def pairs(count: int) -> tuple[dict[str, list[str]], list[Any]]:
    factors = [((*node.parents, node.name), 5 * node.table) for node in nodes(count)]
    return dict.fromkeys(names(count), STATES), factors


def blanked(cases: js.Cases, share: float, seed: int = 0) -> js.Cases:
    blank = np.random.default_rng(seed).random(cases.codes.shape) < share
    return js.Cases(cases.names, np.where(blank, -1, cases.codes), cases.states)


def table(rows: int, blanks: float = 0.5, columns: int = 20) -> js.Cases:
    return blanked(js.sample(band(columns), rows, backend="numpy"), blanks)


def case_of(net: js.Network, row: js.Cases) -> dict[str, Any]:
    cells = zip(row.names, row.codes[0], strict=True)
    return {name: net[name].states[code] for name, code in cells if code >= 0}


def case(count: int) -> dict[str, str]:
    return dict.fromkeys(names(count)[3::5], "high")


def saved(suffix: str, count: int) -> list[str]:
    js.save(band(count), f"net.{suffix}")
    return [f"net.{suffix}"]


def evidence_file(count: int) -> list[str]:
    Path("case.evid").write_text(f"{count} " + " ".join(f"{i} 1" for i in range(count)))
    return ["case.evid"]


def csv_file(rows: int) -> str:
    table(rows).to_frame().to_csv("cases.csv", index=False)
    return "cases.csv"


def with_leaf(count: int) -> js.Network:
    return js.Network([*nodes(count), js.Node("Leaf", [0, 1], ["X1"], [[0.4, 0.6]] * 3)])


def two_hidden(rows: int) -> tuple[js.Network, js.Cases, list[str]]:
    cases = table(rows, 0, 6)
    return band(6), js.Cases(cases.names[2:], cases.codes[:, 2:], cases.states), names(2)


def classify(rows: int) -> Callable[[], Any]:
    frame, classifier = table(rows, 0).to_frame(), js.NetworkClassifier()
    target = frame.pop("X5")
    return lambda: classifier.fit(frame, target).predict_proba(frame)


add("Node", 10_000, "states", lambda n: ("A", range(n), (), np.full(n, 1 / n)))
add("Network", 2000, "nodes", lambda n: [nodes(n)])
add("MarkovNetwork", 1000, "nodes", pairs)
add("Constraint", 10**5, "entries", lambda n: (["A", "B"], np.ones((n // 2, 2))))
add("Cases", 10**5, "rows", lambda n: (names(20), np.zeros((n, 20), np.int8)))
add("Likelihood", 10**5, "rows", lambda n: [np.ones((n, 3))])
add("noisy_or", 2000, "parents", lambda n: [np.full(n, 0.5)])
add("noisy_max", 2000, "parents", lambda n: [[np.eye(3)] * n])
for rule in "at_least_one", "at_most_one", "exactly_one":
    add(rule, 5000, "nodes", lambda n: (names(n), "high"))
add("count_between", 5000, "nodes", lambda n: (names(n), "high", 1, 3))
for rule in "all_equal", "all_different":
    add(rule, 5000, "nodes", lambda n: [names(n)])

add("encode frame", 50_000, "rows", lambda n: (band(20), table(n).to_frame()))
add("encode CSV", 20_000, "rows", lambda n: (band(20), csv_file(n)))
for query in "marginals", "log_evidence", "most_probable", "plan":
    add(query, 500, "nodes", lambda n: (band(n), case(n)))
    add(query, 30_000, "rows", lambda n: (band(20), table(n)))
add("marginals star", 500, "nodes", lambda n: (star(n), case(n)))
add("marginals noisy-or", 300, "parents", lambda n: (noisy(n), {"Effect": 1}))
add("marginals constraints", 300, "nodes", lambda n: (constrained(n), case(n)))
add("marginals one wide constraint", 100, "nodes", lambda n: [wide(n)])
add("marginals cutset", 1000, "rows", lambda n: (band(8), table(n, 0.5, 8)), method="cutset")
add("marginals loopy", 300, "nodes", lambda n: (band(n), case(n)), method="loopy")
add("marginals sampling", 50, "nodes", lambda n: (band(n), case(20 * (n > 20))), method="sampling")
add("log_partition", 500, "nodes", lambda n: [js.MarkovNetwork(*pairs(n))])
add("joint", 500, "nodes", lambda n: (band(n), ["X0", f"X{n - 2}"], case(n)))
add("sample", 100_000, "rows", lambda n: (band(20), n))
add("sample evidence", 300, "nodes", lambda n: (band(n), 100, case(n)))
add("do", 1000, "nodes", lambda n: (constrained(n), case(n)))
add("sensitivity", 300, "nodes", lambda n: (band(n), "X1", "high", case(n)))
add("mutual_information", 300, "nodes", lambda n: (band(n), "X1", case(n)))
add("independent", 2000, "nodes", lambda n: (constrained(n), "X0", f"X{n - 2}", list(case(n))))

add("shield", 200, "nodes", lambda n: [constrained(n)])
add("shield one wide constraint", 50, "nodes", lambda n: [wide(n)])
add("shield_many", 20, "networks", lambda n: [[constrained(10, seed) for seed in range(n)]])
add("condition", 1000, "nodes", lambda n: [constrained(n)])
add("as_constraint", 1000, "nodes", lambda n: (with_leaf(n), "Leaf", 1))
add("side_effects", 200, "nodes", lambda n: (constrained(n), case(n)))

add("fit counts", 100_000, "rows", lambda n: (band(20), table(n, 0)))
add("fit counts", 300, "nodes", lambda n: (band(n), table(500, 0, n)))
for method in "em", "gradient":
    add(f"fit {method}", 1000, "rows", lambda n: (band(20), table(n, 0.2)), method=method)
add("to_logits", 300, "nodes", lambda n: [band(n)])
add("from_logits", 300, "nodes", lambda n: (band(n), js.to_logits(band(n))))
add("calibrate", 30, "nodes", lambda n: (band(n), {f"X{n - 1}": [0.3, 0.3, 0.4]}))

add("learn.read_cases", 20_000, "rows", lambda n: [csv_file(n)])
for learner in "dependence", "spanning_tree", "dependency_network":
    add(f"learn.{learner}", 20_000, "rows", lambda n: [table(n, 0)])
for learner in "naive_bayes", "tree_augmented":
    add(f"learn.{learner}", 20_000, "rows", lambda n: (table(n, 0), "X5"))
add("learn.select_nodes", 10, "columns", lambda n: (table(500, 0, n), "X1"))
add("learn.naive_bayes", 200, "columns", lambda n: (table(500, 0, n), "X1"))
add("learn.select_nodes", 5000, "rows", lambda n: (table(n + 100, 0), "X5"))
add("learn.add_hidden", 2000, "rows", lambda n: (star(6), table(n + 50, 0, 6), "X0"))
add("learn.remove_loops", 2000, "rows", lambda n: (band(6), table(n + 50, 0, 6)))
add("learn.merge_hidden", 500, "rows", lambda n: two_hidden(n + 50))
add("learn.compare", 300, "rows", lambda n: (table(n + 50, 0, 5), "X2"), folds=2)
ENTRIES.append(Entry("NetworkClassifier", "", "rows", 10_000, lambda n: classify(n + 100)))

for suffix in "bif", "xmlbif", "net", "xdsl", "dne", "uai", "json":
    add(f"save .{suffix}", 300, "nodes", lambda n, suffix=suffix: (band(n), f"net.{suffix}"))
    add(f"load .{suffix}", 300, "nodes", partial(saved, suffix))
add("load_evidence", 10_000, "nodes", evidence_file)
add("to_pgmpy", 100, "nodes", lambda n: [band(n)])
add("from_pgmpy", 100, "nodes", lambda n: [js.to_pgmpy(band(n))])
add("to_pyagrum", 100, "nodes", lambda n: [band(n)])
add("from_pyagrum", 100, "nodes", lambda n: [js.to_pyagrum(band(n))])
add("plot", 8, "nodes", lambda n: [band(n)], path="net.svg")

add_command("info net.bif", 300, "nodes")
add_command("query net.bif cases.csv -o out.csv", 10_000, "rows")
add_command("shield net.bif --at-least-one X2,X3=high -o out.dne", 300, "nodes")
add_command("fit net.bif cases.csv -o out.bif", 10_000, "rows")
add_command("learn cases.csv --target X5 -o out.bif", 10_000, "rows")
add_command("convert net.bif out.xdsl", 300, "nodes")
add_command("plot net.bif -o out.png", 8, "nodes")
