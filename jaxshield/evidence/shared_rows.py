"""Aligning the rows of the arrays and likelihoods that make up one piece of evidence."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.likelihood import Key, Likelihood, OneOf, as_evidence, subject
from jaxshield.model.alignment import align_rows

if TYPE_CHECKING:
    import pandas as pd


class Extent(NamedTuple):
    """The rows of one part of the evidence, such as an array of labels or a likelihood."""

    what: str
    """The part's name, as the subject of an error message."""
    rows: int
    labels: "pd.Index | None"
    """Its pandas index, if it has one."""


class SharedRows:
    """The rows that all parts of some evidence have in common.

    All parts must be equally long. Those with a pandas index are put in the order of the first.

    Attributes:
        count: the number of rows, or None if no part has any: the evidence is then one case.
        index: the first part's index, or None if no part has one.
        likelihoods: those given, with their rows in the order of `index`.
    """

    def __init__(
        self, extents: Sequence[Extent], likelihoods: Mapping[Key, Likelihood | OneOf]
    ) -> None:
        tables = {
            key: Extent(subject(key), rows, value.index)
            for key, value in likelihoods.items()
            if isinstance(value, Likelihood) and (rows := value.rows(key)) is not None
        }
        parts = [*extents, *tables.values()]
        self.count = parts[0].rows if parts else None
        if other := next((part for part in parts if part.rows != self.count), None):
            raise EvidenceError(
                f"{other.what} has {other.rows} rows, but {parts[0].what[0].lower()}"
                f"{parts[0].what[1:]} has {self.count}. Give each as many rows as the others, or "
                "a single value that holds for all."
            )
        self.index = next((part.labels for part in parts if part.labels is not None), None)
        self._by_position = next((part.what for part in parts if part.labels is None), None)
        self.likelihoods = dict(likelihoods)
        for key, part in tables.items():
            if part.labels is not None and isinstance(value := likelihoods[key], Likelihood):
                self.likelihoods[key] = value.with_values(value.values[self.order(part)])

    def order(self, part: Extent) -> slice | np.ndarray:
        """Where each of the shared rows stands in a part."""
        if part.labels is None or self.index is None or part.labels.equals(self.index):
            return slice(None)
        import pandas as pd

        places = pd.Series(np.arange(part.rows), part.labels)
        places = as_evidence(align_rows, places, self.index, part.what).to_numpy()
        if not self.index.is_unique:
            raise EvidenceError(
                f"{part.what} has an index that differs from the others', which repeats labels. "
                "Give them the same index, or pass arrays to go by position."
            )
        if self._by_position:
            raise EvidenceError(
                f"{self._by_position} has no index, and the other parts of the evidence have "
                "their rows in different orders. Give it an index, or sort them alike."
            )
        return places
