"""The flags that say how a model and a table are read."""

import json
import re
from pathlib import Path

import pytest

import jaxshield as js
from tests.formats.test_findings import ENTERED


@pytest.fixture
def shop(course):
    Path("shop.dne").write_text(ENTERED)
    Path("sales.csv").write_text("Sale\non\non\noff\noff\noff\n")
    Path("queues.csv").write_text("Queue\nlong\nshort\n")


@pytest.mark.parametrize("flag", ["", "--findings keep"])
@pytest.mark.parametrize(
    "line",
    [
        "info shop.dne",
        "query shop.dne -n Sale",
        "query shop.dne sales.csv -n Tired",
        "convert shop.dne shop.json",
        "shield shop.dne --at-least-one Tired=yes Queue=long",
        "plot shop.dne --information Sale -o shop.svg",
    ],
)
def test_every_command_names_the_findings(line, flag, shop, command):
    code, _, err = command(f"{line} {flag}")
    assert code == 0 and err.count("Queue=long") == 1
    assert "Queue=long" not in command(f"{line} --findings drop").err


@pytest.mark.parametrize("flag", ["", "--findings keep"])
def test_a_finding_that_becomes_a_constraint_is_not_announced(flag, command):
    ferry = Path(__file__).parents[2] / "examples" / "ferry.dne"
    Path("ferry.dne").write_bytes(ferry.read_bytes())
    code, _, err = command(f"shield ferry.dne --constraint-node Crewed=yes {flag}")
    assert (code, err) == (0, "")

    net = js.load("ferry.dne").replace(findings={"Crewed": "yes", "AdaAshore": "no"})
    js.save(net, "away.dne")
    err = command(f"shield away.dne --constraint-node Crewed {flag}").err
    assert "AdaAshore=no" in err and "Crewed" not in err


def test_answers_carry_the_findings(shop, succeed):
    assert "Given the findings Queue=long" in succeed("query shop.dne -n Sale")
    assert json.loads(succeed("query shop.dne --format json"))["findings"] == {"Queue": "long"}
    rows = json.loads(succeed("query shop.dne sales.csv --format json"))
    assert rows[-1]["findings"] == {"Queue": "long"}


@pytest.mark.parametrize("line", ["fit shop.dne sales.csv -o out.bif", "query shop.dne queues.csv"])
def test_a_choice_is_asked_for_by_its_flag(line, shop, command, succeed):
    code, out, err = command(line)
    assert (code, out) == (1, "") and not Path("out.bif").exists()
    assert re.search("error: .*--findings drop.*--findings keep", err)
    succeed(f"{line} --findings drop")


def test_a_stale_shield_can_be_dropped(succeed, fail):
    succeed("shield course.bif --at-least-one T_A,T_B=yes -o out.bif")
    Path("out.bif").write_text(Path("out.bif").read_text().replace("0.01, 0.99", "0.5, 0.5"))
    assert "use --shield drop." in fail("query out.bif")
    succeed("query out.bif --shield drop")


def test_the_table_flags_reach_every_command(succeed):
    js.save(js.Network([js.Node("Łąka", ["mak", "żyto"], table=[0.5, 0.5])]), "meadow.net")
    Path("data.txt").write_text("a:b\nid:Łąka\n1:mak\n2:-9\n3:żyto\n4:mak\n5:mak\n", "cp1250")
    flags = "--encoding cp1250 --separator : --header 2 --blanks -9"
    assert "\n2,0.5,0.5," in succeed(f"query meadow.net data.txt {flags}")
    for line in "fit meadow.net data.txt", "learn data.txt --ignore id --pseudocount 0":
        succeed(f"{line} -o out.json {flags}")
        assert js.load("out.json")["Łąka"].table == pytest.approx([0.75, 0.25])


def test_the_encoding_of_a_model(succeed, fail):
    Path("old.bif").write_text(Path("course.bif").read_text().replace("I_A", "Łąka"), "cp1250")
    Path("data.csv").write_text("Łąka\nyes\n", "utf-8")
    for line in "info old.bif", "query old.bif":
        assert "Łąka" in succeed(f"{line} --encoding cp1250")
        assert "with --encoding" in fail(f"{line} --encoding utf-8")
    assert "Łąka" in succeed("query old.bif data.csv --model-encoding cp1250")
    assert "with --model-encoding" in fail("query old.bif data.csv --model-encoding utf-8")


def test_the_advice_on_blanks_can_be_typed_back(succeed, fail):
    Path("data.csv").write_text("Sales area,Sold\nNA,yes\nEU,no\nUK,no\n")
    as_state, as_blank = re.findall(r"--blanks '[^']*'", fail("learn data.csv"))
    for flag, states in (as_state, ("EU", "NA", "UK")), (as_blank, ("EU", "UK")):
        succeed(f"learn data.csv -o out.json {flag}")
        assert js.load("out.json")["Sales area"].states == states
    assert "'NA'" not in succeed("learn data.csv --blanks --separator , --format json")
    assert "one form" in fail("learn data.csv --blanks NA Sold=no")
    assert "for a table" in fail("query course.bif --separator tab")


def test_the_counts_of_a_netica_case_file(succeed):
    Path("data.cas").write_text("IDnum NumCases I_A\n7 3 yes\n8 1 no\n")
    assert succeed("query course.bif data.cas -n I_A").startswith("IDnum,I_A=yes,")
    assert succeed("query course.bif data.cas --keep NumCases").startswith("IDnum,NumCases,")
    for flag, wanted in ("", 0.75), ("--weights NumCases", 0.75), ("--ignore NumCases", 0.5):
        succeed(f"fit course.bif data.cas -o out.json {flag}")
        assert js.load("out.json")["I_A"].table[0] == pytest.approx(wanted)
