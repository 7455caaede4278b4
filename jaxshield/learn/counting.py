"""Counting the joint states of columns. Every learner, and `fit`, counts through `Counter`."""

import math
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, combinations_with_replacement, takewhile
from typing import NamedTuple

import numpy as np

from jaxshield.engine.runtime.machine import default_limit
from jaxshield.segments import starts_of

BYTES_A_PAIR = 64
"""Of columns or of states: their counts, and what is made from them."""

_CHUNK = 2**16  # Rows whose cell numbers stay in cache.
_GATHERED = 2**17  # Packed rows that are sorted and added at once.
_ENTRIES_AT_ONCE = 2**22
_BLOCK_STATES = 4096
_INDICATORS_AT_ONCE = 2**24  # Also keeps a chunk's counts exact in float32.
_MOST_PACKED_STATES = 32
_NIBBLE = 15  # The most that four bits hold.
_PANEL = 32
_TRANSPOSED = 3400  # Rows at once. They stay in cache, and a power of 2 would collide in it.
_add = partial(np.add.reduce, dtype=np.uint8)


class CellIndex(NamedTuple):
    """The joint state of some columns in each row, numbered from 0. A blank gives `size`."""

    numbers: np.ndarray
    size: int


class Counter:
    """The weight of the rows in each joint state of some columns. A row counts where it shows all.

    Args:
        codes: `codes[column]` is (rows,), with -1 for a blank.
        sizes: the number of states of each column.
        weights: what each row counts for, (rows,). Without them, counts are integers.
    """

    def __init__(
        self,
        codes: np.ndarray | Mapping[int, np.ndarray],
        sizes: Sequence[int],
        rows: int,
        weights: np.ndarray | None = None,
    ) -> None:
        self.codes, self.sizes, self.rows, self.weights = codes, sizes, rows, weights
        self._blanks: dict[int, bool] = {}

    def has_blanks(self, column: int) -> bool:
        if column not in self._blanks:
            self._blanks[column] = bool(self.codes[column].min(initial=0) < 0)
        return self._blanks[column]

    def cells(self, columns: Sequence[int], within: CellIndex | None = None) -> CellIndex:
        """The cells of some columns, or those into which they split the cells `within`.

        They are numbered as the entries of a table are, while there are fewer than rows. From
        there on, only those that occur get a number.
        """
        states = math.prod([self.sizes[column] for column in columns])
        if states * (1 if within is None else within.size) <= self.rows:
            return self._split(within, columns)
        cells = within or self._split(None, ())
        for column in columns:
            cells = self._split(cells, [column])
            if cells.size > self.rows:
                cells = _occurring(cells)
        return cells

    def _split(
        self, within: CellIndex | None, columns: Sequence[int], rows: slice = slice(None)
    ) -> CellIndex:
        states = math.prod([self.sizes[column] for column in columns])
        size = states if within is None else states * within.size
        kind = np.min_scalar_type(max(size, states)) if size < 2**32 else np.dtype(np.int64)
        if within is not None:
            numbers, rest = within.numbers.astype(kind), columns
        elif columns:
            numbers, rest = self.codes[columns[0]][rows].astype(kind), columns[1:]
        else:
            numbers, rest = np.zeros(self.rows, kind), ()
        for column in rest:
            numbers *= self.sizes[column]
            numbers += self.codes[column][rows].astype(kind)
        for column in filter(self.has_blanks, columns):
            np.putmask(numbers, self.codes[column][rows] < 0, size)
        if within is not None and any(self._blanks.values()):
            np.putmask(numbers, within.numbers == within.size, size)
        return CellIndex(numbers, size)

    def count(self, cells: CellIndex, rows: slice = slice(None)) -> np.ndarray:
        """The weight of each cell, (cells,)."""
        weights = None if self.weights is None else self.weights[rows]
        return np.bincount(cells.numbers, weights, cells.size + 1)[:-1]

    def with_blanks(self, columns: Sequence[int]) -> np.ndarray:
        """The entries of `table` in a line, and then the weight of the rows with a blank."""
        cells = self._split(None, columns)
        return self.count(cells._replace(size=cells.size + 1))

    def table(self, columns: Sequence[int]) -> np.ndarray:
        """The counts with an axis for each of some columns."""
        shape = [self.sizes[column] for column in columns]
        step = max(_CHUNK, 4 * math.prod(shape))
        counts = self.count(self._split(None, columns, slice(step)), slice(step))
        for start in range(step, self.rows, step):
            span = slice(start, start + step)
            counts += self.count(self._split(None, columns, span), span)
        return counts.reshape(shape)

    def against(self, cells: CellIndex, first: int) -> Iterator[tuple[slice, np.ndarray]]:
        """The counts of the cells with the states of each of the `first` so many columns.

        It is fastest if the columns with the fewest states come first.

        Yields:
            A run of those columns, and their counts side by side: (cells, the states of them all).
        """
        start = self._packed.worthwhile(cells.size, first) if self.weights is None else 0
        if start:
            yield slice(start), self._packed.against(cells, start)
        tables, entries = [], 0
        for column in range(start, first):
            tables.append(self.count(self._split(cells, [column])).reshape(cells.size, -1))
            entries += tables[-1].size
            if entries > _ENTRIES_AT_ONCE or column + 1 == first:
                yield slice(start, column + 1), np.hstack(tables)
                tables, start, entries = [], column + 1, 0

    @cached_property
    def _packed(self) -> "_PackedRows":
        return _PackedRows(self)

    def pairs(
        self, columns: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The counts of all pairs of some columns on some rows, as a product of their indicators.

        Yields:
            Two sets of places in `columns`, and (the first's states, the second's states). Each
            pair of columns is in one such block.
        """
        most = int(min(_BLOCK_STATES, math.sqrt(default_limit() / 2 / BYTES_A_PAIR)))
        sizes = np.array(self.sizes)[columns]
        cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // most)) + 1
        blocks = np.split(np.arange(len(columns)), cuts) if len(columns) else []
        weights = None if self.weights is None else self.weights[rows]

        def indicators(block: np.ndarray) -> _Indicators:
            codes = np.array([self.codes[column][rows] for column in columns[block].tolist()])
            return _Indicators(codes, sizes[block], weights)

        for left, right in combinations_with_replacement(blocks, 2):
            first = indicators(left)
            yield left, right, first.counts_with(first if right is left else indicators(right))


def _occurring(cells: CellIndex) -> CellIndex:
    """The same cells, numbered without gaps."""
    if cells.size > 8 * len(cells.numbers):
        kinds, inverse = np.unique(cells.numbers, return_inverse=True)
        return CellIndex(inverse, int((kinds < cells.size).sum()))
    present = np.zeros(cells.size + 1, bool)
    present[cells.numbers] = present[-1] = True
    ranks = np.cumsum(present) - 1
    return CellIndex(ranks[cells.numbers], int(ranks[-1]))


class _PackedRows:
    """Each row as four bits for each state of each column: 1 for the state that it shows, else 0.

    Adding up the rows of a cell counts all columns at once, two states a byte, in a time that
    hardly grows with the number of cells. A row starts with a 1, which counts the cell itself, so
    each column's first state follows from its others and is left out. The rest lie in *panels* of
    32 bytes a row, the widest item that NumPy gathers without a call to `memmove`.
    """

    def __init__(self, counter: Counter) -> None:
        def suits(column: int) -> bool:
            return counter.sizes[column] <= _MOST_PACKED_STATES and not counter.has_blanks(column)

        self.counter, self.panels = counter, []
        sizes = [counter.sizes[column] for column in takewhile(suits, range(len(counter.sizes)))]
        self.starts = list(accumulate([size - 1 for size in sizes], initial=1))
        del self.starts[max(bisect(self.starts, 2 * default_limit() / (counter.rows + 1)), 1) :]
        self.firsts = np.cumsum([0, *sizes])
        """Where each column starts among all the states, as `starts` says among those kept."""
        self.places = np.arange(self.firsts[-1]) - np.arange(len(sizes)).repeat(sizes)
        self.places[self.firsts[:-1]] = 0

    def worthwhile(self, cells: int, first: int) -> int:
        """How many of the first columns to count so, by rough nanoseconds a row of each way."""
        fitting = int(self.firsts.searchsorted(_ENTRIES_AT_ONCE // max(cells, 1), "right"))
        first = min(first, len(self.starts) - 1, fitting - 1)
        padding = 1 + cells * _NIBBLE / self.counter.rows
        return first if (3 + self.starts[first] / 24) * padding < 2 * first else 0

    def _panel(self, number: int) -> np.ndarray:
        """(rows + 1, bytes), with zeros in the last row. The low bits hold the first 32 states."""
        places = np.arange(2 * _PANEL * number, 2 * _PANEL * (number + 1))
        # A place past the last column asks it for a state that it lacks.
        owners = np.searchsorted(self.starts[1:-1], places, "right")
        states = (places + 1 - np.take(self.starts, owners)).astype(np.int8)[:, None]
        columns = [self.counter.codes[column] for column in range(owners[0], owners[-1] + 1)]
        panel = np.zeros((self.counter.rows + 1, _PANEL), np.uint8)
        for start in range(0, self.counter.rows, _TRANSPOSED):
            codes = np.array([column[start : start + _TRANSPOSED] for column in columns])
            low, high = np.split((codes[owners - owners[0]] == states).view(np.uint8), 2)
            low[0] |= not number
            high *= 16
            high += low
            panel[start : start + codes.shape[1]] = high.T
        return panel

    def against(self, cells: CellIndex, first: int) -> np.ndarray:
        rows, firsts = len(cells.numbers), self.firsts[:first]
        needed = math.ceil(self.starts[first] / 2 / _PANEL)
        self.panels += map(self._panel, range(len(self.panels), needed))
        step, panels = max(_GATHERED, 4 * _NIBBLE * cells.size), self.panels[:needed]
        kept = _add_by_cell(cells.numbers[:step], cells.size, panels, 0).astype(np.intp)
        for start in range(step, rows, step):
            kept += _add_by_cell(cells.numbers[start : start + step], cells.size, panels, start)
        # Each first state now holds its whole cell, from which the other states are taken away.
        counts = kept.take(self.places[: self.firsts[first]], axis=1)
        counts[:, firsts] = 2 * kept[:, :1] - np.add.reduceat(counts, firsts, axis=1)
        return counts


def _add_by_cell(
    numbers: np.ndarray, cells: int, panels: list[np.ndarray], start: int
) -> np.ndarray:
    """The counts of a run of rows that begins at `start`, (cells, the panels' states)."""
    # Rows are sorted by cell, and added in blocks of one length. A block's worth of zero rows
    # follows each cell, so no block mixes two cells, and a block's last row tells its cell.
    rows = len(numbers)
    groups = min(max(round(math.sqrt(rows / cells) / 5), 1), 255 // _NIBBLE)
    length = groups * _NIBBLE
    every = np.arange(cells + 1, dtype=np.min_scalar_type(cells))
    keys = np.concatenate([numbers.astype(every.dtype, copy=False), every.repeat(length)])
    order = keys.argsort(kind="stable")
    firsts = keys.take(order[length - 1 :: length]).searchsorted(every)
    places = order[: firsts[-1] * length].reshape(-1, groups, _NIBBLE).T.copy()
    if start + rows + 1 < len(panels[0]):
        places[places >= rows] = len(panels[0])
    sums = np.empty((firsts[-1], len(panels), 2, _PANEL), np.min_scalar_type(rows))
    for number, panel in enumerate(panels):
        # Places past the end are clipped to the row of zeros.
        both = _add(panel[start:].take(places, axis=0, mode="clip"))
        sums[:, number, 0], sums[:, number, 1] = _add(both & 15), _add(both >> 4)
    # No count overflows, so several can be added as one wider number.
    wide = sums.reshape(len(sums), -1).view(np.uint64)
    return np.add.reduceat(wide, firsts[:-1]).view(sums.dtype)


class _Indicators:
    """Columns of codes, (columns, rows), as a row of zeros and ones for each state.

    A column without blanks leaves out its first state, which follows from the others and from a
    row of ones. For binary data that makes the product four times cheaper. Rows with `weights`
    keep every state, as rounding would leave a count that should be 0 slightly off.
    """

    def __init__(self, codes: np.ndarray, sizes: np.ndarray, weights: np.ndarray | None) -> None:
        self.weights = weights
        self.codes, self.starts = codes, starts_of(sizes)
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        self.implied = (codes.min(axis=1) >= 0) & (weights is None)
        self.kept = np.delete(np.arange(len(self.owners)), self.starts[self.implied])

    def matrix(self, rows: slice) -> np.ndarray:
        owners = self.owners[self.kept]
        codes = self.codes[:, rows][owners]
        matrix = np.empty((len(owners) + 1, codes.shape[1]), np.float32)
        matrix[-1] = 1
        states = (self.kept - self.starts[owners]).astype(codes.dtype)
        np.equal(codes, states[:, None], out=matrix[:-1], casting="unsafe")
        return matrix

    def complete(self, counts: np.ndarray) -> np.ndarray:
        """Counts with a row for each state, from those with the rows of `matrix`."""
        whole = np.zeros((len(self.owners), counts.shape[1]))
        whole[self.kept] = counts[:-1]
        others = np.add.reduceat(whole, self.starts)[self.implied]
        whole[self.starts[self.implied]] = counts[-1] - others
        return whole

    def counts_with(self, other: "_Indicators") -> np.ndarray:
        """The number of rows with each pair of states, (own states, the other's states)."""
        counts = np.zeros((len(self.kept) + 1, len(other.kept) + 1))
        most = math.ceil(min(_INDICATORS_AT_ONCE, default_limit() / 64) / max(counts.shape))
        step = min(most, max(1024, 16 * max(counts.shape)))  # Few states stay in cache so.
        for start in range(0, self.codes.shape[1], step):
            matrix = self.matrix(rows := slice(start, start + step))
            second = matrix if other is self else other.matrix(rows)
            counts += (matrix if self.weights is None else matrix * self.weights[rows]) @ second.T
        return other.complete(self.complete(counts).T).T
