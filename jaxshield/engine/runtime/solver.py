"""Following a route: what one task on one structure keeps between calls, and running its rows."""

import math
import threading
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jaxshield.engine.circuit.adjoint import Derivative, adjoint
from jaxshield.engine.circuit.building import BuiltCircuit, build_circuit
from jaxshield.engine.circuit.sparse import OverBudget
from jaxshield.engine.graph import FactorGraph, GraphStructure
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.kernels.blocks import CircuitKernel, DenseKernel
from jaxshield.engine.kernels.dense import DensePass
from jaxshield.engine.kernels.traceback import trace_back
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.memory import repeated_work
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.planner import Planner
from jaxshield.engine.runtime import costs
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.chunks import (
    even_chunks,
    merge_repeats,
    rows_by_pattern,
    run_in_parts,
)
from jaxshield.engine.runtime.compiled import Executable
from jaxshield.engine.runtime.costs import Setup
from jaxshield.engine.runtime.machine import Machine, this_machine
from jaxshield.engine.runtime.route import Call, Route, Usage, check_work, choose_route
from jaxshield.engine.runtime.slicing import fit_memory, row_seeds, run_sliced, sliced_plan
from jaxshield.engine.types import Result, Rows, Scope, Task
from jaxshield.errors import TooLarge
from jaxshield.modes import default_platform, forked
from jaxshield.progress import progress_bar
from jaxshield.text import logger
from jaxshield.tracing import concrete

_MOST_DISTINCT = 0.7
"""Repeated rows are merged only if a smaller share of the rows than this is distinct."""
_FEW_FACTORS = 48
"""With no more factors than this, computing a row is as quick as finding its repeats."""


