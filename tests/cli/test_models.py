"""The commands that describe, shield, fit, learn and convert models."""

import json
from pathlib import Path

import numpy as np
import pytest

import jaxshield as js
from jaxshield.cli import parser
from jaxshield.learn.structure.comparison import MODELS
from jaxshield.shielding.methods import METHODS

TEACHING = ["T_A", "T_B", "T_C"]
CONDITIONED = 0.376226
"""P(I_A = yes) under a plain constraint node for at least one of TEACHING."""


def test_the_choices_are_those_of_the_library():
    assert parser.SHIELD_METHODS.split() == list(METHODS)
    assert parser.LEARNED_MODELS.split() == list(MODELS)


def test_info(succeed):
    assert "W_A   yes, no  I_A\n" in succeed("info course.bif")
    facts = json.loads(succeed("info course.bif --format json"))
    assert facts["nodes"][1]["parents"] == ["I_A"] and facts["plan"]["cost"] > 0
    js.save(js.Network([js.Node("A", [0, 1])]), "bare.json")
    assert "no table" in succeed("info bare.json")


def test_shield_prints_the_side_effects_and_writes_the_network(command, succeed):
    code, out, err = command("shield course.bif --at-least-one T_A,T_B=yes T_C=yes -o out.net")
    assert code == 0 and f"I_A   yes    0.300000  {CONDITIONED}" in out
    assert err.startswith("jaxshield: note:") and "enter the findings" in err
    beliefs = json.loads(succeed("query out.net T_A,T_B=no --format json"))["marginals"]
    assert beliefs["T_C"]["yes"] == pytest.approx(1) and len(beliefs) == 9
    assert js.marginals(js.load("out.net"))["I_A", "yes"] == pytest.approx(0.3)
    assert json.loads(succeed("info out.net --format json"))["shielded"]["certified"]


@pytest.mark.parametrize("findings", [{}, {"Held": "yes"}])
def test_shield_takes_a_constraint_node(succeed, fail, course, findings):
    table = np.tile([1.0, 0.0], (2, 2, 2, 1))
    table[1, 1, 1] = 0, 1
    held = js.Node("Held", ["yes", "no"], TEACHING, table)
    js.save(js.Network([*course.nodes, held], findings=findings), "held.dne")
    line = "shield held.dne --format json --constraint-node held"
    if not findings:
        assert "Held=yes" in fail(line)
        line += "=yes"
    effects = json.loads(succeed(line))["side_effects"]
    assert effects["shielded"]["I_A"]["yes"] == pytest.approx(0.3)
    assert effects["conditioned"]["I_A"]["yes"] == pytest.approx(CONDITIONED, abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "rules"),
    [
        ("--at-most-one T_A,T_B,T_C=yes", [js.at_most_one(TEACHING, "yes")]),
        ("--exactly-one T_A=yes T_B=no", [js.exactly_one({"T_A": "yes", "T_B": "no"})]),
        ("--count-between 2 3 T_A,T_B,T_C=no", [js.count_between(TEACHING, "no", 2, 3)]),
        ("--at-least-one T_A=yes T_A=no", [js.at_least_one({"T_A": ["yes", "no"]})]),
        ("--all-different T_A T_B", [js.all_different(["T_A", "T_B"])]),
        (
            "--all-equal T_A,T_B --all-equal W_C,T_C",
            [js.all_equal(["T_A", "T_B"]), js.all_equal(["W_C", "T_C"])],
        ),
    ],
)
def test_constraint_flags(succeed, flags, rules):
    succeed(f"convert course.bif rules.json {flags}")
    assert js.load("rules.json").constraints == tuple(rules)


def test_convert(succeed, course):
    assert succeed("convert course.bif course.xdsl.gz") == ""
    for node in js.load("course.xdsl.gz").nodes:
        np.testing.assert_array_equal(node.table, course[node.name].table)


