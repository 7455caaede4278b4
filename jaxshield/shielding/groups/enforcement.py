"""Choosing how a group's rules become factors.

There are three ways. *Apart*, each rule gets its own helpers. In a *sweep* (see `sweep`), counts
that overlap run together, node by node. *By labels*, the sweep runs over the nodes' indicators
instead, which suits `all_different` over few nodes with many labels.
"""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import DEFAULTS
from jaxshield.engine.plan.tree import plan_cost
from jaxshield.engine.solve import explain
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, IndicatorForm, Recast, Scope
from jaxshield.errors import TooLarge
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.hypergraph import Hypergraph
from jaxshield.shielding.groups.refusal import no_exact_counts
from jaxshield.shielding.groups.room import memory_limit, work_limit
from jaxshield.shielding.groups.rules import Match, Rule, Tally, enforce, is_count, on_indicators
from jaxshield.shielding.groups.sweep import add_sweep, counter_states
from jaxshield.tracing import is_traced

_TRIVIAL = 2**14
"""Joint states of the members, up to which no sweep is looked for: any form is cheap."""
_MOST_STATES = 2**23
"""The most states of a sweep at one time. With more, the rules are enforced apart."""
_MOST_VALUES = 2**8
"""The most values of one count in a sweep. Its steps have up to the cube of this in entries."""
_PLANNING = 3e5
"""The time that the planner takes for each counted variable, in multiply-adds."""
_QUICKLY_PLANNED = 4000
"""Counted variables, up to which the planner is asked for a better order before a refusal."""
_PASSES = 5
"""The time of finding f and the marginals, in forward passes of a sweep."""
_MOST_PASSES = 21
"""The same where the states do not fit in memory, and the backward pass computes them again."""
_BYTES_A_STATE = 120
"""The most bytes of the memory limit that storing one state for the backward pass takes."""
_FEW_NODES = 23
"""The most nodes in a sweep by labels, which has 2^nodes states."""
_WIDEST = 32
"""The treewidth from which on no plan is worth looking for."""


class _SweepPlan(NamedTuple):
    """An order for a sweep over the counted variables, and its estimated cost."""

    graph: Hypergraph
    order: list[int]
    states: float
    """The most states that it has at one time."""
    memory: float
    """Roughly the bytes below which a backward pass must compute long stretches again."""
    cost: float
    """Roughly the multiply-adds of a forward pass."""


