"""Reading numbers as people write them, with a decimal point or comma, and never by a guess."""

import math
import re
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

_GROUPING = " '\u2019\u00a0\u202f\u2009"
"""What may separate thousands, besides a comma or a point: spaces and apostrophes."""
_TO_ASCII = str.maketrans("\u2212\uff0d\uff0e\uff0c", "--.,")  # A minus, and full-width forms.
_PLAIN = re.compile(r"[+-]?(\d+|\d*\.\d+|\d+\.)(e[+-]?\d+)?|[+-]?inf(inity)?", re.IGNORECASE)
_GROUPED = re.compile(rf"[+-]?[1-9]\d{{0,2}}([,{_GROUPING}])\d{{3}}(?:\1\d{{3}})*(\.\d*)?")
_SWAP = str.maketrans(",.", ".,")

# A weight for each byte. The weights of a text add up to 0 if it is all digits, to _POINT or _COMMA
# if it has one such mark among its digits, and otherwise to more.
_POINT, _COMMA = 2, 3
_WEIGHTS = np.full(256, _COMMA + 1, np.uint8)
_WEIGHTS[list(b"0123456789.,")] = [0] * 10 + [_POINT, _COMMA]


def as_float(number: Any) -> float:
    """A number as a Python float. A narrower one goes by its shortest decimal digits.

    So the float32 0.1 gives 0.1, and not 0.10000000149.
    """
    narrow = isinstance(number, np.floating) and number.itemsize < 8
    return float(str(number) if narrow else number)


def read_number(text: str, decimal: str) -> float:
    """The number that a text spells with this decimal mark, or NaN if it spells none.

    The other mark, a space or an apostrophe may separate the thousands.
    """
    text = text.strip().translate(_TO_ASCII)
    text = text.translate(_SWAP) if decimal == "," else text
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    return float(text) if _PLAIN.fullmatch(text) else math.nan


def readings(value: Any) -> tuple[float, float]:
    """The numbers that a value stands for with a decimal point and with a decimal comma.

    "1,234" gives (1234, 1.234), "0,5" gives (NaN, 0.5), and a word gives NaN for both.
    """
    if isinstance(value, str):
        return read_number(value, "."), read_number(value, ",")
    if isinstance(value, Real | Decimal) and not isinstance(value, bool):
        try:
            return float(value), float(value)
        except OverflowError:
            pass
    return math.nan, math.nan


def all_readings(lines: bytes) -> tuple[np.ndarray, np.ndarray]:
    """`readings` of many texts, as two arrays (texts,). Each is in UTF-8 and ends in a line feed.

    Texts of digits with at most a minus and one mark are parsed in one call of NumPy. Any other
    goes through `readings`, once for each distinct text.
    """
    chars = np.frombuffer(lines, np.uint8)
    stops = np.flatnonzero(chars == ord("\n"))
    starts = np.append(0, stops + 1)[:-1]
    lengths = stops - starts
    signed, weights = chars[starts] == ord("-"), _WEIGHTS.take(chars)
    ends_in_digit = weights[stops - 1] == 0
    weights[stops] = weights[starts[signed]] = 0
    marks = np.add.reduceat(weights, starts, dtype=np.intp)
    usual = (marks <= _COMMA) & ends_in_digit
    # Two readings, as of 1,234: one to three digits, a mark, and three more.
    length = lengths - signed
    ambiguous = usual & (length >= 5) & (length <= 7) & (chars[starts + signed] != ord("0"))
    ambiguous[ambiguous] = weights[stops[ambiguous] - 4] > 0
    digits = lines if usual.all() else chars[usual.repeat(lengths + 1)].tobytes()
    numbers = np.full(len(stops), np.nan)
    numbers[usual] = np.fromstring(digits.replace(b",", b"."), sep=" ")
    grouped = np.where(ambiguous, np.round(1000 * np.where(ambiguous, numbers, 0)), np.nan)
    point, comma = (np.where(marks == other, grouped, numbers) for other in (_COMMA, _POINT))
    if (unusual := ~usual & (lengths > 0)).any():
        texts = chars[unusual.repeat(lengths + 1)].tobytes().decode().split("\n")[:-1]
        point[unusual], comma[unusual] = np.transpose(list(map(cache(readings), texts)))
    return point, comma
