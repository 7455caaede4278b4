"""Counting the joint states of each node and its parents, into a vector of `Parameters`."""

from collections.abc import Iterable

import numpy as np

from jaxshield.learn.counting import Counter
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.model.expansion import COMPACT
from jaxshield.model.network import Network
from jaxshield.tracing import concrete


def family(net: Network, node: int) -> tuple[int, ...]:
    """The axes of a node's table."""
    return (*net.structure.parents[node], node)


def countable(net: Network, columns: set[int]) -> set[int]:
    """The nodes that have an ordinary table with all its axes among `columns`."""
    return {
        node
        for node in columns
        if columns.issuperset(family(net, node)) and not isinstance(net.tables[node], COMPACT)
    }


def count(parameters: Parameters, data: Data, nodes: Iterable[int]) -> np.ndarray:
    """The counts of some nodes' tables, as a vector like the parameters with 0 elsewhere.

    A row of data counts for a table if it observes the node and all its parents.
    """
    net, counts = parameters.net, np.zeros(len(parameters.given))
    weights = None if data.rows.weights is None else concrete(data.rows.weights)
    counter = Counter(data.column, net.variables.sizes, data.rows.length, weights)
    for node in nodes:
        (block,) = parameters.of_node[node]
        counts[block.span] += counter.table(family(net, node)).ravel()
    return counts
