"""BIF 0.15, the Bayesian Interchange Format.

The reader works a block at a time with string methods, as the time to read a file is a large part
of the time to a first answer.
"""

import math
import re
from collections.abc import Iterator
from itertools import product

import numpy as np

from jaxshield.errors import listing
from jaxshield.formats.bif_properties import kept_properties, position_property, warn_of_observed
from jaxshield.formats.common.limits import ParseError, refuse_kind
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.syntax.comments import Comments
from jaxshield.formats.syntax.strings import C_COMMENT, excerpt, unmask, verbatim
from jaxshield.formats.syntax.words import numbers
from jaxshield.formats.writing.exported import ExportedModel
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.model.details import REMARK, TABLE_REMARK, Part
from jaxshield.model.network import Network

_NAME = "unknown"
"""The name of a network that has none."""
_WORD = r"(?!(network|variable|probability|property|type|discrete|default|table)$)\w+"
RULES = FormatRules(
    is_name=re.compile(rf"(?!\d){_WORD}", re.ASCII).fullmatch,
    # Other readers take 01 and 1e5 for numbers, and spell them otherwise.
    is_state=re.compile(rf"(?!0\d+$|\d{{10,}}$|\d+[eE]){_WORD}", re.ASCII).fullmatch,
    is_title=lambda title: False,
    format="bif",
    fields={"name"},
    placeholder_name=_NAME,
)

_STRING_OR_COMMENT = re.compile(rf'"[^"\n]*"|{C_COMMENT}')
_HEAD = re.compile(r"\s*+(?:(variable|network)\b([^;]*)|probability\s*+\(([^()]*+)\)\s*)")
_TYPE = re.compile(r"type\s++discrete\s*+\[\s*+(\d{1,9})\s*+\]\s*+\{([^{}]*+)\}")
_PROPERTY = re.compile(r"(?<![^;\s])property\s[^;]*+;?")


def read(text: str) -> Network:
    """The network in the text of a BIF file."""
    drafts, families = Drafts(RULES.format), []
    comments = Comments(text, _STRING_OR_COMMENT)
    text = comments.masked
    last_property = text.rfind("property")  # Large files have none.
    known_states: dict[str, tuple[str, ...]] = {}
    for (keyword, name, family), body, at in _blocks(text):
        if keyword == "variable":
            name = unmask(name.strip())
            if (states := known_states.get(body)) is None:
                states = known_states[body] = _states(name, body, at)
            draft = drafts.declare(name, states, at)
            comments.block(at + len(body) + 1, draft)
            for statement in _properties(body) if at <= last_property else ():
                if position := position_property(unmask(statement)):
                    draft.position = position
                else:
                    warn_of_observed(name, unmask(statement))
                    draft.keep([Part("property", verbatim(statement))])
        elif keyword is None:
            families.append((family, body, at))
        elif _TYPE.search(body):
            raise ParseError("Close the network block with '}' before the first variable.", at)
        else:
            comments.block(at + len(body) + 1)
            drafts.name = "" if name.strip() == _NAME else unmask(name.strip())
            for statement in _properties(body):
                key, _, value = statement.partition("=")
                if not drafts.add_property(key, unmask(value.strip()), at):
                    drafts.parts.append(Part("property", verbatim(statement)))
    # Unrolled and pedigree models repeat a few tables many times.
    known_tables: dict[tuple, np.ndarray] = {}
    for family, body, at in families:
        name, *parents = _family(family, drafts)
        draft = drafts.link(name, parents, at)
        comments.block(at + len(body) + 1, draft, TABLE_REMARK)
        above = [drafts.nodes[parent].states for parent in parents]
        if (table := known_tables.get(key := (body, draft.shape, *above))) is None:
            draft.fill(_table(draft, above, body))
            known_tables[key] = draft.table
        else:
            draft.table = table
        if at <= last_property and (statements := _properties(body)):
            draft.keep([Part("probability", verbatim(statement)) for statement in statements])
    comments.keep(drafts)
    return drafts.network()


def _properties(body: str) -> list[str]:
    """The text of each property in a block."""
    return [found[len("property") :].strip("; \t\n") for found in _PROPERTY.findall(body)]


def _blocks(text: str) -> Iterator[tuple[tuple, str, int]]:
    """The parts of each block's head, its body, and where the body starts."""
    start = 0
    while (opening := text.find("{", start)) >= 0:
        if not (head := _HEAD.fullmatch(text, start, opening)):
            break
        inner = close = opening
        while (close := text.find("}", close + 1)) >= 0:
            if (inner := text.find("{", inner + 1, close)) < 0:
                break
        else:
            raise ParseError("This block is never closed with '}'. Is the file complete?", opening)
        yield head.groups(), text[opening + 1 : close], opening + 1
        start = close + 1 + text.startswith(";", close + 1)
    if rest := text[start:].lstrip():
        raise ParseError(
            f"Expected a network, variable or probability block, not {excerpt(rest)}.",
            len(text) - len(rest),
        )


def _words(text: str, count: int) -> tuple[str, ...]:
    """A list of `count` labels. If splitting at spaces gives too many, commas alone part them."""
    words = text.replace(",", " ").split()
    if len(words) != count:
        words = [word.strip() for word in text.split(",")]
    return tuple(words if text.isascii() else map(unmask, words))


def _states(name: str, body: str, at: int) -> tuple[str, ...]:
    if not (match := _TYPE.search(body)):
        if re.search(r"type\s+continuous", body):
            refuse_kind(name, "continuous", at)
        raise ParseError(f"{name!r} needs a line such as 'type discrete [2] {{yes, no}};'.", at)
    states = _words(match[2], count := int(match[1]))
    if len(states) != count or not match[2].strip():
        raise ParseError(f"{name!r} declares {count} states but lists {listing(states)}.", at)
    return states


