"""Queries on networks with constraints answer for the shielded distribution."""

from unittest.mock import patch

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshield as js
from jaxshield.engine.solve import solve
from jaxshield.shielding.exact import choice, shields
from jaxshield.shielding.groups import membership, problem, zeros
from jaxshield.shielding.groups.membership import groups_of
from tests import oracle
from tests.shielding.models import (
    assert_agrees,
    between,
    binary,
    effects,
    instructors,
    on_given_parents,
    random_constrained,
    rare,
    star,
)

LIVER = ["THepatitis", "ChHepatitis", "PBC", "Steatosis", "Cirrhosis", "Hyperbilirubinemia"]


def chances_of_yes(net, names):
    found = js.marginals(net)
    return [found[name, "yes"] for name in names]


def test_instructors_have_the_reference_values():
    net, names = instructors(), [f"{kind}_{x}" for kind in "IWT" for x in "ABC"]
    shielded = [0.3, 0.7, 0.6, 0.295, 0.555, 0.49, 0.254515, 0.413608, 0.369918]
    conditioned = [0.376226, 0.778124, 0.688732, 0.41114, 0.696352, 0.632142, 0.255047, 0.418333]
    assert chances_of_yes(net, names) == pytest.approx(shielded, abs=1e-6)
    assert chances_of_yes(js.condition(net), names[:8]) == pytest.approx(conditioned, abs=1e-6)


def test_constrained_roots_are_renormalised():
    net = js.Network([binary(x, [], 0.1) for x in "ABC"], [js.at_least_one(list("ABC"), "yes")])
    values = js.joint(net, list("ABC")).values
    found = values[0, 0, 0], values[0, 0, 1], values[0, 1, 1], values[1, 1, 1]
    assert found == pytest.approx((0.0037, 0.0332, 0.2989, 0), abs=5e-5)


def test_hepar2_has_the_reference_values(data_dir):
    plain = js.load(data_dir / "networks/hepar2.bif.gz")
    ill = {name: [s for s in plain[name].states if s != "absent"] for name in LIVER}
    report = js.side_effects(plain.replace(constraints=[js.at_least_one(ill)]))
    asked = [("sex", "female")]
    asked += [(name, "present") for name in ("alcoholism", "PBC", "Steatosis", "fatigue")]
    shielded = [0.597997, 0.135908, 0.554346, 0.169589, 0.561793]
    conditioned = [0.719878, 0.155288, 0.635483, 0.158276, 0.560037]
    assert [report.shielded[key] for key in asked] == pytest.approx(shielded, abs=1e-6)
    assert [report.conditioned[key] for key in asked] == pytest.approx(conditioned, abs=1e-6)
    assert report.absorbed == ("fibrosis",)


@pytest.fixture(params=["as shipped", "as if wide"])
def any_width(request, monkeypatch):
    """Also send small groups down the routes of wide ones, where enumeration can check them."""
    if request.param == "as if wide":
        monkeypatch.setattr(zeros, "SMALL", 1)
        monkeypatch.setattr(shields, "SMALL", 1)
        monkeypatch.setattr(choice, "_TRIVIAL", 0)
        monkeypatch.setattr(choice, "_cost", lambda shapes: -len(shapes[0]))


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_agree_with_enumeration(seed, any_width):
    net = random_constrained(seed)
    assert {frozenset(group.members) for group in groups_of(net)} == set(oracle.groups(net))
    cases = oracle.random_rows(seed, net, 2, 0.25) + oracle.random_rows(seed, net, 1, 0.8)
    for evidence in [None, *cases]:
        assert_agrees(net, net, evidence)
    if oracle.joint(found := net.replace(findings=cases[0])).any():
        assert_agrees(found, found, cases[1])
    mass = oracle.joint(net).sum()
    assert js.log_partition(net) == pytest.approx(np.log(mass), abs=1e-9)
    strict = net.replace(unsatisfiable="error")
    if mass > 1 - 1e-12:
        assert_agrees(strict, net)
    else:
        with pytest.raises(js.ShieldError, match="exclude"):
            js.marginals(strict)


@pytest.mark.parametrize("seed", range(8))
def test_tables_of_rows_agree_with_enumeration(seed, any_width):
    net = random_constrained(seed)
    shield = {net.names[node] for group in groups_of(net) for node in group.shield}
    full, partial = oracle.random_rows(seed, net, 6, 1.0), oracle.random_rows(seed, net, 6, 0.2)
    rows = [{name: a[name] for name in shield} | b for a, b in zip(full, partial, strict=True)]
    found = js.marginals(net, rows, impossible="nan")
    for number, row in enumerate(rows):
        for name, expected in oracle.marginals(net, row).items():
            np.testing.assert_allclose(found[name][number], expected, atol=1e-9)


def test_constraints_that_would_form_a_cycle_are_one_group():
    nodes = [binary("A", [], 0.3), binary("B", ["A"], [0.2, 0.7])]
    nodes += [binary("C", [], 0.6), binary("D", ["C"], [0.4, 0.1])]
    rules = [js.at_least_one(["A", "D"], "yes"), js.at_most_one(["B", "C"], "yes")]
    net = js.Network(nodes, rules)
    assert [group.rules for group in groups_of(net)] == [(0, 1)]
    assert_agrees(net, net)


