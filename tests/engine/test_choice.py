"""The choice of a route, and saying it."""

import logging
import pickle

import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine import indicators
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.runtime.solver import forget, solvers
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, IndicatorForm, Recast, Replaceable, Task
from tests import oracle
from tests.engine.test_reuse import patchy
from tests.shielding.models import instructors


@pytest.fixture(autouse=True)
def nothing_compiled():
    forget()


def test_a_plan_says_the_route_that_the_call_then_takes(caplog):
    net = oracle.random_network(400, nodes=30)
    few, many = patchy(net, 3, 0), patchy(net, 200_000, 0)
    assert "NumPy" in js.plan(net, few).route and "NumPy" in str(js.plan(net, few))
    assert "repays compiling" in js.plan(net, many).route
    assert 'backend="numpy"' in js.plan(net, many, backend="numpy").route
    assert "sliced" in js.plan(net, few, memory_limit=js.plan(net, few).peak_bytes / 2).route
    assert "refused" in js.plan(net, few[0], work_limit=1).route
    assert not any(
        len(solver.usage.compiled) + len(solver.usage.spent) for solver in solvers()[-1:]
    )
    with caplog.at_level(logging.DEBUG, "jaxshield"):
        js.marginals(net, many)
    assert "compiled circuit" in caplog.messages[-1]
    assert "compiled already" in js.plan(net, many).route


@pytest.mark.parametrize("kind", ["findings", "constraint", "markov"])
def test_the_shortcut_for_single_cases_changes_no_answer_and_no_error(kind):
    net = oracle.random_network(401, zeros=0.4)
    likeliest = {"N6": js.most_probable(net).states["N6"]}
    net = net.replace(findings=likeliest) if kind == "findings" else instructors()
    if kind == "markov":
        net = js.MarkovNetwork(dict.fromkeys("AB", ("a", "b")), [(["A", "B"], [[3, 9], [0, 2]])])
    cases = oracle.random_rows(0, net, 1500)
    for case in cases:
        js.marginals(net, case, impossible="nan")
    assert net.memo["all nodes"].shortcut is not None
    for case in cases[:60]:
        table, log_evidence = oracle.posterior(net, case)
        if log_evidence == -np.inf:
            with pytest.raises(js.ImpossibleEvidence):
                js.marginals(net, case)
            continue
        found = pickle.loads(pickle.dumps(js.marginals(net, case)))
        assert found.log_evidence == pytest.approx(log_evidence)
        for name in net.names:
            np.testing.assert_allclose(found[name], oracle.project(net, table, [name]), atol=1e-12)
    with pytest.raises(js.EvidenceError, match="not a state"):
        js.marginals(net, {net.names[0]: "other"})


def test_a_query_that_indicators_do_not_help_is_weighed_once(monkeypatch):
    tried, rewrite = [], indicators._rewrite
    monkeypatch.setattr(indicators, "_rewrite", lambda *x: tried.append(rewrite(*x)) or tried[-1])
    factor = Replaceable((0,), np.array([0.25, 0.75]))
    factor.recast = Recast(IndicatorForm((2, 2), (), cost=1e9, rival=1), (0,))
    graph = FactorGraph([2], [factor])
    for _ in range(2):
        found = solve(graph, NO_EVIDENCE, Task("marginals", ((0,),)))
        np.testing.assert_allclose(found.values[:, 0], [0.25, 0.75])
    assert tried == [None]
