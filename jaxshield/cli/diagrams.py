"""What the commands for networks do with an influence diagram."""

from argparse import Namespace
from typing import Any

import jaxshield as js
from jaxshield.display import aligned, some
from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.formats.common.diagrams import CHANCE, UTILITY, as_network, kind_of

_COMMANDS = ("decide", "info", "convert", "plot")
_FOR_NETWORKS = ("constraint_node", "conditioned", "side_effects", "sensitivity", "information")


def check_command(model: Any, args: Namespace) -> None:
    """Refuse a command or flag that is not for this kind of model."""
    options = vars(args)
    if not isinstance(model, js.InfluenceDiagram):
        for flag in ("memory", "follow") if args.command != "decide" else ():
            if options.get(flag):
                raise OptionError(f"--{flag} is for decisions, which {args.path} does not hold.")
        return
    flags = [f"--{flag.replace('_', '-')}" for flag in _FOR_NETWORKS if options.get(flag)]
    if flags or args.command not in _COMMANDS:
        names = listing(node.name for node in (*model.decisions, *model.utilities))
        raise ModelError(
            f"{args.path} has decisions or utilities ({names}), which "
            f"{flags[0] if flags else args.command} does not take. Use `jaxshield decide`, or "
            "write the network that follows the best policy with `jaxshield convert --follow`."
        )


def describe(model: js.InfluenceDiagram) -> tuple[str, dict[str, Any]]:
    """A diagram's nodes, constraints and findings, as text and as plain values."""
    from jaxshield.cli.info import describe as describe_network

    net, roles = as_network(model)
    facts = describe_network(net)[1]
    facts["kind"] = "influence_diagram"
    rows = [["node", "kind", "states", "parents", ""]]
    for node, fields in zip(net.nodes, facts["nodes"], strict=True):
        fields["kind"] = kind = kind_of(node.name, roles)
        fields["states"] = states = () if kind == UTILITY else node.states
        notes = [f'"{node.title}"'] * bool(node.title) + ["helper"] * fields["helper"]
        notes += ["no table"] * (kind == CHANCE and node.table is None)
        notes += [f"finding: {model.findings[node.name]}"] if node.name in model.findings else []
        rows.append([node.name, kind, some(states), some(node.parents), ", ".join(notes)])
    rules = [f"Constraint: {rule}" for rule in model.constraints]
    return "\n".join([repr(model), *aligned(rows), *rules]), facts
