"""`python -m jaxshield`, the same as the `jaxshield` command."""

import sys

from jaxshield.cli import main

if __name__ == "__main__":
    sys.exit(main())
