"""What all optimisers share: the function to minimise, the rule for stopping, and the result."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxshield.errors import ModelError
from jaxshield.learn.fitting.parameters import Parameters

Advance = Callable[[int], object]
"""Moves a progress bar on by so many steps."""

Optimiser = Callable[[np.ndarray, "Stopping", Advance], "Run"]
"""Minimises from the start that it is given, or from each of several: (starts, values)."""

# The relative rounding error of a loss that is summed over rows, by the precision of its terms.
_ROUNDING = {"float64": 1e-15, "float32": 1e-9}


class Stopping(NamedTuple):
    iterations: int
    tolerance: float
    """A fit has converged once a step gains no more than this."""

    def done(self, gain: float, earlier: float) -> bool:
        """Whether to stop. Past the tolerance a fit goes on while digits come cheaply."""
        polished = gain <= self.tolerance**3 or gain > earlier / 10
        return gain <= self.tolerance and polished


class Run(NamedTuple):
    """Where an optimiser ended."""

    values: np.ndarray
    history: list[float]
    converged: bool
    counts: np.ndarray
    """The expected count of each entry there."""


class ValueAndGrad(NamedTuple):
    """A loss at one point."""

    value: float
    gradient: np.ndarray
    counts: np.ndarray
    """About how many rows bear on each entry, which tells how sharply the loss bends there."""

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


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
        evaluated = self(values)
        if not evaluated.finite:
            raise ModelError(
                f"At the starting tables the loss is {evaluated.value}, or its gradient is not "
                "finite. Check the loss for ln(0) and impossible evidence, or start from milder "
                "tables."
            )
        return evaluated

    def preconditioner(self, evaluated: ValueAndGrad) -> np.ndarray:
        """For each entry, the weight of the rows that bear on its row."""
        return self.parameters.sums(evaluated.counts + self.parameters.prior) + self.unit

    def gain(self, values: np.ndarray, evaluated: ValueAndGrad) -> float:
        """What a step of the natural gradient would gain, as in EM."""
        return float((values * evaluated.gradient**2 / self.preconditioner(evaluated)).sum() / 2)
