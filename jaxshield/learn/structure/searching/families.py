"""The families that a search may choose: their scores, under the expert's knowledge."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxshield.learn.structure.builders import MOST_ENTRIES
from jaxshield.learn.structure.searching.knowledge import Knowledge
from jaxshield.learn.structure.searching.scores import FamilyScores, members


@dataclass
class Additions:
    """What further parents gain. Iterating gives those that gain over `least`, the best first."""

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
        possible = parent < len(self.gains) and self.allowed >> parent & 1
        return self.gains.item(parent) if possible else -math.inf


class AllowedFamilies:
    """The changes that are open to each node's parents, and what they gain.

    A graph is a list with the set of each node's parents.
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
        """The parents that it may gain by."""
        allowed = self.knowledge.allowed[child] & ~parents
        if not allowed or parents.bit_count() >= self.knowledge.max_parents:
            return Additions(np.empty(0), 0, 0)
        return Additions(self.scores.gains(child, parents), allowed, self.scores.tolerance)

    def removals(self, child: int, parents: int) -> dict[int, float]:
        """The parents that it may lose, with the gains, which may be negative."""
        now = self.scores.family(child, parents)
        optional = parents & ~self.knowledge.required[child]
        return {p: self.scores.family(child, parents ^ 1 << p) - now for p in members(optional)}
