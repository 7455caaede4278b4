"""Cutting the text of a CSV file into cells, and keeping the line of each row for messages.

The `csv` module defines how a file is read. A block of plain lines, which need nothing but a cut at
each separator, is cut by NumPy instead, in `texts.plain_cells`. That about halves the time to read
measurements or a narrow file, because it makes no Python object for each row or number. A test
holds the two paths to the same result.
"""

import csv
import gzip
import io
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from os import PathLike, fspath
from typing import IO, Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError, OptionError, check_whole
from jaxshield.evidence.files.csv_layout import find_layout, read_rows
from jaxshield.evidence.reading import Reading
from jaxshield.evidence.texts import Texts, plain_cells
from jaxshield.model.variables import Variables
from jaxshield.text import find_encoding, notify

MAX_LINE = 2**24
"""The most characters in one line."""

_SAMPLE = 2**14
"""The characters from the start of a file in which its layout is found."""
_BLOCK = 2**16
"""The characters that are read at a time: few enough for their cells to stay in the cache."""
_NETICA_MARK = re.compile(r"(//|/\*).*~->\[CASE-\d+\]->~")
_NETICA_COMMENT = re.compile(r"(?:^|(?<=[\s,]))(?://[^\r\n]*|/\*.*?(?:\*/|(?P<open>$)))", re.DOTALL)


def open_text(path: str | PathLike[str], stack: ExitStack, encoding: str | None) -> IO[str]:
    """The file as seekable text, which is closed with `stack`.

    Raises:
        UnicodeError: if it is not text.
    """
    file: Any = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if not file.seekable():  # A pipe: the start of the file is read more than once.
        pipe, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, file)
        file.seek(0)
    if fspath(path).lower().endswith(".gz"):
        file = stack.enter_context(gzip.GzipFile(fileobj=file))
    if (encoding := find_encoding(b"" if encoding else _encoding_sample(file), encoding)) is None:
        raise UnicodeError
    file.seek(0)
    return stack.enter_context(io.TextIOWrapper(file, encoding, newline=""))


def _encoding_sample(file: IO[bytes]) -> bytes:
    """The bytes to detect the encoding from: the first that are not ASCII, which may come late.

    The search ends at a line longer than `MAX_LINE`, as that file will be refused anyway.
    """
    line = 0
    while (block := file.read(2**16)) and block.isascii() and line <= MAX_LINE:
        line = 0 if b"\n" in block or b"\r" in block else line + len(block)
    return block + file.read(2**16)  # The first such character may straddle the block's end.


def _without_comments(lines: Iterable[str]) -> Iterator[str]:
    """The lines of a Netica case file, each less what lies behind // or between /* and */."""
    inside = False
    for line in lines:
        line = "/*" + line if inside else line
        if "/" in line:
            inside = any(match["open"] is not None for match in _NETICA_COMMENT.finditer(line))
            line = _NETICA_COMMENT.sub("", line).rstrip() + "\n"
        yield line


class RowBatch(NamedTuple):
    """Some consecutive cases of a file.

    Attributes:
        lines: (rows,): the line on which each starts.
        cells: (rows * columns,): their cells, row after row.
    """

    lines: np.ndarray
    cells: Texts | np.ndarray

    def cut(self, rows: int) -> tuple["RowBatch", "RowBatch"]:
        """The first rows, and the rest."""
        cells = rows * len(self.cells) // len(self.lines)
        head = RowBatch(self.lines[:rows], self.cells[:cells])
        return head, RowBatch(self.lines[rows:], self.cells[cells:])


