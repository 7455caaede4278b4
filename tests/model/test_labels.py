"""Properties of the rule that matches what a user wrote to a state."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxshield.model.labels import LabelIndex, as_label, value_key

LABELS = st.text("aA1 0.,é", max_size=4) | st.integers(-2, 12) | st.booleans()


@given(st.lists(LABELS, min_size=1, unique_by=value_key))
def test_each_state_finds_itself_among_any_others(states):
    assert list(map(LabelIndex(states).find, states)) == list(range(len(states)))


@given(st.lists(st.text("abcé", min_size=1), min_size=1, unique=True))
def test_spaces_and_letter_case_are_ignored(states):
    found = [LabelIndex(states).find(f" {state.upper()} ") for state in states]
    assert found == list(range(len(states)))


@given(st.floats(-1e6, 1e6, width=32, allow_subnormal=False))
def test_a_float32_finds_its_label_also_as_text(number):
    narrow = np.float32(number)
    index = LabelIndex(["other", as_label(narrow)])
    assert index.find(narrow) == index.find(str(narrow)) == 1
