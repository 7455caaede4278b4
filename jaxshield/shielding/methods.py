"""`shield` and `shield_many`: a network with constraints as an ordinary one."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, TypedDict, TypeVar, Unpack

from jaxshield.errors import (
    ImpossibleEvidence,
    JaxShieldError,
    ModelError,
    OptionError,
    ShieldError,
    TooLarge,
    check_choice,
    listing,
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
from jaxshield.shielding.groups.gadget import LOG_RANGE, Form
from jaxshield.shielding.groups.problem import MOST_STATES, Problem, enumerate_together
from jaxshield.shielding.groups.room import room

METHODS = ("auto", "anti-factor", "anti-network", "hidden-state", "clique", "chain", "anti-nodes")
EXACT = 1e-9
"""The error up to which a certified shield counts as exact."""

_DIRECT = {"anti-factor": anti_factor, "clique": clique, "chain": chain}

T = TypeVar("T")


class SearchOptions(TypedDict, total=False):
    """The fields of `fitted.Search`, as the keyword arguments of a call."""

    restarts: int
    starts: str
    widen: bool


_SEARCH_OPTIONS = tuple(SearchOptions.__annotations__)


def shield(
    net: Network,
    method: str = "auto",
    *,
    tolerance: float = EXACT,
    seed: int = 0,
    **search: Unpack[SearchOptions],
) -> Shielded:
    """An ordinary network with the shielded distribution, for other tools or for inspection.

    Queries need no call to this: they shield constraints themselves.

    Args:
        method: "auto" takes the exact form of least plan cost for each group, and a fitted
            "hidden-state" only where there is none and the tolerance was loosened. The others
            are "anti-factor", "anti-network", "hidden-state", "clique", "chain" and "anti-nodes".
        tolerance: the largest `.error` to accept.
        seed: for the fitted methods.
        search: for "anti-network": `restarts`, the random starts for each group; `starts="random"`
            to skip the known solutions; `widen=False` to keep the clones at their original size.

    Raises:
        ShieldError: no shield exists, or the method does not reach the tolerance.
        TooLarge: the method's tables would be too large.
    """
    return shield_many([net], method, tolerance=tolerance, seed=seed, **search)[0]


def shield_many(
    nets: Iterable[Network],
    method: str = "auto",
    *,
    tolerance: float = EXACT,
    seed: int = 0,
    **search: Unpack[SearchOptions],
) -> list[Shielded]:
    """`shield` for each network, with the fits of one shape solved as one batch."""
    _check_options(method, tolerance, seed, search)
    if isinstance(nets, Network) or not isinstance(nets, Iterable):
        raise ModelError("shield_many takes a list of networks. For one, call shield.")
    bases = _each(_base_of, list(nets))
    enumerate_together(problem for base in bases for problem in base.problems)
    everyone = _each(Shields.of, [base.net for base in bases])
    forms = _each(lambda base: _unfitted(base, method, tolerance), bases)
    _fill_in(bases, forms, method, tolerance, seed, search)
    return _each(lambda shields, own: _accept(shields, own, tolerance), everyone, forms)


def _each(step: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """A step for each network. An error says which of several it is about."""
    done: list[T] = []
    try:
        for arguments in zip(*columns, strict=True):
            with room():
                done.append(step(*arguments))
    except JaxShieldError as error:
        if len(columns[0]) > 1:
            error.args = (f"Network {len(done)} (counted from 0): {error}",)
        raise
    return done


def _check_options(method: str, tolerance: Any, seed: Any, search: SearchOptions) -> None:
    check_choice("method", method, METHODS)
    if not (isinstance(tolerance, Real) and float(tolerance) >= 0):
        raise OptionError(f"tolerance must be a number from 0 up, such as 1e-6, not {tolerance!r}.")
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise OptionError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if unknown := search.keys() - (_SEARCH_OPTIONS if method == "anti-network" else ()):
        raise OptionError(
            f"{listing(sorted(unknown))}: no such option for method={method!r}. All methods take "
            f"'tolerance' and 'seed', and 'anti-network' also {listing(_SEARCH_OPTIONS)}."
        )


def _base_of(net: Any) -> Base:
    net = network_of(net, "shield")
    if net.traced:
        raise ModelError(
            "shield needs ordinary values, not tracers. Under a JAX transformation, query the "
            "network with its constraints: gradients flow through the shield."
        )
    return Base.of(net)


def _share(base: Base, tolerance: float) -> float:
    """The error that each of a network's groups may have."""
    return math.expm1(math.log1p(tolerance) / len(base.groups))


