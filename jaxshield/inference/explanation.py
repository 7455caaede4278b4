"""The most probable joint state of all nodes, or of some with the others summed out."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxshield.display import Sheet
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.plan.pruning import possible_states
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Result, Rows, Task
from jaxshield.errors import TooLarge, listing
from jaxshield.evidence.cases import BLANK, Cases
from jaxshield.inference.query import Query, check_model, own_nodes, refuse_traced
from jaxshield.inference.wide_or import WideOr, wide_ors
from jaxshield.lowering.graphs import Model
from jaxshield.model.findings import given_findings, shown_findings
from jaxshield.model.variables import Variables
from jaxshield.progress import progress_bar
from jaxshield.tracing import Array

if TYPE_CHECKING:
    import pandas as pd


class Explanation:
    """A most probable joint state, for one case or for each row.

    Attributes:
        names: the nodes that it covers, observed ones too.
        codes: their state positions, (names,) or (rows, names). -1 in an impossible row.
        log_probability: ln P(states, evidence), given the findings.
        exact: whether the answer is exact.
        index: the index of the pandas frame that this answers, or None.
    """

    def __init__(
        self,
        variables: Variables,
        numbers: tuple[int, ...],
        codes: np.ndarray,
        log_probability: Array,
        exact: bool,
        index: "pd.Index | None" = None,
        findings: str = "",
    ) -> None:
        self._variables, self.names = variables, tuple([variables.names[n] for n in numbers])
        self.codes, self.log_probability, self.exact = codes, log_probability, exact
        self.index, self._findings = index, findings

    @cached_property
    def states(self) -> dict[str, Any]:
        """`{name: label}`, or an array of labels for a table. None in an impossible row."""
        choices = [(*self._variables[name], None) for name in self.names]
        if self.codes.ndim == 1:
            labels = list(map(tuple.__getitem__, choices, self.codes.tolist()))
        else:
            pairs = zip(choices, self.codes.T, strict=True)
            labels = [np.array(own, dtype=object)[codes] for own, codes in pairs]
        return dict(zip(self.names, labels, strict=True))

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
        if self.codes.ndim > 1:
            return f"Explanation(rows: {len(self.codes)}, nodes: {len(self.names)})"
        states = listing(f"{name}={label}" for name, label in self.states.items())
        return f"Explanation({states}; log probability: {self.log_probability:.6g})"


def most_probable(
    net: Model,
    evidence: Any = None,
    *,
    nodes: Any = None,
    impossible: str = "error",
    **options: Any,
) -> Explanation:
    """The joint state with the highest posterior probability. Among equals, any one.

    Args:
        nodes: a name or a list of names. All others are summed out (marginal MAP), which can cost
            far more than maximising over all. By default all nodes but the helpers.

    The other arguments are those of `marginals`.
    """
    model = check_model(net)
    own = own_nodes(model)
    numbers = own if nodes is None else tuple(dict.fromkeys(model.variables.select(nodes)))
    query = Query(model, evidence, numbers, options)
    refuse_traced("most_probable", model, query.rows)
    wide = wide_ors(model, query.rows.columns)
    log_mass, values = (_row_by_row if wide else _all_rows)(query, numbers, own)
    codes, log_mass = values[: len(numbers)].T, np.require(log_mass, requirements="W")
    if len(refused := query.impossible_rows(log_mass, impossible)):
        codes = np.require(codes, requirements="W")
        codes[refused], log_mass[refused] = BLANK, np.nan
    found = query.unbatch(codes), query.log_evidence(log_mass)
    return Explanation(
        model.variables, numbers, *found, query.lowered.exact, query.index, shown_findings(model)
    )


def _all_rows(query: Query, numbers: tuple[int, ...], own: tuple[int, ...]) -> Result:
    graph, rows = query.graph, query.rows
    seen: tuple[int, ...] = ()
    if len(numbers) < len(own) < len(graph.sizes) and rows.length:
        seen = tuple(np.compress(rows.codes.min(axis=0) >= 0, rows.columns).tolist())
    task = graph.memo.fetch(("max", numbers, seen), _task, graph, numbers, own, seen)
    try:
        return query.run(task)
    except TooLarge:
        if len(task.outputs) == len(numbers) + len(graph.sizes) - len(own):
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
        return solve(graph, rows, _task(graph, numbers, own, settled), options)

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


def _task(
    graph: FactorGraph, numbers: tuple[int, ...], own: Collection[int], seen: Collection[int]
) -> Task:
    """Maximise over `numbers`, given that the variables `seen` have one state in each row."""
    helpers = set(range(len(graph.sizes))).difference(own, numbers)
    implied = sorted(helpers.intersection(seen))
    implied += _implied(graph, {*numbers, *seen, *graph.fixed}, helpers) if helpers else []
    return Task("max", tuple([(variable,) for variable in (*numbers, *implied)]))


def _implied(graph: FactorGraph, settled: set[int], helpers: set[int]) -> list[int]:
    """The helpers that have one possible state once the `settled` variables have theirs.

    Their sum has a single term, so it equals their maximum. To sum a constraint's counters
    before maximising anything would tie all the counted nodes into one table.
    """
    open_ = [set(factor.scope) - settled for factor in graph.factors]
    holders: dict[int, list[int]] = {}
    for number, variables in enumerate(open_):
        for variable in variables:
            holders.setdefault(variable, []).append(number)
    pending, found = [number for number, rest in enumerate(open_) if len(rest) == 1], []
    for number in pending:
        if len(open_[number]) != 1 or not open_[number] <= helpers:
            continue
        (variable,), (scope, table, _) = open_[number], graph.factors[number]
        if np.max(np.count_nonzero(table, axis=scope.index(variable))) <= 1:
            found.append(variable)
            for other in holders[variable]:
                open_[other].remove(variable)
                pending.append(other)
    return found
