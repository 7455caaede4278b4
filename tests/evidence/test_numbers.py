import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxshield as js
from jaxshield.evidence.numeric import _readings
from jaxshield.model.numerals import readings

INF = float("inf")


def meter(edges=(0, 0.7, 110, 120, 5000), labels=None, **options):
    bands = js.Bands(edges, labels)
    rising = np.arange(1.0, len(bands) + 1)
    table = np.array([rising, rising[::-1]]) / rising.sum()
    nodes = [js.Node("Ill", ["yes", "no"], table=[0.2, 0.8])]
    return js.Network([*nodes, js.Node("X", bands, ["Ill"], table, **options)])


def codes(data, net=None, **reading):
    return js.encode(net or meter(), data, **reading).codes[:, 0].tolist()


def write(folder, cells, separator=";"):
    path = folder / "cases.csv"
    path.write_text("\n".join([f"X{separator}Ill", *[f"{cell}{separator}yes" for cell in cells]]))
    return path


NUMBERS = [0.7, 115.5, None, 5000, 0]


@pytest.mark.parametrize(
    "data",
    [
        {"X": NUMBERS},
        {"X": np.array(NUMBERS, float)},
        {"X": np.array(NUMBERS, np.float32)},
        {"X": np.ma.masked_invalid(np.array(NUMBERS, float))},
        {"X": ["0,7", "110 to 120", "NA", " 5 000 ", "-0"]},
        {"X": [np.float32(0.7), "115.5", "", 5000, "0 TO 0.7"]},
        {"X": pl.Series(NUMBERS, dtype=pl.Float32)},
        {"X": pa.array(NUMBERS)},
        [{"X": number} for number in NUMBERS],
        pd.DataFrame({"X": NUMBERS}),
        pd.DataFrame({"X": NUMBERS}, dtype=object),
        pd.DataFrame({"X": NUMBERS}, dtype="Float32"),
        pd.DataFrame({"X": NUMBERS}, dtype="float[pyarrow]"),
        pd.DataFrame({"X": NUMBERS}, dtype="category"),
        pd.DataFrame({"X": [1, 115, None, 5000, 0]}, dtype="Int64"),
        pl.DataFrame({"X": [1, 115, None, 5000, 0]}),
        pl.DataFrame({"X": ["0.7", "115.5", None, "5000", "0"]}).cast(pl.Decimal(8, 1)),
        pa.table({"X": pa.array(NUMBERS, pa.float32())}),
    ],
)
def test_forms(data):
    assert codes(data) == [1, 2, -1, 3, 0]


def test_one_number_wherever_a_state_is_named():
    net = meter()
    wanted = js.marginals(net, {"X": "110 to 120"})["Ill"]
    for value in (115, 115.5, np.float32(110), "115,5", js.one_of([111, 119.125])):
        np.testing.assert_allclose(js.marginals(net, {"X": value})["Ill"], wanted)
    assert net.replace(findings={"X": 115}).findings == {"X": "110 to 120"}
    assert js.do(net, {"X": 115})["X"].table.tolist() == [0, 0, 1, 0]
    assert js.do(net, {"X": 115})["X"].bands == net["X"].bands
    prior = js.marginals(net)
    assert prior["X", js.one_of([0.1, 115])] == pytest.approx(prior["X"][[0, 2]].sum())
    assert js.joint(net, ["Ill", "X"])[js.one_of(["yes", "no"]), 115] == pytest.approx(
        prior["X", 115]
    )
    with pytest.raises(js.EvidenceError, match="several states"):
        js.do(net, {"X": js.one_of([1, 115])})


def test_sensitivity_of_several_states():
    found = js.sensitivity(meter(), "X", js.one_of([0, 1]))
    np.testing.assert_allclose(found["Ill"], [0.3 - 0.7, 0.7 - 0.3])
    assert found.swings()[0] == pytest.approx(0.2 * 0.3 + 0.8 * 0.7)


def test_a_finding_of_several_states():
    net, choice = meter(), {"X": js.one_of([115, 1])}
    found = js.marginals(net.replace(findings=choice))["Ill"]
    np.testing.assert_allclose(found, js.marginals(net, choice)["Ill"])


def test_label_first():
    net = meter([0, 10, 20], labels=[15, "2.5"])
    for column in ([15, 2.5, 14, 3], ["15", "2,5", "14", "3"], np.array([15, 2.5, 14, 3])):
        assert codes({"X": column}, net) == [0, 1, 1, 0]
    traced = jax.jit(lambda x: js.encode(net, {"X": x}).codes)(np.array([15, 2.5, 14, 3]))
    assert traced[:, 0].tolist() == [0, 1, 1, 0]
    assert [net.variables.code(1, x) for x in (15, "2,5", 14)] == [0, 1, 1]


