"""Moving entries off 0, where an optimiser stops although the loss still falls.

Every optimiser here changes an entry by a factor, so its step and its test of convergence both
vanish with the entry. A point counts as converged only if a step that adds to the small entries
gains nothing either.
"""

import numpy as np

from jaxshield.learn.fitting.optimisers.objective import (
    Advance,
    Objective,
    Optimiser,
    Run,
    Stopping,
)

_SMALL = 0.01
_SHRINK = 8


def raise_small(
    objective: Objective, values: np.ndarray, tolerance: float, small: float = _SMALL
) -> np.ndarray | None:
    """Values that gain more than `tolerance` by raising entries below `small`, if there are any.

    This is a backtracking search along the gradient, among the entries that it at least doubles.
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
    # Where the loss is convex, a step gains no more than its slope promises.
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
    """Optimise from `values`, and again each time that `raise_small` gains, as one iteration."""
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
