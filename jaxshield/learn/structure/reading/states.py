"""Reading a table as `Cases`: deciding the states of each column where no model gives them."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import partial
from itertools import pairwise
from numbers import Real
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import EvidenceError, OptionError, check_whole, listing
from jaxshield.evidence.blanks import is_empty, is_named
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.columns import code_type, encode_column, row_labels
from jaxshield.evidence.encoding import encode, observe, open_evidence
from jaxshield.evidence.frames import Column, Table
from jaxshield.evidence.numeric import column_numbers as numbers_in
from jaxshield.evidence.reading import Reading
from jaxshield.learn.fitting.data import all_weights, take_weights
from jaxshield.learn.structure.columns import position_of, states_of
from jaxshield.learn.structure.reading.measurements import (
    FEW_STATES,
    classify_column,
    cut,
    is_id,
    with_means,
)
from jaxshield.learn.structure.reading.tidying import (
    check_totals,
    how_to_declare,
    one_spelling,
    refuse_other_rows,
    report_header_below_title,
    without_blanks,
)
from jaxshield.model.bands import Bands, NumericStates, bands_of, numeric_states
from jaxshield.model.labels import (
    Label,
    LabelIndex,
    as_label,
    as_tuple,
    one_or_many,
    text_key,
)
from jaxshield.model.network import Network
from jaxshield.model.variables import Variables
from jaxshield.text import notify
from jaxshield.tracing import is_traced

MOST_STATES = 1000
"""The most distinct values in a column whose states are not declared."""

_NEVER_SEEN = "unobserved"  # The one state of a column that is blank in every row.
_EMPTY = "The data has no rows or no columns, so there is nothing to learn."


class LearnerOptions(Reading, total=False):
    """The options of `read_cases` that every learner takes."""

    weights: Any
    bands: Any


class OpenTable:
    """The caller's data as a `Table`, with its weights read and its unused columns set aside.

    Attributes:
        table: all the columns, which are read on demand.
        cases: the data, if it came as `Cases`.
        names: the names of all the columns, to look positions up in.
        columns: `{position: (name, reader)}`, without those that are ignored or hold weights.
        known: the states that the table itself declares, by name.
        index: the labels of the rows, if they have any.
        weights: (rows,), or None if all are 1.
    """

    def __init__(self, data: Any, ignore: Any, weights: Any, reading: Reading) -> None:
        if data is None or isinstance(data, Mapping):
            raise EvidenceError(
                "Learning needs a table of rows: a data frame, a list of dictionaries, the path of "
                "a file, or Cases. For {name: column}, pass pandas.DataFrame(data)."
            )
        data = open_evidence(None, data, reading)
        ignore, weights = take_weights(data, ignore, weights)
        self.cases: Cases | None = None
        if isinstance(data, Cases):
            self.cases = data = _with_states(data)
            self.table, self.known = _table_of(data), dict(states_of(data))
        else:
            self.table, self.known = data, _categories(data)
        table = self.table
        self.names = LabelIndex([str(name) for name, _ in table.columns])
        special = filter(None, (table.weight_column, table.id_column))
        skipped = {position_of(self.names, name) for name in (*one_or_many(ignore), *special)}
        self.columns = {at: column for at, column in enumerate(table.columns) if at not in skipped}
        if not table.rows or not self.columns:
            raise EvidenceError(_EMPTY)
        self.index = row_labels(table)
        self.weights = _some_weight(all_weights(data, ignore, weights, table.rows, self.index))

    def by_position(self, option: str, given: Any, what: str) -> dict[int, Any]:
        """An option that is `{column: what}`, with positions in place of the names."""
        if not isinstance(given, Mapping | None):
            raise OptionError(f"{option} must be a dictionary, {{column: {what}}}, not {given!r}.")
        return {position_of(self.names, name): value for name, value in (given or {}).items()}

    def declared(self, position: int, states: Any) -> tuple[tuple[Label, ...], np.ndarray]:
        """The states and codes, (rows,), of a column whose labels or `Bands` are given."""
        table, (name, read) = self.table, self.columns[position]
        if not isinstance(states, Bands | NumericStates):
            states = list(map(as_label, as_tuple(states, f"The states of {str(name)!r}")))
        labels = numeric_states(states, str(name))
        column = read if bands_of(labels) else read()
        if isinstance(column, Column) and column.values == states and not table.blanks.get(name):
            return labels, column.positions  # As in a categorical, the values are the states.
        codes = encode_column(table, name, column, LabelIndex(labels))
        if isinstance(states, Bands):
            labels = with_means(str(name), states, numbers_in(table, read), codes, self.weights)
        return labels, codes

    def found(self, position: int, bins: Any) -> tuple[tuple[Label, ...], np.ndarray] | None:
        """The states and codes, (rows,), of a column, decided from its values. None for an id.

        Args:
            bins: a number of bands; False for no bands; or None to cut only a measurement.
        """
        table, (name, read) = self.table, self.columns[position]
        column = classify_column(table, name, read, self.weights, banded=bool(bins))
        if isinstance(column, np.ndarray) and bins is not False:
            bands = cut(column, self.weights, bins)
            codes = np.asarray(bands.codes(column))
            return with_means(str(name), bands, column, codes, self.weights), codes
        if column is None:
            return None
        if isinstance(column, np.ndarray):
            column = without_blanks(table, name, read())
        if table.path is not None:
            column = one_spelling(name, column)
        labels = _distinct(str(name), column, self.weights)
        check_totals(table, name, column)
        return labels, encode_column(
            table._replace(blanks={name: ()}), name, column, LabelIndex(labels)
        )


def read_cases(
    data: Any,
    *,
    states: Mapping[str, Sequence[Label]] | None = None,
    bands: Any = None,
    weights: Any = None,
    ignore: Any = (),
    **reading: Unpack[Reading],
) -> Cases:
    """A table as `Cases` with states of its own. Every structure learner reads its data so.

    A categorical column keeps its declared states in their order, unused ones too. A column of
    measurements is cut into bands, and an id is left out, each with a notice. Any other gets its
    distinct values, numbers first and by size, then text in alphabetical order. Blanks, such as
    None, "", "?" and "NA", are no states unless they are declared as such.

    Args:
        data: a data frame, a list of dictionaries, the path of a file, or `Cases`.
        states: `{column: states}`, to declare those of some columns.
        bands: `{column: Bands}`, as from `discretize`. A list of edges or a number of bands will do
            for one. False, for one or in place of all, keeps each number as a state.
        weights: how many cases each row counts for: an array (rows,), or the name of a column.
        ignore: columns to leave out.
        reading: the options for reading a table, as in `encode`.

    Returns:
        `Cases` with `.states`, and `.codes` of shape (rows, columns) with -1 for a blank.

    Example:
        >>> rows = [{"Size": 10, "Sky": "sun"}, {"Size": 2}, {"Size": 2, "Sky": "rain"}]
        >>> cases = js.learn.read_cases(rows)
        >>> dict(cases.states)
        {'Size': (2, 10), 'Sky': ('rain', 'sun')}
        >>> cases.codes.tolist()
        [[1, 1], [0, -1], [0, 0]]
    """
    source = OpenTable(data, ignore, weights, reading)
    table, given = source.table, source.by_position("states", states, "its states")
    bins = {} if bands is False else source.by_position("bands", bands, "its Bands")
    if both := given.keys() & bins.keys():
        raise OptionError(f"{source.names.labels[min(both)]!r} is in states= and bands=. Keep one.")
    for position, wanted in bins.items():
        if wanted is False:
            continue
        if isinstance(wanted, Real):
            bins[position] = check_whole("A number of bands", wanted, 1)
        else:
            given[position] = wanted if isinstance(wanted, Bands) else Bands(wanted)
    if source.cases is not None and not (given or bins or one_or_many(ignore)):
        return source.cases if weights is None else _weighted(source.cases, source.weights)
    if table.path is not None:
        refuse_other_rows(table, [source.names.labels[position] for position in given])
    found: dict[str, tuple[Label, ...]] = {}
    columns, ids, measured = [], [], []
    for position, (name, _) in source.columns.items():
        if (text := str(name)) in found:
            raise EvidenceError(f"The data has two columns named {text!r}. Rename or remove one.")
        known = None if position in bins else source.known.get(name) or None
        if position in given:
            coded = source.declared(position, given[position])
        elif known is None:
            coded = source.found(position, False if bands is False else bins.get(position))
            measured += [text] * bool(coded and bands_of(coded[0]) and position not in bins)
        else:
            coded = source.declared(position, known)
            if source.cases is None and is_id(name, Column(list(known), coded[1]), FEW_STATES):
                coded = None
        if coded is None:
            ids.append(text)
        else:
            found[text] = coded[0]
            columns.append(coded[1])
    _report_choices(ids, {name: found[name] for name in measured})
    if not found:
        raise EvidenceError(
            f"The data has only ids ({listing(ids)}), so there is nothing to learn."
        )
    if not (given or measured or source.known or reading.get("header")):
        report_header_below_title(table, found, columns)
    codes = np.array(columns, code_type([len(labels) for labels in found.values()])).T
    return Cases(list(found), codes, found, weights=source.weights, index=source.index)


def _report_choices(ids: list[str], measured: Mapping[str, Sequence[Label]]) -> None:
    """Give notice of the columns that were left out as ids, and of those cut into bands."""
    if ids:
        notify(
            "Left out as an id: %s. Skip it in queries with ignore=%r, or keep it by declaring its "
            f"states {how_to_declare()}.",
            listing(ids),
            ids,
        )
    if measured:
        shown = [f"{name!r} ({', '.join(map(str, own))})" for name, own in measured.items()]
        notify(
            "Cut into bands, as measurements: %s. Choose others with bands=, or declare the "
            f"states {how_to_declare()}.",
            "; ".join([*shown[:6], *[f"{len(shown) - 6} more"] * (len(shown) > 6)]),
        )


def _weighted(cases: Cases, weights: np.ndarray | None) -> Cases:
    return Cases(cases.names, cases.codes, cases.states, weights=weights, index=cases.index)


def cases_for(net: Network, data: Any, ignore: Any, **reading: Unpack[LearnerOptions]) -> Cases:
    """A table as `Cases` with the states of a network, for a learner that starts from one."""
    weights, bands = reading.pop("weights", None), reading.pop("bands", None)
    for name, own in bands.items() if isinstance(bands, Mapping) else ():
        if name in net and isinstance(own, Bands) and net[name].bands != own:
            raise OptionError(
                f"bands= differs from the states of the network's node {name!r}. Leave it out, or "
                "learn the network with those bands."
            )
    data = open_evidence(net.variables, data, reading)
    ignore, weights = take_weights(data, ignore, weights)
    if isinstance(data, Table):
        # Ids that are not nodes are ignored, as they were by the learner that made the network.
        ignore = list(one_or_many(ignore))
        for name, read in data.columns:
            spare = net.variables.name_index.find(name) is None and name != data.weight_column
            if (
                spare
                and name not in ignore
                and classify_column(data, name, read, None, False) is None
            ):
                ignore.append(name)
    cases = _with_states(encode(net, data, ignore=ignore))
    if not cases.codes.size:
        raise EvidenceError(_EMPTY)
    return _weighted(cases, _some_weight(all_weights(cases, (), weights, len(cases), cases.index)))


def _some_weight(weights: np.ndarray | None) -> np.ndarray | None:
    """The weights, unless all are 0."""
    if weights is not None and not weights.any():
        raise EvidenceError("Every row has the weight 0, so there is nothing to learn.")
    return weights


def _with_states(cases: Cases) -> Cases:
    """The caller's `Cases`, checked and stored by column. Without states, codes are labels."""
    if is_traced(cases.codes):
        raise EvidenceError("Structure cannot be learned under jit, vmap or grad. Call it outside.")
    if cases.likelihoods:
        raise EvidenceError(
            "Structure is learned from labels, and this data holds likelihoods. Leave them out "
            "here, and give them to fit afterwards."
        )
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
    """Cases as a `Table`, whose columns are then read as those of any other data."""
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
    """The distinct values of a column from `without_blanks`, sorted, as its states."""
    if len(column.values) > FEW_STATES:
        shown = column.positions >= 0
        cases = max(shown.sum(), 0 if weights is None else weights[shown].sum())
        if len(column.values) > min(MOST_STATES, cases / 2):
            raise EvidenceError(
                f"The column {name!r} has {len(column.values)} distinct values "
                f"({listing(column.values, 3)}), "
                f"as an id or a measurement would. Leave it out with ignore=[{name!r}], cut it "
                f"with bands=, or declare its states {how_to_declare()}."
            )
    if not column.values:
        notify("The column %r is blank in every row. Its one state is %r.", name, _NEVER_SEEN)
        return (_NEVER_SEEN,)
    values = list(map(as_label, column.values))
    # A frame's " a" and "a", or 1 and "1", are one state, as they are in a CSV file.
    texts = {label.strip(): label.strip() for label in values if isinstance(label, str)}
    others = {str(label): label for label in values if not isinstance(label, str)}
    labels = sorted((texts | others).values(), key=_rank)
    if alike := [pair for pair in pairwise(labels) if text_key(pair[0]) == text_key(pair[1])]:
        notify(
            "The column %r has both %r and %r, which are kept as two states. If they mean the "
            "same, spell them alike.",
            name,
            *alike[0],
        )
    return tuple(labels)


def _rank(label: Label) -> tuple[Any, ...]:
    """A key that sorts numbers first and by size, and then text."""
    key = text_key(label)
    return not isinstance(key, Decimal), key, repr(label)
