"""Drawing the weighted samples of one case, and the marginals and errors that they give."""

import math
from collections.abc import Collection, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.runtime.cache import Cache
from jaxshield.evidence.columns import code_type
from jaxshield.inference.sampling.batch import (
    LogLikelihoods,
    SampleBatch,
    SamplingStep,
    sample_blocks,
)
from jaxshield.inference.sampling.forward import steps_of
from jaxshield.inference.sampling.group_step import GroupStep
from jaxshield.inference.sampling.summed import SummedGroup, with_summed_groups
from jaxshield.lowering.graphs import Model
from jaxshield.reductions import relative_weights
from jaxshield.shielding.groups.room import room

_TRIAL_SAMPLES = 512
"""The samples of each trial that compares the plain proposal with a tilted one."""
_EVEN_ENOUGH = 0.7
"""The ratio of effective samples to samples above which no tilt is tried."""
_BYTES_A_BELIEF = 24
"""Memory for each sample and each state of a summed node."""


class Estimate(NamedTuple):
    """The result for one case. If all weights are 0, it is NaN, with a log mass of -inf."""

    marginals: np.ndarray
    stderr: np.ndarray
    log_mass: float
    effective_samples: float


def _steps(
    model: Model, asked: Sequence[int], seen: Collection[int], options: Options
) -> list[SamplingStep]:
    """The model's steps, with each wide group summed."""
    with room(options.memory_limit, options.work_limit):
        steps = steps_of(model)
        if not any(isinstance(step, GroupStep) and not step.small for step in steps):
            return steps
        key = frozenset(asked), frozenset(seen)
        return model.memo.setdefault("sums", Cache[Any](4)).fetch(
            key, with_summed_groups, model, steps, *key
        )


class _Proposal(NamedTuple):
    """The importance distribution of one case: how its samples are drawn and weighed."""

    model: Model
    steps: list[SamplingStep]
    seen: LogLikelihoods
    random: np.random.Generator
    options: Options
    tilts: LogLikelihoods = MappingProxyType({})
    """Log weights that some nodes are drawn with as if they were evidence, and that are then taken
    out of the samples' weights again."""

    @property
    def summed(self) -> list[SummedGroup]:
        return [step for step in self.steps if isinstance(step, SummedGroup)]

    def batch(self, count: int) -> SampleBatch:
        """Draw `count` weighted samples."""
        sizes = self.model.variables.sizes
        seen = {**self.seen, **{n: logs + self.seen.get(n, 0) for n, logs in self.tilts.items()}}
        states = np.zeros((len(sizes), count), code_type(sizes))
        batch = SampleBatch(states, self.random, self.options, seen)
        for step in self.steps:
            step.draw(batch)
        for node, logs in self.tilts.items():
            batch.log_weights -= logs[states[node]]
        return batch

    def tilted(self, count: int) -> "_Proposal":
        """The same with the causes of wide groups drawn towards their evidence, if that gives more
        even weights in a trial of `count` samples."""
        if all(self.seen.keys().isdisjoint(step.nodes) for step in self.summed):
            return self
        trial, tilts = self.batch(count), dict[int, np.ndarray]()
        if (effective := _effective_size(trial)) > _EVEN_ENOUGH * count:
            return self
        effects = {node for step in self.summed for node in step.nodes}
        for step in self.summed:
            for node, logs in step.tilts(trial, self.options).items():
                if node not in effects:
                    tilts[node] = logs + tilts.get(node, 0)
        other = self._replace(tilts=tilts)
        return other if tilts and _effective_size(other.batch(count)) > effective else self


def _effective_size(batch: SampleBatch) -> float:
    """Kish's effective sample size: (sum of w)^2 / (sum of w^2)."""
    weights, top = relative_weights(batch.log_weights)
    if top == -np.inf:
        return 0.0
    return float(weights.sum() ** 2 / (weights @ weights))


