"""Few nodes with many labels: counts swept label by label, over the nodes' indicators."""

import jax
import numpy as np
import pytest

import jaxshield as js
from benchmarks.counting import different, matchings
from jaxshield.engine import indicators
from jaxshield.shielding.groups import enforcement
from jaxshield.shielding.groups.hypergraph import Hypergraph
from tests import oracle
from tests.compiling import jit


@pytest.fixture
def rewrites(monkeypatch):
    """Take indicators however small the group, and list the tasks that were run on them."""
    Enforcement, Rewritten, tasks = enforcement.Enforcement, indicators.Rewritten, []

    def by_labels(self):
        if self.tables:
            counts = filter(enforcement.is_count, self.rules)
            rules = enforcement.on_indicators(self.sizes, self._counted_nodes, counts)
            return Enforcement((2,) * sum(self.sizes[v] for v in self._counted_nodes), rules, (), 0)

    def result(self, *arguments, original=Rewritten.result):
        tasks.append(self.task.kind)
        return original(self, *arguments)

    monkeypatch.setattr(enforcement, "_TRIVIAL", 0)
    monkeypatch.setattr(Hypergraph, "held_states", lambda *_: np.array([np.inf]))
    monkeypatch.setattr(Enforcement, "_by_labels", property(by_labels))
    monkeypatch.setattr(Enforcement, "gains_from", lambda *_: False)
    monkeypatch.setattr(indicators, "_gains", lambda *_: True)
    monkeypatch.setattr(Rewritten, "result", result)
    return tasks


def tangled(seed):
    """Counted nodes with parents, children and arcs among them, and rules of all kinds."""
    rng = np.random.default_rng(seed)

    def node(name, states, parents=()):
        table = rng.dirichlet([2] * len(states), [len(nodes[p].states) for p in parents])
        nodes[name] = js.Node(name, states, list(parents), table)

    nodes, names = {}, ["A", "B", "C", "D"]
    node("Cause", ["a", "b"])
    for i, name in enumerate(names):
        parents = ["Cause"] * (rng.random() < 0.4) + names[:i][-1:] * (rng.random() < 0.3)
        node(name, rng.permutation(list("vwxyz"))[: rng.integers(3, 6)].tolist(), parents)
    node("Sign", ["a", "b"], ["A"])
    node("Both", ["a", "b"], ["B", "D"])
    on = {name: list(nodes[name].states[:2]) for name in names[1:]}
    weights = js.Constraint(["A", "C"], rng.random([len(nodes[n].states) for n in "AC"]))
    more = [[], [js.count_between(on, low=1, high=2)], [weights]][seed % 3]
    findings = {"C": nodes["C"].states[1]} if seed % 4 == 3 else {}
    rules = [js.all_different(names), *more]
    return js.Network(list(nodes.values()), rules, findings=findings, unsatisfiable="exclude")


@pytest.mark.parametrize("seed", range(8))
def test_queries_match_enumeration(rewrites, seed):
    net = tangled(seed)
    cases = [{}, *oracle.random_rows(seed, net, 3, observed=0.3)]
    cases = [{n: x for n, x in case.items() if n not in net.findings} for case in cases]
    together = js.marginals(net, cases, impossible="nan")
    for row, case in enumerate(cases):
        table, log_evidence = oracle.posterior(net, case)
        if not np.isfinite(log_evidence):
            assert js.log_evidence(net, case) == -np.inf
            continue
        found = js.marginals(net, case)
        for name in net.names:
            expected = oracle.project(net, table, [name])
            np.testing.assert_allclose(found[name], expected, atol=1e-12)
            np.testing.assert_allclose(together[name][row], expected, atol=1e-12)
        assert js.log_evidence(net, case) == pytest.approx(log_evidence, abs=1e-10)
        assert table[tuple(js.most_probable(net, case).codes)] == pytest.approx(table.max())
        pair = oracle.project(net, table, ["A", "D"])
        np.testing.assert_allclose(js.joint(net, ["A", "D"], case).values, pair, atol=1e-12)
        best = js.most_probable(net, case, nodes=["A", "D"]).codes
        assert pair[tuple(best)] == pytest.approx(pair.max())
    assert {"marginals", "max"} <= set(rewrites)


@pytest.mark.parametrize("seed", [1, 2])
def test_sensitivity_matches_that_without_indicators(request, seed):
    def slopes():
        found = js.sensitivity(tangled(seed), "Cause", "a", {"Sign": "b"})
        return np.concatenate([np.ravel(x) for x in found.values()])

    expected, tasks = slopes(), request.getfixturevalue("rewrites")
    np.testing.assert_allclose(slopes(), expected, atol=1e-12)
    assert "derivatives" in tasks


def tables_of(net, names):
    """With the labels in order."""
    return np.array([np.asarray(net[n].table)[np.argsort(net[n].states)] for n in names])


