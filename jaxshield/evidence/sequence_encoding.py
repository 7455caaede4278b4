"""Evidence over time in any form, checked against a dynamic network."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from jaxshield.errors import EvidenceError, OptionError
from jaxshield.evidence.cases import BLANK, Cases
from jaxshield.evidence.columns import column_of_weights, stored_weights
from jaxshield.evidence.encoding import observe, open_evidence, read_table
from jaxshield.evidence.frames import Table
from jaxshield.evidence.likelihood import Likelihood, OneOf
from jaxshield.evidence.observations import Nodes, by_name
from jaxshield.evidence.reading import Reading, SequenceReading, take_reading
from jaxshield.evidence.sequences import Sequences
from jaxshield.evidence.timeline import Timeline
from jaxshield.model.alignment import is_pandas
from jaxshield.model.labels import one_or_many
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, concrete, is_traced, namespace

if TYPE_CHECKING:
    from jaxshield.evidence.step_rows import Arrangement

_STEP_OPTIONS = ("sequence", "time", "every")
"""The options for reading that say how a table's rows make steps."""


def take_sequence_reading(options: Any) -> SequenceReading:
    """Remove the options for reading from a call's keyword arguments, and return them."""
    of_steps = {name: options.pop(name) for name in _STEP_OPTIONS if name in options}
    return cast(SequenceReading, take_reading(options) | of_steps)


class ObservedSequences(NamedTuple):
    """Evidence over time by variable number. Nothing is observed past the end of a sequence."""

    columns: tuple[int, ...]
    codes: Array
    """(sequences, steps, columns), with -1 for a blank. Concrete codes are known to be in range."""
    lengths: Array
    """(sequences,)"""
    likelihoods: Mapping[Nodes, Likelihood]
    """(sequences, steps, states), or with an axis of nodes before the states under a tuple."""
    single: bool
    """One sequence, whose results have no axis of sequences. The arrays here have that axis."""
    weights: Array | None
    timeline: Timeline

    def named(self, variables: Variables) -> Sequences:
        """The same evidence by name."""
        data = Sequences(
            [variables.names[number] for number in self.columns],
            self.codes,
            None if _all_full_length(self.lengths, self.codes.shape[1]) else self.lengths,
            states=variables,
            likelihoods=by_name(variables, self.likelihoods),
            weights=self.weights,
        )
        return data[0] if self.single else data.with_timeline(self.timeline)


def steps_as_rows(likelihood: Likelihood, axes: int) -> Likelihood:
    """A likelihood with its first `axes` axes, those of sequences and steps, as one of rows."""
    shape = likelihood.values.shape
    return likelihood.with_values(likelihood.values.reshape(math.prod(shape[:axes]), *shape[axes:]))


def _all_full_length(lengths: Array, steps: int) -> bool:
    return not is_traced(lengths) and lengths.min(initial=steps) == steps


def observe_sequences(
    variables: Variables, data: Any, ignore: Any = (), reading: SequenceReading | None = None
) -> ObservedSequences:
    """Check `Sequences` or a table against a step's variables, skipping the columns in `ignore`.

    The checks are those of `observe`, with each step of each sequence as one row of `Cases`.
    """
    data = as_sequences(variables, data, ignore, reading or {})
    count, steps, lengths = len(data), data.steps, data.lengths.reshape(-1)
    leading, codes = data.codes.ndim - 1, data.codes.reshape(count, steps, len(data.names))
    within = None
    if not _all_full_length(lengths, steps):
        within = np.arange(steps) < lengths[:, None]
        signed = codes.astype(np.int32) if codes.dtype.kind == "u" else codes
        codes = namespace(codes, within).where(within[..., None], signed, BLANK)
    flat = {
        key: steps_as_rows(x, leading) if isinstance(x, Likelihood) else x
        for key, x in data.likelihoods.items()
    }
    rows = codes.reshape(count * steps, len(data.names))
    try:
        seen = observe(variables, Cases(data.names, rows, data.states, likelihoods=flat), ignore)
    except EvidenceError as error:
        raise EvidenceError(_by_step(str(error), steps)) from None
    likelihoods = {}
    for key, value in seen.likelihoods.items():
        shape = value.values.shape[-1 - isinstance(key, tuple) :]
        xp = namespace(value.values, within)
        values = xp.broadcast_to(value.values, (count * steps, *shape)).reshape(
            count, steps, *shape
        )
        if within is not None:
            neutral = 1.0 if value.log is None else 0.0
            values = xp.where(within[(..., *[None] * len(shape))], values, neutral)
        likelihoods[key] = value.with_values(values)
    return ObservedSequences(
        seen.columns,
        seen.codes.reshape(count, steps, len(seen.columns)),
        lengths,
        likelihoods,
        leading == 1,
        None if data.weights is None else data.weights.reshape(-1),
        data.timeline,
    )


