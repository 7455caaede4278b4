"""Discrete Bayesian networks on JAX, with constraints that leave their causes alone."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

# Loading JAX takes most of a second. A program pays for that here, and not in its first query.
# Only the `jaxshield` command puts it off, so that it gives help and usage errors at once.
_program = os.path.basename(sys.argv[0]) if sys.argv else ""
if TYPE_CHECKING or _program not in ("jaxshield", "jaxshield.exe"):
    from jaxshield.api import *  # noqa: F403
    from jaxshield.api import __all__ as __all__


def __getattr__(name: str) -> type:
    """A public name that is loaded late: `NetworkClassifier`, or any name in the command."""
    return getattr(import_module("jaxshield.api"), name)
