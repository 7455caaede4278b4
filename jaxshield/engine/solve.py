"""The engine's entry points: run a task on rows of evidence, or say how that would be done."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxshield.engine.graph import FactorGraph, scale_to_one, underflows
from jaxshield.engine.indicators import over_indicators
from jaxshield.engine.kernels.arithmetic import Precision
from jaxshield.engine.options import DEFAULTS, Options
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.runtime.chunks import run_in_parts
from jaxshield.engine.runtime.distributed import share_rows
from jaxshield.engine.runtime.route import Call, choose_route
from jaxshield.engine.runtime.solver import Solver, solver_for
from jaxshield.engine.types import Result, RowFactors, Rows, Scope, Task
from jaxshield.errors import TooLarge
from jaxshield.modes import numpy_rules
from jaxshield.tracing import Array, concrete, constant, namespace

Cutter = Callable[[Plan], Scope]
"""Given a plan, chooses the variables to condition on."""

_PLAIN = Precision("float64")
PRECISIONS = Precision("float32"), _PLAIN, Precision("float64", wide=True)
"""In the order in which they are tried: each takes the rows that underflow in the one before."""


def solve(
    graph: FactorGraph,
    rows: Rows,
    task: Task,
    options: Options = DEFAULTS,
    cutter: Cutter | None = None,
) -> Result:
    """Each row's log mass, and what `task` asks for. No result is lost to underflow.

    With tracers in the graph or the rows, the result is traced too. JAX then gives the derivatives,
    and each row gets one sample. A row with a code out of range has a log mass of NaN.

    Args:
        cutter: chooses variables of the plan to condition on, one joint state at a time.
    """
    if graph.structure.recasts and not cutter:
        with numpy_rules():
            if new := over_indicators(graph, rows, task):
                return new.result(solve(new.graph, new.rows(rows), new.task, options), rows.draws)
    solver = solver_for(graph, task, options.optimize)
    if not rows.length:  # With no parts to run, this gives empty arrays of the right shapes.
        plan = solver.planner.plan(solver.planner.pattern(rows), 0)
        return run_in_parts(lambda *_: Result(*np.zeros((2, 0))), plan, rows, [], options.dtype)
    if graph.traced or rows.traced:
        # Imported here, as it extends JAX by means that JAX does not promise to keep.
        from jaxshield.engine.runtime.traced import solve_traced

        with numpy_rules():
            rows, log_scale = scale_soft(rows, graph.log_scale)
            log_mass, values = solve_traced(solver, graph, rows, options, solve)
            return Result(log_mass + log_scale, values)
    rows, log_scale = scale_soft(rows, graph.log_scale)
    if task.kind == "derivatives" and rows.weights is None:
        rows = rows._replace(weights=np.ones(rows.length))
    if options.distributed:
        local, summed = replace(options, distributed=False), task.kind == "derivatives"
        result = share_rows(rows, summed, lambda x: _solve_concrete(graph, x, task, local, cutter))
    else:
        result = _solve_concrete(graph, rows, task, options, cutter)
    if isinstance(log_scale, float) and not log_scale:
        return result
    return Result((result.log_mass + log_scale).astype(result.log_mass.dtype), result.values)


def scale_soft(rows: Rows, log_scale: Array | float) -> tuple[Rows, Array | float]:
    """The rows with each soft factor scaled to a maximum of 1, and `log_scale` plus their logs.

    A table whose smallest entries would underflow when scaled is turned into logarithms.
    """
    blocks = []
    for scopes, table, log in rows.soft:
        scaled = None if log else scale_to_one(table, keep=2)
        if scaled and underflows(table, scaled[0]):
            with np.errstate(divide="ignore"):
                table, log = np.log(table), True
        if log or not scaled:
            top = constant(table).max(axis=tuple(range(2, table.ndim)), keepdims=True)
            top = namespace(top).where(top == -np.inf, 0, top)
            scaled = table - top, top.reshape(top.shape[:2])
        blocks.append(RowFactors(scopes, scaled[0], log))
        log_scale = log_scale + scaled[1].sum(axis=1)
    return rows._replace(soft=tuple(blocks)) if blocks else rows, log_scale


def _solve_concrete(
    graph: FactorGraph, rows: Rows, task: Task, options: Options, cutter: Cutter | None
) -> Result:
    """`solve` in this process, without tracers. Repeated rows are computed once."""
    solver = solver_for(graph, task, options.optimize)
    rows, kinds = solver.distinct(rows)
    precisions = _precisions(graph, options)
    if solver.expects_underflow(rows):
        precisions = precisions[-1:]
    (log_mass, values), all_wide = _solve_in_range(solver, graph, rows, options, cutter, precisions)
    # Rows that started with exponents may not have needed them, and impossible rows never do.
    needed = all_wide and -np.inf < float(log_mass.max()) < _PLAIN.floor(graph.headroom)
    solver.note_underflow(needed)
    if task.kind == "marginals":
        values = values.astype(options.dtype, copy=False)
    log_mass = log_mass.astype(options.dtype, copy=False)
    if kinds is None:
        return Result(log_mass, values)
    return Result(log_mass[kinds], values if task.kind == "derivatives" else values.take(kinds, 1))


def _precisions(graph: FactorGraph, options: Options) -> tuple[Precision, ...]:
    """The precisions to try in turn, without those in which no mass could be trusted."""
    tried = PRECISIONS[options.dtype == "float64" :]
    return tuple([x for x in tried if x.floor(graph.headroom) < 0]) if graph.headroom else tried


def _solve_in_range(
    solver: Solver,
    graph: FactorGraph,
    rows: Rows,
    options: Options,
    cutter: Cutter | None,
    precisions: tuple[Precision, ...],
) -> tuple[Result, bool]:
    """Run at the first precision, and again at the next for the rows that may have underflowed.

    Returns the result, and whether every row ended up running with exponents.
    """
    precision = precisions[0]
    plain = options is DEFAULTS and not (rows.soft or cutter or precision.wide)
    if plain and (ready := solver.without_choosing(rows)):
        log_mass, values = map(np.array, ready.run(graph, 0, rows))
    else:
        call = Call(solver.planner, rows, solver.planner.pattern(rows), precision, options)
        if cutter and (cut := cutter(plan := solver.planner.plan(call.pattern, rows.length))):
            log_mass, values = solver.run_cut(graph, call, plan, cut)
        else:
            log_mass, values = solver.run(graph, call)
    if precision.wide or not math.isnan(log_mass[0] if len(log_mass) == 1 else log_mass.max()):
        return Result(log_mass, values), precision.wide
    unsure = np.flatnonzero(np.isnan(concrete(log_mass)))
    # If no product of entries is small enough to underflow, these masses really are 0.
    if not rows.soft and graph.log_least > precision.floor(graph.headroom) + graph.headroom + 100:
        log_mass[unsure] = -np.inf
        return Result(log_mass, values), False
    again, wide = _solve_in_range(solver, graph, rows.take(unsure), options, cutter, precisions[1:])
    log_mass[unsure] = again.log_mass
    if solver.planner.task.kind == "derivatives":
        values += again.values
    else:
        values[:, unsure] = again.values
    return Result(log_mass, values), wide and len(unsure) == rows.length


def explain(graph: FactorGraph, rows: Rows, task: Task, options: Options) -> tuple[Plan, str]:
    """The plan for some rows, and in words the route that `solve` would take now. Nothing runs."""
    if graph.structure.recasts and (new := over_indicators(graph, rows, task)):
        return explain(new.graph, new.rows(rows), new.task, options)
    solver, traced = solver_for(graph, task, options.optimize), graph.traced or rows.traced
    pattern = solver.planner.pattern(rows)
    plan = solver.planner.plan(pattern, max(rows.length, 1))
    if not rows.length:
        return plan, "there are no rows to run"
    rows = rows if traced else solver.distinct(rows)[0]
    precisions = _precisions(graph, DEFAULTS if traced else options)
    precision = precisions[-1 if not traced and solver.expects_underflow(rows) else 0]
    call = Call(solver.planner, rows, pattern, precision, options, () if traced else None)
    try:
        return plan, str(choose_route(call, solver.machine(call), solver.usage))
    except TooLarge as error:
        return plan, f"refused: {error}"
