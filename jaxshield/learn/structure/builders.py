"""Networks that are built straight from the dependence between columns, without a search."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import OptionError, TooLarge, check_share, check_whole
from jaxshield.evidence.cases import Cases
from jaxshield.learn.fitting.fit import fit
from jaxshield.learn.structure.columns import column_numbers, counter_of, states_of, target_number
from jaxshield.learn.structure.measures import all_pairs, one_against
from jaxshield.learn.structure.reading.states import LearnerOptions, read_cases
from jaxshield.model.network import Network
from jaxshield.model.node import Node

MOST_ENTRIES = 2**25
"""The most entries in a learned table."""

# The earlier columns, most dependent first, that `dependency_network` tries as parents.
_CANDIDATES = 32
# Entries in all tables up to which `fit_graph` counts them itself, with no check of memory.
_FEW_ENTRIES = 2**20


def naive_bayes(
    data: Any,
    target: str,
    *,
    pseudocount: Any = 1,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Network:
    """The network in which the target is the only parent of every other column.

    Args:
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`. Any cell
            may be blank. `read_cases` decides the states.
        target: the column to predict.
        pseudocount: as in `fit`.
        ignore: columns to leave out.
        reading: `weights`, `bands` and the options for reading, as in `learn.read_cases`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> net = js.learn.naive_bayes(rows, "A")
        >>> net["C"].parents, net["C"].table.round(2).tolist()
        (('A',), [[0.74, 0.26], [0.26, 0.74]])
    """
    cases = read_cases(data, ignore=ignore, **reading)
    number = target_number(cases, target)
    parents = {n: [number] for n in range(len(cases.names)) if n != number}
    return fit_graph(cases, parents, pseudocount)


def spanning_tree(
    data: Any,
    root: str | None = None,
    *,
    pseudocount: Any = 1,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Network:
    """The tree with the greatest total mutual information (Chow and Liu), fitted.

    Every column is joined to the tree, by an arc of weight 0 if it depends on no other. Among equal
    weights the pair of earlier columns wins.

    Args:
        root: the column without a parent. By default the first.

    The other arguments are those of `naive_bayes`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> [node.parents for node in js.learn.spanning_tree(rows).nodes]
        [(), ('A',), ('B',)]
    """
    cases = read_cases(data, ignore=ignore, **reading)
    weights = all_pairs(cases, range(len(cases.names))).information
    tree = heaviest_tree(weights, _root(cases, root))
    return fit_graph(cases, {child: [parent] for child, parent in tree.items()}, pseudocount)


def tree_augmented(
    data: Any,
    target: str,
    *,
    root: str | None = None,
    pseudocount: Any = 1,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Network:
    """Naive Bayes, plus the features' spanning tree by their dependence given the target.

    Args:
        root: the column whose only parent is the target. By default the first that is not it.

    The other arguments are those of `naive_bayes`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> [node.parents for node in js.learn.tree_augmented(rows, "A").nodes]
        [(), ('A',), ('A', 'B')]
    """
    cases = read_cases(data, ignore=ignore, **reading)
    number = target_number(cases, target)
    features = [n for n in range(len(cases.names)) if n != number]
    if root is not None and _root(cases, root) == number:
        raise OptionError(f"root={root!r} is the target. Name another column, or none.")
    parents = {feature: [number] for feature in features}
    if features:
        first = 0 if root is None else features.index(_root(cases, root))
        weights = all_pairs(cases, features, [number]).information
        for child, parent in heaviest_tree(weights, first).items():
            parents[features[child]].append(features[parent])
    return fit_graph(cases, parents, pseudocount)


def dependency_network(
    data: Any,
    *,
    root: str | None = None,
    max_parents: int = 3,
    significance: float = 0.01,
    pseudocount: Any = 1,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Network:
    """The network with every arc of significant dependence, loops and all, under a cap on parents.

    Columns are taken in the order of their spanning tree. Each gains parents from the earlier ones,
    for as long as one is significant given the parents that it has.

    Args:
        root: the first column of that order, which has no parent.
        max_parents: the most parents of a node.
        significance: the chance that a node gains a parent on which it does not depend.

    The other arguments are those of `naive_bayes`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> [node.parents for node in js.learn.dependency_network(rows, root="C").nodes]
        [('B',), ('C',), ()]
    """
    max_parents = check_whole("max_parents", max_parents)
    check_share("significance", significance, 0.01)
    cases = read_cases(data, ignore=ignore, **reading)
    weights = all_pairs(cases, range(len(cases.names))).information
    order = [first := _root(cases, root), *heaviest_tree(weights, first)]
    parents: dict[int, list[int]] = {node: [] for node in order}
    for place, node in enumerate(order):
        earlier = np.array(order[:place], int)
        candidates = earlier[np.argsort(-weights[node, earlier], kind="stable")[:_CANDIDATES]]
        while len(candidates) and len(parents[node]) < max_parents:
            sums = one_against(cases, node, candidates.tolist(), parents[node])
            # A Bonferroni correction, for the `place` earlier columns.
            significant = sums.p_values < significance / place
            if not significant.any():
                break
            # By chance alone an arc gains half its degrees of freedom, which would favour parents
            # with many states. So the gain is penalised, as in AIC.
            best = np.where(significant, sums.gain - sums.freedom, -np.inf).argmax()
            parents[node].append(int(candidates[best]))
            candidates = np.delete(candidates, best)
    return fit_graph(cases, parents, pseudocount)


def heaviest_tree(weights: np.ndarray, root: int) -> dict[int, int]:
    """The maximum spanning tree as `{child: parent}`, parents before their children."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

    pairs = np.triu_indices(len(weights), 1)
    # Ranks break ties in one way on every machine, and none is the 0 that would mean "no edge".
    ranks = np.empty(len(pairs[0]))
    ranks[np.argsort(-weights[pairs].round(13), kind="stable")] = np.arange(1, len(ranks) + 1)
    ends = tuple(end.astype(np.int32) for end in pairs)
    tree = minimum_spanning_tree(csr_array((ranks, ends), shape=weights.shape))
    order, parents = breadth_first_order(tree, root, directed=False)
    return {child: int(parents[child]) for child in order[1:].tolist()}


def check_size(name: str, shape: Sequence[int], remedy: str) -> int:
    """The number of entries in a table of this shape. One that is too large to learn is refused."""
    if (entries := math.prod(shape)) > MOST_ENTRIES:
        raise TooLarge(
            f"The table of {name!r} would have {entries} entries, and the limit is {MOST_ENTRIES}. "
            + remedy
        )
    return entries


def _root(cases: Cases, root: str | None) -> int:
    return 0 if root is None else column_numbers(cases, [root])[0]


def fit_graph(
    cases: Cases, parents: Mapping[int, Sequence[int]], pseudocount: Any, **options: Any
) -> Network:
    """The network over the columns with the arcs `{child: parents}`, by position, fitted to them.

    `pseudocount` and `options` are those of `fit`.
    """
    variables = states_of(cases)
    families = [(*parents.get(number, ()), number) for number in range(len(variables))]
    remedy = "Leave out a column with many states, or merge some of them."
    entries = sum(
        check_size(name, [variables.sizes[n] for n in family], remedy)
        for name, family in zip(variables, families, strict=True)
    )
    # On complete, unweighted data the tables are counted here. That is all that `fit` would do, and
    # setting it up takes longer than the rest of a small search.
    plain = type(pseudocount) in (int, float) and 0 < pseudocount < math.inf
    counted = plain and entries <= _FEW_ENTRIES and cases.weights is None and cases.codes.min() >= 0
    counter, nodes = counter_of(cases), []
    for (name, states), family in zip(variables.items(), families, strict=True):
        table = totals = None
        if counted:
            counts = counter.table(family) + float(pseudocount)
            table = counts / (totals := counts.sum(axis=-1))[..., None]
        above = [cases.names[parent] for parent in family[:-1]]
        nodes.append(Node(name, states, above, table, experience=totals))
    net = Network(nodes)
    return net if counted else fit(net, cases, pseudocount=pseudocount, **options).network
