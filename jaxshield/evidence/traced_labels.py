"""Turning traced labels into state positions, with a few operations for any number of nodes."""

from collections.abc import Mapping
from decimal import Decimal

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.errors import EvidenceError, listing
from jaxshield.evidence.cases import BLANK
from jaxshield.model.labels import LabelIndex, text_key
from jaxshield.model.variables import Variables


def encode_traced(
    variables: Variables, labels: Mapping[int, jax.Array], rows: int
) -> tuple[list[int], list[jax.Array]]:
    """The variables in a new order, and their codes in blocks, each (rows, some variables).

    NaN is a blank, as it is in a table. Any other value that is no label gets a code out of range,
    for which the engine gives NaN.
    """
    alike: dict[tuple[LabelIndex, np.dtype, int], list[int]] = {}
    for number, value in labels.items():
        key = variables.state_indexes[number], value.dtype, value.ndim
        alike.setdefault(key, []).append(number)
    blocks = []
    for (states, _, ndim), numbers in alike.items():
        arrays = [labels[number] for number in numbers]
        values = jax.lax.concatenate(arrays, 0) if ndim else jnp.stack(arrays)
        values = values.reshape(len(numbers), rows if ndim else 1)
        codes = _encode(values, states, variables.names[numbers[0]])
        blocks.append(jnp.broadcast_to(codes.T, (rows, len(numbers))))
    return [number for numbers in alike.values() for number in numbers], blocks


def _encode(values: jax.Array, states: LabelIndex, name: str) -> jax.Array:
    floating = jnp.issubdtype(values.dtype, np.floating)
    if floating and values.dtype.itemsize < 4:
        values = values.astype(np.float32)
    if not (known := _values_of(states, values.dtype)):
        raise EvidenceError(
            f"A traced {values.dtype} is not a state of {name!r}, whose labels are "
            f"{listing(states.labels)}. For traced state positions use Cases(names, codes), and "
            "for weights Likelihood(weights)."
        )
    # Every state has a code below this one, so the least is that of the state that matches.
    unknown = np.int32(len(states.labels))
    matches = values[..., None] == np.array([[list(known.values())]], values.dtype)
    codes = jnp.where(matches, np.array([[list(known)]], np.int32), unknown).min(axis=-1)
    return jnp.where(jnp.isnan(values), np.int32(BLANK), codes) if floating else codes


def _values_of(states: LabelIndex, dtype: np.dtype) -> dict[int, np.generic]:
    """`{position: value}` for the states that a concrete value of this type could stand for."""
    numbers = [key for key in map(text_key, states.labels) if isinstance(key, Decimal)]
    if dtype.kind == "b":
        candidates = [False, True]
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        candidates = [int(number) for number in numbers if limits.min <= number <= limits.max]
    elif dtype.kind == "f":
        candidates = [float(n) for n in numbers if abs(n) <= float(np.finfo(dtype).max)]
    else:
        candidates = []
    values = np.array(candidates, dtype)
    return {position: v for v in values if (position := states.find(v)) is not None}
