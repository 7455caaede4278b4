"""Weighted samples while they are being drawn, node by node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.inference.sampling.categorical import Categorical, TableDraw
from jaxshield.reductions import inverse_cdf, log_of, relative_weights

LogLikelihoods = Mapping[int, np.ndarray]
"""The evidence of one case: ln of a weight for each state of some nodes."""

_MOST_IN_A_BLOCK = 1 << 17
"""The most samples that are drawn together."""
_STATES_AT_ONCE = 1 << 27
"""The most entries, nodes times samples, of a block's array of states."""


@dataclass
class SampleBatch:
    """A block of weighted samples for one case, which steps fill in one after another.

    Attributes:
        states: (all nodes, samples).
        seen: the evidence.
        log_weights: ln of each sample's importance weight so far, (samples,).
        beliefs: for each node that is summed and not drawn, its marginal given each sample,
            (states, samples).
    """

    states: np.ndarray
    random: np.random.Generator
    options: Options
    seen: LogLikelihoods = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.log_weights = np.zeros(len(self))
        self.beliefs: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return self.states.shape[1]

    def draw_from(
        self, distributions: Categorical, rows: np.ndarray, log_likelihood: np.ndarray | None
    ) -> np.ndarray:
        """A state for each sample, in proportion to its row of a table times a likelihood.

        The sum of that product over the states is multiplied into the sample's weight.
        """
        if log_likelihood is None:
            return distributions.draw(rows, self.random)
        possible = log_likelihood > -np.inf
        allowed = np.flatnonzero(possible) if possible.any() else np.zeros(1, int)
        logs = log_of(distributions.table.T[allowed]) + log_likelihood[allowed, None]
        shares, totals = _normalise(logs)
        self.log_weights += totals.take(rows)
        return (
            allowed if len(allowed) == 1 else allowed[Categorical(shares.T).draw(rows, self.random)]
        )

    def draw_node(self, node: int, logs: np.ndarray) -> None:
        """Fill in a node, in proportion to weights that differ for each sample, times its evidence.

        `logs` is ln of the weights, (samples, states). Their sum over the states is multiplied into
        the sample's weight.
        """
        by_state = np.ascontiguousarray(logs.T)
        if node in self.seen:
            by_state += self.seen[node][:, None]
        shares, totals = _normalise(by_state)
        self.states[node] = inverse_cdf(shares, self.random.random(len(self)))
        self.log_weights += totals


class SamplingStep(Protocol):
    """One step of ancestral sampling: a node, or some nodes that are drawn together."""

    @property
    def nodes(self) -> tuple[int, ...]: ...

    @property
    def parents(self) -> tuple[int, ...]: ...

    def draw(self, batch: SampleBatch) -> None:
        """Fill in the nodes given their parents and their own evidence, and weigh that evidence."""

    def table_draws(self) -> list[TableDraw] | None:
        """The step without evidence, as data for compiled code. None if it cannot be put so."""


def _normalise(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns of log weights as distributions, uniform where all are 0, and ln of their sums."""
    weights, (top,) = relative_weights(logs, axis=0)
    weights[:, top == -np.inf] = 1
    totals = weights.sum(axis=0)
    return weights / totals, np.log(totals) + top


def sample_blocks(count: int, nodes: int) -> list[slice]:
    """`count` samples in even blocks, long enough to dwarf a call to NumPy, that stay in cache."""
    blocks = -(-count // min(_MOST_IN_A_BLOCK, _STATES_AT_ONCE // (nodes + 1) + 1))
    return [slice(count * i // blocks, count * (i + 1) // blocks) for i in range(blocks)]


def generator(*seed: int) -> np.random.Generator:
    """NumPy's fastest generator."""
    return np.random.Generator(np.random.SFC64(list(seed)))
