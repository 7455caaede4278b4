"""Telling measurements and ids from columns of states, and cutting a measurement into bands."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.frames import Column, Table, typed_numbers
from jaxshield.evidence.numeric import column_numbers, read_numerals
from jaxshield.learn.counting import Counter
from jaxshield.learn.structure.reading.tidying import how_to_declare, without_blanks
from jaxshield.model.bands import Bands, numeric_states
from jaxshield.model.labels import Label
from jaxshield.model.numerals import as_float

FEW_STATES = 30
"""Up to this many distinct whole numbers or words may be states, if they recur."""

ID_NAME = re.compile(
    r"|(?i:(.*[ _.-])?id|idnum)|.*[a-z](Id|ID)"
    r"|(?i:(account|client|customer|order|patient|record|subject|user)[ _.-]?(id|no\.?|nr|number))"
)
"""No name, as for the index of a data frame, or one such as id, case_id, PatientID or Order no.

Netica's case files have IDnum.
"""

# Names that mean an id only if no value recurs.
_ROW_NAME = re.compile(r"index|row|#", re.IGNORECASE)
# What pandas calls a column without a name, such as a saved index.
_UNNAMED = re.compile(r"unnamed: \d+", re.IGNORECASE)
_PADDED = re.compile(r"\s*0\d")  # A leading zero, which postcodes have and measurements do not.
_SURELY_STATES = 12  # Up to this many distinct numbers are states, and never a measurement.
_SAMPLE = 256  # Values that are looked at for a quick guess at the kind of a column.
_USUAL_BINS = 5  # The default number of bands, given enough cases.


def classify_column(
    table: Table, name: Any, read: Callable[[], Column], weights: np.ndarray | None, banded: bool
) -> np.ndarray | Column | None:
    """Decide whether a column is a measurement, an id, or a column of states.

    Args:
        banded: the caller has asked for bands, so it is a measurement.

    Returns:
        For a measurement its numbers, (rows,), with NaN for a blank. For an id None. Otherwise the
        column without its blanks.
    """
    numbers, column = None if table.blanks.get(name) else typed_numbers(read), None
    # `few` is the number of values up to which never recurring does not make an id. It is higher
    # with weights, since a table of counts lists a value once however often it was seen.
    few = _SURELY_STATES if weights is None else FEW_STATES if len(table.columns) > 2 else math.inf
    if numbers is None or len(np.unique(numbers[:_SAMPLE])) <= _SURELY_STATES:
        column = without_blanks(table, name, read())
        if not banded and (
            len(column.values) <= _SURELY_STATES
            or (numbers is None and not _mostly_numbers(table, column))
        ):
            return None if is_id(name, column, few) else column
        if numbers is None:
            numbers = column_numbers(table, lambda: column)
            if len(strays := np.flatnonzero(np.isnan(numbers) & (column.positions >= 0))):
                if banded or len(column.values) > FEW_STATES:
                    raise _stray(table, name, column, int(strays[0]))
                return column
    if banded:
        return numbers
    shown = ~np.isnan(numbers)
    values, rows = np.unique(numbers[shown]), int(shown.sum())
    whole = bool((values == np.round(values)).all())
    if whole and _identifies(name, values, rows, few):
        return None
    cases = rows if weights is None else max(rows, weights[shown].sum())
    if len(values) > (min(FEW_STATES, max(cases / 2, _SURELY_STATES)) if whole else _SURELY_STATES):
        return numbers
    return column or without_blanks(table, name, read())


def is_id(name: Any, column: Column, few: float) -> bool:
    """Whether a column of labels only names its rows.

    It does if its name says so, or if it has more than `few` values and none recurs.
    """
    values = min(len(column.values), len(column.positions))  # Declared ones may not all occur.
    unique = values >= max(len(column.positions) / 2, 3) and column.counts().max() == 1
    return _named_as_id(str(name), values, unique) or (unique and values > few)


def _named_as_id(name: str, values: int, unique: bool) -> bool:
    """Whether a column's name marks it as an id, and its number of `values` agrees."""
    if ID_NAME.fullmatch(name) or _UNNAMED.fullmatch(name):
        return unique or values > FEW_STATES
    return unique and bool(_ROW_NAME.fullmatch(name))


def _identifies(name: Any, values: np.ndarray, rows: int, few: float) -> bool:
    """Whether a column of whole numbers with these distinct values is an id."""
    if _named_as_id(str(name), len(values), len(values) == rows):
        return True
    if len(values) < rows or rows <= few:
        return False
    # No value recurs. Among n independent measurements in a range of s values, n² / (2 s) pairs
    # would be equal (the birthday problem). If that is over 10, they are no measurements.
    span = float(values[-1]) - float(values[0]) + 1
    return span == rows or rows**2 > 20 * span


