import copy
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshield as js

INF = float("inf")


def clinic(experience=(3, 5), details="note"):
    bands = js.Bands([90, 110, 120, 180])
    ill = js.Node("Ill", ["yes", "no"], table=[0.2, 0.8], values=[1, 0], details=details)
    table = [[0.1, 0.3, 0.6], [0.5, 0.4, 0.1]]
    pressure = js.Node("BP", bands, ["Ill"], table, experience=experience)
    return js.Network([ill, pressure], details=details)


def test_labels_and_values():
    assert clinic()["BP"].states == ("90 to 110", "110 to 120", "120 to 180")
    assert clinic()["BP"].values == (100, 115, 150)
    assert js.Bands([-INF, 0.5, INF]).labels == ("< 0.5", ">= 0.5")
    assert js.Node("A", js.Bands([0, 1, INF])).values is None
    assert js.Node("A", [1, "2.5"]).values == (1, 2.5)
    assert js.Node("A", ["x", "y"], values={"y": 2, "x": 7}).values == (7, 2)


@pytest.mark.parametrize(
    ("bands", "codes"),
    [
        (js.Bands([0, 1, 2]), [-2, 0, 0, 1, 1, -2, -1]),
        (js.Bands([0, 1, 2], closed="right"), [-2, 0, 0, 0, 1, -2, -1]),
        (js.Bands([-INF, 1, INF]), [0, 0, 0, 1, 1, 1, -1]),
        (js.Bands([2, 1, 0], strict=False), [-2, 1, 1, 0, 0, -2, -1]),
        (js.Bands([0, 0, 1, 1, 2], strict=False), [-2, 0, 1, 2, 3, -2, -1]),
    ],
)
def test_codes(bands, codes):
    numbers = np.array([-1, 0, 0.5, 1, 2, INF, np.nan])
    assert bands.codes(numbers).tolist() == codes
    assert jax.jit(bands.codes)(numbers).tolist() == codes


def test_a_narrow_float_lies_on_its_edge():
    assert js.Bands([0, 0.7, 1]).codes(np.float32([0.7])).tolist() == [1]


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, jax.numpy.asarray])
def test_narrow_edges_keep_their_digits(kind):
    assert js.Bands(kind(np.float32([0, 0.1, 0.7]))).edges == (0, 0.1, 0.7)


@given(
    st.lists(st.floats(allow_nan=False, allow_subnormal=False), min_size=2, unique=True).map(
        sorted
    ),
    st.sampled_from(["left", "right"]),
    st.lists(st.floats(allow_nan=False)),
)
def test_a_number_lies_between_the_edges_of_its_band(edges, closed, numbers):
    bands = js.Bands(edges, closed=closed)
    assert eval(repr(bands), {"Bands": js.Bands, "inf": INF}).edges == tuple(edges)
    for number, code in zip(numbers + edges, bands.codes(numbers + edges), strict=True):
        if not edges[0] <= number <= edges[-1]:
            assert code == -2
            continue
        assert edges[code] <= number <= edges[code + 1]
        open_edge = edges[code + (closed == "left")]
        assert number != open_edge or number in (edges[0], edges[-1])


@pytest.mark.parametrize(
    "edges", [[1], [0, 2, 1], [2, 1], [0, 0, 1], [0, np.nan], [0, None], "01", 3]
)
def test_bad_edges(edges):
    with pytest.raises(js.ModelError, match="edges"):
        js.Bands(edges)


@pytest.mark.parametrize(
    "change",
    [
        lambda net: js.Network(net.nodes, details=net.details),
        lambda net: net.replace(nodes=[node.replace(title="t") for node in net.nodes]),
        lambda net: jax.tree.map(np.array, net).checked(),
        lambda net: pickle.loads(pickle.dumps(net)),
        lambda net: net.replace(nodes=pickle.loads(pickle.dumps(net.nodes))),
        copy.deepcopy,
    ],
)
def test_everything_survives(change):
    net = change(clinic())
    assert net["BP"].bands == js.Bands([90, 110, 120, 180])
    assert net["BP"].experience.tolist() == [3, 5]
    assert not net["BP"].experience.flags.writeable
    assert (net["Ill"].values, net["Ill"].details, net.details) == ((1, 0), "note", "note")


def test_experience_and_values_follow_reordered_states():
    net = clinic()
    net = net.replace(nodes=[net["Ill"].replace(states=["no", "yes"]), net["BP"]])
    assert net["Ill"].values == (0, 1)
    assert net["BP"].experience.tolist() == [5, 3]
    assert net["BP"].replace(parents=(), table=[1, 0, 0]).experience is None
    assert net["BP"].replace(states=["a", "b", "c"]).bands.edges == (90, 110, 120, 180)


def test_jit_never_returns_what_another_network_holds():
    traces = []
    same = jax.jit(lambda net: traces.append(net["BP"].experience) or net)
    fitted = js.fit(clinic(), {"Ill": ["yes"], "BP": [100]}).network
    assert fitted.structure.fitted_zeros
    for net in fitted, clinic(), clinic(7), clinic(7, "other"):
        result = same(net)
        assert (result.details, result["Ill"].details) == (net.details, net.details)
        assert result["BP"].experience is None and not result.structure.fitted_zeros
        restored = jax.tree.map(lambda _, new: new, net, result)
        assert restored["BP"].experience.tolist() == net["BP"].experience.tolist()
    assert traces == [None, None]  # Only the other details made it compile again.
    assert not hasattr(jax.jit(lambda x: x)(js.sensitivity(clinic(), "Ill", "yes")), "source")


def test_experience_leaves_the_tree_as_it_is():
    assert jax.tree.structure(clinic()) == jax.tree.structure(clinic(None))
    assert clinic(7)["BP"].experience.tolist() == [7, 7]
    with pytest.raises(js.ModelError, match="experience of 'BP'"):
        clinic([1, 2, 3])


def test_states_are_equal_only_if_their_numbers_and_labels_are():
    def variables(edges, labels=(0, 1), closed="left", values=None):
        return js.Network([js.Node("X", js.Bands(edges, labels, closed), values=values)]).variables

    usual = variables([0, 1, 2])
    assert usual == variables([-0.0, 1.0, 2]) and hash(usual) == hash(variables([-0.0, 1, 2]))
    assert usual != variables([0, np.nextafter(1, 2), 2])
    assert usual != variables([0, 1, 2], closed="right")
    assert usual != variables([0, 1, 2], values=[0, 1])
    assert js.Bands([0, 1, 2], [0, 1]) != js.Bands([0, 1, 2], [False, True])
