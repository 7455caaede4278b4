"""To and from pyAgrum's Bayesian networks, Markov random fields and influence diagrams.

pyAgrum lists a tensor's variables from the last axis of its array to the first.
"""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, TooLarge, listing
from jaxshield.formats.common import agrum
from jaxshield.formats.common.diagrams import CHANCE, DECISION, UTILITY, UTILITY_STATES
from jaxshield.formats.common.levels import Levels, rising, with_numbers
from jaxshield.formats.common.limits import MAX_ENTRIES
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.interop.conversion import export_for, merged_factors, restore, restore_markov
from jaxshield.model.bands import bands_of, given_values
from jaxshield.model.details import Details
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.labels import Label
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.optional import need
from jaxshield.text import notify

_NO_NAME = ("no_name", "fastPrototype")
"""What pyAgrum calls a model that was given no name."""


def from_pyagrum(model: Any) -> Network | Any:
    """The `Network` of a pyAgrum `BayesNet`, or the `MarkovNetwork` of a `MarkovRandomField`.

    An `InfluenceDiagram` is converted too. pyAgrum solves one as `decide(..., memory="limited")`.

    Range and integer variables get integer states, and all others their labels as text.
    Discretised variables get `Bands`, and numerical ones `values`.
    Descriptions become titles. Noisy and aggregator nodes become plain tables.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> bn = js.to_pyagrum(js.Network([rain]))
        >>> bn.cpt("Rain")[:] = [0.3, 0.7]
        >>> js.from_pyagrum(bn)["Rain"].table.tolist()
        [0.3, 0.7]
    """
    gum = _pyagrum("from_pyagrum")
    kinds = ("BayesNet", "MarkovRandomField", "InfluenceDiagram")
    if not (kind := next((k for k in kinds if isinstance(model, _class(gum, k))), None)):
        raise ModelError(
            f"from_pyagrum takes a BayesNet, a MarkovRandomField or an InfluenceDiagram, not a "
            f"{type(model).__name__}."
        )
    variables = [model.variable(number) for number in sorted(model.nodes())]
    properties = {key: model.property(key) for key in model.properties()}
    if kind == "MarkovRandomField":
        tensors = [model.factor(scope) for scope in sorted(model.factors(), key=sorted)]
        factors = [(tensor.names[::-1], _array(tensor)) for tensor in tensors]
        return restore_markov({v.name(): _states(gum, v) for v in variables}, factors, properties)
    nodes, roles, diagram = [], {}, kind == "InfluenceDiagram"
    for variable in variables:
        name, title = variable.name(), variable.description()
        title = title if title not in ("", name) else None
        if diagram and model.isDecisionNode(name):
            parents = [model.variable(parent).name() for parent in sorted(model.parents(name))]
            nodes.append(Node(name, _states(gum, variable), parents, title=title))
            roles[name] = None
            continue
        utility = diagram and model.isUtilityNode(name)
        tensor = model.utility(name) if utility else model.cpt(name)
        if np.prod(tensor.shape, dtype=float) > MAX_ENTRIES:
            raise TooLarge(
                f"The table of {name!r} has more than {MAX_ENTRIES:,} entries. Convert the model "
                "without it, and add it with noisy_or or noisy_max."
            )
        # toarray() gives uninitialised memory for a noisy or aggregator node, so copy it first.
        plain = gum.Tensor()
        for axis in tensor.variablesSequence():
            plain.add(axis)
        table = _array(plain.fillWith(tensor))
        if utility:
            roles[name], table = table[..., 0], None
        states = UTILITY_STATES if utility else _states(gum, variable)
        nodes.append(Node(name, states, tensor.names[:0:-1], table, title=title))
    name = properties.get("name")
    details = Details(name=name) if name and name not in _NO_NAME else None
    return restore(Network(nodes, details=details), properties, roles)


def _without_deprecations() -> AbstractContextManager[Any]:
    """Hides pyAgrum's uses of deprecated features, which a user can do nothing about."""
    return warnings.catch_warnings(action="ignore", category=DeprecationWarning)


def _array(tensor: Any) -> np.ndarray:
    with _without_deprecations():  # It assigns to an array's shape, deprecated in NumPy 2.5.
        return tensor.toarray()


def _pyagrum(caller: str) -> Any:
    """The package. Its import warns of a deprecation, and crashes if warnings are errors."""
    with _without_deprecations():
        return need("pyagrum", caller, "pyagrum")


