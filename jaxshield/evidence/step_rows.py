"""Sorting a table's rows into sequences and steps, by its columns of labels and of times."""

import re
from functools import partial
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
import pandas as pd

from jaxshield.errors import EvidenceError, OptionError, TooLarge, listing
from jaxshield.evidence.blanks import is_blank_word, is_empty, is_named
from jaxshield.evidence.frames import Column, Table, read_column
from jaxshield.evidence.timeline import RowPlaces, Timeline, places_of_steps
from jaxshield.evidence.times import as_ticks, is_dated, read_times, step_size
from jaxshield.model.labels import LabelIndex, as_label, is_one_word, text_key
from jaxshield.model.variables import Variables
from jaxshield.segments import starts_of
from jaxshield.text import notify

MOST_BLANK_STEPS = 2_000_000
"""Gaps may add this many steps to any table, or `_BLANKS_A_ROW` for each row of a large one."""
_BLANKS_A_ROW = 100

MOST_PADDING = 100_000_000
"""Sequences may be padded by this many steps in all, or by `_PADDING_A_STEP` for each step."""
_PADDING_A_STEP = 20

_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.0)?")
"""A whole number without leading zeros, short enough for 64 bits."""


class Arrangement(NamedTuple):
    """Where a table's rows belong: row i is step `steps[i]` of the sequence `sequences[i]`."""

    sequences: np.ndarray
    steps: np.ndarray
    lengths: np.ndarray
    """The number of steps in each sequence, with the blank ones that gaps in time add."""
    timeline: Timeline
    keys: tuple[Any, ...]
    """The columns that gave the sequences and the times."""

    def gather(self, rows: np.ndarray, fill: float) -> np.ndarray:
        """(rows, ...) as (sequences, steps, ...), with `fill` at the steps that have no row."""
        shape = len(self.lengths), self.lengths.max(initial=0), *rows.shape[1:]
        gathered = np.full(shape, fill, rows.dtype)
        gathered[self.sequences, self.steps] = rows
        return gathered


class _KeyColumn(NamedTuple):
    """The column, or the level of the index, that gives each row's sequence or time.

    Attributes:
        values: its distinct values. None is blank, and each is in some row.
        positions: for each row, the position of its value among those.
        is_column: False for a level of the index.
    """

    name: Any
    values: list[Any]
    positions: np.ndarray
    is_column: bool


def arrange(
    table: Table, variables: Variables, sequence: Any = None, time: Any = None, every: Any = None
) -> Arrangement:
    """Sort a table's rows into sequences, which are in the order of their labels."""
    by_sequence, by_time = (
        _find(table, variables, option, name)
        for option, name in (("sequence", sequence), ("time", time))
    )
    by_time = by_time or _dates_in_index(table, by_sequence)
    _check_keys(table, by_sequence, by_time, every)
    labels, sequences = _labels(by_sequence, table.rows)
    count = 1 if labels is None else len(labels)
    rows = np.bincount(sequences, minlength=count)
    if by_time is None or not table.rows:
        steps = np.empty(table.rows, np.intp)
        steps[np.argsort(sequences, kind="stable")] = places_of_steps(rows)[1]
        lengths, times = rows, None
    else:
        steps, lengths, times = _TimeOrder(table, by_time, labels, sequences, rows, every).steps()
    _check_padding(lengths)
    source = None if table.index is None else RowPlaces(sequences, steps, table.index)
    timeline = Timeline(labels, times, starts_of(lengths), source)
    keys = tuple(key.name for key in (by_sequence, by_time) if key and key.is_column)
    return Arrangement(sequences, steps, lengths, timeline, keys)


def _find(table: Table, variables: Variables, option: str, name: Any) -> _KeyColumn | None:
    """The column or level of the index that `sequence=` or `time=` names.

    Without a `name`, it is the one that is called like the `option`, unless that is a node.
    """
    if name is None and variables.name_index.find(option) is not None:
        return None
    wanted = option if name is None else name
    columns = [header for header, _ in table.columns]
    levels = [] if table.index is None else [n for n in table.index.names if n is not None]
    if isinstance(wanted, list | set):
        raise OptionError(f"{option} takes one column, not {wanted!r}. Join them into one.")
    if columns.count(wanted) > 1:
        raise EvidenceError(f"The table has two columns named {wanted!r}. Keep one.")
    if (place := LabelIndex(columns).find(wanted)) is not None:
        return _key(table, option, columns[place], table.columns[place][1](), True)
    if table.index is not None and (place := LabelIndex(levels).find(wanted)) is not None:
        level = read_column(table.index.get_level_values(levels[place]))
        return _key(table, option, levels[place], level, False)
    if name is None:
        return None
    advice = LabelIndex(columns + levels).advice(name)
    raise EvidenceError(f"The table has no column {name!r} for the {option}. {advice}")


