import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from tests import oracle
from tests.dynamic.models import MOVES, SIGNS, START, YN, chain, pumps


def test_unroll_is_the_chain_written_out():
    net = chain().unroll(3)
    assert net.names == ("State[0]", "Sign[0]", "State[1]", "Sign[1]", "State[2]", "Sign[2]")
    assert np.allclose(js.marginals(net)["Sign[2]"], START @ MOVES @ MOVES @ SIGNS)


def test_unrolled_copies_share_their_tables():
    net = pumps().unroll(5)
    assert net["B[1]"].table is net["B[4]"].table
    assert net["Alarm[1]"].table.links[0] is net["Alarm[4]"].table.links[0]
    assert [rule.nodes for rule in net.constraints] == [(f"A[{t}]", f"B[{t}]") for t in range(5)]


def test_a_later_constraint_leaves_earlier_steps_alone():
    first, both = (js.marginals(pumps().unroll(steps))["A[0]"] for steps in (1, 3))
    assert np.allclose(first, both)


def test_the_steps_are_networks():
    net = pumps()
    assert net.transition.names == ("Alarm", "A", "B", "A[t-1]", "B[t-1]")
    assert net.carried == (1, 2)
    assert np.allclose(oracle.joint(net.initial), oracle.joint(net.unroll(1)))


def test_a_labelled_table_follows_its_labels():
    back = pd.Index(["worn", "good"], name=js.previous("State"))
    net = chain(moves=pd.DataFrame(MOVES[::-1], back, ["good", "worn"]))
    assert np.array_equal(net["State"].table, MOVES)
    assert np.array_equal(net.unroll(2)["State[1]"].table, MOVES)


def test_it_is_an_immutable_pytree_of_each_table_once():
    net = chain()
    assert [leaf.shape for leaf in jax.tree.leaves(net)] == [(2, 2), (2, 3), (2,)]
    for twin in pickle.loads(pickle.dumps(net)), copy.deepcopy(net), net.replace():
        assert jax.tree.structure(twin) == jax.tree.structure(net)
        assert not twin.first[0].table.flags.writeable
        with pytest.raises(AttributeError, match="immutable"):
            twin.first = ()
    with pytest.raises(js.ModelError, match="not a distribution"):
        jax.tree.map(lambda table: 2 * table, net).unroll(2)


def test_gradients_add_up_over_the_copies():
    def total(net):
        return sum(table.reshape(-1)[0] for table in net.unroll(4).tables)

    assert [leaf.sum() for leaf in jax.tree.leaves(jax.grad(total)(chain()))] == [3, 4, 1]


def test_it_shows_its_step():
    assert repr(chain()) == "DynamicNetwork(nodes: 2, arcs: 1, arcs from the step before: 1)"
    assert "State[0]" not in str(chain())
    assert "at step 0: State" in chain()._repr_html_()


BACK = js.Node("A", YN, [js.previous("A")])
ROOT = js.Node("A", YN)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "no nodes"),
        ([[BACK]], "Add 'A' to first="),
        ([[BACK], [BACK]], "nothing comes before"),
        ([[BACK], [ROOT, ROOT]], "duplicate"),
        ([[BACK], [js.Node("A", YN[::-1])]], "in their order"),
        ([[BACK], [ROOT, js.Node("a2", YN)]], "'a2', which is not a node"),
        ([[BACK], [js.Node("A", YN, ["C"])]], "At step 0.*unknown parent"),
        ([[BACK, js.Node("B", YN, ["A"])], [js.Node("A", YN, ["B"])]], "At step 0.*cycle"),
        ([[js.Node("A", YN, [js.previous("B")])], [ROOT]], "unknown node, 'B'"),
        ([[js.Node(js.previous("A"), YN)]], "name of its own"),
        ([[BACK, js.Node("A[0]", YN)], [ROOT]], "another node at step 0"),
        ([[BACK], [ROOT], [js.all_equal(["A", js.previous("A")])]], "within one step"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(js.ModelError, match=message):
        js.DynamicNetwork(*arguments)


def test_limits():
    with pytest.raises(js.ModelError, match="one step only"):
        js.previous(js.previous("A"))
    with pytest.raises(js.OptionError, match="at least 1"):
        chain().unroll(0)
    with pytest.raises(js.TooLarge, match="dynamic network itself"):
        chain().unroll(10**12)


def test_tables_are_labelled_frames():
    assert chain().table("State").loc["worn", "good"] == 0.25
    assert chain().table("State[0]").to_numpy().ravel().tolist() == [0.6, 0.4]
    with pytest.raises(js.ModelError, match=r"no node 'State\[t-1\]'"):
        chain().table(js.previous("State"))


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda net, data: js.update(net, data), "unroll"),
        (lambda net, data: js.evaluate(net, data, "State"), "unroll"),
        (lambda net, data: js.learn.score(net, data), "unroll"),
        (lambda net, data: js.shield_many(net), "a list of networks"),
        (lambda net, data: js.Network(net), r"its \.nodes"),
        (lambda net, data: js.marginals(net.initial, data), "to_frame"),
        (lambda net, data: js.learn.search(data), "to_frame"),
        (lambda net, data: js.Cases(data.names, data), "to_frame"),
        (lambda net, data: js.fit(net, [data, data]), "a row for each step"),
    ],
)
def test_calls_without_steps_name_the_remedy(call, remedy):
    with pytest.raises(js.JaxShieldError, match=remedy):
        call(chain(), js.Sequences(["Sign"], [[[0], [1]]]))


def test_a_stand_in_cannot_have_values_of_its_own():
    step = js.Node("S", YN, [js.previous("S")], np.eye(2), values=[1, 2])
    start = js.Node("S", YN, table=[0.5, 0.5], values=[1, 2])
    assert js.marginals(js.DynamicNetwork([step], [start]).unroll(1)).mean("S[0]") == 1.5
    with pytest.raises(js.ModelError, match="'S' has other values"):
        js.DynamicNetwork([step], [start.replace(values=[10, 20])])


def test_compiled_code_does_not_hand_on_another_network_s_experience():
    same = jax.jit(lambda net: net)
    for cases in 3, 7:
        net = js.DynamicNetwork([js.Node("A", YN, table=[0.5, 0.5], experience=cases)])
        assert same(net)["A"].experience is None
        assert pickle.loads(pickle.dumps(net))["A"].experience == cases


def test_children_are_in_the_same_step_or_the_next():
    net = chain()
    assert net.children("State") == ("Sign",)
    assert net.children(js.previous("State")) == ("State",)
    assert net.children("Sign") == net.children(js.previous("Sign")) == ()
    with pytest.raises(js.ModelError, match="Stat"):
        net.children(js.previous("Stat"))
