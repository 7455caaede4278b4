"""GeNIe's dynamic networks.

`<nodes>` defines step 0. For each node with temporal arcs, `<dynamic>` has the definition at later
steps. That lists the temporal parents alone, and its table has their axes after those of the
ordinary parents, as in tutorial 6 of SMILE's manual. A node outside the plate keeps its state
throughout; of those, an anchor is a parent at step 0 only.
"""

from collections.abc import Callable
from xml.etree.ElementTree import Element

import numpy as np

from jaxshield.errors import ModelError
from jaxshield.formats.common.limits import MAX_ENTRIES, ParseError, check_limit
from jaxshield.formats.syntax.xml import XmlDocument
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import LATER, DynamicNetwork, previous
from jaxshield.model.network import Network

_OF_THE_VARIABLE = ("state", "intervals")
"""The children of a node's element that are the same at every step."""


def is_dynamic(document: XmlDocument) -> bool:
    """Whether the file has a temporal plate."""
    return any(document.root.find(path) is not None for path in ("dynamic/*", "nodes/*[@dynamic]"))


def read_dynamic(
    document: XmlDocument, read_static: Callable[[XmlDocument], Network | InfluenceDiagram]
) -> DynamicNetwork:
    """The network of a dynamic file.

    The document is rewritten as a static one, for `read_static`. That has each node at step 0, a
    node for each temporal definition, and a root for each node of the step before.
    """
    declared = {element.get("id", ""): element for element in document.root.findall("nodes/*")}
    kinds = {name: element.attrib.pop("dynamic", "") for name, element in declared.items()}
    _check_kinds(document, declared, kinds)
    temporal = document.root.findall("dynamic/*")
    for section in document.root.findall("dynamic"):
        document.root.remove(section)
    carried: dict[str, None] = {}
    for element in temporal:
        carried |= dict.fromkeys(_as_static(document, element, declared, kinds))
    roots = [_previous_step_node(document, declared[name]) for name in carried]
    for section in document.root.findall("nodes")[:1]:
        section.extend([*roots, *temporal])
    static = read_static(document)
    if isinstance(static, InfluenceDiagram):
        name = (*static.decisions, *static.utilities)[0].name
        raise ParseError(
            f"A dynamic network takes no decision or utility, such as {name!r}. Unroll it in "
            "GeNIe, and save that.",
            document.lines[declared.get(name, document.root)],
        )
    if static.helpers or static.findings:
        raise ParseError(
            "A dynamic network takes neither gates nor findings. Remove them in GeNIe."
        )
    nodes, first, entries = [], [], 0
    for name, kind in kinds.items():
        node = later = static[name]
        if kind != "plate":
            entries += len(node.states) ** 2
            check_limit(
                entries, MAX_ENTRIES, "numbers in its tables", document.lines[declared[name]]
            )
            later = node.replace(parents=[previous(name)], table=np.eye(len(node.states)))
        elif name + LATER in static:
            definition = static[name + LATER]
            later = node.replace(parents=definition.parents, table=definition.table)
        elif "anchor" in map(kinds.get, node.parents):
            raise ParseError(
                f"{name!r} has a parent among the initial conditions, but no table for the steps "
                "after the first. Give it a temporal arc in GeNIe, or remove that parent.",
                document.lines[declared[name]],
            )
        nodes.append(later)
        if later is not node:
            first.append(node)
    try:
        return DynamicNetwork(nodes, first)
    except ModelError as error:
        raise ParseError(str(error)) from None


def _check_kinds(
    document: XmlDocument, declared: dict[str, Element], kinds: dict[str, str]
) -> None:
    """Refuse terminal nodes: those marked so, and children of the plate that lie outside it."""
    for name, element in declared.items():
        in_plate = "plate" in map(kinds.get, document.text(element, "parents").split())
        if kinds[name] not in ("plate", "anchor", "") or (in_plate and kinds[name] != "plate"):
            raise ParseError(
                f"{name!r} is a terminal node, which belongs to the last step alone. Move it into "
                "the temporal plate in GeNIe, and read its belief at the last step.",
                document.lines[element],
            )


def _as_static(
    document: XmlDocument, element: Element, declared: dict[str, Element], kinds: dict[str, str]
) -> list[str]:
    """Turn a temporal definition into a node of its own. Returns its temporal parents."""
    name, at, order = (
        element.get("id", ""),
        document.lines[element],
        element.attrib.pop("order", "1"),
    )
    back = document.text(element, "parents").split()
    if order.strip() != "1":
        raise ParseError(
            f"{name!r} has a temporal arc of order {order}, but a node can look back one step "
            "only. In GeNIe, pass the earlier state on through a node that copies it, or unroll "
            "the network and save that.",
            at,
        )
    if outside := [other for other in (name, *back) if kinds.get(other) != "plate"]:
        raise ParseError(f"{outside[0]!r} has a temporal arc, but is no node of the plate.", at)
    if not back:
        raise ParseError(f"The temporal definition of {name!r} has no parents. Is it complete?", at)
    same_step = [
        p for p in document.text(declared[name], "parents").split() if kinds.get(p) != "anchor"
    ]
    element.set("id", name + LATER)
    element.extend([part for part in declared[name] if part.tag in _OF_THE_VARIABLE])
    element.findall("parents")[0].text = " ".join([*same_step, *map(previous, back)])
    return back


def _previous_step_node(document: XmlDocument, declared: Element) -> Element:
    """A root for a node at the step before. Only its states matter, so its table is arbitrary."""
    root, table = Element("cpt", id=previous(declared.get("id", ""))), Element("probabilities")
    root.extend([*[part for part in declared if part.tag in _OF_THE_VARIABLE], table])
    table.text = "1" + " 0" * (len(declared.findall("state")) - 1)
    document.lines[root] = document.lines[table] = document.lines[declared]
    return root
