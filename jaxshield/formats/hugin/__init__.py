"""Hugin's NET language, which SamIam, GeNIe, UnBBayes and bnlearn write too."""

from jaxshield.formats.hugin.reader import read
from jaxshield.formats.hugin.writer import RULES, write

__all__ = ["RULES", "read", "write"]
