"""The closed forms for counts of any width."""

import numpy as np
import pytest

import jaxshield as js
from benchmarks.wide import KINDS, formula
from jaxshield.shielding.exact import exponentials
from tests import oracle
from tests.shielding.models import (
    YES_NO,
    assert_agrees,
    between,
    binary,
    count_distribution,
    effects,
    on_given_parents,
    rare,
    star,
)

RULES = [js.at_least_one, js.at_most_one, js.exactly_one]


@pytest.mark.parametrize("least", [0.9, 1e-3, 1e-12, 1e-100])
def test_sums_of_exponentials_keep_their_stated_error(least):
    x = np.exp(np.random.default_rng(0).uniform(np.log(least), 0, 500))
    for sums, points, inverse in [
        (exponentials.reciprocal(exponentials.reciprocal_terms(least)), x, x),
        (exponentials.series(exponentials.series_terms(least)), x, -np.expm1(-x)),
        (exponentials.series(exponentials.series_terms(least)), 1 / x, -np.expm1(-1 / x)),
    ]:
        ratio = np.exp(-np.outer(points.clip(0, 1e100), sums.rates)) @ sums.weights * inverse
        assert sums.least <= least and (sums.weights > 0).all()
        assert abs(ratio - 1).max() <= 1.1 * sums.error < 5e-12


@pytest.mark.parametrize("kind", KINDS)
def test_wide_counts_match_an_independent_formula(kind):
    n = 300
    priors, chances = rare(n)
    net = star(priors, chances, KINDS[kind])
    expected = formula(kind, priors, chances)
    for model in net, js.shield(net).network:
        found = js.marginals(model, nodes=net.names).packed.reshape(n, 2, 2)[..., 0]
        np.testing.assert_allclose(found, np.c_[priors, expected], rtol=1e-9)
    conditioned = js.condition(net)
    assert abs(js.marginals(conditioned, nodes="S0")["S0", "yes"] - priors[0]) > 1e-5
    assert max(node.table.size for node in conditioned.nodes) < 100
    rows = [{"S0": "yes", "S1": "no"}, {"S1": "yes"}]
    found = js.marginals(net, rows, nodes=effects(n)).packed[:, ::2]
    for row, given in zip(found, ([1, 0], [priors[0], 1]), strict=True):
        np.testing.assert_allclose(row, formula(kind, np.r_[given, priors[2:]], chances), 1e-9)
    assert js.log_evidence(net, {"E5": "yes"}) == pytest.approx(np.log(expected[5]), abs=1e-9)


def tangled(seed, rule):
    """Five counted nodes of any size, with shared parents, zeros, ones, arcs and noisy tables."""
    rng = np.random.default_rng(seed)
    sizes = {name: int(rng.integers(2, 4)) for name in [*"ABC", *effects(5)]}
    nodes = [js.Node(x, range(sizes[x]), [], oracle.random_table(rng, (sizes[x],))) for x in "ABC"]
    for i, name in enumerate(effects(5)):
        parents = [str(x) for x in rng.permutation([*"ABC"])[: rng.integers(3)]]
        parents += [f"E{rng.integers(i)}"] if i and rng.random() < 0.3 else []
        shape = [sizes[x] for x in (*parents, name)]
        table = oracle.random_table(rng, shape, zeros=0.25)
        if rng.random() < 0.3:
            links = [oracle.random_table(rng, (size, shape[-1]), 0.3) for size in shape[:-1]]
            table = js.noisy_max(links, oracle.random_table(rng, shape[-1:]))
        nodes.append(js.Node(name, range(sizes[name]), parents, table))
    on = {name: list(range(rng.integers(1, sizes[name]), sizes[name])) for name in effects(5)}
    return js.Network(nodes, [rule(on, None)], unsatisfiable="exclude")


@pytest.mark.parametrize(
    "rule", [*RULES, between(0, 0), between(5, 5), between(0, 4), between(4, 5)]
)
def test_closed_forms_agree_with_enumeration(rule):
    for seed in range(10):
        if oracle.joint(net := tangled(seed, rule)).any():
            result = js.shield(net, "hidden-state")
            assert result.error < 5e-12
            assert_agrees(result.network, net, oracle.random_rows(seed, net, 1, 0.15)[0])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("chances", [(1 - 1e-9, 1e-3), (1e-30, 1e-60), (0.5, 0.4)])
