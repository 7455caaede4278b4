"""The commands on a dynamic network, whose CSV files have a row for each step."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import jaxshield as js
from jaxshield.cli.answers import Answers, write_rows
from jaxshield.cli.columns import id_columns, named_columns, with_case, without
from jaxshield.cli.inputs import reading
from jaxshield.cli.questions import Question
from jaxshield.cli.words import LIMITS, flags_used, given, node_names
from jaxshield.errors import EvidenceError, OptionError
from jaxshield.evidence.files.reader import read_file
from jaxshield.evidence.frames import Column, Table, read_column
from jaxshield.evidence.sequence_encoding import gathered
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.model.labels import Label, LabelIndex, as_label

if TYPE_CHECKING:
    from jaxshield.evidence.step_rows import Arrangement

Case = Mapping[str, Label]

_KEYS = ("sequence", "time", "every")


def read_sequences(
    net: js.DynamicNetwork, path: str, args: Namespace, case: Case | None = None
) -> tuple[js.Sequences, Table, "Arrangement"]:
    """The sequences in a file, its table, and the places of its rows. `case` holds in each row."""
    from jaxshield.evidence.step_rows import arrange  # It imports pandas, which takes a while.

    variables = net.variables
    table = read_file(path, variables, **reading(args))
    rows = arrange(table, variables, **given(args, *_KEYS))
    skipped = named_columns(args.ignore, table)
    kept = named_columns(vars(args).get("keep", ()), table)
    if rows.timeline.labels is None:
        for name in id_columns(without(table, [*skipped, *kept, *rows.keys]), variables):
            raise EvidenceError(
                f"The column {name!r} may name the sequences. Pass --sequence {name!r} if it does, "
                f"or else --ignore {name!r}."
            )
    skipped += [name for name in kept if variables.name_index.find(name) is None]
    evidence = with_case(without(table, skipped + id_columns(table, variables)), case or {})
    return gathered(variables, evidence, rows, (), vars(args).get("weights")), table, rows


def query(net: js.DynamicNetwork, question: Question, args: Namespace) -> None:
    """A row of beliefs for each step, blank steps too, in the order of sequences and times."""
    case, path, kind = question
    if args.method not in (None, "exact") or args.format == "bars":
        raise OptionError("Beliefs over time are exact, and are written as --format csv or json.")
    if not path and (case or args.forecast is None):
        raise OptionError(
            f"{args.path} holds a dynamic network. Name a CSV file with a row for each step, or "
            "give --forecast N alone for the first N steps without evidence."
        )
    if args.forecast is not None and args.keep:
        raise OptionError("The steps of a forecast have no rows to --keep columns from.")
    options = given(args, "impossible", *LIMITS)
    options["nodes"] = node_names(args.nodes, net.variables) or None
    data, kept = js.Sequences([], np.zeros((1, 0, 0))), []
    if path:
        data, table, rows = read_sequences(net, path, args, case)
        names = [name for name in named_columns(args.keep, table) if name not in rows.keys]
        kept = [
            (name, _at_steps(read().as_text(), rows))
            for name, read in table.columns
            if name in names
        ]
    beliefs = _beliefs(net, data, args, options)
    sequences, steps, index = beliefs.timeline.every_step(np.asarray(beliefs.lengths))
    levels = (1,) if data.index is None else (0, 1)  # The sequence, if it has a name, and the time.
    keys = [(str(index.names[n]), read_column(index.get_level_values(n)).as_text()) for n in levels]
    kept = [(name, Column(cells, places[sequences, steps])) for name, (cells, places) in kept]
    packed, logs = beliefs.packed[sequences, steps], beliefs.log_evidence[sequences]
    flat = Marginals(beliefs.selection, packed, logs, True)
    write_rows([Answers(flat, keys + kept)], kind, args, {})


def _beliefs(net: js.DynamicNetwork, data: js.Sequences, args: Namespace, options: Any) -> Any:
    if args.forecast is None:
        return js.marginals(net, data, filtered=args.filtered, **options)
    return js.forecast(net, data, args.forecast, **options)


def _at_steps(column: Column, rows: "Arrangement") -> Column:
    """A column with a position for each sequence and step. A step without a row is empty."""
    return Column([*column.values, ""], rows.gather(column.positions, len(column.values)))


def plot(net: js.DynamicNetwork, case: Case, tables: Sequence[str], args: Namespace) -> None:
    """The beliefs over time, or without a file the arcs of one step."""
    if charts := flags_used(args, "conditioned", "side_effects", "sensitivity", "information"):
        raise OptionError(
            f"{charts[0]} is not for a dynamic network. Write some steps of it as an ordinary one "
            "with `jaxshield convert --unroll N`."
        )
    if len(tables) > 1 or ((case or args.forecast) and not tables):
        raise OptionError("Beliefs over time need one CSV file, with a row for each step.")
    options = given(args, "depth", "top") | {"path": args.output}
    nodes = node_names(args.nodes, net.variables) or None
    if not tables or args.no_bars:
        js.plot(net, nodes=nodes, **options)
        return
    data = _picked(read_sequences(net, tables[0], args, case)[0], args.only)
    limits = given(args, *LIMITS)
    js.plot(_beliefs(net, data, args, limits | {"nodes": nodes}), nodes=nodes, **options)


def _picked(data: js.Sequences, words: Sequence[str]) -> js.Sequences:
    """The sequences that --only names, or all."""
    if not words:
        return data
    if data.index is None:
        raise OptionError(
            "--only takes the labels of sequences. Name their column with --sequence."
        )
    index = LabelIndex(list(map(as_label, data.index)))
    for word in words:
        if index.find(word) is None:
            raise EvidenceError(f"The data has no sequence {word!r}. {index.advice(word)}")
    return data[list(map(index.find, words))]
