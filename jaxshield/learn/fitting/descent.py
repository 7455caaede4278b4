"""Minimising a loss over distributions by L-BFGS."""

from collections.abc import Callable

import numpy as np

from jaxshield.engine.runtime.blas import one_blas_thread
from jaxshield.errors import ModelError
from jaxshield.learn.fitting.losses import ValueAndGrad
from jaxshield.learn.fitting.parameters import TINY, Parameters
from jaxshield.learn.fitting.result import Run, Stopping

Advance = Callable[[int], object]

_MEMORY = 20
_WINDOW = 5  # Iterations over which progress is judged.
_LEVEL = 20  # Iterations without progress that count as convergence.
_ROUNDING = {"float64": 1e-15, "float32": 1e-9}  # Of a sum over rows.


class Objective:
    """A loss plus the penalty of the pseudo-counts, with the gradient along each row's simplex.

    Args:
        unit: the weight of one observation.
        dtype: the precision in which the loss is computed.
    """

    def __init__(
        self,
        parameters: Parameters,
        loss: Callable[[np.ndarray], ValueAndGrad],
        unit: float = 1.0,
        dtype: str = "float64",
    ) -> None:
        self.parameters, self.loss, self.unit = parameters, loss, unit
        self.rounding = _ROUNDING[dtype]

    def __call__(self, values: np.ndarray) -> ValueAndGrad:
        parameters = self.parameters
        value, gradient, counts = self.loss(values)
        gradient = np.where(parameters.free, gradient, 0)
        gradient -= parameters.prior / np.where(parameters.free, values, 1)
        gradient = (gradient - parameters.sums(gradient * values)) * parameters.free
        return ValueAndGrad(value - parameters.log_prior(values), gradient, counts)

    def start(self, values: np.ndarray) -> ValueAndGrad:
        slope = self(values)
        if not slope.finite:
            raise ModelError(
                f"At the starting tables the loss is {slope.value}, or its gradient is not finite. "
                "Check the loss for ln(0) and impossible evidence, or start from milder tables."
            )
        return slope

    def preconditioner(self, slope: ValueAndGrad) -> np.ndarray:
        """For each entry, the weight of the rows that bear on its row."""
        return self.parameters.sums(slope.counts + self.parameters.prior) + self.unit

    def gain(self, values: np.ndarray, slope: ValueAndGrad) -> float:
        """What a step of the natural gradient would gain, as in EM."""
        return float((values * slope.gradient**2 / self.preconditioner(slope)).sum() / 2)


class _Search:
    """The loss as SciPy sees it, and the points that SciPy accepts.

    Its variables are the square roots of the free entries, each times the root of its row's
    preconditioner. Over those a likelihood bends about alike in all directions, and a best value
    of 0 lies at a finite point. On logits a fit of the alarm network takes seven times the steps.
    """

    def __init__(
        self, objective: Objective, values: np.ndarray, stopping: Stopping, advance: Advance
    ) -> None:
        self.objective, self.stopping, self.advance = objective, stopping, advance
        self.values, self.slope = self._tried = values, objective.start(values)
        self.history = [-self.slope.value]
        self.gains = [*[np.inf] * _WINDOW, objective.gain(values, self.slope)]

    @property
    def noise(self) -> float:
        """No search can find a gain that is lost in the rounding of the loss."""
        return self.objective.rounding * abs(self.slope.value) / 10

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
        scales = np.sqrt(objective.preconditioner(self.slope)[free] / objective.unit)
        limits = {"maxcor": _MEMORY, "maxiter": 10**9, "maxfun": 10**9, "ftol": 0, "gtol": 0}
        start = np.sqrt(self.values[free]) * scales
        # SciPy's tiny products would wake the threads of BLAS, which then spin beside the engine.
        with one_blas_thread():
            minimize(
                self._try, start, (scales,), "L-BFGS-B", True, callback=self._accept, options=limits
            )
        return self.history[-1] > before and self.gains[-1] > self.stopping.tolerance

    def _try(self, point: np.ndarray, scales: np.ndarray) -> tuple[float, np.ndarray]:
        parameters, unit = self.objective.parameters, self.objective.unit
        roots = np.zeros(len(self.values))
        roots[parameters.free] = point / scales
        values = parameters.lifted(parameters.normalised(roots**2, self.values))
        slope = self.objective(values)
        self._tried = values, slope
        if not slope.finite:  # A value that is plainly worse makes the line search step back.
            return (self.slope.value + abs(self.slope.value)) / unit + 1, np.zeros(len(point))
        gradient = 2 * roots * slope.gradient / np.maximum(parameters.sums(roots**2), TINY)
        return slope.value / unit, gradient[parameters.free] / scales / unit

    def _accept(self, _: np.ndarray) -> None:
        values, slope = self._tried
        if not (slope.finite and slope.value <= self.slope.value):
            raise StopIteration
        self.values, self.slope = values, slope
        self.history.append(-slope.value)
        self.gains.append(self.objective.gain(values, slope))
        self.advance(1)
        if self.finished:
            raise StopIteration


def run_lbfgs(
    objective: Objective, values: np.ndarray, stopping: Stopping, advance: Advance
) -> Run:
    """SciPy's L-BFGS from `values`, started afresh if it gains and then stalls too soon."""
    search = _Search(objective, values, stopping, advance)
    while not search.finished and search.descend():
        pass
    enough = max(stopping.tolerance, 1000 * search.noise)
    # Where weights drift apart without limit, the gain overstates what is left.
    recent = search.history[-_LEVEL:]
    level = len(recent) == _LEVEL and recent[-1] - recent[0] <= stopping.tolerance / 100
    converged = search.gains[-1] <= enough or level
    return Run(search.values, search.history, converged, search.slope.counts)
