import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxshield as js

YES_NO = ["yes", "no"]


def causes_of(table, priors):
    causes = [js.Node(f"C{i}", YES_NO, table=[p, 1 - p]) for i, p in enumerate(priors)]
    return js.Network([*causes, js.Node("E", YES_NO, [cause.name for cause in causes], table)])


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    priors, strengths = rng.uniform(0, 0.004, 1000), rng.uniform(0.1, 0.9, 1000)
    off = 0.99 * np.prod(1 - priors * strengths)
    return causes_of(js.noisy_or(strengths, 0.01), priors), priors, strengths, off


def test_noisy_or_follows_its_formula():
    net = causes_of(js.noisy_or([0.8, 0.5], leak=0.1), [0.5, 0.5])
    rows = [{"C0": a, "C1": b} for a in YES_NO for b in YES_NO]
    assert_allclose(js.marginals(net, rows)["E", "no"], [0.09, 0.18, 0.45, 0.9])


def test_noisy_max_takes_the_highest_state_in_the_order_given():
    links = [[[0.5, 0.2, 0.3], [0, 1, 0]], [[0.1, 0.5, 0.4], [0, 1, 0]]]
    table = js.noisy_max(links, order=["none", "mild", "severe"])
    causes = [js.Node(name, YES_NO, table=[1, 0]) for name in "AB"]
    net = js.Network([*causes, js.Node("E", ["severe", "none", "mild"], ["A", "B"], table)])
    assert_allclose(js.marginals(net)["E"], [0.55, 0.1, 0.35])


def test_a_thousand_parents(wide):
    net, priors, strengths, off = wide
    found = js.marginals(net, {"E": "yes"})
    off_given_cause = off * (1 - strengths) / (1 - priors * strengths)
    assert_allclose(found.packed[:-2:2], priors * (1 - off_given_cause) / (1 - off))
    assert found.log_evidence == pytest.approx(np.log(1 - off))


def test_a_thousand_parents_are_sampled(wide):
    net, _, _, off = wide
    assert js.sample(net, 10_000).codes[:, -1].mean() == pytest.approx(off, abs=0.02)
    found = js.marginals(net, {"E": "yes"}, nodes="C0", method="sampling", samples=10_000)
    assert np.exp(found.log_evidence) == pytest.approx(1 - off, abs=0.02)


def test_a_thousand_parents_have_derivatives(wide):
    net, priors, strengths, off = wide
    slopes = js.sensitivity(net, "E", "yes")["E"]
    assert_allclose(slopes[:-1:2, 0], off * priors / (1 - priors * strengths))
    assert slopes[-1, 0] == pytest.approx(off / 0.99)


def test_a_thousand_parents_explain_an_absent_effect(wide):
    net, priors, _, _ = wide
    found = js.most_probable(net, {"E": "no"})
    assert set(found.states.values()) == {"no"}
    assert found.log_probability == pytest.approx(np.log(0.99) + np.log1p(-priors).sum())


def test_a_tiny_chance_of_the_effect_keeps_its_digits():
    net = causes_of(js.noisy_or([1e-30, 3e-30]), [1, 1])
    for method in "exact", "sampling":
        found = js.marginals(net, {"E": "yes"}, method=method)
        assert found.log_evidence == pytest.approx(np.log(4e-30))


def test_strengths_can_be_traced():
    def chance(strengths):
        return js.marginals(causes_of(js.noisy_or(strengths), [0.5, 0.2]))["E", "yes"]

    assert_allclose(jax.jit(jax.grad(chance))(np.array([0.8, 0.5])), [0.45, 0.12], rtol=1e-5)


def test_on_names_the_active_state():
    table = js.noisy_or([0.8], on={"A": ["mid", "high"], "E": "bad"})
    cause = js.Node("A", ["low", "mid", "high"], table=[0.5, 0.3, 0.2])
    effect = js.Node("E", ["good", "bad"], ["A"], table)
    assert js.marginals(js.Network([cause, effect]))["E", "bad"] == pytest.approx(0.4)
    with pytest.raises(js.ModelError, match="means 'on'"):
        js.Network([cause, effect.replace(table=js.noisy_or([0.8]))])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.noisy_or([0.5]), "one strength for each"),
        (lambda: js.noisy_or([0.5, 1.5]), "from 0 to 1"),
        (lambda: js.noisy_max([np.eye(2)]), "one link for each"),
        (lambda: js.noisy_max([np.eye(2)] * 2, order=["no"]), "order each"),
    ],
)
def test_bad_tables_are_refused(make, message):
    with pytest.raises(js.ModelError, match=message):
        causes_of(make(), [0.5, 0.5])
