"""Deciding the states of each column of a table, where there is no model to say what they are."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import EvidenceError, ModelError, OptionError, TooLarge, listing
from jaxshield.evidence.blanks import is_empty, is_named
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.columns import code_type, encode_column, own_weights, row_labels
from jaxshield.evidence.encoding import observe, open_evidence
from jaxshield.evidence.frames import Column, Table
from jaxshield.evidence.reading import Reading
from jaxshield.learn.structure.tidying import (
    check_totals,
    one_spelling,
    refuse_other_rows,
    tell_header_below_title,
    without_blanks,
)
from jaxshield.model.labels import (
    Label,
    LabelIndex,
    as_label,
    as_tuple,
    check_states,
    one_or_many,
    text_key,
)
from jaxshield.model.variables import Variables
from jaxshield.text import tell
from jaxshield.tracing import is_traced

MOST_STATES = 1000
"""The most distinct values in a column whose states are not declared."""

MOST_CELLS = 2**30
"""The most cells that weighted rows are written out to."""

_FEW_STATES = 30
_NEVER_SEEN = "unobserved"


def read_cases(
    data: Any,
    *,
    states: Mapping[str, Sequence[Label]] | None = None,
    ignore: Any = (),
    **reading: Unpack[Reading],
) -> Cases:
    """A table as `Cases` with states of its own. Every structure learner reads its data so.

    A categorical column keeps its declared states in their order, unused ones too. Any other gets
    its distinct values, numbers first and by size, then text in alphabetical order. Blanks, such
    as None, "", "?" and "NA", are no states unless they are declared as such.

    Args:
        data: a data frame, a list of dictionaries, the path of a file, or `Cases`.
        states: `{column: states}`, to declare those of some columns.
        ignore: columns to leave out, such as an id.
        reading: `blanks`, `encoding`, `separator` and `header`, as in `encode`.
    """
    if not isinstance(states, Mapping | None):
        raise OptionError(f"states must be a dictionary, {{column: its states}}, not {states!r}.")
    if data is None or isinstance(data, Mapping):
        raise EvidenceError(
            "Learning needs a table of rows: a data frame, a list of dictionaries, the path of a "
            "CSV file, or Cases. For {name: column}, pass pandas.DataFrame(data)."
        )
    data = open_evidence(None, data, reading)
    if isinstance(data, Cases):
        data = _with_states(data)
        if not (states or one_or_many(ignore)) and data.codes.size:
            return data
        table, known = _table_of(data), dict(states_of(data))
    else:
        table, known = data, _categories(data)
    names = LabelIndex([str(name) for name, _ in table.columns])
    special = filter(None, (table.weight_column, table.id_column))
    skipped = {_position(names, name) for name in (*one_or_many(ignore), *special)}
    given = {_position(names, name): labels for name, labels in (states or {}).items()}
    if not table.rows or len(skipped) == len(names.labels):
        raise EvidenceError("The data has no rows or no columns, so there is nothing to learn.")
    if table.path is not None:
        refuse_other_rows(table, [names.labels[position] for position in given])
    found: dict[str, tuple[Label, ...]] = {}
    columns, weights = [], own_weights(data, ignore)
    for position, (name, read) in enumerate(table.columns):
        if position in skipped:
            continue
        if (text := str(name)) in found:
            raise EvidenceError(f"The data has two columns named {text!r}. Rename or remove one.")
        column, source = read(), table
        if (declared := given.get(position, known.get(name) or None)) is None:
            column = without_blanks(table, name, column)
            if table.path is not None:
                column = one_spelling(name, column)
            found[text], source = (
                _distinct(text, column, weights),
                table._replace(blanks={name: ()}),
            )
            check_totals(table, name, column)
        else:
            listed = as_tuple(declared, f"The states of {text!r}")
            found[text] = check_states(list(map(as_label, listed)), text)
        columns.append(encode_column(source, name, column, LabelIndex(found[text])))
    if not (given or known or reading.get("header")):
        tell_header_below_title(table, found, columns)
    codes = np.array(columns, code_type([len(labels) for labels in found.values()])).T
    return Cases(list(found), codes, found, weights=weights, index=row_labels(table))


def refuse_likelihoods(cases: Cases) -> None:
    """Refuse uncertain evidence, which the structure learners' counts would leave out."""
    if cases.likelihoods:
        raise EvidenceError(
            "Structure is learned from labels, and this data holds likelihoods. Leave them out "
            "here, and give them to fit afterwards."
        )


