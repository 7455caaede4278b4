"""State positions as labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshield.errors import OptionError
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced


def labels_of(variables: Variables, names: Sequence[str], codes: Array) -> dict[str, Any]:
    """`{name: label}` for codes (names,), or arrays of labels for (..., names). None for -1."""
    if is_traced(codes):
        raise OptionError("Labels cannot be traced. Use .codes, or return the whole result.")
    choices = [(*variables[name], None) for name in names]
    if codes.ndim == 1:
        labels = list(map(tuple.__getitem__, choices, codes.tolist()))
    else:
        pairs = zip(choices, np.moveaxis(np.asarray(codes), -1, 0), strict=True)
        labels = [np.array(states, dtype=object)[column] for states, column in pairs]
    return dict(zip(names, labels, strict=True))
