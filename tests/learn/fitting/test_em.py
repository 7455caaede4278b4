import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxshield as js
from jaxshield.learn.fitting.optimisers import em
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
    posteriors,
    without,
)


def mixture(features=5):
    rng = np.random.default_rng(1)
    nodes = [js.Node("H", range(3), table=[0.5, 0.3, 0.2])]
    nodes += [
        js.Node(f"X{i}", range(3), ["H"], 0.7 * np.eye(3)[rng.permutation(3)] + 0.1)
        for i in range(features)
    ]
    return js.Network(nodes)


def never_falls(history):
    return (np.diff(history) >= -1e-12 * abs(history[0])).all()


@pytest.mark.parametrize("method", ["auto", "gradient"])
def test_scattered_blanks_reach_the_known_optimum(method):
    net = js.Network([js.Node("A", [0, 1]), js.Node("B", [0, 1], ["A"])])
    rows = [(0, 0)] * 3 + [(0, 1), (1, 0)] + [(1, 1)] * 2 + [(None, 1)] * 3 + [(1, None)] * 2
    result = js.fit(net, pd.DataFrame(rows, columns=["A", "B"], dtype=float), method=method)
    assert result.converged
    assert result.network["A"].table[1] == pytest.approx(0.612627511, abs=2e-8)
    assert_allclose(result.network["B"].table[:, 1], [0.354626342, 0.813137556], atol=2e-8)
    assert result.log_likelihood == pytest.approx(-12.044947, abs=1e-6)


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_one_iteration_is_the_textbook_step(backend):
    net = oracle.random_network(3, zeros=0.2)
    cases, weights = draw(net, 60, blanks=0.4), np.linspace(0.5, 2, 60)
    options = {"weights": weights, "pseudocount": 0.1, "backend": backend}
    result = js.fit(net, cases, max_iterations=1, **options)
    expected = sum(w * table for w, (table, _) in zip(weights, posteriors(net, cases), strict=True))
    for node in net.nodes:
        counts = oracle.project(net, expected, [*node.parents, node.name]) + 0.1 * (node.table > 0)
        wanted = counts / counts.sum(axis=-1, keepdims=True)
        assert_allclose(result.network[node.name].table, wanted, rtol=1e-10)
    assert (result.iterations, result.converged) == (1, False)
    assert "NOT converged" in repr(result)


@pytest.mark.parametrize("seed", range(6))
def test_the_objective_never_falls(seed):
    truth = oracle.random_network(seed, nodes=6)
    cases = without(draw(truth, 150, seed, blanks=0.3), "N0")
    result = js.fit(bare(truth), cases, pseudocount=seed % 2, seed=seed, max_iterations=90)
    assert result.method == "em" and never_falls(result.history)
    assert result.history[-1] > result.history[0] and result.iterations <= 90
    assert result.log_likelihood == pytest.approx(log_likelihood(result.network, cases))


@pytest.mark.parametrize("start", ["none", "uniform"])
def test_a_hidden_cause_is_found_from_a_symmetric_start(start):
    truth = mixture()
    cases, weights = everything(truth)
    flat = jax.tree.map(lambda table: np.full_like(table, 1 / 3), truth)
    result = js.fit(bare(truth) if start == "none" else flat, without(cases, "H"), weights=weights)
    assert result.converged
    assert_allclose(np.sort(result.network["H"].table), [0.2, 0.3, 0.5], atol=1e-4)


def test_given_tables_keep_the_meaning_of_hidden_states():
    truth = mixture()
    cases, weights = everything(truth)
    start = jax.tree.map(lambda table: 0.5 * table + 0.5 / 3, truth)
    assert distance(js.fit(start, without(cases, "H"), weights=weights).network, truth) < 1e-5


