"""`jaxshield uncertainty`: beliefs with intervals."""

from argparse import Namespace
from functools import partial
from typing import Any

import jaxshield as js
from jaxshield.cli.answers import Columns
from jaxshield.cli.inputs import load_model
from jaxshield.cli.output import Report
from jaxshield.cli.questions import answer, read_question
from jaxshield.cli.words import LIMITS, experience_options, given, node_names
from jaxshield.errors import check_share
from jaxshield.inference.query import check_network, own_nodes

_ENDS = ("probability", "low", "high")


def run(args: Namespace) -> None:
    net = check_network(load_model(args), "uncertainty")
    check_share("--level", args.level, 0.9)
    nodes = node_names(args.nodes, net.variables) or [net.names[n] for n in own_nodes(net)]
    options = given(args, "draws", "seed", "impossible", *LIMITS)
    ask = partial(js.uncertainty, net, nodes=nodes, **options)
    ask = partial(ask, **experience_options(args, net.variables))
    pairs = [(name, label) for name in dict.fromkeys(nodes) for label in net.variables[name]]

    def columns(result: js.Uncertainty) -> Columns:
        header = [f"{name}={label}{end}" for name, label in pairs for end in ("", " low", " high")]
        return Columns(header, result.packed(args.level).reshape(-1, len(header)), [])

    def describe(result: js.Uncertainty) -> Report:
        found: dict[str, Any] = {}
        for (name, label), ends in zip(pairs, result.packed(args.level).tolist(), strict=True):
            found.setdefault(name, {})[str(label)] = dict(zip(_ENDS, ends, strict=True))
        facts = {"level": args.level, "draws": args.draws, "intervals": found, "kept": result.kept}
        return result.sheet(args.level, whole=True).text(), facts

    # Each chunk of rows draws the tables anew. To do that less often, an eighth of the numbers
    # in a row's result are declared, which makes the chunks up to eight times the usual size.
    numbers = len(pairs) * max(args.draws, 8) // 8
    answer(
        read_question(args, net.variables),
        net,
        args,
        ask,
        numbers,
        describe,
        columns,
        level=args.level,
    )
