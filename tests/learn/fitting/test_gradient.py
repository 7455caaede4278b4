from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

import jaxshield as js
from jaxshield.engine.options import DEFAULTS
from jaxshield.learn.fitting import losses
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.losses import Likelihood, SquaredError
from jaxshield.learn.fitting.optimisers import lbfgs
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.lowering import gradients
from tests import oracle
from tests.learn.fitting.models import (
    YN,
    bare,
    course,
    distance,
    draw,
    everything,
    log_likelihood,
    mixed_model,
    posteriors,
    without,
)


def brute_loss(net, cases, loss, targets):
    inputs = without(cases, *targets)
    if loss != "squared":
        return (log_likelihood(net, inputs) if targets else 0) - log_likelihood(net, cases)
    total = 0.0
    for row, (table, _) in zip(cases.codes, posteriors(net, inputs), strict=True):
        for name in targets:
            posterior, code = oracle.project(net, table, [name]), row[cases.names.index(name)]
            total += (code >= 0) * ((posterior - np.eye(len(posterior))[code]) ** 2).sum()
    return total


@pytest.mark.parametrize(
    ("loss", "targets", "findings", "traced"),
    [
        ("likelihood", [], {}, False),
        ("likelihood", [], {"F": "yes"}, False),
        ("conditional", ["A", "D"], {}, False),
        ("squared", ["A", "D"], {}, False),
        ("likelihood", [], {}, True),
    ],
)
def test_losses_and_gradients_match_enumeration(loss, targets, findings, traced, monkeypatch):
    if traced:
        monkeypatch.setattr(losses, "differentiable", partial(gradients.differentiable, widest=0))
    net = mixed_model().replace(findings=findings)
    cases, parameters = draw(net, 25, blanks=0.3), Parameters(net)
    rows, values = Data.read(net.variables, cases, None, ()).weighted, parameters.given
    kind = SquaredError if loss == "squared" else Likelihood
    eager = kind(parameters, values, rows, DEFAULTS, net.variables.select(targets))
    assert isinstance(eager.derive, gradients.ByTracing) == traced
    slope = eager(values, rows)
    assert slope.value == pytest.approx(brute_loss(net, cases, loss, targets), rel=1e-10)
    assert eager.of_network(net, rows) == pytest.approx(slope.value)
    for seed in range(3):
        noise = np.random.default_rng(seed).normal(size=len(values))
        move = 1e-5 * values * (noise - parameters.sums(values * noise))
        ends = [
            brute_loss(parameters.network(values + m), cases, loss, targets) for m in (move, -move)
        ]
        assert slope.gradient @ move == pytest.approx((ends[0] - ends[1]) / 2, rel=1e-6)


@pytest.mark.parametrize("rule", [js.at_least_one, js.exactly_one])
def test_a_constrained_model_is_recovered_where_counting_is_biased(rule):
    truth = course(rule)
    cases = js.sample(truth, 50_000, seed=1)
    result = js.fit(bare(truth), cases)
    counted = js.fit(bare(truth).replace(constraints=[]), cases).network
    assert (result.method, result.converged) == ("gradient", True)
    assert distance(result.network, truth) < 0.01
    assert distance(counted.replace(constraints=truth.constraints), truth) > 0.04
    assert result.log_likelihood >= js.log_evidence(truth, cases).sum()
    assert (np.diff(result.history) >= -1e-9).all()
    assert result.history[-1] == pytest.approx(result.log_likelihood)


def test_exact_frequencies_give_back_a_model_with_every_feature():
    truth = mixed_model()
    cases, weights = everything(truth)
    start = js.from_logits(truth, jax.tree.map(np.zeros_like, js.to_logits(truth)))
    result = js.fit(start, cases, weights=weights)
    assert result.converged and distance(result.network, truth) < 1e-4
    assert result.network["B"].table[1, 0] == 0


def test_blanks_and_a_hidden_cause_above_a_constraint():
    nodes = [js.Node("H", YN, table=[0.3, 0.7])]
    nodes += [js.Node(f"T{i}", YN, ["H"], [[0.7, 0.3], [0.1, 0.9]]) for i in range(4)]
    truth = js.Network(nodes, [js.at_least_one(["T0", "T1", "T2"], "yes")])
    cases = without(draw(truth, 2000, blanks=0.2), "H")
    result = js.fit(bare(truth), cases, restarts=3)
    assert result.log_likelihood >= js.log_evidence(truth, cases).sum()
    assert result.log_likelihood == pytest.approx(log_likelihood(result.network, cases))


