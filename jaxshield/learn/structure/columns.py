"""Selecting columns and rows of `Cases` that carry their states, as `read_cases` returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshield.errors import EvidenceError, ModelError, TooLarge
from jaxshield.evidence.cases import Cases
from jaxshield.learn.counting import Counter
from jaxshield.model.labels import LabelIndex, one_or_many
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, concrete

MOST_CELLS = 2**30
"""The most cells (rows times columns) in a table whose weighted rows are written out as copies."""


def states_of(cases: Cases) -> Variables:
    """`cases.states`, for cases that are known to carry them."""
    assert cases.states is not None
    return cases.states


def column_numbers(cases: Cases, names: Any) -> list[int]:
    """The positions of a column, or of a list of them."""
    index = states_of(cases).name_index
    return list(dict.fromkeys(position_of(index, name) for name in one_or_many(names)))


def target_number(cases: Cases, target: Any) -> int:
    """The position of the column to predict."""
    number = position_of(states_of(cases).name_index, target)
    if cases.codes[:, number].max() < 0:
        raise EvidenceError(f"The target {target!r} is blank in every row. Choose another column.")
    return number


def position_of(names: LabelIndex, name: Any) -> int:
    """The position of a column by its name, or an error that suggests similar names."""
    position = names.find(name)
    if position is None:
        raise ModelError(f"The data has no column {name!r}. {names.advice(name)}")
    return position


def counter_of(cases: Cases) -> Counter:
    """A `Counter` over the columns of the cases, which it numbers by position."""
    weights = None if cases.weights is None else concrete(cases.weights)
    return Counter(concrete(cases.codes).T, states_of(cases).sizes, len(cases), weights)


def keep_columns(cases: Cases, numbers: Sequence[int]) -> Cases:
    """The cases with only the columns at some positions, in that order."""
    names, codes = [cases.names[n] for n in numbers], cases.codes[:, list(numbers)]
    return Cases(names, codes, cases.states, weights=cases.weights, index=cases.index)


def take_rows(cases: Cases, rows: np.ndarray, weights: Array | None = None) -> Cases:
    """Some rows, with new `weights`. The codes stay stored by column, as counting needs them."""
    codes = concrete(cases.codes).T.take(rows, axis=1).T
    return Cases(cases.names, codes, cases.states, weights=weights)


def one_row_each(cases: Cases, what: str) -> Cases:
    """The cases with each row repeated as often as its weight says, which must be whole.

    A learner needs that to hold out single cases. `what` names it in errors.
    """
    if cases.weights is not None and (cases.weights % 1).any():
        raise EvidenceError(
            f"{what} holds out single cases, so each row must count for a whole number of them. "
            "Round the weights, or use a learner that holds none out, such as tree_augmented."
        )
    return split_weighted_rows(cases, f"{what} holds out")


def split_weighted_rows(cases: Cases, reason: str) -> Cases:
    """The cases with each row of weight w split into ceil(w) copies that share that weight.

    Args:
        reason: the start of a sentence that says what needs this, for the error if there are too
            many.
    """
    if cases.weights is None:
        return cases
    times = np.ceil(cases.weights)
    if (total := times.sum()) * (len(cases.names) + 8) > MOST_CELLS:
        raise TooLarge(
            f"{reason} single cases, and the weights add up to {total:.3g} of them, too many to "
            "list. Scale the weights down, or use a learner that only counts, such as "
            "tree_augmented."
        )
    rows = np.arange(len(cases)).repeat(times.astype(np.intp))
    weights = cases.weights[rows] / times[rows] if (cases.weights != times).any() else None
    return take_rows(cases, rows, weights)
