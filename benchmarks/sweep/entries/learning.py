"""Fitting tables, judging a network, and learning its structure."""

import jaxshield as js
from benchmarks.sweep import inputs
from benchmarks.sweep.entry import entry
from benchmarks.sweep.inputs import band, constrained, measurements, names, star, table


def complete(rows):
    return band(20), table(rows, 0)


def with_blanks(rows):
    return band(20), table(rows, 0.2)


def broad(count, blanks=0):
    return band(count), table(500, blanks, count)


def drawn(net, rows):
    return net, js.sample(net, rows, backend="numpy")


def few_columns(rows, columns=6):
    """Enough rows to hold some out, at the smallest size too."""
    return table(rows + 50, 0, columns)


def two_hidden(rows):
    cases = few_columns(rows)
    return band(6), js.Cases(cases.names[2:], cases.codes[:, 2:], cases.states), names(2)


def evaluation(rows):
    return js.evaluate(*complete(rows + 50), "X5")


def strengths(columns):
    return js.learn.arc_strength(table(500, 0, columns), 3, effort=0)


def pairwise(pairs):
    return js.learn.dependence(table(200, 0, round((2 * pairs) ** 0.5)))


def untrained(rows):
    frame = table(rows + 100, 0).to_frame()
    return js.NetworkClassifier(), frame.drop(columns="X5"), frame["X5"]


def trained(rows):
    classifier, features, target = untrained(rows)
    return classifier.fit(features, target), features


ITERATIONS = {"max_iterations": 10, "restarts": 1}
"""Fixed, so that growth is that of an iteration's cost."""

FITTING = [
    entry("fit counts", 100_000, "rows", complete),
    entry("fit counts", 300, "nodes", broad),
    entry("fit counts", 5000, "states", lambda n: drawn(inputs.many_states(n), 10_000)),
    entry("fit em", 1000, "rows", with_blanks, method="em"),
    entry("fit em", 30, "nodes", lambda n: broad(n, 0.2), method="em", **ITERATIONS),
    entry("fit gradient", 1000, "rows", with_blanks, method="gradient", **ITERATIONS),
    entry("fit constraints", 20, "nodes", lambda n: drawn(constrained(n), 500), **ITERATIONS),
    entry("fit constraints", 10_000, "rows", lambda n: drawn(constrained(20), n), **ITERATIONS),
    entry("fit noisy-or", 20, "parents", lambda n: drawn(inputs.noisy(n), 500), **ITERATIONS),
    entry(
        "Fit.unseen", 10**4, "table rows", lambda n: [js.fit(*drawn(inputs.large_table(n), 100))]
    ),
    entry("update", 100_000, "rows", complete, experience=50),
    entry("update", 300, "nodes", broad, experience=50),
    entry("update blanks", 1000, "rows", with_blanks, experience=50),
    entry("Update.changes", 300, "nodes", lambda n: [js.update(*broad(n), experience=50)]),
    entry("to_logits", 300, "nodes", lambda n: [band(n)]),
    entry("from_logits", 300, "nodes", lambda n: (band(n), js.to_logits(band(n)))),
    entry("calibrate", 30, "nodes", lambda n: (band(n), {f"X{n - 1}": [0.3, 0.3, 0.4]})),
    entry("evaluate", 30_000, "rows", lambda n: (*complete(n), "X5")),
    entry("evaluate blanks", 10_000, "rows", lambda n: (*with_blanks(n), "X5")),
    entry("evaluate", 200, "nodes", lambda n: (*broad(n), "X1")),
    entry("Evaluation.scores", 30_000, "rows", lambda n: [evaluation(n)]),
    entry("Evaluation.calibration", 30_000, "rows", lambda n: (evaluation(n), "high")),
]

STRUCTURE = [
    entry("learn.read_cases", 10_000, "rows", lambda n: [inputs.cases_file(n)]),
    entry("learn.read_cases frame", 300, "columns", lambda n: [table(500, 0, n).to_frame()]),
    entry(
        "learn.read_cases numbers", 10_000, "rows", lambda n: [inputs.data_file(measurements(n))]
    ),
    entry("learn.discretize", 30_000, "rows", lambda n: [measurements(n)], bins=4),
    entry(
        "learn.discretize by a target", 30_000, "rows", lambda n: [measurements(n)], target="Class"
    ),
    *(
        entry(f"learn.{learner}", 20_000, "rows", lambda n: [table(n, 0)])
        for learner in ("dependence", "spanning_tree", "dependency_network", "search")
    ),
    *(
        entry(f"learn.{learner}", 20_000, "rows", lambda n: (table(n, 0), "X5"))
        for learner in ("naive_bayes", "tree_augmented")
    ),
    entry("learn.naive_bayes", 200, "columns", lambda n: (table(500, 0, n), "X1")),
    *(
        entry(f"learn.{learner}", 50, "columns", lambda n: [table(500, 0, n)])
        for learner in ("spanning_tree", "dependency_network")
    ),
    entry("learn.search", 12, "columns", lambda n: [table(500, 0, n)]),
    entry("learn.search blanks", 1000, "rows", lambda n: [table(n + 50, 0.1, 12)], effort=0),
    entry("learn.score", 50_000, "rows", complete),
    entry("learn.score", 300, "nodes", broad),
    entry("learn.distance", 500, "nodes", lambda n: (band(n), band(n, seed=1))),
    entry("learn.arc_strength", 5000, "rows", lambda n: (few_columns(n, 12), 5), effort=0),
    entry("learn.arc_strength", 5, "resamples", lambda n: (few_columns(500, 12), n), effort=0),
    entry("learn.ArcStrength.network", 10, "columns", lambda n: [strengths(n)]),
    entry("learn.ArcStrength.strongest", 10, "columns", lambda n: [strengths(n)]),
    entry("learn.ArcStrength.to_frame", 10, "columns", lambda n: [strengths(n)]),
    entry("learn.Dependence.strongest", 50_000, "pairs", lambda n: [pairwise(n)]),
    entry("learn.Dependence.to_frame", 50_000, "pairs", lambda n: [pairwise(n)]),
    entry("learn.select_nodes", 10, "columns", lambda n: (table(500, 0, n), "X1")),
    entry("learn.select_nodes", 5000, "rows", lambda n: (few_columns(n, 20), "X5")),
    entry("learn.add_hidden", 2000, "rows", lambda n: (star(6), few_columns(n), "X0")),
    entry("learn.remove_loops", 2000, "rows", lambda n: (band(6), few_columns(n))),
    entry("learn.merge_hidden", 500, "rows", two_hidden),
    entry("learn.compare", 300, "rows", lambda n: (few_columns(n, 5), "X2"), folds=2),
    entry(
        "learn.Comparison.to_frame",
        300,
        "rows",
        lambda n: [js.learn.compare(few_columns(n), "X2", models=["naive_bayes"], folds=2)],
    ),
    entry("NetworkClassifier.fit", 10_000, "rows", untrained),
    *(
        entry(f"NetworkClassifier.{method}", 10_000, "rows", trained)
        for method in ("predict", "predict_proba", "predict_frame")
    ),
]

ENTRIES = [*FITTING, *STRUCTURE]
