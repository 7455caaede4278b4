"""A network's own tables as factors, and the problem that each of its groups poses."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from jaxshield.collector import collector_paused
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.types import Factor
from jaxshield.errors import ModelError
from jaxshield.model.entries import with_parts
from jaxshield.model.expansion import combining_entries, expand_noisy, has_compact
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.structure import reach, tied
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.membership import Group, groups_of
from jaxshield.shielding.groups.narrowing import narrowed
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.groups.room import reserve
from jaxshield.shielding.groups.rules import number_rules, renumbered_tables
from jaxshield.tracing import Array

Placed = tuple[Problem, Gadget]
"""A gadget, with the problem whose numbering its given variables follow."""


def _expanded(net: Network) -> Network:
    """`expand_noisy`, after checking that its tables fit the limit on memory.

    Noisy nodes whose states rank alike share their tables, so each such kind counts once.
    """
    kinds = {
        tuple(node.table.ranks(node.states)): node.name
        for node in net.nodes
        if isinstance(node.table, NoisyMax) and node.parents
    }
    for ranks, name in kinds.items():
        reserve(combining_entries(len(ranks)), f"the noisy node {name!r}", "Give it fewer states.")
    return expand_noisy(net)


class Base:
    """A checked network as numbered factors, before any constraint is added.

    Attributes:
        net: the network, with its wide constrained gates `narrowed` unless `narrow` is False.
        plain: `net` with its noisy tables and gates expanded into helper nodes, which come last. A
            variable's number is its node's position here.
        factors: the table of each node of `plain`.
        fixed: the findings, `{variable: state}`.
        groups: the groups of the constraints.
    """

    @collector_paused()
    def __init__(self, net: Network, narrow: bool = True) -> None:
        net = with_parts(net) if net.traced else net
        net = narrowed(net) if narrow else net
        for name, table in zip(net.names, net.tables, strict=True):
            if table is None:
                raise ModelError(
                    f"Node {name!r} has no table. Give it one, or learn it with fit()."
                )
        self.net = net
        self.plain = plain = _expanded(net) if has_compact(net) else net
        self.factors = [
            Factor((*parents, node), table, True)
            for node, (parents, table) in enumerate(
                zip(plain.structure.parents, plain.tables, strict=True)
            )
        ]
        variables = net.variables
        self.fixed = {
            (n := variables.numbers[name]): variables.code(n, label)
            for name, label in net.findings.items()
        }
        self.groups = groups_of(net)

    @staticmethod
    def of(net: Network) -> "Base":
        """The base of a checked network, cached on it unless it has tracers, which would leak."""
        base = net.memo.get("base") or Base(net)
        return base if net.traced else net.memo.setdefault("base", base)

    @cached_property
    def problems(self) -> list[Problem]:
        """The `Problem` of each group."""
        return [self._problem(group) for group in self.groups]

    def _problem(self, group: Group) -> Problem:
        net, members = self.net, list(group.members)
        if self.plain is not net:
            members = [node for member in members for node in (*self.helpers_of(member), member)]
        numbers = (*group.shield, *members)
        place = {number: variable for variable, number in enumerate(numbers)}
        constraints = [net.constraints[position] for position in group.rules]
        named = {n: place[net.variables.numbers[n]] for rule in constraints for n in rule.nodes}
        return Problem(
            tuple([self.plain.variables.sizes[number] for number in numbers]),
            len(group.shield),
            tuple(renumbered_tables([self.factors[member] for member in members], place)),
            number_rules(constraints, net.variables.states, named),
            numbers,
            tuple(named),
        )

    def helpers_of(self, node: int) -> list[int]:
        """The helpers that a noisy node was expanded into, parents first."""
        found, pending = set[int](), [node]
        for child in pending:
            new = {p for p in self.plain.structure.parents[child] if p >= len(self.net)} - found
            found |= new
            pending += new
        return sorted(found)

    @cached_property
    def _tied_parents(self) -> list[Sequence[int]]:
        return tied(self.plain.structure.parents, [group.members for group in self.groups])

    @cached_property
    def _tied_children(self) -> list[Sequence[int]]:
        return tied(self.plain.structure.children, [group.members for group in self.groups])

    def above(self, nodes: Iterable[int]) -> set[int]:
        """The nodes and all that their distribution depends on: ancestors, and whole groups."""
        return reach(nodes, self._tied_parents)

    def below(self, nodes: Iterable[int]) -> set[int]:
        """The nodes and all whose distribution depends on them."""
        return reach(nodes, self._tied_children)

    def names(self, nodes: Iterable[int]) -> tuple[str, ...]:
        return tuple([self.plain.names[node] for node in nodes])

    @cached_property
    def _group_of(self) -> dict[int, int]:
        return {node: number for number, group in enumerate(self.groups) for node in group.members}

    def groups_among(self, nodes: Iterable[int]) -> list[int]:
        """The positions of the groups that have a member among the nodes."""
        return sorted({self._group_of[node] for node in nodes if node in self._group_of})

    def fellows(self, node: int) -> tuple[int, ...]:
        """All members of a node's group, or none if it is in no group."""
        return self.groups[self._group_of[node]].members if node in self._group_of else ()

    def part(
        self, nodes: Iterable[int], gadgets: Sequence[Placed]
    ) -> tuple[list[int], list[Factor], dict[int, int]]:
        """A sub-model: the tables of some nodes, times some gadgets, with its variables renumbered.

        Returns:
            The sizes of its variables, its factors, and `{node: its variable}`.
        """
        tables = [self.factors[node] for node in sorted(nodes)]
        used = set().union(*[f.scope for f in tables], *[problem.numbers for problem, _ in gadgets])
        place = {node: number for number, node in enumerate(sorted(used))}
        sizes = [self.plain.variables.sizes[node] for node in place]
        factors = renumbered_tables(tables, place)
        for problem, gadget in gadgets:
            factors += gadget.factors([place[node] for node in problem.numbers], len(sizes))
            sizes += gadget.sizes[gadget.given :]
        return sizes, factors, place

    def graph(self, gadgets: Iterable[Placed] = (), log_scale: Array | float = 0.0) -> FactorGraph:
        """The network's tables and findings, times these gadgets."""
        sizes, factors = list(self.plain.variables.sizes), list(self.factors)
        for problem, gadget in gadgets:
            factors += gadget.factors(problem.numbers, len(sizes))
            sizes += gadget.sizes[gadget.given :]
            log_scale = log_scale + gadget.log_scale
        return FactorGraph(
            sizes, factors, self.fixed, observable=len(self.net), log_scale=log_scale
        )

    def conditioned(self) -> FactorGraph:
        """The graph with every constraint as a plain condition, and no shield."""
        return self.graph([(problem, problem.constraint) for problem in self.problems])
