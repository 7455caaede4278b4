"""x"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.details import Details
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label
from jaxshield.model.records import Binding, Mask, ShieldRecord
from jaxshield.model.variables import Variables


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a network but its arrays: the static part of the pytree."""

    variables: Variables
    parents: tuple[tuple[int, ...], ...]
    order: tuple[int, ...]
    """The nodes' numbers, parents before children."""
    looks: tuple[tuple[str | None, tuple[float, float] | None], ...]
    findings: dict[str, Label]
    unsatisfiable: str
    helpers: frozenset[str]
    shielded: ShieldRecord | None
    fitted_zeros: tuple[tuple[int, Mask], ...] = ()
    """For some nodes, the entries that a fit left at 0, with the table's arrays laid end to end."""
    unconfirmed: frozenset[str] = frozenset()
    experience: tuple[tuple[int, np.ndarray], ...] = ()
    """That of each node which has any."""
    node_details: tuple[tuple[int, Details], ...] = ()
    details: Details | None = None

    @cached_property
    def unfitted(self) -> "Structure":
        """This without experience and fitted zeros, which is how a trace sees it.

        Each fit changes those, so equality leaves them out: fitted networks can be stacked, and
        share compiled code. That code keeps the structure that it was traced with, and would hand
        one network's to the next.
        """
        return replace(self, fitted_zeros=(), experience=())

    @property
    def binding(self) -> Binding:
        return Binding() if self.shielded is None else self.shielded.binding

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        rest = self.looks, self.unsatisfiable, self.helpers, self.shielded, self.binding
        texts = self.node_details, self.details
        return self.variables, self.parents, repr(self.findings), self.unconfirmed, rest, texts

    def __hash__(self) -> int:
        return hash(self._key[0])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    @cached_property
    def children(self) -> list[list[int]]:
        return children_of(self.parents)


class Structured(Frozen):
    """What networks and influence diagrams both read from their structure."""

    structure: Structure

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """Room for what is derived from this model's values, and lives as long as it does."""
        return {}

    @property
    def variables(self) -> Variables:
        return self.structure.variables

    @property
    def findings(self) -> Mapping[str, Label]:
        return MappingProxyType(self.structure.findings)

    @property
    def unconfirmed(self) -> frozenset[str]:
        """The nodes whose findings came from a file and have been neither kept nor dropped."""
        return self.structure.unconfirmed

    @property
    def details(self) -> Details | None:
        return self.structure.details

    @property
    def unsatisfiable(self) -> str:
        return self.structure.unsatisfiable

    @property
    def helpers(self) -> frozenset[str]:
        return self.structure.helpers


def children_of(parents: Sequence[Sequence[int]]) -> list[list[int]]:
    children: list[list[int]] = [[] for _ in parents]
    for child, above in enumerate(parents):
        for parent in above:
            children[parent].append(child)
    return children


def parents_first(names: Sequence[str], parents: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if all(parent < child for child, above in enumerate(parents) for parent in above):
        return tuple(range(len(names)))
    children, waiting = children_of(parents), list(map(len, parents))
    named = dict.fromkeys([n for child, above in enumerate(parents) for n in (child, *above)])
    order = [node for node in named if not waiting[node]]
    for node in order:
        for child in children[node]:
            waiting[child] -= 1
            if not waiting[child]:
                order.append(child)
    if len(order) < len(names):  # graphlib is slower than that loop, but can name a cycle.
        try:
            TopologicalSorter(dict(enumerate(parents))).prepare()
        except CycleError as error:
            cycle = listing(names[number] for number in error.args[1])
            raise ModelError(
                f"The arcs form a cycle through {cycle}. Remove one of them."
            ) from None
    return tuple(order)


def tied(neighbours: Sequence[Sequence[int]], sets: Iterable[Sequence[int]]) -> list[Sequence[int]]:
    """`neighbours` with a ring through each set, so that reaching one of its nodes reaches all."""
    rings: dict[int, list[int]] = {}
    for nodes in sets:
        for node, following in zip(nodes, (*nodes[1:], *nodes[:1]), strict=True):
            rings.setdefault(node, []).append(following)
    return [
        (*near, *rings[node]) if node in rings else near for node, near in enumerate(neighbours)
    ]
