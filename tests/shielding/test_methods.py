"""Exported networks: `shield`, `condition`, `as_constraint` and `side_effects`."""

import pickle

import jax
import numpy as np
import pytest

import jaxshield as js
from benchmarks.counting import different
from jaxshield.engine.solve import solve
from jaxshield.lowering import parts
from jaxshield.shielding.exact.hidden_state import closed_form
from jaxshield.shielding.groups.base import Base
from tests import oracle
from tests.shielding.models import (
    assert_agrees,
    between,
    binary,
    count_distribution,
    effects,
    instructors,
    random_constrained,
    rare,
    star,
)

EXACT = ["auto", "anti-factor", "clique", "chain"]


@pytest.mark.parametrize("seed", range(30))
def test_exact_methods_agree_with_enumeration(seed):
    net = random_constrained(seed)
    closed = all(closed_form(problem) for problem in Base(net).problems)
    evidence = oracle.random_rows(seed, net, 1, 0.25)[0]
    for method in EXACT + ["hidden-state"] * closed:
        result = js.shield(net, method)
        assert not result.network.constraints and result.certified and result.error < 1e-11
        assert result.network.names[: len(net)] == net.names
        assert result.network.helpers == set(result.network.names[len(net) :])
        assert js.log_partition(result.network) == pytest.approx(result.log_findings, abs=1e-9)
        assert_agrees(result.network, net)
        assert_agrees(result.network, net, evidence)
    assert_agrees(js.condition(net), net, evidence, shielded=False)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pyAgrum's own.
@pytest.mark.parametrize("method", [*EXACT, "hidden-state"])
def test_pyagrum_agrees_on_an_export(method, tmp_path):
    gum = pytest.importorskip("pyagrum")
    for net in instructors(), *map(random_constrained, [] if "hidden" in method else [2, 3, 5]):
        exported = js.shield(net, method).network
        js.save(exported, path := tmp_path / "shielded.bifxml")
        model = gum.loadBN(str(path))
        likeliest = js.most_probable(net).states
        for evidence in {}, {name: likeliest[name] for name in net.names[::4]}:
            engine = gum.LazyPropagation(model)
            engine.setEvidence({**exported.findings, **evidence})
            for name, expected in oracle.marginals(net, evidence).items():
                np.testing.assert_allclose(engine.posterior(name).toarray(), expected, atol=1e-6)


@pytest.mark.parametrize("method", ["clique", "chain"])
def test_clique_and_chain_need_no_findings(method):
    assert not js.shield(instructors(), method).network.findings


def test_the_clique_gives_each_node_the_parents_it_needs():
    net = js.shield(instructors(), "clique").network
    assert set(net["T_B"].parents) == {"T_A", "W_B", "W_C"}


def test_the_chain_is_linear_without_shield_nodes():
    chances = np.linspace(0.001, 0.02, 200)
    nodes = [binary(name, [], float(p)) for name, p in zip(effects(200), chances, strict=True)]
    net = js.Network(nodes, [js.count_between(effects(200), "yes", 3, 6)])
    chained = js.shield(net, "chain").network
    assert max(node.table.size for node in chained.nodes) <= 8 * 2 * 8
    expected = count_distribution(chances[:-1])[2:6].sum() / count_distribution(chances)[3:7].sum()
    assert js.marginals(chained)["E199", "yes"] == pytest.approx(chances[-1] * expected)


@pytest.mark.parametrize("method", ["anti-factor", "clique", "chain"])
def test_exponential_methods_refuse_a_wide_group(method):
    with pytest.raises(js.TooLarge, match='method="auto"'):
        js.shield(star(*rare(40), js.at_least_one), method)


@pytest.mark.parametrize("seed", [*range(10), 41, 63, 67])
def test_anti_nodes_keep_single_marginals_within_their_error(seed):
    net = random_constrained(seed)
    result = js.shield(net, "anti-nodes", tolerance=np.inf)
    found, expected = js.marginals(result.network), oracle.marginals(net)
    for name in {name for group in result.groups for name in group.shield}:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-9)
    for name in net.names:
        assert (abs(found[name] - expected[name]) <= result.error * expected[name] + 1e-12).all()
    assert js.log_partition(result.network) == pytest.approx(result.log_findings)


def test_anti_nodes_need_a_loosened_tolerance():
    with pytest.raises(js.ShieldError, match=r"above the tolerance.*single marginals"):
        js.shield(instructors(), "anti-nodes")
    net = js.shield(instructors(), "anti-nodes", tolerance=2).network
    assert not js.marginals(net).exact
    assert abs(js.marginals(net, {"W_B": "yes"})["W_A", "yes"] - 0.295) > 0.01


def test_wide_anti_nodes_are_not_certified():
    priors, chances = rare(40)
    result = js.shield(star(priors, chances, js.at_least_one), "anti-nodes", tolerance=np.inf)
    assert not result.certified
    assert js.marginals(result.network)["S9", "yes"] == pytest.approx(priors[9], abs=1e-9)


