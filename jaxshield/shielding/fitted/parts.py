"""The parts of a wide anti-network together, and how well they fit some drawn states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.shielding.fitted.chains import CloneChain
from jaxshield.shielding.fitted.descent import Targets
from jaxshield.shielding.fitted.draws import DrawnStates
from jaxshield.shielding.fitted.features import Features
from jaxshield.shielding.fitted.sums import GlobalSums
from jaxshield.shielding.fitted.terms import LocalTerms
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.problem import Problem


class WideParts(NamedTuple):
    """The parts whose product is g.

    A chain reads the states of the causes, and the other parts read their features.
    """

    terms: LocalTerms
    counters: GlobalSums | None = None
    root: GlobalSums | None = None
    chain: CloneChain | None = None

    @property
    def sums(self) -> list[GlobalSums]:
        """The counters and the hidden root, where present."""
        return [part for part in (self.counters, self.root) if part]

    @property
    def on_features(self) -> list[LocalTerms | GlobalSums]:
        """All parts but the chain."""
        return [self.terms, *self.sums]

    def gadget(self, problem: Problem) -> Gadget:
        """The helper nodes of all parts. The linear factor of each of the sums joins the terms."""
        gadget, coefficients = Gadget(problem.sizes), self.terms.coefficients.copy()
        if self.chain:
            self.chain.add_to(gadget)
        for part in self.sums:
            part.add_to(gadget)
            coefficients[: len(part.weights)] += part.weights[:, 0]
        self.terms._replace(coefficients=coefficients).add_to(gadget)
        return gadget


class FitError(NamedTuple):
    """How far f g is from constant on some states."""

    loss: float
    """The weighted root mean square of ln(f g) about its mean."""
    span: float
    """The range of ln(f g)."""
    left: float
    """The standard deviation of ln(f g) over that of ln f, on the states from the prior."""


class WeightedStates:
    """Drawn states, with their features and their weights in a fit.

    Args:
        distance: a state's weight is 1 / (1 + distance * the share of its nodes that were pushed).

    Attributes:
        values: the features, (features, states).
        typical: which states are from the prior, (states,).
    """

    def __init__(self, draw: DrawnStates, features: Features, distance: float) -> None:
        self.draw, self.values = draw, features.at(draw.states)
        self.weights, self.typical = 1 / (1 + draw.pushed * distance), draw.pushed == 0
        self._chained: tuple[CloneChain | None, np.ndarray | float] = None, 0.0

    def targets_left_by(
        self, parts: WideParts, given: Sequence[LocalTerms | GlobalSums], length: int | None = None
    ) -> Targets:
        """Targets for fitting one more part: f times the chain of `parts` and the parts `given`.

        Their `states` are the features' values, (features, states).

        Args:
            length: take only so many states, from the first.
        """
        if parts.chain and parts.chain is not self._chained[0]:
            self._chained = parts.chain, parts.chain.log_g(self.draw.states)
        values, weights = self.values[:, :length], self.weights[:length]
        log_f = (self.draw.log_f + (self._chained[1] if parts.chain else 0))[:length]
        log_f = log_f + sum(part.log_g(values) for part in given)
        return Targets(values, log_f, weights / np.linalg.norm(weights))

    def prepend(self, draw: DrawnStates, values: np.ndarray) -> None:
        """Add states that count in full, but not as typical ones."""
        self.draw = draw.joined(self.draw)
        self.values, self._chained = np.hstack([values, self.values]), (None, 0.0)
        self.weights = np.r_[np.ones(len(draw.log_f)), self.weights]
        self.typical = np.r_[np.zeros(len(draw.log_f), bool), self.typical]

    def discount(self, parts: WideParts) -> bool:
        """Down-weight the states that the parts miss by far, if those dominate the loss.

        Returns whether it did. The weights are those of a robust (Cauchy) loss.
        """
        targets = self.targets_left_by(parts, parts.on_features)
        usual = targets.log_f[self.typical]
        if len(usual) < 2 or not 0 < 2 * usual.std() < self.score(parts).loss:
            return False
        misses = (targets.log_f - usual.mean()) / (4 * usual.std())
        self.weights = self.weights / (1 + misses**2)
        return True

    def score(self, parts: WideParts) -> FitError:
        targets = self.targets_left_by(parts, parts.on_features)
        logs, before = targets.log_f, self.draw.log_f[self.typical]
        varies = len(before) and np.ptp(before) > 1e-12
        left = float(logs[self.typical].std() / before.std()) if varies else 0.0
        return FitError(float(np.linalg.norm(targets.centred(logs))), float(np.ptp(logs)), left)
