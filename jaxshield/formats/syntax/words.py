"""The words of a file as numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshield.formats.common.limits import ParseError, check_limit
from jaxshield.formats.syntax.strings import excerpt


def numbers(words: Sequence[str], at: int) -> np.ndarray:
    """Words as a vector of float64. One that is no number is refused by its text."""
    try:
        return np.fromiter(map(float, words), np.float64, len(words))
    except (ValueError, TypeError) as error:
        word = str(error).rpartition(": ")[2].strip("'")
        raise ParseError(f"Expected a real number such as 0.25, not {excerpt(word)}.", at) from None


def split_list(text: str) -> list[str]:
    """The words of a list, however it is bracketed."""
    return text.replace("(", " ").replace(")", " ").replace(",", " ").split()


def whole_number(word: str, at: int) -> int:
    """A word as a count or an index."""
    if not (word.isascii() and word.isdigit()):
        raise ParseError(f"Expected a whole number, not {excerpt(word)}.", at)
    check_limit(len(word), 18, "digits in a whole number", at)
    return int(word)


def point(words: Sequence[Any]) -> tuple[float, float] | None:
    """Two words or numbers as a position, or None: a bad one is no reason to refuse a model."""
    try:
        x, y = map(float, words)
    except (ValueError, TypeError, OverflowError):
        return None
    return (x, y) if math.isfinite(x + y) else None
