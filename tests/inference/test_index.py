"""Results for a pandas frame carry its index."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxshield as js

YN = ["yes", "no"]
NET = js.Network(
    [js.Node("A", YN, table=[0.3, 0.7]), js.Node("B", YN, ["A"], [[0.9, 0.1], [0.2, 0.8]])]
)
FRAME = pd.DataFrame({"B": ["no", "yes", None]}, pd.Index([2, 0, 1], name="case"))
QUERIES = [
    *[
        lambda data, method=method: js.marginals(NET, data, method=method)
        for method in ("exact", "cutset", "loopy", "sampling")
    ],
    lambda data: js.marginals(NET, data, method="sampling").stderr,
    lambda data: js.joint(NET, ["A", "B"], data),
    lambda data: js.most_probable(NET, data),
    lambda data: js.mutual_information(NET, "A", data),
    lambda data: js.sample(NET, 1, data),
    lambda data: js.encode(NET, data),
]


@pytest.mark.parametrize("query", QUERIES)
def test_the_index_is_kept(query):
    for data in FRAME, js.encode(NET, FRAME):
        result = query(data)
        copies = [result, pickle.loads(pickle.dumps(result))]
        copies += [] if isinstance(result, js.Cases) else [jax.tree.map(lambda x: x, result)]
        for copy in copies:
            pd.testing.assert_index_equal(copy.to_frame().index, FRAME.index)


def test_answers_land_on_their_own_rows():
    scored = FRAME.assign(p=js.marginals(NET, FRAME).to_frame()["A", "yes"])
    assert scored.p.tolist() == pytest.approx([0.03 / 0.59, 0.27 / 0.41, 0.3])
    assert js.sample(NET, 2, FRAME).to_frame().index.tolist() == [2, 2, 0, 0, 1, 1]


def test_jit_neither_mixes_up_indexes_nor_compiles_for_each_batch():
    same = jax.jit(lambda result: result)
    for frame in FRAME, FRAME[::-1]:
        assert same(js.marginals(NET, frame)).index.equals(frame.index)
    cases = js.encode(NET, FRAME)
    assert jax.tree.structure(cases[:1]) == jax.tree.structure(cases[1:2])


def test_a_slice_of_cases_is_a_view_with_its_part_of_the_index():
    cases = js.encode(NET, FRAME)
    assert np.shares_memory(cases[1:].codes, cases.codes)
    assert cases[1:].index.tolist() == [0, 1]
    assert cases[FRAME.sort_index().B == "yes"].index.tolist() == [0]


def test_codes_keep_their_names_and_their_mask():
    frame = pd.DataFrame({"B": [1, None], "A": [0, 1]}, ["p", "q"], dtype="Int64")
    cases = js.Cases(["A", "B"], frame)
    assert cases.codes.tolist() == [[0, 1], [1, -1]] and cases.index.tolist() == ["p", "q"]
    masked = np.ma.array([[0, 1], [1, 1]], np.uint8, mask=[[0, 0], [0, 1]])
    assert js.Cases(["A", "B"], masked).codes.tolist() == cases.codes.tolist()
    with pytest.raises(js.EvidenceError, match="'B'"):
        js.Cases(["A", "C"], frame)


def test_weights_follow_the_index():
    frame = FRAME.assign(A="yes", B=["no", "yes", "yes"])
    fitted = js.fit(NET, frame, weights=pd.Series([1, 2, 7])).network
    assert fitted["B"].table[0].tolist() == pytest.approx([0.3, 0.7])
