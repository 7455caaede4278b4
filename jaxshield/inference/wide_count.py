"""The most probable state of the nodes under a count constraint over many of them.

The engine must sum the shield's hidden variable before it maximises, which would tie all those
nodes into one table. Two kinds of model avoid that: those where at most one node is on, and those
whose graph is a star (see `lowering.star`).
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxshield.engine.seen import always_seen, with_columns
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Result, Rows, Task
from jaxshield.inference.maximising import max_task
from jaxshield.inference.query import Query
from jaxshield.lowering.parts import Subgraph
from jaxshield.lowering.star.best import best_of_star
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar
from jaxshield.reductions import log_of
from jaxshield.segments import split
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.rules import Tally
from jaxshield.tracing import concrete

_FEW_STATES = 2**14
"""Up to so many joint states of the unobserved nodes, the engine's one table is cheap."""


def best_under_count(
    query: Query, maximised: tuple[int, ...], model_nodes: Collection[int]
) -> Result | None:
    """Each row's log mass and best states, or None if neither method applies.

    The arguments are as in `max_task`.
    """
    net, sizes = query.model, query.graph.sizes
    if not (isinstance(net, Network) and net.constraints and query.rows.length):
        return None
    known = always_seen(query.rows).union(query.graph.fixed)
    hidden = set(maximised) - known
    if math.prod([sizes[node] for node in hidden]) <= _FEW_STATES:
        return None
    for problem in Base.of(net).problems:
        for rule in problem.rules:
            if isinstance(rule, Tally) and len(rule.scope) >= len(hidden):
                scope, masks, _, high = rule.shortest()
                on = {problem.numbers[v]: mask for v, mask in zip(scope, masks, strict=True)}
                if high == 1 and all(node in on and (~on[node]).sum() == 1 for node in hidden):
                    return _from_marginals(query, maximised, {node: on[node] for node in hidden})
    return _on_stars(query, maximised, model_nodes, known)


def _from_marginals(query: Query, maximised: Sequence[int], on: dict[int, np.ndarray]) -> Result:
    """The best states, read off the marginals, where at most one unobserved node can be on.

    If each also has just one state that is off, then one node's being on fixes all the others. So
    its marginal is the probability of that joint state, and what all these leave of 1 is the
    probability that none is on.

    Args:
        on: for each unobserved node, a mask of the states that count as on.
    """
    task, rows = Task("marginals", tuple(zip(maximised))), query.rows
    log_mass, values = map(concrete, query.lowered.solve(rows, task, query.options))
    parts = split(values, [query.graph.sizes[node] for node in maximised])
    codes = np.empty((len(maximised), rows.length), np.int32)
    best, none = np.zeros(rows.length), np.ones(rows.length)
    places, states = np.zeros((2, rows.length), int)
    for place, (node, part) in enumerate(zip(maximised, parts, strict=True)):
        codes[place] = on[node].argmin() if node in on else part.argmax(axis=0)
        for state in np.flatnonzero(on.get(node, ())):
            better = part[state] > best
            best[better], places[better], states[better] = part[state, better], place, state
            none -= part[state]
    chosen = np.flatnonzero(best > none)
    codes[places[chosen], chosen] = states[chosen]
    return Result(log_mass + log_of(np.fmax(best, none)).astype(log_mass.dtype), codes)


def _on_stars(
    query: Query, maximised: tuple[int, ...], model_nodes: Collection[int], known: Collection[int]
) -> Result | None:
    """The best states by branch and bound on each star, and by the engine for the other nodes."""
    graph, rows, asked = query.graph, query.rows, set(maximised)
    if rows.soft or (stars := query.lowered.stars()) is None:
        return None
    if not all(asked.union(known).issuperset(star.counted) for star in stars.each):
        return None
    if all(asked.issuperset(star.hubs) for star in stars.each):
        return None
    codes = np.zeros((len(graph.sizes), rows.length), np.int32)
    part = Subgraph(graph, stars.others)
    outside = [node for node in maximised if node in part.place]
    seen, local = (part.scope(part.place.keys() & each) for each in (known, model_nodes))
    task = max_task(rest := part.graph(), part.scope(outside), local, seen)
    log_mass, values = solve(rest, part.rows(with_columns(rows, part.place)), task, query.options)
    log_mass, codes[outside] = np.array(log_mass), values[: len(outside)]
    with progress_bar(rows.length, query.options.progress, 1e-4 * codes.size) as advance:
        for row in range(rows.length):
            case: Rows = rows.take([row])
            for star in stars.each:
                log_mass[row] += best_of_star(star, case, asked, codes[:, row])
            advance(1)
    return Result(log_mass, codes[list(maximised)])
