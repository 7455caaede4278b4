"""Naming and ranking the entries of tables, for results that list the most important ones."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxshield.display import clip
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax


def table_rows(net: Network, node: int) -> np.ndarray:
    """A table as (rows, states). A noisy one has the rows of each link, and then the leak."""
    size = net.variables.sizes[node]
    leaves = [leaf.reshape(-1, size) for leaf in jax.tree.leaves(net.tables[node])]
    return np.concatenate([np.empty((0, size)), *leaves])


def entry_name(net: Network, node: int, row: int, state: int) -> str:
    """An entry of `table_rows` as text, such as "P(Grass=wet | Rain=yes)"."""
    name, parents = net.names[node], [net.names[p] for p in net.structure.parents[node]]
    axes = [[f"{parent}={label}" for label in net.variables[parent]] for parent in parents]
    if isinstance(net.tables[node], NoisyMax):
        given = [*(f"{link} alone" for axis in axes for link in axis), "leak"][row]
    else:
        places = np.unravel_index(row, list(map(len, axes)))
        given = ", ".join(axis[place] for axis, place in zip(axes, places, strict=True))
    outcome = f"{clip(name)}={clip(net.variables[name][state], 20)}"
    return f"P({outcome}{' | ' * bool(given)}{clip(given, 70)})"


def largest_by_row(sizes: Mapping[int, np.ndarray], top: int) -> list[tuple[int, int, int]]:
    """(node, row, state) of the `top` largest entries by magnitude, with at most one from a row.

    Entries of 0 are left out.

    Args:
        sizes: for some nodes, a number of either sign for each entry of `table_rows`.
    """
    found = []
    for node, numbers in sizes.items():
        # The last bits must not choose between two states of a row, or between equal rows.
        mantissas, exponents = np.frexp(abs(numbers))
        rounded = np.ldexp(mantissas.round(9), exponents)
        largest, states = rounded.max(axis=1), rounded.argmax(axis=1)
        rows = np.argsort(-largest, kind="stable")[:top].tolist()
        found += [(-largest[row], node, row, int(states[row])) for row in rows if largest[row]]
    return [entry[1:] for entry in sorted(found)[:top]]
