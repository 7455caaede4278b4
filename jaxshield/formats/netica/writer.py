"""Writing Netica's DNET-1 format."""

import re
from collections.abc import Iterable, Iterator

from jaxshield.formats.common.diagrams import CHANCE, UTILITY
from jaxshield.formats.common.extras import POLICY, file_values, renamed_in, texts_by_state
from jaxshield.formats.common.levels import Levels, level_words, words_in_labels
from jaxshield.formats.syntax.blocks import entries_of, field_lines, quoted
from jaxshield.formats.syntax.words import point
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.formats.writing.spelling import printable
from jaxshield.model.details import REMARK, Part, details_of
from jaxshield.model.node import Node

HEADER = "// ~->[DNET-1]->~"
NAME = "Network"
VISUAL = Part("visual V1", parts=(Part("defdispform", "BELIEFBARS"),))
"""Written if the network has no visual block, and so not kept as an extra on reading."""

_IDENTIFIER = re.compile(r"[A-Za-z]\w{0,29}", re.ASCII).fullmatch
_TOKEN = re.compile(r"\w+")
_INFINITY = "INFINITY"

_NODE_ORDER = [
    *["//", "kind", "discrete", "measure", "chance", "numstates", "states", "statetitles"],
    *["statecomments", "levels", "units", "inputs", "parents", "probs", "functable", "numcases"],
    *["fading", "delays", "persist", "experbase", "equation", "eqndirty", "title", "comment"],
    *["whenchanged", "evidence", "value", "other", "user", "visual"],
]
"""The order in which Netica writes a node's fields. Some depend on earlier ones."""
_RANKS = {kind: rank for rank, kind in enumerate(_NODE_ORDER)}
_OF_TABLE = ("chance", "probs", "functable", "numcases", "eqndirty")
"""The extras that hold only while the node's table is unchanged."""


def _numbers(node: Node) -> Levels:
    return (node.bands.edges, None) if node.bands else (None, file_values(node.states))


def _levels_in_labels(node: Node) -> list[str] | None:
    """The levels as the labels spell them, if those are numbers or like "0 to 10"."""
    edges, values = _numbers(node)
    levels = edges or values
    return words_in_labels(node.states, levels, _INFINITY, " to ") if levels else None


def _implied_labels(node: Node) -> list[str] | None:
    """The labels, if they are no valid names but a reader gets them from the levels or titles."""
    labels = [label for label in node.states if isinstance(label, str) and label]
    if len(labels) < len(node.states) or all(map(_IDENTIFIER, labels)):
        return None
    if titles := list(texts_by_state(node, details_of(node).state_titles)):
        # A reader passes over titles of which some are missing or the same.
        passed_over = len(set(titles) - {""}) < len(titles)
        return labels if titles == labels or (passed_over and _levels_in_labels(node)) else None
    as_titles = node.bands and labels == list(map(printable, labels))
    return labels if as_titles or _levels_in_labels(node) else None


RULES = FormatRules(
    _IDENTIFIER,
    _IDENTIFIER,
    keeps_title_verbatim=bool,
    holds_findings=True,
    holds_decisions=True,
    parents_first=True,
    needs_positions=True,
    format="dne",
    placeholder_name=NAME,
    fields={"name", "title", "comment", "state_titles", "state_comments", "experience"},
    numbers=_numbers,
    implied_labels=_implied_labels,
)


def _listed(words: Iterable[str]) -> str:
    return f"({', '.join(words)})"


def _strings(**texts: str | None) -> list[Part]:
    return [Part(key, quoted(text)) for key, text in texts.items() if text is not None]


