"""`jaxshield update`: a network's tables, moved by new cases."""

from argparse import Namespace

import jaxshield as js
from jaxshield.cli.advice import with_flags
from jaxshield.cli.inputs import load_model, read_data
from jaxshield.cli.output import findings_facts, report
from jaxshield.cli.words import LIMITS, experience_options, given, node_names
from jaxshield.inference.query import check_network

_FACTS = ("method", "log_likelihood", "converged", "iterations", "kept", "dropped")


def run(args: Namespace) -> None:
    net = check_network(load_model(args), "update")
    result = js.update(
        net,
        read_data(args, net.variables),
        frozen=node_names(args.frozen, net.variables),
        keep_zeros=not args.free_zeros,
        **experience_options(args, net.variables),
        **given(args, "weights", "impossible", "max_iterations", *LIMITS),
    )
    js.save(result.network, args.output)
    facts = {key: getattr(result, key) for key in _FACTS} | findings_facts(net)
    facts["changes"] = [change._asdict() for change in result.changes()]
    report(args.format, with_flags(str(result), args), facts)
    if args.plot is not None:
        js.plot(result, path=args.plot)
