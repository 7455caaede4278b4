"""Every route through the engine gives what enumeration gives."""

from functools import cache

import jax
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.kernels.serial import COMPILER_OPTIONS
from jaxshield.engine.options import Options
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.memory import choose_recomputed
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.runtime.costs import Setup
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.runtime.route import Call, Route
from jaxshield.engine.runtime.slicing import row_seeds
from jaxshield.engine.runtime.solver import solver_for
from jaxshield.engine.solve import solve
from jaxshield.engine.types import RowFactors, Rows, Task
from jaxshield.lowering.graphs import lower
from jaxshield.modes import default_platform
from tests import oracle
from tests.compiling import QUICK

PLAIN, WIDE = Precision("float64"), Precision("float64", wide=True)


class Problem:
    """A random network with zeros and a finding; rows with full, patchy and soft evidence."""

    def __init__(self, seed, rows=21):
        rng = np.random.default_rng(seed)
        net = oracle.random_network(seed, nodes=9, zeros=0.35)
        if seed % 2:
            likeliest = oracle.marginals(net)["N8"].argmax()
            net = net.replace(findings={"N8": f"s{likeliest}"})
        self.net, sizes = net, np.array(net.variables.sizes)
        columns = rng.permutation(9)[:5]
        codes = rng.integers(0, sizes[columns], (rows, 5))
        codes[:, 2:][rng.random((rows, 3)) < 0.6] = -1
        self.likelihood = rng.random((rows, sizes[4])) if seed % 3 == 0 else None
        soft, log = (), bool(seed % 2)
        if self.likelihood is not None:
            soft = (RowFactors.of((4,), np.log(self.likelihood) if log else self.likelihood, log),)
        weights, seeds = rng.random(rows), row_seeds(rng, rows)
        self.rows = Rows(tuple(columns.tolist()), codes, soft, weights, seeds)
        self.graph = lower(net, self.rows, range(9)).graph
        joint = oracle.joint(net)
        self.tables = np.stack([self.table(net, joint, row) for row in range(rows)])
        self.mass = self.tables.reshape(rows, -1).sum(axis=1)

    def table(self, net, joint, row):
        seen = zip(self.rows.columns, self.rows.codes[row], strict=True)
        table = oracle.enter(net, joint, {net.names[v]: f"s{c}" for v, c in seen if c >= 0})
        if self.likelihood is not None:
            table = table * oracle.spread(net, [net.names[4]], self.likelihood[row])
        return table

    def call(self, task, precision=PLAIN):
        solver = solver_for(self.graph, task, None)
        pattern = solver.planner.pattern(self.rows)
        return solver, Call(solver.planner, self.rows, pattern, precision, Options())

    def plan(self, task, **settings):
        pattern = self.call(task)[1].pattern
        return Plan(self.graph.structure, task, pattern, **{"worth": 1e-3, **settings})

    def follow(self, setup, **route):
        solver, call = self.call(setup.plan.task, setup.precision)
        return solver.follow(self.graph, call, Route(setup, 0, "", **route), this_machine())

    def check_mass(self, log_mass, mass):
        possible = mass > 0
        np.testing.assert_allclose(log_mass[possible], np.log(mass[possible]), atol=1e-9)
        assert not np.isfinite(log_mass[~possible]).any()

    def check_marginals(self, task, result):
        self.check_mass(result.log_mass, self.mass)
        for row in np.flatnonzero(self.mass):
            parts = [np.einsum(self.tables[row], range(9), scope).ravel() for scope in task.outputs]
            expected = np.concatenate(parts) / self.mass[row]
            np.testing.assert_allclose(result.values[:, row], expected, atol=1e-9)

    def check_derivatives(self, task, result):
        self.check_mass(result.log_mass, self.mass)
        shares = np.divide(self.rows.weights, self.mass, where=self.mass > 0, out=0 * self.mass)
        counts = np.tensordot(shares, self.tables, 1)
        for number, (scope, table, _) in enumerate(self.graph.factors):
            found = self.graph.structure.part(result.values, number) * table
            np.testing.assert_allclose(found, np.einsum(counts, range(9), scope), atol=1e-9)

    def check_best(self, task, result):
        scope = [variable for (variable,) in task.outputs]
        scores = np.einsum(self.tables, [9, *range(9)], [9, *scope])
        best = scores.reshape(len(scores), -1).max(axis=1)
        self.check_mass(result.log_mass, best)
        reached = scores[(np.arange(len(best)), *np.where(best > 0, result.values, 0))]
        np.testing.assert_allclose(reached, best, rtol=1e-9)


