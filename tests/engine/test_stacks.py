"""Steps that run in stacks: on small networks against enumeration, and on large ones."""

import numpy as np
import pytest

import jaxshield as js
from benchmarks import pedigree
from jaxshield.engine.plan import plan as planning
from jaxshield.engine.plan import rounds, stacks
from jaxshield.engine.plan.memory import peak_bytes
from jaxshield.engine.plan.plan import Pattern, Plan
from jaxshield.engine.plan.planner import Planner
from jaxshield.engine.plan.tree import Tree
from jaxshield.engine.runtime import slicing, solver
from jaxshield.engine.runtime.costs import Setup
from jaxshield.engine.runtime.slicing import row_seeds
from jaxshield.engine.runtime.solver import forget
from jaxshield.engine.types import MASS, NO_EVIDENCE, Task
from jaxshield.lowering.graphs import lower
from tests import oracle
from tests.engine.test_routes import MARGINALS, PLAIN, WIDE, Problem

ALL = tuple((variable,) for variable in range(9))


@pytest.fixture(params=["with a rest", "whole"])
def small_stacks(request, monkeypatch):
    """Stack what a network of any size allows, or only until few steps are left."""
    monkeypatch.setattr(planning, "_MANY_LEAVES", 0)
    monkeypatch.setattr(stacks, "_PADDING", 20)
    monkeypatch.setattr(rounds, "_GOOD_SHARE", 0.5)
    monkeypatch.setattr(rounds, "_FEWEST_STEPS", 2)
    monkeypatch.setattr(rounds, "_MANY_LEFT", 1 if request.param == "whole" else 1000)
    yield
    forget()


def runs(task, precision, lanes, kernel="numpy", seeds=12):
    for seed in range(seeds):
        problem = Problem(seed, rows=5)
        plan = problem.plan(task, worth=1e-9)
        assert plan.stacks
        yield problem, problem.follow(Setup(kernel, plan, precision, "cpu", lanes, 1, 1))


@pytest.mark.parametrize(("precision", "lanes"), [(PLAIN, 1), (PLAIN, 8), (WIDE, 1), (WIDE, 8)])
@pytest.mark.parametrize(
    ("task", "check"),
    [
        (Task("marginals", ALL), Problem.check_marginals),
        (MARGINALS, Problem.check_marginals),
        (Task("marginals", ((5,), (0,), (5,))), Problem.check_marginals),
        (Task("derivatives"), Problem.check_derivatives),
        (Task("max", ALL), Problem.check_best),
        (Task("max", ((1,), (6,), (3,), (8,))), Problem.check_best),
    ],
    ids=["all", "a joint", "some", "derivatives", "best", "best of some"],
)
def test_stacks_give_what_enumeration_gives(small_stacks, task, check, precision, lanes):
    for problem, result in runs(task, precision, lanes, seeds=6):
        check(problem, task, result)


def test_the_tree_that_is_written_out_gives_the_same(small_stacks, monkeypatch):
    monkeypatch.setattr(stacks, "_BUSY_ENTRIES", 0)
    for problem, result in runs(MARGINALS, PLAIN, 8):
        problem.check_marginals(MARGINALS, result)
    for problem, result in runs(MARGINALS, PLAIN, 1, "serial", seeds=1):
        problem.check_marginals(MARGINALS, result)


@pytest.mark.parametrize("precision", [PLAIN, WIDE])
def test_samples_follow_the_posterior(small_stacks, precision):
    for seed in range(6):
        problem = Problem(seed, rows=3)
        problem.rows = problem.rows._replace(draws=4000)
        problem.rows = problem.rows._replace(seeds=row_seeds(np.random.default_rng(0), 3))
        plan = problem.plan(Task("sample", ALL), worth=1e-9)
        states = problem.follow(Setup("numpy", plan, precision, lanes=8)).values.reshape(9, -1, 3)
        for row in np.flatnonzero(problem.mass):
            table, counts = problem.tables[row] / problem.mass[row], np.zeros(plan.structure.sizes)
            np.add.at(counts, tuple(states[..., row]), 1 / 4000)
            assert not counts[table == 0].any()
            for scope, _, _ in problem.graph.factors:
                found, expected = (np.einsum(x, range(9), scope) for x in (counts, table))
                np.testing.assert_allclose(found, expected, atol=0.04)


