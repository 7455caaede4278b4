"""Zeros that a fit produced, as opposed to those that the user wrote.

A zero that the user wrote is structural, and every fit keeps it. One that a fit produced only means
that no case showed that state, so the next fit may raise it.
"""

from collections.abc import Mapping

import jax
import numpy as np

from jaxshield.model.arrays import table_size, table_to_vector, vector_to_table
from jaxshield.model.network import Network, with_fitted_zeros
from jaxshield.model.records import Mask
from jaxshield.tracing import namespace


def fitted_zeros(net: Network) -> dict[int, np.ndarray]:
    """`{node: mask over table_to_vector(its table)}`, for the nodes that have fitted zeros."""
    return {
        node: mask.array()
        for node, mask in net.structure.fitted_zeros
        if mask.shape == (table_size(net.tables[node]),)
    }


def marked(net: Network, zeros: Mapping[int, np.ndarray]) -> Network:
    """The network with exactly these fitted zeros, given as `fitted_zeros` returns them."""
    masks = {node: Mask.of(marks) for node, marks in zeros.items() if marks.any()}
    return with_fitted_zeros(net, masks) if masks or net.structure.fitted_zeros else net


def lifted(net: Network, value: float) -> Network:
    """The network with a small `value` in place of its fitted zeros. Rows are not normalised."""
    tables = list(net.tables)
    for node, zeros in fitted_zeros(net).items():
        tables[node] = jax.tree.map(
            lambda leaf, marks: namespace(leaf).where(marks & (leaf == 0), value, leaf),
            tables[node],
            vector_to_table(zeros, tables[node]),
        )
    return Network.tree_unflatten(net.structure, (tuple(tables), net.constraints))


def marked_by(net: Network, raised: Network) -> Network:
    """The inverse of `lifted`: `net`, whose zeros count as fitted where `raised` is above 0."""
    zeros = {
        node: (table_to_vector(table) == 0) & (table_to_vector(other) > 0)
        for node, (table, other) in enumerate(zip(net.tables, raised.tables, strict=True))
        if table_size(table)
    }
    return marked(net, zeros)