def kernel(name, precision, lanes, **settings):
    platform = default_platform() if name in ("tiled", "dense") else "cpu"

    def run(problem, task):
        plan = problem.plan(task, **settings)
        return problem.follow(Setup(name, plan, precision, platform, lanes, terms=1, slots=1))

    return run


def with_core(name, precision, lanes, lightest, cut=0):
    """A circuit around a core, which is sliced on up to `cut` variables."""
    platform = default_platform() if name == "tiled" else "cpu"

    def run(problem, task):
        plan = problem.plan(task)
        core = Core(plan, min(lightest, max(plan.tree.step_costs)))
        asked = {variable for scope in task.outputs for variable in scope}
        allowed = [v for v in core.variables if task.kind != "max" or v in asked]
        core = Core(plan, core.lightest, tuple(allowed[::2][:cut]))
        return problem.follow(Setup(name, plan, precision, platform, lanes, 1, 1, core))

    return run


def recomputing(precision):
    def run(problem, task):
        plan = problem.plan(task)
        choose_recomputed(plan, memory=1)
        assert plan.recomputed
        return problem.follow(Setup("numpy", plan, precision, lanes=64))

    return run


def by_pattern(problem, task):
    return problem.follow(Setup("numpy", problem.plan(task), PLAIN), by_pattern=True)


def sliced(precision):
    def run(problem, task):
        solver, call = problem.call(task, precision)
        free = set(range(9)) - solver.planner.unsliceable - {4}
        if task.kind == "max":
            free &= {variable for (variable,) in task.outputs}
        cut = tuple(sorted(free - call.pattern.sliced)[:3])
        return solver.run_cut(problem.graph, call, problem.plan(task), cut)

    return run


def traced(problem, task):
    with jax.enable_x64(True):
        run = jax.jit(lambda codes: solve(problem.graph, problem.rows._replace(codes=codes), task))
        return jax.tree.map(np.asarray, run(problem.rows.codes))


UNCOMPILED = {
    "numpy": kernel("numpy", PLAIN, 64),
    "numpy, unpruned": kernel("numpy", PLAIN, 8, worth=0),
    "numpy, a row at a time": kernel("numpy", PLAIN, 1),
    "numpy, wide": kernel("numpy", WIDE, 64),
    "numpy, wide, a row at a time": kernel("numpy", WIDE, 1),
    "opt_einsum's greedy": kernel("numpy", PLAIN, 64, optimize="greedy"),
    "recomputing": recomputing(PLAIN),
    "recomputing, wide": recomputing(WIDE),
    "by pattern": by_pattern,
    "sliced": sliced(PLAIN),
    "sliced, wide": sliced(WIDE),
    "default": lambda problem, task: solve(problem.graph, problem.rows, task),
}
CIRCUITS = {
    "serial, one lane": kernel("serial", PLAIN, 1),
    "serial": kernel("serial", PLAIN, 16),
    "serial, wide, two lanes": kernel("serial", WIDE, 2),
    "serial, wide": kernel("serial", WIDE, 8),
    "tiled": kernel("tiled", PLAIN, 16),
    "tiled, wide": kernel("tiled", WIDE, 32),
    "dense core": with_core("tiled", PLAIN, 16, lightest=20),
    "dense core of every step": with_core("tiled", PLAIN, 8, lightest=0),
    "dense core, wide": with_core("tiled", WIDE, 32, lightest=20),
    "dense core in slices": with_core("tiled", PLAIN, 16, lightest=12, cut=2),
    "dense core in slices, wide": with_core("tiled", WIDE, 16, lightest=30, cut=1),
}
ROW_BY_ROW = {
    "row by row": with_core("serial", PLAIN, 16, lightest=20),
    "row by row, every step, one lane": with_core("serial", PLAIN, 1, lightest=0),
    "row by row, wide": with_core("serial", WIDE, 40, lightest=12),
}
OTHERS = {
    "backend jax": lambda p, task: solve(p.graph, p.rows, task, Options(backend="jax")),
    "compiled dense": kernel("dense", PLAIN, 8),
    "traced": traced,
}
ROUTES = UNCOMPILED | CIRCUITS | ROW_BY_ROW | OTHERS
COMPILED_FOR_A_CPU = [*[x for x in CIRCUITS if "serial" in x], *ROW_BY_ROW, *OTHERS]
MARGINALS = Task("marginals", (*((v,) for v in range(9)), (7, 2)))


