"""Tables, likelihoods and factors that carry labels give what the arrays in order give."""

import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxshield as js

YN, SKY = ["yes", "no"], ["sun", "cloud", "rain"]
WET = np.array([[[0.1, 0.9], [0.2, 0.8]], [[0.3, 0.7], [0.4, 0.6]], [[0.95, 0.05], [0.6, 0.4]]])
ROOTS = [js.Node("Sky", SKY, table=[0.5, 0.3, 0.2]), js.Node("Hose", YN, table=[0.1, 0.9])]
LINKS = [[[1, 0, 0], [0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [[0.2, 0.5, 0.3], [1, 0, 0]]]
LEVELS = ["dry", "damp", "wet"]


def garden(table, states=YN):
    return js.Network([*ROOTS, js.Node("Wet", states, ["Sky", "Hose"], table)])


def whole(net):
    """The joint distribution by label, whatever the order of the states."""
    return js.joint(net, ["Sky", "Hose", "Wet"]).to_frame().iloc[0].to_dict()


def series(values, **axes):
    index = pd.MultiIndex.from_product(axes.values(), names=list(axes))
    return pd.Series(np.ravel(values), index).sort_index()


def test_a_prior_is_read_by_its_labels():
    for table in pd.Series({"no": 0.75, "yes": 0.25}), {"NO": 0.75, "yes": 0.25}:
        assert js.Node("A", YN, table=table).table.tolist() == [0.25, 0.75]
    assert js.Node("A", YN, table=pl.Series([0.25, 0.75])).table.tolist() == [0.25, 0.75]
    assert js.Node("A", YN, table={"no": 1}).table.tolist() == [0, 1]
    with pytest.raises(js.ModelError, match="by position"):
        js.Node("A", YN, table=pd.Series([0.25, 0.75]))


def test_a_crosstab_is_the_table_that_counting_gives():
    cases = js.sample(garden(WET), 2000)
    frame = cases.to_frame().astype(str)
    table = pd.crosstab([frame.Hose, frame.Sky], frame.Wet, normalize="index")
    counted = js.fit(garden(None), cases).network["Wet"].table
    np.testing.assert_allclose(garden(table)["Wet"].table, counted)
    with pytest.raises(js.ModelError, match="no entry for Sky='sun'"):
        garden(table.drop("sun", level="Sky"))
    with pytest.raises(js.ModelError, match="'hail', which 'Sky' does not have"):
        garden(table.rename({"sun": "hail"}))


def test_a_dictionary_can_be_differentiated():
    def chance(p):
        child = js.Node("B", YN, ["Hose"], {"no": [0.5, 0.5], "yes": {"no": 1 - p, "yes": p}})
        return js.marginals(js.Network([ROOTS[1], child]))["B", "yes"]

    assert jax.jit(jax.grad(chance))(0.3) == pytest.approx(0.1)


def test_noisy_tables_are_read_by_their_labels():
    on = {"Sky": "rain"}
    named = js.noisy_or(pd.Series({"Hose": 0.6, "Sky": 0.9}), 0.1, on=on)
    assert whole(garden(named)) == pytest.approx(whole(garden(js.noisy_or([0.9, 0.6], 0.1, on=on))))
    links = {
        "Hose": {"no": {"dry": 1}, "yes": LINKS[1][0]},
        "Sky": pd.DataFrame(LINKS[0], SKY, LEVELS).iloc[::-1, ::-1],
    }
    found = garden(js.noisy_max(links, {"wet": 0.2, "dry": 0.8}), LEVELS)
    assert whole(found) == pytest.approx(whole(garden(js.noisy_max(LINKS, [0.8, 0, 0.2]), LEVELS)))
    with pytest.raises(js.ModelError, match="'Tap'"):
        garden(js.noisy_or({"Sky": 0.9, "Tap": 0.6}, on=on))


TABLES = [
    (WET, YN),
    (series(WET, Sky=SKY, Hose=YN, Wet=YN), YN),
    (js.noisy_or([0.9, 0.6], 0.1, on={"Sky": "rain"}), YN),
    (js.noisy_max(LINKS), LEVELS),
    (js.noisy_max(LINKS, [0.8, 0.2, 0], order=["damp", "dry", "wet"]), LEVELS),
]


@pytest.mark.parametrize(("table", "states"), TABLES)
def test_another_order_of_parents_or_states_is_the_same_model(table, states):
    net, turned = garden(table, states), [*states[1:], states[0]]
    for node in js.Node("Wet", states, ["Sky", "Hose"], table), net["Wet"]:
        changed = node.replace(parents=["Hose", "Sky"]).replace(states=turned)
        changed = pickle.loads(pickle.dumps(changed))
        assert whole(js.Network([*ROOTS, changed])) == pytest.approx(whole(net))


@pytest.mark.parametrize(("table", "states"), TABLES)
def test_children_follow_a_parent_whose_states_are_reordered(table, states):
    net = garden(table, states)
    sky = net["Sky"].replace(states=["rain", "sun", "cloud"])
    assert whole(net.replace(nodes=[sky, *net.nodes[1:]])) == pytest.approx(whole(net))


def test_new_labels_take_the_places_of_the_old():
    assert ROOTS[1].replace(states=["on", "off"]).table.tolist() == [0.1, 0.9]
    noisy = garden(js.noisy_max(LINKS), LEVELS)
    renamed = js.Network([*ROOTS, noisy["Wet"].replace(states=[0, 1, 2])])
    np.testing.assert_allclose(js.marginals(renamed)["Wet"], js.marginals(noisy)["Wet"])
    with pytest.raises(js.ModelError, match="moves and renames"):
        ROOTS[1].replace(states=["no", "maybe"])


def test_constraints_and_factors_are_read_by_their_labels():
    weights = np.arange(1.0, 7).reshape(3, 2)
    frame = series(weights, Sky=SKY, Hose=YN).unstack("Sky")
    rules = [js.Constraint(["Sky", "Hose"], table) for table in (weights, frame)]
    plain, labelled = (garden(WET).replace(constraints=[rule]) for rule in rules)
    assert whole(labelled) == pytest.approx(whole(plain))
    nodes = [ROOTS[0], ROOTS[1].replace(states=YN[::-1])]
    np.testing.assert_array_equal(
        js.Network(nodes, plain.constraints).constraints[0].table, weights[:, ::-1]
    )
    markov = js.MarkovNetwork({"Sky": SKY, "Hose": YN}, [(["Sky", "Hose"], frame)])
    np.testing.assert_array_equal(markov.factors[0][1], weights)


def test_likelihoods_are_read_by_their_labels():
    net = js.Network([js.Node(name, YN, table=[0.5, 0.5]) for name in "AB"])
    for weights in pd.Series({"no": 1, "yes": 3}), {"no": 1, "yes": 3}:
        evidence = {"A": js.Likelihood(weights)}
        assert js.marginals(net, evidence)["A", "yes"] == pytest.approx(0.75)
        assert jax.jit(lambda e: js.marginals(net, e)["A", "yes"])(evidence) == pytest.approx(0.75)
    columns = {"no": [1, 4], "yes": [3, 1]}
    frame = pd.DataFrame(columns, ["p", "q"])
    for weights in frame, columns, pl.DataFrame(columns), frame.to_dict("records"):
        found = js.marginals(net, {"A": js.Likelihood(weights)})
        assert found["A", "yes"] == pytest.approx([0.75, 0.2])
    both = js.marginals(net, {"A": js.Likelihood(frame), "B": js.Likelihood(frame[::-1])})
    assert both.to_frame()["B", "yes"].to_dict() == pytest.approx({"p": 0.75, "q": 0.2})
    with pytest.raises(js.EvidenceError, match="no entry for A='no'"):
        js.marginals(net, {"A": js.Likelihood({"yes": 1})})


@pytest.mark.parametrize(
    "row",
    [
        [0.333] * 3,
        [0.33] * 3,
        [0.167] * 6,
        [0.988, 0.0123],
        np.float32([0.333] * 3),
        np.float32([0.1, 0.2, 0.7]),
        np.float16([0.1, 0.2, 0.7]),
        jax.nn.softmax(np.linspace(0, 9, 900, dtype=np.float32)),
    ],
)
def test_a_rounded_row_is_normalised(row):
    assert js.Node("A", range(len(row)), table=row).table.sum() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("row", [[0.02, 0.9891], [0.5, 0.495], [0.3333, 0.3333, 0.333], [0.3] * 3])
def test_a_mistyped_row_is_refused(row):
    with pytest.raises(js.ModelError, match=r"row \[1\] .* rounding"):
        js.Node("A", range(len(row)), ["B"], [np.eye(len(row))[0], row])


def test_every_rounding_of_a_distribution_loads():
    rows = np.random.default_rng(0).dirichlet([0.4] * 5, 500)
    for form in "{:.3f}", "{:.4f}", "{:.3g}", "{:.6g}":
        js.Node("A", range(5), ["B"], [[float(form.format(p)) for p in row] for row in rows])


def test_a_table_without_labels_over_a_reordered_node_is_refused():
    coin, other = js.Node("Coin", YN, table=[0.2, 0.8]), js.Node("Other", YN, table=[0.5, 0.5])
    turned, rows = coin.replace(states=YN[::-1]), [[0.9, 0.1], [0.3, 0.7]]
    child = js.Node("Lamp", YN, ["Coin"], rows)
    for node in turned, turned.replace(title="A coin"), turned.replace(states=["off", "on"]):
        with pytest.raises(js.ModelError, match="either order"):
            js.Network([node, child])
    with pytest.raises(js.ModelError, match="either order"):
        js.Network([turned, other], [js.Constraint(["Coin", "Other"], [[1, 0], [1, 1]])])
    for nodes, wanted in [
        ([turned, js.Network([coin, child])["Lamp"]], 0.9),
        ([turned, child.replace(table=dict(zip(YN, rows, strict=True)))], 0.9),
        ([turned, child.replace(table=js.noisy_or([0.9]))], 0.9),
        ([turned.replace(states=YN), child], 0.9),
        ([js.Node("Coin", turned.states, table=turned.table), child], 0.3),
    ]:
        found = js.marginals(js.Network(nodes), {"Coin": "yes"})["Lamp", "yes"]
        assert found == pytest.approx(wanted)
