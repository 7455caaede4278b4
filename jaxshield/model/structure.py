"""The part of a network that is not an array, and functions on its graph of parents."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from types import MappingProxyType
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.details import Details
from jaxshield.model.frozen import FrozenModel
from jaxshield.model.labels import Label
from jaxshield.model.records import Binding, Mask, ShieldRecord
from jaxshield.model.variables import Variables


@dataclass(frozen=True, eq=False)
class Structure:
    """All of a network but its tables and constraints: the static part of its pytree.

    Nodes are given by their numbers in `variables`. Networks with equal structures share compiled
    code. The fields without a docstring are the arguments of `Network`.
    """

    variables: Variables
    parents: tuple[tuple[int, ...], ...]
    order: tuple[int, ...]
    """The nodes' numbers, parents before children."""
    looks: tuple[tuple[str | None, tuple[float, float] | None], ...]
    """For each node, its title and its position in a drawing."""
    findings: dict[str, Label]
    unsatisfiable: str
    helpers: frozenset[str]
    shielded: ShieldRecord | None
    fitted_zeros: tuple[tuple[int, Mask], ...] = ()
    """(node, mask over `table_to_vector`) for the nodes in which a fit left entries at 0."""
    unconfirmed: frozenset[str] = frozenset()
    experience: tuple[tuple[int, np.ndarray], ...] = ()
    """(node, its experience) for the nodes that have any."""
    node_details: tuple[tuple[int, Details], ...] = ()
    """(node, its details) for the nodes that have any."""
    details: Details | None = None

    @cached_property
    def unfitted(self) -> "Structure":
        """This structure without experience and fitted zeros, as a traced network has it.

        Each fit changes those two, so equality ignores them: fitted networks can then be stacked,
        and share compiled code. But compiled code keeps the structure that it was traced with, and
        would otherwise put one network's experience into the result for another.
        """
        return replace(self, fitted_zeros=(), experience=())

    @property
    def binding(self) -> Binding:
        """The nodes and tables that the network's shield was made for. Empty without a shield."""
        return Binding() if self.shielded is None else self.shielded.binding

    @cached_property
    def _key(self) -> tuple[Any, ...]:
        """What equality compares. `repr` keeps the label True apart from the label 1."""
        rest = self.looks, self.unsatisfiable, self.helpers, self.shielded, self.binding
        texts = self.node_details, self.details
        return self.variables, self.parents, repr(self.findings), self.unconfirmed, rest, texts

    def __hash__(self) -> int:
        return hash(self._key[0])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Structure) and self._key == other._key)

    @cached_property
    def children(self) -> list[list[int]]:
        """For each node, the numbers of its children."""
        return children_of(self.parents)


class Structured(FrozenModel):
    """The base of networks and influence diagrams: the attributes that `structure` holds."""

    structure: Structure

    @property
    def variables(self) -> Variables:
        """A mapping `{name: states}`, in the order of the nodes."""
        return self.structure.variables

    @property
    def findings(self) -> Mapping[str, Label]:
        """`{name: label}` that holds in every query."""
        return MappingProxyType(self.structure.findings)

    @property
    def unconfirmed(self) -> frozenset[str]:
        """The nodes whose findings came from a file and have been neither kept nor dropped."""
        return self.structure.unconfirmed

    @property
    def details(self) -> Details | None:
        """The model's `Details`, such as its name and comment, or None."""
        return self.structure.details

    @property
    def unsatisfiable(self) -> str:
        """What follows if a constraint cannot hold for some parent state: "error" or "exclude"."""
        return self.structure.unsatisfiable

    @property
    def helpers(self) -> frozenset[str]:
        """The names of the nodes that only serve the representation, and are summed out."""
        return self.structure.helpers


def children_of(parents: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each node its children, given for each node its parents."""
    children: list[list[int]] = [[] for _ in parents]
    for child, above in enumerate(parents):
        for parent in above:
            children[parent].append(child)
    return children


def parents_first(names: Sequence[str], parents: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """A topological order, by Kahn's algorithm, or the given order if it is one already.

    Raises:
        ModelError: if the arcs form a cycle.
    """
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


def reach(starts: Iterable[int], neighbours: Sequence[Sequence[int]]) -> set[int]:
    """The `starts` and all nodes reached from them. With the parents, these are the ancestors."""
    found = set(starts)
    pending = list(found)
    while pending:
        for other in neighbours[pending.pop()]:
            if other not in found:
                found.add(other)
                pending.append(other)
    return found


def tied(neighbours: Sequence[Sequence[int]], sets: Iterable[Sequence[int]]) -> list[Sequence[int]]:
    """`neighbours` with a ring through each set, so that reaching one of its nodes reaches all."""
    rings: dict[int, list[int]] = {}
    for nodes in sets:
        for node, following in zip(nodes, (*nodes[1:], *nodes[:1]), strict=True):
            rings.setdefault(node, []).append(following)
    return [
        (*near, *rings[node]) if node in rings else near for node, near in enumerate(neighbours)
    ]
