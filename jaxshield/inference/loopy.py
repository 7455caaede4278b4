"""Approximate marginals by loopy belief propagation."""

import math
from collections.abc import Collection
from dataclasses import field, replace
from itertools import chain
from numbers import Real
from typing import Any, Unpack

import numpy as np

from jaxshield.engine.graph import FactorGraph, scale_to_one
from jaxshield.engine.loopy.messages import Beliefs, IterationSettings, propagate
from jaxshield.engine.types import NO_EVIDENCE, Factor, Result
from jaxshield.errors import OptionError, ShieldError, check_whole
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, total_mass
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.results.pytree import result
from jaxshield.lowering.graphs import Model
from jaxshield.model.labels import plain
from jaxshield.model.network import Network
from jaxshield.reductions import relative_weights
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.problem import Problem, log_table
from jaxshield.text import notify
from jaxshield.tracing import Array, is_traced, namespace

MOST_GROUP_STATES = 2**20
"""The most joint states of a constrained group and its shield nodes."""

_OTHER_METHODS = 'method="exact" or method="sampling"'


@result
class LoopyMarginals(Marginals):
    """Approximate `Marginals` from loopy belief propagation, by `method="loopy"`.

    Attributes:
        converged: whether the beliefs became stable: a bool, or (rows,).
        iterations: how many iterations were run: a number, or (rows,).
        log_evidence: the Bethe estimate of ln P(evidence given the findings): a number, or (rows,).
        exact: always False.
        packed, selection: as in `Marginals`.
    """

    exact: bool = field(default=False, init=False)
    converged: Array | bool
    iterations: Array | int

    def _facts(self) -> dict[str, Any]:
        if not isinstance(self.converged, np.ndarray | bool):
            return super()._facts()
        converged = f"{np.sum(self.converged)} of {np.size(self.converged)}"
        most = np.max(self.iterations, initial=0)
        return {**super()._facts(), "converged": converged, "iterations": most}


def _check_settings(damping: Any, most: Any, tolerance: Any) -> IterationSettings:
    if damping is not None and not (isinstance(damping, Real) and 0 <= float(damping) < 1):
        raise OptionError(f"damping must be at least 0 and below 1, not {damping!r}.")
    if most is not None:
        most = min(check_whole("max_iterations", most, 1), 2**31 - 1)  # They are counted in int32.
    if not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise OptionError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    return IterationSettings(damping, most, tolerance)


def loopy_marginals(
    model: Model,
    evidence: Any,
    selection: Selection,
    impossible: str,
    *,
    damping: float | None = None,
    max_iterations: int | None = None,
    tolerance: float = 1e-8,
    **options: Unpack[QueryOptions],
) -> LoopyMarginals:
    """`marginals(method="loopy")`."""
    settings, asked = _check_settings(damping, max_iterations, tolerance), selection.numbers
    query = Query(model, evidence, None, options)
    query.lower(asked, exact=False)
    query.check_room(sum(model.variables.sizes[number] for number in asked))
    graph, normalised = _shielded_graph(query, asked)
    rows = query.rows
    # The factors that shields add to each row are not needed on this graph.
    rows = rows._replace(soft=rows.soft[: len(rows.soft) - len(query.lowered.row_factors)])
    found = propagate(graph, rows, settings, query.options)
    # Left unset, the query would compute the total exactly, which may be out of reach.
    query.log_total = 0.0 if normalised else _log_total(graph, settings, query, found)
    starts = np.cumsum([0, *graph.sizes])
    places = [state for v in asked for state in range(starts[v], starts[v + 1])]
    whole = places == list(range(starts[-1]))
    values = found.values if whole else found.values[np.array(places, int)]
    values = query.possible_values(Result(found.log_mass, values), impossible)
    if not is_traced(found.converged) and not found.converged.all():
        notify(
            "Loopy propagation did not converge in %d of %d cases: see .converged. "
            "More damping= or max_iterations= may help.",
            (~found.converged).sum(),
            rows.length,
        )
    packed, log_evidence = map(query.unbatch, (values.T, found.log_mass - query.log_total))
    converged, iterations = map(query.unbatch, (found.converged, found.iterations))
    selection = selection.for_rows(query.index)
    return LoopyMarginals(selection, packed, log_evidence, plain(converged), plain(iterations))


