"""States that stand for numbers: bands of a measurement, and a value for each state."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import align
from jaxshield.model.arrays import as_array
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, LabelIndex, as_tuple, check_states, none_moved, text_key
from jaxshield.model.numerals import as_float
from jaxshield.tracing import Array, is_traced, namespace

OUTSIDE = -2
"""The code of a number that no band holds. That of a blank is -1."""


def number_text(number: float) -> str:
    """The shortest text that reads back as the number."""
    return repr(number + 0.0).removesuffix(".0")


class Bands(Frozen):
    """The states of a numeric node: the intervals between some edges. Iterating gives the labels.

    Args:
        edges: (bands + 1,) rising numbers. The outer two are included, and may be infinite.
        labels: one for each band. By default "110 to 120", or "< 110" and ">= 120" at an infinite
            end.
        closed: "left" puts a number on an inner edge in the band above it, "right" in the band
            below it.
        strict: False takes edges as Netica does. They may then fall, and one that is given twice
            makes a band of that number alone.

    Attributes:
        edges: a tuple of floats, one more than there are bands.
        labels: a tuple with the label of each band.
        closed: "left" or "right".
        middles: a tuple with the middle of each band, or None if one is infinite.
        span: the range of all bands as text, such as "from 0 to 20".

    Example:
        >>> bands = js.Bands([0, 10, 20])
        >>> bands.labels
        ('0 to 10', '10 to 20')
        >>> bands.codes([0, 10, 20, np.nan, 21]).tolist()
        [0, 1, 1, -1, -2]
    """

    edges: tuple[float, ...]
    labels: tuple[Label, ...]
    closed: str

    def __init__(
        self,
        edges: Any,
        labels: Sequence[Label] | None = None,
        closed: str = "left",
        *,
        strict: bool = True,
    ) -> None:
        if closed not in ("left", "right"):
            raise ModelError(f'Bands are closed on the "left" or the "right", not {closed!r}.')
        edges = _check_edges(edges, strict)
        if labels is None:
            labels = [_label(*pair, closed) for pair in pairwise(edges)]
        labels = check_states(as_tuple(labels, "The labels of bands"), "Bands")
        if len(labels) != len(edges) - 1:
            raise ModelError(
                f"{len(edges)} edges make {len(edges) - 1} bands, but there are {len(labels)} "
                "labels. Give one label for each band."
            )
        self.__dict__.update(edges=edges, labels=labels, closed=closed)

    def codes(self, numbers: Any) -> Array:
        """The position of each number's band, in the shape of `numbers`, which may be traced.

        NaN gives -1, and a number that no band holds gives -2. The edges are rounded to the
        precision of the numbers, so that the float32 0.7 lies on the edge 0.7.
        """
        xp = namespace(numbers)
        numbers = xp.asarray(numbers)
        if not xp.issubdtype(numbers.dtype, xp.floating):
            numbers = numbers.astype(float)
        with np.errstate(over="ignore"):
            edges = np.sort(self.edges).astype(numbers.dtype)
        side = "right" if self.closed == "left" else "left"
        codes = xp.searchsorted(edges[1:-1], numbers, side=side)
        for point in np.flatnonzero(np.diff(np.sort(self.edges)) == 0).tolist():
            codes = xp.where(numbers == edges[point], point, codes)
        if self.edges[0] > self.edges[-1]:
            codes = len(self) - 1 - codes
        inside = (numbers >= edges[0]) & (numbers <= edges[-1])
        return xp.where(inside, codes, xp.where(xp.isnan(numbers), -1, OUTSIDE))

    @property
    def middles(self) -> tuple[float, ...] | None:
        """The middle of each band, or None if one of them is infinite."""
        if not all(map(math.isfinite, self.edges)):
            return None
        return tuple([low / 2 + high / 2 for low, high in pairwise(self.edges)])

    @property
    def span(self) -> str:
        """The numbers that the bands hold, for a message."""
        return f"from {number_text(min(self.edges))} to {number_text(max(self.edges))}"

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Label]:
        return iter(self.labels)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Bands)
            and (self.edges, self.closed) == (other.edges, other.closed)
            and repr(self.labels) == repr(other.labels)  # The label True is not the label 1.
        )

    def __hash__(self) -> int:
        return hash(self.edges)

    def __repr__(self) -> str:
        arguments = [f"[{', '.join(map(number_text, self.edges))}]"]
        if self.labels != tuple(_label(*pair, self.closed) for pair in pairwise(self.edges)):
            arguments.append(f"labels={list(self.labels)}")
        arguments += ["closed='right'"] * (self.closed == "right")
        arguments += ["strict=False"] * any(low >= high for low, high in pairwise(self.edges))
        return f"Bands({', '.join(arguments)})"


def _check_edges(edges: Any, strict: bool) -> tuple[float, ...]:
    what = "The edges of bands"
    if not is_traced(edges):
        # Through NumPy, the items of a Series or a JAX array keep their precision.
        edges = as_tuple(np.asarray(edges) if getattr(edges, "ndim", 0) else edges, what)
    array = as_array(edges, what)
    if is_traced(array) or array.ndim != 1 or len(array) < 2:
        raise ModelError(f"{what} must be a list of two or more concrete numbers, not {edges!r}.")
    found = tuple(map(as_float, array if np.isnan(array).any() else edges))
    rising = found if strict or found[0] <= found[-1] else found[::-1]
    steps = [low < high or (low == high and not strict) for low, high in pairwise(rising)]
    if not all(steps) or any(a == b for a, b in zip(rising, rising[2:], strict=False)):
        raise ModelError(
            f"{what} must increase, but are {listing(found)}. Sort them, and list each once."
        )
    return found


def _label(first: float, second: float, closed: str) -> str:
    """The default label of the band between two edges."""
    low, high = sorted([first, second])
    if low == high:
        return number_text(low)
    if math.isinf(low) and math.isfinite(high):
        return f"{'<' if closed == 'left' else '<='} {number_text(high)}"
    if math.isinf(high) and math.isfinite(low):
        return f"{'>=' if closed == 'left' else '>'} {number_text(low)}"
    return f"{number_text(first)} to {number_text(second)}"


class NumericStates(Frozen, tuple[Label, ...]):
    """A node's labels, with its bands or the values that it was given.

    It is a tuple of the labels, so whatever is handed a node's states can read numbers too.
    """

    bands: Bands | None
    values: tuple[float, ...] | None

    @classmethod
    def of(
        cls, labels: Sequence[Label], bands: Bands | None, values: tuple[float, ...] | None
    ) -> Self:
        states = cls(labels)
        vars(states).update(bands=bands, values=values)
        return states

    @cached_property
    def key(self) -> str:
        """Text that distinguishes these states from others with the same labels."""
        edges, closed = ((), "") if self.bands is None else (self.bands.edges, self.bands.closed)
        # Bytes, as writing many floats in decimal is slow. Adding 0.0 turns -0.0 into 0.0.
        numbers = [np.add(part, 0.0).tobytes().hex() for part in (edges, self.values or ())]
        return " ".join([*numbers, closed])


def numeric_states(states: Any, name: str, values: Any = None) -> tuple[Label, ...]:
    """The checked states of the node `name`, from labels, `Bands` or another node's states.

    The result is a plain tuple, or `NumericStates` if there are bands or `values`.
    """
    if values is None and type(states) in (list, tuple):
        return check_states(states, name)
    bands = states if isinstance(states, Bands) else bands_of(states)
    labels = check_states(states, name)
    values = given_values(states) if values is None else _check_values(values, labels, name)
    return labels if bands is None and values is None else NumericStates.of(labels, bands, values)


def _check_values(values: Any, labels: Sequence[Label], name: str) -> tuple[float, ...]:
    what = f"The values of {name!r}"
    array = as_array(align(values, {name: labels}, what), what)
    if is_traced(array) or array.shape != (len(labels),) or not np.isfinite(array).all():
        raise ModelError(
            f"{what} must be one finite, concrete number for each of its {len(labels)} states, "
            f"not {values!r}."
        )
    return tuple(array.tolist())


def bands_of(states: Any) -> Bands | None:
    """The bands that a node's states stand for, if they do."""
    return states.bands if type(states) is NumericStates else None


