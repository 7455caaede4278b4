"""Queries on a network, their results, and their forms under `jax.jit` and `jax.grad`."""

import numpy as np

import jaxshield as js
from benchmarks.sweep import inputs
from benchmarks.sweep.entry import entry
from benchmarks.sweep.inputs import (
    band,
    case,
    constrained,
    diagnostic,
    findings,
    gradient,
    jitted,
    many_states,
    names,
    table,
)


def one_case(count):
    return band(count), case(count)


def many_cases(rows):
    return band(20), table(rows)


def with_target(rows):
    """The arguments of a query about X0, for cases that leave it out."""
    cases = table(rows)
    return band(20), "X0", js.Cases(cases.names[1:], cases.codes[:, 1:], cases.states)


def on_states(count):
    return many_states(count), {"X1": "high"}


def with_likelihoods(rows):
    weights = np.random.default_rng(rows).random((rows, 5, 3))
    return band(20), {tuple(names(5)): js.Likelihood(weights)}


def conflicting_case(count):
    copy = js.Node("Copy", inputs.STATES, ["X3"], np.eye(3))
    return band(count).with_node(copy), {**case(count), "Copy": "low"}


def find_conflict(net, evidence):
    try:
        js.marginals(net, evidence)
    except js.ImpossibleEvidence as error:
        return error.conflict
    raise AssertionError("The evidence should be impossible.")


def as_result(query, arguments, **options):
    """Makes the result of `query` the only argument of an entry."""
    return lambda size: [query(*arguments(size), **options)]


GATES = {"noisy-or": inputs.noisy, "k_of_n": inputs.gate}

QUERIES = [
    *(
        entry(query, usual, unit, arguments)
        for query in ("marginals", "log_evidence", "most_probable", "plan")
        for usual, unit, arguments in [
            (500, "nodes", one_case),
            (30_000, "rows", many_cases),
            (5000, "states", on_states),
        ]
    ),
    entry("marginals", 500, "children", lambda n: (inputs.star(n), case(n))),
    *(
        entry(f"{query} {kind}", 200, "parents", lambda n, make=make: (make(n), {"Effect": 1}))
        for query in ("marginals", "most_probable")
        for kind, make in GATES.items()
    ),
    entry("marginals diagnostic", 300, "nodes", lambda n: (diagnostic(n), findings(n))),
    entry(
        "most_probable diagnostic",
        300,
        "nodes",
        lambda n: (diagnostic(n), findings(n)),
        nodes=[f"D{i}" for i in range(100)],
    ),
    entry("marginals constraints", 300, "nodes", lambda n: (constrained(n), case(n))),
    entry("marginals constraints", 10_000, "rows", lambda n: (constrained(20), table(n, 0.5, 2))),
    entry("marginals one wide constraint", 100, "nodes", lambda n: [inputs.wide(n)]),
    entry("marginals likelihoods", 10_000, "rows", with_likelihoods),
    entry("marginals conflict", 200, "nodes", conflicting_case, find_conflict),
    entry("marginals cutset", 1000, "rows", lambda n: (band(8), table(n, 0.5, 8)), method="cutset"),
    entry("marginals loopy", 300, "nodes", one_case, method="loopy"),
    entry("marginals loopy", 300, "rows", many_cases, method="loopy"),
    entry(
        "marginals sampling",
        30,
        "nodes",
        lambda n: (band(n), case(20 * (n > 20))),
        method="sampling",
    ),
    entry("log_partition", 500, "nodes", lambda n: [js.MarkovNetwork(*inputs.markov_arguments(n))]),
    entry("joint", 500, "nodes", lambda n: (band(n), ["X0", f"X{n - 2}"], case(n))),
    entry("joint", 10_000, "rows", lambda n: (band(20), ["X0", "X18"], table(n))),
    entry("sample", 100_000, "rows", lambda n: (band(20), n)),
    entry("sample", 5000, "states", lambda n: (many_states(n), 10_000)),
    entry("sample evidence", 300, "nodes", lambda n: (band(n), 100, case(n))),
    entry("sample evidence", 10_000, "rows", lambda n: (band(20), 1, table(n))),
    entry("sensitivity", 300, "nodes", lambda n: (band(n), "X1", "high", case(n))),
    entry("sensitivity", 100, "rows", lambda n: (band(20), "X1", "high", table(n))),
    entry(
        "sensitivity constraints", 100, "nodes", lambda n: (constrained(n), "X1", "high", case(n))
    ),
    entry("mutual_information", 300, "nodes", lambda n: (band(n), "X1", case(n))),
    entry("mutual_information", 3000, "rows", with_target),
    entry("mutual_information", 3000, "states", lambda n: (many_states(n), "X1")),
    entry("impact", 100, "nodes", lambda n: (band(n), "X1", case(n))),
    entry("impact", 3000, "rows", with_target),
    entry("uncertainty", 30, "nodes", one_case, experience=50),
    entry("uncertainty", 20, "rows", many_cases, experience=50),
    entry(
        "uncertainty constraints", 20, "nodes", lambda n: (constrained(n), case(n)), experience=50
    ),
    entry(
        "independent", 2000, "nodes", lambda n: (constrained(n), "X0", f"X{n - 2}", list(case(n)))
    ),
]

