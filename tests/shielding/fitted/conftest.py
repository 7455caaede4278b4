import jax
import pytest

from tests.compiling import OLDER_GENERATOR, UNSPLIT


@pytest.fixture(autouse=True)
def quick_compiling(monkeypatch):
    """The fits are compiled at their own level of optimisation, but by the quicker generator."""

    def compile_quickly(lowered, options=None, original=jax.stages.Lowered.compile):
        return original(lowered, UNSPLIT | OLDER_GENERATOR | (options or {}))

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_quickly)
