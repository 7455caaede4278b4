"""`jaxshield query`: the beliefs for one case, or for each row of a CSV file."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any, TypeVar

import numpy as np

import jaxshield as js
from jaxshield.cli import output
from jaxshield.cli.answers import Answers, Carried, bars, records, write_csv, write_json_rows
from jaxshield.cli.columns import id_columns, named_columns, without
from jaxshield.cli.inputs import load_model, reading
from jaxshield.cli.overwriting import suffix
from jaxshield.cli.words import LIMITS, given, node_names, read_evidence
from jaxshield.errors import EvidenceError, ImpossibleEvidence, OptionError
from jaxshield.evidence.files.reader import read_chunks
from jaxshield.evidence.frames import Column, Table
from jaxshield.inference.conflicts import with_conflict
from jaxshield.inference.query import own_nodes
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.model.labels import Label
from jaxshield.model.variables import Variables
from jaxshield.progress import progress_bar
from jaxshield.text import tell

Answer = TypeVar("Answer")

_CHUNK_NUMBERS = 2**22
_CHUNK_ROWS = 2**16
_NOT_WRITTEN = (".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".feather")
"""Suffixes that promise another format than CSV."""
_METHOD_OF = {
    "samples": "sampling",
    "seed": "sampling",
    "damping": "loopy",
    "max_iterations": "loopy",
}


def run(args: Namespace) -> None:
    model = load_model(args)
    case, tables = read_evidence(args.evidence, model.variables)
    _check_options(args, tables)
    if isinstance(model, js.DynamicNetwork):
        from jaxshield.cli.sequences import query

        return query(model, case, tables, args)
    nodes = node_names(args.nodes, model.variables) or [model.names[n] for n in own_nodes(model)]
    options = given(args, "method", "impossible", *_METHOD_OF, *LIMITS)
    ask: Callable[..., Marginals] = partial(_marginals, model, nodes=nodes, **options)
    kind = args.format or suffix(args.output or "")[1:]
    if not tables:
        return _write_case(ask(case), case, model, kind, args)
    numbers = sum(len(model.variables[name]) for name in nodes)
    chunks = answer_chunks(partial(ask, progress=False), tables[0], numbers, case, model, args)
    answers = starmap(Answers, chunks)
    with output.open_output(args.output) as file:
        if kind == "json":
            write_json_rows(file, answers, args.decimals, output.findings_facts(model))
        else:
            write_csv(file, answers, args.decimals)


def check_evidence_options(args: Namespace, tables: Sequence[str]) -> None:
    """Refuse options that do not suit the evidence, be it one case or a table."""
    if len(tables) > 1:
        raise OptionError(f"Give one CSV file, not {len(tables)}. The output goes after -o.")
    if not args.format and (ending := suffix(args.output or "")) in _NOT_WRITTEN:
        raise OptionError(f"{args.command} does not write {ending} files. Use .csv or .json.")
    if not tables and (args.keep or args.ignore):
        raise OptionError("--keep and --ignore take columns. Name a CSV file before them.")
    for option in (
        () if tables else given(args, "separator", "header", "blanks", "sheet", "decimal")
    ):
        raise OptionError(f"--{option} is for a table. Name a CSV file before it.")


def _check_options(args: Namespace, tables: Sequence[str]) -> None:
    check_evidence_options(args, tables)
    if tables and args.format == "bars":
        raise OptionError("Bars show one case. For a table, use --format csv or json.")
    if args.decimals is not None and not 0 <= args.decimals <= 15:
        raise OptionError("--decimals takes 0 to 15. Leave it out for every digit.")
    for option in given(args, *_METHOD_OF):
        if args.method != _METHOD_OF[option]:
            raise OptionError(f"--{option.replace('_', '-')} needs --method {_METHOD_OF[option]}.")


def _marginals(model: Any, evidence: Any, **options: Any) -> Marginals:
    beliefs = js.marginals(model, evidence, **options)
    if not beliefs.exact:
        tell("These beliefs are approximate.")
    return beliefs


def _write_case(
    beliefs: Marginals, case: Mapping[str, Label], model: Any, kind: str, args: Namespace
) -> None:
    if kind == "json":
        record = next(records(Answers(beliefs, []), args.decimals))
        output.write_json(record | output.findings_facts(model), args.output)
    elif kind == "csv":
        with output.open_output(args.output) as file:
            write_csv(file, [Answers(beliefs, [])], args.decimals)
    else:
        notes = dict.fromkeys(getattr(model, "findings", ()), "finding")
        notes |= dict.fromkeys(case, "observed")
        decimals = 4 if args.decimals is None else args.decimals
        text = bars(beliefs, notes, decimals, output.encoding_of(args.output))
        output.write_text(text, args.output)


def answer_chunks(
    ask: Callable[[Table], Answer],
    path: str,
    numbers: int,
    case: Mapping[str, Label],
    model: Any,
    args: Namespace,
) -> Iterator[tuple[Answer, Carried]]:
    """For each chunk of a file's rows, the answer and the columns to copy beside it.

    Args:
        numbers: how many the answer holds for each row.
        case: evidence that all rows have too.
    """
    rows = min(_CHUNK_NUMBERS // (numbers + len(model.names) + 1) + 1, _CHUNK_ROWS)
    chunks = read_chunks(path, model.variables, rows=rows, **reading(args))
    first, variables = next(chunks), model.variables
    kept = named_columns(args.keep, first)
    ignored = named_columns(args.ignore, first)
    kept += [name for name in id_columns(first, variables) if name not in ignored]
    skipped = ["", *ignored, first.weight_column or ""]
    skipped += [name for name in kept if variables.name_index.find(name) is None]
    _check_known(without(first, skipped), variables)
    # Rows that scroll past on a terminal are progress enough.
    with progress_bar(None, False if not args.output and sys.stdout.isatty() else None) as advance:
        for table in chain([first], chunks):
            fixed = [(name, partial(_constant, label, table)) for name, label in case.items()]
            evidence = table._replace(columns=without(table, skipped).columns + fixed)
            try:
                answer = ask(evidence)
            except ImpossibleEvidence as error:
                if not error.rows:
                    raise
                row = table.describe_row(error.rows[0])
                cause = f"In {row}, the case has probability 0 in this model."
                remedy = "Correct it, or pass --impossible nan to leave such rows blank."
                raise with_conflict(model, error.conflict, cause, remedy) from None
            carried = [(name, read().as_text()) for name, read in table.columns if name in kept]
            if "" in kept and table.columns[0][0]:  # The index is blank throughout this chunk.
                carried.insert(0, ("", _constant("", table)))
            yield answer, carried
            advance(table.rows)


def _check_known(table: Table, variables: Variables) -> None:
    for name, _ in table.columns:
        if variables.name_index.find(name) is None:
            raise EvidenceError(
                f"The column {name!r} is not a node. {variables.name_index.advice(name)} Pass "
                f"--keep {name!r} to copy it to the output, or --ignore {name!r} to leave it out."
            )


def _constant(label: Label, table: Table) -> Column:
    return Column([label], np.zeros(table.rows, np.intp))
