"""Labels, going on from an earlier call, and refusals."""

import pickle

import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from tests.dynamic.models import chain
from tests.sequences.models import hmm

KEYS = {"sequence": "pump", "time": "day"}
LOG = pd.DataFrame(
    {
        "pump": ["b", "a", "a", "b", "c", "a", "c"],
        "day": [1, 1, 2, 2, 4, 6, 5],
        "Sign": ["hum", "quiet", "rattle", None, "rattle", "rattle", "quiet"],
    },
    index=list("tuvwxyz"),
)


def test_frames_carry_the_index_of_the_input():
    net = chain()
    found = js.marginals(net, LOG, **KEYS)
    assert found.index.tolist() == ["a", "b", "c"]
    assert found.to_frame().index.equals(LOG.index)
    assert found.to_frame().loc["y", ("State", "worn")] == found["State", "worn"][0, 5]
    assert repr(found) == "SequenceMarginals(nodes: 2, sequences: 3, steps: 6)"
    assert "worn" in str(found)
    best = js.most_probable(net, LOG, **KEYS)
    assert best.to_frame().loc["y", "State"] == best.states["State"][0, 5] == "worn"
    ahead = js.forecast(net, LOG, 2, **KEYS).to_frame()
    assert ahead.index.tolist()[:3] == [("a", 1), ("a", 2), ("b", 1)]


def test_filtering_goes_on_by_label_and_time():
    net = chain()
    whole = js.marginals(net, LOG, filtered=True, **KEYS)
    state = js.marginals(net, LOG[:4], filtered=True, **KEYS).state
    # Pump a has a gap, b has no news, and c is new.
    rest = js.marginals(
        net, LOG[4:], filtered=True, after=pickle.loads(pickle.dumps(state)), **KEYS
    )
    pd.testing.assert_frame_equal(rest.to_frame(), whole.to_frame()[4:])
    np.testing.assert_allclose(rest.state.log_evidence, whole.log_evidence)
    np.testing.assert_allclose(
        js.forecast(net, None, 2, after=rest)["State"], js.forecast(net, LOG, 2, **KEYS)["State"]
    )
    with pytest.raises(js.EvidenceError, match="Pass only the rows that came since"):
        js.marginals(net, LOG, filtered=True, after=state, **KEYS)
    with pytest.raises(js.OptionError, match="filtered=True"):
        js.log_evidence(net, LOG, after=js.marginals(net, LOG, **KEYS), **KEYS)


def test_filtering_can_begin_with_an_empty_table():
    net = chain()
    nothing = js.marginals(net, LOG[:0], filtered=True, **KEYS)
    found = js.marginals(net, LOG, filtered=True, after=nothing, **KEYS)
    whole = js.marginals(net, LOG, filtered=True, **KEYS)
    pd.testing.assert_frame_equal(found.to_frame(), whole.to_frame())
    assert found.state.steps.tolist() == whole.state.steps.tolist()
    assert found.state.times.tolist() == [6, 2, 5]


def test_an_impossible_sequence_is_named_with_its_step():
    net = hmm(np.eye(2), np.eye(2), [0.5, 0.5])
    data = js.Sequences(["Sign"], [[[0], [0], [0]], [[0], [-1], [1]]], index=["x", "y"])
    with pytest.raises(js.ImpossibleEvidence, match=r"'y' becomes impossible at step 2.*Sign=1"):
        js.marginals(net, data)
    assert js.log_evidence(net, data).tolist() == [pytest.approx(np.log(0.5)), -np.inf]
    assert np.isnan(js.marginals(net, data, impossible="nan").packed[1]).all()
    filtered = js.marginals(net, data, filtered=True, impossible="nan")["State", 0]
    np.testing.assert_array_equal(filtered, [[1, 1, 1], [1, 1, np.nan]])
    assert (js.most_probable(net, data, impossible="nan").codes[1] == -1).all()


@pytest.mark.parametrize(
    "query",
    [
        lambda net, data: js.joint(net, ["State"]),
        lambda net, data: js.do(net, {"State": "worn"}),
        lambda net, data: js.shield(net),
        lambda net, data: js.marginals(net, data, method="loopy"),
        lambda net, data: js.most_probable(net, data, nodes="Sign"),
    ],
)
def test_other_queries_point_to_unroll(query):
    with pytest.raises(js.JaxShieldError, match="unroll"):
        query(chain(), js.Sequences(["Sign"], [[[0], [-1]]]))


def test_a_count_of_steps_may_be_a_whole_float():
    net = chain()
    assert js.forecast(net, None, 2.0) == js.forecast(net, None, 2)
    assert js.sample(net, 3, steps=1e1).steps == 10
    assert net.unroll(2.0).names == net.unroll(2).names


def test_no_sequences_and_no_steps():
    net = chain()
    for shape in (0, 3), (2, 0):
        data = js.Sequences(["Sign"], np.zeros((*shape, 1), int))
        assert js.marginals(net, data)["State"].shape == (*shape, 2)
        assert js.log_evidence(net, data).tolist() == [0] * shape[0]
    assert js.marginals(net, LOG, nodes=[], **KEYS).to_frame().shape == (len(LOG), 0)
    assert js.sample(net, 0, steps=2).codes.shape == (0, 2, 2)
