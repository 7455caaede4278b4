"""What a model holds, for `info` and `learn`: its nodes, constraints and findings."""

from collections.abc import Container, Iterable, Mapping
from typing import Any

import jaxshield as js
from jaxshield.cli.output import Report
from jaxshield.display import aligned, some
from jaxshield.formats.common.diagrams import CHANCE, UTILITY, as_network, kind_of
from jaxshield.model.labels import Label

_HEADER = ["node", "states", "parents", ""]


def describe(
    model: js.Network | js.MarkovNetwork | js.DynamicNetwork | js.InfluenceDiagram,
) -> Report:
    if isinstance(model, js.MarkovNetwork):
        return _markov_network(model)
    if isinstance(model, js.DynamicNetwork):
        return _dynamic_network(model)
    if isinstance(model, js.InfluenceDiagram):
        return _diagram(model)
    return _network(model)


def _markov_network(model: js.MarkovNetwork) -> Report:
    nodes = [{"name": name, "states": states} for name, states in model.variables.items()]
    rows = [["node", "states"], *([name, some(s)] for name, s in model.variables.items())]
    facts = {"kind": "markov", "nodes": nodes, "factors": [names for names, _ in model.factors]}
    return _text(model, rows, ()), facts


def _network(net: js.Network) -> Report:
    rows = [_HEADER, *(_row(node, net.helpers, net.findings) for node in net.nodes)]
    text = _text(net, rows, net.constraints)
    if record := net.shielded:
        kind = "certified" if record.certified else "not certified"
        text += f"\nShielded with an error of {record.error:.2g}, {kind}"
    return text, _facts(net)


def _dynamic_network(net: js.DynamicNetwork) -> Report:
    """The nodes of a step come first in the template, and then those that stand in at step 0."""
    template, count = _facts(net.template), net.table_count
    nodes, first = template["nodes"][: len(net)], template["nodes"][len(net) : count]
    rows = [_HEADER, *(_row(node, (), {}) for node in net.template.nodes[:count])]
    first = [facts | {"name": node.name} for facts, node in zip(first, net.first, strict=True)]
    facts = {"kind": "dynamic", "nodes": nodes, "first": first}
    return _text(net, rows, net.constraints), facts | {"constraints": template["constraints"]}


def _diagram(model: js.InfluenceDiagram) -> Report:
    net, roles = as_network(model)
    facts: dict[str, Any] = _facts(net) | {"kind": "influence_diagram"}
    rows = [[_HEADER[0], "kind", *_HEADER[1:]]]
    for node, fields in zip(net.nodes, facts["nodes"], strict=True):
        fields["kind"] = kind = kind_of(node.name, roles)
        fields["states"] = states = () if kind == UTILITY else node.states
        name, _, parents, notes = _row(node, net.helpers, model.findings, kind == CHANCE)
        rows.append([name, kind, some(states), parents, notes])
    return _text(model, rows, model.constraints), facts


def _row(
    node: js.Node, helpers: Container[str], findings: Mapping[str, Label], needs_table: bool = True
) -> list[str]:
    name = node.name
    notes = [f'"{node.title}"'] if node.title and node.title != name else []
    notes += ["helper"] * (name in helpers) + ["no table"] * (needs_table and node.table is None)
    notes += [f"finding: {findings[name]}"] if name in findings else []
    return [name, some(node.states), some(node.parents), ", ".join(notes)]


def _text(model: object, rows: list[list[str]], constraints: Iterable[object]) -> str:
    return "\n".join([repr(model), *aligned(rows), *(f"Constraint: {c}" for c in constraints)])


def _facts(net: js.Network) -> dict[str, Any]:
    fields = ("name", "states", "parents", "title")
    return {
        "kind": "bayesian",
        "nodes": [
            {field: getattr(node, field) for field in fields} | {"helper": node.name in net.helpers}
            for node in net.nodes
        ],
        "constraints": [{"nodes": rule.nodes, "text": str(rule)} for rule in net.constraints],
        "findings": dict(net.findings),
        "shielded": net.shielded and net.shielded._asdict(),
    }