def test_all_different_over_many_labels_is_counted():
    rng, names = np.random.default_rng(0), list("ABCDEF")
    nodes = [js.Node("S", [0, 1], table=[0.3, 0.7])]
    nodes += [js.Node(x, range(6), ["S"], oracle.random_table(rng, (2, 6))) for x in names]
    net = js.Network(nodes, [js.all_different(names)])
    assert_agrees(net, net, {"A": 2})
    assert max(node.table.size for node in js.condition(net).nodes) < 1000


def test_a_barren_group_costs_nothing_however_wide():
    priors, chances = rare(60)
    net = star(priors, chances, between(2, 4))
    assert js.marginals(net, {"S1": "no"}, nodes="S0")["S0", "yes"] == pytest.approx(priors[0])
    assert js.plan(net, nodes="S0").cost == js.plan(net.replace(constraints=[]), nodes="S0").cost


def test_a_group_without_an_exact_form_is_refused_with_the_ways_forward():
    net = star(*rare(60), between(2, 4))
    for call, own in (js.marginals, "observe.*"), (js.shield, ""):
        with pytest.raises(js.TooLarge, match=f"tolerance=.*sampling.*{own}condition"):
            call(net)


@pytest.mark.parametrize("blank", [0, 2])
def test_observed_shield_nodes_make_any_width_exact(blank):
    n, rng = 60, np.random.default_rng(1)
    priors, chances = rare(n)
    net, codes = star(priors, chances, between(2, 4)), rng.integers(2, size=(3, n))
    expected = np.zeros((3, n))
    for states in np.ndindex(*[2] * blank):
        codes[:, :blank] = states
        weight = np.where(states, 1 - priors[:blank], priors[:blank]).prod()
        expected += [weight * on_given_parents(chances[range(n), row], 2, 4) for row in codes]
    log_prior = np.log(np.where(codes, 1 - priors, priors))[:, blank:].sum(axis=1)
    codes[:, :blank] = -1
    found = js.marginals(net, js.Cases([f"S{i}" for i in range(n)], codes), nodes=effects(n))
    np.testing.assert_allclose(found.packed[:, ::2], expected, atol=1e-12)
    np.testing.assert_allclose(found.log_evidence, log_prior, atol=1e-10)
    findings = {f"S{i}": ["yes", "no"][codes[0, i]] for i in range(blank, n)}
    fixed = net.replace(findings=findings)
    assert js.log_evidence(fixed, {"E0": "yes"}) == pytest.approx(np.log(expected[0, 0]))


def test_a_normaliser_beyond_the_range_of_floats():
    n = 120
    nodes = [binary("S", [], 0.3)] + [binary(e, ["S"], [1 - 1e-9, 0.01]) for e in effects(n)]
    found = js.marginals(js.Network(nodes, [js.count_between(effects(n), "yes", 2, 2)]))
    assert (found["S", "yes"], found["E7", "yes"]) == pytest.approx((0.3, 2 / n), abs=1e-11)


@pytest.mark.parametrize(
    ("n", "rule"), [(3, js.at_least_one), (30, js.at_least_one), (30, js.exactly_one)]
)
def test_other_values_do_not_compile_again(n, rule):
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    def query(seed, scale):
        priors, chances = rare(n, seed)
        evidence = {"E0": ["yes", "no"][seed % 2], "S1": ["no", "yes"][seed % 2]}
        return js.marginals(star(priors, chances * scale, rule), evidence, backend="jax")

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        query(0, 1.0)
        first = len(compiles)
        for seed, scale in enumerate([1.4, 0.2, 0.01], 1):
            query(seed, scale)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert len(compiles) == first > 0


def test_f_of_each_row_is_computed_with_the_callers_options(monkeypatch):
    net, used = star(*rare(24), between(2, 4)), []
    codes = np.random.default_rng(0).integers(2, size=(50, 20))
    cases = js.Cases([f"S{i}" for i in range(20)], codes)
    expected = js.marginals(net, cases, nodes="E0")["E0"]

    def spy(graph, rows, task, options):
        used.append((options.backend, options.memory_limit, options.dtype))
        return solve(graph, rows, task, options)

    monkeypatch.setattr(problem, "solve", spy)
    found = js.marginals(net, cases, nodes="E0", backend="numpy", memory_limit=1e6, dtype="float32")
    assert used == [("numpy", 1e6, "float64")]
    np.testing.assert_allclose(found["E0"], expected, rtol=1e-4)
    with pytest.raises(js.TooLarge, match=r"16 entries for each of 50 rows.*fewer rows"):
        js.marginals(net, cases, memory_limit=5000)


NUMBER_SETS = st.lists(st.sets(st.integers(0, 13), min_size=1, max_size=3).map(tuple), max_size=7)


@pytest.mark.parametrize("most_visits", [10**6, -(10**6)], ids=["by searches", "by SciPy"])
@given(seed=st.integers(0, 999), rules=NUMBER_SETS)
def test_groups_follow_their_definition(most_visits, seed, rules):
    net = oracle.random_network(seed, nodes=14, parents=2)
    net = net.replace(constraints=[js.all_equal([net.names[n] for n in rule]) for rule in rules])
    membership._groups.cache_clear()
    with patch.object(membership, "_MOST_VISITS", most_visits):
        assert {frozenset(group.members) for group in groups_of(net)} == set(oracle.groups(net))


@given(links=NUMBER_SETS)
def test_joined_sets_are_the_connected_components(links):
    expected = [{number} for number in range(14)]
    for link in links:
        joined = set().union(*[part for part in expected if part.intersection(link)])
        expected = [part for part in expected if part.isdisjoint(link)] + [joined]
    assert membership.joined_sets(14, links) == sorted(map(sorted, expected))
