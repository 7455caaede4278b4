"""Cleaning a table that no model describes: its blanks, spellings, and rows that are no cases.

With a model, a stray cell is an error because it is not one of the states. Without one it would
silently become a state, so these checks look for the usual kinds.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError, listing, spelled
from jaxshield.evidence.blanks import is_blank_word, is_empty, is_named, may_be_state
from jaxshield.evidence.columns import notify_blanks
from jaxshield.evidence.frames import Column, Table
from jaxshield.evidence.totals import TOTAL
from jaxshield.model.labels import Label, is_one_word
from jaxshield.text import notify

_WHOLE = re.compile(r"-?\d+(\.0)?")
_NUMBER = re.compile(r"[+-]?[\d.,]*\d(e[+-]?\d+)?%?", re.IGNORECASE)
_BOUND = re.compile(r"[<>≤≥~=+ .,-]*\d")
"""The start of a number, or of a state such as 5+ or <1."""


def how_to_declare() -> str:
    """For a remedy: the way to declare a column's states, for which no command has a flag."""
    return f"with learn.read_cases(data, states=...){spelled('', ' in Python')}"


def without_blanks(table: Table, name: Any, column: Column) -> Column:
    """The column with position -1 in its blank cells, and without their values.

    A word such as "NA" that may be either a blank or a state is an error.
    """
    named = table.blanks.get(name)
    if named is None:
        # No mark for a blank ends in a digit. That spares the full test for most measurements.
        blank = [
            not (type(value) is str and value[-1:].isdigit())
            and (is_empty(value) or is_blank_word(value))
            for value in column.values
        ]
    else:
        blank = [is_empty(value) or is_named(value, named) for value in column.values]
    if not any(blank):
        return column
    places = np.flatnonzero(blank).tolist()
    values = [value for value, gone in zip(column.values, blank, strict=True) if not gone]
    if named is None:
        _refuse_doubtful_blanks(name, column, places, values)
        notify_blanks(name, column, places)
    codes = np.append(np.where(blank, -1, np.cumsum(np.logical_not(blank)) - 1), -1)
    return Column(values, codes[column.positions])


def _refuse_doubtful_blanks(name: Any, column: Column, places: list[int], rest: list[Any]) -> None:
    """Refuse the words for a blank, at `places` among the values, that fit in with the `rest`."""
    words = {p: column.values[p].strip() for p in places if not is_empty(column.values[p])}
    others = [str(value).strip() for value in rest]
    for place, word in words.items():
        if may_be_state(word, others):
            surely = [other for other in words.values() if other != word]
            raise EvidenceError(
                f"In the column {name!r}, {column.counts()[place]:,} cells hold {word!r}, which "
                f"may be a blank or a state like {listing(others, 3)}. Name the blanks: "
                f"blanks={{{name!r}: {surely}}} makes it a state, and "
                f"blanks={{{name!r}: {[*surely, word]}}} a blank."
            )


def one_spelling(name: Any, column: Column) -> Column:
    """A file's column of text, with the commonest spelling for words that differ in nothing else.

    Numerals are never joined, since 1.1 and 1.10 may be codes. Nor is anything in a column whose
    letter case may carry meaning, as it does in AA, Aa and aa.
    """
    texts = [unicodedata.normalize("NFC", value.strip()) for value in column.values]
    # pandas writes whole numbers as 1.0 once their column has a blank.
    if all(map(_WHOLE.fullmatch, texts)):
        texts = [text.removesuffix(".0") for text in texts]
    counts: Counter[str] = Counter()
    for text, times in zip(texts, column.counts().tolist(), strict=True):
        counts[text] += times
    groups: dict[str, list[str]] = defaultdict(list)
    for text, _ in counts.most_common():
        groups[" ".join(text.casefold().split())].append(text)
    varied = [group for group in groups.values() if len(group) > 1]
    if varied and len(groups) > 1 and all(map(is_one_word, varied)):
        commonest = {text: group[0] for group in varied for text in group[1:]}
        notify("In %r, read as other spellings of its values: %s.", name, listing(commonest))
        texts = [commonest.get(text, text) for text in texts]
    tidied: dict[str, int] = defaultdict(count().__next__)
    codes = [tidied[text] for text in texts]
    return Column(list(tidied), np.array([*codes, -1], np.intp)[column.positions])


