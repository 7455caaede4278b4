"""Each public function, and each class that users build, has an example, and every example runs."""

import doctest
import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxshield as js

REFERENCE = runpy.run_path(str(Path(__file__).parents[1] / "docs" / "make_reference.py"))
PUBLIC = REFERENCE["public"]()


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_of_a_public_name_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    thing = PUBLIC[name]
    tests = doctest.DocTestFinder().find(thing, name, globs={"js": js, "np": np})
    examples = [example for test in tests for example in test.examples]
    assert not any(example.options.get(doctest.SKIP) for example in examples)
    if not inspect.isclass(thing) or name in REFERENCE["BUILT_BY_USERS"]:
        assert any(example.want for example in examples), "no example shows a result"
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    assert sum(runner.run(test).failed for test in tests) == 0
