"""A network made fit for another tool: plain tables, and names that its format allows."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxshield.display import one_line
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.errors import TooLarge, listing
from jaxshield.formats.drafts import point
from jaxshield.formats.notes import write_note
from jaxshield.formats.problems import MAX_AXES
from jaxshield.formats.records import mask_fields, record_fields
from jaxshield.model.expansion import combining_entries, fresh_name, noisy_nodes
from jaxshield.model.fitted_zeros import lifted, marked_by
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax
from jaxshield.tracing import concrete

PLAIN_ENTRIES = 4096
"""A noisy table up to this size is written as one plain table, a larger one as small nodes."""

LOWEST_LOG_FINDINGS = math.log(1e-250)
"""Other tools hold the probability of the findings in a float, and need room for more evidence."""

_BYTES_AN_ENTRY = 64  # As a float of Python, and then as text.

_SIGNS = str.maketrans({"<": "lt_", ">": "gt_", "=": "eq_", "+": "_plus", "%": "_pct"})


class Rules(NamedTuple):
    """What a format can hold."""

    is_name: Callable[[str], Any]
    is_state: Callable[[str], Any]
    is_title: Callable[[str], Any] = lambda title: True
    findings: bool = False
    """Whether the format has a field for findings."""
    parents_first: bool = False
    whole_positions: bool = True
    needs_positions: bool = False
    is_noisy: Callable[[Node], bool] = lambda node: False
    """Whether the format has a form of its own for this noisy node."""


class Written(NamedTuple):
    """A node as a file spells it."""

    name: str
    states: tuple[str, ...]
    parents: tuple[str, ...]
    title: str | None
    position: tuple[float, ...] | None
    finding: str | None
    source: Node

    @property
    def labels(self) -> tuple[str, ...]:
        """The text of the states before they were spelled for the file."""
        return tuple(map(str, self.source.states))

    def rows(self, separator: str = " ") -> Iterator[str]:
        """The rows of the table, the last parent varying fastest."""
        rows = self.source.table.reshape(-1, len(self.states)).tolist()
        return (separator.join(map(repr, row)) for row in rows)

    def nested_rows(self, separator: str, between_rows: str) -> str:
        """The table with a pair of brackets for each axis."""
        shape, rows = self.source.table.shape, [f"({row})" for row in self.rows(separator)]
        for size in shape[-2::-1]:
            groups = (rows[start : start + size] for start in range(0, len(rows), size))
            rows = [f"({between_rows.join(group)})" for group in groups]
        return rows[0]


class Export(NamedTuple):
    """All that a writer needs."""

    nodes: dict[str, Written]
    note: dict[str, str]
    """Properties of the network."""
    renamed: list[str]
    """For each name or label that the format cannot hold: "original as written"."""


def obstacle(net: Network, target: object, allow_underflow: bool) -> str | None:
    """Why `target`, a file or a library, cannot take the network, and what to do about it."""
    if net.constraints:
        return (
            f"{target} cannot hold constraints. Use shield(net).network, which has the same "
            "distribution in ordinary nodes."
        )
    if empty := [node.name for node in net.nodes if node.table is None]:
        return f"{target} needs a table for {listing(empty)}. Fit the network first."
    if net.shielded and net.shielded.log_findings < LOWEST_LOG_FINDINGS and not allow_underflow:
        return (
            "The findings of this shielded network have a probability of about "
            f"1e{net.shielded.log_findings / math.log(10):.0f}, which would underflow in other "
            "tools. Shield fewer constraints, or pass allow_underflow=True."
        )
    return None


def plain_table(table: NoisyMax, states: Sequence[Label]) -> np.ndarray:
    """A noisy table in full."""
    ranks = table.ranks(states)
    rising = np.argsort(ranks)
    # P(max = k) is built from sums of products: a difference of cumulatives loses small entries.
    result = table.leak[rising]
    for link in table.links:
        link, result = link[:, rising], result[..., None, :]
        below = np.zeros_like(result)
        below[..., 1:] = result.cumsum(axis=-1)[..., :-1]
        result = result * link.cumsum(axis=-1) + below * link
    return concrete(result[..., ranks])


def without_noisy(net: Network, keep: Callable[[Node], bool] = lambda node: False) -> Network:
    """The network with plain tables in place of the noisy ones, other than those to `keep`."""
    plain = _without_noisy(net, keep)
    if any(isinstance(net.tables[node], NoisyMax) for node, _ in net.structure.fitted_zeros):
        return marked_by(plain, _without_noisy(lifted(net, 1e-15), keep))
    return plain


def _without_noisy(net: Network, keep: Callable[[Node], bool]) -> Network:
    nodes, helpers, taken, chained = [], [], set(net.names), 0
    for node in net.nodes:
        if isinstance(node.table, NoisyMax) and not (node.parents and keep(node)):
            entries = len(node.states) * math.prod(map(len, node.table.links))
            if entries <= PLAIN_ENTRIES and len(node.parents) < MAX_AXES:
                node = node.replace(table=plain_table(node.table, node.states))
            else:
                chained += len(node.parents) * combining_entries(len(node.states))
                if (needed := _BYTES_AN_ENTRY * chained) > (limit := default_limit()):
                    raise TooLarge(
                        f"Writing out the noisy table of {node.name!r} needs about {needed:.3g} "
                        f"bytes, above the limit of {limit:.3g}. Give the node fewer states, or "
                        "save the network as .json, which holds it as it is."
                    )
                *chain, node = noisy_nodes(node, taken)
                helpers += chain
        nodes.append(node)
    return net.replace(nodes=nodes + helpers, helpers=net.helpers | {h.name for h in helpers})


def spell(labels: Sequence[Label], allowed: Callable[[str], Any], prefix: str) -> tuple[str, ...]:
    """Distinct words for the labels: their own text where that is allowed."""
    texts = list(map(str, labels))
    reserved = set(texts)
    words: dict[str, None] = {}
    for text in texts:
        if text in words or not allowed(text):
            letters = unicodedata.normalize("NFKD", text.translate(_SIGNS))
            letters = "".join(c for c in letters if not unicodedata.combining(c))
            stem = re.sub(r"[^A-Za-z0-9]+", "_", letters).strip("_")[:22]
            stem = stem if stem[:1].isalpha() and allowed(stem) else prefix + stem
            text = fresh_name(stem if stem not in reserved else f"{stem}_{len(words)}", reserved)
            reserved.add(text)
        words[text] = None
    return tuple(words)


def prepare(net: Network, rules: Rules) -> Export:
    """The nodes as a format spells them, and a note of all that this changes or leaves out."""
    net = without_noisy(net, rules.is_noisy)
    names = dict(zip(net.names, spell(net.names, rules.is_name, "n"), strict=True))
    note: dict[str, Any] = defaultdict(dict)
    nodes: dict[str, Written] = {}
    renamed = []
    for number in net.structure.order if rules.parents_first else range(len(net)):
        node = net.nodes[number]
        name, states = names[node.name], spell(node.states, rules.is_state, "s")
        pairs = [(node.name, name), *zip(node.states, states, strict=True)]
        renamed += [f"{label} as {word}" for label, word in pairs if str(label) != word]
        if name != node.name:
            note["names"][name] = node.name
        if changed := {word: label for label, word in pairs[1:] if label != word}:
            note["states"][name] = changed
        finding = None
        if node.name in net.findings:
            finding = states[net.variables.code(number, net.findings[node.name])]
            if not rules.findings:
                note["findings"][name] = finding
            elif node.name not in net.unconfirmed and node.name not in net.helpers:
                note["confirmed"][name] = finding
        title = printable(str(node.title or node.name))
        shown = title if title and title != name and rules.is_title(title) else None
        if shown != node.title:
            note["titles"][name] = node.title
        exact = point(node.position or ())
        position = _position(exact, len(nodes), rules)
        if position != exact:
            note["positions"][name] = position, exact
        parents = tuple(names[parent] for parent in node.parents)
        nodes[name] = Written(name, states, parents, shown, position, finding, node)
    if list(nodes) != list(names.values()):
        note["order"] = list(names.values())
    note["helpers"] = [names[name] for name in net.names if name in net.helpers]
    if not rules.findings:
        note["unconfirmed"] = [names[name] for name in net.names if name in net.unconfirmed]
    note["shielded"] = record_fields(net)
    for number, mask in net.structure.fitted_zeros:
        note["fitted_zeros"][names[net.names[number]]] = mask_fields(mask)
    return Export(nodes, write_note(note), list(dict.fromkeys(renamed)))


def _position(
    exact: tuple[float, ...] | None, place: int, rules: Rules
) -> tuple[float, ...] | None:
    if exact is None:
        return (80 + 120 * (place % 10), 50 + 80 * (place // 10)) if rules.needs_positions else None
    return tuple(map(round, exact)) if rules.whole_positions else exact


def printable(text: str) -> str:
    """A title or label as a file can hold it."""
    return one_line(text).strip()
