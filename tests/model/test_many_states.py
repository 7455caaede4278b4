"""A noisy-max of many states, whose helpers compare digits, against its full table."""

import numpy as np
import pytest

import jaxshield as js
from jaxshield.model import expansion

STATES = 11


@pytest.fixture(autouse=True)
def by_digits(monkeypatch):
    monkeypatch.setattr(expansion, "_MOST_WHOLE_STATES", 4)
    monkeypatch.setattr("jaxshield.formats.writing.plain_tables.PLAIN_ENTRIES", 0)


def networks():
    rng = np.random.default_rng(0)
    links, leak = rng.dirichlet(np.ones(STATES), (2, 2)), rng.dirichlet(np.ones(STATES))
    order, full = rng.permutation(STATES).tolist(), np.zeros((2, 2, STATES))
    for a, b, c in np.ndindex(STATES, STATES, STATES):
        full[..., max(a, b, c, key=order.index)] += (
            np.outer(links[0, :, a], links[1, :, b]) * leak[c]
        )
    causes = [js.Node(name, ["yes", "no"], table=[0.3, 0.7]) for name in "AB"]
    tables = js.noisy_max(links, leak, order=order), full
    return [js.Network([*causes, js.Node("E", range(STATES), ["A", "B"], t)]) for t in tables]


@pytest.mark.parametrize("evidence", [{}, {"E": 3}])
def test_queries_shields_and_files(evidence, tmp_path):
    for rules in [], [js.at_least_one({"E": [3, 4]})]:
        noisy, full = (net.replace(constraints=rules) for net in networks())
        js.save(js.shield(noisy).network, tmp_path / "a.bif")
        right = js.marginals(full, evidence).packed
        for net in noisy, js.load(tmp_path / "a.bif"):
            np.testing.assert_allclose(
                js.marginals(net, evidence, nodes=list("ABE")).packed, right, atol=1e-12
            )


def test_a_fit_finds_the_links():
    rows = [{"A": a, "B": "no", "E": e} for a, e in [("yes", 2), ("no", 7)]]
    fitted = js.fit(networks()[0], rows, frozen=["A", "B"])
    assert fitted.log_likelihood == pytest.approx(np.log(0.3 * 0.7**3), abs=1e-3)
