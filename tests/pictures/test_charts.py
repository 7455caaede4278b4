import xml.etree.ElementTree as ET

import numpy as np
import pytest

import jaxshield as js
from tests.shielding.models import instructors

pytest.importorskip("matplotlib")

CAUSE, EFFECT = "$\\a$", "<b>&'\""
PAIR = js.Network(
    [
        js.Node(CAUSE, ["x", "y"], table=[0.3, 0.7]),
        js.Node(EFFECT, ["x", "y"], [CAUSE], [[0.9, 0.1], [0.4, 0.6]]),
    ]
)


def bars(figure):
    axes = figure.axes[0]
    return [t.get_text() for t in axes.get_yticklabels()], [p.get_width() for p in axes.patches]


def test_side_effects_are_ordered_by_shift():
    labels, widths = bars(js.plot(js.side_effects(instructors()), nodes=["I_A", "W_A"]))
    assert labels == ["W_A = yes", "I_A = yes"]
    np.testing.assert_allclose(widths, [0.295, 0.3, 0.41114, 0.376226], atol=1e-6)
    figure = js.plot(js.side_effects(instructors()), top=2)
    assert "2 largest of 9" in figure.axes[0].get_title("left")


def test_the_tornado_shows_the_change_in_the_answer():
    figure = js.plot(js.sensitivity(PAIR, CAUSE, "x", {EFFECT: "y"}), change=0.5)
    labels, widths = bars(figure)
    names = [f"P({CAUSE}=x) = 0.3", f"P({EFFECT}=y | {CAUSE}=x) = 0.1"]
    assert labels == [*names, f"P({EFFECT}=x | {CAUSE}=y) = 0.4"]

    def answer(a=0.3, b=0.1, c=0.4):
        return a * b / (a * b + (1 - a) * (1 - c))

    ends = [[answer(a=0.3 * x), answer(b=0.1 * x), answer(c=0.4 * x)] for x in (0.5, 1.5)]
    np.testing.assert_allclose(widths, np.ravel(ends) - answer())
    assert figure.axes[0].get_title("left").endswith(f"P({CAUSE}=x | {EFFECT}=y) = 0.0667")
    assert figure.legends[0].get_texts()[0].get_text() == "entry 50% lower"
    with pytest.raises(js.ModelError, match="one case"):
        js.plot(js.sensitivity(PAIR, EFFECT, "y", [{}, {}]))


def test_the_tornado_names_noisy_links_and_leaves_out_zeros():
    nodes = [
        js.Node("A", [0, 1], table=[0.2, 0.8]),
        js.Node("B", [0, 1], ["A"], js.noisy_or([0.4])),
    ]
    labels, widths = bars(js.plot(js.sensitivity(js.Network(nodes), "B", 1)))
    assert labels == ["P(B=1 | A=1 alone) = 0.4", "P(A=0) = 0.2"]
    np.testing.assert_allclose(widths, [-0.032, 0.008, 0.032, -0.008])


def test_impacts_updates_intervals_and_calibration():
    labels, widths = bars(js.plot(js.impact(PAIR, CAUSE, {EFFECT: "y"})))
    assert (labels, widths) == ([f"{EFFECT}=y"], [pytest.approx(1 / 15 - 0.3)])
    labels, widths = bars(js.plot(js.update(PAIR, [{CAUSE: "x"}], 9)))
    assert (labels, widths) == ([f"P({CAUSE}=x)"], pytest.approx([0.3, 0.37]))

    rare = js.Network([js.Node("A", ["ok", "failed"], table=[1 - 3e-8, 3e-8])])
    axes = js.plot(found := js.uncertainty(rare, experience=1e9), level=0.5).axes[0]
    assert axes.get_xscale() == "log" and axes.get_yticklabels()[0].get_text() == "A = failed"
    ends = axes.collections[0].get_segments()[0][:, 0]
    assert tuple(ends) == found.interval(("A", "failed"), 0.5)

    rows = [{CAUSE: cause, EFFECT: effect} for cause, effect in ("xx", "yx", "yy")]
    curve = js.plot(js.evaluate(PAIR, rows, CAUSE)).axes[0].lines[1].get_xydata()
    np.testing.assert_allclose(curve, [[1 / 15, 0], [27 / 55, 0.5]])


def test_histories():
    rows = [{CAUSE: "x", EFFECT: "x"}, {CAUSE: "y", EFFECT: "y"}, {EFFECT: "y"}, {CAUSE: "x"}]
    for result in js.fit(PAIR, rows, pseudocount=1), js.calibrate(PAIR, {EFFECT: [0.5, 0.5]}):
        np.testing.assert_array_equal(js.plot(result).axes[0].lines[0].get_ydata(), result.history)


def test_the_dependence_matrix_leaves_out_its_diagonal():
    found = js.learn.dependence(js.sample(instructors(), 200))
    image = js.plot(found, nodes=["W_A", "I_A"]).axes[0].images[0].get_array()
    assert image.mask.tolist() == [[True, False], [False, True]]
    assert image[0, 1] == pytest.approx(found["I_A", "W_A"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: js.side_effects(PAIR),
        lambda: js.sensitivity(PAIR, EFFECT, "x"),
        lambda: js.mutual_information(PAIR, EFFECT, nodes=[CAUSE, EFFECT]),
        lambda: js.impact(PAIR, CAUSE, {EFFECT: "x"}),
        lambda: js.uncertainty(PAIR, experience=5),
        lambda: js.learn.dependence(js.sample(PAIR, 50)),
    ],
)
def test_names_stay_text(make, tmp_path):
    js.plot(make(), path=tmp_path / "chart.svg")
    text = "".join(ET.parse(tmp_path / "chart.svg").getroot().itertext())
    assert CAUSE in text and EFFECT in text


def test_what_cannot_be_drawn():
    for subject, words in (js.marginals(PAIR), "Pass a network"), ({"A": "x"}, "network first"):
        with pytest.raises(js.ModelError, match=words):
            js.plot(subject)
    with pytest.raises(js.OptionError, match="evidence"):
        js.plot(js.side_effects(PAIR), {CAUSE: "x"})
