"""Influence diagrams."""

import numpy as np

import jaxshield as js
from benchmarks.decisions import budget, pigs, process
from benchmarks.sweep.entry import entry
from benchmarks.sweep.inputs import diagram, gradient, large_policy, table


def many_cases(rows):
    return diagram(), table(rows)


def expected_utility(model):
    return js.decide(model).expected_utility


def utility(entries):
    return js.Utility("U", ["A", "B"], np.ones((entries // 2, 2)))


def large_strategy(rows):
    return js.decide(large_policy(rows))


ENTRIES = [
    entry("Utility", 10**5, "entries", lambda n: ("U", ["A", "B"], np.ones((n // 2, 2)))),
    entry("Utility.replace", 10**5, "entries", lambda n: [utility(n)], name="Worth"),
    entry("InfluenceDiagram", 1000, "nodes", lambda n: [diagram(n).nodes]),
    entry("InfluenceDiagram.replace", 500, "nodes", lambda n: [diagram(n)], findings={"X1": "low"}),
    entry(
        "InfluenceDiagram.with_node",
        500,
        "nodes",
        lambda n: (diagram(n), js.Decision("New", [0, 1])),
    ),
    entry(
        "InfluenceDiagram.children of every node",
        500,
        "nodes",
        lambda n: [diagram(n)],
        lambda model: [model.children(name) for name in model.names],
    ),
    entry("InfluenceDiagram.table", 10**5, "rows", lambda n: (large_policy(n), "X2")),
    entry("decide", 100, "nodes", lambda n: [diagram(n)]),
    entry("decide", 5000, "rows", many_cases),
    entry("decide", 30, "decisions", lambda n: [process(n)]),
    entry("decide", 10**5, "policy rows", lambda n: [large_policy(n)]),
    entry("decide limited memory", 5, "decisions", lambda n: [pigs(n)], memory="limited"),
    entry("decide budget", 10, "decisions", lambda n: [budget(n)]),
    entry("decide grad", 5, "nodes", lambda n: [diagram(n)], gradient(expected_utility)),
    entry("value_of_information", 100, "nodes", lambda n: (diagram(n), "X2", "Act")),
    entry("value_of_information", 2000, "rows", lambda n: (diagram(), "X2", "Act", table(n))),
    entry("side_effects diagram", 5, "decisions", lambda n: [budget(n)]),
    entry("Strategy.to_frame", 2000, "rows", lambda n: [js.decide(*many_cases(n))]),
    entry("Strategy.network", 20, "decisions", lambda n: [js.decide(process(n))]),
    entry("Strategy printed", 10_000, "policy rows", lambda n: [large_strategy(n)], repr),
    entry("Policy.to_frame", 10_000, "policy rows", lambda n: [large_strategy(n).policy["Act"]]),
    entry(
        "OptionValues.to_frame", 10_000, "policy rows", lambda n: [large_strategy(n).options["Act"]]
    ),
]