def _dates_in_index(table: Table, sequence: _KeyColumn | None) -> _KeyColumn | None:
    """The one level of the index that holds dates and does not give the sequences, if any."""
    if (index := table.index) is None:
        return None
    levels = map(index.get_level_values, range(index.nlevels))
    dated = [x for x in levels if is_dated(x) and not (sequence and sequence.name == x.name)]
    if len(dated) != 1:
        return None
    return _key(table, "time", dated[0].name, read_column(dated[0]), False)


def _key(table: Table, option: str, name: Any, column: Column, is_column: bool) -> _KeyColumn:
    """A column as a `_KeyColumn`. Refuses one with a blank."""
    named = table.blanks.get(name)
    is_blank = is_blank_word if named is None else partial(is_named, blanks=named)
    blank = np.array([is_empty(x) or is_blank(x) for x in column.values] + [True])[column.positions]
    if blank.any():
        raise EvidenceError(
            f"In {table.describe_row(int(blank.argmax()))}, the {option} {name!r} is blank. "
            f"Fill it in, or remove the row. Where NA is a label, pass blanks={{{name!r}: []}}."
        )
    used = column.counts() > 0
    values = [value for value, kept in zip(column.values, used, strict=True) if kept]
    return _KeyColumn(name, values, (np.cumsum(used) - 1)[column.positions], is_column)


def _check_keys(
    table: Table, sequence: _KeyColumn | None, time: _KeyColumn | None, every: Any
) -> None:
    if sequence and time and sequence.name == time.name:
        raise OptionError(f"The column {time.name!r} cannot give both the sequence and the time.")
    if every is not None and time is None:
        raise OptionError("every= spaces the times of a column. Name that with time=.")
    if not (sequence and time) and getattr(table.index, "nlevels", 1) > 1:
        raise EvidenceError(
            f"The frame's index has the levels {listing(table.index.names)}. Name those of the "
            "sequence and the time with sequence= and time=, or drop it with reset_index."
        )


def _labels(key: _KeyColumn | None, rows: int) -> tuple[pd.Index | None, np.ndarray]:
    """The sequences' labels in sorted order, and each row's position among them."""
    if key is None:
        return None, np.zeros(rows, np.intp)
    values = key.values
    if all(isinstance(value, str) for value in values):
        values = _normalised_labels(values, key.name)
    if all(isinstance(value, float) and value.is_integer() for value in values):
        values = list(map(as_label, values))
    places, labels = pd.Index(values, tupleize_cols=False).factorize(sort=True)
    return labels.rename(key.name), places[key.positions]


def _normalised_labels(texts: list[str], name: Any) -> list[Any]:
    """Labels that came as text, with one spelling for each sequence.

    If all are whole numbers they become integers, so that 2 sorts before 10; "007" stays text.
    Spellings of one word that differ in case or spacing are merged.
    """
    texts = [normalize("NFC", text).strip() for text in texts]
    if all(map(_WHOLE.fullmatch, texts)):
        return [int(text.removesuffix(".0")) for text in texts]
    alike: dict[Any, set[str]] = {}
    for text in texts:
        alike.setdefault(text_key(normalize("NFKC", text).rstrip(".")), set()).add(text)
    varied = [sorted(spellings) for spellings in alike.values() if len(spellings) > 1]
    usual = {text: group[-1] for group in varied if is_one_word(group) for text in group}
    if apart := [group for group in varied if group[0] not in usual]:
        notify("In %r, %s are taken as different sequences.", name, listing(apart[0]))
    return [usual.get(text, text) for text in texts]


