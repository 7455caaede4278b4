"""Drawing a voting gate from the count of its parents."""

import numpy as np

from jaxshield.inference.sampling.batch import SampleBatch
from jaxshield.inference.sampling.categorical import Categorical
from jaxshield.model.gates import KOfN
from jaxshield.model.network import Network


class GateStep:
    """A node whose table is `k_of_n`."""

    def __init__(self, net: Network, node: int) -> None:
        self.nodes, self.parents = (node,), net.structure.parents[node]
        gate: KOfN = net.tables[node]
        self.masks = gate.masks([net.variables[net.names[parent]] for parent in self.parents])
        self.distributions = Categorical(gate.chances(np.arange(len(self.parents) + 1)))

    def draw(self, batch: SampleBatch) -> None:
        (node,), counts = self.nodes, np.zeros(len(batch), np.min_scalar_type(len(self.parents)))
        for parent, mask in zip(self.parents, self.masks, strict=True):
            counts += mask.take(batch.states[parent])
        batch.states[node] = batch.draw_from(self.distributions, counts, batch.seen.get(node))

    def table_draws(self) -> None:
        """None: compiled code holds only the states of nodes, and has no place for the count."""
