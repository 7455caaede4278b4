import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxshield.reductions import by_column, inverse_cdf, relative_weights


@pytest.mark.parametrize("shape", [(1, 1), (5000, 3), (20_001, 37), (9, 5000), (70_000, 1)])
def test_an_extreme_is_found_in_any_row(shape):
    for row in 0, shape[0] // 2, -1:
        table = np.zeros(shape, np.int8)
        table[row] = np.arange(shape[1]) % 7 - 3
        for ufunc in np.minimum, np.maximum:
            np.testing.assert_array_equal(by_column(ufunc, table), ufunc.reduce(table))


@given(st.lists(st.sampled_from([0.0, 1.0, 2.0, 5.0]), min_size=1, max_size=6).filter(any))
def test_evenly_spread_uniforms_draw_each_state_in_proportion(weights):
    total = int(sum(weights))
    column = np.array(weights)[:, None]
    drawn = inverse_cdf(column, (np.arange(total) + 0.5) / total)
    assert np.bincount(drawn, minlength=len(weights)).tolist() == weights
    assert column[inverse_cdf(column, np.array([0, 1 - 2.0**-53]))].all()


def test_relative_weights_survive_any_scale_and_a_row_of_zeros():
    logs = np.array([[-5000, -5001], [900, -np.inf], [-np.inf, -np.inf]])
    weights, top = relative_weights(logs, axis=1)
    np.testing.assert_allclose(weights, [[1, np.exp(-1)], [1, 0], [0, 0]])
    assert top.tolist() == [[-5000], [900], [-np.inf]]
