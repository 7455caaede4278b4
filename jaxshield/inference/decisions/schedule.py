"""The order in which decisions are solved, and what each needs to know.

A *stage* solves one decision. It finds the expectation of the utilities below the decision, for
each option and each state of what is known, and puts the maximum in their place as one new utility.
That is exact if the expectation does not depend on the policy of any unsolved decision. With full
memory it never does, going from the last decision to the first. With limited memory a diagram is
*soluble* if there is such a decision at every step (Lauritzen and Nilsson, 2001).

Where there is none, a decision's whole policy becomes one choice, a *commitment*, made at the start
and known to all others. That is exact too, and is used while the tables stay small.
"""

from collections.abc import Collection, Iterable
from copy import copy
from typing import NamedTuple

from jaxshield.engine.types import Scope
from jaxshield.errors import ModelError
from jaxshield.inference.decisions.relevance import (
    EvidencePattern,
    ExpectationRequest,
    RelevanceGraph,
)
from jaxshield.lowering.diagrams import LoweredDiagram
from jaxshield.model.structure import reach

MOST_COMMITTED = 2**23
"""The most numbers that a row may take in a stage with commitments."""


class DecisionStage(NamedTuple):
    """How one decision is solved."""

    decision: int
    given: Scope
    """The variables that its policy depends on."""
    utilities: tuple[int, ...]
    """The numbers of the utilities that it replaces. Those that stages make follow the diagram's.
    """
    made: tuple[int, ...]
    """The numbers of those that it makes: the best utility, and the least risk if it took in any.
    """
    request: ExpectationRequest


class Commitment(NamedTuple):
    """A choice of a whole policy: `variable` has a state for each policy of `decision`.

    If the policy is `given` nothing, the decision itself is that variable.
    """

    variable: int
    decision: int
    given: Scope


