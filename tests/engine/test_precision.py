"""float32, and masses far below the smallest float, eagerly and under transformations."""

import jax
import numpy as np
import pytest

import jaxshield as js
from tests import oracle


def tug_of_war(each):
    """A cause with `each` findings for its first state and as many against."""
    tables = [[[0.9, 0.1], [0.1, 0.9]]] * each + [[[0.1, 0.9], [0.9, 0.1]]] * each
    signs = [js.Node(f"S{i}", [1, 0], ["C"], table) for i, table in enumerate(tables)]
    net = js.Network([js.Node("C", ["a", "b"], table=[0.7, 0.3]), *signs])
    codes = np.zeros((9, 2 * each), int)
    codes[1:, 1:] = -1
    return net, js.Cases([sign.name for sign in signs], codes)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
@pytest.mark.parametrize(
    ("each", "dtype", "error"), [(60, "float32", 1e-6), (400, "float64", 1e-11)]
)
def test_only_rows_that_underflow_are_redone(backend, each, dtype, error):
    net, cases = tug_of_war(each)
    found = js.marginals(net, cases, nodes="C", backend=backend, dtype=dtype)
    assert found["C"].dtype == dtype
    np.testing.assert_allclose(found["C", "a"], [0.7] + [0.63 / 0.66] * 8, rtol=error)
    np.testing.assert_allclose(found.log_evidence[0], each * np.log(0.09), rtol=error)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_float32_is_close(backend):
    net = oracle.random_network(7, nodes=30, zeros=0.2)
    cases = js.Cases(net.names[:8], js.sample(net, 50).codes[:, :8])
    narrow = js.marginals(net, cases, dtype="float32", backend=backend)
    np.testing.assert_allclose(narrow.packed, js.marginals(net, cases).packed, atol=2e-6)


def test_traced_float32_does_not_underflow():
    net, cases = tug_of_war(100)
    log_mass, slopes = jax.jit(jax.value_and_grad(lambda n: js.log_evidence(n, cases)[0]))(net)
    assert log_mass.dtype == np.float32
    np.testing.assert_allclose(log_mass, 100 * np.log(0.09), rtol=1e-6)
    np.testing.assert_allclose(slopes["S0"].table, [[0.7 / 9, -0.7], [2.7, -0.3]], rtol=1e-4)


def test_transformations_nest_over_blocks_of_rows():
    net = oracle.random_network(210, nodes=4)
    cases = js.encode(net, oracle.random_rows(0, net, 30))

    def loss(power, **options):
        moved = jax.tree.map(lambda table: table**power, net)
        return js.log_evidence(moved, cases, **options).sum()

    def enumerated(power):
        moved = jax.tree.map(lambda t: t**power / (t**power).sum(axis=-1, keepdims=True), net)
        return sum(oracle.posterior(moved, row)[1] for row in oracle.random_rows(0, net, 30))

    powers, step = np.array([0.5, 1.5]), 1e-3
    expected = [
        (enumerated(p + step) - 2 * enumerated(p) + enumerated(p - step)) / step**2 for p in powers
    ]
    with jax.enable_x64(True):
        curvature = jax.vmap(jax.grad(jax.grad(lambda power: loss(power, memory_limit=1e5))))
        np.testing.assert_allclose(jax.jit(curvature)(powers), expected, rtol=1e-5)