def write(export: ExportedModel) -> Iterator[str]:
    """The lines of a DNE file."""
    details, parts = export.details, list(_network_parts(export))
    yield HEADER
    yield from ("\n" + (part.text or "") for part in export.parts if part.key == REMARK)
    yield f"\nbnet {details.name or NAME} {{"
    # Parts that name nodes must come after those nodes.
    after = [part for part in parts if part.kind in ("node", "nodeset", "elimorder")]
    before = [part for part in parts if part.kind not in ("node", "nodeset", "elimorder")]
    before += _strings(title=details.title, comment=details.comment)
    if export.note:
        before = _with_fields(before, Part("user U1"), _strings(**export.note))
    visual = next((part for part in before if part.kind == "visual" and part.text is None), None)
    if visual is None:
        before.append(VISUAL)
    yield from field_lines(sorted(before, key=lambda part: part.text is None), "")
    for node in export.nodes.values():
        block = Part(f"node {node.name}", parts=_node_parts(node, export, (visual or VISUAL).key))
        yield ""
        yield from field_lines([block], "")
    yield from field_lines(after, "")
    yield "};"


def _with_fields(parts: list[Part], block: Part, fields: list[Part]) -> list[Part]:
    """The parts with `fields` added to the first block like `block` that lacks them.

    If there is none, `block` is added to hold them.
    """
    for place, part in enumerate(parts):
        alike = part.text is None and part.kind == block.kind
        if alike and fields[0].kind not in [field.kind for field in part.parts]:
            return [
                *parts[:place],
                part._replace(parts=(*fields, *part.parts)),
                *parts[place + 1 :],
            ]
    return [*parts, block._replace(parts=tuple(fields))]


def _network_parts(export: ExportedModel) -> Iterator[Part]:
    """Settings, constants and node sets, with the nodes that they list under their new names."""
    constants = [part.key.split()[-1] for part in export.parts if part.kind == "node"]
    names = export.names | dict(zip(constants, constants, strict=True))

    def renamed(part: Part) -> Part:
        if part.kind not in ("nodes", "parents", "elimorder"):
            return part
        return part._replace(text=_listed(names[n] for n in entries_of(part) if n in names))

    for part in export.parts:
        if part.kind == "elimorder":
            variables = {name for name, node in export.nodes.items() if node.kind != UTILITY}
            if variables <= set(entries_of(order := renamed(part))):
                yield order
        elif part.kind in ("node", "nodeset"):
            yield part._replace(parts=tuple(map(renamed, part.parts)))
        elif part.key != REMARK:
            yield part


def _node_parts(node: ExportedNode, export: ExportedModel, visual: str) -> tuple[Part, ...]:
    """A node's fields: its extras, and then from the model whatever those do not cover."""
    if node.extras.parts:
        parts = list(_updated_extras(node, export))
        kinds = {part.kind for part in parts if part.text is not None}
        from_model = _model_parts(node, export, table=not kinds & {"probs", "functable"})
        parts = [part for part in parts if part.text != ""]
        parts += [part for part in from_model if part.kind not in kinds]
    else:
        parts = list(_model_parts(node, export, table=True))
    if node.position:
        centre = Part("center", _listed(level_words(node.position, _INFINITY)))
        parts = _with_fields(parts, Part(visual), [centre])
    # The model's own fields come in order already.
    return tuple(sorted(parts, key=_rank) if node.extras.parts else parts)


def _rank(part: Part) -> int:
    return _RANKS.get(part.kind, _RANKS["other"])


def _model_parts(node: ExportedNode, export: ExportedModel, table: bool) -> Iterator[Part]:
    """The fields that come from the model, in Netica's order. Without `table`, all but that."""
    yield Part("kind", "NATURE" if node.kind == CHANCE else node.kind.upper())
    yield Part("discrete", "FALSE" if node.edges or node.kind == UTILITY else "TRUE")
    yield Part("chance", "CHANCE" if node.kind == CHANCE else "DETERMIN")
    words = None if node.named else _levels_in_labels(node.original)
    if node.named and node.kind != UTILITY:
        yield Part("states", _listed(node.states))
    if titles := node.state_titles or (() if node.named or words else node.states):
        yield Part("statetitles", _listed(map(quoted, titles)))
    if node.state_comments:
        yield Part("statecomments", _listed(map(quoted, node.state_comments)))
    if levels := node.edges or node.values:
        yield Part("levels", _listed(words or level_words(levels, _INFINITY)))
    elif not node.named:
        yield Part("numstates", str(len(node.states)))
    yield Part("parents", _listed(node.parents))
    if table and node.table is not None:
        key = "probs" if node.kind == CHANCE else "functable"
        yield Part(key, "\n\t\t" + export.table(node, ", ", ",\n\t\t", "//"))
    if (counts := node.experience) is not None:
        same = node._replace(experience=counts.max()) if counts.min() == counts.max() else node
        yield Part("numcases", same.nested_experience(", "))
    yield from _strings(title=node.title, comment=node.comment)
    if node.finding is not None:
        yield Part(
            "evidence", node.finding if node.named else f"#{node.states.index(node.finding)}"
        )