class DecisionSchedule:
    """The stages for one pattern of evidence.

    Attributes:
        decisions: those not yet taken, earlier ones first.
        stages: in the order in which they run.
        unsolved: the decisions that no stage solves, each with the parents that it needs.
        remaining: `{number: (scope, whether it is a risk)}` for the utilities left by the stages.
        commitments: empty, except in the result of `committed`.
        entangled: a constraint that is taken as a plain finding lies below a decision. The decision
            then changes the posterior of every utility, and no stage is exact.
    """

    def __init__(self, lowered: LoweredDiagram, seen: EvidencePattern, memory: str) -> None:
        self.lowered, self.seen = lowered, seen
        self.decisions = [d for d in lowered.information if d not in seen.sliced]
        self.stages: list[DecisionStage] = []
        self.commitments: list[Commitment] = []
        self.remaining = {
            n: (factor.scope, factor.risk) for n, factor in enumerate(lowered.utilities)
        }
        self._next_number = len(self.remaining)
        self.entangled = not lowered.above(lowered.conditions).isdisjoint(self.decisions)
        known = self._memories() if memory == "full" else lowered.information
        self.unsolved = {d: self._with_counts(known[d]) for d in self.decisions}
        in_turn = memory == "full" and not self.entangled
        self.arcs = RelevanceGraph(lowered, seen, {} if in_turn else self.unsolved)
        if in_turn:
            for decision in reversed(self.decisions):
                self._solve(self._stage(decision, self.unsolved.pop(decision)))
        while self.unsolved and (self._solve_one() or self._drop_irrelevant_parents()):
            pass

    def _memories(self) -> dict[int, set[int]]:
        """What each decision knows: its parents, and all earlier decisions with theirs."""
        information, names = self.lowered.information, self.lowered.names
        arcs = self.lowered.with_information()
        known: dict[int, set[int]] = {}
        for previous, decision in zip([None, *self.decisions], self.decisions, strict=False):
            earlier = reach([decision], arcs).intersection(information)
            if previous is not None and previous not in earlier:
                first, second = names[previous], names[decision]
                raise ModelError(
                    f"The decisions {first!r} and {second!r} have no order between them, and full "
                    f"memory needs one. Make {first!r} a parent of {second!r} or the reverse, or "
                    'pass memory="limited", with which each decision knows its parents alone.'
                )
            known[decision] = earlier.union(*map(information.__getitem__, earlier)) - {decision}
        return known

    def _with_counts(self, variables: Iterable[int]) -> Scope:
        """The known variables that need an axis, with the running counts that they determine.

        A count that the evidence alone determines is the same for every choice, and needs none.
        """
        fixed, known = set(self.seen.sliced), set(self.seen.sliced).union(variables)
        for counter in self.lowered.counters:
            for settled in fixed, known:
                if settled.issuperset(self.lowered.parents[counter]):
                    settled.add(counter)
        return tuple(known - fixed)

    def _stage(self, decision: int, known: Collection[int]) -> DecisionStage:
        """The stage that would solve a decision next, if it knows these variables."""
        below = self.arcs.below(decision)
        utilities = [
            n for n, (s, _) in self.remaining.items() if self.entangled or below.intersection(s)
        ]
        request = self.arcs.request([self.remaining[n][0] for n in utilities], {*known, decision})
        given = tuple([variable for variable in request.given if variable != decision])
        kinds = 1 + any(self.remaining[n][1] for n in utilities)
        made = tuple(range(self._next_number, self._next_number + kinds))
        return DecisionStage(decision, given, tuple(utilities), made, request)

    def _solve(self, stage: DecisionStage) -> None:
        """Add a stage, and replace its utilities with the ones that it makes."""
        self.stages.append(stage)
        for number in stage.utilities:
            del self.remaining[number]
        self.remaining |= {n: (stage.given, bool(kind)) for kind, n in enumerate(stage.made)}
        self._next_number += len(stage.made)
        for node in self.arcs.below(stage.decision):  # No utility is left below these.
            self.arcs.set_parents(node, ())

    def _solve_one(self) -> bool:
        """Solve a decision whose best policy does not depend on the others'. False if none is."""
        if self.entangled:
            return False
        arcs, committed = self.arcs, [each.variable for each in self.commitments]
        earlier = reach([parent for d in self.unsolved for parent in arcs.parents[d]], arcs.parents)
        for decision in reversed([d for d in self.unsolved if d not in earlier]):
            stage = self._stage(decision, self._with_counts([*self.unsolved[decision], *committed]))
            if stage.request.owners.isdisjoint(self.unsolved):
                del self.unsolved[decision]
                self._solve(stage)
                return True
        return False

    def _drop_irrelevant_parents(self) -> bool:
        """Drop the unsolved decisions' parents that are not requisite. False if none was."""
        before = dict(self.unsolved)
        for decision, known in reversed(before.items()):
            self.unsolved[decision] = given = self._stage(decision, known).given
            self.arcs.set_parents(decision, given)
        return sum(map(len, self.unsolved.values())) < sum(map(len, before.values()))

    def improvements(self) -> list[DecisionStage]:
        """For each unsolved decision, last first, its stage given the others' policies."""
        return [self._stage(decision, known) for decision, known in reversed(self.unsolved.items())]

    def committed(self) -> "DecisionSchedule | None":
        """A schedule that solves the unsolved decisions by commitments, or None if too large."""
        if self.entangled:
            return None
        rest = copy(self)
        rest.stages, rest.commitments = [], []
        rest.remaining, rest.unsolved = dict(self.remaining), dict(self.unsolved)
        rest.arcs = RelevanceGraph(self.lowered, self.seen, self.unsolved)
        while rest.unsolved:
            if not (rest._solve_one() or rest._commit()):
                return None
        place = {decision: number for number, decision in enumerate(self.decisions)}
        rest.commitments.sort(key=lambda each: place[each.decision])
        variables = [each.variable for each in rest.commitments]
        while variables:
            rest._solve(rest._stage(variables.pop(), rest._with_counts(variables)))
        return rest if rest.entries <= MOST_COMMITTED else None

    def _commit(self) -> bool:
        """Commit the unsolved decision that has the fewest policies. False if it has too many."""
        arcs = self.arcs
        for decision in self.unsolved:
            if arcs.sizes[decision] == 1:  # It has one policy, whatever it knows.
                self.unsolved[decision] = ()
                arcs.set_parents(decision, ())

        def entries(decision: int) -> int:
            rows, size = arcs.volume(self.unsolved[decision]), arcs.sizes[decision]
            return size ** min(rows, MOST_COMMITTED.bit_length()) * rows * size

        if entries(decision := min(self.unsolved, key=entries)) > MOST_COMMITTED:
            return False
        variable, given = decision, self.unsolved.pop(decision)
        if given:
            variable = arcs.add(arcs.sizes[decision] ** arcs.volume(given))
            arcs.set_parents(decision, (variable, *given))
        self.commitments.append(Commitment(variable, decision, given))
        return True

    @property
    def entries(self) -> int:
        """Roughly how many numbers one row takes in the largest stage."""
        stages = [*self.stages, *self.improvements()]
        return max([stage.request.entries for stage in stages], default=1)
