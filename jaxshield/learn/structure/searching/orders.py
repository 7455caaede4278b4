"""An iterated local search over the orders of the nodes, which escapes the optima of a climb.

In a given order each node takes its parents from those before it, so no cycle can arise. Moving one
node to its best place can then reverse and replace many arcs in one step, as in BOSS, the best
order score search. Where no such move gains, the order is perturbed: a few neighbouring nodes are
put in a random order, and the moves start again from there. The result is kept unless it is worse.
"""

import math
from bisect import insort
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from random import Random
from typing import NamedTuple

from jaxshield.learn.structure.searching.families import AllowedFamilies
from jaxshield.learn.structure.searching.scores import members

_MOST_PERTURBED = 7  # The most nodes that one perturbation reorders.
_MOST_CANDIDATES = 64  # Additions that are kept for a family. It bounds the memory for wide tables.
# The estimated cost of one `ParentChooser.choose`, without its counting.
_MICROSECONDS_A_CHOICE = 4
# A node is not moved any further in one direction once the move loses more than this share of the
# score that its parents give it, plus this many nats.
_HOPELESS_SHARE, _HOPELESS_NATS = 0.2, 50


class ParentChoice(NamedTuple):
    """A node's parents in some order, and their score.

    Attributes:
        score: the score of the family.
        parents: the set of the parents.
        tried: the set of nodes that were taken as parents, or would have been had they come earlier
            in the order. The choice need only be made again if one of these changes sides.
    """

    score: float
    parents: int
    tried: int


_Step = tuple[float, int, list[int]]
"""A family's score, the parent to remove (as a set, or 0), and else those to add, best first."""


class ParentChooser:
    """Finds good parents for a node within a set of candidates, by a greedy climb over its family.

    It caches the step from each family, and keeps every result for each node, ranked by score.
    """

    def __init__(self, families: AllowedFamilies, start: list[int]) -> None:
        self.families, self.calls = families, 0
        self._steps: list[dict[int, _Step]] = [{} for _ in start]
        self._bits = [1 << node for node in range(len(start))]
        self._seen = [{parents} for parents in start]
        self._ranked = [[(-families.scores.family(n, own), own)] for n, own in enumerate(start)]

    def choose(self, node: int, among: int, start: int) -> ParentChoice:
        """Parents within `among`: where a climb from `start` ends, or better cached ones."""
        self.calls += 1
        score, parents, tried = self._climb(node, start & among, among)
        if parents.bit_count() == (knowledge := self.families.knowledge).max_parents:
            # No parent can be added, but one may give way to a better one.
            for rest in [parents ^ 1 << p for p in members(parents & ~knowledge.required[node])]:
                other = self._climb(node, rest, among)
                (score, parents), tried = max((score, parents), other[:2]), tried | other[2]
        for loss, known in self._ranked[node]:
            if -loss <= score:
                break
            tried |= known
            if not known & ~among:
                score, parents, more = self._climb(node, known, among)
                tried |= more
                break
        if parents not in self._seen[node]:
            self._seen[node].add(parents)
            insort(self._ranked[node], (-score, parents))
        return ParentChoice(score, parents, tried)

    def _climb(self, node: int, parents: int, among: int) -> tuple[float, int, int]:
        """The fields of a `ParentChoice`, by removing and adding one parent at a time."""
        steps, tried = self._steps[node], parents
        while True:
            score, spare, additions = steps.get(parents) or self._step(node, parents)
            parents ^= spare
            for addition in additions:
                tried |= addition
                if addition & among:
                    parents |= addition
                    break
            else:
                if not spare:
                    return score, parents, tried

    def _step(self, node: int, parents: int) -> _Step:
        """Work out the step from a family, and cache it."""
        removals = self.families.removals(node, parents)
        score = self.families.scores.family(node, parents)
        if removals and removals[spare := max(removals, key=removals.__getitem__)] >= 0:
            step = score, 1 << spare, []
        else:
            best = islice(self.families.additions(node, parents), _MOST_CANDIDATES)
            step = score, 0, [self._bits[other] for other in best]
        self._steps[node][parents] = step
        return step


