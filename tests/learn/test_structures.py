import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2_contingency, entropy

import jaxshield as js
from jaxshield.learn import counting
from jaxshield.learn.structure import measures
from tests import oracle
from tests.learn.planted import arcs, hidden_cause, noisy, singly_connected, with_blanks


def information(frame, a, b, given=()):
    rows = frame[list({a, b, *given})].dropna()

    def h(*names):
        return entropy(rows.value_counts(list(set(names)))) if names else 0

    return h(a, *given) + h(b, *given) - h(a, b, *given) - h(*given)


@pytest.mark.parametrize("given", [[], ["a"], ["a", "c"]])
@pytest.mark.parametrize("block", [4096, 5])
def test_dependence_equals_its_definition_with_blanks_and_wide_columns(given, block, monkeypatch):
    monkeypatch.setattr(counting, "_BLOCK_STATES", block)
    monkeypatch.setattr(counting, "_INDICATORS_AT_ONCE", block**2 * 10)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, [2, 3, 4, 1, 40, 3], (300, 6)), columns=list("abcdef"))
    frame[list("ace")] = with_blanks(frame[list("ace")], 0.2)
    found = js.learn.dependence(frame, given, bands=False)
    expected = [[information(frame, a, b, given) for b in found.names] for a in found.names]
    np.testing.assert_allclose(found.values, expected, atol=1e-12)
    assert set(found.names) == set(frame) - set(given)
    assert found.rows[-1, -2] == len(frame[["e", *given]].dropna())


