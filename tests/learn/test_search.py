import functools
import itertools
import math
import pickle
import warnings

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from jaxshield.learn.structure.searching import exhaustive
from tests.learn.planted import arcs, hidden_cause, noisy, with_blanks


def network(names, links, states=None):
    parents = {name: [a for a, b in links if b == name] for name in names}
    return js.Network([js.Node(n, states[n] if states else [0, 1], parents[n]) for n in names])


def planted(nodes, rows, seed):
    """A network with strong links, and its rows with the columns shuffled."""
    rng, made = np.random.default_rng(seed), []
    for number in range(nodes):
        parents = [made[at] for at in rng.permutation(number)[: rng.integers(1, 3)]]
        size = int(rng.integers(2, 4))
        table = rng.dirichlet(np.full(size, 0.4), [len(parent.states) for parent in parents])
        made.append(js.Node(f"N{number}", range(size), [p.name for p in parents], table))
    frame = js.sample(net := js.Network(made), rows, seed=seed).to_frame()
    return net, frame[rng.permutation(frame.columns)]


def scorer(frame, score):
    """The score of a family, from the definitions."""
    codes = {name: column.cat.codes.to_numpy() for name, column in frame.items()}

    @functools.cache
    def family(child, parents):
        names = [*parents, child]
        counts = np.zeros([len(frame[name].cat.categories) for name in names])
        np.add.at(counts, tuple(codes[name] for name in names), 1)
        q, r = (counts := counts.reshape(-1, counts.shape[-1])).shape
        if score == "bic":
            fit = sum(n * math.log(n / row.sum()) for row in counts for n in row if n)
            return fit - math.log(len(frame)) / 2 * q * (r - 1)
        cells = sum(math.lgamma(n + 1 / q / r) - math.lgamma(1 / q / r) for n in counts.flat)
        return cells - sum(math.lgamma(row.sum() + 1 / q) - math.lgamma(1 / q) for row in counts)

    return family


def obeys(child, parents, required=(), forbidden=(), tiers=(), max_parents=99):
    tier = {name: number for number, names in enumerate(tiers) for name in names}
    return (
        all(a in parents for a, b in required if b == child)
        and not any((parent, child) in forbidden for parent in parents)
        and not any(tier.get(parent, 0) > tier.get(child, 99) for parent in parents)
        and len(parents) <= max_parents
    )


def optimum(frame, score, knowledge):
    """Every graph fits some order: try each, with each node's best parents in it."""
    family = scorer(frame, score)

    @functools.cache
    def best(child, before):
        sets = (s for k in range(len(before) + 1) for s in itertools.combinations(before, k))
        return max((family(child, s) for s in sets if obeys(child, s, **knowledge)), default=-1e99)

    return max(
        sum(best(name, tuple(sorted(order[:at]))) for at, name in enumerate(order))
        for order in itertools.permutations(frame.columns)
    )


KNOWLEDGE = {
    "required": [("N4", "N0"), ("N5", "N4")],
    "forbidden": [("N0", "N1"), ("N2", "N3")],
    "tiers": [["N2", "N5"], ["N1"], ["N0"]],
    "max_parents": 2,
}


def test_scores_have_their_closed_forms():
    frame = pd.DataFrame({"A": [0, 0, 0, 1], "B": [0, 0, 1, 1]})
    net, bic = network("AB", [("A", "B")]), math.log(1 / 64) - 3 / 2 * math.log(4)
    assert js.learn.score(net, frame) == pytest.approx(bic)
    # A Pólya urn with a quarter of a ball for each cell draws the rows so.
    bdeu = math.log(1 / 4 * (5 / 4) / 2 * (1 / 4) / 3 * (1 / 4) / 4)
    assert js.learn.score(net, frame, "bdeu") == pytest.approx(bdeu)
    merged = frame[1:].assign(n=[2, 1, 1])
    assert js.learn.score(net, merged, "bdeu", weights="n") == pytest.approx(bdeu)
    # With a fifth row that shows only A = 1, P(A = 1) is 2/5.
    more = pd.concat([frame, pd.DataFrame({"A": [1]})])
    fit = math.log(0.6**3 * 0.4**2 * (2 / 3) ** 2 / 3)
    assert js.learn.score(net, more) == pytest.approx(fit - 3 / 2 * math.log(5), abs=1e-4)
    with pytest.raises(js.EvidenceError, match="has blanks"):
        js.learn.score(net, more, "bdeu")


@pytest.mark.parametrize("score", ["bic", "bdeu"])
def test_scores_agree_with_pgmpy(score):
    with warnings.catch_warnings(action="ignore"):
        scores = pytest.importorskip("pgmpy.structure_score")
        net, frame = planted(6, 400, seed=1)
        peer = scores.BIC(frame) if score == "bic" else scores.BDeu(frame, equivalent_sample_size=3)
        expected = sum(peer.local_score(node.name, node.parents) for node in net.nodes)
    assert js.learn.score(net, frame, score, equivalent_sample_size=3) == pytest.approx(expected)


