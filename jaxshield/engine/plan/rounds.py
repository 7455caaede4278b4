"""The easy contractions of a large network, found many at a time: rake and compress.

Each round pairs off tensors whose product is no larger than the larger of them, so that a network
without loops is gone after a number of rounds that grows with the logarithm of its size. No such
step raises the treewidth of what is left. Narrow loops need steps that might: those are tried last,
and kept only if they leave nothing.

Scopes are the columns of a matrix. Each is sorted, and filled up with a variable of one state:
the *filler*, which has the number after the last.
"""

from typing import NamedTuple

import numpy as np

from jaxshield.engine.plan.tree import NOTHING

MOST_TERMS = 2048
"""A step with more multiply-adds runs no faster in a stack than alone."""

_LOW_HALF = 2**32 - 1
"""A mask. A sort key has what is compared in its high half, and a place in its low half."""
_FEWEST_STEPS = 16
"""The fixed time of a round, in single steps. A round with fewer steps is not worth having."""
_LEAST_SHARE = 1 / 200
"""Its further time, in single steps for each tensor that is left."""
_GOOD_SHARE = 1 / 8
"""A round with steps for this share of the tensors needs no steps that cost extra."""
_MANY_LEFT = 1000
"""Fewer remaining tensors than this do not repay trying to contract their loops."""


class Round(NamedTuple):
    """Independent contractions, side by side along the last axis of each array.

    Attributes:
        left, right: the operands, (steps,).
        maximise: whether each step takes a maximum and not a sum, (steps,).
        variables: those of both operands, (axes, steps).
        in_left, in_right, dropped: for each of those variables, which operands have it, and whether
            the step eliminates it.
    """

    left: np.ndarray
    right: np.ndarray
    maximise: np.ndarray
    variables: np.ndarray
    in_left: np.ndarray
    in_right: np.ndarray
    dropped: np.ndarray

    def take(self, chosen: np.ndarray) -> "Round":
        return Round(*[array.take(chosen, -1) for array in self])


