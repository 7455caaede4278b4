"""Evidence in any form, checked against a model and turned into state positions."""

from collections.abc import Collection, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from jaxshield.errors import EvidenceError, ModelError, OptionError, listing
from jaxshield.evidence.blanks import blanks_by_column, is_blank_word, is_empty
from jaxshield.evidence.cases import BLANK, Cases, Likelihood
from jaxshield.evidence.columns import code_type, encode_column, own_weights, row_labels
from jaxshield.evidence.csv_file import read_csv
from jaxshield.evidence.frames import Table, read_frame
from jaxshield.evidence.reading import Reading, check_reading
from jaxshield.model.labels import one_or_many, text_key
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd

_BOOLEANS = frozenset([bool, np.bool_])  # As keys of a dictionary, they would pass for 0 and 1.


class Observations(NamedTuple):
    """Evidence by variable number."""

    columns: tuple[int, ...]
    codes: Array
    """(rows, columns), with -1 for a blank. Concrete codes are known to be in range."""
    single: bool
    """One case, whose results have no axis of rows."""
    likelihoods: tuple[tuple[int, Array], ...] = ()
    """A variable and its weights, (rows, states)."""
    index: "pd.Index | None" = None  # pyright: ignore[reportIncompatibleMethodOverride]
    """The labels of the rows, if they came from a pandas frame."""


def read_table(data: Any, variables: Variables | None = None, **reading: Unpack[Reading]) -> Table:
    """The columns of a data frame, a list of dictionaries or a file."""
    if isinstance(data, str | PathLike):
        return read_csv(data, variables, **reading)
    check_reading(reading, is_file=False)
    table = data if isinstance(data, Table) else read_frame(data)
    named = blanks_by_column(reading.get("blanks"), [name for name, _ in table.columns])
    return table._replace(blanks={**table.blanks, **named})


def open_evidence(variables: Variables | None, evidence: Any, reading: Reading) -> Any:
    """Evidence with the options for reading applied: None, a dictionary, `Cases` or a `Table`."""
    if not (evidence is None or isinstance(evidence, dict | Mapping | Cases)):
        return read_table(evidence, variables, **reading)
    check_reading(reading, is_file=False)
    if reading.get("blanks") is not None:
        raise OptionError("blanks= is for a table of labels, which this is not. Remove it.")
    return evidence


def observe(
    variables: Variables, evidence: Any, ignore: Any = (), reading: Reading | None = None
) -> Observations:
    """Check evidence of any form against a model's variables, skipping the columns in `ignore`."""
    ignore = () if isinstance(ignore, tuple) and not ignore else one_or_many(ignore)
    if reading or not isinstance(evidence, dict):
        evidence = open_evidence(variables, evidence, reading or {})
    if evidence is None or isinstance(evidence, dict | Mapping):
        return _from_mapping(variables, evidence or {}, ignore)
    if isinstance(evidence, Cases):
        return _from_cases(variables, evidence, ignore)
    table: Table = evidence
    ignore += tuple(filter(None, (table.weight_column, table.id_column)))
    kept, columns = _match_columns(variables, [name for name, _ in table.columns], ignore)
    codes = np.empty((len(columns), table.rows), code_type(variables.sizes))
    for row, position, number in zip(codes, kept, columns, strict=True):
        name, read = table.columns[position]
        row[:] = encode_column(table, name, read(), variables.state_indexes[number])
    return Observations(columns, codes.T, single=False, index=row_labels(table))


def encode(net: Any, data: Any, *, ignore: Any = (), **reading: Unpack[Reading]) -> Cases:
    """Turn a table of labels, or one `{name: label}`, into `Cases` for a network.

    Matching labels costs time, so encode a table once if it is used in several calls.

    Args:
        net: the network whose states the codes refer to.
        data: evidence in any form but a `Likelihood`.
        ignore: columns to skip, such as an id.
        reading: how to read the table, where that is not to be worked out from it. Every function
            that takes a table takes these.

            - `blanks` lists the values that mean "not observed", or is `{column: values}`.
            - `encoding` is that of a file, such as "cp1250".
            - `separator` is the character between its cells; " " is any run of spaces and tabs.
            - `header` is the line that holds the names of its columns, counted from 1.
    """
    if not isinstance(net, Network | MarkovNetwork):
        raise ModelError(f"encode takes the network first, not a {type(net).__name__}.")
    variables = net.variables
    data = open_evidence(variables, data, reading)
    seen = observe(variables, data, ignore)
    if seen.likelihoods:
        raise EvidenceError("Cases cannot hold a Likelihood. Pass the dictionary to the query.")
    names = [variables.names[number] for number in seen.columns]
    return Cases(names, seen.codes, variables, weights=own_weights(data, ignore), index=seen.index)


