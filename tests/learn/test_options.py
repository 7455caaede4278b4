"""Options that many calls share are read alike by them all."""

import jax
import numpy as np
import pandas as pd
import pytest

import jaxshield as js

RNG = np.random.default_rng(0)
CAUSE = RNG.random(80) < 0.5
FRAME = pd.DataFrame({name: CAUSE ^ (RNG.random(80) < 0.1) for name in "YABC"})
MEASURED = FRAME.assign(M=RNG.normal(size=80))
NAIVE = js.learn.naive_bayes(FRAME, "Y")
CHAIN = js.DynamicNetwork([js.Node("A", [False, True])])


def fitted(**options):
    return js.fit(NAIVE, FRAME[["A", "B", "C"]], **options).network


CALLS = {
    "fit": lambda n: fitted(seed=n, restarts=n, max_iterations=n),
    "changes": lambda n: js.update(NAIVE, FRAME[:9]).changes(n),
    "uncertainty": lambda n: js.uncertainty(NAIVE, draws=n, seed=n).packed(),
    "calibration": lambda n: js.evaluate(NAIVE, FRAME, "Y").calibration(True, n),
    "read_cases": lambda n: js.learn.read_cases(MEASURED, bands={"M": n}).codes,
    "discretize": lambda n: js.learn.discretize(MEASURED, n)["M"].edges,
    "discretize one": lambda n: js.learn.discretize(MEASURED, {"M": n})["M"].edges,
    "search": lambda n: js.learn.search(FRAME, seed=n, effort=n, max_parents=n),
    "arc_strength": lambda n: js.learn.arc_strength(FRAME, n, seed=n).strongest(n),
    "dependence": lambda n: js.learn.dependence(FRAME).strongest(n),
    "select_nodes": lambda n: js.learn.select_nodes(FRAME, "Y", seed=n).network,
    "add_hidden": lambda n: (
        js.learn.add_hidden(NAIVE, FRAME, children=["A", "B"], states=n, seed=n).network
    ),
    "compare": lambda n: js.learn.compare(FRAME, "Y", models="prior", folds=n, seed=n)["prior"][:3],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_count_may_be_a_whole_float_but_not_negative(call):
    np.testing.assert_equal(jax.tree.leaves(call(2.0)), jax.tree.leaves(call(2)))
    with pytest.raises(js.OptionError, match="whole number"):
        call(-1)


@pytest.mark.parametrize("tied", [5, [1, 2], "AB", ["A", "B"]])
def test_tied_must_hold_lists(tied):
    for call, net in (js.fit, NAIVE), (js.update, NAIVE), (js.fit, CHAIN):
        with pytest.raises(js.OptionError, match="lists of names"):
            call(net, FRAME[list(net.names)], tied=tied)


def test_tied_may_be_any_iterable_of_iterables():
    for tied in np.array([["A", "B"]]), iter([iter("AB")]):
        net = js.fit(NAIVE, FRAME, tied=tied).network
        assert np.array_equal(net["A"].table, net["B"].table)


def test_the_rows_of_a_pair_keep_fractions_of_weight():
    assert js.learn.dependence(FRAME[:5], weights=np.full(5, 0.5)).rows[0, 1] == 2.5
