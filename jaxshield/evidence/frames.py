"""`Table`, the one form of all tables of labels, and reading pandas, Polars and Arrow into it.

A column is read as its distinct values and their positions, so each value is matched only once.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from itertools import count
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.likelihood import Likelihood, OneOf
from jaxshield.evidence.sequences import NOT_CASES, Sequences
from jaxshield.model.labels import as_label, is_missing, plain, value_key

_FEW_ROWS = 32
"""A pandas frame with at most this many rows, and more columns than this, is read as lists."""
_PLAIN_TYPES = frozenset(["object", "str", "string", "bool", "int64", "float64"])
"""The pandas types whose values are unchanged in an array of objects."""


class Column(NamedTuple):
    """A column as its distinct values. Row i holds `values[positions[i]]`, or nothing for -1."""

    values: list[Any]
    positions: np.ndarray

    def counts(self) -> np.ndarray:
        """The number of rows that hold each value."""
        return np.bincount(self.positions.astype(np.intp) + 1, minlength=len(self.values) + 1)[1:]

    def first_row(self, marked: np.ndarray) -> int | None:
        """The first row whose value is marked, or None. `marked` is a mask over `values`."""
        rows = np.flatnonzero(np.append(marked, False)[self.positions]) if marked.any() else []
        return int(rows[0]) if len(rows) else None

    def as_text(self) -> "Column":
        """The column as a CSV file would hold it."""
        texts = [*[str(as_label(value)) for value in self.values], ""]
        return Column(texts, self.positions.astype(np.intp) % len(texts))


class LazyColumn(NamedTuple):
    """A column that is read when it is called. Measurements are taken from `source` directly."""

    read: Callable[[Any], Column]
    source: Any

    def __call__(self) -> Column:
        return self.read(self.source)


class Table(NamedTuple):
    """A table of labels from any source, with what is known about how to read its cells."""

    rows: int
    columns: list[tuple[Any, Callable[[], Column]]]
    """(name, a function that reads the column), so that ignored columns cost nothing."""
    describe_row: Callable[[int], str] = "row {}".format
    """Names a row in a message, such as "line 12 of cases.csv"."""
    index: Any = None
    """The index of a pandas frame."""
    path: Any = None
    """The file that the table was read from."""
    blanks: Mapping[Any, tuple[Any, ...]] = MappingProxyType({})
    """`{column: values}`, where the caller or the format has named the values that are blank."""
    weight_column: str | None = None
    """The column that says how many cases each row stands for: Netica's NumCases."""
    id_column: str | None = None
    """The column that only names the rows: Netica's IDnum."""
    categories: Callable[[], Mapping[Any, list[Any]]] = dict
    """Gives `{column: values}` for the columns whose type declares its possible values."""
    decimal: str | None = None
    """The decimal mark of numbers that are written as text, where that is known."""
    usual_point: bool = False
    """Whether a decimal point is to be expected: in a workbook or a comma-separated file."""

    def column(self, name: Any) -> Column | None:
        """The column of exactly that name, if there is one."""
        return next((read() for other, read in self.columns if other == name), None)


