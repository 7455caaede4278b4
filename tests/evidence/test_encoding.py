import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxshield as js

NET = js.Network(
    [
        js.Node("Lamp", ["True", "False"], table=[0.2, 0.8]),
        js.Node("Level", [1, 0], table=[0.15, 0.85]),
        js.Node("Flag", [True, False], table=[0.5, 0.5]),
        js.Node("Cover", ["None", "NA", "very high", "café"], table=[0.25] * 4),
        js.Node("Case", ["a", "A", "2"], table=[0.5, 0.25, 0.25]),
    ]
)


@pytest.mark.parametrize(
    ("name", "label", "code"),
    [
        ("Lamp", True, 0),
        ("Lamp", np.False_, 1),
        (" lamp ", "TRUE", 0),
        ("Level", 1, 0),
        ("Level", 0.0, 1),
        ("Level", "1.0", 0),
        ("Level", np.int8(0), 1),
        ("Level", None, -1),
        ("Level", np.nan, -1),
        ("Level", "NA", -1),
        ("Flag", "false", 1),
        ("Cover", "None", 0),
        ("Cover", "NA", 1),
        ("Cover", " Very  High", 2),
        ("Cover", "cafe\u0301", 3),
        ("Case", "A", 1),
        ("Case", " a", 0),
        ("Case", 2, 2),
    ],
)
def test_a_label_matches_by_value_or_text(name, label, code):
    assert js.encode(NET, [{name: label}]).codes.tolist() == [[code]]
    assert js.encode(NET, {name: label}).codes.tolist() == [[code] if code >= 0 else []]


@pytest.mark.parametrize(
    ("name", "label"),
    [("Lamp", 0), ("Level", True), ("Level", 2), ("Flag", 1), ("Case", "b"), ("Case", 0)],
)
def test_a_label_never_matches_by_position_or_guess(name, label):
    for evidence in {name: label}, pd.DataFrame({name: [label]}):
        with pytest.raises(js.EvidenceError, match=f"not a state of '{name}'.*choices are"):
            js.marginals(NET, evidence)


def test_true_and_one_stay_apart_in_a_column():
    with pytest.raises(js.EvidenceError, match="row 1, True is not a state"):
        js.encode(NET, pd.DataFrame({"Level": pd.Series([1, True], dtype=object)}))


COLUMNS = {
    "Level": [0, None, 1],
    "Cover": [None, "NA", "café"],
    "Flag": [False, True, None],
    "Case": [None] * 3,
}
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas, nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "pandas, categorical": lambda data: pd.DataFrame(data, index=[7, 3, 5]).astype("category"),
    "polars": pl.DataFrame,
    "polars, lazy": pl.LazyFrame,
    "polars, categorical": lambda data: pl.DataFrame(data).cast({"Cover": pl.Categorical}),
    "polars, NaN": lambda data: pl.DataFrame(data | {"Level": [0.0, np.nan, 1.0]}),
    "arrow": pa.table,
    "arrow, NaN": lambda data: pa.table(data | {"Level": [0.0, np.nan, 1.0]}),
    "arrow, dictionary": lambda data: pa.table(
        data | {"Cover": pa.array(data["Cover"]).dictionary_encode()}
    ),
}


@pytest.mark.parametrize("kind", FRAMES)
def test_every_kind_of_table_gives_the_same_codes(kind):
    cases = js.encode(NET, FRAMES[kind](COLUMNS))
    assert cases.names == tuple(COLUMNS)
    assert cases.codes.tolist() == [[1, -1, 1, -1], [-1, 1, 0, -1], [0, 3, -1, -1]]
    assert js.encode(NET, cases.to_frame()).codes.tolist() == cases.codes.tolist()


def test_an_unknown_column_is_refused_unless_ignored():
    frame = pd.DataFrame({"id": [10, 11], "Level": [1, 0]})
    with pytest.raises(js.EvidenceError, match=r"'id'.*ignore=\['id'\]"):
        js.marginals(NET, frame)
    found = js.log_evidence(NET, frame, ignore=["id"])
    np.testing.assert_allclose(np.exp(found), [0.15, 0.85])


@pytest.mark.parametrize(
    ("evidence", "message"),
    [
        (js.Cases(["Level"], [[0], [2]]), "row 1, the code 2 of 'Level'"),
        (js.Cases(["Level"], [[-2]]), "row 0, the code -2"),
        (js.Cases(["Level"], [[0]], {"Level": [0, 1]}), "coded for the states 0, 1"),
        ({"Level": 1, "level": 0}, "'Level' twice"),
        ({"Level": js.Likelihood([1, 2, 3])}, "one weight a state"),
        ({"Level": {0, 1}}, "one_of"),
        (np.zeros((2, 5), int), "ndarray is not evidence"),
    ],
)
def test_bad_evidence_is_refused(evidence, message):
    with pytest.raises(js.EvidenceError, match=message):
        js.marginals(NET, evidence)


def test_codes_must_be_integers():
    with pytest.raises(js.EvidenceError, match="must be integers"):
        js.Cases(["Level"], [[0.5]])


def test_tables_without_rows_or_columns():
    assert js.marginals(NET, pd.DataFrame({"Level": []}))["Cover"].shape == (0, 4)
    found = js.marginals(NET, pd.DataFrame(index=range(3)))["Level"]
    np.testing.assert_allclose(found, [[0.15, 0.85]] * 3)


def _pair():
    child = js.Node("B", [0, 1], ["A"], [[0.9, 0.1], [0.2, 0.8]])
    return js.Network([js.Node("A", [0, 1], table=[0.5, 0.5]), child], None)


@pytest.mark.parametrize("label", [True, np.True_, np.False_])
def test_no_kind_of_boolean_matches_a_number(label):
    with pytest.raises(js.EvidenceError, match="not a state of 'A'"):
        js.marginals(_pair(), {"A": label})


def test_unsigned_codes_serve_every_query():
    cases = js.Cases(["A"], np.array([[0], [1]], np.uint64))
    assert js.mutual_information(_pair(), "B", cases)["A"].tolist() == [0, 0]
    assert js.sensitivity(_pair(), "B", 1, cases)["B"][1, 1].tolist() == pytest.approx([-1, 1])


def test_an_arrow_batch_is_a_table():
    batch = pa.RecordBatch.from_pydict({"A": [1, None]})
    assert js.marginals(_pair(), batch)["B", 1].tolist() == pytest.approx([0.8, 0.45])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net: js.marginals(net, {"A": [0.3, 0.7]}), "Likelihood"),
        (lambda net: js.marginals(net, pd.Series({"A": 1})), "to_dict"),
        (lambda net: jax.jit(lambda a: js.log_evidence(net, {"A": a}))(True), "Cases"),
        (lambda net: jax.jit(lambda a: js.Cases(["A"], [[a]]))(0), "jnp.array"),
        (lambda net: js.sample(net, 1)["A"], "to_frame"),
        (lambda net: js.encode([{"A": 1}], net), "network first"),
    ],
)
def test_a_near_miss_is_told_the_right_form(call, message):
    with pytest.raises(js.JaxShieldError, match=message):
        call(_pair())
