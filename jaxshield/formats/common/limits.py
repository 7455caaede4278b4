"""The error that readers raise, and the limits on the size of what a file may declare."""

from typing import NoReturn

MAX_BYTES = 256 * 2**20
"""The most bytes in a file, after decompression."""
MAX_ENTRIES = 2**25
"""The most numbers in all the tables of a model. A few bytes can declare a huge table."""
MAX_STATES = 2**22
"""The most states that a file may declare by a count, over all its variables."""
MAX_AXES = 60
"""The most variables in one table. NumPy allows 64 axes."""
MAX_PIECES = 2**22
"""The most XML tags in a file, or strings and comments, or braces and fields."""
MAX_DEPTH = 100
"""The most levels to which brackets or XML elements may nest."""


class ParseError(Exception):
    """A fault in a file. `load` turns it into a `FormatError` with the file's name and the line.

    `at` says where: an offset into the text, so that lines are only counted once something is
    wrong. In XML it is the line itself. Every parameter named `at` in the readers has this meaning.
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
