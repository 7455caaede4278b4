"""Where results go: the terminal, a pipe, or a file that is replaced in one step."""

import gzip
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import orjson

from jaxshield.cli.overwriting import is_standard_output
from jaxshield.formats.atomic import replacing
from jaxshield.model.network import Network

Report = tuple[str, dict[str, Any]]
"""A result as text for people, and as plain values for JSON."""

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


@contextmanager
def open_output(path: str | None) -> Iterator[Any]:
    """A binary file that takes the place of `path` once it is complete, or standard output."""
    with ExitStack() as stack:
        # To replace /dev/stdout would lose the file that it is being appended to.
        if path is None or is_standard_output(path):
            file: Any = sys.stdout.buffer
        else:
            file = stack.enter_context(replacing(path))
        if path is not None and path.lower().endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0))
        yield file


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a label cannot drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def encoding_of(path: str | None) -> str:
    """Text for people follows the terminal's encoding. Files, CSV and JSON are UTF-8."""
    return sys.stdout.encoding if path is None else "utf-8"


def write_text(text: str, path: str | None = None) -> None:
    with open_output(path) as file:
        file.write(f"{printable(text)}\n".encode(encoding_of(path), "backslashreplace"))


def write_json(facts: Any, path: str | None = None) -> None:
    """Numbers that are not finite become null."""
    style = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
    with open_output(path) as file:
        file.write(orjson.dumps(facts, option=style))


def findings_facts(model: object) -> dict[str, Any]:
    """`{"findings": ...}` for a JSON report, or nothing if the model has none of the user's."""
    if not isinstance(model, Network):
        return {}
    findings = {name: label for name, label in model.findings.items() if name not in model.helpers}
    return {"findings": findings} if findings else {}


def report(kind: str | None, text: str, facts: dict[str, Any], path: str | None = None) -> None:
    """Write the facts for programs if the format is "json", and else the text for people."""
    if kind == "json":
        write_json(facts, path)
    else:
        write_text(text, path)
