"""Answering in parts, where one plan for all nodes or for all rows is too large."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph, GraphStructure
from jaxshield.engine.options import Options
from jaxshield.engine.plan.pruning import needed_factors
from jaxshield.engine.plan.tree import plan_cost
from jaxshield.engine.runtime.chunks import each_part
from jaxshield.engine.runtime.distributed import share_rows
from jaxshield.engine.seen import always_seen, ever_seen, with_columns
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Factor, Result, Rows, Scope, Task
from jaxshield.errors import Intractable
from jaxshield.model.network import reach
from jaxshield.progress import progress_bar
from jaxshield.tracing import is_traced, namespace

_A_FACTOR = 1e4
"""A part may grow while it takes fewer multiply-adds for each factor: planning takes longer."""
_MOST_NODES = 64
HOPELESS = 40
"""With more nodes in a clique, no search for an order is worth its time."""


def wider_than(causes: Sequence[Collection[int]], width: int) -> bool:
    """Whether greedy elimination meets a larger clique, among causes and nodes that have them."""
    graph: dict[int, set[int]] = {}
    for node, own in zip(count(-1, -1), causes):
        graph[node] = set(own)
        for cause in own:
            graph.setdefault(cause, set()).add(node)
    heap = [(len(others), node) for node, others in graph.items()]
    heapify(heap)
    while heap:
        degree, node = heappop(heap)
        if node not in graph or degree != len(graph[node]):
            continue
        if degree > width:
            return True
        others = graph.pop(node)
        for other in others:
            graph[other] |= others
            graph[other] -= {node, other}
            heappush(heap, (len(graph[other]), other))
    return False


def quick_cost(scopes: Sequence[Scope], sizes: Sequence[int]) -> float:
    """Multiply-adds to sum out all the variables, without a search. inf where that is hopeless."""
    if len(scopes) > 2 * HOPELESS and wider_than([x for x in scopes if len(x) > 1], HOPELESS):
        return math.inf
    return plan_cost((tuple(sizes), tuple(scopes)))


class NodePart(NamedTuple):
    """Some of a graph's factors, and the positions of the outputs that they are enough for."""

    factors: list[int]
    outputs: list[int]
    cost: float

    def of(self, graph: FactorGraph, rows: Rows, task: Task) -> tuple["Subgraph", Rows, Task]:
        part = Subgraph(graph, self.factors)
        outputs = tuple([part.scope(task.outputs[number]) for number in self.outputs])
        return part, part.rows(_without_blanks(rows)), Task("marginals", outputs)


class Ancestry:
    """Finds the factors of a structure that bear on some variables, in time with their number."""

    def __init__(self, structure: GraphStructure) -> None:
        self.scopes, self.always = (
            structure.scopes,
            needed_factors(structure, dict(structure.fixed)),
        )
        barren = set(range(len(self.scopes))).difference(self.always)
        self.table_of = {self.scopes[factor][-1]: factor for factor in barren}
        self._parents: list[Scope] = [()] * len(structure.sizes)
        for variable, factor in self.table_of.items():
            self._parents[variable] = self.scopes[factor][:-1]

    def factors(self, needed: Iterable[int]) -> list[int]:
        tables = [self.table_of[v] for v in reach(needed, self._parents) if v in self.table_of]
        return sorted(self.always + tables)


class Subgraph:
    """Some factors of a graph, with their variables numbered anew. More can be added."""

    def __init__(self, whole: FactorGraph, chosen: Sequence[int]) -> None:
        self.whole, factors = whole, [whole.factors[number] for number in chosen]
        used = sorted(set[int]().union(*[factor.scope for factor in factors]))
        self.place = {variable: place for place, variable in enumerate(used)}
        self.sizes = [whole.sizes[variable] for variable in used]
        self.factors = [Factor(self.scope(scope), table, own) for scope, table, own in factors]
        self.fixed = {self.place[v]: state for v, state in whole.fixed.items() if v in self.place}

    def scope(self, variables: Iterable[int]) -> Scope:
        return tuple([self.place[variable] for variable in variables])

    def rows(self, rows: Rows) -> Rows:
        """Rows whose evidence is all on these variables."""
        soft = [block._replace(scopes=tuple(map(self.scope, block.scopes))) for block in rows.soft]
        complete = rows.complete and frozenset(self.scope(rows.complete & {*rows.columns}))
        return rows._replace(columns=self.scope(rows.columns), soft=tuple(soft), complete=complete)

    def graph(self) -> FactorGraph:
        """The graph, whose values are the factors' tables end to end."""
        return FactorGraph(
            self.sizes,
            self.factors or [Factor((), np.ones(()))],
            self.fixed,
            log_scale=self.whole.log_scale,
            headroom=self.whole.headroom,
            share=False,
        )


