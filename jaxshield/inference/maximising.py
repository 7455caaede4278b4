"""The engine's task for the most probable state of some nodes."""

from collections.abc import Collection

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.types import Task


def max_task(
    graph: FactorGraph,
    maximised: tuple[int, ...],
    model_nodes: Collection[int],
    seen: Collection[int],
) -> Task:
    """The task that maximises over some variables and sums the others.

    Its outputs are `maximised`, and after them the helpers that can be maximised just as well.

    Args:
        model_nodes: the variables that are the model's nodes. All others are helpers.
        seen: the variables that have one possible state in each row.
    """
    helpers = set(range(len(graph.sizes))).difference(model_nodes, maximised)
    implied = sorted(helpers.intersection(seen))
    implied += _implied(graph, {*maximised, *seen, *graph.fixed}, helpers) if helpers else []
    return Task("max", tuple([(variable,) for variable in (*maximised, *implied)]))


def _implied(graph: FactorGraph, settled: set[int], helpers: set[int]) -> list[int]:
    """The helpers that have one possible state once the `settled` variables have theirs.

    Their sum has a single term, so it equals their maximum. To sum a constraint's counters
    before maximising anything would tie all the counted nodes into one table.
    """
    structure = graph.structure
    unsettled = [set(scope) - settled for scope in structure.scopes]
    factors_of: dict[int, list[int]] = {}
    for number, variables in enumerate(unsettled):
        for variable in variables:
            factors_of.setdefault(variable, []).append(number)
    pending, found = list(range(len(unsettled))), []
    for number in pending:
        if not unsettled[number] or not unsettled[number] <= helpers:
            continue
        rest, nonzero = sorted(unsettled[number]), structure.part(structure.nonzero, number)
        if nonzero.sum(axis=tuple(map(structure.scopes[number].index, rest))).max() > 1:
            continue
        found += rest
        for variable in rest:
            for other in factors_of[variable]:
                unsettled[other].remove(variable)
                pending.append(other)
    return found
