"""Writing Hugin's NET language."""

import re
from collections.abc import Iterable, Iterator

from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY
from jaxshield.formats.common.extras import POLICY, file_values, renamed_in
from jaxshield.formats.common.levels import Levels, level_words, rising, words_in_labels
from jaxshield.formats.syntax.blocks import entries_of, field_lines, quoted
from jaxshield.formats.syntax.strings import STRING
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.model.details import REMARK, TABLE_REMARK, Part
from jaxshield.model.node import Node

NODE_SIZE = Part("node_size", "(80 40)")
"""Written if the network has no size of its own, and so not kept as an extra on reading."""

_KEYWORDS = (
    "net|class|node|potential|discrete|continuous|decision|utility|function|instance|temporal"
    "|data|states|label|position|normal"
)
_TOKEN = re.compile(rf"{STRING}|\w+")
_LINK_MODE = re.compile(r"\[(\w+)(:[^\]]*\])")
"""An entry of `HR_LinkMode`, which says how the arc from the parent that it names is drawn."""
_INFINITY = "infinity"
_EXPRESSION = ("model_nodes", "model_data", "samples_per_interval")
"""The fields that together define a table by an expression."""


def _numbers(node: Node) -> Levels:
    """The levels that NET can hold for a node. Hugin takes them in rising order only."""
    if node.bands:
        return node.bands.edges if rising(node.bands.edges, strictly=False) else None, None
    values = file_values(node.states)
    return None, values if values and rising(values) else None


def _edges_in_labels(node: Node) -> list[str] | None:
    """The edges as the labels spell them, if those are of the form "0 - 10"."""
    edges = _numbers(node)[0] if node.bands else None
    return words_in_labels(node.states, edges, _INFINITY, " - ") if edges else None


RULES = FormatRules(
    is_name=re.compile(rf"(?!({_KEYWORDS})$)[A-Za-z_]\w*", re.ASCII).fullmatch,
    # Older versions of Hugin, and most other readers, know no escapes in strings.
    is_state=lambda text: text and text.isprintable() and not {'"', "\\"} & set(text),
    is_title=lambda text: not {'"', "\\"} & set(text),
    keeps_title_verbatim=bool,
    comment=lambda text: text.replace('"', "'"),
    needs_positions=True,
    y_upwards=True,
    holds_decisions=True,
    format="net",
    fields={"name", "comment", "state_comments", "experience"},
    numbers=_numbers,
    implied_labels=lambda node: list(map(str, node.states)) if _edges_in_labels(node) else None,
)


def _listed(words: Iterable[str]) -> str:
    return f"({' '.join(words)})"


def _block(head: str, parts: Iterable[Part]) -> str:
    return "\n".join([f"{head}\n{{", *field_lines(parts, "    "), "}"])


def write(export: ExportedModel) -> Iterator[str]:
    """The lines of a NET file. A network that was read as a class is written as one."""
    yield from (part.text or "" for part in export.parts if part.key == REMARK)
    name = next((part.text for part in export.parts if part.key == "class"), None)
    net = _block("net" if name is None else f"class {name}", _network_parts(export))
    yield net if name is None else net.removesuffix("\n}")
    for node in export.nodes.values():
        kind = "node" if node.kind == CHANCE else node.kind
        yield _block(f"\n{kind} {node.name}", _node_parts(node, export))
    for node in export.nodes.values():
        given = f" | {' '.join(node.parents)}" if node.parents else ""
        yield _block(f"\npotential ({node.name}{given})", _potential_parts(node, export))
    if name is not None:
        yield "}"


def _network_parts(export: ExportedModel) -> Iterator[Part]:
    if all(part.kind != NODE_SIZE.key for part in export.parts):
        yield NODE_SIZE
    texts = {"name": export.details.name, "HR_Desc": export.details.comment}
    yield from (Part(key, quoted(text)) for key, text in texts.items() if text is not None)
    for part in export.parts:
        if part.kind in ("inputs", "outputs"):
            names = filter(None, map(export.names.get, entries_of(part)))
            yield part._replace(text=_listed(names))
        elif part.key not in (REMARK, "class"):
            yield part
    yield from (Part(key, quoted(text)) for key, text in export.note.items())


def _node_parts(node: ExportedNode, export: ExportedModel) -> Iterator[Part]:
    """The fields of a node's block: those from the model, and then the extras that still hold."""
    extras = node.extras
    yield from extras.comments()
    labelled = any(part.kind == "label" for part in extras.parts)
    yield Part("label", quoted(node.title or (node.name if labelled else "")))
    if node.position:
        yield Part("position", _listed(level_words(node.position, _INFINITY)))
    if node.kind != UTILITY:
        yield Part("states", _listed(quoted(state if node.named else "") for state in node.states))
    if levels := node.edges or node.values:
        words = _edges_in_labels(node.original) or level_words(levels, _INFINITY)
        yield Part("subtype", "interval" if node.edges else "number")
        yield Part("state_values", _listed(words))
    if node.comment is not None:
        yield Part("HR_Desc", quoted(node.comment))
    yield from (Part(f"HR_State_{n}", quoted(text)) for n, text in enumerate(node.state_comments))

    def link_mode(match: re.Match[str]) -> str:
        return f"[{export.names[match[1]]}{match[2]}" if match[1] in export.names else ""

    for part in extras.parts:
        if part.kind in ("subtype", "state_values"):
            if extras.same_states and not levels:
                yield part
        elif part.kind == "hr_linkmode":
            yield part._replace(text=_LINK_MODE.sub(link_mode, part.text or ""))
        elif part.kind == "id" and entries_of(part) == [extras.name]:
            yield part._replace(text=quoted(node.name))
        elif part.kind not in ("label", "potential", POLICY, "//", "/"):
            yield part


def _potential_parts(node: ExportedNode, export: ExportedModel) -> Iterator[Part]:
    """The fields of a node's potential. An expression is kept only with an unchanged table."""
    extras = node.extras
    yield from extras.comments(TABLE_REMARK)
    parts = [part for block in extras.parts if block.kind == "potential" for part in block.parts]
    if node.kind == DECISION:
        parts = extras.policy()
    if expression := [part for part in parts if part.kind in _EXPRESSION]:
        names = dict(zip(extras.former_parents, node.parents, strict=False))
        texts = [renamed_in(part.text or "", names, _TOKEN) for part in expression]
        if extras.same_table and None not in texts:
            yield from (p._replace(text=text) for p, text in zip(expression, texts, strict=True))
        elif any(entries_of(part) for part in expression if part.kind == "model_data"):
            export.omissions.outdated("equations", node.original.name)
    if node.kind == DECISION:
        yield from (part for part in parts if part.kind not in _EXPRESSION)
        return
    if not (extras.same_table and Part("data", "") in parts):
        yield Part("data", export.table(node, " ", "\n\t", "%"))
    if node.experience is not None:
        yield Part("experience", node.nested_experience(" "))
    rows = node.table.size // len(node.states)
    for part in parts:
        if part.kind == "experience":
            if extras.same_table and node.experience is None:
                yield part
        elif part.kind == "fading" and not (extras.same_parents and len(entries_of(part)) == rows):
            export.omissions.outdated("fading", node.original.name)
        elif part.kind not in ("data", *_EXPRESSION):
            yield part
