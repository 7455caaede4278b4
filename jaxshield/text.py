"""What the readers of models and of data share: the encoding of a file, and notices to the user."""

import codecs
import logging

from jaxshield.errors import OptionError

logger = logging.getLogger("jaxshield")

notify = logger.warning
"""Log a notice. It is no Python warning, as it is about the data and not about the program."""

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
"""The encodings that are detected. A few labels are too little to identify other code pages."""


def find_encoding(data: bytes, encoding: str | None = None) -> str | None:
    """The codec that reads `data` without its byte-order mark, or None if it is not text.

    Args:
        encoding: the user's choice, which is checked and takes the place of detection.
    """
    if (encoding := _detected(data) if encoding is None else _checked(encoding)) is None:
        return None
    name = codecs.lookup(encoding).name
    return "utf-8-sig" if name == "utf-8" else name


def _detected(data: bytes) -> str | None:
    """The encoding that chardet finds, or None for data that is not text."""
    if data.isascii():  # Most files are, and loading chardet takes longer than reading them.
        return "utf-8"
    import chardet

    found = chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
    if found and codecs.lookup(found).name == "cp1252":
        notify("The file is not UTF-8, and is read as Windows-1252. encoding= names another.")
    return found


def _checked(encoding: str) -> str:
    try:
        "".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise OptionError(
            f'encoding={encoding!r} is not known. Use a name such as "utf-8" or "cp1250".'
        ) from None
    return encoding
