"""Reading Netica's DNET-1 format."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY
from jaxshield.formats.common.extras import POLICY
from jaxshield.formats.common.limits import ParseError, check_limit, refuse_kind
from jaxshield.formats.netica.writer import HEADER, NAME, RULES, VISUAL
from jaxshield.formats.reading.drafts import Drafts
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.syntax.blocks import BraceBlock, parse_blocks
from jaxshield.formats.syntax.comments import Comments
from jaxshield.formats.syntax.strings import C_COMMENT, STRING, excerpt, verbatim
from jaxshield.formats.syntax.words import numbers, point, split_list, whole_number
from jaxshield.model.bands import bands_of, given_values
from jaxshield.model.details import Part
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.network import Network

_STRING_OR_COMMENT = re.compile(f"{STRING}|{C_COMMENT}")
_HEAD = re.compile(r"(define\s+)?(\w+)(?:\s+(\w+))?\s*(?:\(([\w\s,]*)\))?")
_ROW = re.compile(r"\(([^()]*+)\)")
_CLASS_FIELDS = 100
"""The most fields in a class. Each node of the class gets a copy of them all."""
_IMPOSSIBLE = "@imposs"
_UNDEFINED = ("*", "@undef", _IMPOSSIBLE)
_NO_COUNT = re.compile(r"\*|@\w+")

_KINDS = {"NATURE": CHANCE, "DECISION": DECISION, "UTILITY": UTILITY}

_READ = {
    *["kind", "discrete", "chance", "numstates", "states", "statetitles", "statecomments"],
    *["levels", "parents", "probs", "numcases", "title", "comment", "evidence", "belief"],
}
"""The fields of a node that are read into the model, and so are no extras.

