"""The commands on Raiffa's oil wildcatter, whose best policy is worth 22.5."""

import csv
import json
from pathlib import Path

import pytest

import jaxshield as js


def wildcatter():
    seismic = [[[0.1, 0.3, 0.6], [0.3, 0.4, 0.3], [0.5, 0.4, 0.1]], [[0, 0, 1]] * 3]
    return js.InfluenceDiagram(
        [
            js.Node("Oil", ["dry", "wet", "soaking"], table=[0.5, 0.3, 0.2]),
            js.Decision("Test", ["yes", "no"]),
            js.Node("Result", ["closed", "open", "diffuse"], ["Test", "Oil"], seismic),
            js.Decision("Drill", ["yes", "=no"], ["Test", "Result"]),
            js.Utility("Cost", ["Test"], [-10, 0]),
            js.Utility("Reward", ["Drill", "Oil"], [[-70, 50, 200], [0, 0, 0]]),
        ]
    )


@pytest.fixture(autouse=True)
def files(course):
    js.save(wildcatter(), "oil.json")
    Path("wells.csv").write_text("id,Test,Result\na,,\nb,yes,diffuse\nc,yes,\nd,no,open\n")


def test_one_case(succeed):
    lines = [line.split() for line in succeed("decide oil.json").splitlines()]
    assert lines[:2] == [["Expected", "utility:", "22.5"], ["Next:", "Test=yes"]]
    assert ["yes", "closed", "yes", "77.5", "-10"] in lines
    assert not any(line[:2] == ["no", "open"] for line in lines)
    facts = json.loads(succeed("decide oil.json --format json --value-of Oil --before Test"))
    assert (facts["decision"], facts["action"], facts["exact"]) == ("Test", "yes", True)
    assert facts["value_of_information"] == {"Oil": pytest.approx(55 - 22.5)}
    assert facts["policies"]["Drill"][0] == {
        "given": {"Test": "yes", "Result": "closed"},
        "choice": "yes",
        "options": pytest.approx({"yes": 77.5, "=no": -10}),
    }
    assert succeed("decide oil.json Test=yes Drill==no") == "Expected utility: -10\n"


def test_a_policy_as_csv(succeed):
    rows = list(csv.reader(succeed("decide oil.json --policy Drill --format csv").splitlines()))
    assert rows[0] == ["Test", "Result", "Drill", "Drill=yes", "Drill==no"]
    assert [row[2] for row in rows[1:]] == ["yes", "yes", "'=no", "yes"]


def test_utilities_without_a_decision(succeed, command):
    sign = js.Node("S", ["a", "b"], table=[0.25, 0.75])
    js.save(js.InfluenceDiagram([sign, js.Utility("U", ["S"], [4, 0])]), "bare.json")
    assert succeed("decide bare.json") == "Expected utility: 1\n"
    assert "needs a decision" in command("decide bare.json --value-of S").err


def test_a_long_policy_is_cut_unless_it_is_asked_for(succeed):
    sign, guess = js.Node("S", list(range(50)), table=[0.02] * 50), js.Decision("D", [0, 1], ["S"])
    score = js.Utility("U", ["S", "D"], [[n % 2, 0.5] for n in range(50)])
    js.save(js.InfluenceDiagram([sign, guess, score]), "long.json")
    assert "pass --policy 'D'" in succeed("decide long.json")
    assert succeed("decide long.json --policy D").splitlines()[-1].split() == [
        "49",
        "0",
        "1",
        "0.5",
    ]


@pytest.mark.parametrize("chunk", [1, 100])
def test_a_table_of_cases(chunk, succeed, monkeypatch):
    monkeypatch.setattr("jaxshield.cli.case_files._CHUNK_ROWS", chunk)
    text = succeed("decide oil.json wells.csv --impossible nan --value-of Oil --before Drill")
    a, b, c, d = csv.DictReader(text.splitlines())
    assert [
        (row["id"], row["decision"], row["action"], row["settled"]) for row in (a, b, c, d)
    ] == [
        ("a", "Test", "yes", "yes"),
        ("b", "Drill", "'=no", "yes"),
        ("c", "Drill", "yes", "no"),
        ("d", "Drill", "", ""),
    ]
    found = [a["Test=no"], a["value of Oil"], b["expected_utility"], c["Drill=yes"]]
    assert list(map(float, found)) == pytest.approx([20, 32.5, -10, 10])
    assert a["Drill=yes"] == b["Test=yes"] == d["expected_utility"] == ""


def test_info_and_convert(succeed, command):
    nodes = json.loads(succeed("info oil.json --format json"))["nodes"]
    assert [node["kind"] for node in nodes] == ["chance", "decision"] * 2 + ["utility"] * 2
    assert "no table" not in succeed("info oil.json")
    assert command("convert oil.json poor.json --at-most-one Test,Drill=yes").code == 0
    assert succeed("decide poor.json").startswith("Expected utility: 20\nNext: Test=no")
    assert command("convert oil.json followed.json --follow").code == 0
    assert js.marginals(js.load("followed.json"))["Drill", "yes"] == pytest.approx(0.59)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("query oil.json", "which query does not take. Use `jaxshield decide`"),
        ("shield oil.json", "'Test', 'Drill', 'Cost', 'Reward'"),
        ("fit oil.json wells.csv -o new.json", "convert --follow"),
        ("convert oil.json new.json --constraint-node Result=open", "--constraint-node does not"),
        ("convert oil.json oil.bif", "or pass --follow"),
        (
            "convert oil.json new.net --at-most-one Test,Drill=yes",
            "follows the best policy. A .json",
        ),
        ("convert course.bif new.json --follow", "--follow is for decisions"),
        ("convert oil.json new.json --memory limited", "--memory needs --follow"),
        ("decide course.bif", "holds no decisions"),
        ("decide oil.json wells.csv", "line 5 of wells.csv"),
        ("decide oil.json wells.csv --policy Drill", "show one case"),
        ("decide oil.json --policy Oil", "'Oil' is not a decision"),
        ("decide oil.json --value-of Oil", "needs --before, with one of 'Test', 'Drill'"),
        ("decide oil.json --before Drill", "needs --value-of"),
        ("decide oil.json -o course.bif", "course.bif"),
    ],
)
def test_refusals(line, message, command):
    code, _, err = command(line)
    assert code == 1
    assert message in err
