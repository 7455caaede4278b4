"""XMLBIF 0.3, as JavaBayes, Weka, aGrUM and pgmpy write it."""

from collections.abc import Iterator
from html import escape

from jaxshield.formats.drafts import Drafts, position_property, tell_observed
from jaxshield.formats.export import Export, Rules
from jaxshield.formats.problems import Problem, refuse_kind
from jaxshield.formats.xml_tree import DECLARATION, Tree, attribute, texts
from jaxshield.model.network import Network


def _is_text(text: str) -> bool:
    return bool(text) and text.isprintable() and text == " ".join(text.split())


RULES = Rules(_is_text, _is_text, whole_positions=False)
IS_XML = True


def read(data: bytes | str) -> Network:
    """The network in an XMLBIF file."""
    tree, drafts = Tree(data), Drafts()
    networks = list(tree.root.iter("network"))
    version = attribute(tree.root, "version", "0.3")
    # Version 0.2 does not give its number, and orders its tables the other way round.
    if len(networks) != 1 or version not in ("0.3", "0.30") or networks[0].findall("probability"):
        raise Problem(
            'Expected XMLBIF 0.3: <BIF VERSION="0.3"> with one <NETWORK>, and its tables in '
            "<DEFINITION>. For a file from GeNIe, use the suffix .xdsl.",
            tree.lines[tree.root],
        )
    for element in networks[0].findall("property"):
        key, _, value = (element.text or "").partition("=")
        drafts.add_property(key, value, tree.lines[element])
    for variable in networks[0].findall("variable"):
        name, at = tree.text(variable, "name"), tree.lines[variable]
        if (kind := attribute(variable, "type", "nature").lower()) not in (
            "nature",
            "chance",
            "discrete",
        ):
            refuse_kind(name, kind, at)
        draft = drafts.declare(name, texts(variable, "outcome"), at)
        for text in texts(variable, "property"):
            tell_observed(name, text)
            key, _, value = text.partition("=")
            if key.strip() == "description":
                draft.title = value.strip()
            elif key.strip() == "position":
                draft.position = position_property(text)
    for definition in networks[0].findall("definition"):
        at = tree.line(definition, "table")
        draft = drafts.link(tree.text(definition, "for"), texts(definition, "given"), at)
        draft.fill(drafts.numbers_in(tree.text(definition, "table"), at))
    return drafts.network()


def write(export: Export) -> Iterator[str]:
    """The lines of an XMLBIF file."""

    def element(tag: str, text: str) -> str:
        return f"\t<{tag}>{escape(text, quote=False)}</{tag}>"

    yield f'{DECLARATION}\n<BIF VERSION="0.3">\n<NETWORK>\n<NAME>unknown</NAME>'
    yield from (f"<PROPERTY>{key} = {value}</PROPERTY>" for key, value in export.note.items())
    for node in export.nodes.values():
        yield '<VARIABLE TYPE="nature">'
        yield element("NAME", node.name)
        yield from (element("OUTCOME", state) for state in node.states)
        if node.title:
            yield element("PROPERTY", f"description = {node.title}")
        if node.position:
            yield element("PROPERTY", "position = ({}, {})".format(*node.position))
        yield "</VARIABLE>"
    for node in export.nodes.values():
        yield "<DEFINITION>"
        yield element("FOR", node.name)
        yield from (element("GIVEN", parent) for parent in node.parents)
        yield "\t<TABLE>\n\t\t{}\n\t</TABLE>\n</DEFINITION>".format("\n\t\t".join(node.rows()))
    yield "</NETWORK>\n</BIF>"
