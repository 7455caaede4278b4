"""Matching what a user wrote to a state or a name: by value, else by text, never by position."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from difflib import get_close_matches
from enum import Enum
from functools import cached_property
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.numerals import as_float, readings

Label = str | int | bool

_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,4})?")
_SPACE = re.compile(r"(?<!\d)\s+|\s+(?!\d)")
"""White space, except between two digits: "1 2" must stay apart from "12"."""
_INTERVAL = re.compile(r"([(\[])([^,]+),([^,]+)([)\]])")
"""A band as `pandas.cut` writes it, such as "(0, 5]"."""
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[t ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)? ?(z|[+-][\d:]{2,5})?")
_ZERO_TIME = re.compile(r"(?<=days) \+?00:00:00$|(?<=:\d\d:\d\d)\.0+$")
"""What may be left off a duration: "00:00:00" after its days, or ".000" after its seconds."""
_FRACTION = re.compile(r"[+-]?\d*\.\d*[1-9]0*")
"""A decimal that is not a whole number."""
_FLOAT32_DIGITS = 9
"""The significant digits that identify any float32."""
_LABEL_TYPES = frozenset([str, int, bool])
TRUTH_VALUES = frozenset(["yes", "no", "true", "false", "on", "off", "ok"])
"""Words that are known to be words, although some are as short as a code such as "EU"."""


def plain(value: Any) -> Any:
    """The Python value of a NumPy scalar, where there is one that means the same."""
    if not isinstance(value, np.generic) or isinstance(value, np.datetime64 | np.timedelta64):
        return value
    fraction = isinstance(value, np.floating) and not float(value).is_integer()
    return as_float(value) if fraction else value.item()


def is_missing(value: Any) -> bool:
    """Whether a value is None, NaN, or NumPy's or pandas' marker for a missing value."""
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def as_label(value: Any) -> Label:
    """The label that a value stands for, in learning and in querying alike.

    Text, integers and booleans are themselves. A whole float is an integer, since blanks turn a
    column of integers into floats. Anything else is its text, as pandas writes it to a CSV file.
    A missing value is the empty text.
    """
    if type(value) in _LABEL_TYPES:
        return value
    if is_missing(value):
        return ""
    value = plain(value)
    if isinstance(value, Enum) and isinstance(value, str | int | float):
        return as_label(value.value)
    if isinstance(value, str | int):
        return value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, tuple):
        return str(tuple(map(plain, value)))
    if isinstance(value, np.datetime64 | np.timedelta64 | timedelta):
        import pandas as pd

        value = pd.Timestamp(value) if isinstance(value, np.datetime64) else pd.Timedelta(value)
    text = str(value)
    return text.removesuffix(" 00:00:00") if isinstance(value, datetime | timedelta) else text


def value_key(label: Any) -> Any:
    """A dictionary key that keeps booleans apart from 0 and 1."""
    return (label,) if isinstance(label, bool) else label


def state_mask(states: Sequence[Label], chosen: Iterable[Label]) -> np.ndarray:
    """(states,): which states are among the `chosen` ones, which are spelled exactly alike."""
    keys = set(map(value_key, chosen))
    return np.array([value_key(state) in keys for state in states])


def none_moved(places: Sequence[int | None]) -> bool:
    """Whether no label has changed its place, given where each stood before, or None if nowhere."""
    return all(before in (None, now) for now, before in enumerate(places))


def text_key(label: Any) -> str | Decimal:
    """A key under which different spellings of one label are equal.

    It ignores spaces and letter case, and how numbers, ISO times and intervals are written. The key
    of a number is a `Decimal`.
    """
    text = unicodedata.normalize("NFC", str(label)).strip().casefold()
    if not text[:1].isalpha():
        if _NUMBER.fullmatch(text):
            return _number(text)
        if band := _INTERVAL.fullmatch(text):
            edges = [text_key(edge) for edge in band.group(2, 3)]
            low, high = (e.normalize() + 0 if isinstance(e, Decimal) else e for e in edges)
            return f"{band[1]}{low},{high}{band[4]}"
        text = _timestamp(text) if _TIMESTAMP.fullmatch(text) else _ZERO_TIME.sub("", text)
    return _SPACE.sub("", text)


def _number(text: str) -> Decimal:
    """The number that a text spells. "0.10000000149011612", a widened float32, gives 0.1."""
    number = Decimal(text)
    if len(text) > _FLOAT32_DIGITS + 1 and 1e-37 < abs(wide := float(text)) < 2**23:
        narrow = np.float32(wide)
        if float(narrow) == wide and Decimal(repr(wide)) == number:
            return Decimal(str(narrow))
    return number


def _timestamp(text: str) -> str:
    """One spelling for a date and time in ISO 8601. A bare date stands for its midnight."""
    try:
        moment = datetime.fromisoformat(text.upper())
        return str(as_label(moment.astimezone(UTC) if moment.tzinfo else moment))
    except (ValueError, OverflowError):
        return text


def is_one_word(spellings: Iterable[str]) -> bool:
    """Whether texts that differ in letter case are one word, and not codes such as AA and Aa.

    They are if each is in small letters, in capitals or capitalised, and the word has more than two
    distinct letters or is one of `TRUTH_VALUES`.
    """
    spellings = {" ".join(text.split()) for text in spellings}
    word = min(spellings).lower()
    usual = spellings <= {word, word.upper(), word.title(), word.capitalize()}
    long = len(set(filter(str.isalpha, word))) > 2 or word in TRUTH_VALUES
    return len(spellings) == 1 or (usual and long)


def _may_be_two_codes(first: str, second: Label) -> bool:
    """Whether two texts differ as 1.1 and 1.10 do, which may be sections or versions."""
    if not (isinstance(second, str) and _FRACTION.fullmatch(first := first.strip())):
        return False
    return first != (second := second.strip()) and first.rstrip("0") == second.rstrip("0")


class AnyOf:
    """Several states of one node: the base of what `one_of` returns, for models to recognise."""

    labels: tuple[Label, ...]


class LabelIndex:
    """Finds the position of a label in a sequence, however it is spelled.

    Attributes:
        labels: the sequence.
        bands: the `Bands` of a numeric node's states, else None.
        by_value: `{value_key(label): position}`, for labels that are spelled exactly.
    """

    def __init__(self, labels: Sequence[Label]) -> None:
        self.labels = labels
        self.bands = getattr(labels, "bands", None)
        self.by_value: dict[Any, int] = {value_key(label): i for i, label in enumerate(labels)}

    @cached_property
    def _by_text(self) -> dict[str | Decimal, int | None]:
        """`{text_key(label): position}`, with None for a key that several labels share."""
        found: dict[str | Decimal, int | None] = {}
        for position, label in enumerate(self.labels):
            key = text_key(label)
            found[key] = None if key in found else position
        return found

    def find(self, label: Any) -> int | None:
        """The position that `label` stands for, or None if no single one fits."""
        if isinstance(label, Enum):
            spellings = (as_label(label), label.name, label.value, str(label))
            return next((p for p in map(self.find, spellings) if p is not None), None)
        written = isinstance(label, str)
        if type(label) is not str:
            if is_missing(label):
                return None
            label = as_label(label)
        position = self.by_value.get(value_key(label))
        if position is None:
            # Among "1" and "01", both " 1" and the number 1 mean the first.
            position = self.by_value.get(unicodedata.normalize("NFC", str(label)).strip())
        if position is None:
            position = self._by_text.get(text_key(label))
            if written and position is not None:
                return None if _may_be_two_codes(str(label), self.labels[position]) else position
        return position

    def match(self, value: Any) -> int | None:
        """As `find`, and failing that the band that a number lies in.

        None also for a numeral such as "1,234" whose two readings give different answers.
        """
        if (position := self.find(value)) is not None:
            return position
        point, comma = readings(plain(value))
        if math.isnan(point) and not math.isnan(comma):
            if (position := self.find(comma)) is not None:
                return position
            point = comma
        if self.bands is None:
            return None
        code, other = self.bands.codes([point, comma]).tolist()
        # 1.234 is a decimal unless 1234 lies in another band. 1,234 needs both readings in one.
        sure = code == other or (other < 0 and not abs(comma) < abs(point))
        return code if sure and code >= 0 else None

    def positions(self, labels: Iterable[Any], name: str, subject: str) -> list[int]:
        """The sorted, distinct positions that `match` finds for some labels or numbers.

        Args:
            name, subject: the node, and the words that start the error for an unknown label.
        """
        found = set()
        for label in labels:
            if (position := self.match(label)) is None:
                raise ModelError(f"{subject} {label!r}, which {self.fault(label, name)}")
            found.add(position)
        return sorted(found)

    def fault(self, value: Any, name: Any) -> str:
        """Why `match` finds no state of the node `name`, as a message to follow the value."""
        point, comma = readings(plain(value))
        if self.bands is None:
            return f"is not a state of {name!r}. {self.advice(value)}"
        if math.isnan(point) and math.isnan(comma):
            span = self.bands.span
            return f"is neither a state of {name!r} nor a number {span}. {self.advice(value)}"
        if abs(point - comma) > 0 and max(self.bands.codes([point, comma])) >= 0:
            return (
                f"may be {point:g} or {comma:g} for {name!r}, whose bands run {self.bands.span}. "
                "Write it without a mark between the thousands, or with more or fewer decimals."
            )
        return f"is outside the bands of {name!r}, which run {self.bands.span}."

    def advice(self, label: Any) -> str:
        """A sentence with the valid choices, the nearest to `label` first."""
        near = get_close_matches(str(label), [str(known) for known in self.labels[:5000]], n=1)
        guess = f"Did you mean {near[0]!r}? " if near else ""
        return f"{guess}The choices are {listing(self.labels)}."


def as_tuple(items: Any, what: str) -> tuple[Any, ...]:
    """The items of an ordered collection. A lone string or a set would be misread."""
    if type(items) not in (tuple, list) and (
        isinstance(items, str | bytes | set | frozenset)
        or not isinstance(items, Iterable)
        or getattr(items, "ndim", None) == 0
    ):
        raise ModelError(f"{what} must be a list, in order, not {items!r}.")
    return tuple(items)


def check_distinct(items: Sequence[Any], what: str) -> None:
    """Refuse a repeated item."""
    if len(set(items)) < len(items):
        counts = Counter(map(value_key, items))
        for item in items:
            if counts[value_key(item)] > 1:
                raise ModelError(f"{what} hold a duplicate, {item!r}. List each once.")


def check_names(names: Any, what: str) -> tuple[str, ...]:
    """Distinct node names, as a tuple."""
    names = as_tuple(names, what)
    for name in names:
        if not isinstance(name, str):
            raise ModelError(f"{what} must be names, as text, but one is {name!r}.")
    check_distinct(names, what)
    return names


def check_states(states: Any, name: str) -> tuple[Label, ...]:
    """The distinct labels of a node, as a tuple."""
    what = f"The states of {name!r}"
    states = as_tuple(states, what)
    if states and _LABEL_TYPES.issuperset(map(type, states)) and len(set(states)) == len(states):
        return states
    states = tuple(map(plain, states))
    if not states:
        raise ModelError(f"Node {name!r} has no states. Give it at least one.")
    for state in states:
        if not isinstance(state, str | int):
            raise ModelError(f"{what} must be text, integers or booleans, but one is {state!r}.")
    check_distinct(states, what)
    return states


def one_or_many(labels: Any) -> tuple[Any, ...]:
    """A label, or a collection of them, as a tuple."""
    if isinstance(labels, AnyOf):
        return labels.labels
    if isinstance(labels, list | tuple | range | Set | Mapping) or getattr(labels, "ndim", 0):
        return tuple(map(plain, labels))
    return (plain(labels),)
