import pickle
import tracemalloc
from itertools import pairwise

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

import jaxshield as js
from jaxshield.inference import priors
from tests import oracle
from tests.model.test_gates import FW, assert_same, plant, voting, written_out

YN, SIZES = ["yes", "no"], ["small", "medium", "large"]


def shop(constraints=(), findings=None):
    sold = [[[0.9, 0.1], [0.6, 0.4], [0.3, 0.7]], [[0.5, 0.5], [0.2, 0.8], [0, 1]]]
    size = [[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]
    nodes = [
        js.Node("Sale", YN, table=[0.4, 0.6], title="On sale", details="note"),
        js.Node("Size", SIZES, ["Sale"], size, values=[1, 2, 4]),
        js.Node("Sold", YN, ["Sale", "Size"], sold, experience=[[1, 2, 3], [4, 5, 6]]),
    ]
    return js.Network(nodes, constraints, findings, details="header")


def joint(net, names):
    return oracle.project(net, oracle.posterior(net)[0], names)


def test_nodes():
    net = shop(findings={"Size": "small"}).with_node(js.Node("Paid", YN, ["Sold"]))
    assert (net.children("sale"), net.children("Sold")) == (("Size", "Sold"), ("Paid",))
    net = net.without_node("Size").without_node("Paid")
    assert (net.names, net.findings, net.details) == (("Sale", "Sold"), {}, "header")
    np.testing.assert_allclose(joint(net, net.names), joint(shop(), net.names))
    assert net["Sold"].experience.tolist() == [6, 15]
    with pytest.raises(js.ModelError, match=r"'Size', 'Sold'.*with_states"):
        shop().with_node(js.Node("Sale", [1, 2, 3]))
    with pytest.raises(js.ModelError, match=r"constraint count_between\(\['Sale', 'Sold'"):
        shop([js.at_most_one(["Sale", "Sold"], "yes")]).without_node("Sold")


@pytest.mark.parametrize("seed", range(4))
def test_arcs(seed):
    net = oracle.random_network(seed, nodes=6, zeros=0.3)
    child = max(net.nodes, key=lambda node: len(node.parents))
    for parent in child.parents:
        less = net.without_arc(parent, child.name)
        family = [*less[child.name].parents, child.name]
        np.testing.assert_allclose(joint(less, family), joint(net, family), atol=1e-12)
        again = less.with_arc(parent, child.name)
        np.testing.assert_allclose(oracle.joint(again), oracle.joint(less), atol=1e-12)
        undone = again.without_arc(parent, child.name)
        assert (undone[child.name].table == less[child.name].table).all()


def test_bad_arcs():
    for edit, parent, child, fault in [
        ("with_arc", "Sold", "Sale", "cycle"),
        ("with_arc", "Sale", "Sale", "cycle"),
        ("with_arc", "Sale", "Sold", "already"),
        ("without_arc", "Sold", "Sale", "no arc"),
    ]:
        with pytest.raises(js.ModelError, match=fault):
            getattr(shop(), edit)(parent, child)


def test_arcs_of_a_wide_gate():
    net = voting(40, 4).without_node("C3").without_arc("C9", "Top")
    net = net.with_arc("C9", "Top").with_row("C9", {}, "failed")
    assert js.marginals(net)["Top", "failed"] == pytest.approx(binom.sf(3, 40, 0.1))
    tied = voting(40, 4).with_arc("C0", "C1")
    with pytest.raises(js.TooLarge, match=r"'Top'.*depend on 'C0'"):
        tied.without_arc("C0", "Top")
    assert_same(plant().without_arc("C1", "Top"), written_out(plant()).without_arc("C1", "Top"))


def test_arcs_of_a_noisy_node():
    causes = [js.Node(name, YN, table=[0.3, 0.7]) for name in "ABC"]
    net = js.Network([*causes, js.Node("E", YN, ["A", "B"], js.noisy_or([0.8, 0.5], 0.1))])
    for edited in (net.with_arc("C", "E"), net.without_arc("A", "E")):
        assert "noisy" in repr(edited["E"].table)
        np.testing.assert_allclose(joint(edited, ["B", "E"]), joint(net, ["B", "E"]))


def test_rename():
    rules = [js.at_most_one(["Sale", "Sold"], "yes"), js.Constraint(["Size"], [1, 2, 3])]
    net = shop(rules, {"Sale": "no"})
    swapped = net.rename({"Sale": "Sold", "Sold": "Sale", "Size": "Fit"})
    assert swapped.names == ("Sold", "Fit", "Sale")
    assert (swapped.findings, swapped["Sold"].details) == ({"Sold": "no"}, "note")
    assert swapped["Sale"].experience.tolist() == [[1, 2, 3], [4, 5, 6]]
    np.testing.assert_allclose(oracle.joint(swapped), oracle.joint(net))
    with pytest.raises(js.ModelError, match="'Size' is empty or taken"):
        net.rename({"Sale": "Size"})


def test_shields_follow_or_are_refused():
    net = js.shield(plant(constraints=[js.at_most_one(["C0", "C1"], "worn")])).network
    edited = net.rename({"C0": "C1", "C1": "C0"}).without_node("Alarm")
    edited = edited.with_states("C0", {"worn": "works", "works": "worn"})
    edited = edited.with_states("Heat", ["no", "yes"]).with_row("Heat", {}, [0.5, 0.5])
    assert edited.shielded == net.shielded
    assert js.marginals(edited)["Heat", "yes"] == pytest.approx(0.5)
    with pytest.raises(js.ShieldError, match="table of 'C0'"):
        net.with_row("C0", "yes", [0.2, 0.3, 0.5])


def test_states_follow_by_label():
    rules = [js.at_most_one({"Size": ["small", "large"], "Sold": "yes"})]
    net = shop(rules, {"Size": "medium"})
    more = net.with_states("Size", ["huge", "large", "medium", "small"])
    np.testing.assert_allclose(oracle.joint(more)[:, :0:-1], oracle.joint(net))
    assert more["Sold"].table[:, 0].tolist() == [[0.5, 0.5]] * 2
    assert more["Sold"].experience.tolist() == [[0, 3, 2, 1], [0, 6, 5, 4]]
    fewer = net.with_states("Size", ["medium", "small"])
    np.testing.assert_allclose(fewer["Size"].table, [[3 / 8, 5 / 8], [0.5, 0.5]])
    assert (fewer["Size"].values, fewer.constraints[0].labels[0]) == ((2, 1), ("small",))
    renamed = net.with_states("Size", ["S", "M", "L"])
    assert (renamed.findings, renamed["Size"].values) == ({"Size": "M"}, (1, 2, 4))


@given(st.integers(0, 1000), st.data())
def test_moving_adding_and_merging_states_keeps_the_conditionals(seed, data):
    net = oracle.random_network(seed, nodes=4, zeros=0.2)
    node = data.draw(st.sampled_from(net.nodes))
    states = data.draw(st.permutations([*node.states, "new"]))
    moved = net.with_states(node.name, states)
    kept = [states.index(state) for state in node.states]
    found = oracle.joint(moved).take(kept, axis=net.names.index(node.name))
    np.testing.assert_allclose(found, oracle.joint(net), atol=1e-12)

    merged = net.with_states(node.name, {node.states[1]: node.states[0]})
    for child in map(net.__getitem__, net.children(node.name)):
        family = [node.name, *set(child.parents) - {node.name}, child.name]
        first, second, *rest = joint(net, family)
        rows = joint(merged, family)
        before = np.array([first + second, *rest])
        # P(child | parents) is the same wherever the parents' states can occur.
        np.testing.assert_allclose(
            rows * before.sum(-1, keepdims=True), before * rows.sum(-1, keepdims=True), atol=1e-12
        )


def test_the_text_of_states_follows():
    details = js.Details("Parcel", state_titles={"small": "Up to 1 kg", "large": "Heavy"})
    net = shop().with_node(shop()["Size"].replace(details=details))
    net = net.with_states("Size", {"small": "S"}).with_states("Size", ["medium", "S"])
    assert net["Size"].details == js.Details("Parcel", state_titles={"S": "Up to 1 kg"})


def test_experience_gives_way_to_a_new_table():
    net = shop()
    size = js.Node("Size", ["large", "new", "small"], table=[0.2, 0.3, 0.5])
    sold = net["Sold"].replace(table=np.full((2, 3, 2), 0.5))
    assert net.replace(nodes=[net["Sale"], size, sold])["Sold"].experience is None


def test_a_gate_without_parents(tmp_path):
    js.save(voting(2, 2).without_node("C0").without_node("C1"), tmp_path / "gate.json")
    net = js.load(tmp_path / "gate.json")
    assert js.marginals(net)["Top", "failed"] == pytest.approx(0.01)
    np.testing.assert_allclose(net.table("Top"), [[0.01, 0.99]])


def test_a_fit_can_fill_a_new_state():
    net = shop().with_states("Size", [*SIZES, "huge"]).without_arc("Sale", "Size")
    rows = [{"Sale": "yes", "Size": size, "Sold": "no"} for size in ("huge", "small")]
    assert js.fit(net, rows, pseudocount=0).network["Size"].table.tolist() == [0.5, 0, 0, 0.5]


def test_merging_and_banding():
    net = shop().without_arc("Sale", "Sold")
    merged = net.with_states("Size", {"medium": "small"})
    np.testing.assert_allclose(joint(merged, ["Sold"]), joint(net, ["Sold"]))
    banded = net.with_states("Size", js.Bands([0, 10, 20, 40]))
    recut = banded.with_states("Size", js.Bands([0, 5, 20, 30, 40]))
    np.testing.assert_allclose(recut["Size"].table[0], [0.25, 0.55, 0.1, 0.1])
    np.testing.assert_allclose(joint(recut, ["Sold"]), joint(net, ["Sold"]))
    assert (banded["Size"].values, recut["Size"].values) == ((1, 2, 4), (2.5, 12.5, 25, 35))
    joined = banded.with_states("Size", {5: "low", 15: "low", 25: "high"})
    assert joined["Size"].bands == js.Bands([0, 20, 40], ["low", "high"])


def banded(edges, table, rows):
    root = js.Node("X", js.Bands(edges, strict=False), table=table)
    return js.Network([root, js.Node("Y", YN, ["X"], rows)])


EDGES = st.sets(st.integers(1, 11)).map(lambda inner: [0, *sorted(inner), 12])


@given(EDGES, EDGES, st.sampled_from([1, -1]), st.sampled_from([1, -1]))
def test_other_bands_add_up_the_unit_intervals(old, new, old_way, new_way):
    rng, widths = np.random.default_rng(0), np.diff(old)
    table, rows = rng.dirichlet(np.ones(len(widths))), rng.dirichlet([1, 1], len(widths))
    units = ((table / widths)[:, None] * rows).repeat(widths, axis=0)
    expected = [units[low:high].sum(axis=0) for low, high in pairwise(new)]
    net = banded(old[::old_way], table[::old_way], rows[::old_way])
    recut = net.with_states("X", js.Bands(new[::new_way], strict=False))
    np.testing.assert_allclose(recut["X"].table[:, None] * recut["Y"].table, expected[::new_way])


def test_many_bands_are_recut_in_little_memory():
    net = banded(range(4001), np.full(4000, 1 / 4000), np.tile([0.3, 0.7], (4000, 1)))
    bands = js.Bands(np.linspace(0, 4000, 3001))
    tracemalloc.start()
    recut = net.with_states("X", bands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(recut["X"].table, 1 / 3000)
    assert peak < 4000 * 3000 * 8 / 4


def test_traced_tables_follow_their_states():
    def split(table, rows):
        net = banded([0, 1, 3], table, rows).with_states("X", js.Bands([0, 1, 2, 3]))
        return net["X"].table, net["Y"].table

    table, rows = jax.jit(split)(np.array([0.2, 0.8]), np.array([[0.1, 0.9], [0.6, 0.4]]))
    np.testing.assert_allclose(table, [0.2, 0.4, 0.4], rtol=1e-6)
    np.testing.assert_allclose(rows[:, 0], [0.1, 0.6, 0.6], rtol=1e-6)


@pytest.mark.parametrize("edit", [("without_node",), ("with_states", {"medium": "small"})])
def test_children_with_the_same_parents_share_one_query(edit, monkeypatch):
    asked, prior = [], priors.prior
    monkeypatch.setattr(priors, "prior", lambda *x: asked.append(x[1]) or prior(*x))
    rows = np.random.default_rng(0).dirichlet([1, 1], (3, 3))
    net = js.Network([*shop().nodes, *(js.Node(f"C{i}", YN, ["Size"], rows[i]) for i in range(3))])
    result = getattr(net, edit[0])("Size", *edit[1:])
    assert asked == [("Sale", "Size"), ("Size",)]
    for name in "Sold", "C0", "C1", "C2":
        np.testing.assert_allclose(joint(result, [name]), joint(net, [name]))


def test_states_of_gates_and_noisy_nodes():
    net = plant().with_states("C0", ["new", *FW, "worn"]).with_states("Top", FW[::-1])
    net = net.with_states("Top", {"failed": "down"}).with_states("Alarm", ["loud", "yes", "no"])
    assert net["Alarm"].table.order == ("no", "yes", "loud")
    np.testing.assert_allclose(js.marginals(net)["Alarm"][1:], js.marginals(plant())["Alarm"])


@pytest.mark.parametrize(
    ("net", "name", "states", "fault"),
    [
        (shop(findings={"Size": "large"}), "Size", SIZES[:2], "finding Size='large'"),
        (shop([js.Constraint(["Size"], [1, 2, 3])]), "Size", [*SIZES, "x"], "Constraint.*weights"),
        (shop([js.at_least_one(["Size"], "large")]), "Size", {"large": "small"}, "count.*merged"),
        (shop([js.all_equal(["Sale", "Sold"])]), "Sale", {"no": "0"}, "all_equal"),
        (shop(), "Sold", ["yes"], "'Sold'.*Sale='no', Size='large'"),
        (voting(3, 2), "C1", ["works"], "k_of_n of 'Top'"),
        (voting(3, 2), "Top", [*FW, "x"], "table of 'Top'"),
    ],
)
def test_what_loses_its_meaning_is_named(net, name, states, fault):
    with pytest.raises(js.ModelError, match=fault):
        net.with_states(name, states)


def test_rows():
    where = {"Size": js.one_of(["small", "large"]), "Sale": "no"}
    net = shop().with_row("Sold", where, {"no": 0.75, "yes": 0.25})
    net = net.with_row("Sold", ["yes", "medium"], "yes")
    assert net["Sold"].table[..., 0].tolist() == [[0.9, 1, 0.3], [0.25, 0.2, 0.25]]
    assert net["Sold"].experience.tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(js.ModelError, match="each of its parents"):
        net.with_row("Sold", {"Sale": "no"}, [0.5, 0.5])
    with pytest.raises(js.ModelError, match="not a distribution"):
        net.with_row("Sale", None, [0.5, 0.6])


@pytest.mark.parametrize("net", [shop(), plant()])
def test_a_node_takes_its_table_back(net):
    for node in net.nodes:
        frame = pickle.loads(pickle.dumps(net.table(node.name)))
        copy = js.Node("Copy", node.states, node.parents[::-1], frame.iloc[::-1, ::-1])
        found = net.with_node(copy.replace(parents=node.parents))["Copy"].table
        np.testing.assert_allclose(found, oracle.dense_table(net, node), atol=1e-15)


def test_tables_are_readable():
    frame = shop().table("Sold")
    assert isinstance(frame, pd.DataFrame)
    assert frame.loc[("no", "medium"), "yes"] == 0.2
    frame.loc[("no", "medium")] = [3e-8, 1 - 3e-8]
    for text in (repr(frame), str(frame), frame._repr_html_()):
        assert all(word in text for word in ("Sold", "Sale", "medium", "3e-08", "0.99999997"))
    assert "<i>" not in js.Network([js.Node("<i>", ["<i>"], table=[1])]).table("<i>")._repr_html_()
    with pytest.raises(js.TooLarge, match="'Top'"):
        voting(40, 4).table("Top")


def test_rare_probabilities_are_printed():
    net = js.Network([js.Node("A", YN, table=[3e-8, 1 - 3e-8])])
    one, rows = js.marginals(net), js.marginals(net, {"A": [None, None]})
    for text in (repr(one), one._repr_html_(), str(rows), str(js.joint(net, "A"))):
        assert "3e-08" in text
        assert "0.99999997" in text


def test_merging_states_keeps_the_joint_of_a_family():
    rng = np.random.default_rng(0)
    net = js.Network(
        [
            js.Node("A", ["x", "y", "z"], table=[0.2, 0.3, 0.5]),
            js.Node("B", [0, 1, 2], ["A"], [[0.9, 0.1, 0], [0.2, 0.8, 0], [0.1, 0.1, 0.8]]),
            js.Node("C", [0, 1], ["A", "B"], rng.dirichlet([1, 1], (3, 3))),
        ]
    )
    before = js.joint(net, list("ABC")).values
    after = js.joint(net.with_states("A", {"y": "x"}), list("ABC")).values
    np.testing.assert_allclose(after, [before[0] + before[1], before[2]])


def test_a_gate_shows_which_parents_vote(caplog):
    parts = [js.Node(name, [1, 0], table=[0.1, 0.9]) for name in "ABCD"]
    net = js.Network([*parts, js.Node("G", [1, 0], list("ABC"), js.k_of_n(2, 1, negated=True))])
    net = net.without_node("A").with_arc("D", "G")
    shown = "k_of_n(2 of 2 parents and 1 unseen, 1 not counted, negated)"
    assert shown in str(net) and shown in caplog.text


def test_a_formula_that_returns_a_list_is_told_what_to_return():
    with pytest.raises(js.ModelError, match="label: probability"):
        js.Network([js.Node("A", [0, 1], table=js.formula(lambda: [0.1, 0.9]))])
