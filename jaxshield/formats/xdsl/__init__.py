"""XDSL, the format of GeNIe and SMILE.

In a `noisymax`, the node's first state is its highest. `parameters` has a row for each state of
each parent, the state without effect last, and then the leak's row. For each parent, entry i of
`strengths` is the row of state i.
"""

from jaxshield.formats.xdsl.reader import read
from jaxshield.formats.xdsl.writer import RULES, write

__all__ = ["RULES", "read", "write"]
