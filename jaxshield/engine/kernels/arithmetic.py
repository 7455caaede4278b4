"""Contracting two tensors, on NumPy or JAX, in ordinary floats or with unlimited range.

`Plain` and `Wide` are two *arithmetics* with the same methods, so one kernel serves both. `lift`
takes an array of floats into the arithmetic, and `lower` takes a value back.
"""

import math
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.tracing import Array, concrete, constant, is_subnormal

ROW = -1
"""The axis of rows, in the scope of a tensor that depends on the evidence. Never summed."""

Tensor = tuple[Any, Scope]
"""A value of some arithmetic, and the variable of each of its axes."""

ZERO_PENALTY = 1 << 29
"""Taken off the exponent of a zero, so that it is lower than that of any other number."""
LEAST_LOG = -1e6
"""A logarithm below this, in a factor whose largest entry is 1, stands for 0."""

_SMALL_OPERANDS = (
    2048  # Operands this small are contracted as they lie; larger ones repay rearranging.
)
"""Operands with no more entries than this go to `einsum` as they are. Larger ones repay being
rearranged into matrices.
"""


class Precision(NamedTuple):
    """A type of float, and whether each number has an exponent of its own."""

    dtype: str
    wide: bool = False

    def arithmetic(self, xp: Any) -> "Plain | Wide":
        """The arithmetic of this precision on `xp`, which is `numpy` or `jax.numpy`."""
        return (Wide if self.wide else Plain)(xp, self.dtype)

    def floor(self, headroom: float) -> float:
        """ln of the least mass that is sure to come out right.

        A product that underflows loses at most the smallest normal number, and adds at most
        exp(headroom) times that to the mass. The margin covers a sum of many such losses.
        """
        info = np.finfo(self.dtype)
        return -math.inf if self.wide else math.log(info.tiny) + headroom - 2 * math.log(info.eps)


class Plain:
    """Ordinary floats, never rescaled. The caller checks each mass against `Precision.floor`."""

    def __init__(self, xp: Any, dtype: Any) -> None:
        self.xp, self.dtype = xp, np.dtype(dtype)

    def lift(self, array: Array, logs: np.ndarray | bool = False) -> Any:
        """Numbers in this arithmetic. `logs` marks those that are given by their logarithms."""
        array = self.xp.asarray(array, self.dtype)
        if logs is False or not np.any(logs):
            return array
        return (
            self.xp.exp(array) if np.all(logs) else self.xp.where(logs, self.xp.exp(array), array)
        )

    def multiply(self, a: Any, b: Any) -> Any:
        return a * b

    def ratio(self, a: Any, b: Any) -> Array:
        return a / b

    def lower(self, value: Any) -> Array:
        return value

    def log(self, value: Any) -> Array:
        return self.xp.log(value)

    def inverse(self, value: Any) -> Any:
        return 1 / value

    def contract(
        self, x: Tensor, y: Tensor, keep: frozenset[int], maximise: bool = False
    ) -> Tensor:
        """The product of two tensors, with all but the variables in `keep` summed or maximised."""
        (a, a_scope), (b, b_scope) = x, y
        if maximise:
            kept, axes, align = alignment(a_scope, b_scope, keep)
            return (align(a, a_scope) * align(b, b_scope)).max(axis=axes), kept
        if (a_scope == b_scope or not b_scope) and keep.issuperset(a_scope):
            return a * b, a_scope
        if self.xp is not np or a.size + b.size > _SMALL_OPERANDS:
            return self._by_blocks(x, y, keep)
        label = (both := a_scope + b_scope).index
        kept = (*keep.intersection(both), ROW) if ROW in both else (*keep.intersection(both),)
        return np.einsum(a, range(a.ndim), b, [*map(label, b_scope)], [*map(label, kept)]), kept

    def _by_blocks(self, x: Tensor, y: Tensor, keep: Set[int]) -> Tensor:
        """A contraction as a batch of matrix products.

        The axes are merged into four: shared and kept (s), shared and summed (k), and those of only
        one operand (m and n).
        """
        if x[0].size < y[0].size:
            x, y = y, x
        xp, size = self.xp, dict(zip(x[1] + y[1], x[0].shape + y[0].shape, strict=True))
        keep = {ROW, *keep}
        (a, a_scope), (b, b_scope) = _sum_own(x, keep.union(y[1])), _sum_own(y, keep.union(x[1]))
        shared = [v for v in a_scope if v in b_scope]
        stack, inner = [v for v in shared if v in keep], [v for v in shared if v not in keep]
        left = [v for v in a_scope if v not in shared]
        right = [v for v in b_scope if v not in shared]
        s, k, m, n = (math.prod([size[v] for v in axes]) for axes in (stack, inner, left, right))

        def blocks(array: Array, scope: Scope, *groups: list[int]) -> Array:
            moved = array.transpose([scope.index(v) for group in groups for v in group])
            return moved.reshape([math.prod([size[v] for v in group]) for group in groups])

        exactly = {} if xp is np else {"precision": "highest"}
        # Many tiny matrices are faster with the batch as the last axis than through `matmul`.
        if s >= 8 and (min(m, n, k) < 3 or m * n * k < 200) and (s >= 64 or m * n * k < 200):
            a, b = blocks(a, a_scope, left, inner, stack), blocks(b, b_scope, right, inner, stack)
            product, scope = xp.einsum("mks,nks->mns", a, b, **exactly), left + right + stack
        else:
            a, b = blocks(a, a_scope, stack, inner, left), blocks(b, b_scope, stack, right, inner)
            product, scope = b * a if k == 1 else xp.matmul(b, a, **exactly), stack + right + left
        return product.reshape([size[v] for v in scope]), tuple(scope)


