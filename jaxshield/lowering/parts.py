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
from jaxshield.model.structure import reach
from jaxshield.progress import progress_bar
from jaxshield.tracing import is_traced, namespace

_PLANNING_A_FACTOR = 1e4
"""Multiply-adds that take about as long as planning one factor. A part may grow by so much work."""
_MOST_NODES = 64
"""The most outputs that a part is made for, unless more variables than that are observed."""
_SECONDS_A_GROUP = 0.02
"""The estimated time for a group of rows, which decides whether a progress bar is shown."""
HOPELESS = 40
"""The variables in a clique past which no search for a better elimination order is worth its
time.
"""


def wider_than(causes: Sequence[Collection[int]], width: int) -> bool:
    """Whether min-degree elimination meets a variable with more than `width` neighbours.

    The graph has a node for each set of `causes`, joined to those causes. This is a quick estimate
    of treewidth, which stops as soon as the answer is yes.
    """
    graph: dict[int, set[int]] = {}
    for node, parents in zip(count(-1, -1), causes):
        graph[node] = set(parents)
        for cause in parents:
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
    """Some of a graph's factors, which are enough for the marginals of some of a task's outputs.

    Attributes:
        factors, outputs: positions in the graph and in the task.
        cost: the estimated multiply-adds for one row.
    """

    factors: list[int]
    outputs: list[int]
    cost: float

    def of(self, graph: FactorGraph, rows: Rows, task: Task) -> tuple["Subgraph", Rows, Task]:
        """This part's graph, with the rows and the task in its numbering."""
        part = Subgraph(graph, self.factors)
        outputs = tuple([part.scope(task.outputs[number]) for number in self.outputs])
        return part, part.rows(_without_blanks(rows)), Task("marginals", outputs)


class Ancestry:
    """Finds the factors that a query on some variables needs, in time proportional to their number.

    A conditional table with nothing observed or asked at or below it (a barren node) sums to 1, and
    is not needed.

    Attributes:
        always: the factors that every query needs.
        table_of: for each variable that can be barren, the factor that is its table.
    """

    def __init__(self, structure: GraphStructure) -> None:
        self.scopes = structure.scopes
        self.always = needed_factors(structure, dict(structure.fixed))
        barren = set(range(len(self.scopes))).difference(self.always)
        self.table_of = {self.scopes[factor][-1]: factor for factor in barren}
        self._parents: list[Scope] = [()] * len(structure.sizes)
        for variable, factor in self.table_of.items():
            self._parents[variable] = self.scopes[factor][:-1]

    def factors(self, needed: Iterable[int]) -> list[int]:
        """Those in `always`, and the tables of the `needed` variables and their ancestors."""
        tables = [self.table_of[v] for v in reach(needed, self._parents) if v in self.table_of]
        return sorted(self.always + tables)


