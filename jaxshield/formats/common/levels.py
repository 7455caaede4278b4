"""Edges of bands and values of states, as files list them."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from jaxshield.model.bands import Bands, NumericStates, number_text
from jaxshield.model.labels import Label

Levels = tuple[tuple[float, ...] | None, tuple[float, ...] | None]
"""The edges of a node's bands, and the values of its states."""

_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)


def with_numbers(
    labels: Sequence[Label],
    edges: Sequence[float] | None,
    values: Sequence[float] | None,
    closed: str = "left",
) -> tuple[Label, ...]:
    """States with these numbers. Raises ValueError if they do not fit."""
    if values is not None:
        values = tuple(map(float, values))
        if len(values) != len(labels) or not all(map(math.isfinite, values)):
            raise ValueError("each state needs one finite number")
    if edges is None:
        return tuple(labels) if values is None else NumericStates.of(labels, None, values)
    bands = Bands(list(map(float, edges)), list(labels), closed, strict=False)
    return NumericStates.of(labels, bands, values)


def rising(numbers: Sequence[float], strictly: bool = True) -> bool:
    """Whether each number is above the last, or if not `strictly`, at least equal to it."""
    return all(a < b or (a == b and not strictly) for a, b in pairwise(numbers))


def level_words(numbers: Sequence[float], infinity: str) -> list[str]:
    """Numbers as a format spells them, with its word for infinity."""
    return [number_text(number).replace("inf", infinity) for number in numbers]


def words_in_labels(
    labels: Sequence[Label], numbers: Sequence[float], infinity: str, between: str
) -> list[str] | None:
    """The words for some levels from which a reader makes these very labels, if there are any.

    States without names are labelled with the file's own spelling of their levels, such as "1.50".
    """
    words = made = list(map(str, labels))
    if len(numbers) > len(labels):
        words = [text.partition(between)[0] for text in made] + [made[-1].rpartition(between)[2]]
        made = [f"{low}{between}{high}" for low, high in pairwise(words)]
    usual = level_words(numbers, infinity)
    same = all(
        word == own or (_DECIMAL.fullmatch(word) and float(word) == number)
        for word, own, number in zip(words, usual, numbers, strict=True)
    )
    return words if same and made == list(labels) else None
