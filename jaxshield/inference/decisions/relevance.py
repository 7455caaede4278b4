"""Which tables and observations an expected utility depends on. Nothing here reads a number."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxshield.engine.types import Scope
from jaxshield.inference.separation import bayes_ball
from jaxshield.lowering.diagrams import LoweredDiagram
from jaxshield.model.network import reach
from jaxshield.model.structure import children_of

_FEW_STATES = 2**6  # Of what is known. With more, each utility is given only what it needs.
_SMALL_JOINT = 2**10
_MOST_LARGER = 4  # How many times larger than a utility or its expectation a joint may be.


class Seen(NamedTuple):
    """The variables with evidence."""

    sliced: frozenset[int]
    """Those with one state in every row. They get no axis in any table."""
    weighed: frozenset[int]
    """Those with a likelihood, or with blanks in some rows."""


class Term(NamedTuple):
    """How the expectation of one utility is found."""

    given: Scope
    hidden: Scope
    """Its parents that are not known."""
    inside: bool
    """The engine sums over those. Else it gives their joint posterior with `given`."""
    averaged: Scope = ()
    """Nodes that it is first averaged over in turn, each by its own table."""


class Request(NamedTuple):
    """The expectations of some utilities, for each state of the known variables in `given`."""

    given: Scope
    terms: tuple[Term, ...]
    owners: frozenset[int]
    """The nodes whose factors are needed."""
    weighed: frozenset[int]
    """The variables whose uncertain evidence is needed."""
    entries: int
    """Roughly the numbers that a row takes."""


class Arcs:
    """The graph of a lowered diagram with evidence, as its decisions are solved and removed.

    Args:
        informs: the parents of the decisions that have any.
    """

    def __init__(self, lowered: LoweredDiagram, seen: Seen, informs: Mapping[int, Scope]) -> None:
        self.sizes, self.sliced = list(lowered.sizes), seen.sliced
        self.parents = [informs.get(node, own) for node, own in enumerate(lowered.parents)]
        self.children, self._factors = children_of(self.parents), lowered.factors
        # Uncertain evidence acts as an observed child.
        self._weighs = {self.add(1, (node,)): node for node in seen.weighed}
        self._observed = seen.sliced.union(self._weighs)

    def add(self, size: int, parents: Scope = ()) -> int:
        self.sizes.append(size)
        self.parents.append(())
        self.children.append([])
        self.set_parents(node := len(self.sizes) - 1, parents)
        return node

    def set_parents(self, node: int, parents: Scope) -> None:
        for parent in self.parents[node]:
            self.children[parent].remove(node)
        for parent in parents:
            self.children[parent].append(node)
        self.parents[node] = parents

    def below(self, node: int) -> set[int]:
        return reach([node], self.children)

    def volume(self, variables: Iterable[int]) -> int:
        return math.prod(map(self.sizes.__getitem__, variables))

    def request(self, scopes: Sequence[Scope], known: Collection[int]) -> Request:
        """For utilities on `scopes`, with only those of the `known` variables that bear on them."""
        observed = self._observed.union(known)
        hidden = [tuple([v for v in scope if v not in observed]) for scope in scopes]
        shared, owners = self._requisite(set().union(*hidden), observed)
        scopes, averaged = list(scopes), ()
        if len(unsettled := [n for n, unknown in enumerate(hidden) if unknown]) == 1:
            (n,) = unsettled
            scopes[n], averaged = self._averaged(scopes[n], owners - observed, owners)
            hidden[n] = tuple([v for v in scopes[n] if v not in observed])
            shared, owners = self._requisite(hidden[n], observed)
        apart = len(scopes) > 1 and self.volume(shared) > _FEW_STATES
        terms, given, entries = [], set(shared), 0
        for scope, unknown in zip(scopes, hidden, strict=True):
            needed = self._requisite(unknown, observed)[0] if apart or not unknown else shared
            own = set(scope).difference(unknown, self.sliced)
            joint, result = self.volume([*needed, *unknown]), self.volume(needed | own)
            inside = bool(unknown) and joint > _MOST_LARGER * max(
                result, self.volume(scope), _SMALL_JOINT
            )
            terms.append(Term(tuple(sorted(needed | own if inside else needed)), unknown, inside))
            given |= own
            entries += 3 * (result + self.volume(scope)) if inside else joint
        if averaged:
            terms[unsettled[0]] = terms[unsettled[0]]._replace(averaged=averaged)
        return self._request(given, terms, owners, entries)

    def _averaged(self, scope: Scope, hidden: set[int], owners: set[int]) -> tuple[Scope, Scope]:
        """A utility's scope after averaging over nodes that nothing else needs, and those nodes.

        That spares the engine a table, or its whole task, and is done while no table grows.
        """
        left, averaged = set(owners), []
        while True:
            for node in hidden.intersection(scope):
                family, own = (*self.parents[node], node), self._factors[node : node + 1]
                plain = [[factor.scope for factor in factors] for factors in own] == [[family]]
                after = tuple([v for v in dict.fromkeys(scope + family) if v != node])
                small = self.volume(after) <= max(self.volume(scope), self.volume(family))
                if plain and small and left.isdisjoint(self.children[node]):
                    break
            else:
                return scope, tuple(averaged)
            scope = after
            averaged.append(node)
            left.remove(node)

    def whole(self, scopes: Sequence[Scope]) -> Request:
        """For the joint posteriors of `scopes`, and the mass of all the evidence."""
        hidden = [tuple([v for v in scope if v not in self.sliced]) for scope in scopes]
        owners = reach(self._observed.union(*hidden), self.parents)
        terms = [Term((), unknown, False) for unknown in hidden]
        return self._request((), terms, owners, sum(map(self.volume, hidden)))

    def _request(
        self, given: Collection[int], terms: list[Term], owners: set[int], entries: int
    ) -> Request:
        weighed = frozenset([self._weighs[node] for node in owners.intersection(self._weighs)])
        own = frozenset(owners.difference(self._weighs))
        return Request(
            tuple(sorted(given)), tuple(terms), own, weighed, entries + self.volume(given)
        )

    def _requisite(
        self, starts: Collection[int], observed: frozenset[int]
    ) -> tuple[set[int], set[int]]:
        """The known variables and the tables that the posterior of `starts` depends on."""
        visits = bayes_ball(starts, self.parents, self.children, observed)
        known = {node for node, _ in visits if node in observed} - self._observed
        return known, {node for node, from_child in visits if from_child != (node in observed)}