class CsvFile:
    """An open file of cases: its header, and its rows a batch at a time.

    Attributes:
        path: what messages call the file.
        unit: what they call a line: "line", or "row" for a workbook.
        names: the names of the columns.
        header_line: the line on which the header ends, counted from 1.
        separator: the character between the cells.
        netica: whether it is a Netica case file.
    """

    def __init__(
        self,
        path: Any,
        file: IO[str],
        variables: Variables | None,
        reading: Reading,
        unit: str = "line",
    ) -> None:
        self.unit, self._empty_lines = unit, range(0)
        self._ahead: list[str] = []
        """Lines that have been taken from the file but not parsed, the last first."""
        self.path, self._file, self._ended, self._lines_read = path, file, False, 0
        separator, header = reading.get("separator"), reading.get("header")
        if separator is not None and not (
            isinstance(separator, str) and len(separator) == 1 and separator not in '"\r\n'
        ):
            raise OptionError(f'separator must be one character, such as ";", not {separator!r}.')
        if header is not None:
            header = check_whole("header", header, 1)
        # The sample starts at the header. Empty lines in place of those above keep the numbering.
        for _ in zip(range((header or 1) - 1), self._lines(), strict=False):
            pass
        sample = "\n" * self._lines_read + file.read(_SAMPLE) + file.readline(MAX_LINE)
        file.seek(0)
        self._ended, self._lines_read = False, 0
        if "\0" in sample:
            raise UnicodeError
        named = fspath(path).lower().removesuffix(".gz").endswith(".cas")
        self.netica = named or _NETICA_MARK.search(sample[:1000]) is not None
        lines = self._lines()
        if self.netica:
            sample = "".join(_without_comments(io.StringIO(sample, newline="")))
            lines = _without_comments(lines)
        layout = find_layout(path, sample, variables, separator, header, self.netica)
        self.separator = layout.separator
        self._reader = read_rows(islice(lines, layout.line - 1, None), layout.separator)
        try:
            self.names = [name.strip() for name in next(self._reader, [])]
        except csv.Error as error:
            message = f"a cell is too long ({error}). Is a quote left open?"
            raise self.fault(layout.line, message) from None
        while self.names and not self.names[-1]:
            self.names.pop()
        if not self.names:
            raise EvidenceError(f"{path} is empty. It needs a row of column names.")
        if self._ended:
            raise self.fault(layout.line, "a quote is never closed.")
        self.header_line = self._lines_read

    def fault(self, line: int, message: str) -> EvidenceError:
        """The error for something that is wrong in a line."""
        return EvidenceError(f"In {self.unit} {line} of {self.path}, {message}")

    def _lines(self) -> Iterator[str]:
        """The lines in `_ahead` and then those of the file, which are counted as they are taken."""
        while line := self._ahead.pop() if self._ahead else self._file.readline(MAX_LINE):
            self._lines_read += 1
            if len(line) >= MAX_LINE:
                raise self.fault(self._lines_read, f"there are over {MAX_LINE:,} characters.")
            yield line
        self._ended = True

    def batches(self) -> Iterator[RowBatch]:
        """All cases. Each batch has at least one."""
        width = len(self.names)
        size = min(max(_BLOCK, 2**9 * width), MAX_LINE // 4)
        while text := self._file.read(size) + self._file.readline(MAX_LINE):
            if not (self.netica or self._empty_lines or len(text) >= MAX_LINE) and (
                cells := plain_cells(text, self.separator, width, csv.field_size_limit())
            ):
                first = self._lines_read + 1
                self._lines_read += len(cells) // width
                yield RowBatch(np.arange(first, self._lines_read + 1), cells)
                continue
            self._ahead = io.StringIO(text, newline="").readlines()[::-1]
            if (batch := self._parsed()).lines.size:
                yield batch
        if self._empty_lines and width > 1:
            notify(
                "Skipped %d empty rows at the end of %s. For a last case with nothing observed, "
                "write ? in a cell.",
                len(self._empty_lines),
                self.path,
            )

    def _parsed(self) -> RowBatch:
        """The cases that start in the lines `_ahead`, as the `csv` module reads them.

        A row of bare separators is a case with nothing observed, as data frames write one. But
        spreadsheets also leave such rows at the end of a file, where they are no cases. So they are
        held in `_empty_lines` until a filled row follows.
        """
        width, lines, cells, line = len(self.names), [], [], 0
        try:
            while self._ahead:
                line = self._lines_read + 1
                row = next(self._reader)
                if self._ended:
                    raise self.fault(line, "a quote is never closed.")
                empty = not (row and row[0].strip()) and not "".join(row).strip()
                # A lone "" is how data frames write a blank in a table of one column.
                if empty and (width > 1 or row != [""]):
                    if (len(row) >= width or width == 1) and not self.netica:
                        empty_lines = self._empty_lines or range(line, line)
                        self._empty_lines = range(empty_lines.start, empty_lines.stop + 1)
                    continue
                if self.netica and any("{" in cell for cell in row):
                    raise self.fault(
                        line, "a finding in braces is uncertain. Write a state, or * for a blank."
                    )
                if self._empty_lines:
                    lines += self._empty_lines
                    cells += [""] * (width * len(self._empty_lines))
                    self._empty_lines = range(0)
                lines.append(line)
                cells += row if len(row) == width else self._trimmed(line, row)
        except csv.Error as error:
            message = f"a cell is too long ({error}). Is a quote left open?"
            raise self.fault(line, message) from None
        return RowBatch(np.array(lines), np.fromiter(cells, object, len(cells)))

    def _trimmed(self, line: int, row: list[str]) -> list[str]:
        """A row without its empty surplus cells, or an error if it has too few or too many."""
        width = len(self.names)
        if len(row) < width or "".join(row[width:]).strip():
            raise self.fault(
                line,
                f"there are {len(row)} cells, but line {self.header_line} names {width} columns. "
                "Give every row one cell a column, quote cells that hold the separator, and "
                "remove notes and totals. If the names or cells were mistaken, pass header= or "
                "separator=.",
            )
        return row[:width]
