"""The remedies in the library's messages, spelled as a command's options."""

import ast
import re
import shlex
from argparse import Namespace

from jaxshield.errors import Intractable, JaxShieldError

_PHRASES = {
    "Use shield(net).network": "Write the result of `jaxshield shield`",
    "js.shield(net, tolerance=0.1).network": "from `jaxshield shield --tolerance 0.1`",
    "on net.unroll(steps)": "on the result of `convert --unroll N`",
    "build the network with unsatisfiable": "pass unsatisfiable",
    "save net.unroll(steps) in this format": "write some steps of it with `convert --unroll N`",
    "Give it net.unroll(steps)": "Give it the result of `convert --unroll N`",
    "save decide(diagram).network, which": "pass --follow for the network that",
    "Use shield(decide(diagram).network).network, which": (
        "`convert --follow` to .json and then `jaxshield shield` give a network that"
    ),
    ", or diagram.replace(constraints=[]) to do without them": "",
    "keep_zeros=False": "--free-zeros",
    "bars=False": "--no-bars",
    "Raise memory_limit": "Raise --memory-limit",
    '.replace(shielded=None), or for a file load(path, shield="drop")': "--shield drop",
    "see .unseen": "see --format json",
}
_TEXT = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_LIST = rf"\[(?:{_TEXT}(?:, {_TEXT})*)?\]"
_KEYWORD = re.compile(
    rf"(?<![^ (])([a-z_]+)=({_TEXT}|{_LIST}|\{{{_TEXT}: {_LIST}\}}|\d+|True|(?=[ ),.;]))"
)
"""A keyword argument in a message, and its value if it has one."""


def for_command(error: JaxShieldError, args: Namespace) -> JaxShieldError:
    """The error without the remedies that need an argument which this command lacks."""
    if isinstance(error, Intractable):
        # Only a query's --method is that of inference.
        options = vars(args).keys() - ({"method"} if args.command != "query" else set())
        usable = options | {"model", "fitted"}  # These two remedies need no option.
        error.remedies = {name: text for name, text in error.remedies.items() if name in usable}
    return error


def with_flags(message: str, args: Namespace) -> str:
    """A message of the library, with its remedies spelled as the options of this command."""

    def flag(match: re.Match[str]) -> str:
        if match[1] not in args:
            return match[0]
        return " ".join([f"--{match[1].replace('_', '-')}", *_words(match[2])])

    for phrase, spelled in _PHRASES.items():
        message = message.replace(phrase, spelled)
    return _KEYWORD.sub(flag, message)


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
