"""Drawing a state for each of many samples, from the row of a table that its parents pick."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxshield.evidence.columns import code_type
from jaxshield.tracing import Array

_BUCKETS = 256
"""The values of one random byte."""
_FEWEST_FOR_BUCKETS = 1024
"""The fewest draws that repay making the buckets."""
_MOST_ROWS = 1 << 16
"""The most rows of a table that gets buckets, which take a byte or more each."""


class Categorical:
    """A categorical distribution for each row of a table of probabilities, (rows, states).

    Random bits are the main cost of a draw, so many draws take one byte each, which picks one of a
    row's 256 buckets. A state of probability p owns floor(256 p) of them. A byte that falls in one
    of the few without an owner is followed by an inverse-CDF draw, at full precision, from the
    fractions that the floors left over. So the result is exact.
    """

    def __init__(self, table: np.ndarray) -> None:
        self.table = table

    @cached_property
    def cdf(self) -> np.ndarray:
        """The cumulative probabilities of each row, (rows, a power of 2)."""
        return _padded_cdf(self.table)

    @cached_property
    def _buckets(self) -> tuple[np.ndarray, np.ndarray]:
        """The state that owns each bucket, or -1, (rows * 256,), and the CDFs of the fractions."""
        rows, size = self.table.shape
        fractions, whole = np.modf(self.table * _BUCKETS)
        unowned = _BUCKETS - whole.sum(axis=1, keepdims=True)
        labels = np.tile(np.array([*range(size), -1], code_type([size])), rows)
        # A state of 1e-20 beside one of 1.0 is never drawn, as no float64 could pick it either.
        owners = labels.repeat(np.hstack([whole, unowned]).astype(np.intp).ravel())
        return owners, _padded_cdf(fractions)

    def draw(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """A state for each entry of `rows`, drawn from that row of the table."""
        count, height = len(rows), len(self.table)
        if count < max(_FEWEST_FOR_BUCKETS, height) or height > _MOST_ROWS:
            return _invert_cdf(self.cdf, rows, random)
        owners, fractions = self._buckets
        places = random.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]
        if height > 1:
            places = np.multiply(rows, _BUCKETS, dtype=np.min_scalar_type(len(owners) - 1)) + places
        states = owners.take(places, mode="wrap")
        if len(unowned := (states < 0).nonzero()[0]):
            states[unowned] = _invert_cdf(fractions, rows[unowned], random)
        return states


class TableDraw(NamedTuple):
    """One draw of a node, as data for compiled code: from the row that its `parents` pick.

    Attributes:
        distributions: the table. Draws that share this object share their random number, which is
            how the members of a group take their states from one joint draw.
        outcomes: the node's state for each column of the table. By default it is the column's
            number.
        highest: the column counts only if it is higher than what the node holds already, as for one
            cause of a noisy-max.
    """

    node: int
    parents: tuple[int, ...]
    distributions: Categorical
    outcomes: np.ndarray | None = None
    highest: bool = False


def parent_strides(
    parent_lists: Sequence[Sequence[int]], sizes: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Each table's parents and their strides, both (tables, most parents), padded with zeros.

    A sample's row of a table is the sum of its parents' states times their strides.
    """
    parents, strides = np.zeros((2, len(parent_lists), max(map(len, parent_lists))), np.int32)
    for place, listed in enumerate(parent_lists):
        parents[place, : len(listed)] = listed
        strides[place, : len(listed)] = np.cumprod([1, *[sizes[v] for v in listed[::-1]]])[-2::-1]
    return parents, strides


def row_numbers(states: np.ndarray, parents: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """The row of a table that each sample's `parents` choose. `states` is (nodes, samples)."""
    unsigned, volume = states.view(f"u{states.itemsize}"), 1
    rows = np.zeros(states.shape[1], np.uint8)
    for parent in parents:
        first, volume = volume == 1, volume * sizes[parent]
        kind = np.min_scalar_type(volume)
        codes = unsigned[parent].astype(kind, copy=False)
        rows = codes if first else np.multiply(rows, sizes[parent], dtype=kind) + codes
    return rows


def _padded_cdf(weights: np.ndarray) -> np.ndarray:
    """Each row's cumulative sums over its total, padded with ones to a power of 2."""
    rows, size = weights.shape
    sums, cdf = weights.cumsum(axis=1), np.ones((rows, 1 << (size - 1).bit_length()))
    np.divide(sums, sums[:, -1:], out=cdf[:, :size], where=sums[:, -1:] > 0)
    return cdf


def _invert_cdf(cdf: np.ndarray, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """An inverse-CDF draw for each entry of `rows`, from that row of a padded `cdf`."""
    width, uniforms = cdf.shape[1], random.random(len(rows))
    places = np.multiply(rows, width, dtype=np.intp)
    return search_cdf(cdf.ravel(), places, width, width.bit_length() - 1, uniforms) & (width - 1)


def search_cdf(
    cdfs: Array, places: Array, width: Array | int, halvings: int, uniforms: Array
) -> Array:
    """For each uniform number, the place in `cdfs` of the first entry of its CDF above it.

    This is a binary search without branches, on NumPy or traced. It suits CDFs that many samples
    share. Where each sample has weights of its own, making its CDF already costs a pass over all
    states, so `SampleBatch.draw_node` just counts the entries below the number.

    Args:
        cdfs: padded CDFs of `width` entries, a power of 2, end to end.
        places: where each sample's CDF starts. A NumPy array is overwritten.
        halvings: log2 of `width`. If that is traced, more do no harm.
    """
    for _ in range(halvings):
        width = width >> 1
        if isinstance(width, int):  # A view spares NumPy a pass.
            places += width * (cdfs[width - 1 :].take(places) <= uniforms)
        else:
            places += width * (cdfs[places + (width - 1)] <= uniforms)
    return places
