"""Anti-networks for wide groups of any shape, against the causes' prior and exact shields."""

from itertools import pairwise

import numpy as np
import pytest

import jaxshield as js
from jaxshield.shielding.fitted.chains import contraction
from jaxshield.shielding.fitted.features import ParentSets
from jaxshield.shielding.groups.base import Base
from tests.shielding.fitted.test_sampled import parents, shift, variation
from tests.shielding.models import effects, random_constrained, rare, star


def group(n, low, high, rules):
    rng = np.random.default_rng(n)
    priors = rng.uniform(0.3, 0.7, n)
    net = star(priors, rng.uniform(low, high, (n, 2)), js.at_least_one)
    return net.replace(constraints=rules), priors


def neighbours(n, table):
    return [js.Constraint(pair, table) for pair in pairwise(effects(n))]


def row(n):
    return group(n, 0.05, 0.5, neighbours(n, [[0, 1], [1, 1]]))


def equal(n):
    return group(n, 0.2, 0.8, [js.all_equal(effects(n))])


def sorted_row(n):
    return group(n, 0.3, 0.7, neighbours(n, [[1, 0], [1, 1]]))


@pytest.mark.parametrize(
    ("make", "part"), [(row, "children of"), (equal, "counter"), (sorted_row, "chain")]
)
def test_the_shape_follows_the_constraints(make, part, tmp_path):
    net, priors = make(24)
    with pytest.raises(js.TooLarge, match=r"tolerance=0\.1"):
        js.shield(net)
    result = js.shield(net, tolerance=0.1)
    (account,) = result.groups
    assert account.method == "anti-network" and part in account.note and not result.certified
    js.save(result.network, tmp_path / "shielded.json")
    loaded, conditioned = js.load(tmp_path / "shielded.json"), js.condition(net)
    assert shift(loaded, priors) < shift(conditioned, priors) / 100
    assert variation(loaded, priors) < variation(conditioned, priors) / 100
    # The probability of any state of the causes is their prior, as closely as the error says.
    for state, chances in {"yes": priors, "no": 1 - priors}.items():
        found = js.log_evidence(loaded, dict.fromkeys(parents(24), state))
        assert abs(found - np.log(chances).sum()) <= np.log1p(result.error)


def test_a_small_version_has_the_error_that_enumeration_shows():
    net, _ = row(13)
    result = js.shield(net, "anti-network", tolerance=0.1)
    ratios = np.divide(*[js.joint(x, parents(13)).values for x in (result.network, net)])
    assert 0 < result.error == pytest.approx(ratios.max() / ratios.min() - 1, rel=1e-6)
    assert not result.certified


def test_states_that_are_too_many_to_list_can_be_excluded():
    """A node needs its cause. With no cause on in either count, the rules cannot hold."""
    rules = [js.at_least_one(part, "yes") for part in (effects(24)[:16], effects(24)[8:])]
    priors = np.full(24, 0.15)
    net = star(priors, rare(24)[1] * [4, 0], js.at_least_one).replace(constraints=rules)
    with pytest.raises(js.TooLarge, match='unsatisfiable="exclude" and fit'):
        js.shield(net, tolerance=0.1)
    result = js.shield(net.replace(unsatisfiable="exclude"), tolerance=np.inf)
    kept = 1 - 2 * 0.85**16 + 0.85**24
    assert result.excluded == pytest.approx(1 - kept, abs=0.02) and not result.certified
    expected = 0.15 / kept * np.repeat([1 - 0.85**16, 1, 1 - 0.85**16], 8)
    assert shift(result.network, expected) < shift(js.condition(net), expected) / 30


@pytest.mark.parametrize("seed", range(12))
def test_responses_and_matrices_give_f(seed):
    """These have arcs among effect nodes, shared parents, many states, zeros and noisy tables."""
    for problem in Base.of(random_constrained(seed)).problems:
        states = np.argwhere(problem.log_f > -np.inf)
        if not states.size:
            continue
        families, log_f = ParentSets(problem), problem.log_f[tuple(states.T)]
        rows = families.rows(states)
        if links := contraction(families):
            product = np.ones((len(states), 1, 1))
            for family, matrices in links:
                product = product @ matrices[rows[family]]
            assert np.ptp(np.log(product.ravel()) - log_f) < 1e-9
        for family, own in enumerate(families.split(families.responses(states))):
            others = np.delete(rows, family, axis=0)
            first, second = np.nonzero((others[:, :, None] == others[:, None]).all(axis=0))
            found = own[rows[family, second], first]
            np.testing.assert_allclose(found, log_f[second] - log_f[first], atol=1e-6)
