"""The plans of one task on one structure: a plan for each pattern of evidence, kept for reuse."""

from typing import Any

from jaxshield.engine.graph import GraphStructure
from jaxshield.engine.plan.annealing import THOROUGH, Annealing, Effort, repays
from jaxshield.engine.plan.elimination import Elimination
from jaxshield.engine.plan.plan import Pattern, Plan
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.types import Rows, Task
from jaxshield.errors import Intractable

_SEARCH_SECONDS_A_TERM = 1e-9
"""Seconds of search allowed for each multiply-add of each row: a third of its time to run."""
_MINOR_SHARE = 0.1
"""Stacks with less than this share of a plan's multiply-adds do not repay a second search."""
_CLEAR_GAIN = 0.97
"""An annealed tree must cost less than this share of the first. It is deeper, which slows a GPU."""


def annealed(plan: Plan, effort: Effort = THOROUGH) -> Plan:
    """The cheaper of a plan and the same with an annealed tree, if its worth repays the search."""
    if not _repays(plan, plan.worth, effort):
        return plan
    rest = plan.rest  # Steps that run in stacks stay as they are.
    worth = plan.worth * rest.work.cost / max(rest.tree.cost, 1)  # The backward pass gains as well.
    last = set[int]().union(*plan.task.outputs if plan.task.kind == "max" else ())
    search = Annealing(Elimination(rest.tree.order), worth, last, effort)
    other = plan.again(search, plan.shallow)
    return other if other.work.cost < _CLEAR_GAIN * plan.work.cost else plan


def _repays(plan: Plan, worth: float, effort: Effort = THOROUGH) -> bool:
    return repays(len(plan.rest.leaves), plan.rest.work.cost * worth, effort)


def _outgrown(plan: Plan, worth: float) -> bool:
    """Whether a job that now has this `worth` justifies a much longer search than the plan had."""
    if worth > 16 * plan.worth and plan.tree.cost * worth > 0.01:
        return True
    return worth > 2 * plan.worth and _repays(plan, worth) and not _repays(plan, plan.worth)


class Planner:
    """Makes plans, and searches again for one when far more rows come to use it.

    Args:
        optimize: the caller's opt_einsum optimiser, if any.

    Attributes:
        unsliceable: the variables that must keep their axes: fixed ones, and those of joint
            outputs.
    """

    def __init__(self, structure: GraphStructure, task: Task, optimize: Any) -> None:
        self.structure, self.task, self.optimize = structure, task, optimize
        joints = [scope for scope in task.outputs if len(scope) > 1]
        self.unsliceable = frozenset(dict(structure.fixed)).union(*joints)
        self.plans: Cache[Plan] = Cache(8)
        self._of_case: Cache[Plan] = Cache(1)
        self._deep: Cache[Plan] = Cache(8)
        self._refused: Cache[str] = Cache(8)

    def pattern(self, rows: Rows) -> Pattern:
        """The cheapest pattern that takes these rows."""
        return Pattern.of(rows, self.unsliceable)

    def general(self, pattern: Pattern) -> Pattern:
        """The pattern that takes any evidence with the same soft factors."""
        masked = pattern.masked.union(pattern.sliced, range(self.structure.observable))
        return pattern._replace(sliced=frozenset(), masked=masked)

    def plan(self, pattern: Pattern, rows: float) -> Plan:
        """The plan for a pattern, searched for as long as that many rows justify."""
        # Many rows will be compiled, and then each takes a tenth of the time.
        worth = _SEARCH_SECONDS_A_TERM * min(rows, 8 + rows / 10)
        if self.task.kind == "sample":  # Draws follow the plan, so it must not depend on the past.
            return self.plans.fetch((pattern, worth), self._search, pattern, worth)
        plan = self.plans.get(pattern)
        if plan is None or _outgrown(plan, worth):
            fresh = self._search(pattern, worth)
            if plan is not None and plan.work.cost <= fresh.work.cost:
                plan.worth, fresh = worth, plan
            plan = self.plans.put(pattern, fresh)
        return plan

    def plan_for(self, rows: Rows, pattern: Pattern) -> Plan:
        """As `plan`, but one heavy case may get a plan without the states that it rules out."""
        plan = self.plan(pattern, rows.length)
        heavy = rows.length == 1 and plan.tree.cost > 2e4 * len(plan.leaves) and pattern.sliced
        if not heavy or self.task.at_zeros or self.structure.nonzero.all():
            return plan
        seen = zip(rows.columns, rows.codes[0].tolist(), strict=True)
        case = {variable: code for variable, code in seen if variable in pattern.sliced}
        rest = pattern._replace(sliced=frozenset())
        key = pattern, *case.items()
        pruned = self._of_case.fetch(key, self._search, rest, _SEARCH_SECONDS_A_TERM, case)
        return min(plan, pruned, key=lambda each: each.work.cost)

    def for_compiling(self, plan: Plan) -> Plan:
        """The plan without the multiply-adds that only save calls to NumPy."""
        stacks = plan.stacks
        if not (stacks and stacks.shallow and stacks.cost > _MINOR_SHARE * plan.tree.cost):
            return plan
        return self._deep.fetch(plan, lambda: annealed(plan.again(None, shallow=False)))

    def _search(self, pattern: Pattern, worth: float, case: dict[int, int] | None = None) -> Plan:
        """A new plan. One call may ask for a hopeless one several times, so refusals are kept."""
        key = pattern, worth, *(case or {}).items()
        if refusal := self._refused.get(key):
            raise Intractable(refusal)
        try:
            plan = Plan(self.structure, self.task, pattern, worth, self.optimize, case)
        except Intractable as error:
            self._refused.put(key, error.cause)
            raise
        return annealed(plan) if self.optimize is None else plan
