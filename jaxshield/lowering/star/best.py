"""The most probable state of some variables of a star, its counted ones among them.

Each arm has a few *choices*, the joint states of its asked variables. A choice has a mass for each
state of the hubs, and the best choices maximise the sum over those states of the product of the
masses. This is a branch and bound over the arms in turn. Its bound lets each state of the hubs make
the remaining choices for itself, which is tight because one arm hardly depends on that state.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxshield.engine.runtime.chunks import distinct_rows
from jaxshield.engine.types import Rows
from jaxshield.lowering.star.arms import ArmEvidence, Star
from jaxshield.reductions import log_of
from jaxshield.shielding.groups.gadget import largest
from jaxshield.shielding.groups.problem import all_states
from jaxshield.shielding.groups.refusal import no_exact_shield

_ROUNDING = 1e-11
"""Log masses closer than this count as equal."""
_MOST_ENTRIES = 2**20
"""The most masses of partial solutions that the search holds at one arm."""
_MOST_IN_ALL = 2**28
"""The most that it computes over all arms. Past either limit, the query is refused."""
_FAILED = 2
"""The running count is 0, 1, or this once it has passed an upper limit of one."""


class _ArmChoices(NamedTuple):
    """The choices of one arm that the evidence leaves possible."""

    variables: np.ndarray
    """Its asked variables."""
    states: np.ndarray
    """(choices, variables)."""
    logs: np.ndarray
    """(choices, states of the hubs): the log masses, with the other variables summed out."""
    after: np.ndarray
    """(2, choices): the count after a choice, if it was 0 or 1 before."""


def best_of_star(star: Star, case: Rows, asked: Collection[int], codes: np.ndarray) -> float:
    """ln of the mass of the best state of the `asked` variables, for one row.

    That state is written into `codes`, which is indexed by variable.
    """
    arms, log_scale = _arms(star, case, asked)
    # For each arm and each count before it, the most that it and the later arms can give.
    bounds = np.full((len(arms) + 1, _FAILED + 1, math.prod(star.sizes)), -np.inf)
    bounds[-1, star.low : _FAILED] = 0
    for number in reversed(range(len(arms))):
        arm = arms[number]
        by_choice = bounds[number + 1, arm.after] + arm.logs
        bounds[number, :_FAILED] = by_choice.max(axis=1, initial=-np.inf)
    if (greedy := _search(arms, bounds, -np.inf, greedy=True)) is None:
        best = _search(arms, bounds, -np.inf)  # Zeros can lead the greedy search astray.
    else:
        best = _search(arms, bounds, greedy[0] + _ROUNDING) or greedy
    if best is None:
        return -np.inf
    for arm, choice in zip(arms, best[1], strict=True):
        codes[arm.variables] = arm.states[choice]
    return best[0] + log_scale


def _arms(star: Star, case: Rows, asked: Collection[int]) -> tuple[list[_ArmChoices], float]:
    """The possible choices of each arm, scaled to at most 1, and ln of the scales."""
    found, log_scale = list[_ArmChoices](), 0.0
    for arms in star.arms:
        _, agrees, patterns = ArmEvidence.of(arms, case)
        flags = np.isin(arms.variables, list(asked))
        for number, (variables, flag) in enumerate(zip(arms.variables, flags, strict=True)):
            summed = tuple(np.flatnonzero(~flag))
            allowed, on = agrees[patterns[number, 0]], arms.on[number]
            joint = arms.joint(star.sizes, slice(number, number + 1))[0] * allowed[:, None]
            masses = joint.reshape(*arms.shape, -1).sum(axis=summed).reshape(-1, joint.shape[1])
            # A counted node that is not asked for is observed, so a choice has one count.
            on = (on * allowed).reshape(arms.shape).max(axis=summed).ravel().astype(int)
            possible = masses.any(axis=1)
            after = np.minimum(np.add.outer([0, 1], on[possible]), _FAILED if star.high else 1)
            log_scale += (top := float(largest(logs := log_of(masses))))
            states = all_states(np.compress(flag, arms.shape).tolist())[possible]
            found.append(_ArmChoices(variables[flag], states, logs[possible] - top, after))
    # Hubs that are asked for go first: until they are chosen, the bound sums over their states.
    found.sort(key=lambda arm: set(star.hubs).isdisjoint(arm.variables.tolist()))
    return found, log_scale


def _search(
    arms: list[_ArmChoices], bounds: np.ndarray, least: float, greedy: bool = False
) -> tuple[float, list[int]] | None:
    """The best log mass above `least` and its choice for each arm, or None if there is none.

    The search is breadth first, and drops a partial solution whose bound is at most `least`. With
    `greedy` it keeps only the one with the best bound.
    """
    logs, counts = np.zeros((1, bounds.shape[2])), np.zeros(1, int)
    trail, scores, work = list[np.ndarray](), np.zeros(1), 0
    for arm, bound in zip(arms, bounds[1:], strict=True):
        work += (entries := logs.size * len(arm.logs))
        if entries > _MOST_ENTRIES or work > _MOST_IN_ALL:
            raise no_exact_shield(
                "The nodes of a wide count have too many joint states that are nearly the best."
            )
        logs = (logs[:, None] + arm.logs).reshape(-1, logs.shape[1])
        counts = arm.after[counts].ravel()
        scores = np.logaddexp.reduce(logs + bound[counts], axis=1)
        if not len(kept := np.flatnonzero(scores > least)):
            return None
        if greedy:
            kept = scores.argmax(keepdims=True)
        elif len(kept) > 1:  # Arms that are alike give the same masses in many ways.
            keys = np.c_[counts[kept], (logs[kept] / _ROUNDING).round() + 0.0]
            kept = kept[distinct_rows(keys)[0]]
        logs, counts, scores = logs[kept], counts[kept], scores[kept]
        trail.append(kept)
    place, choices = int(scores.argmax()), []
    for arm, kept in zip(arms[::-1], trail[::-1], strict=True):
        place, choice = divmod(int(kept[place]), len(arm.logs))
        choices.append(choice)
    return float(scores.max()), choices[::-1]
