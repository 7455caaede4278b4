"""The `property` statements of BIF and XMLBIF, in which JavaBayes keeps positions and evidence."""

import re
from collections.abc import Iterator

from jaxshield.formats.syntax.words import point
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.text import notify

_POSITION = re.compile(r"position\s*=\s*\(([^(),]*),([^(),]*)\)")


def position_property(text: str) -> tuple[float, float] | None:
    """The position in a property of BIF or XMLBIF."""
    return point(match.groups()) if (match := _POSITION.search(text)) else None


def warn_of_observed(name: str, text: str) -> None:
    """Give notice of the property in which JavaBayes keeps the last case that it was shown."""
    if match := re.fullmatch(r"observed\s+(\S+)", text):
        notify(
            "The file marks %r as observed at %r. To use that, give it as evidence.", name, match[1]
        )


def kept_properties(node: ExportedNode, key: str, export: ExportedModel) -> Iterator[str]:
    """The properties of a variable, or of its table. JavaBayes's `observed` must name a state."""
    for text in [part.text or "" for part in node.extras.parts if part.key == key]:
        match text.strip('"').split():
            case ["observed", state] if state not in node.states:
                export.omissions.outdated("properties", node.original.name)
            case _:
                yield text
