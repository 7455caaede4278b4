import pytest

import jaxshield as js
from tests.cli.test_decide import wildcatter

pytest.importorskip("pygraphviz")
pytest.importorskip("matplotlib")


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def test_each_kind_has_its_shape():
    axes = js.plot(wildcatter(), bars=False).axes[0]
    shapes = [type(patch).__name__ for patch in axes.patches]
    assert shapes[:6] == ["Ellipse", "FancyBboxPatch"] * 2 + ["Polygon"] * 2
    for patch, text in zip(axes.patches[:6], axes.texts, strict=False):
        assert patch.contains_points(text.get_window_extent().corners()).all()
    assert sum(dashes is not None for _, dashes in axes.collections[0].get_linestyle()) == 2


def test_numbers_are_those_of_the_best_policy():
    shown = texts(js.plot(wildcatter()))
    assert shown[shown.index("Drill") + 2] == "0.590"
    assert (shown[shown.index("Cost") + 1], shown[shown.index("Reward") + 1]) == ("-10", "32.5")
    assert "expected utility 22.5, under the best policy" in shown
    shown = texts(js.plot(wildcatter(), {"Test": "yes", "Result": "closed"}, nodes="Reward"))
    assert shown[shown.index("Reward") + 1] == "87.5"
    assert "Cost" not in shown


def test_unordered_decisions_need_limited_memory():
    pair = [js.Decision(name, ["x", "y"]) for name in "AB"]
    diagram = js.InfluenceDiagram([*pair, js.Utility("U", ["A", "B"], [[0, 3], [1, 0]])])
    with pytest.raises(js.ModelError, match="limited"):
        js.plot(diagram)
    assert "3" in texts(js.plot(diagram.with_node(js.Utility("V", [], 2)), memory="limited"))