def test_extreme_tables_leave_the_parents_alone(rule, chances):
    n = 150
    priors = np.linspace(0.001, 0.02, n)
    found = js.marginals(star(priors, [list(chances)] * n, rule))
    np.testing.assert_allclose([found[f"S{i}", "yes"] for i in range(n)], priors, rtol=1e-9)
    assert found.log_evidence == pytest.approx(0, abs=1e-9)


def test_wide_groups_with_a_forced_node():
    priors, chances = rare(40)
    chances[7, 0], chances[9, 1] = 1, 0
    for kind in "at most one", "exactly one":
        found = js.marginals(star(priors, chances, KINDS[kind]), nodes=effects(40)).packed[::2]
        given = priors.copy()
        given[7] = 0
        expected = (1 - priors[7]) * formula(kind, given, chances.clip(0, 0.5))
        np.testing.assert_allclose(found, expected + priors[7] * np.eye(40)[7], rtol=1e-9)


def test_at_least_one_along_a_chain_of_effect_nodes():
    n = 40
    priors, chances = rare(n)
    net = star(priors, chances, js.at_least_one)
    links = {f"E{i}": np.c_[[0.5, 0.4], chances[i]] for i in range(1, n)}
    nodes = [
        binary(name, [f"S{name[1:]}", f"E{int(name[1:]) - 1}"], links[name])
        if (name := node.name) in links
        else node
        for node in net.nodes
    ]
    found = js.marginals(net.replace(nodes=nodes))
    np.testing.assert_allclose([found[f"S{i}", "yes"] for i in range(n)], priors, rtol=1e-9)
    assert found["E0", "yes"] == pytest.approx(formula("at least one", priors, chances)[0])


def test_at_least_one_of_wide_noisy_or_nodes():
    n = 60
    priors, chances = rare(n)
    causes = [binary(f"S{i}", [], prior) for i, prior in enumerate(priors)]
    gates = [
        js.Node(f"G{k}", YES_NO, [f"S{i}" for i in half], js.noisy_or(chances[half, 0], 0.05))
        for k, half in enumerate(np.split(np.arange(n), 2))
    ]
    net = js.Network(causes + gates, [js.at_least_one(["G0", "G1"], "yes")])
    found = js.marginals(net)
    np.testing.assert_allclose([found[f"S{i}", "yes"] for i in range(n)], priors, rtol=1e-9)
    # P(G0) = E[(1 - q0) / (1 - q0 q1)], as a geometric series.
    powers = np.arange(400)[:, None]
    moments = 1 - priors + priors * (1 - chances[:, 0]) ** powers
    first, second = (0.95 ** powers[:, 0] * half.prod(axis=1) for half in np.split(moments, 2, 1))
    assert found["G0", "yes"] == pytest.approx(-np.diff(first) @ second[:-1], rel=1e-9)


def test_effect_nodes_that_share_a_table_are_exact_for_any_count():
    n, chance = 40, np.array([0.2, 0.03])
    priors, _ = rare(n)
    net = star(priors, [chance] * n, between(3, 6))
    others, expected = count_distribution(priors[1:]), 0
    for own, weight in enumerate([priors[0], 1 - priors[0]]):
        for k in range(n):
            given = chance[[own] + [0] * k + [1] * (n - 1 - k)]
            expected += weight * others[k] * on_given_parents(given, 3, 6)[0]
    for model in net, js.shield(net, "hidden-state").network:
        found = js.marginals(model)
        assert found.exact
        assert (found["S0", "yes"], found["E0", "yes"]) == pytest.approx(
            (priors[0], expected), 1e-9
        )


def test_tables_that_differ_only_in_tiny_entries_are_not_shared():
    nodes = []
    for i in range(5):
        nodes.append(binary(f"S{i}", [], 0.3))
        nodes.append(js.Node(f"E{i}", YES_NO, [f"S{i}"], [[1, 1e-20 * (i + 1)], [1, 1e-20]]))
    net = js.Network(nodes, [js.count_between(effects(5), "yes", 2, 3)])
    assert_agrees(js.shield(net, "hidden-state").network, net)
