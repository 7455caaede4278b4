"""Factorising a group's f into *pieces*: smaller problems, whose shields multiply to the group's.

Rules that are products are split, nodes that rules force leave the counts, and implied rules are
dropped. The pieces are the connected components of what remains.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import NamedTuple, TypeGuard

import numpy as np

from jaxshield.engine.types import Factor
from jaxshield.model.structure import reach
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm
from jaxshield.shielding.groups.implication import without_implied
from jaxshield.shielding.groups.membership import joined_sets
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.groups.rules import (
    Match,
    Rule,
    Tally,
    is_traced_rule,
    renumbered,
    renumbered_tables,
)
from jaxshield.shielding.tolerance import compound
from jaxshield.tracing import concrete

_ROUNDING = 1e-13
"""The relative gap up to which a table of weights counts as a product."""
_DEPENDENT = 1e-9
"""The relative gap from independence, above which two axes of such a table count as dependent."""


class Factorisation(NamedTuple):
    """A group's f is the product of its pieces' f, times exp(`log_scale`). So are its weights."""

    pieces: tuple[Problem, ...]
    log_scale: float = 0.0


def split(problem: Problem) -> Factorisation:
    """The pieces of a group. Where nothing is gained, the one piece is the group itself."""
    if problem.tally is not None:
        return Factorisation((problem,))
    rules, log_scale = [], 0.0
    for rule in problem.rules:
        parts, log_top = _factorised(rule)
        rules += parts
        log_scale += log_top
    if (settled := _settle(rules)) is None:
        return Factorisation((problem,))
    rules, log_dropped = without_implied(settled)
    sets = _connected(problem, rules)
    if len(sets) == 1 and [*map(id, sets[0][1])] == [*map(id, problem.rules)]:
        return Factorisation((problem,))
    return Factorisation(tuple([_piece(problem, *each) for each in sets]), log_scale + log_dropped)


def joined(
    problem: Problem, whole: Factorisation, form_of: Callable[[Problem], ShieldForm | None]
) -> ShieldForm | None:
    """A group's shield from those of its pieces, or None if one of them has none."""
    gadget, forms = Gadget(problem.sizes), list[ShieldForm]()
    gadget.log_scale = -whole.log_scale
    for piece in whole.pieces:
        if (form := form_of(piece)) is None:
            return None
        gadget.include(form.gadget, problem.places(piece))
        forms.append(form)
    # The group is reported under the first method of a piece that is not the plainest.
    method = next((form.method for form in forms if form.method != "anti-factor"), "anti-factor")
    error = float(compound([form.error for form in forms]))
    note = f"f is a product of {len(forms)} parts" if len(forms) > 1 else "implied rules left out"
    return ShieldForm(method, gadget, error, note=note)


def _factorised(rule: Rule) -> tuple[list[Rule], float]:
    """Rules on separate variables whose product is this one, and ln of a constant factor."""
    if isinstance(rule, Tally) or is_traced_rule(rule) or (isinstance(rule, Match) and rule.equal):
        return [rule], 0.0
    n = len(rule.scope)
    if isinstance(rule, Match):
        place = {variable: number for number, variable in enumerate(rule.scope)}
        sets = joined_sets(n, [tuple([place[v] for v in tally.scope]) for tally in rule.tallies()])
        parts = list[Rule]()
        for axes in sets:
            classes = tuple([rule.classes[i] for i in axes])
            parts.append(Match(tuple([rule.scope[i] for i in axes]), classes, False))
        return parts if len(parts) > 1 else [rule], 0.0
    table = concrete(rule.table)
    scaled = table / (top := table.max())
    sets = joined_sets(n, _dependent_pairs(scaled / scaled.sum()))
    # Through its largest entry, each slice of a product is one of its factors.
    peak = np.unravel_index(table.argmax(), table.shape)
    slices = [
        scaled[
            tuple(
                [np.s_[:] if axis in axes else np.s_[at : at + 1] for axis, at in enumerate(peak)]
            )
        ]
        for axes in sets
    ]
    lost = np.count_nonzero(scaled >= np.finfo(float).tiny) < np.count_nonzero(table)
    if len(sets) == 1 or lost or not np.allclose(reduce(np.multiply, slices), scaled, _ROUNDING, 0):
        return [rule], 0.0
    return [
        Factor(tuple([rule.scope[i] for i in axes]), part.reshape([table.shape[i] for i in axes]))
        for axes, part in zip(sets, slices, strict=True)
    ], float(np.log(top))


