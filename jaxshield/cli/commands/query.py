"""`jaxshield query`: the beliefs for one case, or for each row of a CSV file."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import Any

import jaxshield as js
from jaxshield.cli import output, sequences
from jaxshield.cli.answers import Answers, bars, records, write_rows
from jaxshield.cli.case_files import answer_chunks
from jaxshield.cli.inputs import load_model
from jaxshield.cli.questions import Question, read_question
from jaxshield.cli.words import LIMITS, flag_of, given, node_names
from jaxshield.errors import OptionError
from jaxshield.inference.query import own_nodes
from jaxshield.inference.results.beliefs import Marginals
from jaxshield.text import notify

_METHOD_OF = {
    "samples": "sampling",
    "seed": "sampling",
    "damping": "loopy",
    "max_iterations": "loopy",
}
"""The method that each option belongs to."""


def run(args: Namespace) -> None:
    model = load_model(args)
    question = read_question(args, model.variables)
    _check_options(args, question)
    if isinstance(model, js.DynamicNetwork):
        return sequences.query(model, question, args)
    nodes = node_names(args.nodes, model.variables) or [model.names[n] for n in own_nodes(model)]
    options = given(args, "method", "impossible", *_METHOD_OF, *LIMITS)
    ask: Callable[..., Marginals] = partial(_marginals, model, nodes=nodes, **options)
    case, table, kind = question
    if table is None:
        return _write_case(ask(case), question, model, args)
    numbers = sum(len(model.variables[name]) for name in nodes)
    chunks = answer_chunks(partial(ask, progress=False), table, numbers, case, model, args)
    write_rows(starmap(Answers, chunks), kind, args, output.findings_facts(model))


def _check_options(args: Namespace, question: Question) -> None:
    if question.table and args.format == "bars":
        raise OptionError("Bars show one case. For a table, use --format csv or json.")
    if args.decimals is not None and not 0 <= args.decimals <= 15:
        raise OptionError("--decimals takes 0 to 15. Leave it out for every digit.")
    for option in given(args, *_METHOD_OF):
        if args.method != _METHOD_OF[option]:
            raise OptionError(f"{flag_of(option)} needs --method {_METHOD_OF[option]}.")


def _marginals(model: Any, evidence: Any, **options: Any) -> Marginals:
    beliefs = js.marginals(model, evidence, **options)
    if not beliefs.exact:
        notify("These beliefs are approximate.")
    return beliefs


def _write_case(beliefs: Marginals, question: Question, model: Any, args: Namespace) -> None:
    case, _, kind = question
    if kind == "json":
        record = next(records(Answers(beliefs, []), args.decimals))
        output.write_json(record | output.findings_facts(model), args.output)
    elif kind == "csv":
        write_rows([Answers(beliefs, [])], kind, args, {})
    else:
        notes = dict.fromkeys(getattr(model, "findings", ()), "finding")
        notes |= dict.fromkeys(case, "observed")
        decimals = 4 if args.decimals is None else args.decimals
        text = bars(beliefs, notes, decimals, output.encoding_of(args.output))
        output.write_text(text, args.output)