def one_row_each(cases: Cases, what: str) -> Cases:
    """The cases with each row repeated as often as it counts, for `what` to hold some out."""
    if cases.weights is None:
        return cases
    if (cases.weights % 1).any():
        raise EvidenceError(
            f"{what} holds out single cases, so each row must count for a whole number of them. "
            "Round the weights, or use a learner that holds none out, such as tree_augmented."
        )
    if (total := cases.weights.sum()) * (len(cases.names) + 8) > MOST_CELLS:
        raise TooLarge(
            f"{what} holds out single cases, and the weights add up to {total:.3g} of them, too "
            "many to list. Scale the weights down, or use a learner that holds none out, such as "
            "tree_augmented."
        )
    codes = np.atleast_2d(cases.codes).repeat(cases.weights.astype(np.intp), axis=0)
    return Cases(cases.names, np.asfortranarray(codes), cases.states)


def states_of(cases: Cases) -> Variables:
    """The states of cases that are known to carry them."""
    assert cases.states is not None
    return cases.states


def column_numbers(cases: Cases, names: Any) -> list[int]:
    """The positions of a column, or of a list of them."""
    index = states_of(cases).name_index
    return list(dict.fromkeys(_position(index, name) for name in one_or_many(names)))


def target_number(cases: Cases, target: Any) -> int:
    """The position of the column to predict."""
    number = _position(states_of(cases).name_index, target)
    if cases.codes[:, number].max() < 0:
        raise EvidenceError(f"The target {target!r} is blank in every row. Choose another column.")
    return number


def keep_columns(cases: Cases, numbers: Sequence[int]) -> Cases:
    """Some of the columns."""
    names, codes = [cases.names[n] for n in numbers], cases.codes[:, list(numbers)]
    return Cases(names, codes, cases.states, weights=cases.weights, index=cases.index)


def _position(names: LabelIndex, name: Any) -> int:
    position = names.find(name)
    if position is None:
        raise ModelError(f"The data has no column {name!r}. {names.advice(name)}")
    return position


def _with_states(cases: Cases) -> Cases:
    """Checked cases. Without states, the labels are the codes themselves."""
    if is_traced(cases.codes):
        raise EvidenceError("Structure cannot be learned under jit, vmap or grad. Call it outside.")
    refuse_likelihoods(cases)
    codes, states = np.atleast_2d(cases.codes), cases.states
    if states is None:
        tops = dict(zip(cases.names, codes.max(axis=0, initial=0).tolist(), strict=True))
        if max(tops.values(), default=0) >= MOST_STATES:
            raise EvidenceError(f"Cases with codes of {MOST_STATES} or more must carry states.")
        states = Variables({name: tuple(range(top + 1)) for name, top in tops.items()})
    observe(states, cases)
    codes = codes.astype(code_type(states.sizes), "F", copy=False)
    weights = None if cases.weights is None else np.atleast_1d(cases.weights)
    return Cases(cases.names, codes, states, weights=weights, index=cases.index)


def _table_of(cases: Cases) -> Table:
    pairs = zip(states_of(cases).items(), cases.codes.T, strict=True)
    columns = [(name, partial(Column, list(labels), codes)) for (name, labels), codes in pairs]
    return Table(len(cases), list(columns), index=cases.index)


def _categories(table: Table) -> dict[Any, tuple[Label, ...]]:
    """The declared states of a data frame's categorical columns."""
    return {
        name: tuple(
            label
            for label in map(as_label, values)
            if not is_empty(label) and not is_named(label, table.blanks.get(name, ["?"]))
        )
        for name, values in table.categories().items()
    }


def _distinct(name: str, column: Column, weights: np.ndarray | None) -> tuple[Label, ...]:
    """The states of a column whose blanks hold no value."""
    if len(column.values) > _FEW_STATES:
        shown = column.positions >= 0
        cases = max(shown.sum(), 0 if weights is None else weights[shown].sum())
        if len(column.values) > min(MOST_STATES, cases / 2):
            raise EvidenceError(
                f"The column {name!r} has {len(column.values)} distinct values "
                f"({listing(column.values, 3)}), "
                f"as an id or a measurement would. Leave it out with ignore=[{name!r}], cut it "
                "into a few bands, or declare its states with learn.read_cases(data, states=...)."
            )
    if not column.values:
        tell("The column %r is blank in every row. Its one state is %r.", name, _NEVER_SEEN)
        return (_NEVER_SEEN,)
    values = list(map(as_label, column.values))
    # A frame's " a" and "a", or 1 and "1", are one state, as they are in a CSV file.
    texts = {label.strip(): label.strip() for label in values if isinstance(label, str)}
    others = {str(label): label for label in values if not isinstance(label, str)}
    labels = sorted((texts | others).values(), key=_rank)
    if alike := [pair for pair in pairwise(labels) if text_key(pair[0]) == text_key(pair[1])]:
        tell(
            "The column %r has both %r and %r, which are kept as two states. If they mean the "
            "same, spell them alike.",
            name,
            *alike[0],
        )
    return tuple(labels)


def _rank(label: Label) -> tuple[Any, ...]:
    key = text_key(label)
    return not isinstance(key, Decimal), key, repr(label)
