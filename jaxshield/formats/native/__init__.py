"""jaxshield's own JSON format, which holds every model exactly. docs/files.md lists its keys."""

from jaxshield.formats.native.reader import read
from jaxshield.formats.native.writer import write

__all__ = ["read", "write"]
