"""Choosing how a call runs: on NumPy, on code that is compiled already, or on new code.

Code is compiled for a pattern of evidence once the time that it is expected to take reaches the
time of compiling. That expectation is the time of the present call, plus a multiple of the time
that the pattern has taken so far. A call whose pattern differs from the last call's also counts
towards the *general* pattern, whose code takes any evidence.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxshield.engine.circuit.adjoint import Derivative
from jaxshield.engine.circuit.circuit import SOFT, VALUES
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.options import Options
from jaxshield.engine.plan.plan import Pattern, Plan
from jaxshield.engine.plan.planner import Planner
from jaxshield.engine.runtime import costs
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.chunks import rows_by_pattern
from jaxshield.engine.runtime.compiled import Executable
from jaxshield.engine.runtime.cores import Cores
from jaxshield.engine.runtime.costs import Setup
from jaxshield.engine.runtime.machine import Machine
from jaxshield.engine.types import Rows
from jaxshield.errors import Intractable, TooLarge

_TRACED_CALLS = 32
"""How many times a traced query is expected to run."""
_TRACED_ROWS = 8192
"""The most rows that the search for a traced query's plan assumes, to keep tracing short."""
_FUTURE_PER_PAST = 4
"""A pattern is expected to take this many times as long in future as it has taken so far."""
_CLEAR_GAIN = 0.7
"""New code must take less than this share of the time of the best other route."""
_CASE_AS_ROWS = 20
"""A single case takes as long as this many rows of a table."""
_SMALL_CIRCUIT = 1e6
"""The most terms of a circuit for the general pattern that backend="jax" builds at once."""
_FORCED_ROWS = 100
"""The fewest rows that code is expected to run if backend="jax" asks for it."""
_FORCED, _REPAID = 'backend="jax" asks for it', "the work done and expected repays compiling"


class Call(NamedTuple):
    """What is to be run.

    Attributes:
        derivatives: None for a plain call. For a traced call, the derivatives to take, each of the
            one before, and () for none.
    """

    planner: Planner
    rows: Rows
    pattern: Pattern
    precision: Precision
    options: Options
    derivatives: tuple[Derivative, ...] | None = None

    def memory(self, machine: Machine) -> float:
        """The bytes of main memory that the call may work in."""
        return self.options.memory_limit or machine.memory

    def device_memory(self, machine: Machine) -> float:
        """The same on the device that runs compiled code."""
        if machine.platform == "cpu":
            return self.memory(machine)
        return self.options.memory_limit or machine.device_memory

    @property
    def passes(self) -> int:
        """The rows that a compiled kernel runs. It draws one sample a row, so each draw counts."""
        return self.rows.length * self.rows.draws


class Route(NamedTuple):
    """How a call runs, and why.

    Attributes:
        seconds: the estimated time.
        by_pattern: each pattern of blanks gets a plan of its own.
        sliced: one case does not fit in memory, so it runs in slices.
        budget: if not 0, the route is not final. The choice needs the size of the plan's circuit,
            so the caller should try to build that, up to this many terms, and then choose again.
    """

    setup: Setup
    seconds: float
    reason: str
    by_pattern: bool = False
    sliced: bool = False
    budget: float = 0

    def __str__(self) -> str:
        setup = self.setup
        kernel = {"numpy": "dense arrays on NumPy", "dense": "compiled dense arrays"}.get(
            setup.kernel, f"a compiled circuit ({setup.kernel})"
        )
        if core := setup.core:
            how = "row by row" if setup.kernel == "serial" else "as dense contractions"
            kernel += f" with {len(core.steps)} heavy steps {how}"
            kernel += f" in {core.slices} slices" * bool(core.cut)
        return f"{kernel}, {setup.platform}, {setup.precision.dtype}: {self.reason}"


class Candidate(NamedTuple):
    """A pattern that may be worth compiling code for.

    Attributes:
        rows: how many rows that code is expected to run.
        seconds: how long building it may take.
    """

    pattern: Pattern
    rows: float
    seconds: float


