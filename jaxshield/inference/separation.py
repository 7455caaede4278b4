"""Whether the graph alone makes some nodes independent of others."""

from collections.abc import Collection, Container, Sequence
from typing import Any

from jaxshield.inference.query import check_model
from jaxshield.lowering.graphs import Model
from jaxshield.model.network import Network
from jaxshield.model.structure import children_of
from jaxshield.shielding.groups.membership import groups_of


def independent(net: Model, a: Any, b: Any, given: Any = ()) -> bool:
    """Whether `a` and `b` are d-separated by the nodes `given` and the network's findings.

    True is a guarantee of independence, whatever the tables hold. False means that the graph does
    not give one. A constrained group counts as one node whose parents are its shield nodes. In a
    `MarkovNetwork`, `given` must block every path through the factors.

    Args:
        a: a name or a list of names. So are `b` and `given`; a `{name: label}` gives its names.

    Example:
        >>> yn = ["yes", "no"]
        >>> flu = js.Node("Flu", yn, table=[0.1, 0.9])
        >>> fever = js.Node("Fever", yn, ["Flu"], [[0.9, 0.1], [0.05, 0.95]])
        >>> cough = js.Node("Cough", yn, ["Flu"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.Network([flu, fever, cough])
        >>> js.independent(net, "Fever", "Cough")
        False
        >>> js.independent(net, "Fever", "Cough", given="Flu")
        True
    """
    model = check_model(net)
    first, second, seen = (model.variables.select(names) for names in (a, b, given))
    parents, always = _arcs(model)
    observed = {*seen, *always}
    reached = {node for node, _ in bayes_ball(first, parents, children_of(parents), observed)}
    return reached.isdisjoint(set(second) - observed)


def _arcs(model: Model) -> tuple[list[Sequence[int]], list[int]]:
    """The parents in a directed graph that has the model's independences, and its observed nodes.

    The model's own nodes come first. A factor of a Markov network becomes an observed child of its
    variables. A group gets a node for its joint state, between its shield nodes and its members.
    """
    select, count = model.variables.select, len(model.names)
    if not isinstance(model, Network):
        factors = [select(names) for names, _ in model.factors]
        return [*[()] * count, *factors], list(range(count, count + len(factors)))
    parents: list[Sequence[int]] = list(model.structure.parents)
    observed = list(select(model.findings))
    for group in groups_of(model):
        # Each member shows one part of the group's joint state, so it blocks only its own arcs.
        for member in group.members:
            parents[member] = (len(parents),)
        parents.append(group.shield)
        if model.unsatisfiable == "exclude":  # That acts as an observed child of the shield nodes.
            observed.append(len(parents))
            parents.append(group.shield)
    return parents, observed


def bayes_ball(
    starts: Collection[int],
    parents: Sequence[Sequence[int]],
    children: Sequence[Sequence[int]],
    observed: Container[int],
) -> set[tuple[int, bool]]:
    """The visits of the Bayes-ball algorithm (Shachter, 1998), as (node, whether from a child).

    An unobserved node is visited if and only if it is d-connected to one of `starts`.
    """
    pending = [(node, True) for node in starts]
    visited = set(pending)
    for node, from_child in pending:
        hidden = node not in observed
        moves = [(child, False) for child in children[node]] if hidden else []
        if from_child == hidden:
            moves += [(parent, True) for parent in parents[node]]
        pending += (fresh := [move for move in moves if move not in visited])
        visited.update(fresh)
    return visited
