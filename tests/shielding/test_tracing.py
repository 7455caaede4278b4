"""Shields under `jit`, `vmap` and `grad`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield as js
from tests import oracle
from tests.compiling import jit
from tests.shielding.models import (
    YES_NO,
    between,
    effects,
    instructors,
    random_constrained,
    rare,
    star,
)

RULES = [js.at_least_one, js.at_most_one, js.exactly_one]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def assert_slope(score, net, seed=0):
    """The traced value and gradient match ordinary calls, along a direction that keeps zeros."""
    rng = np.random.default_rng(seed)
    rates = jax.tree.map(lambda table: rng.normal(size=table.shape), net)
    step = jax.tree.map(lambda x, rate: x * (rate - (x * rate).sum(-1, keepdims=True)), net, rates)
    value, gradient = jit(jax.value_and_grad(score))(net)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, step)))
    up, down = (score(jax.tree.map(lambda x, d, h=h: x + h * d, net, step)) for h in (1e-5, -1e-5))
    assert value == pytest.approx(score(net), abs=1e-10)
    assert slope == pytest.approx((up - down) / 2e-5, abs=1e-7)


def test_gradients_flow_through_anti_factors():
    net = random_constrained(3)
    case = dict(list(js.most_probable(net).states.items())[::3])
    assert_slope(lambda model: js.log_evidence(model, case), net)


def test_gradients_reach_the_weights_of_a_soft_constraint():
    def score(weights):
        rule = js.Constraint(["T_A", "T_B"], weights)
        return js.marginals(instructors().replace(constraints=[rule]))["T_A", "yes"]

    weights, step = np.array([[3.0, 0.5], [0.0, 2.0]]), 1e-7 * np.eye(4).reshape(4, 2, 2)
    expected = [(score(weights + d) - score(weights)) / 1e-7 for d in step]
    np.testing.assert_allclose(jit(jax.grad(score))(weights).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_gradients_flow_through_wide_shields_with_zeros_and_ones(rule):
    priors, chances = rare(24)
    chances[3, 0], chances[5, 1] = 1, 0
    net = star(priors, chances, rule)
    assert_slope(lambda model: js.log_evidence(model, {"E0": "yes", "S2": "no"}), net)


def with_chance(net, name, chance):
    """The network with another chance of "yes" for a node whose parent is "yes"."""
    other = net[name].table[1]
    node = js.Node(name, YES_NO, net[name].parents, [[chance, 1 - chance], list(other)])
    return net.replace(nodes=[node if old.name == name else old for old in net.nodes])


@pytest.mark.parametrize("rule", RULES)
def test_derivatives_of_wide_shields_hold_at_the_ends(rule):
    net = star(*rare(24), rule)

    def score(chance):
        return js.marginals(with_chance(net, "E3", chance), nodes="E0")["E0", "yes"]

    slope = jit(jax.grad(score))
    for end, step in (0.0, 1e-5), (1.0, -1e-5):
        expected = (4 * score(end + step) - 3 * score(end) - score(end + 2 * step)) / (2 * step)
        assert slope(end) == pytest.approx(expected, abs=1e-7)


def test_second_derivatives():
    def score(chance):
        return js.log_evidence(with_chance(instructors(), "T_A", chance), {"T_B": "yes"})

    expected = (score(0.2001) - 2 * score(0.2) + score(0.1999)) / 1e-8
    assert jit(jax.hessian(score))(0.2) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("n", [2, 24])
def test_an_unshieldable_zero_gives_nan(n):
    net = star([0.5] * n, [[0.3, 0]] * n, js.at_least_one)

    def score(values):
        last = js.Node("E0", YES_NO, ["S0"], jnp.stack([values[:2], 1 - values[:2]], axis=1))
        root = js.Node("S0", YES_NO, [], [values[2], 1 - values[2]])
        model = net.replace(nodes=[root, last, *net.nodes[2:]])
        return js.marginals(model, nodes="S1")["S1", "yes"]

    found = jit(jax.vmap(score))(np.array([[0.3, 0.1, 0.5], [0.3, 0, 0.5], [0.3, 0, 1]]))
    np.testing.assert_allclose(found, [0.5, np.nan, 0.5])


def test_a_shield_outside_its_range_gives_nan():
    priors, chances = rare(24)
    score = jit(lambda model: js.log_evidence(model, {"E0": "yes"}))
    assert np.isfinite(score(star(priors, chances * 1e-9, js.at_least_one)))
    assert np.isnan(score(star(priors, chances * 1e-20, js.at_least_one)))


def test_observed_shield_nodes_under_tracing():
    n = 30
    net, names = star(*rare(n), between(2, 4)), [f"S{i}" for i in range(n)] + effects(2)
    codes = np.random.default_rng(0).integers(2, size=(4, n + 2))
    assert_slope(lambda model: js.log_evidence(model, js.Cases(names, codes)).sum(), net)
    expected = js.log_evidence(net, js.Cases(names, codes))
    codes[0, 0], expected[0] = -1, np.nan
    found = jit(lambda x: js.log_evidence(net, js.Cases(names, x)))(codes)
    np.testing.assert_allclose(found, expected)


def test_single_precision_follows_the_caller():
    net, wide = instructors(), star(*rare(24), js.exactly_one)
    with jax.enable_x64(False):
        small, large = jit(lambda *nets: [js.marginals(x).packed for x in nets])(net, wide)
    assert small.dtype == large.dtype == np.float32
    np.testing.assert_allclose(small, np.concatenate([*oracle.marginals(net).values()]), 1e-5)
    np.testing.assert_allclose(large, js.marginals(wide).packed, 1e-4)
