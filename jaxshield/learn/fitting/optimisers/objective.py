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
    """When an optimiser stops.

    Attributes:
        iterations: the most iterations.
        tolerance: a fit has converged once a step would gain no more than this, in units of the
            loss.
    """

    iterations: int
    tolerance: float

    def done(self, gain: float, earlier: float) -> bool:
        """Whether to stop, given the gain of the next step and that of an earlier one.

        Once within the tolerance, a fit still goes on while the gain falls tenfold between the two,
        down to the cube of the tolerance. Convergence that fast gives more digits for few steps.
        """
        polished = gain <= self.tolerance**3 or gain > earlier / 10
        return gain <= self.tolerance and polished


class Run(NamedTuple):
    """Where an optimiser ended.

    Attributes:
        values: the parameter vector.
        history: minus the objective, at the start and after each iteration.
        converged: whether it stopped for lack of gain.
        counts: the expected count of each entry at `values`.
    """

    values: np.ndarray
    history: list[float]
    converged: bool
    counts: np.ndarray


class ValueAndGrad(NamedTuple):
    """A loss at one parameter vector.

    Attributes:
        value: the loss.
        gradient: its derivative by each entry.
        counts: the expected count of each entry, or a rough stand-in. The curvature of the loss
            grows with it, so it serves to scale the steps.
    """

    value: float
    gradient: np.ndarray
    counts: np.ndarray

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.value) and np.isfinite(self.gradient).all())


class Objective:
    """What a fit minimises: loss(p) - Σ pseudo-count ln p, over the free entries p.

    Its gradient g is centred within each row, as g - Σ p g, because a row must keep its sum of 1.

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
        """The objective at a starting point, where it must be finite."""
        evaluated = self(values)
        if not evaluated.finite:
            raise ModelError(
                f"At the starting tables the loss is {evaluated.value}, or its gradient is not "
                "finite. Check the loss for ln(0) and impossible evidence, or start from milder "
                "tables."
            )
        return evaluated

    def preconditioner(self, evaluated: ValueAndGrad) -> np.ndarray:
        """For each entry, the number of cases N behind its row: counts, pseudo-counts and one more.

        The Fisher information of an entry p is N / p.
        """
        return self.parameters.sums(evaluated.counts + self.parameters.prior) + self.unit

    def gain(self, values: np.ndarray, evaluated: ValueAndGrad) -> float:
        """What a natural-gradient step, such as EM's, gains to second order: Σ p g² / (2 N)."""
        return float((values * evaluated.gradient**2 / self.preconditioner(evaluated)).sum() / 2)
