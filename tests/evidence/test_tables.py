"""Blanks, spellings, layouts and weights: the same for learning and querying, and never a guess."""

from datetime import date, time
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxshield as js

read_cases = js.learn.read_cases


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def column(*values):
    return "X;Y\n" + "".join(f"{value};k\n" for value in values)


def model(**states):
    return js.Network([js.Node(n, s, table=[1 / len(s)] * len(s)) for n, s in states.items()])


DAYS = pd.to_datetime(["2031-05-01", "2031-05-02"])
VALUES = {
    "days": DAYS,
    "moments": DAYS + pd.to_timedelta([0, 90.5], "s"),
    "zoned": DAYS.tz_localize("Europe/Oslo"),
    "dates": [date(2031, 5, 1), date(2031, 5, 2)],
    "times": [time(8), time(9, 30)],
    "spans": pd.to_timedelta([1, 2], "D"),
    "periods": DAYS.to_period("D").asfreq("M") + np.arange(2),
    "float32": np.float32([0.1, 2.7]),
    "decimals": [Decimal("0.50"), Decimal(2)],
    "enum": list(Enum("Suit", "CLUB HEART")),
    "int enum": list(IntEnum("Rank", "LOW HIGH")),
    "str enum": list(StrEnum("Side", "LEFT RIGHT")),
    "tuples": [(1, "a"), (2, "b")],
    "bands": pd.cut([1, 7], [0, 5, np.inf]),
    "booleans": [False, True],
}


@pytest.mark.parametrize("kind", VALUES)
def test_what_is_learned_from_one_form_answers_every_other(kind, tmp_path):
    frame = pd.DataFrame({"X": pd.Series(VALUES[kind]).iloc[[0, 1, 1]], "Y": "k"})
    frame.to_csv(path := tmp_path / "data.csv", index=False)
    forms = [frame, frame.to_dict("records"), path]
    if kind in ("days", "moments", "zoned", "dates", "times", "float32", "booleans"):
        pl.from_pandas(frame).write_csv(other := tmp_path / "polars.csv")
        forms += [pl.from_pandas(frame), pa.table(frame.reset_index(drop=True)), other]
    for source in forms:
        net = js.learn.spanning_tree(source, pseudocount=0)
        for data in forms:
            assert np.exp(js.log_evidence(net, data)) == pytest.approx([1 / 3, 2 / 3, 2 / 3])
        assert np.exp(js.log_evidence(net, {"X": frame.X.iloc[0]})) == pytest.approx(1 / 3)


def test_bands_match_by_their_edges():
    net = model(X=["(0, 10]", "(10, 20]"])
    assert js.encode(net, {"X": pd.Interval(10.0, 20.0)}).codes.tolist() == [[1]]
    with pytest.raises(js.EvidenceError, match="not a state"):
        js.encode(net, {"X": pd.Interval(10, 20, "left")})


def test_arrow_tables_of_every_origin():
    frame = pl.DataFrame(
        {"X": ["b", None, "a"], "Y": pl.Series(["v", "u", "v"], dtype=pl.Enum(["v", "u"]))}
    )
    twice = pa.concat_tables([pa.table(frame[:1]), pa.table(frame[1:])])
    for table in pa.table(frame), pa.table(frame).to_batches()[0], twice:
        assert read_cases(table).codes.tolist() == [[1, 0], [-1, 1], [0, 0]]


def test_an_exact_name_wins_in_ignore():
    net = model(ph=[0, 1], pH=[0, 1])
    assert js.encode(net, [{"ph": 0, "pH": 1}], ignore="ph").names == ("pH",)
    assert js.encode(net, {"pH": 1}, ignore="ph").names == ("pH",)
    assert js.encode(net, {"ID": 7}, ignore="id").names == ()
    with pytest.raises(js.EvidenceError, match="exactly"):
        js.encode(net, {"ph": 0, "pH": 1}, ignore="PH")