def network(parents, tables):
    return js.Network(
        js.Node(f"P{i}", range(table.shape[-1]), [f"P{j}" for j in above], table)
        for i, (above, table) in enumerate(zip(parents, tables, strict=True))
    )


def plan_of(net, task=MASS, worth=1e-9, **settings):
    pattern = Pattern(frozenset(), frozenset(range(len(net))))
    return Plan(lower(net, NO_EVIDENCE, ()).graph.structure, task, pattern, worth, **settings)


@pytest.mark.parametrize("shape", ["pedigree", "mixed states", "hidden chain", "naive Bayes"])
def test_large_networks_match_message_passing(shape):
    rng, n = np.random.default_rng(1), 4500
    parents = pedigree.SHAPES[shape](n, rng)
    tables = pedigree.tables_of(shape, parents, rng)
    codes = pedigree.evidence_of(shape, "8 rows, other nodes", n, rng)[:3]
    net = network(parents, tables)
    log_mass, beliefs = pedigree.passed_messages(parents, tables, codes[-1], np.add)
    best, _ = pedigree.passed_messages(parents, tables, codes[-1], np.maximum)
    assert log_mass < -600
    for evidence in js.Cases(net.names, codes), js.Cases(net.names, codes[-1:]):
        np.testing.assert_allclose(js.marginals(net, evidence).packed[-1], beliefs, atol=1e-11)
        assert js.log_evidence(net, evidence)[-1] == pytest.approx(log_mass, rel=1e-11)
        found = js.most_probable(net, evidence)
        states = found.codes[-1]
        reached = np.log([t[*states[[*parents[i], i]]] for i, t in enumerate(tables)]).sum()
        assert [found.log_probability[-1], reached] == pytest.approx([best, best], rel=1e-11)
        assert (states == codes[-1])[codes[-1] >= 0].all()
    plan = plan_of(net)
    assert len(plan.rest.leaves) < 200 and len(plan.stacks.stacks) < 200


def test_a_chain_of_second_order_matches_the_forward_algorithm():
    rng, n = np.random.default_rng(0), 2000
    parents = [tuple(range(max(i - 2, 0), i)) for i in range(n)]
    tables = [oracle.random_table(rng, [3] * (len(above) + 1)) for above in parents]
    net, weights = network(parents, tables), rng.random((n, 3))
    pair, expected = (tables[0] * weights[0])[:, None] * tables[1] * weights[1], 0.0
    for table, weight in zip(tables[2:], weights[2:], strict=True):
        pair = np.einsum("ab,abc,c->bc", pair, table, weight)
        pair, expected = pair / pair.sum(), expected + np.log(pair.sum())
    found = js.marginals(net, {net.names: js.Likelihood(weights)})
    assert found.log_evidence == pytest.approx(expected, rel=1e-11)
    np.testing.assert_allclose(found[net.names[-1]], pair.sum(axis=0))
    assert not plan_of(net).rest.leaves


def test_stacks_leave_a_wide_grid_as_cheap_as_it_was():
    parents = [(*[i - 12] * (i >= 12), *[i - 1] * (i % 12 > 0)) for i in range(1500)]
    net = network(parents, [np.full([2] * (len(above) + 1), 0.5) for above in parents])
    plan = plan_of(net, worth=1e-12)
    assert len(plan.rest.leaves) > 1000
    assert plan.tree.cost < 1.5 * plan_of(net, optimize=planning.MinFill()).tree.cost