def _updated_extras(node: ExportedNode, export: ExportedModel) -> Iterator[Part]:
    """The node's extras that still hold, under the present names.

    A part with empty text is not written. It marks a field that the file lacked, and keeps it out.
    """
    extras = node.extras
    for part in (*extras.parts, *extras.policy()):
        kind, text = part.kind, part.text or ""
        if part.text is None and kind != POLICY:  # A block, even if it has the name of a field.
            drawn = kind == "visual"
            yield part._replace(parts=tuple(_drawing(part, node, export))) if drawn else part
        elif kind == "equation":
            if extras.same_table and (equation := _equation(part, node, export)):
                yield equation
            elif any(entries_of(part)):
                export.omissions.outdated("equations", node.original.name)
        elif kind in _OF_TABLE:
            if extras.same_table and (kind != "numcases" or node.experience is None):
                lines = filter(None, (" ".join(line.split()) for line in text.splitlines()))
                yield part._replace(text="\n\t\t".join(lines))
        elif kind in ("discrete", "levels"):
            if extras.same_states and not (node.edges or node.values):
                yield part
        elif kind in ("inputs", "delays"):
            if node.parents:
                yield part._replace(
                    text=_listed(_by_parent(part, node, "0" if kind == "delays" else ""))
                )
        elif kind == "title":
            yield from _strings(title=node.title or node.name)
        elif kind == "value":
            if _is_finding(text, node):
                yield part
        elif kind != POLICY:
            yield part


def _by_parent(part: Part, node: ExportedNode, absent: str) -> list[str]:
    """A list that the file had by parent, for the present parents. New ones get `absent`."""
    former = dict(enumerate(entries_of(part)))
    return [absent if place is None else former.get(place, absent) for place in node.extras.parents]


def _equation(part: Part, node: ExportedNode, export: ExportedModel) -> Part | None:
    """An equation under the present names. It calls a parent by the name of its link, if any."""
    extras = node.extras
    inputs = next((field for field in extras.parts if field.kind == "inputs"), Part("inputs"))
    links = zip(extras.former_parents, node.parents, _by_parent(inputs, node, ""), strict=True)
    names = {extras.name: node.name} | {former: now for former, now, link in links if not link}
    states = [state for name in (*node.parents, node.name) for state in export.nodes[name].states]
    text = renamed_in(former := " ".join(entries_of(part)), names, _TOKEN, states)
    return None if text is None else part if text == former else part._replace(text=quoted(text))


def _is_finding(value: str, node: ExportedNode) -> bool:
    """Whether a real value that was entered in Netica lies in the state of the node's finding."""
    if node.finding is None or not (number := point([value, 0])):
        return False
    code, bands = node.states.index(node.finding), node.original.bands
    if bands:
        return bands.closed == "left" and int(bands.codes(number[0])) == code
    return node.values is not None and node.values[code] == number[0]


def _drawing(visual: Part, node: ExportedNode, export: ExportedModel) -> Iterator[Part]:
    """A node's visual settings. Links are numbered from 1, and keep a path while its ends stay."""
    links = {
        f"link {place + 1}": now
        for now, place in enumerate(node.extras.parents)
        if place is not None
    }
    for part in visual.parts:
        if part.kind != "link":
            yield part
        elif (now := links.get(" ".join(part.key.lower().split()))) is not None:
            moved = node.extras.moved or export.nodes[node.parents[now]].extras.moved
            rest = [
                field
                for field in part.parts
                if not moved or field.kind not in ("path", "labelposn")
            ]
            if rest:
                yield Part(f"link {now + 1}", parts=tuple(rest))
