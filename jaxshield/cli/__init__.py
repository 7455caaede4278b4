"""The `jaxshield` command.

Help and mistakes in usage are answered without loading JAX, so this module, `parser` and `flags`
import nothing of the library.
"""

import sys
from collections.abc import Sequence

from jaxshield.cli.parser import parse

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default that of the process, and return its exit code."""
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        from jaxshield.cli.running import run

        return run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