@pytest.mark.parametrize("given", [[], [0], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("weighted", [False, True])
def test_one_column_against_others_equals_the_definition(given, weighted, monkeypatch):
    monkeypatch.setattr(measures, "_TALLIED_AT_ONCE", 300)
    rng, others = np.random.default_rng(0), [6, 3, 4, 7]
    frame = pd.DataFrame(rng.integers(0, [2, 3, 4, 1, 25, 3, 2, 3], (150, 8)))
    frame[[0, 5, 6]] = with_blanks(frame[[0, 5, 6]], 0.2)
    times = rng.integers(1, 1 + 3**weighted, 150)
    cases = js.learn.read_cases(frame, bands=False, weights=times if weighted else None)
    found = measures.one_against(cases, 5, others, given)
    repeated = frame.loc[frame.index.repeat(times)]
    expected = [information(repeated, 5, other, given) for other in others]
    np.testing.assert_allclose(found.information, expected, atol=1e-12)
    pairs = measures.all_pairs(cases, [5, *others], given)
    np.testing.assert_allclose(found, np.array(pairs)[:, 0, 1:], atol=1e-10)


@pytest.mark.parametrize("size", [3, 35])
def test_p_values_are_those_of_the_g_test(size):
    frame = pd.DataFrame(np.random.default_rng(1).integers(0, [size, 4], (500, 2)))
    expected = chi2_contingency(pd.crosstab(frame[0], frame[1]), lambda_="log-likelihood").pvalue
    found = pickle.loads(pickle.dumps(js.learn.dependence(frame, bands=False)))
    assert found.p_values[0, 1] == pytest.approx(expected)
    assert f"{found['0', '1']:.4f}  0 - 1" in repr(found)


@pytest.mark.parametrize("seed", range(3))
def test_the_spanning_tree_is_the_likeliest_of_all_trees(seed):
    frame = js.sample(oracle.random_network(seed, nodes=5), 200, seed=seed).to_frame()
    root, *rest = frame.columns
    h = {(a, b): entropy(frame.value_counts(list({a, b}))) for a in frame for b in frame}
    best, trees = -np.inf, 0
    for choice in itertools.product(frame.columns, repeat=4):
        parent, reached = dict(zip(rest, choice, strict=True)), {root}
        for _ in rest:
            reached |= {child for child in rest if parent[child] in reached}
        if len(reached) == 5:
            trees += 1
            best = max(best, -h[root, root] - sum(h[c, p] - h[p, p] for c, p in parent.items()))
    net = js.learn.spanning_tree(frame, rest[1], pseudocount=0)
    assert trees == 5**3 and net[rest[1]].parents == ()
    assert js.log_evidence(net, frame).mean() == pytest.approx(best)


def test_unrelated_columns_join_the_tree_in_a_fixed_way():
    pairs = [(0, 0)] * 3 + [(0, 1), (1, 0)] + [(1, 1)] * 3
    frame = pd.DataFrame([(a, b, c, 0) for c in (0, 1) for a, b in pairs], columns=list("ABCK"))
    values = js.learn.dependence(frame).values[np.triu_indices(4, 1)]
    assert values[0] == pytest.approx(0.130812036) and not values[1:].any()
    net = js.learn.spanning_tree(frame, pseudocount=0)
    assert arcs(net) == {("A", "B"), ("A", "C"), ("A", "K")}
    assert js.log_evidence(net, frame).sum() == pytest.approx(-31.1780721)


def test_the_augmenting_tree_is_rooted_in_a_feature():
    counts = [729, 81, 72, 18, 72, 8, 16, 4, 4, 16, 8, 72, 18, 72, 81, 729]
    rows = np.repeat(list(itertools.product([0, 1], repeat=4)), counts, axis=0)
    frame = pd.DataFrame(rows, columns=list("CXYZ"))
    found = js.learn.dependence(frame, "C")
    expected = [0.00390041851, 0.00423287136, 4.46819105e-05]
    assert [found["X", "Y"], found["Y", "Z"], found["X", "Z"]] == pytest.approx(expected)
    naive = {("C", feature) for feature in "XYZ"}
    assert arcs(js.learn.tree_augmented(frame, "C")) == naive | {("X", "Y"), ("Y", "Z")}
    assert arcs(js.learn.tree_augmented(frame, "C", root="Z")) == naive | {("Z", "Y"), ("Y", "X")}
    with pytest.raises(js.OptionError, match="is the target"):
        js.learn.tree_augmented(frame, "C", root="C")


def test_naive_bayes_and_a_state_that_it_never_saw():
    colours = ["red", "red", "red", "blue", "red", "blue", "blue", "blue"]
    frame = pd.DataFrame({"C": [0] * 4 + [1] * 4, "Colour": colours, "Y": [0, 0, 1, 1, 1, 1, 1, 0]})
    net = js.learn.naive_bayes(frame, "C", pseudocount=0)
    with pytest.raises(js.EvidenceError, match="row 0, 'green' is not a state of 'Colour'"):
        js.marginals(net, [{"Colour": "green", "Y": 1}])
    assert js.marginals(net, {"Colour": None, "Y": 1})["C", 1] == pytest.approx(0.6)
    assert js.learn.naive_bayes(frame, "C")["Y"].table[1, 1] == pytest.approx(4 / 6)
    with pytest.raises(js.ModelError, match=r"no column 'Color'\. Did you mean 'Colour'"):
        js.learn.naive_bayes(frame, "Color")


def test_a_chain_is_recovered_through_blanks():
    rng, columns = np.random.default_rng(0), {}
    last = rng.integers(0, 2, 3000)
    for name in "ABCD":
        columns[name] = last = noisy(rng, last, 0.1)
    frame = with_blanks(pd.DataFrame(columns), 0.3)
    for learn in js.learn.spanning_tree, js.learn.dependency_network:
        net = learn(frame)
        assert arcs(net) == {("A", "B"), ("B", "C"), ("C", "D")}
        np.testing.assert_allclose(net["C"].table, [[0.9, 0.1], [0.1, 0.9]], atol=0.03)


def test_the_dependency_network_has_loops_no_idle_arc_and_a_cap():
    frame = hidden_cause(4000).assign(noise=np.random.default_rng(5).integers(0, 3, 4000))
    net = js.learn.dependency_network(frame)
    assert not singly_connected(net) and not any("noise" in arc for arc in arcs(net))
    assert sum({a, b} < set("BCD") for a, b in arcs(net)) == 3
    capped = js.learn.dependency_network(frame, max_parents=1)
    assert max(len(node.parents) for node in capped.nodes) == 1


def test_one_column_and_one_row():
    frame = pd.DataFrame({"A": ["x"]})
    for learn in js.learn.spanning_tree, js.learn.dependency_network:
        assert learn(frame)["A"].table.tolist() == [1]
    assert len(js.learn.tree_augmented(frame, "A")) == 1
    for direction in "backward", "forward":
        assert js.learn.select_nodes(frame, "A", direction).steps == ()


def test_a_learner_gives_the_tables_and_experience_that_fit_does():
    frame = hidden_cause(30)
    net = js.learn.tree_augmented(frame, "Y", pseudocount=0.5)
    bare = js.Network([js.Node(node.name, node.states, node.parents) for node in net.nodes])
    for node in js.fit(bare, frame, pseudocount=0.5).network.nodes:
        np.testing.assert_allclose(net[node.name].table, node.table, rtol=1e-14)
        np.testing.assert_allclose(net[node.name].experience, node.experience, rtol=1e-14)