RESULTS = [
    entry("Marginals.to_frame", 500, "nodes", as_result(js.marginals, one_case)),
    entry("Marginals.to_frame", 10_000, "rows", as_result(js.marginals, many_cases)),
    entry("Marginals printed", 500, "nodes", as_result(js.marginals, one_case), repr),
    entry("Marginals printed", 10_000, "rows", as_result(js.marginals, many_cases), repr),
    entry("Marginals.mean", 5000, "states", lambda n: (js.marginals(many_states(n)), "X0")),
    entry("Marginals.std", 5000, "states", lambda n: (js.marginals(many_states(n)), "X0")),
    entry("Explanation.to_frame", 10_000, "rows", as_result(js.most_probable, many_cases)),
    entry("Explanation.states", 10_000, "rows", as_result(js.most_probable, many_cases)),
    entry(
        "Joint.to_frame", 10**5, "entries", lambda n: [js.joint(inputs.large_table(n), names(2))]
    ),
    entry("ByRow.to_frame", 1000, "rows", as_result(js.mutual_information, with_target)),
    entry("Impact.to_frame", 1000, "rows", as_result(js.impact, with_target)),
    entry(
        "Sensitivity.swings",
        200,
        "nodes",
        lambda n: [js.sensitivity(band(n), "X1", "high", case(n))],
    ),
    entry(
        "Uncertainty.interval",
        10,
        "rows",
        lambda n: (js.uncertainty(*many_cases(n), experience=50), "X1"),
    ),
    entry("Uncertainty.to_frame", 10, "rows", as_result(js.uncertainty, many_cases, experience=50)),
]

TRACED = [
    entry(
        "marginals jit", 30, "nodes", lambda n: (band(n), table(8, 0.5, n)), jitted(js.marginals)
    ),
    entry("marginals jit", 10_000, "rows", many_cases, jitted(js.marginals)),
    entry("most_probable jit", 10_000, "rows", many_cases, jitted(js.most_probable)),
    entry(
        "log_evidence grad",
        15,
        "nodes",
        lambda n: (band(n), table(8, 0.5, n)),
        gradient(js.log_evidence),
    ),
    entry("log_evidence grad", 10_000, "rows", many_cases, gradient(js.log_evidence)),
    entry(
        "log_evidence grad, constraints",
        10,
        "nodes",
        lambda n: (constrained(n), table(8, 0.5, 2)),
        gradient(js.log_evidence),
    ),
]

ENTRIES = [*QUERIES, *RESULTS, *TRACED]
