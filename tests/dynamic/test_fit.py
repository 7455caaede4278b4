"""A dynamic fit must end where that of the unrolled network with tied tables does."""

import jax
import numpy as np
import optax
import pytest

import jaxshield as js
from tests.dynamic.models import MOVES, SIGNS, YN, chain, draw, pumps, unrolled
from tests.learn.fitting.conftest import quick_compiles  # noqa: F401 (a fixture)

STEPS = 3
GUESS = chain(np.array([[0.6, 0.4], [0.3, 0.7]]), np.array([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]]))


def sequences(net, count=300, blank=0.0, **more):
    lengths = np.random.default_rng(1).integers(1, STEPS + 1, count)
    return js.Sequences(net.names, draw(net, count, STEPS, blank=blank), lengths, **more)


def fit_unrolled(net, data, **options):
    own = {node.name for node in net.first}
    tied = [[f"{name}[{t}]" for t in range(name in own, STEPS)] for name in net.names]
    if "targets" in options:
        options["targets"] = [f"{options['targets']}[{t}]" for t in range(STEPS)]
    return js.fit(net.unroll(STEPS), unrolled(data), tied=tied, **options)


def assert_same(ours, theirs, atol=1e-3):
    assert ours.history[-1] == pytest.approx(theirs.history[-1], abs=1e-4)
    assert ours.log_likelihood == pytest.approx(theirs.log_likelihood, abs=0.05)
    found = jax.tree.leaves(ours.network.unroll(STEPS)), jax.tree.leaves(theirs.network)
    for one, other in zip(*found, strict=True):
        np.testing.assert_allclose(one, other, atol=atol)


def test_counts_are_those_of_the_pairs_of_steps():
    data = js.Sequences(
        ["State", "Sign"], [[[0, 0], [0, 1], [1, 2]], [[1, 2], [1, 0]]], weights=[1, 3]
    )
    fit = js.fit(chain(None, None, None), data)
    assert fit.method == "counts"
    assert fit.network["State"].table.tolist() == [[0.5, 0.5], [0, 1]]
    assert fit.network.first[0].table.tolist() == [0.25, 0.75]
    assert np.allclose(fit.network["Sign"].table, [[0.5, 0.5, 0], [3 / 7, 0, 4 / 7]])
    logs = js.log_evidence(fit.network.unroll(3), unrolled(data))
    assert fit.log_likelihood == pytest.approx(logs @ [1, 3])


def test_a_stand_in_takes_step_0_from_a_node_that_does_not_look_back():
    net = js.DynamicNetwork([js.Node("A", YN)], first=[js.Node("A", YN)])
    fitted = js.fit(net, {"A": ["yes", "no", "no"]}).network
    assert (fitted.first[0].table.tolist(), fitted["A"].table.tolist()) == ([1, 0], [0, 1])


def test_em_through_blanks_weights_and_likelihoods():
    rng = np.random.default_rng(0)
    likelihoods = {"State": js.Likelihood(rng.random((300, STEPS, 2)))}
    data = sequences(chain(), blank=0.3, weights=rng.integers(0, 3, 300), likelihoods=likelihoods)
    fit = js.fit(GUESS, data, pseudocount=1)
    assert fit.method == "em" and fit.converged and (np.diff(fit.history) > -1e-9).all()
    assert_same(fit, fit_unrolled(GUESS, data, pseudocount=1))


def test_em_recovers_a_planted_chain_from_its_signs_alone():
    data = js.Sequences(["Sign"], draw(chain(), 1500, 30, ["Sign"]))
    net = js.fit(chain(None, None, None), data, restarts=2, tolerance=1e-3).network
    order = np.argsort(net["Sign"].table[:, 2])
    np.testing.assert_allclose(net["Sign"].table[order], SIGNS, atol=0.03)
    np.testing.assert_allclose(net["State"].table[np.ix_(order, order)], MOVES, atol=0.03)


def test_constraints_need_gradients():
    data = sequences(pumps(), blank=0.2)
    fit = js.fit(pumps(1), data, pseudocount=1)
    assert fit.method == "gradient" and fit.converged
    assert_same(fit, fit_unrolled(pumps(1), data, pseudocount=1))
    with pytest.raises(js.OptionError, match=r"biased for 'A', 'B', 'A\[0\]', 'B\[0\]'"):
        js.fit(pumps(1), data, method="em")


