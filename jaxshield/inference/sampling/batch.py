"""Weighted samples while they are being drawn, node by node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.errors import OptionError
from jaxshield.inference.sampling.dice import Dice, Throw
from jaxshield.reductions import inverse_cdf, relative_weights
from jaxshield.shielding.groups.gadget import log_of

Likelihoods = Mapping[int, np.ndarray]
"""The evidence of one case: ln of a weight for each state of some nodes."""

_BLOCK = 1 << 17
_STATES_AT_ONCE = 1 << 27


@dataclass
class Batch:
    """Samples for one case."""

    states: np.ndarray
    """(all nodes, samples)."""
    random: np.random.Generator
    options: Options
    seen: Likelihoods = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.log_weights = np.zeros(len(self))
        self.beliefs: dict[int, np.ndarray] = {}
        """For nodes that are summed and not drawn, their marginals, (states, samples)."""

    def __len__(self) -> int:
        return self.states.shape[1]

    def throw(self, dice: Dice, rows: np.ndarray, log_likelihood: np.ndarray | None) -> np.ndarray:
        """States from these rows of a table times a likelihood, whose sum goes into the weights."""
        if log_likelihood is None:
            return dice.throw(rows, self.random)
        possible = log_likelihood > -np.inf
        allowed = np.flatnonzero(possible) if possible.any() else np.zeros(1, int)
        logs = log_of(dice.table.T[allowed]) + log_likelihood[allowed, None]
        shares, totals = _normalise(logs)
        self.log_weights += totals.take(rows)
        return allowed if len(allowed) == 1 else allowed[Dice(shares.T).throw(rows, self.random)]

    def choose(self, node: int, logs: np.ndarray) -> None:
        """The same for one node, from log weights of each sample's own, (samples, states)."""
        by_state = np.ascontiguousarray(logs.T)
        if node in self.seen:
            by_state += self.seen[node][:, None]
        shares, totals = _normalise(by_state)
        self.states[node] = inverse_cdf(shares, self.random.random(len(self)))
        self.log_weights += totals


class Step(Protocol):
    """Some nodes that are drawn together."""

    @property
    def nodes(self) -> tuple[int, ...]: ...

    @property
    def parents(self) -> tuple[int, ...]: ...

    def draw(self, batch: Batch) -> None:
        """Fill in the nodes given their parents and their own evidence, and weigh that evidence."""

    def throws(self) -> list[Throw] | None:
        """The same without evidence, as draws from tables. None if it takes more than those."""


def _normalise(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Columns of log weights as distributions, uniform where all are 0, and ln of their sums."""
    weights, (top,) = relative_weights(logs, axis=0)
    weights[:, top == -np.inf] = 1
    totals = weights.sum(axis=0)
    return weights / totals, np.log(totals) + top


def check_count(option: str, value: Any, least: int = 0) -> int:
    """A number of samples or a seed, as an integer. 1e6 is taken as one."""
    whole = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or value < least:
        raise OptionError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def blocks_of(count: int, nodes: int) -> list[slice]:
    """Runs of samples that are long enough to dwarf a call to NumPy, and stay in cache."""
    blocks = -(-count // min(_BLOCK, _STATES_AT_ONCE // (nodes + 1) + 1))
    return [slice(count * i // blocks, count * (i + 1) // blocks) for i in range(blocks)]


def generator(*seed: int) -> np.random.Generator:
    """NumPy's fastest generator."""
    return np.random.Generator(np.random.SFC64(list(seed)))
