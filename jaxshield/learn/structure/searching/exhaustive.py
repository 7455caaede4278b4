"""The best of all graphs on a few columns, by dynamic programming over their subsets."""

import math

from jaxshield.learn.structure.searching.families import AllowedFamilies
from jaxshield.learn.structure.searching.scores import members

MOST_COLUMNS = 10  # The most columns for which this is used. The work doubles with each.


def best_graph(families: AllowedFamilies) -> list[int]:
    """A graph with the highest score that the knowledge allows (Silander and Myllymäki, 2006)."""
    subsets, none = range(1 << families.count), (-math.inf, 0)
    # For each node and set, (score, -parents) of its best parents within the set. The sign makes
    # the lowest set win a tie.
    within = []
    for node in range(families.count):
        best = [none] * len(subsets)
        for parents in subsets:
            if not parents >> node & 1:
                own = [best[parents ^ 1 << other] for other in members(parents)]
                if families.permits(node, parents):
                    own.append((families.scores.family(node, parents), -parents))
                best[parents] = max(own, default=none)
        within.append(best)
    # For each set, the score of its best graph, and a node without children in that graph.
    totals = [(0.0, 0)]
    for nodes in subsets[1:]:
        rests = [(last, nodes ^ 1 << last) for last in members(nodes)]
        totals.append(max((totals[rest][0] + within[last][rest][0], last) for last, rest in rests))
    graph, nodes = [0] * families.count, subsets[-1]
    while nodes:
        nodes ^= 1 << (last := totals[nodes][1])
        graph[last] = -within[last][nodes][1]
    return graph
