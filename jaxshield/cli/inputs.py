"""Reading a command's model and table as its flags ask."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import jaxshield as js
from jaxshield.cli.columns import id_columns, named_columns, without
from jaxshield.cli.words import flags_used, given, split_evidence
from jaxshield.errors import FormatError, ModelError, OptionError, listing
from jaxshield.evidence.files.reader import read_file
from jaxshield.evidence.frames import Table
from jaxshield.evidence.reading import Reading
from jaxshield.formats.files import announce_unconfirmed, read_model
from jaxshield.model.findings import shown_findings
from jaxshield.model.variables import Variables
from jaxshield.text import notify

_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " "}
_DYNAMIC_FLAGS = ("sequence", "time", "every", "filtered", "forecast", "only", "unroll")
_NETWORK_FLAGS = ("constraint_node", "conditioned", "side_effects", "sensitivity", "information")
_DIAGRAM_FLAGS = ("memory", "follow")
_DIAGRAM_COMMANDS = ("decide", "info", "convert", "plot")


def load_model(args: Namespace) -> Any:
    """The model at `args.path`, with a notice of its findings, which bear on whatever follows."""
    return announced(read_quietly(args), args)


def read_quietly(args: Namespace) -> Any:
    """The model at `args.path`, without a notice of its findings."""
    # --encoding is that of the table, where a command has one.
    has_table = "data" in args or bool(split_evidence(vars(args).get("evidence", ()))[1])
    encoding = vars(args).get("model_encoding") or (None if has_table else args.encoding)
    try:
        model = read_model(args.path, encoding=encoding, **given(args, "findings", "shield"))
    except FormatError as error:
        flag = "--model-encoding" if has_table else "--encoding"
        raise FormatError(str(error).replace("with encoding=", f"with {flag}")) from None
    _check_kind(model, args)
    return model


def announced(model: Any, args: Namespace) -> Any:
    """The model, after a notice of its findings other than those of helper nodes."""
    announce_unconfirmed(args.path, model)
    if isinstance(net := getattr(model, "skeleton", model), js.Network):
        others = net.findings.keys() - net.helpers - net.unconfirmed
        if others:
            notify("%s has the findings %s.", args.path, shown_findings(net, others))
    return model


def _check_kind(model: Any, args: Namespace) -> None:
    """Refuse a command or flag that is not for this kind of model."""
    if not isinstance(model, js.DynamicNetwork) and (flags := flags_used(args, *_DYNAMIC_FLAGS)):
        raise OptionError(f"{flags[0]} is for a dynamic network, which {args.path} does not hold.")
    if not isinstance(model, js.InfluenceDiagram):
        if args.command != "decide" and (flags := flags_used(args, *_DIAGRAM_FLAGS)):
            raise OptionError(f"{flags[0]} is for decisions, which {args.path} does not hold.")
    elif (flags := flags_used(args, *_NETWORK_FLAGS)) or args.command not in _DIAGRAM_COMMANDS:
        names = listing(node.name for node in (*model.decisions, *model.utilities))
        raise ModelError(
            f"{args.path} has decisions or utilities ({names}), which "
            f"{flags[0] if flags else args.command} does not take. Use `jaxshield decide`, or "
            "write the network that follows the best policy with `jaxshield convert --follow`."
        )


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