def test_distance_agrees_with_the_enumeration_of_equivalence_classes():
    pairs, classes = list(itertools.combinations("ABCD", 2)), {}
    for ways in itertools.product([0, 1, -1], repeat=len(pairs)):
        links = {pair[::way] for pair, way in zip(pairs, ways, strict=True) if way}
        if nx.is_directed_acyclic_graph(nx.DiGraph(list(links))):
            skeleton = frozenset(map(frozenset, links))
            meetings = frozenset(
                (a, c, b)
                for (a, c), (b, d) in itertools.permutations(links, 2)
                if c == d and {a, b} not in skeleton
            )
            classes.setdefault((skeleton, meetings), []).append(links)
    assert len(classes) == 185
    graphs = [(links, set().union(*alike)) for alike in classes.values() for links in alike]
    nets, rng = [network("ABCD", links) for links, _ in graphs], np.random.default_rng(0)
    for first, (_, ours) in enumerate(graphs):
        for second in first - 1, rng.integers(len(graphs)):
            differing = {frozenset(arc) for arc in ours ^ graphs[second][1]}
            assert js.learn.distance(nets[first], nets[second]) == len(differing)
    with pytest.raises(js.ModelError, match="only one has 'D'"):
        js.learn.distance(nets[0], network("ABC", []))


@pytest.mark.parametrize("knowledge", [{}, KNOWLEDGE])
@pytest.mark.parametrize(("score", "seed"), [("bic", 0), ("bic", 1), ("bdeu", 2)])
def test_six_columns_get_the_optimum_by_either_search(score, seed, knowledge, monkeypatch):
    _, frame = planted(6, 600, seed)
    best = optimum(frame, score, knowledge)
    for most in exhaustive.MOST_COLUMNS, 0:
        monkeypatch.setattr(exhaustive, "MOST_COLUMNS", most)
        net = js.learn.search(frame, score=score, **knowledge)
        assert js.learn.score(net, frame, score) == pytest.approx(best, abs=1e-5)
        assert all(obeys(node.name, node.parents, **knowledge) for node in net.nodes)


@pytest.mark.parametrize(("score", "knowledge"), [("bic", {}), ("bdeu", KNOWLEDGE)])
def test_no_single_change_improves_on_a_climb(score, knowledge):
    _, frame = planted(10, 3000, seed=3)
    for name, size in ("Many", 14), ("More", 40):
        spread = np.random.default_rng(size).integers(size // 2, size=len(frame))
        frame[name] = pd.Categorical(2 * spread + frame.N1.cat.codes % 2)
    links = arcs(js.learn.search(frame, score=score, effort=0, **knowledge))
    family = scorer(frame, score)

    def total(links):
        families = [(n, tuple(sorted(a for a, b in links if b == n))) for n in frame]
        legal = nx.is_directed_acyclic_graph(nx.DiGraph(list(links)))
        legal = legal and all(obeys(*own, **knowledge) for own in families)
        return sum(family(*own) for own in families) if legal else -np.inf

    changed = [links ^ {arc} for arc in itertools.permutations(frame, 2)]
    changed += [links ^ {arc, arc[::-1]} for arc in links]
    assert max(map(total, changed)) < total(links) + 1e-5 and any("More" in arc for arc in links)


def test_the_default_leaves_the_climb_behind_in_any_order_of_columns():
    true, frame = planted(24, 4000, seed=4)
    climbed, found = (js.learn.search(frame, effort=effort) for effort in (0, 1))
    scores = [js.learn.score(net, frame) for net in (climbed, true, found)]
    assert scores[0] + 10 < scores[2] and scores[1] <= scores[2] + 1e-5
    assert found.names == tuple(frame)
    for effort, net in enumerate([climbed, found]):
        assert arcs(js.learn.search(frame.iloc[::-1, ::-1], effort=effort)) == arcs(net)


def test_weights_count_as_repeated_rows_for_every_learner():
    frame = hidden_cause(300)
    merged = frame.value_counts().reset_index()
    for learn in js.learn.search, js.learn.spanning_tree, js.learn.dependency_network:
        ours, theirs = learn(merged, weights="count"), learn(frame)
        assert arcs(ours) == arcs(theirs)
        np.testing.assert_allclose(ours["B"].table, theirs["B"].table)
    rows, weights = merged.drop(columns="count"), merged["count"][::-1]
    assert js.learn.compare(rows, "Y", models="search", weights=weights).rows == 300
    naive = js.learn.naive_bayes(js.learn.read_cases(rows), "Y", weights=weights, pseudocount=0)
    assert naive["Y"].table[1] == pytest.approx(frame.Y.mean())
    assert js.learn.add_hidden(naive, merged, weights="count", max_hidden=0).hidden == ()
    with pytest.raises(js.EvidenceError, match="add up to 1"):
        js.learn.search(rows, weights=weights / 300)


def test_weights_give_the_very_arcs_of_repeated_rows():
    _, frame = planted(16, 1000, seed=1)
    weights = np.random.default_rng(0).integers(4, size=1000)
    repeated = frame.loc[frame.index.repeat(weights)]
    net = js.learn.search(frame, weights=weights)
    assert arcs(net) == arcs(js.learn.search(repeated))
    # BDeu refuses blanks, but these are in rows that do not count.
    scores = [
        js.learn.score(net, rows, "bdeu", weights=weights / 2)
        for rows in (frame, frame.where(pd.Series(weights > 0), axis=0))
    ]
    assert scores[0] == scores[1]


def test_structural_em_beats_filling_in_and_dropping_rows():
    true, frame = planted(8, 1000, seed=5)
    blanks = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.2)
    fresh, found = js.sample(true, 1000, seed=9), js.learn.search(blanks)
    others = map(js.learn.search, (blanks.fillna(blanks.mode().iloc[0]), blanks.dropna()))
    ours, *theirs = (js.log_evidence(net, fresh).mean() for net in (found, *others))
    assert ours > max(theirs) and found.names == tuple(frame)
    refitted = js.fit(network(frame, arcs(found), found.variables), blanks, pseudocount=1)
    assert js.log_evidence(found, blanks).sum() == pytest.approx(refitted.log_likelihood, abs=0.1)
    assert arcs(js.learn.search(blanks.iloc[:, ::-1])) == arcs(found)


