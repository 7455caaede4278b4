"""The remedies in the library's messages, spelled as a command's options."""

import ast
import re
import shlex
from argparse import Namespace

from jaxshield.cli.words import flag_of
from jaxshield.errors import Intractable, JaxShieldError

_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_LIST = rf"\[(?:{_TEXT}(?:, {_TEXT})*)?\]"
_KEYWORD = re.compile(
    rf"(?<![^ (])([a-z_]+)=({_TEXT}|{_LIST}|\{{{_TEXT}: {_LIST}\}}|\d+|True|(?=[ ),.;]))"
)
"""A keyword argument in a message, and its value if it has one."""

_WITHOUT_VALUE = re.compile(r"(?<= )((?:memory|work)_limit)(?=[ ,.;])|(?<= )([a-z_]+)=\[\.\.\.\]")
"""The other ways in which a message names a keyword: a bare limit, or as in `nodes=[...]`."""


def for_command(error: JaxShieldError, args: Namespace) -> JaxShieldError:
    """The error without the remedies that need an argument which this command lacks."""
    if isinstance(error, Intractable):
        # Only a query's --method is that of inference.
        options = vars(args).keys() - ({"method"} if args.command != "query" else set())
        usable = options | {"model", "fitted"}  # To change the model or fit a shield needs none.
        error.remedies = {name: text for name, text in error.remedies.items() if name in usable}
    return error


def with_flags(message: str, args: Namespace) -> str:
    """A message of the library, with its keyword arguments spelled as flags of this command."""

    def flag(match: re.Match[str]) -> str:
        if match[1] not in args:
            return match[0]
        return " ".join([flag_of(match[1]), *_words(match[2])])

    def bare_flag(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        return flag_of(name) if name in args else match[0]

    return _WITHOUT_VALUE.sub(bare_flag, _KEYWORD.sub(flag, message))


def _words(literal: str) -> list[str]:
    """A Python value as the words that follow a flag, quoted for the shell."""
    try:
        value = ast.literal_eval(literal)
    except (SyntaxError, ValueError):
        return [literal] if literal else []
    if isinstance(value, dict):
        value = [f"{name}={text}" for name, texts in value.items() for text in texts or [""]]
    if isinstance(value, list):
        return [shlex.quote(text) if "'" in text else f"'{text}'" for text in value]
    return [] if value is True else [shlex.quote(str(value))]
