"""Writing XDSL. The package's docstring describes the rows of a `noisymax`."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from jaxshield.formats.common.diagrams import DECISION, UTILITY
from jaxshield.formats.common.levels import Levels, level_words, rising
from jaxshield.formats.syntax.xml import DECLARATION, xml_lines
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.formats.xdsl.padding import UNUSED, padded
from jaxshield.formats.xdsl.weighted_sums import with_sums
from jaxshield.model.details import REMARK, TABLE_REMARK, Part
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax
from jaxshield.tracing import concrete

NAME = "Network"
"""The id of a network that has no name."""
ROOT = (("version", "1.0"), ("numsamples", "10000"))
"""The attributes of `<smile>`, unless the network's file had others."""
BOX = 80, 40
"""The width and height of a node, in pixels, unless its file had others."""
DEFAULT_STYLE = (
    Part("interior", attributes=(("color", "e5f6f7"),)),
    Part("outline", attributes=(("color", "000080"),)),
    Part("font", attributes=(("color", "000000"), ("name", "Arial"), ("size", "8"))),
)
"""The colours and font of a node that has none of its own.

This and the three constants above are defaults for writing, so the reader does not keep them.
"""

_APP_NAME = "jaxshield, writer 2"
"""The `app` of the file. It must differ from that of version 0.1.0, which is read otherwise."""
_DESCRIPTIONS = {"evidence": "findings of saved cases", "arccomment": "comments on arcs"}
"""What notices call the extras that refer to nodes, by their tag."""
_IDENTIFIER = re.compile(r"[A-Za-z]\w*", re.ASCII).fullmatch


def _fits_noisymax(node: Node) -> bool:
    """Whether the states fall in rank, and each parent has two or more, one without effect."""
    highest_first = node.table.ranks(node.states) == list(range(len(node.states)))[::-1]
    links = node.table.links
    return highest_first and all(1 not in x.shape and _without_effect(x).any() for x in links)


def _without_effect(link: np.ndarray) -> np.ndarray:
    """For each state of a parent, whether it leaves the node in its last state."""
    return link[:, :-1].sum(axis=1) == 0


def _numbers(node: Node) -> Levels:
    """The levels that XDSL can hold for a node: the edges of two or more rising bands."""
    edges = node.bands.edges if node.bands else ()
    return edges if len(edges) > 2 and rising(edges, strictly=False) else None, None


def _implied_labels(node: Node) -> list[str] | None:
    """The labels, if they are the "State0", "State1"... that a reader gives to unnamed bands."""
    labels = [f"State{number}" for number in range(len(node.states))] if node.bands else []
    return labels if labels == list(node.states) and _numbers(node)[0] else None


RULES = FormatRules(
    is_name=_IDENTIFIER,
    is_state=lambda text: text != UNUSED and _IDENTIFIER(text),
    keeps_title_verbatim=lambda title: title == title.strip(),
    parents_first=True,
    needs_positions=True,
    holds_decisions=True,
    holds_noisy=_fits_noisymax,
    format="xdsl",
    fields={"name", "title", "comment", "state_titles", "state_comments"},
    placeholder_name=NAME,
    title_defaults_to_name=True,
    numbers=_numbers,
    implied_labels=_implied_labels,
)


def _find(parts: Iterable[Part], key: str) -> Part:
    """The part with a key, or an empty one."""
    for part in parts:
        if part.key == key:
            return part
    return Part(key)


def _element(
    key: str, parts: Iterable[Part] = (), extras: Part | None = None, **attributes: str
) -> Part:
    """An element with some `attributes`, followed by those of the one that the file had."""
    return Part(
        key, None, (*attributes.items(), *(extras.attributes if extras else ())), tuple(parts)
    )


def _comment(text: str | None) -> list[Part]:
    return [] if text is None else [Part("comment", text)]


