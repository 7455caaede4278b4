"""Mutual information and conditional mutual information between columns."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from jaxshield.engine.runtime.machine import default_limit, this_machine
from jaxshield.errors import ModelError, TooLarge
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.reading import Reading
from jaxshield.learn.structure.columns import column_numbers, read_cases, states_of
from jaxshield.model.labels import LabelIndex
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd

MOST_COLUMNS = 10_000
"""The most columns whose pairs are all measured."""

_BLOCK_STATES = 4096
_BYTES_A_PAIR = 64  # Of columns or of states: the sums, and what is made from them.
_INDICATORS_AT_ONCE = 2**24  # Also keeps a chunk's counts exact in float32.
_MANY_STATES = 32  # From here on, counting a column's pairs one by one beats a matrix product.


class Sums(NamedTuple):
    """What adds up over the strata of the given columns. Each is an array over pairs."""

    gain: np.ndarray
    """The rows times their mutual information: the log-likelihood that an arc would gain."""
    rows: np.ndarray
    freedom: np.ndarray

    @property
    def information(self) -> np.ndarray:
        return np.maximum(self.gain, 0) / np.where(self.rows > 0, self.rows, 1)

    @property
    def p_values(self) -> np.ndarray:
        from scipy.special import chdtrc

        chance = chdtrc(np.maximum(self.freedom, 1), 2 * np.maximum(self.gain, 0))
        return np.where(self.freedom > 0, chance, 1.0)


@dataclass(frozen=True, repr=False, eq=False)
class Dependence:
    """The dependence of every pair of columns. `d[a, b]` is that of one pair.

    Attributes:
        names: the columns, without the given ones.
        given: the columns that are conditioned on.
    """

    names: tuple[str, ...]
    given: tuple[str, ...]
    sums: Sums

    @property
    def values(self) -> np.ndarray:
        """(Conditional) mutual information in nats, (names, names). The diagonal is entropy."""
        return self.sums.information

    @property
    def rows(self) -> np.ndarray:
        """For each pair, the number of rows that show both columns and the given ones."""
        return self.sums.rows.astype(int)

    @property
    def p_values(self) -> np.ndarray:
        """For each pair, the chance of so much dependence if there is none, by the G-test."""
        return self.sums.p_values

    def __getitem__(self, pair: tuple[str, str]) -> float:
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise ModelError(f"Name two columns, as in d[a, b], not {pair!r}.")
        index = LabelIndex(self.names)
        for name in pair:
            if index.find(name) is None:
                raise ModelError(f"The column {name!r} was not measured. {index.advice(name)}")
        at = tuple(map(index.find, pair))
        return float(Sums(*(part[at] for part in self.sums)).information)

    def strongest(self, count: int = 10) -> list[tuple[str, str, float]]:
        """The most dependent pairs, as (name, name, nats)."""
        first, second = np.triu_indices(len(self.names), 1)
        values = self.values[first, second]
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


def dependence(
    data: Any, given: Any = None, *, ignore: Any = (), **reading: Unpack[Reading]
) -> Dependence:
    """The mutual information of all pairs of columns, or that given some other columns.

    Each pair is measured on the rows that show both its columns and the given ones.

    Args:
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`.
        given: a column, or a list of columns, to condition on.
        ignore: columns to leave out.
        reading: `blanks`, `encoding`, `separator` and `header`, as in `encode`.
    """
    cases = read_cases(data, ignore=ignore, **reading)
    fixed = [] if given is None else column_numbers(cases, given)
    others = [number for number in range(len(cases.names)) if number not in fixed]
    names, conditions = (tuple(cases.names[n] for n in part) for part in (others, fixed))
    return Dependence(names, conditions, all_pairs(cases, others, fixed))


def all_pairs(cases: Cases, numbers: Sequence[int], given: Sequence[int] = ()) -> Sums:
    """The sums for all pairs of some columns, each (numbers, numbers)."""
    if len(numbers) > MOST_COLUMNS:
        raise TooLarge(
            f"The data has {len(numbers)} columns, and all pairs are measured for at most "
            f"{MOST_COLUMNS}. Leave some out with ignore=."
        )
    if (needed := _BYTES_A_PAIR * len(numbers) ** 2) > this_machine().free:
        raise TooLarge(
            f"All pairs of {len(numbers)} columns take {needed:.3g} bytes, more than is free. "
            "Leave some out with ignore=."
        )
    block_states = int(min(_BLOCK_STATES, math.sqrt(default_limit() / 2 / _BYTES_A_PAIR)))
    chosen = np.array(numbers, int)
    sizes = np.array(states_of(cases).sizes)[chosen]
    sums = np.zeros((3, len(chosen), len(chosen)))
    for wide in np.flatnonzero(sizes > _MANY_STATES):
        sums[:, wide] = sums[:, :, wide] = one_against(cases, chosen[wide], numbers, given)
    narrow = np.flatnonzero(sizes <= _MANY_STATES)
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes[narrow]) // block_states)) + 1
    blocks = np.split(narrow, cuts) if len(narrow) else []
    for left, right in combinations_with_replacement(blocks, 2):
        block = np.zeros((3, len(left), len(right)))
        for rows in _strata_rows(cases, given):
            weights = None if cases.weights is None else concrete(cases.weights)[rows]
            first = Indicators(concrete(cases.codes).T[chosen[left]][:, rows], sizes[left], weights)
            second = (
                first
                if right is left
                else Indicators(
                    concrete(cases.codes).T[chosen[right]][:, rows], sizes[right], weights
                )
            )
            block += _from_counts(first.counts_with(second), sizes[left], sizes[right])
        sums[:, left[:, None], right] = block
        sums[:, right[:, None], left] = block.transpose(0, 2, 1)
    sums[0] = (sums[0] + sums[0].T) / 2
    return Sums(*sums)


def one_against(cases: Cases, column: int, others: Sequence[int], given: Sequence[int]) -> Sums:
    """The sums for one column with each of some others."""
    sizes, (stratum, _) = states_of(cases).sizes, strata(cases, given)
    sums = np.zeros((3, len(others)))
    own, _ = _refine(stratum, concrete(cases.codes)[:, column], sizes[column])
    if cases.weights is not None:
        own[cases.weights == 0] = -1
    for place, other in enumerate(others):
        codes, size = concrete(cases.codes)[:, other], sizes[other]
        cells, count = _refine(own, codes, size)
        counts = np.bincount(cells + 1, cases.weights, minlength=count + 1)[1:]
        # One row of each cell tells which stratum and states the cell stands for.
        row = np.empty(count + 1, np.intp)
        row[cells] = np.arange(len(cells))
        row = row[:-1]
        margins = [stratum[row], own[row], _refine(stratum[row], codes[row], size)[0]]
        total, left, right = (np.bincount(kind, counts)[kind] for kind in margins)
        seen = [np.bincount(margins[0][np.unique(k, return_index=True)[1]]) for k in margins[1:]]
        gain = counts @ np.log(counts * total / (left * right))
        sums[:, place] = gain, counts.sum(), np.maximum(seen[0] - 1, 0) @ np.maximum(seen[1] - 1, 0)
    return Sums(*sums)


def strata(cases: Cases, given: Sequence[int]) -> tuple[np.ndarray, int]:
    """A number for each row's joint state of some columns, -1 for a blank, and how many occur."""
    numbers, count = np.zeros(len(cases), np.intp), 1
    for column in given:
        numbers, count = _refine(
            numbers, concrete(cases.codes)[:, column], states_of(cases).sizes[column]
        )
    return numbers, count


def _refine(numbers: np.ndarray, codes: np.ndarray, size: int) -> tuple[np.ndarray, int]:
    """Number the pairs (number, code) that occur, from 0. A pair with a blank gets -1."""
    pairs = np.where((numbers < 0) | (codes < 0), 0, numbers * size + codes + 1)
    if pairs.max(initial=0) > 8 * len(pairs):
        kinds, inverse = np.unique(np.append(pairs, 0), return_inverse=True)
        return inverse[:-1] - 1, len(kinds) - 1
    present = np.bincount(pairs, minlength=1) > 0
    present[0] = True
    return (np.cumsum(present) - 2)[pairs], int(present.sum()) - 1


def _strata_rows(cases: Cases, given: Sequence[int]) -> Iterator[Any]:
    if not given:
        yield slice(None)
        return
    numbers, count = strata(cases, given)
    ends = np.cumsum(np.bincount(numbers + 1, minlength=count + 1))
    yield from np.split(numbers.argsort(kind="stable"), ends)[1:-1]


class Indicators:
    """Columns of codes, (columns, rows), as a row of zeros and ones for each state.

    A column without blanks leaves out its first state, which follows from the others and from a
    row of ones. For binary data that makes the product four times cheaper. Rows with `weights`
    keep every state, as rounding would leave a count that should be 0 slightly off.
    """

    def __init__(self, codes: np.ndarray, sizes: np.ndarray, weights: np.ndarray | None) -> None:
        self.weights = weights
        self.codes, self.starts = codes, np.cumsum(sizes) - sizes
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        self.implied = (codes.min(axis=1) >= 0) & (weights is None)
        self.kept = np.delete(np.arange(len(self.owners)), self.starts[self.implied])

    def matrix(self, rows: slice) -> np.ndarray:
        owners = self.owners[self.kept]
        codes = self.codes[:, rows][owners]
        matrix = np.ones((len(owners) + 1, codes.shape[1]), np.float32)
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

    def counts_with(self, other: "Indicators") -> np.ndarray:
        """The number of rows with each pair of states, (own states, the other's states)."""
        counts = np.zeros((len(self.kept) + 1, len(other.kept) + 1))
        step = math.ceil(min(_INDICATORS_AT_ONCE, default_limit() / 64) / max(counts.shape))
        for start in range(0, self.codes.shape[1], step):
            matrix = self.matrix(rows := slice(start, start + step))
            second = matrix if other is self else other.matrix(rows)
            counts += (matrix if self.weights is None else matrix * self.weights[rows]) @ second.T
        return other.complete(self.complete(counts).T).T


def _from_counts(counts: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The sums of one stratum, (3, columns, columns), given the columns' numbers of states."""

    def down(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, np.cumsum(left) - left, axis=0, dtype=float)

    def across(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, np.cumsum(right) - right, axis=1, dtype=float)

    by_left, by_right = across(counts), down(counts)
    rows = down(by_left)
    # A quotient of whole numbers is exactly 1 for independent columns, which then get exactly 0.
    expected = by_left.repeat(right, axis=1) * by_right.repeat(left, axis=0)
    scaled = counts * rows.repeat(left, axis=0).repeat(right, axis=1)
    ratios = np.divide(scaled, expected, out=np.ones_like(counts), where=counts > 0)
    freedom = np.maximum(down(by_left > 0) - 1, 0) * np.maximum(across(by_right > 0) - 1, 0)
    return np.stack([down(across(counts * np.log(ratios))), rows, freedom])
