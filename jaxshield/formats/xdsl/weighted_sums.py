"""GeNIe's weighted sums of utilities, its `mau` nodes.

GeNIe maximises the sum of the utilities and sums that have no child. The utilities of a diagram
all add, so each is multiplied by its weight in that total. The sums and the tables as they were
are kept, and are written again as long as they give those utilities.
"""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from xml.etree.ElementTree import Element

import numpy as np

from jaxshield.errors import listing
from jaxshield.formats.common.diagrams import UTILITY
from jaxshield.formats.common.extras import describe_parts
from jaxshield.formats.common.limits import ParseError
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.syntax.xml import XmlDocument
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.model.details import Part
from jaxshield.text import notify

SUM = "mau"
_UNWEIGHTED = "unweighted"
"""The key of the extra that holds a utility's numbers before they were weighted."""

TermWeights = dict[str, dict[str, float]]
"""For each sum, the weight of each of its parents."""


def fold_sums(document: XmlDocument, sums: Sequence[Element], drafts: Drafts) -> None:
    """Multiply the tables of the utilities by their weights, and keep the sums."""
    elements = {element.get("id", ""): element for element in sums}
    for element in sums:
        if not (name := element.get("id", "")):
            raise ParseError("This <mau> needs an id.", document.lines[element])
        if name in drafts.nodes or elements[name] is not element:
            raise ParseError(
                f"{name!r} is declared twice. Rename or remove one.", document.lines[element]
            )
    known = {*elements, *[name for name, draft in drafts.nodes.items() if draft.kind == UTILITY]}
    terms = {name: _terms(document, element, known, drafts) for name, element in elements.items()}
    try:
        weights = _weights(terms)
    except CycleError as error:
        names = error.args[1]
        message = f"The sums {listing(names[1:])} are terms of each other. Remove an arc."
        raise ParseError(message, document.lines[elements[names[0]]]) from None
    scaled = []
    for name, draft in drafts.nodes.items():
        if weights.get(name, 1) != 1:
            draft.keep([Part(_UNWEIGHTED, " ".join(map(repr, draft.table.tolist())))])
            with np.errstate(all="ignore"):
                draft.fill(draft.table * weights[name])
            scaled.append(f"{name} by {weights[name]:g}")
    if scaled:
        notify("The utilities are multiplied by their weights in the file: %s.", ", ".join(scaled))
    icons = {icon.get("id"): icon for icon in document.root.findall("extensions/genie//node")}
    for name in filter(elements.__contains__, reversed(weights)):
        found = [elements[name], *([icons[name]] if name in icons else [])]
        drafts.parts.append(Part(SUM, parts=tuple(map(document.part, found))))


def _terms(
    document: XmlDocument, element: Element, known: set[str], drafts: Drafts
) -> dict[str, float]:
    """The weight of each parent of a sum."""
    name, at = element.get("id", ""), document.lines[element]
    parents = document.text(element, "parents").split()
    if any(child.tag.startswith("expression") for child in element):
        raise ParseError(
            f"{name!r} combines utilities by an expression, but only weighted sums are read. In "
            "GeNIe, give it weights, or replace it and its parents by one utility with a table.",
            at,
        )
    if others := [parent for parent in parents if parent not in known]:
        if others[0] not in drafts.nodes:
            raise ParseError(f"{others[0]!r} is used but never declared.", at)
        raise ParseError(
            f"The weights of {name!r} depend on {others[0]!r}. In GeNIe, make that a parent of "
            "the utilities in place of their sum, and put the weights into their tables.",
            at,
        )
    weights = drafts.numbers_in(document.text(element, "weights"), at).tolist()
    if not len(weights) == len(parents) == len(set(parents)):
        raise ParseError(f"{name!r} needs one weight for each of {listing(parents)}.", at)
    return dict(zip(parents, weights, strict=True))


def _weights(terms: TermWeights) -> dict[str, float]:
    """The weight in the total of each sum and each utility in one. Sums precede their terms."""
    order = list(TopologicalSorter(terms).static_order())[::-1]
    inner = {term for of_sum in terms.values() for term in of_sum}
    weights = {name: float(name not in inner) for name in order}
    for name in order:
        for term, weight in terms.get(name, {}).items():
            weights[term] += weights[name] * weight
    return weights


def with_sums(export: ExportedModel) -> tuple[ExportedModel, dict[str, tuple[Part, ...]]]:
    """The model with its utilities before weighting, and the definition and icon of each sum.

    If the sums that were read no longer give the utilities to the last bit, they are left out.
    """
    extras = [part.parts for part in export.parts if part.key == SUM]
    export = export._replace(parts=tuple(part for part in export.parts if part.key != SUM))
    sums, terms = {}, {}
    for parts in extras:
        lists = {part.kind: (part.text or "").split() for part in parts[0].parts}
        sums[name := dict(parts[0].attributes)["id"]] = parts
        weights = map(float, lists.get("weights", ()))
        terms[name] = dict(zip(lists.get("parents", ()), weights, strict=True))
    nodes = [
        _unweighted(export.nodes.get(export.names.get(name, "")), weight)
        for name, weight in _weights(terms).items()
        if name not in sums
    ]
    if not all(nodes) or sums.keys() & export.nodes.keys():
        export.omissions.outdated(*describe_parts([Part(SUM)]))
        return export, {}
    return export._replace(
        nodes=export.nodes | {node.name: node for node in nodes if node},
        names=export.names | {name: name for name in sums},
    ), sums


def _unweighted(node: ExportedNode | None, weight: float) -> ExportedNode | None:
    """The utility with a table that, times `weight`, is exactly its present one, or None."""
    if node is None or (table := node.utilities) is None:
        return None
    texts = [part.text or "" for part in node.extras.parts if part.key == _UNWEIGHTED]
    with np.errstate(all="ignore"):
        for former in [*[np.array(text.split(), float) for text in texts], table.ravel() / weight]:
            if np.array_equal(former * weight, table.ravel()):
                return node._replace(utilities=former.reshape(table.shape))
    return None
