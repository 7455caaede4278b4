"""Reading a file of cases as a `Table`, whole or a chunk at a time.

Parquet has a reader of its own. A workbook's sheet is turned into CSV text, and then read like any
text file: `csv_layout` finds its separator and header, and `csv_rows` cuts it into cells.
"""

import gzip
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count, cycle
from operator import getitem
from os import PathLike, fspath
from typing import Any, Unpack

import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.errors import EvidenceError, listing
from jaxshield.evidence.blanks import blanks_by_column
from jaxshield.evidence.files import parquet, workbooks
from jaxshield.evidence.files.csv_rows import CsvFile, RowBatch, open_text
from jaxshield.evidence.frames import Column, LazyColumn, Table, read_texts
from jaxshield.evidence.reading import Reading, check_reading, refuse_options
from jaxshield.evidence.texts import as_lines
from jaxshield.evidence.totals import refuse_totals
from jaxshield.model.variables import Variables
from jaxshield.text import notify


def read_file(
    path: str | PathLike[str], variables: Variables | None = None, **reading: Unpack[Reading]
) -> Table:
    """The columns of a CSV file, a Netica case file, a workbook or a Parquet file.

    Args:
        path: the file. One of text may end in `.gz`.
        variables: the model that the file is for, whose names distinguish the header from titles
            above it. None if a model is to be learned from the file.
    """
    (table,) = read_chunks(path, variables, rows=None, **reading)
    if (index := table.column("")) is not None and len(index.values) < table.rows:
        notify("The first column of %s has no name, and is skipped. To use it, name it.", path)
    return table._replace(columns=[(name, read) for name, read in table.columns if name])


def read_chunks(
    path: str | PathLike[str],
    variables: Variables | None = None,
    *,
    rows: int | None = 2**16,
    **reading: Unpack[Reading],
) -> Iterator[Table]:
    """A file as one or more tables of at most `rows` rows. Only a workbook is held in memory whole.

    Values are the text of their cells, less leading spaces, and `describe_row` gives lines of the
    file. A first column without a name, as pandas and R write their index, is named "".
    Parquet alone keeps the types of its values.
    """
    check_reading(reading, is_file=True)
    name = fspath(path).lower()
    if not name.endswith(workbooks.SUFFIXES):
        refuse_options(reading, ("sheet",), "a workbook")
    if name.endswith(parquet.SUFFIXES):
        refuse_options(reading, ("encoding", "separator", "header"), "a file of text")
        return parquet.read_parquet(path, variables, rows, reading)
    read = _workbook_chunks if name.endswith(workbooks.SUFFIXES) else _text_chunks
    return read(path, variables, rows, reading)


def _workbook_chunks(
    path: Any, variables: Variables | None, rows: int | None, reading: Reading
) -> Iterator[Table]:
    refuse_options(reading, ("encoding", "separator"), "a file of text")
    sheet = workbooks.read_sheet(path, reading.get("sheet"), variables, reading.get("decimal"))
    reading = reading | {"separator": "\t", "decimal": sheet.decimal}
    file = CsvFile(f"the sheet {sheet.name!r} of {path}", sheet.text, variables, reading, "row")
    if (gaps := [row for row in sheet.gaps if row > file.header_line]) and len(file.names) > 1:
        notify(
            "Skipped the empty rows %s of %s. For a case with nothing observed, write ? in a cell.",
            listing(gaps, 5),
            file.path,
        )
    return _chunks(file, variables, rows, reading)


def _chunks(
    file: CsvFile, variables: Variables | None, rows: int | None, reading: Reading
) -> Iterator[Table]:
    """The file's batches, regrouped into tables of `rows` rows. There is at least one table."""
    batches, fields = file.batches(), _shared_fields(file, variables, reading)
    measured = [variables is not None and variables.is_banded(name) for name in file.names]
    ahead = next(batches, None)

    def chunk() -> Iterator[RowBatch]:
        nonlocal ahead
        room = rows or sys.maxsize
        while ahead is not None and room:
            head, rest = ahead.cut(room)
            yield head
            room -= len(head.lines)
            ahead = rest if len(rest.lines) else next(batches, None)

    while True:
        table = _collect(file, chunk(), np.array(measured))._replace(**fields)
        if ahead is None and variables is not None:
            refuse_totals(table, variables)
        yield table
        if ahead is None:
            return


