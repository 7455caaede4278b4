"""The *levels* of a numeric node, as Netica calls them: the edges of bands, or values of states."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from jaxshield.model.bands import Bands, NumericStates, number_text
from jaxshield.model.labels import Label

Levels = tuple[tuple[float, ...] | None, tuple[float, ...] | None]
"""The edges of a node's bands, and the values of its states. Either may be absent."""

_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)


def with_numbers(
    labels: Sequence[Label],
    edges: Sequence[float] | None,
    values: Sequence[float] | None,
    closed: str = "left",
) -> tuple[Label, ...]:
    """The labels as states that carry bands, values or both. ValueError if these do not fit."""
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
    """The levels as the labels spell them, or None if the labels are not just their levels.

    A reader labels states that have no names by the file's spelling of their levels, as in "1.50"
    or "0 to 10". Writing the levels in the same words, without names, gives the same labels back.

    Args:
        numbers: the values, or the edges, of which there is one more than there are labels.
        infinity: the format's word for it.
        between: what stands between the two edges in the label of a band.
    """
    words = made = list(map(str, labels))
    if len(numbers) > len(labels):
        words = [text.partition(between)[0] for text in made] + [made[-1].rpartition(between)[2]]
        made = [f"{low}{between}{high}" for low, high in pairwise(words)]
    usual = level_words(numbers, infinity)
    same = all(
        word == standard or (_DECIMAL.fullmatch(word) and float(word) == number)
        for word, standard, number in zip(words, usual, numbers, strict=True)
    )
    return words if same and made == list(labels) else None
