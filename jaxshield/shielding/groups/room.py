"""A budget of memory and work for the tables that stand for noisy nodes, constraints and shields.

The budget is a context variable, so that the functions which make tables need no argument for it. A
query opens it with `room`, and each large table is charged to it with `reserve`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from jaxshield.engine.options import WORK_LIMIT
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.errors import TooLarge

ALWAYS_ALLOWED = 2**22
"""Bytes that are allowed under any limit. A caller may set a tiny one just to slice the query."""

_KEPT = 2
"""The copies of a table that stay in memory: its own, and that in a graph or a network."""
_PASSING = 3
"""The further copies that exist while it is made."""


class NoRoom(TooLarge):
    """A table is past the limit on memory. Unlike other refusals, a higher limit would cure it."""


@dataclass
class _Room:
    """A budget: `limit` in bytes, `work` in multiply-adds, and the bytes `taken` so far."""

    limit: float | None
    work: float = WORK_LIMIT
    taken: int = 0


_ROOM: ContextVar[_Room | None] = ContextVar("room", default=None)


@contextmanager
def room(limit: float | None = None, work: float = WORK_LIMIT) -> Iterator[None]:
    """Hold all the tables that are made within to `limit` bytes, or to the default limit.

    Inside another `room`, the outer budget goes on, and the arguments are ignored.

    Args:
        work: the multiply-adds that finding a shield may take, if above the default.
    """
    token = _ROOM.set(_ROOM.get() or _Room(limit, max(work, WORK_LIMIT)))
    try:
        yield
    finally:
        _ROOM.reset(token)


def given_limit() -> float | None:
    """The limit of the enclosing `room`, if it was given one."""
    current = _ROOM.get()
    return current and current.limit and max(current.limit, ALWAYS_ALLOWED)


def memory_limit() -> float:
    """The limit of the enclosing `room`, or the default limit."""
    return given_limit() or default_limit()


def work_limit() -> float:
    """The limit on work of the enclosing `room`."""
    return (_ROOM.get() or _Room(None)).work


def has_room(entries: int) -> bool:
    """Whether `reserve` would allow a table."""
    needed = _needed(entries)
    return needed <= ALWAYS_ALLOWED or needed <= memory_limit()


def _needed(entries: int) -> int:
    return (_ROOM.get() or _Room(None)).taken + 8 * (_KEPT + _PASSING) * entries


def reserve(entries: int, what: object, remedy: str) -> None:
    """Charge a table to the budget before it is made, or raise `NoRoom`.

    Args:
        what: what needs the table, for the message.
        remedy: a sentence on how to avoid it.
    """
    current = _ROOM.get() or _Room(None)
    if (needed := _needed(entries)) > ALWAYS_ALLOWED:
        current.limit = current.limit or default_limit()
        if needed > current.limit:
            raise NoRoom(
                f"The tables for {what} need about {needed:.3g} bytes, above the limit of "
                f"{current.limit:.3g}. {remedy} In a query, you can also raise memory_limit."
            )
    current.taken += 8 * _KEPT * entries
