"""A constrained gate with many parents outside its group, rewritten to have few.

The group depends on those parents only through their count. So helper gates outside the group say
whether that count reaches each level that matters, and the constrained gate counts the helpers.
They are functions of the parents, so the distribution stays, and f has a few shield nodes.
"""

import math
from dataclasses import replace

from jaxshield.model.expansion import fresh_name
from jaxshield.model.gates import KOfN, k_of_n
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.shielding.groups.membership import groups_of

_FEW_STATES = 2**12
"""Joint states of a gate's outside parents, up to which it is left as it is."""


def narrowed(net: Network) -> Network:
    """A checked network with such helpers after its own nodes, or itself if it needs none."""
    changed: dict[str, Node] = {}
    for group in groups_of(net):
        gates = [member for member in group.members if isinstance(net.tables[member], KOfN)]
        inside = {net.names[member] for member in group.members} if gates else set()
        for gate in gates:
            changed |= {node.name: node for node in _split(net, net.nodes[gate], inside, changed)}
    if not changed:
        return net
    nodes = {node.name: node for node in net.nodes} | changed
    result = net.replace(nodes=nodes.values(), helpers=net.helpers | (changed.keys() - set(net)))
    return Network._trusted(**vars(result) | {"_checked": True})


def _split(net: Network, node: Node, inside: set[str], new: dict[str, Node]) -> list[Node]:
    """The helpers of one gate and then the gate itself, or nothing if that would not pay.

    Args:
        inside: the names of the group's members.
        new: the nodes made so far, whose names are taken.
    """
    gate: KOfN = node.table
    counted = {parent: on for parent, on in zip(node.parents, gate.labels, strict=True) if on}
    kept = {parent: on for parent, on in counted.items() if parent in inside}
    outside = {parent: on for parent, on in counted.items() if parent not in inside}
    # Below the lowest level the gate fails whatever the rest do, and from k on it holds.
    lowest = max(gate.k - len(kept) - len(gate.others) + 1, 1)
    levels = range(lowest, min(gate.k, len(outside)) + 1)
    if math.prod([len(net.variables[p]) for p in outside]) <= max(_FEW_STATES, 2 ** len(levels)):
        return []
    taken = {*net.names, *new}
    helpers = [
        Node(
            fresh_name(f"{node.name}_at_least_{n}", taken),
            ["yes", "no"],
            [*outside],
            k_of_n(n, outside),
        )
        for n in levels
    ]
    kept |= {helper.name: ("yes",) for helper in helpers}
    # An arc from a member that is not counted still ties the group together.
    kept |= {parent: () for parent in node.parents if parent in inside and parent not in kept}
    table = replace(gate, k=gate.k - lowest + 1, state=None, labels=tuple(kept.values()))
    return [*helpers, node.replace(parents=list(kept), table=table)]
