"""One column of a table, as the codes of a node's states or as the weights of the rows."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxshield.errors import EvidenceError, listing
from jaxshield.evidence.blanks import (
    is_blank_word,
    is_empty,
    is_named,
    is_typed_blank,
    may_be_state,
)
from jaxshield.evidence.cases import BLANK, Cases
from jaxshield.evidence.frames import Column, Table, typed_numbers
from jaxshield.evidence.numeric import column_numbers, encode_numbers, encode_numerals
from jaxshield.model.labels import LabelIndex, is_one_word, one_or_many
from jaxshield.text import notify
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd

_UNKNOWN = BLANK - 1
"""The code of a value that is neither a state nor a blank."""
_REMEDY = "Correct the cell, or list the values that mean a blank in blanks=."
_NUMERAL = re.compile(r"[+-]?[\d.]+(e[+-]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
"""A numeral such as 2.000, whose point may separate the thousands."""


def code_type(sizes: Collection[int]) -> np.dtype:
    """The narrowest integer type for the codes of variables of these sizes."""
    return np.min_scalar_type(-max(sizes, default=1) - 1)


def encode_column(
    table: Table,
    name: Any,
    column: Column | Callable[[], Column],
    states: LabelIndex,
    remedy: str = _REMEDY,
) -> np.ndarray:
    """(rows,): the position among `states` of each value in the column `name`, or -1 for a blank.

    Args:
        column: the column, or its entry in `Table.columns`, which is faster for measurements.
        remedy: ends the error for a value that is no state.
    """
    read = (lambda: column) if isinstance(column, Column) else column
    if states.bands is None:
        return _encode_labels(table, name, read(), states, remedy)
    kind = code_type([len(states.labels)])
    if (numbers := typed_numbers(read)) is not None:
        return encode_numbers(table, name, numbers, states).astype(kind)
    codes, rest = encode_numerals(table, name, read, states)
    return np.maximum(codes, _encode_labels(table, name, rest, states, remedy)).astype(kind)


def _encode_labels(
    table: Table, name: Any, column: Column, states: LabelIndex, remedy: str
) -> np.ndarray:
    """`encode_column` by labels alone. Each distinct value is matched once."""
    named = table.blanks.get(name)
    lookup = [_code(value, states, named) for value in column.values]
    ambiguities = {
        place: reason
        for place, code in enumerate(lookup)
        if code >= BLANK
        and (reason := _ambiguity(column, place, code, name, states, named is None))
    } | _case_ambiguities(column, lookup, name, states)
    faults = [*ambiguities, *(place for place, code in enumerate(lookup) if code == _UNKNOWN)]
    if faults and (rows := np.flatnonzero(np.isin(column.positions, faults))).size:
        where, place = table.describe_row(int(rows[0])), int(column.positions[rows[0]])
        fault = ambiguities.get(place) or f"{states.fault(column.values[place], name)} {remedy}"
        raise EvidenceError(f"In {where}, {column.values[place]!r} {fault}")
    if named is None:
        notify_blanks(name, column, [place for place, code in enumerate(lookup) if code == BLANK])
    return np.array([*lookup, BLANK], code_type([len(states.labels)]))[column.positions]


def encode_word(name: str, word: str, states: LabelIndex) -> int:
    """The code of a single value such as "NA": that of a state of that name, or -1 for a blank."""
    table, column = Table(1, [], lambda _: "the evidence"), Column([word], np.zeros(1, np.intp))
    if not is_typed_blank(word):
        table = table._replace(blanks={name: ()})
    return int(encode_column(table, name, column, states, "For a blank, give None.")[0])


def _code(value: Any, states: LabelIndex, named: tuple[Any, ...] | None) -> int:
    """The code of one value. `named` holds the caller's blanks for its column, if there are any."""
    if named and is_named(value, named):
        return BLANK
    if (code := (states.match if states.bands is None else states.find)(value)) is not None:
        return code
    return BLANK if is_empty(value) or (named is None and is_blank_word(value)) else _UNKNOWN


