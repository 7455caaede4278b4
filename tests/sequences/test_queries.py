"""Each query over time against the unrolled network, on each way to run it."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest

import jaxshield as js
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.scan import solve
from jaxshield.evidence.sequence_encoding import observe_sequences
from jaxshield.inference.sequences.beliefs import expected_counts
from tests.compiling import jit
from tests.dynamic.models import YN, chain, draw, pumps, unrolled
from tests.sequences.models import case_of, hmm, random_data, random_network


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9)


def assert_as_unrolled(net, data):
    smoothed, filtered = js.marginals(net, data), js.marginals(net, data, filtered=True)
    ahead, best = js.forecast(net, data, 2), js.most_probable(net, data)
    logs, long = js.log_evidence(net, data), net.unroll(data.steps + 2)
    for row, length in enumerate(data.lengths):
        so_far = [js.marginals(long, case_of(data, row, t)) for t in range(length + 1)]
        assert_close([logs[row], smoothed.log_evidence[row]], so_far[-1].log_evidence)
        for name in net.names:
            assert_close(ahead[name][row], [so_far[-1][f"{name}[{length + t}]"] for t in (0, 1)])
            assert np.isnan([smoothed[name][row, length:], filtered[name][row, length:]]).all()
            for t in range(length):
                assert_close(smoothed[name][row, t], so_far[-1][f"{name}[{t}]"])
                assert_close(filtered[name][row, t], so_far[t + 1][f"{name}[{t}]"])
        if length:
            expected = js.most_probable(net.unroll(length), case_of(data, row, length))
            assert_close(best.log_probability[row], expected.log_probability)
    paths = js.Sequences(net.names, best.codes, data.lengths, likelihoods=data.likelihoods)
    assert_close(js.log_evidence(net, paths), best.log_probability)
    assert_close(js.marginals(net, data, nodes="A")["A"], smoothed["A"])
    part = None
    for start, stop in (0, 0), (0, 1), (1, 3), (3, 4):
        part = js.marginals(net, data[:, start:stop], filtered=True, after=part)
        assert_close(part.packed, filtered.packed[:, start:stop])
    assert_close(part.state.log_evidence, logs)


@pytest.mark.parametrize("seed", range(14))
def test_random_models_agree_with_unrolling(seed, monkeypatch):
    monkeypatch.setattr(solve, "SCAN", solve.SCAN._replace(compile=np.inf))
    if seed % 3 == 0:
        monkeypatch.setattr(solve, "PRECISIONS", solve.PRECISIONS[-1:] * 2)
    net = random_network(seed)
    try:
        js.marginals(net.unroll(8))
    except js.ShieldError:
        with pytest.raises(js.ShieldError):
            js.forecast(net, None, 1)
    else:
        assert_as_unrolled(net, random_data(net, seed))


def test_compiled_code_agrees_with_numpy_at_any_length():
    net = chain()
    for count, steps in (1, 9), (1, 4), (9, 6), (9, 4):
        lengths = steps - np.arange(count) % 3
        data = js.Sequences(["Sign"], draw(net, count, steps, ["Sign"], 0.3), lengths)
        nodes = None if count == 1 else "State"
        found, expected = (
            js.marginals(net, data, nodes=nodes, backend=x) for x in ("jax", "numpy")
        )
        assert_close(found.packed, expected.packed)


@pytest.mark.parametrize("fits", [True, False])
def test_compiling_pays_only_while_a_row_fits_in_the_cache(fits, monkeypatch):
    """With calls that cost nothing, only the multiply-adds are left for compiled code to save."""

    class Compiling(Exception):
        pass

    def compile_instead(*_):
        raise Compiling

    monkeypatch.setattr(solve, "SCAN", solve.SCAN._replace(call=0, term=1))
    monkeypatch.setattr(solve, "CACHED_ENTRIES", 2**15 if fits else 0)
    monkeypatch.setattr(solve, "default_platform", lambda: "cpu")
    for cache in "_PROGRAMS", "_SAVINGS":
        monkeypatch.setattr(solve, cache, Cache(1))
    monkeypatch.setattr(solve._ScanRoute, "_compile", compile_instead)
    net, data = hmm(np.eye(2), np.eye(2), [0.25, 0.75]), {"Sign": [1, None, 1]}
    with pytest.raises(Compiling) if fits else nullcontext():
        assert_close(js.log_evidence(net, data), [np.log(0.75)])


def test_a_memory_limit_is_kept_by_recomputing():
    rng = np.random.default_rng(0)
    net = hmm(rng.dirichlet(np.ones(16), 16), rng.dirichlet(np.ones(3), 16), np.ones(16) / 16)
    data = js.Sequences(["Sign"], rng.integers(-1, 3, (2, 200, 1)), [133, 200])
    expected = js.marginals(net, data, backend="numpy")
    for backend in "numpy", "jax":  # One sequence's messages take 25,600 bytes.
        found = js.marginals(net, data, backend=backend, memory_limit=1e4)
        assert_close(found.packed, expected.packed)
    with pytest.raises(js.TooLarge, match="memory_limit"):
        js.marginals(net, data, memory_limit=1e3)


def test_the_gradient_flows_through_the_shields():
    net = hmm([[0.7, 0.3], [0.2, 0.8]], [[0.9, 0.1], [0.4, 0.6]], [0.3, 0.7])
    net = net.replace(constraints=[js.Constraint(["State"], [0.3, 1])])
    data = js.Sequences(["Sign"], draw(net, 3, 3, ["Sign"], 0.2), [3, 2, 3])
    weights, logits = np.array([1, -2, 0.5]), js.to_logits(net, packed=True)
    direction = 1e-5 * np.random.default_rng(0).normal(size=logits.shape)
    with jax.enable_x64(True):
        slope = jit(jax.grad(lambda x: js.log_evidence(js.from_logits(net, x), data) @ weights))
        found = np.asarray(slope(logits)) @ direction
    above, below = (
        js.log_evidence(js.from_logits(net, logits + step).unroll(3), unrolled(data)) @ weights
        for step in (direction, -direction)
    )
    assert found == pytest.approx((above - below) / 2, rel=1e-6)


def test_vmap_goes_on_from_any_state_and_marks_what_would_be_an_error():
    net = chain()
    codes = draw(net, 3, 5, ["Sign"], 0.3)

    def beliefs(own, after=None):
        data = js.Sequences(["Sign"], own)
        return js.marginals(net, data, filtered=True, nodes="State", after=after)

    so_far = js.marginals(net, js.Sequences(["Sign"], codes, [0, 2, 5]), filtered=True)
    expected = beliefs(codes, so_far)["State"]
    np.testing.assert_allclose(expected[0], beliefs(codes[0])["State"])
    codes[2, 1] = 7
    found = jit(jax.vmap(beliefs))(codes, so_far.state)["State"]
    np.testing.assert_allclose(found[:2], expected[:2], atol=1e-6)
    assert np.isnan(found[2]).all()


def test_expected_counts_are_sums_of_joint_marginals():
    net = chain()
    data = js.Sequences(["Sign"], draw(net, 2, 3, ["Sign"], 0.4), weights=[2, 0.5])
    _, first, later = expected_counts(net, observe_sequences(net.variables, data))

    def total(*pairs):
        joints = [js.joint(net.unroll(3), pair, unrolled(data)).values for pair in pairs]
        return np.tensordot(data.weights, sum(joints), 1)

    assert_close(first[1], total(["State[0]", "Sign[0]"]))
    assert_close(later[0], total(["State[0]", "State[1]"], ["State[1]", "State[2]"]))
    assert_close(later[1], total(["State[1]", "Sign[1]"], ["State[2]", "Sign[2]"]))


def test_samples_have_the_shielded_distribution():
    net, data = pumps(), js.Sequences(["Alarm"], [[[0], [-1], [1]]])
    cases = [
        (js.sample(net, 20_000, steps=3, backend="numpy"), js.forecast(net, None, 3)),
        (js.sample(net, 20_000, data, backend="numpy"), js.marginals(net, data)),
    ]
    for drawn, expected in cases:
        assert np.isfinite(js.log_evidence(net, drawn[:200])).all()
        for column, name in enumerate(drawn.names):
            shares = (drawn.codes[..., column] == 0).mean(axis=0)
            np.testing.assert_allclose(shares, expected[name, "yes"].ravel(), atol=0.015)


def test_separate_chains_get_draws_of_their_own_with_each_seed():
    net = js.DynamicNetwork(
        [js.Node(name, YN, [js.previous(name)], np.full((2, 2), 0.5)) for name in "AB"],
        [js.Node(name, YN, table=[0.5, 0.5]) for name in "AB"],
    )
    blank = js.Sequences(["A"], np.full((1, 40, 1), -1))
    paths = [js.sample(net, 1, blank, seed=seed).codes[0].T for seed in (0, 1, 2**32)]
    assert len(np.unique(np.concatenate(paths), axis=0)) == 6


def test_separate_chains_do_not_multiply():
    names, moves = [f"Skill{n}" for n in range(40)], [[0.9, 0.1], [0.3, 0.7]]
    net = js.DynamicNetwork(
        [js.Node(name, YN, [js.previous(name)], moves) for name in names],
        [js.Node(name, YN, table=[1, 0]) for name in names],
    )
    assert_close(js.forecast(net, None, 3)["Skill39"][2], np.linalg.matrix_power(moves, 2)[0])


def test_a_constraint_need_only_hold_after_states_that_can_occur():
    def pair(*rules):
        """What is off stays off, so after a step with both off neither can be on."""
        nodes = [js.Node(n, YN, [js.previous(n)], [[0.7, 0.3], [0, 1]]) for n in "AB"]
        return js.DynamicNetwork(nodes, [js.Node(n, YN, table=[0.5, 0.5]) for n in "AB"], rules)

    net = pair(js.at_least_one(["A", "B"], "yes"))
    assert_close(js.forecast(net, None, 3)["A"][2], js.marginals(net.unroll(3))["A[2]"])
    wearing = js.Node(
        "Wear", [0, 1, 2], [js.previous("Wear")], [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]]
    )
    runs = js.Node("Runs", YN, [js.previous("Wear")], [[0.5, 0.5], [0.5, 0.5], [0, 1]])
    first = [js.Node("Wear", [0, 1, 2], table=[1, 0, 0]), js.Node("Runs", YN, table=[0.5, 0.5])]
    with pytest.raises(js.ShieldError, match=r"when Wear\[t-1\]=2, which can occur"):
        js.forecast(
            js.DynamicNetwork([wearing, runs], first, [js.at_least_one(["Runs"], "yes")]), None, 1
        )
