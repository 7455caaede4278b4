"""Shielding networks one by one: check the zeros, choose or fit a form, and test its error."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypedDict, TypeVar

from jaxshield.errors import (
    ImpossibleEvidence,
    Intractable,
    JaxShieldError,
    ModelError,
    ShieldError,
    TooLarge,
    excluding,
    spelled,
)
from jaxshield.model.network import Network
from jaxshield.model.records import ShieldRecord
from jaxshield.shielding.exact.anti_factor import anti_factor
from jaxshield.shielding.exact.anti_nodes import anti_nodes
from jaxshield.shielding.exact.choice import cheapest_form, no_exact_form
from jaxshield.shielding.exact.hidden_state import closed_form, count_form
from jaxshield.shielding.exact.sequential import chain, clique
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.export.account import Shielded
from jaxshield.shielding.export.nodes import network_of
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import ShieldForm
from jaxshield.shielding.groups.problem import MOST_STATES, Problem, enumerate_together
from jaxshield.shielding.groups.room import room
from jaxshield.shielding.groups.zeros import Undecided
from jaxshield.shielding.tolerance import compound, share

EXACT = 1e-9
"""The error up to which a certified shield counts as exact."""

DIRECT_METHODS = {"anti-factor": anti_factor, "clique": clique, "chain": chain}
"""The methods that compute a shield from its group alone, with no fit and no choice."""

T = TypeVar("T")


class SearchOptions(TypedDict, total=False):
    """The fields of `fitted.Search`, as the keyword arguments of a call."""

    restarts: int
    starts: str
    widen: bool


class ShieldOptions(NamedTuple):
    """The options of `shield`, checked."""

    method: str
    tolerance: float
    seed: int
    search: SearchOptions


def shield_separately(
    nets: Sequence[Any], title: Callable[[int], str] | None, options: ShieldOptions
) -> list[Shielded]:
    """Shield each network. Any fits of one shape are still solved as one batch.

    Args:
        title: from a network's position, the words that an error about it starts with.
    """
    method, tolerance, seed, _ = options

    def each(step: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
        results = []
        for number, arguments in enumerate(zip(*columns, strict=True)):
            with working_on(number, title):
                results.append(step(*arguments))
        return results

    def together(step: Callable[..., None], *columns: Sequence[Any]) -> None:
        """A step on all networks at once. If it fails, trying each alone finds the one to name."""
        try:
            step(*columns)
        except JaxShieldError:
            if title:
                each(lambda *one: step(*[[value] for value in one]), *columns)
            raise

    bases = each(base_of, nets)
    together(lambda some: enumerate_together(p for base in some for p in base.problems), bases)
    checked = each(lambda base: _checked(base.net, method, tolerance), bases)
    forms = each(lambda base: unfitted_forms(base, method, tolerance), bases)
    together(partial(_fit_missing, options=options), bases, forms)
    return each(partial(accepted, tolerance=tolerance, seed=seed), checked, forms)


@contextmanager
def working_on(number: int, title: Callable[[int], str] | None) -> Iterator[None]:
    """Give one problem of many its own budget of memory, and its `title` in any error."""
    try:
        with room():
            yield
    except JaxShieldError as error:
        if title and isinstance(error, Intractable):  # Its message is made from its cause.
            error.cause = f"{title(number)}: {error.cause}"
        elif title:
            error.args = (f"{title(number)}: {error}",)
        raise


def _checked(net: Network, method: str, tolerance: float) -> Shields:
    """The network, checked for zeros of f.

    A fit under `unsatisfiable="exclude"` just leaves out the zeros that it samples, so it can do
    without a complete list of them.
    """
    fits = method in ("auto", "anti-network") and tolerance > EXACT
    try:
        return Shields.of(net, for_rows=fits and net.unsatisfiable == "exclude")
    except Undecided as error:
        fitted = spelled("shield(net, tolerance=0.1)", "`jaxshield shield --tolerance 0.1`")
        error.args = (
            f"{error} To rule such states out, {excluding()} and fit a shield, with {fitted}.",
        )
        raise


def base_of(net: Any) -> Base:
    """The `Base` of what was passed to `shield`, which must be a network with ordinary values."""
    net = network_of(net, "shield")
    if net.traced:
        raise ModelError(
            "shield needs ordinary values, not tracers. Under a JAX transformation, query the "
            "network with its constraints: gradients flow through the shield."
        )
    return Base.of(net)


def unfitted_forms(base: Base, method: str, tolerance: float) -> list[ShieldForm | None]:
    """The form of each group, or None where it has to be fitted."""
    if method == "anti-network" or not base.groups:
        return [None] * len(base.groups)
    if method == "anti-nodes":
        return [*anti_nodes(base.net)]
    if method == "hidden-state":
        return [closed_form(problem) or count_form(problem) for problem in base.problems]
    if method == "auto":
        return [_automatic(base, problem, tolerance) for problem in base.problems]
    return [DIRECT_METHODS[method](problem) for problem in base.problems]


def _automatic(base: Base, problem: Problem, tolerance: float) -> ShieldForm | None:
    """The cheapest exact form that meets the tolerance, or None if the group has to be fitted."""
    form = cheapest_form(base, problem)
    if form is None and tolerance <= EXACT:
        raise TooLarge(no_exact_form(problem))
    if form and form.error > share(tolerance, len(base.groups)) and problem.volume <= MOST_STATES:
        return anti_factor(problem)
    return form


def _fit_missing(
    bases: list[Base], forms: list[list[ShieldForm | None]], options: ShieldOptions
) -> None:
    """Replace each None in `forms`, which has a list for each network, by a fitted form."""
    missing = [
        (base, base.problems[number], of_network, number)
        for base, of_network in zip(bases, forms, strict=True)
        for number, form in enumerate(of_network)
        if form is None
    ]
    if not missing:
        return
    from jaxshield.shielding import fitted

    method, tolerance, seed, search = options
    owners, problems, lists, numbers = zip(*missing, strict=True)
    each = min(share(tolerance, len(base.groups)) for base in owners)
    if method == "anti-network":
        how = fitted.Search(**search)
        fits = fitted.anti_networks(problems, each, seed, bases=owners, search=how)
    elif method == "auto":
        pairs = zip(problems, owners, strict=True)
        fits = [fitted.automatic(problem, base, each, seed) for problem, base in pairs]
    else:
        fits = fitted.hidden_states(problems, each, seed, bases=owners)
    for of_network, number, form in zip(lists, numbers, fits, strict=True):
        of_network[number] = form


def accepted(
    shields: Shields, forms: list[ShieldForm], tolerance: float, seed: int = 0
) -> Shielded:
    """The result for a form of each group. Raises `ShieldError` if they miss the tolerance.

    The error includes that of any exported shield that the network had already.
    """
    earlier = shields.base.net.shielded or ShieldRecord(0.0, True)
    error = float(compound([earlier.error, *[form.error for form in forms]]))
    if not error <= tolerance:
        raise ShieldError(_past_tolerance(shields.base, forms, error, tolerance))
    if shields.undecided:
        from jaxshield.shielding import fitted

        log_kept = fitted.sampled_log_kept(shields.base, shields.excluding, seed)
    else:
        log_kept = shields.log_kept()
    if log_kept == -math.inf:
        raise ImpossibleEvidence(
            "The constraints rule out every state of this network. Remove or loosen one of them."
        )
    certified = not shields.undecided and all(part.certified for part in (earlier, *forms))
    record = ShieldRecord(error, certified, earlier.log_findings + log_kept)
    return Shielded(shields, forms, record, abs(math.expm1(log_kept)))


def _past_tolerance(base: Base, forms: list[ShieldForm], error: float, tolerance: float) -> str:
    """The message for a missed tolerance: the worst group, and a tolerance that would pass."""
    enough = f"{10.0 ** math.ceil(math.log10(error)):g}" if error < math.inf else "inf"
    estimated = error < math.inf and not all(form.certified for form in forms)
    worst, remedy = "", f"To accept it, pass a tolerance of {enough}."
    if forms:
        problem, form = max(zip(base.problems, forms, strict=True), key=lambda pair: pair[1].error)
        note = f" ({form.note})" if form.note else ""
        worst = f' The largest part comes from "{form.method}" for {problem}{note}.'
        if problem.volume <= MOST_STATES or (form.error > EXACT and cheapest_form(base, problem)):
            remedy += ' For an exact shield, use method="auto".'
        elif estimated:
            remedy += ' Or query the network with its constraints, by method="sampling".'
    kind = "estimated " if estimated else ""
    gap = f"The shield's {kind}error is {error:.3g}, above the tolerance of {tolerance:.3g}."
    return f"{gap}{worst} {remedy}"
