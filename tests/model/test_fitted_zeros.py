"""The marks of fitted zeros follow their entries when a node is rearranged."""

import itertools

import numpy as np
import pytest

import jaxshield as js

YN, GRADES = ["yes", "no"], ["none", "mild", "severe"]
WRITTEN = {"A": "no", "B": "yes", "Pain": "severe"}


def cases():
    return [dict(zip(WRITTEN, x, strict=True)) for x in itertools.product(YN, YN, GRADES)]


def rearrangements(net):
    a, b, pain = net.nodes
    yield js.Network([a, b, pain.replace(title="Aches")])
    yield js.Network([a, b, pain.replace(table=pain.table)])
    yield js.Network([a, b, pain.replace(parents=["B", "A"])])
    yield js.Network([a, b, pain.replace(states=["severe", "none", "mild"])])
    yield net.replace(nodes=[a.replace(states=YN[::-1]), b, pain])
    turned = pain.replace(parents=["B", "A"], states=GRADES[::-1])
    yield net.replace(nodes=[turned, a, b.replace(states=YN[::-1])])


def possible(net):
    """The cases that a refit to all those which the user has not ruled out can give."""
    allowed = [case for case in cases() if case != WRITTEN]
    refit = js.fit(net, allowed, pseudocount=1, max_iterations=2).network
    return [case for case in cases() if js.log_evidence(refit, case) > -np.inf]


@pytest.mark.parametrize("noisy", [False, True])
def test_only_the_written_zero_stays(noisy):
    table = np.full((2, 2, 3), 1 / 3)
    table[1, 0] = 0.5, 0.5, 0
    if noisy:
        table = js.noisy_max([table[:, 0], table[1]], [0.5, 0.5, 0])
    nodes = [js.Node("A", YN), js.Node("B", YN), js.Node("Pain", GRADES, ["A", "B"], table)]
    fitted = js.fit(js.Network(nodes), [c for c in cases() if c["Pain"] == "none"]).network
    assert js.log_evidence(fitted, {"Pain": "mild"}) == -np.inf
    for net in rearrangements(fitted):
        assert possible(net) == [case for case in cases() if case != WRITTEN]
