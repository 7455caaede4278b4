"""Fitting through constraints on more nodes than can be enumerated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxshield as js
from tests.learn.fitting.models import YN

WIDTH = 30
EFFECTS = [f"T{i}" for i in range(WIDTH)]


def wide(on, off, low=1, high=None):
    table = [[on, 1 - on], [off, 1 - off]]
    nodes = [js.Node(f"I{i}", YN, table=[0.3, 0.7]) for i in range(WIDTH)]
    nodes += [js.Node(name, YN, [f"I{i}"], table) for i, name in enumerate(EFFECTS)]
    return js.Network(nodes, [js.count_between(EFFECTS, "yes", low, high)])


def by_rejection(rows, low, high, on=0.08, off=0.01):
    """Draw the causes once, and the effects until they keep the constraint."""
    rng = np.random.default_rng(0)
    causes, effects = rng.random((rows, WIDTH)) < 0.3, np.zeros((rows, WIDTH), bool)
    while (bad := (effects.sum(axis=1) < low) | (effects.sum(axis=1) > high)).any():
        effects[bad] = rng.random((bad.sum(), WIDTH)) < np.where(causes[bad], on, off)
    return 1 - np.hstack([causes, effects]).astype(int)


# With blanks, each row needs a shield of its own in every iteration, so that case has fewer rows.
@pytest.mark.parametrize(
    ("low", "high", "blanks", "rows"), [(1, WIDTH, 0, 2000), (1, WIDTH, 0.1, 400), (2, 4, 0, 2000)]
)
def test_a_tied_table_is_recovered_where_counting_is_biased(low, high, blanks, rows):
    net, codes = wide(0.2, 0.1, low, high), by_rejection(rows, low, high)
    blanked = np.where(np.random.default_rng(1).random(codes.shape) < blanks, -1, codes)
    result = js.fit(net, js.Cases(net.names, blanked), tied=[EFFECTS])
    assert result.converged
    assert_allclose(result.network["T7"].table[:, 0], [0.08, 0.01], rtol=0.15)
    assert result.history[-1] == pytest.approx(result.log_likelihood)
    counted = js.fit(net.replace(constraints=[]), js.Cases(net.names, codes), tied=[EFFECTS])
    assert counted.network["T7"].table[0, 0] > 0.12


def test_a_wide_shield_that_is_only_partly_observed():
    net, codes = wide(0.08, 0.01, 2, 4), by_rejection(20, 2, 4)
    codes[::2, 0] = -1
    cases = js.Cases(net.names, codes)
    result = js.fit(net, cases, tied=[EFFECTS], frozen=net.names[:WIDTH])
    start = js.log_evidence(net, cases).sum()
    assert result.history[0] == pytest.approx(start)
    assert result.converged and result.log_likelihood > start


def test_em_below_a_frozen_group_whose_shield_comes_with_the_rows():
    net = wide(0.08, 0.01, 2, 4)
    net = net.replace(nodes=[*net.nodes, js.Node("X", YN, ["T0"])])
    codes = np.column_stack([by_rejection(100, 2, 4), np.arange(100) % 3 - 1])
    cases = js.Cases(net.names, codes)
    result = js.fit(net, cases, frozen=EFFECTS)
    assert result.method == "em"
    assert result.log_likelihood == pytest.approx(js.log_evidence(result.network, cases).sum())


def test_calibrating_a_wide_constraint():
    result = js.calibrate(wide(0.08, 0.01), {"T0": {"yes": 0.25}})
    assert result.converged
    assert js.marginals(result.network)["T0", "yes"] == pytest.approx(0.25, abs=1e-8)
