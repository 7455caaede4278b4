"""Checking, normalising and rearranging the arrays that a model is made of.

An argument `what` is the subject of an error message, such as "The table of 'Rain'".
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.errors import ModelError
from jaxshield.model.sharing import ArrayCache, is_sealed, seal
from jaxshield.segments import split
from jaxshield.tracing import Array, is_traced

MOST_ENTRIES = 2**27
"""The most entries in a table that the library writes out itself: 1 GiB of float64."""

ROUNDING = 0.01
"""The furthest from 1 that the sum of a row may be, however few digits it has."""

_FLOAT32_GAP = 1e-5
"""The gap between a row's sum and 1 that arithmetic in float32 can leave. Always accepted."""

_MOST_DIGITS = 9
"""The most significant digits that `beyond_rounding` looks for in an entry."""

_NORMALISED = 1e-14
"""A row whose sum is this close to 1 is not divided, so a second check changes no bit."""

_FEW_ENTRIES = 64
"""Up to this many entries, a loop in Python checks a table faster than NumPy does."""

_CHECKED, _PERMUTED = ArrayCache(), ArrayCache()


def as_array(values: Any, what: str) -> Array:
    """A float64 copy of `values`, or a JAX array if any of them is traced."""
    if is_traced(values):
        return values
    try:
        if getattr(getattr(values, "dtype", None), "kind", None) == "c":
            raise TypeError("complex numbers")
        if type(values).__name__ == "MaskedArray":
            values = values.astype(np.float64).filled(np.nan)
        return np.array(values, dtype=np.float64, order="C")
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(
            f"{what} is not a rectangular array of real numbers ({error}). "
            "Give nested lists of equal length, or an array."
        ) from None


def check_weights(values: Any, what: str) -> Array:
    """`values` as a read-only array of finite numbers of at least 0. A tracer is not checked."""
    array = as_array(values, what)
    if is_traced(array):
        return array
    if array.size and not (array.min() >= 0 and array.max() < np.inf):
        where = np.argwhere(~((array >= 0) & (array < np.inf)))[0].tolist()
        value = array[tuple(where)]
        kind = "a negative" if value < 0 else "a NaN" if np.isnan(value) else "an infinite"
        raise ModelError(
            f"{what} has {kind} entry, {value}{f' at {where}' if where else ''}. "
            "Entries must be finite and at least 0."
        )
    array.flags.writeable = False
    return array


def check_rows(values: Any, what: str) -> Array:
    """`values` as a sealed array of distributions along the last axis. A tracer is not checked.

    Rows that miss 1 by rounding alone are normalised. Passing the same unchanged NumPy array again,
    or passing the result, gives the same object, so nodes can share one table.
    """
    if type(values) is np.ndarray:
        return _CHECKED.fetch(values, lambda: np.asarray(_check_rows(values, what)))
    return _check_rows(values, what)


def _check_rows(values: Any, what: str) -> Array:
    ready = type(values) is np.ndarray and values.dtype == np.float64 and values.flags.c_contiguous
    array = values if ready and is_sealed(values) else as_array(values, what)
    if array.ndim == 0 or array.size == 0:
        raise ModelError(f"{what} has shape {array.shape}. Give one probability for each state.")
    if is_traced(array):
        return array
    if not _plainly_normalised(array):
        array = _normalised(array, _precision(values), what)
    return array if array is values else seal(array)


def _plainly_normalised(array: np.ndarray) -> bool:
    """Whether a small table needs no work. So strict that the order of summing is immaterial."""
    if array.size > _FEW_ENTRIES:
        return False
    for row in array.reshape(-1, array.shape[-1]).tolist():
        if not (abs(sum(row) - 1) < _NORMALISED / 10 and min(row) >= 0):
            return False
    return True


def _normalised(array: np.ndarray, precision: float, what: str) -> np.ndarray:
    """The rows divided by their sums, or an error for a bad entry or a sum too far from 1."""
    sums = np.einsum("...k->...", array)
    gaps = abs(sums - 1)
    worst = gaps.max()
    if not (worst <= _FLOAT32_GAP and array.min() >= 0):
        check_weights(array.view(), what)
    if worst > _FLOAT32_GAP and (wrong := beyond_rounding(array, precision)).any():
        where = np.argwhere(wrong)[0].tolist()
        row = f"row {where}" if where else "its row"
        raise ModelError(
            f"{what} is not a distribution: {row} sums to {sums[tuple(where)]:.6g}, which is "
            "further from 1 than rounding to its digits explains. "
            "The last axis runs over the node's own states; correct or normalise the row."
        )
    if worst > _NORMALISED:
        array = array / np.where(gaps > _NORMALISED, sums, 1.0)[..., None]
    return array


