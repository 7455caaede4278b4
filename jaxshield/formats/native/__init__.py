"""x"""

from jaxshield.formats.native.reader import read
from jaxshield.formats.native.writer import write

__all__ = ["read", "write"]
