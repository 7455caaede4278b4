"""Finding the separator and the header row of a CSV file, from a sample of its start.

The sample is parsed with each possible separator. The best reading is the one whose header names
the most nodes, and then the one whose rows most often have the header's width.
"""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from jaxshield.errors import EvidenceError, listing
from jaxshield.model.variables import Variables
from jaxshield.text import notify

SPACES = " "
"""The separator that stands for any run of spaces and tabs."""

_SEPARATORS = ("\t", ",", ";", "|")
MOST_TITLES = 50
"""How many rows at the top are tried as the header."""
_ENOUGH_ROWS = 12
"""With this many rows, a value that occurs only in the first is unlikely to be a state."""


class CsvLayout(NamedTuple):
    """The start of a file, as it reads with one separator."""

    separator: str
    rows: list[list[str]]
    """The header, and the rows below it that are not empty."""
    line: int
    """The line on which the header starts, counted from 1."""
    nodes: int
    """How many of the header's cells name a node."""
    titled: bool
    """Whether there is text above the header."""

    @property
    def width(self) -> int:
        """The number of columns in the header."""
        return filled_width(self.rows[0]) if self.rows else 0

    @property
    def regularity(self) -> int:
        """The number of rows that have the header's width, less the number that do not."""
        width = self.width
        return sum(1 if filled_width(row) <= width <= len(row) else -1 for row in self.rows)

    @property
    def plausible(self) -> bool:
        """Whether this may be the file's separator.

        It must split the header. Below a title it must also split most rows, or reveal a node's
        name.
        """
        split = sum(len(row) > 1 for row in self.rows)
        below_title = split > max(len(self.rows) / 2, 1) or self.nodes > 0
        return self.width > 1 and (below_title or not self.titled)


def filled_width(row: list[str]) -> int:
    """The number of cells, up to the last that holds something."""
    return len(row) - sum(1 for _ in takewhile(lambda cell: not cell.strip(), reversed(row)))


