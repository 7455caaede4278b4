import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib")
pytest.importorskip("pygraphviz")


def words_in(path):
    return " ".join(ElementTree.parse(path).getroot().itertext())


def test_a_network_around_a_node(succeed):
    succeed("plot course.bif W_A=yes -n I_A -o near.svg")
    words = words_in("near.svg")
    assert "W_A" in words and "76" in words and "I_B" not in words
    succeed("plot course.bif --no-bars -o all.png")
    assert Path("all.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags", ["--conditioned", "--side-effects", "--sensitivity T_A=yes", "--information T_A"]
)
def test_pictures_of_a_constrained_network(succeed, flags):
    succeed("convert course.bif rule.json --at-least-one T_A,T_B,T_C=yes")
    succeed(f"plot rule.json I_B=no {flags} -o chart.svg")
    assert "W_A" in words_in("chart.svg")


def test_fit_and_learn_draw_their_charts(succeed):
    Path("data.csv").write_text("I_A,W_A\nyes,yes\n?,yes\nno,no\nno,?\n")
    succeed("fit course.bif data.csv -o fitted.bif --plot history.svg")
    assert "iteration" in words_in("history.svg").lower()
    succeed("learn data.csv --plot pairs.svg")
    assert "I_A" in words_in("pairs.svg")


def test_mistakes_get_one_line(fail, monkeypatch):
    assert "names no picture" in fail("plot course.bif -o picture.txt")
    assert "one case" in fail("plot course.bif course.bif -o picture.png")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in fail("plot course.bif -o picture.png")
