"""Counting the joint states of columns. Every learner, and `fit`, counts through `Counter`.

A *cell* is one joint state of some columns, as in a contingency table. There are four methods, for
four shapes of question:

    one family                      number each row's cell, and tally the numbers (`table`)
    one set against a few columns   the same, for all those columns at once (`side_by_side`)
    one set against every column    add up bit-packed rows, cell by cell (`against`)
    all pairs of columns            multiply matrices of indicators (`pairs`)
"""

import math
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import accumulate, combinations_with_replacement, takewhile
from typing import NamedTuple

import numpy as np

from jaxshield.engine.runtime.blas import one_blas_thread
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.segments import starts_of

BYTES_A_PAIR = 64
"""The working memory for each pair of columns or of states: its counts, and their statistics."""

_CHUNK = 2**16  # Rows that `table` tallies at once, so that their cell numbers stay in cache.
_GATHERED = 2**17  # Packed rows that are sorted and added at once.
_ENTRIES_AT_ONCE = 2**22  # Counts in one block that `against` yields, roughly.
_MANY_PRODUCTS, _FEW_INDICATORS = 16, 256
"""So many matrix products of at most so many indicators run on one thread of BLAS."""
_BLOCK_STATES = 4096  # States on each side of one block that `pairs` yields, at most.
# Entries of one matrix of indicators. It also keeps a chunk's counts exact in float32.
_INDICATORS_AT_ONCE = 2**24
_MOST_PACKED_STATES = 32  # A column with more states is tallied on its own.
_NIBBLE = 15  # The greatest count that four bits hold.
_PANEL = 32  # Bytes in each row of a panel. See `_PackedRows`.
# Rows that are packed at once. They stay in cache, where a power of 2 would cause conflict misses.
_TRANSPOSED = 3400
_add = partial(np.add.reduce, dtype=np.uint8)


class CellIndex(NamedTuple):
    """The cell of each row.

    Attributes:
        numbers: (rows,), from 0 to `size - 1`. A row with a blank in any of the columns has `size`.
        size: the number of cells.
    """

    numbers: np.ndarray
    size: int