def test_fit_counts_weighted_rows(succeed, fail):
    js.save(js.Network([js.Node("A", ["x", "y"]), js.Node("B", [0, 1], ["A"])]), "bare.json")
    Path("data.csv").write_text("id,A,B,n,note\n1,x,0,3,\n2,x,1,1,\n3,y,1,4,late\n")
    line = "fit bare.json data.csv -o fitted.bif --weights n --pseudocount 1"
    assert "pass --ignore 'note'" in fail(line)
    facts = json.loads(succeed(f"{line} --ignore note --format json"))
    np.testing.assert_allclose(js.load("fitted.bif")["B"].table, [[4 / 6, 2 / 6], [1 / 6, 5 / 6]])
    likelihood = np.log([2 / 6, 1 / 6, 5 / 12]) @ [3, 1, 4]
    assert (facts["method"], facts["log_likelihood"]) == ("counts", pytest.approx(likelihood))


def test_fit_through_blanks_leaves_frozen_tables(succeed, course):
    Path("data.csv").write_text("I_A,W_A\nyes,yes\n?,yes\nno,no\nno,?\n")
    assert "Fit by em" in succeed("fit course.bif data.csv -o fitted.json --frozen W_A")
    fitted = js.load("fitted.json")
    np.testing.assert_array_equal(fitted["W_A"].table, course["W_A"].table)
    p = fitted["I_A"].table[0]
    assert p == pytest.approx((1 + 0.75 * p / (0.75 * p + 0.1 * (1 - p))) / 4, abs=1e-4)


def test_learn(succeed, course):
    js.sample(course, 1500).to_frame()[["I_A", "W_A", "T_A"]].to_csv("data.csv", index=False)
    succeed("learn data.csv -o tree.bif")
    assert [node.parents for node in js.load("tree.bif").nodes] == [(), ("I_A",), ("W_A",)]
    line = "learn data.csv --target w_a --ignore T_A --model prior naive-bayes -o best.json"
    facts = json.loads(succeed(f"{line} --format json"))
    assert facts["model"] == "naive_bayes" and len(facts["scores"]) == 2
    assert {n.name: n.parents for n in js.load("best.json").nodes} == {"I_A": ("W_A",), "W_A": ()}
    for kind in "dependency_network", "remove_loops", "hidden_tree":
        assert f"Learned {kind} from 1,500 rows" in succeed(f"learn data.csv --model {kind}")
    knowledge = "--tier t_a --tier W_A,I_A --required W_A I_A --resamples 2 --format json"
    facts = json.loads(succeed(f"learn data.csv {knowledge} -o found.json"))
    assert facts["model"] == "search" and ["W_A", "I_A", 1, 1] in facts["strengths"]
    assert js.load("found.json")["T_A"].parents == ()


def test_learn_takes_bands_and_weights(succeed, fail):
    with open("pulse.csv", "w") as file:
        file.write("id;Pulse;Age;n\n1;61,5;30;3\n2;120;40;1\n3;99,9;50;4\n")
    succeed("learn pulse.csv --weights n --bands Pulse=0,100,200 Age=2 --pseudocount 0 -o out.json")
    net = js.load("out.json")
    assert net.names == ("Pulse", "Age") and len(net["Age"].states) == 2
    assert net["Pulse"].table.tolist() == [7 / 8, 1 / 8]
    assert "COLUMN=NUMBER" in fail("learn pulse.csv --bands Pulse")
    assert "search" in fail("learn pulse.csv --ignore id --model spanning_tree --max-parents 1")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("info missing.bif", "missing.bif: No such file"),
        ("info damaged.bif", "damaged.bif, line 1"),
        ("shield course.bif", "no constraints"),
        ("shield course.bif --at-least-one T_A T_B", "NAME=STATE"),
        ("shield course.bif --count-between T_A,T_B=yes", "two whole numbers"),
        ("shield course.bif --all-equal T_A,T_B -o out.txt", "names no format"),
        ("convert course.bif out.bif --all-equal T_A,T_B", "`jaxshield shield`"),
        ("fit course.bif data.csv -o out.bif --all-equal T_A,T_B", ".json"),
        ("learn data.csv --model naive_bayes", "--target"),
        ("learn data.csv --target nothing", "no column 'nothing'"),
    ],
)
def test_mistakes_get_one_line(fail, line, cause):
    Path("damaged.bif").write_text("variable {")
    Path("data.csv").write_text("T_A\nyes\nno\n")
    assert cause in fail(line)


@pytest.mark.parametrize("line", ["", "frobnicate", "query", "info course.bif --colour"])
def test_mistakes_in_usage_get_one_line(fail, line):
    assert "--help" in fail(line, 2)
