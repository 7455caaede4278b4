"""`jaxshield fit`: a network's tables, fitted to a CSV file."""

from argparse import Namespace

import jaxshield as js
from jaxshield.cli import sequences
from jaxshield.cli.advice import with_flags
from jaxshield.cli.constraints import load_constrained
from jaxshield.cli.inputs import read_data
from jaxshield.cli.output import findings_facts, report
from jaxshield.cli.overwriting import suffix
from jaxshield.cli.words import LIMITS, given, node_names, split_names
from jaxshield.errors import FormatError

_OPTIONS = ("method", "pseudocount", "impossible", "restarts", "max_iterations", "seed")
_FACTS = ("method", "log_likelihood", "converged", "iterations", "unseen", "dropped")


def run(args: Namespace) -> None:
    net = load_constrained(args)
    dynamic = isinstance(net, js.DynamicNetwork)
    if (dynamic or getattr(net, "constraints", ())) and suffix(args.output) != ".json":
        what = "a dynamic network" if dynamic else "constraints"
        raise FormatError(f"{args.output} cannot hold {what}. Write to a .json file.")
    if dynamic:
        data = sequences.read_sequences(net, args.data, args)[0]
        frozen = split_names(args.frozen, net.variables.name_index)
    else:
        data, frozen = read_data(args, net.variables), node_names(args.frozen, net.variables)
    result = js.fit(
        net,
        data,
        frozen=frozen,
        weights=None if dynamic else args.weights,
        keep_zeros=not args.free_zeros,
        **given(args, *_OPTIONS, *LIMITS),
    )
    js.save(result.network, args.output)
    if args.plot is not None:
        js.plot(result, path=args.plot)
    facts = {key: getattr(result, key) for key in _FACTS} | findings_facts(net)
    report(args.format, with_flags(str(result), args), facts)
