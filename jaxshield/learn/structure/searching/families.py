"""The parents that a search may give a node under the expert's knowledge, and what they gain."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxshield.learn.structure.builders import MOST_ENTRIES
from jaxshield.learn.structure.searching.knowledge import Knowledge
from jaxshield.learn.structure.searching.scores import FamilyScores, members


@dataclass
class Additions:
    """The parents that could be added to a family. Iterating gives those that gain, best first.

    Attributes:
        gains: the gain in score by each column, as from `FamilyScores.gains`.
        allowed: the set of columns that the knowledge allows as one more parent.
        least: a gain must exceed this to count.
    """

    gains: np.ndarray
    allowed: int
    least: float

    def __iter__(self) -> Iterator[int]:
        for parent in map(int, (-self.gains).argsort(kind="stable")):
            if self.gains.item(parent) <= self.least:
                return
            if self.allowed >> parent & 1:
                yield parent

    def gain(self, parent: int) -> float:
        """The gain by one more parent, or -inf if it is not allowed."""
        possible = parent < len(self.gains) and self.allowed >> parent & 1
        return self.gains.item(parent) if possible else -math.inf


class AllowedFamilies:
    """The changes that the knowledge allows to each node's parents, and what they gain.

    Attributes:
        count: the number of nodes.
    """

    def __init__(self, scores: FamilyScores, knowledge: Knowledge) -> None:
        self.scores, self.knowledge, self.count = scores, knowledge, len(knowledge.required)

    def permits(self, child: int, parents: int) -> bool:
        """Whether the knowledge allows a family, and its table is not too large."""
        required, allowed, most = self.knowledge
        if required[child] & ~parents or parents & ~allowed[child] or parents.bit_count() > most:
            return False
        return self.scores.cells(parents | 1 << child) <= MOST_ENTRIES

    def additions(self, child: int, parents: int) -> Additions:
        """The parents that could be added to a family."""
        allowed = self.knowledge.allowed[child] & ~parents
        if not allowed or parents.bit_count() >= self.knowledge.max_parents:
            return Additions(np.empty(0), 0, 0)
        return Additions(self.scores.gains(child, parents), allowed, self.scores.tolerance)

    def removals(self, child: int, parents: int) -> dict[int, float]:
        """`{parent: gain}` for the parents that could be removed. A gain may be negative."""
        now = self.scores.family(child, parents)
        optional = parents & ~self.knowledge.required[child]
        return {p: self.scores.family(child, parents ^ 1 << p) - now for p in members(optional)}