@pytest.mark.parametrize("method", ["anti-factor", "hidden-state", "anti-network"])
def test_a_shield_serves_new_ancestors_descendants_and_groups(method):
    """The locality of the thesis's chapter 7: the helpers are carried over unchanged."""
    net = instructors()
    exported = js.shield(net, method).network
    changes = [binary("D", [], 0.2), binary("I_A", ["D"], [0.1, 0.5])]
    changes += [binary("X", ["T_B", "I_C"], [[0.9, 0.6], [0.3, 0.1]])]
    changes += [binary("L", ["T_A"], [0.3, 0.1]), binary("M", ["X"], [0.2, 0.6])]
    second = js.at_least_one(["L", "M"], "yes")

    def grown(old):
        nodes = [node for node in old.nodes if node.name != "I_A"] + changes
        return old.replace(nodes=nodes, constraints=[*old.constraints, second])

    for evidence in None, {"D": "yes"}, {"T_B": "yes"}, {"I_C": "no", "M": "no"}:
        assert_agrees(grown(exported), grown(net), evidence)
    assert js.marginals(grown(exported), {"D": "yes"})["I_B", "yes"] == pytest.approx(0.7)
    assert_agrees(js.shield(grown(exported)).network, grown(net))


def test_the_account_names_nodes_method_error_and_costs():
    net = instructors()
    net = net.replace(constraints=[js.at_least_one(["I_A", "T_A", "T_B"], "yes")])
    result = pickle.loads(pickle.dumps(js.shield(net)))
    (group,) = result.groups
    assert (group.absorbed, group.shield, group.method) == (("W_A",), ("W_B",), "anti-factor")
    assert 0 < group.cost_before < group.cost_after
    for words in "absorbed      'W_A'", "anti-factor", "0, certified", f"{group.cost_after} after":
        assert words in repr(result)


def test_helper_names_avoid_the_nodes_own():
    net = instructors()
    net = net.replace(nodes=[*net.nodes, binary("shield_1", [], 0.2)])
    assert_agrees(js.shield(net).network, net)


def test_shield_many_keeps_the_order_and_names_a_faulty_network():
    nets = [random_constrained(2), instructors().replace(constraints=[]), instructors()]
    for net, result in zip(nets, js.shield_many(nets), strict=True):
        assert_agrees(result.network, net)
    with pytest.raises(js.ShieldError, match="Network 1 "):
        js.shield_many([nets[2], star([0.5], [[0.5, 0]], js.at_least_one)])


def test_shield_many_names_a_network_that_is_too_large_or_cannot_be_fitted():
    equal = star(*rare(20), lambda nodes, _: js.all_equal(nodes))
    for net, method, words in [
        (different(40, 40).net, "auto", "joint states of counts"),
        (equal, "hidden-state", "compact only for a single count"),
    ]:
        with pytest.raises(js.TooLarge, match=rf"^Network 1 \(counted from 0\): .*{words}"):
            js.shield_many([instructors(), net], method)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "antifactor"}, "anti-factor"),
        ({"tolerance": -1}, "tolerance"),
        ({"tolerance": np.nan}, "tolerance"),
        ({"seed": 0.5}, "seed"),
        ({"restarts": 3}, "no such option"),
    ],
)
def test_bad_options_are_refused(options, words):
    with pytest.raises(js.OptionError, match=words):
        js.shield(instructors(), **options)


def test_bad_models_are_refused():
    with pytest.raises(js.ModelError, match=r"Pass its \.network"):
        js.shield(js.shield(instructors()))
    with pytest.raises(js.ModelError, match="list of networks"):
        js.shield_many(instructors())
    for call in js.shield, js.side_effects:
        with pytest.raises(js.ModelError, match="ordinary values"):
            jax.jit(call)(instructors())


@pytest.mark.parametrize("state", ["low", "middle", "high"])
@pytest.mark.parametrize("noisy", [False, True])
def test_as_constraint_undoes_conditioning(noisy, state):
    rng, net = np.random.default_rng(0), instructors().replace(constraints=[])
    table = oracle.random_table(rng, (2, 2, 3))
    table = js.noisy_max(table, [0.5, 0.3, 0.2]) if noisy else table
    child = js.Node("C", ["low", "middle", "high"], ["T_B", "T_A"], table)
    observed = net.replace(nodes=[*net.nodes, child], findings={"C": state})
    converted = js.as_constraint(observed, "C", state)
    assert "C" not in converted and not converted.findings
    found = js.marginals(js.condition(converted))
    for name in net.names:
        np.testing.assert_allclose(found[name], oracle.marginals(observed)[name])
    assert js.marginals(converted)["I_A", "yes"] == pytest.approx(0.3)


