import jax
import pytest

from jaxshield.engine.runtime.programs import GPU_OPTIONS
from tests.compiling import QUICKEST


@pytest.fixture
def optimised():
    """A test that asks for this has all its code compiled as a user's would be."""


@pytest.fixture(autouse=True)
def quick_compiling(request, monkeypatch):
    """Most of LLVM's optimisations are off, unless the test asks for `optimised`."""
    flag, quick = "jax_disable_most_optimizations", "optimised" not in request.fixturenames
    if callspec := getattr(request.node, "callspec", None):
        quick |= callspec.params.get("device") == "gpu"  # No user runs a GPU's kernels on a CPU.
    for name, value in QUICKEST.items() if quick else ():
        monkeypatch.setitem(GPU_OPTIONS, name, value)
    before = jax.config.values[flag]
    jax.config.update(flag, quick)
    monkeypatch.setenv(flag.upper(), str(quick))  # For the tests that start a process.
    yield
    jax.config.update(flag, before)
