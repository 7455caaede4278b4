"""Choosing the cheapest exact shield for a group."""

from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from jaxshield.engine.plan.tree import plan_cost
from jaxshield.engine.types import Scope
from jaxshield.shielding.exact.anti_factor import anti_factor
from jaxshield.shielding.exact.chunks import too_many_states
from jaxshield.shielding.exact.hidden_state import closed_form, count_form
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm
from jaxshield.shielding.groups.pieces import joined, split
from jaxshield.shielding.groups.problem import MOST_STATES, Problem
from jaxshield.shielding.groups.zeros import SMALL

_TRIVIAL = 2**9
"""Shield states, up to which the anti-factor is cheaper than any mixture."""
_MODEST = 2**16
"""Shield states, up to which a `stable` choice does without the counter over the shield nodes. That
form applies only while the tables are equal."""

Shapes = tuple[tuple[int, ...], tuple[Scope, ...]]
"""The sizes of a graph's variables, and the scopes of its factors."""


def cheapest_form(base: Base, problem: Problem, stable: bool = False) -> ShieldForm | None:
    """The exact form of least plan cost, or None if there is none.

    Args:
        stable: prefer shapes that other values of the tables would give too, so that plans and
            compiled code are reused.
    """
    if problem.volume <= SMALL or (whole := split(problem)).pieces == (problem,):
        return piece_form(base, problem, stable)
    return joined(problem, whole, partial(piece_form, base, stable=stable))


def piece_form(base: Base, problem: Problem, stable: bool) -> ShieldForm | None:
    """`cheapest_form` for a group, or a piece of one, that is not to be split further."""
    if problem.volume <= _TRIVIAL:
        return anti_factor(problem)
    form = closed_form(problem, stable) if problem.tally else None
    if form is None and not (stable and problem.volume <= _MODEST):
        form = count_form(problem)
    if problem.volume > MOST_STATES:
        return form
    # A traced f takes a pass over the group for each of its entries.
    if form is None or not problem.traced:
        rules = [problem.constraint]
        table = _shapes(base, problem, rules, [tuple(range(problem.inputs))])
        if form is None or _cost(table) <= _cost(_shapes(base, problem, [*rules, form.gadget])):
            return anti_factor(problem)
    return form


def no_exact_form(problem: Problem) -> str:
    """What `shield` says of a group that `cheapest_form` has nothing for."""
    error = too_many_states(problem, range(problem.inputs))
    del error.remedies["evidence"]
    return str(error)


def _shapes(
    base: Base, problem: Problem, gadgets: Iterable[Gadget], more: Sequence[Scope] = ()
) -> Shapes:
    """The sizes and scopes of a group and its ancestors, with gadgets and `more` scopes."""
    placed = [(problem, gadget) for gadget in gadgets]
    sizes, factors, place = base.part(base.above(problem.numbers), placed)
    scopes = [tuple([place[problem.numbers[v]] for v in scope]) for scope in more]
    return tuple(sizes), (*[factor.scope for factor in factors], *scopes)


_cost = lru_cache(maxsize=256)(plan_cost)
