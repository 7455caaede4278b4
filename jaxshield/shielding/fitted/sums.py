"""The global part of a wide anti-network: a function of a few sums over all the causes.

A rule on many nodes makes ln f curve along only a few weighted sums x of the features. The slopes
of ln f at some states show which. One more sum, x_0, takes the linear part. There are two forms,
each a mixture of a few *components* h:

    a hidden root    g = exp(x_0) * sum over h of exp(b_h + c_h . x)
    counters         g = exp(x_0) * sum over h of exp(b_h - |x - c_h|^2 / 2)

The first is log-convex, as 1/f is under counts. The second can have peaks, as 1/f has where the
constraints can be met in a few rival ways. Its clones each draw a whole number around their share
of a sum, counters add those up, and one observed child weighs the totals.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.shielding.fitted.descent import Limits, Targets, fit_one
from jaxshield.shielding.fitted.features import Features
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.tracing import Array

_MOST_SUMS = 16
"""The most sums x."""
_MOST_FREE = 700
"""The most weights of features that are fitted. The others stay as the slopes gave them."""
_STEP_WORK = 2e11
"""Multiply-adds for all the steps of one fit."""
_NOISE = 0.65
"""The standard deviation of a clone, in counts. With less, rounding would show in the totals."""
_REACH = 5.0
"""Standard deviations of that noise, for which a counter has states."""
_CLONE_ROWS = 32
"""The most joint states of the causes that share one clone."""


class Probes(NamedTuple):
    """A few states at which the target of ln g is known with its gradient, to start a fit from.

    The target is -ln f, less the ln g of any parts that are fitted already.
    """

    values: np.ndarray
    """The features, (features, states)."""
    heights: np.ndarray
    """The target, (states,)."""
    slopes: np.ndarray
    """Its derivatives by the features, (features, states)."""
    from_prior: np.ndarray
    """False for the extreme states, (states,)."""

    def principal_curvatures(self) -> tuple[np.ndarray, np.ndarray]:
        """The main eigenvectors, (features, sums), and eigenvalues of the target's mean Hessian.

        The Hessian comes from a regression of the slopes on the features, within the directions
        along which the slopes change. The largest curvatures in size come first.
        """
        changes = self.slopes - self.slopes[:, self.from_prior].mean(axis=1, keepdims=True)
        # An extreme state counts no more than a large change under the prior does.
        lengths = np.linalg.norm(changes, axis=0)
        most = max(3 * np.median(lengths), 0.05 * lengths.max(), 1e-300)
        scales = most / np.maximum(lengths, most)
        basis, spreads, _ = np.linalg.svd(changes * scales, full_matrices=False)
        basis = basis[:, spreads > 1e-4 * spreads[0]][:, :_MOST_SUMS]
        sums = np.vstack([basis.T @ self.values, np.ones(len(scales))]) * scales
        hessian = np.linalg.lstsq(sums.T, (basis.T @ changes * scales).T)[0][:-1]
        curvatures, turn = np.linalg.eigh(hessian + hessian.T)
        order = np.argsort(-np.abs(curvatures))
        return basis @ turn[:, order], curvatures[order] / 2


def _log_g(shared: list[tuple[Array, Array]], parameters: Any, state: tuple[Array, Array]) -> Array:
    """The `descent.Model` of a product of `GlobalSums`.

    Args:
        shared: for each, whether it is peaked, and the components that it starts from.
        parameters: the changes to all their components, and then to the weights of the first sums.
        state: all their sums at the start, and the features' values.
    """
    sums, values = state
    *changes, by_feature = jnp.split(parameters, np.cumsum([start.size for _, start in shared]))
    if len(by_feature):
        moved = by_feature.reshape(-1, len(values)) @ values
        sums = sums + jnp.pad(moved, (0, len(sums) - len(moved)))
    total, first = sums[0], 1
    for (peaked, start), change in zip(shared, changes, strict=True):
        components = start + change.reshape(start.shape)
        centres, x = components[:, 1:], sums[first : (first := first + start.shape[1] - 1)]
        logs = components[:, 0] + centres @ x - peaked * ((centres**2).sum(axis=1) + x @ x) / 2
        total += jax.nn.logsumexp(logs)
    return total


class GlobalSums(NamedTuple):
    """One of the two forms above, with its parameters."""

    features: Features
    weights: np.ndarray
    """(features, 1 + sums): those of x_0, and then those of x."""
    components: np.ndarray
    """(components, 1 + sums): b, and then c."""
    peaked: bool
    """True for counters, False for a hidden root."""

    @property
    def note(self) -> str:
        count, width = self.components.shape
        if self.peaked:
            return f"clones that feed {width - 1} counter{'s' * (width > 2)}"
        return f"a hidden root of {count} states"

    def log_g(self, values: np.ndarray) -> np.ndarray:
        """ln g, (states,), from the features' `values`, (features, states)."""
        sums = values.T @ self.weights
        return sums[:, 0] + np.logaddexp.reduce(self._logs(sums[:, 1:]), axis=1)

    def _logs(self, x: np.ndarray) -> np.ndarray:
        """ln of each component at the sums `x`, (states, components)."""
        centres = self.components[:, 1:]
        squares = (x**2).sum(axis=1, keepdims=True) + (centres**2).sum(axis=1)
        return self.components[:, 0] + x @ centres.T - self.peaked * squares / 2

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The derivatives of `log_g` by the features."""
        logs = self._logs(x := values.T @ self.weights[:, 1:])
        shares = np.exp(logs - np.logaddexp.reduce(logs, axis=1, keepdims=True))
        by_sum = shares @ self.components[:, 1:] - self.peaked * x
        return self.weights[:, :1] + self.weights[:, 1:] @ by_sum.T

    def wider(self, probes: Probes, count: int, rng: np.random.Generator) -> "GlobalSums":
        """A hidden root with its components split to `count`, and more sums from `probes`."""
        basis = probes.principal_curvatures()[0]
        have, width = self.components.shape
        basis = basis[:, : max(min(count // 2, _MOST_SUMS) + 1 - width, 0)]
        scale = np.linalg.norm(self.weights[:, 1:], axis=0).min()
        sources = np.arange(count) % have
        components = np.pad(self.components[sources], [(0, 0), (0, basis.shape[1])])
        components[:, 0] -= np.log(np.bincount(sources))[sources]
        components[:, 1:] += 0.2 * rng.normal(size=components[:, 1:].shape)
        return self._replace(weights=np.c_[self.weights, scale * basis], components=components)

    def add_to(self, gadget: Gadget) -> None:
        """Add the nodes for all but exp(x_0), which `WideParts.gadget` adds to the terms."""
        parent_sets, tables = self.features.parent_sets, self.features.by_row(self.weights[:, 1:])
        if not self.peaked:
            terms = [
                (
                    [scope],
                    (self.components[:, 1:] @ table.T).reshape(1, -1, *parent_sets.shape(scope)),
                )
                for scope, table in zip(parent_sets.scopes, tables, strict=True)
            ]
            gadget.mix(self.components[:, 0], terms)
            return
        shares, unit = self._shares()
        counters, totals = zip(*[_add_counter(gadget, of_sum) for of_sum in shares], strict=True)
        # The counters blur x. The child's table has the rest of each component's width.
        rest, grid = 1 - len(shares[0]) * (_NOISE * unit) ** 2, np.meshgrid(*totals, indexing="ij")
        logs = np.full(grid[0].shape, -np.inf)
        for height, *centre in self.components:
            squares = sum((unit * total - c) ** 2 for total, c in zip(grid, centre, strict=True))
            logs = np.logaddexp(logs, height - squares / (2 * rest))
        gadget.weigh("shield", counters, np.maximum(logs, logs.max() - 500))

    def entries(self) -> float:
        """Roughly the number of entries in its nodes' tables."""
        if not self.peaked:
            return len(self.components) * self.features.parent_sets.starts[-1]
        windows = [_windows(of_sum) for of_sum in self._shares()[0]]
        adders = sum(len(total) ** 2 * len(clone) for of_sum in windows for clone, total in of_sum)
        return adders + math.prod(len(of_sum[-1][1]) for of_sum in windows)

    def _shares(self) -> tuple[list[list[tuple[Scope, np.ndarray]]], float]:
        """How the sums are shared among clones.

        Returns:
            For each sum, the parents of each clone and its mean count at each of their states. Then
            the change in x that one count stands for.
        """
        parent_sets, tables = self.features.parent_sets, self.features.by_row(self.weights[:, 1:])
        runs: list[list[int]] = [[0]]
        for parent_set in range(1, len(tables)):
            if (
                math.prod(parent_sets.shape(parent_sets.union([*runs[-1], parent_set])))
                > _CLONE_ROWS
            ):
                runs.append([])
            runs[-1].append(parent_set)
        unit = 1 / (_NOISE * math.sqrt(len(runs) + 2))

        def share(run: list[int], column: int) -> tuple[Scope, np.ndarray]:
            scope = parent_sets.union(run)
            parts = [
                parent_sets.spread(parent_set, tables[parent_set][:, column], scope)
                for parent_set in run
            ]
            return scope, np.asarray(sum(parts)) / unit

        return [[share(run, column) for run in runs] for column in range(tables[0].shape[1])], unit


