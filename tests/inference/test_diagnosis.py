"""Networks with many noisy leaves, which are lowered case by case."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxshield as js
from benchmarks.diagnosis import error_of, log_joint, network, random_case
from jaxshield.engine.runtime import solver
from jaxshield.engine.runtime.cache import Cache
from jaxshield.inference.diagnosis import best, covering
from jaxshield.lowering.noisy import blanks, leaves, sweep
from jaxshield.lowering.noisy.reuse import Reused
from tests import oracle
from tests.inference.models import check_best, check_best_of_rows

KINDS = ["roots", "zeros", "parents", "constraint", "findings"]
DISEASES = [f"D{i}" for i in range(5)]


@pytest.fixture
def by_case(monkeypatch):
    """Take the leaves out of even the smallest network, and never go back to one graph."""
    monkeypatch.setattr(leaves, "_FEW_LINKS", 0)
    monkeypatch.setattr(leaves, "_raise_the_cost", lambda *_: True)
    monkeypatch.setattr(leaves, "HOPELESS", -1)


def small(kind, seed):
    """Five diseases of two or three states, and five noisy-max findings of any order."""
    rng, nodes = np.random.default_rng(seed), []
    sizes = dict(zip(DISEASES, rng.integers(2, 4, 5).tolist(), strict=True))

    def table(*shape):
        return oracle.random_table(rng, shape, zeros=0.3 * (kind == "zeros"))

    def noisy(name, size, parents):
        order, links = rng.permutation(size), [table(sizes[p], size) for p in parents]
        for link in links if seed % 2 else ():
            link[0] = np.eye(size)[order[0]]
        return js.Node(name, range(size), parents, js.noisy_max(links, table(size), order=order))

    for i, (name, size) in enumerate(sizes.items()):
        above = [] if kind in ("roots", "zeros") else DISEASES[: min(i, 3)][-rng.integers(1, 3) :]
        above = above if i != 4 else []
        plain = js.Node(name, range(size), above, table(*map(sizes.get, above), size))
        nodes.append(noisy(name, size, above) if above and i == 2 else plain)
    for i in range(5):
        parents = rng.permutation(DISEASES)[: rng.integers(0, 5)].tolist()
        nodes.append(noisy(f"F{i}", int(rng.integers(2, 4)), parents))
    rules = [js.at_most_one(["D2", "D3"], 1)] * (kind == "constraint")
    findings = {"F0": 1, "F1": 0, "D1": 1} if kind == "findings" else {}
    return js.Network([nodes[i] for i in rng.permutation(10)], rules, findings)


def rows_for(net, seed, count=5):
    rows = oracle.random_rows(seed, net, count, observed=0.6)
    rows = [
        {k: v for k, v in row.items() if k[0] == "F" or i % 3 == 2} for i, row in enumerate(rows)
    ]
    return [*rows, {}]


def possible_rows(net, seed):
    return [row for row in rows_for(net, seed) if oracle.posterior(net, row)[1] > -np.inf]


each = pytest.mark.parametrize(("kind", "seed"), [(kind, s) for kind in KINDS for s in range(2)])


@each
def test_marginals_agree_with_enumeration(kind, seed, by_case, monkeypatch):
    monkeypatch.setattr(sweep, "_NARROW_BLOCK", 1 + seed % 3)
    net = small(kind, seed)
    rows = rows_for(net, seed)
    found = js.marginals(net, rows, impossible="nan")
    assert "each case" in js.plan(net, rows).route
    for number, row in enumerate(rows):
        assert_allclose(found.log_evidence[number], oracle.posterior(net, row)[1], atol=1e-12)
        for name, expected in oracle.marginals(net, row).items():
            assert_allclose(found[name][number], expected, atol=1e-12)


@each
def test_other_queries_agree_with_enumeration(kind, seed, by_case, monkeypatch):
    monkeypatch.setattr(blanks, "_PLANNING", -np.inf)  # Blank leaves go one at a time.
    net = small(kind, seed)
    row = {name: label for name, label in possible_rows(net, seed)[0].items() if name != "F4"}
    for name in "F4", "D0":
        row[name] = js.Likelihood(np.arange(1.0, len(net[name].states) + 1))
    table, found = oracle.posterior(net, row)[0], js.marginals(net, row)
    for name in net:
        assert_allclose(found[name], oracle.project(net, table, [name]), atol=1e-12)
    names = ["F3", "D4", "D2"]
    assert_allclose(js.joint(net, names, row).values, oracle.project(net, table, names), atol=1e-12)
    samples = js.sample(net, 4000, row)
    for name, codes in zip(samples.names, samples.codes.T, strict=True):
        assert (codes == 1).mean() == pytest.approx(found[name, 1], abs=0.04)


@each
@pytest.mark.parametrize("way", ["tables", "program", "chains"])
def test_the_best_state_agrees_with_enumeration(kind, seed, way, by_case, monkeypatch):
    net = small(kind, seed)
    if way == "program":
        monkeypatch.setattr(best, "_QUICK", -1)
    if way == "chains":
        monkeypatch.setattr(best, "_MOST_ENTRIES", 0)
    choices = [["D3", "D0"]] if way == "chains" else [None, DISEASES, ["F2", "D1", "F4"]]
    for nodes in choices:
        check_best_of_rows(net, rows_for(net, seed, 3), nodes)


@pytest.mark.parametrize("seed", range(4))
def test_the_best_of_rare_diseases_is_the_best_of_all_their_sets(seed, by_case, monkeypatch):
    monkeypatch.setattr(best, "_QUICK", [np.inf, -1][seed % 2])
    net = network(10, 40, (2, 7), levels=2 + seed // 2 % 2, seed=seed)
    seen, diseases = random_case(net, 8, 12, seed), list(net.names[:10])
    alone = js.Network([net[name] for name in diseases])
    scores = {True: oracle.joint(alone), False: oracle.joint(alone)}
    for node in net.nodes[10:]:
        table = oracle.dense_table(net, node)
        own = table[..., seen[node.name]] if node.name in seen else table.max(axis=-1)
        for everything in {True, node.name not in seen}:
            scores[everything] = scores[everything] * oracle.spread(alone, node.parents, own)
    for everything, table in scores.items():
        found = js.most_probable(net, seen, nodes=None if everything else diseases)
        assert_allclose(found.log_probability, np.log(table.max()))
        assert_allclose(table[*found.codes[:10]], table.max())


@each
def test_derivatives_agree_with_those_of_one_graph(kind, seed, request):
    net = small(kind, seed)
    rows = possible_rows(net, seed)

    def answers(net):
        slopes = [js.sensitivity(net, name, 1, rows[:2]) for name in ("D4", "F3")]
        return slopes, js.mutual_information(net, "D3", rows[:2])

    expected = answers(net)
    request.getfixturevalue("by_case")
    found = answers(small(kind, seed))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), found, expected)


def test_traced_tables_have_the_gradients_of_one_graph(request):
    kind = "zeros"
    row = possible_rows(small(kind, 0), 0)[0]

    def loss(net):
        found = js.marginals(net, row)
        return found.log_evidence + found.packed @ np.sin(np.arange(len(found.packed)))

    with jax.enable_x64(True):
        expected = jax.jit(jax.value_and_grad(loss))(small(kind, 0))
        request.getfixturevalue("by_case")
        found = jax.jit(lambda net: jax.value_and_grad(loss)(net))(small(kind, 0))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), found, expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("roots", {"method": "em"}),
        ("parents", {"loss": "squared", "targets": "F2"}),
        ("constraint", {}),
        ("findings", {"loss": "conditional", "targets": "F2"}),
    ],
)
def test_a_fit_takes_the_steps_that_it_takes_on_one_graph(kind, options, request):
    net = small(kind, 1)
    cases = js.sample(net, 6, seed=1).to_frame().drop(columns=DISEASES)
    expected = js.fit(net, cases, max_iterations=2, **options)
    request.getfixturevalue("by_case")
    found = js.fit(small(kind, 1), cases, max_iterations=2, **options)
    assert_allclose(found.history[0], expected.history[0])
    assert found.history[-1] > found.history[0]
    if options.get("method") == "em":
        assert_allclose(found.history, expected.history)
    total = sum(oracle.posterior(found.network, row)[1] for row in cases.to_dict("records"))
    assert_allclose(found.log_likelihood, total)


@pytest.fixture(scope="module")
def large():
    return network(150, 600, (5, 15))


@pytest.mark.parametrize(
    ("causes", "shape"), [((5, 15), {"levels": 3}), ((30, 60), {}), ((30, 60), {"risks": 2})]
)
def test_a_large_network_agrees_with_quickscore(causes, shape):
    net = network(120, 300, causes, **shape)
    seen = random_case(net, 10, 270)
    found = js.marginals(net, seen)
    values = {name: found[name, 1] for name in net} | {"evidence": found.log_evidence}
    blank = next(name for name in net if name[0] == "F" and name not in seen)
    assert error_of(net, seen, values, ["D7", blank]) < 1e-11


def test_rare_findings_keep_their_digits():
    names = [f"D{i}" for i in range(40)]
    nodes = [js.Node(name, [0, 1], table=[1 - 1e-30, 1e-30]) for name in names]
    nodes += [js.Node(f"F{i}", [0, 1], names, js.noisy_or([0.5] * 40)) for i in range(1200)]
    net = js.Network(nodes)
    assert_allclose(js.marginals(net, nodes="F0")["F0", 1], 2e-29, rtol=1e-12)
    seen = {f"F{i}": int(i < 3) for i in range(1199)}
    found = js.marginals(net, seen)
    # One disease is present: any two are less probable by a factor below 1e-390.
    assert_allclose(found.log_evidence, np.log(4e-29) + 1199 * np.log(0.5))
    assert_allclose([found["D0", 1], found["F1199", 1]], [1 / 40, 0.5])


def test_the_best_state_of_a_large_network_beats_its_neighbours(large):
    seen = random_case(large, 12, 300)
    found = js.most_probable(large, seen)
    assert_allclose(found.log_probability, log_joint(large, found.states))
    for name in np.random.default_rng(0).choice([n for n in large if n not in seen], 10):
        changed = found.states | {name: 1 - found.states[name]}
        assert log_joint(large, changed) < found.log_probability


def test_no_rows_repeated_rows_and_float32(large):
    seen = random_case(large, 5, 50)
    assert js.marginals(large, js.Cases(["F0"], np.zeros((0, 1), int)))["D0"].shape == (0, 2)
    found = js.marginals(large, [seen, {}, seen], dtype="float32")
    assert found.packed.dtype == np.float32
    assert_allclose(found.packed[2], js.marginals(large, seen).packed, rtol=1e-5, atol=1e-30)


def test_too_many_findings_that_are_on_are_refused(large):
    with pytest.raises(js.TooLarge, match="300 noisy nodes are observed on") as refusal:
        js.log_evidence(large, [{}, random_case(large, 300, 0)])
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)
    with pytest.raises(js.TooLarge, match="300 noisy nodes that are observed on"):
        js.most_probable(large, random_case(large, 300, 0))
    with pytest.raises(js.TooLarge, match=r"590 unobserved noisy nodes.*nodes="):
        js.marginals(large, random_case(large, 10, 0), work_limit=1e5)


def test_fewer_nodes_are_advised_only_where_they_help(large):
    with pytest.raises(js.TooLarge, match="observed on") as refusal:
        js.marginals(large, random_case(large, 300, 0))
    assert "nodes=" not in str(refusal.value)
    seen = random_case(large, 8, 0)
    with pytest.raises(js.TooLarge, match=r"unobserved ones.*nodes="):
        js.most_probable(large, seen)
    assert js.most_probable(large, seen, nodes=large.names[:150]).log_probability < 0


@pytest.mark.parametrize("gap", [1e-7, 1e-9])
@pytest.mark.parametrize("seed", range(6))
def test_the_integer_program_tells_near_ties_apart(seed, gap):
    rng = np.random.default_rng(seed)
    factors = [((v,), np.array([0, -2 + gap * rng.random()])) for v in range(10)]
    causes = [rng.permutation(10)[:5].tolist() for _ in range(8)]
    on = [
        covering.LeafOn(0.01, {v: np.array([0, 0.5 + gap * rng.random()]) for v in own})
        for own in causes
    ]

    def score(states):
        pushes = [x.push + sum(own[states[v]] for v, own in x.causes.items()) for x in on]
        return (
            sum(t[states[v]] for (v,), t in factors) + np.log(1 - np.exp(-np.array(pushes))).sum()
        )

    found = covering.best_cover(dict.fromkeys(range(10), 2), factors, on, np.inf)
    assert score(found) > max(map(score, np.ndindex(*[2] * 10))) - 3e-11


def test_the_engine_takes_over_from_a_program_that_runs_out_of_time(by_case, monkeypatch):
    monkeypatch.setattr(best, "_QUICK", -1)
    monkeypatch.setattr(covering, "_WORK_A_SECOND", np.inf)
    net = network(6, 6, (3, 5))
    seen = random_case(net, 6, 0)
    found = js.most_probable(net, seen)
    check_best(net, seen, found.names, found.states, found.log_probability)
    monkeypatch.setattr(best, "_MOST_ENTRIES", 0)
    monkeypatch.setattr(leaves, "HOPELESS", 40)  # One graph could be tried next, but is not.
    with pytest.raises(js.TooLarge, match=r"did not end.*work_limit="):
        js.most_probable(net, seen)


def test_a_fit_plans_each_of_many_rows_once(by_case, monkeypatch):
    net = network(12, 30, (2, 4))
    rows = [random_case(net, 2, 5, seed) for seed in range(12)]
    made, original = [], solver.Solver.__init__
    monkeypatch.setattr(solver, "_SOLVERS", Cache(2))
    monkeypatch.setattr(solver.Solver, "__init__", lambda *x: made.append(original(*x)))
    counts = []
    for iterations in 1, 4:
        made.clear()
        js.fit(net, rows, max_iterations=iterations, method="em")
        counts.append(len(made))
    assert counts[1] < counts[0] + len(rows)


def test_what_is_reused_stays_within_its_room():
    reused, made = Reused(2), []
    for key in "abcabc":
        reused.fetch(key, lambda key=key: made.append(key), lambda _: 1)
    assert made == [*"abcc"]


def test_a_refusal_does_not_expand_the_leaves_that_play_no_part(monkeypatch):
    monkeypatch.setattr(leaves, "_MOST_IDLE_LINKS", 1000)
    net = network(60, 200, (20, 40))
    with pytest.raises(js.TooLarge):
        js.most_probable(net, random_case(net, 10, 0), nodes=net.names[:30], work_limit=1e5)
    assert "lowered" not in net.memo
