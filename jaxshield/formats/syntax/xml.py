"""Reading and writing XML. Elements remember their lines, for errors. Entities are refused."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, islice, takewhile
from xml.etree.ElementTree import Comment, Element, TreeBuilder
from xml.parsers import expat

from jaxshield.formats.common.limits import MAX_DEPTH, MAX_PIECES, ParseError, check_limit
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.model.details import REMARK, Part

DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>'

_IN_VALUE = str.maketrans({'"': "&quot;", "\n": "&#10;", "\t": "&#9;"})

_MULTI_BYTE = re.compile(rb"""<\?xml[^>]*encoding=["'](gb\w+|big5|shift_jis|euc-\w+)""", re.I)
"""The declared encodings that expat leaves to its caller."""

_INDENTED = re.compile(rb"\A(?:\xef\xbb\xbf)?(\s++)(<\?xml[^>]*+>)")
"""Space before the declaration, as pasting leaves it. XML allows it only after."""


class XmlDocument:
    """A parsed document, whose tags are in lower case and without namespaces.

    Args:
        source: bytes in the encoding that they declare, or text, whose declaration is ignored.

    Attributes:
        root: the outermost element. Comments have been taken out of the tree.
        lines: the line of each element.
    """

    def __init__(self, source: bytes | str) -> None:
        data, encoding = (source.encode(), "utf-8") if isinstance(source, str) else (source, None)
        data = _INDENTED.sub(rb"\2\1", data, count=1)
        check_limit(data.count(b"<"), MAX_PIECES, "tags", 1)
        builder, parser = TreeBuilder(insert_comments=True), expat.ParserCreate(encoding)
        lines: dict[Element, int] = {}
        plain: dict[str, str] = {}
        comments: list[Element] = []

        def start(tag: str, attributes: dict[str, str]) -> None:
            tag = plain.get(tag) or plain.setdefault(tag, _plain(tag))
            lines[builder.start(tag, attributes)] = parser.CurrentLineNumber

        def comment(text: str) -> None:
            comments.append(element := builder.comment(text))
            lines[element] = parser.CurrentLineNumber

        def refuse_entity(name: str, *_: object) -> None:
            raise ParseError(
                f"The file uses the entity {name!r}. Entities can expand without limit or name "
                "other files, so are not read: write its text in its place.",
                parser.CurrentLineNumber,
            )

        parser.buffer_text = True
        parser.specified_attributes = True  # Defaults from a DTD multiply as entities do.
        parser.StartElementHandler = start
        parser.EndElementHandler = builder.end
        parser.CharacterDataHandler = builder.data
        parser.CommentHandler = comment
        parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
        try:
            declared = None if encoding else _MULTI_BYTE.match(data)
            parser.Parse(data.decode(declared[1].decode()) if declared else data, True)
        except (expat.ExpatError, ValueError, LookupError) as error:
            message = (
                f"This is not well-formed XML ({error}). Is it complete? If it is not in the "
                "encoding that it declares, or else in UTF-8, name the right one with encoding=."
            )
            raise ParseError(message, parser.CurrentLineNumber) from None
        finally:
            _check_depth(lines)
        self.root, self.lines = builder.close(), lines
        self._spelled = {tag: spelling for spelling, tag in plain.items()}
        self._comments = comments
        self._about = _without_comments(self.root) if comments else {}

    def keep_comments(self, drafts: Drafts, blocks: Iterable[tuple[Element, Draft, str]]) -> None:
        """Add each comment to the extras of the node that it is in or before, or of the network.

        `blocks` has each element that describes a node, with the node and the key for its comments.
        """
        if not self._comments:
            return
        owners = {x: (draft, key) for block, draft, key in blocks for x in block.iter()}
        found: dict[str | None, list[Part]] = defaultdict(list)
        for comment in self._comments:
            draft, key = owners.get(self._about.get(comment, self.root), (None, REMARK))
            found[draft and draft.name].append(Part(key, comment.text))
        drafts.parts[:0] = found.pop(None, [])
        for name, draft in drafts.nodes.items():
            draft.keep(found[name])

    def part(self, element: Element) -> Part:
        """An element as an extra, with its tags spelled as in the file."""
        text = element.text if not len(element) or (element.text or "").strip() else None
        inner = tuple(map(self.part, element)) if len(element) else ()
        return Part(self._spelled[element.tag], text, tuple(element.items()), inner)

    def text(self, parent: Element, tag: str) -> str:
        """The text of the child with this tag, or "" if there is none."""
        found = parent.findall(tag)
        if len(found) > 1 or (found and len(found[0])):
            raise ParseError(f"Expected one <{tag}> that holds only text.", self.lines[found[-1]])
        return (found[0].text or "").strip() if found else ""

    def line(self, parent: Element, tag: str) -> int:
        """The line of the child with this tag, or of the parent if there is none."""
        child = parent.find(tag)
        return self.lines[parent if child is None else child]


def _without_comments(root: Element) -> dict[Element, Element]:
    """Remove the comments, and return the element that each is about: the next, or its parent."""
    about = {}
    for parent in [x for x in root.iter() if any(child.tag is Comment for child in x)]:
        following = parent
        for child in parent[::-1]:
            if child.tag is Comment:
                about[child] = following
            else:
                following = child
        tails = [child.tail or "" for child in takewhile(about.__contains__, parent)]
        parent.text = " ".join([parent.text or "", *tails])
        parent[:] = [child for child in parent if child not in about]
    return about


def _check_depth(lines: dict[Element, int]) -> None:
    """Refuse deep nesting, which would overflow the stack of a recursive walk."""
    level, depth = list(islice((x for x in lines if x.tag is not Comment), 1)), 1
    while level := list(chain.from_iterable(filter(len, level))):
        check_limit(depth := depth + 1, MAX_DEPTH, "levels of nesting", lines[level[0]])


def xml_lines(parts: Iterable[Part], indent: str = "") -> list[str]:
    """The lines of some elements."""
    lines = []
    for key, text, attributes, inner in parts:
        start = f"{indent}<{key}{_attribute_text(attributes) if attributes else ''}"
        if key == REMARK:
            lines.append(f"{indent}<!--{text}-->")
        elif inner:
            lines.append(f"{start}>{escaped(text).strip() if text else ''}")
            lines += [*xml_lines(inner, indent + "\t"), f"{indent}</{key}>"]
        else:
            lines.append(f"{start} />" if text is None else f"{start}>{escaped(text)}</{key}>")
    return lines


def escaped(text: str) -> str:
    """Text as an element holds it."""
    return (
        text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\r", "&#13;")
    )


@lru_cache(maxsize=256)
def _attribute_text(pairs: tuple[tuple[str, str], ...]) -> str:
    return "".join(f' {key}="{escaped(text).translate(_IN_VALUE)}"' for key, text in pairs)


def _plain(name: str) -> str:
    return name.rpartition(":")[2].lower()


def attribute(element: Element, name: str, default: str) -> str:
    """An attribute whose name may be in either letter case."""
    return element.get(name.upper(), element.get(name, default)).strip()


def texts(parent: Element, tag: str) -> tuple[str, ...]:
    """The text of each child with this tag."""
    return tuple([(child.text or "").strip() for child in parent.findall(tag)])
