"""Finding the rules of a group that its other rules imply.

A rule is implied if no *breach* of it, a way to break it, agrees with the rules that overlap it.
Those are projected on to its own variables first, which mostly leaves nothing to check. The test
never drops a rule that is needed, but keeps one where checking would be expensive.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor
from jaxshield.errors import TooLarge
from jaxshield.shielding.groups.enforcement import Enforcement
from jaxshield.shielding.groups.problem import UNCOMPILED
from jaxshield.shielding.groups.rules import Match, Rule, Tally, is_traced_rule, renumbered
from jaxshield.shielding.groups.sweep import counter_states
from jaxshield.tracing import concrete

_MOST_STATES = 2**10
"""The most joint states of the counters of the rules that one test takes together."""
_QUICK = replace(UNCOMPILED, work_limit=1e9)


def without_implied(rules: Sequence[Rule]) -> tuple[list[Rule], float]:
    """The rules that are needed, and ln of the constant weight of those that are not.

    Small rules are tried first, so that one wide count outlasts the many pairs that amount to it.
    """
    # For each variable, its place in each rule that has it.
    holders: dict[int, dict[int, int]] = {}
    usable = [number for number, rule in enumerate(rules) if not is_traced_rule(rule)]
    for number in usable:
        for place, variable in enumerate(rules[number].scope):
            holders.setdefault(variable, {})[number] = place
    known: dict[Hashable, bool] = {}

    def can_occur(breach: Rule, source: int) -> bool:
        shared: dict[int, dict[int, int]] = {}
        for local, variable in enumerate(breach.scope):
            for number, place in holders[variable].items():
                if number != source:
                    shared.setdefault(number, {})[place] = local
        others = [_cut_down(rules[number], places) for number, places in shared.items()]
        breach = renumbered(breach, {v: local for local, v in enumerate(breach.scope)})
        together = _worth_testing(breach, [rule for rule in others if rule is not None])
        if len(together) == 1:
            return True
        if (key := tuple(map(_signature, together))) not in known:
            known[key] = _may_hold(_shape(breach), together)
        return known[key]

    dropped, log_scale = set[int](), 0.0
    for number in sorted(usable, key=lambda number: len(rules[number].scope)):
        rule = rules[number]
        if not any(can_occur(breach, number) for breach in _breaches(rule)):
            dropped.add(number)
            log_scale += math.log(concrete(rule.table).max()) if isinstance(rule, Factor) else 0.0
            for variable in rule.scope:
                del holders[variable][number]
    return [rule for number, rule in enumerate(rules) if number not in dropped], log_scale


def _breaches(rule: Rule) -> Iterator[Rule]:
    """The ways to break a rule, as rules: one holds wherever it has less than its full weight."""
    if isinstance(rule, Tally):
        rule = rule.shortest()
        if rule.high < len(rule.scope):
            yield rule._replace(low=rule.high + 1, high=len(rule.scope))
        if rule.low > 0:
            yield rule._replace(low=0, high=rule.low - 1)
    elif isinstance(rule, Factor):
        if (lower := (table := concrete(rule.table)) < table.max()).any():
            yield Factor(rule.scope, 1.0 * lower)
    elif rule.equal:
        for scope, classes in zip(pairwise(rule.scope), pairwise(rule.classes), strict=True):
            yield Factor(scope, 1.0 * np.not_equal.outer(*classes))
    else:
        for tally in rule.tallies():
            yield from _breaches(tally)


def _cut_down(rule: Rule, places: Mapping[int, int]) -> Rule | None:
    """A rule projected on to some of its variables, or None if it allows them any state.

    Args:
        places: `{position in the rule's scope: new number of that variable}`.
    """
    scope = tuple(places.values())
    if isinstance(rule, Tally):
        low = max(rule.low - (len(rule.scope) - len(scope)), 0)
        masks = tuple([rule.masks[place] for place in places])
        tally = Tally(scope, masks, low, min(rule.high, len(scope)))
        return tally.shortest() if tally.cap else None
    if isinstance(rule, Match):
        classes = tuple([rule.classes[place] for place in places])
        return Match(scope, classes, rule.equal) if len(scope) > 1 else None
    allowed = np.moveaxis(concrete(rule.table) > 0, list(places), range(len(scope)))
    allowed = np.asarray(allowed.any(axis=tuple(range(len(scope), allowed.ndim))))
    return None if allowed.all() else Factor(scope, allowed.astype(float))


def _worth_testing(breach: Rule, others: list[Rule]) -> list[Rule]:
    """The breach, and the widest of the other rules that matter to it, up to `_MOST_STATES`."""
    chosen, states = [breach], 1
    for rule in sorted(others, key=lambda rule: -len(rule.scope)):
        counted = 1
        if isinstance(rule, Tally):
            if isinstance(breach, Tally) and _unrelated(breach, rule):
                continue
            counted = counter_states(rule)
        elif isinstance(rule, Match) and not rule.equal:
            counted = 2 ** min(rule.labels, len(rule.scope))
        if len(chosen) == 1 or states * counted <= _MOST_STATES:
            chosen.append(rule)
            states *= counted
    return chosen


def _unrelated(breach: Tally, other: Tally) -> bool:
    """Whether two counts are of different labels and leave a third free, as a roster's days do."""
    pairs = zip([breach.masks[local] for local in other.scope], other.masks, strict=True)
    return not any((first & second).any() or (first | second).all() for first, second in pairs)


def _shape(breach: Rule) -> tuple[int, ...]:
    """The sizes of a rule's variables."""
    return breach.table.shape if isinstance(breach, Factor) else tuple(map(len, breach[1]))


def _signature(rule: Rule) -> tuple[Hashable, ...]:
    """A key for a rule's content: its scope, its shape, its arrays' bytes, and then any bounds."""
    arrays = [concrete(rule.table)] if isinstance(rule, Factor) else rule[1]
    return rule.scope, _shape(rule), b"".join([array.tobytes() for array in arrays]), *rule[2:]


def _may_hold(sizes: tuple[int, ...], rules: list[Rule]) -> bool:
    """False only if no state meets all the rules."""
    counted = _signature(rules[0])[:3]
    same = [rule for rule in rules if isinstance(rule, Tally) and _signature(rule)[:3] == counted]
    if same and max([rule.low for rule in same]) > min([rule.high for rule in same]):
        return False
    uniform = [Factor((v,), np.full(size, 1 / size), True) for v, size in enumerate(sizes)]
    with suppress(TooLarge):
        gadget = Enforcement(sizes, rules, uniform, 0).gadget
        graph = FactorGraph(gadget.sizes, uniform + gadget.factors())
        return bool(solve(graph, NO_EVIDENCE, MASS, _QUICK).log_mass[0] > -np.inf)
    return True
