import pickle

import jax
import numpy as np
import pytest

import jaxshield as js
from tests import oracle

YN = ["yes", "no"]
HALF = [0.5, 0.5]


def root(name="A"):
    return js.Node(name, YN, table=HALF)


def child(name, parent, table=(HALF, HALF)):
    return js.Node(name, YN, [parent], table)


BAD_MODELS = {
    "cycle.*'A'": lambda: js.Network([child("A", "B"), child("B", "A")]),
    "cycle through 'S'": lambda: js.Network([child("S", "S")]),
    "'B' has an unknown parent, 'Aa'.*mean 'A'": lambda: js.Network([root(), child("B", "Aa")]),
    r"'B' has shape \(3, 2\).*\(2, 2\)": lambda: js.Network([root(), child("B", "A", [HALF] * 3)]),
    r"'B' has shape \(2,\)": lambda: child("B", "A", HALF),
    "'A' has a negative entry": lambda: js.Node("A", YN, table=[1.2, -0.2]),
    "'A' has a NaN entry": lambda: js.Node("A", YN, table=[np.nan, 1]),
    "'A' has an infinite entry": lambda: js.Node("A", YN, table=[np.inf, 0]),
    r"'B'.*row \[1\] sums to 0.8": lambda: child("B", "A", [HALF, [0.6, 0.2]]),
    "'B' is not a rectangular array": lambda: child("B", "A", [HALF, [1]]),
    "nodes hold a duplicate, 'A'": lambda: js.Network([root(), root()]),
    "states of 'A' hold a duplicate, 'x'": lambda: js.Node("A", ["x", "x"]),
    "parents of 'B' hold a duplicate": lambda: js.Node("B", YN, ["A", "A"]),
    "parents of 'B' must be a list": lambda: js.Node("B", YN, "AC"),
    "states of 'A' must be a list": lambda: js.Node("A", {"x", "y"}),
    "'A' must be text, integers or booleans": lambda: js.Node("A", [0.5, 1.5]),
    "'A' has no states": lambda: js.Node("A", []),
    "'maybe' is not a state of 'A'": lambda: js.Network([root()], findings={"A": "maybe"}),
    "unknown node, 'Z'": lambda: js.Network([root()], [js.at_least_one(["Z"], "yes")]),
    "counts 'on'.*of 'A'": lambda: js.Network([root()], [js.at_least_one(["A"], "on")]),
    "list of constraints": lambda: js.Network([root()], js.at_least_one(["A"], "yes")),
    "can never hold": lambda: js.count_between(["A", "B"], "yes", low=3),
    "forbids everything": lambda: js.Constraint(["A"], [0, 0]),
    "one axis a node": lambda: js.Network([root()], [js.Constraint(["A"], [1, 1, 1])]),
    "no label in common": lambda: js.Network(
        [root(), js.Node("B", [1, 2], table=HALF)], [js.all_equal(["A", "B"])]
    ),
    "'B' has no table": lambda: js.marginals(js.Network([root(), child("B", "A", None)])),
    "one axis a variable": lambda: js.MarkovNetwork({"A": YN}, [(["A"], [1, 2, 3])]),
}


@pytest.mark.parametrize("message", BAD_MODELS)
def test_a_bad_model_is_refused_with_its_cause(message):
    with pytest.raises(js.ModelError, match=message):
        BAD_MODELS[message]()


def test_rounded_rows_are_normalised_once():
    node = js.Node("A", [1, 2, 3], table=[0.333] * 3)
    np.testing.assert_allclose(node.table, 1 / 3, rtol=1e-15)
    assert node.replace().table.tobytes() == node.table.tobytes()


def test_a_model_cannot_change():
    given = np.array(HALF)
    net = js.Network([js.Node("A", YN, table=given)], findings={"A": "yes"})
    given[0] = 9
    assert net["A"].table.tolist() == HALF
    with pytest.raises(ValueError, match="read-only"):
        net["A"].table[0] = 1
    with pytest.raises(AttributeError, match="immutable"):
        net.nodes = ()
    with pytest.raises(TypeError):
        net.findings["A"] = "no"


def test_leaves_are_the_tables_and_weights():
    rules = [js.Constraint(["A"], [1, 3]), js.at_most_one(["A", "B"], "yes")]
    net = js.Network([root(), child("B", "A")], rules)
    assert [leaf.tolist() for leaf in jax.tree.leaves(net)] == [HALF, [HALF, HALF], [1, 3]]


def test_mapped_tables_are_checked_before_use():
    doubled = jax.tree.map(lambda table: 2 * table, js.Network([root()]))
    assert doubled["A"].table.tolist() == [1, 1]
    for use in js.marginals, lambda net: js.Network(net.nodes):
        with pytest.raises(js.ModelError, match=r"'A'.*sums to 2"):
            use(doubled)


def test_networks_and_results_pickle():
    net = oracle.random_network(3).replace(constraints=[js.at_least_one(["N2", "N5"], "s0")])
    before = js.marginals(net, {"N1": "s1"})
    again, result = pickle.loads(pickle.dumps((net, before)))
    np.testing.assert_array_equal(result["N4"], before["N4"])
    np.testing.assert_allclose(js.marginals(again, {"N1": "s1"})["N4"], before["N4"], rtol=1e-12)


def test_a_bad_position_and_an_overflowing_entry_are_named():
    with pytest.raises(js.ModelError, match="position of 'A'"):
        js.Node("A", [0, 1], position=3)
    with pytest.raises(js.ModelError, match="table of 'A'"):
        js.Node("A", [0, 1], table=[10**400, 1])