def test_em_fits_a_noisy_table_beside_frozen_constrained_ones():
    data, net = sequences(pumps(), blank=0.2), pumps()
    fit = js.fit(net, data, frozen=["A", "B"])
    assert fit.method == "em"
    assert all(fit.network.initial[name].table is net.initial[name].table for name in "AB")
    frozen = [f"{name}[{t}]" for name in "AB" for t in range(STEPS)]
    tied = [["Alarm[1]", "Alarm[2]"]]
    assert_same(fit, js.fit(net.unroll(STEPS), unrolled(data), frozen=frozen, tied=tied))


def test_a_conditional_loss():
    options = {"loss": "conditional", "targets": "State", "pseudocount": 1}
    data = sequences(chain(), blank=0.1)
    assert_same(js.fit(GUESS, data, **options), fit_unrolled(GUESS, data, **options), atol=1e-2)


def test_a_squared_loss_is_that_of_the_shown_steps():
    data = sequences(chain(), blank=0.1)
    fit = js.fit(GUESS, data, loss="squared", targets="State", max_iterations=3)
    signs = unrolled(js.Sequences(["Sign"], data.codes[..., 1:], data.lengths))
    beliefs = js.marginals(fit.network.unroll(STEPS), signs)
    errors = 0
    for step, shown in enumerate(data.codes[..., 0].T):
        known = (shown >= 0) & (step < data.lengths)
        errors += ((beliefs[f"State[{step}]"] - np.eye(2)[shown])[known] ** 2).sum()
    assert fit.history[0] < fit.history[-1] == pytest.approx(-errors)


def test_a_wide_shield_is_fitted_without_tracing(monkeypatch):
    monkeypatch.setattr("jaxshield.learn.fitting.losses.TracedLoss.__call__", None)
    rng, states = np.random.default_rng(0), range(65)
    nodes = [js.Node(n, YN, [js.previous(n.lower())], rng.dirichlet([3, 3], 65)) for n in "AB"]
    causes = [js.Node(name, states, table=np.full(65, 1 / 65)) for name in "ab"]
    first = [js.Node(name, YN, table=[0.5, 0.5]) for name in "AB"]
    net = js.DynamicNetwork(nodes + causes, first, [js.at_least_one(["A", "B"], "yes")])
    data = js.Sequences(net.names, [[[0, 0, 3, 9], [0, 1, 3, 9], [1, 0, 3, 9], [0, 0, 0, 0]]])
    fit = js.fit(net, data, frozen=["a", "b", "A[0]", "B[0]"])
    # The three allowed pairs are equally likely after (3, 9) only if both tables say a half.
    assert [fit.network["A"].table[3, 0], fit.network["B"].table[9, 0]] == pytest.approx(
        [0.5, 0.5], abs=1e-3
    )


def test_a_fitted_table_loses_the_experience_of_the_old_one():
    net = chain().replace(nodes=[node.replace(experience=5) for node in chain().nodes])
    fitted = js.fit(net, {"State": ["good", "worn"], "Sign": ["hum"] * 2}, frozen="Sign").network
    assert fitted["State"].experience is None and fitted["Sign"].experience.tolist() == [5, 5]


def test_learned_weights_end_where_no_change_of_them_gains():
    def with_weights(net, weights):
        return net.replace(constraints=[js.Constraint(["A", "B"], weights)])

    data = sequences(with_weights(pumps(), [[1, 3], [2, 0.5]]), blank=0.2)
    fit = js.fit(with_weights(pumps(), np.ones((2, 2))), data, frozen=["A", "B", "Alarm"])
    weights = fit.network.constraints[0].table
    for change in 0.01 * np.vstack([np.eye(4), -np.eye(4)]):
        moved = with_weights(fit.network, weights * np.exp(change.reshape(2, 2)))
        assert js.log_evidence(moved.unroll(STEPS), unrolled(data)).sum() < fit.log_likelihood


def test_mini_batches_are_of_sequences():
    data = sequences(chain())
    fit = js.fit(GUESS, data, batch_size=150, optimizer=optax.adam(0.1), max_iterations=40)
    assert fit.log_likelihood == pytest.approx(js.fit(GUESS, data).log_likelihood, abs=0.5)


def test_an_own_loss_gets_the_network_and_sequences():
    def loss(net, batch):
        return -jax.numpy.log(net.first[0].table[batch.codes[:, 0, 0]]) @ batch.lengths

    data = js.Sequences(["State"], [[[0], [0], [1]], [[1]]])
    assert js.fit(GUESS, data, loss=loss).network.first[0].table[0] == pytest.approx(0.75, abs=1e-3)