def read_frame(data: Any) -> Table:
    """The columns of a pandas, Polars or Arrow table, or of a list of dictionaries."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        return _pandas_table(data)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        cells = {name: [row.get(name) for row in data] for name in names}
        return Table(len(data), [(name, LazyColumn(_from_cells, cells[name])) for name in names])

    import narwhals as nw

    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(data, arrow.RecordBatch | arrow.Table):
        return _arrow_table(data)
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(data, Sequences):
        raise EvidenceError(NOT_CASES)
    if not isinstance(frame, nw.DataFrame):
        hint = " For one row of a table, pass row.to_dict()." * isinstance(frame, nw.Series)
        raise EvidenceError(
            f"A {type(data).__name__} is not evidence. Give {{name: label}}, a pandas, Polars or "
            "Arrow table, a list of dictionaries, the path of a file, or Cases(names, codes)."
            + hint
        )
    readers = [(series.name, LazyColumn(_from_narwhals, series)) for series in frame.iter_columns()]
    # Polars shares the categories of its Categorical among columns, so only an Enum declares any.
    enums = {n: list(k.categories) for n, k in frame.schema.items() if isinstance(k, nw.Enum)}
    return Table(len(frame), readers, categories=enums.copy)


def read_column(labels: Any) -> Column:
    """A list or NumPy array, or a column of pandas, Polars or Arrow."""
    if type(labels) is np.ndarray and labels.dtype != object:
        values, positions = np.unique(labels, return_inverse=True)
        return Column(list(map(plain, values)), positions)
    if isinstance(labels, list | np.ndarray):
        return _from_cells(labels)
    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(labels, arrow.Array | arrow.ChunkedArray):
        return _from_arrow(labels)
    if hasattr(labels, "factorize"):
        import pandas as pd

        return _from_pandas(pd.Series(labels))

    import narwhals as nw

    series = nw.from_native(labels, pass_through=True, allow_series=True)
    if not isinstance(series, nw.Series):
        raise EvidenceError(f"A {type(labels).__name__} is not a list, array or Series.")
    return _from_narwhals(series)


def read_texts(lines: bytes) -> Column:
    """A column of a file that is held as `Texts.lines`."""
    known: dict[str, int] = defaultdict(count().__next__)
    positions = np.fromiter(map(known.__getitem__, lines.decode().split("\n")[:-1]), np.intp)
    return Column(list(known), positions)


def typed_numbers(read: Callable[[], Column]) -> np.ndarray | None:
    """(rows,): a column of integers or floats, with NaN for a blank. None for any other type."""
    if not isinstance(read, LazyColumn):
        return None
    if isinstance(source := read.source, list):
        numeric = {float, int, np.float64, type(None)}.issuperset(map(type, source))
        try:
            return np.array(source, float) if numeric else None
        except OverflowError:
            return None
    if isinstance(source, np.ndarray):
        return source if type(source) is np.ndarray and source.dtype.kind in "fiu" else None
    # pandas, Polars, Arrow and narwhals all name such types alike.
    kind = str(source.dtype if hasattr(source, "dtype") else getattr(source, "type", "")).lower()
    if kind == "object" and hasattr(source, "factorize"):
        return typed_numbers(read._replace(source=source.tolist()))
    if not re.fullmatch(r"(u?int\d\d?|float\d*|double)(\[pyarrow])?", kind):
        return None
    if hasattr(source, "factorize") and not isinstance(source.dtype, np.dtype):
        narrow = kind.startswith(("float32", "float["))
        return source.to_numpy(np.float32 if narrow else float, na_value=np.nan)
    array = np.asarray(source)
    return array if array.dtype.kind in "fiu" else None


def _listed(values: Any) -> list[Any]:
    """The items of a pandas index, an Arrow array or a narwhals Series. A float32 0.1 stays 0.1."""
    kind = values.type if hasattr(values, "to_pylist") else values.dtype
    items = values.to_pylist() if hasattr(values, "to_pylist") else values.to_list()
    if str(kind).lower() in ("float32", "float", "float[pyarrow]"):
        return [plain(np.float32(item)) for item in items]
    return items


def _pandas_table(frame: Any) -> Table:
    """A pandas frame as a `Table`.

    A short, wide frame is converted at once, as pandas is slow to hand over each column.
    """
    rows, width = frame.shape
    if rows <= _FEW_ROWS < width and _PLAIN_TYPES.issuperset(map(str, set(frame.dtypes))):
        cells = zip(frame.columns, frame.to_numpy(object).T.tolist(), strict=True)
        return Table(rows, [(n, LazyColumn(_from_cells, x)) for n, x in cells], index=frame.index)
    columns, categorical = [], {}
    for name, series in frame.items():
        read = LazyColumn(_from_pandas, series)
        if hasattr(series.dtype, "categories"):  # Its values are its categories: list them once.
            read = categorical[name] = cache(read)
        columns.append((name, read))

    def categories() -> dict[Any, list[Any]]:
        return {name: read().values for name, read in categorical.items()}

    return Table(rows, columns, index=frame.index, categories=categories)


def _arrow_table(table: Any) -> Table:
    columns = list(zip(table.column_names, table.columns, strict=True))
    readers = [(name, LazyColumn(_from_arrow, column)) for name, column in columns]
    return Table(table.num_rows, readers, categories=partial(_arrow_categories, columns))


def _arrow_categories(columns: list[tuple[str, Any]]) -> dict[Any, list[Any]]:
    import pyarrow as pa

    coded = [(name, column) for name, column in columns if pa.types.is_dictionary(column.type)]
    return {name: _arrow_dictionary(column)[1].values for name, column in coded}


def _arrow_dictionary(column: Any) -> tuple[list[Any], Column]:
    """The chunks of a dictionary-encoded column, and their dictionaries end to end as a column."""
    import pyarrow as pa

    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    # In Python, as few of Arrow's functions take the string views that Polars hands over.
    return chunks, _from_cells([value for chunk in chunks for value in _listed(chunk.dictionary)])


def _from_arrow(column: Any) -> Column:
    import pyarrow as pa

    kind = column.type
    if pa.types.is_dictionary(kind):
        chunks, merged = _arrow_dictionary(column)
        parts, start = [np.empty(0, np.intp)], 0
        for chunk in chunks:
            places = np.append(merged.positions[start : start + len(chunk.dictionary)], -1)
            parts.append(places[chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
            start += len(chunk.dictionary)
        return Column(merged.values, np.concatenate(parts))
    if str(kind) == "string_view":
        column = column.cast(pa.large_string())
    try:
        return _from_arrow(column.dictionary_encode())
    except pa.ArrowNotImplementedError:
        return _from_cells(column.to_pylist())


def _from_cells(cells: Iterable[Any]) -> Column:
    """A column from Python values, one at a time."""
    found: dict[Any, tuple[int, Any]] = {}

    def position(cell: Any) -> int:
        cell = plain(cell)
        return -1 if is_missing(cell) else found.setdefault(value_key(cell), (len(found), cell))[0]

    try:
        # Most cells repeat a text or an integer, which is its own key and is never missing.
        positions = [
            found[cell][0] if type(cell) in (str, int) and cell in found else position(cell)
            for cell in cells
        ]
    except TypeError as error:
        raise EvidenceError(f"A cell must hold one label or be blank ({error}).") from None
    values = [cell for _, cell in found.values()]
    if not {Likelihood, OneOf}.isdisjoint(map(type, values)):
        raise EvidenceError(
            "A cell holds one label, and cannot hold a Likelihood or one_of. For uncertain "
            "evidence in several rows, give {name: Likelihood(weights)} with weights of shape "
            "(rows, states), beside {name: [a label for each row]} for the other nodes."
        )
    return Column(values, np.array(positions, dtype=np.intp))


def _from_pandas(series: Any) -> Column:
    import pandas as pd

    if isinstance(series.dtype, pd.CategoricalDtype):
        return Column(_listed(series.array.categories), series.array.codes)
    # pandas takes True for 1, so a column of objects other than text is read cell by cell.
    if series.dtype == object and pd.api.types.infer_dtype(series) != "string":
        return _from_cells(series)
    positions, values = series.factorize()
    return Column(_listed(values), positions)


def _from_narwhals(series: Any) -> Column:
    import narwhals as nw

    if series.dtype.is_nested() or series.dtype == nw.Object:
        return _from_cells(series.to_list())
    if series.dtype in (nw.Categorical, nw.Enum):
        series = series.cast(nw.String)
    if series.null_count() == len(series):
        return Column([], np.full(len(series), -1))
    distinct = series.drop_nulls().unique(maintain_order=True)
    values, keys = _listed(distinct), distinct.to_list()
    # Python's types keep neither the column's unit of time nor its number of digits.
    if series.dtype.is_temporal() or series.dtype == nw.Decimal:
        series = series.cast(nw.Int64 if series.dtype.is_temporal() else nw.String)
        keys = series.drop_nulls().unique(maintain_order=True).to_list()
    positions = series.replace_strict(keys, range(len(values)), return_dtype=nw.Int32)
    return Column(values, positions.fill_null(-1).to_numpy())
