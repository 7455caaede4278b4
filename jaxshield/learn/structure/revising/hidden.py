"""Hidden nodes that stand for the common cause of dependent children."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple, Unpack

import numpy as np

from jaxshield.errors import ModelError, OptionError, check_whole, listing
from jaxshield.evidence.cases import Cases
from jaxshield.learn.structure.columns import column_numbers, states_of
from jaxshield.learn.structure.measures import all_pairs
from jaxshield.learn.structure.reading.states import LearnerOptions
from jaxshield.learn.structure.revising.holdout import Holdout, clearly_worse
from jaxshield.learn.structure.revising.placement import (
    fit_hidden_node,
    rewired,
    with_cluster_column,
)
from jaxshield.learn.structure.revising.revision import Revision, Step
from jaxshield.model.expansion import fresh_name
from jaxshield.model.network import Network
from jaxshield.model.structure import reach

# The level of the G-test between two siblings, before a Bonferroni correction.
_SIGNIFICANCE = 0.01
_MOST_FIRST_STATES = 48  # The most states of a hidden node before pruning, unless a child has more.


class Siblings(NamedTuple):
    """Children of one parent that all depend on each other given it."""

    strength: float
    """The sum of their pairs' conditional mutual information."""
    names: list[str]


def add_hidden(
    net: Network,
    data: Any,
    target: str | None = None,
    *,
    children: Sequence[str] | None = None,
    parents: Sequence[str] | None = None,
    name: str = "Hidden",
    states: int | None = None,
    threshold: float = 0.01,
    max_hidden: int = 8,
    training: str = "likelihood",
    pseudocount: float = 1,
    seed: int = 0,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Revision:
    """Put hidden nodes between parents and those of their children that depend on each other.

    A hidden node takes over the parents that its children share. It starts with many states, and
    loses the rare ones. It is kept if it raises the likelihood of a held-out quarter of the rows.

    Args:
        net: a naive network, a tree or any other. All its tables are fitted anew.
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`.
        target: a node to predict. A hidden node that clearly harms its prediction is not kept.
        children: place one hidden node above these nodes and keep it, in place of a search.
        parents: with `children`, the parents that it takes over. By default those that all share.
        name: that of the first hidden node. Others get a number added.
        states: the number of states, if it is known.
        threshold: the conditional mutual information, in nats, above which children are dependent.
        max_hidden: the most places to try, the most dependent first.
        training: "likelihood" fits by likelihood alone. The others then refit the hidden nodes and
            their children to minimise a squared error: "backward" that of the target, or else of
            the hidden nodes' parents; "forward" that of their children; "alternating" both in turn.
        pseudocount: a number, as in `fit`.
        seed: for the choice of held-out rows, and for random starts.
        ignore: columns to leave out.
        reading: `weights`, `bands` and the options for reading, as in `learn.read_cases`.

    Example:
        >>> cells = ["0000", "1111"] * 60 + ["0111", "1000"] * 20
        >>> rows = [dict(zip("YABC", row)) for row in cells]
        >>> net = js.learn.add_hidden(js.learn.naive_bayes(rows, "Y"), rows).network
        >>> net["Hidden"].parents, net["A"].parents
        (('Y',), ('Hidden',))
    """
    max_hidden = check_whole("max_hidden", max_hidden)
    states = None if states is None else check_whole("states", states, 2)
    if not (isinstance(threshold, Real) and float(threshold) >= 0):
        raise OptionError(f"threshold must be a number of nats, at least 0, not {threshold!r}.")
    if parents is not None and children is None:
        raise OptionError("parents= is for a hidden node that you place. Name its children= too.")
    holdout = Holdout(
        "add_hidden", net, data, target, training, pseudocount, seed, ignore, **reading
    )
    net, completed = holdout.start, holdout.completed()
    if children is None:
        groups = [
            found.names for found in _dependent_siblings(holdout, completed, threshold)[:max_hidden]
        ]
    else:
        groups = [_names(net, children, "children", least=1)]
    first = scores = holdout.scores(net)
    steps: list[Step] = []
    made: list[str] = []
    for group in groups:
        shared = [p for p in net[group[0]].parents if all(p in net[c].parents for c in group)]
        above = shared if parents is None else _names(net, parents, "parents", least=0)
        new = fresh_name(name, net)
        coded = with_cluster_column(
            completed, new, group, states or _first_states(net, above, group), bool(states)
        )
        links = {c: [new, *(p for p in net[c].parents if p not in above)] for c in group}
        trial = rewired(net, coded, {new: above, **links})
        trial, pruning = fit_hidden_node(holdout, trial, coded, new, prune=states is None)
        found = holdout.scores(trial)
        gain, note = float((found - scores).mean()), f"{len(trial[new].states)} states"
        kept = gain > 0
        if holdout.target is not None:
            now, then = holdout.target_scores(trial), holdout.target_scores(net)
            kept = kept and not clearly_worse(now, then, errors=2)
            note += f", {(now - then).mean():+.4f} for {holdout.target}"
        kept = kept or children is not None
        steps += [Step("hide", (new, *group), gain, kept, note), *(pruning if kept else ())]
        if kept:
            net, scores = trial, found
            made.append(new)
    before, after = float(first.mean()), float(scores.mean())
    return Revision(holdout.finish(net, made), tuple(steps), before, after, hidden=tuple(made))


def merge_hidden(
    net: Network,
    data: Any,
    names: Sequence[str],
    *,
    target: str | None = None,
    name: str | None = None,
    states: int | None = None,
    training: str = "likelihood",
    pseudocount: float = 1,
    seed: int = 0,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Revision:
    """Join hidden nodes into one, which has all their parents and children.

    The merge is made whether or not it gains: its step says which.

    Args:
        names: two or more nodes that the data has no values for.
        name: that of the new node. By default the first of `names`.

    The other arguments are those of `add_hidden`.

    Example:
        >>> cells = ["0000", "1111"] * 60 + ["0111", "1000"] * 20
        >>> rows = [dict(zip("YABC", row)) for row in cells]
        >>> parents = {"Y": [], "G": ["Y"], "H": ["Y"], "A": ["G"], "B": ["G"], "C": ["H"]}
        >>> net = js.Network([js.Node(x, ["0", "1"], above) for x, above in parents.items()])
        >>> merged = js.learn.merge_hidden(net, rows, ["G", "H"], states=2).network
        >>> "H" in merged, merged["C"].parents
        (False, ('G',))
    """
    states = None if states is None else check_whole("states", states, 2)
    holdout = Holdout(
        "merge_hidden", net, data, target, training, pseudocount, seed, ignore, **reading
    )
    net, old = holdout.start, _names(holdout.net, names, "names", least=2)
    _check_mergeable(holdout, old)
    new = old[0] if name is None else fresh_name(name, set(net.names) - set(old))
    spare = fresh_name(new, net)
    coded = with_cluster_column(
        holdout.completed(), spare, old, states or _MOST_FIRST_STATES, bool(states)
    )
    columns = [column for column in coded.names if column not in old]
    labels = {new if c == spare else c: states_of(coded)[c] for c in columns}
    coded = Cases(list(labels), coded.codes[:, column_numbers(coded, columns)], labels)
    links = {new: [p for node in old for p in net[node].parents if p not in old]}
    for node in net.nodes:
        if node.name not in old and set(node.parents) & set(old):
            links[node.name] = [new if parent in old else parent for parent in node.parents]
    if len(links) == 1:
        raise ModelError(f"{listing(old)} have no children, so they explain nothing. Remove them.")
    merged, pruning = fit_hidden_node(
        holdout, rewired(net, coded, links, old), coded, new, states is None
    )
    merged = holdout.fit(merged)
    before, after = (float(holdout.scores(model).mean()) for model in (net, merged))
    note = f"{len(merged[new].states)} states"
    steps = Step("merge", tuple(dict.fromkeys([new, *old])), after - before, True, note), *pruning
    return Revision(holdout.finish(merged, [new]), steps, before, after, hidden=(new,))


def _names(net: Network, names: Any, option: str, least: int) -> list[str]:
    """The distinct nodes that an option names, of which there must be at least `least`."""
    found = [net.names[number] for number in dict.fromkeys(net.variables.select(names))]
    if len(found) < least:
        raise OptionError(f"{option} must list at least {least} of the nodes, not {names!r}.")
    return found


def _check_mergeable(holdout: Holdout, names: list[str]) -> None:
    net = holdout.net
    if observed := [name for name in names if not holdout.is_hidden(name)]:
        raise ModelError(f"The data has values for {listing(observed)}. Name hidden nodes only.")
    numbers = set(net.variables.select(names))
    between = reach(numbers, net.structure.parents) & reach(numbers, net.structure.children)
    if between - numbers:
        through = listing(net.names[number] for number in sorted(between - numbers))
        raise ModelError(
            f"A path leads from one of {listing(names)} to another through {through}, so the "
            "merged node would be its own ancestor. Merge other nodes, or those on the path too."
        )


def _first_states(net: Network, parents: Sequence[str], children: Sequence[str]) -> int:
    """The number of states to start from: twice as many as any neighbour could call for."""
    above = math.prod(len(net[parent].states) for parent in parents)
    below = [len(net[child].states) for child in children]
    return min(2 * max(above, *below, len(children), 4), max(_MOST_FIRST_STATES, *below))


def _dependent_siblings(holdout: Holdout, completed: Cases, threshold: float) -> list[Siblings]:
    """Disjoint sets of siblings that all depend on each other given a parent, strongest first.

    Nodes without parents count as siblings too. Pairs that an arc already joins do not count.
    """
    net, found = holdout.net, []
    families: dict[str | None, list[str]] = {}
    for node in net.nodes:
        if not holdout.is_hidden(node.name):
            for parent in node.parents or [None]:
                families.setdefault(parent, []).append(node.name)
    for parent, names in families.items():
        if len(names) < 2:
            continue
        given = [] if parent is None else column_numbers(completed, [parent])
        sums = all_pairs(completed[holdout.fitted], column_numbers(completed, names), given)
        significant = sums.p_values < _SIGNIFICANCE / (len(names) - 1)
        strength = np.where(significant & (sums.information > threshold), sums.information, 0)
        place = {name: number for number, name in enumerate(names)}
        for name, number in place.items():
            linked = [place[other] for other in (name, *net[name].parents) if other in place]
            strength[number, linked] = strength[linked, number] = 0
        found += _cliques(strength, names)
    taken: set[str] = set()
    separate = []
    for siblings in sorted(found, reverse=True):
        if taken.isdisjoint(siblings.names):
            separate.append(siblings)
            taken.update(siblings.names)
    return separate


def _cliques(strength: np.ndarray, names: Sequence[str]) -> list[Siblings]:
    """Disjoint cliques in a matrix of dependences, which this overwrites.

    Each starts from the strongest pair that is left, and greedily adds whatever depends on all its
    members.
    """
    found = []
    while strength.any():
        members = [int(end) for end in np.unravel_index(strength.argmax(), strength.shape)]
        while (weakest := strength[members].min(axis=0)).any():
            members.append(int(weakest.argmax()))
        total = float(strength[np.ix_(members, members)].sum() / 2)
        found.append(Siblings(total, [names[member] for member in sorted(members)]))
        strength[members] = strength[:, members] = 0
    return found
