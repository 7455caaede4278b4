import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxshield as js
from jaxshield.evidence import blanks

read_cases = js.learn.read_cases


def patients(rows=600):
    rng = np.random.default_rng(0)
    pulse, weight = rng.integers(50, 141, rows), rng.normal(70, 10, rows).round(1)
    return pd.DataFrame(
        {"Pulse": pulse, "Weight": weight, "Ward": rng.integers(1, 21, rows), "Ill": pulse >= 100}
    )


def test_measurements_get_even_bands_with_a_notice_and_codes_stay(caplog, tmp_path):
    frame = patients()
    frame.to_csv(path := tmp_path / "rows.csv", index=False, sep=";", decimal=",")
    cases = read_cases(frame)
    assert cases.states.sizes == (5, 5, 20, 2) and "measurements: 'Pulse' (<" in caplog.text
    assert abs(np.bincount(cases.codes[:, 0]) - 120).max() < 10
    for table in path, pl.from_pandas(frame), frame.to_dict("records"):
        assert (read_cases(table).codes == cases.codes).all()
    bands = js.learn.discretize(frame)
    assert list(bands) == ["Pulse", "Weight"]
    assert (read_cases(frame, bands=bands).codes == cases.codes).all()
    assert read_cases(frame, bands=False, ignore="Weight").states.sizes == (91, 20, 2)
    assert read_cases(frame, bands={"Pulse": False}).states.sizes == (91, 5, 20, 2)
    net = js.learn.naive_bayes(frame, "Ill", pseudocount=0)
    assert js.marginals(net, {"Pulse": 250})["Ill", True] == 1
    assert js.marginals(net).mean("Weight") == pytest.approx(frame.Weight.mean(), abs=1e-3)


def test_a_target_places_the_cuts():
    frame = patients().assign(Kind=lambda x: np.digitize(x.Pulse, [60, 125]))
    assert js.learn.discretize(frame, target="Ill")["Pulse"].edges == (-np.inf, 100, np.inf)
    found = js.learn.discretize(frame, bins=4, target="Kind")
    assert found["Pulse"].edges[1:-1] == (60, 125) and len(found["Weight"]) == 4
    assert js.learn.discretize(frame, bins=2, target="Kind")["Pulse"].edges[1:-1] == (125,)
    assert len(js.learn.discretize(frame, bins={"Ward": 2})["Ward"]) == 2


def test_ties_weights_and_blanks():
    frame = pd.DataFrame({"x": [0] * 80 + list(range(1, 41)) + [-999, None]})
    assert js.learn.discretize(frame, 3, blanks=[-999])["x"].edges[1:-1] == (1, 21)
    assert read_cases(frame, blanks=[-999]).codes[-2:, 0].tolist() == [-1, -1]
    merged = pd.DataFrame({"x": np.arange(41) / 2, "n": [80] + [1] * 40})
    assert js.learn.discretize(merged, 3, weights="n")["x"].edges[1:-1] == (0.2, 10.2)
    assert len(js.learn.discretize(pd.DataFrame({"x": [7, 7]}), {"x": 3})["x"]) == 1


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", range(5)),
        ("PatientID", pd.Categorical(["a", "b", "c"])),
        ("case_id", np.arange(100).repeat(3)),
        ("Unnamed: 0", [4, 8, 9]),
        ("Number", np.random.default_rng(0).permutation(900)[:300] + 5000),
        ("Name", [f"P{number}" for number in range(20)]),
        ("Name", pd.Categorical([f"P{number}" for number in range(40)])),
        ("case_id", [f"P{number // 20}" for number in range(800)]),
        ("Patient No", np.arange(20) ** 5),
    ],
)
def test_an_id_is_never_a_node(name, values, caplog):
    frame = pd.DataFrame({name: values, "x": np.arange(len(values)) % 2})
    assert js.learn.search(frame).names == ("x",) and f"as an id: {name!r}" in caplog.text
    assert js.learn.discretize(frame) == {}
    assert name in read_cases(frame, states={name: list(dict.fromkeys(frame[name]))}).names


def test_weights_keep_an_id_out_and_a_tally_in():
    frame = pd.DataFrame({"a": range(50), "b": [f"P{n}" for n in range(50)], "x": 0, "n": 3})
    assert read_cases(frame, weights="n").names == ("x",)
    assert read_cases(frame[["a", "n"]], weights="n").states.sizes == (5,)


def test_a_common_value_leaves_even_bands_to_the_others():
    for common, expected in (0, [900, 25, 25, 25, 25]), (999, [25, 25, 25, 25, 900]):
        frame = pd.DataFrame({"x": [common] * 900 + list(range(1, 101))})
        assert np.bincount(read_cases(frame).codes[:, 0]).tolist() == expected


def test_what_only_looks_like_an_id_or_a_measurement():
    rng = np.random.default_rng(0)
    columns = {
        "ward_id": rng.integers(3, size=200),
        "Income": np.sort(rng.choice(10**6, 200, replace=False)),
        "Index": rng.integers(100, size=200),
        "Postcode": [f"{code:05}" for code in rng.integers(40, size=200)],
    }
    sizes = read_cases(pd.DataFrame(columns)).states.sizes
    assert sizes == (3, 5, 5, len(set(columns["Postcode"])))


def test_bands_that_cannot_be_made_are_refused():
    frame = patients().astype({"Pulse": object})
    frame.loc[7, "Pulse"] = "fast"
    with pytest.raises(js.EvidenceError, match="row 7, 'fast' is not a number"):
        read_cases(frame)
    with pytest.raises(js.EvidenceError, match="outside the bands of 'Pulse'"):
        read_cases(patients(), bands={"Pulse": [60, 100, 140]})
    with pytest.raises(js.ModelError, match="no column 'Puls'"):
        js.learn.search(frame, bands={"Puls": 3})
    with pytest.raises(js.OptionError, match="bins"):
        js.learn.discretize(frame, bins=0)


def test_every_mark_for_a_blank_is_one_among_measurements():
    marks = ["", " ", *sorted(blanks._IN_ANY_CASE | blanks._AS_SPELLED)]
    cases = read_cases([{"X": cell} for cell in [*marks, *map(str, np.arange(40) + 0.5)]])
    assert (cases.codes[:, 0] < 0).tolist() == [True] * len(marks) + [False] * 40