def read_rows(lines: Iterable[str], separator: str) -> Any:
    """A `csv.reader` that skips the spaces before a cell, also before its opening quote."""
    if separator == SPACES:
        lines = (line.replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def find_layout(
    path: Any,
    sample: str,
    variables: Variables | None,
    separator: str | None,
    header: int | None,
    netica: bool,
) -> CsvLayout:
    """The layout of the file that starts with `sample`, or an error if two are equally good.

    Args:
        variables: the model that the file is for, whose names are the best sign of a header.
        separator, header: the caller's options, or None.
        netica: whether it is a Netica case file, which has no title and may be separated by spaces.
    """
    header_first = netica and header is None
    choices = [separator] if separator else [*_SEPARATORS, SPACES]
    layouts = {c: _layout(sample, c, variables, header, header_first) for c in choices}
    layout = layouts[separator] if separator else _choose(path, layouts, netica)
    if header is None and variables is None and not netica and _may_be_title(layout, sample):
        raise EvidenceError(
            f"Line {layout.line} of {path} may be a title, as the row below it ("
            f"{listing(layout.rows[1], 4)}) looks like names of columns. Say which line has the "
            f"names: header={layout.line + 1} or header={layout.line}."
        )
    return layout


def _choose(path: Any, layouts: dict[str, CsvLayout], netica: bool) -> CsvLayout:
    """The best of `{separator: layout}`. A file of one column gets the layout for commas."""
    spaced, commas = layouts[SPACES], layouts[","]
    found = [
        layout
        for layout in layouts.values()
        if layout.plausible and (netica or layout is not spaced)
    ]
    best = max(((layout.nodes, layout.regularity) for layout in found), default=(0, 0))
    # Labels often hold spaces, so spaces separate only if the header then names more nodes.
    if (
        not netica
        and spaced.nodes > max(best[0], commas.nodes)
        and spaced.regularity == len(spaced.rows)
    ):
        return spaced
    if not found or (commas.nodes > best[0] and commas.width == 1):
        if (
            commas.nodes
            or not spaced.plausible
            or spaced.titled
            or spaced.regularity < len(spaced.rows)
        ):
            return commas
        if spaced.width == 2 and all("  " not in row[0].strip() for row in commas.rows):
            notify('%s is read as one column. If spaces part its cells, pass separator=" ".', path)
            return commas
        found = [spaced, commas]
    else:
        found = [layout for layout in found if (layout.nodes, layout.regularity) == best]
    # No label holds a tab, and none of Netica's holds any other separator.
    if len(found) > 1 and found[0].separator != "\t" and not netica:
        raise EvidenceError(
            f"{path} can be read with {found[0].separator!r} or with {found[1].separator!r} "
            "between its cells. Say which with separator=."
        )
    return found[0]


def _layout(
    sample: str, separator: str, variables: Variables | None, header: int | None, first: bool
) -> CsvLayout:
    """The sample as read with one separator.

    The header is at the line `header`, or with `first` it is the first row. Otherwise it is the
    first of the wide rows that names the most nodes.
    """
    numbered = [
        (line, row)
        for line, row in _numbered_rows(sample, separator, header or 1)
        if any(cell.strip() for cell in row)
    ]
    if not numbered:
        return CsvLayout(separator, [], header or 1, 0, False)
    rows = [row for _, row in numbered]
    candidates = [0] if header or first else _wide_rows(rows)[:MOST_TITLES]
    nodes = [0]
    if variables is not None:
        find = variables.name_index.find
        # A state may be spelled like a node, and fill a whole row, so only distinct names count.
        nodes = [len({find(cell) for cell in rows[n]} - {None}) for n in candidates]
    above = candidates[nodes.index(max(nodes))]
    return CsvLayout(separator, rows[above:], numbered[above][0], max(nodes), above > 0)


def _numbered_rows(sample: str, separator: str, start: int) -> Iterator[tuple[int, list[str]]]:
    """The rows from the line `start` on, each with its first line."""
    lines = io.StringIO(sample, newline="").readlines()[start - 1 :]
    reader, line = read_rows(lines, separator), start
    try:
        for row in reader:
            yield line, row
            line = start + reader.line_num
    except csv.Error:  # The reading of the whole file reports it, if this is its separator.
        yield line, ["?"]


def _wide_rows(rows: list[list[str]]) -> list[int]:
    """The positions of the rows that fill over half of the table's width, as a title does not."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    # The median ignores one damaged row, which must be reported and not taken for the header.
    widths = sorted(len(row) for row, count in zip(rows, filled, strict=True) if count > 1) or [1]
    usual = widths[len(widths) // 2]
    most = max((n for row, n in zip(rows, filled, strict=True) if len(row) <= usual), default=0)
    wide = [
        number
        for number, (row, count) in enumerate(zip(rows, filled, strict=True))
        # pandas and R leave the name of their index blank.
        if 2 * count > most or (count == most - 1 > 0 and not row[0].strip() and len(row) >= most)
    ]
    return wide or [0]


def _may_be_title(layout: CsvLayout, sample: str) -> bool:
    """Whether the header may be a title, because the row below it looks like names of columns.

    That row must hold only words that never recur in their columns, while other values do.
    """
    width = layout.width
    if len(layout.rows) < 3 or layout.rows[1][width:] or len(layout.rows[1]) < width:
        return False
    second, *rest = ([cell.strip() for cell in row[:width]] for row in layout.rows[1:])
    columns = [Counter(row[n] for row in rest if len(row) > n) for n in range(width)]
    if any(
        not cell or _is_number(cell) or cell in c for cell, c in zip(second, columns, strict=True)
    ):
        return False
    repeating = sum(2 * len(column) <= len(rest) for column in columns)
    if len(rest) >= _ENOUGH_ROWS and repeating >= 2:
        return True
    # In a title that is a sentence, a space follows each comma. In the rows below it none does.
    lines = io.StringIO(sample, newline="").readlines()[layout.line - 1 :]
    spaced = [f"{layout.separator} " in line for line in lines if line.strip()][:2] == [True, False]
    return spaced and width > 1 and any(len(column) < len(rest) for column in columns)


def _is_number(text: str) -> bool:
    return text.lstrip("+-").replace(".", "", 1).isdigit()