def _ambiguity(
    column: Column, place: int, code: int, name: Any, states: LabelIndex, usual_blanks: bool
) -> str | None:
    """Why it would be a guess to give the value at `place` this `code`, or None if it would not.

    Args:
        usual_blanks: whether the default marks for a blank apply, as the caller has named none.
    """
    if not isinstance(value := column.values[place], str):
        return None
    text, state = value.strip(), None if code == BLANK else states.labels[code]
    if text == str(state):
        return None
    if usual_blanks and is_blank_word(text) and (code >= 0 or may_be_state(text, states.labels)):
        return (
            f"may be a blank, or a state of {name!r} like {listing(states.labels, 3)}. Leave a "
            "blank empty or None, and spell a state as the node does. For a table, "
            f"blanks={{{name!r}: [{text!r}]}} or blanks={{{name!r}: []}} says which it is."
        )
    if code == BLANK:
        return None
    if _THOUSANDS.fullmatch(text) and (other := states.find(text.replace(".", ""))) is not None:
        return (
            f"may be the state {state!r} or {states.labels[other]!r} of {name!r}. Write numbers "
            "without a mark between the thousands."
        )
    differs = _NUMERAL.fullmatch(text) and text.removesuffix(".0") != state
    if differs and isinstance(state, str) and state in column.values:
        return (
            f"is not a state of {name!r}, and may differ from {state!r}, which the column holds "
            "too. Spell them alike, or give the node a state for each."
        )
    return None


def _case_ambiguities(
    column: Column, lookup: list[int], name: Any, states: LabelIndex
) -> dict[int, str]:
    """`{place: reason}` for values that match a state only if letter case is ignored.

    That is a guess where the column holds several spellings that may be distinct, as AA and Aa are.
    """
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for place, (value, code) in enumerate(zip(column.values, lookup, strict=True)):
        if code >= 0 and isinstance(value, str):
            groups[value.strip().casefold()][place] = value.strip()
    varied = [group for group in groups.values() if len(group) > 1]
    loose = {p for group in varied for p in group if group[p] != str(states.labels[lookup[p]])}
    if not loose:
        return {}
    counts, ambiguities = column.counts(), {}
    for group in varied:
        held = {text for place, text in group.items() if counts[place]}
        if held and not is_one_word(held):
            ambiguities |= dict.fromkeys(
                loose.intersection(group),
                f"is not a state of {name!r}, and the column's {listing(sorted(held))} may differ. "
                "Spell them alike, or give the node a state for each.",
            )
    return ambiguities


def notify_blanks(name: Any, column: Column, places: list[int]) -> None:
    """Give notice of the marks at `places` that were read as blanks, except for "?"."""
    words = [
        p for p in places if is_blank_word(column.values[p]) and column.values[p].strip() != "?"
    ]
    if words and (counts := column.counts())[words].any():
        cells = ", ".join(f"{counts[p]:,} of {column.values[p]!r}" for p in words if counts[p])
        notify("In %r, these cells are read as blank: %s. blanks= names the blanks.", name, cells)


def stored_weights(data: Any, ignore: Any = ()) -> np.ndarray | None:
    """(rows,): the weights that `Cases` or a Netica case file hold. None if absent or ignored."""
    if isinstance(data, Cases):
        return None if data.weights is None else concrete(data.weights)
    if not isinstance(data, Table) or data.weight_column is None:
        return None
    names = [name for name, _ in data.columns if name == data.weight_column]
    if not names or any(LabelIndex(names).find(word) is not None for word in one_or_many(ignore)):
        return None
    return column_of_weights(data, data.weight_column)


def column_of_weights(table: Table, name: str) -> np.ndarray:
    """(rows,): the column `name` as finite numbers of at least 0."""
    index = LabelIndex(tuple(name for name, _ in table.columns))
    if (position := index.find(name)) is None:
        raise EvidenceError(f"The data has no column {name!r} of weights. {index.advice(name)}")
    column = table.columns[position][1]()
    # Only a comma raises the question of the decimal mark: a weight of 1.125 is just that.
    if table.decimal or any(isinstance(cell, str) and "," in cell for cell in column.values):
        weights = column_numbers(table, lambda: column)
    else:
        weights = np.array([*map(_number, column.values), np.nan])[column.positions]
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise EvidenceError(
            f"In {table.describe_row(int(bad[0]))}, the weight {name!r} is not a number of at "
            "least 0, written as in 2 or 0.5. Correct the cell."
        )
    return weights


def _number(cell: Any) -> float:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return np.nan


def row_labels(table: Table) -> "pd.Index | None":
    """The index of a frame, or the ids of a Netica case file."""
    if table.id_column is None or (column := table.column(table.id_column)) is None:
        return table.index
    import pandas as pd

    texts = [value.strip() for value in column.values]
    numbers = all(text.isdecimal() and len(text) < 19 for text in texts)
    ids = pd.Index([*map(int, texts)] if numbers else texts, name=table.id_column)
    return ids.take(column.positions)
