"""Noisy tables and gates as plain tables, for formats and libraries that have no others."""

import math
from collections.abc import Callable

from jaxshield.engine.runtime.machine import default_limit
from jaxshield.errors import TooLarge
from jaxshield.formats.common.limits import MAX_AXES
from jaxshield.model.expansion import (
    COMPACT,
    combining_entries,
    full_table,
    gate_nodes,
    noisy_nodes,
)
from jaxshield.model.fitted_zeros import lifted, marked_by
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax

PLAIN_ENTRIES = 4096
"""The most entries of a table that is written in full. A larger one becomes a chain of nodes."""
_BYTES_PER_ENTRY = 64  # Memory while writing: as a Python float, and then as text.


def with_plain_tables(net: Network, keep: Callable[[Node], bool] = lambda node: False) -> Network:
    """The network with plain tables in place of gates, and of noisy ones but those to `keep`."""
    if not any(isinstance(table, COMPACT) for table in net.tables):
        return net
    plain = _expanded(net, keep)
    if any(isinstance(net.tables[node], NoisyMax) for node, _ in net.structure.fitted_zeros):
        # Entries that are 0 only through fitted zeros turn positive once those are lifted a little.
        return marked_by(plain, _expanded(lifted(net, 1e-15), keep))
    return plain


def _expanded(net: Network, keep: Callable[[Node], bool]) -> Network:
    """Each compact table in full if that is small, or else as a chain of helper nodes."""
    nodes, helpers, taken, chained = [], [], set(net.names), 0
    for node in net.nodes:
        noisy = isinstance(node.table, NoisyMax)
        if isinstance(node.table, COMPACT) and not (noisy and node.parents and keep(node)):
            sizes = [len(net.variables[parent]) for parent in node.parents]
            if len(node.states) * math.prod(sizes) <= PLAIN_ENTRIES and len(sizes) < MAX_AXES:
                node = node.replace(table=full_table(node, net.variables, ""))
            elif noisy:
                _check_chains(
                    chained := chained + len(sizes) * combining_entries(len(node.states)), node
                )
                *chain, node = noisy_nodes(node, taken)
                helpers += chain
            else:
                *chain, node = gate_nodes(node, taken, net.variables)  # These share their tables.
                _check_chains(chained := chained + sum(link.table.size for link in chain), node)
                helpers += chain
        nodes.append(node)
    return net.replace(nodes=nodes + helpers, helpers=net.helpers | {h.name for h in helpers})


def _check_chains(entries: int, node: Node) -> None:
    """Refuse chains of so many `entries` in all that writing them would exhaust the memory."""
    if (needed := _BYTES_PER_ENTRY * entries) > (limit := default_limit()):
        raise TooLarge(
            f"Writing out the table of {node.name!r} needs about {needed:.3g} bytes, above the "
            f"limit of {limit:.3g}. Give the node fewer states or parents, or save the network as "
            ".json, which holds it as it is."
        )