@dataclass
class Usage:
    """What earlier calls of one task on one structure have left, which the next choice depends on.

    Attributes:
        compiled: code, by its `Setup`.
        circuits: the (terms, slots) of each circuit that was tried, by (plan, core, derivatives).
            With 0 slots, building was given up at that many terms.
        spent: the estimated (seconds, rows) that each pattern has taken since it was last compiled.
        last: the pattern of the last call.
    """

    compiled: Cache[Executable] = field(default_factory=lambda: Cache(12, room=2**30))
    circuits: Cache[tuple[float, int]] = field(default_factory=lambda: Cache(32))
    spent: Cache[tuple[float, int]] = field(default_factory=lambda: Cache(64))
    last: Pattern | None = None
    cores: Cores = field(default_factory=Cores)

    def spent_keys(self, call: Call, platform: str) -> dict[Pattern, Hashable]:
        """The patterns that a call counts towards, each with its key in `spent`."""
        kind = call.precision, platform, call.rows.length < costs.FEW_ROWS
        patterns = [call.pattern]
        if call.pattern != self.last:
            patterns.append(call.planner.general(call.pattern))
        return {pattern: (pattern, kind) for pattern in patterns}

    def record(self, call: Call, route: Route, platform: str) -> None:
        """Add a call's time and rows to `spent`. A pattern that it compiles starts again from 0."""
        compiles = route.setup.kernel != "numpy" and self.compiled.get(route.setup) is None
        for pattern, key in self.spent_keys(call, platform).items():
            seconds, rows = self.spent.get(key) or (0.0, 0)
            if compiles and pattern == route.setup.plan.pattern:
                self.spent.put(key, (0.0, 0))
            elif route.seconds < math.inf:
                self.spent.put(key, (seconds + route.seconds, rows + call.rows.length))
        self.last = call.pattern


def check_work(cost: float, options: Options) -> None:
    """Refuse a case of `cost` multiply-adds if that is over the caller's `work_limit`."""
    if cost > options.work_limit:
        raise Intractable(
            f"Exact inference needs {cost:.3g} multiply-adds a case, and the limit is "
            f"{options.work_limit:.3g}.",
            ["work_limit"],
        )


def plan_traced(planner: Planner, pattern: Pattern, rows: int) -> Plan:
    """The plan for a traced call of so many rows, which is expected to run many times."""
    return planner.plan(pattern, min(_TRACED_CALLS * rows, _TRACED_ROWS))


def choose_route(call: Call, machine: Machine, usage: Usage) -> Route:
    """The fastest route that keeps the call's limits. It plans, but runs and compiles nothing."""
    planner, options = call.planner, call.options
    if call.derivatives is not None:
        return _for_tracing(call, call.derivatives, machine, usage)
    may_compile = options.backend != "numpy" and machine.compiles
    if planner.task.kind == "sample":
        return _for_sampling(call, machine, usage, may_compile)
    best = _compiled(call, machine, usage) if may_compile else None
    planning = costs.planning_by_factors(planner.structure)
    if best is not None and best.setup.plan.work.cost > options.work_limit:
        # The code may be for any evidence. The limit is on what these rows need.
        check_work(planner.plan_for(call.rows, call.pattern).work.cost, options)
    forced = best is None and options.backend == "jax"
    # NumPy is weighed against compiled code only if that code is slow beside making a plan.
    if best is None or (options.backend == "auto" and best.seconds > 8 * planning):
        known = call.pattern == usage.last
        plain = _on_numpy(call, machine, math.inf if best is None else best.seconds, known)
        best = plain if best is None or plain.seconds < best.seconds else best
    if not may_compile or (best.sliced and machine.platform == "cpu"):
        return best

    reason = _FORCED if forced else _REPAID
    for candidate in _candidates(call, machine, usage, best.seconds, forced):
        rows = candidate.rows * (_CASE_AS_ROWS if call.rows.length < costs.FEW_ROWS else 1)
        try:
            plan = planner.plan(candidate.pattern, rows)
        except TooLarge:  # The general pattern may be too large, though the caller's own is not.
            continue
        route = _NewCode(call, candidate, machine, usage, reason).route(plan)
        if route is not None and (forced or route.seconds < _CLEAR_GAIN * best.seconds):
            return route
    return best


