import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxshield as js
from tests.learn.fitting.models import YN, bare, course, distance, everything, mixed_model


def test_logits_are_finite_and_give_the_network_back():
    net = mixed_model()
    logits = js.to_logits(net)
    assert set(logits) == {*net.names, "constraint 0"}
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(logits))
    for new, old in zip(*map(jax.tree.leaves, (js.from_logits(net, logits), net)), strict=True):
        assert_allclose(new, old, rtol=1e-14)


def test_zeros_and_tables_left_out_stay():
    net = mixed_model()
    moved = js.from_logits(net, {"B": [[0, 0], [900, -900], [-900, 900]]})
    assert moved["B"].table.tolist() == [[0.5, 0.5], [0, 1], [0, 1]]
    assert np.array_equal(moved["C"].table, net["C"].table)


def test_a_node_without_a_table_starts_uniform():
    net = bare(course())
    assert_allclose(js.from_logits(net, js.to_logits(net))["TA"].table, 0.5)


@pytest.mark.parametrize(
    ("logits", "message"),
    [
        ({"IA": [0, 0, 0]}, "shapes"),
        ({"Z": [0]}, "no node"),
        ([0], "takes"),
        ({"IA": [0, np.nan]}, "NaN"),
    ],
)
def test_bad_logits_are_named(logits, message):
    with pytest.raises(js.ModelError, match=message):
        js.from_logits(course(), logits)


def test_a_loop_of_ones_own_in_single_precision():
    truth, optimizer = course(), optax.adam(0.1)
    net, (cases, shares) = bare(truth), everything(truth, 1.0)

    @jax.jit
    def step(logits, state):
        grads = jax.grad(lambda x: -js.log_evidence(js.from_logits(net, x), cases) @ shares)(logits)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(logits, updates), state

    logits = js.to_logits(net)
    state = optimizer.init(logits)
    for _ in range(200):
        logits, state = step(logits, state)
    assert distance(js.from_logits(net, logits), truth) < 0.01


def wide_model():
    """Each effect node has its own parent, and is on so seldom that the shield matters."""
    rng, nodes = np.random.default_rng(0), []
    for i, (on, off) in enumerate(rng.uniform([0.04, 0.005], [0.1, 0.02], (24, 2))):
        nodes += [js.Node(f"I{i}", YN, table=[0.3, 0.7])]
        nodes += [
            js.Node(f"T{i}", YN, [f"I{i}"], [[on, 1 - on], [off * (i > 0), 1 - off * (i > 0)]])
        ]
    return js.Network(nodes, [js.at_least_one([f"T{i}" for i in range(24)], "yes")])


@pytest.mark.parametrize(
    ("net", "asked", "evidence"),
    [(mixed_model(), "A", {"F": "yes"}), (wide_model(), "I1", {"T0": "yes", "T2": "no"})],
    ids=["anti-factors", "wide"],
)
def test_first_and_second_derivatives_match_finite_differences(net, asked, evidence):
    def answers(logits):
        found = js.marginals(js.from_logits(net, logits), evidence, nodes=[asked])
        return found.log_evidence, found[asked][0]

    logits, rng, step = js.to_logits(net, packed=True), np.random.default_rng(0), 1e-3
    move = rng.normal(size=logits.shape)

    def along(t):
        return answers(logits + t * move)

    f = np.array([along(k * step) for k in (-2, -1, 0, 1, 2)])
    with jax.enable_x64(True):
        slopes = jax.jacrev(lambda t: jnp.stack(along(t)))
        first, second = map(np.array, jax.jit(lambda t: jax.jvp(slopes, [t], [1.0]))(0.0))
    assert_allclose(first, [1, -8, 0, 8, -1] @ f / (12 * step), rtol=1e-6)
    assert_allclose(second, [-1, 16, -30, 16, -1] @ f / (12 * step**2), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("net", "evidence"),
    [(mixed_model(), {"F": "yes"}), (wide_model(), {"T0": "yes"})],
    ids=["anti-factors", "wide"],
)
def test_gradients_by_the_tables_are_finite_at_zeros(net, evidence):
    with jax.enable_x64(True):
        gradient = ravel_pytree(jax.jit(jax.grad(lambda n: js.log_evidence(n, evidence)))(net))[0]
        assert np.isfinite(gradient).all() and np.any(gradient)
