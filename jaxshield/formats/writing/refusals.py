"""The models that other tools cannot be given, as they would answer wrongly or not at all."""

import math

from jaxshield.errors import listing, spelled
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.network import Network
from jaxshield.model.node import Node

LOWEST_LOG_FINDINGS = math.log(1e-250)
"""The least log probability of a shield's findings that is exported.

Other tools hold that probability in a float, and need room below it for more evidence.
"""


def refusal(net: Network | InfluenceDiagram, target: object, allow_underflow: bool) -> str | None:
    """Why `target`, a file or a library, cannot take the model, and the remedy. None if it can."""
    plain = isinstance(net, Network)
    if plain and net.constraints:
        shielded = spelled("shield(net).network", "the result of `jaxshield shield`")
        return (
            f"{target} cannot hold constraints. Use {shielded}, which has the same distribution "
            "in ordinary nodes."
        )
    if net.constraints:
        remedy = spelled(
            "Use shield(decide(diagram).network).network, which follows the best policy, or "
            "diagram.replace(constraints=[]) to do without them.",
            "`convert --follow` to .json and then `jaxshield shield` give a network that follows "
            "the best policy.",
        )
        return (
            f"{target} cannot hold constraints, and other tools would decide without them. {remedy}"
        )
    if empty := [node.name for node in net.nodes if isinstance(node, Node) and node.table is None]:
        return f"{target} needs a table for {listing(empty)}. Fit the network first."
    if (
        plain
        and net.shielded
        and net.shielded.log_findings < LOWEST_LOG_FINDINGS
        and not allow_underflow
    ):
        return (
            "The findings of this shielded network have a probability of about "
            f"1e{net.shielded.log_findings / math.log(10):.0f}, which would underflow in other "
            "tools. Shield fewer constraints, or pass allow_underflow=True."
        )
    return None
