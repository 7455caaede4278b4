"""The model as a writer gets it from `prepare`: spelled, and cut down to what the format holds."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from jaxshield.formats.common.diagrams import CHANCE, UTILITY
from jaxshield.formats.common.extras import NodeExtras
from jaxshield.formats.writing.omissions import Omissions
from jaxshield.formats.writing.spelling import printable
from jaxshield.model.bands import number_text
from jaxshield.model.details import Details, Part
from jaxshield.model.node import Node


class ExportedNode(NamedTuple):
    """A node as a file spells it. What the format has no field for is None or empty."""

    name: str
    states: tuple[str, ...]
    parents: tuple[str, ...]
    title: str | None
    position: tuple[float, ...] | None
    finding: str | None
    original: Node
    """The node under its own name and labels, with the table to write."""
    named: bool = True
    """False if the states are written without names. `states` is then what a reader makes up."""
    edges: tuple[float, ...] | None = None
    values: tuple[float, ...] | None = None
    experience: np.ndarray | None = None
    comment: str | None = None
    state_titles: tuple[str, ...] = ()
    state_comments: tuple[str, ...] = ()
    extras: NodeExtras = NodeExtras()
    kind: str = CHANCE
    utilities: np.ndarray | None = None
    """The table of a utility, with an axis for each parent."""

    @property
    def table(self) -> Any:
        """The numbers, with a last axis for the states. A utility has one, and a decision None."""
        return self.original.table if self.utilities is None else self.utilities[..., None]

    @property
    def position_property(self) -> str:
        """The position as BIF and XMLBIF have it."""
        return f"position = ({', '.join(map(number_text, self.position or ()))})"

    def rows(self, separator: str = " ") -> Iterator[str]:
        """The rows of the table, the last parent varying fastest."""
        text = repr(self.table.reshape(-1, len(self.states)).tolist())
        return iter(text[2:-2].replace(", ", separator).split(f"]{separator}["))

    def nested_rows(self, separator: str, between_rows: str) -> str:
        """The table with a pair of brackets for each axis."""
        bare = self.kind == UTILITY and self.parents
        rows = [row if bare else f"({row})" for row in self.rows(separator)]
        return _nested(rows, self.table.shape[:-1], between_rows)

    def nested_experience(self, separator: str) -> str:
        """The experience with a pair of brackets for each parent."""
        counts = np.asarray(self.experience)
        return _nested(list(map(number_text, counts.ravel().tolist())), counts.shape, separator)


def _nested(items: list[str], shape: Sequence[int], separator: str) -> str:
    """The items of a flat array, bracketed as one of this shape."""
    for size in reversed(shape):
        groups = (items[start : start + size] for start in range(0, len(items), size))
        items = [f"({separator.join(group)})" for group in groups]
    return items[0]


class ExportedModel(NamedTuple):
    """All that a writer needs."""

    nodes: dict[str, ExportedNode]
    note: dict[str, str]
    """The note, as properties of the network."""
    renamed: list[str]
    """For each name or label that the format cannot hold: "original as written"."""
    details: Details
    """The network's name, title and comment, as far as the format has them."""
    parts: tuple[Part, ...]
    """The network's extras, if it came from a file of this format."""
    names: dict[str, str]
    """For each node's name in that file, the name that it is written under."""
    omissions: Omissions
    """Writers add to it what they leave out."""

    def table(self, node: ExportedNode, separator: str, between_rows: str, comment: str) -> str:
        """A node's table in nested brackets.

        If the node's file labelled the rows, so do comments that start with the mark `comment`.
        """
        table = node.nested_rows(separator, between_rows)
        if not node.extras.labelled_rows:
            return table
        indent = between_rows[between_rows.index("\n") :]
        given = product(*[self.nodes[parent].states for parent in node.parents])
        columns = (*node.states, *[comment] * bool(node.parents)) if node.kind == CHANCE else ()
        labels = [(*columns, *node.parents), *given]
        lines = zip(["", *table.split(indent)], labels, strict=True)
        return "".join(
            f"{row}\t{comment} {printable('  '.join(words))}{indent}" if words else row
            for row, words in lines
        ).lstrip()