def test_a_loss_of_the_network_alone_needs_no_data():
    fit = js.fit(chain(), None, loss=lambda net: (net["State"].table[0, 0] - 0.5) ** 2)
    assert fit.network["State"].table[0, 0] == pytest.approx(0.5, abs=1e-3)


def test_names_mean_both_tables_unless_they_say_which():
    data = js.Sequences(["State"], [[[0], [1], [1]]])

    def tables(**options):
        net = js.fit(chain(), data, **options).network
        return net.first[0].table[0], net["State"].table[0, 0]

    assert tables(frozen="State") == (0.6, 0.9)
    assert tables(frozen="State[0]") == (0.6, 0)
    assert tables(frozen="State[t]") == (1, 0.9)
    assert tables(pseudocount={"State": 1}) == pytest.approx((2 / 3, 1 / 3))
    assert tables(pseudocount={"State": np.eye(2)}) == (1, 0.5)


def test_written_zeros_stay_unless_they_are_freed():
    net, data = chain(moves=[[1, 0], [0.5, 0.5]]), {"State": ["good", "worn"]}
    with pytest.raises(js.ImpossibleEvidence, match="keep_zeros=False"):
        js.fit(net, data, frozen="Sign")
    assert js.fit(net, data, frozen="Sign", keep_zeros=False).network["State"].table[0, 1] == 1


def test_tied_chains_share_their_stand_ins_too():
    nodes = [js.Node(name, YN, [js.previous(name)]) for name in "AB"]
    net = js.DynamicNetwork(nodes, [js.Node(name, YN) for name in "AB"])
    fit = js.fit(net, {"A": ["yes", "yes"], "B": ["no", "yes"]}, tied=[["A", "B"]])
    assert fit.network["B"].table.tolist() == [[1, 0], [1, 0]]
    assert fit.network.first[0].table.tolist() == [0.5, 0.5]


def test_what_the_data_lacks_is_reported(tmp_path):
    fit = js.fit(chain(None, None, None), {"State": ["good", "good"], "Sign": ["hum", "hum"]})
    assert fit.unseen == {"State": [("worn",)], "Sign": [("worn",)]}
    assert "no data for State given (State[t-1])" in str(fit)
    js.save(fit.network, tmp_path / "fitted.json")
    again = js.fit(js.load(tmp_path / "fitted.json"), {"State": ["worn"], "Sign": ["quiet"]})
    assert again.network.first[0].table.tolist() == [0, 1]


def test_impossible_sequences_are_named_or_dropped():
    net = chain(moves=[[0.5, 0.5], [0, 1]])
    states = ["good", "worn", "worn", "good"]
    table = {"unit": list("aabb"), "State": states, "n": [2, 2, 1, 1]}
    with pytest.raises(
        js.ImpossibleEvidence, match=r"1 sequences .* The first, 'b', fails at its step 1"
    ):
        js.fit(net, table, sequence="unit", weights="n")
    assert js.fit(net, table, sequence="unit", weights="n", impossible="drop").dropped == (1,)
    with pytest.raises(js.EvidenceError, match="row 1, the weight differs"):
        js.fit(net, table | {"n": [1, 2, 1, 1]}, sequence="unit", weights="n")


@pytest.mark.parametrize("packed", [False, True])
def test_logits_hold_each_table_once(packed):
    net = pumps()
    logits = js.to_logits(net, packed=packed)
    assert packed or list(logits) == ["Alarm", "A", "B", "Alarm[0]", "A[0]", "B[0]"]
    back = js.from_logits(pumps(1), logits)
    assert all(map(np.allclose, jax.tree.leaves(back), jax.tree.leaves(net)))


def test_a_gradient_by_the_logits_is_counts_less_their_expectation():
    data = js.Sequences(["State"], [[[0], [1], [1]]])
    gradient = jax.grad(lambda x: js.log_evidence(js.from_logits(chain(), x), data).sum())
    slopes = jax.jit(gradient)(js.to_logits(chain()))
    np.testing.assert_allclose(slopes["State[0]"], [0.4, -0.4], atol=1e-5)
    np.testing.assert_allclose(slopes["State"], [[0, 1], [0, 1]] - MOVES, atol=1e-5)
