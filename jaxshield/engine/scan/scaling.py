"""Keeping messages within the range of floats, and the arithmetic of compiled steps.

A value here is a plain array or a `WideValue`, which has an integer exponent for each entry.
"""

import math
from collections.abc import Set
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshield.engine.kernels.arithmetic import (
    ROW,
    ZERO_PENALTY,
    Plain,
    Precision,
    Tensor,
    Wide,
    WideValue,
    alignment,
    broadcastable,
    each,
    rank,
    shift,
    split,
    unrank,
)
from jaxshield.engine.types import Scope
from jaxshield.tracing import Array, constant

_MOST_TERMS = 16
"""Terms in a sum, up to which multiplying by broadcasting beats a stack of matrix products."""
_MOST_EXPONENT = ZERO_PENALTY // 8
"""The bound on the size of exponents, which keeps them apart from the rank that marks a zero."""


def in_order(tensor: Tensor, scope: Scope) -> Any:
    """A tensor's value with its axes in the order of `scope`. Axes that it lacks get length 1."""
    value, axes = tensor
    return value if axes == scope else each(lambda x: broadcastable(x, axes, scope), value)


def over_states(array: Array) -> Array:
    """An array (*states, rows) as (joint states, rows)."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def times_two_to(value: Any, exponent: Array) -> Any:
    """A message times 2 ** `exponent`, (rows,), which loses no digit."""
    if not isinstance(value, WideValue):
        # XLA computes a quotient once, where it would repeat cheaper steps for each state.
        return value * (1 / shift(1 + 0 * exponent.astype(value.dtype), -exponent))
    return WideValue(
        value.mantissa, (value.exponent + exponent).clip(-_MOST_EXPONENT, _MOST_EXPONENT)
    )


def widened(value: Any) -> WideValue:
    """A plain or wide value as a `WideValue` whose mantissas lie in [0.5, 1), or are 0."""
    if not isinstance(value, WideValue):
        return WideValue(*split(value))
    mantissa, more = split(value.mantissa)
    return WideValue(mantissa, value.exponent + more)


class Rescaler:
    """Rescales each step's message, and detects where plain floats may have lost part of one.

    An entry above the precision's floor is right, whatever else has underflowed. An entry of 0 is
    right only if nothing could underflow: if the least nonzero entry of the last message, times the
    least nonzero product of one entry from each factor, is still a normal number. So a message is
    accepted if all its nonzero entries are above both of those bounds.

    Args:
        log_least: ln of a lower bound on that product, (rows,). NaN if plain floats are not to be
            trusted at all.

    Attributes:
        least: the least nonzero entry that is accepted, (rows,).
        trusts_zeros: whether entries of 0 are accepted, (rows,).
    """

    def __init__(self, xp: Any, precision: Precision, log_least: Array) -> None:
        self.xp, self.wide, info = xp, precision.wide, np.finfo(precision.dtype)
        self.floor = math.exp(precision.floor(0))
        self.trusts_zeros = log_least > math.log(info.tiny) / 2
        lossless = xp.exp(
            math.log(info.tiny / info.eps) - xp.where(self.trusts_zeros, log_least, 0)
        )
        least = xp.where(xp.isnan(log_least), np.inf, xp.maximum(lossless, self.floor))
        self.least = least.astype(precision.dtype)
        self.dtype = precision.dtype

    def unreliable(self, message: Array) -> Array:
        """Which entries of a plain message may be wrong."""
        return (message < self.least) & ((message > 0) | ~self.trusts_zeros)

    def rescale(self, message: Any) -> tuple[Any, Array]:
        """The message divided by a power of two that brings it near 1, and that power, (rows,).

        The power is -inf for a message of zeros, and NaN for one that may be wrong.
        """
        xp = self.xp
        if self.wide:
            message = widened(message)
            top = over_states(rank(*message)).max(axis=0)
            power, exponent = xp.where(top < -ZERO_PENALTY // 2, -np.inf, top), unrank(top)
        else:
            total = over_states(xp.where(self.unreliable(message), np.nan, message)).sum(axis=0)
            exponent = split(xp.where(total > 0, constant(total), 0.5))[1]
            power = xp.where(total > 0, exponent, xp.where(total == 0, -np.inf, total))
        return times_two_to(message, -exponent), power.astype(self.dtype)

    def exponent(self, power: Array) -> Array:
        """The integer exponent that `rescale` divided by, from the power that it returned."""
        return self.xp.where(self.xp.isfinite(power), power, 0).astype(np.int32)

    def in_range(self, derivative: Any) -> Any:
        """A backward message, kept finite.

        In plain floats it is capped at 1 / floor. Only the derivative by an entry of 0 can exceed
        that, and an infinity there would make NaN of their product.
        """
        return widened(derivative) if self.wide else self.xp.minimum(derivative, 1 / self.floor)


class PlainInLoop(Plain):
    """Plain floats, contracted in the forms that XLA runs fastest in a loop: without transposes.

    A contraction is one `tensordot` if it is a product of matrices, and otherwise a broadcast
    product and a sum, unless that product would be much larger than its operands.

    Args:
        small: all tensors are so small that a product of matrices does not repay its call.
    """

    def __init__(self, dtype: Any, small: bool) -> None:
        super().__init__(jnp, dtype)
        self.small = small

    def contract(
        self, x: Tensor, y: Tensor, keep: frozenset[int], maximise: bool = False
    ) -> Tensor:
        (a, a_scope), (b, b_scope) = (y, x) if ROW in x[1] else (x, y)
        size = dict(zip(a_scope + b_scope, a.shape + b.shape, strict=True))
        dropped = [v for v in size if v not in keep and v != ROW]
        terms = math.prod([size[variable] for variable in dropped])
        matrices = {*dropped} == {*a_scope} & {*b_scope} and len(a_scope) > len(dropped)
        if matrices and terms > 2 and not (maximise or self.small):
            axes = [[scope.index(v) for v in dropped] for scope in (a_scope, b_scope)]
            kept = tuple([v for v in a_scope + b_scope if v not in dropped])
            return jnp.tensordot(a, b, axes, precision="highest"), kept
        expands = math.prod(size.values()) > 4 * max(a.size, b.size)
        if expands and terms > _MOST_TERMS and not self.small:
            return super().contract(x, y, keep, maximise)
        kept, axes, align = alignment(a_scope, b_scope, keep)
        product = align(a, a_scope) * align(b, b_scope)
        return product.max(axis=axes) if maximise else product.sum(axis=axes), kept


class UnnormalisedWide(Wide):
    """Wide arithmetic that does not normalise the mantissas after each product.

    That is far less to compile. It is safe for a slice of so few factors that the mantissas stay in
    range for a whole step, after which `Rescaler` normalises them.
    """

    def lift(self, array: Array, logs: np.ndarray | bool = False) -> WideValue:
        if array.dtype == bool:
            return WideValue(jnp.asarray(array, self.dtype), jnp.zeros(array.shape, np.int32))
        if isinstance(array, np.ndarray):
            return each(jnp.asarray, Wide(np, self.dtype).lift(array, logs))
        return super().lift(array, logs)

    def contract(self, x: Tensor, y: Tensor, keep: Set[int], maximise: bool = False) -> Tensor:
        kept, axes, align = alignment(x[1], y[1], keep)
        a, b = (each(lambda part, s=scope: align(part, s), value) for value, scope in (x, y))
        mantissa, exponent = self.multiply(a, b)
        if not axes:
            return WideValue(mantissa, exponent), kept
        top = unrank(rank(mantissa, exponent).max(axis=axes))
        terms = shift(mantissa, exponent - top)
        return WideValue(terms.max(axis=axes) if maximise else terms.sum(axis=axes), top), kept


def compiled_arithmetic(precision: Precision, small: bool, drift_bits: float) -> Plain | Wide:
    """The arithmetic for compiled steps. `small` and `drift_bits` come from the `SlicePlan`."""
    if not precision.wide:
        return PlainInLoop(precision.dtype, small)
    return (UnnormalisedWide if drift_bits < np.finfo(precision.dtype).maxexp / 2 else Wide)(
        jnp, precision.dtype
    )