def test_the_weights_of_a_soft_constraint_are_learned():
    nodes = [js.Node("A", YN, table=[0.3, 0.7]), js.Node("B", YN, table=[0.6, 0.4])]
    truth = js.Network(nodes, [js.Constraint(["A", "B"], [[1, 0.25], [0.5, 0.1]])])
    cases, weights = everything(truth)
    start = truth.replace(constraints=[js.Constraint(["A", "B"], np.ones((2, 2)))])
    fitted = js.fit(start, cases, weights=weights, frozen=["A", "B"]).network
    assert_allclose(fitted.constraints[0].table, truth.constraints[0].table, rtol=1e-5)
    for option in {"frozen": start.constraints}, {"learn_weights": False}:
        kept = js.fit(start, cases, weights=weights, **option).network
        assert (kept.constraints[0].table == 1).all()


def test_a_constraint_that_only_forbids_stays_as_it_is():
    nodes = [js.Node("A", YN), js.Node("B", YN)]
    net = js.Network(nodes, [js.Constraint(["A", "B"], [[1, 1], [1, 0]])])
    result = js.fit(net, js.Cases(["A", "B"], [[0, 0], [0, 1], [1, 0]]), weights=[1, 2, 3])
    assert result.network.constraints[0].table.tolist() == [[1, 1], [1, 0]]
    assert_allclose(oracle.posterior(result.network)[0], np.array([[1, 2], [3, 0]]) / 6, atol=1e-6)


def test_rows_that_break_a_constraint_are_reported():
    rows = [{"TA": "yes"}, dict.fromkeys(["TA", "TB", "TC"], "no"), {"TB": "no", "IA": "no"}]
    with pytest.raises(js.ImpossibleEvidence, match=r"break a constraint.*TA=no") as caught:
        js.fit(course(), rows)
    assert caught.value.rows == (1,)
    result = js.fit(course(), rows, impossible="drop", pseudocount=1)
    assert result.dropped == (1,) and "1 impossible rows" in repr(result)


def test_rows_selected_by_a_finding_do_not_bias_the_fit():
    chosen = js.Node("Chosen", YN, ["A"], [[0.9, 0.1], [0.1, 0.9]])
    net = js.Network([js.Node("A", YN), chosen], findings={"Chosen": "yes"})
    result = js.fit(net, js.Cases(["A"], [[0], [1]]), weights=[18, 8], frozen="Chosen")
    assert_allclose(result.network["A"].table, [0.2, 0.8], atol=1e-7)


def test_a_network_made_by_shield_is_refused():
    with pytest.raises(js.ModelError, match="source network"):
        js.fit(js.shield(course()).network, draw(course(), 5))


@pytest.mark.parametrize("loss", ["conditional", "squared"])
def test_naive_bayes_trained_on_its_target_is_logistic_regression(loss):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, (300, 3))
    x[:, 2] = np.where(rng.random(300) < 0.8, x[:, 1], x[:, 2])
    y = (rng.random(300) < 1 / (1 + np.exp(0.8 - x @ [1.5, -1, 0.7]))).astype(int)

    def logistic(w):
        error = abs(y - 1 / (1 + np.exp(-w[0] - x @ w[1:])))
        return (2 * error**2).sum() if loss == "squared" else -np.log1p(-error).sum()

    net = js.Network([js.Node("Y", [0, 1]), *(js.Node(n, [0, 1], ["Y"]) for n in "ABC")])
    cases = js.Cases(net.names, np.column_stack([y, x]))
    result = js.fit(net, cases, loss=loss, targets="Y")
    assert result.converged
    assert -result.history[-1] == pytest.approx(minimize(logistic, np.zeros(4)).fun, abs=1e-5)
    assert result.log_likelihood == pytest.approx(js.log_evidence(result.network, cases).sum())


@pytest.mark.parametrize(
    ("options", "slack"),
    [
        ({"optimizer": optax.adam(0.1)}, 1e-4),
        ({"optimizer": optax.lbfgs()}, 1e-4),
        ({"batch_size": 128, "max_iterations": 30}, 0.3),
        ({"batch_size": 128, "max_iterations": 30, "optimizer": optax.sgd(0.3)}, 1.5),
    ],
)
def test_optax_optimisers_reach_what_em_does(options, slack):
    net = oracle.random_network(2, nodes=4)
    cases = draw(net, 600, blanks=0.2)
    best = js.fit(net, cases, pseudocount=1).history[-1]
    result = js.fit(net, cases, pseudocount=1, **options)
    assert best - slack < result.history.max() <= best + 1e-6
    assert result.history[0] < best - 3


