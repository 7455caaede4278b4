"""The fill-in that the greedy search keeps up to date, against its definition."""

from itertools import combinations

import numpy as np
import pytest

from jaxshield.engine.plan.ordering import _FillIn


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_fill_in_follows_eliminations(seed, weighted):
    rng = np.random.default_rng(seed)
    sizes = dict(enumerate(rng.integers(2, 6, 20).tolist()))
    links = {pair for pair in combinations(sizes, 2) if rng.random() < 0.2}

    def around(v):
        return sorted({a + b - v for a, b in links if v in (a, b)})

    def fill(v):
        missing = set(combinations(around(v), 2)) - links
        return sum(sizes[a] * sizes[b] if weighted else 1 for a, b in missing)

    graph = _FillIn({v: set(around(v)) for v in sizes}, sizes, weighted)
    for gone in rng.permutation(20).tolist():
        before = {v: (fill(v), around(v)) for v in graph.neighbours if v != gone}
        links = {pair for pair in links if gone not in pair} | set(combinations(around(gone), 2))
        assert graph.eliminate(gone) == {v for v in before if before[v] != (fill(v), around(v))}
        assert all(graph.fill(v) == fill(v) for v in before if v % 3 or len(before) < 12)
