"""`jaxshield plot`: a network with its beliefs, or a chart about it."""

from argparse import Namespace
from typing import Any

import jaxshield as js
from jaxshield.cli import sequences
from jaxshield.cli.inputs import load_model
from jaxshield.cli.words import LIMITS, given, node_names, node_states, read_evidence
from jaxshield.errors import OptionError


def run(args: Namespace) -> None:
    model = load_model(args)
    case, tables = read_evidence(args.evidence, model.variables)
    if isinstance(model, js.DynamicNetwork):
        return sequences.plot(model, case, tables, args)
    if tables:
        raise OptionError(f"A picture shows one case. Give NAME=STATE in place of {tables[0]}.")
    limits, options = given(args, *LIMITS), given(args, "depth", "top", "change", "memory")
    options["nodes"] = node_names(args.nodes, model.variables) or None
    subject: Any
    if args.side_effects:
        subject = js.side_effects(model, case, **limits)
    elif args.information is not None:
        subject = js.mutual_information(model, args.information, case, **limits)
    elif args.sensitivity is not None:
        (name, state), *others = node_states([args.sensitivity], model.variables)
        if others:
            raise OptionError("--sensitivity takes the state of one node. Leave the others out.")
        subject = js.sensitivity(model, name, state, case, **limits)
    else:
        subject = model
        options |= limits | {"evidence": case or None, "conditioned": args.conditioned}
        options |= {"bars": not args.no_bars, "positions": not args.new_layout}
    js.plot(subject, path=args.output, **options)
