"""Evidence given as `{name: value}`: labels, arrays of labels and likelihoods, in any mix."""

from collections.abc import Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.blanks import is_blank_word, is_empty
from jaxshield.evidence.cases import BLANK
from jaxshield.evidence.columns import encode_column, encode_word
from jaxshield.evidence.frames import LazyColumn, Table, read_column
from jaxshield.evidence.likelihood import Likelihood, OneOf, check_uncertain
from jaxshield.evidence.observations import Observations, bind_likelihoods, match_columns
from jaxshield.evidence.shared_rows import Extent, SharedRows
from jaxshield.evidence.traced_labels import encode_traced
from jaxshield.model.alignment import is_pandas
from jaxshield.model.variables import Variables
from jaxshield.tracing import is_traced

_BOOLEANS = frozenset([bool, np.bool_])  # As keys of a dictionary, they would pass for 0 and 1.
_PLAIN = frozenset([str, int, float, bool, type(None)])

_OTHER_FORMS = "For weights use Likelihood(weights), and for a choice of states one_of(labels)."
_REMEDY = f"An array holds one label a row, or None for a blank. {_OTHER_FORMS}"


def from_mapping(
    variables: Variables, case: Mapping[Any, Any], ignore: tuple[Any, ...]
) -> Observations:
    """One case, or a table of them if any value has rows."""
    if not ignore and _BOOLEANS.isdisjoint(map(type, case.values())):
        indexes = variables.state_indexes
        try:  # Names and labels as the network spells them: the path of one query after another.
            columns = tuple([variables.numbers[name] for name in case])
            codes = [indexes[n].by_value[x] for n, x in zip(columns, case.values(), strict=True)]
            return Observations(columns, np.array([codes], np.int32), single=True)
        except (KeyError, TypeError):
            pass
    return _from_any_values(variables, case, ignore)


def _from_any_values(
    variables: Variables, case: Mapping[Any, Any], ignore: tuple[Any, ...]
) -> Observations:
    """`from_mapping` for all but one case of exactly spelled labels."""
    uncertain = {
        key: check_uncertain(key, value)
        for key, value in case.items()
        if isinstance(value, Likelihood | OneOf)
    }
    names = [name for name in case if name not in uncertain]
    labels = {
        number: _as_labels(case[names[place]], variables, number)
        for place, number in zip(*match_columns(variables, names, ignore), strict=True)
    }
    extents = {
        number: Extent(
            f"The evidence on {variables.names[number]!r}",
            len(value),
            value.index if is_pandas(value) else None,
        )
        for number, value in labels.items()
        if _has_rows(value)
    }
    rows = SharedRows([*extents.values()], uncertain)
    traced = {number: value for number, value in labels.items() if is_traced(value)}
    known: dict[int, np.ndarray | int] = {}
    for number, value in labels.items():
        if number in traced:
            continue
        index, name = variables.state_indexes[number], variables.names[number]
        if number in extents:
            cells = LazyColumn(read_column, value)
            column = encode_column(Table(len(value), []), name, cells, index, _REMEDY)
            known[number] = column[rows.order(extents[number])]
        elif is_blank_word(value):
            if (code := encode_word(name, value, index)) != BLANK:
                known[number] = code
        elif index.find(value) is not None or not is_empty(value):
            known[number] = variables.code(number, value)
    codes = np.empty((len(known), 1 if rows.count is None else rows.count), np.int32)
    for position, column in enumerate(known.values()):
        codes[position] = column
    likelihoods = bind_likelihoods(variables, rows.likelihoods, ignore)
    seen = Observations(tuple(known), codes.T, rows.count is None, likelihoods, rows.index)
    if not traced:
        return seen
    columns, blocks = encode_traced(variables, traced, len(seen.codes))
    complete = [number for number, column in known.items() if np.all(column != BLANK)]
    complete += [n for n, value in traced.items() if not jnp.issubdtype(value.dtype, np.floating)]
    return seen._replace(
        columns=(*known, *columns),
        codes=jnp.concatenate([seen.codes, *blocks], axis=1),
        complete=frozenset(complete) or None,
    )


def _has_rows(value: Any) -> bool:
    """Whether a value is a list, array or Series, and not one label."""
    if hasattr(value, "ndim"):
        return value.ndim > 0
    # The columns of Polars and Arrow have no `ndim`.
    return isinstance(value, list) or (hasattr(value, "to_numpy") and hasattr(value, "__len__"))


def _as_labels(value: Any, variables: Variables, number: int) -> Any:
    """The value for one variable as a label, or as a list, 1-D array or Series of labels."""
    name = variables.names[number]
    if isinstance(value, tuple | range | Set | Mapping):
        if variables.state_indexes[number].find(value) is not None:
            return value
        if isinstance(value, Set | Mapping):
            kind = type(value).__name__
            raise EvidenceError(f"A {kind} is not a state of {name!r}. {_OTHER_FORMS}")
        value = list(value)
    if isinstance(value, list) and _PLAIN.issuperset(map(type, value)):
        return value
    if isinstance(value, list) and any(map(is_traced, value)):
        value = jnp.array([np.nan if label is None else label for label in value])
    elif isinstance(value, list):
        value = [np.asarray(x)[()] if isinstance(x, jax.Array) else x for x in value]
    elif isinstance(value, jax.Array) and not is_traced(value):
        value = np.asarray(value)
    if len(shape := getattr(value, "shape", ())) > 1:
        raise EvidenceError(
            f"The evidence on {name!r} has shape {shape}. Give one label a row. {_OTHER_FORMS}"
        )
    return value[()] if isinstance(value, np.ndarray) and not value.ndim else value
