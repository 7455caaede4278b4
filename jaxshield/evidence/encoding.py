"""Evidence in any form, checked against a model and turned into state positions."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Unpack, overload

import numpy as np

from jaxshield.errors import EvidenceError, ModelError, listing, way_to_network
from jaxshield.evidence.blanks import blanks_by_column
from jaxshield.evidence.cases import BLANK, Cases
from jaxshield.evidence.columns import code_type, encode_column, row_labels, stored_weights
from jaxshield.evidence.files.reader import read_file
from jaxshield.evidence.frames import Table, read_frame
from jaxshield.evidence.mappings import from_mapping
from jaxshield.evidence.observations import Observations, bind_likelihoods, by_name, match_columns
from jaxshield.evidence.reading import Reading, SequenceReading, check_reading, refuse_options
from jaxshield.evidence.sequences import Sequences
from jaxshield.evidence.shared_rows import Extent, SharedRows
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.labels import one_or_many
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.variables import Variables
from jaxshield.reductions import by_column
from jaxshield.tracing import is_traced, namespace


def read_table(data: Any, variables: Variables | None = None, **reading: Unpack[Reading]) -> Table:
    """The columns of a data frame, a list of dictionaries or a file."""
    if isinstance(data, str | PathLike):
        return read_file(data, variables, **reading)
    check_reading(reading, is_file=False)
    table = data if isinstance(data, Table) else read_frame(data)
    named = blanks_by_column(reading.get("blanks"), [name for name, _ in table.columns])
    return table._replace(
        blanks={**table.blanks, **named}, decimal=reading.get("decimal") or table.decimal
    )


def open_evidence(variables: Variables | None, evidence: Any, reading: Reading) -> Any:
    """Evidence with the options for reading applied: None, a dictionary, `Cases` or a `Table`."""
    if not (evidence is None or isinstance(evidence, dict | Mapping | Cases)):
        return read_table(evidence, variables, **reading)
    check_reading(reading, is_file=False)
    refuse_options(reading, ("blanks", "decimal"), "a table of labels")
    return evidence


def observe(
    variables: Variables, evidence: Any, ignore: Any = (), reading: Reading | None = None
) -> Observations:
    """Check evidence of any form against a model's variables, skipping the columns in `ignore`."""
    ignore = () if isinstance(ignore, tuple) and not ignore else one_or_many(ignore)
    if reading or not isinstance(evidence, dict):
        evidence = open_evidence(variables, evidence, reading or {})
    if evidence is None or isinstance(evidence, dict | Mapping):
        return from_mapping(variables, evidence or {}, ignore)
    if isinstance(evidence, Cases):
        return _from_cases(variables, evidence, ignore)
    table: Table = evidence
    ignore += tuple(filter(None, (table.weight_column, table.id_column)))
    kept, columns = match_columns(variables, [name for name, _ in table.columns], ignore)
    codes = np.empty((len(columns), table.rows), code_type(variables.sizes))
    for row, position, number in zip(codes, kept, columns, strict=True):
        name, read = table.columns[position]
        row[:] = encode_column(table, name, read, variables.state_indexes[number])
    return Observations(columns, codes.T, single=False, index=row_labels(table))


