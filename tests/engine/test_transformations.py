"""Queries under `jit`, `vmap` and `grad`: their range in float32, batches, states and samples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.runtime import route
from jaxshield.engine.runtime.solver import forget
from tests import oracle
from tests.shielding.models import random_constrained, rare, star

YN = ["yes", "no"]
NET = oracle.random_network(11, nodes=6, zeros=0.3)
CODES = np.where(np.random.default_rng(0).random((12, 6)) < 0.5, -1, js.sample(NET, 12).codes)
CASES = js.Cases(NET.names, CODES)


def traced_marginals(net, name, as_argument, seen=()):
    """With the observed nodes in their first state, or else with one traced blank."""
    cases = js.Cases(list(seen) or [name], np.zeros(len(seen), int) if seen else [-1])
    if as_argument:
        return jax.jit(lambda net, cases: js.marginals(net, cases)[name])(net, cases)
    return jax.jit(lambda cases: js.marginals(net, cases)[name])(cases)


@pytest.mark.parametrize("form", ["closed over", "argument", "exported"])
def test_a_shield_beyond_float32_keeps_its_cause_fair(form):
    children = [js.Node(f"E{i}", YN, ["W"], [[0.9, 0.1], [0.01, 0.99]]) for i in range(45)]
    rule = js.at_most_one([child.name for child in children], "yes")
    net = js.Network([js.Node("W", YN, table=[0.5, 0.5]), *children], [rule])
    net = js.shield(net).network if form == "exported" else net
    np.testing.assert_allclose(traced_marginals(net, "W", form == "argument"), 0.5, rtol=1e-4)


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_prior_below_the_range_of_float32_still_counts(as_argument):
    signs = [js.Node(name, YN, ["A"], [[0.9, 0.1], [1e-30, 1]]) for name in "BC"]
    net = js.Network([js.Node("A", YN, table=[1e-40, 1]), *signs])
    found = traced_marginals(net, "A", as_argument, "BC")
    np.testing.assert_allclose(found, [1, 1e-20 / 0.81], rtol=1e-4)


def test_logits_of_any_size_keep_their_gradient(optimised):
    net = js.Network([js.Node("A", YN, table=[0.5, 0.5])])
    score = jax.value_and_grad(lambda x: js.log_evidence(js.from_logits(net, x), {"A": "no"}))
    for logit in -88.0, -300.0, -5000.0:
        value, gradient = jax.jit(score)({"A": jnp.array([0, logit])})
        assert value == pytest.approx(logit)
        np.testing.assert_allclose(gradient["A"], [-1, 1], rtol=1e-6)


def test_a_shield_on_extreme_logits():
    """Both effects are all but off, so at least one means exactly one, in proportion."""
    effects = [js.Node(name, YN, ["S"], [[0.5, 0.5]] * 2) for name in "AB"]
    net = js.Network(
        [js.Node("S", YN, table=[0.3, 0.7]), *effects], [js.at_least_one(["A", "B"], "yes")]
    )
    logits = {"A": jnp.array([[-120.0, 0], [0, 0]]), "B": jnp.array([[-121.0, 0], [0, 0]])}
    found = jax.jit(lambda x: js.marginals(js.from_logits(net, x)))(logits)
    expected = [0.3, 0.3 / (1 + np.exp(-1)) + 0.7 * 2 / 3]
    np.testing.assert_allclose([found["S", "yes"], found["A", "yes"]], expected, rtol=1e-4)


def test_second_derivatives_at_a_forced_node_of_a_wide_count_are_not_made_up():
    net = star(*rare(24), js.exactly_one)

    def score(chance):
        node = net["E3"].replace(table=[[chance, 1 - chance], list(net["E3"].table[1])])
        model = net.replace(nodes=[node if old.name == "E3" else old for old in net.nodes])
        return js.marginals(model, nodes="E0")["E0", "yes"]

    with jax.enable_x64(True):
        curvature = jax.jit(jax.grad(jax.grad(score)))
        expected = (score(0.501) - 2 * score(0.5) + score(0.499)) / 1e-6
        assert curvature(0.5) == pytest.approx(expected, rel=1e-4)
        assert np.isnan(curvature(1.0))


def test_packed_logits_are_the_dictionary_end_to_end():
    net = oracle.random_network(3, nodes=12, zeros=0.2)
    net = net.replace(constraints=[js.Constraint(["N11"], np.arange(len(net["N11"].states)) + 1)])
    cases, named = js.sample(net, 9), js.to_logits(net)
    packed = js.to_logits(net, packed=True)
    np.testing.assert_array_equal(packed, np.concatenate([*named.values()], axis=None))
    np.testing.assert_allclose(
        js.marginals(js.from_logits(net, packed)).packed, js.marginals(net).packed
    )
    slope = jax.jit(jax.grad(lambda x: js.log_evidence(js.from_logits(net, x), cases).sum()))
    by_name = slope(named)
    expected = np.concatenate([by_name[key] for key in named], axis=None)
    np.testing.assert_allclose(slope(packed), expected, atol=1e-5)
    with pytest.raises(js.ModelError, match="packed"):
        js.from_logits(net, packed[1:])


def test_a_network_from_traced_logits_is_a_whole_network():
    logits = jax.tree.map(lambda x: x / 2, js.to_logits(NET))
    made, expected = jax.jit(lambda x: js.from_logits(NET, x))(logits), js.from_logits(NET, logits)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), made, expected)


def test_vmap_over_rows_runs_as_one_table():
    mapped = jax.vmap(lambda case: js.marginals(NET, case).packed)
    program = str(jax.make_jaxpr(mapped)(CASES))
    assert "scan" not in program and "while" not in program
    np.testing.assert_allclose(mapped(CASES), js.marginals(NET, CASES).packed, atol=1e-6)


def test_vmap_over_parameters_and_gradients_by_row():
    sets = js.to_logits(NET, packed=True) * np.array([[0.5], [1.0], [2.0]])

    def score(logits, cases):
        return js.log_evidence(js.from_logits(NET, logits), cases).sum()

    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(score, (0, None)))(sets, CASES)
        np.testing.assert_allclose(found, [score(own, CASES) for own in sets])
        by_row = jax.jit(jax.vmap(jax.grad(score), (None, 0)))(sets[0], CASES)
        summed = jax.jit(jax.grad(lambda x: jax.vmap(score, (0, None))(x, CASES).sum()))(sets)
        np.testing.assert_allclose(by_row.sum(axis=0), summed[0], atol=1e-10)
        np.testing.assert_allclose(by_row[5], jax.grad(score)(sets[0], CASES[5]), atol=1e-10)


def test_the_memory_of_a_gradient_does_not_grow_with_rows_or_parameter_sets():
    def score(logits, cases):
        return js.log_evidence(js.from_logits(NET, logits), cases, memory_limit=1e5).sum()

    logits, rows = js.to_logits(NET, packed=True), 2000
    cases = js.Cases(NET.names, np.zeros((rows, 6), np.int8))
    program = jax.jit(jax.vmap(jax.grad(score), (0, None))).lower(np.tile(logits, (50, 1)), cases)
    # Beside the limit: a float for each row's result and for its cotangent.
    assert program.compile().memory_analysis().temp_size_in_bytes < 1e5 + 50 * rows * 8


def test_an_impossible_row_leaves_the_gradient_of_the_others_alone():
    net = js.Network(
        [js.Node("A", YN, table=[0.25, 0.75]), js.Node("B", YN, ["A"], [[1, 0], [1, 0]])]
    )
    cases = js.Cases(["A", "B"], np.array([[0, 0], [0, 1]]))

    def score(logits):
        logs = js.log_evidence(js.from_logits(net, logits), cases)
        return jnp.where(logs > -np.inf, logs, 0).sum()

    np.testing.assert_allclose(jax.grad(score)(js.to_logits(net))["A"], [0.75, -0.75], rtol=1e-6)


@pytest.fixture(params=["circuit", "too large for one"])
def size(request, monkeypatch):
    if request.param != "circuit":
        monkeypatch.setattr(route.costs, "BUILD_BYTES_A_TERM", 1e12)
    forget()
    yield
    forget()


@pytest.mark.parametrize("nodes", [None, ["N4", "N1"]])
def test_best_states_trace(size, nodes):
    net = random_constrained(3)
    rows = js.encode(net, oracle.random_rows(0, net, 20))
    found = jax.jit(lambda net, rows: js.most_probable(net, rows, nodes=nodes))(net, rows)
    expected = js.most_probable(net, rows, nodes=nodes, impossible="nan")
    np.testing.assert_array_equal(found.codes, expected.codes)
    np.testing.assert_allclose(found.log_probability, expected.log_probability, atol=1e-5)
    assert found.to_frame().equals(expected.to_frame())


def test_the_best_states_probability_has_its_gradient():
    def score(p):
        net = js.Network(
            [js.Node("A", YN, table=[p, 1 - p]), js.Node("B", YN, ["A"], [[0.9, 0.1], [0.4, 0.6]])]
        )
        return js.most_probable(net).log_probability

    np.testing.assert_allclose(
        jax.vmap(jax.grad(score))(np.array([0.8, 0.2])), [1.25, -1.25], rtol=1e-6
    )


def assert_drawn_from(net, codes, evidence):
    expected = oracle.posterior(net, evidence)[0]
    found = np.zeros_like(expected)
    np.add.at(found, tuple(np.asarray(codes).T), 1 / len(codes))
    assert not found[expected == 0].any()
    for pair in zip(net.names, net.names[1:] + net.names[:1], strict=True):
        share, exact = (oracle.project(net, table, pair) for table in (found, expected))
        assert (abs(share - exact) <= 5 * np.sqrt(exact * abs(1 - exact) / len(codes)) + 1e-9).all()


@pytest.mark.parametrize("kind", ["prior", "evidence", "constrained", "noisy", "markov"])
def test_samples_trace(kind):
    net, evidence = random_constrained(3) if kind == "constrained" else NET, {}
    if kind == "noisy":
        causes = [js.Node(name, YN, table=[0.4, 0.6]) for name in "AB"]
        net = js.Network([js.Node("E", YN, ["A", "B"], js.noisy_or([0.8, 0.3], 0.1)), *causes])
    elif kind == "markov":
        net = js.MarkovNetwork(dict.fromkeys("AB", YN), [(["A", "B"], [[1, 2], [5, 0]])])
    elif kind != "prior":
        evidence = {"N2": js.most_probable(net).states["N2"]}
    drawn = jax.jit(lambda net, key: js.sample(net, 6000, evidence, seed=key))(
        net, jax.random.key(1)
    )
    assert drawn.names == net.names
    assert_drawn_from(net, drawn.codes, evidence)


def test_traced_samples_follow_their_rows_and_keys(size):
    draw = jax.jit(jax.vmap(lambda key: js.sample(NET, 2, CASES[:3], seed=key).codes))
    keys = jax.random.split(jax.random.PRNGKey(0), 150)
    codes, given = draw(keys), CODES[:3].repeat(2, axis=0)
    assert ((codes == given) | (given < 0)).all() and (draw(keys) == codes).all()
    assert_drawn_from(NET, codes[:, :2].reshape(-1, 6), CASES_AS_DICTS[0])


CASES_AS_DICTS = [
    {name: f"s{code}" for name, code in zip(NET.names, row, strict=True) if code >= 0}
    for row in CODES
]


def test_a_key_seeds_a_plain_call():
    first, same, other = (js.sample(NET, 50, seed=jax.random.key(n)).codes for n in (1, 1, 2))
    assert isinstance(first, np.ndarray) and (first == same).all() and (first != other).any()
    with pytest.raises(js.OptionError, match="one JAX key"):
        js.sample(NET, 5, seed=jax.random.split(jax.random.key(0), 3))


def test_a_derivative_that_cannot_keep_the_memory_limit_is_refused():
    def posterior(logits):
        return js.marginals(js.from_logits(NET, logits), nodes="N5", memory_limit=300).packed[0]

    with pytest.raises(js.TooLarge, match="memory_limit"):
        jax.grad(posterior)(js.to_logits(NET))


def test_a_tiny_marginal_of_an_improbable_row_keeps_its_logarithm():
    signs = [js.Node(f"X{i}", [0, 1], ["Y"], [[0.005, 0.995], [0.001, 0.999]]) for i in range(110)]
    net = js.Network([js.Node("Y", [0, 1], table=[0.5, 0.5]), *signs])
    case = dict.fromkeys(net.names[1:], 0)

    def loss(logits):
        return -jnp.log(js.marginals(js.from_logits(net, {"Y": logits}), case, nodes="Y")["Y", 1])

    with jax.enable_x64(True):
        value, gradient = jax.value_and_grad(loss)(np.zeros(2))
    np.testing.assert_allclose([value, *gradient], [110 * np.log(5), 1, -1])


def test_a_masked_logit_is_harmless(size):
    sign = js.Node("B", YN, ["A"], [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])
    net = js.Network([js.Node("A", range(3), table=[1 / 3] * 3), sign])
    score = jax.value_and_grad(
        lambda x: js.log_evidence(js.from_logits(net, {"A": x}), {"B": "yes"})
    )
    for low in -800.0, -1e9:
        value, gradient = score(jnp.array([low, 0, 0]))
        np.testing.assert_allclose([value, *gradient], [np.log(0.4), 0, -0.25, 0.25], atol=1e-6)


def test_float32_weights_of_any_range(optimised):
    net = js.Network([js.Node("A", YN, table=[1, 1e-60])])
    score = jax.jit(lambda weights: js.log_evidence(net, {"A": js.Likelihood(weights)}))
    for weights in [2e-22, 3e17], [1e-40, 1], [1e-37, 100]:
        expected = np.log(weights[0] + 1e-60 * weights[1])
        assert score(np.float32(weights)) == pytest.approx(expected, rel=1e-5)


def test_what_cannot_run_is_refused_before_the_program_starts():
    def score(cases, **options):
        return js.log_evidence(NET, cases, **options)

    with pytest.raises(js.TooLarge):
        jax.jit(lambda cases: score(cases, memory_limit=40))(CASES)
    with pytest.raises(js.OptionError, match="one platform"):
        jax.export.export(jax.jit(score), platforms=["cpu", "cuda"])(CASES)
    assert jax.export.export(jax.jit(score), platforms=["cuda"])(CASES).platforms == ("cuda",)
