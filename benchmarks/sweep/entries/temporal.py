"""Dynamic networks and sequences."""

import numpy as np

import jaxshield as js
from benchmarks.sweep import inputs
from benchmarks.sweep.entry import entry
from benchmarks.sweep.inputs import dynamic, gradient, jitted, names, sequences, step_table


def long(steps):
    return dynamic(), sequences(1, steps)


def many(count):
    return dynamic(), sequences(count, 50)


def broad(signs):
    return dynamic(signs), sequences(4, 50, signs)


def large_transition(entries):
    return dynamic(3, round(entries**0.5)), sequences(4, 50)


def ragged(count):
    """Sequences of very different lengths, as logs have them."""
    lengths = np.minimum(np.random.default_rng(count).geometric(1 / 30, count), 200)
    return dynamic(), js.Sequences(names(3), sequences(count, 200).codes, lengths)


def dated(steps):
    frame = step_table(10, steps // 10 + 1)
    return frame.assign(time=np.datetime64("2024-01-01", "s") + 60 * frame["time"].to_numpy())


def filter_live(net, data):
    state = None
    for step in range(data.steps):
        state = js.marginals(net, data[:, step : step + 1], filtered=True, after=state)


GROWTHS = [
    (5000, "steps", long),
    (1000, "sequences", many),
    (30, "nodes", broad),
    (10_000, "transitions", large_transition),
]

ENTRIES = [
    entry("DynamicNetwork", 500, "nodes", inputs.dynamic_arguments),
    entry("DynamicNetwork.replace", 500, "nodes", lambda n: [dynamic(n)], constraints=[]),
    entry(
        "DynamicNetwork.table", 10**5, "transitions", lambda n: (large_transition(n)[0], "Hidden")
    ),
    entry(
        "DynamicNetwork.children of every node",
        500,
        "nodes",
        lambda n: [dynamic(n)],
        lambda net: [net.children(name) for name in net.names],
    ),
    entry("DynamicNetwork.unroll", 1000, "steps", lambda n: (dynamic(), n)),
    entry("Sequences", 10_000, "sequences", lambda n: (names(3), np.zeros((n, 50, 3), np.int8))),
    entry("Sequences.to_frame", 2000, "sequences", lambda n: [sequences(n, 50)]),
    entry("encode sequences", 2000, "sequences", lambda n: (dynamic(), step_table(n, 50))),
    entry("encode dates", 50_000, "steps", lambda n: (dynamic(), dated(n)), every="1min"),
    entry(
        "encode dates in CSV",
        20_000,
        "steps",
        lambda n: (dynamic(), inputs.data_file(dated(n))),
        every="1min",
    ),
    *(
        entry(f"{query} dynamic", usual, unit, arguments)
        for query in ("marginals", "most_probable")
        for usual, unit, arguments in GROWTHS
    ),
    entry("marginals dynamic, ragged", 1000, "sequences", ragged),
    entry("marginals dynamic, filtered", 5000, "steps", long, filtered=True),
    entry("marginals dynamic, a step a call", 50, "steps", long, filter_live),
    entry("log_evidence dynamic", 5000, "steps", long),
    entry("log_evidence dynamic", 1000, "sequences", many),
    entry("forecast", 5000, "steps", lambda n: (*long(10), n)),
    entry("forecast", 1000, "sequences", lambda n: (*many(n), 10)),
    entry(
        "sample dynamic",
        5000,
        "steps",
        lambda n: (dynamic(), n),
        lambda net, n: js.sample(net, 1, steps=n),
    ),
    entry("sample dynamic", 1000, "sequences", lambda n: (dynamic(), n), steps=50),
    entry(
        "sample dynamic, evidence", 1000, "sequences", lambda n: (dynamic(), 1, sequences(n, 50))
    ),
    entry("fit dynamic", 1000, "steps", long, max_iterations=10, restarts=1),
    entry("fit dynamic", 100, "sequences", many, max_iterations=10, restarts=1),
    entry("SequenceMarginals.to_frame", 1000, "sequences", lambda n: [js.marginals(*many(n))]),
    entry(
        "SequenceExplanation.to_frame", 1000, "sequences", lambda n: [js.most_probable(*many(n))]
    ),
    entry("marginals dynamic, jit", 5000, "steps", long, jitted(js.marginals)),
    entry("log_evidence dynamic, grad", 5000, "steps", long, gradient(js.log_evidence)),
    entry("plot dynamic", 1000, "steps", long, path="steps.png"),
]
