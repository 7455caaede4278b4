"""The most probable joint state of all nodes, or of some with the others summed out."""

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
from jaxshield.inference.results.pytree import result, static
from jaxshield.inference.sequences.paths import most_probable_paths
from jaxshield.inference.sequences.results import SequenceExplanation
from jaxshield.inference.wide_count import best_under_count
from jaxshield.inference.wide_or import WideOr, wide_ors
from jaxshield.lowering.graphs import Model
from jaxshield.lowering.noisy.solving import dearest_first
from jaxshield.lowering.parts import solve_by_rows
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.findings import given_findings, shown_findings
from jaxshield.model.variables import Variables
from jaxshield.modes import numpy_rules
from jaxshield.progress import progress_bar
from jaxshield.tracing import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd


@result
class Explanation:
    """A most probable joint state, for one case or for each row.

    Attributes:
        names: the nodes that it covers, observed ones too.
        codes: their state positions, (names,) or (rows, names). -1 in an impossible row.
        log_probability: ln P(states, evidence), given the findings.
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
        if np.ndim(self.codes) != 1 or is_traced(self.codes):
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

    Works under `jax.jit` and `vmap`, and `log_probability` under `grad`. A `DynamicNetwork` gives
    the most probable path of each sequence, as a `SequenceExplanation`.

    Args:
        nodes: a name or a list of names. All others are summed out (marginal MAP), which can cost
            far more than maximising over all. By default all nodes but the helpers.

    The other arguments are those of `marginals`.
    """
    if isinstance(net, DynamicNetwork):
        return most_probable_paths(net, evidence, nodes, impossible, options)
    model = check_model(net)
    own = own_nodes(model)
    numbers = own if nodes is None else tuple(dict.fromkeys(model.variables.select(nodes)))
    query = Query(model, evidence, None, options)
    if model.traced or query.rows.traced:
        query.lower(numbers)
        codes, log_mass = _traced(query, numbers, own)
    else:
        query.prepare(numbers)
        log_mass, values = query.answer(lambda part: _best(part, numbers, own))
        codes = values.T
        if len(refused := query.impossible_rows(log_mass, impossible)):
            codes[refused], log_mass[refused] = BLANK, np.nan
    return Explanation(
        tuple(map(model.names.__getitem__, numbers)),
        query.unbatch(codes),
        query.log_evidence(log_mass),
        query.lowered.exact,
        model.variables,
        RowIndex(query.index),
        shown_findings(model),
    )


def _traced(query: Query, numbers: tuple[int, ...], own: tuple[int, ...]) -> tuple[Array, Array]:
    """The best states, and their log mass from a second pass, which JAX can differentiate."""
    graph, rows = query.graph, query.rows
    best, values = query.run(max_task(graph, numbers, own, ()))
    others = [place for place, variable in enumerate(rows.columns) if variable not in numbers]
    with numpy_rules():
        codes, possible = values[: len(numbers)].T, jnp.isfinite(best)
        given = jnp.hstack([codes, rows.codes[:, np.array(others, int)].astype(codes.dtype)])
        columns = (*numbers, *[rows.columns[place] for place in others])
        rows = Rows(columns, given, rows.soft, complete=frozenset(numbers))
        log_mass = solve(graph, rows, MASS, query.options).log_mass
        return jnp.where(possible[:, None], codes, BLANK), jnp.where(possible, log_mass, np.nan)


def _best(query: Query, numbers: tuple[int, ...], own: tuple[int, ...]) -> Result:
    if (leaves := query.lowered.leaves) is None:
        if found := best_under_count(query, numbers, own):
            return found
        wide = not query.lowered.chunks and wide_ors(query.model, query.rows.columns)
        log_mass, values = (_row_by_row if wide else _all_rows)(query, numbers, own)
        return Result(log_mass, values[: len(numbers)])
    if not query.rows.length:
        return Result(np.zeros(0), np.zeros((len(numbers), 0), np.int32))
    rest = query.lowered.rest(leaves)

    def run(row: Rows, options: Options) -> Result:
        return best_case(rest, row, numbers, own, options)

    return solve_by_rows(query.rows, partial(dearest_first, rest), run, query.options)


def _all_rows(query: Query, numbers: tuple[int, ...], own: tuple[int, ...]) -> Result:
    graph, rows = query.graph, query.rows
    seen = frozenset[int]()
    if len(numbers) < len(own) < len(graph.sizes) and rows.length:
        seen = always_seen(rows)
    task = graph.memo.fetch(("max", numbers, seen), max_task, graph, numbers, own, seen)
    try:
        return query.lowered.solve(rows, task, query.options)
    except TooLarge:
        if query.lowered.chunks or len(task.outputs) == len(numbers) + len(graph.sizes) - len(own):
            raise
    return _row_by_row(query, numbers, own)


def _row_by_row(query: Query, numbers: tuple[int, ...], own: tuple[int, ...]) -> Result:
    """Evidence can leave helpers one state, as a noisy-or that is off does all of its own."""
    model: Any = query.model
    graph, rows = query.graph, query.rows
    found = Result(np.empty(rows.length), np.empty((len(numbers), rows.length), np.int32))
    options = replace(query.options, progress=False, distributed=False)
    places = {variable: place for place, variable in enumerate(numbers)}

    def maximise(graph: FactorGraph, rows: Rows, settled: Collection[int]) -> Result:
        return solve(graph, rows, max_task(graph, numbers, own, settled), options)

    def best(row: Rows) -> Result:
        cells = [*zip(row.columns, row.codes[0], strict=True), *graph.fixed.items()]
        known = {variable: np.array([code]) for variable, code in cells if code >= 0}
        settled = _settled(graph, known)
        for node in wide_ors(model, known):
            if {node, *model.structure.parents[node]} <= {*numbers, *known}:
                wide = graph.memo.fetch(("wide", node), WideOr, model, graph, node)
                if wide.helpers <= settled:
                    continue
                if wide.separates(row, cut := _settled(wide.graph, known)):
                    return wide.best(row, cut, maximise, places)
        return maximise(graph, row, settled)

    with progress_bar(rows.length, query.options.progress) as advance:
        for row in range(rows.length):
            log_mass, values = best(rows.take([row]))
            found.log_mass[row], found.values[:, row] = log_mass[0], values[: len(numbers), 0]
            advance(1)
    return found


def _settled(graph: FactorGraph, known: dict[int, np.ndarray]) -> set[int]:
    """The variables that the `known` states and the tables' zeros leave one state."""
    left = possible_states(graph.structure, range(len(graph.factors)), known)
    return {variable for variable in left if len(left[variable]) == 1}
