"""Fitting a fit: its zeros and its tiny entries must be as free as any other."""

import copy
import math
import pickle

import jax
import numpy as np
import optax
import pytest

import jaxshield as js
from tests.learn.fitting.models import YN

OPTIMISERS = {
    "em": {},
    "lbfgs": {"method": "gradient"},
    "adam": {"optimizer": optax.adam(0.1), "tolerance": 1e-4},
    "batches": {"batch_size": 50},
}


def signs(yes, total=100):
    return [{"B": "yes"}] * yes + [{"B": "no"}] * (total - yes)


def hidden_cause(chance):
    cause = js.Node("A", YN, table=[chance, 1 - chance])
    return js.Network([cause, js.Node("B", YN, ["A"], [[0.8, 0.2], [0.3, 0.7]])])


def best(yes, total=100):
    return yes * math.log(yes / total) + (total - yes) * math.log(1 - yes / total)


@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_a_refit_leaves_the_boundary(optimiser):
    options = {"frozen": ["B"], **OPTIMISERS[optimiser]}
    first = js.fit(hidden_cause(0.5), signs(10), frozen=["B"]).network
    assert first["A"].table[0] < 1e-6
    for start in first, hidden_cause(1e-9), hidden_cause(1e-200):
        result = js.fit(start, signs(70), **options)
        assert result.converged
        assert result.log_likelihood == pytest.approx(
            best(70), abs=0.05 if options.get("batch_size") else 1e-3
        )
        assert result.network["A"].table[0] == pytest.approx(0.8, abs=0.03)


def test_a_fit_without_iterations_does_not_claim_convergence():
    result = js.fit(hidden_cause(1e-30), signs(70), frozen=["B"], max_iterations=0)
    assert not result.converged and result.network["A"].table[0] == pytest.approx(1e-30)


def test_a_boundary_that_is_best_is_converged():
    result = js.fit(hidden_cause(1e-30), signs(10), frozen=["B"])
    assert result.converged and result.network["A"].table[0] < 1e-20


@pytest.mark.parametrize("method", ["em", "gradient"])
def test_a_slight_pull_is_followed(method):
    result = js.fit(hidden_cause(1e-40), signs(301, 1000), frozen=["B"], method=method)
    assert result.log_likelihood == pytest.approx(best(301, 1000), abs=1e-3)


def test_other_losses_leave_the_boundary():
    def loss(net):
        return (js.marginals(net)["B", "yes"] - 0.7) ** 2

    result = js.fit(hidden_cause(1e-30), None, loss=loss, frozen=["B"])
    assert result.converged and result.network["A"].table[0] == pytest.approx(0.8, abs=1e-3)


@pytest.mark.parametrize("method", ["em", "gradient"])
@pytest.mark.parametrize("before", [0, 100])
def test_noisy_links_leave_the_boundary(method, before, tmp_path):
    def rows(on):
        off = [{"A": "no", "B": "yes"}] * 20 + [{"A": "no", "B": "no"}] * 80
        return off + [{"A": "yes", **row} for row in signs(on)]

    net = js.Network([js.Node("A", YN), js.Node("B", YN, ["A"], js.noisy_or([0.5], 0.1))])
    first = js.fit(net, rows(before), method=method, tolerance=0, max_iterations=200).network
    js.save(first, tmp_path / "a.bif")
    result = js.fit(first, rows(60), method=method)
    np.testing.assert_allclose(result.network["B"].table.links[0][:, 0], [0.5, 0], atol=1e-4)
    assert result.network["B"].table.links[0][1, 0] == 0
    assert js.fit(js.load(tmp_path / "a.bif"), rows(60)).network["B"].table[0, 0] == pytest.approx(
        0.6
    )


