"""Taking the noisy leaves out of a network, where one graph with them all would cost too much."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise

import numpy as np

from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.seen import always_seen
from jaxshield.engine.types import Rows, Scope
from jaxshield.errors import Intractable
from jaxshield.lowering.noisy.links import Links, end_to_end
from jaxshield.lowering.parts import HOPELESS, quick_cost, wider_than
from jaxshield.model.entries import with_parts
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.sharing import seal
from jaxshield.model.structure import Structure, reach
from jaxshield.tracing import is_traced

Nodes = tuple[int, ...]

_FEW_LINKS = 32
"""A network with at most this many noisy links always stays one graph."""
_WIDE = 22
"""The variables in a clique past which a graph for each case beats one compiled for all cases."""
_PLANNING = 1e5
"""Multiply-adds that take as long as a factor takes to lower and plan."""
_LINKS_A_CALL = 2000
"""Links that are expanded into one graph's factors in no noticeable time."""
_LINKS_A_ROW = 200
"""Links that are expanded in the time that one case's own graph takes."""
_MOST_IDLE_LINKS = 30_000
"""Links that take a second or two to expand, which is too long if the query does not use them."""


class NoisyLeaves:
    """Some noisy nodes without children, and the network that is left without their tables.

    Attributes:
        nodes: their numbers.
        holds: for each node of the network, and last for the leak, whether it is one of them.
        parents: those of every node, in the original network.
        rest: the network with a uniform root in the place of each, so that nodes keep their
            numbers.
        links: the layout of their tables.
        entries: their tables as one vector, in that layout.
        fixed: the findings on them, `{node: state}`.
    """

    def __init__(self, net: Network, nodes: Nodes) -> None:
        net = with_parts(net) if net.traced else net
        variables, structure = net.variables, net.structure
        self.nodes, self.parents, self.links = nodes, structure.parents, Links(net, nodes)
        self.holds = self.links.link_count > 0
        tables, parents = list(net.tables), list(structure.parents)
        self.entries = end_to_end([x for n in nodes for x in (*tables[n].links, tables[n].leak)])
        uniform = {size: seal(np.full(size, 1 / size)) for size in {*self.links.sizes[self.holds]}}
        for node in nodes:
            tables[node], parents[node] = uniform[variables.sizes[node]], ()
        findings = dict(net.findings)
        self.fixed = {
            node: variables.code(node, findings.pop(variables.names[node]))
            for node in variables.select(net.findings)
            if self.holds[node]
        }
        self.rest = Network._trusted(
            structure=replace(structure, parents=tuple(parents), findings=findings),
            tables=tuple(tables),
            constraints=net.constraints,
            _checked=True,
        )

    def mostly_idle(self, rows: Rows, asked: Sequence[int]) -> bool:
        """Whether one graph would spend long on leaves that are neither observed nor asked for."""
        used = self._links_used(rows, asked)
        return len(self.links.cause) - len(used) > max(len(used), _MOST_IDLE_LINKS)

    def _links_used(self, rows: Rows, asked: Sequence[int]) -> np.ndarray:
        """The links of the leaves that are observed or asked for."""
        return self.links.of_nodes(np.unique(np.array([*rows.columns, *asked, *self.fixed], int)))

    def needed(self, rows: Rows, asked: Sequence[int]) -> list[int]:
        """The nodes asked for, and the causes of the leaves that are observed or asked for."""
        return [*asked, *np.unique(self.links.cause[self._links_used(rows, asked)])[:-1].tolist()]


def refuse_hopeless(net: Network, rows: Rows, asked: Sequence[int]) -> None:
    """Raise `Intractable` if one graph with all the leaves is hopeless, before it is built."""
    if not (nodes := _candidates(net)[1]):
        return
    used, known = {*rows.columns, *asked}.intersection(nodes), always_seen(rows)
    if wider_than([set(net.structure.parents[node]) - known for node in used], HOPELESS):
        raise Intractable(
            f"{len(used)} noisy nodes tie their causes together past exact inference on one graph. "
            "The exact method gives each case a graph of its own, but not for traced codes, nor "
            "for best states or samples under a JAX transformation."
        )


