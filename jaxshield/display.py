"""Printing results as tables, in a terminal and in a notebook.

Output is cut to a bounded size. Names and labels are escaped, so they cannot act as control
characters or as HTML.
"""

import math
from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice
from typing import NamedTuple

MOST_ROWS = 40
"""The most rows of a printed table."""
MOST_ITEMS = 8
"""The most names or states that are listed in one place."""

_ROUNDING = 1e-14
"""A probability this near to 1 may differ from it by the rounding of a sum alone."""

_CELL = "text-align:left;vertical-align:top;padding:2px 10px"
_TRACK = "display:inline-block;width:80px;height:9px;margin-right:6px;background:#8883"


def probability_text(value: float, decimals: int = 4, *, signed: bool = False) -> str:
    """A probability with so many decimals, unless those would hide how rare it or its opposite is.

    Args:
        signed: put a sign before it, as for a change in a probability.

    Example:
        >>> [probability_text(p) for p in (0.25, 0, 3e-8, 0.99999997, 1)]
        ['0.2500', '0.0000', '3e-08', '0.99999997', '1.0000']
    """
    value, sign = float(value), "+" * signed
    rare, gap = 10.0 ** -max(decimals - 1, 2), 1 - abs(value)
    if 0 < abs(value) < rare:
        return f"{value:{sign}.3g}"
    if _ROUNDING < gap < 10.0**-decimals:
        return f"{value:{sign}.{min(math.ceil(-math.log10(gap)) + 1, 15)}f}".rstrip("0")
    return f"{value:{sign}z.{decimals}f}"


def short_probability(value: float, digits: int = 4) -> str:
    """A probability with at most so many significant digits, unless those would round it to 1."""
    text = f"{value:z.{digits}g}"
    return probability_text(value, digits) if text == "1" and 1 - value > _ROUNDING else text


class Bar(NamedTuple):
    """A cell that holds a probability. A notebook draws it too."""

    value: float
    decimals: int = 4

    def __str__(self) -> str:
        return probability_text(self.value, self.decimals)


def one_line(text: str) -> str:
    """The text with a space for each line break or other control character."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def clip(value: object, most: int = 40) -> str:
    """A name or label on one line, without control characters, and cut in the middle if long."""
    text = str(value)
    if len(text) > most:
        # Keep the end too, which is often all that tells generated names apart.
        text = text[: most - most // 3 - 1] + "…" + text[-(most // 3) :]
    return one_line(text)


def some(items: Sequence[object], most: int = MOST_ITEMS) -> str:
    """The first few of a list of names or labels."""
    rest = [f"... ({len(items):,} in all)"] * (len(items) > most)
    return ", ".join([*map(clip, items[:most]), *rest])


def more(total: int, what: str, shown: int = MOST_ROWS) -> list[str]:
    """A list of one line such as "... and 5 more nodes", or of none if all `total` are `shown`."""
    return [f"... and {total - shown:,} more {what}".strip()] * (total > shown)


def first(items: Iterable) -> list:
    """The first `MOST_ROWS` items."""
    return list(islice(items, MOST_ROWS))


def aligned(rows: Iterable[Sequence[object]]) -> list[str]:
    """Rows of cells as lines of text, in columns."""
    table = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]


class Sheet(NamedTuple):
    """A title, a table and some closing lines. Any of them may be empty."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str | Bar]] = ()
    notes: Sequence[str] = ()

    def text(self) -> str:
        """In columns, for a terminal."""
        lines = aligned([row for row in (self.header, *self.rows) if row])
        if self.title:
            return "\n  ".join([self.title, *lines, *self.notes])
        return "\n".join([*lines, *self.notes])

    def html(self) -> str:
        """As a table, for a notebook."""
        rows = [_row("th", self.header)] * bool(self.header)
        rows += [_row("td", row) for row in self.rows]
        title = f"<div><b>{escape(self.title)}</b></div>" * bool(self.title)
        table = f"<table>{''.join(rows)}</table>" * bool(self.rows)
        notes = "".join(f"<div>{escape(note)}</div>" for note in self.notes)
        # Without these classes, notebooks typeset whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{title}{table}{notes}</div>'


def _row(tag: str, cells: Sequence[str | Bar]) -> str:
    inner = "".join(f'<{tag} style="{_CELL}">{_cell(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"


def _cell(cell: str | Bar) -> str:
    if not isinstance(cell, Bar):
        return escape(cell)
    percent = 100 * cell.value if cell.value > 0 else 0
    fill = f"display:block;width:{percent:.1f}%;height:100%;background:#3572b0"
    return f'<span style="{_TRACK}"><span style="{fill}"></span></span>{cell}'
