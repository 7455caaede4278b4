"""f and its zeros for many problems at once. The tables that differ are the engine's rows."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.runtime import programs
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, Factor, RowFactors, Rows, Scope
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import LOG_RANGE
from jaxshield.shielding.groups.problem import QUIET, Problem, all_states, in_one_pass, soft_rows
from jaxshield.tracing import Array, Table, concrete

Tables = Mapping[int, np.ndarray]
"""`{node: (problems, *the shape of its table)}`."""

_FEWEST_ON_DEVICE = 2**15
"""The fewest problems for which computing f on a GPU repays compiling."""


def log_f_of(problem: Problem, tables: Tables) -> tuple[np.ndarray, np.ndarray]:
    """ln f, (problems, shield states), and for each problem whether a product could underflow.

    There is just one row if the group has none of the tables.
    """
    pairs = [(f, tables.get(problem.numbers[f.scope[-1]])) for f in problem.tables]
    shared = [factor for factor, stack in pairs if stack is None] + problem.constraint.factors()
    soft = tuple([RowFactors.of(f.scope, stack) for f, stack in pairs if stack is not None])
    rows = soft_rows(soft)
    sizes, inputs = tuple(problem.constraint.sizes), tuple(range(problem.inputs))
    graph = FactorGraph.of_any(sizes, shared)
    extreme = _extreme(rows, graph.log_least)
    by_state = extreme | (problem.volume == 1)
    log_f = np.empty((rows.length, problem.volume))
    if not by_state.all():
        log_f[:] = _on_best_device(sizes, shared, rows, inputs)
    if by_state.any():
        some = rows.take(np.flatnonzero(by_state))
        for state, codes in enumerate(all_states(problem.shape)):
            seen = some._replace(columns=inputs, codes=np.tile(codes, (some.length, 1)))
            log_f[by_state, state] = solve(graph, seen, MASS, QUIET).log_mass
    log_f += problem.constraint.log_scale
    return log_f, extreme


def _on_best_device(sizes: Scope, shared: list[Factor], rows: Rows, inputs: Scope) -> Array:
    """`_log_f`, which for many rows on a GPU is one program from the tables to ln f."""
    scopes = tuple([f.scope for f in shared] + list(rows.soft_scopes))
    fixed, stacks = [f.table for f in shared], [block.table[:, 0] for block in rows.soft]
    static = {"sizes": sizes, "scopes": scopes, "inputs": inputs}
    if rows.length >= _FEWEST_ON_DEVICE and this_machine().compiles and not programs.on_cpu():
        return programs.run(_log_f, fixed, stacks, **static)
    # NumPy is fastest with the problems last in memory.
    return _log_f(fixed, list(map(np.asfortranarray, stacks)), **static)


def _log_f(
    fixed: list[Table], stacks: list[Array], *, sizes: Scope, scopes: Sequence[Scope], inputs: Scope
) -> Array:
    """ln f, (problems, shield states), where nothing underflows. `scopes` has the `fixed` first."""
    graph = FactorGraph.of_any(sizes, map(Factor, scopes, fixed))
    rows = soft_rows(tuple(map(RowFactors.of, scopes[len(fixed) :], stacks)))
    return in_one_pass(graph, rows, inputs, QUIET).reshape(rows.length, -1)


def unshieldable(base: Base, tables: Tables, log_fs: Sequence[np.ndarray]) -> np.ndarray:
    """For each problem, whether the zeros of f make it an error: (problems,).

    They do if one can occur, given the findings that are not below its group. With
    `unsatisfiable="exclude"`, they do only if excluding them leaves no state at all.

    Args:
        log_fs: for each group, ln f from `log_f_of`.
    """
    count = len(next(iter(tables.values())))
    refused, excluding = np.zeros((2, count), bool)
    for problem, log_f in zip(base.problems, log_fs, strict=True):
        if log_f.min() > -np.inf:
            continue
        zeros = np.broadcast_to(log_f == -np.inf, (count, problem.volume))
        rows = np.flatnonzero(zeros.any(axis=1))
        if base.net.unsatisfiable == "exclude":
            excluding[rows] = True
            continue
        shield = problem.shield_nodes
        findings = base.fixed.keys() - base.below(problem.member_nodes)
        where = shield, zeros[rows].reshape(-1, *problem.shape)
        refused[rows] |= _possible(base, tables, rows, shield, findings, where)
    if len(rows := np.flatnonzero(excluding)):
        members = [node for group in base.groups for node in group.members]
        findings = [node for node in base.fixed if base.net.names[node] in base.net.helpers]
        refused[rows] = ~_possible(base, tables, rows, members, findings)
    return refused


def _possible(
    base: Base,
    tables: Tables,
    rows: np.ndarray,
    nodes: Collection[int],
    findings: Collection[int],
    *conditions: tuple[Scope, np.ndarray],
) -> np.ndarray:
    """For the problems `rows`, whether the `nodes` and their ancestors have a possible state.

    That is one which meets their constraints and the `findings`.

    Args:
        conditions: more that it must meet: scopes, with a boolean table for each of the `rows`.
    """
    above = sorted(base.above([*nodes, *findings]))
    groups = [base.problems[number] for number in base.groups_among(above)]
    sizes, factors, place = base.part(above, [(group, group.constraint) for group in groups])
    soft = [
        RowFactors.of(tuple([place[v] for v in variables]), 1.0 * x) for variables, x in conditions
    ]
    for number, node in enumerate(above):
        if node in tables:
            # Only zeros matter. The rows bring those, on top of a table that has none.
            scope, table, _ = factors[number]
            factors[number] = Factor(scope, np.full(table.shape, 1 / table.shape[-1]), True)
            soft.append(RowFactors.of(scope, 1.0 * (tables[node][rows] > 0)))
    graph = FactorGraph(sizes, factors, {place[node]: base.fixed[node] for node in findings})
    return concrete(solve(graph, soft_rows(tuple(soft)), MASS, QUIET).log_mass) > -np.inf


def _extreme(rows: Rows, log_least: float) -> np.ndarray:
    """For each row, whether a product of its entries, times exp(`log_least`), could underflow."""
    stacks = [concrete(block.table) for block in rows.soft]
    if log_least + sum(math.log(max(x.min(), 1e-300)) for x in stacks) > -LOG_RANGE:
        return np.zeros(rows.length, bool)
    logs = np.full(rows.length, log_least)
    for stack in stacks:
        logs += np.log(np.where(stack > 0, stack, 1).min(axis=tuple(range(1, stack.ndim))))
    return logs <= -LOG_RANGE