def _text_chunks(
    path: Any, variables: Variables | None, rows: int | None, reading: Reading
) -> Iterator[Table]:
    encoding = reading.get("encoding")
    try:
        with ExitStack() as stack:
            file = CsvFile(path, open_text(path, stack, encoding), variables, reading)
            yield from _chunks(file, variables, rows, reading)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise EvidenceError(f"{path} is not a complete gzip file ({error}).") from None
    except UnicodeError:
        raise EvidenceError(
            f"{path} is not text in {encoding or 'one encoding'}. Is it a workbook? Save it as "
            ".xlsx, .parquet or CSV UTF-8, or name its encoding with encoding=."
        ) from None


def _shared_fields(file: CsvFile, variables: Variables | None, reading: Reading) -> dict[str, Any]:
    """The fields of `Table` that all chunks of a file share."""
    blanks = blanks_by_column(reading.get("blanks"), file.names)
    special = {name.lower(): name for name in file.names if name not in (variables or ())}
    weights, ids = special.get("numcases"), special.get("idnum")
    if file.netica:
        blanks = dict.fromkeys(file.names, ("*", "?")) | blanks
    elif not (weights and ids):  # Alone in another file, either may be a variable like any other.
        weights = ids = None
    fields = {"path": file.path, "blanks": blanks, "weight_column": weights, "id_column": ids}
    decimal = reading.get("decimal") or ("." if file.netica else None)
    return fields | {"decimal": decimal, "usual_point": file.separator == "," or file.unit == "row"}


@collector_paused()
def _collect(file: CsvFile, batches: Iterable[RowBatch], measured: np.ndarray) -> Table:
    """Some batches of rows as one table.

    The distinct values of a column are numbered as they appear, by a `defaultdict` whose factory
    counts. Mapping `getitem` over those keeps the loop over the cells in C.

    Args:
        measured: (columns,): True for the columns of nodes with bands. Their values seldom repeat,
            so they are not numbered but kept as text.
    """
    width = len(file.names)
    values: list[dict[str, int]] = [defaultdict(count().__next__) for _ in range(sum(~measured))]
    texts: dict[int, list[bytes]] = {number: [] for number in np.flatnonzero(measured).tolist()}
    lines, codes = [np.empty(0, np.int64)], [np.empty((0, len(values)), np.uint8)]
    for numbers, cells in batches:
        for number, parts in texts.items():
            parts.append(as_lines(cells[number::width]))
        labels = cells[np.tile(~measured, len(numbers))] if texts else cells
        found = np.fromiter(map(getitem, cycle(values), labels), np.int32, len(labels))
        codes.append(
            found.astype(np.min_scalar_type(found.max(initial=0))).reshape(len(numbers), -1)
        )
        lines.append(numbers)
    line, labelled = np.concatenate(lines), zip(values, np.concatenate(codes).T, strict=True)
    columns: list[tuple[Any, Any]] = []
    for number, name in enumerate(file.names):
        if number in texts:
            columns.append((name, LazyColumn(read_texts, b"".join(texts.pop(number)))))
            continue
        known, positions = next(labelled)
        used = next((code for value, code in known.items() if value.strip()), None)
        if name or (number == 0 and used is not None):
            columns.append((name, partial(_column, list(known), positions)))
        elif used is not None:
            at = int(line[np.argmax(positions == used)])
            message = f"column {number + 1} has a value, but no name in line {file.header_line}."
            raise file.fault(at, message + " Name or remove the column.")
    return Table(len(line), columns, lambda row: f"{file.unit} {line[row]} of {file.path}")


def _column(values: Sequence[str], positions: np.ndarray) -> Column:
    return Column(list(values), positions.astype(np.intp))