@pytest.mark.parametrize(("count", "values", "own"), [(10, 30, None), (6, 60, None), (9, 40, 25)])
def test_many_labels_match_a_permanent(count, values, own):
    net, names, expected, _ = different(count, values, own)
    marginals = expected()[0]
    np.testing.assert_allclose(js.marginals(net, nodes=names).packed, marginals, rtol=1e-9)
    assert js.plan(net).cost < 2**count * values * 1000
    first = {name: net[name].states[0] for name in names[:1]}
    assert js.log_evidence(net, first) == pytest.approx(np.log(marginals[0]))


def test_likelihoods_and_observed_children():
    net, names, _, _ = different(8, 30)
    likely = np.random.default_rng(0).random((8, 30))
    tables = np.array([net[name].table for name in names]) * likely
    order = np.array([np.argsort(net[name].states) for name in names])
    expected = matchings(np.take_along_axis(tables, order, 1))[0]
    own = dict(zip(names, likely, strict=True))
    signs = [js.Node(f"S{n}", [0, 1], [n], np.c_[x, 1 - x]) for n, x in own.items()]
    net = js.Network([*net.nodes, *signs], net.constraints)
    for evidence in {s.name: 0 for s in signs}, {n: js.Likelihood(x) for n, x in own.items()}:
        found = js.marginals(net, evidence, nodes=names).packed.reshape(8, 30)
        np.testing.assert_allclose(np.take_along_axis(found, order, 1), expected, rtol=1e-9)


def test_hidden_children_follow_from_their_parents():
    net, names, expected, _ = different(10, 30)
    first, second = np.random.default_rng(0).dirichlet([1, 1], 30), np.array([[0.9, 0.1], [0, 1]])
    nodes = [js.Node(f"Child{name}", [0, 1], [name], first) for name in names]
    nodes += [js.Node(f"Last{name}", [0, 1], [f"Child{name}"], second) for name in names]
    family = js.Network([*net.nodes, *nodes], net.constraints)
    assert js.plan(family).cost < 2 * js.plan(net).cost
    found = js.marginals(family)
    found = [found[f"Last{name}"] for name in names]
    np.testing.assert_allclose(found, expected()[0].reshape(10, 30) @ first @ second)


def test_a_node_with_labels_of_its_own_changes_nothing():
    net, names, expected, _ = different(7, 30)
    nodes = [*net.nodes, js.Node("Other", ["a", "b", "c"], table=[0.2, 0.3, 0.5])]
    net = js.Network(nodes, [js.all_different([*names, "Other"])])
    found = js.log_evidence(net, {"X0": net["X0"].states[0]})
    assert found == pytest.approx(np.log(expected()[0][0]))


def test_the_best_state_is_the_best_assignment():
    from scipy.optimize import linear_sum_assignment

    net, names, _, _ = different(10, 30)
    expected = linear_sum_assignment(-np.log(tables_of(net, names)))[1]
    best = js.most_probable(net).states
    assert [best[name] for name in names] == expected.tolist()


def test_samples_differ_and_follow_the_marginals():
    net, names, expected, _ = different(8, 30)
    drawn = js.sample(net, 3000, seed=0)
    codes = drawn.codes[:, [drawn.names.index(name) for name in names]]
    labels = np.array([net[name].states for name in names])[np.arange(8), codes]
    assert (np.diff(np.sort(labels)) > 0).all()
    shares = (codes[..., None] == np.arange(30)).mean(axis=0)
    np.testing.assert_allclose(shares.ravel(), expected()[0], atol=0.02)


def test_traced_logits_of_chances_that_float32_cannot_hold():
    """All nodes want label 0, so each gets it as often as any other."""
    names, table = [f"X{i}" for i in range(6)], np.r_[1, np.full(29, 1e-60)]
    net = js.Network([js.Node(n, range(30), table=table) for n in names], [js.all_different(names)])
    logits = dict.fromkeys(names, np.log(table).astype("float32"))
    found = jit(lambda x: js.marginals(js.from_logits(net, x), nodes="X0").packed)(logits)
    np.testing.assert_allclose(found, np.r_[1 / 6, np.full(29, 5 / 6 / 29)], rtol=1e-3)


def test_traced_tables_and_rows():
    """By the logits of a table, ln P(evidence) has the slope: posterior less prior."""
    net, names, _, _ = different(6, 30)
    tables, case = tables_of(net, names), {"X0": 2}
    given = np.vstack([tables[0] * np.eye(30)[2], tables[1:]])
    posterior, prior = matchings(given)[0], matchings(tables)[0]
    assert js.plan(net).cost < 1e7
    with jax.enable_x64():
        score = jax.grad(lambda logits: js.log_evidence(js.from_logits(net, logits), case))
        slopes = jit(score)(js.to_logits(net))
        codes = np.array([[net["X0"].states.index(2)], [-1]])
        found = jit(lambda c: js.marginals(net, js.Cases(["X0"], c), nodes="X1").packed)(codes)
    for name, expected in zip(names, posterior - prior, strict=True):
        np.testing.assert_allclose(slopes[name], expected[list(net[name].states)], atol=1e-10)
    expected = np.array([posterior[1], prior[1]])[:, list(net["X1"].states)]
    np.testing.assert_allclose(found, expected, rtol=1e-9)