def test_restarts_are_seeded_and_alike_in_one_batch_or_in_turn(monkeypatch):
    net, cases = bare(mixture()), without(draw(mixture(), 100, blanks=0.2), "H")

    def run(seed):
        return js.fit(net, cases, seed=seed, restarts=4, max_iterations=7).history

    batched = run(0)
    assert np.array_equal(batched, run(0)) and batched[0] != run(1)[0]
    monkeypatch.setattr(em, "_STACKED_ROWS", 0)
    assert_allclose(run(0), batched, rtol=1e-9)


def test_entries_that_reach_zero_do_not_change_the_plan(monkeypatch):
    structures, solve = set(), gradients.solve

    def spy(graph, *rest):
        structures.add(graph.structure)
        return solve(graph, *rest)

    monkeypatch.setattr(gradients, "solve", spy)
    net = js.Network([js.Node("A", range(3)), js.Node("B", range(3), ["A"])])
    result = js.fit(net, js.Cases(["A", "B"], [[0, 0], [1, 1], [-1, 1], [0, -1], [0, 1]]))
    assert len(structures) == 1
    assert result.network["B"].table[1, 2] < 1e-12 and result.unseen == {"B": [(2,)]}


@pytest.mark.parametrize("method", ["em", "gradient"])
def test_a_noisy_or_stays_compact(method):
    def model(strengths, leak):
        causes = [js.Node(f"C{i}", YN, table=[0.3, 0.7]) for i in range(3)]
        table = js.noisy_or(strengths, leak)
        return js.Network([js.Node("E", YN, ["C0", "C1", "C2"], table), *causes])

    cases, weights = everything(model([0.9, 0.5, 0.2], 0.05))
    table = js.fit(model([0.5] * 3, 0.2), cases, weights=weights, method=method).network["E"].table
    assert_allclose([link[0, 0] for link in table.links], [0.9, 0.5, 0.2], atol=1e-4)
    assert [link[1, 0] for link in table.links] == [0, 0, 0]
    assert table.leak[0] == pytest.approx(0.05, abs=1e-4)


def test_a_noisy_or_of_sixty_parents_is_learned():
    rng, names = np.random.default_rng(0), [f"C{i}" for i in range(60)]
    strengths, on = rng.uniform(0.1, 0.9, 60), rng.random((6000, 60)) < 0.03
    effect = (on & (rng.random(on.shape) < strengths)).any(axis=1)
    effect_node = js.Node("E", [0, 1], names, js.noisy_or([0.5] * 60))
    net = js.Network([*(js.Node(name, [0, 1]) for name in names), effect_node])
    result = js.fit(net, js.Cases(net.names, np.column_stack([on, effect]).astype(int)))
    found = [link[1, 1] for link in result.network["E"].table.links]
    assert result.converged and abs(found - strengths).mean() < 0.06


def test_likelihoods_as_data():
    net = js.Network([js.Node("A", YN)])
    # The likelihood of p is (0.1 + 0.8 p)^2 (0.9 - 0.8 p), which is largest where 0.8 p = 17/30.
    seen = js.Likelihood([[0.9, 0.1], [9, 1], [0.1, 0.9]])
    result = js.fit(net, {"A": seen})
    assert result.network["A"].table[0] == pytest.approx(17 / 24, abs=1e-7)
    assert result.log_likelihood == pytest.approx(np.log(10 * 4 / 27))


def test_em_runs_through_a_constraint_whose_tables_are_frozen():
    truth = course()
    cases = draw(truth, 200, blanks=0.3)
    results = [
        js.fit(truth, cases, frozen=["TA", "TB", "TC"], method=m) for m in ("auto", "gradient")
    ]
    assert results[0].method == "em" and never_falls(results[0].history)
    assert results[0].log_likelihood == pytest.approx(log_likelihood(results[0].network, cases))
    assert distance(results[0].network, results[1].network) < 1e-6


def test_progress_is_shown(capsys):
    js.fit(bare(mixture()), draw(mixture(), 20, blanks=0.3), progress=True, max_iterations=3)
    assert "3iteration" in capsys.readouterr().err
