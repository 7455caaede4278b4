"""Writing jaxshield's JSON format."""

import json
import math
from collections.abc import Iterator
from typing import Any

from jaxshield.formats.common.diagrams import Roles, as_network, kind_of
from jaxshield.formats.common.json_fields import experience_field, fitted_zero_fields, shield_fields
from jaxshield.formats.native.details import details_fields
from jaxshield.model.bands import bands_of, given_values
from jaxshield.model.constraints import AnyConstraint, Comparison, Count
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.gates import KOfN
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax

VERSION = 2
"""Version 1 lacks "unconfirmed", "fitted_zeros", a shield's "seals" and "obstacles", "bands",
"values", "experience", "details", gates and influence diagrams."""
DIAGRAM = "influence_diagram"


def write(model: Network | MarkovNetwork | DynamicNetwork | InfluenceDiagram) -> Iterator[str]:
    """The lines of a JSON file: one for each node, constraint or factor."""
    fields: dict[str, Any] = {"format": "jaxshield", "version": VERSION}
    if isinstance(model, MarkovNetwork):
        factors = [{"names": names, "table": table} for names, table in model.factors]
        variables = {
            name: {"states": states, **numbers} if (numbers := _number_fields(states)) else states
            for name, states in model.variables.items()
        }
        fields |= {"kind": "markov", "variables": variables, "factors": factors}
    elif isinstance(model, DynamicNetwork):
        fields |= {
            "kind": "dynamic",
            "nodes": list(map(_node_fields, model.nodes)),
            "first": list(map(_node_fields, model.first)),
            "constraints": list(map(_constraint_fields, model.constraints)),
            "fitted_zeros": fitted_zero_fields(model.template, model.template.names),
        }
    else:
        kind = "bayesian" if isinstance(model, Network) else DIAGRAM
        model, roles = as_network(model)
        fields |= {
            "kind": kind,
            "nodes": [_with_role(_node_fields(node), roles) for node in model.nodes],
            "constraints": list(map(_constraint_fields, model.constraints)),
            "findings": dict(model.findings),
            "unconfirmed": tuple(name for name in model.names if name in model.unconfirmed),
            "unsatisfiable": model.unsatisfiable,
            "helpers": tuple(name for name in model.names if name in model.helpers),
            "shielded": shield_fields(model),
            "fitted_zeros": fitted_zero_fields(model, model.names),
        }
        if details := details_fields(model):
            fields["details"] = details
    dump = json.JSONEncoder(default=lambda array: array.tolist()).encode
    entries = []
    for key, value in fields.items():
        if isinstance(value, list) and value:
            entries.append(f' "{key}": [\n  ' + ",\n  ".join(map(dump, value)) + "\n ]")
        else:
            entries.append(f' "{key}": {dump(value)}')
    yield "{\n" + ",\n".join(entries) + "\n}"


def _number_fields(states: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if bands := bands_of(states):
        # JSON has no infinite numbers.
        edges = [edge if math.isfinite(edge) else str(edge) for edge in bands.edges]
        fields["bands"] = {"edges": edges, "closed": bands.closed}
    if values := given_values(states):
        fields["values"] = values
    return fields


def _with_role(fields: dict[str, Any], roles: Roles) -> dict[str, Any]:
    """A node's fields. Those of a stand-in become those of its decision or utility."""
    if (name := fields["name"]) not in roles:
        return fields
    if roles[name] is not None:
        del fields["states"]
        fields["table"] = roles[name]
    return {"name": name, "kind": kind_of(name, roles), **fields}


def _node_fields(node: Node) -> dict[str, Any]:
    fields = {key: getattr(node, key) for key in ("name", "states", "parents", "title", "position")}
    fields |= _number_fields(node.states)
    fields["experience"] = None if node.experience is None else experience_field(node.experience)
    fields["details"] = details_fields(node) or None
    table = node.table
    if isinstance(table, NoisyMax):
        table = {"links": table.links, "leak": table.leak, "order": table.order}
    elif isinstance(table, KOfN):
        alike = set(table.labels) == {table.state}
        state = table.state if alike else dict(zip(node.parents, table.labels, strict=True))
        table = {"k": table.k, "state": state, "others": table.others, "negated": table.negated}
    return {key: value for key, value in (fields | {"table": table}).items() if value is not None}


def _constraint_fields(rule: AnyConstraint) -> dict[str, Any]:
    if isinstance(rule, Count):
        bounds = {"low": rule.low, "high": rule.high}
        return {"kind": "count", "nodes": rule.nodes, "labels": rule.labels, **bounds}
    if isinstance(rule, Comparison):
        return {"kind": "all_equal" if rule.equal else "all_different", "nodes": rule.nodes}
    return {"kind": "table", "nodes": rule.nodes, "table": rule.table}
