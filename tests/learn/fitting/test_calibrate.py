import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import rel_entr

import jaxshield as js
from tests import oracle
from tests.learn.fitting.models import YN, bare, course

PAIR = js.Network(
    [js.Node("A", YN, table=[0.3, 0.7]), js.Node("B", YN, ["A"], [[0.8, 0.2], [0.1, 0.9]])]
)


def test_the_move_is_the_least_that_meets_the_target():
    old = np.array([0.3, 0.8, 0.1])
    best = minimize(
        lambda p: (rel_entr(p, old) + rel_entr(1 - p, 1 - old)).sum(),
        old,
        bounds=[(1e-6, 1 - 1e-6)] * 3,
        constraints={"type": "eq", "fun": lambda p: p[0] * p[1] + (1 - p[0]) * p[2] - 0.6},
        tol=1e-14,
    )
    result = js.calibrate(PAIR, {"B": [0.6, 0.4]})
    assert result.converged and result.distance == pytest.approx(best.fun, abs=1e-7)
    assert_allclose([result.network["A"].table[0], *result.network["B"].table[:, 0]], best.x, 1e-5)


@pytest.mark.parametrize("frozen", [[], ["IA", "IB", "IC"]])
def test_targets_are_met_through_a_constraint(frozen):
    net = course()
    result = js.calibrate(net, {"TA": {"yes": 0.25}, "TB": [0.7, 0.3]}, frozen=frozen)
    reached = oracle.marginals(result.network)
    assert result.converged and result.unmet == {}
    assert_allclose([reached["TA"][0], reached["TB"][0]], [0.25, 0.7], atol=1e-8)
    assert all(np.array_equal(result.network[name].table, net[name].table) for name in frozen)


@pytest.mark.parametrize("seed", range(4))
def test_the_marginals_of_another_network_are_met(seed):
    other = oracle.random_network(seed, zeros=0.2).replace(findings={"N6": "s0"} if seed else {})
    rng, logits = np.random.default_rng(seed), js.to_logits(other)
    net = js.from_logits(other, {k: v + rng.normal(size=v.shape) for k, v in logits.items()})
    wanted = oracle.marginals(other)
    result = js.calibrate(net, wanted)
    assert result.converged
    for name, reached in oracle.marginals(result.network).items():
        assert_allclose(reached, wanted[name], atol=1e-8)
        assert np.array_equal(result.network[name].table > 0, net[name].table > 0)


@pytest.mark.parametrize("chance", [0, 1e-6, 1])
def test_extreme_targets(chance):
    result = js.calibrate(PAIR, {"B": {"yes": chance}})
    assert result.converged
    assert oracle.marginals(result.network)["B"][0] == pytest.approx(chance, abs=1e-8)


def test_one_state_of_several_leaves_the_others_in_proportion():
    net = js.Network(
        [js.Node("A", ["a", "b", "c"], table=[0.2, 0.2, 0.6]), js.Node("Z", YN, [], [0.1, 0.9])]
    )
    moved = js.calibrate(net, {"A": {"a": 0.6}}).network
    assert_allclose(moved["A"].table, [0.6, 0.1, 0.3], atol=1e-6)
    assert_allclose(moved["Z"].table, [0.1, 0.9], atol=1e-12)


def test_targets_that_hold_move_nothing():
    result = js.calibrate(PAIR, {"B": [0.31, 0.69]})
    assert result.network is PAIR and result.distance == 0


def test_targets_that_cannot_be_met_are_reported(caplog):
    # Someone must teach, so the three chances sum to at least 1.
    result = js.calibrate(course(), {name: {"yes": 0.2} for name in ("TA", "TB", "TC")})
    assert not result.converged and "did not meet the targets of 'TA', 'TB', 'TC'" in caplog.text
    assert result.unmet["TA"]["yes"] == pytest.approx((0.2, 1 / 3), abs=1e-3)
    assert "NOT met" in repr(pickle.loads(pickle.dumps(result)))
    held = js.calibrate(PAIR, {"B": [0.9, 0.1]}, frozen="B")
    assert held.unmet["B"]["yes"] == pytest.approx((0.9, 0.8), abs=1e-4)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({}, "Give the targets"),
        ({"Z": [1, 0]}, "no node"),
        ({"A": [0.5, 0.2]}, "not a distribution"),
        ({"A": [0.5, 0.2, 0.3]}, "each of 2 states"),
        ({"A": 0.25}, "one probability for each state"),
        ({"A": {"maybe": 0.5}}, "does not have"),
        ({"A": {"yes": 25}}, "sums to 25"),
        ({"A": {"yes": 0.5, "no": 0.2}}, "not a distribution"),
    ],
)
def test_bad_targets_are_named(targets, message):
    with pytest.raises(js.JaxShieldError, match=message):
        js.calibrate(PAIR, targets)


def test_tables_are_needed():
    with pytest.raises(js.ModelError, match="no table"):
        js.calibrate(bare(PAIR), {"A": [0.5, 0.5]})


def test_the_likelihood_is_that_of_the_targets_as_frequencies():
    result = js.calibrate(PAIR, {"B": [0.6, 0.4]})
    assert result.log_likelihood == pytest.approx(0.6 * np.log(0.6) + 0.4 * np.log(0.4))
