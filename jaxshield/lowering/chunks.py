"""Running a task where a shield's table of 1/f is too large to hold.

This is cutset conditioning. Some hidden shield nodes, the *cut*, are held at each of their joint
states in turn. The *chunk* of 1/f for that state is made and used, and the results are combined.
"""

import math
from dataclasses import replace

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.chunks import equal_rows
from jaxshield.engine.runtime.distributed import share_rows
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.runtime.slicing import run_sliced
from jaxshield.engine.runtime.solver import solver_for
from jaxshield.engine.seen import with_columns
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Result, Rows, Task
from jaxshield.errors import Intractable
from jaxshield.lowering.parts import solve_by_rows
from jaxshield.progress import progress_bar
from jaxshield.shielding.exact.chunks import Chunks
from jaxshield.shielding.groups.refusal import no_exact_shield

PASSES = 2
"""The work of a chunk, in units of the query on it: finding its f costs about as much again."""

_SECONDS_A_TERM = 5e-9
"""The estimated time of a multiply-add, which decides whether a progress bar is shown."""


def in_first_chunk(rows: Rows, chunks: Chunks) -> Rows:
    """The rows with the cut observed in state 0. All chunks share the plan for such rows."""
    rows = with_columns(rows, set(rows.columns).difference(cut := chunks.cut))
    codes = np.hstack([rows.codes, np.zeros((rows.length, len(cut)), np.int8)])
    return rows._replace(columns=rows.columns + cut, codes=codes)


def for_a_chunk(options: Options) -> Options:
    """The options for one chunk. Its large table is used once, so compiling would not pay."""
    backend = "numpy" if options.backend == "auto" else options.backend
    return replace(options, backend=backend, progress=False, distributed=False)


def solve_chunks(
    graph: FactorGraph, chunks: Chunks, rows: Rows, task: Task, options: Options
) -> Result:
    """As `engine.solve`, for a graph with stand-ins for `chunks`. It gives no derivatives."""
    if not rows.length:
        return solve(graph, in_first_chunk(rows, chunks), task, options)
    what = " and ".join([str(each.problem) for each in chunks.groups])
    if task.kind == "max" and set(chunks.cut).difference(*task.outputs):
        raise no_exact_shield(
            f"The shield of {what} has too many hidden causes to sum them out for a best state. "
            "It can be found with those causes among the nodes."
        )
    planner, count = solver_for(graph, task, options.optimize).planner, chunks.count(graph)
    try:
        plan = planner.plan(planner.pattern(in_first_chunk(rows, chunks)), rows.length)
    except Intractable as error:
        raise no_exact_shield(error.cause) from None
    if (work := PASSES * count * plan.work.cost) > options.work_limit:
        raise no_exact_shield(
            f"The exact shield of {what} takes {work:.3g} multiply-adds a case, and the limit is "
            f"{options.work_limit:.3g}.",
            ["work_limit"],
        )
    given = [node for node in chunks.given if node not in graph.fixed]

    def choice(rows: Rows) -> np.ndarray:
        """The states that select each row's chunk."""
        return np.asarray(rows.codes)[:, [rows.columns.index(node) for node in given]]

    def by_chunk(rows: Rows) -> list[np.ndarray]:
        return equal_rows(choice(rows))

    def run_all(rows: Rows) -> Result:
        total, seconds = count * rows.length, _SECONDS_A_TERM * work * rows.length
        with progress_bar(total, options.progress, seconds, "chunk") as advance:

            def run(group: Rows, options: Options) -> Result:
                states = graph.fixed | dict(zip(given, choice(group)[0].tolist(), strict=True))
                result = solve(chunks.graph(graph, states, options), group, task, options)
                advance(group.length)
                return result

            def run_piece(piece: Rows) -> Result:
                return solve_by_rows(piece, by_chunk, run, for_a_chunk(options))

            if chunks.cut:
                memory = (options.memory_limit or default_limit()) / 8
                log_mass, values = run_sliced(plan, chunks.cut, rows, run_piece, -math.inf, memory)
            else:
                log_mass, values = run_piece(rows)
        kind = options.dtype if task.kind == "marginals" else values.dtype
        return Result(log_mass.astype(options.dtype), values.astype(kind, copy=False))

    return share_rows(rows, False, run_all) if options.distributed else run_all(rows)
