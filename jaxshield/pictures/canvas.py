"""What all pictures share: the figure, its colours, literal text, and saving."""

from functools import lru_cache
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from jaxshield.errors import FormatError, listing
from jaxshield.formats.atomic import replacing

BLUE, ORANGE, INK, GREY, TRACK = "#3572b0", "#e08a1e", "#1d232a", "#6b7480", "#e9ecf0"

LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties without which Matplotlib would typeset a name with dollar signs."""

_SUFFIXES = (".png", ".svg", ".pdf", ".eps", ".jpg", ".jpeg", ".webp")
_DPI = 144
"""The usual resolution, in dots per inch."""
_MOST_PIXELS_ACROSS = 6000
"""The most pixels on the longer side. A larger picture gets a lower resolution."""


class Picture(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def new_picture(width: float, height: float) -> Picture:
    """A white figure of a size in inches, at a resolution that keeps a large one in memory."""
    dpi = min(_DPI, _MOST_PIXELS_ACROSS / max(width, height))
    return Picture((width, height), dpi, facecolor="white")


def ordered_colours(count: int) -> list[Any]:
    """Colours for states, which run from dark to light in their order."""
    shades = mpl.colormaps["viridis"].resampled(100)
    return [BLUE] if count == 1 else [shades(10 + 75 * n // (count - 1)) for n in range(count)]


def text_width(text: str, size: float, weight: str = "normal") -> float:
    """The width of a text in points, in the default font."""
    return _width(text, FontProperties(size=size, weight=weight))


@lru_cache(maxsize=4096)
def _width(text: str, font: FontProperties) -> float:
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def is_picture(path: str | PathLike) -> bool:
    return Path(path).suffix.lower() in _SUFFIXES


def check_format(path: str | PathLike) -> None:
    """Refuse a path whose suffix names no kind of picture."""
    if not is_picture(path):
        raise FormatError(f"The suffix of {path} names no picture. Use {listing(_SUFFIXES)}.")


def save(figure: Figure, path: str | PathLike) -> None:
    """Write a picture in one step. An SVG file has searchable text, and is the same every time."""
    kind = Path(path).suffix.lower()[1:]
    metadata = {"Date": None} if kind == "svg" else None
    style = mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxshield"})
    with style, replacing(path) as file:
        figure.savefig(file, format=kind, metadata=metadata)