problem_of = cache(Problem)


def problems(route, turn):
    """Compiling is slow, so compiled routes take their problems in turns, half for each task."""
    if route in UNCOMPILED:
        return map(problem_of, range(24))
    return map(problem_of, ((0, 3) if "wide" in route else (0, 1, 3, 2))[turn::2])


@pytest.fixture
def unoptimised_serial(monkeypatch):
    """The serial kernel sets its own level of optimisation, which only one test need keep."""
    for name, value in QUICK.items():
        monkeypatch.setitem(COMPILER_OPTIONS, name, value)


@pytest.mark.parametrize("route", [x for x in ROUTES if x not in COMPILED_FOR_A_CPU])
def test_marginals(route):
    for problem in problems(route, 0):
        problem.check_marginals(MARGINALS, ROUTES[route](problem, MARGINALS))


@pytest.mark.parametrize("route", COMPILED_FOR_A_CPU)
def test_marginals_under_the_compiler_options_of_users(route, optimised):
    test_marginals(route)


@pytest.mark.parametrize("route", UNCOMPILED | CIRCUITS | ROW_BY_ROW)
def test_derivatives(route, unoptimised_serial):
    task = Task("derivatives")
    for problem in problems(route, 1):
        problem.check_derivatives(task, ROUTES[route](problem, task))


@pytest.mark.parametrize("scope", [range(9), (6, 1, 3)])
@pytest.mark.parametrize("route", [*UNCOMPILED, *CIRCUITS, "backend jax", "traced"])
def test_best_states(route, scope, unoptimised_serial):
    task = Task("max", tuple((variable,) for variable in scope))
    for problem in problems(route, int(len(scope) < 9)):
        problem.check_best(task, ROUTES[route](problem, task))


@pytest.mark.parametrize(
    "route",
    [
        "numpy",
        "numpy, wide",
        "sliced",
        "by pattern",
        "serial",
        "tiled",
        "dense core",
        "dense core in slices",
    ],
)
def test_samples_follow_the_posterior(route):
    task, draws = Task("sample", ((5,), (0,), (7,))), 4000
    for seed in range(3 if route in UNCOMPILED else 2):
        problem = Problem(seed, rows=5)
        problem.rows = problem.rows._replace(draws=draws)
        result = ROUTES[route](problem, task)
        for row in np.flatnonzero(problem.mass):
            expected = np.einsum(problem.tables[row], range(9), [5, 0, 7]) / problem.mass[row]
            found = np.zeros_like(expected)
            np.add.at(found, tuple(result.values[:, row].reshape(3, draws)), 1 / draws)
            spread = np.sqrt(expected * abs(1 - expected) / draws)
            assert (abs(found - expected) <= 5 * spread + 1e-9).all()


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_best_states_belong_together_under_ties(backend):
    """Each node is the opposite of the one before, or the third state: many answers are best."""
    table = [[0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]]
    chain = [js.Node(f"X{i}", [0, 1, 2], [f"X{i - 1}"], table) for i in range(1, 12)]
    net = js.Network([js.Node("X0", [0, 1, 2], table=[1 / 3] * 3), *chain])
    codes = np.array(js.sample(net, 100).codes)
    codes[np.random.default_rng(0).random(codes.shape) < 0.7] = -1
    best = js.most_probable(net, js.Cases(net.names, codes), backend=backend)
    assert (np.diff(best.codes) != 0).all()
    assert ((best.codes == codes) | (codes < 0)).all()
    np.testing.assert_allclose(best.log_probability, np.log(0.5**11 / 3))