def test_a_wide_or_node_becomes_a_count():
    net = star(*rare(40), js.at_least_one)
    gate = js.Node("C", ["yes", "no"], effects(40), js.noisy_or([1.0] * 40))
    converted = js.as_constraint(js.Network([*net.nodes, gate]), "C", "yes")
    assert converted.constraints == net.constraints


@pytest.mark.parametrize(
    ("node", "state", "words"),
    [("W_A", "yes", "children"), ("T_A", "yes", "named in a"), ("T_A", "maybe", "not a state")],
)
def test_as_constraint_refuses(node, state, words):
    with pytest.raises(js.ModelError, match=words):
        js.as_constraint(instructors(), node, state)


def test_side_effects_lists_the_nodes_by_shift():
    report = pickle.loads(pickle.dumps(js.side_effects(instructors())))
    assert report.largest == pytest.approx(0.632142 - 0.49, abs=1e-6)
    assert list(report.shielded) == list(report.conditioned) == list(instructors().names)
    assert report.protected == {f"{kind}_{x}" for kind in "IW" for x in "ABC"}
    first = repr(report).splitlines()[1].split()
    assert first == ["W_C", "yes", "0.490000", "0.632142", "+0.142142", "protected"]


def test_side_effects_of_a_table_are_the_largest_of_its_rows():
    net, rows = instructors(), [{"T_A": "yes"}, {"I_B": "no"}]
    report = js.side_effects(net, rows)
    assert report.largest == pytest.approx(max(js.side_effects(net, row).largest for row in rows))
    assert "row " in repr(report)


@pytest.mark.parametrize("method", [*EXACT, "hidden-state", "anti-network"])
def test_constraint_weights_may_span_more_than_the_range_of_floats(method):
    nodes = [binary("S", [], 0.3), binary("E", ["S"], [1.0, 0.0])]
    net = js.Network(nodes, [js.Constraint(["E"], [1e300, 1e-300])])
    for model in net, js.shield(net, method).network:
        assert js.marginals(model)["E", "yes"] == pytest.approx(0.3)


@pytest.mark.parametrize("method", [*EXACT, "hidden-state", "anti-network"])
def test_excluding_every_state_is_refused(method):
    rules = [js.all_equal(["T_A", "T_B"]), js.all_different(["T_A", "T_B"])]
    net = instructors().replace(constraints=rules, unsatisfiable="exclude")
    with pytest.raises(js.ImpossibleEvidence, match="every state"):
        js.shield(net, method)


@pytest.mark.parametrize("least", [0.0, 0.01, 1e-200])
def test_networks_of_one_shape_get_their_own_f(least):
    rng, nets = np.random.default_rng(0), []
    for _ in range(5):
        chances, weights = rng.uniform(0.1, 0.9, (3, 2)), 7 * rng.random((2, 2))
        chances[:, 1] *= least
        net = star(rng.random(3), chances, js.at_least_one, unsatisfiable="exclude")
        nets.append(net.replace(constraints=[*net.constraints, js.Constraint(effects(2), weights)]))
    for net, result in zip(nets, js.shield_many(nets), strict=True):
        assert_agrees(result.network, net, {"E2": "no"})
        assert js.log_partition(result.network) == pytest.approx(result.log_findings)


def test_groups_of_one_shape_get_their_own_f():
    priors, chances = rare(10)
    pairs = [js.at_least_one(effects(10)[i : i + 2], "yes") for i in range(0, 10, 2)]
    found = js.marginals(star(priors, chances, js.at_least_one).replace(constraints=pairs))
    np.testing.assert_allclose([found[f"S{i}", "yes"] for i in range(10)], priors)


def test_a_missed_tolerance_offers_only_what_would_work():
    with pytest.raises(
        js.ShieldError, match=r'tolerance of 10\. For an exact shield, use method="auto"'
    ):
        js.shield(instructors(), "anti-nodes")
    with pytest.raises(js.ShieldError, match=r"pass a tolerance of inf\.$"):
        js.shield(star(*rare(24), between(2, 4)), "anti-nodes")


def test_an_export_without_evidence_is_solved_once(monkeypatch):
    tasks = []
    monkeypatch.setattr(parts, "solve", lambda *given: tasks.append(given[2]) or solve(*given))
    assert js.marginals(js.shield(instructors()).network).log_evidence == 0
    assert len(tasks) == 1


@pytest.mark.parametrize("method", [*EXACT, "hidden-state", "anti-network"])
def test_chances_too_small_to_subtract_from_one(method):
    net = star([0.3, 0.6], np.array([[1e-17, 2e-18], [3e-18, 1e-19]]), js.at_least_one)
    assert_agrees(js.shield(net, method).network, net)


@pytest.mark.parametrize("method", ["clique", "chain"])
def test_a_table_that_would_underflow_is_refused(method):
    net = star([0.3], np.array([[1e-200, 0.5]]), js.at_least_one)
    with pytest.raises(js.ShieldError, match="below 2e-308"):
        js.shield(net.replace(constraints=[js.Constraint(["E0"], [1e-200, 1])]), method)
