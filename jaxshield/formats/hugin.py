"""Hugin's NET language, which SamIam, GeNIe, UnBBayes and bnlearn write too."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from jaxshield.formats.blocks import Block, parse_blocks
from jaxshield.formats.drafts import ROUND_OFF, Draft, Drafts, point
from jaxshield.formats.export import Export, Rules
from jaxshield.formats.masking import STRING, excerpt, mask, unmask
from jaxshield.formats.problems import Problem, refuse_kind
from jaxshield.model.arrays import beyond_rounding
from jaxshield.model.network import Network
from jaxshield.text import tell

_KEYWORDS = (
    "net|class|node|potential|discrete|continuous|decision|utility|function|instance|temporal"
    "|data|states|label|position|normal"
)
RULES = Rules(
    is_name=re.compile(rf"(?!({_KEYWORDS})$)[A-Za-z_]\w*", re.ASCII).fullmatch,
    # Older versions of Hugin, and most other readers, know no escapes in strings.
    is_state=lambda text: text and text.isprintable() and not {'"', "\\"} & set(text),
    is_title=lambda text: not {'"', "\\"} & set(text),
)

_STRING_OR_COMMENT = re.compile(rf"{STRING}|%[^\n]*")
_POTENTIAL = re.compile(r"potential\s*\(([^|()]*)(?:\|([^|()]*))?\)")
_REFUSED = {
    "continuous": "continuous",
    "decision": "decision",
    "utility": "utility",
    "function": "function",
    "temporal": "dynamic",
    "instance": "class instance",
}


def read(text: str) -> Network:
    """The network in the text of a NET file."""
    blocks = parse_blocks(mask(text, _STRING_OR_COMMENT)).blocks
    drafts, potentials = Drafts(), []
    if len(blocks) == 1 and blocks[0].head.split()[:1] == ["class"]:
        blocks = [Block("net", 0, blocks[0].fields), *blocks[0].blocks]
    for block in blocks:
        match unmask(block.head).replace(":", " ").split():
            case ["node", name] | ["discrete", "node", name] if not block.blocks:
                draft = drafts.declare(name, _states(block), block.at)
                draft.title, draft.position = block.text("label"), point(block.words("position"))
            case ["net"] | ["net", _] if not block.blocks:
                for key in block.fields:
                    drafts.add_property(key, block.text(key), block.at)
            case [kind, "node", name] | ["discrete", kind, name] | [kind, name, *_] if (
                kind in _REFUSED
            ):
                refuse_kind(name, _REFUSED[kind], block.at)
            case ["class", *_]:
                raise Problem("The file holds several classes. Save one flat network.", block.at)
            case _:
                potentials.append(block)
    for block in potentials:
        _read_potential(block, drafts)
    return drafts.network(counts=True)


def _states(block: Block) -> tuple[str, ...]:
    """A node's labels. Where it has none, its values stand in, or else the positions."""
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


def _read_potential(block: Block, drafts: Drafts) -> None:
    if not (match := _POTENTIAL.fullmatch(block.head)) or block.blocks:
        raise Problem(f"Expected a node or a potential, not {excerpt(block.head)}.", block.at)
    names, parents = match[1].split(), (match[2] or "").replace(",", " ").split()
    if len(names) != 1:
        raise Problem("A potential needs exactly one node before its '|'.", block.at)
    draft = drafts.link(names[0], parents, block.where("data"))
    if "data" in block.fields:
        draft.fill(drafts.numbers_in(block.fields["data"][0], draft.at))
        _check_counts(draft, drafts)
    elif block.words("model_data"):
        raise Problem(
            f"{draft.name!r} has expressions but no table. Generate its table in Hugin.", block.at
        )
    else:
        draft.fill_uniform()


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
        tell(
            "The numbers in %s do not sum to 1. They are scaled as counts, as in Hugin.",
            drafts.describe_rows(draft, off),
        )


def write(export: Export) -> Iterator[str]:
    """The lines of a NET file."""
    yield "net\n{\n    node_size = (80 40);"
    yield from (f'    {key} = "{value}";' for key, value in export.note.items())
    yield "}"
    for node in export.nodes.values():
        yield f'\nnode {node.name}\n{{\n    label = "{node.title or ""}";'
        if node.position:
            yield "    position = ({} {});".format(*node.position)
        yield "    states = ({});\n}}".format(" ".join(f'"{state}"' for state in node.states))
    for node in export.nodes.values():
        given = f" | {' '.join(node.parents)}" if node.parents else ""
        data = node.nested_rows(" ", "\n\t")
        yield f"\npotential ({node.name}{given})\n{{\n    data = {data};\n}}"
