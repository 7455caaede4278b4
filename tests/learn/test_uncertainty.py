"""Intervals against Beta quantiles, and each draw against enumeration."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxshield as js
from jaxshield.engine.options import DEFAULTS
from jaxshield.inference import variants
from jaxshield.inference.query import Query
from jaxshield.model.entries import blocks_of
from tests import oracle
from tests.inference.models import NETWORKS, binary, each, model, possible_case, wide_group


def check_variants(net, cases, asked, count=3):
    rng, rows = np.random.default_rng(0), Query(net, cases, None, {}).rows
    leaves, treedef = jax.tree.flatten(net)
    bearing = variants.bearing_on(net, rows, asked)
    stacks = {}
    for number, block in enumerate(blocks_of(net)):
        if block.node is not None:
            stack = leaves[number] * rng.gamma(1, size=(count, *block.shape))
            stacks[number] = stack / stack.sum(axis=-1, keepdims=True)
    moving = [n for n, block in enumerate(blocks_of(net)) if block.node in bearing]
    found = variants.marginals_of_variants(
        net, rows, asked, DEFAULTS, count, moving, lambda span: {n: stacks[n][span] for n in moving}
    )
    own = [[stacks[n][i] if n in stacks else x for n, x in enumerate(leaves)] for i in range(count)]
    return found, [treedef.unflatten(tables).checked() for tables in own]


@each(NETWORKS, seeds=2)
@pytest.mark.parametrize("way", ["as rows", "as a parent", "one by one"])
def test_each_variant_is_answered_exactly(kind, seed, way, monkeypatch):
    monkeypatch.setattr(variants, "_MANY_CASES", 10 * (way == "as rows"))
    monkeypatch.setattr(variants, "_LOOKUPS_A_NODE", 10**6 * (way == "as a parent"))
    net = model(kind, seed)
    case, asked = possible_case(net, seed), [0, 3] if seed else list(range(len(net)))
    hard = {name: value for name, value in case.items() if isinstance(value, str)}
    for cases in case, [hard, dict([hard.copy().popitem()])]:
        found, nets = check_variants(net, cases, asked)
        for values, variant in zip(found, nets, strict=True):
            for row, own in zip(values, cases if isinstance(cases, list) else [cases], strict=True):
                expected = oracle.marginals(variant, own)
                np.testing.assert_allclose(row, np.hstack([expected[net.names[n]] for n in asked]))


@pytest.mark.parametrize("causes_seen", [True, False])
def test_a_wide_shield_follows_the_tables(causes_seen):
    net = wide_group(14, js.at_least_one)
    case = {"E1": 0} | {f"C{i}": i % 2 for i in range(14) if causes_seen}
    found, nets = check_variants(net, case, [0, 1], 2)
    expected = [js.marginals(variant, case, nodes=["C0", "E0"]).packed for variant in nets]
    np.testing.assert_allclose(found[:, 0], expected)


def test_intervals_are_those_of_the_beta_distribution():
    net = js.Network([binary("A", [], 0.3), binary("B", ["A"], [0.0, 0.02])])
    found = js.uncertainty(net, {"A": 1}, experience={"B": [5, 200]}, draws=40_000)
    low, high = found.interval("B", 0.8)
    np.testing.assert_allclose([low[1], high[1]], stats.beta.interval(0.8, 4, 196), rtol=0.03)
    assert found.interval(("B", 1), 0.8) == (low[1], high[1]) and found.kept == ("A",)
    assert found.beliefs["B", 1] == pytest.approx(0.02) and "0.0200" in repr(found)
    assert not js.uncertainty(net, {"A": 0}, experience=1).samples["B", 1].any()
    unknown = js.uncertainty(net, experience=0, draws=10_000).interval(("A", 1))
    np.testing.assert_allclose(unknown, [0.05, 0.95], atol=0.01)


def test_draws_of_rare_events_never_make_evidence_impossible():
    net = js.Network([binary("A", [], 0.5), binary("B", ["A"], [1e-7, 3e-7])])
    samples = js.uncertainty(net, {"B": 1}, experience={"B": 100}, draws=4000).samples["A", 1]
    # Each draw all but decides between the causes, in proportion to their chances.
    assert samples.mean() == pytest.approx(0.75, abs=0.03) and samples.std() > 0.41


def test_tied_tables_are_drawn_once(caplog):
    table = np.array([0.4, 0.6])
    net = js.Network([js.Node(name, [0, 1], table=table, experience=10) for name in "AB"])
    tied = js.uncertainty(net, tied=[["A", "B"]]).samples
    np.testing.assert_allclose(tied["A"], tied["B"])
    assert not caplog.text
    apart = js.uncertainty(net).samples
    assert abs(np.corrcoef(apart["A", 0], apart["B", 0])[0, 1]) < 0.1 and "tied=" in caplog.text


def test_a_table_gets_the_draws_of_each_case_whatever_the_memory():
    net = js.Network(
        [binary("A", [], 0.3), binary("B", ["A"], [0, 0.6]), binary("C", ["B"], [0.1, 0.7])]
    )
    frame = pd.DataFrame({"A": [None, 0, None], "B": [None, 1, None], "C": [1, 0, 0]}, list("xyz"))
    options = {"experience": 20, "draws": 50, "seed": 3}
    found = js.uncertainty(net, frame, impossible="nan", memory_limit=1e5, **options)
    alone = js.uncertainty(net, {"C": 0}, nodes="A", **options)
    np.testing.assert_allclose(found.samples["A"][:, 2], alone.samples["A"])
    assert np.isnan(found.interval("A")[0][1]).all() and found.interval("A")[1].shape == (3, 2)
    assert found.to_frame().loc["z", ("A", 1, "high")] == pytest.approx(alone.interval("A")[1][1])
    with pytest.raises(js.ImpossibleEvidence):
        js.uncertainty(net, frame, **options)


@pytest.mark.parametrize("draws", [1, 31])
def test_many_cases_get_the_draws_of_each_alone(draws, monkeypatch):
    monkeypatch.setattr(variants, "_ENTRIES_AT_ONCE", 4000)  # Chunks of unequal lengths.
    net = js.Network([binary("A", [], 0.3), binary("B", ["A"], [1e-7, 0.6])])
    cases, options = [{"B": 1}, {"A": 0}, {"B": 0}], {"experience": 20, "draws": draws}
    found = js.uncertainty(net, cases * 20, **options).samples.packed
    alone = [js.uncertainty(net, case, **options).samples.packed for case in cases]
    np.testing.assert_allclose(found, np.stack(alone * 20, axis=1))


def test_refusals():
    net = js.Network([binary("A", [], 0.3)])
    with pytest.raises(js.OptionError, match="experience=10"):
        js.uncertainty(net)
    with pytest.raises(js.OptionError, match="level"):
        js.uncertainty(net, experience=1).interval("A", 90)
    with pytest.raises(js.TooLarge, match="draws="):
        js.uncertainty(net, experience=1, draws=10**13)


def test_a_gate_stays_exact_and_a_common_rate_gives_the_binomial():
    parts = [f"P{i}" for i in range(40)]
    top = js.Node("Top", [1, 0], parts, js.k_of_n(4, 1))
    net = js.Network([*(binary(name, [], 1e-3) for name in parts), top])
    found = js.uncertainty(net, nodes=["P0", "Top"], experience=5000, tied=[parts], draws=100)
    rates = found.samples["P0", 1]
    np.testing.assert_allclose(found.samples["Top", 1], stats.binom.sf(3, 40, rates))
    assert rates.std() > 0 and not found.kept


def test_a_group_with_no_exact_shield_gets_only_advice_that_the_call_can_follow():
    yn, effects = ["yes", "no"], [f"E{i}" for i in range(30)]
    nodes = [js.Node(f"C{e}", yn, table=[0.3, 0.7], experience=5) for e in effects]
    nodes += [js.Node(e, yn, [f"C{e}"], [[0.8, 0.2], [0.1, 0.9]], experience=5) for e in effects]
    rules = [js.at_least_one(effects[:16], "yes"), js.at_least_one(effects[15:], "yes")]
    for call in js.uncertainty, js.update, js.fit:
        with pytest.raises(js.TooLarge, match="observe more of the causes") as refusal:
            call(js.Network(nodes, rules), [{"E0": "yes"}])
        assert "js.shield" not in str(refusal.value) and "sampling" not in str(refusal.value)
    with pytest.raises(js.TooLarge, match=r"\.network on net.unroll\(steps\)"):
        js.log_evidence(js.DynamicNetwork(nodes, constraints=rules), {"E0": ["yes"]})
