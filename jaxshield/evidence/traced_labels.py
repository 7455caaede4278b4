"""Turning traced labels into state positions, with a few operations for any number of nodes."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.errors import EvidenceError, listing
from jaxshield.evidence.cases import BLANK
from jaxshield.evidence.numeric import band_codes, numeric_labels
from jaxshield.model.bands import OUTSIDE
from jaxshield.model.labels import LabelIndex
from jaxshield.model.variables import Variables


def encode_traced(
    variables: Variables, labels: Mapping[int, jax.Array], rows: int
) -> tuple[list[int], list[jax.Array]]:
    """The codes of `{variable: traced labels}`, each () or (rows,).

    Variables with the same states and type of array are encoded together. NaN is a blank, as it is
    in a table. Any other value that is no label and in no band gets a code out of range, for which
    the engine gives NaN.

    Returns:
        The variables in a new order, and their codes in blocks, each (rows, some variables).
    """
    groups: dict[tuple[LabelIndex, np.dtype, int], list[int]] = {}
    for number, value in labels.items():
        key = variables.state_indexes[number], value.dtype, value.ndim
        groups.setdefault(key, []).append(number)
    blocks = []
    for (states, _, ndim), numbers in groups.items():
        arrays = [labels[number] for number in numbers]
        values = jax.lax.concatenate(arrays, 0) if ndim else jnp.stack(arrays)
        values = values.reshape(len(numbers), rows if ndim else 1)
        codes = _encode(values, states, variables.names[numbers[0]])
        blocks.append(jnp.broadcast_to(codes.T, (rows, len(numbers))))
    return [number for numbers in groups.values() for number in numbers], blocks


def _encode(values: jax.Array, states: LabelIndex, name: str) -> jax.Array:
    floating = jnp.issubdtype(values.dtype, np.floating)
    if floating and values.dtype.itemsize < 4:
        values = values.astype(np.float32)
    unknown = np.int32(len(states.labels))
    if states.bands is not None and values.dtype.kind in "fiu":
        codes = band_codes(values, states)
        return jnp.where(codes == OUTSIDE, unknown, codes).astype(np.int32)
    if not (known := numeric_labels(states, values.dtype)):
        raise EvidenceError(
            f"A traced {values.dtype} is not a state of {name!r}, whose labels are "
            f"{listing(states.labels)}. For traced state positions use Cases(names, codes), and "
            "for weights Likelihood(weights)."
        )
    # Every state has a code below `unknown`, so the least is that of the state that matches.
    matches = values[..., None] == np.array([[list(known.values())]], values.dtype)
    codes = jnp.where(matches, np.array([[list(known)]], np.int32), unknown).min(axis=-1)
    return jnp.where(jnp.isnan(values), np.int32(BLANK), codes) if floating else codes
