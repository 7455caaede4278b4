"""Closed forms of 1/f for counts of any width: a mixture over a hidden root, or a counter.

For each block of members (see `groups.blocks`), let q be the probability that none of its nodes is
on, and r the probability that one is, divided by q. With sums and products over the blocks:

    none           f = prod q
    at least one   f = 1 - exp(-x)      x = sum of -ln q
    exactly one    f = x prod q         x = sum of r
    at most one    f = (1 + x) prod q   x = sum of r

`exponentials` writes the reciprocal of each function of x as a sum of w_h exp(-t_h x). Since x is a
sum over the blocks, each term is a product over them. So 1/f is a mixture of products: a hidden
root with a state for each h, and an observed child of it for each block.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.errors import TooLarge
from jaxshield.packing import unstack
from jaxshield.reductions import log_of
from jaxshield.shielding.exact import exponentials
from jaxshield.shielding.exact.anti_factor import log_inverse
from jaxshield.shielding.groups.blocks import BlockBatch, by_block, split_count
from jaxshield.shielding.groups.counter import add_counter, add_table_counter
from jaxshield.shielding.groups.gadget import LOG_RANGE, Gadget, ShieldForm, largest
from jaxshield.shielding.groups.pieces import joined, split
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.groups.room import NoRoom, reserve
from jaxshield.tracing import Array, concrete, constant, is_traced, namespace

METHOD = "hidden-state"

_TRACED_TERMS = 128
"""Hidden states under tracing, where the range of x is unknown. They span 12 powers of ten or
more."""
_FEWEST_STABLE_TERMS = 56
"""A `stable` form has this many hidden states, times a power of two."""
_VERY_WIDE = 4000
"""Variables in a group, above which spare hidden states cost more than planning again would."""
_NEGLIGIBLE = 45.0
"""In natural logarithms, the farthest that a term may fall below the whole sum. This keeps entries
from underflowing to 0, since plans and compiled code depend on where the zeros are."""
_STENCIL = 0.01 * np.arange(6)
"""The rates t at which `_forced_gains` takes its finite difference."""


def closed_form(problem: Problem, stable: bool = False) -> ShieldForm | None:
    """The mixture for a group that reduces to the counts above, of nodes on or of nodes off.

    None if it does not, or if its probabilities are too extreme for the mixture.

    Args:
        stable: round the number of hidden states up, so that other values give the same shapes.
    """
    if problem.tally is None:
        whole = split(problem)
        counts = all(piece.tally is not None for piece in whole.pieces)
        return joined(problem, whole, partial(closed_form, stable=stable)) if counts else None
    tally, gadget = problem.tally.shortest(), Gadget(problem.sizes)
    if tally.cap == 0 or tally.low > tally.high:
        return ShieldForm(METHOD, gadget, note="f is constant")
    if tally.high > 1 and tally.cap > 1:
        return None
    if (batches := split_count(problem, tally)) is None:
        return None
    if tally.high == 0:
        for scopes, chances in batches:
            for scope, logs in zip(scopes, log_inverse(log_of(chances[..., 0])), strict=True):
                gadget.weigh("shield", scope, logs)
        return ShieldForm(METHOD, gadget, note="f is a product")
    if tally.cap == 1:
        mixture = _at_least_one(gadget, batches, stable)
    else:
        mixture = _at_most_one(gadget, batches, stable, offset=1.0 - tally.low)
    if mixture is None:
        return None
    return ShieldForm(
        METHOD, gadget, mixture.error, note=f"{gadget.sizes[gadget.given]} hidden states"
    )


def count_form(problem: Problem) -> ShieldForm | None:
    """An exact shield from a counter over the shield nodes, or None if that does not apply.

    It applies to any count whose members share one table and each have their own binary parent. f
    then depends only on how many of the parents are in each state.
    """
    tally, n = problem.tally, problem.inputs
    if tally is None or problem.traced or not problem.independent:
        return None
    if not len(tally.scope) == len(problem.tables) == n:
        return None
    if any(f.table.shape[:-1] != (2,) for f in problem.tables):
        return None
    # Both sides are compared, since chances that round to 1 can differ much in their complements.
    pairs = zip(problem.tables, tally.masks, strict=True)
    chances = np.array(
        [[concrete(factor.table) @ x for x in (mask, ~mask)] for factor, mask in pairs]
    )
    if (chances != chances[0]).any():
        return None
    gadget = Gadget(problem.sizes)
    try:
        scope, total = add_counter(gadget, range(n), [(0, 1)] * n, n)
    except NoRoom:  # The form is kept, so it must not depend on one call's limit.
        raise
    except TooLarge:
        return None
    log_f = problem.log_f_at(np.tri(n + 1, n, -1, dtype=np.int8))
    gadget.weigh("shield", scope, log_inverse(log_f)[total])
    return ShieldForm(METHOD, gadget, note="a counter over the shield nodes")


def _at_least_one(
    gadget: Gadget, batches: list[BlockBatch], stable: bool
) -> exponentials.Exponentials | None:
    """Add 1/f for f = 1 - prod q: the block's factor in hidden state h is q to the power t_h.

    Returns the sum of exponentials used, or None if f is too small for it. Under tracing, a range
    of x that the sum does not cover makes the gadget's scale NaN.
    """
    xp = namespace(*[chances for _, chances in batches])
    logs = [_log_none(chances) for _, chances in batches]
    tops = [largest(log, keep=1) for log in logs]
    least = _least_positive_sum([-log for log in logs])
    if not is_traced(least) and least < math.exp(-LOG_RANGE):
        return None
    terms = _TRACED_TERMS if is_traced(least) else exponentials.series_terms(min(float(least), 1))
    mixture = exponentials.series(_round_up(terms, gadget.given) if stable and xp is np else terms)
    _reserve(mixture, batches)
    rates, floor = mixture.rates, -_NEGLIGIBLE - math.log(mixture.weights.sum())
    prior = mixture.weights * xp.exp(xp.maximum(rates * sum(top.sum() for top in tops), floor))
    gadget.log_scale = xp.where(least >= mixture.least, xp.log(prior.sum()), np.nan)[()]
    state = gadget.add("state", (), prior / prior.sum())
    for (scopes, chances), log, top in zip(batches, logs, tops, strict=True):
        none, log = chances[:, None, ..., 0], log[:, None]
        top = top.reshape(-1, *[1] * (none.ndim - 1))
        later = rates[exponentials.POWERS :].reshape(-1, *[1] * (none.ndim - 2))
        exponents = xp.maximum(later * xp.where(none > 0, log - top, 0.0), floor)
        ratio = none * xp.exp(-top)
        ratio = ratio if xp is not np else np.minimum(ratio, 1)
        rest = xp.exp(exponents) * (none > 0) + _unknown_beyond(exponentials.POWERS - 1, none)
        powers = [xp.ones_like(ratio), ratio, ratio * ratio, rest]
        for scope, table in zip(scopes, unstack(xp.concatenate(powers, axis=1)), strict=True):
            gadget.observe("shield", (state, *scope), table)
    return mixture


def _at_most_one(
    gadget: Gadget, batches: list[BlockBatch], stable: bool, offset: float
) -> exponentials.Exponentials | None:
    """Add 1/f for f = (offset + x) prod q. `offset` is 0 for exactly one and 1 for at most one.

    A block with q = 0 has a node that is *forced* on, and no r. f is then a plain product, which
    gets hidden states of its own. A counter allows those only where some block is forced, and the
    mixture's states have the factor 0 there. The result is as for `_at_least_one`.
    """
    xp = namespace(*[chances for _, chances in batches])
    forced = [chances[..., 0] == 0 for _, chances in batches]
    with np.errstate(over="ignore"):
        odds = [
            xp.where(full, 0.0, chances[..., 1] / xp.where(full, 1.0, chances[..., 0]))
            for (_, chances), full in zip(batches, forced, strict=True)
        ]
    most = offset + sum(largest(r, keep=1).sum() for r in odds)
    most = xp.where(most > 0, most, 1.0)
    least = offset + _least_sum(odds) if offset else xp.minimum(_least_positive_sum(odds), most)
    if xp is np and not least > most * math.exp(-LOG_RANGE):
        return None
    terms = exponentials.reciprocal_terms(least / most) if xp is np else _TRACED_TERMS
    mixture = exponentials.reciprocal(
        _round_up(terms, gadget.given) if stable and xp is np else terms
    )
    _reserve(mixture, batches)
    ceiling = _NEGLIGIBLE + math.log(mixture.weights.sum())
    log_weights = np.log(mixture.weights) - xp.log(most)
    log_weights = log_weights - xp.minimum(mixture.rates * (offset / most), ceiling)
    steps = _STENCIL if xp is not np else _STENCIL[: int(any(full.any() for full in forced))]
    terms_by_batch, gains = [], []
    for (scopes, chances), r, full in zip(batches, odds, forced, strict=True):
        plain = log_inverse(log_of(xp.where(full, chances[..., 1], chances[..., 0])))[:, None]
        rates = np.r_[mixture.rates, steps].reshape(-1, *[1] * (r.ndim - 1))
        terms_by_batch.append((scopes, plain - xp.minimum(rates * (r / most)[:, None], ceiling)))
        gain = xp.zeros((len(r), len(mixture.rates), *r.shape[1:]), r.dtype)
        gain = xp.concatenate([gain, _forced_gains(chances, steps, offset, most)], axis=1)
        gains.append(xp.where(full[:, None], gain, 1.0))
    state = gadget.mix(xp.append(log_weights, 0 * steps), terms_by_batch, gains)
    if len(steps):
        scope, total = add_table_counter(gadget, by_block(batches, forced), 1)
        allowed = np.stack([np.ones(total.shape)] * len(mixture.rates) + [total] * len(steps))
        gadget.observe("forced", (state, *scope), allowed)
    gadget.log_scale = gadget.log_scale + xp.where(least >= most * mixture.least, 0.0, np.nan)
    return mixture


def _reserve(mixture: exponentials.Exponentials, batches: list[BlockBatch]) -> None:
    entries = len(mixture.rates) * sum(chances.size // 3 for _, chances in batches)
    reserve(entries, "a shield with a hidden state", "Give its effect nodes fewer parents.")


def _forced_gains(chances: Array, steps: np.ndarray, offset: float, most: Array) -> Array:
    """The factor of a block with q = 0, for each hidden state of the forced case.

    Its value is 1 in the first state and 0 in the others, which only carry the derivative by q.
    Near q = 0, 1/f has a further factor 1 - (offset + x) q / p, with p the chance of one node on
    and x summed over the other blocks. That is a finite difference of exp(-t x) at t = 0.
    """
    xp, shape = namespace(chances), (-1, *[1] * (chances.ndim - 2))
    if xp is np:
        return np.ones((len(chances), len(steps), *chances.shape[1:-1]))
    first, second = np.eye(len(steps))[:2]
    differences = np.linalg.solve(np.vander(steps / steps[1], increasing=True).T, second) / steps[1]
    slopes = most * differences * xp.exp(-steps * offset / most)
    ratio = chances[..., 0] / xp.where(chances[..., 1] > 0, chances[..., 1], 1.0)
    ratio = ratio + _unknown_beyond(1, chances[..., 0])
    return first.reshape(shape) + ratio[:, None] * slopes.reshape(shape)


def _unknown_beyond(order: int, chance: Array) -> Array | float:
    """0, whose derivatives above `order` are NaN where `chance` is 0: the formulas lack those."""
    return _zero(order, chance) if is_traced(chance) else 0.0


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _zero(order: int, chance: Array) -> Array:
    return jnp.where((order < 0) & (chance == 0), np.nan, jnp.zeros_like(chance))


_zero.defjvp(lambda order, x, dx: (_zero(order, *x), _zero(order - 1, *x) * dx[0]))


def _log_none(chances: Array) -> Array:
    """ln q from a batch's chances, accurate also where q is close to 1."""
    xp, some = namespace(chances), chances[..., 1] + chances[..., 2]
    rare = some < 0.5
    return xp.where(rare, xp.log1p(-xp.where(rare, some, 0.0)), log_of(chances[..., 0]))


def _least_sum(batches: list[Array]) -> Array | float:
    """The sum of each block's least entry."""
    return sum(constant(x).reshape(len(x), -1).min(axis=1).sum() for x in batches)


def _least_positive_sum(batches: list[Array]) -> Array:
    """A lower bound on any sum of one entry from each block that is not 0."""
    xp = namespace(*batches)
    entries = xp.concatenate([np.zeros(1), *[constant(x).ravel() for x in batches]])
    return xp.maximum(_least_sum(batches), xp.where(entries > 0, entries, np.inf).min())


def _round_up(terms: int, variables: int) -> int:
    """A number of hidden states that tables with a somewhat other range of x would get too."""
    if variables > _VERY_WIDE or terms > 16 * _FEWEST_STABLE_TERMS:
        return 8 * math.ceil(terms / 8)
    return _FEWEST_STABLE_TERMS << max(math.ceil(math.log2(terms / _FEWEST_STABLE_TERMS)), 0)
