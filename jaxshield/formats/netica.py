"""Netica's DNET-1 format."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from jaxshield.formats.blocks import Block, parse_blocks, quoted
from jaxshield.formats.drafts import Draft, Drafts, numbers, point, split_list, whole_number
from jaxshield.formats.export import Export, Rules, printable
from jaxshield.formats.masking import C_COMMENT, QUOTE, STRING, excerpt, mask
from jaxshield.formats.problems import Problem, check_limit, refuse_kind
from jaxshield.model.network import Network

_IDENTIFIER = re.compile(r"[A-Za-z]\w{0,29}", re.ASCII).fullmatch
RULES = Rules(_IDENTIFIER, _IDENTIFIER, findings=True, parents_first=True)

_STRING_OR_COMMENT = re.compile(f"{STRING}|{C_COMMENT}")
_HEAD = re.compile(r"(define\s+)?(\w+)(?:\s+(\w+))?\s*(?:\(([\w\s,]*)\))?")
_ROW = re.compile(r"\(([^()]*+)\)")
_GAP = re.compile(r"(?<=[(,])\s*+(?=,)")
_CLASS_FIELDS = 100
_IMPOSSIBLE = "@imposs"
_UNDEFINED = ("*", "@undef", _IMPOSSIBLE)


def read(text: str) -> Network:
    """The network in the text of a DNE file."""
    drafts, nodes = Drafts(), {}
    for name, block in _node_blocks(parse_blocks(mask(text, _STRING_OR_COMMENT)), drafts):
        kind = block.text("kind").upper() or "NATURE"
        if kind in ("CONSTANT", "ASSUME"):  # Captions, and the parameters of equations.
            continue
        if kind == "DISCONNECTED":
            raise Problem(f"{name!r} is a disconnected link. Connect or remove it.", block.at)
        if kind != "NATURE":
            refuse_kind(name, kind.lower(), block.at)
        if any(delay.strip("0.") for delay in block.words("delays") + block.words("persist")):
            refuse_kind(name, "dynamic", block.at)
        draft = drafts.declare(name, _states(name, block, drafts), block.at)
        draft.title = block.text("title")
        for visual in block.blocks:
            draft.position = draft.position or point(visual.words("center"))
        draft.finding = _finding(draft, block)
        nodes[name] = block
    for name, block in nodes.items():
        at = block.where("probs" if "probs" in block.fields else "functable")
        _read_table(drafts.link(name, block.words("parents"), at), block, drafts)
    return drafts.network()


def _node_blocks(file: Block, drafts: Drafts) -> Iterator[tuple[str, Block]]:
    """The nodes of the file's one network, each with the fields that it inherits."""
    nets = [block for block in file.blocks if block.head.startswith("bnet")]
    if len(nets) != 1:
        raise Problem("Expected exactly one 'bnet' block.", nets[1].at if nets else 0)
    classes: dict[str, Block] = {}
    for block in [outer for outer in file.blocks if outer is not nets[0]] + nets[0].blocks:
        for key in block.fields if block.head.startswith("user") else ():
            drafts.add_property(key, block.text(key), block.at)
        head = _HEAD.fullmatch(block.head)
        if not head or head[2] not in ("node", "param") or not head[3]:
            if block.fields.keys() & {"kind", "states", "probs", "parents"}:
                raise Problem(f"Expected a node, not {excerpt(block.head)}.", block.at)
            continue
        inherited: dict[str, tuple[str, int]] = {}
        for base in (head[4] or "").replace(",", " ").split():
            if base not in classes:
                raise Problem(f"The class {base!r} is used but never defined.", block.at)
            inherited |= classes[base].fields
        block.fields = inherited | block.fields
        if head[1]:
            check_limit(len(block.fields), _CLASS_FIELDS, "fields in a class", block.at)
            classes[head[3]] = block
        else:
            yield head[3], block


def _is_discrete(block: Block) -> bool:
    return block.text("discrete").upper() != "FALSE"


def _states(name: str, block: Block, drafts: Drafts) -> tuple[str, ...]:
    """A node's state names. Where it has none, it is labelled as Netica shows it."""
    names = _entries(block, "states")
    if not names or not _is_discrete(block):
        levels, titles = block.words("levels"), _entries(block, "statetitles")
        if not _is_discrete(block):
            levels = [f"{low} to {high}" for low, high in pairwise(levels)]
            if not levels:
                refuse_kind(name, "continuous", block.at)
        given = [title for title in titles if title]
        if len(set(given)) < len(given) or len(given) < len(levels):
            titles = levels or [""] * len(titles)
        names = names or titles
    if "numstates" in block.fields:
        at = block.where("numstates")
        count = whole_number(block.text("numstates"), at)
        if names and len(names) != count:
            raise Problem(f"{name!r} declares {count} states but lists {len(names)}.", at)
        drafts.count_states(count, at)
        names = names or [""] * count
    return tuple(label or f"state{number}" for number, label in enumerate(names))


def _entries(block: Block, key: str) -> list[str]:
    """The items of a list in which one may be left out, as in `(, b, c)`."""
    if key in block.fields:
        text, at = block.fields[key]
        block.fields[key] = _GAP.sub(QUOTE * 2, text), at
    return block.words(key)


