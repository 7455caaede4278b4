"""Mutual information and conditional mutual information between columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from jaxshield.engine.runtime.machine import this_machine
from jaxshield.errors import ModelError, TooLarge, check_whole
from jaxshield.evidence.cases import Cases
from jaxshield.learn.counting import BYTES_A_PAIR, CellIndex, Counter
from jaxshield.learn.structure.columns import column_numbers, counter_of
from jaxshield.learn.structure.reading.states import LearnerOptions, read_cases
from jaxshield.model.labels import LabelIndex
from jaxshield.segments import chunk_slices, starts_of

if TYPE_CHECKING:
    import pandas as pd

MOST_COLUMNS = 10_000
"""The most columns whose pairs are all measured."""

# Above this many states, a column's pairs are counted one by one, not by a matrix product.
_MANY_STATES = 32
# Rows times columns that `one_against` tallies at once, so that their cell numbers stay in cache.
_TALLIED_AT_ONCE = 2**16


class PairStatistics(NamedTuple):
    """The sufficient statistics of the G-test of independence. Each is an array over pairs.

    All three add up over the *strata*, the joint states of the columns that are conditioned on.

    Attributes:
        gain: Σ n ln(n / expected) over the cells. It is G / 2, the number of rows times the mutual
            information, and the log-likelihood that an arc between the two would gain.
        rows: the weight of the rows that observe both columns.
        freedom: the degrees of freedom, counting only the states that occur.
    """

    gain: np.ndarray
    rows: np.ndarray
    freedom: np.ndarray

    @property
    def information(self) -> np.ndarray:
        """The (conditional) mutual information, in nats."""
        return np.maximum(self.gain, 0) / np.where(self.rows > 0, self.rows, 1)

    @property
    def p_values(self) -> np.ndarray:
        """The upper tail of the chi-squared distribution at G."""
        from scipy.special import chdtrc

        chance = chdtrc(np.maximum(self.freedom, 1), 2 * np.maximum(self.gain, 0))
        return np.where(self.freedom > 0, chance, 1.0)


@dataclass(frozen=True, repr=False, eq=False)
class Dependence:
    """The dependence of every pair of columns. `d[a, b]` is that of one pair.

    Attributes:
        names: the columns, without the given ones.
        given: the columns that are conditioned on.
        values: the (conditional) mutual information in nats, (names, names).
        rows: the rows that each pair was measured on, (names, names).
        p_values: those of the G-test of independence, (names, names).
    """

    names: tuple[str, ...]
    given: tuple[str, ...]
    _statistics: PairStatistics

    @property
    def values(self) -> np.ndarray:
        """(Conditional) mutual information in nats, (names, names). The diagonal is entropy."""
        return self._statistics.information

    @property
    def rows(self) -> np.ndarray:
        """For each pair, the number or weight of the rows that show it and the given columns."""
        rows = self._statistics.rows
        return rows.copy() if (rows % 1).any() else rows.astype(int)

    @property
    def p_values(self) -> np.ndarray:
        """For each pair, the chance of so much dependence if there is none, by the G-test."""
        return self._statistics.p_values

    def __getitem__(self, pair: tuple[str, str]) -> float:
        at = pair_places(self.names, pair)
        return float(PairStatistics(*(part[at] for part in self._statistics)).information)

    def strongest(self, count: int | None = 10) -> list[tuple[str, str, float]]:
        """The `count` most dependent pairs, or all for None, as (name, name, nats)."""
        first, second = np.triu_indices(len(self.names), 1)
        values = self.values[first, second]
        count = None if count is None else check_whole("count", count)
        best = np.argsort(-values, kind="stable")[:count]
        return [(self.names[first[i]], self.names[second[i]], float(values[i])) for i in best]

    def to_frame(self) -> "pd.DataFrame":
        """`values` as a pandas table."""
        import pandas as pd

        return pd.DataFrame(self.values, index=list(self.names), columns=list(self.names))

    def __repr__(self) -> str:
        given = f" given {', '.join(self.given)}" if self.given else ""
        pairs = [f"  {nats:.4f}  {a} - {b}" for a, b, nats in self.strongest()]
        return "\n".join([f"Dependence of {len(self.names)} columns{given}, in nats", *pairs])


def pair_places(names: Sequence[str], pair: Any) -> tuple[Any, ...]:
    """The positions of a pair of names among `names`, to index a result by."""
    if not (isinstance(pair, tuple) and len(pair) == 2):
        raise ModelError(f"Name two columns, as in d[a, b], not {pair!r}.")
    index = LabelIndex(names)
    for name in pair:
        if index.find(name) is None:
            raise ModelError(f"The column {name!r} was not measured. {index.advice(name)}")
    return tuple(map(index.find, pair))


def dependence(
    data: Any, given: Any = None, *, ignore: Any = (), **reading: Unpack[LearnerOptions]
) -> Dependence:
    """The mutual information of all pairs of columns, or that given some other columns.

    Each pair is measured on the rows that show both its columns and the given ones.

    Args:
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`.
        given: a column, or a list of columns, to condition on.
        ignore: columns to leave out.
        reading: `weights`, `bands` and the options for reading, as in `learn.read_cases`.

    Returns:
        A `Dependence`, whose `.values` and `.p_values` are (columns, columns), without the given
        ones.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> round(js.learn.dependence(rows)["A", "C"], 3)
        0.131
        >>> round(js.learn.dependence(rows, given="B")["A", "C"], 3)
        0.018
    """
    cases = read_cases(data, ignore=ignore, **reading)
    fixed = [] if given is None else column_numbers(cases, given)
    others = [number for number in range(len(cases.names)) if number not in fixed]
    names, conditions = (tuple(cases.names[n] for n in part) for part in (others, fixed))
    return Dependence(names, conditions, all_pairs(cases, others, fixed))


def check_pairs(columns: int) -> None:
    """Refuse too many columns for a table of their pairs."""
    if columns > MOST_COLUMNS:
        raise TooLarge(
            f"The data has {columns} columns, and all pairs are measured for at most "
            f"{MOST_COLUMNS}. Leave some out with ignore=."
        )
    if (needed := BYTES_A_PAIR * columns**2) > this_machine().free:
        raise TooLarge(
            f"All pairs of {columns} columns take {needed:.3g} bytes, more than is free. "
            "Leave some out with ignore=."
        )


def all_pairs(cases: Cases, numbers: Sequence[int], given: Sequence[int] = ()) -> PairStatistics:
    """The statistics of all pairs of the columns `numbers`, each (numbers, numbers)."""
    check_pairs(len(numbers))
    counter, chosen = counter_of(cases), np.array(numbers, int)
    sizes = np.array(counter.sizes)[chosen]
    sums = np.zeros((3, len(chosen), len(chosen)))
    narrow = np.flatnonzero(sizes <= _MANY_STATES)
    for rows in _strata(counter, given):
        for first, second, counts in counter.pairs(chosen[narrow], rows):
            left, right = narrow[first], narrow[second]
            block = _from_counts(counts, sizes[left], sizes[right])
            sums[:, left[:, None], right] += block
            if first is not second:
                sums[:, right[:, None], left] += block.transpose(0, 2, 1)
    for wide in np.flatnonzero(sizes > _MANY_STATES):
        sums[:, wide] = sums[:, :, wide] = one_against(cases, chosen[wide], numbers, given)
    sums[0] = (sums[0] + sums[0].T) / 2
    return PairStatistics(*sums)


def one_against(
    cases: Cases, column: int, others: Sequence[int], given: Sequence[int]
) -> PairStatistics:
    """The statistics of one column with each of some others, each (others,).

    A contingency table with no more cells than there are rows is counted in full, together with
    others. Of a larger one only the cells that occur are listed, so columns may have any number of
    states.
    """
    counter, sums = counter_of(cases), np.zeros((3, len(others)))
    strata = counter.cells(given)
    cells = counter.cells([column], strata)
    sizes = np.array([counter.sizes[other] for other in others], int)
    entries = sizes * float(strata.size * counter.sizes[column])
    in_full = (entries > 0) & (entries <= counter.rows)
    places, left = np.flatnonzero(in_full), np.full(strata.size, counter.sizes[column])
    for chunk in chunk_slices(len(places), max(_TALLIED_AT_ONCE // max(counter.rows, 1), 1)):
        counts = counter.side_by_side(cells, [others[place] for place in places[chunk]])
        by_stratum = _from_counts(counts.astype(float), left, sizes[places[chunk]])
        sums[:, places[chunk]] = by_stratum.sum(axis=1)
    for place in np.flatnonzero(~in_full).tolist():
        sums[:, place] = _from_occurring(counter, strata, cells, others[place])
    return PairStatistics(*sums)


def _from_occurring(
    counter: Counter, strata: CellIndex, first: CellIndex, other: int
) -> tuple[float, float, float]:
    """The three `PairStatistics` of one pair of columns, from the cells that occur.

    Args:
        first: the strata, split by the states of the first column.
        other: the second column.
    """
    cells = counter.cells([other], first)
    counts = counter.count(cells)
    # One row of each cell tells which stratum and states the cell stands for.
    row = np.empty(cells.size + 1, np.intp)
    row[cells.numbers] = np.arange(counter.rows)
    row, counts = row[:-1][counts > 0], counts[counts > 0]
    stratum = strata.numbers[row].astype(np.intp)
    other_cells = stratum * counter.sizes[other] + counter.codes[other][row]
    # For each of three margins: one cell of each of its entries, and the entry of each cell.
    margins = [np.unique(k, True, True)[1:] for k in (stratum, first.numbers[row], other_cells)]
    total, left, right = (np.bincount(kind, counts)[kind] for _, kind in margins)
    seen = [np.bincount(stratum[cell]) for cell, _ in margins[1:]]
    gain = counts @ np.log(counts * total / (left * right))
    freedom = np.maximum(seen[0] - 1, 0) @ np.maximum(seen[1] - 1, 0)
    return float(gain), float(counts.sum()), float(freedom)


def _strata(counter: Counter, given: Sequence[int]) -> Sequence[np.ndarray | slice]:
    """For each joint state of some columns that occurs, the positions of its rows."""
    if not given:
        return [slice(None)]
    numbers, count = counter.cells(given)
    order = numbers.argsort(kind="stable")
    ends = numbers[order].searchsorted(np.arange(count), side="right")
    return [rows for rows in np.split(order, ends)[:-1] if len(rows)]


def _from_counts(counts: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The three `PairStatistics` of each two-way table in a grid of them, (3, down, across).

    Args:
        counts: the grid, such as a block from `Counter.pairs`.
        left, right: the numbers of states of the tables along each of its axes.
    """

    def down(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts_of(left), axis=0, dtype=float)

    def across(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts_of(right), axis=1, dtype=float)

    by_left, by_right = across(counts), down(counts)
    rows = down(by_left)
    # A quotient of whole numbers is exactly 1 for independent columns, which then get exactly 0.
    expected = by_left.repeat(right, axis=1) * by_right.repeat(left, axis=0)
    scaled = counts * rows.repeat(left, axis=0).repeat(right, axis=1)
    ratios = np.divide(scaled, expected, out=np.ones_like(counts), where=counts > 0)
    freedom = np.maximum(down(by_left > 0) - 1, 0) * np.maximum(across(by_right > 0) - 1, 0)
    return np.stack([down(across(counts * np.log(ratios))), rows, freedom])