def _dependent_pairs(joint: np.ndarray) -> Iterable[tuple[int, int]]:
    """The pairs of axes of a distribution that are not independent."""
    for first in range(joint.ndim):
        rest = joint = joint.sum(axis=0) if first else joint
        for second in range(first + 1, first + joint.ndim):
            pair = rest.reshape(*rest.shape[:2], -1).sum(axis=2)
            if not np.allclose(pair, np.outer(pair.sum(axis=1), pair.sum(axis=0)), _DEPENDENT, 0):
                yield first, second
            rest = rest.sum(axis=1)


def _settle(rules: list[Rule]) -> list[Rule] | None:
    """The rules, simplified by unit propagation. None if the counts contradict each other.

    A count of none, or a zero weight on one variable, *bans* states. A variable whose other states
    are all on, or all off, leaves the counts that hold it, which can make further counts of none.
    The bans are returned as a count of none for each variable.
    """
    banned: dict[int, np.ndarray] = {}
    for rule in rules:
        if not isinstance(rule, Factor) or len(rule.scope) != 1 or is_traced_rule(rule):
            continue
        if (zeros := concrete(rule.table) == 0).any():
            banned[rule.scope[0]] = zeros | banned.get(rule.scope[0], False)
    before = -1
    while before != len(rules):
        before, kept = len(rules), list[Rule]()
        for rule in rules:
            if isinstance(rule, Tally):
                rule = _without_settled(rule, banned)
                if rule.low > rule.high:
                    return None
                if (shortest := rule.shortest()).high == 0:
                    for variable, mask in zip(shortest.scope, shortest.masks, strict=True):
                        banned[variable] = mask | banned.get(variable, False)
                    continue
            kept.append(rule)
        rules = kept
    return rules + [Tally((variable,), (mask,), 0, 0) for variable, mask in banned.items()]


def _without_settled(tally: Tally, banned: dict[int, np.ndarray]) -> Tally:
    """A count without the variables that the `banned` states force on or off."""
    if banned.keys().isdisjoint(tally.scope):
        return tally
    free, on = {}, 0
    for variable, mask in zip(tally.scope, tally.masks, strict=True):
        left = mask[~banned[variable]] if variable in banned else mask
        if left.all():
            on += 1
        elif left.any():
            free[variable] = mask
    low, high = max(tally.low - on, 0), min(tally.high - on, len(free))
    return Tally(tuple(free), tuple(free.values()), low, high)


def _connected(problem: Problem, rules: list[Rule]) -> list[tuple[list[int], list[Rule]]]:
    """The members and rules of each piece. A member with no rule at or below it is in none."""
    above: list[tuple[int, ...]] = [()] * problem.inputs
    above += [tuple([v for v in f.scope[:-1] if v >= problem.inputs]) for f in problem.tables]
    needed = reach([variable for rule in rules for variable in rule.scope], above)
    ties = [*[rule.scope for rule in rules], *[(*above[v], v) for v in needed if above[v]]]
    sets = [(part, list[Rule]()) for part in joined_sets(len(above), ties) if part[0] in needed]
    rules_of = {variable: part for members, part in sets for variable in members}
    for rule in rules:
        rules_of[rule.scope[0]].append(rule)
    # Lone members that only lose some states make one count of none, which has a closed form.
    lone = [pair for pair in sets if len(pair[0]) == 1 and all(map(_is_ban, pair[1]))]
    if lone:
        alone = {members[0] for members, _ in lone}
        sets = [pair for pair in sets if pair[0][0] not in alone]
        sets.append((sorted(alone), [rule for _, part in lone for rule in part]))
    return [(members, _with_one_ban(part)) for members, part in sets]


def _is_ban(rule: Rule) -> TypeGuard[Tally]:
    """Whether a rule is a count of none."""
    return isinstance(rule, Tally) and rule.high == 0


def _with_one_ban(rules: list[Rule]) -> list[Rule]:
    """The rules, with their bans on single variables joined into one count of none."""
    bans = {rule.scope[0]: rule.masks[0] for rule in rules if _is_ban(rule)}
    others = [rule for rule in rules if not _is_ban(rule)]
    scope = tuple(sorted(bans))
    return others + [Tally(scope, tuple([bans[v] for v in scope]), 0, 0)] * bool(bans)


def _piece(problem: Problem, members: Sequence[int], rules: Sequence[Rule]) -> Problem:
    """The problem of some members and rules, with only the shield nodes that are their parents."""
    tables = [problem.tables[member - problem.inputs] for member in members]
    shield = sorted({v for table in tables for v in table.scope if v < problem.inputs})
    place = {variable: number for number, variable in enumerate((*shield, *members))}
    return Problem(
        tuple([problem.sizes[variable] for variable in place]),
        len(shield),
        tuple(renumbered_tables(tables, place)),
        tuple([renumbered(rule, place) for rule in rules]),
        tuple([problem.numbers[variable] for variable in place]),
        problem.names,
    )