def write(export: ExportedModel) -> Iterator[str]:
    """The lines of an XDSL file."""
    export, sums = with_sums(export)
    details, parts = export.details, list(_renamed(export.parts, export))
    definitions = [_definition(node, export) for node in export.nodes.values()]
    definitions += _renamed([found[0] for found in sums.values()], export)
    name = details.name or NAME
    note = [Part("property", text, (("id", key),)) for key, text in export.note.items()]
    properties = [*_find(parts, "properties").parts, *note]
    icons = {name: _icon(node, export) for name, node in export.nodes.items()}
    icons |= {name: icon for name, found in sums.items() for icon in found[1:]}
    genie = _find(parts, "genie")
    drawn = _with_icons(genie.parts, icons)
    drawn = [*_comment(details.comment), *icons.values(), *drawn]
    genie = _element(
        "genie", drawn, genie, version="1.0", app=_APP_NAME, name=details.title or name
    )
    others = [child for part in parts if part.key == "extensions" for child in part.parts]
    inner = [
        *[_element("properties", properties)] * bool(properties),
        _element("nodes", definitions),
        *[p for p in parts if p.key not in (REMARK, "smile", "properties", "genie", "extensions")],
        _element("extensions", [genie, *others]),
    ]
    settings = {"version": "1.0", "id": name} | dict(_find(parts, "smile").attributes or ROOT)
    yield DECLARATION
    yield from xml_lines([part for part in parts if part.key == REMARK])
    yield from xml_lines([Part("smile", None, tuple(settings.items()), tuple(inner))])


def _renamed(parts: Iterable[Part], export: ExportedModel) -> Iterator[Part]:
    """Parts under the present names, without those that speak of a node, state or arc now gone."""
    for part in parts:
        pairs, names = dict(part.attributes), export.names
        keys = [
            k for k in pairs if k in ("node", "parent", "child") or (k, part.key) == ("id", "node")
        ]
        pairs |= {key: names.get(pairs[key], "") for key in keys}
        listed = [child.text or "" for child in part.parts if child.key == "parents"]
        gone = not all(
            [pairs[key] for key in keys] + [n in names for n in " ".join(listed).split()]
        )
        if not gone and pairs.get("node") in export.nodes and "state" in pairs:
            gone = pairs["state"] not in export.nodes[pairs["node"]].states
        if not gone and pairs.get("child") in export.nodes and pairs.get("cost") != "true":
            gone = pairs.get("parent") not in export.nodes[pairs["child"]].parents
        if gone:
            if part.key != "node" or part.parts:
                export.omissions.outdated(_DESCRIPTIONS.get(part.key, "observation costs"))
        elif part.key == "parents":
            yield part._replace(text=" ".join(names.get(n, n) for n in (part.text or "").split()))
        else:
            inner = tuple(_renamed(part.parts, export))
            yield part._replace(attributes=tuple(pairs.items()), parts=inner)


def _with_icons(parts: Iterable[Part], icons: dict[str, Part]) -> list[Part]:
    """The drawing with each submodel's nodes put in. Their icons are removed from `icons`."""
    drawn = []
    for part in parts:
        if part.key != "node":
            drawn.append(part._replace(parts=tuple(_with_icons(part.parts, icons))))
        elif icon := icons.pop(dict(part.attributes).get("id", ""), None):
            drawn.append(icon)
    return drawn


def _by_state(block: Part, node: ExportedNode) -> list[Part]:
    """For each present state of the node, its element among the extras, or else an empty one."""
    former: dict[int | None, Part] = dict(enumerate(p for p in block.parts if p.key == "state"))
    if not former:
        return [Part("state")] * len(node.states)
    places = dict(enumerate(node.extras.states))
    return [former.get(places.get(code), Part("state")) for code in range(len(node.states))]