class Counter:
    """Contingency tables of a data set. A row with a blank in a table's columns is left out of it.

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
        """The cell of each row for some columns, together with the columns of `within`.

        While there are no more joint states than rows, cells are numbered as the entries of a table
        are. Beyond that only those that occur get a number, so the memory is bounded by the rows.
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
        """Cells in row-major order: those of `within`, each split by the states of `columns`."""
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
        """`table(columns)` flattened, with one more entry: the weight of the rows with a blank."""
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
        """Cross-tabulate some cells with each of the columns 0 to `first - 1`.

        It is fastest if the columns with the fewest states come first.

        Yields:
            A slice of those columns, and their tables side by side: (cells, the sum of their
                states).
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

    def side_by_side(self, cells: CellIndex, columns: Sequence[int]) -> np.ndarray:
        """The tables of some cells with each of some columns: (cells, the sum of their states).

        All are tallied in one pass, which takes memory for a number for each row and column.
        """
        sizes = [self.sizes[column] for column in columns]
        codes, width = np.array([self.codes[column] for column in columns]), sum(sizes)
        # Blanks are tallied past the end of the tables.
        end = cells.size * width
        numbers = codes + starts_of(sizes)[:, None]
        numbers += cells.numbers.astype(np.intp) * width
        np.putmask(numbers, codes < 0, end)
        weights = None if self.weights is None else np.tile(self.weights, len(columns))
        return np.bincount(numbers.ravel(), weights, end)[:end].reshape(cells.size, width)

    @cached_property
    def _packed(self) -> "_PackedRows":
        return _PackedRows(self)

    def pairs(
        self, columns: np.ndarray, rows: np.ndarray | slice = slice(None)
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The two-way tables of all pairs of some columns on some rows, in blocks.

        With X the matrix that has a 0/1 row for each state, all the tables are the product X Xᵀ.

        Yields:
            Two arrays of positions in `columns`, and the counts: (the states of the first columns,
                the states of the second). Each pair of columns is in one block.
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
    """The same cells, renumbered so that only those that some row is in have a number."""
    if cells.size > 8 * len(cells.numbers):
        occurring, inverse = np.unique(cells.numbers, return_inverse=True)
        return CellIndex(inverse, int((occurring < cells.size).sum()))
    present = np.zeros(cells.size + 1, bool)
    present[cells.numbers] = present[-1] = True
    ranks = np.cumsum(present) - 1
    return CellIndex(ranks[cells.numbers], int(ranks[-1]))


class _PackedRows:
    """The data as one-hot rows with four bits for each state, so that adding rows counts them.

    The sum of a cell's rows is its table with every column at once, two states to a byte, in a time
    that hardly grows with the number of cells. Position 0 of every row holds 1, which counts the
    cell itself. Each column's first state is left out, as it is that total less the other states.

    The positions are stored in *panels* of 32 bytes a row, the widest item that NumPy gathers
    without a call to `memmove`. Panels are built when first needed. Only the leading columns are
    packed: up to the first that has blanks or many states, or as many as fit in memory.

    Attributes:
        starts: the position in a packed row of each column's second state.
        firsts: where each column starts among the states of all columns.
        places: for each of those states, its position in a packed row. First states have 0.
    """

    def __init__(self, counter: Counter) -> None:
        def suits(column: int) -> bool:
            return counter.sizes[column] <= _MOST_PACKED_STATES and not counter.has_blanks(column)

        self.counter, self.panels = counter, []
        sizes = [counter.sizes[column] for column in takewhile(suits, range(len(counter.sizes)))]
        self.starts = list(accumulate([size - 1 for size in sizes], initial=1))
        del self.starts[max(bisect(self.starts, 2 * default_limit() / (counter.rows + 1)), 1) :]
        self.firsts = np.cumsum([0, *sizes])
        self.places = np.arange(self.firsts[-1]) - np.arange(len(sizes)).repeat(sizes)
        self.places[self.firsts[:-1]] = 0

    def worthwhile(self, cells: int, first: int) -> int:
        """How many of the first columns to count by packed rows: 0 if plain tallies are faster.

        The estimates are in nanoseconds a row: 2 for each column that is tallied, against 3 and
        1/24 for each packed state, increased by the rows of zeros that pad each cell.
        """
        fitting = int(self.firsts.searchsorted(_ENTRIES_AT_ONCE // max(cells, 1), "right"))
        first = min(first, len(self.starts) - 1, fitting - 1)
        padding = 1 + cells * _NIBBLE / self.counter.rows
        return first if (3 + self.starts[first] / 24) * padding < 2 * first else 0

    def _panel(self, number: int) -> np.ndarray:
        """64 positions of every row, as (rows + 1, 32) bytes. The extra row holds zeros.

        The low four bits of the bytes hold the first 32 positions, and the high bits the others.
        """
        places = np.arange(2 * _PANEL * number, 2 * _PANEL * (number + 1))
        # Positions past the end are given to the last column, as states that never occur.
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
        """The tables of `cells` with the first columns, as in `Counter.against`."""
        rows, firsts = len(cells.numbers), self.firsts[:first]
        needed = math.ceil(self.starts[first] / 2 / _PANEL)
        self.panels += map(self._panel, range(len(self.panels), needed))
        step, panels = max(_GATHERED, 4 * _NIBBLE * cells.size), self.panels[:needed]
        kept = _add_by_cell(cells.numbers[:step], cells.size, panels, 0).astype(np.intp)
        for start in range(step, rows, step):
            kept += _add_by_cell(cells.numbers[start : start + step], cells.size, panels, start)
        # After this each column's first state holds the total of its cell. The next line takes the
        # other states from it: total - others = 2 total - (total + others).
        counts = kept.take(self.places[: self.firsts[first]], axis=1)
        counts[:, firsts] = 2 * kept[:, :1] - np.add.reduceat(counts, firsts, axis=1)
        return counts


def _add_by_cell(
    numbers: np.ndarray, cells: int, panels: list[np.ndarray], start: int
) -> np.ndarray:
    """The sum of the packed rows in each cell, (cells, 64 for each panel).

    Args:
        numbers: the cell of each row in a run of rows.
        start: the row at which that run begins.
    """
    # Rows are sorted by cell and added in blocks of one length: 15 rows at a time in four bits, and
    # then up to 17 such sums in a byte. Each cell is padded with a block's worth of zero rows, so
    # no block mixes two cells, and a block's last row tells which cell it belongs to.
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
    # No count can overflow into its neighbour, so several are added as one 64-bit word.
    words = sums.reshape(len(sums), -1).view(np.uint64)
    return np.add.reduceat(words, firsts[:-1]).view(sums.dtype)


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
        """(kept states + 1, rows). The last row is all ones."""
        owners = self.owners[self.kept]
        codes = self.codes[:, rows][owners]
        matrix = np.empty((len(owners) + 1, codes.shape[1]), np.float32)
        matrix[-1] = 1
        states = (self.kept - self.starts[owners]).astype(codes.dtype)
        np.equal(codes, states[:, None], out=matrix[:-1], casting="unsafe")
        return matrix

    def complete(self, counts: np.ndarray) -> np.ndarray:
        """Restore the states that were left out, in counts whose rows are those of `matrix`."""
        whole = np.zeros((len(self.owners), counts.shape[1]))
        whole[self.kept] = counts[:-1]
        others = np.add.reduceat(whole, self.starts)[self.implied]
        whole[self.starts[self.implied]] = counts[-1] - others
        return whole

    def counts_with(self, other: "_Indicators") -> np.ndarray:
        """The number of rows with each pair of states, (own states, the other's states)."""
        counts = np.zeros((len(self.kept) + 1, len(other.kept) + 1))
        most = math.ceil(min(_INDICATORS_AT_ONCE, default_limit() / 64) / max(counts.shape))
        # With few states, short runs of rows keep the matrices in cache.
        step = min(most, max(1024, 16 * max(counts.shape)))
        starts = range(0, self.codes.shape[1], step)
        many_and_small = len(starts) >= _MANY_PRODUCTS and max(counts.shape) <= _FEW_INDICATORS
        with one_blas_thread(scipy=False) if many_and_small else nullcontext():
            for start in starts:
                matrix = self.matrix(rows := slice(start, start + step))
                second = matrix if other is self else other.matrix(rows)
                weighted = matrix if self.weights is None else matrix * self.weights[rows]
                counts += weighted @ second.T
        return other.complete(self.complete(counts).T).T
