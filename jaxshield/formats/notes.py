"""The note: text in a property of the network that carries what a format has no field for.

It is JSON with single quotes, and with percent escapes for all that could end a string, a
property or an element in any format. It speaks of nodes and states as the file spells them, so
that it still applies once another tool has added, removed or reordered some.
"""

import json
from typing import Any
from urllib.parse import quote, unquote

from jaxshield.formats.problems import Problem
from jaxshield.formats.records import read_mask, with_record
from jaxshield.model.network import Network, with_fitted_zeros
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax, noisy_max

KEY = "jaxshield"
"""The name of the property that holds the note. Further parts are in jaxshield_2 and so on."""

_PART = 2000
"""Other tools have limits on the length of a string."""

DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
"""What building a model from JSON of the wrong shape can raise."""


def write_note(content: dict[str, Any]) -> dict[str, str]:
    """The properties that hold the entries of `content` that are not empty."""
    content = {key: value for key, value in content.items() if value}
    text = json.dumps(content, separators=(",", ":")) if content else ""
    text = quote(text, safe='"{}[]:,+').replace('"', "'")
    parts = range(0, len(text), _PART)
    return {_key(number): text[start : start + _PART] for number, start in enumerate(parts)}


def _key(number: int) -> str:
    return f"{KEY}_{number + 1}" if number else KEY


def apply_note(net: Network, parts: dict[str, str], at: int) -> Network:
    """The network as it was before it was saved."""
    try:
        note = "".join(parts[_key(number)] for number in range(len(parts)))
        return _restore(net, json.loads(unquote(note.replace("'", '"'))))
    except DAMAGE as error:
        raise Problem(
            f"The {KEY} note, which holds findings and labels, is damaged or does not fit the "
            f"model ({error}). Save the model again, or remove the note.",
            at,
        ) from None


def _restore(net: Network, note: dict[str, Any]) -> Network:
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
        title = note.get("titles", {}).get(node.name, node.title)
        restored = Node(
            names[node.name],
            labels(node.name, node.states),
            [names[parent] for parent in node.parents],
            title=None if title is None else str(title),
            position=position,
        )
        nodes.append(Node._unchecked(**vars(restored) | {"table": table}))  # Checked already.
    findings = {**note.get("findings", {}), **net.findings}
    # A finding in the format's own field is ours only if the note has it too, at the same state.
    entered = [n for n, state in net.findings.items() if note.get("confirmed", {}).get(n) != state]
    net = Network(
        nodes,
        findings={names[name]: labels(name, [state])[0] for name, state in findings.items()},
        helpers=[names[name] for name in note.get("helpers", ()) if name in names],
        unconfirmed=[names[name] for name in (*entered, *note.get("unconfirmed", ()))],
    )
    zeros = {
        net.variables.numbers[names[name]]: read_mask(mask)
        for name, mask in note.get("fitted_zeros", {}).items()
        if name in names
    }
    return with_record(with_fitted_zeros(net, zeros), note.get("shielded"))
