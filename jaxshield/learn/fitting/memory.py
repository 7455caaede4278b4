"""The working memory of a fit, which is a number of copies of all its parameters."""

import math
from dataclasses import replace

import jax

from jaxshield.engine.options import Options
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.errors import TooLarge
from jaxshield.model.network import Network

# Copies of the parameter vector that are alive at once, with some room above the measured peaks. An
# iterative method holds a fixed number, and some more for each start.
COUNTING = 12
_SEARCH = {"em": (20, 26), "gradient": (100, 5)}


def vectors(method: str, starts: int) -> int:
    """The number of copies of the parameter vector that an iterative fit holds."""
    fixed, each = _SEARCH[method]
    return fixed + each * starts


def reserve(net: Network, copies: int, options: Options) -> Options:
    """Set memory aside for `copies` of a network's numbers. Returns options with what is left.

    Raises:
        TooLarge: the copies do not fit within the limit on memory.
    """
    sizes = net.variables.sizes
    entries = [
        math.prod([sizes[variable] for variable in (*parents, node)])
        if table is None
        else sum(leaf.size for leaf in jax.tree.leaves(table))
        for node, (parents, table) in enumerate(zip(net.structure.parents, net.tables, strict=True))
    ]
    total = sum(entries) + sum(leaf.size for leaf in jax.tree.leaves(net.constraints))
    needed, limit = 8 * copies * total, options.memory_limit or default_limit()
    if needed >= limit:
        largest = net.names[entries.index(max(entries))]
        fewer = " Fewer restarts need less." if copies > vectors("gradient", 1) else ""
        raise TooLarge(
            f"Fitting {total:,} entries needs about {needed:,} bytes, above the limit of "
            f"{limit:,.0f}. Raise memory_limit=, or give {largest!r}, which has the largest table, "
            f"fewer parents or a noisy_or or noisy_max table to start from.{fewer}"
        )
    return replace(options, memory_limit=limit - needed) if options.memory_limit else options
