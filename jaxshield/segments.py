"""Arrays of different lengths that are kept end to end in one vector."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from jaxshield.tracing import SameArray

Lengths: TypeAlias = np.ndarray | Sequence[int]


def starts_of(lengths: Lengths) -> np.ndarray:
    """Where each segment starts: lengths 2, 3, 1 give 0, 2, 5."""
    lengths = np.asarray(lengths, np.intp)
    return lengths.cumsum() - lengths


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` of each segment, end to end."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def split(vector: SameArray, lengths: Lengths) -> list[SameArray]:
    """The segments, along the first axis."""
    return [vector[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]


def chunk_slices(count: int, length: int) -> list[slice]:
    """Slices that cut `count` items into chunks of `length`. The last chunk may be shorter."""
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
