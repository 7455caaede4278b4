"""Properties of the small graph and number routines under the learners."""

from itertools import combinations

import networkx as nx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxshield.learn.structure.reading.measurements import cut
from jaxshield.learn.structure.revising.loops import links_in_loops

NAMES = "ABCDEFG"


@given(st.sets(st.sampled_from(list(combinations(NAMES, 2))), max_size=10))
def test_the_links_in_loops_are_those_that_are_no_bridges(links):
    parents = {name: sorted(a for a, b in links if b == name) for name in NAMES}
    bridges = {tuple(sorted(pair)) for pair in nx.bridges(nx.Graph(list(links)))}
    assert set(links_in_loops(parents)) == links - bridges


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=40), st.integers(1, 6))
def test_equal_shares_give_as_many_bands_as_asked_and_none_is_empty(numbers, bins):
    numbers = np.array(numbers)
    bands = cut(numbers, None, bins)
    assert len(bands) == min(bins, len(np.unique(numbers))) == len(np.unique(bands.codes(numbers)))
