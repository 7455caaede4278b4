"""Building, editing and shielding networks."""

import numpy as np

import jaxshield as js
from benchmarks.sweep import inputs
from benchmarks.sweep.entry import entry
from benchmarks.sweep.inputs import band, case, constrained, large_table, many_states, names, wide


def with_leaf(count):
    return band(count).with_node(js.Node("Leaf", [0, 1], ["X1"], [[0.4, 0.6]] * 3))


def with_formula(rows):
    *parents, child = large_table(rows).nodes
    return [*parents, child.replace(table=js.formula(lambda a, b: inputs.STATES[(a + b) % 3]))]


def with_labelled_table(rows):
    net = large_table(rows)
    return net, net["X2"].replace(table=net.table("X2"))


def shield_stacked(net, tables):
    return js.shield_many(net, tables=tables)


def stacked_tables(count):
    return {"X2": np.random.default_rng(count).dirichlet([5, 5, 5], (count, 3, 3))}


BUILDING = [
    entry("Node", 10_000, "states", lambda n: ("A", range(n), (), np.full(n, 1 / n))),
    entry("Node.replace", 10_000, "states", lambda n: [many_states(n)["X0"]], name="Root"),
    entry("Network", 2000, "nodes", lambda n: [inputs.nodes(n)]),
    entry("Network printed", 1000, "nodes", lambda n: [band(n)], repr),
    entry("MarkovNetwork", 1000, "nodes", inputs.markov_arguments),
    entry("Constraint", 10**5, "entries", lambda n: (["A", "B"], np.ones((n // 2, 2)))),
    entry("Bands", 1000, "states", lambda n: [np.arange(n) / 7]),
    entry("Bands.codes", 10**5, "rows", lambda n: (js.Bands(range(11)), np.linspace(0, 10, n))),
    entry("noisy_or", 2000, "parents", lambda n: [np.full(n, 0.5)]),
    entry("noisy_max", 2000, "parents", lambda n: [[np.eye(3)] * n]),
    entry("k_of_n", 2000, "parents", lambda n: (3, dict.fromkeys(names(n), 1))),
    entry("formula", 10_000, "rows", lambda n: [with_formula(n)], js.Network),
    entry("one_of", 10_000, "states", lambda n: [names(n)]),
    *(
        entry(rule, 5000, "nodes", lambda n: (names(n), "high"))
        for rule in ("at_least_one", "at_most_one", "exactly_one")
    ),
    entry("count_between", 5000, "nodes", lambda n: (names(n), "high", 1, 3)),
    entry("all_equal", 5000, "nodes", lambda n: [names(n)]),
    entry("all_different", 5000, "nodes", lambda n: [names(n)]),
]

EDITING = [
    entry("Network.replace", 1000, "nodes", lambda n: [band(n)], findings={"X1": "low"}),
    entry("Network.with_node", 1000, "nodes", lambda n: (band(n), js.Node("New", [0, 1], ["X1"]))),
    entry("Network.with_node labelled table", 10_000, "rows", with_labelled_table),
    entry("Network.without_node", 1000, "nodes", lambda n: (band(n), f"X{n // 2}")),
    entry("Network.without_node", 100, "children", lambda n: (inputs.star(n), "X0")),
    entry("Network.rename", 1000, "nodes", lambda n: (band(n), {x: x.lower() for x in names(n)})),
    entry("Network.with_arc", 1000, "nodes", lambda n: (band(n + 2), "X0", f"X{n}")),
    entry("Network.without_arc", 1000, "nodes", lambda n: (band(n), f"X{n - 2}", f"X{n - 1}")),
    entry("Network.without_arc", 300, "parents", lambda n: (inputs.noisy(n), "X0", "Effect")),
    entry("Network.with_row", 1000, "nodes", lambda n: (band(n), "X1", {"X0": "low"}, "mid")),
    entry(
        "Network.with_row",
        10**5,
        "rows",
        lambda n: (large_table(n), "X2", {"X0": 0, "X1": 1}, "mid"),
    ),
    entry("Network.with_states", 1000, "nodes", lambda n: (band(n), f"X{n - 3}", {"mid": "low"})),
    entry("Network.with_states", 100, "children", lambda n: (inputs.star(n), "X0", {"mid": "low"})),
    entry(
        "Network.with_states other bands",
        500,
        "states",
        lambda n: (many_states(n), "X0", js.Bands(np.linspace(0, n, n // 2))),
    ),
    entry(
        "Network.children of every node",
        1000,
        "nodes",
        lambda n: [band(n)],
        lambda net: [net.children(name) for name in net],
    ),
    entry("Network.table", 10**5, "rows", lambda n: (large_table(n), "X2")),
    entry("do", 1000, "nodes", lambda n: (constrained(n), case(n))),
]

SHIELDING = [
    entry("shield", 200, "nodes", lambda n: [constrained(n)], lambda net: js.shield(net).network),
    entry(
        "shield one wide constraint",
        50,
        "nodes",
        lambda n: [wide(n)],
        lambda net: js.shield(net).network,
    ),
    entry("Shielded printed", 100, "nodes", lambda n: [js.shield(constrained(n))], repr),
    entry("shield_many", 20, "networks", lambda n: [[constrained(10, seed) for seed in range(n)]]),
    entry(
        "shield_many stacked",
        1000,
        "networks",
        lambda n: (constrained(10), stacked_tables(n)),
        shield_stacked,
    ),
    entry("condition", 1000, "nodes", lambda n: [constrained(n)]),
    entry("as_constraint", 1000, "nodes", lambda n: (with_leaf(n), "Leaf", 1)),
    entry("side_effects", 200, "nodes", lambda n: (constrained(n), case(n))),
    entry("SideEffects.widest", 100, "nodes", lambda n: (js.side_effects(constrained(n)), "X1")),
]

ENTRIES = [*BUILDING, *EDITING, *SHIELDING]
