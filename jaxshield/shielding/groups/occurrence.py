"""Whether a state under which a constraint cannot hold (an `Obstacle`) can occur in the network."""

import math
from collections.abc import Collection

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Task
from jaxshield.errors import ShieldError, excluding, listing
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem
from jaxshield.shielding.groups.zeros import Obstacle, moving_nodes
from jaxshield.tracing import Array, is_traced, namespace

_NEARBY = 32
"""About how many ancestors of the shield nodes the quick test looks at."""
_MOST_NAMED = 40
"""The most shield nodes whose states an error lists."""


def ruled_out_nearby(base: Base, problem: Problem, obstacle: Obstacle) -> bool:
    """Whether the nearest ancestors show that an obstacle cannot occur. False under tracing.

    Most harmless obstacles are settled here, which spares them a pass over the whole network.
    """
    if base.net.traced:
        return False
    parents, nodes = base.plain.structure.parents, list(problem.shield_nodes)
    near = set(nodes)
    for node in nodes:
        if len(near) < problem.inputs + _NEARBY:
            nodes += (more := sorted({*parents[node], *base.fellows(node)} - near))
            near.update(more)
    return bool(_log_mass(_graph(base, problem, obstacle, near)[0]) == -np.inf)


def refuse(base: Base, problem: Problem, obstacle: Obstacle) -> Array | float:
    """Raise `ShieldError` if an obstacle can occur, given the findings that are not below it.

    Returns 0, or under tracing NaN in place of the error.
    """
    below = base.below(problem.member_nodes) if base.fixed else set()
    nodes = base.above([*problem.shield_nodes, *base.fixed.keys() - below])
    graph, place = _graph(base, problem, obstacle, nodes)
    log_mass = _log_mass(graph)
    if not is_traced(log_mass) and log_mass != -np.inf:
        raise ShieldError(
            f"No shield exists for {problem}: it cannot hold{_witness(base, problem, graph, place)}"
            f". Change the tables or the constraint, or {excluding()} to rule out such states of "
            "the parents."
        )
    return namespace(log_mass).where(log_mass == -np.inf, 0.0, np.nan) if graph.traced else 0.0


def refuse_rows(problem: Problem, rows: list[int]) -> None:
    """Raise `ShieldError` for any rows whose states of the shield nodes make f zero."""
    if rows:
        raise ShieldError(
            f"No shield exists for {problem}: it cannot hold under the states of the parents in "
            f"the evidence and findings (rows, counted from 0: {listing(rows)}). Change those, the "
            "tables or the constraint."
        )


def _log_mass(graph: FactorGraph) -> Array:
    return solve(graph, NO_EVIDENCE, MASS, UNCOMPILED).log_mass[0]


def _graph(
    base: Base, problem: Problem, obstacle: Obstacle, nodes: Collection[int]
) -> tuple[FactorGraph, dict[int, int]]:
    """A graph whose mass is 0 only if the obstacle cannot occur, and `{node: its variable}`.

    It has the tables, findings and constraints of `nodes`. Their other parents may take any state.
    Only the zeros matter here, so the groups among them need no shields.
    """
    earlier = [base.problems[number] for number in base.groups_among(nodes)]
    gadgets = [*[(p, p.constraint) for p in earlier], (problem, obstacle.met())]
    sizes, factors, place = base.part(nodes, gadgets)
    fixed = {place[node]: base.fixed[node] for node in nodes if node in base.fixed}
    free = [variable for node, variable in place.items() if node not in nodes]
    held = {variable for factor in factors for variable in factor.scope}
    headroom = sum(math.log(sizes[variable]) for variable in held.intersection(free))
    return FactorGraph(sizes, factors, fixed, headroom=headroom), place


def _witness(base: Base, problem: Problem, graph: FactorGraph, place: dict[int, int]) -> str:
    """A state of the shield nodes that meets the obstacle, in words."""
    nodes = [problem.numbers[variable] for variable in moving_nodes(problem)]
    if not nodes:
        return " under any state of the parents"
    task = Task("sample", tuple([(place[node],) for node in nodes]))
    rows = NO_EVIDENCE._replace(seeds=np.zeros((1, 2), np.uint32))
    codes = solve(graph, rows, task, UNCOMPILED).values[:_MOST_NAMED, 0].tolist()
    variables = base.net.variables
    states = [
        f"{variables.names[node]}={variables.state_indexes[node].labels[code]}"
        for node, code in zip(nodes, codes, strict=False)
    ]
    more = f" (and {len(nodes) - _MOST_NAMED} more)" if len(nodes) > _MOST_NAMED else ""
    return f" when {', '.join(states)}{more}, which can occur"
