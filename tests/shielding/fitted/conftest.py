import jax
import pytest

from tests.shielding.models import QUICK_COMPILING


@pytest.fixture(autouse=True)
def quick_compiling(monkeypatch):
    """The fits are compiled at their own level of optimisation, but by the quicker generator."""

    def compile_quickly(lowered, options=None, original=jax.stages.Lowered.compile):
        return original(lowered, QUICK_COMPILING | (options or {}))

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_quickly)
