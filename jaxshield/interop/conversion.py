"""What the conversions to and from other libraries' objects share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.formats.common.diagrams import Roles, as_diagram
from jaxshield.formats.common.limits import ParseError
from jaxshield.formats.common.note import apply_note, is_note_key
from jaxshield.formats.writing.exported import ExportedModel
from jaxshield.formats.writing.omissions import warn_of_missing_memory_arcs
from jaxshield.formats.writing.preparation import prepare
from jaxshield.formats.writing.refusals import refusal
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.inference.query import check_model, refuse_traced
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.labels import Label
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.text import notify

Factors = list[tuple[tuple[str, ...], np.ndarray]]
"""The names and the table of each factor of a Markov network."""


def export_for(
    model: Any, library: str, rules: FormatRules, allow_underflow: bool
) -> ExportedModel:
    """A model as `prepare` gives it for another `library`, with notices of what is left out.

    A model whose meaning would change is refused. Of a Markov network this gives only the
    variables, and `merged_factors` gives the factors.
    """
    if not isinstance(model, InfluenceDiagram):
        net = check_model(model)
    elif not rules.holds_decisions:
        raise ModelError(
            f"{library} has no decisions or utilities. Convert decide(diagram).network, which "
            "follows the best policy."
        )
    else:
        net = model.checked()
    refuse_traced(f"to_{library.lower()}", net)
    if isinstance(net, MarkovNetwork):
        net = _unlinked(net.variables.states)
    if reason := refusal(net, library, allow_underflow):
        raise ModelError(reason)
    export = prepare(net, rules._replace(holds_positions=False))
    export.omissions.warn(f"The {library} model")
    if isinstance(net, InfluenceDiagram):
        warn_of_missing_memory_arcs(net, f"The {library} model")
    if net.findings:
        pairs = [f"{n.name}={n.finding}" for n in export.nodes.values() if n.finding is not None]
        notify(
            "%s models hold no findings. Give every query the evidence %s.", library, listing(pairs)
        )
    return export


def _unlinked(variables: Mapping[str, Sequence[Label]]) -> Network:
    """Variables as nodes without arcs, so that they are spelled and restored as nodes are."""
    return Network(Node(n, s, table=np.full(len(s), 1 / len(s))) for n, s in variables.items())


def merged_factors(model: MarkovNetwork, export: ExportedModel) -> Factors:
    """The same product, as one factor for each set of variables, under the names of `export`.

    Other libraries refuse or drop a second factor on the same variables, a constant factor, and a
    variable that no factor has.
    """
    factors = list(model.checked().factors)
    used = {name for names, _ in factors for name in names}
    factors += [((n,), np.ones(len(s))) for n, s in model.variables.items() if n not in used]
    if not model.names:
        raise ModelError("A Markov network without variables cannot be converted. Add one.")
    factors.sort(key=lambda factor: not factor[0])  # Constants come last, and join the first.
    merged: dict[frozenset[str], tuple[tuple[str, ...], np.ndarray]] = {}
    for names, table in factors:
        key = frozenset(names or factors[0][0])
        order, product = merged.get(key, (names, 1.0))
        table = np.transpose(table, [names.index(name) for name in order if names])
        try:
            with np.errstate(over="raise", under="raise"):
                merged[key] = order, product * table if key in merged else np.asarray(table)
        except FloatingPointError:
            raise ModelError(
                f"The factors on {listing(order)} must become one, but their product is past the "
                "range of a float. Scale them nearer to 1."
            ) from None
    spelled = {node.original.name: name for name, node in export.nodes.items()}
    return [(tuple(map(spelled.__getitem__, names)), table) for names, table in merged.values()]


def restore(net: Network, properties: Mapping[Any, Any], roles: Roles | None = None) -> Any:
    """The model with what its note holds, if `export_for` left one among the `properties`."""
    note = {key: text for key, text in properties.items() if is_note_key(str(key))}
    try:
        if note:
            return apply_note(net, note, 0, roles or {})
    except ParseError as error:
        raise ModelError(str(error)) from None
    return as_diagram(net, roles) if roles else net


def restore_markov(
    variables: Mapping[str, Sequence[Label]], factors: Factors, properties: Mapping[Any, Any]
) -> MarkovNetwork:
    """A Markov network, with the names and labels of the note if there is one."""
    restored = restore(_unlinked(variables), properties).variables
    original = dict(zip(variables, restored.names, strict=True))
    renamed = [([original[name] for name in names], table) for names, table in factors]
    return MarkovNetwork(restored.states, renamed)
