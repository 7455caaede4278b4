"""Gadgets as nodes of an ordinary network."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxshield.engine.types import Factor
from jaxshield.errors import ModelError, way_to_network
from jaxshield.model.expansion import fresh_name
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.records import ShieldRecord
from jaxshield.packing import unpack
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.problem import Problem
from jaxshield.tracing import namespace

_FOUND = ("true", "false")
"""The states of an observed helper. Its finding is the first."""


def network_of(net: Any, what: str) -> Network:
    """The network, validated. Anything else is refused, with `what` as the name of the call."""
    if not isinstance(net, Network):
        hint = way_to_network(net)
        raise ModelError(f"{what} needs a Network, not {type(net).__name__}.{hint}")
    return net.checked()


def with_record(net: Network, record: ShieldRecord) -> Network:
    """The network with a record that was just bound to its tables, and so needs no check."""
    structure = replace(net.structure, shielded=record)
    return Network._trusted(structure=structure, tables=net.tables, constraints=(), _checked=False)


class NetworkBuilder:
    """Builds a network without constraints from the nodes of one that has them, plus gadgets."""

    def __init__(self, base: Base) -> None:
        self.base, self.findings = base, dict(base.net.findings)
        self.nodes = {node.name: node for node in base.net.nodes}
        self._taken, self._counts = set(base.plain.names), Counter[str]()

    def add(
        self, problem: Problem, gadget: Gadget, tables: Mapping[int, Factor] | None = None
    ) -> list[str]:
        """Add a gadget's nodes and findings, and give members new `tables`. Returns new names."""
        names, added = list(self.base.names(problem.numbers)), []
        for role, parents, table in gadget.hidden:
            states = [f"s{state}" for state in range(table.shape[-1])]
            names.append(name := self._name(role))
            added.append(name)
            self.nodes[name] = Node(name, states, [names[v] for v in parents], table)
        for role, parents, chance in gadget.observed:
            xp, name, chance = namespace(chance), self._name(role), unpack(chance)
            table = xp.stack([chance, xp.where(chance < 1, 1 - chance, 0.0)], axis=-1)
            self.nodes[name] = Node(name, _FOUND, [names[v] for v in parents], table)
            self.findings[name] = _FOUND[0]
            added.append(name)
        for member, (scope, table, _) in (tables or {}).items():
            node = self.base.plain.nodes[problem.numbers[member]]
            added += [node.name] * (node.name not in self.nodes)
            self.nodes[node.name] = node.replace(
                parents=[names[v] for v in scope[:-1]], table=table
            )
        return added

    def _name(self, role: str) -> str:
        """An unused name such as "count_3"."""
        self._counts[role] += 1
        name = fresh_name(f"{role}_{self._counts[role]}", self._taken)
        self._taken.add(name)
        return name

    def network(self, record: ShieldRecord | None) -> Network:
        """The network as built so far, with `record` as that of its shield."""
        net = self.base.net
        helpers = net.helpers.union(self.nodes.keys() - set(net.names))
        return Network(
            self.nodes.values(),
            findings=self.findings,
            helpers=helpers,
            shielded=record,
            unconfirmed=net.unconfirmed,
            details=net.details,
        )
