"""Answering a file of cases a chunk of rows at a time, so that memory does not grow with it."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any, TypeVar

from jaxshield.cli.answers import TextColumns
from jaxshield.cli.columns import constant_column, id_columns, named_columns, with_case, without
from jaxshield.cli.inputs import reading
from jaxshield.errors import EvidenceError, ImpossibleEvidence
from jaxshield.evidence.files.reader import read_chunks
from jaxshield.evidence.frames import Table
from jaxshield.inference.conflicts import with_conflict
from jaxshield.model.labels import Label
from jaxshield.model.variables import Variables
from jaxshield.progress import progress_bar

Answer = TypeVar("Answer")

_CHUNK_NUMBERS = 2**22
_CHUNK_ROWS = 2**16
"""A chunk has at most this many rows, and about `_CHUNK_NUMBERS` cells and results in all."""


def answer_chunks(
    ask: Callable[[Table], Answer],
    path: str,
    numbers: int,
    case: Mapping[str, Label],
    model: Any,
    args: Namespace,
) -> Iterator[tuple[Answer, TextColumns]]:
    """For each chunk of a file's rows, the answer and the columns to copy beside it.

    Args:
        numbers: how many numbers the answer holds for each row.
        case: evidence that all rows have too.
    """
    rows = min(_CHUNK_NUMBERS // (numbers + len(model.names) + 1) + 1, _CHUNK_ROWS)
    chunks = read_chunks(path, model.variables, rows=rows, **reading(args))
    first, variables = next(chunks), model.variables
    kept = named_columns(args.keep, first)
    ignored = named_columns(args.ignore, first)
    kept += [name for name in id_columns(first, variables) if name not in ignored]
    # A first column without a name is a frame's index. A node that is kept is still evidence.
    skipped = ["", *ignored, first.weight_column or ""]
    skipped += [name for name in kept if variables.name_index.find(name) is None]
    _check_known(without(first, skipped), variables)
    # Rows that scroll past on a terminal are progress enough.
    with progress_bar(None, False if not args.output and sys.stdout.isatty() else None) as advance:
        for table in chain([first], chunks):
            try:
                answer = ask(with_case(without(table, skipped), case))
            except ImpossibleEvidence as error:
                if not error.rows:
                    raise
                row = table.describe_row(error.rows[0])
                cause = f"In {row}, the case has probability 0 in this model."
                remedy = "Correct it, or pass --impossible nan to leave such rows blank."
                raise with_conflict(model, error.conflict, cause, remedy) from None
            carried = [(name, read().as_text()) for name, read in table.columns if name in kept]
            if "" in kept and table.columns[0][0]:  # The index is blank throughout this chunk.
                carried.insert(0, ("", constant_column("", table)))
            yield answer, carried
            advance(table.rows)


def _check_known(table: Table, variables: Variables) -> None:
    for name, _ in table.columns:
        if variables.name_index.find(name) is None:
            raise EvidenceError(
                f"The column {name!r} is not a node. {variables.name_index.advice(name)} Pass "
                f"--keep {name!r} to copy it to the output, or --ignore {name!r} to leave it out."
            )
