"""The model while its file is being read, and how it becomes a checked network."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.formats.common.diagrams import (
    CHANCE,
    DECISION,
    UTILITY,
    UTILITY_STATES,
    as_diagram,
    table_bytes,
)
from jaxshield.formats.common.extras import checksum
from jaxshield.formats.common.levels import with_numbers
from jaxshield.formats.common.limits import (
    MAX_AXES,
    MAX_ENTRIES,
    MAX_STATES,
    ParseError,
    check_limit,
)
from jaxshield.formats.common.note import apply_note, is_note_key
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.formats.reading.tables import (
    check_impossible_rows,
    finish_tables,
    warn_of_undefined_rows,
)
from jaxshield.formats.syntax.strings import excerpt
from jaxshield.formats.syntax.words import numbers, split_list
from jaxshield.model.details import Details, Part, Source
from jaxshield.model.experience import Experience
from jaxshield.model.labels import Label, check_distinct
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.sharing import seal
from jaxshield.text import notify


class Drafts:
    """The nodes of a file, in its order, and what it says of the network as a whole.

    A reader calls `declare` for every node, then `link` and `Draft.fill` for each, and last
    `network`.

    Attributes:
        format: the name under which the extras are kept, as in `FormatRules.format`.
        records_format: whether the network records that name even if it has no text or extras.
        parts: the network's extras. `name`, `title` and `comment` are its own too.
    """

    def __init__(self, format: str = "") -> None:
        self.format = format
        self.records_format = False
        self.nodes: dict[str, Draft] = {}
        self.name = self.title = ""
        self.comment: str | None = None
        self.parts: list[Part] = []
        self._experience: dict[tuple, Experience] = {}
        self._numeric: dict[tuple, tuple[Label, ...]] = {}
        self._note: dict[str, str] = {}
        self._note_at = 0
        self._numbers: dict[str, np.ndarray] = {}
        self._states = self._entries = 0

    def add_property(self, key: str, value: str, at: int) -> bool:
        """Take a property of the network if it is a piece of the note. Returns whether it is."""
        if in_note := is_note_key(key := key.strip()):
            self._note[key], self._note_at = value.strip(), at
        return in_note

    def set_numbers(self, draft: Draft, edges: Any = None, values: Any = None) -> bool:
        """Give a node bands or values. If they do not fit, give a notice and return False."""
        key = draft.states, edges and tuple(edges), values and tuple(values)
        try:
            if key not in self._numeric:
                self._numeric[key] = with_numbers(*key)
        except ValueError:
            notify(
                "The levels of %r, %s, do not fit its %d states, which are read as labels alone.",
                draft.name,
                listing(edges or values),
                len(draft.states),
            )
            return False
        draft.states = self._numeric[key]
        return True

    def set_experience(self, draft: Draft, text: str) -> bool:
        """Give a node the counts in `text`: one for all rows, or one for each.

        If they do not fit, give a notice and return False.
        """
        shape = draft.shape[:-1]
        if known := self._experience.get((text, shape)):
            draft.experience = known
            return True
        try:
            counts = self.numbers_in(text, draft.at)
            counts = np.full(shape, counts[0]) if len(counts) == 1 else counts.reshape(shape).copy()
        except (ParseError, ValueError):
            counts = np.array(np.nan)
        if not 0 <= counts.min() <= counts.max() < np.inf:
            notify("The experience of %r is not used: it needs a count for each row.", draft.name)
            return False
        draft.experience = Experience._trusted(counts=seal(counts), states=None, labelled=False)
        self._experience[text, shape] = draft.experience
        return True

    def numbers_in(self, text: str, at: int) -> np.ndarray:
        """The numbers in a list. Cached, as unrolled and pedigree models repeat a few tables."""
        if (values := self._numbers.get(text)) is None:
            values = self._numbers[text] = numbers(split_list(text), at)
        return values

    def count_states(self, count: int, at: int) -> None:
        """Count states against the limit, before memory is spent on them."""
        self._states += count
        check_limit(self._states, MAX_STATES, "states", at)

    def count_entries(self, shape: Sequence[int], at: int) -> None:
        """Count a table against the limits, before memory is spent on it."""
        self._entries += math.prod(shape[:MAX_AXES])
        if len(shape) > MAX_AXES or self._entries > MAX_ENTRIES:
            check_limit(len(shape), MAX_AXES, "variables in a table", at)
            check_limit(self._entries, MAX_ENTRIES, "numbers in its tables", at)

    def declare(self, name: str, states: tuple[Label, ...], at: int, kind: str = CHANCE) -> Draft:
        """Add a node. Any states of a utility are ignored."""
        states = UTILITY_STATES if kind == UTILITY else states
        if name in self.nodes:
            raise ParseError(f"{name!r} is declared twice. Rename or remove one.", at)
        if not name or not states:
            raise ParseError(f"The node {name!r} needs a name and at least one state.", at)
        if len(set(states)) < len(states):
            try:
                check_distinct(states, f"The states of {name!r}")
            except ModelError as error:
                raise ParseError(str(error), at) from None
        draft = self.nodes[name] = Draft(name, states, at, kind)
        return draft

    def link(self, name: str, parents: Sequence[str], at: int, *, noisy: bool = False) -> Draft:
        """Give a node its parents, and so the shape of its table."""
        try:
            draft = self.nodes[name]
            shape = (*[len(self.nodes[parent].states) for parent in parents], len(draft.states))
        except KeyError as error:
            raise ParseError(f"{excerpt(error.args[0])} is used but never declared.", at) from None
        if draft.shape:
            raise ParseError(f"{name!r} has two tables. Remove one.", at)
        if len(set(parents)) < len(parents):
            raise ParseError(f"{name!r} lists a parent twice: {listing(parents)}.", at)
        if draft.kind != DECISION:
            self.count_entries((sum(shape), shape[-1]) if noisy else shape, at)
        draft.parents, draft.shape, draft.at = tuple(parents), shape, at
        return draft

    def network(self, *, counts: bool = False) -> Any:
        """The finished `Network`, or `InfluenceDiagram` if it has decisions or utilities.

        With `counts`, rows may have any positive sum.
        """
        drafts = list(self.nodes.values())
        if not drafts:
            raise ParseError("The file declares no nodes. Does its suffix name its format?")
        for draft in drafts:
            if draft.table is None and draft.kind != DECISION:
                raise ParseError(f"{draft.name!r} has no table. Is the file complete?", draft.at)
        plain = [d for d in drafts if d.kind == CHANCE and isinstance(d.table, np.ndarray)]
        finish_tables(self.nodes, plain, counts)
        roles = {
            draft.name: None if draft.kind == DECISION else draft.table.reshape(draft.shape[:-1])
            for draft in drafts
            if draft.kind != CHANCE
        }
        nodes = [
            Node._trusted(
                name=draft.name,
                states=draft.states,
                parents=draft.parents,
                table=draft.table if draft.kind == CHANCE else None,
                title=draft.title if draft.title and draft.title != draft.name else None,
                position=draft.position,
                _checked=True,
            )
            for draft in drafts
        ]
        # Extras may name any node, so if there are any, each node must record the name that it had.
        named = bool(self.parts) or any(draft.parts for draft in drafts)
        for node, draft in zip(nodes, drafts, strict=True):
            if named or draft.comment is not None or draft.state_titles or draft.state_comments:
                node.__dict__["details"] = self._node_details(draft)
            if draft.experience:
                node.__dict__["_experience"] = draft.experience
        findings = {draft.name: draft.finding for draft in drafts if draft.finding is not None}
        try:
            net = Network(nodes, findings=findings, unconfirmed=findings, details=self._details())
            model = as_diagram(net, roles) if roles else net
        except ModelError as error:
            message = str(error)
            blamed = (draft.at for draft in drafts if repr(draft.name) in message)
            raise ParseError(message, next(blamed, 0)) from None
        check_impossible_rows(self.nodes, net)
        warn_of_undefined_rows(self.nodes)
        return apply_note(net, self._note, self._note_at, roles) if self._note else model

    def _details(self) -> Details | None:
        texts = self.name or self.title or self.comment is not None
        if not (texts or self.parts or self.records_format):
            return None
        source = Source(self.format, tuple(self.parts), self.name)
        return Details(
            self.comment, name=self.name or None, title=self.title or None, source=source
        )

    def _node_details(self, draft: Draft) -> Details:
        """A node's text and extras, with the record of what it was in the file."""
        states, digest = draft.states, ""
        if draft.depends_on_table:
            family = [self.nodes[name].states for name in (*draft.parents, draft.name)]
            table = draft.table if draft.kind == CHANCE else table_bytes(draft.table)
            digest = checksum(table, zip(family, family, strict=True))
        parts, labels = tuple(draft.parts), tuple(states)
        return Details(
            draft.comment,
            state_titles=tuple(zip(labels, draft.state_titles, strict=False)),
            state_comments=tuple(zip(labels, draft.state_comments, strict=False)),
            source=Source(
                self.format,
                parts,
                draft.name,
                labels,
                draft.parents,
                draft.position,
                digest,
            ),
        )