class _TimeOrder:
    """A table's rows sorted by sequence and time. `steps` turns the times into steps.

    Args:
        key: the column of times.
        labels: those of the sequences.
        sequences: the sequence of each row of the table.
        rows: how many rows each sequence has.
    """

    def __init__(
        self,
        table: Table,
        key: _KeyColumn,
        labels: pd.Index | None,
        sequences: np.ndarray,
        rows: np.ndarray,
        every: Any,
    ) -> None:
        def where(place: int) -> str:
            return table.describe_row(int(np.argmax(key.positions == place)))

        distinct = read_times(table, key.values, where, every).rename(key.name)
        ranks = distinct.factorize(sort=True)[0][key.positions]
        self.table, self.key, self.labels, self.rows = table, key, labels, rows
        self.every = every
        self.order = np.argsort(sequences * len(distinct) + ranks, kind="stable")
        self.sequences, self.times = sequences[self.order], distinct[key.positions[self.order]]
        self.follows = self.sequences[1:] == self.sequences[:-1]
        """For each row but the first, whether it is in the sequence of the row before."""
        self._refuse_repeats(ranks[self.order])

    def steps(self) -> tuple[np.ndarray, np.ndarray, pd.Index]:
        """The step of each row of the table, the sequences' lengths, and the times of all steps."""
        size, firsts = step_size(self.times, self.every), starts_of(self.rows)
        if size is None:
            steps, lengths, times = places_of_steps(self.rows)[1], self.rows, self.times
            self._note_uneven_gaps()
        else:
            steps = self._on_grid(firsts, size)
            lengths = steps[firsts + self.rows - 1] + 1
            times = self._all_times(firsts, steps, lengths, size)
            if self.every is None:
                self._note_wide_spacing(steps)
        in_table = np.empty_like(steps)
        in_table[self.order] = steps
        return in_table, lengths, times

    def _on_grid(self, firsts: np.ndarray, size: Any) -> np.ndarray:
        """The step that is nearest to each time, counted from the first of its sequence."""
        ticks = as_ticks(self.times)
        since = ticks - ticks[firsts[self.sequences]]
        # Unsigned, as the difference of two integers may not fit in their type.
        since = np.asarray(since).astype(np.uint64) if since.dtype.kind == "i" else since
        steps = np.rint(np.asarray(since / size, float))
        gaps = (np.diff(steps) - 1) * self.follows
        if gaps.sum() > max(MOST_BLANK_STEPS, _BLANKS_A_ROW * len(steps)):
            row = int(gaps.argmax())
            raise TooLarge(
                f"The gaps in {self.key.name!r} would make {gaps.sum():,.0f} blank steps. The "
                f"widest is from {self._time(row)} to {self._time(row + 1)}, in "
                f"{self._row(row + 1)}. Correct that time, or give the time from one step to the "
                "next with every=."
            )
        self._refuse_repeats(steps)
        return steps.astype(np.intp)

    def _all_times(
        self, firsts: np.ndarray, steps: np.ndarray, lengths: np.ndarray, size: Any
    ) -> pd.Index:
        """The time of every step: a row's own where it has one, and that of the grid in a gap."""
        if lengths.sum() == len(steps):
            return self.times
        sequences, every_step = places_of_steps(lengths)
        starts: Any = self.times[firsts[sequences]]
        if isinstance(self.times, pd.PeriodIndex):
            grid = pd.PeriodIndex.from_ordinals(starts.asi8 + every_step * size, freq=starts.freq)
        else:
            grid = starts + every_step * size
        source = np.arange(len(steps), len(steps) + len(grid))
        source[starts_of(lengths)[self.sequences] + steps] = np.arange(len(steps))
        return self.times.append(grid)[source].rename(self.key.name)

    def _refuse_repeats(self, steps: np.ndarray) -> None:
        """Refuse two rows of one sequence that have the same value in `steps`."""
        if not (repeats := self.follows & (steps[1:] == steps[:-1])).any():
            return
        row = int(repeats.argmax())
        rows, first, second = f"{self._row(row)} and {self._row(row + 1)}", *self.times[row:][:2]
        within, remedy = "", "If the table has several sequences, name their column with sequence=."
        if self.labels is not None:
            within, remedy = f" in the sequence {as_label(self.labels[self.sequences[row]])!r}", ""
        if first != second:
            raise EvidenceError(
                f"The times {self._time(row)} and {self._time(row + 1)}{within} fall on one step: "
                f"{rows}. Keep one, or make every= smaller."
            )
        raise EvidenceError(
            f"The time {self._time(row)} is repeated{within}: {rows}. Keep one row for each "
            f"step. {remedy}".strip()
        )

    def _note_uneven_gaps(self) -> None:
        """Tell the user of uneven gaps between times that only order the rows."""
        gaps = (self.times[1:] - self.times[:-1])[self.follows]
        if len(gaps) and gaps.max() > 1.5 * gaps.min():
            notify(
                "The times in %r are from %s to %s apart, and each row is taken as the next step. "
                "To make blank steps of the gaps, give the time between steps with every=.",
                *(self.key.name, as_label(gaps.min()), as_label(gaps.max())),
            )

    def _note_wide_spacing(self, steps: np.ndarray) -> None:
        """Tell the user if whole-number times are never consecutive: `every=` may be missing."""
        gaps = np.diff(steps)[self.follows]
        if len(gaps) > 1 and gaps.min() > 1:
            notify(
                "The times in %r are at least %s apart, and each whole number between them is a "
                "blank step. If a step is longer than 1, say so with every=.",
                *(self.key.name, gaps.min()),
            )

    def _time(self, row: int) -> str:
        return str(as_label(self.times[row]))

    def _row(self, row: int) -> str:
        return self.table.describe_row(int(self.order[row]))


def _check_padding(lengths: np.ndarray) -> None:
    """Refuse lengths so unequal that padding all to the longest would take too much memory."""
    longest, total = int(lengths.max(initial=0)), int(lengths.sum())
    if longest * len(lengths) - total > max(MOST_PADDING, _PADDING_A_STEP * total):
        raise TooLarge(
            f"{len(lengths):,} sequences with {total:,} steps in all would each be padded to the "
            f"longest, of {longest:,}. Put the long ones and the short ones in separate tables."
        )
