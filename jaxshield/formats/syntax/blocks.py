"""The syntax that Hugin and Netica share: nested `head { key = value; }` blocks."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from jaxshield.formats.common.limits import MAX_DEPTH, MAX_PIECES, ParseError, check_limit
from jaxshield.formats.syntax.strings import QUOTE, STRING, excerpt, mask, unmask, verbatim
from jaxshield.formats.syntax.words import split_list
from jaxshield.model.details import REMARK, Part

_ESCAPE = re.compile(r"\\(\n[ \t]*|.)")
_ESCAPED = {"n": "\n", "t": "\t", "r": "\r", "|": "", "\\": "\\", '"': '"'}
# Tools repeat fields of their own. Only a repeat of one of these leaves the model in doubt.
_MEANINGFUL = {"states", "levels", "parents", "data", "probs", "functable", "evidence", "kind"}
_GAP = re.compile(r"(?<=[(,])\s*+(?=,)")
_OPENING = re.compile(r"[( \t\n]++")
_STRING = re.compile(STRING)
_SPELLED = str.maketrans({char: "\\" + key for key, char in _ESCAPED.items() if char})
_WORD = re.compile(rf"{QUOTE}(?:[^\\{QUOTE}]|\\.)*+{QUOTE}|[^\s(),]+")


@dataclass(slots=True)
class BraceBlock:
    """One `head { ... }` at the offsets `at` to `end`. Its text is still masked."""

    head: str
    at: int
    fields: dict[str, tuple[str, int]] = field(default_factory=dict)
    """Each key, in lower case, with its value and offset."""
    blocks: list["BraceBlock"] = field(default_factory=list)
    end: int = 0

    def words(self, key: str) -> list[str]:
        """The items of a list, however it is nested. Empty if the key is absent."""
        return _words(self.fields[key][0]) if key in self.fields else []

    def text(self, key: str) -> str:
        """A string or a word. Empty if the key is absent."""
        value = self.fields[key][0].strip() if key in self.fields else ""
        return value if value.isalnum() or not value else " ".join(_words(value))

    def entries(self, key: str) -> list[str]:
        """The items of a list in which one may be left out, as in `(, b, c)`."""
        return _entries(self.fields[key][0]) if key in self.fields else []

    def where(self, key: str) -> int:
        """The offset of a field, or of the block if it lacks that field."""
        return self.fields[key][1] if key in self.fields else self.at

    def spans(self, text: str, *keys: str) -> list[range]:
        """For each of these fields in the file's `text`, the offsets up to its last line's end."""
        spans = []
        for value, at in filter(None, map(self.fields.get, keys)):
            line_end = text.find("\n", text.index("=", at) + 1 + len(value))
            spans.append(range(at, len(text) if line_end < 0 else line_end))
        return spans

    def parts(self, text: str, skip: Container[str] = ()) -> list[Part]:
        """The fields as extras, but for those to `skip`, with keys as `text` spells them."""
        return [
            Part(text[at : at + len(key)], verbatim(value))
            for key, (value, at) in self.fields.items()
            if key not in skip
        ]

    def part(self, text: str, skip: Container[str] = ()) -> Part:
        """The whole block as an extra, but for the fields to `skip`."""
        inner = self.parts(text, skip) + [block.part(text) for block in self.blocks]
        return Part(verbatim(self.head), None, (), tuple(inner))


def _words(value: str) -> list[str]:
    if value.isascii() or QUOTE not in value:
        return split_list(value)
    return list(map(_unescape, _WORD.findall(value)))


def _entries(value: str) -> list[str]:
    return _words(_GAP.sub(QUOTE * 2, value))


def entries_of(part: Part) -> list[str]:
    """The items of the list, or the one string, in a field that was kept as an extra."""
    return _entries(mask(part.text or "", _STRING))


def _unescape(word: str) -> str:
    text = unmask(word)
    if "\\" not in text:
        return text
    return _ESCAPE.sub(lambda m: "" if m[1][0] == "\n" else _ESCAPED.get(m[1], m[0]), text)


def parse_blocks(text: str) -> BraceBlock:
    """The blocks of a masked text, as the children of one block without a head."""
    check_limit(sum(map(text.count, "{};")), MAX_PIECES, "braces and fields", 0)
    stack, end = [BraceBlock("", 0)], 0
    # With a semicolon after each brace, every piece is a field, a head, or the end of a block.
    for piece in text.replace("{", "{;").replace("}", "};").split(";"):
        statement = piece.lstrip()
        at, mark = end + len(piece) - len(statement), statement[-1:]
        end += len(piece)
        if mark == "{":
            stack[-1].blocks.append(block := BraceBlock(statement[:-1].strip(), at))
            stack.append(block)
            check_limit(len(stack), MAX_DEPTH, "levels of nesting", at)
        elif mark == "}":
            if len(statement) > 1:
                _add_field(stack[-1], statement[:-1], at)
            if len(stack) == 1:
                raise ParseError("This '}' closes nothing. Remove it.", end - 1)
            stack.pop().end = end
        else:
            end += 1
            if statement:
                _add_field(stack[-1], statement, at)
    if len(stack) > 1:
        raise ParseError("This block is never closed with '}'. Is the file complete?", stack[-1].at)
    if stray := stack[0].fields:
        raise ParseError("This field stands outside every block.", next(iter(stray.values()))[1])
    return stack[0]


@lru_cache(maxsize=256)
def _key(text: str) -> str:
    """The key of a field in lower case, or "" if the text cannot be a key."""
    key = text.rstrip().lower()
    return key if key.isprintable() and " " not in key else ""


def _add_field(block: BraceBlock, statement: str, at: int) -> None:
    key, equals, value = statement.partition("=")
    if not (equals and (key := _key(key))):
        raise ParseError(f"Expected 'name = value;', not {excerpt(statement)}.", at)
    # Hugin's expressions are the only values with a bare "=".
    if "=" in value and key != "model_data":
        raise ParseError(f"The field {key!r} does not end with ';'.", at)
    # Brackets are not matched: files with a bracket too few are in use, and counts are checked.
    if len(value) > MAX_DEPTH and (leading := _OPENING.match(value)):
        check_limit(leading[0].count("("), MAX_DEPTH, "levels of nesting", at)
    if block.fields.setdefault(key, (value, at))[0] != value and key in _MEANINGFUL:
        raise ParseError(f"The field {key!r} is given twice. Keep one.", at)


def quoted(text: str) -> str:
    """Text as a quoted string of either format, with backslash escapes."""
    return f'"{text.translate(_SPELLED)}"'


def field_lines(parts: Iterable[Part], indent: str) -> Iterator[str]:
    """The lines of some fields, and of blocks as Netica writes them."""
    for part in parts:
        if part.key == REMARK:
            yield f"{indent}{part.text}"
        elif part.text is None:
            yield f"{indent}{part.key} {{"
            yield from field_lines(part.parts, indent + "\t")
            yield indent + "\t};"
        else:
            yield f"{indent}{part.key} = {part.text};"
