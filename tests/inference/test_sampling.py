"""sample, and marginals(method="sampling"), by seeded statistical tests."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import chi2

import jaxshield as js
from jaxshield.inference.sampling import device, group_step
from jaxshield.inference.sampling.categorical import Categorical
from tests import oracle
from tests.inference.models import MODELS, binary, each, grid, model, possible_case, wide_group


def check_frequencies(codes, table):
    """A chi-squared test of joint states, the rare ones pooled. None may have probability 0."""
    counts = np.bincount(np.ravel_multi_index(codes.T, table.shape), minlength=table.size)
    expected = len(codes) * table.ravel()
    assert not counts[expected == 0].any()
    cells = np.where(expected < 10, expected.argmax(), np.arange(table.size))
    counts, expected = np.bincount(cells, counts), np.bincount(cells, expected)
    gaps = (counts - expected)[expected > 0] ** 2 / expected[expected > 0]
    assert chi2.sf(gaps.sum(), max(len(gaps) - 1, 1)) > 1e-4


def check_estimates(found, net, case):
    for name, expected in oracle.marginals(net, case).items():
        assert (abs(found[name] - expected) <= 4.5 * found.stderr[name] + 1e-12).all()
    gap = found.log_evidence - oracle.posterior(net, case)[1]
    assert abs(gap) < 6 / np.sqrt(found.effective_samples)


@each(MODELS)
def test_samples_follow_the_joint(kind, seed):
    net = model(kind, seed)
    for case in None, possible_case(net, seed), {"N2": "s1"}:
        table, log_evidence = oracle.posterior(net, case)
        if log_evidence > -np.inf:
            found = js.sample(net, 20_000, case, seed=seed)
            assert found.names == net.names
            check_frequencies(found.codes, table)


@each(["constrained", "zeros"], seeds=1)
def test_a_table_gets_its_samples_row_by_row(kind, seed):
    net = model(kind, seed)
    rows = [possible_case(net, 1, soft=False), {}, possible_case(net, 2, soft=False)]
    for row, codes in zip(rows, np.split(js.sample(net, 5000, rows).codes, 3), strict=True):
        check_frequencies(codes, oracle.posterior(net, row)[0])


def test_repeated_rows_get_samples_of_their_own():
    net, case = model("plain", 1), {"N6": "s0"}
    check_frequencies(js.sample(net, 1, [case] * 20_000).codes, oracle.posterior(net, case)[0])


@pytest.mark.parametrize("size", [1, 2, 5, 300])
@pytest.mark.parametrize("count", [1000, 400_000])
def test_draws_are_exact_for_probabilities_below_one_bucket(size, count):
    rng = np.random.default_rng(size)
    table = rng.random((2, size)) ** 6 * (np.arange(size) % 4 < 3)
    table[0, 1:] *= 0.002 * table[0, 0]
    table /= table.sum(axis=1, keepdims=True)
    rows = rng.integers(2, size=count).astype(np.uint8)
    check_frequencies(np.column_stack([rows, Categorical(table).draw(rows, rng)]), table / 2)


def test_a_table_with_many_rows_is_read_at_the_right_one():
    parents = [f"X{i}" for i in range(17)]
    outcomes = np.random.default_rng(0).integers(2, size=[2] * 17)
    nodes = [binary(name, [], 0.5) for name in parents]
    for width in 1, 8, 9, 17:
        table = outcomes[(0,) * (17 - width)]
        net = js.Network([*nodes, binary("Y", parents[:width], table)])
        codes = js.sample(net, 3000).codes
        assert_array_equal(codes[:, -1], table[tuple(codes.T[:width])])


@pytest.fixture
def programs(monkeypatch):
    """Each compiled program that draws samples."""
    ran, draw = [], device.draw
    monkeypatch.setattr(device, "draw", lambda *given: (ran.append(given[0]), draw(*given)))
    return ran


@each(["plain", "noisy", "constrained", "excluding"], seeds=1)
def test_compiled_samples_follow_the_joint(kind, seed, programs):
    net = model(kind, seed)
    check_frequencies(js.sample(net, 30_000, backend="jax").codes, oracle.posterior(net)[0])
    assert len(programs) == 1


def test_compiled_samples_go_on_from_those_of_the_engine(programs, monkeypatch):
    monkeypatch.setattr(group_step, "_MOST_ENTRIES", 0)
    nodes = [binary("A", [], 0.3), binary("B", ["A"], [0.2, 0.6]), binary("C", ["A"], [0.1, 0.4])]
    nodes += [binary("D", ["C", "B"], np.array([[0.1, 0.5], [0.7, 0.9]])), binary("E", [], 0.2)]
    net = js.Network(nodes, [js.at_least_one(["B", "C"], 1)])
    for case in None, {"A": 1}:
        codes = js.sample(net, 5000, case, backend="jax").codes
        check_frequencies(codes, oracle.posterior(net, case)[0])
    assert [(program.given, sorted(program.drawn)) for program in programs] == [
        ([1, 2], [3, 4])
    ] * 2


def test_compiled_samples_of_many_states_are_narrow_and_avoid_zeros():
    table = oracle.random_table(np.random.default_rng(0), (2, 300), zeros=0.5)
    net = js.Network([binary("A", [], 0.5), js.Node("B", range(300), ["A"], table)])
    codes = js.sample(net, 30_000, backend="jax").codes
    assert codes.dtype == np.int16
    check_frequencies(codes, table / 2)


def test_large_jobs_go_to_a_gpu_and_chunks_change_no_sample(programs, monkeypatch):
    net = model("plain", 0)
    whole = js.sample(net, 2**15 + 5, seed=3, backend="jax").codes
    monkeypatch.setattr(device, "default_platform", lambda: "gpu")
    monkeypatch.setattr(device.costs, "COMPILE", 1e-4)
    monkeypatch.setattr("jaxshield.engine.runtime.programs.on_cpu", lambda: False)
    monkeypatch.setattr("jaxshield.engine.runtime.programs._FEWEST_PINNED", 0)
    assert_array_equal(js.sample(net, len(whole), seed=3, memory_limit=1e6).codes, whole)
    assert (js.sample(net, len(whole), seed=4, memory_limit=1e6).codes != whole).any()
    js.sample(net, 1000)
    js.sample(net, len(whole), backend="numpy")
    assert len(programs) == 3 and js.sample(net, 0, backend="jax").codes.shape == (0, 7)


def test_the_seed_decides_the_samples():
    net = model("everything", 0)
    first, again, other = (js.sample(net, 50, seed=seed).codes for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()
    assert js.sample(net, 0).codes.shape == (0, 7)
    assert js.sample(net, 1e1).to_frame().shape == (10, 7)


@pytest.mark.parametrize("arguments", [{"n": -1}, {"n": 2.5}, {"n": {}}, {"n": 1, "seed": None}])
def test_bad_counts_are_refused(arguments):
    with pytest.raises(js.OptionError, match="whole number"):
        js.sample(model("plain", 0), **arguments)


def test_more_samples_than_memory_holds_are_refused():
    with pytest.raises(js.TooLarge, match="fewer at a time"):
        js.sample(model("plain", 0), 10**15)


def test_only_the_ancestors_of_evidence_need_exact_inference():
    net = grid(40)
    codes = js.sample(net, 5000, {"2,2": 1}).codes
    expected = js.joint(net, ["0,1", "4,3"], {"2,2": 1}).values
    check_frequencies(codes[:, [1, 163]], expected)
    found = js.marginals(net, {"2,2": 1}, method="sampling", samples=5000)
    assert abs(found["4,3", 1] - expected[:, 1].sum()) < 4 * found.stderr["4,3", 1]


@each(MODELS)
def test_estimates_lie_within_their_standard_errors(kind, seed):
    net = model(kind, seed)
    case = possible_case(net, seed)
    found = js.marginals(net, case, method="sampling", samples=20_000, seed=seed)
    assert not found.exact and 100 < found.effective_samples <= 20_000
    check_estimates(found, net, case)


@each(["constrained", "everything", "excluding"])
def test_groups_drawn_by_the_engine(kind, seed, monkeypatch):
    monkeypatch.setattr(group_step, "_MOST_ENTRIES", 0)
    net = model(kind, seed)
    check_frequencies(js.sample(net, 5000).codes, oracle.posterior(net)[0])
    case = possible_case(net, seed)
    check_estimates(js.marginals(net, case, method="sampling", samples=5000), net, case)


def test_standard_errors_match_the_spread_of_the_estimates():
    net, rows = model("plain", 2), [{"N6": "s0", "N5": "s1"}] * 300
    found = js.marginals(net, rows, method="sampling", samples=1000)
    for name in "N0", "N1", "N2":
        assert_allclose(found[name].std(axis=0), found.stderr[name].mean(axis=0), rtol=0.15)
    assert not found.stderr["N6"].any()


def test_weights_from_several_blocks_are_put_on_one_scale():
    net = js.Network([binary("A", [], 1e-5), binary("B", ["A"], [1e-5, 1])])
    found = js.marginals(net, {"B": 1}, method="sampling", samples=4_000_000)
    check_estimates(found, net, {"B": 1})


def test_a_wide_count_is_sampled_without_a_shield():
    net = wide_group(40, lambda nodes, state: js.count_between(nodes, state, 2, 4))
    codes = js.sample(net, 4000).codes
    assert set(codes[:, 1::2].sum(axis=1)) == {2, 3, 4}
    assert codes[:, ::2].mean() == pytest.approx(0.3, abs=0.005)
    found = js.marginals(net, {"E0": 0}, method="sampling", samples=4000)
    assert np.mean([found[f"C{i}", 1] for i in range(1, 40)]) == pytest.approx(0.3, abs=0.005)
    assert found["C0", 1] < 0.3 and found["E0", 0] == 1


def test_a_constraint_that_cannot_hold_is_refused():
    net = model("excluding", 0).replace(unsatisfiable="error")
    with pytest.raises(js.ShieldError, match="N2"):
        js.sample(net, 1000)
    with pytest.raises(js.ShieldError, match="N2"):
        js.sample(net, 1000, backend="jax")
    with pytest.raises(js.ShieldError, match="N2"):
        js.marginals(net, method="sampling")


def test_evidence_that_no_sample_fits_is_not_called_impossible():
    net = js.Network([binary("A", [], 1e-12), binary("B", ["A"], [0, 1])])
    found = js.marginals(net, [{}, {"B": 1}], method="sampling", samples=1000)
    assert found["A", 1].tolist() == [0, 1] and found.stderr["A", 1][0] > 0
    assert found.log_evidence[1] == pytest.approx(np.log(1e-12))
    with pytest.raises(js.TooLarge, match="rare or impossible"):
        js.marginals(net, {"B": 1}, method="sampling", work_limit=1)


def test_few_effective_samples_are_pointed_out(caplog):
    net = js.Network([binary("A", [], 0.001), binary("B", ["A"], [0, 1])])
    found = pickle.loads(pickle.dumps(js.marginals(net, {"B": 1}, method="sampling", samples=9000)))
    assert "Raise samples=" in caplog.text
    assert f"effective samples: {found.effective_samples:.0f}" in repr(found)
