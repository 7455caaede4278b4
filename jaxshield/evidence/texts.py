"""Many cells of a file in one array of bytes, as a Python string for each would be slow."""

from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from jaxshield.segments import ranges

_NEWLINE, _QUOTE, _SPACE, _LAST_SIGN = b'\n" ~'


class Texts:
    """A sequence of texts without line feeds. Text i is `chars[starts[i]:stops[i]]` in UTF-8."""

    def __init__(self, chars: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        self.chars, self.starts, self.stops = chars, starts, stops

    @classmethod
    def of_lines(cls, lines: bytes) -> Self:
        """The inverse of `lines`."""
        chars = np.frombuffer(lines, np.uint8)
        stops = np.flatnonzero(chars == _NEWLINE)
        return cls(chars, np.append(0, stops + 1)[:-1], stops)

    def lines(self) -> bytes:
        """The texts, each followed by a line feed."""
        sizes = self.stops - self.starts + 1
        chars = self.chars[ranges(self.starts, sizes)]
        chars[sizes.cumsum() - 1] = _NEWLINE
        return chars.tobytes()

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, places: slice | np.ndarray) -> "Texts":
        return Texts(self.chars, self.starts[places], self.stops[places])

    def __iter__(self) -> Iterator[str]:
        return iter(self.lines().decode().split("\n")[:-1])


def as_lines(cells: Texts | Iterable[str]) -> bytes:
    """`Texts.lines` of any cells. A line feed within a cell becomes a carriage return."""
    if isinstance(cells, Texts):
        return cells.lines()
    return "\n".join([*[cell.replace("\n", "\r") for cell in cells], ""]).encode(errors="replace")


def plain_cells(text: str, separator: str, width: int, longest: int) -> Texts | None:
    """The cells of some whole lines, row after row, or None unless all the lines are plain.

    A plain line can be read by cutting it at each separator. It has `width` cells of at most
    `longest` bytes, of which some start with a visible ASCII character. No cell starts with a
    space, and quotes only stand around a whole cell.
    """
    data = text.encode().replace(b"\r\n", b"\n") if "\r" in text else text.encode()
    if b"\r" in data or not separator.isascii() or separator == " ":
        return None
    chars = np.frombuffer(data.removesuffix(b"\n") + b"\n", np.uint8)
    feeds = chars == _NEWLINE
    stops = np.flatnonzero(feeds | (chars == ord(separator)))
    if len(stops) != width * np.count_nonzero(feeds) or not feeds[stops[width - 1 :: width]].all():
        return None
    starts = np.append(0, stops[:-1] + 1)
    if (chars[starts] == _SPACE).any() or (stops - starts).max() > longest:
        return None
    if b'"' in data:
        quoted = (chars[starts] == _QUOTE) & (chars[stops - 1] == _QUOTE) & (stops - starts > 1)
        if 2 * np.count_nonzero(quoted) != data.count(b'"'):
            return None
        starts, stops = starts + quoted, stops - quoted
    first = chars[starts]
    filled = (starts < stops) & (first > _SPACE) & (first <= _LAST_SIGN)
    return Texts(chars, starts, stops) if filled.reshape(-1, width).any(axis=1).all() else None
