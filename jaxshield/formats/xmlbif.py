"""XMLBIF 0.3, as JavaBayes, Weka, aGrUM and pgmpy write it."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from jaxshield.formats.bif_properties import kept_properties, position_property, warn_of_observed
from jaxshield.formats.common import agrum
from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY
from jaxshield.formats.common.levels import Levels
from jaxshield.formats.common.limits import ParseError, refuse_kind
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.syntax.xml import (
    DECLARATION,
    XmlDocument,
    attribute,
    escaped,
    texts,
    xml_lines,
)
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.model.details import REMARK, TABLE_REMARK, Part, details_of
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.network import Network
from jaxshield.model.node import Node


def _is_text(text: str) -> bool:
    """Whether a name or label survives as an element's text, whose spaces readers normalise."""
    return bool(text) and text.isprintable() and text == " ".join(text.split())


def _numbers(node: Node) -> Levels:
    """The levels that pyAgrum's `fast` property can hold for a node."""
    return agrum.numbers_in(agrum.domain(node.states) if _PLAIN_NAME.fullmatch(node.name) else "")


_NAME = "unknown"
"""The name of a network that has none."""
_PLAIN_NAME = re.compile(r"[\w -]+")
"""A name that cannot be mistaken for more of pyAgrum's syntax."""
RULES = FormatRules(
    _is_text,
    _is_text,
    integer_positions=False,
    holds_decisions=True,
    needs_positions=True,
    format="xmlbif",
    fields={"name"},
    placeholder_name=_NAME,
    numbers=_numbers,
)
_KINDS = dict.fromkeys(["nature", "chance", "discrete"], CHANCE) | {
    DECISION: DECISION,
    UTILITY: UTILITY,
}


def read(data: bytes | str) -> Network | InfluenceDiagram:
    """The model in an XMLBIF file."""
    document, drafts = XmlDocument(data), Drafts(RULES.format)
    networks = list(document.root.iter("network"))
    version = attribute(document.root, "version", "0.3")
    # Version 0.2 does not give its number, and orders its tables the other way round.
    if len(networks) != 1 or version not in ("0.3", "0.30") or networks[0].findall("probability"):
        raise ParseError(
            'Expected XMLBIF 0.3: <BIF VERSION="0.3"> with one <NETWORK>, and its tables in '
            "<DEFINITION>. For a file from GeNIe, use the suffix .xdsl.",
            document.lines[document.root],
        )
    blocks: list[tuple[Element, Draft, str]] = []
    drafts.name = next((name for name in texts(networks[0], "name") if name != _NAME), "")
    for element in networks[0].findall("property"):
        key, _, value = (text := (element.text or "").strip()).partition("=")
        if text and not drafts.add_property(key, value, document.lines[element]):
            drafts.parts.append(Part("property", text))
    for variable in networks[0].findall("variable"):
        name, at = document.text(variable, "name"), document.lines[variable]
        if (kind := attribute(variable, "type", "nature").lower()) not in _KINDS:
            refuse_kind(name, kind, at)
        draft = drafts.declare(name, texts(variable, "outcome"), at, _KINDS[kind])
        blocks.append((variable, draft, REMARK))
        for text in texts(variable, "property"):
            _read_property(draft, text, drafts)
    for definition in networks[0].findall("definition"):
        at = document.line(definition, "table")
        draft = drafts.link(document.text(definition, "for"), texts(definition, "given"), at)
        blocks.append((definition, draft, TABLE_REMARK))
        if draft.kind != DECISION:
            draft.fill(drafts.numbers_in(document.text(definition, "table"), at))
        if definition.find("property") is not None:
            draft.keep([Part("probability", text) for text in texts(definition, "property")])
    document.keep_comments(drafts, blocks)
    return drafts.network()


def _read_property(draft: Draft, text: str, drafts: Drafts) -> None:
    key, _, value = map(str.strip, text.partition("="))
    if key == "position":
        draft.position = position_property(text)
    elif key == "description":
        draft.title = value
    elif key == "fast" and value.startswith(draft.name):  # pyAgrum reads the states from this.
        if any(numbers := agrum.numbers_in(value)):
            drafts.set_numbers(draft, *numbers)
        draft.keep([Part("fast", value.removeprefix(draft.name))])
    elif text:
        warn_of_observed(draft.name, text)
        draft.keep([Part("property", text)])


def write(export: ExportedModel) -> Iterator[str]:
    """The lines of an XMLBIF file."""

    def element(tag: str, text: str) -> str:
        return f"\t<{tag}>{escaped(text)}</{tag}>"

    def properties(node: ExportedNode, key: str) -> Iterator[str]:
        return (element("PROPERTY", text) for text in kept_properties(node, key, export))

    yield DECLARATION
    yield from xml_lines(part for part in export.parts if part.key == REMARK)
    yield '<BIF VERSION="0.3">\n<NETWORK>\n' + element("NAME", export.details.name or _NAME)[1:]
    yield from (element("PROPERTY", p.text or "")[1:] for p in export.parts if p.key != REMARK)
    yield from (f"<PROPERTY>{key} = {value}</PROPERTY>" for key, value in export.note.items())
    for node in export.nodes.values():
        yield from xml_lines(node.extras.comments())
        yield f'<VARIABLE TYPE="{"nature" if node.kind == CHANCE else node.kind}">'
        yield element("NAME", node.name)
        # pyAgrum gives a utility this one outcome, and needs it.
        outcomes = ["0"] if node.kind == UTILITY else node.states
        yield from (element("OUTCOME", state) for state in outcomes)
        if node.title:
            yield element("PROPERTY", f"description = {node.title}")
        if node.position:
            yield element("PROPERTY", node.position_property)
        if domain := _domain(node):
            yield element("PROPERTY", f"fast = {node.name}{domain}")
        yield from properties(node, "property")
        yield "</VARIABLE>"
    for node in export.nodes.values():
        yield from xml_lines(node.extras.comments(TABLE_REMARK))
        yield "<DEFINITION>"
        yield element("FOR", node.name)
        yield from (element("GIVEN", parent) for parent in node.parents)
        if node.kind != DECISION:
            yield "\t<TABLE>\n\t\t{}\n\t</TABLE>".format("\n\t\t".join(node.rows()))
        yield from properties(node, "probability")
        yield "</DEFINITION>"
    yield "</NETWORK>\n</BIF>"


def _domain(node: ExportedNode) -> str:
    """pyAgrum's fast syntax for the states: from their levels, or else as the file had it."""
    if not _PLAIN_NAME.fullmatch(node.name):
        return ""
    if node.edges or node.values:
        return agrum.domain(node.original.states)
    source = details_of(node.original).source
    same = source and source.states == node.states and not node.original.bands
    extras = [part.text or "" for part in node.extras.parts if part.key == "fast" and same]
    return next((text for text in extras if not any(agrum.numbers_in(text))), "")
