import string
import subprocess
import sys
import xml.etree.ElementTree as ET
from itertools import combinations

import numpy as np
import pytest

import jaxshield as js
from tests.shielding.models import instructors

pytest.importorskip("pygraphviz")
agg = pytest.importorskip("matplotlib.backends.backend_agg")
patches = pytest.importorskip("matplotlib.patches")


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def boxes(figure):
    return [p.get_bbox() for p in figure.axes[0].patches if isinstance(p, patches.FancyBboxPatch)]


def place(figure, title):
    return np.array(figure.axes[0].texts[texts(figure).index(title)].get_position())


def assert_tidy(figure):
    """No boxes overlap, and all text is on the figure and no wider than its box."""
    axes, drawn = figure.axes[0], boxes(figure)
    assert not any(a.overlaps(b) for a, b in combinations(drawn, 2))
    renderer = agg.FigureCanvasAgg(figure).get_renderer()  # Else each text makes its own.
    for text in axes.texts[:60]:
        corners = text.get_window_extent(renderer).transformed(axes.transData.inverted()).corners()
        assert all(axes.viewLim.contains(*corner) for corner in corners)
        for box in drawn:
            if box.contains(*text.get_position()):
                assert all(box.padded(1).contains(*corner) for corner in corners)


def tree(count, children=3):
    nodes = [js.Node("N0", ["a", "b"], table=[0.5, 0.5])]
    for n in range(1, count):
        parent = f"N{(n - 1) // children}"
        nodes.append(js.Node(f"N{n}", ["a", "b"], [parent], [[0.9, 0.1], [0.2, 0.8]]))
    return js.Network(nodes)


def test_shielded_beside_conditioned_beliefs(tmp_path):
    figure = js.plot(instructors(), conditioned=True, path=tmp_path / "net.png")
    shown = texts(figure)
    start = shown.index("I_A")
    assert shown[start + 1 : start + 7] == ["yes", "0.300", "0.376", "no", "0.700", "0.624"]
    assert {"at least 1: yes", "shielded", "conditioned", "constraint"} <= set(shown)
    assert place(figure, "I_A")[1] > place(figure, "W_A")[1] > place(figure, "T_A")[1]
    assert (tmp_path / "net.png").read_bytes()[:4] == figure._repr_png_()[:4] == b"\x89PNG"
    assert_tidy(figure)


def test_a_bar_is_as_long_as_its_probability():
    figure = js.plot(js.Network([js.Node("A", [0, 1], table=[0.3, 0.7])]))
    widths = [path.get_extents().width for path in figure.axes[0].collections[-1].get_paths()]
    np.testing.assert_allclose(np.array(widths) / widths[0], [1, 0.3, 1, 0.7])


def test_kinds_of_node_are_told_apart():
    shielded = js.shield(instructors().replace(findings={"I_B": "yes"}))
    figure = js.plot(shielded, {"T_A": "no", "W_C": js.Likelihood([1, 2]), "I_C": None})
    colours = [p.get_facecolor() for p in figure.axes[0].patches[: len(shielded.network)]]
    assert sorted(map(colours.count, set(colours))) == [1, 2, 2, 6]
    assert texts(figure)[-3:] == ["evidence", "finding", "helper"]


def test_names_stay_text(tmp_path):
    names = ["$a_1$ \\nope{", "<b>R&D</b>", "\"q\" 'r' -> s;", "]]>--"]
    nodes = [js.Node(name, ["$\\bad$", "<5\x00"], table=[0.5, 0.5]) for name in names]
    net = js.Network(nodes, [js.at_least_one(names, "$\\bad$")])
    js.plot(net, path=tmp_path / "net.png")
    js.plot(net, path=tmp_path / "net.svg")
    found = {element.text for element in ET.parse(tmp_path / "net.svg").findall(".//{*}text")}
    assert {*names, "$\\bad$", "<5 ", "at least 1: $\\bad$"} <= found


def test_stored_positions_are_kept_and_spread_out():
    places = {"I": 9, "W": 5, "T": 1}
    net = instructors()
    nodes = [n.replace(position=("ABC".index(n.name[2]), places[n.name[0]])) for n in net.nodes]
    figure = js.plot(net.replace(nodes=nodes))
    assert place(figure, "I_A")[1] < place(figure, "T_A")[1]  # A file's y runs downwards.
    assert place(figure, "I_A")[0] < place(figure, "I_B")[0] < place(figure, "I_C")[0]
    assert_tidy(figure)
    afresh = js.plot(net.replace(nodes=nodes), positions=False)
    assert place(afresh, "I_A")[1] > place(afresh, "T_A")[1]
    assert_tidy(js.plot(net.replace(nodes=[n.replace(position=(0, 0)) for n in nodes])))


@pytest.mark.parametrize(("count", "children"), [(1, 1), (37, 3), (37, 40), (120, 3)])
def test_every_size_is_tidy(count, children, capfd):
    figure = js.plot(tree(count, children))
    assert len(boxes(figure)) == count and max(figure.bbox.size) / min(figure.bbox.size) < 6
    assert_tidy(figure)
    assert not capfd.readouterr().err


def test_a_large_network_is_drawn_around_chosen_nodes():
    net = tree(2000)
    with pytest.raises(js.TooLarge, match="nodes="):
        js.plot(net)
    shown = texts(js.plot(net, {"N1999": "a"}, nodes="N1"))
    assert [text for text in shown if text[0] == "N"] == ["N0", "N1", "N4", "N5", "N6"]
    assert "+2" in shown and shown[-1] == "5 of 2,000 nodes, evidence on 1 not shown"
    assert len(boxes(js.plot(net, nodes=["N1", "N2"], depth=0))) == 2
    assert len(boxes(js.plot(net, nodes="N1", depth=10**9, bars=False))) == 80


