"""States of a wide group's shield nodes to fit on, drawn from their prior and from its extremes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.errors import ShieldError
from jaxshield.shielding.fitted.assessment import log_masses
from jaxshield.shielding.fitted.features import Features
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.problem import Problem
from jaxshield.tracing import concrete

_EXTREME_EVERY = 4
"""By default, one in so many states is pushed towards an extreme."""
_MAIN_DIRECTIONS = 8
"""The most directions, beside the mean slope of ln f, along which extremes are sought."""


def from_prior(
    base: Base, nodes: Sequence[int], length: int, rng: np.random.Generator
) -> np.ndarray:
    """Forward samples of some nodes, (length, nodes), ignoring all findings and constraints.

    The cumulative sums are taken once for each table. `reductions.inverse_cdf` would take them for
    each sample, which is slower.
    """
    structure, needed = base.plain.structure, base.above(nodes)
    drawn: dict[int, np.ndarray] = {}
    for node in filter(needed.__contains__, structure.order):
        cdf = concrete(base.factors[node].table).cumsum(axis=-1)[..., :-1]
        by_sample = cdf[tuple([drawn[parent] for parent in structure.parents[node]])]
        drawn[node] = (by_sample <= rng.random((length, 1))).sum(axis=1, dtype=np.int32)
    return np.array([drawn[node] for node in nodes]).T


def possible(problem: Problem, log_f: np.ndarray) -> np.ndarray:
    """Which sampled states let the constraints hold. Raises `ShieldError` if none does."""
    if not (found := log_f > -np.inf).any():
        raise ShieldError(
            f"No sampled state of its causes lets {problem} hold, so there is nothing to fit. "
            "Check its bounds against the tables."
        )
    return found


class DrawnStates(NamedTuple):
    """Shield states where f is above 0."""

    states: np.ndarray
    """(states, shield nodes)."""
    log_f: np.ndarray
    pushed: np.ndarray
    """The share of the shield nodes that were set to an extreme. 0 for a state from the prior."""

    def joined(self, other: "DrawnStates") -> "DrawnStates":
        return DrawnStates(*map(np.concatenate, zip(self, other, strict=True)))


class StateSampler:
    """Draws states of the shield nodes, and pushes some towards an extreme, a few all the way.

    To push a state is to set a random share of its nodes to their states in the extreme. The
    extremes are those of ln f, those of the sums of features along which its slope changes most,
    those of random blends of these, and the first and the last states of all nodes.
    """

    def __init__(self, problem: Problem, base: Base, rng: np.random.Generator) -> None:
        self.problem, self._base, self._rng = problem, base, rng
        self._effects = np.zeros((1, problem.inputs, max(problem.shape)))
        self._absent = np.arange(max(problem.shape)) >= np.array(problem.shape)[:, None]

    def prior(self, length: int) -> np.ndarray:
        """States from the prior, (length, shield nodes)."""
        return from_prior(self._base, self.problem.shield_nodes, length, self._rng)

    def aim(self, features: Features, slopes: np.ndarray) -> None:
        """Find the extremes from the `slopes` of ln f at some states, (features, states).

        This sets `_effects`: what each state of each node adds along each direction, on average.
        """
        mean, parent_sets = slopes.mean(axis=1, keepdims=True), features.parent_sets
        basis, spreads, _ = np.linalg.svd(slopes - mean, full_matrices=False)
        main = basis[:, spreads > 0.02 * spreads.max(initial=0)][:, :_MAIN_DIRECTIONS]
        directions = np.hstack([mean / (np.linalg.norm(mean) or 1), main])
        self._effects = np.zeros((directions.shape[1], *self._absent.shape))
        for scope, sums in zip(parent_sets.scopes, features.by_row(directions), strict=True):
            table = sums.T.reshape(-1, *parent_sets.shape(scope))
            for axis, node in enumerate(scope, 1):
                by_state = table.swapaxes(1, axis).reshape(len(table), table.shape[axis], -1)
                self._effects[:, node, : by_state.shape[1]] += by_state.mean(axis=2)

    def draw(self, length: int, every: int = _EXTREME_EVERY) -> DrawnStates:
        """Up to `length` states, one in `every` of them pushed. Zeros of f are dropped."""
        states, pushed, rng = self.prior(length), np.zeros(length), self._rng
        chosen = np.arange(every - 1, length, every)
        ends = self._ends(len(chosen))
        # A few states go all the way: some by chance, and the first ones, whose ends are unblended.
        pushed[chosen] = np.minimum(rng.uniform(0, 1.03, len(chosen)), 1)
        pushed[chosen[: 4 + 2 * len(self._effects)]] = 1
        moved = rng.random(ends.shape) < pushed[chosen, None]
        states[chosen] = np.where(moved, ends, states[chosen])
        log_f = log_masses(self.problem.graph, states)
        kept = possible(self.problem, log_f)
        return DrawnStates(states[kept], log_f[kept], pushed[kept])

    def _ends(self, length: int) -> np.ndarray:
        """Extreme states, (length, nodes). The first ones, and half the rest, are not blends."""
        count, rng, shape = len(self._effects), self._rng, np.array(self.problem.shape)
        blends = np.vstack([np.eye(count), -np.eye(count), rng.normal(size=(length // 4, count))])
        ends = [np.zeros_like(shape), shape - 1]
        for blend in blends:
            ends.append(
                np.where(self._absent, -np.inf, np.tensordot(blend, self._effects, 1)).argmax(1)
            )
        plain, places = 2 + 2 * count, np.arange(length)
        blended = (places >= plain) & (rng.random(length) < 0.5)
        return np.array(ends)[
            np.where(blended, rng.integers(len(ends), size=length), places % plain)
        ]