def _candidates(
    call: Call, machine: Machine, usage: Usage, seconds_now: float, forced: bool
) -> list[Candidate]:
    """The patterns that may be worth compiling for, in the order in which to try them.

    Args:
        seconds_now: the time of this call without new code.
        forced: the caller asks for compiled code, and none takes these rows yet.
    """
    planner, count, found = call.planner, call.rows.length, []
    if forced:
        if len(usage.compiled) > 1:  # The observed nodes keep changing.
            building = _SMALL_CIRCUIT * costs.BUILD_A_TERM
            found.append(Candidate(planner.general(call.pattern), _FORCED_ROWS, building))
        found.append(Candidate(call.pattern, max(count, _FORCED_ROWS), math.inf))
    compiling = costs.COMPILE + costs.BUILD_A_FACTOR * len(planner.structure.scopes)
    for pattern, key in usage.spent_keys(call, machine.platform).items():
        seconds, rows = usage.spent.get(key) or (0.0, 0)
        expected = _FUTURE_PER_PAST * seconds + seconds_now * (pattern is call.pattern)
        if expected > compiling:
            found.append(Candidate(pattern, _FUTURE_PER_PAST * rows + count, expected - compiling))
    return found


def _for_tracing(
    call: Call, derivatives: tuple[Derivative, ...], machine: Machine, usage: Usage
) -> Route:
    """The route of a traced call: compiled code if any fits, and else a call back to NumPy."""
    candidate = Candidate(call.pattern, _TRACED_CALLS * call.rows.length, math.inf)
    plan = plan_traced(call.planner, call.pattern, call.rows.length)
    route = _NewCode(call, candidate, machine, usage, "the call is traced").route(plan)
    if route is None and not _numpy_gives(derivatives):
        raise TooLarge(
            "One case of this derivative does not fit in memory, and cannot be sliced. Raise "
            "memory_limit, or differentiate log_evidence once, by the tables."
        )
    return route or _on_numpy(call, machine, math.inf)


def _for_sampling(call: Call, machine: Machine, usage: Usage, may_compile: bool) -> Route:
    """A seed gives other draws on another route, so this choice ignores earlier calls."""
    best, forced = _on_numpy(call, machine, math.inf), call.options.backend == "jax"
    plan = call.planner.plan(call.pattern, call.rows.length)
    seconds = best.seconds + call.passes * plan.work.contractions * costs.DRAW_A_STEP
    repaid = machine.platform != "cpu" and seconds > costs.GPU_SECONDS
    if may_compile and (forced or repaid):
        candidate = Candidate(call.pattern, call.passes, math.inf)
        reason = _FORCED if forced else _REPAID
        route = _NewCode(call, candidate, machine, usage, reason).route(plan)
        if route is not None and (forced or route.seconds < _CLEAR_GAIN * seconds):
            return route
    return best


def _timed(setup: Setup, call: Call, machine: Machine, usage: Usage, reason: str) -> Route:
    """The route of a compiled setup, with its estimated time for this call."""
    rows = call.rows if call.derivatives is None else None
    share = usage.cores.share(setup.core, rows) if setup.kernel == "serial" else 1.0
    return Route(setup, setup.seconds(call.passes, machine.cores, share), reason)


def _compiled(call: Call, machine: Machine, usage: Usage) -> Route | None:
    """The fastest code that is compiled already and takes such rows."""
    # Code for a GPU was sized to its free memory when it was compiled.
    on_gpu = call.options.memory_limit or math.inf
    routes = [
        _timed(setup, call, machine, usage, "it is compiled already")
        for setup in usage.compiled.keys()  # noqa: SIM118
        if setup.precision == call.precision
        and setup.plan.pattern.covers(call.pattern)
        and setup.bytes <= (call.memory(machine) if setup.platform == "cpu" else on_gpu)
    ]
    return min(routes, key=lambda route: route.seconds, default=None)


