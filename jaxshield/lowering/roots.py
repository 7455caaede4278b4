"""Keeping the priors of observed roots out of the engine's products.

Thousands of them take a row's mass below the range of floats, and the engine would run that row
again with exponents. Yet each is a constant factor of its row, which can be added in logarithms.
"""

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.types import Factor, Result, Rows, Task
from jaxshield.lowering.parts import solve_by_nodes
from jaxshield.reductions import log_of
from jaxshield.shielding.groups.gadget import LOG_RANGE
from jaxshield.tracing import concrete

_MANY_CELLS = 2**16
"""Cells of evidence below which running the rows again is cheaper than planning a second graph."""


def solve_without_priors(graph: FactorGraph, rows: Rows, task: Task, options: Options) -> Result:
    """`solve_by_nodes`, with the observed roots' priors taken out where they would underflow."""
    if rows.codes.size < _MANY_CELLS or task.kind != "marginals" or graph.traced or rows.traced:
        return solve_by_nodes(graph, rows, task, options)
    # The table of node i is factor i.
    roots = [(p, v) for p, v in enumerate(rows.columns) if graph.factors[v].scope == (v,)]
    codes = concrete(rows.codes).take([place for place, _ in roots], 1)
    logs = np.zeros(rows.length)
    for column, (_, root) in zip(codes.T, roots, strict=True):
        logs += np.append(log_of(concrete(graph.factors[root].table)), 0)[column]  # A blank is -1.
    if logs.min(where=logs > -np.inf, initial=0) > -LOG_RANGE:
        return solve_by_nodes(graph, rows, task, options)
    nodes = tuple([root for _, root in roots])
    flagged = graph.memo.fetch(("roots", nodes), _with_flags, graph, nodes)
    flags = range(len(graph.sizes), len(flagged.sizes))
    rows = rows._replace(columns=(*rows.columns, *flags), codes=np.hstack([rows.codes, codes >= 0]))
    log_mass, values = solve_by_nodes(flagged, rows, task, options)
    return Result((log_mass + logs).astype(log_mass.dtype), values)


def _with_flags(graph: FactorGraph, roots: tuple[int, ...]) -> FactorGraph:
    """The graph with a new parent for each root, which says whether the row observes that root.

    In its state 1 the root's prior is replaced by ones.
    """
    factors = list(graph.factors)
    for flag, root in enumerate(roots, len(graph.sizes)):
        prior = concrete(factors[root].table)
        factors[root] = Factor((flag, root), np.array([prior, np.ones_like(prior)]))
    sizes = (*graph.sizes, *[2] * len(roots))
    return FactorGraph(
        sizes,
        factors,
        graph.fixed,
        observable=graph.observable,
        log_scale=graph.log_scale,
        headroom=graph.headroom,
    )