class Solver:
    """The plans and compiled code of one task on one structure."""

    def __init__(self, structure: GraphStructure, task: Task, optimize: Any) -> None:
        self.planner, self.usage = Planner(structure, task, optimize), Usage()
        self.traced: Cache[Any] = Cache(16)
        """Compiled functions for transformations outside `jit`."""
        self._circuits: Cache[BuiltCircuit] = Cache(4)
        self.for_any_case: Executable | None = None
        """Code for one row of any labels, if it is too fast to be worth a choice."""
        self._by_blanks: Cache[Executable] = Cache(64)
        """The same for one or two rows with given columns and blanks."""
        self._underflows = 0
        """The number of consecutive calls, up to the last, in which every row underflowed."""
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        """A rough size of what it keeps, for the cache of solvers."""
        planned = 2000 * len(self.planner.structure.scopes) * (len(self.planner.plans) + 1)
        circuits = sum(circuit.nbytes for circuit, _ in self._circuits.values())
        return planned + circuits + sum(each.nbytes for each in self.usage.compiled.values())

    def machine(self, call: Call) -> Machine:
        """The machine, with its GPU if the call would gain from one."""
        machine, backend = this_machine(), call.options.backend
        if backend == "numpy" or not machine.compiles:
            return machine
        # Asking for the platform starts JAX's backends, which a small call should not wait for.
        if backend == "auto" and call.passes < costs.GPU_ROWS and not self._is_heavy(call):
            return machine
        return machine.on(default_platform())

    def _is_heavy(self, call: Call) -> bool:
        """Whether a call with few rows has enough work for a GPU, and no code for the CPU yet."""
        if any(setup.platform == "cpu" for setup in self.usage.compiled.keys()):  # noqa: SIM118
            return False
        try:
            work = self.planner.plan(call.pattern, call.rows.length).work.cost
        except TooLarge:  # Its rows may still be answered pattern by pattern.
            return False
        return call.rows.length * work * costs.RATES["numpy"].term > costs.GPU_SECONDS

    def note_underflow(self, every_row: bool) -> None:
        """Record whether every row of the call that has just ended needed exponents."""
        # Samples depend on the precision that drew them, and must not depend on earlier calls.
        counts = every_row and self.planner.task.kind != "sample"
        self._underflows = self._underflows + 1 if counts else 0

    def expects_underflow(self, rows: Rows) -> bool:
        """Whether a few rows should start with exponents, because the last calls all needed them.

        That saves a run in plain floats, and compiling one. Plain floats get another try whenever
        the number of such calls is a power of two.
        """
        return self._underflows.bit_count() > 1 and rows.length < costs.FEW_ROWS

    def distinct(self, rows: Rows) -> tuple[Rows, np.ndarray | None]:
        """As `merge_repeats`, where a row costs more to compute than to find among the others."""
        planner, share = self.planner, _MOST_DISTINCT
        small = rows.length <= 2 or len(planner.structure.scopes) <= _FEW_FACTORS
        if small or planner.task.kind == "sample":
            return rows, None
        merging = rows.codes.size * costs.MERGE_A_CODE
        for setup in self.usage.compiled.keys():  # noqa: SIM118
            share = min(share, 1 - merging / setup.seconds(rows.length, this_machine().cores))
        return merge_repeats(rows, share) if share > 0 else (rows, None)

    def route(self, call: Call, machine: Machine) -> Route:
        """The final route of a call, after building any circuit whose size it depends on."""
        while (route := choose_route(call, machine, self.usage)).budget:
            key = route.setup.plan, route.setup.core, call.derivatives or ()
            try:
                circuit, _ = self._circuit(*key, route.budget)
                self.usage.circuits.put(key, (circuit.terms, circuit.slots))
            except OverBudget:
                self.usage.circuits.put(key, (route.budget, 0))
        logger.debug("%s of %d rows: %s", call.planner.task.kind, call.rows.length, route)
        return route

    def _circuit(
        self, plan: Plan, core: Core | None, derivatives: tuple[Derivative, ...], budget: float
    ) -> BuiltCircuit:
        """A plan's circuit with derivatives taken. Beyond `budget` it raises `OverBudget`."""

        def build() -> BuiltCircuit:
            if not derivatives:
                return build_circuit(plan, budget, core)
            wanted, seeded = derivatives[-1]
            inner, _ = self._circuit(plan, core, derivatives[:-1], budget)
            return adjoint(inner, dict(wanted), seeded), None

        with self._lock:
            return self._circuits.fetch((plan, core, derivatives), build)

    def kernel(
        self, setup: Setup, derivatives: tuple[Derivative, ...] | None = None
    ) -> CircuitKernel | DenseKernel:
        """The pure function of a setup. One for a traced call redoes rows that may underflow."""
        if setup.kernel == "dense":
            return DenseKernel(setup.plan, setup.precision)
        built = self._circuit(setup.plan, setup.core, derivatives or (), math.inf)
        in_tiles, redo = setup.kernel == "tiled", not (derivatives is None or setup.precision.wide)
        return CircuitKernel(setup.plan, built, setup.core, setup.precision, in_tiles, redo)

    def run(self, graph: FactorGraph, call: Call) -> Result:
        """Concrete rows at one precision, by the best route. NaN marks a possible underflow."""
        machine = self.machine(call)
        route = self.route(call, machine)
        self.usage.record(call, route, machine.platform)
        setup, plain = route.setup, call.precision == Precision("float64") and not call.rows.soft
        small = setup.kernel == "serial" and setup.chunk == call.rows.length <= 2
        if plain and small and route.seconds < costs.NOT_WORTH_CHOOSING:
            executable = self._by_blanks.put(_blanks(call.rows), self.executable(setup))
            if setup.chunk == 1 and setup.plan.pattern == self.planner.general(call.pattern):
                self.for_any_case = executable
        return self.follow(graph, call, route, machine)

    def follow(self, graph: FactorGraph, call: Call, route: Route, machine: Machine) -> Result:
        """Run a call by a given route, in chunks and on threads where that is faster."""
        setup, rows, options = route.setup, call.rows, call.options
        memory, plan, threads = call.memory(machine), setup.plan, 1
        if route.sliced:
            return self.run_cut(graph, call, plan, self.cut_to_fit(call, plan, machine))
        if rows.draws > 1 and setup.kernel != "numpy":
            each = self.follow(graph, call._replace(rows=_one_draw_each(rows)), route, machine)
            return Result(each.log_mass[: rows.length], each.values.reshape(-1, rows.length))
        if route.by_pattern:
            quiet = call._replace(options=replace(options, backend="numpy", progress=False))

            def run_alike(_: int, alike: Rows) -> Result:
                return self.run(
                    graph, quiet._replace(rows=alike, pattern=self.planner.pattern(alike))
                )

            run, parts = run_alike, rows_by_pattern(rows)
        else:
            run, grain = partial(_on_numpy, setup, graph), 1
            if setup.kernel != "numpy":
                run, grain = partial(self.executable(setup).run, graph), setup.lanes
            if rows.length <= grain and not options.progress:
                return Result(*(np.require(x, requirements="W") for x in run(0, rows)))
            memory = memory if setup.platform == "cpu" else call.device_memory(machine)
            threads = setup.threads(rows.length, memory, machine.cores)
            parts = even_chunks(rows.length, setup.chunk, grain, threads)
        progress = options.progress, route.seconds
        return run_in_parts(run, plan, rows, parts, call.precision.dtype, threads, progress)

    def executable(self, setup: Setup) -> Executable:
        """The code for a setup, which is made if it is new."""
        with self._lock:
            if (executable := self.usage.compiled.get(setup)) is None:
                executable = self.usage.compiled.put(setup, Executable(setup, self.kernel(setup)))
                self._circuits.clear()
            return executable

    def without_choosing(self, rows: Rows) -> Executable | None:
        """The code that last ran one or two such rows, if it is too fast to be worth a choice."""
        if rows.length > 2 or forked():
            return None
        observable = max(rows.columns, default=0) < self.planner.structure.observable
        general = self.for_any_case if rows.length == 1 and observable else None
        return general or self._by_blanks.get(_blanks(rows))

    def cut_to_fit(self, call: Call, plan: Plan, machine: Machine) -> Scope:
        """The variables to slice so that one case fits in memory."""
        memory, limit = call.memory(machine), call.options.work_limit
        barred = set(self.planner.unsliceable).union(*plan.pattern.soft)
        return fit_memory(plan, call.precision.wide, memory, limit, barred)

    def run_cut(self, graph: FactorGraph, call: Call, plan: Plan, cut: Scope) -> Result:
        """Run a plan with the variables in `cut` fixed to each of their joint states in turn."""
        machine, rows, precision, options = this_machine(), call.rows, call.precision, call.options
        memory = call.memory(machine)
        smaller = sliced_plan(plan, cut, precision.wide, memory)
        pieces = math.prod([plan.sizes[variable] for variable in cut])
        each = smaller.work.cost + repeated_work(smaller) + 20 * len(smaller.leaves)
        check_work(pieces * each, options)
        setup = Setup("numpy", smaller, precision).sized(rows.length, memory, machine.cores)
        route = Route(setup, setup.seconds(total := pieces * rows.length), "sliced")
        if not cut:
            return self.follow(graph, call, route, machine)
        quiet = call._replace(options=replace(options, progress=False))
        with progress_bar(total, options.progress, route.seconds, "slice") as advance:

            def run(piece: Rows) -> Result:
                part = self.follow(graph, quiet._replace(rows=piece), route, machine)
                advance(piece.length)
                return part

            # A piece below the floor counts as 0, so a row's mass must be far above all such pieces
            # together.
            margin = graph.headroom + math.log(pieces / np.finfo(precision.dtype).eps)
            floor = precision.floor(graph.headroom) + margin
            log_mass, values = run_sliced(plan, cut, rows, run, floor, memory / 8)
        kind = precision.dtype if plan.task.kind == "marginals" else values.dtype
        return Result(log_mass.astype(precision.dtype, copy=False), values.astype(kind, copy=False))


