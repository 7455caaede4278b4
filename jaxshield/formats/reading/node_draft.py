"""One node while its file is being read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxshield.formats.common.diagrams import CHANCE, UTILITY
from jaxshield.formats.common.limits import ParseError
from jaxshield.model.details import Part
from jaxshield.model.experience import Experience
from jaxshield.model.labels import Label


@dataclass(slots=True)
class Draft:
    """A node as far as it has been read. Most fields are those of `Node` and `Details`."""

    name: str
    states: tuple[Label, ...]
    at: int
    """Where errors about the node point: its declaration, and once it is linked, its table."""
    kind: str = CHANCE
    title: str | None = None
    position: tuple[float, float] | None = None
    finding: Label | None = None
    parents: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    """The numbers of states of the parents and then of the node. Empty until it is linked."""
    table: Any = None
    """A noisy table, or a flat array in which the node's own state varies fastest.

    A utility has one state, and a decision no table.
    """
    undefined: Sequence[int] = ()
    """The rows for which the file has no probabilities. They are made uniform."""
    impossible: Sequence[int] = ()
    """The rows that the file says cannot occur. They are uniform too, and the claim is checked."""
    experience: Experience | None = None
    comment: str | None = None
    state_titles: Sequence[str] = ()
    state_comments: Sequence[str] = ()
    parts: Sequence[Part] = ()
    """The node's extras."""
    depends_on_table: bool = False
    """Whether some extra, such as an equation, holds only while the table is unchanged."""

    def keep(self, parts: Sequence[Part], *, depends_on_table: bool = False) -> None:
        """Add extras, and say if they hold only while the table is unchanged."""
        self.parts, self.depends_on_table = (
            (*self.parts, *parts),
            self.depends_on_table or depends_on_table,
        )

    def fill(self, values: np.ndarray) -> None:
        """Set the table, which must be of the size that the parents call for."""
        if values.size != (size := math.prod(self.shape)):
            raise ParseError(
                f"The table of {self.name!r} has {values.size} numbers, but its states and "
                f"parents call for {size}.",
                self.at,
            )
        if self.kind == UTILITY and not np.isfinite(values).all():
            raise ParseError(
                f"The table of {self.name!r} has {values[~np.isfinite(values)][0]}. Utilities must "
                "be finite: enter a very low number for an outcome that must be avoided.",
                self.at,
            )
        self.table = values

    def fill_uniform(self) -> None:
        """Make up a table that the file lacks: equal probabilities, or utilities of 0."""
        self.undefined = range(math.prod(self.shape[:-1]))
        entry = 1 / len(self.states) if self.kind == CHANCE else 0.0
        self.table = np.full(math.prod(self.shape), entry)

    def fill_certain(self, codes: Sequence[int | None]) -> None:
        """Set a deterministic table from the node's state in each row. None makes a row uniform."""
        if len(codes) != (rows := math.prod(self.shape[:-1])):
            raise ParseError(f"{self.name!r} lists {len(codes)} outcomes, not {rows}.", self.at)
        table = np.zeros((rows, self.shape[-1]))
        for row, code in zip(table, codes, strict=True):
            if code is None:
                row[:] = 1 / len(row)
            else:
                row[code] = 1
        self.table = table.ravel()
