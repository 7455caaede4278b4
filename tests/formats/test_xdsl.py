"""What GeNIe makes of the XDSL files that we write, and what we make of its own."""

import itertools
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxshield as js
from tests.formats.models import assert_same

DOSES = [0.7, 0.2, 0.06, 0.04]
FILE = """<smile><nodes>
<cpt id="Dose"><state id="a"/><state id="b"/><state id="c"/><state id="d"/>
  <probabilities>.7 .2 .06 .04</probabilities></cpt>
<noisymax id="Rash"><state id="yes"/><state id="no"/><parents>Dose</parents>
  <strengths>%s</strengths><parameters>.8 .2  .5 .5  .1 .9  0 1  -1e-8 1</parameters></noisymax>
</nodes><extensions><genie app="%s"/></extensions></smile>"""


@pytest.mark.parametrize("app", ["GeNIe 4.0", "jaxshield, writer 2", "jaxshield 3.0", ""])
def test_strengths_give_the_row_of_each_state(app, parse):
    (link,) = parse("xdsl", FILE % ("3 0 1 2", app))["Rash"].table.links
    assert link[:, 0].tolist() == [0, 0.8, 0.5, 0.1]


def test_in_our_first_files_strengths_give_the_state_of_each_row(parse):
    (link,) = parse("xdsl", FILE % ("1 2 3 0", "jaxshield"))["Rash"].table.links
    assert link[:, 0].tolist() == [0, 0.8, 0.5, 0.1]


@pytest.mark.parametrize("effects", list(itertools.permutations([0, 0.1, 0.5, 0.8]))[::3])
def test_a_written_noisymax_has_each_effect_in_the_row_that_it_names(effects, written, parse):
    table = js.noisy_max([[[p, 1 - p] for p in effects]], order=["no", "yes"])
    dose = js.Node("Dose", list("abcd"), table=DOSES)
    text = written("xdsl", js.Network([dose, js.Node("Rash", ["yes", "no"], ["Dose"], table)]))
    root = ElementTree.fromstring(text)
    rows = np.array(root.findtext(".//parameters").split(), float).reshape(-1, 2)
    strengths = list(map(int, root.findtext(".//strengths").split()))
    assert tuple(rows[strengths, 0]) == effects and rows[3].tolist() == [0, 1]
    assert root.find(".//genie").get("app") != "jaxshield"
    assert js.marginals(parse("xdsl", text))["Rash", "yes"] == pytest.approx(np.dot(DOSES, effects))


def test_a_node_of_one_state_gets_a_second_in_the_file_alone(written, parse):
    table = [[[0.1, 0.9]], [[0.6, 0.4]]]
    net = js.Network(
        [
            js.Node("A", ["x", "y"], table=[0.3, 0.7]),
            js.Node("Only", ["one"], ["A"], [[1], [1]]),
            js.Node("B", ["x", "y"], ["A", "Only"], table),
        ]
    )
    text = written("xdsl", net)
    nodes = ElementTree.fromstring(text).findall("nodes/cpt")
    assert [len(node.findall("state")) for node in nodes] == [2, 2, 2]
    assert [len(node.findtext("probabilities").split()) for node in nodes] == [2, 4, 8]
    assert_same(parse("xdsl", text), net)
    used = parse("xdsl", text.replace("1.0 0.0 1.0 0.0", "1.0 0.0 0.5 0.5"))
    assert used["Only"].table.tolist() == [[1, 0], [0.5, 0.5]]


def test_padding_past_the_limit_is_refused(written):
    parents = [js.Node(f"P{number}", ["on"], table=[1]) for number in range(30)]
    child = js.Node("C", ["on"], [node.name for node in parents], np.ones((1,) * 31))
    with pytest.raises(js.FormatError, match="parents of one state"):
        written("xdsl", js.Network([*parents, child]))