def test_outside(tmp_path):
    for data, where in [
        ({"X": np.array([1, -3.5, 9000])}, "row 1, -3.5"),
        (pl.DataFrame({"X": [1, 9000]}), "row 1, 9000"),
        (write(tmp_path, [1, "-3,5"]), "line 3 of .*'-3,5'"),
        ({"X": 5000.5}, "5000.5"),
    ]:
        with pytest.raises(js.EvidenceError, match=f"{where} is outside.*'X'.*from 0 to 5000"):
            js.marginals(meter(), data)
    for value in (True, [True], "12 kg"):
        with pytest.raises(js.EvidenceError, match="neither a state"):
            js.marginals(meter(), {"X": value})
    assert codes(pd.DataFrame({"X": [1, -999]}), blanks=[-999]) == [1, -1]
    assert codes(write(tmp_path, [1, -999]), blanks=["-999"]) == [1, -1]


@pytest.mark.parametrize(
    ("cells", "separator", "top", "wanted"),
    [
        (["1,234", "0,5"], ";", 5000, [1, 0]),
        (["1.234", "0,5"], ";", 5000, [3, 0]),
        (["1,234", "0.5"], ";", 5000, [3, 0]),
        (["1.234,5", "115"], ";", 5000, [3, 2]),
        (["1.234", "2.500"], ",", 5000, [1, 1]),
        (["1,234", "2,500"], ";", 1000, [1, 1]),
        (["1.234", "2"], ",", 1000, [1, 1]),
        (["1,234", "2,500"], ";", 5000, None),
        (["1.234", "950"], ";", 1000, None),
        (["1.234", "950"], ",", 5000, None),
        (['"1,234"'], ",", 1000, None),
        (["1,234", "0,5", "0.5"], ";", 5000, None),
    ],
)
def test_decimal_marks(tmp_path, cells, separator, top, wanted):
    net, path = meter([0, 0.7, 110, 120, top]), write(tmp_path, cells, separator)
    if wanted is not None:
        assert codes(path, net) == wanted
        return
    with pytest.raises(js.EvidenceError, match=r"line 2 .* may be 1.234 or 1234.*decimal="):
        codes(path, net)
    if len(cells) < 3:
        assert codes(path, net, decimal="," if "," in cells[0] else ".")[0] == 1


def test_one_text_is_not_guessed():
    assert meter([0, 2, 10]).variables.code(1, "1.234") == 0
    for text, edges in ("1.234", [0, 2, INF]), ("1,234", [0, 2, 10]):
        with pytest.raises(js.EvidenceError, match="may be"):
            js.marginals(meter(edges), {"X": text})


def test_fit(tmp_path):
    path = tmp_path / "cases.csv"
    path.write_text("Ill;X;n\nyes;0,5;1,5\nyes;115;0,5\nno;200;1\n")
    fitted = js.fit(meter(), path, weights="n", pseudocount=0).network
    np.testing.assert_allclose(fitted["X"].table, [[0.75, 0, 0.25, 0], [0, 0, 0, 1]])
    assert fitted["X"].bands == meter()["X"].bands


def test_traced():
    net, numbers = meter(), np.array([0.7, np.nan, 115, -1], np.float32)
    found = jax.jit(lambda x: js.marginals(net, {"X": x}).mean("X"))(numbers)
    np.testing.assert_allclose(found[:3], [55.35, js.marginals(net).mean("X"), 115], rtol=1e-5)
    assert np.isnan(found[3])


def test_mean_and_deviation():
    net = meter(values=[1e9, 1e9 + 1, 1e9 + 2, 1e9 + 3])
    beliefs = js.marginals(net, {"Ill": ["yes", "no"]})
    np.testing.assert_allclose(beliefs.mean("X") - 1e9, [2, 1])
    np.testing.assert_allclose(beliefs.std("X"), [1, 1])
    assert js.marginals(net, {"X": 115}).std("X") == 0
    for method, gap in ("loopy", 1e-6), ("sampling", 0.05):
        beliefs = js.marginals(net, {"Ill": "yes"}, method=method)
        assert (beliefs.mean("X") - 1e9, beliefs.std("X")) == pytest.approx((2, 1), abs=gap)
    with pytest.raises(js.ModelError, match=r"not numbers.*values="):
        beliefs.mean("Ill")
    with pytest.raises(js.ModelError, match=r"infinite.*values="):
        js.marginals(meter([0, 1, INF])).std("X")


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["", " ", "'", ","]))
def test_a_written_number_reads_back_with_either_mark(number, grouping):
    text = f"{number:_.4f}".replace("_", grouping)
    assert readings(text)[0] == float(f"{number:.4f}")
    assert readings(text.translate(str.maketrans(".,", ",.")))[1] == readings(text)[0]


def test_texts_read_together_as_they_do_alone():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("00112359.,-e ½"), n)) for n in rng.integers(0, 10, 3000)]
    values = [*texts, "-12,500", "0.125", "1234.567", "0.1234567890123456789", 2.5, None, True]
    np.testing.assert_array_equal(np.transpose(_readings(values)), list(map(readings, values)))
    assert [len(side) for side in _readings([])] == [0, 0]