class OrderSearch:
    """An order of the nodes, with each node's parents chosen from those before it.

    Attributes:
        order: the nodes.
        before: for each node, the set of those that precede it.
        chosen: for each node, its parents.
    """

    def __init__(self, families: AllowedFamilies, start: list[int], random: Random) -> None:
        self.families, self.random, self.chooser = families, random, ParentChooser(families, start)
        self.required, self.tolerance = families.knowledge.required, families.scores.tolerance
        self.nodes = range(len(start))
        self.order, self.before = list(self.nodes), [0] * len(start)
        self.chosen = [ParentChoice(0, parents, 0) for parents in start]

    @property
    def graph(self) -> list[int]:
        return [choice.parents for choice in self.chosen]

    @property
    def work(self) -> float:
        """The microseconds spent so far, as estimated from counts of steps."""
        return self.families.scores.work + _MICROSECONDS_A_CHOICE * self.chooser.calls

    def steps(self) -> Iterator[None]:
        """Search without end, yielding after each step. The score never falls.

        A round has two steps for each node: it tries to move every node, and then makes as many
        perturbations.
        """
        while True:
            self._restart()
            for node in self.random.sample(self.nodes, len(self.nodes)):
                self._improve(1 << node)
                yield
            neighbours = self.graph
            for child, parents in enumerate(self.graph):
                for parent in members(parents):
                    neighbours[parent] |= 1 << child
            # An arc that points the wrong way calls for further arcs, which close triangles. So
            # nodes in many triangles are perturbed more often.
            triangles = [
                sum((own & neighbours[n]).bit_count() for n in members(own)) for own in neighbours
            ]
            odds = [1 + 3 * math.sqrt(count) for count in triangles]
            for node in self.random.choices(self.nodes, odds, k=len(odds)):
                self._perturb(node, neighbours)
                yield

    def _restart(self) -> None:
        """Take a random order that the graph allows, and choose all parents afresh."""
        self.order = _parents_first(self.graph, self.random.sample(self.nodes, len(self.nodes)), 0)
        before = 0
        for node in self.order:
            self.chosen[node] = self.chooser.choose(node, before, self.required[node])
            self.before[node], before = before, before | 1 << node

    def _rearrange(self, start: int, run: list[int]) -> int:
        """Replace the order from position `start` on by `run`, the same nodes in another order.

        Returns the set of all nodes in the families that change.
        """
        before, changed = self.before[self.order[start]], 0
        for node in run:
            old = self.chosen[node]
            if (before ^ self.before[node]) & old.tried:
                new = self.chosen[node] = self.chooser.choose(node, before, old.parents)
                if new.parents != old.parents:
                    changed |= new.parents | old.parents | 1 << node
            self.before[node], before = before, before | 1 << node
        self.order[start : start + len(run)] = run
        return changed

    def _moves(self, node: int, at: int, step: int) -> Iterator[tuple[float, int]]:
        """(gain, position) for the moves of a node that would change the graph.

        The node is walked from its position `at` in the direction `step`, 1 or -1, past one other
        node at a time. Only the two families of each such swap can change.
        """
        order, chosen, choose, bit = self.order, self.chosen, self.chooser.choose, 1 << node
        own, later = chosen[node], step > 0
        gain = -own.score
        hopeless = _HOPELESS_SHARE * (self.families.scores.family(node, 0) + gain) - _HOPELESS_NATS
        for place in range(at + step, len(order) if later else -1, step):
            old = chosen[other := order[place]]
            if not (old.tried & bit or own.tried >> other & 1):
                continue
            first, second = (node, other) if later else (other, node)
            if self.required[second] >> first & 1:
                return
            # Of the two, one can no longer be the other's parent, and the other now can.
            former, new, among = own, old, self.before[other] ^ bit
            if (own.tried if later else own.parents) >> other & 1:
                own = choose(node, among | 1 << other if later else among ^ bit, own.parents)
            if (old.parents if later else old.tried) & bit:
                new = choose(other, among, old.parents)
            if own.parents != former.parents or new.parents != old.parents:
                gain += new.score - old.score
                if gain + own.score < hopeless:
                    return
                yield gain + own.score, place

    def _improve(self, nodes: int) -> None:
        """Move each node of a set to its best place.

        After a gain, the nodes in the families that changed are tried again.
        """
        while nodes:
            waiting, nodes = members(nodes), 0
            self.random.shuffle(waiting)
            for node in waiting:
                at = self.order.index(node)
                places = [*self._moves(node, at, -1), *self._moves(node, at, 1)]
                # A move that gains nothing leads to an equivalent graph, from which another may.
                if places and (gain := max(places)[0]) >= -self.tolerance:
                    to = self.random.choice(
                        [p for own, p in places if own >= gain - self.tolerance]
                    )
                    run = [*self.order[at + 1 : to + 1], node, *self.order[to:at]]
                    changed = self._rearrange(min(at, to), run)
                    nodes |= changed if gain > self.tolerance else 0

    def _perturb(self, node: int, neighbours: list[int]) -> None:
        """Reorder a few connected nodes so that their arcs point away from `node`, and improve.

        The change is undone if the score ends lower.

        Args:
            neighbours: for each node, the set of its parents and children.
        """
        perturbed, group, border = [node], 1 << node, neighbours[node]
        for _ in range(self.random.randrange(1, _MOST_PERTURBED)):
            if border:
                perturbed.append(other := self.random.choice(members(border)))
                group |= 1 << other
                border = (border | neighbours[other]) & ~group
        start, *_, last = sorted(map(self.order.index, [node, *perturbed]))
        # The group keeps its parents from outside, unless they descend from it.
        run, kept, below = self.order[start : last + 1], {}, group
        for other in run:
            parents = self.chosen[other].parents
            kept[other] = parents & ~below | self.required[other] if other in perturbed else parents
            below |= bool(parents & below) << other
        saved, total = (self.order.copy(), self.before.copy(), self.chosen.copy()), self._total()
        run = _parents_first(kept, perturbed + run, self.before[run[0]])
        self._improve(self._rearrange(start, run))
        if self._total() < total - self.tolerance:
            self.order, self.before, self.chosen = saved

    def _total(self) -> float:
        return sum([choice.score for choice in self.chosen])


def _parents_first(
    graph: Sequence[int] | Mapping[int, int], nodes: list[int], placed: int
) -> list[int]:
    """The nodes in the given order, but each after its parents. The set `placed` is left out."""
    order, stack = [], nodes[::-1]
    while stack:
        if waiting := graph[stack[-1]] & ~placed:
            stack += members(waiting)
        elif not placed >> (node := stack.pop()) & 1:
            order.append(node)
            placed |= 1 << node
    return order
