"""Arrays of labels, likelihoods in logs and in blocks, and `one_of`, against enumeration."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest

import jaxshield as js
from jaxshield import Likelihood
from tests import oracle

RNG = np.random.default_rng(0)
STATES = {"A": [5, 0, 2], "B": ["x", "y", "z"], "C": ["z", "x", "y"], "D": [True, False]}
PARENTS = {"A": [], "B": ["A"], "C": ["A"], "D": ["B", "C"]}
NET = js.Network(
    [
        js.Node(
            name,
            states,
            PARENTS[name],
            oracle.random_table(RNG, [len(STATES[n]) for n in [*PARENTS[name], name]]),
        )
        for name, states in STATES.items()
    ]
)
RULED = NET.replace(constraints=[js.at_least_one(["B", "C"], "x")])
LOGS = RNG.normal(size=(4, 2, 3))
LABELS = [2, None, 5, 0]
MIXED = {"A": LABELS, ("B", "C"): Likelihood(log=LOGS), "D": False}


def each_row(labels=LABELS, logs=LOGS):
    """The rows of MIXED in the forms that the oracle takes."""
    return [
        {"B": Likelihood(np.exp(b)), "C": Likelihood(np.exp(c)), "D": False}
        | ({} if label is None else {"A": label})
        for label, (b, c) in zip(labels, logs, strict=True)
    ]


def log_evidence(net, rows):
    return np.array([oracle.posterior(net, row)[1] for row in rows])


@pytest.mark.parametrize("net", [NET, RULED], ids=["plain", "ruled"])
@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-12), ("sampling", 0.02)])
def test_the_forms_mix(net, method, tolerance):
    found = js.marginals(net, MIXED, method=method)
    for name in "ABC":
        expected = [oracle.marginals(net, row)[name] for row in each_row()]
        np.testing.assert_allclose(found[name], expected, atol=tolerance)
    np.testing.assert_allclose(found.log_evidence, log_evidence(net, each_row()), atol=tolerance)


@pytest.mark.parametrize(
    "query",
    [
        lambda evidence: js.joint(RULED, ["A", "B"], evidence).values,
        lambda evidence: js.most_probable(RULED, evidence).codes,
        lambda evidence: js.mutual_information(RULED, "A", evidence)["B"],
        lambda evidence: js.sensitivity(RULED, "B", "x", evidence)["C"],
        lambda evidence: js.marginals(NET, evidence, method="cutset").packed,
        lambda evidence: js.marginals(RULED, evidence, method="loopy").packed,
    ],
)
def test_every_query_answers_each_row_as_it_does_that_case(query):
    blank = [None] * 4
    expected = [query(row) for row in each_row(blank)]
    np.testing.assert_allclose(query(MIXED | {"A": blank}), expected, atol=1e-12)


def test_samples_follow_a_block():
    drawn = js.sample(RULED, 4000, {("B", "C"): Likelihood(log=LOGS[0]), "D": False})
    expected = oracle.marginals(RULED, each_row([None], LOGS[:1])[0])["C"]
    np.testing.assert_allclose(np.bincount(drawn.codes[:, 2]) / 4000, expected, atol=0.03)


@pytest.mark.parametrize(
    "kind",
    [
        list,
        tuple,
        pa.array,
        pd.Series,
        pd.Categorical,
        lambda x: pd.array(x, "Int64"),
        lambda x: np.array(x, object),
        lambda x: list(jnp.array(np.array(x, float))),
        lambda x: np.array(x, float),
        lambda x: np.ma.masked_invalid(np.array(x, float)),
        lambda x: jnp.array(np.array(x, float)),
        lambda x: pytest.importorskip("polars").Series(x),
    ],
)
def test_any_array_holds_labels(kind):
    found = js.log_evidence(NET, MIXED | {"A": kind(LABELS)})
    np.testing.assert_allclose(found, log_evidence(NET, each_row()))


def test_rows_are_matched_by_their_index():
    a = pd.Series(LABELS, index=list("pqrs"))
    b, c = (pd.DataFrame(LOGS[:, i], a.index, STATES[name]) for i, name in enumerate("BC"))
    soft = {"B": Likelihood(log=b[::-1]), "C": Likelihood(log=c.iloc[[1, 2, 3, 0], ::-1])}
    evidence = {"A": a, "D": pd.Series(False, a.index[::-1]), **soft}
    codes = pd.DataFrame({"A": [2, -1, 0, 1], "D": 1}, a.index)
    for given in evidence, js.encode(NET, evidence), js.Cases(["A", "D"], codes, likelihoods=soft):
        found = js.marginals(NET, given)
        np.testing.assert_allclose(found.log_evidence, log_evidence(NET, each_row()))
        assert found.to_frame().index.equals(a.index)
    with pytest.raises(js.EvidenceError, match="'D' has no index"):
        js.marginals(NET, evidence | {"D": [False] * 4})
    with pytest.raises(js.EvidenceError, match="nothing for the data's rows"):
        js.marginals(NET, evidence | {"D": pd.Series([False] * 4)})


def test_a_frame_under_a_tuple_is_matched_by_name_and_by_state():
    frame = pd.DataFrame({n: pd.Series(LOGS[0, i], STATES[n]) for i, n in enumerate("BC")}).T
    evidence = {"A": 2, "D": False, ("B", "C"): Likelihood(log=frame[::-1])}
    assert js.log_evidence(NET, evidence) == pytest.approx(log_evidence(NET, each_row())[0])


def test_ignore_reaches_into_a_block():
    found = js.log_evidence(NET, {("id", "C"): Likelihood(log=LOGS)}, ignore="id")
    np.testing.assert_allclose(found, js.log_evidence(NET, {"C": Likelihood(log=LOGS[:, 1])}))


def test_one_of_adds_up_its_states():
    parts = [log_evidence(NET, [{"B": b, "D": d} for d in (True, False)]) for b in "xz"]
    evidence = {"B": js.one_of({"z", "X"}), "D": np.array([True, False])}
    np.testing.assert_allclose(js.log_evidence(NET, evidence), np.logaddexp(*parts))
    traced = jax.jit(lambda evidence: js.log_evidence(NET, evidence))(evidence)
    np.testing.assert_allclose(traced, np.logaddexp(*parts), rtol=1e-5)


@pytest.mark.parametrize("method", ["exact", "sampling", "loopy"])
@pytest.mark.parametrize("rule", [False, True], ids=["copies", "group"])
def test_logs_keep_their_range(method, rule):
    table = [[0.5, 0.5]] * 2 if rule else np.eye(2)
    nodes = [
        js.Node("A", [0, 1], table=[0.5, 0.5]),
        *(js.Node(name, [0, 1], ["A"], table) for name in "BCD"),
    ]
    net = js.Network(nodes, [js.all_equal(["B", "C", "D"])] * rule)
    logs = np.array([[0, -3000], [-2000, 0], [-2000, 0]]) + 5000.0
    found = js.marginals(net, {("B", "C", "D"): Likelihood(log=logs)}, method=method)
    np.testing.assert_allclose(found["B"], [0, 1], atol=1e-9)
    assert found.log_evidence == pytest.approx(12000 + np.log(0.5), abs=0.03)


def strictly(function):
    def run(*arguments):
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            return function(*arguments)

    return run


@pytest.mark.parametrize("dtype", ["int32", "uint8", "float32", "bfloat16"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["rows", "vmap"])
def test_traced_labels_of_any_type_are_encoded(dtype, transform):
    encode = transform(lambda a, d: js.encode(NET, {"A": a, "D": d}).codes)
    codes = strictly(jax.jit(encode))(np.array([2, 1, 5, 0], dtype), np.zeros(4, bool))
    # 1 is a position, but no label, and gets a code out of range.
    assert np.reshape(codes, (4, 2)).tolist() == [[2, 1], [3, 1], [0, 1], [1, 1]]


@pytest.mark.parametrize(("transform", "dtype"), [(jax.jit, "int32"), (jax.vmap, "float32")])
def test_traced_labels(dtype, transform):
    def query(a, logs, d):
        return js.marginals(RULED, {"A": a, ("B", "C"): Likelihood(log=logs), "D": d})

    found = strictly(transform(query))(jnp.array([2, 1, 5, 0], dtype), LOGS, np.zeros(4, bool))
    expected = log_evidence(RULED, each_row())
    expected[1] = np.nan  # 1 is a position, but no label.
    np.testing.assert_allclose(found.log_evidence, expected, rtol=1e-5)
    assert np.isnan(found["B"]).any(axis=1).tolist() == [False, True, False, False]


def test_traced_and_concrete_values_mix():
    def query(a, b):
        soft = {"B": Likelihood(b), "C": Likelihood(log=LOGS[:, 1] - 1e4)}
        return js.marginals(NET, {"A": a, "D": False, **soft})["C"]

    found = strictly(jax.jit(query))(np.array(LABELS, float), np.exp(LOGS[:, 0]))
    expected = [oracle.marginals(NET, row)["C"] for row in each_row()]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_traced_mask_is_a_likelihood():
    query = strictly(jax.jit(lambda mask: js.log_evidence(NET, {"B": Likelihood(mask)})))
    assert query(np.arange(3) == 1) == pytest.approx(log_evidence(NET, [{"B": "y"}])[0], 1e-5)


def test_the_gradient_by_logs_is_the_posterior():
    cases = js.encode(RULED, MIXED)
    slopes = jax.jit(jax.grad(lambda x: js.log_evidence(RULED, x).sum(), allow_int=True))(cases)
    expected = [oracle.marginals(RULED, row)["C"] for row in each_row()]
    np.testing.assert_allclose(slopes.likelihoods["C"].log, expected, atol=1e-5)


def test_tracing_takes_as_many_operations_for_more_nodes():
    def operations(count):
        names = [f"N{i}" for i in range(2 * count)]
        net = js.Network([js.Node(name, [3, 4], table=[0.5, 0.5]) for name in names])
        evidence = {name: Likelihood(log=np.zeros((5, 2))) for name in names[:count]}
        evidence |= {name: np.full(5, 3) for name in names[count:]}
        return len(jax.make_jaxpr(lambda given: js.log_evidence(net, given))(evidence).eqns)

    assert operations(3) == operations(40)


def test_cases_keep_likelihoods_through_slices_vmap_and_pickling():
    soft = {("B", "C"): Likelihood(log=LOGS), "D": Likelihood([0, 1]), "A": js.one_of([0, 2, 5])}
    cases = js.Cases(["A"], [[2], [-1], [0], [1]], likelihoods=soft)
    expected = log_evidence(NET, each_row())
    for rows in 2, slice(1, 3), [3, 0], np.arange(4) > 1:
        np.testing.assert_allclose(js.log_evidence(NET, cases[rows]), expected[rows])
    np.testing.assert_allclose(js.log_evidence(NET, pickle.loads(pickle.dumps(cases))), expected)
    mapped = strictly(jax.jit(jax.vmap(lambda case: js.log_evidence(NET, case))))(cases)
    np.testing.assert_allclose(mapped, expected, rtol=1e-5)


def test_a_node_may_have_a_code_and_a_likelihood():
    cases = js.Cases(["B"], [[1], [-1]], likelihoods={"B": Likelihood([1, 2, 4])})
    expected = log_evidence(NET, [{"B": Likelihood(w)} for w in ([0, 2, 0], [1, 2, 4])])
    np.testing.assert_allclose(js.log_evidence(NET, cases), expected)
    sampled = js.marginals(NET, cases, method="sampling")
    np.testing.assert_allclose(sampled.log_evidence, expected, atol=0.02)


def test_encoded_likelihoods_are_refused_by_a_network_with_other_states():
    other = js.Network([js.Node("B", ["z", "y", "x"])])
    with pytest.raises(js.EvidenceError, match="coded for the states"):
        js.marginals(other, js.encode(NET, {"B": Likelihood([1, 2, 4])}))


def test_a_table_may_have_no_rows():
    assert js.log_evidence(NET, {"A": [], ("B", "C"): Likelihood(log=LOGS[:0])}).shape == (0,)


def own_loss(net, cases):
    assert cases.likelihoods["B"].log.shape[1:] == (3,)
    return -js.log_evidence(net, cases).sum()


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "gradient"}, {"loss": own_loss}, {"optimizer": optax.adam(0.1)}],
    ids=["em", "gradient", "own", "optax"],
)
def test_fit_takes_likelihoods(options):
    net = js.Network([js.Node(name, STATES[name]) for name in "BC"])
    # Each row all but names its states, so the best tables are the shares of the rows.
    logs = np.where(np.eye(3)[[[0, 1], [1, 1], [2, 0], [0, 2]]], 900.0, 0)
    data = {name: Likelihood(log=logs[:, i]) for i, name in enumerate("BC")}
    result = js.fit(net, data, pseudocount=0, **options)
    expected = [[0.5, 0.25, 0.25], [0.25, 0.5, 0.25]]
    np.testing.assert_allclose(result.network.tables, expected, atol=5e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Likelihood(), "either"),
        (lambda: Likelihood([1], log=[0]), "either"),
        (lambda: Likelihood(log=[0, np.nan]), "logarithm nan"),
        (lambda: Likelihood(log=[0, np.inf]), "logarithm inf"),
        (lambda: js.one_of([]), "at least one"),
        (lambda: js.plan(NET, {"B": js.one_of(["x", "w"])}), "'w' is not a state"),
        (lambda: js.plan(NET, {"B": ["x", "w"]}), "row 1, 'w' is not a state"),
        (lambda: js.plan(NET, {"A": np.ones((2, 3))}), "one label a row"),
        (lambda: js.plan(NET, MIXED | {"D": [True]}), "'D' has 1 rows"),
        (lambda: js.plan(NET, MIXED | {"B": Likelihood([1, 1, 1])}), "'B' twice"),
        (lambda: js.plan(NET, {("A", "B", "C"): Likelihood(log=LOGS)}), "3 names, states"),
        (lambda: js.plan(NET, {("B", "D"): Likelihood(log=LOGS)}), "'D' has 2 states"),
        (lambda: js.plan(NET, {"B": Likelihood(1.0)}), "rows, states"),
        (lambda: js.Cases(["A"], [[0]], likelihoods={"B": [1, 1, 1]}), "Likelihood"),
        (lambda: js.Cases(["A"], [[0]], likelihoods={("B", "C"): Likelihood(log=LOGS)}), "4 rows"),
        (lambda: js.encode(NET, MIXED).to_frame(), "cannot hold"),
        (lambda: js.learn.spanning_tree(js.encode(NET, MIXED)), "holds likelihoods"),
        (lambda: js.learn.remove_loops(NET, MIXED), "holds likelihoods"),
        (lambda: jax.jit(lambda b: js.log_evidence(NET, {"B": b}))(0), "Cases"),
    ],
)
def test_bad_evidence_is_refused_with_its_cause(call, message):
    with pytest.raises(js.EvidenceError, match=message):
        call()
