"""What the commands that take evidence share: one case gets a report, and a table gets CSV."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jaxshield as js
from jaxshield.cli import output
from jaxshield.cli.answers import Columns, write_columns
from jaxshield.cli.case_files import Answer, answer_chunks
from jaxshield.cli.overwriting import suffix
from jaxshield.cli.words import flags_used, given, read_evidence
from jaxshield.errors import OptionError
from jaxshield.model.labels import Label
from jaxshield.model.variables import Variables

_NOT_WRITTEN = (".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".feather")
"""Suffixes that promise another format than CSV."""

_TABLE_OPTIONS = ("separator", "header", "blanks", "sheet", "decimal")


class Question(NamedTuple):
    """A command's evidence, and the form of its answer.

    Attributes:
        case: the findings given as words. Beside a table, they hold in every row.
        table: the path of a file of cases, if one is named.
        format: that of --format, or else the suffix of the output file, which may be empty.
    """

    case: dict[str, Label]
    table: str | None
    format: str


def read_question(args: Namespace, variables: Variables) -> Question:
    """The evidence of a command line. Options that do not suit it are refused."""
    case, tables = read_evidence(args.evidence, variables)
    ending = suffix(args.output or "")
    if len(tables) > 1:
        raise OptionError(f"Give one CSV file, not {len(tables)}. The output goes after -o.")
    if not args.format and ending in _NOT_WRITTEN:
        raise OptionError(f"{args.command} does not write {ending} files. Use .csv or .json.")
    if not tables and (args.keep or args.ignore):
        raise OptionError("--keep and --ignore take columns. Name a CSV file before them.")
    if not tables and (options := list(given(args, *_TABLE_OPTIONS))):
        raise OptionError(f"--{options[0]} is for a table. Name a CSV file before it.")
    return Question(case, tables[0] if tables else None, args.format or ending[1:])


def answer(
    question: Question,
    model: Any,
    args: Namespace,
    ask: Callable[..., Answer],
    numbers: int,
    describe: Callable[[Answer], output.Report],
    columns: Callable[[Answer], Columns],
    **picture: Any,
) -> None:
    """Run a query on the evidence, and write its result.

    Args:
        ask: the query, as a function of the evidence and of `progress=`.
        numbers: how many numbers its result holds for each row, which sets the size of a chunk.
        describe: the result for one case, as a report.
        columns: the result for one case or many, as columns of a CSV file.
        picture: options for `plot`, where the command has --plot.
    """
    case, table, kind = question
    one_case = flags_used(args, "plot", "policy")
    if table and (one_case or args.format == "text" or kind == "json"):
        what = " and ".join(["Text, JSON", *one_case] if one_case else ["Text", "JSON"])
        raise OptionError(f"A table is answered in CSV. {what} show one case.")
    if table:
        chunks = answer_chunks(partial(ask, progress=False), table, numbers, case, model, args)
    else:
        result = ask(case)
        if getattr(args, "plot", None) is not None:
            js.plot(result, path=args.plot, **picture)
        if kind != "csv":
            text, facts = describe(result)
            return output.report(kind, text, facts | output.findings_facts(model), args.output)
        chunks = [(result, [])]
    with output.open_output(args.output) as file:
        write_columns(file, (columns(result).preceded_by(carried) for result, carried in chunks))