`belief` is dropped, as Netica computes it anew.
"""


def read(text: str) -> Network | InfluenceDiagram:
    """The model in the text of a DNE file."""
    drafts, nodes, comments = Drafts(RULES.format), {}, Comments(text, _STRING_OR_COMMENT)
    masked = comments.masked
    for name, block in _node_blocks(parse_blocks(masked), drafts, comments):
        kind = block.text("kind").upper() or "NATURE"
        if kind in ("CONSTANT", "ASSUME"):  # Captions, and the parameters of equations.
            drafts.parts.append(block.part(masked)._replace(key=f"node {name}"))
            comments.block(block.end)
            continue
        if kind == "DISCONNECTED":
            raise ParseError(f"{name!r} is a disconnected link. Connect or remove it.", block.at)
        if kind not in _KINDS:
            refuse_kind(name, kind.lower(), block.at)
        delays = block.words("delays") + block.words("persist")
        if delays and any(delay.strip("0.") for delay in delays):
            refuse_kind(name, "dynamic", block.at)
        if kind == "UTILITY":
            draft = drafts.declare(name, (), block.at, UTILITY)
        else:
            draft = _declare(name, block, drafts, _KINDS[kind])
            draft.finding = _finding(draft, block)
        _read_presentation(draft, block, masked)
        nodes[name] = block
        comments.block(block.end, draft, tables=block.spans(text, "probs", "functable", "numcases"))
    for name, block in nodes.items():
        at = block.where("probs" if "probs" in block.fields else "functable")
        draft = drafts.link(name, block.words("parents"), at)
        if draft.kind == CHANCE:
            _read_table(draft, block, drafts)
        elif draft.kind == UTILITY:
            _read_utilities(draft, block)
        elif policy := _fields(block, "probs", "functable"):
            draft.keep(
                [Part(POLICY, parts=(*_fields(block, "chance"), *policy))], depends_on_table=True
            )
    comments.keep(drafts, HEADER)
    return drafts.network()


def _node_blocks(
    file: BraceBlock, drafts: Drafts, comments: Comments
) -> Iterator[tuple[str, BraceBlock]]:
    """The name and block of each node, with the fields that it inherits from classes.

    On the way, this reads the network's name, text and note, and keeps the other blocks as extras.
    """
    nets = [block for block in file.blocks if block.head.startswith("bnet")]
    if len(nets) != 1:
        raise ParseError("Expected exactly one 'bnet' block.", nets[1].at if nets else 0)
    net, classes, text = nets[0], dict[str, BraceBlock](), comments.masked
    if (head := _HEAD.fullmatch(net.head)) and head[3] != NAME:
        drafts.name = head[3] or ""
    drafts.title = net.text("title")
    drafts.comment = net.text("comment") if "comment" in net.fields else None
    drafts.parts += net.parts(text, ("title", "comment"))
    for block in [outer for outer in file.blocks if outer is not net] + net.blocks:
        head = _HEAD.fullmatch(block.head)
        if not head or head[2] not in ("node", "param") or not head[3]:
            if block.fields.keys() & {"kind", "states", "probs", "parents"}:
                raise ParseError(f"Expected a node, not {excerpt(block.head)}.", block.at)
            keys = block.fields if block.head.startswith("user") else ()
            note = {key for key in keys if drafts.add_property(key, block.text(key), block.at)}
            part = block.part(text, note)
            comments.block(block.end)
            if part != VISUAL and (part.parts or not note):
                drafts.parts.append(part)
            continue
        inherited: dict[str, tuple[str, int]] = {}
        for base in (head[4] or "").replace(",", " ").split():
            if base not in classes:
                raise ParseError(f"The class {base!r} is used but never defined.", block.at)
            inherited |= classes[base].fields
        if inherited:
            block.fields = inherited | block.fields
        if head[1]:
            check_limit(len(block.fields), _CLASS_FIELDS, "fields in a class", block.at)
            classes[head[3]] = block
        else:
            yield head[3], block


def _fields(block: BraceBlock, *keys: str) -> list[Part]:
    """Those of some fields that the block has, as extras."""
    return [Part(key, verbatim(block.fields[key][0])) for key in keys if key in block.fields]


def _declare(name: str, block: BraceBlock, drafts: Drafts, kind: str) -> Draft:
    """Add a node with its states. Where they have no names, they are labelled as Netica does."""
    names, levels, titles = (
        block.entries("states"),
        block.words("levels"),
        block.entries("statetitles"),
    )
    continuous = block.text("discrete").upper() == "FALSE"
    if continuous and len(levels) < 2:
        refuse_kind(name, "continuous", block.at)
    if not names:
        numeric = [f"{low} to {high}" for low, high in pairwise(levels)] if continuous else levels
        given = [title for title in titles if title]
        unusable = len(set(given)) < len(given) or len(given) < len(numeric)
        names = (numeric or [""] * len(titles)) if unusable else titles
    if "numstates" in block.fields:
        at = block.where("numstates")
        count = whole_number(block.text("numstates"), at)
        if names and len(names) != count:
            raise ParseError(f"{name!r} declares {count} states but lists {len(names)}.", at)
        drafts.count_states(count, at)
        names = names or [""] * count
    if not all(names):
        names = [label or f"state{number}" for number, label in enumerate(names)]
    draft = drafts.declare(name, tuple(names), block.at, kind)
    draft.state_titles, draft.state_comments = titles, block.entries("statecomments")
    if levels and not drafts.set_numbers(
        draft, *((levels, None) if continuous else (None, levels))
    ):
        draft.keep(_fields(block, "discrete", "levels"))
    return draft


def _read_presentation(draft: Draft, block: BraceBlock, text: str) -> None:
    """Read a node's title, comment and position, and keep its other fields and blocks."""
    fields, parts = block.fields, []
    if not fields.keys() <= _READ:
        parts = block.parts(text, _READ if draft.kind == CHANCE else {*_READ, "functable"})
        draft.depends_on_table = "equation" in fields or "functable" in fields
    if "title" in fields:
        draft.title = block.text("title")
        if draft.title == draft.name:  # A node drops such a title, but the file gets it back.
            parts.append(Part("title", ""))
    if "comment" in fields:
        draft.comment = block.text("comment")
    for inner in block.blocks:
        if draft.position or not (centre := point(inner.words("center"))):
            parts.append(inner.part(text))
            continue
        draft.position = centre
        if len(inner.fields) > 1 or inner.blocks or inner.head != VISUAL.key:
            parts.append(inner.part(text, ("center",)))
    if parts:
        draft.keep(parts)


def _codes(draft: Draft, words: Sequence[str], at: int) -> list[int]:
    """The position of the state that each name, `#position` or real value stands for."""
    bands, values = bands_of(draft.states), given_values(draft.states)
    codes = {str(state): code for code, state in enumerate(draft.states)}
    codes |= {word: whole_number(word[1:], at) for word in set(words) if word[:1] == "#"}
    reals = [word for word in set(words) if word[:1] in set("+-.0123456789")]
    if bands and reals:
        codes.update(zip(reals, bands.codes(numbers(reals, at)).tolist(), strict=True))
    elif values and reals:
        found = [values.index(x) if x in values else -1 for x in numbers(reals, at).tolist()]
        codes.update(zip(reals, found, strict=True))
    for word in dict.fromkeys(words):
        if not 0 <= codes.get(word, -1) < len(draft.states):
            raise ParseError(f"{excerpt(word or '?')} is not a state of {draft.name!r}.", at)
    return [codes[word] for word in words]


def _finding(draft: Draft, block: BraceBlock) -> str | int | None:
    """The state that is entered for a node, by its name or by a real value, if any is."""
    if block.fields.keys().isdisjoint(("likelihood", "evidence", "value")):
        return None
    if "likelihood" in block.fields or len(block.words("evidence")) > 1:
        raise ParseError(
            f"{draft.name!r} has an uncertain finding, which a network cannot hold. Remove it in "
            "Netica, and give it to the query as a Likelihood.",
            block.at,
        )
    for key in ("evidence", "value"):
        if (word := block.text(key)) and word not in _UNDEFINED:
            return draft.states[_codes(draft, [word], block.where(key))[0]]
    return None


