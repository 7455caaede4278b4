"""Which tables and observations an expected utility depends on, found from the graph alone.

The method is Shachter's Bayes ball, which gives the *requisite* ones for a posterior.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxshield.engine.types import Scope
from jaxshield.inference.separation import bayes_ball
from jaxshield.lowering.diagrams import LoweredDiagram
from jaxshield.model.structure import children_of, reach

_FEW_STATES = 2**6
"""Joint states of the known variables, up to which several utilities are all given the same.

With more, each utility is given only the variables that are requisite for it.
"""
_SMALL_JOINT = 2**10
"""Entries of a table that counts as small in the rule of `_MOST_LARGER`."""
_MOST_LARGER = 4
"""How many times as large as a utility, its expectation or a small table a posterior may be.

Past that, the engine sums over the utility's hidden parents itself.
"""


class EvidencePattern(NamedTuple):
    """The variables with evidence, in rows that are solved together."""

    sliced: frozenset[int]
    """Those that are observed in every row. They get no axis in any table."""
    uncertain: frozenset[int]
    """Those with a likelihood, or with blanks in some rows."""


class UtilityTerm(NamedTuple):
    """How the expectation of one utility is found.

    Attributes:
        given: the known variables that the engine's answer has an axis for.
        hidden: the utility's parents that are not known.
        by_engine: the engine sums over those, with the utility as a child of them. Otherwise it
            gives their joint posterior with `given`, which the utility is then averaged by.
        averaged: nodes that are first summed out of the utility in turn, each by its own table.
    """

    given: Scope
    hidden: Scope
    by_engine: bool
    averaged: Scope = ()


class ExpectationRequest(NamedTuple):
    """How to find the expectations of some utilities, for each state of the variables `given`."""

    given: Scope
    terms: tuple[UtilityTerm, ...]
    owners: frozenset[int]
    """The nodes whose factors are needed."""
    uncertain: frozenset[int]
    """The variables whose uncertain evidence is needed."""
    entries: int
    """Roughly how many numbers one row takes."""


class RelevanceGraph:
    """The graph of a lowered diagram with evidence. It changes as decisions are solved.

    Args:
        information: `{decision: parents}` for the decisions that follow a policy. The others are
            roots.
    """

    def __init__(
        self, lowered: LoweredDiagram, seen: EvidencePattern, information: Mapping[int, Scope]
    ) -> None:
        self.sizes, self.sliced = list(lowered.sizes), seen.sliced
        self.parents = [
            information.get(node, parents) for node, parents in enumerate(lowered.parents)
        ]
        self.children, self._factors = children_of(self.parents), lowered.factors
        # Uncertain evidence acts as an observed child.
        self._uncertain_parent = {self.add(1, (node,)): node for node in seen.uncertain}
        self._observed = seen.sliced.union(self._uncertain_parent)

    def add(self, size: int, parents: Scope = ()) -> int:
        """Add a node of `size` states, and return its number."""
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
        """The node and its descendants."""
        return reach([node], self.children)

    def volume(self, variables: Iterable[int]) -> int:
        """The number of joint states."""
        return math.prod(map(self.sizes.__getitem__, variables))

    def request(self, scopes: Sequence[Scope], known: Collection[int]) -> ExpectationRequest:
        """How to find the expectations of utilities over `scopes`, given the variables `known`.

        The request is given only those known variables that are requisite, or parents of a utility.
        """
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
            known_parents = set(scope).difference(unknown, self.sliced)
            joint, result = self.volume([*needed, *unknown]), self.volume(needed | known_parents)
            by_engine = bool(unknown) and joint > _MOST_LARGER * max(
                result, self.volume(scope), _SMALL_JOINT
            )
            terms.append(
                UtilityTerm(
                    tuple(sorted(needed | known_parents if by_engine else needed)),
                    unknown,
                    by_engine,
                )
            )
            given |= known_parents
            entries += 3 * (result + self.volume(scope)) if by_engine else joint
        if averaged:
            terms[unsettled[0]] = terms[unsettled[0]]._replace(averaged=averaged)
        return self._request(given, terms, owners, entries)

    def _averaged(self, scope: Scope, hidden: set[int], owners: set[int]) -> tuple[Scope, Scope]:
        """The nodes that can be summed out of a utility directly, and first its scope after that.

        Such a node is hidden, has a plain table, and has no child among the `owners` whose factors
        are needed. Summing it out spares the engine a table, or its whole task. It is done only
        where the result is no larger than the utility or the node's table.
        """
        left, averaged = set(owners), []
        while True:
            for node in hidden.intersection(scope):
                family, of_node = (*self.parents[node], node), self._factors[node : node + 1]
                plain = [[factor.scope for factor in factors] for factors in of_node] == [[family]]
                after = tuple([v for v in dict.fromkeys(scope + family) if v != node])
                small = self.volume(after) <= max(self.volume(scope), self.volume(family))
                if plain and small and left.isdisjoint(self.children[node]):
                    break
            else:
                return scope, tuple(averaged)
            scope = after
            averaged.append(node)
            left.remove(node)

    def whole(self, scopes: Sequence[Scope]) -> ExpectationRequest:
        """A request for the joint posteriors of `scopes`, and for the mass of all the evidence."""
        hidden = [tuple([v for v in scope if v not in self.sliced]) for scope in scopes]
        owners = reach(self._observed.union(*hidden), self.parents)
        terms = [UtilityTerm((), unknown, False) for unknown in hidden]
        return self._request((), terms, owners, sum(map(self.volume, hidden)))

    def _request(
        self, given: Collection[int], terms: list[UtilityTerm], owners: set[int], entries: int
    ) -> ExpectationRequest:
        """The request, with the stand-ins for uncertain evidence taken out of the `owners`."""
        uncertain = frozenset(
            [self._uncertain_parent[node] for node in owners.intersection(self._uncertain_parent)]
        )
        real = frozenset(owners.difference(self._uncertain_parent))
        return ExpectationRequest(
            tuple(sorted(given)), tuple(terms), real, uncertain, entries + self.volume(given)
        )

    def _requisite(
        self, starts: Collection[int], observed: frozenset[int]
    ) -> tuple[set[int], set[int]]:
        """The known variables and the tables that the posterior of `starts` depends on."""
        visits = bayes_ball(starts, self.parents, self.children, observed)
        known = {node for node, _ in visits if node in observed} - self._observed
        return known, {node for node, from_child in visits if from_child != (node in observed)}