def test_blanks_in_heavy_rows_invent_no_arcs():
    rng = np.random.default_rng(0)
    a, c = rng.integers(0, 2, (2, 2000))
    frame = with_blanks(pd.DataFrame({"A": a, "B": noisy(rng, a, 0.2), "C": c}), 0.3)
    merged = frame.value_counts(dropna=False).reset_index()
    net = js.learn.search(merged, weights="count", score="bdeu", tiers=["A", "B"])
    assert arcs(net) == {("A", "B")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [("B", "C"), ("C", "D"), ("D", "B")]}, "cycle: 'B' -> 'C' -> 'D' -> 'B'"),
        ({"required": [("B", "B")]}, "'B' -> 'B' is required, but is a cycle"),
        ({"required": [("B", "Y")], "tiers": [["Y"], ["B"]]}, "'B' -> 'Y'.* tier 2 back to tier 1"),
        ({"required": [("B", "C")], "forbidden": {("B", "C")}}, "'B' -> 'C' is required and forb"),
        ({"required": [("B", "Y"), ("C", "Y")], "max_parents": 1}, "'Y' has .* 'B', 'C'"),
        ({"forbidden": [("B", "Z")]}, "In forbidden: .* no column 'Z'"),
        ({"tiers": [["B"], ["Z"]]}, "In tiers: .* no column 'Z'"),
        ({"tiers": [["B"], ["C", "B"]]}, "'B' is in tiers 1 and 2"),
        ({"required": ("B", "C")}, "list of pairs"),
        ({"score": "aic"}, "'bic', 'bdeu'"),
        ({"weights": np.zeros(20)}, "weight 0"),
        ({"effort": -1}, "effort"),
        ({"equivalent_sample_size": 0}, "above 0"),
    ],
)
def test_contradictions_are_refused_by_name(options, message):
    with pytest.raises(js.JaxShieldError, match=message):
        js.learn.search(hidden_cause(20), **options)


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.parametrize("shape", [(1, 1), (1, 12), (30, 12)])
def test_tables_with_nothing_to_find(shape, effort):
    assert not arcs(js.learn.search(pd.DataFrame(np.zeros(shape, int)), effort=effort))


def test_arc_strength_tells_sure_arcs_open_directions_and_noise(tmp_path):
    rng = np.random.default_rng(0)
    a, b, d, noise = rng.integers(0, 2, (4, 500))
    columns = {"C": noisy(rng, a & b, 0.05), "A": a, "B": b, "D": d, "E": noisy(rng, d, 0.1)}
    frame = pd.DataFrame({**columns, "Noise": noise})
    found = pickle.loads(pickle.dumps(js.learn.arc_strength(frame, 40)))
    assert found.names == tuple(frame) and found.values[1, 0] == found["A", "C"] > 0.8
    assert found["D", "E"] + found["E", "D"] == pytest.approx(1) and 0.25 < found["D", "E"] < 0.75
    assert found.values[5].max() < 0.3 and "A -> C" in repr(found)
    assert js.learn.distance(found.network(0.6), js.learn.search(frame)) == 0
    merged = frame.value_counts().reset_index()
    told = js.learn.arc_strength(merged, 5, weights="count", tiers=["E", "D"])
    assert told["E", "D"] == 1 and told["D", "E"] == 0
    pytest.importorskip("matplotlib")
    js.plot(found, path=tmp_path / "arcs.svg", nodes="C", top=2)
    assert "B → C" in (text := (tmp_path / "arcs.svg").read_text("utf-8")) and "E →" not in text