@pytest.mark.parametrize(
    "values",
    [
        ["Na", "Mg", "Fe"],
        ["BB", "Bb", "bb", "untested"],
        ["CO", "Co", "iron"],
        ["2.3", "2.30", "07", "7", "2e1", "20"],
        ["3", "3.000", "750"],
        ["≤18", "9€", "H₂O"],
    ],
)
def test_distinct_values_stay_distinct(values, file):
    cases = read_cases(path := file(column(*values)))
    assert cases.to_frame().X.tolist() == values
    assert js.encode(model(**cases.states), path).codes.tolist() == cases.codes.tolist()


@pytest.mark.parametrize(("word", "others"), [("*", ["**", "****"]), ("NA", ["EMEA", "LATAM"])])
def test_a_blank_that_may_be_a_state_is_left_to_the_caller(word, others, file):
    path = file(column(word, *others, word))
    with pytest.raises(js.EvidenceError, match=r"2 cells.*blanks="):
        read_cases(path)
    assert word in read_cases(path, blanks=[]).states["X"]
    assert read_cases(path, blanks={"x": [word]}).codes[[0, -1], 0].tolist() == [-1, -1]


def test_marks_for_a_blank_are_counted(file, caplog):
    path = file(column("up", "NULL", "#REF!", "<NA>", "NULL", "NA", "down"))
    for read in read_cases, lambda path: js.encode(model(X=["down", "up"], Y=["k"]), path):
        caplog.clear()
        assert read(path).codes[:, 0].tolist() == [1, -1, -1, -1, -1, -1, 0]
        assert "2 of 'NULL'" in caplog.text


@pytest.mark.parametrize(
    ("states", "cells", "message"),
    [
        (["Na", "K"], ["NA"], "may be a blank"),
        (["K", "Ca"], ["Na"], "not a state"),
        ([2, 2000], ["2.000"], "thousands"),
        (["4.1", "4.2"], ["4.1", "4.10"], "not a state"),
        (["4", "5"], ["4", "04"], "may differ"),
    ],
)
def test_a_query_does_not_guess(states, cells, message, file):
    with pytest.raises(js.EvidenceError, match=message):
        js.encode(model(X=states, Y=["k"]), file(column(*cells)))


ROWS = "Pet,Home\ncat,flat\ndog,farm\ncat,farm\ndog,flat\n"


def test_a_title_as_wide_as_the_table(file):
    path, net = file("Pet, autumn count\n" + ROWS), model(Pet=["cat", "dog"], Home=["farm", "flat"])
    with pytest.raises(js.EvidenceError, match=r"title.*header=2"):
        read_cases(path)
    assert read_cases(path, header=2).codes.tolist() == js.encode(net, path).codes.tolist()
    assert read_cases(path, header=1).names == ("Pet", "autumn count")


@pytest.mark.parametrize("last", ["Grand total,4", ",TOTALS:", "Sum,"])
def test_totals_are_no_case(last, file):
    with pytest.raises(js.EvidenceError, match="totals"):
        read_cases(file(ROWS + last))


def test_units_and_notes_are_no_cases(file):
    rows = "cat,4\ndog,9\n" * 4
    with pytest.raises(js.EvidenceError, match=r"line 2 .* units"):
        read_cases(file("Pet,Mass\n,kg\n" + rows))
    with pytest.raises(js.EvidenceError, match=r"line 10 .* note"):
        read_cases(file("Pet,Mass\n" + rows + "Source: the vet,"))
    assert len(read_cases(file("Kind of pet,Mass\ncat,tiny\n" + rows + "eel,"))) == 10
    assert len(read_cases(file("Age band,Pet\nold,cat\nyoung,dog\nyoung,dog\n"))) == 3


def test_the_separator_is_the_one_that_parts_the_header_too(file):
    for by in "\t;|":
        assert read_cases(file(f"X{by}Y\n" + f"(0, 1]{by}(1, 2]\n" * 9)).names == ("X", "Y")
    for text, by in ("Mass, kg;Y\n" + "1,5;k\n" * 3, ";"), (ROWS.replace(",", "  "), " "):
        with pytest.raises(js.EvidenceError, match="separator="):
            read_cases(file(text))
        assert len(read_cases(file(text), separator=by).names) == 2


