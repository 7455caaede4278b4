"""Anti-networks for groups whose shield states can be enumerated."""

import pickle

import jax
import numpy as np
import optax
import pytest

import jaxshield as js
from jaxshield.engine.runtime import programs
from jaxshield.shielding.fitted import descent
from tests import oracle
from tests.shielding.models import (
    assert_agrees,
    binary,
    effects,
    instructors,
    random_constrained,
    rare,
    star,
)


def fitted(net, **options):
    return js.shield(net, "anti-network", **options)


def shaped(seed, sizes, scopes, rule=js.at_least_one):
    """Roots of these sizes, and a binary effect node with a random table for each scope."""
    rng = np.random.default_rng(seed)
    nodes = [
        js.Node(f"S{i}", list(range(size)), table=oracle.random_table(rng, (size,)))
        for i, size in enumerate(sizes)
    ]
    for i, scope in enumerate(scopes):
        on = rng.uniform(0.05, 0.95, [sizes[parent] for parent in scope])
        nodes.append(binary(f"E{i}", [f"S{parent}" for parent in scope], on))
    return js.Network(nodes, [rule(effects(len(scopes)), "yes")])


def ring(seed, size=2):
    return shaped(seed, [size] * 3, [(0, 1), (1, 2), (2, 0)])


def counterexample():
    nodes = []
    for i, off in enumerate([[0.9, 0.5, 0.1], [0.95, 0.6, 0.2]]):
        nodes.append(js.Node(f"S{i}", [0, 1, 2], table=[0.2, 0.3, 0.5]))
        nodes.append(binary(f"E{i}", [f"S{i}"], 1 - np.array(off)))
    return js.Network(nodes, [js.at_least_one(effects(2), "yes")])


def clone_sizes(result):
    return [len(node.states) for node in result.network.nodes if node.name.startswith("clone")]


def true_error(result, source):
    """max(f g) / min(f g) - 1, from the enumerated distributions of the roots."""
    roots = [name for name in source.names if name.startswith("S")]
    ratio = np.divide(
        *[oracle.project(net, oracle.joint(net), roots) for net in (result.network, source)]
    )
    return ratio.max() / ratio.min() - 1


@pytest.mark.parametrize("starts", ["auto", "random"])
def test_the_instructors_have_the_published_values(starts):
    net = instructors()
    result = fitted(net, starts=starts, widen=False)
    assert result.certified and result.error < 1e-9 and clone_sizes(result) == [2, 2, 2]
    assert ("fitted" in result.groups[0].note) == (starts == "random")
    found = js.marginals(result.network)
    names = [f"{kind}_{x}" for kind in "IWT" for x in "ABC"]
    expected = [0.3, 0.7, 0.6, 0.295, 0.555, 0.49, 0.254515, 0.413608, 0.369918]
    np.testing.assert_allclose([found[name, "yes"] for name in names], expected, atol=1e-6)
    for evidence in ({"T_B": "yes"}, {"I_C": "no"}, {"I_A": "yes", "T_C": "no"}):
        assert_agrees(result.network, net, evidence)


def test_a_fit_holds_for_new_ancestors_and_descendants():
    def grown(net):
        nodes = [node for node in net.nodes if node.name != "I_A"]
        nodes += [binary("D", [], 0.4), binary("I_A", ["D"], [0.1, 0.8])]
        return net.replace(nodes=[*nodes, binary("E", ["T_B"], [0.9, 0.2])])

    shielded = fitted(instructors(), starts="random").network
    for evidence in (None, {"D": "yes"}, {"E": "yes"}):
        assert_agrees(grown(shielded), grown(instructors()), evidence)


def test_binary_clones_are_insufficient_for_the_counterexample():
    with pytest.raises(js.ShieldError, match=r"Clones of 2 states are insufficient.*rank 3"):
        fitted(counterexample(), widen=False)
    with pytest.raises(js.ShieldError, match=r"^Network 1 .*insufficient"):
        js.shield_many([instructors(), counterexample()], "anti-network", widen=False)


@pytest.mark.parametrize("starts", ["auto", "random"])
def test_widened_clones_solve_the_counterexample(starts):
    result = fitted(net := counterexample(), starts=starts)
    assert "clones of 2 states are insufficient; widened to 3 states" in str(result)
    assert clone_sizes(result) == [3, 3] and true_error(result, net) < 1e-12


def test_a_loose_tolerance_keeps_binary_clones_and_reports_their_true_error():
    result = fitted(net := counterexample(), tolerance=0.5)
    assert clone_sizes(result) == [2, 2] and result.certified
    assert 1e-4 < result.error == pytest.approx(true_error(result, net), rel=1e-9)
    assert not js.marginals(result.network).exact


def test_clones_are_widened_only_as_far_as_needed():
    """Each parent has six states but three distinct rows, so 1/f has rank 3."""
    net = shaped(0, [6, 6], [(0,), (1,)])
    nodes = [n.replace(table=n.table[[0, 1, 2, 2, 1, 0]]) if n.parents else n for n in net.nodes]
    result = fitted(net := net.replace(nodes=nodes))
    assert clone_sizes(result) == [3, 3] and true_error(result, net) < 1e-9


def test_clones_of_many_state_parents_stay_binary_where_that_is_enough():
    result = fitted(net := ring(1, size=3), restarts=16)
    assert clone_sizes(result) == [2, 2, 2] and true_error(result, net) < 1e-9


def test_a_failed_search_ends_in_copies():
    result = fitted(net := shaped(0, [2] * 4, [(0, 1), (1, 2), (2, 3)]))
    assert sorted(clone_sizes(result)) == [2, 2, 4] and "insufficient" in result.groups[0].note
    assert_agrees(result.network, net, {"E1": "no"})


