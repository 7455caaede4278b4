"""A call leaves Python's cycle collector as it found it."""

import gc

import pytest

import jaxshield as js


@pytest.mark.parametrize("running", [True, False])
def test_the_collector_is_left_as_it_was(running, tmp_path):
    (path := tmp_path / "a.bif").write_text("variable A {")
    (gc.enable if running else gc.disable)()
    try:
        with pytest.raises(js.FormatError):
            js.load(path)
        js.marginals(js.Network([js.Node("A", range(7), table=[1 / 7] * 7)]))
        assert gc.isenabled() is running
    finally:
        gc.enable()
