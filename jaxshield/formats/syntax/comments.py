"""The comments in a file's syntax, such as `// ...`, each kept with the block that it is about."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.syntax.strings import mask
from jaxshield.model.details import REMARK, ROW_LABELS, Part

_FIRST_WORD = re.compile(r"\S|\Z")
_TO_LINE_END = re.compile(r"[ \t;]*")
_WORD = re.compile(r"[^\W_]+")
_QUERY_MARK = re.compile(r"[?!]")
"""No tool puts these in a row label of its own accord, so they mark a person's comment."""


class _BlockEnd(NamedTuple):
    """Where a block ends, with the arguments of `Comments.block`."""

    end: int
    draft: Draft | None
    key: str
    tables: Sequence[range]


class Comments:
    """The comments of a text, and in `masked` the text without them (see `strings.mask`).

    A reader calls `block` for each block that it finds, and then `keep`. A comment belongs to the
    block that it is in or that ends on its line, or else to the next one.
    """

    def __init__(self, text: str, strings_and_comments: re.Pattern[str]) -> None:
        self._text, self._blocks = text, list[_BlockEnd]()
        self._found: list[tuple[int, str]] = []
        plain = not any(mark in text for mark in '"/%')  # As large BIF files are.
        self.masked = text if plain else mask(text, strings_and_comments, self._found)

    def block(
        self, end: int, draft: Draft | None = None, key: str = REMARK, tables: Sequence[range] = ()
    ) -> None:
        """Record a block that ends at the offset `end`.

        Args:
            draft: the node that it describes, or None for the network.
            key: the key of the parts that will hold its comments.
            tables: the offsets of its tables, where comments may be mere labels of rows.
        """
        if self._found and (rest := _TO_LINE_END.match(self._text, end)):
            self._blocks.append(_BlockEnd(rest.end(), draft, key, tables))

    def keep(self, drafts: Drafts, header: str = "") -> None:
        """Add the comments to the extras of their nodes, or of the network.

        A line that is the format's `header` is left out. So are the labels of rows, which would be
        wrong after an edit: the node only records that it had them, and the writer makes new ones.
        """
        if not self._found:
            return
        start = first.start() if (first := _FIRST_WORD.search(self.masked)) else 0
        lines = self._text[:start].split("\n")
        of_network = [
            "\n".join(line for line in lines if not header or line.strip() != header).strip()
        ]
        blocks = sorted(self._blocks, key=lambda block: block.end)
        blocks.append(_BlockEnd(len(self._text), None, REMARK, ()))
        ends, found = [block.end for block in blocks], defaultdict(list)
        for at, text in self._found:
            if at >= start:
                found[bisect_left(ends, at)].append((at, _closed(text)))
        for number, comments in found.items():
            _, draft, key, tables = blocks[number]
            if draft is None:
                of_network += [text for _, text in comments]
                continue
            in_tables = {(at, x) for at, x in comments if any(at in span for span in tables)}
            labels = _row_labels({text for _, text in in_tables}, draft, drafts)
            written = [x for at, x in comments if x not in labels or (at, x) not in in_tables]
            draft.keep([Part(key, text) for text in written])
            if labels:
                draft.keep([Part(ROW_LABELS, "")])
        drafts.parts[:0] = [Part(REMARK, text) for text in of_network if text]


def _closed(comment: str) -> str:
    """The comment, closed if the file ended inside it. Else it would hide what is written next."""
    cut = comment.startswith("/*") and not comment[2:].endswith("*/")
    return comment.rstrip() + " */" * cut


def _row_labels(comments: set[str], draft: Draft, drafts: Drafts) -> set[str]:
    """The comments that only name nodes and states, as Netica and Hugin label rows and columns."""
    if not comments:
        return comments
    texts = [part.text or "" for part in draft.parts if part.kind == "inputs"]
    for member in map(drafts.nodes.__getitem__, (*draft.parents, draft.name)):
        texts += [member.name, member.title or "", *map(str, member.states), *member.state_titles]
    known = set(_WORD.findall(" ".join(texts)))
    if others := set(_WORD.findall(" ".join(comments))) - known:
        # Netica cuts long names short, to the width of their column.
        others -= {word[:size] for word in known for size in range(min(len(word), 32))}
    others |= set(_QUERY_MARK.findall(" ".join(comments))).difference(" ".join(texts))
    return {
        text
        for text in comments
        if (words := _WORD.findall(text))
        and others.isdisjoint([*words, *_QUERY_MARK.findall(text)])
    }
