"""Small numerical routines that several packages need."""

from typing import cast

import numpy as np

from jaxshield.tracing import Array, SameArray, namespace

_LONG_ROW = 4096
"""Entries in a row at which NumPy's overhead for each row no longer matters."""


def by_column(ufunc: np.ufunc, table: np.ndarray) -> np.ndarray:
    """`ufunc.reduce(table)` for a table (rows, columns), faster where the columns are few.

    NumPy starts an inner loop for each row. So several rows are first joined into one long row.
    """
    rows, columns = table.shape
    joined = _LONG_ROW // max(columns, 1)
    if not (table.flags.c_contiguous and 1 < joined < rows / 4):
        return ufunc.reduce(table)
    whole = rows - rows % joined
    part = ufunc.reduce(table[:whole].reshape(-1, joined * columns)).reshape(joined, columns)
    return ufunc.reduce(np.vstack([part, table[whole:]]))


def log_of(values: SameArray) -> SameArray:
    """ln, with -inf at 0: no warning, and no NaN in a gradient. NaN stays NaN."""
    xp = namespace(values)
    return xp.where(values == 0, -np.inf, xp.log(xp.where(values == 0, 1, values)))


def relative_weights(logs: SameArray, axis: int | None = None) -> tuple[SameArray, SameArray]:
    """Weights from their logarithms without overflow: `exp(logs - top)`, and `top`.

    `top` is the largest logarithm along `axis`, which it keeps with length 1. Where all the
    logarithms are -inf, `top` is -inf and the weights are 0.
    """
    xp = namespace(logs)
    top = xp.max(logs, axis=axis, keepdims=True)
    return xp.exp(logs - xp.where(top == -np.inf, 0, top)), top


def inverse_cdf(weights: SameArray, uniforms: Array) -> SameArray:
    """Draw a state from each column of weights, by inverting its cumulative distribution.

    A state of weight 0 is never drawn, unless all of a column's are 0: that column gives state 0.

    Args:
        weights: (states, draws), or (states, 1) for all draws. They need not sum to 1.
        uniforms: (draws,), random numbers in [0, 1).
    """
    cumulative = weights.cumsum(axis=0)
    return cast(SameArray, (cumulative[:-1] < cumulative[-1] * (1 - uniforms)).sum(axis=0))
