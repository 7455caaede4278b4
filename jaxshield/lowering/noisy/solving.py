"""The engine's tasks on a network whose noisy leaves have been taken out, a case at a time."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.runtime.chunks import merge_repeats
from jaxshield.engine.types import Result, Rows, Task
from jaxshield.errors import Intractable
from jaxshield.lowering.noisy.blanks import BlankLeaves
from jaxshield.lowering.noisy.case import CaseGraph, Rest
from jaxshield.lowering.noisy.links import sum_by
from jaxshield.lowering.parts import solve_by_rows
from jaxshield.modes import numpy_rules
from jaxshield.tracing import Array, concrete, is_traced, namespace


def solve_cases(rest: Rest, rows: Rows, task: Task, options: Options) -> Result:
    """As `engine.solve`, with a graph for each distinct row.

    Derivatives are by the values of the rest's graph and then by the leaves' entries. A task must
    not ask for a leaf in a joint table, nor for its best or sampled state unless all rows observe
    it.
    """
    summed, traced = task.kind == "derivatives", rest.graph.traced or is_traced(rest.entries)
    if not rows.length:
        length = len(rest.graph.values) + len(rest.entries)
        shape = (length,) if summed else (task.entries(rest.graph.sizes), 0)
        return Result(np.zeros(0), np.zeros(shape, int if task.kind == "sample" else float))
    rows, kinds = (rows, None) if task.kind == "sample" else merge_repeats(rows, 1)

    def run(row: Rows, options: Options) -> Result:
        try:
            return _solve_case(rest, row, task, replace(options, dtype="float64"))
        except Intractable as error:
            # If the evidence alone is too much work, asking for fewer nodes cannot help.
            if task.kind != "max" and _least_cost(rest, row) > options.work_limit:
                error.final, error.futile = True, ("nodes",)
            raise

    with numpy_rules() if traced or rows.traced else nullcontext(), np.errstate(all="ignore"):
        found = solve_by_rows(rows, partial(dearest_first, rest), run, options, summed)
    log_mass, values = found
    if not is_traced(log_mass):
        log_mass = log_mass.astype(options.dtype)
        values = values.astype(options.dtype) if task.kind == "marginals" else values
    if kinds is None:
        return Result(log_mass, values)
    return Result(log_mass[kinds], values if summed else values[:, kinds])


def dearest_first(rest: Rest, rows: Rows) -> list[np.ndarray]:
    """The rows' numbers, one to a group, with the costliest first so that a refusal comes at once.

    The cost is judged by the number of leaves that are on.
    """
    links, columns = rest.links, np.array(rows.columns, int)
    lowest = links.by_rank[links.offsets[columns]]
    on = (rows.codes >= 0) & (rows.codes != lowest) & rest.leaves.holds[columns]
    return list(np.argsort(-concrete(on).sum(axis=1), kind="stable")[:, None])


def case_for(rest: Rest, row: Rows, task: Task) -> tuple[CaseGraph, Task]:
    """The graph of one row, and the task's outputs that lie in it, as a task in its numbering."""
    holds, roots = rest.leaves.holds, rest.roots
    asked = [scope for scope in task.outputs if not holds[scope[0]]]
    separate = task.kind == "marginals" and all(len(scope) == 1 for scope in asked)
    needed = [v for scope in asked for v in scope if not (separate and roots[v])]
    case = CaseGraph(rest, rest.codes(row)[0], row.soft, needed)
    outputs = [case.part.scope(scope) for scope in asked if scope[0] in case.part.place]
    return case, replace(task, outputs=tuple(outputs))


def _least_cost(rest: Rest, row: Rows) -> float:
    """About how many multiply-adds a row's evidence takes, with no node asked for."""
    try:
        return CaseGraph(rest, rest.codes(row)[0], row.soft, ()).cost
    except Intractable:
        return np.inf


def _solve_case(rest: Rest, row: Rows, task: Task, options: Options) -> Result:
    """The result of a task for one row, with the outputs outside its graph filled in."""
    (case, case_task), links = case_for(rest, row, task), rest.links
    nodes = np.array([scope[0] for scope in task.outputs], int)
    leaves, codes = nodes[rest.leaves.holds[nodes]], case.codes
    blank = leaves[(codes[leaves] < 0) & (links.sizes[leaves] > 1)]
    blanks = BlankLeaves(case, blank, options) if len(blank) and task.kind == "marginals" else None
    log_mass, values = case.solve(row, case_task, options)
    log_mass = log_mass + case.isolated.log_mass - (0 if rest.codes(row)[1] else np.inf)
    if task.kind == "derivatives":
        gradient = case.gradient(concrete(values)) * row.weighting[0]
        return Result(log_mass, gradient if log_mass[0] > -np.inf else np.zeros_like(gradient))
    inside = np.array([node in case.part.place for node in nodes.tolist()], bool)
    if task.kind != "marginals":
        states = np.zeros((len(nodes), row.draws), np.int32) + codes[nodes, None].clip(min=0)
        states[inside] = values.reshape(-1, row.draws)
        return Result(log_mass, states.reshape(-1, 1))
    if any(len(scope) > 1 for scope in task.outputs):
        return Result(log_mass, values)
    # A marginal comes from the graph, from the row itself, from `blanks` or from `isolated`.
    certain = np.setdiff1d(leaves, blank)
    pieces: list[tuple[np.ndarray, Array]] = [
        (links.states_of(nodes[inside]), values[:, 0]),
        (links.offsets[certain] + codes[certain].clip(min=0), np.ones(len(certain))),
    ]
    if blanks is not None:
        pieces.append((links.states_of(blank), blanks.posteriors(row, options)))
    found = sum(
        [sum_by(where, what, links.states) for where, what in pieces], case.isolated.posterior
    )
    return Result(log_mass, namespace(found).asarray(found)[links.states_of(nodes), None])