def test_every_function_takes_the_options_for_reading(file):
    text = "Łąka:Y\n" + "żyto:k\nmak:m\n-9:k\n" * 8
    path, net = file(text, encoding="cp1250"), model(Łąka=["mak", "żyto"], Y=["k", "m"])
    options = {"encoding": "cp1250", "separator": ":", "blanks": [-9], "header": 1}
    assert js.encode(net, path, **options).codes[:3, 0].tolist() == [1, 0, -1]
    for query in js.marginals, js.log_evidence, js.most_probable, js.plan, js.fit:
        query(net, path, **options)
    for learner in js.learn.spanning_tree, js.learn.dependency_network, js.learn.dependence:
        learner(path, **options)
    for learner in js.learn.naive_bayes, js.learn.tree_augmented, js.learn.select_nodes:
        learner(path, "Y", **options)
    js.learn.compare(path, "Y", models=["prior"], **options)
    js.learn.add_hidden(net, path, **options)
    js.learn.remove_loops(net, path, **options)


@pytest.mark.parametrize(
    "options", [{"encoding": "klingon"}, {"separator": ";;"}, {"header": 0}, {"seperator": ";"}]
)
def test_bad_options_are_refused(options, file):
    for data in file(ROWS), [{"Pet": "cat"}]:
        with pytest.raises(js.OptionError, match=next(iter(options))):
            read_cases(data, **options)


COUNTED = [(30, "cat", "flat", "a"), (9, "dog", "farm", "b"), (4, "dog", "*", "a")]
COUNTED += [(0, "cat", "farm", "a"), (6, "cat", "farm", "b")]


def case_file(by):
    rows = [("IDnum", "NumCases", "Pet", "Home", "Z")]
    rows += [(10 + number, *row) for number, row in enumerate(COUNTED)]
    lines = [by.join(map(str, row)) for row in rows]
    return "// ~->[CASE-1]->~\n/* Two lines,\n of notes */\n" + " // a remark\n".join(lines)


@pytest.mark.parametrize("by", ["\t", "   ", " \t\t", ", "])
def test_a_netica_case_counts_as_often_as_it_says(by, file):
    path = file(case_file(by), "pets.cas")
    listed = [
        dict(zip(["Pet", "Home", "Z"], row, strict=True)) for n, *row in COUNTED for _ in range(n)
    ]
    net = js.learn.tree_augmented(listed, "Pet")
    for learn in (
        lambda data: js.learn.tree_augmented(data, "Pet"),
        lambda data: js.learn.dependency_network(data),
        lambda data: js.learn.select_nodes(data, "Pet").network,
        lambda data: js.learn.remove_loops(net, data).network,
        lambda data: js.fit(net, data, pseudocount=1).network,
        lambda data: js.fit(net, js.encode(net, data), pseudocount=1).network,
    ):
        for found, wanted in zip(learn(path).tables, learn(listed).tables, strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-4)
    found, wanted = (js.learn.dependence(data, "Z") for data in (path, listed))
    np.testing.assert_allclose(found.values, wanted.values, atol=1e-9)
    np.testing.assert_allclose(found.rows, wanted.rows)
    assert js.marginals(net, path).to_frame().index.tolist() == [10, 11, 12, 13, 14]


def test_an_uncertain_netica_finding_is_no_state(file):
    with pytest.raises(js.EvidenceError, match=r"line 3 .* uncertain"):
        read_cases(file("Pet\tHome\ncat\tflat\n{cat, dog}\tfarm\n", "pets.cas"))


