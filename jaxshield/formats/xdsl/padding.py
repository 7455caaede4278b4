"""A second state, of probability 0, for nodes of one state, which GeNIe refuses."""

import numpy as np

from jaxshield.errors import FormatError
from jaxshield.formats.common.diagrams import DECISION, UTILITY
from jaxshield.formats.common.limits import MAX_ENTRIES
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.writing.exported import ExportedNode
from jaxshield.model.expansion import fresh_name
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax, noisy_max

UNUSED = "jaxshield_unused"
"""The name of the added state, by which it is found and removed on reading."""


def padded(node: ExportedNode) -> ExportedNode:
    """The node with a second state if it has one, and with rows for those added to its parents."""
    table = node.table
    if node.kind == DECISION:  # All tables repeat their rows for its second option.
        return node._replace(states=(*node.states, UNUSED)) if len(node.states) == 1 else node
    if isinstance(table, NoisyMax) or 1 not in table.shape:
        return node
    if table.size * 2 ** (table.shape.count(1) - (node.kind == UTILITY)) > MAX_ENTRIES:
        raise FormatError(
            f"{node.original.name!r} has too many parents of one state, each of which needs a "
            "second in this format. Remove their arcs, which have no effect, or use another format."
        )
    table = np.broadcast_to(table, (*[max(size, 2) for size in table.shape[:-1]], table.shape[-1]))
    if node.kind == UTILITY:
        return node._replace(utilities=table[..., 0])
    states, labels = node.states, node.original.states
    if len(states) == 1:
        table = np.concatenate([table, np.zeros_like(table)], axis=-1)
        states, labels = (*states, UNUSED), (*labels, fresh_name(UNUSED, labels))
    return node._replace(states=states, original=Node(node.name, labels, node.parents, table))


def remove_padding(drafts: Drafts) -> None:
    """Undo `padded`, but for a node whose added state has been given a probability since."""
    unused = {
        name
        for name, draft in drafts.nodes.items()
        if draft.states[1:] == (UNUSED,)
        and (
            draft.kind == DECISION
            or (isinstance(draft.table, np.ndarray) and not draft.table[1::2].any())
        )
    }
    for name, draft in drafts.nodes.items() if unused else ():
        kept = [slice(1 if each in unused else None) for each in (*draft.parents, name)]
        if name in unused:
            draft.states = draft.states[:1]
        if isinstance(table := draft.table, NoisyMax):
            links = [link[rows] for link, rows in zip(table.links, kept, strict=False)]
            draft.table = noisy_max(links, table.leak, order=table.order)
        elif table is not None:
            table = table.reshape(draft.shape)[tuple(kept)]
            draft.table, draft.shape = table.ravel(), table.shape