def check_totals(table: Table, name: Any, column: Column) -> None:
    """Refuse a grand total, and give notice of a word that may mark totals or be a state."""
    for place, value in enumerate(column.values):
        word = value.strip(" :*=").lower() if isinstance(value, str) else ""
        if not (TOTAL.fullmatch(word) or word == "all"):
            continue
        rows = np.flatnonzero(column.positions == place)
        if not len(rows) or (word == "all" and len(rows) > 1):
            continue
        message = (
            f"In {table.describe_row(int(rows[0]))}, {value!r} may mark totals, which are no case. "
            f"Remove such rows, or if that is a state of {name!r}, declare its states "
            f"{how_to_declare()}."
        )
        if word.startswith("grand"):
            raise EvidenceError(message)
        notify("%s", message)


def report_header_below_title(
    table: Table, states: Mapping[str, Sequence[Label]], columns: list[np.ndarray]
) -> None:
    """Give notice if the first row looks like the real header, below a title that was taken as it.

    The sign is that all its cells are words that never occur again, while other values do.
    """
    first = []
    for labels, codes in zip(states.values(), columns, strict=True):
        label = labels[codes[0]]
        if not isinstance(label, str) or _BOUND.match(label):
            return
        if codes[0] < 0 or (codes[1:] == codes[0]).any():
            return
        first.append(label)
    if len(first) > 1 and min(map(len, states.values())) < table.rows:
        notify(
            "In %s, no value occurs again: %s. It is read as a case. If these are the columns' "
            "names, below a title, read the file with header=.",
            table.describe_row(0),
            listing(first, 4),
        )


def refuse_other_rows(table: Table, declared: Collection[Any]) -> None:
    """Refuse a row of a file that is no case. Without a model, its cells would pass for states.

    Args:
        declared: the columns whose states are known, and which need no such care.
    """
    ends = [_Ends.of(name, read()) for name, read in table.columns]
    for row, kind, cell in (0, "units", _units(ends)), (table.rows - 1, *_footer(ends)):
        if cell is not None and cell.name not in declared:
            raise EvidenceError(
                f"In {table.describe_row(row)}, the row holds {kind}, not a case: "
                f"{cell.last if row else cell.first!r}. Remove it, or if that is a state of "
                f"{cell.name!r}, declare its states {how_to_declare()}."
            )
    _refuse_second_header(table)


class _Ends(NamedTuple):
    """The first and last cells of a column of text, and whether it holds each just once."""

    name: str
    first: str
    last: str
    first_alone: bool
    last_alone: bool
    column: Column

    @staticmethod
    def of(name: str, column: Column) -> "_Ends":
        places = column.positions[[0, -1]].tolist()
        first, last = (column.values[place].strip() for place in places)
        first_alone, last_alone = (column.counts()[places] == 1).tolist()
        return _Ends(name, first, last, first_alone, last_alone, column)

    def has_numbers_below(self) -> bool:
        """Whether the cells below the first are all numbers or blank, and several are numbers."""
        column, first = self.column, int(self.column.positions[0])
        texts = [value.strip() for value in column.values]
        below = [p for p, text in enumerate(texts) if p != first and not _unfilled(text)]
        return all(_NUMBER.fullmatch(texts[p]) for p in below) and column.counts()[below].sum() > 4


def _unfilled(text: str) -> bool:
    """Whether a cell is empty, or holds a word for a blank."""
    return not text or is_blank_word(text)


def _units(ends: list[_Ends]) -> _Ends | None:
    """The column that shows the first row to hold units, such as "kg" above numbers, or None.

    No cell of that row may occur again in its column.
    """
    filled = [end for end in ends if not _unfilled(end.first)]
    if len(ends) < 2 or not all(end.first_alone for end in filled):
        return None
    return next((e for e in filled if not _BOUND.match(e.first) and e.has_numbers_below()), None)


def _footer(ends: list[_Ends]) -> tuple[str, _Ends | None]:
    """What the last row holds in place of a case, and the column that shows it, or else None."""
    filled = [end for end in ends if end.last]
    word = next((end for end in filled if not _NUMBER.fullmatch(end.last)), None)
    if word is None or not word.last_alone:
        return "", None
    if TOTAL.fullmatch(word.last.strip(" :*=").lower()):
        return "totals", word
    alone = len(filled) == 1 < len(ends) and word is ends[0]
    return "a note", word if alone and (": " in word.last or word.last.count(" ") > 2) else None


def _refuse_second_header(table: Table) -> None:
    """Files joined end to end repeat their header, whose names would pass for states."""
    repeats = np.full(table.rows, len(table.columns) > 1)
    for name, read in table.columns:
        column = read()
        repeats &= np.array([value.strip() == name for value in column.values])[column.positions]
        if not repeats.any():
            return
    where = table.describe_row(int(repeats.argmax()))
    raise EvidenceError(f"In {where}, the row repeats the header. Remove it.")
