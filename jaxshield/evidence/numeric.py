"""A column of measurements as numbers, and as the codes of a node's bands, at array speed."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.cases import BLANK
from jaxshield.evidence.frames import Column, LazyColumn, Table, read_texts, typed_numbers
from jaxshield.evidence.texts import Texts, as_lines
from jaxshield.model.bands import OUTSIDE
from jaxshield.model.labels import LabelIndex, plain, text_key
from jaxshield.model.numerals import all_readings, readings
from jaxshield.tracing import Array, namespace

_UNSURE = OUTSIDE - 1
"""The code of a numeral whose two readings lie in different bands."""


class Numerals(NamedTuple):
    """The numbers that the values of a column stand for. Each field is (values,)."""

    numbers: np.ndarray
    """The likelier reading, or NaN for a value that is no number."""
    others: np.ndarray
    """The second reading, where the column allows one, as 1,234 may be 1234. Otherwise NaN."""
    doubted: np.ndarray
    """Where the second reading is likely enough to refuse the value even if it lies in no band."""


def _readings(values: Sequence[Any] | bytes) -> tuple[np.ndarray, np.ndarray]:
    """`readings` of many values, or of `Texts.lines`."""
    if isinstance(values, bytes):
        return all_readings(values)
    point, comma = all_readings(as_lines([x if isinstance(x, str) else "" for x in values]))
    for place, value in enumerate(values):
        if not isinstance(value, str):
            point[place], comma[place] = readings(value)
    return point, comma


def read_numerals(table: Table, values: Sequence[Any] | bytes) -> Numerals:
    """A column's values as numbers, by the decimal mark that the table names or the values show.

    docs/tables.md lists the rules, under "Numbers".
    """
    point, comma = _readings(values)
    numbers, others = np.fmin(point, comma), np.full(len(point), np.nan)
    if table.decimal is not None:
        return Numerals(point if table.decimal == "." else comma, others, others > 0)
    # Whether some cell can be read only with a decimal point, and some only with a comma.
    shown = [bool((np.isnan(b) & ~np.isnan(a)).any()) for a, b in [(point, comma), (comma, point)]]
    ambiguous = (point != comma) & ~np.isnan(point) & ~np.isnan(comma)
    if shown[0] != shown[1]:
        numbers[ambiguous] = (point if shown[0] else comma)[ambiguous]
        return Numerals(numbers, others, others > 0)
    # The smaller reading takes the mark for a decimal one.
    pointed = abs(point) < abs(comma)
    numbers[ambiguous] = np.where(pointed, point, comma)[ambiguous]
    # Beside whole numbers, as in 950 and 1,234, a mark may well part the thousands.
    mixed = any(shown) or point[point == comma].any()
    likely_decimal = pointed & table.usual_point & (not any(shown))
    unsettled = ambiguous & (mixed | ~likely_decimal)
    others[unsettled] = np.where(pointed, comma, point)[unsettled]
    return Numerals(
        numbers, others, unsettled & (mixed | (table.usual_point & ~pointed)) & ~likely_decimal
    )


def _two_readings(table: Table, row: int, value: Any, number: float, other: float) -> EvidenceError:
    """The error for a numeral that may be either of two numbers."""
    return EvidenceError(
        f"In {table.describe_row(row)}, {value!r} may be {number:g} or {other:g}. Write numbers "
        'without a mark between the thousands, or name a table\'s decimal mark: decimal="." or '
        'decimal=",".'
    )


def column_numbers(table: Table, read: Callable[[], Column]) -> np.ndarray:
    """One of a table's columns as (rows,) numbers, with NaN wherever a cell is not one."""
    if (numbers := typed_numbers(read)) is not None:
        return numbers
    column = read()
    numbers, others, _ = read_numerals(table, column.values)
    if (row := column.first_row(~np.isnan(others))) is not None:
        place = int(column.positions[row])
        raise _two_readings(table, row, column.values[place], numbers[place], others[place])
    return np.append(numbers, np.nan)[column.positions]


def numeric_labels(states: LabelIndex, dtype: np.dtype) -> dict[int, np.generic]:
    """`{position: value}` for the labels that a number or boolean of this type can equal."""
    numbers = [key for key in map(text_key, states.labels) if isinstance(key, Decimal)]
    if dtype.kind == "b":
        candidates = [False, True]
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        candidates = [int(number) for number in numbers if limits.min <= number <= limits.max]
    elif dtype.kind == "f":
        candidates = [float(n) for n in numbers if abs(n) <= float(np.finfo(dtype).max)]
    else:
        candidates = []
    values = np.array(candidates, dtype)
    return {position: v for v in values if (position := states.find(v)) is not None}