def fit_together(parts: Sequence[GlobalSums], targets: Targets, enough: float) -> list[GlobalSums]:
    """The parts, with the best parameters found for their product.

    Args:
        targets: their `states` are the features' values, (features, states).
        enough: a root mean square of the residuals at which to stop.
    """
    values, count = targets.states.T, len(targets.states)
    weights = np.column_stack(
        [sum(p.weights[:, 0] for p in parts), *[p.weights[:, 1:] for p in parts]]
    )
    free, scale = min(weights.shape[1], _MOST_FREE // count), math.sqrt(count)
    ends = np.cumsum([part.components.size for part in parts])
    start = np.zeros(ends[-1] + free * count)
    targets = targets._replace(states=(values @ weights, values[:, : count * bool(free)] / scale))
    steps = np.clip(_STEP_WORK // (len(values) * len(start) ** 2), 15, 100).astype(int)
    shared = [(np.array(1.0 * part.peaked), part.components) for part in parts]
    limits = Limits(steps, loss=np.array(enough**2))
    *changes, moves = np.split(fit_one(_log_g, shared, targets, start, limits, "cholesky"), ends)
    weights[:, :free] += moves.reshape(free, count).T / scale
    level, *sums = np.split(
        weights, np.cumsum([1, *[p.weights.shape[1] - 1 for p in parts[:-1]]]), 1
    )
    return [
        part._replace(
            weights=np.c_[level / len(parts), of_sums],
            components=part.components + change.reshape(part.components.shape),
        )
        for part, of_sums, change in zip(parts, sums, changes, strict=True)
    ]


def _windows(shares: list[tuple[Scope, np.ndarray]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each clone, the counts that its states stand for, and those of the running total."""

    def window(span: np.ndarray, clones: int) -> np.ndarray:
        margin = _REACH * _NOISE * math.sqrt(clones)
        return np.arange(math.floor(span[0] - margin), math.ceil(span[1] + margin) + 1)

    ends = np.array([[means.min(), means.max()] for _, means in shares])
    pairs = enumerate(zip(ends, ends.cumsum(axis=0), strict=True), 1)
    return [(window(of_clone, 1), window(total, clones)) for clones, (of_clone, total) in pairs]


def _add_counter(gadget: Gadget, shares: list[tuple[Scope, np.ndarray]]) -> tuple[int, np.ndarray]:
    """Clones and a chain that adds them. Returns its last node, and the counts of its states."""
    counter, before = -1, np.zeros(0, int)
    for (scope, means), (counts, totals) in zip(shares, _windows(shares), strict=True):
        chances = np.exp(np.maximum(-(((counts - means[..., None]) / _NOISE) ** 2) / 2, -200))
        node = gadget.add("clone", scope, chances / chances.sum(axis=-1, keepdims=True))
        if counter >= 0:
            places = np.clip(np.add.outer(before, counts) - totals[0], 0, len(totals) - 1)
            node = gadget.add("count", (counter, node), np.eye(len(totals))[places])
        counter, before = node, totals
    return counter, before


def farthest_points(points: np.ndarray, count: int, near: float = 0.0) -> list[int]:
    """Farthest-point sampling: the positions of up to `count` of the points.

    It starts nearest the origin, and stops early once all points are within `near` of one chosen.
    """
    chosen = [int(np.linalg.norm(points, axis=1).argmin())]
    gaps = np.linalg.norm(points - points[chosen[0]], axis=1)
    while len(chosen) < count and gaps.max() >= near:
        chosen.append(int(gaps.argmax()))
        gaps = np.minimum(gaps, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return chosen


def hidden_root(
    features: Features, probes: Probes, count: int, rng: np.random.Generator
) -> GlobalSums | None:
    """A hidden root of `count` states to start a fit from. None if the target is nowhere convex.

    Some components are spread so as to match the curvature at the prior's states. The others lie
    near the target's tangent planes at extreme states.
    """
    basis, curvatures = probes.principal_curvatures()
    # A slope lacks its own parent set's share of the curvature, so weak ones can seem negative.
    convex = curvatures > -0.3 * np.abs(curvatures).max(initial=0)
    basis, curvatures = (x[..., convex][..., : count // 2] for x in (basis, curvatures))
    if not len(curvatures) or curvatures.max() <= 0:
        return None
    scales = np.sqrt(np.maximum(np.abs(curvatures), 1e-3 * curvatures.max()))
    mean = probes.slopes[:, probes.from_prior].mean(axis=1)
    x, slopes = probes.values.T @ basis * scales, (probes.slopes.T - mean) @ basis / scales
    heights = probes.heights - mean @ probes.values
    heights -= np.median(heights[probes.from_prior])
    far = farthest_points(x, min(count // 2, count - len(scales) - 1) + 1)[1:]
    inner = count - len(far)
    draws = rng.normal(size=(inner, len(scales)))
    centres = np.linalg.qr(draws - draws.mean(axis=0))[0] * math.sqrt(inner)
    outer = 1.5 * slopes[far] + 0.5 * rng.normal(size=(len(far), len(scales)))
    below = np.minimum(heights[far] - (outer * x[far]).sum(axis=1) - 1.5, 0)
    below -= math.log(len(far) + 1)
    components = np.c_[np.r_[np.full(inner, -math.log(inner)), below], np.r_[centres, outer]]
    return GlobalSums(features, np.c_[mean, basis * scales], components, False)


def counters(
    features: Features, probes: Probes, targets: Targets, sums: int, sharpness: float, count: int
) -> GlobalSums | None:
    """Counters to start a fit from: peaks spread over the targets, each as high as 1/f is there.

    None if the target is concave in fewer than `sums` directions.

    Args:
        sums: the number of counters.
        sharpness: the scale of x, over the range of the slopes. More gives narrower peaks.
        count: the most peaks.
    """
    basis, curvatures = probes.principal_curvatures()
    basis = basis[:, curvatures < -0.02 * np.abs(curvatures).max(initial=0)]
    if basis.shape[1] < sums:
        return None
    basis = basis[:, :sums]
    slopes = probes.slopes.T @ basis
    # Where f passes from one way of meeting the rules to another, the slope of ln f changes by
    # some d, and its curvature reaches d^2 / 4. The peaks must be narrower than that.
    scales, middle = sharpness * np.ptp(slopes, axis=0), (slopes.max(0) + slopes.min(0)) / 2
    mean = probes.slopes.mean(axis=1)
    weights = np.c_[mean + basis @ (middle - mean @ basis), basis * scales]
    level, x = np.split(targets.states.T @ weights, [1], axis=1)
    level = -targets.log_f - level[:, 0]
    chosen = farthest_points(x, count, near=1.0)
    found = GlobalSums(features, weights, np.c_[level[chosen], x[chosen]], True)
    for _ in range(3):
        found.components[:, 0] += level[chosen] - np.logaddexp.reduce(found._logs(x[chosen]), 1)
    return found
