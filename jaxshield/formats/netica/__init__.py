"""x"""

from jaxshield.formats.netica.reader import read
from jaxshield.formats.netica.writer import RULES, write

__all__ = ["RULES", "read", "write"]