def _blanks(rows: Rows) -> tuple[Scope, int, bytes]:
    """A key for the rows' columns and the places of their blanks."""
    return rows.columns, rows.length, (rows.codes < 0).tobytes()


def _one_draw_each(rows: Rows) -> Rows:
    """The rows once for each of their draws, with seeds of their own."""
    repeated = rows.take(np.tile(np.arange(rows.length), rows.draws))
    seeds = row_seeds(np.random.default_rng(concrete(rows.seeds).ravel()), repeated.length)
    return repeated._replace(seeds=seeds, draws=1)


def _on_numpy(setup: Setup, graph: FactorGraph, number: int, rows: Rows) -> Result:
    """Run a chunk on NumPy. Its `number` is not needed, as there is no device to pick."""
    arithmetic, floor = setup.precision.arithmetic(np), setup.precision.floor(graph.headroom)
    with np.errstate(all="ignore"):
        done = DensePass(setup.plan, arithmetic, graph.values, rows, rows.soft_entries().T, floor)
        if (kind := setup.plan.task.kind) == "marginals":
            return done.marginals()
        return done.derivatives() if kind == "derivatives" else trace_back(done)


_SOLVERS: Cache[Solver] = Cache(64, room=2**31)


def solvers() -> list[Solver]:
    """The shared solvers, the one used last at the end. For inspection, as in tests."""
    return _SOLVERS.values()


def forget() -> None:
    """Drop the shared plans and code, as tests of routes must. A graph keeps those it has used."""
    _SOLVERS.clear()


def solver_for(graph: FactorGraph, task: Task, optimize: Any) -> Solver:
    """The solver that all graphs with this structure share."""
    key = graph.structure, task, optimize
    return graph.memo.fetch(key[1:], _SOLVERS.fetch, key, Solver, *key)


def use_solver(graph: FactorGraph, solver: Solver) -> None:
    """Make `solver_for` give this solver for a graph, even if the shared cache has dropped it."""
    graph.memo.put((solver.planner.task, solver.planner.optimize), solver)