def _log_total(
    graph: FactorGraph, settings: IterationSettings, query: Query, found: Beliefs
) -> Array | float:
    """The Bethe estimate of ln of the mass without evidence."""

    def compute() -> Array:
        if query.single and not (query.rows.columns or query.rows.soft):
            return found.log_mass[0]
        options = replace(query.options, progress=False)
        return propagate(graph, NO_EVIDENCE, settings, options).log_mass[0]

    return total_mass(query.model, graph, ("loopy total", settings, query.options.dtype), compute)


def _shielded_graph(query: Query, asked: Collection[int]) -> tuple[FactorGraph, bool]:
    """A graph on which propagation keeps every shield, and whether its mass is known to be 1.

    A constraint and its anti-factor cancel only in an exact sum: passed around the loop that they
    form, their messages would move the causes. So each group becomes one conditional table.
    """
    net = query.model
    if not isinstance(net, Network):
        return query.graph, False
    if net.shielded is not None and net.helpers & net.findings.keys():
        raise ShieldError(
            "Loopy propagation would undo the shield of a network made by shield(). Call it on "
            f"the source network, which has the constraints, or use {_OTHER_METHODS}."
        )
    if not net.constraints:
        return query.graph, query.lowered.normalised
    base = net.memo.get("loopy base") or net.memo.setdefault("loopy base", Base(net))
    seen = [*asked, *query.rows.columns, *base.fixed, *chain(*query.rows.soft_scopes)]
    excluding = net.unsatisfiable == "exclude"
    needed = tuple(base.groups_among(base.above(range(len(net)) if excluding else seen)))
    if net.memo.get("loopy graph", [None])[0] != needed:
        problems = [base.problems[group] for group in needed]
        net.memo["loopy graph"] = needed, _merge_groups(base, problems, excluding)
    free = any(not base.groups[group].shield for group in needed)
    return net.memo["loopy graph"][1], not (base.fixed or excluding or free)


def _merge_groups(base: Base, problems: list[Problem], excluding: bool) -> FactorGraph:
    """The network's graph, with one table in place of the members' tables for each group."""
    # A group without shield nodes has no causes to protect, so its constraints stay plain factors.
    graph = base.graph(
        [(problem, problem.constraint.unjoined()) for problem in problems if not problem.inputs]
    )
    factors, fixed = dict(enumerate(graph.factors)), dict(graph.fixed)
    for problem in problems:
        if problem.inputs:
            members = problem.member_nodes
            for member in members:
                del factors[member]
            fixed |= {helper: 0 for helper in members if helper >= len(base.net)}
            factors[members[0]] = _group_table(problem, len(base.net), excluding)
    return FactorGraph(graph.sizes, factors.values(), fixed, log_scale=graph.log_scale)


def _group_table(problem: Problem, node_count: int, excluding: bool) -> Factor:
    """P(members | shield nodes, the constraints hold), with helper variables summed out."""
    kept = tuple([v for v, number in enumerate(problem.numbers) if number < node_count])
    if (volume := problem.volume_of(kept)) > MOST_GROUP_STATES:
        raise ShieldError(
            f"To keep the shield of {problem}, loopy propagation needs one table over those nodes "
            f"and their parents. It would have about 2^{math.log2(volume):.0f} entries, and the "
            f"limit is 2^{math.log2(MOST_GROUP_STATES):.0f}. Use {_OTHER_METHODS}."
        )
    logs = log_table(problem.graph, NO_EVIDENCE, kept).reshape(problem.volume, -1)
    xp = namespace(logs)
    table, top = relative_weights(logs, axis=1)
    if not excluding:
        # These parent states cannot occur, but propagation may not see that. A row of zeros would
        # then be evidence against them, so they get a mixture of the other rows.
        table = xp.where(top == -np.inf, scale_to_one(table.sum(axis=0))[0], table)
    sums = table.sum(axis=1, keepdims=True)
    table = (table / xp.where(sums == 0, 1, sums)).reshape([problem.sizes[v] for v in kept])
    return Factor(tuple([problem.numbers[v] for v in kept]), table)
