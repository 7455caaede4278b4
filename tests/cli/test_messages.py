"""The library's remedies, respelled as options."""

import re
from argparse import Namespace
from pathlib import Path

import pytest

import jaxshield as js
from jaxshield.cli.advice import with_flags


def test_a_remedy_is_a_command(fail):
    error = fail("convert course.bif out.net --at-least-one T_A,T_B=yes")
    assert "`jaxshield shield`" in error and "shield(net)" not in error
    net = js.load("course.bif").replace(constraints=[js.at_least_one(["T_A", "T_B"], "yes")])
    with pytest.raises(js.FormatError, match=r"shield\(net\)"):  # Back in Python.
        js.save(net, "out.net")


def test_an_unsatisfiable_constraint_advises_the_commands_that_exclude(succeed, fail):
    power = js.Node("Power", ["on", "off"], table=[0.9, 0.1])
    lamp = js.Node("Lamp", ["on", "off"], ["Power"], [[0.5, 0.5], [0, 1]])
    js.save(js.Network([power, lamp], [js.at_least_one(["Lamp"], "on")]), "lamp.json")
    for line in "shield lamp.json", "query lamp.json":
        assert "or pass --unsatisfiable exclude (to `shield`, `fit` or `convert`)" in fail(line)
    succeed("convert lamp.json lit.json --unsatisfiable exclude")
    succeed("query lit.json")


def test_a_constraint_in_a_query_is_sent_to_convert(fail):
    error = fail("query course.bif I_A=yes --exactly-one T_A,T_B=yes", 2)
    assert "`jaxshield convert MODEL new.json --exactly-one ...`" in error
    assert "convert" not in fail("learn cases.csv --exactly-one T_A,T_B=yes", 2)


def test_a_path_in_place_of_a_model_is_sent_to_load():
    with pytest.raises(js.ModelError, match=r"load\(path\)"):
        js.marginals("course.bif")


def test_keywords_without_a_value_become_flags_that_the_command_has():
    message = "Raise memory_limit, or work_limit. Name some with nodes=[...]."
    spelled = with_flags(message, Namespace(memory_limit=None, nodes=[]))
    assert spelled == "Raise --memory-limit, or work_limit. Name some with --nodes."


def test_the_case_numbers_of_netica_are_copied(succeed):
    Path("cases.cas").write_text("// ~->[CASE-1]->~\nIDnum\tW_A\tT_A\n7\tyes\t*\n")
    lines = succeed("query course.bif cases.cas -n I_A --decimals 4").splitlines()
    assert lines == ["IDnum,I_A=yes,I_A=no,log_evidence", "7,0.7627,0.2373,-1.2208"]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("query course.bif -n I_A W_A=yes", "Put evidence before options"),
        ("query course.bif -o beliefs.xlsx", "Use .csv or .json"),
        ("info course.neta", "Netica also opens and saves .dne"),
    ],
)
def test_usual_slips_get_their_own_advice(line, advice, fail):
    assert advice in fail(line)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("query course.bif T_A=yes", ["--work-limit", "--nodes", "--method", "--method"]),
        ("fit course.bif cases.csv -o out.bif", ["--work-limit"]),
    ],
)
def test_a_refusal_advises_the_options_of_its_own_command(line, flags, fail):
    Path("cases.csv").write_text("T_A\nyes\nno\n")
    error = fail(f"{line} --work-limit 1")
    assert re.findall(r"--[a-z-]+", error) == flags and "=" not in error
