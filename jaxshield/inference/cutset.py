"""Exact marginals by instantiating nodes that break the loops (Pearl's cutset conditioning)."""

import math
from heapq import heapify, heappop, heappush
from typing import Any, Unpack

from jaxshield.engine.loopy.core import loop_core, strip
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Scope
from jaxshield.errors import TooLarge, listing
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.results.pytree import result, static
from jaxshield.lowering.graphs import Model


@result
class CutsetMarginals(Marginals):
    """Exact `Marginals` from cutset conditioning, by `method="cutset"`.

    Attributes:
        cutset: the names of the nodes that were instantiated. Variables that stand for constraints
            and noisy tables are called "<helper 1>" and so on.
        packed, log_evidence, exact, selection: as in `Marginals`.
    """

    cutset: tuple[str, ...] = static()

    def _facts(self) -> dict[str, Any]:
        return {**super()._facts(), "cutset": f"[{listing(self.cutset)}]"}


def cutset_marginals(
    model: Model,
    evidence: Any,
    selection: Selection,
    impossible: str,
    **options: Unpack[QueryOptions],
) -> CutsetMarginals:
    """`marginals(method="cutset")`. Under a JAX transformation nothing is cut."""
    query = Query(model, evidence, None, options)
    query.lower(selection.numbers)
    query.check_room(selection.task.entries(query.graph.sizes))
    cutter, names = LoopCutter(query.options.work_limit), model.names
    solved = solve(query.graph, query.rows, selection.task, query.options, cutter)
    packed = query.unbatch(query.possible_values(solved, impossible).T)
    log_evidence = query.log_evidence(solved.log_mass)
    selection = selection.for_rows(query.index)
    cutset = tuple(
        names[v] if v < len(names) else f"<helper {v - len(names) + 1}>" for v in cutter.cut
    )
    return CutsetMarginals(selection, packed, log_evidence, query.lowered.exact, cutset)


class LoopCutter:
    """A callback for `solve`, which gives it a plan and conditions on the variables it returns.

    It chooses a loop cutset, and refuses one with too many joint states.

    Attributes:
        cut: the variables that it chose last.
    """

    def __init__(self, work_limit: float) -> None:
        self.work_limit = work_limit
        self.cut: Scope = ()

    def __call__(self, plan: Plan) -> Scope:
        scopes = [leaf.scope for leaf in plan.leaves]
        barred = set(dict(plan.structure.fixed)).union(*plan.pattern.soft)
        cut = _greedy_cutset(scopes, plan.sizes, barred)
        self.cut = tuple(sorted(_without_redundant(scopes, cut)))
        pieces = math.prod([plan.sizes[variable] for variable in self.cut])
        if pieces * len(scopes) > self.work_limit:
            raise TooLarge(
                f"Breaking the loops takes {len(self.cut)} nodes, with about "
                f"10^{math.log10(pieces):.0f} joint states to go through. That is past "
                f'work_limit={self.work_limit:.3g}. Use method="exact", which usually needs far '
                'less, or method="loopy".'
            )
        return self.cut


def _greedy_cutset(scopes: list[Scope], sizes: list[int], barred: set[int]) -> list[int]:
    """Variables that break the loops, none of them `barred`.

    Each turn cuts the variable with the least ln(states) / (factors - 1) among those still in
    loops, and strips what then hangs loose (Becker and Geiger's greedy algorithm).
    """
    left = [set(scope) for scope in scopes]
    factors_of, _ = loop_core(left)

    def entry(variable: int) -> tuple[float, int]:
        return math.log(sizes[variable]) / (len(factors_of[variable]) - 1), variable

    heap, cut = [entry(variable) for variable in factors_of if variable not in barred], []
    heapify(heap)
    while heap:
        _, variable = old = heappop(heap)
        if variable in factors_of and entry(variable) != old:
            heappush(heap, entry(variable))
        elif variable in factors_of:
            cut.append(variable)
            strip(left, factors_of, [variable])
    return cut


def _without_redundant(scopes: list[Scope], cut: list[int]) -> list[int]:
    """The cut without the variables that can be put back, latest first, without closing a loop."""
    from scipy.cluster.hierarchy import DisjointSet

    factors_of: dict[int, list[int]] = {}
    for factor, scope in enumerate(scopes):
        for variable in scope:
            factors_of.setdefault(variable, []).append(factor)
    joined, needed = DisjointSet(range(len(scopes))), []

    def restore(variable: int) -> None:
        for factor in factors_of[variable][1:]:
            joined.merge(factors_of[variable][0], factor)

    for variable in factors_of.keys() - set(cut):
        restore(variable)
    for variable in reversed(cut):
        if len({joined[factor] for factor in factors_of[variable]}) < len(factors_of[variable]):
            needed.append(variable)
        else:
            restore(variable)
    return needed
