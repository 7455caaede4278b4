"""The note: text in a property of the network that carries what a format has no field for.

It is JSON with single quotes, and with percent escapes for all that could end a string, a
property or an element in any format. It speaks of nodes and states as the file spells them, so
that it still applies once another tool has added, removed or reordered some.
"""

import json
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from jaxshield.display import one_line
from jaxshield.formats.common.diagrams import Roles, as_diagram
from jaxshield.formats.common.extras import file_values
from jaxshield.formats.common.json_fields import read_mask, with_shield_record
from jaxshield.formats.common.levels import with_numbers
from jaxshield.formats.common.limits import ParseError
from jaxshield.model.bands import given_values
from jaxshield.model.details import Details, details_of
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.experience import by_link, check_experience
from jaxshield.model.labels import Label
from jaxshield.model.network import Network, with_fitted_zeros
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax, noisy_max

NOTE_KEY = "jaxshield"
"""The name of the property that holds the note. A long one goes on in jaxshield_2 and so on."""

_PIECE_LENGTH = 2000
"""The most characters in one property. Other tools have limits on the length of a string."""

MALFORMED_JSON = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
)
"""The errors that building a model from JSON of the wrong shape can raise."""


def write_note(content: dict[str, Any]) -> dict[str, str]:
    """The note for the entries of `content` that are not empty, as `{property: text}`."""
    content = {key: value for key, value in content.items() if value}
    text = json.dumps(content, separators=(",", ":")) if content else ""
    text = quote(text, safe='"{}[]:,+').replace('"', "'")
    parts = range(0, len(text), _PIECE_LENGTH)
    return {_key(number): text[start : start + _PIECE_LENGTH] for number, start in enumerate(parts)}


def is_note_key(key: str) -> bool:
    """Whether a property of this name holds the note, or a piece of it."""
    return key.partition("_")[0] == NOTE_KEY


def _key(number: int) -> str:
    return f"{NOTE_KEY}_{number + 1}" if number else NOTE_KEY


def apply_note(
    net: Network, parts: dict[str, str], at: int, roles: Roles
) -> Network | InfluenceDiagram:
    """The model as it was before it was saved.

    Args:
        net: the network as the file spells it.
        parts: the properties that `write_note` gave.
        at: where they are in the file.
        roles: the decisions and utilities among the nodes.
    """
    try:
        text = "".join(parts[_key(number)] for number in range(len(parts)))
        note = json.loads(unquote(text.replace("'", '"')))
        net, names = _restore(net, note), note.get("names", {})
        return as_diagram(net, {names.get(n, n): x for n, x in roles.items()}) if roles else net
    except MALFORMED_JSON as error:
        raise ParseError(
            f"The {NOTE_KEY} note, which holds findings and labels, is damaged or does not fit the "
            f"model ({error}). Save the model again, or remove the note.",
            at,
        ) from None


def _restore(net: Network, note: dict[str, Any]) -> Network:
    """The network with the names, labels, text, findings and records that the note holds."""
    names = {name: note.get("names", {}).get(name, name) for name in net}

    def labels(name: str, states: Any) -> list[Any]:
        originals = note.get("states", {}).get(name, {})
        return [originals.get(state, state) for state in states]

    nodes = []
    places = {name: place for place, name in enumerate(note.get("order", ()))}
    for node in sorted(net.nodes, key=lambda node: places.get(node.name, len(places))):
        table, position = node.table, node.position
        if isinstance(table, NoisyMax):
            table = noisy_max(table.links, table.leak, order=labels(node.name, table.order))
        written, exact = note.get("positions", {}).get(node.name, (None, None))
        if written and tuple(written) == position:  # Unless it has been moved since.
            position = exact and (float(exact[0]), float(exact[1]))
            if position and not np.isfinite(position).all():
                raise ValueError(f"the position of {node.name!r} is not finite")
        title = note.get("titles", {}).get(node.name, node.title)
        states = _states(node, labels(node.name, node.states), note.get("numbers", {}))
        restored = Node(
            names[node.name],
            states,
            [names[parent] for parent in node.parents],
            title=None if title is None else str(title),
            position=position,
            details=_details(node, tuple(states), note.get("texts", {}).get(node.name, {})),
        )
        fields = vars(restored) | {"table": table}  # Checked already.
        if (counts := _experience(net, node, note.get("experience", {}))) is not None:
            fields["_experience"] = check_experience(counts, restored.name, restored.parents, table)
        nodes.append(Node._unchecked(**fields))
    findings = {**note.get("findings", {}), **net.findings}
    # A finding in the format's own field is confirmed only if the note has it, at the same state.
    entered = [n for n, state in net.findings.items() if note.get("confirmed", {}).get(n) != state]
    net = Network(
        nodes,
        findings={names[name]: labels(name, [state])[0] for name, state in findings.items()},
        helpers=[names[name] for name in note.get("helpers", ()) if name in names],
        unconfirmed=[names[name] for name in (*entered, *note.get("unconfirmed", ()))],
        details=_network_details(net, note),
    )
    zeros = {
        net.variables.numbers[names[name]]: read_mask(mask)
        for name, mask in note.get("fitted_zeros", {}).items()
        if name in names
    }
    return with_shield_record(with_fitted_zeros(net, zeros), note.get("shielded"))


def _network_details(net: Network, note: dict[str, Any]) -> Details | None:
    """The file's details, with the name, title and comment that the note holds.

    A name or title that only looks like the format's default yields to one that another tool has
    set since.
    """
    details = details_of(net)
    texts = {
        key: text
        for key, text in note.get("like_defaults", {}).items()
        if getattr(details, key) is None and details.name in (None, text)
    }
    texts |= note.get("network", {})
    return replace(details, **texts) if texts else net.details


def _states(node: Node, labels: list[Label], noted: dict[str, Any]) -> tuple[Label, ...]:
    """The states: `labels` with the bands and values of the note, or else those of the file.

    The note's are ignored if another tool has changed the node's states since it was written.
    """
    numbers = noted.get(node.name, {})
    if numbers.get("states") != list(map(str, node.states)):
        numbers = {}
    edges = numbers.get("edges", node.bands and node.bands.edges)
    values = numbers.get("values", given_values(node.states))
    if values == file_values(tuple(labels)):
        values = None
    return with_numbers(labels, edges, values, numbers.get("closed", "left"))


def _experience(net: Network, node: Node, noted: dict[str, Any]) -> Any:
    """The experience in the note if the node still has the same parents, or else the file's."""
    parents, counts = noted.get(node.name, (None, None))
    shape = tuple(len(net.variables[parent]) for parent in node.parents)
    shaped = np.shape(counts) in ((), shape) or by_link(np.asarray(counts), node.table)
    fits = parents == list(node.parents) and shaped
    return counts if fits else node.experience


def _details(node: Node, labels: tuple[Label, ...], texts: dict[str, Any]) -> Details | None:
    """The file's details and the note's, under the labels that the states had before."""
    if node.details is None and not texts:
        return None
    details, label_of = details_of(node), dict(zip(map(str, node.states), labels, strict=True))
    by_state = {}
    for key in "state_titles", "state_comments":
        given = texts.get(key, dict(getattr(details, key)))
        by_state[key] = [(label_of[word], text) for word, text in given.items() if word in label_of]
    if tuple(map(str, labels)) != tuple(label_of):  # Respelled labels were written as titles.
        titles = by_state["state_titles"]
        by_state["state_titles"] = [(x, t) for x, t in titles if t != one_line(str(x)).strip()]
    source = details.source and details.source._replace(states=labels)
    return replace(
        details, comment=texts.get("comment", details.comment), source=source, **by_state
    )
