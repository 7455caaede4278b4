"""do, independent, mutual_information and plan."""

from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import entropy

import jaxshield as js
from tests import oracle
from tests.inference.models import MODELS, binary, each, grid, model, possible_case


def information(net, table, a, b, given=()):
    """I(a; b | given) of a joint table, from entropies."""
    sets = [a, *given], [b, *given], [a, b, *given], given
    first, second, both, rest = (entropy(oracle.project(net, table, s).ravel()) for s in sets)
    return first + second - both - rest


@each(MODELS, seeds=2)
def test_mutual_information_agrees_with_enumeration(kind, seed):
    net, others = model(kind, seed), [f"N{i}" for i in range(7) if i != 4]
    case = possible_case(net, seed)
    found, table = js.mutual_information(net, "N4", case), oracle.posterior(net, case)[0]
    assert found == pytest.approx({b: information(net, table, "N4", b) for b in others}, abs=1e-12)
    assert list(found.values()) == sorted(found.values(), reverse=True)

    rows = oracle.random_rows(seed, net, 8)
    found = js.mutual_information(net, "N4", rows, nodes=["N2"], impossible="nan")
    expected = [information(net, oracle.posterior(net, row)[0], "N4", "N2") for row in rows]
    assert_allclose(found["N2"], expected, atol=1e-12)


@each(MODELS)
def test_independence_is_a_guarantee_and_is_found_in_plain_networks(kind, seed):
    net, rng = model(kind, seed), np.random.default_rng(seed)
    table, verdicts = oracle.posterior(net)[0], set()
    for a, b in combinations(net.names, 2):
        for share in 0, 0.3, 0.8:
            given = [name for name in net.names if name not in (a, b) and rng.random() < share]
            verdict, nats = js.independent(net, a, b, given), information(net, table, a, b, given)
            assert verdict == js.independent(net, [b], [a], given)
            assert verdict == (nats < 1e-14) if kind == "plain" else not verdict or nats < 1e-14
            verdicts.add(verdict)
    assert verdicts == {True, False}


def test_a_constraint_ties_effects_but_not_their_causes():
    nodes = [binary(name, [], 0.3) for name in "AB"]
    nodes += [binary("X", ["A"], [0.1, 0.6]), binary("Y", ["B"], [0.2, 0.7])]
    net = js.Network(nodes, [js.at_least_one(["X", "Y"], 1)])
    assert js.independent(net, "A", "B")
    assert not js.independent(net, "X", "Y", ["A", "B"])
    assert not js.independent(net, "A", "Y")
    assert not js.independent(net, "A", "B", {"X": 1})
    assert not js.independent(net.replace(findings={"Y": 1}), "A", "B")
    assert not js.independent(net, "A", "A")
    assert js.independent(net, "A", ["X", "A"], "A")
    with pytest.raises(js.ModelError, match="no node 'Z'"):
        js.independent(net, "A", "Z")


def test_an_intervention_cuts_the_graph():
    chain = [binary("A", [], 0.35), binary("B", ["A"], [0.4, 0]), binary("C", ["B"], [0.15, 0.65])]
    net = js.do(js.Network(chain, findings={"B": 0}), {"B": 1})
    found = js.marginals(net)
    assert_allclose([found[name, 1] for name in "ABC"], [0.35, 1, 0.65])
    assert js.independent(net, "A", "C") and not net.findings


def test_an_intervention_with_evidence(data_dir):
    net = js.do(js.load(data_dir / "networks" / "asia.bif.gz"), {"lung": "yes"})
    assert js.marginals(net, {"dysp": "yes"})["bronc", "yes"] == pytest.approx(0.512658, abs=1e-6)


def test_the_rest_of_a_group_responds_to_an_intervention():
    nodes = [binary("A", [], 0.3), binary("X", ["A"], [0.1, 0.6]), binary("Y", ["X"], [0.2, 0.7])]
    net = js.Network(nodes, [js.at_least_one(["X", "Y"], 1)])
    off, on = (js.marginals(js.do(net, {"Y": state})) for state in (0, 1))
    assert_allclose([off["X", 1], off["A", 1], on["X", 1]], [1, 0.3, 0.25])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"N9": "s0"}, "no node"), ({"N0": 0}, "not a state"), ([{"N0": "s0"}], "takes one")],
)
def test_a_bad_intervention(settings, message):
    with pytest.raises(js.EvidenceError, match=message):
        js.do(model("plain", 0), settings)


@each(["plain", "everything", "markov"])
def test_the_cliques_form_a_junction_tree(kind, seed):
    net = model(kind, seed)
    found = js.plan(net)
    cliques = list(map(set, found.cliques))
    assert not any(a <= b or b <= a for a, b in combinations(cliques, 2))
    assert len({second for _, second in found.edges}) == len(found.edges)
    for name in set().union(*cliques):
        joining = [edge for edge in found.edges if all(name in cliques[i] for i in edge)]
        assert len(joining) == sum(name in clique for clique in cliques) - 1
    for node in net.nodes if kind == "plain" else ():
        assert any({node.name, *node.parents} <= clique for clique in cliques)
    assert found.cost >= max(found.sizes) and found.peak_bytes > 0


def test_a_plan_shrinks_with_evidence_and_fewer_nodes():
    net = grid(8)
    whole, corner = js.plan(net), js.plan(net, nodes="1,1")
    diagonal = js.plan(net, {f"{i},{7 - i}": 0 for i in range(8)})
    assert corner.cost < diagonal.cost < whole.cost
    assert set().union(*corner.cliques) == {"0,0", "0,1", "1,0", "1,1"}
    assert not any("0,7" in clique for clique in diagonal.cliques)
    assert "cliques: 2" in repr(corner)


def test_a_plan_gives_the_cost_that_the_limit_of_work_applies_to():
    net = grid(5)
    cost = js.plan(net).cost
    assert js.marginals(net, work_limit=cost).exact
    with pytest.raises(js.TooLarge):
        js.marginals(net, work_limit=cost - 1)
    states = dict.fromkeys("abcde", range(100))
    pairs = [(pair, np.ones((100, 100))) for pair in combinations(states, 2)]
    assert js.plan(js.MarkovNetwork(states, pairs)).cost > 1e9
