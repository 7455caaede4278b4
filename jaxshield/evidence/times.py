"""A column of times, as numbers or dates that can be put in order."""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from jaxshield.errors import EvidenceError, OptionError
from jaxshield.evidence.frames import Column, Table
from jaxshield.evidence.numeric import column_numbers
from jaxshield.model.numerals import readings

_CLOCK = r"(?:\d{1,5} days? )?\d{1,3}:[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
"""A time of day or a duration, such as "14:30" or "2 days 01:00:05"."""
_HALF_DAY = r"(?i)(?<![\d:])(0?[1-9]|1[0-2])((?::\d\d){1,2}(?:\.\d+)?)\s?([ap])\.?m\b\.?"
"""A time on the 12-hour clock, such as "2:30 pm". Its groups are the hour, the rest, and a or p."""
_CALENDAR = re.compile(r"([1-9]\d{0,3})? ?(?:(M[SE]?|months?)|(Q[SE]?|quarters?)|Y[SE]?|years?)")
"""A step in calendar units, such as "3M", "quarter" or "2 years"."""
_NUMERIC_DATES = {"%Y%m%d": (10**4, "1D"), "%Y%m": (100, "1M")}
"""Formats of dates that are whole numbers too: what a year adds to one, and its usual step."""
_ZONE = r":\d\d(?:\.\d+)? ?(?:[Zz]|[+-]\d\d(?::?\d\d)?)$"
"""A time zone at the end of a time, such as "Z" or "+01:00"."""
_FORMS = "Write times as numbers, such as 12 or 0.5, or as in 2024-01-31 or 2024-01-31 14:30."

Where = Callable[[int], str]
"""Names the first row that holds the value at a position."""


def is_dated(index: Any) -> bool:
    """Whether this is an index of dates, periods or durations."""
    return isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)


def as_ticks(times: pd.Index) -> Any:
    """Times whose differences can be divided by `step_size`: periods become their ordinals."""
    return times.asi8 if isinstance(times, pd.PeriodIndex) else times  # pyright: ignore[reportAttributeAccessIssue]


def read_times(table: Table, values: list[Any], where: Where, every: Any) -> pd.Index:
    """The distinct cells of a table's column as numbers, dates, durations or periods.

    Months differ in length, so where `every` counts them, dates become periods.
    """
    times = pd.Index(values, tupleize_cols=False)
    if times.dtype.kind not in "iufMm" and not isinstance(times, pd.PeriodIndex):
        times = _parse(table, pd.Index([str(x).strip() for x in values], dtype=object), where)
    if times.dtype.kind == "f":
        _refuse_any(~np.isfinite(times), times, where)
        if (times == np.round(times)).all() and np.abs(times).max() < 2**62:
            times = times.astype(np.int64)
    if times.dtype.kind in "iu":
        times = _as_dates(times, where, every)
    if isinstance(times, pd.DatetimeIndex) and (calendar := _calendar(every)):
        return times.tz_localize(None).to_period(calendar[1])
    return times


def _as_dates(numbers: pd.Index, where: Where, every: Any) -> pd.Index:
    """Numbers such as 20240131 as dates, if `every` is a duration. Other numbers as they are."""
    for form, (year, step) in _NUMERIC_DATES.items():
        if not 1900 * year <= numbers.min() <= numbers.max() < 2100 * year:
            continue
        dates = pd.to_datetime(numbers.astype(str), format=form, errors="coerce")
        if dates.hasnans:
            continue
        if every is None and numbers.min() // 100 != numbers.max() // 100:
            raise EvidenceError(
                f"In {where(0)}, the time {numbers[0]} may be a date or a number, which leave "
                f'different gaps. Pass every="{step}" for dates, or every=1 for numbers.'
            )
        if every is not None and np.isnan(readings(str(every))).all():
            return dates
    return numbers


def _calendar(every: Any) -> tuple[int, str] | None:
    """The count and the pandas frequency of a step such as "3M" or "year". None for other steps."""
    if not (found := _CALENDAR.fullmatch(str(every).strip())):
        return None
    return int(found[1] or 1), "M" if found[2] else "Q" if found[3] else "Y"


def _in_24_hours(time: re.Match[str]) -> str:
    return f"{int(time[1]) % 12 + 12 * (time[3] in 'pP'):02}{time[2]}"