def leaves_for(
    net: Network, rows: Rows, asked: Sequence[int], kept: Collection[int] = ()
) -> NoisyLeaves | None:
    """The leaves that are faster lowered case by case for this query, or None.

    The nodes `kept`, and those with soft evidence, stay in the graph.
    """
    noisy, nodes, links = _candidates(net)
    if not nodes:
        return None
    if is_traced(rows.codes):
        return refuse_hopeless(net, rows, asked)
    # A graph that is quick to build is used, unless this very query makes its plan costly.
    if links <= _LINKS_A_CALL + _LINKS_A_ROW * rows.length:
        needed = reach(
            {*rows.columns, *asked, *kept}.union(*rows.soft_scopes), net.structure.parents
        )
        needed |= reach(net.variables.select(net.findings), net.structure.parents)
        used = frozenset(needed.intersection(nodes))
        if not _raise_the_cost(net.structure, noisy, used, always_seen(rows)):
            return None
    if staying := set(kept).union(*rows.soft_scopes):
        nodes = tuple([node for node in nodes if node not in staying])
    if net.traced or not nodes:
        return NoisyLeaves(net, nodes) if nodes else None
    return net.memo.setdefault("leaves", Cache[NoisyLeaves](4)).fetch(
        nodes, NoisyLeaves, net, nodes
    )


def _candidates(net: Network) -> tuple[frozenset[int], Nodes, int]:
    """The noisy nodes, the leaves among them, and the number of the noisy nodes' links.

    No leaves are given if one graph with them all is cheap under any evidence.
    """
    if "noisy leaves" not in net.memo:
        structure, tables = net.structure, net.packed_tables
        noisy = frozenset([node for node, table in enumerate(tables) if type(table) is NoisyMax])
        links = sum([len(structure.parents[node]) for node in noisy])
        constrained = [
            net.variables.numbers[name] for rule in net.constraints for name in rule.nodes
        ]
        leaves = frozenset([n for n in noisy.difference(constrained) if not structure.children[n]])
        costly = links > _FEW_LINKS and _raise_the_cost(structure, noisy, leaves, frozenset())
        net.memo["noisy leaves"] = noisy, tuple(sorted(leaves)) if costly else (), links
    return net.memo["noisy leaves"]


@lru_cache(maxsize=16)
def _raise_the_cost(
    structure: Structure, noisy: frozenset[int], leaves: frozenset[int], known: frozenset[int]
) -> bool:
    """Whether these leaves make a plan much costlier than that of their ancestors alone.

    Each noisy node is priced as the chain over its parents that one graph would have for it. The
    `known` nodes are observed, and so are left out of all scopes.
    """
    parents, sizes = structure.parents, list(structure.variables.sizes)
    causes = [set(parents[node]) - known for node in leaves]
    if wider_than(causes, _WIDE):
        return True

    def scopes(nodes: Iterable[int]) -> list[Scope]:
        found: list[Scope] = []
        for node in nodes:
            free = [parent for parent in parents[node] if parent not in known]
            if node in noisy:
                chain = [*range(len(sizes), len(sizes) + len(free)), node]
                sizes.extend([sizes[node]] * len(free))
                found += [(p, *pair) for p, pair in zip(free, pairwise(chain), strict=True)]
            else:
                found.append((*free, node))
        return [tuple([v for v in scope if v not in known]) for scope in found]

    above = scopes(reach(set().union(*causes), parents))
    whole = above + scopes(leaves)
    cost = quick_cost(whole, sizes) - _PLANNING * len(whole)
    return cost > 0 and (cost == math.inf or cost > 10 * quick_cost(above, sizes))
