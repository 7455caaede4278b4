"""`shield_many` for a stack of tables."""

from functools import partial

import numpy as np

from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.export.account import Shielded
from jaxshield.shielding.export.batch import ShieldedBatch
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.room import room
from jaxshield.shielding.groups.zeros import SMALL
from jaxshield.shielding.separate import (
    DIRECT_METHODS,
    ShieldOptions,
    accepted,
    base_of,
    shield_separately,
    unfitted_forms,
    working_on,
)
from jaxshield.shielding.stacked.shields import StackedShields
from jaxshield.shielding.stacked.tables import TableStack
from jaxshield.shielding.tolerance import compound, share


def shield_stack(stack: TableStack, options: ShieldOptions) -> ShieldedBatch:
    """Shield the problems of a stack: as arrays where the method allows, and else one by one."""
    numbers, tolerance = range(stack.problems), options.tolerance
    with working_on(0, stack.title):
        method = _array_method(stack, options.method, tolerance) if numbers else None
    if not method:
        nets = [stack.network(number) for number in numbers]
        results = shield_separately(nets, stack.title, options)
        errors = np.array([result.error for result in results])
        return ShieldedBatch(results.__getitem__, numbers, errors, stack.labels)
    base, fit = Base.of(stack.net), None
    if method == "anti-network" and base.groups:
        from jaxshield.shielding import fitted

        search, rng = fitted.Search(**options.search), np.random.default_rng(options.seed)
        allowed = share(tolerance, len(base.groups))
        fit = partial(fitted.AntiNetworks, tolerance=allowed, search=search, rng=rng)
    shields = StackedShields(stack, fit)
    make, errors = partial(_result, shields, method, tolerance), np.zeros(len(numbers))
    for rows, by_group, doubtful in shields.chunks(careful=method in ("clique", "chain")):
        errors[rows] = compound(by_group)
        suspects = rows.start + np.flatnonzero(doubtful | (errors[rows] > tolerance))
        for number in suspects.tolist():
            with working_on(number, stack.title):
                make(number)  # Raises any error here, just as its network would on its own.
    return ShieldedBatch(make, numbers, errors, stack.labels)


def _array_method(stack: TableStack, method: str, tolerance: float) -> str | None:
    """The method to run on arrays, or None if the problems must be taken one by one.

    Arrays serve a method that needs no more of each problem than a small table of f. "auto" is such
    a method where it takes anti-factors for the first problem.
    """
    base = base_of(stack.net)
    if base.net.shielded or any(problem.volume > SMALL for problem in base.problems):
        return None
    if method in ("hidden-state", "anti-nodes"):
        return None
    forms = unfitted_forms(base, method, tolerance)  # Refuses what is too large for any problem.
    if method != "auto":
        return method
    return "anti-factor" if all(x and x.method == "anti-factor" for x in forms) else None


@room()
def _result(shields: StackedShields, method: str, tolerance: float, number: int) -> Shielded:
    """The `Shielded` of one problem of the stack."""
    base = shields.base(number)
    checked = Shields.of(base.net)
    if method == "anti-network":
        forms = shields.fitted_forms(number, base)
    else:
        forms = [DIRECT_METHODS[method](problem) for problem in base.problems]
    return accepted(checked, forms, tolerance)
