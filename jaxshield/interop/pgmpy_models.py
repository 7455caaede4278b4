"""To and from pgmpy's discrete Bayesian and Markov networks."""

from collections.abc import Iterable
from itertools import combinations
from typing import Any

import numpy as np

from jaxshield.errors import ModelError
from jaxshield.formats.writing.exported import ExportedModel
from jaxshield.formats.writing.rules import FormatRules
from jaxshield.interop.conversion import export_for, merged_factors, restore, restore_markov
from jaxshield.model.labels import Label, plain
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.optional import need

_RULES = FormatRules(bool, lambda state: True, is_title=lambda title: False)


def from_pgmpy(model: Any) -> Network | Any:
    """The model of a pgmpy `DiscreteBayesianNetwork` or `DiscreteMarkovNetwork` with its tables.

    Names become text. So do states that are not text, integers or booleans.

    Example:
        >>> from pgmpy.factors.discrete import TabularCPD
        >>> from pgmpy.models import DiscreteBayesianNetwork
        >>> model = DiscreteBayesianNetwork()
        >>> model.add_node("Rain")
        >>> model.add_cpds(TabularCPD("Rain", 2, [[0.2], [0.8]]))
        >>> js.from_pgmpy(model)["Rain"].table.tolist()
        [0.2, 0.8]
    """
    models = need("pgmpy.models", "from_pgmpy", "pgmpy")
    if isinstance(model, models.DiscreteMarkovNetwork):
        return _from_markov(model)
    if not isinstance(model, models.DiscreteBayesianNetwork):
        raise ModelError(
            "from_pgmpy takes a DiscreteBayesianNetwork or a DiscreteMarkovNetwork, not a "
            f"{type(model).__name__}. Continuous and dynamic models are not supported."
        )
    tables = {cpd.variable: cpd for cpd in model.cpds}
    for name, cpd in tables.items():
        if not hasattr(cpd, "cardinality"):
            raise ModelError(f"{name!r} has a {type(cpd).__name__}. Give it a TabularCPD.")
    _check(model)
    nodes = []
    for name in model.nodes:
        cpd = tables[name]
        table = np.moveaxis(np.asarray(cpd.values), 0, -1)
        position = model.nodes[name].get("position")
        states, parents = _labels(cpd.state_names[name]), list(map(str, cpd.variables[1:]))
        nodes.append(Node(str(name), states, parents, table, position=position))
    return restore(Network(nodes), model.graph)


def _check(model: Any) -> None:
    try:
        model.check_model()
    except ValueError as error:
        raise ModelError(f"pgmpy finds this model invalid: {error}. Correct it there.") from None


def _labels(states: Iterable[object]) -> list[Label]:
    return [s if isinstance(s, str | int) else str(s) for s in map(plain, states)]


def _from_markov(model: Any) -> MarkovNetwork:
    _check(model)
    states: dict[object, list[Label]] = {}
    for factor in model.factors:
        for name in factor.variables:
            labels = _labels(factor.state_names[name])
            if states.setdefault(name, labels) != labels:
                raise ModelError(
                    f"The factors list the states of {name!r} in two ways, {states[name]} and "
                    f"{labels}. Give them all the same state_names."
                )
    variables = {str(name): states.get(name, []) for name in model.nodes}
    if len(variables) < len(model.nodes) or not all(variables.values()):
        raise ModelError("Give each variable a factor, and a name that is distinct as text.")
    factors = [(tuple(map(str, f.variables)), np.asarray(f.values)) for f in model.factors]
    return restore_markov(variables, factors, model.graph)


def to_pgmpy(net: Network | MarkovNetwork, *, allow_underflow: bool = False) -> Any:
    """A pgmpy `DiscreteBayesianNetwork` for a network without constraints, or a Markov network.

    pgmpy models hold no findings: pass `dict(net.findings)` as evidence in every query there.

    Args:
        allow_underflow: as in `save`.

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> js.to_pgmpy(js.Network([rain])).get_cpds("Rain").values.tolist()
        [0.2, 0.8]
    """
    models = need("pgmpy.models", "to_pgmpy", "pgmpy")
    from pgmpy.factors.discrete import DiscreteFactor, TabularCPD

    export = export_for(net, "pgmpy", _RULES, allow_underflow)
    markov = isinstance(net, MarkovNetwork)
    model = models.DiscreteMarkovNetwork() if markov else models.DiscreteBayesianNetwork()
    model.add_nodes_from(export.nodes)
    model.graph.update(export.note)
    if isinstance(net, MarkovNetwork):
        for names, table in merged_factors(net, export):
            model.add_edges_from(list(combinations(names, 2)))
            states = _state_names(export, names)
            model.add_factors(DiscreteFactor(list(names), table.shape, table.copy(), states))
        return model
    for name, written in export.nodes.items():
        node = written.original
        model.add_edges_from([(parent, name) for parent in node.parents])
        if node.position:
            model.nodes[name]["position"] = node.position
        *sizes, size = node.table.shape
        values, states = node.table.reshape(-1, size).T, _state_names(export, (name, *node.parents))
        model.add_cpds(TabularCPD(name, size, values, node.parents or None, sizes or None, states))
    return model


def _state_names(export: ExportedModel, names: Iterable[str]) -> dict[str, list[Label]]:
    states = {name: list(export.nodes[name].original.states) for name in names}
    for name, labels in states.items():
        if len(set(labels)) < len(labels):
            raise ModelError(
                f"pgmpy cannot tell True from 1 among the states of {name!r}. Rename one."
            )
    return states
