"""The tables that stand for noisy nodes, counts and shields keep to the limit on memory."""

import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.runtime import machine
from tests.shielding import models

LIMIT = 2e7


def graded(states):
    link = np.random.default_rng(0).dirichlet(np.ones(states), 2)
    causes = [models.binary(name, [], 0.5) for name in "AB"]
    return js.Network([*causes, js.Node("E0", range(states), ["A", "B"], js.noisy_max([link] * 2))])


def counted():
    nodes = [models.binary(name, [], 0.5) for name in models.effects(600)]
    return js.Network(nodes, [models.between(300, 300)(models.effects(600), "yes")])


def compared():
    nodes = [js.Node(name, range(1500), table=np.full(1500, 1 / 1500)) for name in ("E0", "E1")]
    return js.Network(nodes, [js.all_equal(["E0", "E1"])])


NETS = {
    "noisy-max": lambda: graded(100),
    "very wide noisy-max": lambda: graded(2000),
    "counter": counted,
    "comparison": compared,
    "anti-factor": lambda: models.star(*models.rare(21), models.between(2, 3)),
    "anti-factor near the limit": lambda: models.star(*models.rare(18), models.between(2, 3)),
    "counter of parents": lambda: models.star(
        [0.5] * 400, [[0.1, 0.2]] * 400, models.between(2, 3)
    ),
}


def peak(work):
    tracemalloc.start()
    try:
        with suppress(js.TooLarge):
            work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_a_query_keeps_its_limit(make):
    net = make()
    assert peak(lambda: js.marginals(net, nodes=["E0"], memory_limit=LIMIT)) < LIMIT


@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_exports_keep_the_default_limit(make, monkeypatch, tmp_path):
    monkeypatch.setattr(machine.Machine, "memory", LIMIT)
    net = make()
    if net.constraints:
        assert peak(lambda: js.condition(net)) < LIMIT
        for method in "auto", "chain":
            assert peak(lambda: js.shield(net, method).network) < LIMIT  # noqa: B023
    else:
        assert peak(lambda: js.save(net, tmp_path / "a.bif")) < LIMIT


def test_a_refusal_does_not_outlast_its_call():
    net = models.star([0.5] * 200, [[0.1, 0.2]] * 200, models.between(2, 3))
    with pytest.raises(js.TooLarge, match="memory_limit"):
        js.marginals(net, nodes=["E0"], memory_limit=1e6)
    assert js.marginals(net, nodes=["S0", "E0"])["S0", "yes"] == pytest.approx(0.5)