class Enforcement:
    """The rules on some variables, and the helpers that stand for the product of their weights.

    Args:
        tables: the members' tables. Only their scopes affect `gadget`.
        inputs: the variables below this number are shield nodes.

    Attributes:
        tallies: the counts that a sweep would take. Empty if the only rule is no `Match`.
        others: the remaining rules.
        counted: the total length of the tallies' scopes.
    """

    def __init__(
        self, sizes: Sequence[int], rules: Sequence[Rule], tables: Sequence[Factor], inputs: int
    ) -> None:
        self.sizes, self.rules, self.tables, self.inputs = sizes, rules, tables, inputs
        self.tallies, self.others = _split(rules)
        self.counted = sum([len(tally.scope) for tally in self.tallies])

    @cached_property
    def gadget(self) -> Gadget:
        """The helpers: a sweep if that pays, and else each rule apart.

        A sweep by labels is attached as the gadget's `recast`, which a query may take instead.
        """
        sweep, other = self._used_sweep, self._by_labels
        # A recast stands for the findings from some position on, so the counts must come last.
        rules = self.others if sweep else self.rules
        gadget = enforce(self.sizes, sorted(rules, key=is_count) if other else rules)
        if sweep:
            add_sweep(gadget, self.tallies, sweep.order, sweep.states)
        if other and other._used_sweep:
            inner, cost = other.gadget, other._used_sweep.cost
            rival = sweep.cost if sweep else self._cost_apart
            form = IndicatorForm(tuple(inner.sizes), tuple(inner.factors()), cost, rival)
            kept = enforce(self.sizes, [rule for rule in rules if not is_count(rule)])
            gadget.recast = Recast(form, self._counted_nodes), len(kept.observed)
        return gadget

    def gains_from(self, known: Collection[int]) -> bool:
        """Whether rows that observe the `known` variables are cheaper with the rules `apart`.

        They are if the other counted variables have fewer joint states than the sweep.
        """
        if (sweep := self._used_sweep) is None:
            return False
        hidden = [self.sizes[v] for v in self._counted_nodes if v not in known]
        return sum(map(math.log, hidden)) <= math.log(sweep.states)

    @cached_property
    def apart(self) -> Gadget:
        """Helpers for each rule on its own."""
        return enforce(self.sizes, self.rules)

    def check_work(self, what: object) -> None:
        """Refuse counts whose sweep is past the work limit, unless a far better order may exist.

        The planner would refuse them too, but only after all their helpers had been made, and after
        the pass that finds f, which is the smallest part of the work.

        Args:
            what: the group, for the message.
        """
        if (sweep := self._sweep) is None or (limit := work_limit()) >= _MOST_PASSES * sweep.cost:
            return
        if self._by_labels and self._by_labels._sweep:
            sweep = self._by_labels._sweep
        passes = _PASSES if sweep.memory <= memory_limit() else _MOST_PASSES
        if passes * sweep.cost <= limit:
            return
        if not sweep.graph.has_treewidth(min(sweep.graph.most_open(sweep.order) / 2, _WIDEST)):
            return
        if self.counted <= _QUICKLY_PLANNED and _PASSES * self._cost_planned(sweep) <= limit:
            return
        raise no_exact_counts(
            f"Exact inference on {what} must keep track of {sweep.states:.3g} joint states of "
            f"counts, which takes about {passes * sweep.cost:.3g} multiply-adds a case, and the "
            f"limit is {limit:.3g}.",
            ["work_limit", "memory_limit"][: 1 + (passes > _PASSES)],
        )

    def _cost_planned(self, sweep: _SweepPlan) -> float:
        """An optimistic estimate of the multiply-adds of the planner's own order, for one pass."""
        if all(is_traced(f.table) or f.table.all() for f in self.tables):
            return math.inf if sweep.graph.has_treewidth(_WIDEST) else self._cost_apart
        if self.inputs:
            return 0.0  # The zeros of each row may leave few states.
        graph = FactorGraph(self.gadget.sizes, [*self.tables, *self.gadget.factors()])
        return explain(graph, NO_EVIDENCE, MASS, DEFAULTS)[0].tree.cost

    @cached_property
    def _cost_apart(self) -> float:
        """The multiply-adds of a quick plan with each rule on its own."""
        try:
            apart = self.apart
        except TooLarge:
            return math.inf
        return plan_cost((tuple(apart.sizes), (*self._links, *[f.scope for f in apart.factors()])))

    @cached_property
    def _used_sweep(self) -> _SweepPlan | None:
        """The best sweep, unless it is too wide or the rules `apart` have a cheaper plan."""
        sweep = self._sweep
        if sweep is None or sweep.states > _MOST_STATES:
            return None
        heavy = sweep.cost > _PLANNING * self.counted
        return None if heavy and self._cost_apart <= sweep.cost else sweep

    @cached_property
    def _counted_nodes(self) -> Scope:
        """The variables in any count or `all_different`, sorted."""
        return tuple(sorted({v for rule in self.rules if is_count(rule) for v in rule.scope}))

    @cached_property
    def _by_labels(self) -> "Enforcement | None":
        """The counts on the nodes' indicators, if it is cheaper to sweep the labels."""
        if len(self.rules) == 1 and not isinstance(self.rules[0], Match):
            return None
        sizes = [self.sizes[variable] for variable in self._counted_nodes]
        if len(sizes) > _FEW_NODES or max(sizes, default=0) <= 2:
            return None
        usual = self._sweep.cost if self._sweep else math.prod(sizes)
        if usual <= (planning := _PLANNING * sum(sizes)):
            return None
        rules = on_indicators(self.sizes, self._counted_nodes, filter(is_count, self.rules))
        other = Enforcement((2,) * sum(sizes), rules, (), 0)
        if other._sweep is None or (cost := other._sweep.cost + planning) >= usual:
            return None
        return other if cost < self._cost_apart else None

    @cached_property
    def _links(self) -> list[Scope]:
        """The sets of members that something other than a count ties together."""
        families = [tuple([v for v in table.scope if v >= self.inputs]) for table in self.tables]
        return [s for s in (*families, *[rule.scope for rule in self.others]) if len(s) > 1]

    @cached_property
    def _sweep(self) -> _SweepPlan | None:
        """The best sweep found, or None if it would cost more than the rules apart."""
        sizes, tallies = self.sizes, self.tallies
        if len(tallies) < 2 or math.prod(sizes[self.inputs :]) <= _TRIVIAL:
            return None
        if max(states := [counter_states(tally) for tally in tallies]) > _MOST_VALUES:
            return None
        graph = Hypergraph(
            [tally.scope for tally in tallies] + self._links,
            states + [max([sizes[variable] for variable in scope]) for scope in self._links],
        )
        order = graph.best_order()
        widths = graph.open_states(order)
        # Each count on a variable adds to the multiply-adds of its step, for each open state.
        steps = np.zeros(len(sizes))
        for tally, count in zip(tallies, states, strict=True):
            steps[list(tally.scope)] += max(count, 4, min(count, 6) ** 2 / 2)
        cost = float(widths @ (steps * sizes)[order])
        # Rules on their own cost about as much as keeping each variable until its last is done.
        if graph.held_states(order, sizes).sum() <= min(cost, 4.0**_WIDEST):
            return None
        # Several yes/no variables share one step, so each needs less memory than a larger one.
        memory = float(widths @ np.minimum(2 * np.square(sizes), _BYTES_A_STATE)[order])
        return _SweepPlan(graph, order, float(widths.max().round()), memory, cost)


def _split(rules: Sequence[Rule]) -> tuple[list[Tally], list[Rule]]:
    """The counts that need a counter, and the other rules."""
    if len(rules) == 1 and not isinstance(rules[0], Match):
        return [], [*rules]
    tallies, others = [], []
    for rule in rules:
        parts = [rule]
        if isinstance(rule, Match) and not rule.equal and rule.volume > 2**rule.labels:
            parts = rule.tallies()
        for part in parts:
            if not isinstance(part, Tally):
                others.append(part)
            elif (tally := part.shortest()).cap:
                counts = len(tally.scope) > 1 and counter_states(tally) > 1
                (tallies if counts else others).append(tally)
    return tallies, others
