"""Netica's DNET-1 format, with the suffix `.dne`."""

from jaxshield.formats.netica.reader import read
from jaxshield.formats.netica.writer import RULES, write

__all__ = ["RULES", "read", "write"]
