"""The groups of arguments that several commands share. Each function adds one to a parser."""

from argparse import ArgumentParser
from typing import Any

WORDS: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
"""An option that takes a list of words, and may be repeated."""

_MODEL = "a .bif, .xmlbif, .net, .xdsl, .dne, .uai or .json file, which may be gzipped"
_WITH_TABLES = ("query", "decide", "fit", "update", "uncertainty", "impact", "evaluate", "plot")


def model(parser: ArgumentParser) -> None:
    parser.add_argument("path", metavar="MODEL", help=_MODEL)
    add = parser.add_argument_group("reading the model").add_argument
    add("--findings", choices=["keep", "drop"], help="what to do with findings in the file")
    add("--shield", choices=["keep", "drop"], help="drop: take a shielded network as a plain one")
    flag = "--model-encoding" if parser.get_default("command") in _WITH_TABLES else "--encoding"
    add(flag, metavar="NAME", help="such as cp1250 (default: UTF-8, UTF-16 or Windows-1252)")


def evidence(parser: ArgumentParser) -> None:
    """For the commands that answer one case, or each row of a table."""
    add = parser.add_argument
    add(
        "evidence",
        nargs="*",
        default=[],
        metavar="EVIDENCE",
        help="NAME=STATE, a UAI .evid file, or a CSV file with a case in each row",
    )
    add("-o", "--output", metavar="FILE", help="the file to write (default: standard output)")
    add("--keep", **WORDS, metavar="COLUMN", help="columns to copy to the output, as ids are")
    add("--ignore", **WORDS, metavar="COLUMN", help="columns that are not evidence")
    add(
        "--impossible",
        choices=["error", "nan"],
        default="error",
        help="at a case of probability 0, stop (the default) or leave its numbers blank",
    )


def memory(parser: ArgumentParser) -> None:
    about = "limited: a decision knows its parents alone (default: full)"
    parser.add_argument("--memory", choices=["full", "limited"], help=about)


def frozen(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--frozen", **WORDS, metavar="NODE", help="nodes whose tables stay as they are")
    add("--free-zeros", action="store_true", help="let the zeros that you wrote move too")


def row_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", metavar="COLUMN", help="the column that says what each row counts for")
    add("--ignore", **WORDS, metavar="COLUMN", help="columns to leave out, as ids are")
    add(
        "--impossible", choices=["error", "drop"], help="for rows of probability 0 (default: error)"
    )


def experience(parser: ArgumentParser) -> None:
    add = parser.add_argument
    about = "the cases that each row of a table counts as (default: those in the model)"
    add("--experience", **WORDS, metavar="[NAME=]N", help=about)
    about = "nodes that have one table between them; repeat the flag for another set"
    add("--tied", nargs="+", action="append", default=[], metavar="NODE", help=about)


def report_or_table(parser: ArgumentParser, picture: str | None = None) -> None:
    """For the commands that report on one case, and answer a table in CSV."""
    about = "default: by the suffix of FILE, else text for one case and csv for a table"
    parser.add_argument("--format", choices=["text", "csv", "json"], help=about)
    if picture is not None:
        parser.add_argument("--plot", metavar="FILE", help=f"draw {picture}")
    table(parser)
    limits(parser)


def table(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("reading the table (default: worked out from it)").add_argument
    add("--encoding", metavar="NAME", help="such as cp1250")
    add("--separator", metavar="CHARACTER", help="such as ';', or the word tab or space")
    add("--header", type=int, metavar="LINE", help="the line with the names, counted from 1")
    add("--sheet", metavar="NAME", help="of an Excel workbook")
    add("--decimal", choices=[".", ","], metavar="MARK", help="of its numbers: . or ,")
    add(
        "--blanks",
        nargs="*",
        action="extend",
        metavar="[COLUMN=]TEXT",
        help="the cells that mean 'not observed', beside empty ones. Alone, the flag names none",
    )


def over_time(parser: ArgumentParser) -> None:
    command, title = parser.get_default("command"), "dynamic networks (a CSV row for each step)"
    add = parser.add_argument_group(title).add_argument
    add("--sequence", metavar="COLUMN", help="which sequence a row is in (default: all in one)")
    add("--time", metavar="COLUMN", help="numbers or dates (default: the order of the rows)")
    add("--every", metavar="TIME", help="from one step to the next, such as 5, 15min or 1D")
    if command != "fit":
        add("--filtered", action="store_true", help="beliefs given the steps so far, not all")
        add("--forecast", type=int, metavar="N", help="beliefs at the N steps after the last")
    if command == "plot":
        add("--only", **WORDS, metavar="LABEL", help="the sequences to draw (default: the first 4)")
        add("--ignore", **WORDS, metavar="COLUMN", help="columns that are not evidence")
        table(parser)


def report_format(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=["text", "json"], help="of the report (default: text)")


def underflow(parser: ArgumentParser) -> None:
    about = "write a shield even if its findings are too improbable for other tools"
    parser.add_argument("--allow-underflow", action="store_true", help=about)


def limits(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--memory-limit", type=float, metavar="BYTES", help="working memory, such as 2e9")
    add("--work-limit", type=float, metavar="X", help="multiply-adds a case (default: 2e11)")


def constraints(parser: ArgumentParser) -> None:
    """The flags that add constraints. Commands with evidence lack them: they would swallow it."""
    about = "Each flag adds one to the model. A,B,C=yes is short for A=yes B=yes C=yes."
    add = parser.add_argument_group("constraints", about).add_argument
    each: dict[str, Any] = {"nargs": "+", "action": "append", "default": []}
    for flag in "--at-least-one", "--at-most-one", "--exactly-one":
        add(flag, **each, metavar="NAME=STATE", help=f"{flag[2:].replace('-', ' ')} of these holds")
    add(
        "--count-between",
        **each,
        metavar=("LOW HIGH NAME=STATE", "NAME=STATE"),
        help="from LOW to HIGH of these hold",
    )
    add("--all-equal", **each, metavar="NODE", help="the nodes take the same label")
    add("--all-different", **each, metavar="NODE", help="no two take the same label")
    add(
        "--constraint-node",
        **WORDS,
        metavar="NAME[=STATE]",
        help="turn a childless node into a constraint, at STATE or else at its finding",
    )
    add(
        "--unsatisfiable",
        choices=["error", "exclude"],
        help="refuse, or rule out, parent states under which a constraint cannot hold",
    )