class WideValue(NamedTuple):
    """`mantissa` * 2 ** `exponent`, entry by entry."""

    mantissa: Array
    exponent: Array


def each(function: Callable[..., Any], *values: Any) -> Any:
    """A function of arrays, on plain values or on both parts of wide ones."""
    if isinstance(values[0], WideValue):
        return WideValue(*map(function, *values))
    return function(*values)


class Wide:
    """Floats with an integer exponent of their own, which cannot underflow.

    This does the job of log space. Unlike logarithms it keeps derivatives finite and right at
    entries that are 0, and loses no digits at large magnitudes.
    """

    def __init__(self, xp: Any, dtype: Any) -> None:
        self.xp, self.dtype = xp, np.dtype(dtype)

    def lift(self, array: Array, logs: np.ndarray | bool = False) -> WideValue:
        """As `Plain.lift`. A logarithm is split into a power of two and a remainder."""
        xp, array = self.xp, self.xp.asarray(array, self.dtype)
        taken = np.int32(0)
        if xp is not np:  # XLA takes a subnormal number for 0, but its bits are an integer.
            info, small = np.finfo(self.dtype), is_subnormal(array)
            bits = jax.lax.bitcast_convert_type(array, f"int{info.bits}").astype(self.dtype)
            array, taken = xp.where(small, bits, array), small * np.int32(info.minexp - info.nmant)
        if logs is not False and np.any(logs):
            possible = logs & (array >= LEAST_LOG)
            twos = xp.floor(xp.where(possible, constant(array), 0) / math.log(2))
            rest = xp.exp(xp.where(logs, array, 0) - twos * math.log(2))
            array, taken = xp.where(logs, rest, array), taken + twos.astype(np.int32)
        mantissa, exponent = split(array)
        return WideValue(mantissa, exponent + taken)

    def multiply(self, a: WideValue, b: WideValue) -> WideValue:
        return WideValue(a.mantissa * b.mantissa, a.exponent + b.exponent)

    def ratio(self, a: WideValue, b: WideValue) -> Array:
        """a / b, as plain floats."""
        return shift(a.mantissa / b.mantissa, a.exponent - b.exponent)

    def lower(self, value: WideValue) -> Array:
        return shift(*value)

    def log(self, value: WideValue) -> Array:
        # The inner `where` keeps an impossible row from spoiling the gradients of the others.
        xp, zero = self.xp, value.mantissa == 0
        log = xp.log(xp.where(zero, 1, value.mantissa))
        return xp.where(zero, -np.inf, log + value.exponent.astype(self.dtype) * math.log(2))

    def inverse(self, value: WideValue) -> WideValue:
        """1 / value. A mantissa of 0 is taken as 1, so that an impossible row stays finite."""
        return WideValue(1 / self.xp.where(value.mantissa == 0, 1, value.mantissa), -value.exponent)

    def contract(self, x: Tensor, y: Tensor, keep: Set[int], maximise: bool = False) -> Tensor:
        """As `Plain.contract`."""
        (a, a_scope), (b, b_scope) = x, y
        kept, axes, align = alignment(a_scope, b_scope, keep)
        large = self.xp is np and axes and a.mantissa.size + b.mantissa.size > _SMALL_OPERANDS // 4
        if large and not maximise and (u := _on_one_scale(x)) and (v := _on_one_scale(y)):
            product, kept = Plain(np, self.dtype).contract(u[0], v[0], frozenset(keep))
            mantissa, more = split(product)
            more += sum([broadcastable(*scale, kept) for _, scale in (u, v)])
            return WideValue(mantissa, np.maximum(more, -ZERO_PENALTY // 8)), kept
        mantissa = align(a.mantissa, a_scope) * align(b.mantissa, b_scope)
        exponent = align(a.exponent, a_scope) + align(b.exponent, b_scope)
        if axes:
            top = unrank(rank(mantissa, exponent).max(axis=axes))
            terms = shift(mantissa, exponent - top)
            mantissa, exponent = terms.max(axis=axes) if maximise else terms.sum(axis=axes), top
        mantissa, more = split(mantissa)
        # The bound keeps a product of very many tiny factors apart from the rank of a zero.
        return WideValue(mantissa, self.xp.maximum(exponent + more, -ZERO_PENALTY // 8)), kept


def _on_one_scale(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    """A wide tensor as plain floats and one exponent for each row, for a fast plain contraction.

    None if its entries span so wide a range that a product of two could underflow.
    """
    (mantissa, exponent), scope = tensor
    axes = tuple([axis for axis, variable in enumerate(scope) if variable != ROW])
    top = unrank(rank(mantissa, exponent).max(axis=axes, keepdims=True))
    below = (exponent - top) * (mantissa != 0)
    if below.min() < np.finfo(mantissa.dtype).minexp // 2 + 2:
        return None
    return (np.ldexp(mantissa, below), scope), (top.squeeze(axes), (ROW,) * (ROW in scope))


UNCHECKED: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
"""Options of `Array.at` for positions that are known to be in range."""


def pick(arrays: Any, positions: Any) -> Any:
    """`array[positions]` for each array of a pytree, without checking the positions' range."""

    listed = type(positions) is np.ndarray and positions.ndim == 1 and len(positions)
    if listed and (np.diff(positions) == 1).all():  # A slice is much faster.
        return jax.tree.map(lambda array: array[positions[0] : positions[-1] + 1], arrays)

    def gather(array: jax.Array) -> jax.Array:
        if np.size(positions if not isinstance(positions, tuple) else positions[0]):
            return array.at[positions].get(**UNCHECKED)
        return jnp.zeros(np.shape(positions) + array.shape[1:], array.dtype)

    return jax.tree.map(gather, arrays)


def widen(values: Array, exponent: Array) -> WideValue:
    """`values` * 2 ** `exponent`, as a circuit holds it: a zero has the lowest exponent."""
    mantissa, more = split(values)
    return WideValue(mantissa, jnp.where(values == 0, -ZERO_PENALTY, exponent + more))


def rank(mantissa: Array, exponent: Array) -> Array:
    """The exponents, less `ZERO_PENALTY` at zeros.

    Their maximum is the scale of a sum, which a zero then sets only if every term is zero.
    """
    return exponent - (mantissa == 0) * np.int32(ZERO_PENALTY)


def unrank(ranks: Array) -> Array:
    """The exponents that `rank` was given."""
    return ranks + (ranks < -ZERO_PENALTY // 2) * np.int32(ZERO_PENALTY)


def split(array: Array) -> tuple[Array, Array]:
    """Mantissa and exponent, as `np.frexp` gives them.

    On JAX they come from bit operations, which are fast and differentiate cleanly.
    """
    if not isinstance(array, jax.Array):
        return np.frexp(array)
    info = np.finfo(array.dtype)
    bits = jax.lax.bitcast_convert_type(jnp.abs(array), f"int{info.bits}")
    exponent = (bits >> info.nmant).astype(np.int32) + info.minexp
    exponent = jnp.where(array == 0, 0, jnp.minimum(exponent, -info.minexp))
    return shift(array, -exponent), exponent


def shift(array: Array, exponent: Array) -> Array:
    """`array * 2 ** exponent`, as `np.ldexp`. On JAX the power stays finite, so that 0 stays 0."""
    if not isinstance(array, jax.Array):
        return np.ldexp(concrete(array), concrete(exponent))
    info = np.finfo(array.dtype)
    biased = jnp.clip(exponent, info.minexp - 1, info.maxexp - 1) + (1 - info.minexp)
    bits = biased.astype(f"int{info.bits}") << info.nmant
    return array * jax.lax.bitcast_convert_type(bits, array.dtype)


def _sum_own(tensor: Tensor, needed: Set[int]) -> Tensor:
    """A tensor summed over its variables that are not `needed`."""
    array, scope = tensor
    axes = tuple(axis for axis, variable in enumerate(scope) if variable not in needed)
    return (array.sum(axis=axes), tuple(v for v in scope if v in needed)) if axes else tensor


def alignment(a: Scope, b: Scope, keep: Set[int]) -> tuple[Scope, tuple[int, ...], Any]:
    """How to contract two tensors by broadcasting them against each other.

    Returns the scope of the result, the leading axes of the product to reduce, and a function
    `align(array, own)` that gives an operand the product's axes.
    """
    both = dict.fromkeys(a + b)
    dropped = [v for v in both if v not in keep and v != ROW]
    kept = (*[v for v in both if v in keep], *([ROW] if ROW in both else []))
    scope = (*dropped, *kept)
    return kept, tuple(range(len(dropped))), lambda array, own: broadcastable(array, own, scope)


def broadcastable(array: Array, own: Scope, scope: Scope) -> Array:
    """An array whose `own` axes are some of `scope`, with an axis for each of `scope` in turn.

    Those that it lacks get length 1.
    """
    if own == scope:
        return array
    moved = array.transpose([own.index(v) for v in scope if v in own])
    return moved[(*[slice(None) if v in own else None for v in scope], ...)]
