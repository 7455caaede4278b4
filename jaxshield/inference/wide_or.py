"""The most probable state where a noisy-or has too many unobserved parents for one table.

This applies if, with the node and its helpers taken out, no path joins two of its parents. Each
state of a parent then has two numbers, which add up over the parents:

- its *score*, ln of the best mass of the parent's part of the graph, and
- its *push*, -ln of the probability that it fails to switch the node on.

The node is on with probability 1 - exp(-total push), so the best choice is a knapsack problem.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.types import Factor, Result, Rows
from jaxshield.errors import TooLarge
from jaxshield.inference.diagnosis.covering import log_on
from jaxshield.inference.diagnosis.dominance import CERTAIN
from jaxshield.inference.sampling.forward import NoisyStep
from jaxshield.lowering.graphs import Model
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.structure import reach
from jaxshield.reductions import log_of
from jaxshield.shielding.groups.base import Base

Maximise = Callable[[FactorGraph, Rows, Collection[int]], Result]
"""Takes a graph, rows, and the variables that have one state in each row."""

_WIDE = 16
"""A noisy-or with more unobserved parents than this is wide."""
_MOST_CANDIDATES = 1 << 18
"""The most partial choices that the search keeps before it refuses."""
_ROUNDING = 1e-13
"""A gain in log probability up to this counts as none."""


def wide_ors(model: Model, known: Collection[int]) -> list[int]:
    """The two-state noisy nodes with many parents that are not among the `known`."""
    if not isinstance(model, Network):
        return []
    return [
        node
        for node, parents in enumerate(model.structure.parents)
        if len(parents) > _WIDE
        and isinstance(model.tables[node], NoisyMax)
        and model.variables.sizes[node] == 2
        and len(set(parents).difference(known)) > _WIDE
    ]


class WideOr:
    """One wide noisy-or of a network.

    Attributes:
        graph: the network's lowered graph, with uniform tables for the node and its helpers.
        off: the node's lowest state.
        leak, pushes: the push of the leak, and of each state of each parent.
        grouped: whether the node is in a constrained group, which rules this method out.
    """

    def __init__(self, net: Network, graph: FactorGraph, node: int) -> None:
        base, step = Base(net), NoisyStep(net, node)
        self.node, self.parents, self.grouped = node, step.parents, bool(base.fellows(node))
        self.off = step.ranks.index(0)
        self.leak, self.pushes = -step.leak[0, 0], [-link[:, 0] for link in step.links]
        self.helpers, factors = set(base.helpers_of(node)), list(graph.factors)
        for variable in (node, *self.helpers):
            factors[variable] = Factor((variable,), np.full(2, 0.5), True)
        self.graph = FactorGraph(
            graph.sizes,
            factors,
            graph.fixed,
            observable=graph.observable,
            log_scale=graph.log_scale + np.log(2),
        )

    def separates(self, row: Rows, settled: Collection[int]) -> bool:
        """Whether no path joins two parents, save through the node or the `settled` variables."""
        cut = {self.node, *settled}
        neighbours: list[list[int]] = [[] for _ in self.graph.sizes]
        for whole in (*self.graph.structure.scopes, *row.soft_scopes):
            scope = [variable for variable in whole if variable not in cut]
            for variable in scope:
                neighbours[variable] += scope
        free = set(self.parents) - cut
        return not self.grouped and all(len(reach([p], neighbours) & free) == 1 for p in free)

    def best(
        self, row: Rows, settled: Collection[int], maximise: Maximise, places: Mapping[int, int]
    ) -> Result:
        """The log mass and the best states for one row.

        Args:
            settled: the variables that the row leaves one possible state.
            places: each variable's place among the values that `maximise` returns.
        """
        cells = dict(zip(row.columns, row.codes[0].tolist(), strict=True))
        others = {v: code for v, code in cells.items() if code >= 0}
        shown, columns = self.graph.fixed | others, (self.node, *self.parents)
        for variable in columns:
            others.pop(variable, None)

        def run(codes: np.ndarray) -> Result:
            rest = np.tile(np.array([*others.values()], np.int32), (len(codes), 1))
            rows = row.take(np.zeros(len(codes), int))
            rows = rows._replace(columns=(*columns, *others), codes=np.hstack([codes, rest]))
            return maximise(self.graph, rows, {*settled, self.node})

        given, found = np.array([shown.get(v, -1) for v in columns], np.int32), []
        for state in range(2) if given[0] < 0 else given[:1]:
            codes = np.array([state, *given[1:]], np.int32)
            result = run(codes[None])
            if result.log_mass[0] > -np.inf:
                seen = codes >= 0
                codes[~seen] = [result.values[places[v], 0] for v in np.compress(~seen, columns)]
                log_chance = self._choose(codes, ~seen[1:], run)
                result = run(codes[None])
                result = result._replace(log_mass=result.log_mass + log_chance)
            found.append(result)
        return max(found, key=lambda result: result.log_mass[0])

    def _choose(self, codes: np.ndarray, free: np.ndarray, run: Callable[..., Result]) -> float:
        """Move the `free` parents to their best states. Returns ln P(the node's state | parents).

        Args:
            codes: the state of the node and then of each parent. It is changed in place.
            run: maximises over all other variables, for rows of such codes.
        """
        scores = [log_of(np.eye(len(p))[c]) for p, c in zip(self.pushes, codes[1:], strict=True)]
        # A state's score is the change in the best log mass when its parent alone moves to it.
        moves = [(i, s) for i in np.flatnonzero(free) for s in np.flatnonzero(scores[i])]
        trials = np.tile(codes, (len(moves) + 1, 1))
        for trial, (parent, state) in zip(trials, moves, strict=False):
            trial[parent + 1] = state
        logs = run(trials).log_mass
        for (parent, state), log in zip(moves, logs, strict=False):
            scores[parent][state] = log - logs[-1]
        off = codes[0] == self.off
        if off:
            codes[1:] = [(s - p).argmax() for s, p in zip(scores, self.pushes, strict=True)]
        else:
            capped = [pushes.clip(max=CERTAIN) for pushes in self.pushes]
            codes[1:] = switch_on(scores, capped, min(self.leak, CERTAIN))
        push = self.leak + sum(p[code] for p, code in zip(self.pushes, codes[1:], strict=True))
        return -push if off else float(log_on(push))


def switch_on(scores: Sequence[np.ndarray], pushes: Sequence[np.ndarray], leak: float) -> list[int]:
    """The state of each parent that maximises sum(scores) + ln(1 - exp(-leak - sum(pushes))).

    The search starts from each parent's best score, and takes the parents in order of their *rate*,
    the push that they can gain for each unit of score lost. A partial choice is kept unless another
    has more of both (Nemhauser and Ullmann, 1969), or it could not win even if all further push
    came at the present rate.
    """
    states = [int(np.lexsort(pair)[-1]) for pair in zip(pushes, scores, strict=True)]
    losses = [row[state] - row for row, state in zip(scores, states, strict=True)]
    gains = [row - row[state] for row, state in zip(pushes, states, strict=True)]
    rates = [
        np.divide(gain, loss, out=np.zeros(len(gain)), where=gain > 0).max()
        for gain, loss in zip(gains, losses, strict=True)
    ]
    lost = np.zeros(1)
    push = np.array([leak + sum(row[state] for row, state in zip(pushes, states, strict=True))])
    # Each partial choice is a linked list: (parent, state, the choice before).
    paths, best, winner = np.array([None]), float(log_on(push[0])), None
    for parent in np.argsort(rates)[::-1]:
        if not rates[parent] > 0:
            break
        kept = _promising(lost, push, rates[parent], best)
        if not len(kept):
            break
        if len(kept) > _MOST_CANDIDATES:
            raise TooLarge(
                "The parents of a wide noisy-or have too many joint states that are nearly the "
                "best. Observe some of them, or use marginals or sample."
            )
        lost, push, order = _extend(lost[kept], push[kept], losses[parent], gains[parent])
        origins, chosen = np.divmod(order, len(losses[parent]))
        paths = paths[kept[origins]]
        for moved in np.flatnonzero(chosen != states[parent]):
            paths[moved] = parent, int(chosen[moved]), paths[moved]
        if (values := log_on(push) - lost).max() > best:
            best, winner = values.max(), paths[values.argmax()]
    while winner is not None:
        parent, state, winner = winner
        states[parent] = state
    return states


def _promising(lost: np.ndarray, push: np.ndarray, rate: float, best: float) -> np.ndarray:
    """The partial choices that could beat `best` if all further push came at this rate."""
    enough = np.log1p(rate)  # The push at which `log_on` rises by just 1 / rate.
    bound = log_on(enough) - lost - (enough - push) / rate
    return np.flatnonzero((push < enough) & (bound > best + _ROUNDING))


def _extend(
    lost: np.ndarray, push: np.ndarray, losses: np.ndarray, gains: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each partial choice with each state of one more parent, but for the dominated pairs.

    Returns their lost score, their push, and their numbers, choice * states + state.
    """
    lost, push = np.add.outer(lost, losses).ravel(), np.add.outer(push, gains).ravel()
    order = np.lexsort((-push, lost))
    order = order[np.diff(np.maximum.accumulate(push[order]), prepend=-1) > 0]
    return lost[order], push[order], order
