"""Any table of labels, read column by column as its distinct values and where they stand."""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.model.labels import is_missing, plain, value_key

_BLANK_WORDS = frozenset(["", "?", "*", "na", "n/a", "nan", "#n/a"])


class Column(NamedTuple):
    """Row i holds `values[positions[i]]`, or nothing where the position is -1."""

    values: list[Any]
    positions: np.ndarray


class Table(NamedTuple):
    """Named columns, each read only if it is called for."""

    rows: int
    columns: list[tuple[Any, Callable[[], Column]]]
    describe_row: Callable[[int], str] = "row {}".format
    index: Any = None
    """The index of a pandas frame."""


def looks_blank(value: Any) -> bool:
    """Whether a cell means "not observed", unless the node has a state of that name."""
    return is_missing(value) or (isinstance(value, str) and value.strip().lower() in _BLANK_WORDS)


def read_frame(data: Any) -> Table:
    """The columns of a pandas, Polars or Arrow table, or of a list of dictionaries."""
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        columns = [(name, partial(_from_pandas, s)) for name, s in data.items()]
        return Table(len(data), columns, index=data.index)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        cells = {name: [row.get(name) for row in data] for name in names}
        return Table(len(data), [(name, partial(_from_cells, cells[name])) for name in names])

    import narwhals as nw

    arrow = sys.modules.get("pyarrow")
    if arrow is not None and isinstance(data, arrow.RecordBatch):
        data = arrow.Table.from_batches([data])
    frame = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        hint = " For one row of a table, pass row.to_dict()." * isinstance(frame, nw.Series)
        raise EvidenceError(
            f"A {type(data).__name__} is not evidence. Give {{name: label}}, a pandas, Polars or "
            "Arrow table, a list of dictionaries, the path of a CSV file, or Cases(names, codes)."
            + hint
        )
    return Table(len(frame), [(s.name, partial(_from_narwhals, s)) for s in frame.iter_columns()])


def _from_cells(cells: Iterable[Any]) -> Column:
    found: dict[Any, tuple[int, Any]] = {}
    try:
        positions = [
            -1 if is_missing(cell) else found.setdefault(value_key(cell), (len(found), cell))[0]
            for cell in map(plain, cells)
        ]
    except TypeError as error:
        raise EvidenceError(f"A cell must hold one label or be blank ({error}).") from None
    return Column([cell for _, cell in found.values()], np.array(positions, dtype=np.intp))


def _from_pandas(series: Any) -> Column:
    import pandas as pd

    if isinstance(series.dtype, pd.CategoricalDtype):
        return Column(series.array.categories.tolist(), series.array.codes)
    # pandas takes True for 1, so a column of objects other than text is read cell by cell.
    if series.dtype == object and pd.api.types.infer_dtype(series) != "string":
        return _from_cells(series)
    positions, values = series.factorize()
    return Column(values.tolist(), positions)


def _from_narwhals(series: Any) -> Column:
    import narwhals as nw

    if series.dtype in (nw.Categorical, nw.Enum):
        series = series.cast(nw.String)
    if series.null_count() == len(series):
        return Column([], np.full(len(series), -1))
    values = series.drop_nulls().unique(maintain_order=True).to_list()
    positions = series.replace_strict(values, range(len(values)), return_dtype=nw.Int32)
    return Column(values, positions.fill_null(-1).to_numpy())
