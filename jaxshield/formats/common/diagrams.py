"""An influence diagram as a network, so that one reader and one writer serve both.

A decision is replaced by a *stand-in*: a node without a table. The stand-in of a utility also has
just one state. Their names, labels, text and positions are then treated as any node's. A mapping of
`Roles` says which nodes are stand-ins, and holds the utilities' tables.
"""

from collections.abc import Mapping

import numpy as np

from jaxshield.model.diagram import AnyNode, Decision, InfluenceDiagram, Utility
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.text import notify
from jaxshield.tracing import concrete

CHANCE, DECISION, UTILITY = "chance", "decision", "utility"
UTILITY_STATES = (UTILITY,)

Roles = Mapping[str, np.ndarray | None]
"""By name: for each utility its table, with an axis for each parent, and for each decision None."""

_SHARED = ("constraints", "findings", "unsatisfiable", "helpers", "unconfirmed", "details")
"""The arguments that `Network` and `InfluenceDiagram` have in common, beside the nodes."""


def kind_of(name: str, roles: Roles) -> str:
    """Whether a node is of the kind CHANCE, DECISION or UTILITY."""
    return CHANCE if name not in roles else DECISION if roles[name] is None else UTILITY


def as_network(model: Network | InfluenceDiagram) -> tuple[Network, Roles]:
    """The model as a network with stand-ins, its nodes in the same order, and their roles."""
    if isinstance(model, Network):
        return model, {}
    roles: dict[str, np.ndarray | None] = dict.fromkeys(node.name for node in model.decisions)
    roles |= {node.name: concrete(node.table) for node in model.utilities}
    nodes = [
        Node(node.name, UTILITY_STATES, node.parents, **_presentation(node))
        if isinstance(node, Utility)
        else model.skeleton[node.name]
        for node in model.nodes
    ]
    return model.skeleton.replace(nodes=nodes), roles


def as_diagram(net: Network, roles: Roles) -> InfluenceDiagram:
    """The reverse of `as_network`."""
    if net.structure.shielded is not None:
        notify(
            "Decisions or utilities were added to a shielded network. Its helper nodes are read "
            "as plain ones, with no guarantee. Give the diagram the constraints in their place."
        )

    def restored(node: Node) -> AnyNode:
        if node.name not in roles:
            return node
        if (table := roles[node.name]) is None:
            return Decision(node.name, node.states, node.parents, **_presentation(node))
        return Utility(node.name, node.parents, table, **_presentation(node))

    return InfluenceDiagram(map(restored, net.nodes), **{key: getattr(net, key) for key in _SHARED})


def table_bytes(table: np.ndarray | None) -> np.ndarray:
    """The bytes of a utility's table, or none for a decision, to be given to `checksum`.

    That rounds probabilities to float32. As bytes, utilities count to their last digit.
    """
    return np.frombuffer(b"" if table is None else (table + 0.0).astype("<f8").tobytes(), np.uint8)


def _presentation(node: AnyNode) -> dict:
    return {"title": node.title, "position": node.position, "details": node.details}
