"""*Rules*, which are constraints on numbered variables, and the helper nodes that enforce them.

A rule is a `Tally` (a count), a `Match` (all equal or all different) or a `Factor` of weights.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple, TypeGuard

import numpy as np

from jaxshield.engine.graph import scale_factors
from jaxshield.engine.types import Factor, Scope
from jaxshield.model.constraints import AnyConstraint, Comparison, Count, States
from jaxshield.model.sharing import seal
from jaxshield.shielding.groups.counter import add_counter
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.room import reserve
from jaxshield.tracing import is_traced


class Tally(NamedTuple):
    """A count: from `low` to `high` of the variables in `scope` are on.

    `masks[i]` says for each state of variable `scope[i]` whether it counts as on.
    """

    scope: Scope
    masks: tuple[np.ndarray, ...]
    low: int
    high: int

    @property
    def cap(self) -> int:
        """The highest value that a counter needs: the rule treats higher counts like it."""
        return self.high + 1 if self.high < len(self.scope) else self.low

    def shortest(self) -> "Tally":
        """The same rule, counting the variables that are off if that needs a lower cap."""
        n = len(self.scope)
        flipped = self._replace(low=n - self.high, high=n - self.low)
        if (flipped.cap, flipped.high) >= (self.cap, self.high):
            return self
        return flipped._replace(masks=tuple([~mask for mask in self.masks]))


class Match(NamedTuple):
    """`all_equal` if `equal`, and else `all_different`.

    `classes[i]` numbers the label of each state of variable `scope[i]`. Equal labels have equal
    numbers.
    """

    scope: Scope
    classes: tuple[np.ndarray, ...]
    equal: bool

    @property
    def labels(self) -> int:
        """The number of distinct labels."""
        return 1 + max(int(classes.max()) for classes in self.classes)

    @property
    def volume(self) -> int:
        """The number of joint states of the variables."""
        return math.prod(map(len, self.classes))

    def tallies(self) -> list[Tally]:
        """`all_different` as counts: for each label, at most one variable has it."""
        holders: dict[int, dict[int, np.ndarray]] = {}
        one_hot = cache(lambda size: list(np.eye(size, dtype=bool)))
        for variable, classes in zip(self.scope, self.classes, strict=True):
            for label, mask in zip(classes.tolist(), one_hot(len(classes)), strict=True):
                holders.setdefault(label, {})[variable] = mask
        return [Tally(tuple(masks), tuple(masks.values()), 0, 1) for masks in holders.values()]


Rule = Tally | Match | Factor


def is_count(rule: Rule) -> TypeGuard[Tally | Match]:
    """Whether a rule is a count, or counts of labels as in `all_different`."""
    return isinstance(rule, Tally) or (isinstance(rule, Match) and not rule.equal)


def is_traced_rule(rule: Rule) -> bool:
    """Whether a rule is a table of weights that JAX is tracing."""
    return isinstance(rule, Factor) and is_traced(rule.table)


def renumbered(rule: Rule, place: Mapping[int, int]) -> Rule:
    """The rule with each variable v numbered `place[v]`."""
    return rule._replace(scope=tuple([place[variable] for variable in rule.scope]))


def renumbered_tables(tables: Iterable[Factor], place: Mapping[int, int]) -> list[Factor]:
    """Conditional tables with each variable v numbered `place[v]`."""
    return [Factor(tuple([place[v] for v in f.scope]), f.table, True) for f in tables]


def on_indicators(
    sizes: Sequence[int], variables: Scope, counts: Iterable[Tally | Match]
) -> list[Tally]:
    """The same counts on indicators: a yes/no variable for each state of each of `variables`.

    The indicators are numbered from 0, variable by variable. The first counts returned say that
    exactly one of each variable's indicators is on.
    """
    starts = dict(zip(variables, accumulate([0, *[sizes[v] for v in variables]]), strict=False))
    on = np.array([False, True])
    sets = [([*range(starts[v], starts[v] + sizes[v])], 1, 1) for v in variables]
    for rule in counts:
        for scope, masks, low, high in rule.tallies() if isinstance(rule, Match) else [rule]:
            pairs = zip(scope, masks, strict=True)
            indicators = [
                starts[v] + int(state) for v, mask in pairs for state in np.flatnonzero(mask)
            ]
            sets.append(
                (
                    indicators,
                    low,
                    min(high, len(indicators)) if high < len(scope) else len(indicators),
                )
            )
    return [
        Tally(tuple(indicators), (on,) * len(indicators), low, high)
        for indicators, low, high in sets
    ]


def number_rules(
    constraints: Sequence[AnyConstraint], states: States, place: Mapping[str, int]
) -> tuple[Rule, ...]:
    """Constraints as rules on the variables `place[name]`. Bounds on one count become one rule."""
    rules: dict[object, Rule] = {}
    for position, rule in enumerate(constraints):
        scope = tuple([place[name] for name in rule.nodes])
        ordered = ()
        if isinstance(rule, Count | Comparison):
            arrays = rule.masks(states) if isinstance(rule, Count) else rule.classes(states)
            by_variable = dict(zip(scope, arrays, strict=True))
            scope = tuple(sorted(scope))
            ordered = tuple([by_variable[variable] for variable in scope])
        if isinstance(rule, Count):
            key = scope, np.concatenate(ordered).tobytes()
            tally = Tally(scope, ordered, rule.low, rule.high)
            if isinstance(twin := rules.get(key), Tally):
                tally = tally._replace(low=max(twin.low, rule.low), high=min(twin.high, rule.high))
            rules[key] = tally
        elif isinstance(rule, Comparison):
            rules[position] = Match(scope, ordered, rule.equal)
        else:
            rules[position] = Factor(scope, rule.table)
    return tuple(rules.values())


def enforce(sizes: Sequence[int], rules: Sequence[Rule], chain: bool = False) -> Gadget:
    """A gadget for the product of the rules' weights, with helpers for each rule on its own.

    Args:
        chain: make each count a chain of counters, not a tree.
    """
    gadget = Gadget(sizes)
    for rule in rules:
        if isinstance(rule, Tally):
            add_tally(gadget, rule, chain)
        elif isinstance(rule, Match):
            _add_match(gadget, rule, chain)
        else:
            scaled, log_top = scale_factors([rule])
            for factor in scaled:
                gadget.observe("constraint", rule.scope, factor.table)
            gadget.log_scale = gadget.log_scale + log_top
    return gadget


def add_tally(gadget: Gadget, tally: Tally, chain: bool = False) -> None:
    """Add the counters of a count, and a finding that its total is within the bounds."""
    tally = tally.shortest()
    if tally.low == tally.high == 0:
        for variable, mask in zip(tally.scope, tally.masks, strict=True):
            gadget.observe("constraint", (variable,), 1.0 - mask)
    elif tally.cap:
        addends = [mask.tolist() for mask in tally.masks]
        scope, total = add_counter(gadget, tally.scope, addends, tally.cap, chain)
        gadget.observe("constraint", scope, 1.0 * ((tally.low <= total) & (total <= tally.high)))


def _add_match(gadget: Gadget, match: Match, chain: bool) -> None:
    """Add findings that compare the nodes in pairs, or a count for each label if cheaper."""

    @cache
    def compare(first: tuple[int, ...], second: tuple[int, ...]) -> np.ndarray | None:
        reserve(len(first) * len(second), "comparing nodes", "Give them fewer states.")
        same = np.equal.outer(first, second)
        return seal(1.0 * (same == match.equal)) if match.equal or same.any() else None

    nodes = [
        (v, tuple(numbered.tolist()))
        for v, numbered in zip(match.scope, match.classes, strict=True)
    ]
    # Comparing every pair joins all the nodes in one clique; counting joins all the labels.
    if match.equal or match.volume <= match.labels * 3**match.labels:
        for (a, first), (b, second) in pairwise(nodes) if match.equal else combinations(nodes, 2):
            if (table := compare(first, second)) is not None:
                gadget.observe("constraint", (a, b), table)
        return
    for tally in match.tallies():
        add_tally(gadget, tally, chain)
