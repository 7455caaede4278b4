"""Ruling out states of causes that are never better than another (dead-end elimination).

Each cause has a *usual* state, the one that looks best without the leaves that are on. A *gain* is
a change in log probability. Another state is dropped if a change from the usual one to it cannot
gain, whichever remaining states the other causes are in. That narrows what the others can do, so
the test is repeated.

Arrays over states, links and lines are laid out as in `Links`.
"""

from collections.abc import Collection, Sequence

import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.lowering.noisy.case import Rest
from jaxshield.lowering.noisy.links import Links, Lowest, push_of
from jaxshield.segments import ranges, starts_of
from jaxshield.tracing import concrete

LogFactor = tuple[Scope, np.ndarray]
"""A scope, and ln of a table over it."""

CERTAIN = 800.0
"""A push so large that exp(-push) is 0 in float64. Infinite ones are capped at this."""


class _Pushes:
    """The push of each line of some leaves' links: of one state of a cause on one leaf.

    Attributes:
        pushes, states, link: for each line, its push, its cause's state and its link.
        leaf: for each link, its leaf's position in `nodes`.
    """

    def __init__(self, links: Links, nodes: np.ndarray, pushes: np.ndarray) -> None:
        leaf_links = links.of_nodes(nodes)
        heights = links.sizes[links.cause[leaf_links]]
        self.pushes, self.states = pushes.clip(max=CERTAIN), links.state[links.lines(leaf_links)]
        self.link, self._starts = np.arange(len(leaf_links)).repeat(heights), starts_of(heights)
        self.leaf = np.arange(len(nodes)).repeat(links.link_count[nodes])
        self._causes = links.cause[leaf_links]
        self._offsets = links.offsets[self._causes]

    def usual(self, usual: np.ndarray) -> np.ndarray:
        """For each link, the line of its cause's usual state."""
        return self._starts + usual[self._causes] - self._offsets

    def spans(
        self, alive: np.ndarray, usual: np.ndarray, changes: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each line, the least and the most push of the leaf's other causes. Then each leaf's
        most.

        Args:
            alive: a mask of the states that remain.
            changes: at most so many causes are out of their usual states.
        """
        live, leaf = alive[self.states], self.leaf
        low = np.minimum.reduceat(np.where(live, self.pushes, CERTAIN), self._starts)
        high = np.maximum.reduceat(np.where(live, self.pushes, 0), self._starts)
        base = self.pushes[self.usual(usual)]
        largest = np.zeros(leaf.max(initial=-1) + 1)
        np.maximum.at(largest, leaf, high - base)
        total, limit = np.bincount(leaf, high), np.bincount(leaf, base) + changes * largest
        lows = np.bincount(leaf, low)[leaf]
        least = (lows * (1 - 1e-14) - low).clip(min=0)  # Rounding must not narrow a span.
        most = np.minimum(total[leaf] * (1 + 1e-14) - high, limit[leaf] * (1 + 1e-14) - base)
        return least[self.link], most[self.link], np.minimum(total, limit)


class Dominance:
    """Dead-end elimination for one case.

    Args:
        codes: a state or -1 for each node. `settle` fills in those that it can.
        factors: all factors but the leaves'.
        maximised: the nodes whose best states are wanted. The others are summed.

    Attributes:
        wanted: a mask of the maximised nodes.
        alive: a mask of the states that have not been ruled out.
        usual: the number of each node's usual state.
        gains: for each state, the most that the factors and the leaves that are off can gain by a
            change to it from the usual state.
    """

    def __init__(
        self,
        rest: Rest,
        codes: np.ndarray,
        factors: Sequence[LogFactor],
        maximised: Collection[int],
    ) -> None:
        self.links, self.entries, self.codes = rest.links, concrete(rest.entries), codes
        links, holds = rest.links, rest.leaves.holds
        self.wanted = np.zeros(len(codes), bool)
        self.wanted[list(maximised)] = True
        seen = np.flatnonzero(holds & (codes >= 0))
        ranks = links.rank[links.offsets[seen] + codes[seen]]
        self._on, self._ranks = seen[ranks > 0], ranks[ranks > 0]
        self._blank = np.flatnonzero(holds & self.wanted & (codes < 0))
        self._causes = np.zeros(len(codes), bool)
        self._causes[links.cause[links.of_nodes(np.r_[self._on, self._blank])]] = True
        lowest = Lowest(links, seen[ranks == 0], self.entries)
        given = codes[links.owner]
        self.alive = (given < 0) | (given == np.arange(links.states) - links.offsets[links.owner])
        self._choose_usual(factors, concrete(lowest.logs) + np.log(lowest.gate))

    def _choose_usual(self, factors: Sequence[LogFactor], logs: np.ndarray) -> None:
        """Set `usual` and `gains`. `logs` is what the leaves that are off give each state."""
        links, tables, scores = self.links, [], logs.copy()
        for scope, table in factors:
            for axis, node in enumerate(scope):
                if node < len(self.codes) - 1 and self.wanted[node]:
                    span = slice(links.offsets[node], links.offsets[node + 1])
                    tables.append(
                        (node, span, table.swapaxes(0, axis).reshape(table.shape[axis], -1))
                    )
                    scores[span] += np.logaddexp.reduce(tables[-1][2], axis=1)
        self.usual = np.lexsort((-scores, ~self.alive, links.owner))[links.offsets]
        self.gains = _difference(logs, logs[self.usual[links.owner]])
        for node, span, table in tables:
            gains = _difference(table, table[self.usual[node] - span.start]).max(axis=1)
            self.gains[span] = _total(self.gains[span], gains)

    def settle(self) -> None:
        """Drop states until none more can be, and fill in the nodes that have one left.

        A state's bound is the sum of `gains`, of what the leaves that are on can gain, and of what
        the best states of the blank leaves can. A change of several causes must also pay for
        itself, which limits how many change at once, and so how much the other causes can push.
        """
        links, on, blank = self.links, self._on, self._blank
        leaf_links = links.of_nodes(on)
        thresholds = links.thresholds(leaf_links, self._ranks.repeat(links.link_count[on]))
        less, equal = map(concrete, thresholds.chances(self.entries))
        on_pushes = _Pushes(links, on, push_of(less, equal))
        lines = links.lines(links.of_nodes(blank))
        lowest = self.entries[links.lowest[lines]]
        blank_pushes = _Pushes(links, blank, -np.log(lowest))
        levels, spread = links.sizes[links.node[links.link[lines]]], self._spread(lines)
        changeable = self.alive & (self.wanted & (self.codes < 0))[links.owner]
        changeable[self.usual] = False
        at_usual = on_pushes.usual(self.usual)[on_pushes.link]
        from_usual = lowest[blank_pushes.usual(self.usual)][blank_pushes.link]
        deficits = self._deficits(on_pushes, less + equal, blank_pushes)
        changes = len(self.codes)
        while True:
            least, most, _ = on_pushes.spans(self.alive, self.usual, changes)
            # A change gains most, for a leaf that is on, at one end of the other causes' span.
            chances = [np.log(equal - less * np.expm1(-push)) for push in (least, most)]
            by_on = np.maximum(*[_difference(x, x[at_usual], np.inf) for x in chances])
            by_on = np.bincount(on_pushes.states, by_on, links.states)
            # The gain of the leaves that are on is bounded by the sum of `by_on` over the changes,
            # and by their deficit. So any weighted mean of the two is a bound too.
            for share in 0.25, 0.5, 0.75:
                gains = _total(self.gains, share * by_on)
                budget = (1 - share) * deficits[0] + deficits[1]
                changes = min(changes, self._most_changes(gains, budget))
            changes = min(changes, self._most_changes(self.gains, sum(deficits)))
            least, most, pushes = blank_pushes.spans(self.alive, self.usual, changes)
            by_blank = _best_state_gain(lowest, from_usual, levels, np.exp(-most), np.exp(-least))
            by_blank = np.where(from_usual == 1, np.minimum(by_blank, spread), by_blank)
            gains = _total(
                self.gains, by_on, np.bincount(blank_pushes.states, by_blank, links.states)
            )
            if not (dropped := changeable & self.alive & (gains < 0)).any():
                break
            self.alive &= ~dropped
        single = self.wanted & (np.add.reduceat(self.alive, links.offsets) == 1)
        self.codes[single] = (self.usual - links.offsets)[single]
        # A blank leaf whose push is at most ln 2 is off with a probability of at least a half.
        sure = blank[pushes <= np.log(2)]
        self.codes[sure] = links.by_rank[links.offsets[sure]]

    def _spread(self, lines: np.ndarray) -> np.ndarray:
        """ln of the most by which each line can multiply the chance of its leaf's best state."""
        links = self.links
        owners = links.node[links.link[lines]]
        levels = links.sizes[owners]
        starts = starts_of(levels)
        codes = links.by_rank[links.states_of(owners)]
        chances = self.entries[links.start[lines].repeat(levels) + codes]
        ranks, at_most = ranges(0 * levels, levels), chances.copy()
        for rank in range(1, levels.max(initial=0)):
            places = starts[levels > rank] + rank
            at_most[places] += at_most[places - 1]
        return np.log(np.maximum.reduceat(at_most + ranks * chances, starts))

    def _deficits(
        self, on_pushes: _Pushes, at_most: np.ndarray, blank_pushes: _Pushes
    ) -> tuple[float, float]:
        """The most that the leaves that are on can gain over the usual states, and the blank ones.

        No probability is above 1, so each is a bound on -ln of those leaves' present probability.
        """
        if (self._causes & (self.codes < 0) & ~self.wanted)[:-1].any():  # A cause is summed.
            return np.inf, np.inf
        on, blank = (
            np.bincount(x.leaf, x.pushes[x.usual(self.usual)]) for x in (on_pushes, blank_pushes)
        )
        logs = np.log(at_most[on_pushes.usual(self.usual)]).sum() + np.log(-np.expm1(-on)).sum()
        return -logs, np.minimum(blank, np.log(self.links.sizes[self._blank])).sum()

    def _most_changes(self, gains: np.ndarray, deficit: float) -> int:
        """The most causes that can leave their usual states without a loss in all.

        Each brings its best entry of `gains`, and together they may gain `deficit` more.
        """
        gains = np.where(self.alive, gains, -np.inf)
        gains[self.usual] = -np.inf
        gains = np.maximum.reduceat(gains, self.links.offsets)
        budget = (deficit + gains[self.wanted & ~self._causes].clip(min=0).sum()) * (1 + 1e-12)
        return int((~(np.sort(gains[self._causes])[::-1].cumsum() + budget < 0)).sum())


def _difference(new: np.ndarray, old: np.ndarray, both_zero: float = -np.inf) -> np.ndarray:
    """ln of a ratio, from the logarithms. `both_zero` stands for 0 / 0."""
    return np.where((new == -np.inf) & (old == -np.inf), both_zero, new - old)


def _total(*gains: np.ndarray) -> np.ndarray:
    """A sum of gains. A state that some factor rules out stays so, whatever the others gain."""
    return np.where(np.min(gains, axis=0) == -np.inf, -np.inf, np.sum(gains, axis=0))


def _best_state_gain(
    new: np.ndarray, old: np.ndarray, levels: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """A bound on what a leaf's best state gains, as one cause's chance of leaving it lowest goes
    from `old` to `new`. The other causes leave it lowest with a chance from `low` to `high`.

    With a chance z of the lowest state, the best has at least z and (1 - z) / (levels - 1), and at
    most z or 1 - z. The ratio of those bounds is largest at an end, or where the lower one turns.
    """
    ratios = []
    for others in low, high, np.clip(1 / (levels * old), low, high):
        least = np.maximum(others * old, (1 - others * old) / np.maximum(levels - 1, 1))
        ratios.append(np.maximum(others * new, 1 - others * new) / least)
    return np.log(np.max(ratios, axis=0))