def as_sequences(
    variables: Variables, data: Any, ignore: Any, reading: SequenceReading, weights: Any = None
) -> Sequences:
    """`Sequences` as they are, or those of a table with a row for each step.

    Args:
        weights: the name of a column that says what each sequence counts for.
    """
    rest = dict(reading)
    of_steps = {
        name: value for name in _STEP_OPTIONS if (value := rest.pop(name, None)) is not None
    }
    if isinstance(data, Sequences):
        if of_steps or weights is not None:
            option = next(iter(of_steps), "A column of weights")
            raise OptionError(f"{option} is for a table, which Sequences are not. Remove it.")
        open_evidence(variables, None, cast(Reading, rest))
        return data
    listed = isinstance(data, list | tuple) and not all(isinstance(row, Mapping) for row in data)
    if data is None or listed or isinstance(data, Cases | np.ndarray):
        raise EvidenceError(
            f"A dynamic network takes evidence over time, not {type(data).__name__}. Give "
            "Sequences(names, codes), a table with a row for each step, or {name: list of labels}."
        )
    if isinstance(data, Mapping):
        if not (of_steps or _has_keys(variables, data)):
            open_evidence(variables, data, cast(Reading, rest))
            return _from_mapping(variables, data, ignore)
        data = _as_frame(data)
    from jaxshield.evidence.step_rows import arrange

    table = read_table(data, variables, **cast(Reading, rest))
    return gathered(variables, table, arrange(table, variables, **of_steps), ignore, weights)


def _has_keys(variables: Variables, data: Mapping[Any, Any]) -> bool:
    """Whether a dictionary must be read as a table, because it says how its rows make steps.

    It does with an entry "sequence" or "time" that is no node, or with dates out of order.
    """
    if any(key in data and variables.name_index.find(key) is None for key in _STEP_OPTIONS[:2]):
        return True
    if not (indexes := [column.index for column in data.values() if is_pandas(column)]):
        return False
    from jaxshield.evidence.times import is_dated

    # Steps that are in order need no table, which could not hold likelihoods.
    return any(is_dated(index) and not index.is_monotonic_increasing for index in indexes)


def _as_frame(data: Mapping[Any, Any]) -> Any:
    import pandas as pd

    if any(isinstance(column, Likelihood | OneOf) for column in data.values()):
        raise EvidenceError(
            "A table with a row for each step holds labels only. Give the steps in order and "
            "without their times, or use Sequences(names, codes, likelihoods=...)."
        )
    try:
        return pd.DataFrame(dict(data))
    except ValueError as error:
        raise EvidenceError(
            f"The dictionary is not a table ({error}). Give each name a list of one length."
        ) from None


def gathered(
    variables: Variables, table: Table, rows: "Arrangement", ignore: Any = (), weights: Any = None
) -> Sequences:
    """A table as `Sequences`, once `arrange` has found the sequence and step of each row."""
    # A column of sequences or times that is also a node is evidence too.
    skipped = [key for key in rows.keys if variables.name_index.find(key) is None]
    skipped += [*one_or_many(ignore), *([] if weights is None else [weights])]
    try:
        seen = observe(variables, table, skipped)
    except EvidenceError as error:
        if "which is not a node" not in str(error) or len(rows.keys) == 2:
            raise
        hint = "If it gives the sequence or the time of a row, name it with sequence= or time=."
        raise EvidenceError(f"{error} {hint}") from None
    by_row = stored_weights(table, ignore) if weights is None else column_of_weights(table, weights)
    return Sequences(
        [variables.names[number] for number in seen.columns],
        rows.gather(concrete(seen.codes), BLANK),
        rows.lengths,
        states=variables,
        weights=None if by_row is None else _by_sequence(table, rows, by_row),
    ).with_timeline(rows.timeline)


def _by_sequence(table: Table, rows: "Arrangement", by_row: np.ndarray) -> np.ndarray:
    """Each sequence's weight, from a weight for each row. They must agree within a sequence."""
    weights = np.zeros(len(rows.lengths))
    weights[rows.sequences[::-1]] = by_row[::-1]
    if (differs := weights[rows.sequences] != by_row).any():
        raise EvidenceError(
            f"In {table.describe_row(int(differs.argmax()))}, the weight differs from that of an "
            "earlier row of its sequence. A weight is for a whole sequence: make them equal."
        )
    return weights


def _from_mapping(variables: Variables, data: Mapping[Any, Any], ignore: Any) -> Sequences:
    """`{name: labels}` as one sequence, with a step for each label."""
    seen = observe(variables, data, ignore)
    if seen.single:
        raise EvidenceError(
            "The evidence does not say how many steps there are. Give a list of labels, one for "
            "each step and None for a blank, as in {name: [label, None, label]}."
        )
    names = [variables.names[number] for number in seen.columns]
    likelihoods = by_name(variables, seen.likelihoods)
    one = Sequences(names, seen.codes[None], states=variables, likelihoods=likelihoods)
    return one.with_timeline(Timeline(None, seen.index, np.zeros(1, np.intp)))


def _by_step(message: str, steps: int) -> str:
    """An error message about a row of `Cases`, reworded to name the sequence and the step."""

    def place(row: re.Match[str]) -> str:
        return "In sequence {}, at step {},".format(*divmod(int(row[1]), steps))

    message = re.sub(r"^In row (\d+),", place, message)
    return message.replace("These Cases", "These Sequences").replace("cases.to_", "data.to_")
