"""Every kernel, forced under a transformation, against the derivatives of the joint table."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.runtime.solver import Solver, forget
from tests import oracle
from tests.compiling import QUICK, QUICKEST

KERNELS = ["serial", "serial, redone", "tiled", "tiled, redone", "dense", "numpy"]
ROWS = 11


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    """Four lanes make three blocks, of which two overlap. "redone" takes most rows to underflow."""
    name, route = request.param.split(",")[0], Solver.route

    def forced(solver, call, machine):
        found = route(solver, call, machine)
        if call.derivatives is None:
            return found
        precision = Precision("float64", wide=name == "dense")
        return found._replace(setup=found.setup._replace(kernel=name, lanes=4, precision=precision))

    monkeypatch.setattr(Solver, "route", forced)
    if "redone" in request.param:
        monkeypatch.setattr(Precision, "floor", lambda self, _: -np.inf if self.wide else -2.0)
    forget()
    with jax.enable_x64(True):
        yield request.param
    forget()


class Problem:
    """A network with zeros, a column without blanks, one with, and two kinds of likelihood."""

    def __init__(self, seed, rows=ROWS):
        rng = np.random.default_rng(seed)
        self.net = net = oracle.random_network(seed, nodes=6, zeros=0.3)
        self.codes = np.array(js.sample(net, rows, seed=seed).codes[:, :2])
        self.codes[rng.random(rows) < 0.5, 1] = -1
        sizes = net.variables.sizes
        self.soft = rng.random((rows, sizes[2])) + 0.1, rng.normal(size=(rows, sizes[3]))
        self.weights = rng.normal(size=rows), rng.normal(size=(rows, sizes[4]))
        self.rng = rng

    def model(self, tables, as_logits):
        if as_logits:
            return js.from_logits(self.net, dict(zip(self.net.names, tables, strict=True)))
        return jax.tree.unflatten(jax.tree.structure(self.net), tables)

    def start(self, as_logits):
        logits = js.to_logits(self.net)
        return [logits[name] for name in self.net.names] if as_logits else list(self.net.tables)

    def queried(self, tables, soft, as_logits, posterior):
        names = self.net.names
        likelihoods = {names[2]: js.Likelihood(soft[0]), names[3]: js.Likelihood(log=soft[1])}
        cases, model = (
            js.Cases(names[:2], self.codes, likelihoods=likelihoods),
            self.model(tables, as_logits),
        )
        if not posterior:
            return js.log_evidence(model, cases) @ self.weights[0]
        found = js.marginals(model, cases, nodes=names[4])
        return found.log_evidence @ self.weights[0] + (found.packed * self.weights[1]).sum()

    def enumerated(self, tables, soft, as_logits, posterior):
        net, operands = self.net, []
        for node, (table, own) in enumerate(zip(tables, net.tables, strict=True)):
            table = jnp.exp(table) * (own > 0) if as_logits else table
            operands += [table / table.sum(-1, keepdims=True), [*net.structure.parents[node], node]]
        for node, codes in enumerate(self.codes.T[..., None]):
            operands += [
                1.0 * ((codes == np.arange(net.variables.sizes[node])) | (codes < 0)),
                [9, node],
            ]
        joint = jnp.einsum(*operands, soft[0], [9, 2], jnp.exp(soft[1]), [9, 3], [9, 4])
        mass = joint.sum(axis=1)
        total = jnp.log(mass) @ self.weights[0]
        return total + (joint / mass[:, None] * self.weights[1]).sum() if posterior else total

    def check(self, transform, as_logits, posterior, kernel, quick=True):
        """`transform` takes a function, a point and a direction."""
        soft = kernel != "numpy"  # NumPy gives the gradient of the mass by the tables alone.
        point = (self.start(as_logits), self.soft) if soft else (self.start(as_logits),)
        direction = jax.tree.map(lambda x: self.rng.normal(size=x.shape), point)

        def of(score, options):
            def at(point):
                return score(point[0], point[1] if soft else self.soft, as_logits, posterior)

            whole = jax.jit(lambda point: transform(at, point, direction), compiler_options=options)
            return jax.tree.leaves(whole(point))

        options = QUICKEST if "tiled" in kernel else QUICK
        queried = of(self.queried, options if quick else None)
        for found, expected in zip(queried, of(self.enumerated, QUICKEST), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-9)


def gradient(function, point, _):
    return jax.value_and_grad(function)(point)


def forward_over_reverse(function, point, direction):
    return jax.jvp(jax.grad(function), (point,), (direction,))


def reverse_over_forward(function, point, direction):
    return jax.value_and_grad(lambda x: jax.jvp(function, (x,), (direction,))[1])(point)


def reverse_over_reverse(function, point, direction):
    def slope(x):
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(function)(x), direction)))

    return jax.grad(slope)(point)


@pytest.mark.parametrize(
    ("kernel", "as_logits"),
    [*zip(KERNELS, [True, False, False, True, True, True], strict=True), ("numpy", False)],
    indirect=["kernel"],
)
def test_values_and_gradients(kernel, as_logits):
    problem = Problem(KERNELS.index(kernel) + 10 * as_logits)
    problem.check(gradient, as_logits, posterior=kernel != "numpy", kernel=kernel)


def test_gradients_on_full_vectors_under_the_compiler_options_of_users(optimised):
    """Nothing is forced: 150 rows are two overlapping blocks of the widest loops."""
    with jax.enable_x64(True):
        Problem(40, rows=150).check(gradient, True, posterior=True, kernel="serial", quick=False)


@pytest.mark.parametrize("kernel", KERNELS[:-1], indirect=True)
def test_second_derivatives(kernel):
    seed = KERNELS.index(kernel)
    Problem(20 + seed).check(forward_over_reverse, seed % 2, posterior=seed < 4, kernel=kernel)


@pytest.mark.parametrize("kernel", ["serial"], indirect=True)
@pytest.mark.parametrize("transform", [reverse_over_forward, reverse_over_reverse])
def test_the_other_orders_of_two_derivatives(kernel, transform):
    Problem(30).check(transform, as_logits=True, posterior=True, kernel=kernel)


def test_a_third_derivative(optimised):
    def log_evidence(p):
        nodes = [
            js.Node("A", [0, 1], table=[p, 1 - p]),
            js.Node("B", [0, 1], ["A"], [[p, 1 - p], [0, 1]]),
        ]
        return js.log_evidence(js.Network(nodes), {"B": 1})

    def third(function):
        return jax.jit(jax.grad(jax.jacfwd(jax.grad(function))))(0.3)

    np.testing.assert_allclose(third(log_evidence), third(lambda p: jnp.log(1 - p * p)), rtol=1e-4)
