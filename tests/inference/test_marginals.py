"""marginals, joint, log_evidence and log_partition: values, evidence and transformations."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxshield as js
from tests import oracle
from tests.inference.models import MODELS, binary, each, model, possible_case


@each(MODELS)
def test_one_case_agrees_with_enumeration(kind, seed):
    net = model(kind, seed)
    case = possible_case(net, seed)
    table, log_evidence = oracle.posterior(net, case)
    found = js.marginals(net, case)
    for name in net.names:
        assert_allclose(found[name], oracle.project(net, table, [name]), atol=1e-12)
    names = ["N6", "N1", next(name for name in [*case, "N0"] if name not in ("N6", "N1"))]
    together = js.joint(net, names, case)
    assert_allclose(together.values, oracle.project(net, table, names), atol=1e-12)
    for value in found.log_evidence, together.log_evidence, js.log_evidence(net, case):
        assert_allclose(value, log_evidence, atol=1e-12)
    mass = oracle.enter(net, oracle.joint(net), case).sum()
    assert_allclose(js.log_partition(net, case), np.log(mass), atol=1e-12)
    assert found.exact and together.exact


@each(MODELS, seeds=2)
def test_a_table_with_blanks_and_impossible_rows(kind, seed):
    net = model(kind, seed)
    rows = oracle.random_rows(seed, net, 12)
    tables, logs = zip(*[oracle.posterior(net, row) for row in rows], strict=True)
    found = js.marginals(net, rows, nodes=["N4", "N0"], impossible="nan")
    assert list(found) == ["N4", "N0"]
    assert_allclose(found["N4"], [oracle.project(net, t, ["N4"]) for t in tables], atol=1e-12)
    together = js.joint(net, ["N5", "N2"], rows, impossible="nan").values
    assert_allclose(together, [oracle.project(net, t, ["N5", "N2"]) for t in tables], atol=1e-12)
    assert_allclose(js.log_evidence(net, rows), logs, atol=1e-12)


def test_a_table_of_likelihoods():
    net, weights = model("constrained", 0), np.random.default_rng(0).random((4, 3))
    weights = weights[:, : len(net["N4"].states)]
    found = js.marginals(net, {"N4": js.Likelihood(weights), "N6": "s0"})
    for row, own in enumerate(weights):
        expected = oracle.marginals(net, {"N4": js.Likelihood(own), "N6": "s0"})
        assert_allclose(found["N3"][row], expected["N3"])


QUERIES = {
    "marginals": lambda net, *a, **k: js.marginals(net, *a, nodes="C", **k)["C"],
    "sampling": lambda net, *a, **k: js.marginals(net, *a, method="sampling", **k)["C"],
    "joint": lambda net, *a, **k: js.joint(net, "C", *a, **k).values,
    "most_probable": lambda net, *a, **k: js.most_probable(net, *a, nodes="C", **k).log_probability,
    "sensitivity": lambda net, *a, **k: js.sensitivity(net, "C", 1, *a, **k)["C"],
    "mutual_information": lambda net, *a, **k: js.mutual_information(net, "C", *a, **k)["A"],
    "sample": lambda net, *a, **k: np.where(js.sample(net, 1, *a, **k).codes < 0, np.nan, 0),
}
APART = js.Network([binary("A", [], 0.3), binary("B", ["A"], [0, 0.6]), binary("C", [], 0.25)])


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_impossible_evidence_is_reported_in_a_part_that_was_not_asked_about(query):
    rows = [{"A": 1, "B": 1}, {"A": 0, "B": 1}]
    with pytest.raises(js.ImpossibleEvidence, match="A=0"):
        query(APART, rows[1])
    with pytest.raises(js.ImpossibleEvidence) as caught:
        query(APART, rows)
    assert caught.value.rows == (1,)
    found = query(APART, rows, impossible="nan")
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()
    assert np.isnan(query(APART, rows[1], impossible="nan")).all()
    with pytest.raises(js.ImpossibleEvidence, match="likelihoods"):
        query(APART, {"B": js.Likelihood([0, 0])})
    with pytest.raises(js.ImpossibleEvidence, match="model itself"):
        query(APART.replace(findings=rows[1]))


@pytest.mark.parametrize("query", QUERIES.values(), ids=QUERIES)
def test_no_rows_and_bad_arguments(query):
    assert len(query(APART, js.Cases(["A"], np.zeros((0, 1), int)))) == 0
    assert len(query(APART, [{"id": 7, "A": 1}], ignore=["id"], dtype="float32")) == 1
    with pytest.raises(js.OptionError, match="memory_limt"):
        query(APART, memory_limt=1e9)
    with pytest.raises(js.OptionError, match="impossible"):
        query(APART, impossible="skip")
    with pytest.raises(js.ModelError, match="has no table"):
        query(js.Network([js.Node("C", [0, 1])]))
    with pytest.raises(js.ModelError, match="Expected a Network"):
        query("asia.bif")


def test_blanks_are_summed_out():
    chain = [binary("A", [], 0.25), binary("B", ["A"], [0.4, 0.8]), binary("C", ["B"], [0.1, 0.7])]
    scores = js.log_evidence(js.Network(chain), [{"A": 1, "C": 1}, {"C": 1}, {}])
    assert_allclose(np.exp(scores), [0.145, 0.4, 1])
    assert_allclose(np.exp(js.log_evidence(APART, [{"A": 0, "B": 1}, {"A": 1, "B": 1}])), [0, 0.18])


def test_a_label_is_never_read_as_a_position():
    lamp = js.Node("Lamp", ["True", "False"], table=[0.2, 0.8])
    net = js.Network([lamp, binary("Glow", ["Lamp"], [0.9, 0.3])])
    assert js.marginals(net, {"Lamp": True})["Glow", 1] == pytest.approx(0.9)
    assert js.joint(net, ["Glow", "Lamp"])[1, True] == pytest.approx(0.18)
    assert js.marginals(js.do(net, {"Lamp": True}))["Glow", 1] == pytest.approx(0.9)
    with pytest.raises(js.EvidenceError, match="'True', 'False'"):
        js.marginals(net, {"Lamp": 1})


def test_a_loop_is_solved_exactly():
    sides = [binary("B", ["A"], [0.1, 0.9]), binary("C", ["A"], [0.2, 0.8])]
    last = binary("D", ["B", "C"], [[0.05, 0.1], [0.1, 0.95]])
    found = js.marginals(js.Network([binary("A", [], 0.4), *sides, last]))
    assert found["D", 1] == pytest.approx(0.333)


def test_results_print_pickle_and_become_frames():
    found, together = js.marginals(APART, {"B": 0}), js.joint(APART, ["B", "A"], [{}, {"B": 0}])
    assert repr(found).splitlines()[-1] == "  C  0: 0.75, 1: 0.25"
    assert repr(js.marginals(APART, [{}, {}])) == "Marginals(nodes: 3, rows: 2)"
    assert pickle.loads(pickle.dumps(found)).to_frame()["C", 1].tolist() == [0.25]
    assert_allclose(pickle.loads(pickle.dumps(together)).to_frame()[1, 1], [0.18, 0])
    assert_allclose(together[0, 1], [0.12, 0.12 / 0.82])
    assert repr(together) == "Joint(['B', 'A'], shape: (2, 2, 2))"


def test_a_joint_refuses_bad_nodes_and_a_table_too_large():
    with pytest.raises(js.ModelError, match="duplicate"):
        js.joint(APART, ["A", "a"])
    with pytest.raises(js.ModelError, match="at least one"):
        js.joint(APART, [])
    with pytest.raises(js.ModelError, match="one label for each"):
        js.joint(APART, ["A", "B"])[0]
    coins = js.Network([binary(f"X{i}", [], 0.5) for i in range(80)])
    with pytest.raises(js.TooLarge, match="fewer nodes"):
        js.joint(coins, coins.names)


@pytest.mark.parametrize("kind", ["everything", "markov"])
def test_jit_and_vmap_give_the_ordinary_answers(kind):
    net = model(kind, 0)
    cases = js.encode(net, [possible_case(net, seed, soft=False) for seed in range(3)])

    def ask(net, cases):
        return js.marginals(net, cases), js.joint(net, ["N4", "N1"], cases)

    expected = jax.tree.leaves(ask(net, cases))
    found = jax.tree.leaves(jax.jit(jax.vmap(ask, in_axes=(None, 0)))(net, cases))
    for ours, theirs in zip(found, expected, strict=True):
        assert isinstance(ours, jax.Array) and ours.dtype == np.float32
        assert_allclose(ours, theirs, atol=2e-5)


def test_the_gradient_of_log_partition_gives_the_marginals_of_the_factors():
    net = model("markov", 1)
    with jax.enable_x64(True):
        slopes = jax.tree.leaves(jax.jit(jax.grad(js.log_partition))(net))
    for (names, table), slope in zip(net.factors, slopes, strict=True):
        expected = oracle.project(net, oracle.posterior(net)[0], names)
        assert_allclose(table * np.asarray(slope), expected, atol=1e-12)


def test_a_traced_code_out_of_range_gives_nan():
    ask = jax.jit(lambda codes: js.joint(APART, ["B", "C"], js.Cases(["A"], codes)).values)
    found = np.asarray(ask(np.array([[1], [2]])))
    assert found[0, 1, 1] == pytest.approx(0.15) and np.isnan(found[1]).all()


@pytest.mark.parametrize("name", ["mutual_information", "sensitivity"])
def test_queries_that_need_values_refuse_tracers(name):
    with pytest.raises(js.OptionError, match="cannot run under"):
        jax.jit(QUERIES[name])(APART)