def test_one_binary_clone_does_for_a_node_that_sees_every_parent():
    result = fitted(net := shaped(0, [3, 4, 2], [(2, 0, 1), (1,)], js.exactly_one))
    assert clone_sizes(result) == [2]
    assert_agrees(result.network, net, {"S1": 2})


def test_a_batch_from_random_starts_is_solved_by_one_compiled_fit():
    programs.COMPILED.clear()
    for seeds in (range(64), range(64, 120)):
        nets = [ring(seed) for seed in seeds]
        results = js.shield_many(nets, "anti-network", starts="random", widen=False)
        assert max(map(true_error, results, nets)) < 1e-9
    assert len(programs.COMPILED) == 1 and not jax.config.jax_enable_x64


def test_mixed_shapes_keep_their_order():
    nets = [ring(0), counterexample(), ring(1).replace(constraints=[]), instructors(), ring(2)]
    for net, result in zip(
        nets, js.shield_many(nets, "anti-network", starts="random"), strict=True
    ):
        assert_agrees(result.network, net)


def test_the_seed_decides_the_tables():
    first, again, other = (
        fitted(ring(0), starts="random", seed=seed).network["clone_1"].table for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.allclose(first, other)


def test_a_fit_runs_inside_a_callers_trace():
    net = ring(0)
    scaled = jax.jit(lambda x: x * fitted(net, starts="random").network["clone_1"].table)
    np.testing.assert_allclose(scaled(2.0).sum(axis=-1), 2, rtol=1e-6)


def test_zeros_of_f_are_refused_or_left_out_of_the_fit():
    chances = np.array([[0.7, 0.0], [0.2, 0.0], [0.4, 0.0]])
    with pytest.raises(js.ShieldError, match="S0=no, S1=no, S2=no"):
        fitted(star([0.3, 0.5, 0.6], chances, js.at_least_one), starts="random")
    net = star([0.3, 0.5, 0.6], chances, js.at_least_one, unsatisfiable="exclude")
    result = fitted(net, starts="random", widen=False)
    assert result.excluded == pytest.approx(0.7 * 0.5 * 0.4)
    assert_agrees(result.network, net, {"E0": "no"})


@pytest.mark.parametrize("starts", ["auto", "random"])
def test_f_may_span_more_than_the_range_of_floats(starts):
    chances = np.array([[0.5, 1e-150]] * 3)
    net = star([0.3] * 3, chances, lambda nodes, state: js.count_between(nodes, state, 3))
    found = js.marginals(fitted(net, starts=starts).network)
    np.testing.assert_allclose([found[f"S{i}", "yes"] for i in range(3)], 0.3, atol=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_agree_with_enumeration(seed):
    """These have arcs among effect nodes, many states, soft rules, zeros and noisy tables."""
    net = random_constrained(seed)
    result = fitted(net)
    assert result.certified
    for evidence in [None, *oracle.random_rows(seed, net, 2, observed=0.25)]:
        assert_agrees(result.network, net, evidence, tolerance=1e-8)


def test_levenberg_marquardt_is_an_optax_transformation():
    """With ln g linear in its parameters, the minimum is that of least squares."""
    rng = np.random.default_rng(0)
    states, log_f = rng.normal(size=(30, 3)), rng.normal(size=30)
    expected = np.linalg.lstsq(np.c_[states, np.ones(30)], -log_f)[0][:3]
    optimiser = optax.chain(descent.levenberg_marquardt("cholesky", 0), optax.scale(1))
    targets = descent.Targets(states, log_f, np.ones(30))

    def step(_, carried):
        updates, state = optimiser.update(None, *carried, log_g=jax.numpy.dot, targets=targets)
        return state, optax.apply_updates(carried[1], updates)

    found = programs.run(lambda x: jax.lax.fori_loop(0, 9, step, (optimiser.init(x), x)), states[0])
    np.testing.assert_allclose(found[1], expected, atol=1e-7)


def test_a_list_of_like_networks_keeps_what_differs_and_names_a_fault():
    nets = [ring(seed) for seed in range(9)]
    nets[4] = nets[4].replace(nodes=[node.replace(title="Four") for node in nets[4].nodes])
    results = js.shield_many(nets, "anti-network")
    assert results[4].network["E0"].title == "Four" and results[4].excluded == 0
    assert true_error(pickle.loads(pickle.dumps(results[5])), nets[5]) < 1e-9
    other = nets[0].replace(constraints=[js.at_least_one(effects(3), "no")])
    assert_agrees(js.shield_many([*nets, other], "anti-network")[-1].network, other)
    never = [node.replace(table=np.tile([0, 1], (2, 2, 1))) for node in other.nodes[3:]]
    with pytest.raises(js.ShieldError, match=r"Network 9 .*No shield exists"):
        js.shield_many([*nets, nets[0].replace(nodes=[*other.nodes[:3], *never])], "anti-network")


def test_fits_past_the_limits_are_refused():
    with pytest.raises(js.TooLarge, match="widen=True"):
        fitted(star(*rare(12), js.at_least_one), starts="random", widen=False)


def test_whole_floats_serve_as_seed_and_restarts():
    first, second = (
        fitted(ring(0), starts="random", seed=seed, restarts=restarts).network["clone_1"].table
        for seed, restarts in [(1, 8), (1.0, 8.0)]
    )
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    "option",
    [{"restarts": 0}, {"restarts": True}, {"seed": True}, {"starts": "copy"}, {"widen": "no"}],
)
def test_bad_options_are_named(option):
    with pytest.raises(js.OptionError, match=next(iter(option))):
        fitted(instructors(), **option)
