"""Reading XDSL. The package's docstring describes the rows of a `noisymax`."""

from xml.etree.ElementTree import Element

import numpy as np

from jaxshield.formats.common.agrum import warn_of_axis_order
from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY
from jaxshield.formats.common.limits import ParseError, refuse_kind
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.reading.tables import without_round_off
from jaxshield.formats.syntax.strings import excerpt
from jaxshield.formats.syntax.words import point, whole_number
from jaxshield.formats.syntax.xml import XmlDocument
from jaxshield.formats.xdsl.dynamic import is_dynamic, read_dynamic
from jaxshield.formats.xdsl.padding import remove_padding
from jaxshield.formats.xdsl.weighted_sums import SUM, fold_sums
from jaxshield.formats.xdsl.writer import BOX, DEFAULT_STYLE, NAME, ROOT, RULES
from jaxshield.model.details import REMARK, TABLE_REMARK, Part
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax, noisy_max

_TABLES = {
    "cpt": "probabilities",
    "deterministic": "resultingstates",
    "noisymax": "parameters",
    "utility": "utilities",
    "decision": "",
}
"""For each kind of node that is read, the tag of the element with its table."""
_GATES = {"noisyadder": "noisy-adder", "demorgan": "De Morgan gate"}
_KINDS = {"decision": DECISION, "utility": UTILITY}

_VERSION_1_APP = "jaxshield"
"""The `app` of files from jaxshield 0.1.0. Entry i of their `strengths` is the state of row i."""


_READ = {"state", "intervals", "parents", "strengths", *_TABLES.values()}
"""The children of a node's element that are read into the model, and so are no extras."""
_DEFAULT_ATTRIBUTES = {part.key: dict(part.attributes) for part in DEFAULT_STYLE}


def read(data: bytes | str) -> Network | DynamicNetwork | InfluenceDiagram:
    """The model in an XDSL file."""
    document = XmlDocument(data)
    return read_dynamic(document, _read_static) if is_dynamic(document) else _read_static(document)


def _read_static(document: XmlDocument) -> Network | InfluenceDiagram:
    drafts = Drafts(RULES.format)
    if document.root.tag != "smile":
        raise ParseError(
            f"Expected <smile>, not <{document.root.tag}>.", document.lines[document.root]
        )
    _read_network(document, drafts)
    elements = [element for element in document.root.findall("nodes/*") if element.tag != SUM]
    for element in elements:
        name, at = element.get("id", ""), document.lines[element]
        if gate := _GATES.get(element.tag):
            raise ParseError(f"{name!r} is a {gate}. Make it a general chance node in GeNIe.", at)
        if element.tag not in _TABLES:
            refuse_kind(name, "continuous" if element.tag == "equation" else element.tag, at)
        _declare(document, element, drafts)
    app = next((genie.get("app", "") for genie in document.root.findall("extensions/genie")), "")
    for element in elements:
        _read_table(document, element, drafts, app)
    if app.startswith("aGrUM") and any(len(d.parents) > 1 for d in drafts.nodes.values()):
        warn_of_axis_order()
    remove_padding(drafts)
    if sums := document.root.findall(f"nodes/{SUM}"):
        fold_sums(document, sums, drafts)
    blocks = [(x, draft, REMARK) for x, draft in zip(elements, drafts.nodes.values(), strict=True)]
    for element in document.root.findall("extensions/genie//node"):
        if draft := drafts.nodes.get(element.get("id", "")):
            _read_icon(document, element, draft)
            blocks.append((element, draft, TABLE_REMARK))
    document.keep_comments(drafts, blocks)
    return drafts.network()


def _read_network(document: XmlDocument, drafts: Drafts) -> None:
    """Read the network's name, title, comment and note, and keep its extras."""
    root, parts = document.root, drafts.parts
    drafts.name = "" if root.get("id") == NAME else root.get("id", "")
    if not set(settings := _attributes(root, "id")) <= set(ROOT):
        parts.append(Part("smile", attributes=settings))
    properties = [
        document.part(element)
        for element in root.findall("properties/property")
        if not drafts.add_property(
            element.get("id", ""), element.text or "", document.lines[element]
        )
    ]
    if properties:
        parts.append(Part("properties", parts=tuple(properties)))
    parts += [document.part(x) for x in root if x.tag not in ("properties", "nodes", "extensions")]
    for element in root.findall("extensions/*"):
        if element.tag != "genie":
            parts.append(Part("extensions", parts=(document.part(element),)))
            continue
        drafts.title = "" if element.get("name") == root.get("id") else element.get("name", "")
        drafts.comment = element.findtext("comment")
        inner = tuple(_drawn(document, x) for x in element if x.tag not in ("node", "comment"))
        if (settings := _attributes(element, "version", "app", "name")) or inner:
            parts.append(Part("genie", None, settings, inner))


def _drawn(document: XmlDocument, element: Element) -> Part:
    """An element of the drawing, as an extra. Of the nodes in a submodel, only the ids are kept."""
    if element.tag == "node":
        return Part("node", attributes=(("id", element.get("id", "")),))
    if element.tag == "submodel":
        return Part(
            "submodel", None, _attributes(element), tuple(_drawn(document, x) for x in element)
        )
    return document.part(element)


