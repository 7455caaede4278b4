import numpy as np
import pytest

import jaxshield as js
from jaxshield.learn.structure.revising.holdout import Holdout
from tests import oracle
from tests.inference.test_loopy import diamond
from tests.learn.planted import arcs, hidden_cause, singly_connected, with_blanks

FRAME, FRESH = hidden_cause(3000), hidden_cause(5000, seed=1)


def likelihood(net, rows=FRESH):
    return js.log_evidence(net, rows).mean()


@pytest.mark.parametrize("blanks", [0, 0.15])
def test_a_planted_cause_is_found(blanks):
    frame = with_blanks(FRAME, blanks)
    naive = js.learn.naive_bayes(frame, "Y")
    found = js.learn.add_hidden(naive, frame, "Y")
    assert arcs(found.network) == {*zip("YYY", ["Hidden", *"EF"], strict=True)} | {
        ("Hidden", child) for child in "BCD"
    }
    assert found.hidden == ("Hidden",) and len(found.network["Hidden"].states) <= 3
    assert found.steps[1].note.startswith("from 8 states") and found.after > found.before + 0.3
    assert likelihood(found.network) > likelihood(naive) + 0.3
    assert js.marginals(found.network, {"B": 1})["C", 1] == pytest.approx(0.82, abs=0.03)


def test_a_tree_gains_and_independent_children_get_no_hidden_node():
    tree = js.learn.spanning_tree(FRAME, "Y")
    star = js.learn.naive_bayes(FRAME[list("BCD")], "B")
    found = js.learn.add_hidden(star, FRAME, ignore=list("YEF"))
    assert found.hidden and found.after > found.before
    assert likelihood(js.learn.add_hidden(tree, FRAME).network) >= likelihood(tree) - 1e-9
    plain = FRAME[list("YBEF")]
    assert js.learn.add_hidden(js.learn.naive_bayes(plain, "Y"), plain).steps == ()
    assert not js.learn.add_hidden(js.learn.naive_bayes(FRAME, "Y"), FRAME, threshold=1).hidden


def test_a_switch_node_is_placed_by_naming_its_children():
    nodes = [js.Node(n, [0, 1]) for n in "YE"] + [js.Node(n, [0, 1], ["Y", "E"]) for n in "BCD"]
    options = {"children": list("BCD"), "name": "Switch", "states": 2, "ignore": "F"}
    net = js.learn.add_hidden(js.Network(nodes), FRAME, **options).network
    assert net["Switch"].parents == ("Y", "E") and net["B"].parents == ("Switch",)
    np.testing.assert_allclose(np.sort(net["B"].table[:, 1]), [0.1, 0.9], atol=0.03)
    net = js.learn.add_hidden(js.Network(nodes), FRAME, parents=["Y"], **options).network
    assert net["Switch"].parents == ("Y",) and net["B"].parents == ("Switch", "E")


@pytest.mark.parametrize("training", ["backward", "forward", "alternating"])
def test_squared_error_training_lowers_its_own_error(training):
    # B and E are no natural group, so two states cannot serve both likelihood and prediction.
    frame, asked = FRAME[:600], list("BCE") if training == "forward" else ["Y"]

    def error(training):
        options = {"children": list("BCE"), "states": 2, "training": training, "pseudocount": 0}
        net = js.learn.add_hidden(js.learn.naive_bayes(frame, "Y"), frame, **options).network
        beliefs = js.marginals(net, frame, nodes=asked, ignore=asked)
        return sum(((beliefs[name, 1] - frame[name]) ** 2).mean() for name in asked)

    assert error(training) < error("likelihood") - 0.005


def test_the_diamond_loses_its_loop_and_its_hidden_nodes_merge():
    cases = js.sample(diamond(), 6000)
    found = js.learn.remove_loops(diamond(), cases)
    assert singly_connected(found.network) and len(found.hidden) == 2
    strength = js.learn.dependence(cases)
    assert strength["C", "D"] < strength["B", "D"] and found.steps[0].nodes[1:] == ("C", "D")
    merged = js.learn.merge_hidden(found.network, cases, found.hidden)
    assert arcs(merged.network) == {("A", "Hidden"), *(("Hidden", child) for child in "BCD")}
    for net in found.network, merged.network:
        assert js.marginals(net, method="loopy")["D", 1] == pytest.approx(0.333, abs=0.015)
        assert likelihood(net, cases) > likelihood(diamond(), cases) - 0.01


@pytest.mark.parametrize("seed", range(4))
def test_any_network_becomes_singly_connected(seed):
    net = oracle.random_network(seed, nodes=8, states=2)
    cases = js.sample(net, 100)
    codes = np.where(np.random.default_rng(0).random((100, 8)) < 0.1, -1, cases.codes)
    found = js.learn.remove_loops(net, js.Cases(cases.names, codes), max_states=4, pseudocount=5)
    assert not singly_connected(net) and singly_connected(found.network)
    assert set(found.network.names) == {*net.names, *found.hidden}


def test_asia_loses_little(data_dir):
    asia = js.load(data_dir / "networks" / "asia.bif.gz")
    found = js.learn.remove_loops(asia, js.sample(asia, 10_000))
    fresh = js.sample(asia, 20_000, seed=1)
    assert singly_connected(found.network)
    assert likelihood(asia, fresh) - likelihood(found.network, fresh) < 0.01


def test_what_cannot_be_done_is_refused():
    chain = [js.Node("G", [0, 1]), js.Node("B", [0, 1], ["G"]), js.Node("H", [0, 1], ["B"])]
    net, frame = js.Network([*chain, js.Node("C", [0, 1], ["H"])]), FRAME[list("BC")][:50]
    with pytest.raises(js.ModelError, match="through 'B'"):
        js.learn.merge_hidden(net, frame, ["G", "H"])
    with pytest.raises(js.ModelError, match="has values for 'B'"):
        js.learn.merge_hidden(net, frame, ["G", "B"])
    with pytest.raises(js.OptionError, match="at least 2"):
        js.learn.merge_hidden(net, frame, ["G"])
    with pytest.raises(js.EvidenceError, match="at least 8 rows"):
        js.learn.add_hidden(net, frame[:3])
    with pytest.raises(js.ModelError, match="constraint"):
        js.learn.remove_loops(net.replace(constraints=[js.all_equal(["B", "C"])]), frame)


@pytest.mark.parametrize(("states", "iterations"), [(2, 60), (130, 39), (400, 21)])
def test_large_tables_get_fewer_iterations(states, iterations):
    holdout = Holdout("test", js.learn.naive_bayes(FRAME, "Y"), FRAME, None, "likelihood", 1, 0, ())
    flat = np.full((states, states), 1 / states)
    nodes = [js.Node("A", range(states), [], flat[0]), js.Node("B", range(states), ["A"], flat)]
    assert holdout.affordable(js.Network(nodes)) == iterations


def test_written_zeros_stay_where_parents_do_and_fitted_ones_are_free():
    frame = FRAME[:400].assign(Rare=["a", "b"] * 200)
    rare = js.Node("Rare", ["a", "b", "never"], table=[0.5, 0.5, 0])
    naive = js.learn.naive_bayes(FRAME, "Y")
    blank = js.Network([node.replace(table=None) for node in naive.nodes] + [rare])
    sparse = js.fit(blank, frame[:1]).network
    found = js.learn.add_hidden(sparse, frame, children=list("BCD"), states=2).network
    assert found["Rare"].table[2] == 0
    assert found["Rare"].table[:2].all() and found["E"].table.all()