def _parse(table: Table, texts: pd.Index, where: Where) -> pd.Index:
    """Cells of text as times, all of the kind of the first: numbers, durations or dates."""
    if not np.isnan(readings(texts[0])).all():
        with suppress(ValueError, OverflowError):  # A float would lose a long number's last digits.
            return texts.astype(np.int64)
        column = Column(texts.tolist(), np.arange(len(texts)))
        numbers = column_numbers(table._replace(describe_row=where), lambda: column)
        _refuse_any(np.isnan(numbers), texts, where)
        return pd.Index(numbers)
    typed = texts
    if re.search(_HALF_DAY, texts[0]):
        texts = texts.str.replace(_HALF_DAY, _in_24_hours, regex=True)
    if re.fullmatch(_CLOCK, texts[0]):
        _refuse_any(~texts.str.fullmatch(_CLOCK), typed, where)
        return pd.to_timedelta(texts.where(texts.str.count(":") == 2, texts + ":00"))
    _refuse_any(texts.isin(["now", "today"]), typed, where)  # pandas would read the clock.
    zoned = np.asarray(texts.str.contains(_ZONE))
    if zoned.any() and not zoned.all():
        place = int(zoned.argmin())
        raise EvidenceError(
            f"In {where(place)}, the time {texts[place]!r} has no time zone, and others have one. "
            "Give all of them one, or none."
        )
    found = [
        pd.to_datetime(texts, format=form, errors="coerce", utc=bool(zoned.any()))
        for form in _date_formats(texts[0])
    ]
    best = min(found, key=lambda dates: dates.isna().sum())
    _refuse_any(best.isna(), typed, where)
    for other in found:
        if not other.hasnans and (differs := np.asarray(other != best)).any():
            place = int(differs.argmax())
            raise EvidenceError(
                f"In {where(place)}, the date {typed[place]!r} may have the day or the month "
                "first, and no other date tells which. Write dates as in 2024-01-31."
            )
    return best


def _date_formats(text: str) -> list[str]:
    """The formats that a date may be in. With dots, the day comes before the month."""
    if re.match(r"\d{4}-", text):
        return ["ISO8601"]
    dotted, year_first = re.match(r"\d\d?\.", text), re.match(r"\d{4}", text)
    orders = [True] if dotted else [False] if year_first else [False, True]
    with warnings.catch_warnings(action="ignore"):  # pandas warns if only the other order fits.
        forms = [guess_datetime_format(text, dayfirst=order) for order in orders]
    found = [form for form in forms if form and "%Y" in form]
    # "May" is the month's short name too.
    return found + [form.replace("%B", "%b") for form in found if "%B" in form] or ["ISO8601"]


def _refuse_any(wrong: Any, values: pd.Index, where: Where) -> None:
    """Raise for the first of the `values` that is `wrong`, and name its row."""
    if np.any(wrong):
        place = int(np.argmax(wrong))
        raise EvidenceError(
            f"In {where(place)}, {str(values[place])!r} is not a time like the others. {_FORMS}"
        )


def step_size(times: pd.Index, every: Any) -> Any:
    """The time from one step to the next, or None if each row is simply the next step.

    For periods it is a difference of their ordinals.
    """
    dated = times.dtype.kind in "Mm"
    span = times.freq.n if isinstance(times, pd.PeriodIndex) else None
    if every is None:
        return None if dated or times.dtype.kind == "f" else span or 1
    size: Any = None
    try:
        if calendar := _calendar(every):
            size = calendar[0] if times.dtype == pd.PeriodDtype(calendar[1]) else None
        elif dated and isinstance(every, str):
            counted = "1" + every if every.isalpha() else every
            size = pd.Timedelta(counted) if re.search(r"[a-zA-Z:]", every) else None
        elif dated:
            bare = isinstance(every, Real) and not isinstance(every, np.timedelta64)
            size = None if bare else pd.Timedelta(every)
        elif not isinstance(every, bool) and np.isfinite(number := float(every)):
            whole = number.is_integer() and number < 2**62
            size = int(number) * (span or 1) if whole else None if span else number
    except (TypeError, ValueError):
        pass
    if size is None or not size > 0 * size:
        kind = 'a duration such as "15min" or "1D"' if dated else "a number above 0"
        raise OptionError(f"For these times, every must be {kind}, not {every!r}.")
    return size