def _read_table(draft: Draft, block: BraceBlock, drafts: Drafts) -> None:
    """Read the table and its experience.

    A table with undefined or impossible rows is also kept as text, so that saving restores its
    marks.
    """
    if "probs" in block.fields:
        draft.fill(_probabilities(draft, block, drafts))
        if draft.undefined or draft.impossible:
            draft.keep(_fields(block, "probs"), depends_on_table=True)
    elif "functable" in block.fields:
        outcomes = block.words("functable")
        defined = list(dict.fromkeys(word for word in outcomes if word not in _UNDEFINED))
        codes = dict(zip(defined, _codes(draft, defined, draft.at), strict=True))
        draft.fill_certain(list(map(codes.get, outcomes)))
        _mark_rows(draft, {row: word for row, word in enumerate(outcomes) if word in _UNDEFINED})
    else:
        _without_table(draft, block)
    if "DETERMIN" in block.fields.get("chance", ("",))[0].upper():
        draft.keep(_fields(block, "chance"), depends_on_table=True)
    if "numcases" in block.fields:
        counts = _NO_COUNT.sub("0", block.fields["numcases"][0])
        if not drafts.set_experience(draft, counts):
            draft.keep(_fields(block, "numcases"), depends_on_table=True)


def _without_table(draft: Draft, block: BraceBlock) -> None:
    """Make up the table of a node that has none, unless an equation should have given it."""
    if block.text("equation") and (len(draft.states) > 1 or draft.kind == UTILITY):
        raise ParseError(
            f"{draft.name!r} has an equation but no table. Use 'Equation to Table' in Netica.",
            block.at,
        )
    draft.fill_uniform()
    draft.keep([Part("probs", "")], depends_on_table=True)


def _read_utilities(draft: Draft, block: BraceBlock) -> None:
    """Read a utility's table: real numbers, or for a discrete node, states that have levels."""
    if "probs" in block.fields:
        raise ParseError(
            f"The utility {draft.name!r} has probabilities. In Netica, make it a nature node, and "
            "add a utility that has it as its parent.",
            draft.at,
        )
    if "functable" not in block.fields:
        return _without_table(draft, block)
    words, levels = block.words("functable"), block.words("levels")
    values: dict[str, str] = dict.fromkeys(_UNDEFINED, "0")
    if block.text("discrete").upper() != "FALSE":
        values |= dict(zip(block.entries("states"), levels, strict=False))
        values |= {f"#{code}": level for code, level in enumerate(levels)}
    draft.fill(numbers([values.get(word, word) for word in words], draft.at))
    draft.undefined = [row for row, word in enumerate(words) if word in _UNDEFINED]
    if block.text("discrete").upper() == "FALSE":
        draft.keep(_fields(block, "levels"))
        if draft.undefined:
            draft.keep(_fields(block, "functable"), depends_on_table=True)


def _mark_rows(draft: Draft, marks: dict[int, str]) -> None:
    """Record the rows that hold a mark in place of probabilities."""
    draft.impossible = [row for row, mark in marks.items() if mark == _IMPOSSIBLE]
    draft.undefined = [row for row, mark in marks.items() if mark != _IMPOSSIBLE]


def _probabilities(draft: Draft, block: BraceBlock, drafts: Drafts) -> np.ndarray:
    """The table, in which a row may be undefined, name one state, or leave out its last number."""
    text, width = block.fields["probs"][0], draft.shape[-1]
    count = math.prod(draft.shape[:-1])
    if "*" not in text and "@" not in text and "#" not in text:
        values = drafts.numbers_in(text, draft.at)
        if len(values) >= count * width:
            return values
    words, rows = split_list(text), list(map(split_list, _ROW.findall(text)))
    if words and (rows == [words] or len(words) == count * width) and not len(words) % count:
        step = len(words) // count
        rows = [words[start : start + step] for start in range(0, len(words), step)]
    if len(rows) != count or sum(map(len, rows)) != len(words):
        raise ParseError(f"The table of {draft.name!r} needs {count} rows of {width}.", draft.at)
    table, marks = np.zeros((count, width)), {}
    for number, (row, entries) in enumerate(zip(table, rows, strict=True)):
        if entries and all(word in _UNDEFINED for word in entries):
            row[:] = 1 / width
            marks[number] = _IMPOSSIBLE if _IMPOSSIBLE in entries else entries[0]
        elif len(entries) == 1 and entries[0][0] == "#":
            row[_codes(draft, entries, draft.at)] = 1
        elif len(entries) == width:
            row[:] = numbers(entries, draft.at)
        elif len(entries) == width - 1:
            row[:-1] = numbers(entries, draft.at)
            row[-1] = max(1 - sum(row.tolist()), 0)
        else:
            message = f"A row of {draft.name!r} has {len(entries)} numbers, not {width}."
            raise ParseError(message, draft.at)
    _mark_rows(draft, marks)
    return table.ravel()
