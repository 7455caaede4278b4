"""Recording the tables that a shield was made for, and refusing it once they have changed.

`bind` makes the record, whose parts are described in `records`, and `check_shield` compares a
network with it. Renaming or reordering nodes and states does not make a shield stale, nor does
rounding by another tool.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from jaxshield.errors import ShieldError, listing, spelled
from jaxshield.model.checksums import checksums, length, unchanged
from jaxshield.model.expansion import expand_noisy, has_compact
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import Label
from jaxshield.model.nan_derivative import with_nan_derivative
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.records import Binding, Mask, Obstacle, Seal
from jaxshield.model.structure import reach, tied
from jaxshield.model.support import Allowed, allowed_above, satisfiable
from jaxshield.tracing import Array, concrete, is_traced, namespace

_NEAREST = 32
"""How many of the nearest tables are tried first, to show that an obstacle cannot occur."""


class Cover(NamedTuple):
    """What a shield depends on, with nodes numbered as in the network."""

    groups: Mapping[int, int]
    """The group of each effect node and helper."""
    helpers: Collection[int]
    obstacles: Sequence[tuple[int, Sequence[Allowed]]] = ()
    """The group and the factors of each `Obstacle`."""


def bind(net: Network, cover: Cover) -> Binding:
    """Record the present parents, states and tables of the nodes that a shield covers."""
    parents, groups, helpers = net.structure.parents, dict(cover.groups), set(cover.helpers)
    # A file may hold a noisy table as a chain of helpers, which then stand for that table.
    pending = list(groups)
    for node in pending:
        for parent in parents[node]:
            if parent in groups or net.names[parent] not in net.helpers:
                continue
            if all(groups.get(child) == groups[node] for child in net.structure.children[parent]):
                groups[parent] = groups[node]
                pending.append(parent)
    scopes = [scope for _, factors in cover.obstacles for scope, _ in factors]
    used = set(groups).union(*[parents[node] for node in groups], *scopes)
    place = {node: number for number, node in enumerate(sorted(n for n in used if n >= 0))}
    seals = []
    for node in place:
        seal = Seal(name := net.names[node], node, net.variables[name])
        if node in groups:
            above, helper = tuple([place[parent] for parent in parents[node]]), node in helpers
            finding = _finding(net, node) if helper else None
            seal = seal._replace(group=groups[node], parents=above, helper=helper, finding=finding)
        seals.append(seal)
    if found := _SealedNodes(net, seals).tables():
        for number, sums in zip(found, checksums([*map(concrete, found.values())]), strict=True):
            seals[number] = seals[number]._replace(checksums=sums)
    obstacles = [
        Obstacle(
            group,
            tuple((tuple(place.get(v, v) for v in s), Mask.of(concrete(t))) for s, t in factors),
        )
        for group, factors in cover.obstacles
    ]
    return Binding(tuple(seals), tuple(obstacles))


def cover_of(net: Network) -> Cover:
    """What the shield of a network covers, if it has one. Its tables are not checked."""
    binding = net.structure.binding
    return _SealedNodes(net, binding.seals).cover(binding.obstacles)


def check_shield(net: Network) -> tuple[Array, ...]:
    """Raise `ShieldError` if a network's shield is stale. Its tables must have been validated.

    Returns the tables. Traced values cannot raise, so the covered tables become NaN if those show
    the shield to be stale. Derivatives by covered tables are always NaN, as they would ignore that
    the shield must change with them.
    """
    binding = net.structure.binding
    if binding.fault:
        _refuse(binding.fault)
    match = _SealedNodes(net, binding.seals)
    cover = match.cover(binding.obstacles)
    if not cover.groups:
        return net.tables
    match.check_structure()
    _check_paths(net, cover)
    tables, fresh = list(net.tables), match.check_tables()
    for group, ruled_out in _obstacles_ruled_out(net, cover):
        if not is_traced(ruled_out) and not ruled_out:
            _refuse(
                f"the parents of {_effects(net, cover, group)} can now take a state in which "
                "their constraint cannot hold"
            )
        fresh = fresh & ruled_out
    if not is_traced(fresh):
        return net.tables
    one_or_nan = namespace(fresh).where(fresh, 1.0, np.nan)
    # Concrete tables stay so if they can, as they may hold numbers below the range of the trace.
    traced = [node for node in cover.groups if any(map(is_traced, jax.tree.leaves(tables[node])))]
    for node in traced or [node for node in cover.groups if node not in cover.helpers]:
        tables[node] = jax.tree.map(
            lambda array: _without_derivative(array) * one_or_nan, tables[node]
        )
    return tuple(tables)


def _without_derivative(array: Array) -> Array:
    return with_nan_derivative(array) if is_traced(array) else array


def _refuse(cause: str) -> NoReturn:
    drop = spelled(
        '.replace(shielded=None), or for a file load(path, shield="drop")', "--shield drop"
    )
    raise ShieldError(
        f"The network's shield is stale: {cause}. To renew it, make the change in the source "
        "network, which has the constraints, and shield that again. To take this one as a plain "
        f"network, whose causes are no longer shielded, use {drop}."
    )


class _SealedNodes:
    """The nodes of a network that some seals stand for, although names or orders may have changed.

    A node is found by its name, or failing that by its position.

    Attributes:
        nodes: for each seal, the number of its node.
        orders: for each seal, the present position of each of its states.
    """

    def __init__(self, net: Network, seals: Sequence[Seal]) -> None:
        self.net, self.seals, variables = net, seals, net.variables
        # UAI files number all nodes and states, so that a name or label there means nothing.
        numbered = all(
            name == str(number) and states == tuple(range(len(states)))
            for number, (name, states) in enumerate(variables.items())
        )
        known = {seal.name for seal in seals}
        self.nodes: list[int] = []
        self.orders: list[list[int]] = []
        for seal in seals:
            node = None if numbered else variables.numbers.get(seal.name)
            if node is None:
                node = seal.position
                if node >= len(net) or (net.names[node] in known and not numbered):
                    _refuse(f"{seal.name!r} has been removed")
            states = variables[net.names[node]]
            if len(states) != len(seal.states):
                _refuse(f"the states of {seal.name!r} have changed")
            self.nodes.append(node)
            self.orders.append(_positions(states if numbered else seal.states, states))

    def cover(self, obstacles: Sequence[Obstacle]) -> Cover:
        """The seals and their obstacles, in the network's present numbers."""
        return Cover(
            {node: seal.group for node, seal in self._sealed() if seal.group is not None},
            {node for node, seal in self._sealed() if seal.helper},
            [(group, [self._factor(*f) for f in factors]) for group, factors in obstacles],
        )

    def check_structure(self) -> None:
        """Refuse a covered node with other parents, or a helper with another role or finding."""
        net, covered = self.net, {n for n, s in self._sealed() if s.group is not None}
        for node, seal in self._sealed():
            if seal.group is None:
                continue
            name = net.names[node]
            if sorted(net.structure.parents[node]) != sorted(self.nodes[p] for p in seal.parents):
                _refuse(f"the parents of {seal.name!r} have changed")
            if net.tables[node] is None:
                _refuse(f"{name!r} has no table")
            if seal.helper and name not in net.helpers:
                _refuse(f"{name!r} is no longer marked as a helper")
            if seal.helper and not covered.issuperset(net.structure.children[node]):
                _refuse(f"the helper {name!r} has a new child")
        for (node, seal), order in zip(self._sealed(), self.orders, strict=True):
            wanted = None if seal.finding is None else order[seal.finding]
            if seal.helper and _finding(net, node) != wanted:
                _refuse(f"the finding on the helper {net.names[node]!r} has changed")

    def check_tables(self) -> Array | np.bool:
        """Refuse tables whose checksums have changed. Under tracing, return whether none has."""
        found = self.tables()
        recorded = [self.seals[number].checksums for number in found]
        same = np.equal(list(map(length, found.values())), list(map(len, recorded)))
        if same.all():
            same = unchanged(list(found.values()), recorded)
        if not is_traced(same) and not same.all():
            names = [self.net.names[self.nodes[n]] for n in np.compress(~same, list(found))]
            _refuse(f"the table of {listing(names)} has changed")
        return same.all()

    def tables(self) -> dict[int, Array]:
        """For each covered seal, the entries that the shield depends on, in their sealed order."""
        return {n: self._table(n) for n, seal in enumerate(self.seals) if seal.group is not None}

    def _table(self, number: int) -> Array:
        """One of `tables`. Of an observed helper, only the column of its finding counts."""
        net, seal, node = self.net, self.seals[number], self.nodes[number]
        table, states = net.tables[node], self.orders[number]
        axes = [net.structure.parents[node].index(self.nodes[p]) for p in seal.parents]
        orders = [self.orders[parent] for parent in seal.parents]
        if isinstance(table, NoisyMax):
            links = [_take(table.links[a], [o, states]) for a, o in zip(axes, orders, strict=True)]
            # The order of the states is checksummed too, as numbers that look like probabilities.
            ranks = np.exp(
                -np.take(table.ranks(net.variables[net.names[node]]), states) / len(states)
            )
            rows = [*links, _take(table.leak, [states])[None], ranks[None]]
            return namespace(*rows).concatenate(rows)
        if isinstance(table, KOfN):
            masks = table.masks([net.variables[name] for name in net.nodes[node].parents])
            counted = [masks[axis][order] for axis, order in zip(axes, orders, strict=True)]
            chances = table.chances(np.arange(len(axes) + 1))[:, states]
            return np.concatenate([*counted, chances], axis=None)
        if axes != sorted(axes):
            table = table.transpose(*axes, len(axes))
        table = _take(table, [*orders, states])
        return table if seal.finding is None else table[..., seal.finding]

    def _factor(self, scope: Sequence[int], mask: Mask) -> Allowed:
        """A factor of an obstacle, in the network's present numbers and order of states."""
        orders = [np.argsort(self.orders[v]).tolist() if v >= 0 else [] for v in scope]
        return [self.nodes[v] if v >= 0 else v for v in scope], _take(mask.array(), orders)

    def _sealed(self) -> Iterator[tuple[int, Seal]]:
        return zip(self.nodes, self.seals, strict=True)


