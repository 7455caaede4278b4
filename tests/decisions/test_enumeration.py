"""`decide` against going through all policies, on random small diagrams."""

import numpy as np
import pytest

import jaxshield as js
from jaxshield.inference.decisions import expectation, relevance, schedule
from jaxshield.lowering import restrictions
from tests.decisions.models import Enumeration, random_diagram

MODES = [(memory, constrained) for memory in ("full", "limited") for constrained in (False, True)]
SEEDS = range(25)


def random_case(model, seed):
    """Some choices made, and labels or likelihoods on what no open decision comes before."""
    rng, path, number = (
        np.random.default_rng(seed),
        Enumeration(model).path,
        model.skeleton.names.index,
    )
    case = {d.name: str(rng.choice(d.states)) for d in model.decisions if rng.random() < 0.25}
    waiting = [number(d.name) for d in model.decisions if d.name not in case]
    for node in model.chance:
        if not path[waiting, number(node.name)].any() and rng.random() < 0.4:
            soft = js.Likelihood(rng.random(len(node.states)))
            case[node.name] = soft if rng.random() < 0.3 else str(rng.choice(node.states))
    return case


def solved(seed, memory, constrained, with_case=False):
    """The strategy, the enumeration and its best value, unless that is out of reach or refused."""
    model = random_diagram(seed, memory, constrained)
    case = random_case(model, seed) if with_case else {}
    oracle = Enumeration(model, case)
    chosen = [model.skeleton.names.index(decision.name) for decision in model.decisions]
    if (oracle.path & oracle.path.T)[chosen].sum() > len(chosen):
        with pytest.raises(js.ModelError, match="cycle"):
            js.decide(model, case, memory=memory)
        return None
    if (best := oracle.best(memory)) == -np.inf:
        with pytest.raises((js.ShieldError, js.ImpossibleEvidence)):
            js.decide(model, case, memory=memory)
        return None
    return None if best is None else (js.decide(model, case, memory=memory), oracle, best)


def check_exact(strategy, oracle, best):
    assert strategy.exact
    assert strategy.expected_utility == pytest.approx(best, abs=1e-10)
    assert oracle.value_of(strategy) == pytest.approx(best, abs=1e-10)
    for name, policy in strategy.policy.items():
        assert set(policy.given) <= set(oracle.known(oracle.model[name], strategy.memory))
        values = strategy.options[name].values
        picked = np.take_along_axis(values, np.asarray(policy.codes)[..., None], -1)[..., 0]
        assert not (picked < values.max(axis=-1) - 1e-10).any()
    if strategy.next and not strategy.policy[strategy.next].given:
        assert strategy.options[strategy.next][strategy.action] == pytest.approx(best, abs=1e-10)


@pytest.mark.parametrize("with_case", [False, True])
@pytest.mark.parametrize(("memory", "constrained"), MODES)
def test_the_best_of_all_policies(memory, constrained, with_case):
    found = [x for seed in SEEDS if (x := solved(seed, memory, constrained, with_case))]
    assert len(found) > len(SEEDS) / 4
    for each in found:
        check_exact(*each)


@pytest.mark.parametrize("memory", ["full", "limited"])
def test_the_ways_for_large_tables_agree(memory, monkeypatch):
    monkeypatch.setattr(relevance, "_FEW_STATES", 0)
    monkeypatch.setattr(relevance, "_MOST_LARGER", 0)
    for limit in "_FEW_TIED", "_CHEAP", "_MOST_COSTLIER":
        monkeypatch.setattr(expectation, limit, 0)
    monkeypatch.setattr(restrictions, "_MOST_SPELLED_OUT", 0)
    for seed in SEEDS:
        if found := solved(seed, memory, seed % 2, with_case=seed % 3 == 0):
            assert found[0].expected_utility == pytest.approx(found[2], abs=1e-10)


@pytest.mark.parametrize(("memory", "constrained"), MODES)
def test_the_network_has_the_expected_utility(memory, constrained):
    for seed in SEEDS[::2]:
        if found := solved(seed, memory, constrained):
            strategy, oracle, best = found
            utilities = oracle.model.utilities
            total = sum(
                (js.joint(strategy.network, u.parents).values * u.table).sum() for u in utilities
            )
            assert total == pytest.approx(best, abs=1e-10)


def test_improved_policies_are_worth_what_is_said_and_no_one_can_be_bettered(monkeypatch):
    monkeypatch.setattr(schedule, "MOST_COMMITTED", 0)
    found = [x for seed in SEEDS if (x := solved(seed, "limited", False)) and not x[0].exact]
    assert len(found) > 2
    for strategy, oracle, best in found:
        assert oracle.value_of(strategy) == pytest.approx(strategy.expected_utility, abs=1e-10)
        assert strategy.expected_utility <= best + 1e-10
        assert "Not exact" in str(strategy)
        for name, policy in strategy.policy.items():
            values = strategy.options[name].values
            picked = np.take_along_axis(values, np.asarray(policy.codes)[..., None], -1)[..., 0]
            assert not (picked < values.max(axis=-1) - 1e-9).any()


@pytest.mark.parametrize(("memory", "constrained"), MODES)
def test_a_table_agrees_with_its_rows(memory, constrained):
    for seed in SEEDS[::3]:
        if not solved(seed, memory, constrained):
            continue
        model = random_diagram(seed, memory, constrained)
        cases = [random_case(model, 1000 * seed + row) for row in range(6)]
        cases = [{k: x for k, x in case.items() if isinstance(x, str)} for case in cases] * 2
        table = js.decide(model, cases, memory=memory, impossible="nan")
        frame = table.to_frame()
        for row, case in enumerate(cases[:6]):
            one = js.decide(model, case, memory=memory, impossible="nan")
            own = one.to_frame().select_dtypes(float)
            np.testing.assert_allclose(frame.loc[[row + 6], own.columns], own, atol=1e-10)
            assert (table.next[row], table.action[row]) == (one.next, one.action)
        for name in table.policy:
            assert table.options[name].values.shape[:-1] == table.policy[name].codes.shape


@pytest.mark.parametrize("memory", ["full", "limited"])
def test_side_effects_follow_the_conditioned_strategy(memory):
    for seed in SEEDS:
        if found := solved(seed, memory, True):
            _, oracle, best = found
            effects = js.side_effects(oracle.model, memory=memory)
            assert effects.loss == pytest.approx(
                best - oracle.value_of(effects.conditioned), abs=1e-9
            )
            plain = Enumeration(oracle.model, conditioned=True)
            seeming = (
                plain.best(memory)
                if effects.conditioned.exact
                else plain.value_of(effects.conditioned)
            )
            assert np.nan_to_num(
                effects.conditioned.expected_utility, nan=-np.inf
            ) == pytest.approx(seeming, abs=1e-9)
