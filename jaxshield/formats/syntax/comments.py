"""The comments in a file's syntax, such as `// ...`, each kept with the block that it is about."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from typing import NamedTuple

from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.syntax.strings import mask
from jaxshield.model.details import REMARK, ROW_LABELS, Part

_FIRST_WORD = re.compile(r"\S|\Z")
_TO_LINE_END = re.compile(r"[ \t;]*")
_WORD = re.compile(r"[^\W_]+")


class _Place(NamedTuple):
    end: int
    draft: Draft | None
    key: str
    tables: float


class Comments:
    """The comments of a text, and the text without them, which is `masked`.

    A comment belongs to the block that it is in or shares a line with, or else to the next one.
    """

    def __init__(self, text: str, strings_and_comments: re.Pattern[str]) -> None:
        self._text, self._places = text, list[_Place]()
        self._found: list[tuple[int, str]] = []
        plain = not any(mark in text for mark in '"/%')  # As large BIF files are.
        self.masked = text if plain else mask(text, strings_and_comments, self._found)

    def block(
        self, end: int, draft: Draft | None = None, key: str = REMARK, tables: float = math.inf
    ) -> None:
        """Record where a block of a node, or else of the network, ends, and its tables start."""
        if self._found and (rest := _TO_LINE_END.match(self._text, end)):
            self._places.append(_Place(rest.end(), draft, key, tables))

    def keep(self, drafts: Drafts, header: str = "") -> None:
        """Give each node and the network their comments. The format's `header` is none."""
        if not self._found:
            return
        start = first.start() if (first := _FIRST_WORD.search(self.masked)) else 0
        lines = self._text[:start].split("\n")
        own = ["\n".join(line for line in lines if not header or line.strip() != header).strip()]
        places = sorted(self._places, key=lambda place: place.end)
        places.append(_Place(len(self._text), None, REMARK, math.inf))
        ends, found = [place.end for place in places], defaultdict(list)
        for at, text in self._found:
            if at >= start:
                found[bisect_left(ends, at)].append((at, _closed(text)))
        for number, comments in found.items():
            _, draft, key, tables = places[number]
            if draft is None:
                own += [text for _, text in comments]
                continue
            labels = _labels({text for at, text in comments if at > tables}, draft, drafts)
            draft.keep([Part(key, x) for at, x in comments if at < tables or x not in labels])
            draft.keep([Part(ROW_LABELS, "")] * bool(labels))
        drafts.parts[:0] = [Part(REMARK, text) for text in own if text]


def _closed(comment: str) -> str:
    """A comment that the end of the file cut short would hide what is written after it."""
    cut = comment.startswith("/*") and not comment[2:].endswith("*/")
    return comment.rstrip() + " */" * cut


def _labels(comments: set[str], draft: Draft, drafts: Drafts) -> set[str]:
    """The comments that only name nodes and states, as Netica and Hugin label rows and columns."""
    if not comments:
        return comments
    texts = [part.text or "" for part in draft.parts if part.kind == "inputs"]
    for member in map(drafts.nodes.__getitem__, (*draft.parents, draft.name)):
        texts += [member.name, member.title or "", *map(str, member.states), *member.state_titles]
    known = set(_WORD.findall(" ".join(texts)))
    if others := set(_WORD.findall(" ".join(comments))) - known:
        # Netica cuts long names short.
        others -= {word[:size] for word in known for size in range(min(len(word), 32))}
    return {
        text for text in comments if (words := _WORD.findall(text)) and others.isdisjoint(words)
    }
