import pickle

import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.loopy.core import loop_core
from tests import oracle
from tests.inference.test_loopy import binary, course, diamond, polytree


def cutset(*arguments, **options):
    return js.marginals(*arguments, method="cutset", **options)


def has_loops(net, without):
    """A graph is a forest if it has as many edges as nodes, less one for each component."""
    families = [{node.name, *node.parents} - set(without) for node in net.nodes]
    parts = [{name} for name in net.names]
    for family in families:
        touched = [part for part in parts if part & family]
        if len(touched) < len(family):
            return True
        parts = [part for part in parts if not part & family] + [set().union(*touched)]
    return False


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_enumeration_row_by_row(seed):
    net = oracle.random_network(seed, nodes=8, zeros=0.2 * (seed % 2))
    rows = oracle.random_rows(seed, net, 6, observed=0.3)
    found = cutset(net, rows, impossible="nan")
    assert found.exact
    for number, row in enumerate(rows):
        np.testing.assert_allclose(
            found.log_evidence[number], oracle.posterior(net, row)[1], atol=1e-12
        )
        for name, expected in oracle.marginals(net, row).items():
            np.testing.assert_allclose(found[name][number], expected, atol=1e-12)


@pytest.mark.parametrize("seed", range(10))
def test_the_cutset_breaks_every_loop_and_has_no_node_to_spare(seed):
    net = oracle.random_network(seed, nodes=14)
    cut = set(cutset(net).cutset)
    assert not has_loops(net, cut)
    assert all(has_loops(net, cut - {name}) for name in cut)
    assert bool(loop_core([{i, *p} for i, p in enumerate(net.structure.parents)])[0]) == bool(cut)


def test_evidence_breaks_a_loop_unless_it_is_on_the_common_child():
    found = cutset(diamond())
    assert found["D", 1] == pytest.approx(0.333) and len(found.cutset) == 1
    assert pickle.loads(pickle.dumps(found)).cutset == found.cutset
    assert cutset(diamond(), {"B": 1}).cutset == cutset(polytree(0)).cutset == ()
    assert set(cutset(diamond(), {"D": 1}).cutset) < {"A", "B", "C"}


@pytest.mark.parametrize("net", [course(), diamond().replace(findings={"D": 1})])
def test_constraints_findings_and_likelihoods(net):
    evidence = {name: js.Likelihood([0.2, 0.7]) for name in net.names[:2]}
    found = cutset(net, evidence)
    for name, expected in oracle.marginals(net, evidence).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-12)


def test_too_many_instantiations_are_refused():
    nodes = [binary("0", [], 0.5), binary("1", [], 0.5)]
    nodes += [
        binary(f"{i}", [f"{i - 2}", f"{i - 1}"], [[0.1, 0.4], [0.6, 0.8]]) for i in range(2, 200)
    ]
    with pytest.raises(js.TooLarge, match='method="exact"'):
        cutset(js.Network(nodes))
