"""What each column of a CSV file is for: evidence, a copy in the output, or nothing."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from jaxshield.cli.words import split_names
from jaxshield.errors import EvidenceError
from jaxshield.evidence.frames import Column, Table
from jaxshield.learn.structure.reading.measurements import ID_NAME
from jaxshield.model.labels import Label, LabelIndex
from jaxshield.model.variables import Variables


def named_columns(words: Sequence[str], table: Table) -> list[str]:
    """The columns that the words name, as the file spells them."""
    names = list(dict.fromkeys(name for name, _ in table.columns))
    index, found = LabelIndex(names), []
    for word in split_names(words, index):
        if (position := index.find(word)) is None:
            raise EvidenceError(f"The data has no column {word!r}. {index.advice(word)}")
        found.append(names[position])
    return found


def id_columns(table: Table, variables: Variables) -> list[str]:
    """The columns that are plainly ids. Any other unknown name may be a misspelt node."""
    find = variables.name_index.find
    return [name for name, _ in table.columns if ID_NAME.fullmatch(name) and find(name) is None]


def without(table: Table, names: Sequence[str]) -> Table:
    """The table less some columns, which then give neither weights nor ids."""
    return table._replace(
        columns=[column for column in table.columns if column[0] not in names],
        weight_column=None if table.weight_column in names else table.weight_column,
        id_column=None if table.id_column in names else table.id_column,
    )


def with_case(table: Table, case: Mapping[str, Label]) -> Table:
    """The table with a column for each finding of `case`, so that it holds in every row."""
    fixed = [(name, partial(constant_column, label, table)) for name, label in case.items()]
    return table._replace(columns=table.columns + fixed)


def constant_column(label: Label, table: Table) -> Column:
    return Column([label], np.zeros(table.rows, np.intp))