def test_a_constraint_makes_its_nodes_neighbours():
    shown = texts(js.plot(instructors(), nodes="T_A", bars=False))
    assert {"W_A", "T_B", "T_C", "at least 1: yes"} <= set(shown) and "W_B" not in shown
    wide = tree(100).replace(constraints=[js.at_most_one([f"N{n}" for n in range(40, 100)], "a")])
    assert "+51" in texts(js.plot(wide, nodes="N99", bars=False))


def test_many_states_small_numbers_and_missing_tables():
    table = np.append([0.9, 1e-6, 0.099999], np.zeros(97))
    shown = texts(js.plot(js.Network([js.Node("A", range(100), table=table)])))
    assert shown[1:5] == ["0", "0.900", "1", "1e-06"]
    assert shown[-3:] == ["3 … 99", "0.000", "mean 0.2, sd 0.6"]
    assert texts(js.plot(js.Network([js.Node("A", [0, 1], title="Age")]))) == ["Age"]


def test_a_markov_network_with_approximate_beliefs():
    factors = [(["A", "B"], [[3, 1], [1, 1]]), (["B", "C", "D"], np.ones((2, 2, 2)))]
    figure = js.plot(js.MarkovNetwork(dict.fromkeys("ABCD", (0, 1)), factors), method="loopy")
    assert {"0.667", "factor", "approximate beliefs"} <= set(texts(figure))
    assert_tidy(figure)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"evidence": [{}, {}]}, js.EvidenceError, "one case"),
        ({"nodes": "N9"}, js.ModelError, "no node"),
        ({"nodes": []}, js.ModelError, "no nodes"),
        ({"path": "net.txt"}, js.FormatError, ".svg"),
        ({"conditioned": True}, js.OptionError, "constraints"),
        ({"depth": -1}, js.OptionError, "depth"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        js.plot(tree(3), **options)


@pytest.mark.parametrize("package", ["matplotlib", "pygraphviz"])
def test_a_missing_package_says_what_to_install(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(js.MissingPackage, match="pip install matplotlib pygraphviz"):
        js.plot(tree(3))


def test_optional_packages_are_not_imported_with_jaxshield():
    heavy = {"matplotlib", "pygraphviz", "sklearn", "pgmpy", "pyagrum", "pandas"}
    code = (
        f"import sys; from jaxshield import *; sys.exit(' '.join({heavy} & {{*sys.modules}}) or 0)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b""


def test_public_files_with_positions(data_dir):
    for name in "dne/unbbayes_01_ChestClinic.dne", "xdsl/makebelieve_Asia.xdsl":
        assert_tidy(js.plot(js.load(data_dir / "formats" / name)))


def test_a_failed_drawing_leaves_the_old_picture(tmp_path, monkeypatch):
    def half_written(self, file, **options):
        file.write(b"half")
        raise KeyboardInterrupt

    (path := tmp_path / "old.png").write_bytes(b"old")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", half_written)
    with pytest.raises(KeyboardInterrupt):
        js.plot(js.Network([js.Node("A", [0, 1])]), path=path)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_a_picture_given_as_evidence_gets_advice():
    with pytest.raises(js.OptionError, match=r"path='net\.png'"):
        js.plot(js.Network([js.Node("A", [0, 1], table=[0.5, 0.5])]), "net.png")


def test_states_that_share_a_row_are_neighbours():
    table = np.full(26, 0.01)
    table[[2, 3, 4, 5, 6, 20, 21]] = 0.81 / 7
    shown = texts(js.plot(js.Network([js.Node("A", list(string.ascii_lowercase), table=table)])))
    assert shown[1::2] == ["a … b (2)", *"cdefg", "h … t (13)", "u", "v", "w … z (4)"]
    age = js.Node("Age", js.Bands(range(101)), table=np.full(100, 0.01))
    shown = texts(js.plot(js.Network([age])))
    assert shown[1:-1:2] == [f"{x} to {x + 5}" for x in range(0, 100, 5)]
    assert set(shown[2::2]) == {"0.050"} and shown[-1] == "mean 50, sd 28.9"


@pytest.mark.parametrize(
    ("arc", "heights"),
    [("", (200, 50)), ("| Top", (200, 50)), ("| Top", (50, 200))],
    ids=["no arcs", "Hugin", "UnBBayes"],
)
def test_net_files_are_drawn_the_right_way_up(arc, heights, tmp_path):
    text = "".join(
        f'node {name} {{ states = ("a"); position = (10 {y}); }} '
        for name, y in zip(["Top", "Low"], heights, strict=True)
    )
    (tmp_path / "m.net").write_text(text + f"potential (Top) {{}} potential (Low {arc}) {{}}")
    net = js.load(tmp_path / "m.net")
    assert net["Top"].position == (10, heights[0])
    js.save(net, tmp_path / "m.json")
    for model in net, js.load(tmp_path / "m.json"):
        figure = js.plot(model, bars=False)
        assert place(figure, "Top")[1] > place(figure, "Low")[1]


def test_whole_floats_are_counts():
    assert len(boxes(js.plot(tree(9), nodes="N0", depth=1.0, bars=False))) == 4
