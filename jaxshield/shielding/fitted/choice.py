"""Which fit each group gets."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import numpy as np

from jaxshield import segments
from jaxshield.errors import TooLarge
from jaxshield.shielding.exact.choice import piece_form
from jaxshield.shielding.fitted.assessment import log_masses
from jaxshield.shielding.fitted.cloned import cloned_forms
from jaxshield.shielding.fitted.count_samples import MOST_ENUMERATED, CountSampler
from jaxshield.shielding.fitted.draws import from_prior
from jaxshield.shielding.fitted.mixture import MOST_LISTED, listing_form, mixture_form
from jaxshield.shielding.fitted.search import Search
from jaxshield.shielding.fitted.wide import wide_form
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import ShieldForm
from jaxshield.shielding.groups.pieces import joined, split
from jaxshield.shielding.groups.problem import MOST_STATES, Problem
from jaxshield.shielding.tolerance import share

_FINEST = 1e-7
"""The finest tolerance that a sampled fit aims at. Below it, one is tried only as a last resort."""
_CLOSE = 0.1
"""The error of a count's quick fit, above which the general fit is tried too, at any tolerance."""
_KEPT_DRAWS = 4096
"""The draws from which the excluded probability is estimated."""
_HIDDEN_STATE_REACH = 4.0
"""The standard deviations of the expected count that the error of "hidden-state" covers."""


def anti_networks(
    problems: Sequence[Problem],
    tolerance: float,
    seed: int,
    *,
    bases: Sequence[Base],
    search: Search,
) -> list[ShieldForm]:
    """An anti-network for each group. Small groups of one shape are fitted as one batch.

    Args:
        bases: the network of each group, whose prior the states of a wide group are drawn from.
    """
    forms: dict[int, ShieldForm] = {}
    for number, (problem, base) in enumerate(zip(problems, bases, strict=True)):
        too_wide = problem.volume > MOST_STATES
        if too_wide or (problem.volume > MOST_ENUMERATED and tolerance >= _FINEST):
            form = _sampled(problem, base, tolerance, seed, search)
            if too_wide or form.error <= tolerance:
                forms[number] = form
    rest = {number: problem for number, problem in enumerate(problems) if number not in forms}
    forms.update(zip(rest, cloned_forms(list(rest.values()), tolerance, seed, search), strict=True))
    return [forms[number] for number in range(len(problems))]


def _sampled(
    problem: Problem, base: Base, tolerance: float, seed: int, search: Search
) -> ShieldForm:
    """An anti-network for a wide group, fitted on sampled states, piece by piece."""

    def of_pieces(pieces: Sequence[Problem]) -> list[ShieldForm]:
        if pieces != (problem,):
            each, bases = share(tolerance, len(pieces)), [base] * len(pieces)
            return anti_networks(pieces, each, seed, bases=bases, search=search)
        forms = []
        if problem.tally:  # One count has a quicker fit, which is mostly closer too.
            with suppress(TooLarge):
                forms.append(mixture_form(CountSampler(problem, base, seed), reach=math.inf))
        # Widening cannot reach the finest tolerances, so it is not tried for them.
        aim = tolerance if tolerance >= _FINEST else math.inf
        if not forms or forms[0].error > min(aim, _CLOSE):
            forms.append(wide_form(problem, base, aim, seed, search.widen))
        return [min(forms, key=lambda form: form.error)]

    return _by_pieces(problem, of_pieces)._replace(method="anti-network")


def automatic(problem: Problem, base: Base, tolerance: float, seed: int) -> ShieldForm:
    """A shield for a group with no exact form: exact for the pieces that have one, else fitted."""

    def of_pieces(pieces: Sequence[Problem]) -> list[ShieldForm]:
        exact = [piece_form(base, piece, stable=False) for piece in pieces]
        each = share(tolerance, exact.count(None))
        return [form or fit(piece, each) for piece, form in zip(pieces, exact, strict=True)]

    def fit(piece: Problem, allowed: float) -> ShieldForm:
        return anti_networks([piece], allowed, seed, bases=[base], search=Search())[0]

    return _by_pieces(problem, of_pieces)


def _by_pieces(
    problem: Problem, of_pieces: Callable[[Sequence[Problem]], list[ShieldForm]]
) -> ShieldForm:
    """A group's form, from those of the problems that its f is the product of."""
    forms = of_pieces((whole := split(problem)).pieces)
    if whole.pieces == (problem,):
        return forms[0]
    form = joined(problem, whole, dict(zip(whole.pieces, forms, strict=True)).get)
    assert form is not None
    if all(part.certified for part in forms):
        return form
    worst = max(forms, key=lambda part: (not part.certified, part.error))
    return form._replace(method=worst.method, certified=False, note=f"{form.note}; {worst.note}")


def sampled_log_kept(base: Base, groups: Collection[int], seed: int) -> float:
    """An estimate of ln of the prior probability that these groups' constraints can all hold."""
    problems = [base.problems[number] for number in groups]
    nodes = [node for problem in problems for node in problem.shield_nodes]
    states = from_prior(base, nodes, _KEPT_DRAWS, np.random.default_rng(seed))
    pairs = zip(problems, segments.split(states.T, [p.inputs for p in problems]), strict=True)
    logs = np.sum([log_masses(problem.graph, columns.T) for problem, columns in pairs], axis=0)
    return math.log(max(np.count_nonzero(logs > -np.inf), 0.5) / _KEPT_DRAWS)


def hidden_states(
    problems: Sequence[Problem], tolerance: float, seed: int, *, bases: Sequence[Base]
) -> list[ShieldForm]:
    """A hidden state for each group that has no closed form. `bases` is as in `anti_networks`."""
    return [_hidden_state(*pair, tolerance, seed) for pair in zip(problems, bases, strict=True)]


def _hidden_state(problem: Problem, base: Base, tolerance: float, seed: int) -> ShieldForm:
    """A fitted mixture for a count, or the exact `listing_form` if that misses the tolerance."""
    too_wide = problem.volume > MOST_LISTED
    if problem.tally and (too_wide or (problem.inputs > 1 and tolerance >= _FINEST)):
        form = mixture_form(CountSampler(problem, base, seed), _HIDDEN_STATE_REACH)
        if too_wide or form.error <= tolerance:
            return form
    return listing_form(problem)