def _positions(old: Sequence[Label], new: Sequence[Label]) -> list[int]:
    """Where each old label is now. Those that have been renamed take the free places in order."""
    places = {repr(label): place for place, label in enumerate(new)}
    found = [places.pop(repr(label), None) for label in old]
    free = iter(places.values())
    return [next(free) if place is None else place for place in found]


def _take(table: Array, orders: Iterable[list[int]]) -> Array:
    """`table` with the positions along its first axes in these orders."""
    for axis, order in enumerate(orders):
        if order != sorted(order):
            table = table.take(np.array(order), axis=axis)
    return table


def _finding(net: Network, node: int) -> int | None:
    """The position of a node's finding among its states, or None if it has none."""
    name = net.names[node]
    return net.variables.code(node, net.findings[name]) if name in net.findings else None


def _effects(net: Network, cover: Cover, group: int) -> str:
    """The names of a group's effect nodes, for a message."""
    nodes = [n for n, other in cover.groups.items() if other == group and n not in cover.helpers]
    return listing([net.names[node] for node in nodes], 6)


def _tied(net: Network, cover: Cover, neighbours: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """`neighbours` in which the nodes of each group, and of each constraint, reach one another."""
    members: dict[int, list[int]] = {}
    for node, group in cover.groups.items():
        members.setdefault(group, []).append(node)
    constrained = [net.variables.select(rule.nodes) for rule in net.constraints]
    return tied(neighbours, [*members.values(), *constrained])


def _check_paths(net: Network, cover: Cover) -> None:
    """Refuse a new constraint on a group, or a new directed path that leaves it and returns.

    Either would make the group larger than the one that was shielded.
    """
    children, groups = _tied(net, cover, net.structure.children), cover.groups
    constrained = {n for rule in net.constraints for n in net.variables.select(rule.nodes)}
    exits: dict[int, list[int]] = {}
    for node, group in groups.items():
        if node in constrained:
            _refuse(f"{net.names[node]!r} is in a shielded group, and has a further constraint")
        exits.setdefault(group, []).extend(
            child for child in net.structure.children[node] if groups.get(child) != group
        )
    for group, nodes in exits.items():
        if any(groups.get(node) == group for node in reach(nodes, children)):
            _refuse(f"a new path leads from {_effects(net, cover, group)} back to their parents")


def _obstacles_ruled_out(net: Network, cover: Cover) -> Iterator[tuple[int, Array | bool]]:
    """For each obstacle, its group and whether it still has probability 0.

    That can follow from zeros in the tables above the group, those of earlier groups included, and
    from the findings that are not below it. `shielding.groups.occurrence` asks the engine the same
    of a network with constraints. A model cannot call the engine, so this works on booleans.
    """
    if not cover.obstacles:
        return
    children = _tied(net, cover, net.structure.children)
    parents = _tied(net, cover, net.structure.parents)
    plain = expand_noisy(net) if has_compact(net) else net
    for group, obstacle in cover.obstacles:
        below = reach([node for node, other in cover.groups.items() if other == group], children)
        found = [node for node in net.variables.select(net.findings) if node not in below]
        shield = [node for scope, _ in obstacle for node in scope if node >= 0]
        above = reach(shield + [node for node in found if node not in cover.helpers], parents)
        found = [node for node in found if node in above]
        findings = [((n,), np.arange(net.variables.sizes[n]) == _finding(net, n)) for n in found]
        yield group, _contradicted([*obstacle, *findings], allowed_above(plain, shield + found))


def _contradicted(factors: list[Allowed], tables: list[Allowed]) -> Array | bool:
    """Whether no state satisfies both lists. False also if that is too costly to settle.

    The first few `tables`, which are the nearest, mostly settle it. More are added as needed.
    """
    contradicted, count = False, _NEAREST
    while (possible := satisfiable(factors + tables[:count])) is not None:
        contradicted = ~possible
        if count >= len(tables) or (not is_traced(contradicted) and contradicted):
            break
        count *= 4
    return contradicted