def _family(text: str, drafts: Drafts) -> list[str]:
    """The node and then its parents, from `child | a, b`. Names may hold unquoted spaces."""
    text = text.replace("|", ",")
    names = text.replace(",", " ").split()
    if not text.isascii():
        names = list(map(unmask, names))
    if names and all(map(drafts.nodes.__contains__, names)):
        return names
    spaced = [unmask(name.strip()) for name in text.split(",")]
    return spaced if spaced[0] in drafts.nodes or not names else names


def _table(draft: Draft, above: list[tuple], body: str) -> np.ndarray:
    """The flat table of a probability block. `above` has the states of each parent.

    A block with one line for each row, in any order, is read in a few calls. Any other, and any
    with a fault, goes to `_any_table`.
    """
    parts = body.replace(")", "(").split("(")
    count, width = len(parts) // 2, draft.shape[-1]
    if above and count == math.prod(draft.shape[:-1]) and not parts[0].strip():
        rows = dict(zip(parts[1::2], parts[2::2], strict=False))
        try:
            ordered = "".join(map(rows.__getitem__, map(", ".join, product(*above))))
            *lines, rest = ordered.replace(",", " ").replace("\n", " ").split(";")
            if len(lines) == count and lines[0].strip() and not rest.strip():
                table = np.loadtxt(lines, comments=None, ndmin=2)
                if table.shape == (count, width):
                    return table.ravel()
        except (KeyError, ValueError):
            pass  # The other path finds the line.
    return _any_table(draft, above, body)


def _any_table(draft: Draft, above: list[tuple], body: str) -> np.ndarray:
    """The numbers of a probability block with any mix of `table`, `default` and rows."""
    if "property" in body:
        body = _PROPERTY.sub(lambda match: " " * len(match[0]), body)
    width, end = draft.shape[-1], draft.at
    codes = [{state: code for code, state in enumerate(states)} for states in above]
    whole = default = None
    rows: dict[int, np.ndarray] = {}
    for statement in body.split(";"):
        end += len(statement) + 1
        if not (statement := statement.lstrip()):
            continue
        at, row = end - len(statement) - 1, None
        if statement[0] == "(":
            labels, _, rest = statement[1:].rpartition(")")
            row, keyword = _row_number(draft, codes, labels, at), "row"
            words = rest.replace(",", " ").split()
        else:
            keyword, *words = statement.replace(",", " ").split() or [","]
            if keyword not in ("table", "default"):
                raise ParseError(f"Expected table, default or a row, not {excerpt(keyword)}.", at)
        values = numbers(words, at)
        if keyword == "table" and whole is None:
            draft.fill(values)
            whole = values.reshape(width, -1).T.ravel() if above else values
        elif keyword == "table" or row in rows or (row is None and default is not None):
            raise ParseError(f"{draft.name!r} is given this {keyword} twice. Keep one.", at)
        elif len(values) != width:
            raise ParseError(f"A row of {draft.name!r} has {len(values)} numbers, not {width}.", at)
        elif row is None:
            default = values
        else:
            rows[row] = values
    count = math.prod(draft.shape[:-1])
    if whole is None:
        if default is None and len(rows) < count:
            missing = next(labels for row, labels in enumerate(product(*above)) if row not in rows)
            raise ParseError(f"{draft.name!r} has no row ({listing(missing)}). Add it.", draft.at)
        whole = np.empty(count * width) if default is None else np.tile(default, count)
    if rows:
        whole.reshape(count, width)[list(rows)] = list(rows.values())
    return whole


def _row_number(draft: Draft, codes: list[dict[str, int]], text: str, at: int) -> int:
    """The index of the row that `text` labels with a state of each parent."""
    labels, row = _words(text, len(codes)), 0
    if len(labels) != len(codes):
        raise ParseError(f"A row of {draft.name!r} needs a state for each of its parents.", at)
    for parent, known, label in zip(draft.parents, codes, labels, strict=True):
        if label not in known:
            raise ParseError(
                f"{excerpt(label)} is not a state of {parent!r}: {listing(known)}.", at
            )
        row = row * len(known) + known[label]
    return row


def write(export: ExportedModel) -> Iterator[str]:
    """The lines of a BIF file."""
    name = export.details.name or _NAME
    yield from (part.text or "" for part in export.parts if part.key == REMARK)
    yield f"network {name} {{" if RULES.is_name(name) else f'network "{name}" {{'
    yield from (f"  property {part.text};" for part in export.parts if part.key != REMARK)
    yield from (f'  property {key} = "{value}";' for key, value in export.note.items())
    yield "}"
    for node in export.nodes.values():
        yield from (part.text or "" for part in node.extras.comments())
        yield f"variable {node.name} {{"
        yield f"  type discrete [ {len(node.states)} ] {{ {', '.join(node.states)} }};"
        if node.position:
            yield f"  property {node.position_property};"
        yield from (f"  property {text};" for text in kept_properties(node, "property", export))
        yield "}"
    for node in export.nodes.values():
        yield from (part.text or "" for part in node.extras.comments(TABLE_REMARK))
        if node.parents:
            yield f"probability ( {node.name} | {', '.join(node.parents)} ) {{"
            given = product(*[export.nodes[parent].states for parent in node.parents])
            for labels, row in zip(given, node.rows(", "), strict=True):
                yield f"  ({', '.join(labels)}) {row};"
        else:
            yield f"probability ( {node.name} ) {{"
            yield f"  table {next(node.rows(', '))};"
        yield from (f"  property {text};" for text in kept_properties(node, "probability", export))
        yield "}"
