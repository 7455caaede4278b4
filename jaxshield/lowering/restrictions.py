"""Constraints that name decisions, rewritten so that shielding never has to change a decision.

A decision is *given* to such a constraint, and so is any chance node that comes before it: a choice
cannot change what led up to it. A constraint on given nodes alone is a *restriction*, which forbids
some choices. In any other, each given node is replaced by a child that copies it. The given node is
then a cause of the group, whose distribution the shield leaves alone.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import combinations, pairwise

import numpy as np

from jaxshield.model.constraints import AnyConstraint, Comparison, Count, over
from jaxshield.model.expansion import _certain, fresh_name
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.structure import reach
from jaxshield.tracing import Array

_MOST_SPELLED_OUT = 2**10
"""The most joint states of a count's nodes for which it is one table. Past it, a chain of counters
holds the running count, and policies depend on that.
"""

Breach = tuple[tuple[str, ...], Array]
"""Some nodes, and for each of their joint states whether it is forbidden."""


class Rewriting:
    """The constraints of an influence diagram, rewritten so that none names a decision.

    Args:
        skeleton: the diagram as a network, in which the decisions are nodes.
        decisions: their numbers.

    Attributes:
        rules: the constraints that are left to shield.
        breaches: what the restrictions forbid.
        copies: the nodes that stand in for given ones in `rules`.
        counters: the nodes that hold the running count of a wide restriction.
    """

    def __init__(self, skeleton: Network, decisions: Collection[int]) -> None:
        self.rules: list[AnyConstraint] = []
        self.breaches: list[Breach] = []
        self.copies: list[Node] = []
        self.counters: list[Node] = []
        self._skeleton, self._taken = skeleton, set(skeleton.names)
        for rule in skeleton.constraints:
            nodes = skeleton.variables.select(rule.nodes)
            given = reach([n for n in nodes if n in decisions], skeleton.structure.parents)
            if given.issuperset(nodes):
                self.breaches += self._breaches(rule)
                continue
            pairs = zip(rule.nodes, nodes, strict=True)
            self.rules.append(over(rule, [self._copy(x) if n in given else x for x, n in pairs]))

    def _fresh(self, wanted: str) -> str:
        self._taken.add(name := fresh_name(wanted, self._taken))
        return name

    def _copy(self, name: str) -> str:
        """Add a child that copies a node. Returns its name."""
        states = self._skeleton.variables[name]
        same = _certain(np.arange(len(states)), len(states))
        self.copies.append(Node(self._fresh(f"{name}_given"), states, [name], same))
        return self.copies[-1].name

    def _breaches(self, rule: AnyConstraint) -> Iterator[Breach]:
        """What a restriction forbids, as small tables."""
        states = self._skeleton.variables.states
        if isinstance(rule, Comparison):
            classes = zip(rule.nodes, rule.classes(states), strict=True)
            for (a, first), (b, second) in (
                pairwise(classes) if rule.equal else combinations(classes, 2)
            ):
                yield (a, b), np.equal.outer(first, second) != rule.equal
        elif isinstance(rule, Count):
            nodes, masks = rule.nodes, [mask.astype(int) for mask in rule.masks(states)]
            if math.prod(map(len, masks)) > _MOST_SPELLED_OUT:
                last = self._count(rule, masks)
                nodes, masks = (last.name,), [np.array(last.states)]
            total = reduce(np.add.outer, masks)
            yield nodes, (total < rule.low) | (total > rule.high)
        else:
            yield rule.nodes, rule.table == 0

    def _count(self, rule: Count, masks: Sequence[np.ndarray]) -> Node:
        """Add a counter after each node, in the order of time. Returns the last."""
        mask_of = dict(zip(self._skeleton.variables.select(rule.nodes), masks, strict=True))
        cap = rule.high + 1 if rule.high < len(masks) else rule.low
        so_far: list[Node] = []
        for node in filter(mask_of.__contains__, self._skeleton.structure.order):
            name, before = self._skeleton.names[node], so_far[0].states if so_far else 0
            sums = np.add.outer(before, mask_of[node]).clip(max=cap)
            parents, size = [*[counter.name for counter in so_far], name], int(sums.max()) + 1
            so_far = [
                Node(self._fresh(f"count to {name}"), range(size), parents, _certain(sums, size))
            ]
            self.counters += so_far
        return so_far[0]
