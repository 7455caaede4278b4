"""An order that runs along a model's longest direction, such as the loci of a pedigree."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

_FEW_VARIABLES = 50
"""A connected part with fewer variables has no direction worth following."""


def spectral_order(scopes: Sequence[Collection[int]], order: Sequence[int]) -> list[int]:
    """`order`, with each large connected part sorted by the Fiedler vector of its graph.

    That is the slowest mode of a random walk from a variable, through a tensor, to a variable.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components
    from scipy.sparse.linalg import ArpackError, eigsh

    place = {variable: i for i, variable in enumerate(order)}
    tensors = np.repeat(np.arange(len(scopes)), [len(scope) for scope in scopes])
    variables = np.array([place[variable] for scope in scopes for variable in scope], int)
    weights = (np.bincount(tensors)[tensors] * np.bincount(variables)[variables]) ** -0.5
    half = csr_array((weights, (tensors, variables)), (len(scopes), len(order)))
    walk = csr_array(half.T @ half)  # Symmetric, and similar to the walk's matrix.
    _, parts = connected_components(walk, directed=False)
    found = np.array(order, int)
    for part in np.flatnonzero(np.bincount(parts) >= _FEW_VARIABLES):
        members = np.flatnonzero(parts == part)
        first = np.random.default_rng(0).random(len(members))
        with suppress(ArpackError):  # The part then keeps its order.
            _, modes = eigsh(
                walk[members][:, members], 2, which="LA", v0=first, tol=1e-6, maxiter=300
            )
            position = modes[:, 0] / modes[:, 1]
            # The sign is arbitrary, and rounding errors must not decide ties.
            position = (position * np.sign(position @ first)).round(5)
            found[members] = found[members[position.argsort(kind="stable")]]
    return found.tolist()
