"""Reading a command's model and table as its flags ask."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jaxshield as js
from jaxshield.cli.columns import id_columns, named_columns, without
from jaxshield.cli.diagrams import check_command
from jaxshield.cli.words import given, split_evidence
from jaxshield.errors import FormatError, OptionError
from jaxshield.evidence.files.reader import read_file
from jaxshield.evidence.frames import Table
from jaxshield.evidence.reading import Reading
from jaxshield.model.findings import shown_findings
from jaxshield.model.variables import Variables
from jaxshield.text import tell

_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
_DYNAMIC_FLAGS = ("sequence", "time", "every", "filtered", "forecast", "only", "unroll")


def load_model(args: Namespace) -> Any:
    """The model at `args.path`. Its findings are announced, as they bear on whatever follows."""
    # --encoding is that of the table, where a command has one.
    has_table = "data" in args or bool(split_evidence(vars(args).get("evidence", ()))[1])
    encoding = vars(args).get("model_encoding") or (None if has_table else args.encoding)
    try:
        model = js.load(args.path, encoding=encoding, **given(args, "findings", "shield"))
    except FormatError as error:
        flag = "--model-encoding" if has_table else "--encoding"
        raise FormatError(str(error).replace("with encoding=", f"with {flag}")) from None
    for flag in () if isinstance(model, js.DynamicNetwork) else _DYNAMIC_FLAGS:
        if (value := vars(args).get(flag)) is not None and value is not False and value != []:
            raise OptionError(
                f"--{flag} is for a dynamic network, which {args.path} does not hold."
            )
    check_command(model, args)
    if isinstance(net := getattr(model, "skeleton", model), js.Network):
        # `load` has announced the unconfirmed ones.
        others = net.findings.keys() - net.helpers - net.unconfirmed
        if others:
            tell("%s has the findings %s.", args.path, shown_findings(net, others))
    return model


def reading(args: Namespace) -> Reading:
    """The options for reading a table."""
    separator = _SEPARATORS.get(args.separator, args.separator)
    blanks = None if args.blanks is None else _blanks(args.blanks)
    plain = given(args, "encoding", "header", "sheet", "decimal")
    return Reading(separator=separator, blanks=blanks, **plain)


def read_data(args: Namespace, variables: Variables) -> Table:
    """The table at `args.data`, without its ids and the columns to ignore."""
    table = read_file(args.data, variables, **reading(args))
    return without(table, named_columns(args.ignore, table) + id_columns(table, variables))


def _blanks(words: Sequence[str]) -> list[str] | dict[str, list[str]]:
    """Words such as `NA`, for all columns, or `Region=NA` and `Region=`, for one."""
    by_column: dict[str, list[str]] = {}
    for word in words:
        column, _, text = word.rpartition("=")
        by_column.setdefault(column, []).extend([text] if text else [])
    if "" in by_column and len(by_column) > 1:
        raise OptionError(
            "--blanks takes TEXT for all columns or COLUMN=TEXT for some. Use one form."
        )
    return by_column.get("", by_column) or []
