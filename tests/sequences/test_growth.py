"""The work of a scan follows the real steps, and that of a path does not grow with the sensors."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshield as js
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.scan import solve
from jaxshield.engine.scan.blocks import blocks_by_length
from jaxshield.evidence.sequence_encoding import observe_sequences
from jaxshield.inference.sequences.beliefs import expected_counts
from tests.compiling import jit
from tests.sequences.models import hmm


@given(st.lists(st.integers(0, 300)), st.integers(1, 50), st.sampled_from([0, 0.5, 20, np.inf]))
def test_blocks_hold_each_sequence_once(lengths, lanes, overhead):
    lengths = np.sort(np.array(lengths, int))[::-1]
    blocks = [range(len(lengths))[x] for x in blocks_by_length(lengths, lanes, overhead)]
    assert [*itertools.chain(*blocks)] == [*range(len(lengths))]
    assert all(0 < len(block) <= lanes for block in blocks)


def test_short_sequences_do_not_run_as_long_as_the_longest(monkeypatch):
    moves, signs = np.array([[0.7, 0.3], [0.2, 0.8]]), np.array([[0.9, 0.1], [0.4, 0.6]])
    net, rng = hmm(moves, signs, [0.3, 0.7]), np.random.default_rng(0)
    lengths = rng.permutation([60, 55, *rng.integers(4, size=2000)])
    data = js.Sequences(["Sign"], rng.integers(-1, 2, (len(lengths), 60, 1)), lengths)
    run, steps_run = solve._ScanRoute.run, []

    def counting(route, block, *rest):
        steps_run.append(block.later.live.size)
        return run(route, block, *rest)

    monkeypatch.setattr(solve._ScanRoute, "run", counting)
    filtered = js.marginals(net, data, filtered=True, backend="numpy")
    assert sum(steps_run) < 2 * lengths.sum()

    forward = best = np.tile([0.3, 0.7], (len(lengths), 1))
    masses, peaks = np.ones((2, len(lengths)))
    for step in range(60):
        codes, live = data.codes[:, step], step < lengths
        forward = forward * np.where(codes < 0, 1, signs.T[codes[:, 0]])
        best = best * np.where(codes < 0, signs.max(axis=1), signs.T[codes[:, 0]])
        masses[live], peaks[live] = forward[live].sum(axis=1), best[live].max(axis=1)
        np.testing.assert_allclose(filtered["State"][live, step], (forward.T / masses).T[live])
        forward, best = forward @ moves, (best[:, :, None] * moves).max(axis=1)
    logs, first, later = expected_counts(
        net, observe_sequences(net.variables, data), backend="numpy"
    )
    np.testing.assert_allclose(np.exp(logs), masses)
    assert first[0].sum() == pytest.approx((lengths > 0).sum())
    assert later[0].sum() == pytest.approx((lengths - 1).clip(0).sum())
    paths = js.most_probable(net, data, backend="numpy")
    np.testing.assert_allclose(np.exp(paths.log_probability), peaks)


def test_short_blocks_get_shorter_compiled_code_once_it_pays(monkeypatch):
    net = hmm([[0.7, 0.3], [0.2, 0.8]], [[0.9, 0.1], [0.4, 0.6]], [0.3, 0.7])
    codes = np.random.default_rng(0).integers(-1, 2, (4, 65, 1))
    data = js.Sequences(["Sign"], codes, [3, 65, 0, 5])
    monkeypatch.setattr(solve.SlicePlan, "lanes", lambda *_: 2)
    monkeypatch.setattr(solve, "_PROGRAMS", Cache(4))
    expected = js.marginals(net, data, nodes="State", backend="numpy").packed
    for term, lengths in (1e-12, [64]), (1, [4, 64]):
        monkeypatch.setattr(solve, "SCAN", solve.SCAN._replace(term=term))
        found = js.marginals(net, data, nodes="State", backend="jax")
        np.testing.assert_allclose(found.packed, expected)
        programs = solve._PROGRAMS.keys()
        assert sorted(shape.length for *_, shape in programs) == lengths


def monitored():
    """Sensors of one to three states under a chain H, a hidden M, and a fully observed K."""
    rng = np.random.default_rng(0)
    sizes = {"H": 2, "K": 2, "M": 3, "A": 2, "B": 2, "C": 2, "D": 3, "E": 1, "F": 2, "G": 2}
    parents = {"M": "H", "A": "H", "B": "KH", "C": "HK", "D": "MH", "E": "H", "F": "K", "G": "M"}

    def node(name, parents):
        shape = [sizes.get(parent, 2) for parent in parents]
        return js.Node(name, range(sizes[name]), parents, rng.dirichlet([1] * sizes[name], shape))

    parents |= {"H": [js.previous("H")], "K": []}
    net = js.DynamicNetwork([node(n, list(parents[n])) for n in sizes], [node("H", [])])
    names = list("KABCDEFG")
    codes = rng.integers([0] + [-1] * 7, [sizes[name] for name in names], (6, 3, len(names)))
    return net, js.Sequences(names, codes, [3, 3, 2, 3, 1, 3])


@pytest.mark.parametrize(
    ("nodes", "way"),
    [("GFEDCBAMKH", way) for way in ("numpy", "wide", "jax", "jit")]
    + [("HADG", "numpy"), ("HMDB", "numpy")],
)
def test_blank_sensors_get_their_most_probable_states(nodes, way, monkeypatch):
    (net, data), nodes = monitored(), list(nodes)
    if way == "wide":
        monkeypatch.setattr(solve, "PRECISIONS", solve.PRECISIONS[-1:] * 2)
    if way == "jit":
        codes = jit(lambda net: js.most_probable(net, data, nodes=nodes).codes)(net)
    else:
        found = js.most_probable(net, data, nodes=nodes, backend="jax" if way == "jax" else "numpy")
        codes = found.codes
    for row, length in enumerate(data.lengths):
        case = {
            f"{name}[{t}]": int(code)
            for t in range(length)
            for name, code in zip(data.names, data.codes[row, t], strict=True)
            if code >= 0
        }
        asked = [f"{name}[{t}]" for t in range(length) for name in nodes]
        expected = js.most_probable(net.unroll(length), case, nodes=asked, backend="numpy")
        assert jax.device_get(codes)[row, :length].ravel().tolist() == expected.codes.tolist()
        if way != "jit":
            assert found.log_probability[row] == pytest.approx(expected.log_probability)


def test_the_plan_of_a_path_does_not_grow_with_the_sensors(monkeypatch):
    plans_of, contractions = solve.plans_of, []

    def counting(*arguments):
        contractions.append(len((plans := plans_of(*arguments))[-1].steps))
        return plans

    monkeypatch.setattr(solve, "plans_of", counting)
    chain = hmm([[0.7, 0.3], [0.2, 0.8]], [[0.9, 0.1], [0.4, 0.6]], [0.3, 0.7])
    for count in 2, 40:
        signs = [chain["Sign"].replace(name=f"S{n}") for n in range(count)]
        net = js.DynamicNetwork([chain["State"], *signs], chain.first)
        js.most_probable(net, {sign.name: [0, None] for sign in signs}, backend="numpy")
    assert contractions[0] == contractions[1]
