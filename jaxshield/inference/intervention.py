"""Setting nodes from outside the model."""

from collections.abc import Mapping

import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.inference.query import check_network
from jaxshield.model.labels import Label
from jaxshield.model.network import Network


def do(net: Network, settings: Mapping[str, Label]) -> Network:
    """The network after an intervention: each named node loses its parents and takes its label.

    A finding on such a node is dropped. Constraints still hold, so the other nodes of a
    constrained group respond to an intervention on one of them.

    Args:
        settings: `{name: label}`, or a number for a node with bands.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> js.marginals(js.do(net, {"Wet": "yes"}))["Rain"].round(3)  # Hosing brings no rain.
        array([0.2, 0.8])
    """
    net = check_network(net, "do")
    if not isinstance(settings, Mapping):
        raise EvidenceError(f"do takes one {{name: label}}, not a {type(settings).__name__}.")
    nodes, findings, done = list(net.nodes), dict(net.findings), set()
    for name, label in settings.items():
        number = net.variables.number(name, EvidenceError)
        node = nodes[number]
        if number in done:
            raise EvidenceError(f"The intervention sets {node.name!r} twice. Keep one.")
        done.add(number)
        certain = np.arange(len(node.states)) == net.variables.code(number, label)
        nodes[number] = node.replace(parents=(), table=certain, experience=None)
        findings.pop(node.name, None)
    return net.replace(nodes=nodes, findings=findings)
