import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from tests.dynamic.models import chain, pumps

pytest.importorskip("matplotlib")


def heights(axes):
    """The top of the lowest band at each step."""
    outline = axes.collections[0].get_paths()[0]
    edges = np.unique(outline.vertices[:, 0])
    levels = np.linspace(0.0005, 0.9995, 1000)
    middles = (edges[1:] + edges[:-1]) / 2
    return [outline.contains_points(np.c_[0 * levels + x, levels]).mean() for x in middles]


def test_the_bands_are_the_beliefs_at_each_date():
    days = pd.date_range("2024-03-01", periods=3)
    log = pd.DataFrame({"$day$": days, "Sign": ["quiet", None, "rattle"]})
    figure = js.plot(chain(), log, time="$day$", nodes="State")
    wanted = js.marginals(chain().unroll(3), {"Sign[0]": "quiet", "Sign[2]": "rattle"})
    assert np.allclose(
        heights(figure.axes[0]), [wanted[f"State[{t}]"][0] for t in range(3)], atol=2e-3
    )
    assert figure.axes[0].get_xlabel() == "$day$"
    assert not figure.axes[0].xaxis.label.get_parse_math()


def test_a_large_result_is_cut_and_says_so():
    beliefs = js.marginals(chain(), js.Sequences(["Sign"], np.zeros((5, 6000, 1), int)))
    figure = js.plot(beliefs, top=1)
    assert figure.get_suptitle() == "Beliefs over time, 4 of 5 sequences, 1 of 2 nodes"
    assert "means of about 3 steps" in figure.axes[0].get_xlabel()


def test_without_data_one_step_is_drawn():
    pytest.importorskip("pygraphviz")
    texts = {text.get_text() for text in js.plot(pumps()).axes[0].texts}
    assert {"A[t-1]", "B[t-1]", "Alarm", "at least 1: yes"} <= texts
