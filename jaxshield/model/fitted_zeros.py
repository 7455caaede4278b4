"""Zeros that a fit produced. Unlike those that the user wrote, they are free in the next fit."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxshield.model.network import Network, with_fitted_zeros
from jaxshield.model.records import Mask
from jaxshield.tracing import namespace


def fitted_zeros(net: Network) -> dict[int, np.ndarray]:
    """For some nodes, which entries a fit left at 0, with the table's arrays laid end to end."""
    return {
        node: mask.array()
        for node, mask in net.structure.fitted_zeros
        if mask.shape == (sum(leaf.size for leaf in jax.tree.leaves(net.tables[node])),)
    }


def marked(net: Network, zeros: Mapping[int, np.ndarray]) -> Network:
    """The network with these as its fitted zeros."""
    masks = {node: Mask.of(own) for node, own in zeros.items() if own.any()}
    return with_fitted_zeros(net, masks) if masks or net.structure.fitted_zeros else net


def lifted(net: Network, value: float) -> Network:
    """The network with a small `value` in place of its fitted zeros. Rows are not normalised."""
    tables = list(net.tables)
    for node, zeros in fitted_zeros(net).items():
        leaves, treedef = jax.tree.flatten(tables[node])
        parts = np.split(zeros, np.cumsum([leaf.size for leaf in leaves])[:-1])
        raised = [
            namespace(leaf).where(part.reshape(leaf.shape) & (leaf == 0), value, leaf)
            for leaf, part in zip(leaves, parts, strict=True)
        ]
        tables[node] = jax.tree.unflatten(treedef, raised)
    return Network.tree_unflatten(net.structure, (tuple(tables), net.constraints))


def marked_by(net: Network, raised: Network) -> Network:
    """The network, whose fitted zeros are those that are above 0 in one of the same shapes."""
    zeros = {
        node: np.concatenate([((a == 0) & (b > 0)).ravel() for a, b in zip(*pair, strict=True)])
        for node, tables in enumerate(zip(net.tables, raised.tables, strict=True))
        if (pair := list(map(jax.tree.leaves, tables)))[0]
    }
    return marked(net, zeros)
