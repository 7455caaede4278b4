"""Anti-nodes: an observed child for each shield node, which restores its marginal (thesis, 5.2.1).

The shield nodes stay dependent, so this is not a shield unless f is a product. Unlike the other
methods it depends on the whole network.
"""

import math
from functools import reduce

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, RowFactors, Task
from jaxshield.errors import ShieldError
from jaxshield.model.network import Network
from jaxshield.segments import split
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.groups.gadget import LOG_RANGE, Gadget, ShieldForm
from jaxshield.shielding.groups.problem import MOST_STATES, UNCOMPILED, Problem
from jaxshield.tracing import concrete

_PRECISION = 1e-10
"""The largest relative error that is left in a marginal."""


def anti_nodes(net: Network) -> list[ShieldForm]:
    """A form for each group of a network, fitted together."""
    shields = Shields.of(net).prior()
    base, problems = shields.base, shields.base.problems
    nodes = sorted({node for group in base.groups for node in group.shield})
    task = Task("marginals", tuple([(node,) for node in nodes]))
    wanted = solve(shields.factors(NO_EVIDENCE, nodes).graph, NO_EVIDENCE, task, UNCOMPILED)
    conditioned = base.conditioned()
    logs, log_mass = _match_marginals(conditioned, task, concrete(wanted.values)[:, 0])
    unused, forms = dict(zip(nodes, logs, strict=True)), []
    for problem in problems:
        gadget = Gadget(problem.sizes)
        # A node that several groups share gets one child, in the first of them.
        shield = problem.shield_nodes
        weights = [unused.pop(node, np.zeros(conditioned.sizes[node])) for node in shield]
        for variable, log in enumerate(weights):
            if log.any():
                gadget.observe("shield", (variable,), np.exp(log))
        gadget.log_scale = (wanted.log_mass[0] - log_mass) / len(problems)
        error = _error(problem, weights)
        forms.append(
            ShieldForm("anti-nodes", gadget, error, error < math.inf, "single marginals only")
        )
    return forms


def _match_marginals(
    graph: FactorGraph, task: Task, wanted: np.ndarray
) -> tuple[list[np.ndarray], float]:
    """Weights on the states of the task's nodes that give them the `wanted` marginals.

    SciPy's derivative-free spectral method finds a root of ln(marginal / wanted).

    Returns:
        ln of each node's weights, which are at most 1, and ln of the graph's mass with them.
    """
    from scipy.optimize import root

    possible = wanted > 0
    sizes = [graph.sizes[node] for (node,) in task.outputs]

    def run(free: np.ndarray) -> tuple[np.ndarray, list[np.ndarray], float]:
        packed = np.full(len(wanted), -np.inf)
        packed[possible] = free
        logs = [log - log.max() for log in split(packed, sizes)]
        logs = [np.where(log == -np.inf, 0.0, log.clip(-LOG_RANGE)) for log in logs]
        soft = tuple(map(RowFactors.of, task.outputs, [np.exp(log)[None] for log in logs]))
        log_mass, values = solve(graph, NO_EVIDENCE._replace(soft=soft), task, UNCOMPILED)
        gap = np.log(values[possible, 0].clip(1e-300) / wanted[possible])
        return gap, logs, float(log_mass[0])

    free = np.zeros(possible.sum())
    if len(free):
        options = {"ftol": 0, "fatol": _PRECISION / 100, "maxfev": 3000}
        free = root(lambda x: run(x)[0], free, method="df-sane", options=options).x
    gap, logs, log_mass = run(free)
    if not (worst := abs(gap).max(initial=0)) <= _PRECISION:
        raise ShieldError(
            f"The anti-nodes did not converge: a marginal is still off by a share of {worst:.1e}. "
            'Use method="auto".'
        )
    return logs, log_mass


def _error(problem: Problem, logs: list[np.ndarray]) -> float:
    """max(f g) / min(f g) - 1, for g the product of exp(`logs`). Infinite if f is too large."""
    if problem.volume > MOST_STATES:
        return math.inf
    product = problem.log_f + reduce(np.add.outer, logs, np.zeros(()))
    product = product[problem.log_f > -np.inf]
    return math.expm1(min(np.ptp(product), LOG_RANGE)) if product.size else 0.0