def _attributes(element: Element, *skip: str) -> tuple[tuple[str, str], ...]:
    return tuple([pair for pair in element.items() if pair[0] not in skip])


def _declare(document: XmlDocument, element: Element, drafts: Drafts) -> None:
    """Add a node with its states. Those of intervals or point values may have no ids."""
    states = element.findall("state")
    ids = tuple([state.get("id") or f"State{number}" for number, state in enumerate(states)])
    kind = _KINDS.get(element.tag, CHANCE)
    draft = drafts.declare(element.get("id", ""), ids, document.lines[element], kind)
    if element.tag == "deterministic":
        draft.keep([Part("deterministic", "")], depends_on_table=True)
    known = _READ
    if (intervals := element.findtext("intervals")) and not drafts.set_numbers(
        draft, intervals.split()
    ):
        known = _READ - {"intervals"}
    parts = []
    if any(len(state.attrib) > 1 or "id" not in state.attrib for state in states):
        titles = [state.get("label", "") for state in states]
        draft.state_titles = titles if any(titles) else ()
        parts = [Part("state", None, _attributes(state, "id", "label")) for state in states]
        if not any(part.attributes for part in parts):
            parts = []
    if parts or len(element.attrib) > 1 or not known.issuperset([x.tag for x in element]):
        for child in element:
            if child.tag == _TABLES[element.tag]:
                parts.append(Part("probabilities"))  # Marks what comes before the table.
            elif child.tag not in known:
                parts.append(document.part(child))
        if kind == DECISION:  # It has no table, and nothing that describes its states.
            parts.insert(0, Part("probabilities"))
        draft.keep([Part("definition", None, _attributes(element, "id"), tuple(parts))])


def _read_icon(document: XmlDocument, element: Element, draft: Draft) -> None:
    """Read a node's title, comments and position, and keep the rest of its drawing."""
    parts, states = [], {}
    for child in element:
        if (tag := child.tag) == "name":
            draft.title = (child.text or "").strip()
        elif tag == "position":
            box = (child.text or "").split()
            if (corner := point(box[:2])) and (opposite := point(box[2:])):
                draft.position = corner[0] / 2 + opposite[0] / 2, corner[1] / 2 + opposite[1] / 2
                if (opposite[0] - corner[0], opposite[1] - corner[1]) != BOX:
                    parts.append(Part(tag, " ".join(box)))
        elif tag == "comment":
            draft.comment = child.text or ""
        elif tag == "state":
            states[child.get("id")] = child
        elif child.attrib != _DEFAULT_ATTRIBUTES.get(tag):
            parts.append(document.part(child))
    if states:
        found = [states.get(state, Element("state")) for state in draft.states]
        comments = [state.findtext("comment", "") for state in found]
        draft.state_comments = comments if any(comments) else ()
        for state in found:
            inner = tuple(document.part(child) for child in state if child.tag != "comment")
            parts.append(Part("state", None, _attributes(state, "id"), inner))
    if parts or len(element.attrib) > 1:
        draft.keep([Part("icon", None, _attributes(element, "id"), tuple(parts))])


def _read_table(document: XmlDocument, element: Element, drafts: Drafts, app: str) -> None:
    """Read a node's parents and table. `app` is the program that wrote the file."""
    tag, parents = _TABLES[element.tag], document.text(element, "parents").split()
    if app.startswith("aGrUM"):  # In its tables the first parent varies fastest.
        parents.reverse()
    if element.tag == "decision":
        drafts.link(element.get("id", ""), parents, document.line(element, "parents"))
        return
    text, at = document.text(element, tag), document.line(element, tag)
    draft = drafts.link(element.get("id", ""), parents, at, noisy=element.tag == "noisymax")
    if element.tag in ("cpt", "utility"):
        draft.fill(drafts.numbers_in(text, at))
    elif element.tag == "noisymax":
        strengths = [whole_number(word, at) for word in document.text(element, "strengths").split()]
        values = without_round_off(drafts.numbers_in(text, at))
        draft.table = _noisy_table(draft, strengths, values, inverse=app == _VERSION_1_APP)
    else:
        codes: dict[object, int] = {state: code for code, state in enumerate(draft.states)}
        for word in (words := text.split()):
            if word not in codes:
                raise ParseError(f"{excerpt(word)} is not a state of {draft.name!r}.", at)
        draft.fill_certain([codes[word] for word in words])


def _noisy_table(draft: Draft, strengths: list[int], values: np.ndarray, inverse: bool) -> NoisyMax:
    """The table of a `noisymax`. With `inverse`, `strengths` has the state of each row."""
    *sizes, width = draft.shape
    if len(values) != (needed := (sum(sizes) + 1) * width):
        raise ParseError(f"{draft.name!r} has {len(values)} parameters, not {needed}.", draft.at)
    strengths = strengths or [code for size in sizes for code in range(size)]
    rows, links, end = values.reshape(-1, width), [], 0
    for size in sizes:
        start, end = end, end + size
        if sorted(strengths[start:end]) != list(range(size)) or len(strengths) != len(rows) - 1:
            raise ParseError(
                f"The strengths of {draft.name!r} must list each state of each parent once.",
                draft.at,
            )
        order = strengths[start:end]
        links.append(rows[start:end][np.argsort(order) if inverse else order])
    return noisy_max(links, rows[-1], order=draft.states[::-1])
