"""What a command may write over: never an input, and never a file of another kind."""

import gzip
import os
import re
import sys
import zlib
from argparse import Namespace
from pathlib import Path

from jaxshield.errors import OptionError
from jaxshield.formats.files import CLOSED_FORMATS, FORMATS, format_of
from jaxshield.pictures.dispatch import need_for_plot

MODEL, PICTURE, ANSWERS = "a model", "a picture", "answers"

_KINDS = {
    **dict.fromkeys([*FORMATS, *CLOSED_FORMATS], MODEL),
    **dict.fromkeys([".png", ".svg", ".pdf", ".eps", ".jpg", ".jpeg", ".webp"], PICTURE),
    **dict.fromkeys([".cas", ".evid"], "cases"),
    **dict.fromkeys([".csv", ".tsv", ".txt"], ANSWERS),
    **dict.fromkeys([".xlsx", ".xls", ".ods", ".parquet", ".feather"], "a table in another format"),
}
"""What a file holds, going by its suffix."""

_MODEL_MARKS = {".json": rb'"format"\s*:\s*"jaxshield"', ".xml": rb"(?i)<(\w+:)?bif\b"}
"""For the suffixes that other kinds of file have too, the text by which a model is known."""

_OUTPUT_KIND = dict.fromkeys(["query", "decide", "uncertainty", "impact"], ANSWERS) | {
    "plot": PICTURE
}
"""What each command's -o file holds. For the commands not listed, it is a model."""

_HEAD_BYTES = 2**16


def suffix(path: str | Path) -> str:
    """The suffix that chooses a file's format."""
    return Path(str(path).lower().removesuffix(".gz")).suffix


def check_outputs(args: Namespace) -> None:
    """Refuse, before any work is done, a command that would lose a file or cannot write one."""
    options = vars(args)
    named = [options.get("path"), options.get("data"), *options.get("evidence", ())]
    inputs = [path for path in named if path is not None and os.path.isfile(path)]
    kind = _OUTPUT_KIND.get(args.command, MODEL)
    outputs = [(options.get("output"), kind), (options.get("plot"), PICTURE)]
    targets = [_check(path, kind, inputs) for path, kind in outputs if path is not None]
    if len(set(targets)) < len(targets):
        raise OptionError(f"{args.output} and {args.plot} are one file. Write to two.")
    for path in filter(is_standard_output, inputs):
        raise OptionError(f"The output is redirected to the input {path}. Write to another file.")
    for path, kind in outputs:
        if path is not None and kind == PICTURE:
            need_for_plot("matplotlib")
            from jaxshield.pictures.canvas import check_format

            check_format(path)


def is_standard_output(path: str) -> bool:
    """Whether standard output goes to this file."""
    try:
        return os.path.samestat(os.stat(path), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError):
        return False


def _check(path: str, kind: str, inputs: list[str]) -> Path:
    """The file that writing `kind` to `path` would make or replace, once links are followed."""
    if kind == MODEL:
        format_of(path)
    target = Path(os.path.realpath(path))
    if not (Path(path).parent.is_dir() and target.parent.is_dir()):
        raise OptionError(f"The folder of {path} does not exist. Create it first.")
    if target.is_dir():
        raise OptionError(f"{path or '.'} is a folder. Name a file in it.")
    if not target.is_file():
        named = _KINDS.get(suffix(path))
        if kind == ANSWERS and named in (MODEL, PICTURE) and suffix(path) != ".json":
            raise OptionError(f"{path} is a name for {named}. Use .csv, .json or .txt.")
        return target
    if any(map(target.samefile, inputs)):
        raise OptionError(f"{path} is an input, and would be lost. Write to another file.")
    if (held := _kind_held(target)) not in (None, kind):
        what = "no model" if held == ANSWERS and kind == MODEL else held
        raise OptionError(f"{path} holds {what}, and would be lost. Write to another file.")
    return target


def _kind_held(file: Path) -> str | None:
    """What an existing file holds, or None if that cannot be told."""
    if (ending := suffix(file)) not in _MODEL_MARKS:
        return _KINDS.get(ending)
    try:
        with (gzip.open if file.suffix.lower() == ".gz" else open)(file, "rb") as stream:
            head = stream.read(_HEAD_BYTES).replace(b"\0", b"")  # UTF-16 pads ASCII with NULs.
    except (OSError, EOFError, zlib.error):
        return None
    # Sorted keys put "format" after the constraints and factors, which may be long.
    if re.search(_MODEL_MARKS[ending], head) or re.match(rb'\W*"(constraints|factors)"', head):
        return MODEL
    if not re.match(rb"\W*?[{\[<]", head):
        return None
    return ANSWERS if ending == ".json" else "other XML"
