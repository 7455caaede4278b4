"""Moving entries away from 0, where an optimiser stops although the loss still falls.

Every optimiser here multiplies an entry by some factor. For an entry near 0 its step is then near 0
too, and so is the gain by which it judges convergence. A point therefore counts as converged only
if a step that adds to the small entries gains nothing either.
"""

import numpy as np

from jaxshield.learn.fitting.optimisers.objective import (
    Advance,
    Objective,
    Optimiser,
    Run,
    Stopping,
)

_SMALL = 0.01  # Entries below this probability are candidates to be raised.
_SHRINK = 8  # The factor by which the line search shortens a step that failed.


def raise_small(
    objective: Objective, values: np.ndarray, tolerance: float, small: float = _SMALL
) -> np.ndarray | None:
    """Values that gain more than `tolerance` by raising entries below `small`, or None.

    This is a backtracking line search down the gradient. Each step moves only the entries that it
    would at least double, since the optimisers can make smaller changes themselves.
    """
    parameters = objective.parameters
    if not (low := parameters.free & (values < small)).any():
        return None
    evaluated = objective(values)
    if not evaluated.finite:
        return None
    descent = np.maximum(-evaluated.gradient, 0) * low
    direction = np.minimum(descent / objective.preconditioner(evaluated), 1)
    if not direction.any():
        return None
    enough = max(tolerance, 100 * objective.rounding * abs(evaluated.value))
    step = direction / (2 * direction.max())
    # A convex loss gains no more than gradient times step, so shorter steps need not be tried.
    while (step := step * (step > values)) @ descent > enough:
        moved = parameters.normalised(values + step, values)
        if (found := objective(moved)).finite and found.value < evaluated.value - enough:
            return moved
        step /= _SHRINK
    return None


def run_to_end(
    optimise: Optimiser,
    objective: Objective,
    values: np.ndarray,
    stopping: Stopping,
    advance: Advance,
) -> Run:
    """Optimise from `values`, and start again each time that `raise_small` finds a gain.

    Each such raise counts as one iteration.
    """
    run = optimise(values, stopping, advance)
    while (left := stopping.iterations + 1 - len(run.history)) > 0 or run.converged:
        if (moved := raise_small(objective, run.values, stopping.tolerance)) is None:
            break
        if left <= 0:
            return run._replace(converged=False)
        advance(1)
        further = optimise(moved, stopping._replace(iterations=left - 1), advance)
        run = further._replace(history=run.history + further.history)
    return run
