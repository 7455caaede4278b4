"""Parquet files, read a chunk at a time."""

from collections.abc import Iterator
from os import PathLike
from typing import Any

from jaxshield.errors import EvidenceError
from jaxshield.evidence.blanks import blanks_by_column
from jaxshield.evidence.frames import Table, read_frame
from jaxshield.evidence.reading import Reading
from jaxshield.model.variables import Variables
from jaxshield.optional import need

SUFFIXES = (".parquet", ".pq")


def read_parquet(
    path: str | PathLike[str], variables: Variables | None, rows: int | None, reading: Reading
) -> Iterator[Table]:
    """The file as tables of at most `rows` rows. There is at least one. Values keep their types."""
    arrow = need("pyarrow", "Reading a Parquet file", "pyarrow")
    from pyarrow import parquet

    with open(path, "rb") as stream:
        try:
            file, start = parquet.ParquetFile(stream), 0
            whole = rows is None or file.metadata.num_rows <= rows
            for part in [file.read()] if whole else file.iter_batches(rows):
                yield _table(path, part, start, variables, reading)
                start += part.num_rows
        except (arrow.ArrowException, OSError) as error:
            raise EvidenceError(f"{path} is not a complete Parquet file ({error}).") from None


def _table(
    path: Any, part: Any, start: int, variables: Variables | None, reading: Reading
) -> Table:
    """One batch of the file as a `Table`. Its first row is row `start` of the file."""
    table = read_frame(part)
    # pandas stores its index as columns, which label the rows again unless they are nodes.
    stored = (part.schema.pandas_metadata or {}).get("index_columns", ())
    labels = [
        name
        for name in stored
        if name in part.column_names and (variables is None or name not in variables)
    ]
    return table._replace(
        columns=[column for column in table.columns if column[0] not in labels],
        describe_row=lambda row: f"row {start + row} of {path}",
        index=part.select(labels).to_pandas().index if labels else None,
        blanks=blanks_by_column(reading.get("blanks"), part.column_names),
        decimal=reading.get("decimal"),
    )