def _on_numpy(call: Call, machine: Machine, rival: float, known: bool = False) -> Route:
    """The best route on NumPy: one plan, a plan for each pattern of blanks, or slices.

    Args:
        rival: the seconds of the best other route, or inf if there is none.
        known: the last call had this pattern. A plan with stacks is then not charged for planning,
            which takes longer than running it.
    """
    planner, rows, options = call.planner, call.rows, call.options
    memory, plan = call.memory(machine), planner.plan_for(rows, call.pattern)
    setup = Setup("numpy", plan, call.precision).sized(rows.length, memory, machine.cores)
    planning = costs.planning_by_factors(planner.structure)
    seconds = setup.seconds(rows.length) if plan.work.cost <= options.work_limit else math.inf
    apart, roomy = _by_pattern(call, min(seconds, rival), planning), setup.bytes <= memory
    if apart < (seconds if roomy else math.inf):
        return Route(setup, apart, "a plan for each pattern of blanks is faster", by_pattern=True)
    if rival == math.inf:
        check_work(plan.work.cost, options)
    if not roomy:
        return Route(setup, math.inf, "one case is sliced to fit memory_limit", sliced=True)
    reason = "compiling would not pay" if machine.compiles else "JAX cannot run in this process"
    reason = 'backend="numpy" asks for it' if options.backend == "numpy" else reason
    planning = 0 if known and plan.stacks else costs.planning_seconds(plan)
    return Route(setup, seconds + planning, reason)


def _by_pattern(call: Call, rival: float, planning: float) -> float:
    """The seconds with a plan for each pattern of blanks, or inf if that is clearly no gain.

    It is estimated from the plans of three of the patterns.

    Args:
        rival: the seconds to beat.
        planning: the seconds to make one plan.
    """
    planner, rows, (start, term, _) = call.planner, call.rows, costs.RATES["numpy"]
    alike = rows.length == 1 or call.pattern.masked <= planner.unsliceable
    if alike or rival < 0.05 or call.derivatives is not None:
        return math.inf
    most = rival / (4 * planning)
    if len(rows_by_pattern(rows.take(slice(2 * int(min(most, rows.length)) + 1)))) > most:
        return math.inf  # The first rows alone have too many patterns.
    groups = rows_by_pattern(rows)
    if not 1 < len(groups) <= most:
        return math.inf
    trials, seconds = [rows.take(group) for group in groups[:: math.ceil(len(groups) / 3)]], 0.0
    for trial in trials:
        contractions, cost = planner.plan_for(trial, planner.pattern(trial)).work
        seconds += 2 * planning + contractions * start + cost * term * rows.length / len(groups)
    return seconds * len(groups) / len(trials)


