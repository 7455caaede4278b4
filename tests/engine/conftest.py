import jax
import pytest

from jaxshield.engine.runtime.programs import GPU_OPTIONS
from tests.compiling import QUICKEST


@pytest.fixture
def optimised():
    """A test that asks for this has its `jit` compiled as a user's would be."""


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """LLVM does not optimise traced calls, nor a GPU's kernels, which run on a CPU here."""
    for name, value in QUICKEST.items():
        monkeypatch.setitem(GPU_OPTIONS, name, value)
    flag, quick = "jax_disable_most_optimizations", "optimised" not in request.fixturenames
    before = jax.config.values[flag]
    jax.config.update(flag, quick)
    monkeypatch.setenv(flag.upper(), str(quick))  # For the tests that start a process.
    yield
    jax.config.update(flag, before)
