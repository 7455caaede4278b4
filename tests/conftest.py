import gc
import os
from pathlib import Path

import hypothesis
import pytest

# Tracing makes many short-lived objects, and each collection scans what earlier tests have cached.
gc.set_threshold(100_000)

# The same examples in every run. A first call may compile, so no example has a deadline.
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public networks, tables and model files."""
    if "JAXSHIELD_DATA" not in os.environ:
        pytest.skip("set JAXSHIELD_DATA to the folder of public data")
    return Path(os.environ["JAXSHIELD_DATA"])
