"""x"""

from jaxshield.formats.xdsl.reader import read
from jaxshield.formats.xdsl.writer import RULES, write

__all__ = ["RULES", "read", "write"]
