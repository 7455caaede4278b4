"""Reading Hugin's NET language."""

import re
from itertools import pairwise

import numpy as np

from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY
from jaxshield.formats.common.extras import POLICY
from jaxshield.formats.common.limits import ParseError, refuse_kind
from jaxshield.formats.hugin.writer import NODE_SIZE, RULES
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.reading.tables import ROUND_OFF, describe_rows
from jaxshield.formats.syntax.blocks import BraceBlock, parse_blocks
from jaxshield.formats.syntax.comments import Comments
from jaxshield.formats.syntax.strings import STRING, excerpt, unmask
from jaxshield.formats.syntax.words import point
from jaxshield.model.arrays import beyond_rounding
from jaxshield.model.details import TABLE_REMARK, Part
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.network import Network
from jaxshield.text import notify

_READ = frozenset(["label", "position", "states", "hr_desc"])
"""The fields of a node that are always read into the model, and so are no extras."""
_STRING_OR_COMMENT = re.compile(rf"{STRING}|%[^\n]*")
_POTENTIAL = re.compile(r"potential\s*\(([^|()]*)(?:\|([^|()]*))?\)")
_KINDS = {"node": CHANCE, "decision": DECISION, "utility": UTILITY}
_REFUSED = {
    "continuous": "continuous",
    "function": "function",
    "temporal": "dynamic",
    "instance": "class instance",
}


def read(text: str) -> Network | InfluenceDiagram:
    """The model in the text of a NET file."""
    comments = Comments(text, _STRING_OR_COMMENT)
    blocks = parse_blocks(masked := comments.masked).blocks
    drafts, potentials = Drafts(RULES.format), []
    if len(blocks) == 1 and (head := blocks[0].head.split())[:1] == ["class"]:
        drafts.parts.append(Part("class", unmask("".join(head[1:2]))))
        blocks = [BraceBlock("net", 0, blocks[0].fields), *blocks[0].blocks]
    for block in blocks:
        match unmask(block.head).replace(":", " ").split():
            case [kind, name] | ["discrete", kind, name] if kind in _KINDS and not block.blocks:
                draft = drafts.declare(name, _states(block), block.at, _KINDS[kind])
                _read_node(draft, block, drafts, masked)
                comments.block(block.end, draft)
            case ["net"] | ["net", _] if not block.blocks:
                _read_net(block, drafts, masked)
                comments.block(block.end)
            case [kind, "node", name] | ["discrete", kind, name] | [kind, name, *_] if (
                kind in _REFUSED
            ):
                refuse_kind(name, _REFUSED[kind], block.at)
            case ["class", *_]:
                raise ParseError("The file holds several classes. Save one flat network.", block.at)
            case _:
                potentials.append(block)
    for block in potentials:
        draft = _read_potential(block, drafts, masked)
        comments.block(block.end, draft, TABLE_REMARK, block.spans(text, "data", "experience"))
    comments.keep(drafts)
    # Which way y points depends on the format, so a network with positions must know its format.
    drafts.records_format = any(draft.position for draft in drafts.nodes.values())
    return drafts.network(counts=True)


def _read_net(block: BraceBlock, drafts: Drafts, text: str) -> None:
    """Read the network's name, comment and note, and keep its other fields."""
    note = [key for key in block.fields if drafts.add_property(key, block.text(key), block.at)]
    drafts.name = block.text("name")
    drafts.comment = block.text("hr_desc") if "hr_desc" in block.fields else None
    parts = block.parts(text, {"name", "hr_desc", *note})
    drafts.parts += [part for part in parts if part != NODE_SIZE]


def _read_node(draft: Draft, block: BraceBlock, drafts: Drafts, text: str) -> None:
    """Read a node's title, position, comments and levels, and keep its other fields."""
    draft.title, draft.position = block.text("label"), point(block.words("position"))
    if draft.title == draft.name:
        draft.keep([Part("label", "")])
    if "hr_desc" in block.fields:
        draft.comment = block.text("hr_desc")
    if block.fields.keys() <= _READ:
        return
    keys = [f"hr_state_{code}" for code in range(len(draft.states))]
    if not block.fields.keys().isdisjoint(keys):
        draft.state_comments = list(map(block.text, keys))
    levels, subtype = block.words("state_values"), block.text("subtype")
    if levels and subtype in ("interval", "number", ""):
        numbers = (levels, None) if subtype == "interval" else (None, levels)
        if drafts.set_numbers(draft, *numbers):
            keys += ["subtype", "state_values"]
    draft.keep(block.parts(text, _READ.union(keys)))


def _states(block: BraceBlock) -> tuple[str, ...]:
    """A node's labels. A state without one is labelled by its level, or else by its index."""
    labels, values = block.words("states"), block.words("state_values")
    if all(labels) and labels:
        return tuple(labels)
    subtype = block.text("subtype")
    if subtype == "interval":
        values = [f"{low} - {high}" for low, high in pairwise(values)]
    elif subtype == "boolean":
        values = ["false", "true"]
    if labels and len(values) != len(labels):
        values = list(map(str, range(len(labels))))
    return tuple(label or value for label, value in zip(labels or values, values, strict=True))


def _read_potential(block: BraceBlock, drafts: Drafts, text: str) -> Draft:
    """Read a node's parents, table and experience, and keep the block's other fields."""
    if not (match := _POTENTIAL.fullmatch(block.head)) or block.blocks:
        raise ParseError(f"Expected a node or a potential, not {excerpt(block.head)}.", block.at)
    names, parents = match[1].split(), (match[2] or "").replace(",", " ").split()
    if len(names) != 1:
        raise ParseError("A potential needs exactly one node before its '|'.", block.at)
    draft = drafts.link(names[0], parents, block.where("data"))
    if draft.kind == DECISION:
        if policy := block.parts(text):
            draft.keep([Part(POLICY, parts=tuple(policy))], depends_on_table=True)
        return draft
    if "data" in block.fields:
        draft.fill(drafts.numbers_in(block.fields["data"][0], draft.at))
        if draft.kind == CHANCE:
            _check_counts(draft, drafts)
    elif block.words("model_data"):
        raise ParseError(
            f"{draft.name!r} has expressions but no table. Generate its table in Hugin.", block.at
        )
    else:
        draft.fill_uniform()
    if block.fields.keys() != {"data"}:
        counts = block.fields.get("experience")
        used = counts and drafts.set_experience(draft, counts[0])
        parts = block.parts(text, ["data", "experience"] if used else ["data"])
        if "data" not in block.fields:
            parts.append(Part("data", ""))  # So that no table is written while it stays uniform.
        if parts:
            draft.keep([Part("potential", parts=tuple(parts))], depends_on_table=True)
    return draft


def _check_counts(draft: Draft, drafts: Drafts) -> None:
    """Make rows without counts uniform, and point out rows that look like mistyped ones."""
    rows = draft.table.reshape(-1, draft.shape[-1])
    with np.errstate(all="ignore"):
        if abs(rows.sum(axis=1) - 1).max() <= ROUND_OFF:
            return
    empty = ~rows.any(axis=1)
    draft.undefined = np.flatnonzero(empty).tolist()
    draft.table = np.where(empty[:, None], 1.0, rows).ravel()
    fractions = np.flatnonzero(~empty & ((rows >= 0) & (rows < 1)).all(axis=1))
    if off := fractions[beyond_rounding(rows[fractions])].tolist():
        notify(
            "The numbers in %s do not sum to 1. They are scaled as counts, as in Hugin.",
            describe_rows(drafts.nodes, draft, off),
        )
