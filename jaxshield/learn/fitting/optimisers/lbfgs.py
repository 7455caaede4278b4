"""Minimising a loss over distributions by L-BFGS."""

import numpy as np

from jaxshield.engine.runtime.blas import one_blas_thread
from jaxshield.learn.fitting.optimisers.objective import (
    Advance,
    Objective,
    Run,
    Stopping,
)
from jaxshield.learn.fitting.parameters import TINY

_MEMORY = 20  # Earlier steps from which L-BFGS estimates the curvature.
_WINDOW = 5  # Iterations between the two gains that `Stopping.done` compares.
_LEVEL = 20  # So many iterations without progress also count as convergence.


class _Lbfgs:
    """One minimisation by SciPy's L-BFGS-B: the function that it is given, and its progress.

    SciPy's variables are √(N p) for each free entry p, with N the cases behind its row. In those a
    log-likelihood has about the same curvature in all directions, and an optimum of p = 0 lies at a
    finite point. On logits a fit of the alarm network takes seven times the steps. SciPy's own
    tests of convergence are switched off, and the callback stops it.

    Attributes:
        values, evaluated: the last point that was accepted, and the objective there.
        history: minus the objective at each accepted point.
        gains: `Objective.gain` at each, after `_WINDOW` infinite ones.
    """

    def __init__(
        self, objective: Objective, values: np.ndarray, stopping: Stopping, advance: Advance
    ) -> None:
        self.objective, self.stopping, self.advance = objective, stopping, advance
        self.values, self.evaluated = self._tried = values, objective.start(values)
        self.history = [-self.evaluated.value]
        self.gains = [*[np.inf] * _WINDOW, objective.gain(values, self.evaluated)]

    @property
    def noise(self) -> float:
        """The smallest gain that can be told from the rounding error of the loss."""
        return self.objective.rounding * abs(self.evaluated.value) / 10

    @property
    def finished(self) -> bool:
        spent = len(self.history) > self.stopping.iterations
        return (
            spent
            or self.gains[-1] <= self.noise
            or self.stopping.done(self.gains[-1], self.gains[-1 - _WINDOW])
        )

    def descend(self) -> bool:
        """Go on from the last point until SciPy stops. Returns whether to try again."""
        from scipy.optimize import minimize

        objective, before = self.objective, self.history[-1]
        free = objective.parameters.free
        scales = np.sqrt(objective.preconditioner(self.evaluated)[free] / objective.unit)
        limits = {"maxcor": _MEMORY, "maxiter": 10**9, "maxfun": 10**9, "ftol": 0, "gtol": 0}
        start = np.sqrt(self.values[free]) * scales
        # SciPy's tiny products would wake the threads of BLAS, which then spin beside the engine.
        with one_blas_thread():
            minimize(
                self._try, start, (scales,), "L-BFGS-B", True, callback=self._accept, options=limits
            )
        return self.history[-1] > before and self.gains[-1] > self.stopping.tolerance

    def _try(self, point: np.ndarray, scales: np.ndarray) -> tuple[float, np.ndarray]:
        """The objective and its gradient in SciPy's variables, in units of one observation."""
        parameters, unit = self.objective.parameters, self.objective.unit
        roots = np.zeros(len(self.values))
        roots[parameters.free] = point / scales
        values = parameters.lifted(parameters.normalised(roots**2, self.values))
        evaluated = self.objective(values)
        self._tried = values, evaluated
        if not evaluated.finite:  # A value that is plainly worse makes the line search step back.
            return (self.evaluated.value + abs(self.evaluated.value)) / unit + 1, np.zeros(
                len(point)
            )
        gradient = 2 * roots * evaluated.gradient / np.maximum(parameters.sums(roots**2), TINY)
        return evaluated.value / unit, gradient[parameters.free] / scales / unit

    def _accept(self, _: np.ndarray) -> None:
        """SciPy's callback after an iteration, which ends at the point that it tried last."""
        values, evaluated = self._tried
        if not (evaluated.finite and evaluated.value <= self.evaluated.value):
            raise StopIteration
        self.values, self.evaluated = values, evaluated
        self.history.append(-evaluated.value)
        self.gains.append(self.objective.gain(values, evaluated))
        self.advance(1)
        if self.finished:
            raise StopIteration


def run_lbfgs(
    objective: Objective, values: np.ndarray, stopping: Stopping, advance: Advance
) -> Run:
    """Minimise by L-BFGS from `values`. If it stalls early after some gain, it is restarted."""
    search = _Lbfgs(objective, values, stopping, advance)
    while not search.finished and search.descend():
        pass
    enough = max(stopping.tolerance, 1000 * search.noise)
    # If the optimum is at infinity, as for constraint weights whose ratio grows without limit, the
    # predicted gain stays large. A history that has levelled off then shows convergence.
    recent = search.history[-_LEVEL:]
    level = len(recent) == _LEVEL and recent[-1] - recent[0] <= stopping.tolerance / 100
    converged = search.gains[-1] <= enough or level
    return Run(search.values, search.history, converged, search.evaluated.counts)
