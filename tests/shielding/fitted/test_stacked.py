"""shield_many with stacked tables, against separately built networks and enumeration."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxshield as js
from jaxshield.engine.runtime import programs
from jaxshield.shielding.fitted import search
from jaxshield.shielding.stacked import normalisers, shields
from tests import oracle
from tests.shielding.fitted.test_cloned import clone_sizes, counterexample, ring, shaped, true_error
from tests.shielding.models import (
    assert_agrees,
    between,
    binary,
    instructors,
    random_constrained,
    rare,
    star,
)


def random_tables(net, names, count, seed=0, zeros=0.0):
    rng = np.random.default_rng(seed)
    shapes = {n: [len(net[v].states) for v in (*net[n].parents, n)] for n in names}
    return {n: oracle.random_table(rng, (count, *shape), zeros) for n, shape in shapes.items()}


def one(net, tables, problem):
    nodes = [n.replace(table=tables[n.name][problem]) if n.name in tables else n for n in net.nodes]
    return net.replace(nodes=nodes)


def both(on):
    return np.stack([on, 1 - np.asarray(on)], axis=-1)


@pytest.mark.parametrize("method", js.shielding.methods.METHODS[:-1])
def test_each_problem_gets_what_its_own_network_would(method):
    tables = random_tables(net := instructors(), ["T_C", "I_A", "T_A"], 3)
    batch = js.shield_many(net, method, tables=tables)
    assert len(batch) == 3 and batch.errors.tolist() == [result.error for result in batch]
    for problem, result in enumerate(batch):
        alone = js.shield(source := one(net, tables, problem), method)
        assert result.network.names == alone.network.names and result.certified
        assert result.log_findings == pytest.approx(alone.log_findings)
        assert_agrees(result.network, source, {"T_B": "no"})


@pytest.mark.parametrize("unsatisfiable", ["error", "exclude"])
@pytest.mark.parametrize("seed", range(8))
def test_problems_that_differ_in_their_zeros(seed, unsatisfiable, monkeypatch):
    """These have several groups, soft rules, noisy tables and findings, in several chunks."""
    monkeypatch.setattr(shields, "_CHUNK_ENTRIES", 400)
    findings = {"N1": "s0"} if seed % 4 == 2 else {}
    net = random_constrained(seed).replace(unsatisfiable=unsatisfiable, findings=findings)
    tables, alone = random_tables(net, net.names[seed % 2 :: 2], 8, seed, zeros=0.3), {}
    for problem in range(8):
        try:
            alone[problem] = js.shield(one(net, tables, problem))
        except js.JaxShieldError as error:
            chosen = [*alone, problem]
            with pytest.raises(type(error)) as caught:
                js.shield_many(net, tables={name: x[chosen] for name, x in tables.items()})
            assert str(caught.value) == f"Problem {len(alone)} (counted from 0): {error}"
    batch = js.shield_many(net, tables={name: x[list(alone)] for name, x in tables.items()})
    for result, (problem, expected) in zip(batch, alone.items(), strict=True):
        assert result.excluded == pytest.approx(expected.excluded)
        if oracle.joint(source := one(net, tables, problem)).any():
            assert_agrees(result.network, source)


def test_a_zero_of_f_is_harmless_only_where_it_cannot_occur(monkeypatch):
    net = star([0.5, 0.5], [[0.5, 0.0]] * 2, js.at_least_one)
    tables = {
        "S0": both([1.0, 1.0, 0.4, 0.4]),
        "E1": both([[0.5, 0], [0.2, 0.1], [0, 0.3], [1, 0]]),
    }
    with pytest.raises(js.ShieldError, match=r"Problem 2 .*S0=no, S1=yes"):
        js.shield_many(net, tables=tables)
    monkeypatch.setattr(
        shields.TableStack, "network", None
    )  # No problem gets a network of its own.
    assert len(js.shield_many(net, tables={name: x[:2] for name, x in tables.items()})) == 2
    assert len(js.shield_many(net.replace(findings={"S0": "yes"}), tables=tables)) == 4
    assert len(js.shield_many(net.replace(unsatisfiable="exclude"), tables=tables)) == 4


def test_a_problem_with_every_state_excluded_is_named():
    net = star([0.5], [[0.5, 0.0]], js.at_least_one, unsatisfiable="exclude")
    with pytest.raises(js.ImpossibleEvidence, match=r"Problem 1 .*every state"):
        js.shield_many(net, tables={"S0": both([0.5, 0.0, 0.3])})


@pytest.mark.parametrize("on_cpu", [True, False])
def test_f_may_underflow_or_be_zero_in_some_problems(on_cpu, monkeypatch):
    monkeypatch.setattr(programs, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr(normalisers, "_FEWEST_ON_DEVICE", 0)
    net = star([0.3] * 3, [[0.5, 0.5]] * 3, between(3, 3), unsatisfiable="exclude")
    chances = [[0.5, 0.2], [0.5, 1e-150], [0.1, 1e-80], [0.1, 0]]
    tables = dict.fromkeys(["E0", "E1", "E2"], both(chances))
    batch = js.shield_many(net, "anti-network", tables=tables)
    for result, expected in zip(batch, [0.3, 0.3, 0.3, 1], strict=True):
        found = js.marginals(result.network)
        assert_allclose([found[f"S{i}", "yes"] for i in range(3)], expected, atol=1e-9)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_batch_is_fitted_in_rounds_and_chunks(on_cpu, monkeypatch):
    monkeypatch.setattr(programs, "on_cpu", lambda: on_cpu)
    monkeypatch.setattr(programs, "_FEWEST_PINNED", 0)
    monkeypatch.setattr(search, "_BRIEF_WORK_IN_ALL", 0)
    monkeypatch.setattr(search, "_FEWEST_TO_SPARE", 32)
    monkeypatch.setattr(search, "_MOST_LANES", {"cpu": 64, "accelerator": 64})
    monkeypatch.setattr(normalisers, "_FEWEST_ON_DEVICE", 0)
    monkeypatch.setattr(shields, "_CHUNK_ENTRIES", 24 * 160)
    tables = random_tables(net := ring(0), ["E0", "E2"], 300)
    batch, again = (
        js.shield_many(net, "anti-network", tables=tables, starts="random") for _ in range(2)
    )
    assert batch.errors.max() < 1e-9 and not jax.config.jax_enable_x64
    assert_array_equal(batch.errors, again.errors)
    assert sum("fitted" in result.groups[0].note for result in batch[::10]) >= 29
    for problem in range(0, 300, 23):
        assert true_error(batch[problem], one(net, tables, problem)) < 1e-9


def test_each_problem_gets_clones_of_the_size_that_it_needs():
    tables = random_tables(net := shaped(0, [4, 4], [(0,), (1,)]), ["E0", "E1"], 3)
    for table in tables.values():  # With fewer distinct rows, 1/f has a lower rank.
        table[0], table[2] = table[0, [0, 1, 0, 1]], table[2, [0, 1, 2, 2]]
    batch = js.shield_many(net, "anti-network", tables=tables)
    assert [clone_sizes(result) for result in batch] == [[2, 2], [4, 4], [3, 3]]
    assert all(true_error(batch[i], one(net, tables, i)) < 1e-9 for i in range(3))


def test_loose_fits_report_their_true_errors_and_tight_ones_are_refused():
    net = counterexample()
    tables = {"E0": both([[0.1, 0.1, 0.1], [0.1, 0.5, 0.9], [0.2, 0.6, 0.8]])}
    batch = js.shield_many(net, "anti-network", tables=tables, tolerance=0.5)
    expected = [true_error(batch[i], one(net, tables, i)) for i in range(3)]
    assert_allclose(batch.errors, expected, atol=1e-12)
    assert batch.errors[1] > 1e-4
    with pytest.raises(js.ShieldError, match=r"Problem 1 .*insufficient.*rank 3"):
        js.shield_many(net, "anti-network", tables=tables, widen=False)


def test_wide_groups_and_shielded_networks_are_taken_one_by_one():
    net = star(*rare(14), js.at_least_one)
    batch = js.shield_many(net, tables={"E3": both([[0.1, 0.2], [0.3, 0.01]])})
    assert [result.groups[0].method for result in batch] == ["hidden-state"] * 2
    assert js.marginals(batch[1].network)["S3", "yes"] == pytest.approx(net["S3"].table[0])
    net = js.shield(instructors()).network
    with pytest.raises(js.ShieldError, match=r"Problem 1 .*stale"):
        js.shield_many(net, tables={"T_A": [net["T_A"].table, both([0.5, 0.5])]})


def test_the_result_is_an_immutable_sequence():
    net = js.Network([js.Node("A", ["yes", "no"]), binary("B", ["A"], [0.2, 0.5])])
    net = net.replace(constraints=[js.at_least_one(["B"], "yes")])
    batch = js.shield_many(net, "anti-network", tables={"A": (given := both([0.1, 0.2, 0.3]))})
    given[:] = 0.5
    copy = pickle.loads(pickle.dumps(batch))
    for each in batch, copy:
        assert [result.network["A"].table[0] for result in each[::-2]] == [0.3, 0.1]
        assert not each.errors.flags.writeable and each[-1] is each[2]
    assert "problems: 3" in repr(batch) and len(js.shield_many(net, tables={"A": given[:0]})) == 0
    with pytest.raises(IndexError, match="batch of 3"):
        batch[3]
    plain = js.shield_many(net.replace(constraints=[]), "anti-network", tables={"A": given})
    assert plain.errors.tolist() == [0, 0, 0] and plain[1].groups == ()


def test_labels_beat_positions():
    prior = pd.DataFrame({"no": [0.9, 0.8], "yes": [0.1, 0.2]}, index=["x", "y"])
    levels = pd.MultiIndex.from_product([["no", "yes"], ["y", "x"]], names=["W_A", "site"])
    effect = pd.DataFrame(both([0.1, 0.2, 0.3, 0.4]), index=levels, columns=["yes", "no"])
    batch = js.shield_many(instructors(), tables={"I_A": prior, "T_A": effect})
    assert batch.labels == ("x", "y") and batch[1:].labels == ("y",)
    assert [result.network["I_A"].table[0] for result in batch] == [0.1, 0.2]
    assert_allclose(
        [result.network["T_A"].table[:, 0] for result in batch], [[0.4, 0.2], [0.3, 0.1]]
    )
    batch = js.shield_many(instructors(), tables={"I_A": [{"no": 0.9, "yes": 0.1}, {"no": 1}]})
    assert [result.network["I_A"].table[0] for result in batch] == [0.1, 0]
    with pytest.raises(js.ModelError, match="Label all"):
        js.shield_many(instructors(), tables={"I_A": prior, "I_B": both([0.1, 0.2])})
    with pytest.raises(js.ModelError, match="Problem 'y': The table of 'I_A'"):
        js.shield_many(instructors(), tables={"I_A": prior.replace(0.8, 0.5)})


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ({}, "at least one node"),
        ({"I_X": both([0.1])}, "no node 'I_X'"),
        ({"T_A": both([0.1, 0.2])}, r"'T_A' has shape \(2, 2\).*\(problems, 2, 2\)"),
        ({"I_A": both([0.1]), "I_B": both([0.1, 0.2])}, "1 for I_A.*2 for I_B"),
        ({"I_B": both([0.1, 0.2, 1.5, np.nan, 0.3])}, r"Problem 2 .*'I_B' has a negative"),
        ({"I_B": [[0.5, 0.5], [0.5, 0.6]]}, r"Problem 1 .*'I_B' is not a distribution"),
        ({"I_B": {"yes": [0.1, 0.9], "no": [0.9, 0.1]}}, "dictionary"),
        ({"I_B": [[0.5, 0.5], [1]]}, "rectangular"),
        ({"I_B": js.noisy_or([], 0.1)}, "'I_B'"),
    ],
)
def test_bad_tables_are_named(tables, words):
    with pytest.raises(js.ModelError, match=words):
        js.shield_many(instructors(), tables=tables)


def test_lists_tracers_and_too_many_problems_are_refused():
    with pytest.raises(js.ModelError, match="one network"):
        js.shield_many([instructors()], tables={"I_A": both([0.1])})
    with pytest.raises(js.ModelError, match="ordinary values"):
        jax.jit(lambda x: js.shield_many(instructors(), tables={"I_A": x}))(both([0.1]))
    with pytest.raises(js.TooLarge, match="fewer problems"):
        js.shield_many(instructors(), tables={"I_A": np.broadcast_to(0.5, (10**13, 2))})
