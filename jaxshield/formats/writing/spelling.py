"""Names, labels and text as a format allows them."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from jaxshield.display import one_line
from jaxshield.model.expansion import (
    fresh_name,
)
from jaxshield.model.labels import Label

_UNWRITABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
"""The characters that XML or UTF-8 cannot hold."""
_SIGNS = str.maketrans({"<": "lt_", ">": "gt_", "=": "eq_", "+": "_plus", "%": "_pct"})


def allowed_spellings(
    labels: Sequence[Label], allowed: Callable[[str], Any], prefix: str
) -> tuple[str, ...]:
    """A distinct word for each label: its own text where that is `allowed`.

    Any other is reduced to ASCII letters, digits and underscores, as "<5" to "lt_5". It gets
    `prefix` if it would not start with a letter or is a keyword, and a number if it is taken.
    """
    texts = list(map(str, labels))
    reserved = set(texts)
    words: dict[str, None] = {}
    for text in texts:
        if text in words or not allowed(text):
            letters = unicodedata.normalize("NFKD", text.translate(_SIGNS))
            letters = "".join(c for c in letters if not unicodedata.combining(c))
            stem = re.sub(r"[^A-Za-z0-9]+", "_", letters).strip("_")[:22]
            stem = stem if stem[:1].isalpha() and allowed(stem) else prefix + stem
            text = fresh_name(stem if stem not in reserved else f"{stem}_{len(words)}", reserved)
            reserved.add(text)
        words[text] = None
    return tuple(words)


def writable(text: str) -> str:
    """A comment as a file can hold it: with its lines and tabs, but no other control characters."""
    return _UNWRITABLE.sub(" ", text)


def printable(text: str) -> str:
    """A title or label as a file can hold it: on one line, and without outer spaces."""
    return one_line(text).strip()
