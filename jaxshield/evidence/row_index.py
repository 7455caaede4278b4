"""The index of a pandas frame, on its way from the evidence to a result."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


class RowIndex:
    """A pandas index, or None, in a form that can be a static part of a pytree.

    pandas' default index 0, 1, ... compares equal to None, so that most results have the same tree
    structure.
    """

    __slots__ = ("index",)

    def __init__(self, index: "pd.Index | None" = None) -> None:
        self.index = index

    def of(self, rows: int) -> "pd.Index | None":
        """The index, or None if `jax.tree.map` has changed the number of `rows` since."""
        return self.index if self.index is not None and len(self.index) == rows else None

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RowIndex):
            return False
        if self.index is None or other.index is None:
            return _is_default(self.index) and _is_default(other.index)
        return self.index.identical(other.index)


NO_INDEX = RowIndex()


def _is_default(index: "pd.Index | None") -> bool:
    """Whether an index is None, or just counts the rows from 0."""
    if index is None:
        return True
    unnamed = index.nlevels == 1 and index.name is None and index.dtype.kind == "i"
    return unnamed and np.array_equal(index, np.arange(len(index)))
