"""Numbers that carry labels are placed by them, or refused."""

from itertools import permutations, product

import jax
import numpy as np
import pandas as pd
import pytest

import jaxshield as js
from jaxshield.model.alignment import align, align_rows

AXES = {"Wind": ("calm", "gale"), "Sea": (2, 0, 1), "Sail": ("yes", "no")}
VALUES = np.arange(12.0).reshape(2, 3, 2)
SERIES = pd.Series(VALUES.ravel(), pd.MultiIndex.from_product(AXES.values(), names=list(AXES)))
SHUFFLED = SERIES.sample(frac=1, random_state=0)


def nested(depth, at=()):
    if len(at) == depth:
        return VALUES[at].tolist()
    labels = list(AXES.values())[len(at)]
    return {labels[i]: nested(depth, (*at, i)) for i in reversed(range(len(labels)))}


FORMS = [
    *[SHUFFLED.reorder_levels(list(order)) for order in permutations(AXES)],
    *[SHUFFLED.unstack(name) for name in AXES],
    SHUFFLED.unstack(["Sail", "Wind"]),
    SHUFFLED.rename_axis([None] * 3),
    SHUFFLED.to_frame("p"),
    SHUFFLED.to_dict(),
    *map(nested, (1, 2, 3)),
    [nested(3, (0,)), SHUFFLED["gale"].unstack("Sea")],
]


@pytest.mark.parametrize("values", FORMS)
def test_every_labelled_form_gives_the_same_array(values):
    np.testing.assert_array_equal(align(values, AXES, "It"), VALUES)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (SERIES.iloc[:-1], "no entry for Wind='gale', Sea=1, Sail='no'"),
        (pd.concat([SERIES, SERIES.iloc[:1]]), "two entries for Wind='calm'"),
        (SERIES.rename({"gale": "storm"}), "'storm', which 'Wind' does not have"),
        (SERIES.rename_axis(["Wind", "Tide", "Sail"]), "levels named"),
        (SERIES["calm"], "depth of 2"),
        (dict.fromkeys(product(*AXES.values(), "ab"), 1), "depth of 4"),
        ({"calm": [[1, 2]] * 2, "gale": [[1, 2]] * 3}, "list of 2 for 'Sea'"),
        ({}, "no entry"),
    ],
)
def test_what_does_not_fit_is_refused(values, message):
    with pytest.raises(js.ModelError, match=message):
        align(values, AXES, "It")


def test_entries_may_be_left_out_or_traced():
    axes = {"Sail": AXES["Sail"]}
    assert align({"NO": 2}, axes, "It", fill=0).tolist() == [0, 2]
    assert jax.grad(lambda p: align({"no": 1 - p, "yes": 3 * p}, axes, "It")[0])(0.1) == 3


def test_rows_follow_the_index():
    weights = pd.Series([1, 2, 3], ["a", "b", "c"])
    assert align_rows(weights, pd.Index(["c", "a", "c"]), "It").tolist() == [3, 1, 3]
    assert align_rows(pd.Series([4, 5]), None, "It").tolist() == [4, 5]
    repeated = weights.set_axis(["a", "a", "b"])
    assert align_rows(repeated, repeated.index.copy(), "It").tolist() == [1, 2, 3]
    for values, index in [(weights, None), (weights, pd.Index(["d"])), (repeated, weights.index)]:
        with pytest.raises(js.ModelError, match="by position"):
            align_rows(values, index, "It")