def _state(draft: Draft, block: Block, word: str, at: int) -> int:
    """The position of the state that a name, a `#position` or a real value stands for."""
    if word[0] == "#":
        code = whole_number(word[1:], at)
    elif word[0] not in "+-.0123456789" or not block.words("levels"):
        code = draft.states.index(word) if word in draft.states else -1
    else:
        levels, value = numbers(block.words("levels"), at).tolist(), numbers([word], at).item()
        if _is_discrete(block):
            code = levels.index(value) if value in levels else -1
        else:
            # An interval holds its lower bound, and the highest holds both. Levels may descend,
            # and two equal ones make a state of that value alone.
            rising = sorted(levels)
            code = bisect_right(rising, value) - 1
            code -= value == rising[-1] or (code > 0 and rising[code - 1] == value)
            code = code if levels == rising else len(levels) - 2 - code
    if not 0 <= code < len(draft.states):
        raise Problem(f"{excerpt(word)} is not a state of {draft.name!r}.", at)
    return code


def _finding(draft: Draft, block: Block) -> str | int | None:
    if "likelihood" in block.fields or len(block.words("evidence")) > 1:
        raise Problem(
            f"{draft.name!r} has an uncertain finding, which a network cannot hold. Remove it in "
            "Netica, and give it to the query as a Likelihood.",
            block.at,
        )
    for key in ("evidence", "value"):
        if (word := block.text(key)) and word not in _UNDEFINED:
            return draft.states[_state(draft, block, word, block.where(key))]
    return None


def _read_table(draft: Draft, block: Block, drafts: Drafts) -> None:
    if "probs" in block.fields:
        draft.fill(_probabilities(draft, block, drafts))
    elif "functable" in block.fields:
        outcomes = block.words("functable")
        codes: dict[Any, int | None] = dict.fromkeys(_UNDEFINED)
        codes |= {
            state: code for code, state in enumerate(draft.states) if str(state)[:1].isalpha()
        }
        for word in outcomes:
            if word not in codes:
                codes[word] = _state(draft, block, word or "?", draft.at)
        draft.fill_certain([codes[word] for word in outcomes])
        _mark_rows(draft, {row: word for row, word in enumerate(outcomes) if word in _UNDEFINED})
    elif block.text("equation") and len(draft.states) > 1:
        raise Problem(
            f"{draft.name!r} has an equation but no table. Use 'Equation to Table' in Netica.",
            block.at,
        )
    else:
        draft.fill_uniform()


def _mark_rows(draft: Draft, marks: dict[int, str]) -> None:
    """Record the rows that hold a mark in place of probabilities."""
    draft.impossible = [row for row, mark in marks.items() if mark == _IMPOSSIBLE]
    draft.undefined = [row for row, mark in marks.items() if mark != _IMPOSSIBLE]


def _probabilities(draft: Draft, block: Block, drafts: Drafts) -> np.ndarray:
    """The table, in which a row may be undefined, name one state, or leave out its last number."""
    text, width = block.fields["probs"][0], draft.shape[-1]
    count = math.prod(draft.shape[:-1])
    if not any(mark in text for mark in "*@#"):
        values = drafts.numbers_in(text, draft.at)
        if len(values) >= count * width:
            return values
    words, rows = split_list(text), list(map(split_list, _ROW.findall(text)))
    if words and (rows == [words] or len(words) == count * width) and not len(words) % count:
        step = len(words) // count
        rows = [words[start : start + step] for start in range(0, len(words), step)]
    if len(rows) != count or sum(map(len, rows)) != len(words):
        raise Problem(f"The table of {draft.name!r} needs {count} rows of {width}.", draft.at)
    table, marks = np.zeros((count, width)), {}
    for number, (row, entries) in enumerate(zip(table, rows, strict=True)):
        if entries and all(word in _UNDEFINED for word in entries):
            row[:] = 1 / width
            marks[number] = _IMPOSSIBLE if _IMPOSSIBLE in entries else entries[0]
        elif len(entries) == 1 and entries[0][0] == "#":
            row[_state(draft, block, entries[0], draft.at)] = 1
        elif len(entries) == width:
            row[:] = numbers(entries, draft.at)
        elif len(entries) == width - 1:
            row[:-1] = numbers(entries, draft.at)
            row[-1] = max(1 - sum(row.tolist()), 0)
        else:
            message = f"A row of {draft.name!r} has {len(entries)} numbers, not {width}."
            raise Problem(message, draft.at)
    _mark_rows(draft, marks)
    return table.ravel()


def write(export: Export) -> Iterator[str]:
    """The lines of a DNE file."""
    yield "// ~->[DNET-1]->~\n\nbnet Network {"
    if export.note:
        yield "user U1 {"
        yield from (f'\t{key} = "{value}";' for key, value in export.note.items())
        yield "\t};"
    if any(node.position for node in export.nodes.values()):
        yield "visual V1 {\n\tdefdispform = BELIEFBARS;\n\t};"
    for node in export.nodes.values():
        yield f"\nnode {node.name} {{\n\tkind = NATURE;\n\tdiscrete = TRUE;\n\tchance = CHANCE;"
        yield f"\tstates = ({', '.join(node.states)});"
        if node.states != node.labels:
            yield f"\tstatetitles = ({', '.join(quoted(printable(x)) for x in node.labels)});"
        yield f"\tparents = ({', '.join(node.parents)});"
        yield "\tprobs =\n\t\t{};".format(node.nested_rows(", ", ",\n\t\t"))
        if node.title:
            yield f"\ttitle = {quoted(node.title)};"
        if node.finding is not None:
            yield f"\tevidence = {node.finding};"
        if node.position:
            yield "\tvisual V1 {{\n\t\tcenter = ({}, {});\n\t\t}};".format(*node.position)
        yield "\t};"
    yield "};"
