"""The options that say how a table is read, which every function that takes one accepts."""

from typing import Any, TypedDict, cast

from jaxshield.errors import OptionError, check_choice, listing


class Reading(TypedDict, total=False):
    """The options for reading a table, as `encode` documents them. None means "work it out"."""

    blanks: Any
    """The values that mean "not observed": a list, or `{column: list}`."""
    encoding: str | None
    separator: str | None
    header: int | None
    """The line of the file that holds the names of the columns, counted from 1."""
    sheet: str | None
    decimal: str | None


class SequenceReading(Reading, total=False):
    """The options for a table with a row for each step."""

    sequence: Any
    """The column that says which sequence a row belongs to."""
    time: Any
    """The column that orders the rows of a sequence."""
    every: Any
    """The time from one step to the next: a number, or a duration such as "15min"."""


_NAMES = tuple(Reading.__annotations__)


def take_reading(options: Reading) -> Reading:
    """Remove the options for reading from a call's keyword arguments, and return them."""
    if not options:
        return {}
    return cast(Reading, {name: options.pop(name) for name in _NAMES if name in options})


def check_reading(reading: Reading, is_file: bool) -> None:
    """Refuse options that are unknown, or that would have no effect."""
    if unknown := reading.keys() - _NAMES:
        raise OptionError(
            f"{listing(sorted(unknown))}: no such option. Those for reading a table are "
            f"{listing(_NAMES)}."
        )
    if reading.get("decimal") is not None:
        check_choice("decimal", reading.get("decimal"), (".", ","))
    if not is_file:
        refuse_options(reading, ("encoding", "separator", "header", "sheet"), "the path of a file")


def refuse_options(reading: Reading, names: tuple[str, ...], source: str) -> None:
    """Refuse the options `names`, which are for another `source` than the one that is read."""
    for name in names:
        if reading.get(name) is not None:
            raise OptionError(f"{name}= is for {source}, which this is not. Remove it.")
