"""Parent states under which a constraint cannot hold."""

import numpy as np
import pytest

import jaxshield as js
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.methods import METHODS
from tests.shielding.models import assert_agrees, between, binary, effects, rare, star


def table_5_1(k=0.4, **options):
    nodes = [binary("J", [], 0.7), binary("K", [], k)]
    nodes += [binary("L", ["J"], [0.59, 0]), binary("M", ["K"], [0, 0.33])]
    return js.Network(nodes, [js.at_least_one(["L", "M"], "yes")], **options)


def test_table_5_1_has_its_normaliser():
    f = np.exp(Base(table_5_1()).problems[0].log_f)
    np.testing.assert_allclose(f, [[0.59, 0.7253], [0, 0.33]])


@pytest.mark.parametrize("method", METHODS)
def test_table_5_1_is_refused_with_the_parent_state(method):
    with pytest.raises(js.ShieldError, match=r'J=no, K=yes.*unsatisfiable="exclude"'):
        js.shield(table_5_1(), method)


def test_a_query_is_refused_even_if_it_leaves_the_group_out():
    with pytest.raises(js.ShieldError, match="J=no, K=yes"):
        js.marginals(table_5_1(), nodes="J")


@pytest.mark.parametrize("method", ["auto", "hidden-state", "clique", "chain"])
def test_exclusion_reports_the_mass_removed(method):
    net = table_5_1(unsatisfiable="exclude")
    result = js.shield(net, method)
    assert result.excluded == js.side_effects(net).excluded == pytest.approx(0.3 * 0.4)
    assert "0.12" in repr(result)
    assert_agrees(result.network, net, {"J": "no"})
    assert js.marginals(net, nodes="J")["J", "yes"] == pytest.approx(0.7 / 0.88)


def test_a_zero_that_cannot_occur_is_harmless():
    for net in table_5_1(k=0.0), table_5_1(findings={"K": "no"}):
        assert_agrees(net, net, {"L": "no"})
    net = table_5_1()
    net = net.replace(constraints=[*net.constraints, js.all_equal(["J", "K"])])
    assert_agrees(net, net)


def test_a_finding_below_the_group_does_not_hide_a_zero():
    with pytest.raises(js.ShieldError):
        js.marginals(table_5_1(findings={"L": "yes"}))


def test_a_zero_of_any_probability_is_found():
    n = 400  # All parents are "no" with probability 1e-400.
    net = star([0.9] * n, [[0.01, 0]] * n, js.at_least_one)
    with pytest.raises(js.ShieldError, match="S0=no, S1=no"):
        js.marginals(net, nodes="S0")


def test_forced_nodes_of_a_wide_count_are_found():
    priors, chances = rare(50)
    chances[[3, 20, 41], 0] = 1
    with pytest.raises(js.ShieldError, match="S3=yes, S20=yes, S41=yes"):
        js.marginals(star(priors, chances, between(1, 2)), nodes="S0")
    net = star(priors, chances, between(1, 2), unsatisfiable="exclude")
    assert js.log_partition(net) == pytest.approx(np.log1p(-priors[[3, 20, 41]].prod()))


def test_rules_that_contradict_each_other():
    net = star(*rare(3), between(2, 3))
    net = net.replace(constraints=[*net.constraints, js.at_most_one(effects(3), "yes")])
    with pytest.raises(js.ShieldError, match="under any state"):
        js.marginals(net)
    for call in js.marginals, js.shield:
        with pytest.raises(js.ImpossibleEvidence, match="out every state"):
            call(net.replace(unsatisfiable="exclude"))


def test_pigs_is_refused_and_works_with_exclusion(data_dir):
    plain = js.load(data_dir / "networks/pigs.bif.gz")
    having_children = {parent for node in plain.nodes for parent in node.parents}
    litter = [name for name in plain.names if name not in having_children][:3]
    carrier = plain[litter[0]].states[0]
    net = plain.replace(constraints=[js.at_least_one(litter, carrier)])
    parents = sorted({parent for name in litter for parent in plain[name].parents})
    with pytest.raises(js.ShieldError, match=f"{parents[0]}=.*exclude"):
        js.marginals(net)
    prior = js.joint(plain, parents + litter).values
    met = prior.copy()
    met[..., 1:, 1:, 1:] = 0
    expected = prior.sum(axis=(-3, -2, -1)) * met.any(axis=(-3, -2, -1))
    net = net.replace(unsatisfiable="exclude")
    np.testing.assert_allclose(js.joint(net, parents).values, expected / expected.sum(), atol=1e-12)
    assert js.shield(net).excluded == pytest.approx(1 - expected.sum())


@pytest.mark.parametrize("start", [0.0, 0.5])
def test_a_zero_is_judged_by_distant_ancestors_too(start):
    line = [binary(f"N{i}", [f"N{i - 1}"], [1.0, 0.0]) for i in range(1, 80)]
    nodes = [binary("N0", [], start), *line, binary("E", ["N79"], [0.0, 0.5])]
    net = js.Network(nodes, [js.at_least_one(["E"], "yes")])
    if start:
        with pytest.raises(js.ShieldError, match="N79=yes"):
            js.marginals(net)
    else:
        assert js.marginals(net)["E", "yes"] == 1


def test_an_earlier_constraint_can_make_a_zero_harmless():
    net = table_5_1()
    net = net.replace(constraints=[*net.constraints, js.at_least_one(["J"], "yes")])
    assert_agrees(net, net)
    assert not js.shield(net.replace(unsatisfiable="exclude"), "clique").network.findings
