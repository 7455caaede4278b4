"""Tables and rows that a file leaves out, marks as impossible, or gets slightly wrong."""

import itertools

import numpy as np
import pytest

import jaxshield as js
from jaxshield.model.support import possible_rows
from tests.formats.models import garden

PUMP = """bnet Plant {
node Power { states = (on, off); probs = (%s); };
node Motor { states = (runs, stands); parents = (Power); functable = (runs, stands); };
node Flow { states = (high, low); parents = (Power, Motor);
    %s; };
};"""


@pytest.mark.parametrize(
    "table",
    [
        "probs = (((1, 0), (@imposs, @imposs)), ((@imposs, @imposs), (0, 1)))",
        "functable = ((high, @imposs), (@imposs, low))",
    ],
)
def test_impossible_rows_that_cannot_occur_are_harmless(table, parse):
    assert js.marginals(parse("dne", PUMP % (".8, .2", table)))["Flow", "high"] == pytest.approx(
        0.8
    )


@pytest.mark.parametrize(
    "table",
    ["probs = (1, 0, 1, 0, 1, 0, @imposs, @imposs)", "functable = (high, low, low, @imposs)"],
)
def test_an_impossible_row_that_can_occur_is_refused(table, parse):
    with pytest.raises(js.FormatError, match=r"line 5: .*\(Power=off, Motor=stands\) of 'Flow'"):
        parse("dne", PUMP % ("1, 1e-300", table))
    assert js.marginals(parse("dne", PUMP % ("1, 0", table)))["Flow", "high"] == 1


@pytest.mark.parametrize("seed", range(20))
def test_possible_rows_are_those_that_enumeration_reaches(seed):
    rng, nodes = np.random.default_rng(seed), []
    for number in range(6):
        parents = rng.permutation(number)[:3].tolist()
        shape = [3] * (len(parents) + 1)
        table = (rng.random(shape) < rng.choice([0, 0.2, 1])) + np.eye(3)[rng.choice(3, shape[1:])]
        table /= table.sum(axis=-1, keepdims=True)
        nodes.append(js.Node(str(number), [0, 1, 2], list(map(str, parents)), table))
    wanted = np.zeros((3, 3, 3), bool)
    for case in itertools.product(range(3), repeat=6):
        rows = [tuple(case[int(parent)] for parent in node.parents) for node in nodes]
        wanted[rows[-1]] |= all(n.table[r][c] for n, r, c in zip(nodes, rows, case, strict=True))
    np.testing.assert_array_equal(possible_rows(js.Network(nodes), "5"), wanted.ravel())


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ("probs = (1, 0, *, *, 1, 0, 0, 1)", "row 1 (Power=on, Motor=stands) of 'Flow'"),
        ("functable = (high, @undef, low, low)", "row 1 (Power=on, Motor=stands) of 'Flow'"),
        ('title = "No table"', "for 'Flow'"),
    ],
)
def test_rows_that_netica_leaves_undefined_are_named(table, named, parse, caplog):
    assert parse("dne", PUMP % (".8, .2", table))["Flow"].table[0, 1].tolist() == [0.5, 0.5]
    assert named in caplog.text and "uniform" in caplog.text


def test_every_root_without_a_table_is_named(parse, caplog):
    nodes = "".join(f"node N{number} {{ states = (a, b); }};" for number in range(20))
    parse("dne", f"bnet B {{ {nodes} node Caption {{ states = (a); }}; }};")
    assert "'N0'" in caplog.text and "'N19'" in caplog.text and "Caption" not in caplog.text


COUNTS = """node Day { states = ("work" "rest"); } node Bus { states = ("early" "due" "late"); }
potential (Day) { data = (7 1); } potential (Bus | Day) { data = ((1 6 3) (%s)); }"""


@pytest.mark.parametrize(
    ("row", "wanted", "notice"),
    [
        ("0 0 0", [1 / 3] * 3, "row 1 (Day=rest) of 'Bus'. They are taken as uniform"),
        (".1 .3 .4", [1 / 8, 3 / 8, 4 / 8], "row 1 (Day=rest) of 'Bus' do not sum to 1"),
        ("1 0 3", [0.25, 0, 0.75], ""),
        (".25 .75 -6e-8", [0.25, 0.75, 0], ""),
    ],
)
def test_hugin_rows_that_are_no_distribution(row, wanted, notice, parse, caplog):
    np.testing.assert_allclose(parse("net", COUNTS % row)["Bus"].table, [[0.1, 0.6, 0.3], wanted])
    assert notice in caplog.text and bool(notice) == bool(caplog.text)


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "net", "xdsl", "dne", "uai"])
def test_round_off_below_zero_is_zero_and_more_is_refused(suffix, parse, written):
    text = written(suffix, js.Network([js.Node("A", ["a", "b", "c"], table=[0.25, 0.75, 1e-20])]))
    assert parse(suffix, text.replace("1e-20", "-1.2e-7")).tables[0].tolist() == [0.25, 0.75, 0]
    with pytest.raises(js.FormatError, match="below 0"):
        parse(suffix, text.replace("1e-20", "-1e-3"))


@pytest.mark.parametrize("suffix", ["bif", "xmlbif", "xdsl", "dne", "uai"])
def test_a_row_further_off_than_its_digits_explain_is_refused(suffix, parse, written):
    text = written(suffix, garden()).replace("0.8", "0.8049")
    with pytest.raises(js.FormatError, match=r"row 1 .* sums to 1\.0049"):
        parse(suffix, text)


@pytest.mark.parametrize("suffix", ["uai", "xdsl"])
def test_the_zeros_of_a_fit_stay_free_in_a_file(suffix, parse, written):
    net = js.fit(js.Network([js.Node("0", [0, 1])]), [{"0": 0}]).network
    refitted = js.fit(parse(suffix, written(suffix, net)), [{"0": 0}, {"0": 1}]).network
    assert refitted.tables[0].tolist() == [0.5, 0.5]


def test_uai_comments(parse, written, tmp_path):
    text = "c made by a solver\nc\n" + written("uai", garden()).replace("\n\n", "\nc 1 2 3\n")
    assert all(map(np.array_equal, parse("uai", text).tables, garden().tables))
    (path := tmp_path / "case.evid").write_text("c one finding\n1 2 0\n")
    assert js.load_evidence(path) == {"2": 0}
