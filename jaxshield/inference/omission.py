"""The findings of each row, and rows with some of them left out."""

from collections.abc import Sequence

import numpy as np

from jaxshield.engine.types import Rows
from jaxshield.tracing import concrete


def findings_by_node(rows: Rows) -> dict[int, np.ndarray]:
    """For each node of the evidence, which rows give a state or a likelihood that is not flat."""
    found = dict(zip(rows.columns, concrete(rows.codes).T >= 0, strict=True))
    for scopes, table, _ in rows.soft:
        uneven = concrete(table.min(axis=2) < table.max(axis=2))
        for (node,), in_rows in zip(scopes, uneven.T, strict=True):
            found[node] = found.get(node, False) | in_rows
    return found


def omitting(rows: Rows, nodes: Sequence[int], omitted: np.ndarray) -> Rows:
    """The rows without their findings on `nodes` wherever `omitted`, (rows, nodes), is set."""
    place = {node: number for number, node in enumerate(nodes)}
    # A last column of False serves the nodes that are not among `nodes`.
    omitted = np.column_stack([omitted, np.zeros(rows.length, bool)])

    def omitted_from(some: Sequence[int]) -> np.ndarray:
        return omitted[:, [place.get(node, -1) for node in some]]

    soft = []
    for block in rows.soft:
        flat = omitted_from([node for (node,) in block.scopes])[..., None]
        soft.append(block._replace(table=np.where(flat, float(not block.log), block.table)))
    return Rows(rows.columns, np.where(omitted_from(rows.columns), -1, rows.codes), tuple(soft))
