"""Making a model fit for another tool: plain tables, allowed names, and a note of the rest."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np

from jaxshield.formats.common.diagrams import as_network, kind_of, table_bytes
from jaxshield.formats.common.extras import (
    NodeExtras,
    checksum,
    file_values,
    present_names,
    texts_by_state,
)
from jaxshield.formats.common.json_fields import experience_field, fitted_zero_fields, shield_fields
from jaxshield.formats.common.levels import Levels
from jaxshield.formats.common.note import write_note
from jaxshield.formats.syntax.words import point
from jaxshield.formats.writing.exported import ExportedModel, ExportedNode
from jaxshield.formats.writing.layout import positions
from jaxshield.formats.writing.omissions import Omissions
from jaxshield.formats.writing.plain_tables import with_plain_tables
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.formats.writing.spelling import allowed_spellings, printable, writable
from jaxshield.model.bands import given_values, number_text
from jaxshield.model.details import Details, Source, details_of
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.gates import KOfN
from jaxshield.model.network import Network
from jaxshield.model.node import Node


def prepare(net: Network | InfluenceDiagram, rules: FormatRules) -> ExportedModel:
    """The nodes as a format spells them, and a note of all that this changes or leaves out."""
    return _Preparation(net, rules).export()


class _Preparation:
    """The state of one call of `prepare`.

    Most methods return what the format can hold of one thing, such as a title. They put the rest in
    `note`, under the names as they are written, and record it in `omissions` for a notice.

    Attributes:
        net: the network, with stand-ins and plain tables.
        names: the name that each node is written under.
        states: the same for each node's labels.
        unnamed: the labels of the nodes whose states are written without names.
        present: the present name of each node of the network's file.
        renamed: a description of each name and label that was respelled, as an ordered set.
    """

    def __init__(self, model: Network | InfluenceDiagram, rules: FormatRules) -> None:
        given, self.roles = as_network(model)
        self.rules, self.omissions = rules, Omissions()
        self.net = net = with_plain_tables(given, rules.holds_noisy)
        self.omissions.add_extras(net, rules.format)
        for number, _ in given.structure.experience:
            if net.nodes[number].experience is None:
                self.omissions.unsupported("experience", net.names[number])
        for name, table in zip(given.names, given.tables, strict=True):
            if isinstance(table, KOfN):
                self.omissions.unsupported("the k_of_n form (not the distribution)", name)
        self.note: dict[str, Any] = defaultdict(dict)
        self.source = self._same_format_source(net)
        keys = {part.key for part in self.source.parts} if self.source else ()
        # Netica's constants, which are extras, share one namespace with its nodes.
        names = allowed_spellings(
            net.names, lambda name: rules.is_name(name) and f"node {name}" not in keys, "n"
        )
        self.names = dict(zip(net.names, names, strict=True))
        self.present = present_names(net, rules.format)
        self.unnamed = {
            n.name: tuple(labels) for n in net.nodes if (labels := rules.implied_labels(n))
        }
        words = cache(lambda texts: allowed_spellings(texts, rules.is_state, "s"))
        self.states = {
            node.name: self.unnamed.get(node.name) or words(tuple(map(str, node.states)))
            for node in net.nodes
        }
        self.renamed: dict[str, None] = {}

    def _same_format_source(self, owner: Network | Node) -> Source | None:
        """The record of a node's or network's file, if that had the format being written."""
        source = details_of(owner).source
        return source if source and source.format == self.rules.format else None

    def export(self) -> ExportedModel:
        net, rules, names, note = self.net, self.rules, self.names, self.note
        given = [point(node.position or ()) for node in net.nodes]
        if rules.holds_positions and not all(given) and (rules.needs_positions or any(given)):
            given = positions(net, given, rules.y_upwards)
        order = net.structure.order if rules.parents_first else range(len(net))
        nodes = {names[net.names[n]]: self._node(n, given[n]) for n in order}
        if list(nodes) != list(names.values()):
            note["order"] = list(names.values())
        note["helpers"] = [names[name] for name in net.names if name in net.helpers]
        if not rules.holds_findings:
            note["unconfirmed"] = [names[name] for name in net.names if name in net.unconfirmed]
        note["shielded"] = shield_fields(net)
        note["fitted_zeros"] = fitted_zero_fields(net, list(names.values()))
        details, parts = self._details(), self.source.parts if self.source else ()
        now = {former: names[name] for former, name in self.present.items()}
        return ExportedModel(
            nodes, write_note(note), list(self.renamed), details, parts, now, self.omissions
        )

    def _details(self) -> Details:
        """The network's name, title and comment."""
        details, rules = details_of(self.net), self.rules
        name, title = details.name or None, details.title or None
        if name and not (self.source and name == self.source.name):
            name = allowed_spellings([name], rules.is_name, "n")[0]
        shown = {
            "name": name,
            "title": title and writable(title),
            "comment": details.comment and self._comment(details.comment, self.net),
        }
        shown = {key: text for key, text in shown.items() if key in rules.fields}
        for key in "name", "title", "comment":
            if (text := getattr(details, key)) and shown.get(key) != text:
                self.note["network"][key] = text
                self.omissions.only_in_note(f"the network's {key}")
        # Other tools show these two, but a reader would take them for what stands in for none.
        if name == rules.placeholder_name:
            self.note["like_defaults"]["name"] = name
        if rules.title_defaults_to_name and title == (name or rules.placeholder_name):
            self.note["like_defaults"]["title"] = title
        return Details(shown.get("comment"), name=shown.get("name"), title=shown.get("title"))

    def _comment(self, text: str, owner: Network | Node) -> str:
        return writable(text if self._same_format_source(owner) else self.rules.comment(text))

    def _node(self, number: int, position: tuple[float, float] | None) -> ExportedNode:
        net, rules, note = self.net, self.rules, self.note
        node = net.nodes[number]
        name, states = self.names[node.name], self.states[node.name]
        if name != node.name:
            self.renamed[f"{node.name!r} as {name!r}"] = None
            note["names"][name] = node.name
        if states != node.states:
            changed = {word: x for x, word in zip(node.states, states, strict=True) if x != word}
            self.renamed |= {
                f"{x!r} as {word!r}": None for word, x in changed.items() if str(x) != word
            }
            note["states"][name] = changed
        finding = None
        if node.name in net.findings:
            finding = states[net.variables.code(number, net.findings[node.name])]
            if not rules.holds_findings:
                note["findings"][name] = finding
            elif node.name not in net.unconfirmed and node.name not in net.helpers:
                note["confirmed"][name] = finding
        extras = self._extras(node)
        if position and rules.integer_positions and extras.moved:
            exact, position = position, (round(position[0]), round(position[1]))
            if position != exact:
                note["positions"][name] = position, exact
        title = self._title(node, name)
        edges, values = self._numbers(node, name)
        experience = self._experience(node, name)
        comment, state_titles, state_comments = self._texts(node, name)
        return ExportedNode(
            name=name,
            states=states,
            parents=tuple(map(self.names.__getitem__, node.parents)),
            title=title,
            position=position,
            finding=finding,
            original=node,
            named=node.name not in self.unnamed,
            edges=edges,
            values=values,
            experience=experience,
            comment=comment,
            state_titles=state_titles,
            state_comments=state_comments,
            extras=extras,
            kind=kind_of(node.name, self.roles),
            utilities=self.roles.get(node.name),
        )

    def _extras(self, node: Node) -> NodeExtras:
        if (source := self._same_format_source(node)) is None:
            return NodeExtras()
        family = [(self.states[n], self.net.variables[n]) for n in (*node.parents, node.name)]
        table = table_bytes(self.roles[node.name]) if node.name in self.roles else node.table
        return NodeExtras.of(node, source, self.present, lambda: checksum(table, family))

    def _title(self, node: Node, name: str) -> str | None:
        title, rules = str(node.title or node.name), self.rules
        verbatim = (
            self._same_format_source(node)
            and rules.keeps_title_verbatim(title)
            and title == writable(title)
        )
        title = title if verbatim else printable(title)
        shown = title if title and title != name and (verbatim or rules.is_title(title)) else None
        if shown != node.title:
            self.note["titles"][name] = node.title
            if shown is None and node.title not in (None, "", name):
                self.omissions.only_in_note("titles", node.name)
        return shown

    def _numbers(self, node: Node, name: str) -> Levels:
        """A node's edges and values."""
        if not (node.bands or file_values(node.states)):
            return None, None
        edges, values = self.rules.numbers(node)
        noted: dict[str, Any] = {}
        if (bands := node.bands) and bands.edges != edges:
            noted["edges"] = list(map(number_text, bands.edges))
            self.omissions.only_in_note(
                "the infinite ends of bands" if edges else "bands", node.name
            )
        if bands and bands.closed != "left":
            noted["closed"] = bands.closed
            if edges:
                self.omissions.only_in_note("the closed right side of bands", node.name)
        if values not in (given := given_values(node.states), file_values(node.states)):
            noted["values"] = given
            if given:
                self.omissions.only_in_note("state values", node.name)
        if noted:
            self.note["numbers"][name] = {"states": self.states[node.name], **noted}
        return edges, values

    def _experience(self, node: Node, name: str) -> np.ndarray | None:
        if (counts := node.experience) is None or "experience" in self.rules.fields:
            return counts
        parents = [self.names[parent] for parent in node.parents]
        self.note["experience"][name] = parents, experience_field(counts)
        self.omissions.only_in_note("experience", node.name)
        return None

    def _texts(self, node: Node, name: str) -> tuple[str | None, tuple[str, ...], tuple[str, ...]]:
        """The comment, and each state's title and comment. A respelled label is its own title."""
        states, labels = self.states[node.name], tuple(map(str, node.states))
        if node.details is None and labels == states:
            return None, (), ()
        details, fields = details_of(node), self.rules.fields
        noted: dict[str, Any] = {}
        comment = details.comment if "comment" in fields else None
        comment = comment and self._comment(comment, node)
        if details.comment and comment != details.comment:
            noted["comment"] = details.comment
        shown = []
        for key in "state_titles", "state_comments":
            texts = texts_by_state(node, getattr(details, key))
            shown.append(tuple(self._comment(text, node) for text in texts if key in fields))
            repeats_labels = key == "state_titles" and texts == labels
            if any(texts) and texts != shown[-1] and not repeats_labels:
                noted[key] = dict(zip(states, texts, strict=True))
        if labels != states and "state_titles" in fields:
            titles = shown[0] or [""] * len(labels)
            shown[0] = tuple(t or printable(x) for t, x in zip(titles, labels, strict=True))
        if noted:
            self.note["texts"][name] = noted
        for key in noted:
            self.omissions.only_in_note(key.replace("_", " ").removesuffix("s") + "s", node.name)
        return comment, shown[0], shown[1]