def test_weights_that_cannot_be_held_out_one_by_one():
    for weight, error in (0.5, js.EvidenceError), (1e12, js.TooLarge):
        cases = js.Cases(["X", "Y"], [[0, 0], [1, 1]], weights=[weight, 3 * weight])
        prior = js.learn.naive_bayes(cases, "X", pseudocount=0)["X"].table
        assert prior.tolist() == pytest.approx([0.25, 0.75])
        with pytest.raises(error, match="holds out"):
            js.learn.compare(cases, "X")


def test_words_read_as_blanks_get_a_notice_from_every_source(caplog):
    net = model(X=["down", "up"])
    for data in pd.DataFrame({"X": ["NULL"]}), [{"X": "#REF!"}], {"X": ["null"]}, {"X": "N/A"}:
        caplog.clear()
        assert js.log_evidence(net, data) == pytest.approx(0)
        assert "read as blank" in caplog.text
    for word in "NULL", "#REF!":
        with pytest.raises(js.EvidenceError, match="not a state"):
            js.marginals(net, {"X": word})


@pytest.mark.parametrize(
    ("states", "value"),
    [
        (["US", "DE"], "NA"),
        (["Na", "K"], "NA"),
        (["EMEA", "APAC"], ["NA"]),
        (["3.1", "3.2"], "3.10"),
        (["3.10", "3.2"], ["3.1"]),
        (["Bb", "cc"], ["BB", "Bb"]),
        (["Bb", "cc"], ["BB", "bb"]),
    ],
)
def test_a_dictionary_is_not_matched_on_a_guess(states, value):
    with pytest.raises(js.EvidenceError):
        js.encode(model(X=states), {"X": value})


def test_another_letter_case_or_a_number_still_matches():
    net = model(X=["Bb", "Cc"], Y=["high", "low"], Z=["0.50", "2.0"])
    data = {"X": ["BB", "CC"], "Y": ["HIGH", "High"], "Z": [0.5, "2"]}
    assert js.encode(net, data).codes.tolist() == [[0, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ("Level\nLOW\nHIGH\nNA\n", 1, 3),
        ("Do you swim,How far is it\nno,near\nyes,far\nyes,far\nrarely,far\n", 2, 4),
        ("2030,2031\nno,near\nyes,far\nyes,far\n", 2, 3),
        ("Coat colour\ndark red\npale grey\ndark red\n", 1, 3),
        ("Cats,Home\n4+,barn\n" + "1,flat\n2,farm\n" * 3, 2, 7),
    ],
)
def test_ordinary_files_are_learned_from(text, names, rows, file):
    assert read_cases(file(text)).codes.shape == (rows, names)


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("Pets,Devon\n" + ROWS, "below a title"),
        (ROWS + "Total,farm\ncat,flat\nTotal,flat\n", "'Total' may mark totals"),
        (ROWS + "All,farm\n", "'All' may mark totals"),
    ],
)
def test_what_may_be_no_case_gets_a_notice(text, notice, file, caplog):
    for data in (path := file(text)), pd.read_csv(path):
        caplog.clear()
        read_cases(data)
        assert notice in caplog.text


def test_a_grand_total_is_refused_anywhere(file):
    for data in (path := file(ROWS + "Grand Total,4\ncat,flat\n")), pd.read_csv(path):
        with pytest.raises(js.EvidenceError, match="totals"):
            read_cases(data)


def test_notices_of_a_skipped_column_and_a_guessed_encoding(file, caplog):
    read_cases(file(",Home\n0,flat\n1,café\n"))
    read_cases(path := file("Home\ncafé\n", encoding="cp1252"), encoding="cp1252")
    assert not caplog.text
    read_cases(path)
    assert caplog.text.count("encoding=") == 1
    read_cases(file(ROWS.removeprefix("Pet")))
    assert "has no name" in caplog.text


def test_float32_labels_have_their_short_spelling():
    frame = pd.DataFrame({"X": np.float32([0.1, 0.7])})
    others = frame.astype("category"), frame.astype("Float32"), pl.from_pandas(frame)
    for data in frame, pa.table(frame), *others:
        assert read_cases(data).states["X"] == ("0.1", "0.7")