@pytest.mark.parametrize("method", ["em", "gradient"])
def test_single_precision_converges(method):
    net = oracle.random_network(1)
    cases, options = draw(net, 2000, blanks=0.2), {"pseudocount": 1, "method": method}
    result = js.fit(net, cases, dtype="float32", **options)
    assert result.converged
    assert result.history[-1] == pytest.approx(js.fit(net, cases, **options).history[-1], abs=0.02)


def test_mini_batches_through_a_constraint():
    truth = course()
    result = js.fit(bare(truth), draw(truth, 4000), batch_size=500, max_iterations=25)
    assert distance(result.network, truth) < 0.05


def test_a_loss_of_the_network_alone():
    def loss(net):
        return 1e-3 * (js.marginals(net)["TA", "yes"] - 0.6) ** 2

    result = js.fit(course(), None, loss=loss, frozen=["IA", "IB", "IC"])
    assert result.converged and result.unseen == {}
    assert oracle.marginals(result.network)["TA"][0] == pytest.approx(0.6, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"batch_size": 50, "max_iterations": 40}])
def test_a_loss_of_weighted_rows(options):
    net = oracle.random_network(2, nodes=4)
    cases, weights = draw(net, 200, blanks=0.2), np.linspace(0.5, 1.5, 200)

    def loss(net, cases, weights):
        return -js.log_evidence(net, cases) @ weights

    best = js.fit(net, cases, weights=weights, pseudocount=1).history[-1]
    result = js.fit(net, cases, weights=weights, pseudocount=1, loss=loss, **options)
    assert result.history.max() == pytest.approx(best, abs=0.3 if options else 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda net: net["IA"].table}, "one number"),
        ({"loss": lambda net: jnp.log(0 * net["IA"].table[0])}, "not finite"),
        ({"loss": lambda net: 0.0, "batch_size": 2}, "takes the batch"),
        ({"loss": lambda net, cases: 0.0, "weights": np.ones(5)}, "takes them"),
    ],
)
def test_faults_in_a_loss_are_named(options, message):
    with pytest.raises(js.JaxShieldError, match=message):
        js.fit(course(), draw(course(), 5), **options)


def test_the_search_steps_back_from_a_loss_that_is_not_finite():
    def loss(net):
        chance = net["A"].table[0]
        return -10 * chance - jnp.log(0.6 - chance)

    result = js.fit(js.Network([js.Node("A", YN, table=[0.3, 0.7])]), None, loss=loss)
    assert result.converged and result.network["A"].table[0] == pytest.approx(0.5, abs=1e-4)


def test_none_stands_for_no_prior_knowledge():
    nothing = dict.fromkeys(["frozen", "tied", "targets", "pseudocount"])
    result = js.fit(js.Network([js.Node("A", YN)]), js.Cases(["A"], [[0], [1], [1]]), **nothing)
    assert_allclose(result.network["A"].table, [1 / 3, 2 / 3])


def test_a_loss_that_has_levelled_off_has_converged(monkeypatch):
    monkeypatch.setattr(lbfgs.Objective, "gain", lambda *_: 1.0)
    monkeypatch.setattr(lbfgs, "_LEVEL", 3)
    net = oracle.random_network(1)
    cases = draw(net, 300, blanks=0.3)
    assert js.fit(net, cases, method="gradient", pseudocount=1).converged
    assert not js.fit(net, cases, method="gradient", pseudocount=1, max_iterations=3).converged


def test_two_counts_on_the_same_nodes_are_fitted_as_one_rule():
    """Together they say exactly one, so the likelihood is that of a biased coin."""
    nodes = [js.Node(name, [0, 1], table=[0.5, 0.5]) for name in "AB"]
    net = js.Network(nodes, [js.at_least_one(["A", "B"], 1), js.at_most_one(["A", "B"], 1)])
    result = js.fit(net, [{"A": 1, "B": 0}] * 3 + [{"A": 0, "B": 1}])
    assert js.marginals(result.network)["A", 1] == pytest.approx(0.75, abs=1e-4)
