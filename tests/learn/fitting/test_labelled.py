"""Pseudo-counts, targets and logits that carry labels are read by them."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from tests.learn.fitting.models import YN

NET = js.Network(
    [
        js.Node("Rain", YN, table=[0.5, 0.5]),
        js.Node("Road", ["dry", "damp", "wet"], ["Rain"], [[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]),
    ]
)
ROW = [{"Rain": "yes", "Road": "dry"}]
PAST = pd.DataFrame({"Rain": ["no", "no", "no", "yes"], "Road": ["wet", "wet", "dry", "wet"]})


def road(pseudocount):
    return js.fit(NET, ROW, pseudocount={"Road": pseudocount}).network["Road"].table


def test_pseudocounts_for_each_state():
    for counts in PAST["Road"].value_counts(), {"wet": 3, "dry": 1}:
        np.testing.assert_allclose(road(counts), [[0.4, 0, 0.6], [0.25, 0, 0.75]])


def test_pseudocounts_for_each_entry():
    for counts in (
        PAST.value_counts(),
        PAST[["Road", "Rain"]].value_counts(),
        pd.crosstab(PAST["Rain"], PAST["Road"]),
        pd.crosstab(PAST["Road"], PAST["Rain"]),
        {"no": {"wet": 2, "dry": 1}, "yes": [0, 0, 1]},
    ):
        np.testing.assert_allclose(road(counts), [[0.5, 0, 0.5], [1 / 3, 0, 2 / 3]])


def test_a_series_for_the_whole_network():
    by_name = js.fit(NET, ROW, pseudocount=pd.Series({"Road": 0, "Rain": 1})).network
    np.testing.assert_allclose(by_name["Rain"].table, [2 / 3, 1 / 3])
    alone = js.Network(NET.nodes[:1])
    by_state = js.fit(alone, [{"Rain": "yes"}], pseudocount=PAST["Rain"].value_counts()).network
    np.testing.assert_allclose(by_state["Rain"].table, [0.4, 0.6])


def test_unknown_labels_are_refused():
    with pytest.raises(js.OptionError, match="'icy'"):
        road(pd.Series({"icy": 1}))
    with pytest.raises(js.ModelError, match="'icy'"):
        js.calibrate(NET, {"Road": pd.Series({"icy": 0.5})})
    with pytest.raises(js.ModelError, match="no entry"):
        js.from_logits(NET, {"Rain": pd.Series({"no": 0.0})})


def test_targets():
    targets = {"Rain": PAST["Rain"].value_counts(normalize=True), "Road": pd.Series({"wet": 0.4})}
    found = js.marginals(js.calibrate(NET, targets).network)
    assert (found["Rain", "yes"], found["Road", "wet"]) == pytest.approx((0.25, 0.4))


def test_logits():
    frame = pd.DataFrame(NET["Road"].table, YN, NET["Road"].states).iloc[::-1, ::-1]
    made = js.from_logits(
        NET, {"Rain": np.log(pd.Series({"no": 3, "yes": 1})), "Road": np.log(frame)}
    )
    np.testing.assert_allclose(made["Rain"].table, [0.25, 0.75])
    np.testing.assert_allclose(made["Road"].table, NET["Road"].table)
    traced = jax.jit(lambda x: js.from_logits(NET, {"Rain": {"no": x, "yes": 0.0}})["Rain"].table)
    np.testing.assert_allclose(traced(np.log(3)), [0.25, 0.75], rtol=1e-6)


def test_logits_of_noisy_tables_and_weights():
    nodes = [NET["Rain"], js.Node("Slip", YN, ["Rain"], js.noisy_or([0.5], 0.5))]
    net = js.Network(nodes, [js.Constraint(["Slip"], [1, 2])])
    odds = np.log(pd.Series({"no": 3, "yes": 1}))
    made = js.from_logits(net, {"Slip": [np.zeros((2, 2)), odds], "constraint 0": odds})
    np.testing.assert_allclose(made["Slip"].table.leak, [0.25, 0.75])
    np.testing.assert_allclose(made.constraints[0].table, [1, 3])
