"""Evidence in any form, checked against a model and turned into state positions."""

from collections.abc import Collection, Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError, ModelError, listing
from jaxshield.evidence.cases import BLANK, Cases, Likelihood
from jaxshield.evidence.csv_file import read_csv
from jaxshield.evidence.frames import Column, Table, looks_blank, read_frame
from jaxshield.model.labels import LabelIndex, one_or_many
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
    index: "pd.Index | None" = None
    """The labels of the rows, if they came from a pandas frame."""


def code_type(sizes: Collection[int]) -> np.dtype:
    """The narrowest integer type for the codes of variables of these sizes."""
    return np.min_scalar_type(-max(sizes, default=1) - 1)


def read_table(data: Any, variables: Variables | None = None) -> Table:
    """The columns of a data frame, a list of dictionaries or a CSV file."""
    return read_csv(data, variables) if isinstance(data, str | PathLike) else read_frame(data)


def observe(variables: Variables, evidence: Any, ignore: Any = ()) -> Observations:
    """Check evidence of any form against a model's variables, skipping the columns in `ignore`."""
    skipped = None if isinstance(ignore, tuple) and not ignore else LabelIndex(one_or_many(ignore))
    if evidence is None or isinstance(evidence, dict | Mapping):
        return _from_mapping(variables, evidence or {}, skipped)
    if isinstance(evidence, Cases):
        return _from_cases(variables, evidence, skipped)
    table = evidence if isinstance(evidence, Table) else read_table(evidence, variables)
    kept, columns = _match_columns(variables, [name for name, _ in table.columns], skipped)
    codes = np.empty((len(columns), table.rows), code_type(variables.sizes))
    for row, position, number in zip(codes, kept, columns, strict=True):
        row[:] = _encode_column(variables, number, table.columns[position][1](), table)
    return Observations(columns, codes.T, single=False, index=table.index)


def encode(net: Any, data: Any, *, ignore: Any = ()) -> Cases:
    """Turn a table of labels, or one `{name: label}`, into `Cases` for a network.

    Matching labels costs time, so encode a table once if it is used in several calls.

    Args:
        net: the network whose states the codes refer to.
        data: evidence in any form but a `Likelihood`.
        ignore: columns to skip, such as an id.
    """
    if not isinstance(net, Network | MarkovNetwork):
        raise ModelError(f"encode takes the network first, not a {type(net).__name__}.")
    variables = net.variables
    seen = observe(variables, data, ignore)
    if seen.likelihoods:
        raise EvidenceError("Cases cannot hold a Likelihood. Pass the dictionary to the query.")
    return Cases([variables.names[number] for number in seen.columns], seen.codes, variables)


def _match_columns(
    variables: Variables, names: Collection[Any], skipped: LabelIndex | None
) -> tuple[list[int], tuple[int, ...]]:
    """The positions of the names that are not skipped, and the variable of each."""
    found: dict[int, int] = {}
    for position, name in enumerate(names):
        if skipped is not None and skipped.find(name) is not None:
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


def _encode_column(variables: Variables, number: int, column: Column, table: Table) -> np.ndarray:
    index, unknown = variables.state_indexes[number], BLANK - 1
    lookup = [
        code
        if (code := index.find(value)) is not None
        else BLANK
        if looks_blank(value)
        else unknown
        for value in column.values
    ]
    codes = np.array([*lookup, BLANK], code_type([len(index.labels)]))[column.positions]
    if unknown in lookup and (rows := np.flatnonzero(codes == unknown)).size:
        value = column.values[column.positions[rows[0]]]
        raise EvidenceError(
            f"In {table.describe_row(int(rows[0]))}, {value!r} is not a state of "
            f"{variables.names[number]!r}. {index.advice(value)} Correct the cell or blank it."
        )
    return codes


def _from_mapping(
    variables: Variables, case: Mapping[Any, Any], skipped: LabelIndex | None
) -> Observations:
    indexes = variables.state_indexes
    if skipped is None and _BOOLEANS.isdisjoint(map(type, case.values())):
        try:  # Names and labels as the network spells them: the path of one query after another.
            columns = tuple([variables.numbers[name] for name in case])
            codes = [indexes[n].by_value[x] for n, x in zip(columns, case.values(), strict=True)]
            return Observations(columns, np.array([codes], np.int32), single=True)
        except (KeyError, TypeError):
            pass
    labels, hard, soft = list(case.values()), {}, {}
    for position, number in zip(*_match_columns(variables, case, skipped), strict=True):
        label = labels[position]
        if isinstance(label, Likelihood):
            soft[number] = Likelihood(label.weights).weights
        elif is_traced(label) or isinstance(label, list | tuple | np.ndarray):
            raise EvidenceError(
                f"A {type(label).__name__} is not a state of {variables.names[number]!r}. "
                "For weights use Likelihood(weights), for many rows a "
                "data frame, and for traced state positions Cases(names, codes)."
            )
        elif indexes[number].find(label) is not None or not looks_blank(label):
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
    return Observations(tuple(hard), rows, not leading, likelihoods)


def _from_cases(variables: Variables, cases: Cases, skipped: LabelIndex | None) -> Observations:
    kept, columns = _match_columns(variables, cases.names, skipped)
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
    return Observations(columns, codes, single)
