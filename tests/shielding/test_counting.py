"""Counts that overlap: rosters and `all_different`."""

import math

import jax
import numpy as np
import pytest

import jaxshield as js
from benchmarks.counting import by_person, different, permanent, yes_no
from jaxshield.shielding.groups import enforcement
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.hypergraph import Hypergraph
from tests import oracle
from tests.compiling import jit
from tests.shielding.models import YES_NO


@pytest.fixture
def always_sweep(monkeypatch):
    """Groups that are small enough to enumerate would otherwise do without."""
    monkeypatch.setattr(enforcement, "_TRIVIAL", 0)
    monkeypatch.setattr(Hypergraph, "held_states", lambda *_: np.array([np.inf]))


def swept(net):
    return any(problem.constraint.merged for problem in Base.of(net.checked()).problems)


def random_counts(seed):
    """Counts of any bounds over the nodes of a random network, with other rules among them."""
    rng = np.random.default_rng(seed)
    net = oracle.random_network(seed, nodes=9, parents=seed % 3, zeros=0.2 * (seed % 2))
    rules = []
    for _ in range(rng.integers(3, 7)):
        names = rng.permutation(net.names[2:])[: rng.integers(2, 8)].tolist()
        on = {n: rng.permutation(net[n].states)[: rng.integers(1, 3)].tolist() for n in names}
        low = int(rng.integers(len(names) // 2 + 1))
        rules.append(js.count_between(on, low=low, high=int(rng.integers(low, 9) + 1)))
    pair = rng.permutation(net.names)[:2].tolist()
    weights = rng.random([len(net[name].states) for name in pair])
    rules += [[js.Constraint(pair, weights)], [js.all_different(pair)], [], []][seed % 4]
    return net.replace(constraints=rules, unsatisfiable="exclude")


def test_random_counts_are_swept(always_sweep):
    assert sum(swept(random_counts(seed)) for seed in range(16)) >= 12


@pytest.mark.parametrize("seed", range(16))
def test_any_counts_match_enumeration(always_sweep, seed):
    net = random_counts(seed)
    for case in [{}, *oracle.random_rows(seed, net, 2, observed=0.25)]:
        table, log_evidence = oracle.posterior(net, case)
        if not np.isfinite(log_evidence):
            with pytest.raises(js.ImpossibleEvidence):
                js.marginals(net, case)
            continue
        found = js.marginals(net, case)
        for name in net.names:
            np.testing.assert_allclose(found[name], oracle.project(net, table, [name]), atol=1e-12)
        assert js.log_evidence(net, case) == pytest.approx(log_evidence, abs=1e-10)
        assert table[tuple(js.most_probable(net, case).codes)] == pytest.approx(table.max())


@pytest.mark.parametrize(
    "make",
    [
        lambda: yes_no(40, 7),
        lambda: yes_no(40, 10),
        lambda: yes_no(30, 5, a_day=2, each=2),
        lambda: yes_no(40, 7, causes=True),
        lambda: by_person(400, 7),  # The chance that these rules hold is below any float.
        lambda: by_person(50, 6, a_day=3),
        lambda: different(13, 13),
        lambda: different(9, 14),
        lambda: different(14, 15, own=6),
    ],
)
def test_rosters_match_a_permanent(make):
    net, names, expected, evidence = make()
    marginals, log_f = expected()
    found = js.marginals(net, evidence, nodes=names)
    np.testing.assert_allclose(found.packed, marginals, rtol=1e-9, atol=1e-15)
    if evidence is None:
        assert js.log_partition(js.condition(net)) == pytest.approx(log_f, abs=1e-8)


@pytest.mark.parametrize("make", [lambda: yes_no(6, 40), lambda: different(12, 11)])
def test_too_few_people_or_values_have_no_shield(make):
    with pytest.raises(js.ShieldError, match="cannot hold"):
        js.marginals(make().net)


def test_the_cost_is_that_of_a_sweep_over_people():
    for model in yes_no(60, 10), by_person(60, 10):
        assert js.plan(model.net).cost < 60 * 2**10 * 1500


def test_a_band_of_labels_is_swept_from_one_end():
    """Node i is i, i + 1 or i + 2. With all different, two of the labels are left over."""
    n, rng = 80, np.random.default_rng(0)
    nodes = [js.Node(f"X{i}", [i, i + 1, i + 2], table=[1 / 3] * 3) for i in rng.permutation(n)]
    net = js.Network(nodes, [js.all_different([node.name for node in nodes])])
    ways = {frozenset(): 1}
    for i in range(n):
        pairs = [(used | {v}, k) for used, k in ways.items() for v in {i, i + 1, i + 2} - used]
        ways = {}
        for used, k in pairs:
            ways[used - {i}] = ways.get(used - {i}, 0) + k
    expected = math.log(sum(ways.values())) - n * math.log(3)
    assert js.log_partition(js.condition(net)) == pytest.approx(expected)
    assert js.plan(net).cost < 2000 * n


def person_tables(net, names):
    return np.array([net[name].table for name in names])


def test_rows_of_evidence_on_effects():
    net, names, _, _ = by_person(400, 7)
    codes = np.full((3, 400), -1)
    codes[0, :2], codes[1, 5:300], codes[2, [7, 9]] = (3, 4), 7, 2
    tables, takes = person_tables(net, names), np.eye(8, 7, dtype=int)
    rows = js.Cases(names, codes)
    found = js.marginals(net, rows, nodes=names, impossible="nan").packed
    logs, log_f = js.log_evidence(net, rows), permanent(tables, takes, 1, 1)[1]
    for row in range(2):
        seen = (codes[row, :, None] < 0) | (codes[row, :, None] == np.arange(8))
        chances, log_mass = permanent(tables * seen, takes, 1, 1)
        np.testing.assert_allclose(found[row], chances.ravel(), rtol=1e-9)
        assert logs[row] == pytest.approx(log_mass - log_f)
    assert np.isnan(found[2]).all() and logs[2] == -np.inf


def test_the_best_roster_is_the_best_assignment():
    from scipy.optimize import linear_sum_assignment

    net, names, _, _ = yes_no(30, 7)
    tables = person_tables(net, names).reshape(30, 7, 2)
    expected = np.ones((30, 7), int)
    expected[linear_sum_assignment(np.log(tables[..., 1] / tables[..., 0]))] = 0
    assert (js.most_probable(net, nodes=names).codes == expected.ravel()).all()


def test_samples_keep_the_rules_and_follow_the_marginals():
    net, names, expected, _ = yes_no(12, 5)
    drawn = js.sample(net, 4000, seed=1)
    on = drawn.codes[:, [drawn.names.index(name) for name in names]].reshape(-1, 12, 5) == 0
    assert (on.sum(axis=1) == 1).all() and on.sum(axis=2).max() == 1
    np.testing.assert_allclose(on.mean(axis=0).ravel(), expected()[0][::2], atol=0.03)


def test_gradients_flow_through_the_sweep():
    """By the logits of a table, ln P(evidence) has the slope: posterior less prior."""
    net, names, _, _ = by_person(7, 4)
    tables, takes = person_tables(net, names), np.eye(5, 4, dtype=int)
    given = np.vstack([tables[0] * np.eye(5)[2], tables[1:]])
    expected = permanent(given, takes, 1, 1)[0] - permanent(tables, takes, 1, 1)[0]
    assert swept(net)
    with jax.enable_x64():
        score = jax.grad(lambda logits: js.log_evidence(js.from_logits(net, logits), {"P0": "D2"}))
        slopes = jit(score)(js.to_logits(net))
    np.testing.assert_allclose([slopes[name] for name in names], expected, atol=1e-10)


@pytest.mark.parametrize("make", [lambda: yes_no(8, 5, causes=True), lambda: different(9, 9)])
def test_an_export_keeps_the_answers(make, tmp_path):
    net, names, expected, evidence = make()
    js.save(js.shield(net).network, tmp_path / "roster.net")
    export = js.load(tmp_path / "roster.net")
    found = js.marginals(export, evidence, nodes=names)
    np.testing.assert_allclose(found.packed, expected()[0], rtol=1e-9)
    assert js.log_partition(export) == pytest.approx(js.shield(net).log_findings)


@pytest.mark.parametrize(
    "make", [lambda: yes_no(100, 30), lambda: yes_no(300, 17), lambda: different(40, 40)]
)
def test_too_many_counts_are_refused_before_any_helper_is_made(make):
    net = make().net
    with pytest.raises(js.TooLarge, match="joint states of counts"):
        js.marginals(net)
    assert "gadget" not in vars(Base.of(net.checked()).problems[0].enforcement)


def test_hidden_causes_are_refused_where_they_are_too_many():
    net, _, _, evidence = yes_no(150, 7, causes=True)
    with pytest.raises(js.TooLarge, match="150 hidden causes"):
        js.marginals(net)
    with pytest.raises(js.TooLarge, match="hidden causes"):
        js.marginals(net, dict(list(evidence.items())[21:]))


def with_availability(people):
    """A roster in which only those who are free can work, and a case in which a third are not."""
    roster, names, _, _ = by_person(people, 4)
    tables, off = person_tables(roster, names), np.eye(5)[4]
    nodes = [js.Node(f"Free{name}", YES_NO, table=[0.7, 0.3]) for name in names]
    nodes += [roster[n].replace(parents=[f"Free{n}"], table=[roster[n].table, off]) for n in names]
    free = {f"Free{name}": YES_NO[i % 3 == 0] for i, name in enumerate(names)}
    tables[::3] = off
    expected = permanent(tables, np.eye(5, 4, dtype=int), 1, 1)[0].ravel()
    return js.Network(nodes, roster.constraints), names, free, expected


@pytest.mark.parametrize("people", [13, 40])
def test_causes_that_rule_people_out_are_checked_row_by_row(people):
    net, names, free, expected = with_availability(people)
    nobody = dict.fromkeys(free, "no")
    for model, evidence in (net.replace(findings=free), None), (net, free):
        np.testing.assert_allclose(js.marginals(model, evidence, nodes=names).packed, expected)
    log_prior = sum(math.log(0.7 if state == "yes" else 0.3) for state in free.values())
    logs = js.log_evidence(net, [free, free | {"P1": "D0"}])
    np.testing.assert_allclose(logs, [log_prior, log_prior + math.log(expected[5])])
    assert js.marginals(net, free | {"FreeP0": None})["FreeP0", "yes"] == pytest.approx(0.7)
    with pytest.raises(js.ShieldError, match="cannot hold"):
        js.marginals(net.replace(findings=nobody))
    with pytest.raises(js.ShieldError, match="counted from 0: 1"):
        js.marginals(net, [free, nobody])

    three = nobody | {"FreeP0": None} | dict.fromkeys(["FreeP1", "FreeP2", "FreeP3"], "yes")
    error, text = (
        (js.TooLarge, "too many joint states") if people > 22 else (js.ShieldError, "occur")
    )
    for call in js.marginals, js.shield, lambda net: js.marginals(net, three):
        with pytest.raises(error, match=text):
            call(net)


def test_gradients_with_causes_that_rule_people_out():
    """By the logits of a table, ln P(evidence) has the slope: posterior less prior."""
    net, names, free, _ = with_availability(18)
    case = free | {"P1": "D0"}
    with jax.enable_x64():
        score = jax.value_and_grad(lambda x: js.log_evidence(js.from_logits(net, x), case))
        value, slopes = jit(score)(js.to_logits(net))
    assert value == pytest.approx(js.log_evidence(net, case))
    posterior, prior = js.marginals(net, case), js.marginals(net, free)
    for name in names:
        expected = [posterior[name] - prior[name], np.zeros(5)]
        np.testing.assert_allclose(slopes[name], expected, atol=1e-10)


@pytest.mark.parametrize("people", [13, 24])
def test_a_traced_row_in_which_the_rules_cannot_hold_is_nan(people):
    net, _, free, _ = with_availability(people)
    expected = js.log_evidence(net, free | {"P1": "D0"})
    codes = np.array([[*map(YES_NO.index, free.values()), 0], [1] * people + [4]])
    with jax.enable_x64():
        found = jit(lambda x: js.log_evidence(net, js.Cases([*free, "P1"], x)))(codes)
    np.testing.assert_allclose(found, [expected, np.nan])


def test_findings_below_many_observed_causes_must_be_evidence():
    net, _, free, _ = with_availability(40)
    net = net.replace(findings={"P1": "D0"})
    with pytest.raises(js.TooLarge, match="Pass them with the evidence"):
        js.marginals(net, free)
    assert js.marginals(net.replace(findings={}), free | net.findings)["P2", "D0"] == 0


def test_to_exclude_among_many_causes_they_must_be_findings():
    net, names, free, expected = with_availability(40)
    net = net.replace(unsatisfiable="exclude")
    found = js.marginals(net.replace(findings=free), nodes=names)
    np.testing.assert_allclose(found.packed, expected)
    with pytest.raises(js.TooLarge, match="on a network without"):
        js.marginals(net, free)


def test_complete_rows_do_without_the_sweep():
    net, names, expected, _ = by_person(30, 8)
    codes = js.sample(net, 5, seed=0)
    codes = codes.codes[:, [codes.names.index(name) for name in names]].copy()
    codes[4] = 0
    logs = np.log(person_tables(net, names)[np.arange(30), codes]).sum(axis=1) - expected()[1]
    rows = js.Cases(names, codes)
    np.testing.assert_allclose(js.log_evidence(net, rows), [*logs[:4], -np.inf])
    assert js.plan(net, rows).cost < js.plan(net).cost / 50


def test_a_fit_to_complete_rows_matches_their_frequencies():
    """The rosters are an exponential family, in which the best fit has the data's marginals."""
    net, names, _, _ = by_person(8, 4)
    rows = js.sample(net, 300, seed=0)
    codes = rows.codes[:, [rows.names.index(name) for name in names]]
    found = js.marginals(js.fit(net, rows).network, nodes=names).packed
    np.testing.assert_allclose(found, np.eye(5)[codes].mean(axis=0).ravel(), atol=2e-3)


def test_counts_in_a_tree_need_no_sweep():
    """Matchings of a full binary tree: every order has many counts open, yet it is a tree."""
    nodes = [js.Node(f"E{i}", YES_NO, table=[0.5, 0.5]) for i in range(2, 512)]
    edges = [[f"E{j}" for j in (i, 2 * i, 2 * i + 1) if 2 <= j < 512] for i in range(1, 256)]
    net = js.Network(nodes, [js.at_most_one(own, "yes") for own in edges])
    unmatched, every = 1, 1
    for _ in range(8):
        unmatched, every = every**2, every**2 + 2 * unmatched * every
    assert js.marginals(net).exact
    expected = math.log(every) - 510 * math.log(2)
    assert js.log_partition(js.condition(net)) == pytest.approx(expected)
