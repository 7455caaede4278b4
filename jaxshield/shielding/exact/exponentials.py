"""1/x and 1/(1 - exp(-x)) as sums of decaying exponentials with positive weights.

Both come from 1/x = integral of exp(-t x) over t, by the trapezoid rule in ln t. Its relative
error is the same for every x, so each further term widens the range of x by a constant factor.
"""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

_STEP = 0.28
"""The spacing of the trapezoid rule, in ln t."""
_LARGEST_EXPONENT = 33.0
"""Terms with t x above this are dropped: exp(-t x) is then below the error of the rule."""
_FIRST_NODE = -3.3
"""The lowest node u of the rule for 1/x. Lower ones have negligible weights."""
_TAIL = 32.0
"""The rate from which on the series' whole-number rates are replaced by the trapezoid rule."""
_HEAD_RATES = (3.0, 4.0, 5.03, 6.26, 8.01, 10.47, 13.82, 18.28, 24.19)
"""The first guess at the rates below the tail: from whole numbers over to the tail's spacing."""
POWERS = 3
"""The series starts with the rates 0, 1, 2 and weights of 1, so that derivatives hold at q = 0."""


class Exponentials(NamedTuple):
    """The sum of weights * exp(-rates * x), good for x from `least` on."""

    rates: np.ndarray
    weights: np.ndarray
    error: float
    """The largest ratio to the function over the least, minus 1."""

    @property
    def least(self) -> float:
        """The smallest x for which the sum meets its `error`."""
        return _LARGEST_EXPONENT / self.rates[-1]


def reciprocal_terms(least: float) -> int:
    """The terms that `reciprocal` needs to reach down to `least`."""
    return math.ceil((math.log(_LARGEST_EXPONENT / least) - _FIRST_NODE) / _STEP) + 2


@lru_cache(maxsize=64)
def reciprocal(terms: int) -> Exponentials:
    """1/x as a sum of so many terms, for x up to 1."""
    # The substitution t = exp(u - exp(-u)) leaves few rates below 1, where few are needed.
    nodes = _FIRST_NODE + _STEP * np.arange(terms)
    rates = np.exp(nodes - np.exp(-nodes))
    return _checked(rates, _STEP * rates * (1 + np.exp(-nodes)), 1.0, lambda x: x)


def series_terms(least: float) -> int:
    """The terms that `series` needs to reach down to `least`."""
    return (
        len(_head()[0]) + max(math.ceil(math.log(_LARGEST_EXPONENT / least / _TAIL) / _STEP), 1) + 1
    )


@lru_cache(maxsize=64)
def series(terms: int) -> Exponentials:
    """1 / (1 - exp(-x)), which is the sum of exp(-t x) over t = 0, 1, 2, ..."""
    rates, weights = _head()
    tail = _tail(terms - len(rates))
    return _checked(
        np.r_[rates, tail], np.r_[weights, _STEP * tail], 2 * _LARGEST_EXPONENT, _one_minus_exp
    )


def _one_minus_exp(x: np.ndarray) -> np.ndarray:
    return -np.expm1(-x)


def _tail(terms: int) -> np.ndarray:
    """The rates of the series from `_TAIL` on: a geometric sequence."""
    return _TAIL * np.exp(_STEP * np.arange(terms))


@cache
def _head() -> tuple[np.ndarray, np.ndarray]:
    """The rates and weights below the tail, fitted by Gauss-Newton to the rest of the series."""
    x, tail = np.geomspace(1e-2 / _TAIL, _LARGEST_EXPONENT, 150), _tail(50)
    scale = _one_minus_exp(x)
    wanted = np.exp(-POWERS * x) - scale * (np.exp(-np.outer(x, tail)) @ (_STEP * tail))
    rates = np.array(_HEAD_RATES)
    for _ in range(8):
        basis = np.exp(-np.outer(x, rates)) * scale[:, None]
        slopes = -x[:, None] * basis * np.linalg.lstsq(basis, wanted, rcond=None)[0]
        solution = np.linalg.lstsq(np.hstack([basis, slopes]), wanted, rcond=None)[0]
        rates += solution[len(rates) :]
    weights = np.linalg.lstsq(np.exp(-np.outer(x, rates)) * scale[:, None], wanted, rcond=None)[0]
    return np.r_[np.arange(POWERS), rates], np.r_[np.ones(POWERS), weights]


def _checked(
    rates: np.ndarray, weights: np.ndarray, most: float, inverse: Callable[[np.ndarray], np.ndarray]
) -> Exponentials:
    """The sum with its measured error. That is smooth in ln x, so 16 points a term find it.

    Args:
        most: the largest x to check.
        inverse: 1 over the function that the sum stands for.
    """
    x = np.geomspace(_LARGEST_EXPONENT / rates[-1], most, 16 * len(rates))
    sums = [np.exp(-np.outer(part, rates)) @ weights for part in np.array_split(x, 16)]
    ratio = np.concatenate(sums) * inverse(x)
    return Exponentials(rates, weights, float(ratio.max() / ratio.min() - 1))