class _NewCode:
    """Chooses the kernel to compile for a candidate: a circuit, with or without a core, or dense.

    Args:
        reason: why code is being compiled, for `Route.reason`.
    """

    def __init__(
        self, call: Call, candidate: Candidate, machine: Machine, usage: Usage, reason: str
    ) -> None:
        self.call, self.machine, self.usage, self.reason = call, machine, usage, reason
        self.on_cpu, self.traced = machine.platform == "cpu", call.derivatives is not None
        self.memory, self.derivatives = call.device_memory(machine), call.derivatives or ()
        self.seconds = candidate.seconds
        """How long making the code may take."""
        self.calls = max(candidate.rows / call.passes, 1)
        """How many calls like this one the code is expected to serve."""

    def route(self, plan: Plan) -> Route | None:
        """The fastest code for a plan that can be made in time and fits in memory, if any."""
        call, machine = self.call, self.machine
        plan = call.planner.for_compiling(plan)
        if plan.work.cost > call.options.work_limit and plan.pattern == call.pattern:
            return None
        setup = Setup("serial" if self.on_cpu else "tiled", plan, call.precision, machine.platform)
        building = call.memory(machine) if self.on_cpu and not self.traced else machine.memory
        most_terms = min(building, 2**32) / costs.BUILD_BYTES_A_TERM
        cored = self._with_core(setup)
        with_core = self._circuit(cored, most_terms) if cored else None
        if with_core is not None:
            if with_core.budget:
                return with_core
            # Zeros may make the whole circuit faster. It is built only as far as that can be so.
            most_terms = min(most_terms, self._terms_as_slow_as(with_core))
        routes = [x for x in (with_core, self._circuit(setup, most_terms)) if x is not None]
        return min(routes, key=self._seconds_a_call) if routes else self._dense(setup)

    def _seconds_a_call(self, route: Route) -> float:
        """The time of a route, with one call's share of compiling its core."""
        return route.seconds + route.setup.core_compiling / self.calls

    def _terms_as_slow_as(self, rival: Route) -> float:
        """The forward terms at which a circuit without a core takes as long as `rival`."""
        large = rival.setup._replace(core=None, terms=10**7, slots=10**7)
        seconds = large.seconds(self.call.passes, self.machine.cores)
        running = 2 * seconds / large.terms  # Each forward term has one in the backward pass.
        return self._seconds_a_call(rival) / (running + costs.BUILD_A_TERM / self.calls)

    def _fitted(self, setup: Setup, reason: str, memory: float) -> Route | None:
        """The route of a setup with its best number of lanes, if it fits in `memory`."""
        call, machine = self.call, self.machine
        setup = setup.sized(call.passes, memory, machine.cores, self.traced)
        return _timed(setup, call, machine, self.usage, reason) if setup.bytes <= memory else None

    def _circuit(self, setup: Setup, most_terms: float) -> Route | None:
        """The route by a circuit whose size is known, or else one that asks to try building it."""
        terms, slots = self.usage.circuits.get((setup.plan, setup.core, self.derivatives)) or (0, 0)
        if slots:
            setup = setup._replace(terms=int(terms), slots=slots)
            return self._fitted(setup, self.reason, self.memory)
        # `terms` is now the budget of the last try, which failed. Each try has at least twice the
        # budget of the one before, so that failed tries stay a fixed share of the time. The last
        # may have less, to reach `most_terms`.
        budget = min(self.seconds / costs.BUILD_A_TERM + 2e4, most_terms)
        if budget <= terms * (1.2 if budget == most_terms else 2):
            return None
        reason = f"{self.reason}, if the circuit has under {budget:.2g} terms"
        return Route(setup, 0.0, reason, budget=budget)

    def _with_core(self, setup: Setup) -> Setup | None:
        """The setup with its heavy steps left out of the circuit, if a core can serve this call."""
        plan, derivatives = setup.plan, self.derivatives
        if [derivative.seeded for derivative in derivatives] not in ([], [(0,)]):
            return None  # A core gives the gradient of the mass, and no other derivative.
        if self.on_cpu:
            # Row by row a core only sums, and skips the derivatives by entries that are 0. That
            # does no harm to derivatives by logarithms, which are 0 there anyway.
            by_logs = {
                VALUES: plan.structure.logs == plan.structure.traced,
                SOFT: all(plan.pattern.logs),
            }
            at_zeros = not all(by_logs[operand] for x in derivatives for operand in x.operands)
            if plan.task.kind in ("max", "sample") or plan.task.at_zeros or at_zeros:
                return None
        entries = self.memory / (16 if self.on_cpu else 32)
        core = self.usage.cores.of(plan, self.on_cpu, entries, self.call.options.work_limit)
        setup = setup._replace(core=core)
        return setup if core and self.seconds > setup.core_compiling else None

    def _dense(self, setup: Setup) -> Route | None:
        """Every step as an operation of XLA. That is slow to compile, so it is the last resort."""
        if setup.plan.task.kind != "marginals":
            return None
        setup, reason = setup._replace(kernel="dense"), f"{self.reason}, and a circuit is too large"
        if not self.traced:
            forced = self.seconds == math.inf and self.call.options.backend == "jax"
            return self._fitted(setup, reason, self.memory) if forced else None
        if self.on_cpu and _numpy_gives(self.derivatives):
            return None
        # It cannot redo rows that underflow, so it has exponents. Autodiff's tensors need room too.
        setup = setup._replace(precision=Precision("float64", wide=True))
        return self._fitted(setup, reason, self.memory / 4)


def _numpy_gives(derivatives: tuple[Derivative, ...]) -> bool:
    """Whether NumPy has this derivative: none, or that of the log mass by the graph's values."""
    return [(x.operands, x.seeded) for x in derivatives] in ([], [([VALUES], (0,))])
