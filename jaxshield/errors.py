"""The errors that jaxshield raises. Each message gives the cause and what to do about it."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from itertools import islice
from numbers import Integral, Real
from os import PathLike
from typing import Any


class JaxShieldError(Exception):
    """Base of every error that jaxshield raises on purpose."""


class ModelError(JaxShieldError, ValueError):
    """A node, network or constraint is not valid, or does not suit the call."""


class EvidenceError(JaxShieldError, ValueError):
    """Evidence or data does not fit the model."""


class ImpossibleEvidence(EvidenceError):
    """Evidence has probability zero.

    Attributes:
        rows: the positions of the rows concerned.
        conflict: a `Conflict` among the findings of the first, or None if no finding is at fault.
    """

    def __init__(self, message: str, rows: Sequence[int] = (), conflict: Any = None) -> None:
        super().__init__(message)
        self.rows, self.conflict = tuple(rows), conflict


class ShieldError(JaxShieldError):
    """No shield exists, or none was found within the tolerance."""


class TooLarge(JaxShieldError):
    """The job is past a limit of work or memory. Raised before the work starts."""


class Intractable(TooLarge):
    """Exact inference is past a limit. What can be done about it depends on the call.

    Attributes:
        cause: the message without any advice.
        limits: the options that would help if they were raised.
        final: whether no other exact method is worth trying.
        futile: the arguments that cannot help, whatever they are set to.
        remedies: the advice so far, each under the name of the argument that it needs.
    """

    def __init__(self, cause: str, limits: Sequence[str] = (), final: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.limits, self.final = cause, tuple(limits), final
        self.futile: tuple[str, ...] = ()
        self.remedies: dict[str, str] = {}

    def __str__(self) -> str:
        *others, last = [*self.remedies.values()] or ["use a model with fewer arcs or states"]
        return f"{self.cause} You can {'; '.join([*others, 'or ' * bool(others) + last])}."


class FormatError(JaxShieldError, ValueError):
    """A file cannot be read, or a model cannot be written, in the format asked for."""


class OptionError(JaxShieldError, ValueError):
    """An option has a value that the call does not take."""


in_command = ContextVar("in_command", default=False)
"""Whether the `jaxshield` command is running, whose users cannot follow advice in Python."""


def spelled(python: str, command: str) -> str:
    """A part of a remedy, as a Python caller or as the user of a command would follow it.

    A keyword argument needs no such pair: the command turns `name=value` into its flag by itself.
    """
    return command if in_command.get() else python


def unrolled() -> str:
    """For a remedy: some steps of a dynamic network, as an ordinary one."""
    return spelled("net.unroll(steps)", "the result of `jaxshield convert --unroll N`")


def excluding() -> str:
    """For a remedy: how to rule out the causes' states under which a constraint cannot hold."""
    return spelled(
        'give the network unsatisfiable="exclude"',
        "pass --unsatisfiable exclude (to `shield`, `fit` or `convert`)",
    )


def listing(items: Iterable[object], most: int = 12) -> str:
    """Quote items for a message, cutting a long list short."""
    return abridged(map(repr, items), most)


def abridged(texts: Iterable[str], most: int = 12) -> str:
    """Texts joined by commas, with "..." in place of those after the first `most`."""
    shown = list(islice(texts, most + 1))
    return ", ".join(shown if len(shown) <= most else [*shown[:most], "..."])


def check_whole(option: str, value: Any, least: int = 0) -> int:
    """An option's value as an integer of at least `least`. A float such as 1e6 is taken as one."""
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{option} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def check_share(option: str, value: object, example: float) -> None:
    """Refuse a value of an option that does not lie strictly between 0 and 1."""
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise OptionError(f"{option} must lie between 0 and 1, such as {example}, not {value!r}.")


def check_choice(option: str, value: object, choices: Sequence[object]) -> None:
    """Refuse a value of an option that is not one of its choices."""
    if value not in choices:
        raise OptionError(f"{option}={value!r} is not known. Use one of {listing(choices)}.")


def way_to_network(model: object) -> str:
    """For a call that was given `model` in place of a `Network`: a sentence, if one helps."""
    if isinstance(model, str | PathLike):
        return " Read a file with load(path) first."
    ways = {
        "network": " Pass its .network.",
        "unroll": f" Give it {unrolled()}.",
        "decisions": " Pass decide(model).network.",
    }
    return "".join(way for attribute, way in ways.items() if hasattr(model, attribute))
