"""A sheet of an Excel workbook as the text of a CSV file, so that one reader serves both."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from itertools import islice
from os import PathLike
from typing import IO, Any, NamedTuple
from zipfile import ZipFile

from jaxshield.display import one_line
from jaxshield.errors import EvidenceError, JaxShieldError, OptionError, listing
from jaxshield.evidence.files.csv_layout import MOST_TITLES
from jaxshield.model.labels import LabelIndex, as_label
from jaxshield.model.variables import Variables
from jaxshield.optional import need
from jaxshield.text import notify

SUFFIXES = (".xlsx", ".xlsm")

MOST_CELLS = 2**26
"""The most cells in the rectangle from A1 to a sheet's last value."""
_MOST_BYTES = 2**32
"""The most bytes that a workbook may unpack to."""
_MARKED = re.compile(r"\W*[\d\s]*[.,]\d[\d.,]*(e[+-]?\d+)?\s*", re.IGNORECASE)
"""A text that looks like a number with a point or a comma in it."""


class SheetText(NamedTuple):
    """A sheet with a line for each row, and a tab between the cells."""

    name: str
    text: IO[str]
    decimal: str | None
    """The decimal mark of all its numbers. None if some are stored as text, with a mark unknown."""
    gaps: list[int]
    """The rows that have no cells at all. A data frame's row of blanks has empty cells."""


def read_sheet(
    path: str | PathLike[str], sheet: Any, variables: Variables | None, decimal: str | None
) -> SheetText:
    """The sheet that is named, or the only one that can be meant. Formulas give their values.

    Args:
        decimal: the mark of numbers that are stored as text, which the others then get too.
    """
    openpyxl = need("openpyxl", "Reading a workbook", "openpyxl")
    with open(path, "rb") as file, warnings.catch_warnings():
        # Its warnings are about styles and extensions, which hold no cases.
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            if (size := sum(part.file_size for part in ZipFile(file).infolist())) > _MOST_BYTES:
                raise EvidenceError(
                    f"{path} unpacks to {size:,} bytes, and the limit is {_MOST_BYTES:,}. Save "
                    "the cases as CSV or Parquet."
                )
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
            return _as_text(path, _choose(path, book.worksheets, sheet, variables), decimal)
        except (JaxShieldError, MemoryError):
            raise
        except Exception as error:  # A damaged file raises errors of zip, XML, keys and values.
            raise EvidenceError(
                f"{path} cannot be read as a workbook ({error!r}). If it has a password or another "
                "format, save it anew as .xlsx or CSV."
            ) from None


def _choose(path: Any, sheets: list[Any], wanted: Any, variables: Variables | None) -> Any:
    """The sheet that is `wanted`, or else the only visible one that may hold the cases."""
    names = LabelIndex([sheet.title for sheet in sheets])
    if wanted is not None:
        if (position := names.find(wanted)) is None:
            raise OptionError(f"{path} has no sheet named {wanted!r}. {names.advice(wanted)}")
        return sheets[position]
    found = [
        sheet
        for sheet in sheets
        if sheet.sheet_state == "visible" and any(map(_filled, _rows(sheet)))
    ]
    if not found:
        raise EvidenceError(f"{path} is empty. It needs a row of column names.")
    if len(found) > 1 and variables is not None:
        named = [_nodes_named(sheet, variables) for sheet in found]
        # A sheet that explains the columns names one node a row.
        found = [s for s, n in zip(found, named, strict=True) if n >= min(max(named), 2)]
        if len(found) == 1:
            notify("Reading the sheet %r of %s. sheet= names another.", found[0].title, path)
    if len(found) > 1:
        titles = listing(sheet.title for sheet in found)
        raise EvidenceError(f"{path} has the sheets {titles}. Say which has the cases with sheet=.")
    return found[0]


def _nodes_named(sheet: Any, variables: Variables) -> int:
    """The largest number of nodes that any one of the first rows names."""
    rows = islice(filter(None, map(_filled, _rows(sheet))), MOST_TITLES)
    return max(len({*map(variables.name_index.find, row)} - {None}) for row in rows)


def _rows(sheet: Any) -> Iterator[Sequence[Any]]:
    sheet.reset_dimensions()  # Many programs state them wrongly.
    return sheet.iter_rows(values_only=True)


def _filled(row: Sequence[Any]) -> Sequence[Any]:
    """The values of a row, without the empty cells at its end."""
    end = len(row) if row.count(None) < len(row) else 0
    while end and row[end - 1] in (None, ""):
        end -= 1
    return row[:end]


def _as_text(path: Any, sheet: Any, decimal: str | None) -> SheetText:
    rows, width, height, typed = [], 0, 0, True
    for cells in _rows(sheet):
        row = _filled(cells)
        rows.append([_cell(value, decimal or ".") for value in row] if cells else None)
        if row:
            width, height = max(width, len(row)), len(rows)
            typed = typed and not any(type(x) is str and _MARKED.fullmatch(x) for x in row)
        if width * height > MOST_CELLS:
            raise EvidenceError(
                f"The sheet {sheet.title!r} of {path} spans {height:,} rows and {width:,} columns, "
                f"and the limit is {MOST_CELLS:,} cells. Clear any stray cell, or save the cases "
                "as CSV or Parquet."
            )
    text = io.StringIO(newline="")
    padded = ([] if row is None else row + [""] * (width - len(row)) for row in rows[:height])
    csv.writer(text, delimiter="\t").writerows(padded)
    text.seek(0)
    gaps = [number for number, row in enumerate(rows[:height], 1) if row is None]
    return SheetText(sheet.title, text, decimal or ("." if typed else None), gaps)


def _cell(value: Any, decimal: str) -> str:
    """A cell as the text of a CSV file with this decimal mark."""
    text = one_line(value) if type(value) is str else str(as_label(value))
    return text.replace(".", decimal) if type(value) is float else text
