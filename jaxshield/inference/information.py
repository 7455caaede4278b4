"""How much observing each node would say about one of them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.types import Result, Rows
from jaxshield.evidence.row_index import RowIndex
from jaxshield.inference.advice import OBSERVE, advises, fewer_nodes
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, check_model, own_nodes, refuse_traced, with_column
from jaxshield.inference.results.beliefs import Selection
from jaxshield.inference.results.named import Named
from jaxshield.lowering.graphs import Lowered, Model
from jaxshield.model.findings import given_findings
from jaxshield.segments import chunk_slices
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd

_ENTRIES_AT_ONCE = 1 << 22
"""The most conditional probabilities that are held at a time, over all rows of a chunk."""
_BYTES_AN_ENTRY = 56
"""Memory for one of those, and for the terms that are made from it."""


class ByRow(Named):
    """What `mutual_information` returns for a table: `{name: array}`, each (rows,)."""

    _static_attributes = True
    _row_index: RowIndex
    _findings: str

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *given_findings(self._findings)])

    @property
    def index(self) -> "pd.Index | None":
        """The index of the pandas frame that this answers, if it does."""
        return self._row_index.of(np.size(next(iter(self.values())))) if self else None

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a column for each name."""
        import pandas as pd

        return pd.DataFrame(dict(self), self.index)


@advises(nodes=fewer_nodes, evidence=OBSERVE)
def mutual_information(
    net: Model,
    node: str,
    evidence: Any = None,
    *,
    nodes: Any = None,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> dict[str, float] | ByRow:
    """The mutual information, in nats, of `node` with each other node, given the evidence.

    It is the entropy of `node` that observing the other is expected to remove, so the largest value
    marks what is most worth observing next.

    Args:
        nodes: the candidates. By default all other nodes but the helpers.
        evidence: as in `marginals`, and so are the other arguments.

    Returns:
        `{name: nats}` for one case, largest first. For a table a `ByRow`, with an array (rows,) for
        each name, in the order of the nodes.

    Example:
        >>> yn = ["yes", "no"]
        >>> flu = js.Node("Flu", yn, table=[0.1, 0.9])
        >>> fever = js.Node("Fever", yn, ["Flu"], [[0.9, 0.1], [0.05, 0.95]])
        >>> cough = js.Node("Cough", yn, ["Flu"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.Network([flu, fever, cough])
        >>> {name: round(nats, 3) for name, nats in js.mutual_information(net, "Flu").items()}
        {'Fever': 0.185, 'Cough': 0.048}
    """
    model = check_model(net)
    target = model.variables.number(node)
    if nodes is None:
        nodes = [model.names[number] for number in own_nodes(model) if number != target]
    selection = Selection.of(model, nodes)
    query = Query(model, evidence, (*selection.numbers, target), options)
    refuse_traced("mutual_information", model, query.rows)

    query.check_room(len(selection.numbers) + 2)
    log_mass, nats = query.answer(lambda part: _information(part, target, selection))
    nats = concrete(nats)
    nats[:, list(query.impossible_rows(log_mass, impossible))] = np.nan
    if not query.single:
        by_name = zip(selection.spans, nats, strict=True)
        return ByRow.of(by_name, _row_index=RowIndex(query.index), _findings=selection.findings)
    pairs = zip(selection.spans, nats[:, 0].tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


def _information(query: Query, target: int, selection: Selection) -> Result:
    """Each row's log mass, and the information of each candidate, (candidates, rows)."""
    count, sizes, options = query.rows.length, query.model.variables.sizes, query.options
    nats = np.empty((len(selection.numbers), count), float if query.single else options.dtype)
    log_mass = np.empty(count)
    starts = np.array([span.start for span in selection.spans.values()], dtype=int)
    entries = sizes[target] * sum(sizes[number] for number in selection.numbers)
    room = options.memory_limit or default_limit()
    if count > 1 and options.memory_limit:
        options = replace(options, memory_limit=room / 2)
    step = int(min(_ENTRIES_AT_ONCE, room / 2 / _BYTES_AN_ENTRY)) // (entries + 1) + 1
    for span in chunk_slices(count, step):
        by_state = _given_each_state(
            query.lowered, query.rows.take(span), target, selection, options
        )
        log_mass[span], terms = _divergences(*map(concrete, by_state))
        nats[:, span] = np.add.reduceat(terms, starts).clip(min=0)
    return Result(log_mass, nats)


def _given_each_state(
    lowered: Lowered, rows: Rows, target: int, selection: Selection, options: Options
) -> Result:
    """Log masses (states, rows) and marginals (entries, states, rows), with `target` in each state.

    Where a row observes the target, its other states get a log mass of -inf.
    """
    size = lowered.graph.sizes[target]
    states, origin = np.divmod(np.arange(size * rows.length), rows.length)
    split, seen = rows.take(origin), np.full(len(origin), -1)
    if target in rows.columns:
        seen = split.codes[:, rows.columns.index(target)]
    codes = np.where(seen < 0, states, seen)
    split = with_column(split, target, codes)
    log_mass, values = lowered.solve(split, selection.task, options)
    log_mass = np.where(codes == states, log_mass, -np.inf).reshape(size, rows.length)
    return Result(log_mass, values.reshape(len(values), size, rows.length))


def _divergences(log_masses: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log mass, and each candidate state's term of the information, (entries, rows).

    For a state x, that is the sum over the target's states t of P(t) P(x | t) ln(P(x | t) / P(x)).
    """
    log_mass = np.logaddexp.reduce(log_masses, axis=0, dtype=float)
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.exp(log_masses - log_mass)
        both = np.where(shares > 0, shares * given, 0)
        marginal = both.sum(axis=1, keepdims=True) / np.where(shares > 0, shares, 0).sum(axis=0)
        terms = np.where(both > 0, both * (np.log(given) - np.log(marginal)), 0)
    return log_mass, terms.sum(axis=1)