@overload
def encode(
    net: Network | MarkovNetwork | InfluenceDiagram,
    data: Any,
    *,
    ignore: Any = (),
    **reading: Unpack[Reading],
) -> Cases: ...
@overload
def encode(
    net: DynamicNetwork, data: Any, *, ignore: Any = (), **reading: Unpack[SequenceReading]
) -> Sequences: ...
def encode(
    net: Any, data: Any, *, ignore: Any = (), **reading: Unpack[SequenceReading]
) -> Cases | Sequences:
    """Turn a table of labels, or a `{name: value}`, into `Cases` for a network.

    Matching labels costs time, so encode a table once if it is used in several calls.

    Args:
        net: the network whose states the codes refer to.
        data: evidence in any form. Likelihoods are kept, and `one_of` becomes one.
        ignore: columns to skip, such as an id.
        reading: how to read the table, where that is not to be worked out from it. Every function
            that takes a table takes these.

            - `blanks` lists the values that mean "not observed", or is `{column: values}`.
            - `encoding` is that of a file, such as "cp1250".
            - `separator` is the character between its cells; " " is any run of spaces and tabs.
            - `header` is the line that holds the names of its columns, counted from 1.
            - `sheet` is the name of a workbook's sheet.
            - `decimal` is "." or ",": the decimal mark of numbers that are written as text.
            - `sequence`, `time` and `every` are for a `DynamicNetwork`, which gives `Sequences`.

    Returns:
        `Cases` whose `codes` are (rows, columns), with -1 for a blank. One case gives one row.

    Example:
        >>> heat = js.Node("Heat", js.Bands([0, 20, 40]))
        >>> net = js.Network([js.Node("Rain", ["yes", "no"]), heat])
        >>> cases = js.encode(net, [{"Rain": "no", "Heat": 31.5}, {"Rain": "Yes", "Heat": None}])
        >>> cases.names, cases.codes.tolist()
        (('Rain', 'Heat'), [[1, 1], [0, -1]])
    """
    if isinstance(net, DynamicNetwork):
        from jaxshield.evidence.sequence_encoding import observe_sequences

        return observe_sequences(net.variables, data, ignore, reading).named(net.variables)
    if not isinstance(net, Network | MarkovNetwork | InfluenceDiagram):
        hint = way_to_network(net)
        raise ModelError(f"encode takes the network first, not {type(net).__name__}.{hint}")
    variables = net.variables
    data = open_evidence(variables, data, reading)
    seen = observe(variables, data, ignore)
    weights = stored_weights(data, ignore)
    return Cases(
        [variables.names[number] for number in seen.columns],
        seen.codes,
        variables,
        likelihoods=by_name(variables, seen.likelihoods),
        weights=None if weights is None else weights.reshape(-1),
        index=seen.index,
    )


def _from_cases(variables: Variables, cases: Cases, ignore: tuple[Any, ...]) -> Observations:
    """`observe` for `Cases`, which are checked anew: JAX may have put any arrays in them."""
    kept, columns = match_columns(variables, cases.names, ignore)
    if cases.states is not None:
        _check_coding(variables, cases.states, ignore)
    codes = Cases(cases.names, cases.codes).codes
    single = codes.ndim == 1
    codes = codes[None] if single else codes
    if len(kept) < len(cases.names):
        codes = codes[:, np.array(kept, dtype=int)]
    if not is_traced(codes) and codes.size:
        sizes = np.array([variables.sizes[number] for number in columns])
        if codes.min() < BLANK or (by_column(np.maximum, codes) >= sizes).any():
            row, column = np.argwhere((codes < BLANK) | (codes >= sizes))[0]
            raise EvidenceError(
                f"In row {row}, the code {codes[row, column]} of "
                f"{variables.names[columns[column]]!r} is out of range. "
                f"Use 0 to {sizes[column] - 1}, or -1 for a blank."
            )
        if codes.dtype.kind == "u":
            codes = codes.astype(code_type(variables.sizes))
    if not (uncertain := cases.likelihoods):
        return Observations(columns, codes, single, index=cases.index)
    # A transformation may have mapped over some of the leaves and not others.
    rows = SharedRows([] if single else [Extent("The table of codes", len(codes), None)], uncertain)
    if single and rows.count is not None:
        codes = namespace(codes).broadcast_to(codes, (rows.count, len(columns)))
    likelihoods = bind_likelihoods(variables, rows.likelihoods, ignore)
    return Observations(columns, codes, rows.count is None, likelihoods, cases.index)


def _check_coding(variables: Variables, coded: Variables, ignore: tuple[Any, ...]) -> None:
    """Refuse `Cases` whose positions stand for other states than the network's."""
    for position, number in zip(*match_columns(variables, coded.names, ignore), strict=True):
        states, index = coded[coded.names[position]], variables.state_indexes[number]
        if states is not index.labels and list(map(index.find, states)) != [*range(len(states))]:
            raise EvidenceError(
                f"These Cases were coded for the states {listing(states)} of "
                f"{variables.names[number]!r}, but the network has {listing(index.labels)}. "
                "Pass cases.to_frame() instead, which is matched by label, or encode them anew."
            )