def band_codes(numbers: Array, states: LabelIndex) -> Array:
    """`Bands.codes` for a node's states, except that a number equal to a label gets that state."""
    assert states.bands is not None
    codes = states.bands.codes(numbers)
    for position, label in numeric_labels(states, np.dtype(numbers.dtype)).items():
        codes = namespace(numbers).where(numbers == label, position, codes)
    return codes


def encode_numbers(table: Table, name: Any, numbers: np.ndarray, states: LabelIndex) -> np.ndarray:
    """(rows,): the band of each number in a column of a numeric type, or -1 for a blank."""
    codes = _codes(table, name, numbers, states)
    if len(codes) and codes[row := int(codes.argmin())] == OUTSIDE:
        raise _outside(table, row, name, plain(numbers[row]), states)
    return codes


def encode_numerals(
    table: Table, name: Any, read: Callable[[], Column], states: LabelIndex
) -> tuple[np.ndarray, Column]:
    """Band the numbers in a column of text or of mixed values.

    Returns:
        The codes, (rows,), with -1 in the rows that hold no number. And a column in which only
            those rows are filled, to be matched as labels.
    """
    lines = read.source if isinstance(read, LazyColumn) and isinstance(read.source, bytes) else None
    # A label or a named blank that looks like a number goes by its text, and not by its size.
    spelled = {x for x in (*states.labels, *table.blanks.get(name, ())) if isinstance(x, str)}
    spelled = {text for text in spelled if not np.isnan(readings(text)).all()}
    if lines is not None and not spelled:
        # Band every cell of a file, which is faster than finding the distinct ones first.
        codes, is_number = _numeral_codes(table, name, read_numerals(table, lines), states)
        if (codes > OUTSIDE).all():
            rest, places = (
                read_texts(Texts.of_lines(lines)[~is_number].lines()),
                -np.ones_like(codes),
            )
            places[~is_number] = rest.positions
            return codes, Column(rest.values, places)
    column = read()
    numbers, others, _ = numerals = read_numerals(table, column.values)
    if spelled:
        numbers[[isinstance(x, str) and x.strip() in spelled for x in column.values]] = np.nan
    codes, is_number = _numeral_codes(table, name, numerals, states)
    if (row := column.first_row(codes <= OUTSIDE)) is not None:
        value = column.values[place := int(column.positions[row])]
        if codes[place] == _UNSURE:
            raise _two_readings(table, row, value, numbers[place], others[place])
        raise _outside(table, row, name, value, states)
    places = np.append(np.where(is_number, -1, np.cumsum(~is_number) - 1), -1)
    rest = Column(list(compress(column.values, (~is_number).tolist())), places[column.positions])
    return np.append(codes, BLANK)[column.positions], rest


def _numeral_codes(
    table: Table, name: Any, numerals: Numerals, states: LabelIndex
) -> tuple[np.ndarray, np.ndarray]:
    """The code of each value, which may be `OUTSIDE` or `_UNSURE`, and whether it is a number."""
    numbers, others, doubted = numerals
    is_number, codes = ~np.isnan(numbers), _codes(table, name, numbers, states)
    unsettled = np.flatnonzero(is_number & ~np.isnan(others))
    second = _codes(table, name, others[unsettled], states)
    codes[unsettled[(second != codes[unsettled]) & (doubted[unsettled] | (second != OUTSIDE))]] = (
        _UNSURE
    )
    return codes, is_number


def _codes(table: Table, name: Any, numbers: np.ndarray, states: LabelIndex) -> np.ndarray:
    """`band_codes`, with -1 for the numbers that the caller has named as blanks."""
    codes = np.asarray(band_codes(numbers, states))
    for blank in table.blanks.get(name, ()):
        codes[numbers == readings(blank)[0]] = BLANK
    return codes


def _outside(table: Table, row: int, name: Any, value: Any, states: LabelIndex) -> EvidenceError:
    assert states.bands is not None
    return EvidenceError(
        f"In {table.describe_row(row)}, {value!r} is outside the bands of {name!r}, which run "
        f"{states.bands.span}. Correct it, widen the bands, or if it marks a blank in a table, "
        "list it in blanks=."
    )
