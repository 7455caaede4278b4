"""The anti-factor: 1/f as one table over the shield nodes (thesis, 5.2.2)."""

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.types import RowFactors, Rows
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm
from jaxshield.shielding.groups.problem import Problem
from jaxshield.tracing import Array, is_traced, namespace


def anti_factor(problem: Problem) -> ShieldForm:
    """One observed child of all the shield nodes, with the table min(f) / f."""
    gadget = Gadget(problem.sizes)
    gadget.weigh("shield", range(problem.inputs), log_inverse(problem.log_f))
    return ShieldForm("anti-factor", gadget)


def anti_factor_given(problem: Problem, seen: Rows, options: Options) -> Gadget:
    """1/f at the states in the single row of `seen`, as a table over the other shield nodes."""
    gadget, logs = Gadget(problem.sizes), log_inverse(problem.log_f_given(seen, options)[0])
    gadget.weigh("shield", problem.unseen(seen), logs)
    return gadget


def anti_factor_by_row(problem: Problem, seen: Rows, options: Options) -> RowFactors:
    """ln 1/f for each row of `seen`, over the other shield nodes as the network numbers them.

    A traced row with a blank gets NaN.
    """
    scope = tuple([problem.numbers[variable] for variable in problem.unseen(seen)])
    logs = log_inverse(problem.log_f_given(seen, options))
    if is_traced(seen.codes):
        blank = (seen.codes < 0).any(axis=1).reshape(-1, *[1] * len(scope))
        logs = namespace(logs).where(blank, np.nan, logs)
    return RowFactors.of(scope, logs, log=True)


def log_inverse(log_f: Array) -> Array:
    """ln of 1/f, with 1/f taken as 0 where f is 0."""
    return namespace(log_f).where(log_f == -np.inf, -np.inf, -log_f)
