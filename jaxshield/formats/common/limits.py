"""What can be wrong with a model file, and the limits on what one may ask for."""

from typing import NoReturn

MAX_BYTES = 256 * 2**20
"""The size of a file, after decompression."""
MAX_ENTRIES = 2**25
"""The numbers in all the tables of a model. A few bytes can declare any number of them."""
MAX_STATES = 2**22
"""The states of all the variables of a model."""
MAX_AXES = 60
"""The variables of one table. NumPy allows little more."""
MAX_PIECES = 2**22
"""The tags of a file, its strings and comments, or its braces and fields."""
MAX_DEPTH = 100
"""The nesting of brackets or elements."""


class ParseError(Exception):
    """A fault in a file. `load` turns it into a `FormatError` with the file's name and the line.

    `at` is an offset into the text: lines are only counted once something is wrong. The XML
    readers give the line itself.
    """

    def __init__(self, message: str, at: int = 0) -> None:
        super().__init__(message)
        self.at = at


def refuse_kind(name: str, kind: str, at: int) -> NoReturn:
    """Refuse a node that has no place in a discrete model."""
    if kind == "dynamic":
        raise ParseError(
            f"{name!r} is a dynamic node. Dynamic networks are read from GeNIe's .xdsl and from "
            ".json only: save a copy that is unrolled over time.",
            at,
        )
    raise ParseError(
        f"{name!r} is a {kind} node, which is not supported. Save a copy with only discrete "
        "chance nodes, decisions and utilities.",
        at,
    )


def check_limit(count: int, limit: int, what: str, at: int) -> None:
    """Refuse a count that is past its limit."""
    if count > limit:
        raise ParseError(f"The file is past the limit of {limit:,} {what}. Is it damaged?", at)
