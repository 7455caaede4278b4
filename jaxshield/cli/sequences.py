"""The commands on a dynamic network, whose CSV files have a row for each step."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import jaxshield as js
from jaxshield.cli import output
from jaxshield.cli.answers import Answers, write_csv, write_json_rows
from jaxshield.cli.columns import id_columns, named_columns, without
from jaxshield.cli.info import describe as describe_network
from jaxshield.cli.inputs import reading
from jaxshield.cli.overwriting import suffix
from jaxshield.cli.query import _constant
from jaxshield.cli.words import LIMITS, given, node_names
from jaxshield.display import aligned, some
from jaxshield.errors import EvidenceError, OptionError
from jaxshield.evidence.files.reader import read_file
from jaxshield.evidence.frames import Column, Table, read_column
from jaxshield.evidence.sequence_encoding import gathered
from jaxshield.evidence.step_rows import Arrangement, arrange
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.model.labels import Label, LabelIndex, as_label

Case = Mapping[str, Label]

_KEYS = ("sequence", "time", "every")


def read_sequences(
    net: js.DynamicNetwork, path: str, args: Namespace, case: Case | None = None
) -> tuple[js.Sequences, Table, Arrangement]:
    """The sequences in a file, its table, and the places of its rows. `case` holds in each row."""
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
    evidence = without(table, skipped + id_columns(table, variables))
    fixed = [(name, partial(_constant, label, table)) for name, label in (case or {}).items()]
    evidence = evidence._replace(columns=evidence.columns + fixed)
    return gathered(variables, evidence, rows, (), vars(args).get("weights")), table, rows


def query(net: js.DynamicNetwork, case: Case, tables: Sequence[str], args: Namespace) -> None:
    """A row of beliefs for each step, blank steps too, in the order of sequences and times."""
    if args.method not in (None, "exact") or args.format == "bars":
        raise OptionError("Beliefs over time are exact, and are written as --format csv or json.")
    if not tables and (case or args.forecast is None):
        raise OptionError(
            f"{args.path} holds a dynamic network. Name a CSV file with a row for each step, or "
            "give --forecast N alone for the first N steps without evidence."
        )
    if args.forecast is not None and args.keep:
        raise OptionError("The steps of a forecast have no rows to --keep columns from.")
    options = given(args, "impossible", *LIMITS)
    options["nodes"] = node_names(args.nodes, net.variables) or None
    data, kept = js.Sequences([], np.zeros((1, 0, 0))), []
    if tables:
        data, table, rows = read_sequences(net, tables[0], args, case)
        names = [name for name in named_columns(args.keep, table) if name not in rows.keys]
        kept = [
            (name, _at_steps(read().as_text(), rows))
            for name, read in table.columns
            if name in names
        ]
    beliefs = _beliefs(net, data, args, options)
    sequences, steps, index = beliefs.timeline.every_step(np.asarray(beliefs.lengths))
    levels = range(data.index is None, 2)
    keys = [(str(index.names[n]), read_column(index.get_level_values(n)).as_text()) for n in levels]
    kept = [(name, Column(cells, places[sequences, steps])) for name, (cells, places) in kept]
    packed, logs = beliefs.packed[sequences, steps], beliefs.log_evidence[sequences]
    flat = Marginals(beliefs.selection, packed, logs, True)
    with output.open_output(args.output) as file:
        if (args.format or suffix(args.output or "")[1:]) == "json":
            write_json_rows(file, [Answers(flat, keys + kept)], args.decimals, {})
        else:
            write_csv(file, [Answers(flat, keys + kept)], args.decimals)


def _beliefs(net: js.DynamicNetwork, data: js.Sequences, args: Namespace, options: Any) -> Any:
    if args.forecast is None:
        return js.marginals(net, data, filtered=args.filtered, **options)
    return js.forecast(net, data, args.forecast, **options)


def _at_steps(column: Column, rows: Arrangement) -> Column:
    """A column with a position for each sequence and step. A step without a row is empty."""
    return Column([*column.values, ""], rows.gather(column.positions, len(column.values)))


def plot(net: js.DynamicNetwork, case: Case, tables: Sequence[str], args: Namespace) -> None:
    """The beliefs over time, or without a file the arcs of one step."""
    for chart in "conditioned", "side_effects", "sensitivity", "information":
        if getattr(args, chart):
            raise OptionError(
                f"--{chart.replace('_', '-')} is not for a dynamic network. Write some steps of it "
                "as an ordinary one with `jaxshield convert --unroll N`."
            )
    if len(tables) > 1 or ((case or args.forecast) and not tables):
        raise OptionError("Beliefs over time need one CSV file, with a row for each step.")
    options = given(args, "depth", "top") | {"path": args.output}
    nodes = node_names(args.nodes, net.variables) or None
    if not tables or args.no_bars:
        js.plot(net, nodes=nodes, **options)
        return
    data, limits = (
        _picked(read_sequences(net, tables[0], args, case)[0], args.only),
        given(args, *LIMITS),
    )
    js.plot(_beliefs(net, data, args, limits | {"nodes": nodes}), nodes=nodes, **options)


def _picked(data: js.Sequences, words: Sequence[str]) -> js.Sequences:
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


def describe(net: js.DynamicNetwork) -> tuple[str, dict[str, Any]]:
    """The nodes of a step, their stand-ins and the constraints, as text and as plain values."""
    template, count = describe_network(net.template)[1], net.table_count
    nodes, first = template["nodes"][: len(net)], template["nodes"][len(net) : count]
    rows = [["node", "states", "parents", ""]]
    for node in net.template.nodes[:count]:
        notes = [f'"{node.title}"'] * bool(node.title) + ["no table"] * (node.table is None)
        rows.append([node.name, some(node.states), some(node.parents), ", ".join(notes)])
    lines = [repr(net), *aligned(rows), *[f"Constraint: {rule}" for rule in net.constraints]]
    first = [facts | {"name": node.name} for facts, node in zip(first, net.first, strict=True)]
    facts = {"kind": "dynamic", "nodes": nodes, "first": first}
    return "\n".join(lines), facts | {"constraints": template["constraints"]}
