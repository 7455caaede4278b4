"""A query rewritten over *indicators*: a yes/no variable for each state of some variables.

The constraint "these n variables all differ" has no cheap contraction while each is one variable of
m states: some tensor must tell apart all the sets of labels that a third of them can take. Over
indicators the labels can be summed out one after another. A tensor then only has to record which
variables have a label so far, which takes 2^n states.

A factor t(x, z) becomes one factor for each state of x, which is t(state, z) where that state's
indicator is on and 1 where it is off. So z stays in the tensors from the first label to the last.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from jaxshield.engine.graph import FactorGraph, GraphStructure
from jaxshield.engine.plan.plan import Pattern
from jaxshield.engine.plan.pruning import needed_factors
from jaxshield.engine.types import (
    Factor,
    IndicatorForm,
    Recast,
    Result,
    RowFactors,
    Rows,
    Scope,
    Task,
)
from jaxshield.packing import unpack, unstack
from jaxshield.tracing import Array, Packed, Part, Table, namespace

_LONGEST_TAIL = 16
"""The most tables in a tail. Outputs do not share tails, so long ones repeat work."""


def over_indicators(graph: FactorGraph, rows: Rows, task: Task) -> "Rewritten | None":
    """The query over indicators, or None if no `IndicatorForm` of the graph makes it cheaper."""
    pattern = Pattern.of(rows, frozenset())
    if graph.traced:
        return _rewrite(graph, pattern, task)
    # In a list, because a cache takes None for a miss.
    key = "indicators", pattern, task
    return graph.memo.fetch(key, lambda: [_rewrite(graph, pattern, task)])[0]


def _rewrite(graph: FactorGraph, pattern: Pattern, task: Task) -> "Rewritten | None":
    """Choose the forms that are cheaper than the factors they replace, and rewrite with those."""
    structure = graph.structure
    known = pattern.sliced.union(graph.fixed)
    recast_variables = [recast.variables for recast, _ in structure.recasts]
    needed = known.union(pattern.masked, *pattern.soft, *recast_variables)
    task, tails = _without_tails(structure, task, needed)
    needed = needed.union(*task.outputs)
    everything = task.kind == "derivatives" and not task.skip_barren
    factors = needed_factors(structure, range(len(graph.sizes)) if everything else needed)
    chosen, whole = {}, set(known)
    for recast, replaced in structure.recasts:
        others = [structure.scopes[factor] for factor in set(factors).difference(replaced)]
        hidden = set(recast.variables) - known
        taken = {variable for earlier in chosen for variable in earlier.variables} - whole
        kept = _kept(hidden, taken, others, pattern.soft, task)
        split = hidden - kept
        near = {v for s in (*others, *pattern.soft) if not split.isdisjoint(s) for v in s}
        if _gains(structure, recast.form, hidden, (near - split - known) | kept, len(replaced)):
            chosen[recast] = replaced
            whole |= kept
    if not chosen:
        return None
    replaced = set[int]().union(*chosen.values())
    factors = [factor for factor in factors if factor not in replaced]
    return Rewritten(graph, task, tails, [*chosen], factors, whole)


def _without_tails(
    structure: GraphStructure, task: Task, needed: Collection[int]
) -> tuple[Task, list[list[int]]]:
    """The task with some outputs replaced by ancestors, and each output's *tail*.

    If a variable has one parent and no `needed` descendant, its marginal is its parent's times its
    table. It can then be worked out afterwards, and need not stay in the tensors. An output's tail
    lists the factors to multiply by, from the ancestor down.
    """
    if task.kind != "marginals":
        return task, [[] for _ in task.outputs]
    scopes = structure.scopes
    barren = set(range(len(scopes))).difference(needed_factors(structure, needed))
    table_of = {scopes[factor][1:]: factor for factor in barren if len(scopes[factor]) == 2}
    outputs, tails = [], []
    for output in task.outputs:
        tails.append([])
        while output in table_of and len(tails[-1]) < _LONGEST_TAIL:
            tails[-1].insert(0, table_of[output])
            output = scopes[table_of[output]][:1]
        outputs.append(output)
    return Task(task.kind, tuple(outputs)), tails


def _kept(
    hidden: set[int], taken: set[int], scopes: Sequence[Scope], soft: Sequence[Scope], task: Task
) -> set[int]:
    """The `hidden` variables that their indicators cannot replace, and that stay beside them.

    Args:
        taken: the variables that the indicators of an earlier form have replaced.
        scopes: those of the other factors. `soft` has those of the rows' own factors.
    """
    joints = [scope for scope in (*task.outputs, *soft) if len(scope) > 1]
    kept, asked = hidden & set[int]().union(*joints), set[int]().union(*task.outputs)
    if task.kind == "max" and not hidden <= asked:
        kept |= hidden & asked  # These are maximised after all the indicators are summed out.
    for scope in scopes:  # A factor is split along one variable at most.
        splittable = [variable for variable in scope if variable in hidden and variable not in kept]
        kept.update(splittable[1:] if taken.isdisjoint(scope) else splittable)
    return kept


def _gains(
    structure: GraphStructure, form: IndicatorForm, hidden: set[int], held: set[int], factors: int
) -> bool:
    """Whether a form is cheaper than the factors that it replaces, whose number is `factors`.

    The form's cost is multiplied by the joint states of the variables `held` in all its tensors.
    The replaced factors cost at most one pass each over the joint states of the `hidden` variables.
    """
    joint, beside = (math.prod([structure.sizes[v] for v in group]) for group in (hidden, held))
    return beside < min(form.rival, factors * joint) / form.cost


class Rewritten:
    """A graph and a task over indicators, with the translation of rows to it and of results back.

    Variables keep their numbers, and indicators and their helper variables take the next ones.

    Args:
        tails: for each output, the conditional tables that lead on to the one that was asked for.
        recasts: the forms to use.
        factors: the numbers of the original factors that are still needed.
        whole: the variables that stay in the graph, tied to their indicators if they have any.
    """

    def __init__(
        self,
        graph: FactorGraph,
        task: Task,
        tails: Sequence[Sequence[int]],
        recasts: Sequence[Recast],
        factors: Sequence[int],
        whole: set[int],
    ) -> None:
        self._outer, self._outputs = graph.structure, task.outputs
        self._tails = [[unpack(graph.factors[n].table) for n in tail] for tail in tails]
        sizes, added, fixed = list(graph.sizes), list[Factor](), {}
        self._indicators: dict[int, range] = {}
        # A maximum over indicators covers their helpers too, since a sum would have to come first.
        asked, implied = whole.intersection(graph.fixed).union(*task.outputs), list[int]()
        for form, variables in recasts:
            first = start = len(sizes)
            sizes += form.sizes
            added += [f._replace(scope=tuple([first + v for v in f.scope])) for f in form.factors]
            for variable in variables:
                self._indicators[variable] = range(start, start := start + sizes[variable])
            if task.kind == "max" and (set(variables) - whole) & asked:
                implied += range(first, len(sizes))
        self._split = self._indicators.keys() - whole
        for variable in self._indicators.keys() & whole:
            ties = np.eye(2)[np.eye(sizes[variable], dtype=int)]
            added += map(Factor, [(variable, i) for i in self._indicators[variable]], ties)
        for variable, state in graph.fixed.items():
            by_state = enumerate(self._indicators.get(variable, ()))
            fixed |= {variable: state} | {indicator: int(i == state) for i, indicator in by_state}

        pieces: list[Factor] = []
        self._sources: list[tuple[int, int, int | None]] = []
        """For each factor: its number, that of its first piece, and the axis that is split."""
        for number in factors:
            scope, table, conditional = graph.factors[number]
            axis = next((axis for axis, v in enumerate(scope) if v in self._split), None)
            self._sources.append((number, len(pieces), axis))
            if axis is None:
                if task.kind == "derivatives" and not graph.traced:
                    table = unpack(table)[...]  # Factors with one array would share a derivative.
                pieces.append(Factor(scope, table, conditional))
            else:
                rest, tables = scope[:axis] + scope[axis + 1 :], _by_state(table, axis)
                pieces += map(Factor, [(*rest, i) for i in self._indicators[scope[axis]]], tables)
        self.graph = FactorGraph(
            sizes,
            pieces + added,
            fixed,
            observable=0,
            log_scale=graph.log_scale,
            headroom=graph.headroom + math.log(2) * sum(map(len, self._indicators.values())),
        )
        held = set[int]().union(*self.graph.structure.scopes)
        outputs = [new for scope in task.outputs for new in self._read_from(scope)]
        outputs = [new for new in outputs if held.issuperset(new)] + [(v,) for v in implied]
        self.task = Task(task.kind, tuple(dict.fromkeys(outputs)), task.at_zeros, task.skip_barren)

    def _read_from(self, output: Scope) -> list[Scope]:
        """The scopes in the new graph that stand for a scope of the original one."""
        split = len(output) == 1 and output[0] in self._split
        return [(indicator,) for indicator in self._indicators[output[0]]] if split else [output]

    def rows(self, rows: Rows) -> Rows:
        """The same evidence, on the indicators."""
        xp, complete = namespace(rows.codes), set(rows.complete or ())
        places = [place for place, v in enumerate(rows.columns) if v not in self._split]
        columns, codes = [rows.columns[i] for i in places], [rows.codes[:, np.array(places, int)]]
        for place, variable in enumerate(rows.columns):
            if added := self._indicators.get(variable):
                code = rows.codes[:, place, None]
                # A blank stays blank, and a code out of range stays out of range.
                off = xp.where(code < 0, code, 2 * (code >= len(added)))
                codes.append(xp.where(code == np.arange(len(added)), 1, off).astype(code.dtype))
                columns += added
                complete.update(added if variable in complete else ())
        return rows._replace(
            columns=tuple(columns),
            codes=xp.hstack(codes),
            soft=tuple([added for block in rows.soft for added in self._soft(block)]),
            complete=rows.complete and frozenset(complete - self._split),
        )

    def _soft(self, block: RowFactors) -> list[RowFactors]:
        """The rows' soft factors, with those on a replaced variable moved to its indicators."""
        scopes, table, log = block
        split = np.array([not self._split.isdisjoint(scope) for scope in scopes])
        blocks = []
        if not split.all():
            places = np.flatnonzero(~split)
            blocks.append(RowFactors(tuple([scopes[i] for i in places]), table[:, places], log))
        if split.any():
            places = np.flatnonzero(split)
            moved = tuple([scope for i in places for scope in self._read_from(scopes[i])])
            tables = _if_on(table[:, places].reshape(len(table), len(moved)), 0.0 if log else 1.0)
            blocks.append(RowFactors(moved, tables, log))
        return blocks

    def result(self, result: Result, draws: int) -> Result:
        """The result of `task` on `graph`, as that of the original query."""
        log_mass, values = result
        if self.task.kind == "derivatives":
            return Result(log_mass, self._derivatives(np.asarray(values)))
        if not self._outputs:
            return result
        marginals = self.task.kind == "marginals"
        spans, start = {}, 0
        for scope in self.task.outputs:
            length = math.prod([self.graph.sizes[v] for v in scope]) if marginals else draws
            spans[scope] = np.arange(start, start := start + length)
        parts = []
        for scope, tail in zip(self._outputs, self._tails, strict=True):
            # The helpers of replaced factors have no part in the answer, and any state serves.
            places = np.array([spans.get(s, np.arange(draws)) for s in self._read_from(scope)])
            if scope[0] not in self._split or len(scope) > 1:
                parts.append(values[places[0]])
            elif marginals:
                parts.append(values[places[:, 1]])
            else:
                parts.append(values[places].argmax(axis=0).astype(values.dtype))
            for table in tail:
                parts[-1] = (table[..., None] * parts[-1][:, None]).sum(axis=0).astype(values.dtype)
        return Result(log_mass, namespace(*parts).concatenate(parts))

    def _derivatives(self, slopes: np.ndarray) -> np.ndarray:
        """The derivatives by the original graph's values, from those by the new graph's."""
        total, inner = np.zeros(self._outer.length), self.graph.structure
        for number, first, axis in self._sources:
            by_table = self._outer.part(total, number)
            if axis is None:
                by_table += inner.part(slopes, first)
            else:
                pieces = range(first, first + by_table.shape[axis])
                by_table += np.stack([inner.part(slopes, piece)[..., 1] for piece in pieces], axis)
        return total


def _by_state(table: Table, axis: int) -> list[Table]:
    """One table for each state along an axis, with that state's indicator in the axis's stead.

    Traced logarithms stay logarithms, as their entries could underflow.
    """
    if isinstance(table, Part) and table.packed.log:
        logs = table.packed.vector[table.start : table.start + table.size].reshape(table.shape)
        logs = _if_on(namespace(logs).moveaxis(logs, axis, 0), 0.0)
        packed = Packed(logs.ravel(), log=True)
        return [
            Part(packed, i, logs.shape[1:]) for i in range(0, logs.size, logs.size // len(logs))
        ]
    table = unpack(table)
    return list(unstack(_if_on(namespace(table).moveaxis(table, axis, 0))))


def _if_on(table: Array, off: float = 1.0) -> Array:
    """The table with a last axis for an indicator: `off` in its state 0, and the entry in 1."""
    xp = namespace(table)
    return xp.stack([xp.full_like(table, off), table], axis=-1)