def given_values(states: Any) -> tuple[float, ...] | None:
    """The values that were given for a node's states, if any were."""
    return states.values if type(states) is NumericStates else None


def values_of(states: Sequence[Label]) -> tuple[float, ...] | None:
    """A number for each state: those given, else the bands' middles, else numeric labels."""
    if (values := given_values(states)) is not None:
        return values
    if (bands := bands_of(states)) is not None:
        return bands.middles
    keys = [label if isinstance(label, int) else text_key(label) for label in states]
    return None if any(isinstance(key, str) for key in keys) else tuple(map(float, keys))


def inherit_numbers(old: tuple[Label, ...], new: tuple[Label, ...]) -> tuple[Label, ...]:
    """The labels `new`, with whatever bands and values of the states `old` still apply to them.

    Values follow their labels, or their positions if the labels are renamed. Bands are kept as long
    as they stay neighbours, in rising or falling order. States that have numbers keep theirs.
    """
    if type(old) is not NumericStates or type(new) is NumericStates:
        return new
    found = list(map(LabelIndex(old).find, new))
    if len(new) == len(old) and none_moved(found):
        found = range(len(old))
    places = [place for place in found if place is not None]
    if len(set(places)) < len(new):
        return new
    bands, values = None, values_of(old)
    values = tuple([values[place] for place in places]) if values else None
    if old.bands is not None and set(np.diff(places).tolist()) in (set(), {1}, {-1}):
        edges = old.bands.edges[min(places) : max(places) + 2]
        edges = edges[::-1] if places[0] > places[-1] else edges
        bands = Bands(edges, new, old.bands.closed, strict=False)
        values = old.values and values
    return new if bands is None and values is None else NumericStates.of(new, bands, values)
