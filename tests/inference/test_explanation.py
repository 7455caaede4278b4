import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxshield as js
from tests import oracle
from tests.inference.models import (
    MODELS,
    binary,
    check_best,
    check_best_of_rows,
    each,
    model,
    possible_case,
    wide_group,
)


@each(MODELS)
@pytest.mark.parametrize("nodes", [None, ["N5", "N0", "N3"]])
def test_agrees_with_enumeration(kind, seed, nodes):
    net = model(kind, seed)
    names, case = nodes or list(net.names), possible_case(net, seed)
    found = js.most_probable(net, case, nodes=nodes)
    assert list(found.states) == names
    check_best(net, case, names, found.states, found.log_probability)

    check_best_of_rows(net, oracle.random_rows(seed, net, 8), nodes)


def test_the_best_state_of_one_node_is_not_its_part_of_the_best_pair():
    child = js.Node("B", [0, 1, 2], ["A"], [[0.9, 0.05, 0.05], [0.3, 0.36, 0.34]])
    net = js.Network([binary("A", [], 0.6), child])
    alone, pair = js.most_probable(net, nodes="A"), js.most_probable(net)
    assert (alone.states, pair.states) == ({"A": 1}, {"A": 0, "B": 0})
    assert_allclose(np.exp([alone.log_probability, pair.log_probability]), [0.6, 0.36])


def test_a_helper_node_is_summed():
    child = js.Node("H", [0, 1, 2], ["A"], [[0.9, 0.05, 0.05], [0.3, 0.36, 0.34]])
    net = js.Network([binary("A", [], 0.6), child], helpers=["H"])
    assert js.most_probable(net).states == {"A": 1}
    assert js.sample(net, 2).names == ("A",)
    assert js.mutual_information(net, "A") == {}


def test_tied_states_belong_together():
    flips = [binary(f"X{i}", [f"X{i - 1}"], [1, 0]) for i in range(1, 9)]
    found = js.most_probable(js.Network([binary("X0", [], 0.5), *flips]), [{}, {}])
    assert (np.diff(found.codes) != 0).all()
    assert_allclose(found.log_probability, np.log(0.5))


def test_a_chain_of_80_needs_no_joint_table():
    nodes = [js.Node(f"X{i}", range(4), [f"X{i - 1}"], 0.1 + 0.6 * np.eye(4)) for i in range(2, 81)]
    net = js.Network([js.Node("X1", range(4), table=[0.25] * 4), *nodes])
    found = js.most_probable(net, {"X1": 2}, memory_limit=1e6)
    assert set(found.states.values()) == {2}
    assert found.log_probability - np.log(0.25) == pytest.approx(-28.1773206)
    assert js.marginals(net, {"X1": 2}, memory_limit=1e6)["X5", 2] == pytest.approx(0.3472)


def test_exact_zeros():
    first = js.Node("A", range(3), table=[0, 0.45, 0.55])
    second = js.Node("B", range(3), ["A"], [[1, 0, 0], [0, 1, 0], [0, 0.4, 0.6]])
    net = js.Network([first, second, binary("C", ["B"], [1, 0.5, 0.25])])
    found = js.most_probable(net, {"C": 1})
    assert found.states == {"A": 1, "B": 1, "C": 1}
    assert np.exp(found.log_probability) == pytest.approx(0.225)
    assert_allclose(js.marginals(net, {"C": 1})["B"], [0, 0.80239521, 0.19760479])


def test_the_counters_of_a_wide_constraint_do_not_tie_its_nodes():
    chances = np.random.default_rng(0).uniform(0.001, 0.01, 200)
    names = [f"X{i}" for i in range(200)]
    net = js.Network(map(binary, names, [[]] * 200, chances), [js.exactly_one(names, 1)])
    found, odds = js.most_probable(net), chances / (1 - chances)
    assert np.flatnonzero(found.codes).tolist() == [chances.argmax()]
    assert found.log_probability == pytest.approx(np.log(odds.max() / odds.sum()))


def test_a_wide_constraint_whose_causes_are_observed():
    causes = {f"C{i}": int(i == 7) for i in range(60)}
    found = js.most_probable(wide_group(60, js.at_least_one), causes)
    assert [name for name, label in found.states.items() if label] == ["C7", "E7"]


def test_the_result_prints_pickles_and_serves_as_evidence():
    net = model("plain", 0)
    found = pickle.loads(pickle.dumps(js.most_probable(net, [{"N1": "s0"}, {"N1": "s1"}])))
    assert found.to_frame()["N1"].tolist() == ["s0", "s1"]
    assert_allclose(js.log_evidence(net, found.cases), found.log_probability)
    assert repr(found) == "Explanation(rows: 2, nodes: 7)"
    assert "N1=s1" in repr(js.most_probable(net, {"N1": "s1"}))
