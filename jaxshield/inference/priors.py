"""The queries that edits need: `without_arc` averages a table over a parent's prior."""

from collections.abc import Sequence

import numpy as np

from jaxshield.errors import ModelError
from jaxshield.inference.joint import joint
from jaxshield.inference.marginals import marginals
from jaxshield.inference.separation import independent
from jaxshield.model.network import Network
from jaxshield.model.structure import reach


def prior(net: Network, names: Sequence[str]) -> np.ndarray:
    """The joint distribution of some nodes without the findings, with an axis for each name."""
    part = _relevant_part(net, names)
    if part.traced:
        raise ModelError("This edit needs concrete tables. Make it outside jit, vmap and grad.")
    if len(names) == 1:
        return np.asarray(marginals(part, nodes=names)[names[0]])
    return np.asarray(joint(part, names).values)


def is_apart(net: Network, name: str, others: Sequence[str]) -> bool:
    """Whether a node is d-separated from some others, if the findings are left out."""
    return not others or independent(_relevant_part(net, [name, *others]), name, others)


def _relevant_part(net: Network, names: Sequence[str]) -> Network:
    """The part that the nodes' prior depends on, so that other nodes need not have tables yet."""
    findings = {name: label for name, label in net.findings.items() if name in net.helpers}
    if findings or net.constraints:
        return net.replace(findings=findings)
    above = reach(net.variables.select(names), net.structure.parents)
    return Network([net.nodes[number] for number in sorted(above)])
