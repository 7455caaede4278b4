"""Where an iterative fit starts."""

from collections.abc import Callable

import numpy as np

from jaxshield.learn.fitting.counts import count, countable
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.model.noisy import NoisyMax

RESTARTS = 8  # The default number of starts, where a hidden node needs a random one.
# The standard deviation of the noise on ln(entry) that breaks a partial symmetry.
_SLIGHT_SPREAD = 0.05


def starting_points(
    parameters: Parameters,
    data: Data,
    restarts: int | None,
    seed: int,
    reserve: Callable[[int], None],
) -> np.ndarray:
    """The parameter vectors to start from, (starts, values).

    The first keeps the given tables, and nodes without one start from smoothed counts. If the
    children of a hidden node treat its states alike, that is a saddle point which no optimiser
    leaves, so their tables are perturbed at random. Further starts perturb those tables anew or, if
    the caller gave `restarts`, all tables.

    Args:
        reserve: called with the number of starts, before they take any memory.
    """
    reserve(restarts or 1)
    net, rng = parameters.net, np.random.default_rng(seed)
    empty = {node for node, table in enumerate(net.tables) if table is None}
    counts = count(parameters, data, empty & countable(net, set(data.column)))
    unset = ~parameters.mask({None, *range(len(net))} - empty)
    weights = np.where(unset, counts + parameters.prior + data.unit / 2, parameters.given)
    weights[(weights == 0) & parameters.free] = 0.01
    first = parameters.normalised(weights, parameters.given)

    all_alike, some_alike = _symmetric(parameters, data, first)
    drawn = parameters.mask(all_alike)
    total = restarts or (RESTARTS if (drawn & parameters.free).any() else 1)
    reserve(total)
    spread = np.ones((total, len(first)))
    spread[0] = np.where(drawn, 1, _SLIGHT_SPREAD * parameters.mask(some_alike))
    if restarts is None:
        spread[1:] = spread[0]
    perturbed = first * np.exp(spread * rng.standard_normal(spread.shape))
    return parameters.lifted(parameters.normalised(perturbed, parameters.given))


def _symmetric(parameters: Parameters, data: Data, values: np.ndarray) -> tuple[set[int], set[int]]:
    """Two sets of children of hidden nodes, whose tables need noise to break a symmetry.

    In the first the tables are the same for all states of the hidden parent. In the second they are
    the same for some states, or the parent may be exchangeable with another.
    """
    net, all_alike, some_alike = parameters.net, set(), set()
    for node, children in enumerate(net.structure.children):
        # A k_of_n child has no parameters to perturb, and already treats the states differently.
        gated = not all(parameters.of_node[child] for child in children)
        if gated or not children or not _hidden_from(data, node, children):
            continue
        size, slices = net.variables.sizes[node], []
        for child in children:
            axis, blocks = net.structure.parents[child].index(node), parameters.of_node[child]
            block = blocks[0]
            if isinstance(net.tables[child], NoisyMax):  # It has a link for each parent.
                block, axis = blocks[axis], 0
            slices.append(np.moveaxis(parameters.view(values, block), axis, 0).reshape(size, -1))
        kinds = len({row.tobytes() for row in np.hstack(slices).round(12)})
        if kinds == 1 < size:
            all_alike.update(children)
        elif kinds < size or _has_twin(parameters, data, node):
            some_alike.update(children)
    return all_alike, some_alike


def _has_twin(parameters: Parameters, data: Data, node: int) -> bool:
    """Whether another hidden node has the same children, so that the two may be exchangeable."""
    structure = parameters.net.structure
    children = structure.children[node]
    return any(
        other != node and other not in data.seen and structure.children[other] == children
        for other in structure.parents[children[0]]
    )


def _hidden_from(data: Data, node: int, children: list[int]) -> bool:
    """Whether the data leaves open what a node's states mean for its children.

    That is so if the node is never observed, or never in the same row as an observed child.
    """
    if node not in data.seen:
        return True
    shown = [child for child in children if child in data.seen and child in data.column]
    if node in data.complete or node not in data.column or not shown:
        return False
    # A blank is -1, so the bitwise or of two codes is negative unless both are observed.
    return not any(((data.column[node] | data.column[child]) >= 0).any() for child in shown)