def _icon(node: ExportedNode, export: ExportedModel) -> Part:
    """A node's element in the drawing: its title, style, position and comments."""
    icon, extras = _find(node.extras.parts, "icon"), node.extras
    if icon.parts:
        found = {part.key: part for part in icon.parts}
        style, box = [found.get(part.key, part) for part in DEFAULT_STYLE], found.get("position")
    else:
        style, box = DEFAULT_STYLE, None
    parts = [Part("name", node.title or node.name), *style, _box(node, box)]
    parts += _comment(node.comment)
    comments = dict(enumerate(node.state_comments))
    for code, state in enumerate(_by_state(icon, node) if comments or icon.parts else ()):
        inner = [*state.parts, *_comment(comments.get(code) or None)]
        if inner or state.attributes:
            inner.sort(key=lambda part: (part.key != "fix", part.key != "comment"))
            parts.append(_element("state", inner, state, id=node.states[code]))
    for part in icon.parts:
        if part.key == "defcomment" and not (extras.same_states and extras.same_parents):
            export.omissions.outdated("comments on tables", node.original.name)
        elif part.key not in ("interior", "outline", "font", "position", "state"):
            parts.append(part)
    return _element("node", [*extras.comments(TABLE_REMARK), *parts], icon, id=node.name)


def _box(node: ExportedNode, former: Part | None) -> Part:
    """The corners of a node's box, which keeps its size."""
    assert node.position is not None
    if former and not node.extras.moved:
        return former
    (x, y), (width, height) = node.position, BOX
    if former:
        left, top, right, bottom = map(float, (former.text or "").split())
        width, height = right - left, bottom - top
    corners = x - width // 2, y - height // 2, x + width // 2, y + height // 2
    return Part("position", " ".join(level_words(corners, "")))


def _definition(unpadded: ExportedNode, export: ExportedModel) -> Part:
    """A node's element in `<nodes>`: its states, parents and table, and the extras among them."""
    node = padded(unpadded)
    extras = _find(node.extras.parts, "definition")
    titles, parts = dict(enumerate(node.state_titles)), node.extras.comments()
    icons = any(node.state_comments) or _find(_find(node.extras.parts, "icon").parts, "state").parts
    tag, table = _table(node, certain=node is unpadded and node.extras.same_table)
    named = node.named or icons or tag == "deterministic"
    for code, state in enumerate([] if node.kind == UTILITY else _by_state(extras, node)):
        attributes = [("id", node.states[code])] if named else []
        if title := titles.get(code):
            attributes.append(("label", title))
        parts.append(Part("state", None, (*attributes, *state.attributes)))
    if node.edges:
        parts.append(Part("intervals", " ".join(level_words(node.edges, "INF"))))
    rest = [part for part in _renamed(extras.parts, export) if part.key != "state"]
    split = next((place for place, part in enumerate(rest) if part.key == "probabilities"), 0)
    # What stands between the states and the table, such as point values, describes the states.
    if node.extras.same_states and not node.edges:
        parts += rest[:split]
    elif split:
        export.omissions.outdated("numbers of the states", unpadded.original.name)
    if node.parents:
        parts.append(Part("parents", " ".join(node.parents)))
    return _element(tag, [*parts, *table, *rest[split + 1 :]], extras, id=node.name)


def _table(node: ExportedNode, certain: bool) -> tuple[str, list[Part]]:
    """The tag of a node, and the elements of its table.

    `certain` says that it was read as `deterministic`, and has not changed.
    """
    table = node.table
    if node.kind == DECISION:
        return "decision", []
    if node.kind == UTILITY:
        return "utility", [Part("utilities", " ".join(node.rows()))]
    if certain:
        outcomes = [node.states[code] for code in table.argmax(axis=-1).ravel().tolist()]
        return "deterministic", [Part("resultingstates", " ".join(outcomes))]
    if not isinstance(table, NoisyMax):
        return "cpt", [Part("probabilities", " ".join(node.rows()))]
    orders = [_row_order(concrete(link)) for link in table.links]
    rows = [link[order].ravel() for link, order in zip(table.links, orders, strict=True)]
    values = np.concatenate([*rows, table.leak]).tolist()
    strengths = Part("strengths", " ".join(str(code) for order in orders for code in order))
    return "noisymax", [strengths, Part("parameters", " ".join(map(repr, values)))]


def _row_order(link: np.ndarray) -> np.ndarray:
    """A parent's states, with one that has no effect swapped into the last place.

    A swap is its own inverse, so this is also the row of each state, and no reader can mistake it.
    """
    order, neutral = np.arange(len(link)), np.flatnonzero(_without_effect(link))[-1]
    order[[neutral, -1]] = order[[-1, neutral]]
    return order
