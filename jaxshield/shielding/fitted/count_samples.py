"""Sampled states of the shield nodes of a single count, for the quick fit in `mixture`."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.runtime.programs import run
from jaxshield.engine.types import Factor, Scope
from jaxshield.errors import TooLarge
from jaxshield.segments import split, starts_of
from jaxshield.shielding.fitted.draws import from_prior, possible
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.blocks import by_block, split_count, with_parents_fixed
from jaxshield.shielding.groups.problem import Problem, all_states
from jaxshield.shielding.groups.rules import Tally
from jaxshield.tracing import Array, concrete

MOST_ENUMERATED = 2**12
"""Up to this many shield states, a draw is all of them."""
_TAIL_SHARE = 0.25
"""The share of a draw that is pushed towards a low or a high count."""
_FAR_SHARE = 0.05
"""The share of a draw, within that one, that is pushed without limit."""


class CountSamples(NamedTuple):
    """Shield states where f is above 0. The rows of the effect nodes' tables are stacked."""

    on: np.ndarray
    """(rows,): the probability that the row's node is on."""
    rows: np.ndarray
    """(samples, effect nodes): the row that each node reads."""
    log_f: np.ndarray
    """(samples,)."""
    from_prior: np.ndarray | None
    """(samples,): False for those pushed into a tail. None if these are all the states."""
    far: np.ndarray
    """(samples,): True for those pushed past the reach that was asked for."""

    def summed(self, by_row: np.ndarray) -> np.ndarray:
        """Sums of (rows, columns) over the rows that each sample reads: (samples, columns)."""
        from scipy.sparse import csr_array

        rows = self.rows
        starts, shape = np.arange(len(rows) + 1) * rows.shape[1], (len(rows), len(self.on))
        return csr_array((np.ones(rows.size), rows.ravel(), starts), shape) @ by_row