def estimate(
    model: Model,
    seen: LogLikelihoods,
    nodes: Sequence[int],
    samples: int,
    random: np.random.Generator,
    options: Options,
) -> Estimate:
    """The marginals of `nodes`, end to end, by self-normalised importance sampling.

    With weights w, a probability is m = sum(w p) / sum(w), and by the delta method its variance is
    sum(w^2 (p - m)^2) / sum(w)^2.
    """
    proposal = _Proposal(model, _steps(model, nodes, seen, options), seen, random, options)
    sizes = model.variables.sizes
    lengths = [sizes[node] for node in nodes]
    beliefs = sum([sizes[node] for step in proposal.summed for node in step.summed])
    blocks = sample_blocks(samples, len(sizes) + _BYTES_A_BELIEF * beliefs)
    proposal = proposal.tilted(min(_TRIAL_SAMPLES, blocks[0].stop))
    # With w a sample's weight and p its probability of a state (0 or 1 if the node is drawn), the
    # rows are the sums of w p, w^2 p and w^2 p^2. A last column has p = 1. The weights are kept
    # relative to exp(top), the largest so far.
    sums, top = np.zeros((3, sum(lengths) + 1)), -math.inf
    ranges = _Ranges(proposal, nodes)
    for block in blocks:
        batch = proposal.batch(block.stop - block.start)
        if (highest := max(top, batch.log_weights.max())) == -math.inf:
            continue
        sums *= np.exp((top - highest) * np.array([[1], [2], [2]]))
        top, weights = highest, np.exp(batch.log_weights - highest)
        powers = weights, weights**2
        by_node = [_moments(batch, node, sizes[node], *powers) for node in nodes]
        sums += np.hstack([*by_node, [[powers[power].sum()] for power in (0, 1, 1)]])
        ranges.add(batch)
    if top == -math.inf:
        return Estimate(sums[0, :-1] + np.nan, sums[0, :-1] + np.nan, top, 0.0)
    (mass, squares, _), (first, cross, second) = sums[:, -1], sums[:, :-1]
    shares = (first / mass).clip(max=1)
    spread = (second - 2 * shares * cross + shares**2 * squares).clip(min=0)
    effective = mass**2 / squares
    # A state that no sample took may still be possible, so every error has a term for what one
    # more effective sample could change.
    stderr = np.sqrt(spread / mass**2 + (ranges.widths() / effective) ** 2)
    certain = np.repeat([_is_certain(seen, node) for node in nodes], lengths)
    shares, stderr = np.where(certain, shares.round(), shares), np.where(certain, 0, stderr)
    return Estimate(shares, stderr, top + math.log(mass / samples), effective)


def _is_certain(seen: LogLikelihoods, node: int) -> bool:
    """Whether the evidence allows the node just one state."""
    return np.isfinite(seen.get(node, ())).sum() == 1


def _moments(
    batch: SampleBatch, node: int, size: int, weights: np.ndarray, squares: np.ndarray
) -> np.ndarray:
    """One node's part of the sums in `estimate`."""
    if (beliefs := batch.beliefs.get(node)) is not None:
        return np.array([beliefs @ weights, beliefs @ squares, beliefs**2 @ squares])
    counts = [np.bincount(batch.states[node], terms, size) for terms in (weights, squares)]
    return np.array([*counts, counts[1]])


class _Ranges:
    """For each state, how far a further sample's probability of it could lie from the others'.

    That is 1 for a drawn node. For a summed one it is the range seen so far, once each unobserved
    cause has been drawn in all its states.
    """

    def __init__(self, proposal: _Proposal, nodes: Sequence[int]) -> None:
        self.nodes, self.sizes = nodes, proposal.model.variables.sizes
        causes = {node for step in proposal.summed for node in step.parents}
        hidden = [node for node in causes if not _is_certain(proposal.seen, node)]
        self.unmet = {node: np.ones(self.sizes[node], bool) for node in hidden}
        self.least: dict[int, np.ndarray] = {}
        self.most: dict[int, np.ndarray] = {}

    def add(self, batch: SampleBatch) -> None:
        for node, unmet in self.unmet.items():
            unmet[batch.states[node]] = False
        for node, beliefs in batch.beliefs.items():
            self.least[node] = np.minimum(self.least.get(node, 1), beliefs.min(axis=1))
            self.most[node] = np.maximum(self.most.get(node, 0), beliefs.max(axis=1))

    def widths(self) -> np.ndarray | float:
        if not self.most or any(unmet.any() for unmet in self.unmet.values()):
            return 1.0
        ones = [np.ones(self.sizes[node]) for node in self.nodes]
        pairs = zip(self.nodes, ones, strict=True)
        return np.concatenate([self.most.get(n, one) - self.least.get(n, 0) for n, one in pairs])
