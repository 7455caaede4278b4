"""The posteriors of the noisy leaves that a case leaves blank.

The case's graph gets one more chain, the *probe*, over the causes of those leaves. Each pair of a
leaf and a rank r above its lowest is then a row for the engine, which brings that leaf's links as
the probe's tables. The marginal of the probe's last variable is P(rank < r) and P(rank = r).
"""

from collections.abc import Iterator

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.types import RowFactors, Rows, Task
from jaxshield.errors import Intractable
from jaxshield.lowering.noisy.case import CaseGraph
from jaxshield.lowering.noisy.links import chain_tables, combined_chances, sum_by
from jaxshield.segments import ranges, starts_of
from jaxshield.tracing import Array, namespace

_PLANNING = 3e7
"""The multiply-adds that take as long as making and planning a case's graph."""
_LINES_AT_ONCE = 1 << 19
"""About the most lines of links in one batch of rows, which bounds its memory."""


class BlankLeaves:
    """Plans the posteriors of some blank leaves. Raises `Intractable` if they are too much work.

    All leaves share one probe if that is cheap. Otherwise each gets a graph of its own.
    """

    def __init__(self, case: CaseGraph, nodes: np.ndarray, options: Options) -> None:
        self.case, self.nodes, self.links = case, nodes, case.rest.links
        try:
            shared = self._probe(nodes)
        except Intractable:
            shared = None
        # One chain over the causes of all may tie together what no single leaf does.
        costly = shared is None or shared.cost > _PLANNING + 8 * case.cost
        self._shared = None if costly else shared
        each = 4 * case.cost if self._shared is None else self._shared.cost
        if (work := each * (self.links.sizes[nodes] - 1).sum()) > options.work_limit:
            raise Intractable(
                f"The posteriors of {len(nodes)} unobserved noisy nodes need {work:.3g} "
                f"multiply-adds a case, and the limit is {options.work_limit:.3g}.",
                ["work_limit"],
            )

    def _probe(self, nodes: np.ndarray) -> CaseGraph:
        return CaseGraph(self.case.rest, self.case.codes, self.case.soft, (), nodes)

    def _batches(self) -> Iterator[tuple[CaseGraph, np.ndarray]]:
        """The leaves in batches, each with the graph whose probe covers its causes."""
        if self._shared is None:
            return ((self._probe(nodes), nodes) for nodes in self.nodes[:, None])
        lines = sum(self._shared.part.sizes) + 2 * self.links.link_count[self.nodes]
        batch = (lines * self.links.sizes[self.nodes]).cumsum() // _LINES_AT_ONCE
        parts = np.split(self.nodes, np.flatnonzero(np.diff(batch)) + 1)
        return ((self._shared, nodes) for nodes in parts)

    def posteriors(self, row: Rows, options: Options) -> Array:
        """The leaves' distributions end to end."""
        found = [_posteriors(case, nodes, row, options) for case, nodes in self._batches()]
        return namespace(*found).concatenate(found)


def _posteriors(case: CaseGraph, nodes: np.ndarray, row: Rows, options: Options) -> Array:
    """The distributions of one batch of leaves, end to end."""
    links = case.rest.links
    levels = links.sizes[nodes] - 1
    owners, ranks = np.arange(len(nodes)).repeat(levels), ranges(np.ones_like(levels), levels)
    tables, (last, _) = _tables(case, nodes[owners], ranks), case.probe[-1]
    less, equal = case.solve(row, Task("marginals", (last[-1:],)), options, tables).values[:2]
    starts = starts_of(levels + 1)
    codes = links.by_rank[links.offsets[nodes[owners]] + np.array([ranks - 1, ranks])]
    weights = namespace(less).concatenate([less * (ranks == 1), equal])
    return sum_by((starts[owners] + codes).ravel(), weights, len(owners) + len(nodes))


def _tables(case: CaseGraph, nodes: np.ndarray, ranks: np.ndarray) -> Rows:
    """The probe's factors, with a row for each pair of a leaf in `nodes` and a rank in `ranks`."""
    links, count = case.rest.links, len(nodes)
    leaf_links, row_of = links.of_nodes(nodes), np.arange(count).repeat(links.link_count[nodes])
    thresholds, heights = (
        links.thresholds(leaf_links, ranks[row_of]),
        links.sizes[links.cause[leaf_links]],
    )
    less, equal = thresholds.chances(case.rest.entries)
    states, link_of = links.state[thresholds.lines], np.arange(len(leaf_links)).repeat(heights)
    xp, isolated = (
        namespace(less, case.isolated.posterior),
        case.isolated.marks[links.cause[leaf_links]],
    )

    # Isolated causes are independent given the case, so together they act as one leak.
    weights = case.isolated.posterior[states]
    below, at = (sum_by(link_of, weights * x, len(leaf_links))[isolated] for x in (less, equal))
    leak = chain_tables(*combined_chances(below, at, row_of[isolated], count), case.probe_states)[
        :, 0
    ]
    soft = [RowFactors.of(case.probe[0][0], leak)]

    # A cause that is not one of the leaf's leaves it lower, for certain.
    tables = chain_tables(xp.append(less, 1.0), xp.append(equal, 0.0), case.probe_states)
    causes = np.array([cause for _, cause in case.probe[1:]], int)
    for size in np.unique(links.sizes[causes]):
        chosen = np.flatnonzero(links.sizes[causes] == size)
        column = np.full(links.states, -1)
        column[links.states_of(causes[chosen])] = np.arange(size * len(chosen))
        lines = np.flatnonzero(column[states] >= 0)
        places = np.full((count, size * len(chosen)), len(states))
        places[row_of[link_of[lines]], column[states[lines]]] = lines
        scopes = tuple([case.probe[1 + place][0] for place in chosen])
        soft.append(RowFactors(scopes, tables[places.reshape(count, -1, size)]))
    return Rows((), np.zeros((count, 0), np.int32), tuple(soft))