class CountSampler:
    """Draws the shield states of a group whose rule is a count.

    Attributes:
        tally: the count.
        scopes: for each counted node, the shield nodes that it depends on.
    """

    def __init__(self, problem: Problem, base: Base, seed: int) -> None:
        self.problem, self._base, self._rng = problem, base, np.random.default_rng(seed)
        assert problem.tally is not None
        self.tally = problem.tally.shortest()
        self._chances = _chances_on(problem, self.tally)
        self.scopes: list[Scope] = [chance.scope for chance in self._chances]
        self._on = np.concatenate([concrete(chance.table).ravel() for chance in self._chances])
        self._heights = [chance.table.size for chance in self._chances]

    def split(self, stacked: np.ndarray) -> list[np.ndarray]:
        """Stacked rows as a table for each counted node: (*its scope's sizes, columns)."""
        parts = zip(split(stacked, self._heights), self._chances, strict=True)
        return [part.reshape(*chance.table.shape, -1) for part, chance in parts]

    def draw(self, reach: float) -> CountSamples:
        """New states from the prior and its tails, or all states if they are few.

        Args:
            reach: how far the expected count is pushed from its mean, in standard deviations under
                the prior. With infinity, some states have every node at an extreme. With any other
                reach, a few states marked `far` are pushed without limit too.
        """
        problem, typical = self.problem, None
        if problem.volume <= MOST_ENUMERATED:
            states, log_f = all_states(problem.shape), problem.log_f.ravel()
            far = np.zeros(len(states), bool)
        else:
            # The more nodes, the better f is described by a few sums, and the fewer samples do.
            length = int(np.clip(2**20 // len(self.scopes), 512, 2048))
            states = from_prior(self._base, problem.shield_nodes, length, self._rng)
            typical = np.arange(len(states)) >= _TAIL_SHARE * len(states)
            far = np.arange(len(states)) < _FAR_SHARE * len(states) * (reach < np.inf)
            states[~typical] = self._pushed(states, np.where(far, np.inf, reach)[~typical])
            log_f = self._log_f(states)
        kept = possible(problem, concrete(log_f))
        typical = None if typical is None else typical[kept]
        rows = self._rows(states[kept])
        return CountSamples(self._on, rows, concrete(log_f)[kept], typical, far[kept])

    def _log_f(self, states: np.ndarray) -> np.ndarray:
        """ln f at each state. Counting independent nodes one by one far outruns the engine."""
        problem, tally = self.problem, self.tally
        if not problem.independent or self._on.max() > 1 - 1e-6:
            return concrete(problem.log_f_at(states))
        logs = run(_log_counts, self._on, self._rows(states).T, np.eye(tally.cap + 1)[0])
        log_f = np.logaddexp.reduce(logs[tally.low : tally.high + 1])
        if (tiny := log_f < -400).any():
            log_f[tiny] = problem.log_f_at(states[tiny])
        return log_f

    def _rows(self, states: np.ndarray) -> np.ndarray:
        """The stacked row that each counted node reads at each state, (states, nodes)."""
        rows = np.empty((len(self.scopes), len(states)), np.int32)
        for node, (scope, table, _) in enumerate(self._chances):
            rows[node] = np.ravel_multi_index(tuple(states.T[list(scope)]), table.shape)
        return rows.T + starts_of(self._heights).astype(np.int32)

    def _pushed(self, states: np.ndarray, reaches: np.ndarray) -> np.ndarray:
        """The first states, with some nodes set to what makes the count lowest, or highest.

        Args:
            reaches: the most standard deviations to push by, for each state that is returned.
        """
        effects = _effects(self.problem.shape, self._chances)
        ends = np.array([[effect.argmin(), effect.argmax()] for effect in effects]).T
        counts = self._on[self._rows(states)].sum(axis=1)
        distances = np.abs(self._on[self._rows(ends)].sum(axis=1) - counts.mean())
        # A cause too rare to be drawn still has to be covered, so it counts as a deviation.
        deviation = max(counts.std(), *[np.ptp(effect) / 2 for effect in effects], 1e-300)
        sides = np.arange(length := len(reaches)) % 2
        most = 1 / np.maximum(distances[sides] / deviation / reaches, 1)
        shares = np.minimum(self._rng.uniform(0, 1.03, length), 1) * most
        moved = self._rng.random((length, len(effects))) < shares[:, None]
        return np.where(moved, ends[sides], states[:length])


def _chances_on(problem: Problem, tally: Tally) -> list[Factor]:
    """P(on | shield nodes) for each block of the group's count, over the nodes it depends on.

    A counted parent is taken to be off. These only shape the fit: f comes from the true tables.
    """
    off = {node: mask.argmin() for node, mask in zip(tally.scope, tally.masks, strict=True)}
    tables = tuple([with_parents_fixed(factor, off) for factor in problem.tables])
    batches = split_count(replace(problem, tables=tables), tally)
    if batches is None:
        raise TooLarge(
            f"A node of {problem} depends on too many shield nodes for the table of a fitted "
            "shield. Observe the shield nodes in each query, or give that node fewer causes."
        )
    on = [np.minimum(chances[..., 1] + chances[..., 2], 1) for _, chances in batches]
    return [Factor(scope, np.asarray(table)) for scope, table in by_block(batches, on)]


def _log_counts(on: Array, rows: Array, empty: Array) -> Array:
    """The Poisson binomial distribution: ln P(count) of independent events, (counts, samples).

    Probabilities near underflow give -inf.

    Args:
        on: the events' possible chances.
        rows: (events, samples), positions in `on`.
        empty: the distribution of a count of nothing. Its last entry stands for all above it.
    """

    def add(counts: Array, row: Array) -> tuple[Array, None]:
        moved = counts[:-1] * on[row]
        return counts + (jnp.pad(moved, [(1, 0), (0, 0)]) - jnp.pad(moved, [(0, 1), (0, 0)])), None

    counts, _ = jax.lax.scan(add, jnp.tile(empty[:, None], rows.shape[1]), rows)
    return jnp.where(counts > 1e-200, jnp.log(jnp.maximum(counts, 1e-200)), -np.inf)


def _effects(shape: tuple[int, ...], chances: list[Factor]) -> list[np.ndarray]:
    """For each shield node and state, about how many of its children are on."""
    effects = [np.zeros(size) for size in shape]
    for scope, table, _ in chances:
        for axis, node in enumerate(scope):
            effects[node] += concrete(table).swapaxes(0, axis).reshape(shape[node], -1).mean(axis=1)
    return effects