def test_compiled_code_gets_the_cheapest_tree_of_a_chain():
    parents = pedigree.SHAPES["chain"](2000, None)
    plan = plan_of(network(parents, [np.full([5] * (len(x) + 1), 0.2) for x in parents]))
    assert len(plan.rest.leaves) < 200
    deep = Planner(plan.structure, plan.task, None).for_compiling(plan)
    assert deep.tree.cost <= 2000 * (25 + 5) < plan.tree.cost
    assert plan.tree.cost == Tree.cost.func(plan.tree)


def test_impossible_evidence_in_a_large_network_is_found():
    net = network([(), *[(i,) for i in range(3999)]], [np.ones(2) / 2, *[np.eye(2)] * 3999])
    rows = [{"P0": 0, "P3999": 1}, {"P0": 1, "P3999": 1}]
    assert js.log_evidence(net, rows).tolist() == [-np.inf, pytest.approx(np.log(0.5))]
    with pytest.raises(js.ImpossibleEvidence):
        js.marginals(net, rows[0])
    assert js.marginals(net, rows, impossible="nan")["P2000"][1].tolist() == [0, 1]


@pytest.mark.parametrize("query", [js.marginals, js.most_probable])
def test_a_heavy_part_is_fitted_to_memory_while_the_rest_stays_in_stacks(query, monkeypatch):
    rng, width = np.random.default_rng(0), 15
    parents = [(*[i - width] * (i >= width), *[i - 1] * (i % width > 0)) for i in range(width**2)]
    parents += [(int(rng.integers(i)),) for i in range(width**2, 3200)]
    net = network(parents, [oracle.random_table(rng, [2] * (len(x) + 1)) for x in parents])
    case = dict.fromkeys(net.names[1000::10], 0)
    plans, run = [], solver._on_numpy
    monkeypatch.setattr(solver, "_on_numpy", lambda *x: plans.append(x[0].plan) or run(*x))
    whole = query(net, case)
    limit = peak_bytes(plans[0], False) / 3
    plans.clear()
    sliced = query(net, case, memory_limit=limit)
    assert plans[0].stacks and peak_bytes(plans[0], False) <= limit
    field = "packed" if query is js.marginals else "codes"
    np.testing.assert_allclose(getattr(sliced, field), getattr(whole, field))


def test_calls_that_keep_underflowing_start_with_exponents(monkeypatch):
    net = js.Network(
        [js.Node("A", [0, 1], table=[0.5, 0.5])]
        + [js.Node(name, [0, 1], ["A"], [[1e-200, 1], [3e-200, 1]]) for name in "BC"]
    )
    wide, run = [], solver._on_numpy
    monkeypatch.setattr(solver, "_on_numpy", lambda *x: wide.append(x[0].precision.wide) or run(*x))
    forget()
    for _ in range(8):
        np.testing.assert_allclose(js.marginals(net, {"B": 0, "C": 0})["A"], [0.1, 0.9])
    assert (wide.count(False), wide.count(True)) == (4, 8)
    for _ in range(3):
        np.testing.assert_allclose(js.marginals(net, {"B": 0, "C": 1})["A"], [0.25, 0.75])
    assert wide[-2:] == [False, False]
    forget()


def test_memory_that_slicing_cannot_lower_is_refused_after_one_try(monkeypatch):
    parents = pedigree.SHAPES["chain"](4000, None)
    net = network(parents, [np.full([2] * (len(x) + 1), 0.5) for x in parents])
    cuts, sliced = [], slicing._sliced
    monkeypatch.setattr(slicing, "_sliced", lambda *x: cuts.append(x[1]) or sliced(*x))
    with pytest.raises(js.TooLarge, match="memory_limit"):
        js.marginals(net, memory_limit=1e5)
    assert len({cut for cut in cuts if cut}) == 1


def test_a_known_large_plan_is_not_charged_for_planning_again():
    parents = pedigree.SHAPES["chain"](4000, None)
    net = network(parents, [np.full([2] * (len(x) + 1), 0.5) for x in parents])
    forget()
    spent = []
    for _ in range(2):
        js.marginals(net, {"P9": 0})
        spent.append(max(solver.solvers()[-1].usage.spent.values())[0])
    assert spent[1] < 1.75 * spent[0]