class Rounds:
    """The rounds for some tensors. Results take the next free numbers, in the order of the steps.

    Args:
        numbers: of the tensors that may take part, which have these `scopes`.
        count: the first free number.
        sizes: of the variables. As in the next two, the last entry is the filler's.
        held: how many of the tensors that take no part hold each variable.
        maximised: whether each is maximised over, once all others in its tensor are summed.
        most_extra: the multiply-adds that a step may have if it serves only to save rounds.

    Attributes:
        numbers, scopes: the tensors that are left.
        shallow: whether any step serves only to save rounds.
    """

    def __init__(
        self,
        numbers: np.ndarray,
        scopes: np.ndarray,
        count: int,
        sizes: np.ndarray,
        held: np.ndarray,
        maximised: np.ndarray,
        most_extra: float,
    ) -> None:
        self.numbers, self.scopes, self.shallow = numbers, scopes, False
        self.steps: list[Round] = []
        self._sizes, self._held, self._maximised = sizes, held, maximised
        self._filler, self._most_extra = len(sizes) - 1, min(most_extra, MOST_TERMS)
        self._random = np.random.default_rng(0)
        self._hashes = self._random.integers(2**31, size=len(sizes), dtype=np.int32)
        self._count = count
        self._run(loops=False)
        if len(self.numbers) >= _MANY_LEFT:
            safe = self.numbers, self.scopes, self.shallow, self.steps.copy()
            self._run(loops=True)
            if len(self.numbers):
                self.numbers, self.scopes, self.shallow, self.steps = safe

    def _run(self, loops: bool) -> None:
        """Add rounds until one has too few steps to repay it. `loops` allows larger results."""
        while len(self.numbers):
            self.scopes = _trimmed(self.scopes, self._filler)
            (steps, extra), fewest = self._choose(loops), _LEAST_SHARE * len(self.numbers)
            if len(steps.left) < (4 * fewest if loops else _FEWEST_STEPS + fewest):
                return
            self._apply(steps)
            self.shallow |= extra

    def _choose(self, loops: bool) -> tuple[Round, bool]:
        """The next round, and whether any of its steps serves only to save rounds.

        Its operands are given by their places among `scopes`.
        """
        scopes, size_of, count = self.scopes, self._sizes.take, len(self.numbers)
        holders = np.bincount(scopes.ravel(), minlength=len(self._held)) + self._held
        holders[self._filler] = 0
        volumes = np.append(size_of(scopes).prod(axis=0), 1)  # NOTHING picks the last.
        pairs = self._candidates(holders, volumes[:-1])
        if loops:
            pairs = np.hstack([pairs, self._neighbours(volumes)])
        steps = self._join(holders, *pairs)
        sizes, drops = size_of(steps.variables), steps.dropped.any(axis=0)
        costs, larger = sizes.prod(axis=0, dtype=float), volumes[steps.left]
        # These are steps that eliminating variables one by one, leaves first, would take too.
        free = (costs == larger) & (drops | (volumes[steps.right] == larger))
        taken = np.zeros(count + 1, bool)
        chosen = self._match(steps, free & (steps.right == NOTHING), taken)
        chosen = np.append(chosen, self._match(steps, free, taken))
        if (cheap := len(chosen)) < (enough := _GOOD_SHARE * count):
            kept = (sizes > 1) & ~steps.dropped
            made = np.where(kept, sizes, 1).prod(axis=0, dtype=float)
            allowed = (steps.right != NOTHING) & (costs <= self._most_extra)
            small = allowed & (made <= larger) & (kept.sum(axis=0) <= steps.in_left.sum(axis=0))
            chosen = np.append(chosen, self._match(steps, small, taken))
            for volume in np.unique(made[allowed]) if loops else ():  # The smallest results first.
                if len(chosen) >= enough:
                    break
                chosen = np.append(chosen, self._match(steps, allowed & (made == volume), taken))
        return steps.take(np.sort(chosen)), len(chosen) > cheap

    def _neighbours(self, volumes: np.ndarray) -> np.ndarray:
        """Pairs that share a variable: each holder of one, in random order, with the next."""
        order = self._random.permutation(len(self.numbers))
        keys = self.scopes.take(order, 1).astype(np.int64) << 32 | np.arange(len(order))
        pairs = order[_runs(np.sort(keys[keys >> 32 != self._filler]))]
        return np.where(volumes[pairs[0]] < volumes[pairs[1]], pairs[::-1], pairs)

    def _candidates(self, holders: np.ndarray, volumes: np.ndarray) -> np.ndarray:
        """Pairs that are likely to be cheap to contract, (2, pairs), with the larger of each first.

        They are a tensor with a variable that no other has, paired with NOTHING; tensors with equal
        scopes; and for each variable, the largest tensor that has it with the smallest.
        """
        scopes, places = self.scopes, np.arange(len(volumes))
        alone = np.flatnonzero((holders.take(scopes) == 1).any(axis=0))
        hashes = self._hashes.take(scopes).sum(axis=0, dtype=np.int64)
        alike = _runs(np.sort(hashes << 32 | places))
        alike = alike[:, volumes[alike[0]] == volumes[alike[1]]]
        keys = volumes << 32 | places
        most, least = np.zeros(len(holders), np.int64), np.full(len(holders), 2**62)
        for variables in scopes:
            np.maximum.at(most, variables, keys)
            np.minimum.at(least, variables, keys)
        shared = np.flatnonzero(least[:-1] < most[:-1])
        extremes = np.array([most[shared], least[shared]]) & _LOW_HALF
        return np.hstack([[alone, np.full(len(alone), NOTHING)], alike, extremes])

    def _join(self, holders: np.ndarray, left: np.ndarray, right: np.ndarray) -> Round:
        """The steps for some pairs, which drop variables by the rule of `Tree`."""
        filler, scopes = self._filler, self.scopes
        a, b = scopes.take(left, 1), np.where(right == NOTHING, filler, scopes.take(right, 1))
        same = a[:, None] == b
        b = np.where(same.any(axis=0), filler, b)
        variables, never = np.vstack([a, b]), np.zeros(a.shape, bool)
        in_left = np.vstack([a != filler, never])
        in_right = np.vstack([same.any(axis=1) & (a != filler), b != filler])
        last, real = self._maximised.take(variables), in_left | in_right
        maximise = np.logical_and.reduce(last | ~real)
        unshared = holders.take(variables) == 1 + (in_left & in_right).view(np.int8)
        dropped = unshared & (maximise | ~last)
        return Round(left, right, maximise, variables, in_left, in_right, dropped)

    def _match(self, steps: Round, allowed: np.ndarray, taken: np.ndarray) -> np.ndarray:
        """A random maximal set of `allowed` steps that share no operand. Marks those as `taken`."""
        pending, chosen = self._random.permutation(np.flatnonzero(allowed)), [np.zeros(0, int)]
        while len(pending := pending[~(taken[steps.left[pending]] | taken[steps.right[pending]])]):
            left, right, turns = steps.left[pending], steps.right[pending], np.arange(len(pending))
            first = np.full(len(taken), len(pending))
            np.minimum.at(first, left, turns)
            np.minimum.at(first, right, turns)
            wins = (first[left] == turns) & ((first[right] == turns) | (right == NOTHING))
            taken[left[wins]] = taken[right[wins]] = True
            taken[NOTHING] = False
            chosen.append(pending[wins])
        return np.concatenate(chosen)

    def _apply(self, steps: Round) -> None:
        """Record a round, and put its results in the place of its operands. Scalars drop out."""
        filler, numbers = self._filler, np.append(self.numbers, NOTHING)
        results = np.sort(np.where(steps.dropped, filler, steps.variables), axis=0)
        results = _trimmed(results, filler)
        unused, going_on = np.ones(len(numbers), bool), np.flatnonzero(results[0] != filler)
        unused[steps.left] = unused[steps.right] = unused[NOTHING] = False
        self.numbers = np.concatenate([numbers[unused], self._count + going_on])
        old, new = self.scopes.compress(unused[:-1], 1), results[:, going_on]
        self.scopes = np.full((max(len(old), len(new)), len(self.numbers)), filler, np.int32)
        self.scopes[: len(old), : old.shape[1]], self.scopes[: len(new), old.shape[1] :] = old, new
        self._count += len(steps.left)
        self.steps.append(steps._replace(left=numbers[steps.left], right=numbers[steps.right]))


def _trimmed(scopes: np.ndarray, filler: int) -> np.ndarray:
    """Scopes without the last rows that hold only fillers. One row stays."""
    return scopes[: 1 + (scopes[1:] != filler).any(axis=1).sum()]


def _runs(keys: np.ndarray) -> np.ndarray:
    """The low halves of sorted keys that are neighbours and have equal high halves, (2, pairs)."""
    equal = np.flatnonzero(keys[1:] >> 32 == keys[:-1] >> 32)
    return np.array([keys[equal], keys[equal + 1]]) & _LOW_HALF