class Subgraph:
    """Some factors of a graph, with their variables numbered anew from 0.

    Callers may add to `sizes`, `factors` and `fixed` before they ask for the `graph()`.

    Attributes:
        place: the new number of each variable, by its number in the whole graph.
    """

    def __init__(self, whole: FactorGraph, chosen: Sequence[int]) -> None:
        self.whole, factors = whole, [whole.factors[number] for number in chosen]
        used = sorted(set[int]().union(*[factor.scope for factor in factors]))
        self.place = {variable: place for place, variable in enumerate(used)}
        self.sizes = [whole.sizes[variable] for variable in used]
        self.factors = [
            Factor(self.scope(scope), table, conditional) for scope, table, conditional in factors
        ]
        self.fixed = {self.place[v]: state for v, state in whole.fixed.items() if v in self.place}

    def scope(self, variables: Iterable[int]) -> Scope:
        """The new numbers of some variables."""
        return tuple([self.place[variable] for variable in variables])

    def rows(self, rows: Rows) -> Rows:
        """The rows in the new numbering. All their evidence must be on this part's variables."""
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
    """`engine.solve`, or if that refuses a task of marginals, the marginals a few nodes at a time.

    Asking for a node puts its parents in one clique. A part that does not ask for it, and has no
    evidence below it, drops it, so each part can have a far smaller treewidth than the whole.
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
            subgraph, part_rows, part_task = part.of(graph, rows, task)
            results.append(solve(subgraph.graph(), part_rows, part_task, quiet))
            advance(len(part.outputs))
    done = [number for part in parts for number in part.outputs]
    lengths = [math.prod([graph.sizes[v] for v in task.outputs[number]]) for number in done]
    values = [result.values for result in results]
    values = namespace(*values).concatenate(values)
    return Result(results[0].log_mass, values[np.repeat(done, lengths).argsort(kind="stable")])


def is_crowded(graph: FactorGraph, rows: Rows, task: Task) -> bool:
    """Whether the childless nodes that a task asks for make its treewidth hopeless.

    The planner would take long to find that out, so such a task goes straight to its parts.
    """
    if len(task.outputs) <= 2 * HOPELESS or task.kind != "marginals":
        return False
    if not (families := graph.memo.fetch(("families", task), _families, graph.structure, task)):
        return False
    known = always_seen(rows).union(graph.fixed)
    return wider_than([family - known for family in families], HOPELESS)


def _families(structure: GraphStructure, task: Task) -> set[frozenset[int]]:
    """The parents of each childless node that a task asks for, if they make it hopeless.

    The set is empty if the treewidth is within `HOPELESS` even without evidence.
    """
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
    """Parts that together give a task's marginals, or None if their total work is past `limit`."""
    if task.kind != "marginals" or len(outputs := task.outputs) < 2:
        return None
    rows = _without_blanks(rows)
    ancestry, scopes = Ancestry(graph.structure), graph.structure.scopes
    evidence = set(rows.columns).union(*rows.soft_scopes)
    known = always_seen(rows).union(graph.fixed)

    def priced(numbers: list[int]) -> tuple[list[int], float]:
        """The factors that the outputs of these numbers need, and their cost."""
        factors = ancestry.factors(evidence.union(*[outputs[number] for number in numbers]))
        part = Subgraph(graph, factors)
        part_scopes = [*[scopes[factor] for factor in factors], *rows.soft_scopes]
        free = [part.scope(v for v in scope if v not in known) for scope in part_scopes]
        return factors, 3 * quick_cost(free, part.sizes)  # Forward and back.

    # Nodes without children go first: their parts hold all that is above them too.
    above = {variable for scope in scopes for variable in scope[:-1]}
    pending = sorted(range(len(outputs)), key=lambda n: (not above.isdisjoint(outputs[n]), -n))
    if (least := priced([])[1]) > limit:
        return None
    # The number of outputs in a part doubles while that stays cheap, and halves where it does not.
    parts, size, total = [], 1, 0.0
    while pending:
        factors, cost = priced(pending[:size])
        cheap = cost <= 2 * least + min(
            _PLANNING_A_FACTOR * len(factors), limit * size / len(outputs)
        )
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
    """The result for all rows, in their order, from `run` on each group of them in turn.

    Args:
        groups: gives the rows' numbers in groups, first the one most likely to be refused.
        summed: the values are derivatives, which are added over the groups and not joined.
    """
    quiet = replace(options, progress=False, distributed=False)

    def run_all(rows: Rows) -> Result:
        parts, logs, values = groups(rows), [], []
        progress = options.progress, _SECONDS_A_GROUP * len(parts)
        for log_mass, found in each_part(
            lambda _, part: run(part, quiet), rows, parts, 1, progress
        ):
            logs.append(log_mass)
            values.append(values.pop() + found if summed and values else found)
        xp, back = namespace(*logs, *values), np.concatenate(parts).argsort()
        log_mass = xp.concatenate(logs)[back]
        return Result(log_mass, values[0] if summed else xp.concatenate(values, axis=1)[:, back])

    return share_rows(rows, summed, run_all) if options.distributed else run_all(rows)