def beyond_rounding(table: np.ndarray, precision: float = 0.0) -> np.ndarray:
    """For each row along the last axis, whether rounding cannot explain how far its sum is from 1.

    A row is taken as rounded to as many decimals, or as many significant digits, as its longest
    entry has. Each entry can then be off by half a unit in that place.

    Args:
        table: finite numbers of at least 0.
        precision: the relative error of the type that the numbers were held in.
    """
    gaps = abs(table.sum(axis=-1) - 1)
    wrong = np.array(gaps > ROUNDING + 1e-12)
    doubtful = (gaps > _FLOAT32_GAP + precision) & ~wrong
    rows = table[doubtful]
    present = rows > 1e-30
    # Each entry is `mantissa * 10 ** exponent`, with a mantissa from 0.1 to 1.
    exponents = np.minimum(np.floor(np.log10(np.where(present, rows, 0.5)) + 1e-7) + 1, 0)
    mantissas = np.where(present, rows, 0) / 10**exponents
    digits = np.full(rows.shape, _MOST_DIGITS)
    for count in reversed(range(_MOST_DIGITS)):
        digits[abs(mantissas.round(count) - mantissas) <= 1e-7 * mantissas] = count
    decimals = (digits - exponents).max(axis=-1, keepdims=True)
    significant = np.maximum(digits.max(axis=-1, keepdims=True), 2)
    units = np.maximum(10**-decimals, present * 10 ** (exponents - significant))
    wrong[doubtful] = gaps[doubtful] > units.sum(axis=-1) / 2 + _FLOAT32_GAP
    return wrong


def _precision(values: Any) -> float:
    """The machine epsilon of 16-bit floats, or 0 for any wider type."""
    dtype = getattr(values, "dtype", None)
    narrow = isinstance(dtype, np.dtype) and dtype.name in ("float16", "bfloat16")
    return float(jnp.finfo(dtype).eps) if narrow else 0.0


def table_size(table: Any) -> int:
    """The number of entries in all arrays of a table of any kind."""
    return sum(leaf.size for leaf in jax.tree.leaves(table))


def table_to_vector(table: Any) -> np.ndarray:
    """The concrete arrays of a table end to end: for a noisy one its links, then its leak."""
    return np.concatenate(jax.tree.leaves(table), axis=None)


def vector_to_table(vector: np.ndarray, like: Any) -> Any:
    """The inverse of `table_to_vector`: a table of the kind and shapes of `like`."""
    leaves, treedef = jax.tree.flatten(like)
    pairs = zip(split(vector, [leaf.size for leaf in leaves]), leaves, strict=True)
    return treedef.unflatten([part.reshape(leaf.shape) for part, leaf in pairs])


def permute(
    array: Array, orders: Mapping[int, Sequence[int] | None], axes: Sequence[int] | None = None
) -> Array:
    """`array` with its entries reordered along some axes, and then the axes themselves.

    Nodes that share an array and permute it alike share the result too.

    Args:
        orders: `{axis: the old position of each new entry}`. None leaves an axis as it is.
        axes: as for `np.transpose`.
    """
    # An axis of the wrong length is left for the check of shapes, which can say more.
    moves = tuple(
        (axis, tuple(order))
        for axis, order in orders.items()
        if order is not None
        and -array.ndim <= axis < array.ndim
        and array.shape[axis] == len(order)
    )
    if not moves and axes is None:
        return array

    def moved() -> Array:
        new = array
        for axis, order in moves:
            new = new.take(np.array(order), axis=axis)
        return new if axes is None else new.transpose(axes)

    if is_traced(array):
        return moved()
    variant = moves, tuple(axes or ())
    return _PERMUTED.fetch(np.asarray(array), lambda: seal(np.array(moved(), order="C")), variant)