def _mostly_numbers(table: Table, column: Column) -> bool:
    """Whether at least four in five of a sample of a column's distinct values are numbers."""
    values = column.values[:: len(column.values) // _SAMPLE + 1]
    if any(isinstance(value, str) and _PADDED.match(value) for value in values):
        return False
    return bool(np.isnan(read_numerals(table, values).numbers).mean() <= 0.2)


def _stray(table: Table, name: Any, column: Column, row: int) -> EvidenceError:
    """The error for a cell that is no number, in a column of measurements."""
    return EvidenceError(
        f"In {table.describe_row(row)}, {column.values[column.positions[row]]!r} is not a number, "
        f"so {name!r} cannot be cut into bands. Correct the cell, list the values that mean a "
        f"blank in blanks=, or declare the column's states {how_to_declare()}."
    )


def cut(
    numbers: np.ndarray,
    weights: np.ndarray | None,
    bins: int | None,
    classes: np.ndarray | None = None,
) -> Bands:
    """Up to `bins` bands for some numbers, of which the outer two are open.

    With `classes`, the cuts minimise their entropy. Without, or if no such cut is worth making, the
    bands hold equal shares of the cases. Their default number is then the cube root of the cases,
    from 2 to `_USUAL_BINS`.

    Args:
        numbers: (rows,), with NaN for a blank.
        classes: (rows,) codes, with -1 for a blank.
    """
    rows = np.flatnonzero(np.isfinite(numbers) & (True if weights is None else weights > 0))
    values, codes = np.unique(numbers[rows], return_inverse=True)
    classes = np.zeros(len(rows), np.int8) if classes is None else classes[rows]
    sizes = len(values), int(classes.max(initial=0)) + 1
    counter = Counter(
        {0: codes, 1: classes}, sizes, len(rows), None if weights is None else weights[rows]
    )
    places = _entropy_cuts(counter.table([0, 1]), bins or math.inf) if sizes[1] > 1 else []
    if not places and len(values) > 1:
        counts = counter.table([0])
        usual = min(max(round(max(counts.sum(), len(rows)) ** (1 / 3)), 2), _USUAL_BINS)
        places = _even_cuts(counts, min(bins or usual, len(values)))
    inner = {_plainest(*map(as_float, values[at - 1 : at + 1])) for at in places}
    return Bands([-math.inf, *sorted(inner), math.inf])


def _even_cuts(counts: np.ndarray, bins: int) -> list[int]:
    """Equal-frequency cuts: the position, among the sorted values, that starts each further band.

    Each band takes an equal share of what the earlier ones left.

    Args:
        counts: the cases with each distinct value, in order.
    """
    # A value that fills a band by itself counts for one share, and the others divide the rest.
    share = (np.sort(counts).cumsum()[-bins:] / np.arange(1, bins + 1)).min()
    places, start, totals = [], 0, np.minimum(counts, share).cumsum()
    for left in range(bins, 1, -1):
        done = totals[start - 1] if start else 0
        wanted = done + (totals[-1] - done) / left
        last = int(totals.searchsorted(wanted))
        last -= bool(last > start and wanted - totals[last - 1] < totals[last] - wanted)
        places.append(start := min(last + 1, len(totals) - left + 1))
    return places


def _entropy_cuts(counts: np.ndarray, bins: float) -> list[int]:
    """Fayyad and Irani's (1993) cuts, as positions among the sorted values.

    The cut that lowers the entropy of the classes most is made first. A cut of N cases with k
    classes must pass their test of minimum description length: with H the entropy of a part,

        N gain > ln(N - 1) + ln(3^k - 2) - k H + k₁ H₁ + k₂ H₂

    Args:
        counts: (values in order, classes).
    """
    from scipy.special import xlogy

    def entropy(part: np.ndarray) -> np.ndarray:
        """The entropy of the classes in nats, times the number of cases."""
        return xlogy(total := part.sum(axis=-1), total) - xlogy(part, part).sum(axis=-1)

    def best_cut(start: int, stop: int) -> list[tuple[float, int, int, int]]:
        """[(gain, start, cut, stop)] for the best cut of a range of values, or [] if it fails."""
        below, above = counts[start:stop].cumsum(axis=0), counts[start:stop][::-1].cumsum(axis=0)
        whole, below, above = below[-1], below[:-1], above[-2::-1]
        if not len(below) or whole.sum() <= 1:
            return []
        gains = entropy(whole) - entropy(below) - entropy(above)
        if (gain := float(gains[at := int(gains.argmax())])) <= 0:
            return []
        own, *parts = (
            np.count_nonzero(x) * entropy(x) / (x.sum() or 1) for x in (whole, below[at], above[at])
        )
        cost = math.log(whole.sum() - 1) + math.log(3 ** int(np.count_nonzero(whole)) - 2)
        return [(gain, start, start + at + 1, stop)] * bool(gain > cost - own + sum(parts))

    places, open_cuts = [], best_cut(0, len(counts))
    while open_cuts and len(places) + 1 < bins:
        open_cuts.sort()
        _, start, place, stop = open_cuts.pop()
        places.append(place)
        open_cuts += best_cut(start, place) + best_cut(place, stop)
    return places


def _plainest(low: float, high: float) -> float:
    """The number with the fewest digits in (low, high], to serve as an edge between the two."""
    middle = low / 2 + high / 2
    first = -math.ceil(math.log10(max(abs(low), abs(high)))) - 1
    rounded = (round(x, digits) for digits in range(first, first + 19) for x in (middle, high))
    return next((edge for edge in rounded if low < edge <= high), high)


def with_means(
    name: str, bands: Bands, numbers: np.ndarray, codes: np.ndarray, weights: np.ndarray | None
) -> tuple[Label, ...]:
    """Bands as numeric states, each with a value to stand for it.

    That is its middle. An open band has none, so if there is one, every band takes the mean of its
    cases.
    """
    seen = np.isfinite(numbers) & (codes >= 0)
    if bands.middles is not None or not seen.any():
        return numeric_states(bands, name)
    own = np.ones(seen.sum()) if weights is None else weights[seen]
    sums, totals = (np.bincount(codes[seen], x, len(bands)) for x in (own * numbers[seen], own))
    # A band without cases takes an edge.
    edges = np.where(np.isfinite(bands.edges[:-1]), bands.edges[:-1], bands.edges[1:])
    means = np.divide(sums, totals, out=np.nan_to_num(edges), where=totals > 0)
    return numeric_states(bands, name, [float(f"{mean:.6g}") for mean in means])
