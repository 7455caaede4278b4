"""The most probable joint state: of all nodes (MPE), or of some with the rest summed (marginal
MAP).

`maximised` and `model_nodes` are as in `max_task`.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Unpack, overload

import jax.numpy as jnp
import numpy as np

from jaxshield.display import Sheet
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.plan.pruning import possible_states
from jaxshield.engine.seen import always_seen
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, Result, Rows
from jaxshield.errors import TooLarge, listing
from jaxshield.evidence.cases import BLANK, Cases
from jaxshield.evidence.row_index import RowIndex
from jaxshield.inference.advice import OBSERVE, advises, other_nodes
from jaxshield.inference.diagnosis.best import best_case
from jaxshield.inference.maximising import max_task
from jaxshield.inference.options import QueryOptions, SequenceOptions
from jaxshield.inference.query import Query, check_model, own_nodes
from jaxshield.inference.results.labels import labels_of
from jaxshield.inference.results.pytree import has_values, result, static
from jaxshield.inference.sequences.paths import most_probable_paths
from jaxshield.inference.sequences.results import SequenceExplanation
from jaxshield.inference.wide_count import best_under_count
from jaxshield.inference.wide_or import WideOr, wide_ors
from jaxshield.lowering.graphs import Model
from jaxshield.lowering.noisy.solving import dearest_first
from jaxshield.lowering.parts import solve_by_rows
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.findings import given_findings, shown_findings
from jaxshield.model.network import Network
from jaxshield.model.variables import Variables
from jaxshield.modes import numpy_rules
from jaxshield.progress import progress_bar
from jaxshield.tracing import Array

if TYPE_CHECKING:
    import pandas as pd


@result
class Explanation:
    """A most probable joint state, for one case or for each row.

    Attributes:
        names: the nodes that it covers, observed ones too.
        codes: their state positions, (names,) or (rows, names). -1 in an impossible row.
        log_probability: ln P(states, evidence given the findings): a number, or (rows,). NaN in an
            impossible row.
        exact: whether the answer is exact.
    """

    names: tuple[str, ...] = static()
    codes: Array
    log_probability: Array
    exact: bool = static()
    _variables: Variables = static()
    _row_index: RowIndex = static()
    _findings: str = static()

    @property
    def index(self) -> "pd.Index | None":
        """The index of the pandas frame that this answers, if it does."""
        return self._row_index.of(len(self.codes)) if self.codes.ndim == 2 else None

    @cached_property
    def states(self) -> dict[str, Any]:
        """`{name: label}`, or an array of labels for a table. None in an impossible row."""
        return labels_of(self._variables, self.names, self.codes)

    @property
    def cases(self) -> Cases:
        """The states as `Cases`, which any query takes as evidence."""
        return Cases(self.names, self.codes, self._variables, index=self.index)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table of labels, with a row for each case."""
        return self.cases.to_frame()

    def __repr__(self) -> str:
        return Sheet(self._title(), notes=given_findings(self._findings)).text()

    def _title(self) -> str:
        if np.ndim(self.codes) != 1 or not has_values(self.codes):
            return f"Explanation(rows: {np.size(self.log_probability)}, nodes: {len(self.names)})"
        states = listing(f"{name}={label}" for name, label in self.states.items())
        return f"Explanation({states}; log probability: {self.log_probability:.6g})"


