import csv
import gzip
import io
import json
import math
import os
from pathlib import Path

import numpy as np
import pytest

import jaxshield as js
from jaxshield.cli import answers, case_files
from jaxshield.cli.cells import number_rows, text_cell

I_GIVEN_W = 0.3 * 0.75 / 0.295
"""P(I_A = yes given W_A = yes), where P(W_A = yes) = 0.295."""


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_bars_show_the_posterior(succeed):
    lines = succeed("query course.bif w_a=YES --nodes I_A,W_A").splitlines()
    assert lines[0].split() == ["I_A", "yes", "0.7627", "█" * 23]
    assert lines[2].split() == ["W_A", "(observed)", "yes", "1.0000", "█" * 30]
    assert lines[-1] == f"ln P(evidence) = {math.log(0.295):.6g}"


def test_one_case_for_programs(succeed):
    answer = json.loads(succeed("query course.bif --format json W_A=yes"))
    assert answer["marginals"]["I_A"]["yes"] == pytest.approx(I_GIVEN_W, rel=1e-14)
    assert answer["log_evidence"] == pytest.approx(math.log(0.295)) and answer["exact"] is True
    succeed("query course.bif W_A=yes -o case.csv --decimals 3 -n I_A")
    assert Path("case.csv").read_text() == "I_A=yes,I_A=no,log_evidence\n0.763,0.237,-1.221\n"


def test_awkward_names_and_labels(succeed):
    nodes = [
        js.Node("a=b, c", [">=65", "<65"], table=[0.25, 0.75]),
        js.Node("=rare", ["\x1b[2J", 7], ["a=b, c"], [[1e-9, 1 - 1e-9], [0.5, 0.5]]),
    ]
    js.save(js.Network(nodes), "odd.json")
    text = succeed("query odd.json 'a=b, c=>=65' -n =rare")
    assert "1e-09" in text and "\x1b" not in text
    (row,) = rows_of(succeed("query odd.json =rare=7.0 --format csv"))
    assert float(row["a=b, c=>=65"]) == pytest.approx(0.4) and row["'=rare=7"] == "1.0"


@pytest.mark.parametrize("chunk", [7, 2**16])
def test_a_table_has_every_bit_in_order(succeed, course, monkeypatch, chunk):
    monkeypatch.setattr(case_files, "_CHUNK_ROWS", chunk)
    monkeypatch.setattr(answers, "_BLOCK", 50)
    frame = js.sample(course, 28).to_frame()
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.5)
    frame.assign(case_id=[f"{row:03}" for row in range(28)]).to_csv("cases.csv")
    succeed("query course.bif cases.csv -o out.csv.gz")
    rows = rows_of(gzip.decompress(Path("out.csv.gz").read_bytes()).decode())
    assert [(row[""], row["case_id"]) for row in rows] == [(f"{n}", f"{n:03}") for n in range(28)]
    expected = js.marginals(course, frame)
    numbers = np.array([list(row.values())[2:] for row in rows], float)
    np.testing.assert_allclose(numbers[:, :-1], expected.packed, rtol=1e-13)
    np.testing.assert_allclose(numbers[:, -1], expected.log_evidence, rtol=1e-13)
    cases = json.loads(succeed("query course.bif cases.csv --format json"))
    assert [case["marginals"]["I_A"]["yes"] for case in cases] == numbers[:, 0].tolist()
    assert cases[27]["columns"] == {"": "27", "case_id": "027"}


def test_columns_are_kept_ignored_or_refused(succeed, fail):
    Path("cases.csv").write_text('ID;I_A;W_A;note\n-1;no;yes;"=SUM(A1,A2)"\n')
    assert "--keep 'note'" in fail("query course.bif cases.csv")
    assert "'nite'" in fail("query course.bif cases.csv --ignore nite note")
    (row,) = rows_of(succeed("query course.bif cases.csv --keep note,i_a --ignore I_A -n I_A"))
    assert list(row.values())[:3] == ["-1", "no", "'=SUM(A1,A2)"]
    assert float(row["I_A=yes"]) == pytest.approx(I_GIVEN_W)
    (row,) = rows_of(succeed("query course.bif cases.csv T_A=no --keep I_A --ignore note id"))
    assert (row["I_A"], row["I_A=no"], row["T_A=no"], "ID" in row) == ("no", "1.0", "1.0", False)


