"""Putting a hidden node into a network: guessing its states, fitting it, and pruning its states."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jaxshield.engine.runtime.chunks import distinct_rows
from jaxshield.evidence.cases import Cases
from jaxshield.inference.marginals import marginals
from jaxshield.learn.structure.builders import check_size
from jaxshield.learn.structure.columns import column_numbers, states_of
from jaxshield.learn.structure.revising.holdout import Holdout, clearly_worse
from jaxshield.learn.structure.revising.revision import Step
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.tracing import concrete

# States of a hidden node with a smaller share of the cases are all removed in one step.
_RARE = 0.005
_UNIFORM_SHARE = 0.1  # The weight of the uniform distribution that is mixed into the first tables.
_NEGLIGIBLE = 0.001  # A loss of held-out score, in nats a row, that is no reason to keep a state.


def with_cluster_column(
    cases: Cases, name: str, sources: Sequence[str], most: int, pad: bool = False
) -> Cases:
    """The cases with a new column `name`, a first guess at a hidden cause of the columns `sources`.

    The rows are clustered by their values in `sources`, around up to `most` centres. Each next
    centre is the pattern with the greatest frequency times Hamming distance from the centres so
    far. If no more patterns occur than that, each gets its own state. `pad` adds unused states up
    to `most`.
    """
    codes = cases.codes[:, column_numbers(cases, sources)]
    first, kinds = distinct_rows(concrete(codes))
    patterns, counts = codes[first], np.bincount(kinds)
    nearest, distance = np.zeros(len(first), int), np.full(len(first), len(sources) + 1)
    # A pattern with blanks becomes a centre only if the complete ones leave some rows far off.
    worth, states = counts * np.where(patterns.min(axis=1) < 0, 1e-3, 1), 0
    while states < most and distance.any():
        typical = patterns[(worth * distance).argmax()]
        apart = ((patterns != typical) & (patterns >= 0)).sum(axis=1)
        nearest[apart < distance] = states
        distance, states = np.minimum(distance, apart), states + 1
    labels = {**states_of(cases), name: range(most if pad else states)}
    column = nearest[kinds].astype(np.min_scalar_type(-most - 1))
    return Cases(list(labels), np.column_stack([cases.codes, column]), labels)


def rewired(
    net: Network,
    completed: Cases,
    parents: Mapping[str, Iterable[str]],
    removed: Iterable[str] = (),
) -> Network:
    """The network with new `parents` for some nodes, which are left without tables.

    A name that is not in the network becomes a node, with its states from `completed`.
    """
    states, nodes = states_of(completed), {node.name: node for node in net.nodes}
    for name in removed:
        del nodes[name]
    for name, listed in parents.items():
        above = list(dict.fromkeys(listed))
        shape = [len(states[other]) for other in (*above, name)]
        check_size(name, shape, "Give hidden nodes fewer states, or start from fewer arcs.")
        node = nodes.get(name) or Node(name, states[name])
        nodes[name] = node.replace(parents=above, table=None)
    return net.replace(nodes=nodes.values(), helpers=net.helpers & nodes.keys())


def fit_hidden_node(
    holdout: Holdout, net: Network, completed: Cases, name: str, prune: bool
) -> tuple[Network, list[Step]]:
    """Fit the tables of a new hidden node and its children. Returns the network, and the prunings.

    Only those nodes and their parents take part, so the size of the rest costs nothing. With
    `prune`, states are removed step by step until the held-out score is three standard errors below
    the best. The result has the fewest states that score within one standard error of the best.

    Args:
        completed: the data with a first guess at the hidden node, which gives the starting tables.
    """
    children = [node.name for node in net.nodes if name in node.parents]
    own = [name, *children]
    context = dict.fromkeys(p for node in own for p in net[node].parents if p not in own)
    part = Network([*(Node(p, net[p].states) for p in context), *(net[node] for node in own)])
    part = holdout.fit(part, completed, iterations=0)
    # The guess is a function of the children, so its counts give tables of nearly 0 and 1, from
    # which EM would hardly move.
    part = _with_nodes(part, [_smoothed(part[child]) for child in children])
    shown = [other for other in completed.names if other != name]
    cases = Cases(shown, completed.codes[:, column_numbers(completed, shown)], completed.states)
    candidates = [holdout.fit(part, cases)]
    scores = [holdout.scores(candidates[0], cases)]
    while prune and len(candidates[-1][name].states) > 2 and _near_best(scores, -1, errors=3):
        smaller = _without_rare(candidates[-1], name, children, holdout, cases)
        candidates.append(holdout.fit(smaller, cases))
        scores.append(holdout.scores(candidates[-1], cases))
    chosen = max(n for n in range(len(candidates)) if _near_best(scores, n, errors=1))
    steps = []
    for number in range(1, len(candidates)):
        gain = float((scores[number] - scores[number - 1]).mean())
        more, fewer = (len(model[name].states) for model in candidates[number - 1 : number + 1])
        note = f"from {more} states to {fewer}"
        steps.append(Step("prune", (name,), gain, number <= chosen, note))
    return _with_nodes(net, [candidates[chosen][node] for node in own]), steps


def _near_best(scores: list[np.ndarray], number: int, errors: float) -> bool:
    """Whether one candidate's held-out scores are within so many standard errors of the best."""
    return not clearly_worse(scores[number] + _NEGLIGIBLE, max(scores, key=np.mean), errors)


def _with_nodes(net: Network, nodes: Iterable[Node]) -> Network:
    changed = {node.name: node for node in nodes}
    return net.replace(nodes=[changed.get(node.name, node) for node in net.nodes])


def _smoothed(node: Node) -> Node:
    return node.replace(table=(1 - _UNIFORM_SHARE) * node.table + _UNIFORM_SHARE / len(node.states))


def _without_rare(
    net: Network, name: str, children: Sequence[str], holdout: Holdout, cases: Cases
) -> Network:
    """The network with the rarest states of a hidden node merged into others.

    A quarter of the states go, or all below `_RARE` if those are more. Each is merged into the
    remaining state with the most similar rows in the children's tables, by Bhattacharyya
    coefficient.
    """
    others = [column for column in cases.names if column not in net]
    shares = marginals(net, cases[holdout.fitted], nodes=name, ignore=others)[name].mean(axis=0)
    size = len(shares)
    leaving = min(max(math.ceil(size / 4), int((shares < _RARE).sum())), size - 2)
    kept = np.sort(np.argsort(-shares, kind="stable")[: size - leaving])
    axes = {child: net[child].parents.index(name) for child in children}
    tables = {child: np.moveaxis(net[child].table, axis, -1) for child, axis in axes.items()}
    roots = np.sqrt(np.vstack([table.reshape(-1, size) for table in tables.values()]))
    successors = (roots.T @ roots[:, kept]).argmax(axis=1)
    successors[kept] = np.arange(len(kept))
    joined = np.eye(len(kept))[successors]
    mixing = joined * (shares[:, None] + 1e-12)
    mixing /= mixing.sum(axis=0)
    nodes = [net[name].replace(states=range(len(kept)), table=net[name].table @ joined)]
    for child, table in tables.items():
        nodes.append(net[child].replace(table=np.moveaxis(table @ mixing, -1, axes[child])))
    return _with_nodes(net, nodes)
