"""Long sequences, wide steps and faint states, against closed forms."""

import jax
import numpy as np
import pytest

import jaxshield as js
from tests.dynamic.models import YN
from tests.sequences.models import hmm


def test_a_million_steps_in_float32():
    signs = np.array([[0.7, 0.3], [0.1, 0.9]])
    net = hmm(np.full((2, 2), 0.5), signs, [0.5, 0.5])  # The steps are independent.
    codes = np.random.default_rng(0).integers(2, size=1_000_000)
    found = js.marginals(net, js.Sequences(["Sign"], codes[:, None]), dtype="float32")
    assert found["State"].dtype == np.float32
    assert abs(found["State"] - (signs / signs.sum(axis=0)).T[codes]).max() < 1e-6
    assert found.log_evidence == pytest.approx(np.log(signs.mean(axis=0))[codes].sum(), rel=1e-6)


def test_a_state_that_falls_out_of_range_comes_back():
    net = hmm(np.eye(2), [[1 - 1e-9, 1e-9], [1e-9, 1 - 1e-9]], [0.25, 0.75])
    data = js.Sequences(["Sign"], np.repeat([0, 1], 50)[:, None])
    expected = 50 * np.log(1e-9 * (1 - 1e-9))
    for dtype, error in ("float64", 1e-9), ("float32", 1e-5):
        found = js.marginals(net, data, dtype=dtype)
        assert abs(found["State"] - [0.25, 0.75]).max() < error
        assert found.log_evidence == pytest.approx(expected, rel=error)
    half = js.marginals(net, data[:, :50], filtered=True)
    assert half["State"][0, -1].tolist() == [1, 0]
    rest = js.marginals(net, data[:, 50:], filtered=True, after=half)
    assert rest["State"][0, -1] == pytest.approx([0.25, 0.75])
    assert js.most_probable(net, data).codes[:, 0].all()
    assert jax.jit(js.log_evidence)(net, data) == pytest.approx(expected, rel=1e-5)


def test_a_step_with_very_many_sensors():
    names = [f"Sensor{n}" for n in range(600)]
    sensors = [js.Node(name, YN, ["On"], [[0.99, 0.01], [0.01, 0.99]]) for name in names]
    on = js.Node("On", YN, [js.previous("On")], np.eye(2))
    net = js.DynamicNetwork([on, *sensors], [js.Node("On", YN, table=[0.5, 0.5])])
    codes = np.repeat([[0], [1]], len(names), axis=1)
    codes[1, 0] = -1
    found = js.marginals(net, js.Sequences(names, codes))
    assert found["On", "yes"] == pytest.approx([0.99, 0.99])
    assert found["Sensor0", "yes"] == pytest.approx([1, 0.99**2 + 0.01**2])
    assert found.log_evidence == pytest.approx(599 * np.log(0.0099) + np.log(0.5))
