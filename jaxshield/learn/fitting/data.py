"""The rows that a network is fitted to, with their weights."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxshield.engine.runtime.chunks import merge_repeats
from jaxshield.engine.types import Rows
from jaxshield.errors import EvidenceError
from jaxshield.evidence.cases import check_row_weights
from jaxshield.evidence.columns import column_of_weights, stored_weights
from jaxshield.evidence.encoding import observe, open_evidence
from jaxshield.evidence.frames import Table
from jaxshield.evidence.reading import Reading
from jaxshield.inference.rows import rows_of
from jaxshield.model.labels import one_or_many
from jaxshield.model.variables import Variables
from jaxshield.tracing import concrete

DISTINCT_SHARE = 0.95
"""Repeated rows are merged if a sample of the rows has under this share of distinct ones."""

NOT_TRACEABLE = "fit cannot run under jit, vmap or grad. Use from_logits there."


class Data:
    """The rows of a table as codes, without those of weight 0.

    Attributes:
        rows: their codes, stored column by column. `rows.weights` is None if all are 1.
        positions: the position of each row in the caller's table, (rows,).
        column: `{node: its codes}`, each (rows,), with -1 for a blank.
    """

    def __init__(self, rows: Rows, positions: np.ndarray) -> None:
        self.rows, self.positions = rows._replace(codes=_by_column(concrete(rows.codes))), positions
        self.column = dict(zip(rows.columns, concrete(self.rows.codes).T, strict=True))

    @staticmethod
    def read(
        variables: Variables, data: Any, weights: Any, ignore: Any, reading: Reading | None = None
    ) -> "Data":
        """The caller's data, in any form that a query takes.

        `weights` is None, an array, a Series that is matched to the data's index, or the name of
        a column. It multiplies any weights that the data has of its own.
        """
        data = open_evidence(variables, data, reading or {})
        ignore, weights = take_weights(data, ignore, weights)
        seen = observe(variables, data, ignore)
        if (rows := rows_of(seen)).traced:
            raise EvidenceError(NOT_TRACEABLE)
        weights = all_weights(data, ignore, weights, rows.length, seen.index)
        if weights is None:
            return Data(rows, np.arange(rows.length))
        kept = np.flatnonzero(weights)
        return Data(rows._replace(weights=weights).take(kept), kept)

    def without(self, rows: np.ndarray) -> "Data":
        """The data without the rows that a boolean mask, (rows,), marks."""
        return Data(self.rows.take(~rows), self.positions[~rows])

    @cached_property
    def weighted(self) -> Rows:
        """The rows, with an array of weights even if all are 1."""
        return self.rows._replace(weights=self.rows.weighting)

    @cached_property
    def unit(self) -> float:
        """The weight of one observation: 1, or the mean weight if that is smaller.

        Tolerances are multiplied by it, so that weights that are shares do not end a fit early.
        """
        return min(1.0, float(self.rows.weighting.mean())) if self.rows.length else 1.0

    @cached_property
    def complete(self) -> set[int]:
        """The nodes that are observed in every row."""
        return {node for node, codes in self.column.items() if codes.min(initial=0) >= 0}

    @cached_property
    def seen(self) -> set[int]:
        """The nodes that have a state or a likelihood in some row."""
        hard = {node for node, codes in self.column.items() if codes.max(initial=-1) >= 0}
        return hard.union(*self.rows.soft_scopes)

    @cached_property
    def distinct(self) -> Rows:
        """The weighted rows, with repeats merged if there are many."""
        rows, _ = merge_repeats(self.weighted, DISTINCT_SHARE)
        return rows._replace(codes=_by_column(concrete(rows.codes)))


def take_weights(data: Any, ignore: Any, weights: Any) -> tuple[Any, Any]:
    """If `weights` names a column: `ignore` with that name added, and the column's numbers.

    Otherwise both are returned as they are.
    """
    if not isinstance(weights, str):
        return ignore, weights
    if not isinstance(data, Table):
        raise EvidenceError("Only a table can hold a column of weights. Pass an array.")
    return [*one_or_many(ignore), weights], column_of_weights(data, weights)


def all_weights(data: Any, ignore: Any, weights: Any, rows: int, index: Any) -> np.ndarray | None:
    """The caller's weights times the data's own, (rows,), or None if there are neither."""
    if weights is not None:
        weights = check_row_weights(weights, rows, index)
    if (own := stored_weights(data, ignore)) is None:
        return weights
    return np.atleast_1d(own) * (1.0 if weights is None else weights)


def _by_column(codes: np.ndarray) -> np.ndarray:
    """The codes in column-major order. A copy is made in the smallest type that holds them."""
    if codes.flags.f_contiguous and codes.dtype.kind == "i":
        return codes
    columns = np.empty(codes.shape, np.min_scalar_type(-int(codes.max(initial=0)) - 1), order="F")
    # Copied in runs of rows that fit in cache, which is much faster than one transpose.
    for start in range(0, len(codes), 2048):
        columns[start : start + 2048] = codes[start : start + 2048]
    return columns