def test_a_table_without_rows_or_without_evidence(succeed):
    Path("cases.csv").write_text("id,W_A\n")
    assert succeed("query course.bif cases.csv -n I_A") == "id,I_A=yes,I_A=no,log_evidence\n"
    assert json.loads(succeed("query course.bif cases.csv --format json")) == []
    Path("cases.csv").write_text("id\na\nb\n")
    rows = rows_of(succeed("query course.bif cases.csv -n I_A --decimals 9"))
    assert [list(row.values()) for row in rows] == [[x, "0.3", "0.7", "0.0"] for x in "ab"]


def test_a_late_fault_names_its_line_and_leaves_the_old_file(succeed, fail, monkeypatch):
    monkeypatch.setattr(case_files, "_CHUNK_ROWS", 2)
    succeed("convert course.bif rule.json --at-least-one T_A,T_B=yes")
    Path("cases.csv").write_text("T_A,T_B\n" + "yes,no\n" * 5 + "no,no\n")
    Path("out.csv").write_text("old")
    assert "line 7 of cases.csv" in fail("query rule.json cases.csv -o out.csv")
    assert Path("out.csv").read_text() == "old"
    assert sorted(os.listdir()) == ["cases.csv", "course.bif", "out.csv", "rule.json"]
    lines = succeed("query rule.json cases.csv --impossible nan -n T_A").splitlines()
    assert lines[5].startswith("1.0,0.0,-") and lines[6] == ",,"


def test_approximate_answers_say_so(command):
    _, out, err = command("query course.bif T_A=yes -n I_A --method sampling --format csv")
    (row,) = rows_of(out)
    assert "approximate" in err
    assert abs(float(row["I_A=yes"]) - 0.3 * 0.0775 / 0.03655) < 5 * float(row["I_A=yes stderr"])
    assert "+-" in command("query course.bif --method sampling").out
    answer = json.loads(command("query course.bif --method loopy --format json").out)
    assert (answer["exact"], answer["converged"]) == (False, True)


def test_uai_evidence_on_a_markov_network(succeed):
    Path("pair.uai").write_text("MARKOV 2 2 2 1 2 0 1 4 1 2 3 1")
    Path("pair.uai.evid").write_text("1 0 1")
    answer = json.loads(succeed("query pair.uai pair.uai.evid --format json"))
    assert answer["marginals"]["1"] == pytest.approx({"0": 0.75, "1": 0.25})
    assert json.loads(succeed("info pair.uai --format json"))["factors"] == [["0", "1"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("W_A=maybe", "'yes', 'no'"),
        ("W_A=", "not a state"),
        ("W_X=yes", "Did you mean"),
        ("W_A=yes w_a=no", "two states"),
        ("W_A", "neither NAME=STATE nor a file"),
        ("cases.csv W_A=no", "twice"),
        ("cases.csv cases.csv", "after -o"),
        ("cases.csv -o cases.csv", "would be lost"),
        ("cases.csv -o nowhere/out.csv", "folder"),
        ("cases.csv --format bars", "one case"),
        ("--samples 10", "--method sampling"),
        ("--decimals -1", "0 to 15"),
        ("--work-limit 1", "approximate with --method sampling or --method loopy"),
        ("--keep id", "CSV file"),
    ],
)
def test_mistakes_get_one_line(fail, arguments, cause):
    Path("cases.csv").write_text("W_A\nyes\n")
    assert cause in fail(f"query course.bif {arguments}")


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " =1", "-inf"])
def test_formulas_become_text(text):
    assert list(csv.reader([text_cell(text).decode()])) == [["'" + text]]


@pytest.mark.parametrize("text", ["-1", "-1.5e-3", "-0,5", "+7", "007", 'a"b', "a;=1", "x\ny", "é"])
def test_other_cells_stay_as_they_are(text):
    for separator in ",;":
        assert list(csv.reader([text_cell(text).decode()], delimiter=separator)) == [[text]]


def test_numbers_are_read_back_exactly():
    numbers = np.exp(np.random.default_rng(0).uniform(-744, 0, (200, 3))) * [1, -1, 1]
    assert [list(map(float, row.split(b","))) for row in number_rows(numbers)] == numbers.tolist()
