"""What is particular to pyAgrum: its numeric variables, and its order of axes.

It writes a variable into XMLBIF, and builds one, in its "fast" syntax. `[0,5,10]` lists the edges
of bands, which it calls ticks, and a band holds its lower edge. With `+` in front the variable is
empirical: numbers past the outer ticks fall in the outer bands. `{1|2.5}` lists values. `[1,5]` is
a range of integers.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from jaxshield.formats.common.levels import Levels, rising
from jaxshield.model.bands import Bands, bands_of, given_values, number_text, values_of
from jaxshield.model.labels import Label
from jaxshield.text import notify

_DOMAIN = re.compile(r"(\+?)\[([^,\]]+(?:,[^,\]]+){2,})\]$|\{([^}]+)\}$")
_START = re.compile(r"[\[(]?([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", re.ASCII)
_OUTER = re.compile(r"\(([^;]+);.*;([^;]+)\)")


def numbers_in(fast: str) -> Levels:
    """The edges and values in the fast syntax of a variable, if it has any beside its labels."""
    if not (match := _DOMAIN.search(fast)):
        return None, None
    try:
        found = tuple(map(float, re.split("[,|]", match[2] or match[3])))
    except ValueError:
        return None, None
    return (None, found) if match[3] else banded(found, empirical=bool(match[1]))


def banded(ticks: Sequence[float], empirical: bool) -> Levels:
    """The levels of a discretised variable.

    An empirical one has infinite outer edges, and the middles between its ticks as values.
    """
    if not empirical:
        return tuple(ticks), None
    return (-math.inf, *ticks[1:-1], math.inf), tuple(a / 2 + b / 2 for a, b in pairwise(ticks))


def domain(states: Sequence[Label]) -> str:
    """The fast syntax for some states, or "" if pyAgrum can only list their labels.

    Its numeric variables have no labels but their numbers, so states with names stay labelled.
    """
    if len(states) < 2:
        return ""
    if bands := bands_of(states):
        ticks = _ticks(bands.edges, f"{states[0]}{states[-1]}")
        empirical = "+" * (ticks != bands.edges)
        fits = rising(ticks) and _unnamed(bands)
        return f"{empirical}[{','.join(map(number_text, ticks))}]" if fits else ""
    values, shown = given_values(states) or (), values_of(tuple(states)) or ()
    # pyAgrum's labels have seven digits.
    near = [math.isclose(a, b, rel_tol=1e-6) for a, b in zip(values, shown, strict=False)]
    if near and all(near) and rising([float(f"{value:.7g}") for value in values]):
        return f"{{{'|'.join(map(number_text, values))}}}"
    return ""


def _unnamed(bands: Bands) -> bool:
    """Whether the labels are the default ones, or stay evidence for their bands in pyAgrum.

    It reads a label as the number that it starts with.
    """
    starts = [_START.match(label) if isinstance(label, str) else None for label in bands.labels]
    spans = zip(starts, pairwise(bands.edges), strict=True)
    works = all(start and low <= float(start[1]) < high for start, (low, high) in spans)
    return works or bands.labels == Bands(bands.edges, closed=bands.closed, strict=False).labels


def _ticks(edges: tuple[float, ...], ends: str) -> tuple[float, ...]:
    """The edges with finite numbers in place of infinite ends.

    If the first and last label, joined in `ends`, came from pyAgrum, they hold its outer ticks.
    Otherwise each outer band is made as wide as the mean of the others.
    """
    low, *inner, high = edges
    if math.isinf(low) and math.isinf(high) and (outer := _OUTER.fullmatch(ends)):
        try:
            return float(outer[1]), *inner, float(outer[2])
        except ValueError:
            pass
    step = (inner[-1] - inner[0]) / max(len(inner) - 1, 1) or max(abs(inner[0]), 1.0)
    return (
        inner[0] - step if low == -math.inf else low,
        *inner,
        inner[-1] + step if high == math.inf else high,
    )


def warn_of_axis_order() -> None:
    """Give notice of a file whose tables are not read as its format prescribes."""
    notify(
        "pyAgrum wrote this file, and orders the axes of its tables against the format. They are "
        "read in pyAgrum's order. To be sure of them, convert the model with from_pyagrum."
    )