def solve_by_nodes(graph: FactorGraph, rows: Rows, task: Task, options: Options) -> Result:
    """`solve`, or if that refuses the marginals, those of a few nodes at a time.

    A node without evidence below it ties its parents together only in a part that asks for it.
    """
    crowded = is_crowded(graph, rows, task)
    if not (parts := crowded and node_parts(graph, rows, task, options.work_limit)):
        try:
            return solve(graph, rows, task, options)
        except Intractable:
            if crowded or not (parts := node_parts(graph, rows, task, options.work_limit)):
                raise
    quiet, results = replace(options, progress=False), []
    with progress_bar(len(task.outputs), options.progress, unit="node") as advance:
        for part in parts:
            subgraph, own_rows, own_task = part.of(graph, rows, task)
            results.append(solve(subgraph.graph(), own_rows, own_task, quiet))
            advance(len(part.outputs))
    done = [number for part in parts for number in part.outputs]
    lengths = [math.prod([graph.sizes[v] for v in task.outputs[number]]) for number in done]
    values = [result.values for result in results]
    values = namespace(*values).concatenate(values)
    return Result(results[0].log_mass, values[np.repeat(done, lengths).argsort(kind="stable")])


def is_crowded(graph: FactorGraph, rows: Rows, task: Task) -> bool:
    """Whether a task asks for childless nodes that tie their parents together past all hope.

    The planner takes long to find that out.
    """
    if len(task.outputs) <= 2 * HOPELESS or task.kind != "marginals":
        return False
    if not (families := graph.memo.fetch(("families", task), _families, graph.structure, task)):
        return False
    known = always_seen(rows).union(graph.fixed)
    return wider_than([family - known for family in families], HOPELESS)


def _families(structure: GraphStructure, task: Task) -> set[frozenset[int]]:
    """The parents of each childless node of a task, or none if they have too few ties to matter."""
    scopes = [scope for scope in structure.scopes if len(scope) > 2]
    asked = set[int]().union(*task.outputs).difference(*[scope[:-1] for scope in structure.scopes])
    families = {frozenset(scope[:-1]) for scope in scopes if scope[-1] in asked}
    ties = sum([math.comb(len(family), 2) for family in families])
    dense = ties > 2 * len(set[int]().union(*families)) and wider_than([*families], HOPELESS)
    return families if dense else set()


def _without_blanks(rows: Rows) -> Rows:
    """The rows without the columns that are blank throughout."""
    return rows if is_traced(rows.codes) else with_columns(rows, ever_seen(rows))


def node_parts(graph: FactorGraph, rows: Rows, task: Task, limit: float) -> list[NodePart] | None:
    """Parts that give a task's marginals, or None if together they are past the limit of work."""
    if task.kind != "marginals" or len(outputs := task.outputs) < 2:
        return None
    rows = _without_blanks(rows)
    ancestry, scopes = Ancestry(graph.structure), graph.structure.scopes
    evidence = set(rows.columns).union(*rows.soft_scopes)
    known = always_seen(rows).union(graph.fixed)

    def priced(numbers: list[int]) -> tuple[list[int], float]:
        factors = ancestry.factors(evidence.union(*[outputs[number] for number in numbers]))
        part = Subgraph(graph, factors)
        own = [*[scopes[factor] for factor in factors], *rows.soft_scopes]
        free = [part.scope(v for v in scope if v not in known) for scope in own]
        return factors, 3 * quick_cost(free, part.sizes)  # Forward and back.

    # Nodes without children go first: their parts hold all that is above them too.
    above = {variable for scope in scopes for variable in scope[:-1]}
    pending = sorted(range(len(outputs)), key=lambda n: (not above.isdisjoint(outputs[n]), -n))
    if (least := priced([])[1]) > limit:
        return None
    parts, size, total = [], 1, 0.0
    while pending:
        factors, cost = priced(pending[:size])
        cheap = cost <= 2 * least + min(_A_FACTOR * len(factors), limit * size / len(outputs))
        if size > 1 and not cheap:
            size //= 2
            continue
        if (total := total + cost) > limit:
            return None
        held = set[int]().union(*[scopes[factor] for factor in factors])
        given = [number for number in pending if held.issuperset(outputs[number])]
        parts.append(NodePart(factors, given, cost))
        pending = [number for number in pending if not held.issuperset(outputs[number])]
        size = min(2 * size, max(_MOST_NODES, len(evidence))) if cheap else 1
    return parts


def solve_by_rows(
    rows: Rows,
    groups: Callable[[Rows], Sequence[np.ndarray]],
    run: Callable[[Rows, Options], Result],
    options: Options,
    summed: bool = False,
) -> Result:
    """The result of all rows, from `run` on each of their groups in turn.

    Args:
        groups: gives the rows' numbers in groups, first the one most likely to be refused.
        summed: the values are derivatives.
    """
    quiet = replace(options, progress=False, distributed=False)

    def run_all(rows: Rows) -> Result:
        parts, logs, values = groups(rows), [], []
        progress = options.progress, 0.02 * len(parts)
        for log_mass, own in each_part(lambda _, part: run(part, quiet), rows, parts, 1, progress):
            logs.append(log_mass)
            values.append(values.pop() + own if summed and values else own)
        xp, back = namespace(*logs, *values), np.concatenate(parts).argsort()
        log_mass = xp.concatenate(logs)[back]
        return Result(log_mass, values[0] if summed else xp.concatenate(values, axis=1)[:, back])

    return share_rows(rows, summed, run_all) if options.distributed else run_all(rows)
