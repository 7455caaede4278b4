"""Expectation maximisation, with extrapolated steps that are kept only where they gain."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Factor, Rows
from jaxshield.learn.fitting.optimisers.objective import Advance, Run, Stopping
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.lowering.gradients import Derivatives, OnEngine
from jaxshield.tracing import concrete

Derive = Callable[[np.ndarray, Rows], Derivatives]
"""From a network's entries and some rows: the log mass of each row, and their sum's gradient."""

# The most rows, over all starts, that run as one call. With more, a call's overhead is negligible.
_STACKED_ROWS = 4096


class Iterate(NamedTuple):
    """A point on the path of EM, and the step from it. Each field has a leading axis of starts.

    Attributes:
        values: the parameter vector.
        objective: the log-likelihood there, plus the log prior.
        following: the vector after one step.
        counts: the expected counts.
        gain: a lower bound, to second order, on what the step gains: 2 Σ N (√following - √values)²,
            with N the count of an entry's row. Unlike a difference of two objectives, it is not
            lost in rounding.
    """

    values: np.ndarray
    objective: np.ndarray
    following: np.ndarray
    counts: np.ndarray
    gain: np.ndarray

    def where(self, chosen: np.ndarray, other: "Iterate") -> "Iterate":
        """This iterate for the `chosen` starts, and `other` for the rest."""
        return Iterate(*(np.where(chosen, a.T, b.T).T for a, b in zip(self, other, strict=True)))


class StackedStarts:
    """The E-step of several starts as one call of the engine.

    Every factor gets a new first axis, over a selector variable with a state for each start. The
    rows are repeated once for each start, with the selector observed at that start.
    """

    def __init__(self, derive: OnEngine, rows: Rows, starts: int) -> None:
        self.derive, single = derive, derive.whole.like
        selector, self.log_scale = len(single.sizes), single.log_scale
        factors = [
            Factor((selector, *scope), np.stack([concrete(table)] * starts), conditional)
            for scope, table, conditional in single.factors
        ]
        graph = FactorGraph(
            (*single.sizes, starts), factors, single.fixed, headroom=single.headroom
        )
        self.structure = graph.structure
        places = np.arange(starts * len(single.values)).reshape(starts, -1)
        parts = [places[:, span].ravel() for span, _ in single.structure.spans]
        self.sources = np.concatenate([*parts, places[0, -1:]])
        """For each value of the stacked graph, its place among the starts' values, end to end."""
        tiled = rows.take(np.tile(np.arange(rows.length), starts))
        chosen = np.repeat(np.arange(starts, dtype=np.int32), rows.length)
        codes = np.vstack([tiled.codes.T, chosen]).T
        self.rows = tiled._replace(columns=(*rows.columns, selector), codes=codes)

    def __call__(self, entries: list[np.ndarray]) -> tuple[np.ndarray, Iterable[np.ndarray]]:
        """For each start, the log mass of each row, and the gradient by the network's entries."""
        derive = self.derive
        values = np.array([derive.whole.values(own) for own in entries])
        graph = FactorGraph.of_values(self.structure, values.take(self.sources), self.log_scale)
        log_mass, slopes = solve(graph, self.rows, derive.task, derive.options)
        values.put(self.sources, slopes)
        return concrete(log_mass).reshape(len(values), -1), map(derive.whole.gradient, values)


class EMStep:
    """One step of EM, for several starts at once.

    The expected count of an entry p is p times the derivative of the log-likelihood by p, so the
    E-step is one gradient. The M-step normalises counts plus pseudo-counts.

    Args:
        log_total: ln of the model's mass without evidence, which each row's log mass is relative
            to.
    """

    def __init__(
        self,
        parameters: Parameters,
        derive: Derive,
        rows: Rows,
        starts: int,
        log_total: float,
    ) -> None:
        self.parameters = parameters
        self.derive = derive
        self.rows = rows
        self.log_total = log_total
        stacked = starts > 1 and starts * rows.length <= _STACKED_ROWS
        self.stack = (
            StackedStarts(derive, rows, starts)
            if stacked and isinstance(derive, OnEngine)
            else None
        )

    def expect(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each start, the log-likelihood and the expected counts."""
        entries = [self.parameters.entries(own) for own in values]
        if self.stack is None:
            log_mass, gradients, _ = zip(
                *[self.derive(own, self.rows) for own in entries], strict=True
            )
        else:
            log_mass, gradients = self.stack(entries)
        counts = values * np.array([self.parameters.gathered(own) for own in gradients])
        return ((np.asarray(log_mass) - self.log_total) * self.rows.weighting).sum(axis=1), counts

    def __call__(self, values: np.ndarray) -> Iterate:
        parameters = self.parameters
        log_likelihood, counts = self.expect(values)
        weights = counts + parameters.prior
        following = parameters.lifted(parameters.normalised(weights, values))
        moves = (np.sqrt(following) - np.sqrt(values)) ** 2
        gain = 2 * (parameters.sums(weights) * moves).sum(axis=1)
        objective = log_likelihood + parameters.log_prior(values)
        return Iterate(values, objective, following, counts, gain)


def run_em(step: EMStep, starts: np.ndarray, stopping: Stopping, advance: Advance) -> Run:
    """EM from each of `starts`, (starts, values), until all have stopped. Returns the best run.

    Each round takes a plain step, an extrapolated one and another plain one. The extrapolation is
    kept only if it gains, so the objective never falls. Each start has a limit on the length of its
    extrapolations, which grows after a success and shrinks after a failure.
    """
    point = step(starts)
    history = [point.objective]

    def record(point: Iterate) -> Iterate:
        history.append(point.objective)
        advance(1)
        return point

    longest, earlier = np.full(len(starts), 4.0), np.inf
    while len(history) <= stopping.iterations and not stopping.done(point.gain.max(), earlier):
        before, earlier = point, point.gain.max()
        point = record(step(point.following))
        if len(history) + 2 > stopping.iterations:
            continue
        values, length = _squarem(step.parameters, before, point, longest)
        extrapolated = step(values)
        gains = extrapolated.objective >= point.objective
        point = record(extrapolated.where(gains, point))
        longest = np.where(gains, np.maximum(longest, 4 * length), np.maximum(length / 2, 1))
        point = record(step(point.following))
    best = point.objective.argmax()
    objectives = [float(objective[best]) for objective in history]
    converged = bool(point.gain[best] <= stopping.tolerance)
    return Run(point.values[best], objectives, converged, point.counts[best])


def _squarem(
    parameters: Parameters, first: Iterate, second: Iterate, longest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The SQUAREM extrapolation (Varadhan and Roland, 2008) of two steps, and its length s.

    From three successive points a, b and c, with r = b - a and v = c - 2 b + a, it is

        a + 2 s r + s² v,   for s = |r| / |v|, kept between 1 and `longest`.

    The points are the square roots of the values, so that no entry turns negative.
    """
    a, b, c = np.sqrt(first.values), np.sqrt(second.values), np.sqrt(second.following)
    move, curvature = b - a, c - 2 * b + a
    ratio = (move**2).sum(axis=1) / np.maximum((curvature**2).sum(axis=1), 1e-200)
    length = np.clip(np.sqrt(ratio), 1, longest)
    roots = a + 2 * length[:, None] * move + length[:, None] ** 2 * curvature
    return parameters.lifted(parameters.normalised(roots**2, second.following)), length