def test_calibrate_raises_tiny_entries_and_fitted_zeros():
    counted = js.fit(hidden_cause(0.5), [{"A": "no"}], frozen=["B"]).network
    for start in hidden_cause(1e-12), hidden_cause(1e-60), counted:
        result = js.calibrate(start, {"B": {"yes": 0.7}}, frozen=["B"])
        assert result.converged and result.network["A"].table[0] == pytest.approx(0.8)
    assert not js.calibrate(hidden_cause(0.0), {"B": {"yes": 0.7}}, frozen=["B"]).converged
    moved = js.calibrate(counted, {"B": {"yes": 0.4}}).network
    assert moved["A"].table[0] == 0
    assert js.fit(moved, [{"A": "yes"}]).network["A"].table[0] == 1


@pytest.fixture(scope="module")
def sparse():
    """Fitted to rows without a mild or a severe case. No healthy case is severe, by design."""
    nodes = [
        js.Node("Ill", YN),
        js.Node("Pain", ["none", "mild", "severe"], ["Ill"], [[0.2, 0.4, 0.4], [0.5, 0.5, 0]]),
    ]
    return js.fit(js.Network(nodes), [{"Ill": x, "Pain": "none"} for x in YN]).network


def assert_only_written_zeros_stay(net):
    rows = [{"Ill": "yes", "Pain": "severe"}, {"Ill": "no", "Pain": "mild"}]
    np.testing.assert_allclose(js.fit(net, rows).network["Pain"].table, [[0, 0, 1], [0, 1, 0]])
    assert js.fit(net, [*rows, {"Pain": "mild"}], pseudocount=1).network["Pain"].table[1, 2] == 0
    with pytest.raises(js.ImpossibleEvidence):
        js.fit(net, [{"Ill": "no", "Pain": "severe"}])


def test_fitted_zeros_are_free_in_every_copy(sparse):
    np.testing.assert_array_equal(sparse["Pain"].table, [[1, 0, 0], [1, 0, 0]])
    ill, pain = sparse.nodes
    for net in (
        sparse,
        copy.deepcopy(sparse),
        pickle.loads(pickle.dumps(sparse)),
        jax.tree.map(np.float32, sparse),
        js.Network([js.Node("Other", YN), pain, ill]),
        sparse.replace(nodes=[pain.replace(title="Aches"), ill.replace(table=[0.1, 0.9])]),
        js.from_logits(sparse, js.to_logits(sparse)),
        js.from_logits(sparse, {"Ill": np.zeros(2)}),
        js.from_logits(sparse, {"Pain": np.array([[0, -1e4, -1e4]] * 2)}),
        js.fit(sparse, [{"Ill": "yes"}], frozen=["Pain"]).network,
        js.fit(sparse, [{"Ill": "yes", "Pain": "none"}]).network,
    ):
        assert_only_written_zeros_stay(net)


@pytest.mark.parametrize("suffix", ["json", "bif", "xmlbif", "net", "xdsl", "dne"])
def test_fitted_zeros_are_free_after_saving(sparse, suffix, tmp_path):
    js.save(sparse, tmp_path / f"a.{suffix}")
    assert_only_written_zeros_stay(js.load(tmp_path / f"a.{suffix}"))


def test_a_table_that_the_user_gives_anew_has_written_zeros(sparse):
    ill, pain = sparse.nodes
    net = sparse.replace(nodes=[ill, pain.replace(table=[[0.5, 0.5, 0], [1, 0, 0]])])
    with pytest.raises(js.ImpossibleEvidence):
        js.fit(net, [{"Ill": "yes", "Pain": "severe"}])


def test_logits_have_a_gradient_at_fitted_zeros(sparse):
    def log_evidence(logits):
        return js.log_evidence(js.from_logits(sparse, logits), {"Ill": "yes", "Pain": "mild"})

    slopes = jax.grad(log_evidence)(js.to_logits(sparse))
    np.testing.assert_allclose(slopes["Pain"], [[-1, 1, 0], [0, 0, 0]], atol=1e-5)


def test_the_zeros_of_a_learner_are_free():
    rows = [{"X": x, "Y": x} for x in YN * 20]
    for learner in js.learn.spanning_tree, lambda *a, **k: js.learn.naive_bayes(*a, "X", **k):
        net = learner(rows, pseudocount=0)
        assert not all(table.all() for table in net.tables)
        assert js.fit(net, [{"X": "yes", "Y": "no"}]).log_likelihood == 0