def _unfitted(base: Base, method: str, tolerance: float) -> list[Form | None]:
    """The form of each group, or None where it has to be fitted."""
    if method == "anti-network" or not base.groups:
        return [None] * len(base.groups)
    if method == "anti-nodes":
        return [*anti_nodes(base.net)]
    if method == "hidden-state":
        return [closed_form(problem) or count_form(problem) for problem in base.problems]
    if method == "auto":
        return [_automatic(base, problem, tolerance) for problem in base.problems]
    return [_DIRECT[method](problem) for problem in base.problems]


def _automatic(base: Base, problem: Problem, tolerance: float) -> Form | None:
    form = cheapest_form(base, problem)
    if form is None and (tolerance <= EXACT or problem.tally is None):
        raise TooLarge(no_exact_form(problem))
    if form and form.error > _share(base, tolerance) and problem.volume <= MOST_STATES:
        return anti_factor(problem)
    return form


def _fill_in(
    bases: list[Base],
    forms: list[list[Form | None]],
    method: str,
    tolerance: float,
    seed: int,
    search: SearchOptions,
) -> None:
    """Fit the forms that are missing from each network's list, all together."""
    missing = [
        (base, base.problems[number], own, number)
        for base, own in zip(bases, forms, strict=True)
        for number, form in enumerate(own)
        if form is None
    ]
    if not missing:
        return
    from jaxshield.shielding import fitted

    owners, problems, lists, numbers = zip(*missing, strict=True)
    each = min(_share(base, tolerance) for base in owners)
    if method == "anti-network":
        how = fitted.Search(**search)
        fits = fitted.anti_networks(problems, each, seed, bases=owners, search=how)
    else:
        fits = fitted.hidden_states(problems, each, seed, bases=owners)
    for own, number, form in zip(lists, numbers, fits, strict=True):
        own[number] = form


def _accept(shields: Shields, forms: list[Form], tolerance: float) -> Shielded:
    earlier = shields.base.net.shielded or ShieldRecord(0.0, True)
    growth = sum(map(math.log1p, [earlier.error, *[form.error for form in forms]]))
    error = math.inf if growth > LOG_RANGE else math.expm1(growth)
    if not error <= tolerance:
        raise ShieldError(_past_tolerance(shields.base, forms, error, tolerance))
    log_kept = shields.log_kept()
    if log_kept == -math.inf:
        raise ImpossibleEvidence(
            "The constraints rule out every state of this network. Remove or loosen one of them."
        )
    certified = earlier.certified and all(form.certified for form in forms)
    record = ShieldRecord(error, certified, earlier.log_findings + log_kept)
    return Shielded(shields, forms, record, abs(math.expm1(log_kept)))


def _past_tolerance(base: Base, forms: list[Form], error: float, tolerance: float) -> str:
    enough = f"{10.0 ** math.ceil(math.log10(error)):g}" if error < math.inf else "inf"
    worst, remedy = "", f"To accept it, pass a tolerance of {enough}."
    if forms:
        problem, form = max(zip(base.problems, forms, strict=True), key=lambda pair: pair[1].error)
        note = f" ({form.note})" if form.note else ""
        worst = f' The largest part comes from "{form.method}" for {problem}{note}.'
        if problem.volume <= MOST_STATES or (form.error > EXACT and cheapest_form(base, problem)):
            remedy += ' For an exact shield, use method="auto".'
    gap = f"The shield's error is {error:.3g}, above the tolerance of {tolerance:.3g}."
    return f"{gap}{worst} {remedy}"