def _match_columns(
    variables: Variables, names: Collection[Any], ignore: tuple[Any, ...]
) -> tuple[list[int], tuple[int, ...]]:
    """The positions of the names that are not ignored, and the variable of each."""
    skipped = _ignored(variables, list(names), ignore) if ignore else ()
    found: dict[int, int] = {}
    for position, name in enumerate(names):
        if position in skipped:
            continue
        number = variables.name_index.find(name)
        if number is None:
            raise EvidenceError(
                f"The evidence names {name!r}, which is not a node. "
                f"{variables.name_index.advice(name)} To skip it, pass ignore=[{name!r}]."
            )
        if found.setdefault(number, position) != position:
            raise EvidenceError(f"The evidence gives {variables.names[number]!r} twice. Keep one.")
    return list(found.values()), tuple(found)


def _ignored(variables: Variables, names: list[Any], ignore: tuple[Any, ...]) -> set[int]:
    """The positions of the columns that `ignore` means. An exact match wins over a loose one."""
    alike: dict[Any, list[int]] = {}
    for position, name in enumerate(names):
        alike.setdefault(text_key(name), []).append(position)
    node_of, skipped = variables.name_index.find, set()
    for word in ignore:
        near = alike.get(text_key(word), [])
        if not (meant := [position for position in near if names[position] == word]):
            node = node_of(word)
            meant = [p for p in near if node is None or node_of(names[p]) == node]
            if len({node_of(names[position]) for position in meant}) > 1:
                choices = listing(names[position] for position in meant)
                raise EvidenceError(f"ignore={word!r} fits each of {choices}. Spell it exactly.")
        skipped.update(meant)
    return skipped


def _from_mapping(
    variables: Variables, case: Mapping[Any, Any], ignore: tuple[Any, ...]
) -> Observations:
    indexes = variables.state_indexes
    if not ignore and _BOOLEANS.isdisjoint(map(type, case.values())):
        try:  # Names and labels as the network spells them: the path of one query after another.
            columns = tuple([variables.numbers[name] for name in case])
            codes = [indexes[n].by_value[x] for n, x in zip(columns, case.values(), strict=True)]
            return Observations(columns, np.array([codes], np.int32), single=True)
        except (KeyError, TypeError):
            pass
    labels, hard, soft, index = list(case.values()), {}, {}, None
    for position, number in zip(*_match_columns(variables, case, ignore), strict=True):
        label, name = labels[position], variables.names[number]
        if isinstance(label, Likelihood):
            soft[number] = label.bind(name, variables[name], index)
            index = label.index if index is None else index
        elif (
            is_traced(label)
            or isinstance(label, list | np.ndarray)
            or getattr(label, "ndim", 0)
            or (isinstance(label, tuple | Mapping) and indexes[number].find(label) is None)
        ):
            raise EvidenceError(
                f"A {type(label).__name__} is not a state of {name!r}. "
                "For weights use Likelihood(weights), for many rows a "
                "data frame, and for traced state positions Cases(names, codes)."
            )
        elif indexes[number].find(label) is not None or not (
            is_empty(label) or is_blank_word(label)
        ):
            hard[number] = variables.code(number, label)
    leading = next((weights.shape[:1] for weights in soft.values() if weights.ndim > 1), ())
    for number, weights in soft.items():
        if weights.shape != (shape := (*leading, variables.sizes[number])):
            raise EvidenceError(
                f"The Likelihood of {variables.names[number]!r} has shape {weights.shape}. "
                f"It needs one weight a state, and as many rows as the others: {shape}."
            )
    rows = np.tile(np.array([list(hard.values())], np.int32), (*(leading or (1,)), 1))
    likelihoods = tuple((n, weights if leading else weights[None]) for n, weights in soft.items())
    return Observations(tuple(hard), rows, not leading, likelihoods, index)


def _from_cases(variables: Variables, cases: Cases, ignore: tuple[Any, ...]) -> Observations:
    kept, columns = _match_columns(variables, cases.names, ignore)
    if cases.states is not None:
        for position, number in zip(kept, columns, strict=True):
            theirs, index = cases.states[cases.names[position]], variables.state_indexes[number]
            if theirs is not index.labels and list(map(index.find, theirs)) != [
                *range(len(theirs))
            ]:
                raise EvidenceError(
                    f"These Cases were coded for the states {listing(theirs)} of "
                    f"{variables.names[number]!r}, but the network has {listing(index.labels)}. "
                    "Pass cases.to_frame() instead, which is matched by label."
                )
    codes = Cases(cases.names, cases.codes).codes
    single = codes.ndim == 1
    codes = codes[None] if single else codes
    if len(kept) < len(cases.names):
        codes = codes[:, np.array(kept, dtype=int)]
    if not is_traced(codes) and codes.size:
        sizes = np.array([variables.sizes[number] for number in columns])
        if codes.min() < BLANK or (codes.max(axis=0) >= sizes).any():
            row, column = np.argwhere((codes < BLANK) | (codes >= sizes))[0]
            raise EvidenceError(
                f"In row {row}, the code {codes[row, column]} of "
                f"{variables.names[columns[column]]!r} is out of range. "
                f"Use 0 to {sizes[column] - 1}, or -1 for a blank."
            )
        if codes.dtype.kind == "u":
            codes = codes.astype(code_type(variables.sizes))
    return Observations(columns, codes, single, index=cases.index)
