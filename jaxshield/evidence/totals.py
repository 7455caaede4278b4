"""Recognising a last row of totals or averages, whose numbers could pass for measurements."""

import re

from jaxshield.errors import EvidenceError
from jaxshield.evidence.frames import Table
from jaxshield.model.variables import Variables

TOTAL = re.compile(
    r"((grand|sub|overall|column)[ -]?)?totals?( ?\(.*\)| general| général)?|totale|totaal"
    r"|sum|summe|gesamt(summe|ergebnis)?"
)
"""The labels that spreadsheets and people give to a row of totals, in small letters."""
_AVERAGE = re.compile(r"average|avg|mean|median|mittelwert|moyenne|promedio")


def refuse_totals(table: Table, variables: Variables) -> None:
    """Refuse a file of measurements whose last row says "Total" or the like in a spare column."""
    if not table.rows or not any(variables.is_banded(name) for name, _ in table.columns):
        return
    for name, read in table.columns:
        if variables.name_index.find(name) is not None:
            continue
        column = read()
        cell = column.values[last := column.positions[-1]]
        word = cell.strip(" :*=").lower()
        if (TOTAL.fullmatch(word) or _AVERAGE.fullmatch(word)) and column.counts()[last] == 1:
            raise EvidenceError(
                f"In {table.describe_row(table.rows - 1)}, the row holds totals, not a case: "
                f"{cell!r}. Remove it."
            )
