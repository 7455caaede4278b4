"""Between constraints and the observed nodes that usually model them."""

import math

import numpy as np

from jaxshield.errors import ModelError, TooLarge, listing
from jaxshield.model.constraints import AnyConstraint, Constraint, at_least_one, count_between
from jaxshield.model.expansion import full_table
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax
from jaxshield.shielding.export.nodes import NetworkBuilder, network_of
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.problem import MOST_STATES
from jaxshield.shielding.groups.room import reserve, room
from jaxshield.tracing import is_traced, namespace


@room()
def condition(net: Network) -> Network:
    """The network with its constraints as plain observed nodes, side effects and all.

    This is the usual model of a constraint, and the right one if the fact was observed and not
    enforced. The original nodes keep their names and tables. The new nodes are its `.helpers`, and
    their observed states are among its `.findings`. A wide count becomes a tree of small counters.

    Example:
        >>> yn = ["yes", "no"]
        >>> keen = js.Node("Keen", yn, table=[0.5, 0.5])
        >>> ann = js.Node("Ann", yn, ["Keen"], table=[[0.8, 0.2], [0.2, 0.8]])
        >>> bob = js.Node("Bob", yn, table=[0.5, 0.5])
        >>> net = js.Network([keen, ann, bob], [js.at_least_one(["Ann", "Bob"], "yes")])
        >>> round(float(js.marginals(net)["Keen", "yes"]), 3)
        0.5
        >>> round(float(js.marginals(js.condition(net))["Keen", "yes"]), 3)
        0.6
    """
    net = network_of(net, "condition")
    if not net.constraints:
        return net
    export = NetworkBuilder(Base.of(net))
    for problem in export.base.problems:
        export.add(problem, problem.constraint)
    return export.network(net.shielded)


def as_constraint(net: Network, node: str, state: Label) -> Network:
    """Turn a childless node into a constraint on its parents, which queries then shield.

    The node is removed, with any finding on it. A deterministic "or" or a `k_of_n` gate becomes a
    count, and any other table a `Constraint` with an axis for each parent.

    Args:
        node: the name of a node that is meant to be always observed.
        state: its observed state. The constraint's weights are P(state | parents).

    Example:
        >>> yn = ["yes", "no"]
        >>> keen = js.Node("Keen", yn, table=[0.5, 0.5])
        >>> ann = js.Node("Ann", yn, ["Keen"], table=[[0.8, 0.2], [0.2, 0.8]])
        >>> taught = js.Node("Taught", yn, ["Ann"], table=[[1, 0], [0.5, 0.5]])
        >>> net = js.Network([keen, ann, taught])
        >>> round(float(js.marginals(net, {"Taught": "yes"})["Keen", "yes"]), 3)
        0.6
        >>> shielded = js.as_constraint(net, "Taught", "yes")
        >>> round(float(js.marginals(shielded)["Keen", "yes"]), 3)
        0.5
    """
    net = network_of(net, "as_constraint")
    number = net.variables.number(node)
    old, code = net.nodes[number], net.variables.code(number, state, ModelError)
    children = [net.names[child] for child in net.structure.children[number]]
    faults = {
        f"has the children {listing(children)}": bool(children),
        "has no parents to constrain": not old.parents,
        "has no table": old.table is None,
        "is named in a constraint": any(old.name in rule.nodes for rule in net.constraints),
    }
    if any(faults.values()):
        raise ModelError(
            f"Node {old.name!r} {next(fault for fault in faults if faults[fault])}. Choose a "
            "childless node with a table over the nodes to constrain."
        )
    if isinstance(old.table, NoisyMax):
        rule = _of_noisy(net, old, code)
    elif isinstance(old.table, KOfN) and len(old.table.others) == 1:
        counted = {
            p: labels for p, labels in zip(old.parents, old.table.labels, strict=True) if labels
        }
        bound = {"low": old.table.k} if code == old.table.negated else {"high": old.table.k - 1}
        rule = count_between(counted, **bound)
    else:
        rule = Constraint(old.parents, full_table(old, net.variables, "Use a count.")[..., code])
    return net.replace(
        nodes=[other for other in net.nodes if other is not old],
        constraints=[*net.constraints, rule],
        findings={name: label for name, label in net.findings.items() if name != old.name},
        helpers=net.helpers - {old.name},
    )


def _of_noisy(net: Network, node: Node, code: int) -> AnyConstraint:
    """The constraint that a noisy node is in state `code`: a count for an "or", else a table."""
    arrays = node.table.leak, *node.table.links
    ranks = np.array(node.table.ranks(node.states))
    lower, reached = ranks < ranks[code], ranks <= ranks[code]
    if reached.all() and not any(map(is_traced, arrays)):
        leak, *links = [array[..., code] for array in arrays]
        if leak == 0 and all(np.isin(link, (0, 1)).all() and link.any() for link in links):
            return at_least_one(
                {
                    parent: [net.variables[parent][state] for state in np.flatnonzero(link)]
                    for parent, link in zip(node.parents, links, strict=True)
                }
            )
    if (entries := math.prod(map(len, node.table.links))) > MOST_STATES:
        raise TooLarge(
            f"Node {node.name!r} has too many parents for a table of weights. Give each parent a "
            "child with its noisy link, and put at_least_one on those children."
        )
    reserve(entries, f"the weights of {node.name!r}", "Give it fewer parents.")
    # The chances that the highest cause so far is below the state, and that it is the state.
    below, equal = arrays[0] @ lower, arrays[0][code]
    outer = namespace(*arrays).tensordot
    for link in arrays[1:]:
        equal = outer(equal, link @ reached, 0) + outer(below, link[:, code], 0)
        below = outer(below, link @ lower, 0)
    return Constraint(node.parents, equal)
