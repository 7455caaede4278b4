"""Arguments of the wrong kind get the library's own errors, with advice that fits."""

import numpy as np
import pytest

import jaxshield as js

NET = js.Network([js.Node("A", ["x", "y"], table=[0.5, 0.5]), js.Node("B", js.Bands([0, 1, 2]))])
DATA = {js.Cases: [[0], [1]], js.Sequences: [[[0], [1]], [[1], [1]]]}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("index", [3, "ab", np.zeros((2, 2))])
def test_an_index_must_be_a_list_of_labels(kind, index):
    with pytest.raises(js.EvidenceError, match="must be a list of labels"):
        kind(["A"], DATA[kind], index=index)


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("subscript", [None, True, np.False_])
def test_a_subscript_cannot_add_an_axis(kind, subscript):
    with pytest.raises(js.EvidenceError, match=kind.__name__):
        kind(["A"], DATA[kind])[subscript]


def test_an_ellipsis_cannot_slice_the_columns_of_sequences():
    with pytest.raises(js.EvidenceError, match="indexed by sequence"):
        js.Sequences(["A"], DATA[js.Sequences])[..., 1:]


@pytest.mark.parametrize("name", ["A", "B"])
@pytest.mark.parametrize("value", [js.Likelihood([1, 2]), js.one_of(["x", "y"])])
def test_uncertain_evidence_in_a_cell_is_told_where_it_belongs(name, value):
    rows = [{name: None}, {name: value}]
    for read in (lambda: js.encode(NET, rows)), (lambda: js.learn.read_cases(rows)):
        with pytest.raises(js.EvidenceError, match=r"\(rows, states\)"):
            read()


@pytest.mark.parametrize("position", [3, np.array(3), "12"])
@pytest.mark.parametrize(
    ("kind", "arguments"), [(js.Node, [["x"]]), (js.Decision, [["x"]]), (js.Utility, [[], 1])]
)
def test_a_position_must_be_a_list(kind, arguments, position):
    with pytest.raises(js.ModelError, match="position of 'A'"):
        kind("A", *arguments, position=position)
