"""How the errors of several shields add up, and how a tolerance is shared among them."""

import math
from collections.abc import Sequence

import numpy as np

from jaxshield.shielding.groups.gadget import LOG_RANGE


def share(tolerance: float, parts: int) -> float:
    """The error that each of `parts` shields may have, if together they must meet `tolerance`."""
    return math.expm1(math.log1p(tolerance) / max(parts, 1))


def compound(errors: Sequence[float | np.ndarray]) -> np.ndarray:
    """The error of a product of shields: the product of (1 + error), less 1.

    Each of `errors` is a number, or an array with an entry for each problem.
    """
    growth = sum(map(np.log1p, errors))
    return np.where(growth > LOG_RANGE, np.inf, np.expm1(np.minimum(growth, LOG_RANGE)))