@overload
def most_probable(
    net: DynamicNetwork,
    evidence: Any,
    *,
    nodes: Any = None,
    impossible: str = "error",
    **options: Unpack[SequenceOptions],
) -> SequenceExplanation: ...
@overload
def most_probable(
    net: Model,
    evidence: Any = None,
    *,
    nodes: Any = None,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Explanation: ...
@advises(nodes=other_nodes, evidence=OBSERVE)
def most_probable(
    net: Model | DynamicNetwork,
    evidence: Any = None,
    *,
    nodes: Any = None,
    impossible: str = "error",
    **options: Unpack[SequenceOptions],
) -> Explanation | SequenceExplanation:
    """The joint state with the highest posterior probability. Among equals, any one.

    Works under `jax.jit` and `vmap`, and `log_probability` under `grad`.

    Args:
        nodes: a name or a list of names. All others are summed out (marginal MAP), which can cost
            far more than maximising over all. By default all nodes but the helpers.
        evidence: as in `marginals`, and so are the other arguments.

    Returns:
        An `Explanation`, whose `.codes` is (nodes,) for one case and (rows, nodes) for a table. A
        `DynamicNetwork` gives the most probable path of each sequence, as a `SequenceExplanation`.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> best = js.most_probable(net, {"Wet": "yes"})
        >>> best.states
        {'Rain': 'yes', 'Wet': 'yes'}
        >>> print(np.exp(best.log_probability).round(3))
        0.18
    """
    if isinstance(net, DynamicNetwork):
        return most_probable_paths(net, evidence, nodes, impossible, options)
    model = check_model(net)
    model_nodes = own_nodes(model)
    asked = model_nodes if nodes is None else model.variables.select(nodes)
    maximised = tuple(dict.fromkeys(asked))
    query = Query(model, evidence, None, options)
    if model.traced or query.rows.traced:
        query.lower(maximised)
        codes, log_mass = _best_traced(query, maximised, model_nodes)
    else:
        query.prepare(maximised)
        log_mass, values = query.answer(lambda part: _best(part, maximised, model_nodes))
        codes = values.T
        if len(refused := query.impossible_rows(log_mass, impossible)):
            codes[refused], log_mass[refused] = BLANK, np.nan
    return Explanation(
        tuple(map(model.names.__getitem__, maximised)),
        query.unbatch(codes),
        query.log_evidence(log_mass),
        query.lowered.exact,
        model.variables,
        RowIndex(query.index),
        shown_findings(model),
    )


def _best_traced(
    query: Query, maximised: tuple[int, ...], model_nodes: tuple[int, ...]
) -> tuple[Array, Array]:
    """The best states, and their log mass from a second pass, which JAX can differentiate."""
    graph, rows = query.graph, query.rows
    best, values = query.run(max_task(graph, maximised, model_nodes, ()))
    others = [place for place, variable in enumerate(rows.columns) if variable not in maximised]
    with numpy_rules():
        codes, possible = values[: len(maximised)].T, jnp.isfinite(best)
        given = jnp.hstack([codes, rows.codes[:, np.array(others, int)].astype(codes.dtype)])
        columns = (*maximised, *[rows.columns[place] for place in others])
        rows = Rows(columns, given, rows.soft, complete=frozenset(maximised))
        log_mass = solve(graph, rows, MASS, query.options).log_mass
        return jnp.where(possible[:, None], codes, BLANK), jnp.where(possible, log_mass, np.nan)


def _best(query: Query, maximised: tuple[int, ...], model_nodes: tuple[int, ...]) -> Result:
    """Each row's log mass and best states, (maximised, rows), by the method that suits the model.

    Wide counts, wide noisy-ors and networks with many noisy leaves each have a search of their own.
    """
    if (leaves := query.lowered.leaves) is None:
        if found := best_under_count(query, maximised, model_nodes):
            return found
        wide = not query.lowered.chunks and wide_ors(query.model, query.rows.columns)
        log_mass, values = (_row_by_row if wide else _all_rows)(query, maximised, model_nodes)
        return Result(log_mass, values[: len(maximised)])
    if not query.rows.length:
        return Result(np.zeros(0), np.zeros((len(maximised), 0), np.int32))
    rest = query.lowered.rest(leaves)

    def run(row: Rows, options: Options) -> Result:
        return best_case(rest, row, maximised, model_nodes, options)

    return solve_by_rows(query.rows, partial(dearest_first, rest), run, query.options)


def _all_rows(query: Query, maximised: tuple[int, ...], model_nodes: tuple[int, ...]) -> Result:
    """By one task of the engine for all rows, or if that is too large, row by row."""
    graph, rows = query.graph, query.rows
    seen = frozenset[int]()
    if len(maximised) < len(model_nodes) < len(graph.sizes) and rows.length:
        seen = always_seen(rows)
    task = graph.memo.fetch(("max", maximised, seen), max_task, graph, maximised, model_nodes, seen)
    try:
        return query.lowered.solve(rows, task, query.options)
    except TooLarge:
        # One row at a time can help only if some helper is still summed.
        if query.lowered.chunks or len(task.outputs) == len(maximised) + len(graph.sizes) - len(
            model_nodes
        ):
            raise
    return _row_by_row(query, maximised, model_nodes)


def _row_by_row(query: Query, maximised: tuple[int, ...], model_nodes: tuple[int, ...]) -> Result:
    """By a task for each row, in which more helpers can be maximised in place of summed.

    A row's evidence can leave a helper one possible state, as a noisy-or that is off does for all
    of its own. A wide noisy-or whose parents are independent without it is left to `WideOr`.
    """
    model, graph, rows = query.model, query.graph, query.rows
    found = Result(np.empty(rows.length), np.empty((len(maximised), rows.length), np.int32))
    options = replace(query.options, progress=False, distributed=False)
    places = {variable: place for place, variable in enumerate(maximised)}

    def maximise(graph: FactorGraph, rows: Rows, settled: Collection[int]) -> Result:
        return solve(graph, rows, max_task(graph, maximised, model_nodes, settled), options)

    def best(row: Rows) -> Result:
        cells = [*zip(row.columns, row.codes[0], strict=True), *graph.fixed.items()]
        known = {variable: np.array([code]) for variable, code in cells if code >= 0}
        settled = _with_one_state(graph, known)
        for node in wide_ors(model, known):
            assert isinstance(model, Network)
            if {node, *model.structure.parents[node]} <= {*maximised, *known}:
                wide = graph.memo.fetch(("wide", node), WideOr, model, graph, node)
                if wide.helpers <= settled:
                    continue
                if wide.separates(row, cut := _with_one_state(wide.graph, known)):
                    return wide.best(row, cut, maximise, places)
        return maximise(graph, row, settled)

    with progress_bar(rows.length, query.options.progress) as advance:
        for row in range(rows.length):
            log_mass, values = best(rows.take([row]))
            found.log_mass[row], found.values[:, row] = log_mass[0], values[: len(maximised), 0]
            advance(1)
    return found


def _with_one_state(graph: FactorGraph, known: dict[int, np.ndarray]) -> set[int]:
    """The variables that the `known` states and the tables' zeros leave one state."""
    left = possible_states(graph.structure, range(len(graph.factors)), known)
    return {variable for variable in left if len(left[variable]) == 1}
