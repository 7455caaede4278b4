"""Reading jaxshield's JSON format.

The keys of an object are passed as keyword arguments, so Python refuses a missing or unknown one.
`_located` turns that error into a message with a line.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from jaxshield.errors import JaxShieldError, ModelError, check_choice, listing
from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY, UTILITY_STATES, as_diagram
from jaxshield.formats.common.json_fields import read_mask, with_shield_record
from jaxshield.formats.common.levels import with_numbers
from jaxshield.formats.common.limits import ParseError
from jaxshield.formats.common.note import MALFORMED_JSON
from jaxshield.formats.native.details import read_details
from jaxshield.formats.native.writer import DIAGRAM, VERSION
from jaxshield.formats.syntax.words import point
from jaxshield.model import constraints
from jaxshield.model.arrays import as_array
from jaxshield.model.constraints import AnyConstraint, Constraint
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.gates import k_of_n
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network, with_fitted_zeros
from jaxshield.model.node import Node
from jaxshield.model.noisy import noisy_max


def read(text: str) -> Network | MarkovNetwork | DynamicNetwork | InfluenceDiagram:
    """The model in the text of a JSON file."""
    try:
        fields = json.loads(text, object_pairs_hook=_distinct)
    except json.JSONDecodeError as error:
        raise ParseError(f"This is not valid JSON: {error.msg}.", error.pos) from None
    except RecursionError:
        raise ParseError(
            "The file is past the limit on levels of nesting. Is it damaged?"
        ) from None
    except ValueError as error:
        raise ParseError(f"This is not valid JSON: {error}.") from None
    if not isinstance(fields, dict) or fields.pop("format", None) != "jaxshield":
        raise ParseError('This JSON file holds no model: it lacks "format": "jaxshield".')
    if (version := fields.pop("version", None)) not in range(1, VERSION + 1):
        raise ParseError(
            f"The file has format version {version!r}, not 1 to {VERSION}. Upgrade jaxshield."
        )
    with _located(text, "model"):
        if (kind := fields.pop("kind", "bayesian")) == "markov":
            return _markov(**fields)
        if kind == "dynamic":
            return _dynamic(text, **fields)
        return _network(text, kind == DIAGRAM, **fields)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """The pairs of a JSON object as a dictionary. A repeated key is refused."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is repeated among {listing(key for key, _ in pairs)}")
    return fields


@contextmanager
def _located(text: str, what: str, name: Any = None) -> Iterator[None]:
    """Raise any error as a `ParseError`, at the node `name` or one it names, or else at `what`."""
    try:
        yield
    except MALFORMED_JSON as error:
        message = str(error)
        if not isinstance(error, JaxShieldError):
            detail = message.rpartition("() ")[2].replace("keyword argument", "key")
            message = f"A field of the {what} is missing, unknown or of the wrong type ({detail})."
        if name is None and (mentioned := re.search(r"'([^']+)'", message)):
            name = mentioned[1]
        node = re.search(rf'"name"\s*:\s*{re.escape(json.dumps(name))}', text)
        raise ParseError(
            message, node.start() if node else max(text.find(f'"{what}"'), 0)
        ) from None


def _markov(*, variables: Any, factors: Any) -> MarkovNetwork:
    states = {name: _states(**x) if isinstance(x, dict) else x for name, x in variables.items()}
    return MarkovNetwork(states, [(factor["names"], factor["table"]) for factor in factors])


def _network(
    text: str,
    diagram: bool,
    /,
    *,
    nodes: Any,
    constraints: Any = (),
    findings: Any = None,
    unsatisfiable: Any = "error",
    helpers: Any = (),
    unconfirmed: Any = (),
    shielded: Any = None,
    fitted_zeros: Any = None,
    details: Any = None,
) -> Network | InfluenceDiagram:
    built, roles = [], {}
    for fields in nodes:
        with _located(text, "nodes", str(fields.get("name"))):
            if diagram and (kind := fields.pop("kind", CHANCE)) != CHANCE:
                roles[fields["name"]] = _take_role(kind, fields)
            built.append(_node(**fields))
    rules = _constraints(text, constraints)
    marks = {"helpers": helpers, "unconfirmed": unconfirmed}
    net = Network(built, rules, findings, unsatisfiable, details=read_details(details), **marks)
    net = with_shield_record(_with_zeros(net, fitted_zeros), shielded)
    return as_diagram(net, roles) if diagram else net


def _dynamic(
    text: str, /, *, nodes: Any, first: Any = (), constraints: Any = (), fitted_zeros: Any = None
) -> DynamicNetwork:
    def node(fields: Any) -> Node:
        with _located(text, "nodes", str(fields.get("name"))):
            return _node(**fields)

    rules = _constraints(text, constraints)
    net = DynamicNetwork(map(node, nodes), map(node, first), rules)
    return net.with_template(_with_zeros(net.template, fitted_zeros))


def _with_zeros(net: Network, masks: Any) -> Network:
    """The network with its record of fitted zeros. Those of nodes that it lacks are ignored."""
    numbers = net.variables.numbers
    zeros = {numbers[name]: read_mask(mask) for name, mask in (masks or {}).items() if name in net}
    return with_fitted_zeros(net, zeros)


def _constraints(text: str, entries: Any) -> list[AnyConstraint]:
    with _located(text, "constraints"):
        return [_constraint(**fields) for fields in entries]


def _take_role(kind: Any, fields: dict[str, Any]) -> np.ndarray | None:
    """Turn the fields of a decision or utility into those of its stand-in, and return its role."""
    check_choice("kind", kind, (CHANCE, DECISION, UTILITY))
    if (unknown := "states" if kind == UTILITY else "table") in fields:
        raise ModelError(f"The {kind} {fields['name']!r} takes no {unknown}. Remove that key.")
    if kind == DECISION:
        return None
    fields["states"] = UTILITY_STATES
    return np.asarray(as_array(fields.pop("table"), f"The table of {fields['name']!r}"))


def _states(*, states: Any, bands: Any = None, values: Any = None) -> Any:
    if bands is None and values is None:
        return states
    return with_numbers(states, **{"edges": None, "values": values, **(bands or {})})


def _table(fields: Any) -> Any:
    if isinstance(fields, dict):
        return (k_of_n if "k" in fields else noisy_max)(**fields)
    # `Node` would search nested lists for labels. It names what is wrong with any others.
    with suppress(ValueError):
        if (array := np.array(fields)).dtype.kind == "f":
            return array
    return fields


def _node(*, table: Any = None, title: Any = None, position: Any = None, **fields: Any) -> Node:
    states = _states(**{k: fields.pop(k) for k in ("states", "bands", "values") if k in fields})
    return Node(
        states=states,
        details=read_details(fields.pop("details", None)),
        **fields,
        table=_table(table),
        title=None if title is None else str(title),
        position=point(position),
    )


def _constraint(*, kind: Any, nodes: Any, **fields: Any) -> AnyConstraint:
    if kind == "count":
        counted = dict(zip(nodes, fields.pop("labels"), strict=True))
        return constraints.count_between(counted, **fields)
    makers: dict[str, Any] = {
        "table": Constraint,
        "all_equal": constraints.all_equal,
        "all_different": constraints.all_different,
    }
    return makers[kind](nodes, **fields)
