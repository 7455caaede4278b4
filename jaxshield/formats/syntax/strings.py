"""Hiding the punctuation inside quoted strings, so that `str.split` and the like can parse a file.

In *masked* text, each space, bracket or other separator inside a string is replaced by a lone
surrogate, which decoded text never holds, and each comment by spaces. A string is then one word,
and every offset is still that of the file.
"""

import re

from jaxshield.formats.common.limits import MAX_PIECES, check_limit

_HIDE = {c: c for c in range(128)} | {ord(c): 0xD800 + ord(c) for c in ' \t\n,;|(){}="'}
_SHOW = {hidden: c for c, hidden in _HIDE.items()}
QUOTE = chr(_HIDE[ord('"')])
"""A quotation mark in masked text."""

STRING = r'"[^"\\]*+(?:\\(?s:.)?[^"\\]*+)*+(?:"|\Z)'
"""The pattern of a string with backslash escapes, which may be cut off by the end of the file."""
C_COMMENT = r"/(?<!:/)/[^\n]*|/\*(?s:.*?)(?:\*/|\Z)"
"""The pattern of `// ...` and `/* ... */`. After a colon, two slashes are part of a URL."""


def mask(
    text: str, strings_and_comments: re.Pattern[str], comments: list[tuple[int, str]] | None = None
) -> str:
    """The masked text. The offset and text of each comment are appended to `comments`."""

    def masked(match: re.Match[str]) -> str:
        if (found := match[0])[0] == '"':
            return found.translate(_HIDE)
        if comments is not None:
            comments.append((match.start(), found))
        return " " * len(found)

    text, count = strings_and_comments.subn(masked, text, count=MAX_PIECES + 1)
    check_limit(count, MAX_PIECES, "strings and comments", 0)
    return text


def unmask(word: str) -> str:
    """What a masked word stood for, without its quotes."""
    if word.isascii():
        return word
    return word.removeprefix(QUOTE).removesuffix(QUOTE).translate(_SHOW)


def verbatim(text: str) -> str:
    """Masked text as the file has it, with its quotes but without its comments."""
    return (text if text.isascii() else text.translate(_SHOW)).strip()


def excerpt(text: str) -> str:
    """The start of some text, quoted for a message."""
    text = unmask(text.strip()[:50])
    return repr(text if len(text) <= 40 else text[:40] + "...")