def _class(gum: Any, name: str) -> Any:
    """A class of pyAgrum, by name. Some are imported on first use, with the same danger."""
    with _without_deprecations():
        return getattr(gum, name)


def _states(gum: Any, variable: Any) -> tuple[Label, ...]:
    """The labels of a pyAgrum variable, with its bands or values."""
    kind, labels = variable.varType(), variable.labels()
    if kind in (gum.VarType_RANGE, gum.VarType_INTEGER):
        return tuple(map(int, labels))
    if kind == gum.VarType_DISCRETIZED:
        return with_numbers(labels, *agrum.banded(variable.ticks(), variable.isEmpirical()))
    numerical = kind == gum.VarType_NUMERICAL
    return with_numbers(labels, None, variable.numericalDomain() if numerical else None)


def _numeric(gum: Any, states: Sequence[Label]) -> Any:
    """A numeric pyAgrum variable, named "x", for these states. None if they must stay labels."""
    whole = [label for label in states if type(label) is int and abs(label) < 2**31]
    if len(whole) == len(states) > 1 and rising(whole) and not bands_of(states):
        if whole[-1] - whole[0] < len(whole):
            return gum.RangeVariable("x", "", whole[0], whole[-1])
        return gum.IntegerVariable("x", "", whole)
    if not (domain := agrum.domain(states)):
        return None
    values = None if bands_of(states) else given_values(states)
    return (
        gum.NumericalDiscreteVariable("x", "", values) if values else gum.fastVariable("x" + domain)
    )


def _rules(gum: Any) -> FormatRules:
    """What a pyAgrum model can hold. Levels and labels are found by making the variable."""

    def numbers(node: Node) -> Levels:
        variable = _numeric(gum, node.states)
        states = () if variable is None else _states(gum, variable)
        return bands.edges if (bands := bands_of(states)) else None, given_values(states)

    def implied_labels(node: Node) -> Sequence[str] | None:
        return None if (variable := _numeric(gum, node.states)) is None else variable.labels()

    return FormatRules(
        str.isprintable,
        str.isprintable,
        holds_decisions=True,
        fields={"name"},
        numbers=numbers,
        implied_labels=implied_labels,
    )


def to_pyagrum(
    net: Network | MarkovNetwork | InfluenceDiagram, *, allow_underflow: bool = False
) -> Any:
    """A pyAgrum `BayesNet`, `MarkovRandomField` or `InfluenceDiagram`. Constraints are refused.

    Rising integers, and bands and values whose states have no names, become its numeric variables.
    Labels become text, because pyAgrum reads an integer as a position. Its models hold no
    findings: enter those of `net.findings`, as text, in every inference there.

    Args:
        allow_underflow: as in `save`.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> bn = js.to_pyagrum(js.Network([rain]))
        >>> bn.cpt("Rain").tolist()
        [0.2, 0.8]
    """
    gum = _pyagrum("to_pyagrum")
    export = export_for(net, "pyAgrum", _rules(gum), allow_underflow)
    if export.renamed:
        notify("The pyAgrum model spells some names otherwise: %s.", listing(export.renamed))
    if isinstance(net, InfluenceDiagram):
        model = _class(gum, "InfluenceDiagram")()
        add = {
            CHANCE: model.addChanceNode,
            DECISION: model.addDecisionNode,
            UTILITY: model.addUtilityNode,
        }
    else:
        model = _class(gum, "MarkovRandomField" if isinstance(net, MarkovNetwork) else "BayesNet")()
        add = {CHANCE: model.add}
    for name, node in export.nodes.items():
        if node.kind == UTILITY:
            variable = gum.LabelizedVariable(name, "", 1)
        elif node.named:
            variable = gum.LabelizedVariable(name, "", list(node.states))
        else:
            variable = _numeric(gum, node.original.states)
            variable.setName(name)
        variable.setDescription(node.title or name)
        add[node.kind](variable)
    if export.details.name:
        model.setProperty("name", export.details.name)
    if isinstance(net, MarkovNetwork):
        for names, table in merged_factors(net, export):
            model.addFactor(list(names[::-1])).fillWith(table.ravel().tolist())
    else:
        for name, node in export.nodes.items():
            for parent in reversed(node.parents):
                model.addArc(parent, name)
            if node.kind != DECISION:
                tensor = model.cpt(name) if node.kind == CHANCE else model.utility(name)
                tensor.fillWith(node.table.ravel().tolist())
    for key, text in export.note.items():
        model.setProperty(key, text)
    return model
