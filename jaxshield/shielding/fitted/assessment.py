"""The error of a fitted shield: how far f g is from constant, on fresh or on all states."""

import math

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import explain, solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, Rows
from jaxshield.reductions import relative_weights
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm
from jaxshield.shielding.groups.problem import QUIET, UNCOMPILED, Problem, log_table
from jaxshield.tracing import concrete

_MOST_MEASURED, _WORK_TO_MEASURE = 2**20, 2.5e10
"""Up to this many shield states and multiply-adds, an error is measured on all the states."""


def log_masses(graph: FactorGraph, states: np.ndarray) -> np.ndarray:
    """ln of a graph's mass for states of its first variables. The engine compiles if that pays."""
    columns = tuple(range(states.shape[1]))
    rows = Rows(columns, states, complete=frozenset(columns))
    return concrete(solve(graph, rows, MASS, QUIET).log_mass)


def work_of(graph: FactorGraph, inputs: int) -> float:
    """The multiply-adds of a graph's mass for one state of its first variables."""
    one = Rows(tuple(range(inputs)), np.zeros((1, inputs), np.int8))
    return max(explain(graph, one, MASS, UNCOMPILED)[0].work.cost, 1)


def graph_of(problem: Problem, gadget: Gadget) -> FactorGraph:
    """The graph whose mass is g, for a state of its first variables."""
    factors = gadget.factors(range(gadget.given), problem.inputs)
    factors += [Factor((v,), np.ones(size)) for v, size in enumerate(problem.shape)]
    sizes = [*problem.shape, *gadget.sizes[gadget.given :]]
    return FactorGraph(sizes, factors, observable=problem.inputs, log_scale=gadget.log_scale)


def on_all_states(problem: Problem, gadget: Gadget) -> np.ndarray | None:
    """ln(f g) wherever f is above 0, if that is quick to find."""
    if problem.volume > _MOST_MEASURED:
        return None
    graph = graph_of(problem, gadget)
    if problem.volume * work_of(graph, problem.inputs) > _WORK_TO_MEASURE:
        return None
    log_g = log_table(graph, NO_EVIDENCE, tuple(range(problem.inputs)))[0]
    return concrete(problem.log_f + log_g)[problem.log_f > -np.inf]


def assessed(
    form: ShieldForm,
    log_f: np.ndarray,
    logs: np.ndarray,
    typical: np.ndarray,
    everywhere: np.ndarray | None = None,
) -> ShieldForm:
    """`form` with the error that fresh states show, and a note on how it was measured.

    Args:
        log_f: ln f at those states.
        logs: ln(f g) at those states.
        typical: which of them are from the prior.
        everywhere: ln(f g) at all states, if they are few enough. The error is then taken from it.
    """
    where = f"estimated on {len(logs)} fresh samples" if everywhere is None else "from all states"
    note = f"{form.note}; error {where}"
    if typical.any():
        left, before = (_variation(x[typical]) for x in (logs, log_f))
        note += f", {error_of(logs[typical]):.1e} on draws from the prior"
        note += f"; total variation {left:.1e} (conditioned: {before:.1e})"
    error = error_of(logs if everywhere is None else everywhere)
    return form._replace(error=error, certified=False, note=note)


def error_of(logs: np.ndarray) -> float:
    """max(f g) / min(f g) - 1, from ln(f g)."""
    return math.expm1(np.ptp(logs)) if logs.min() > logs.max() - 700 else math.inf


def _variation(log_weights: np.ndarray) -> float:
    """The total variation between a distribution and the same reweighted, from its samples."""
    weights, _ = relative_weights(log_weights)
    return float(np.abs(weights / weights.mean() - 1).mean() / 2)
