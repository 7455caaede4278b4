"""A chain of hidden nodes that follows the constraints' own contraction, where that is narrow.

Contracting the group's factors one by one gives f = a . b at each cut, where the forward message a
depends on the causes before the cut and the backward message b on those after it. So the function b
-> 1 / (a . b) is all that the earlier causes need to pass on. A hidden node has a state for each of
a few typical messages a. Each message that can come next is replaced by the non-negative blend of
the typical ones that best gives its 1 / (a . b), over sampled b.
"""

import math
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from jaxshield.engine.types import Factor
from jaxshield.reductions import log_of
from jaxshield.shielding.fitted.features import ParentSets
from jaxshield.shielding.fitted.sums import farthest_points
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.hypergraph import Hypergraph
from jaxshield.shielding.groups.rules import enforce
from jaxshield.tracing import concrete

_WIDEST_CUT = 256
"""The most entries of a message."""
_BLENDED = 12
"""How many typical messages, the nearest ones, go into a blend."""
_TINY = 1e-30
"""A product a . b below this counts as 0."""


class ChainLink(NamedTuple):
    """One factor in a product of matrices, which the row of one parent set picks."""

    parent_set: int
    matrices: np.ndarray
    """(the set's rows, states before, states after)."""


def contraction(parent_sets: ParentSets) -> list[ChainLink] | None:
    """f, up to a constant, as a product of matrices. None if they would be large."""
    problem, count = parent_sets.problem, len(parent_sets.scopes)
    if sum(len(rule.scope) for rule in problem.rules) > _WIDEST_CUT * len(problem.tables):
        return None
    graph = parent_sets.graph(enforce(problem.sizes, problem.rules, chain=True))
    factors, holders = [factor for factor in graph.factors if factor.scope], {}
    for number, factor in enumerate(factors):
        for variable in filter(count.__le__, factor.scope):
            holders.setdefault(variable, []).append(number)
    cuts = Hypergraph([*map(tuple, holders.values())], [graph.sizes[v] for v in holders])
    if cuts.open_states(order := cuts.best_order()).max() > _WIDEST_CUT + 0.5:
        return None
    # Each link takes one factor that reads a parent set, and the factors up to the next such.
    runs: list[list[Factor]] = [[]]
    for factor in map(factors.__getitem__, order):
        if factor.scope[0] < count and any(other.scope[0] < count for other in runs[-1]):
            runs.append([])
        runs[-1].append(factor)
    left, cut, links = (
        Counter({v: len(table_axes) for v, table_axes in holders.items()}),
        list[int](),
        [],
    )
    for run in runs:
        parent_set, shape = min(factor.scope[0] for factor in run), [graph.sizes[v] for v in cut]
        rows, before = parent_sets.heights[parent_set], math.prod(shape)
        product = np.broadcast_to(np.eye(before).reshape(-1, *shape), (rows, before, *shape))
        for scope, table, _ in run:
            left.subtract(scope)
            after = [v for v in dict.fromkeys([*cut, *scope]) if left[v] > 0]
            axis = {v: n for n, v in enumerate(dict.fromkeys([parent_set, -1, *cut, *scope]))}
            old, table_axes, new = ([axis[v] for v in x] for x in (cut, scope, after))
            operands: list[Any] = [product, [0, 1, *old], concrete(table), table_axes, [0, 1, *new]]
            product, cut = np.einsum(*operands), after
        links.append(ChainLink(parent_set, product.reshape(rows, before, -1)))
    return links


def _normalised(messages: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows scaled to a sum of 1, and their sums. Rows of zeros stay."""
    totals = messages.sum(axis=1)
    return messages / np.where(totals > 0, totals, 1)[:, None], totals


class CloneChain(NamedTuple):
    """g as a product of non-negative matrices."""

    parent_sets: ParentSets
    links: list[ChainLink]

    @staticmethod
    def of(
        parent_sets: ParentSets, exact: list[ChainLink], states: np.ndarray, width: int
    ) -> "CloneChain":
        """The chain for 1/f, from the `exact` links of f.

        Args:
            states: of the causes, from which the backward messages b are sampled.
            width: the most states of a hidden node.
        """
        rows, futures = parent_sets.rows(states), [np.ones((len(states), 1))]
        for parent_set, matrices in exact[:0:-1]:
            futures.append(
                _normalised((matrices[rows[parent_set]] @ futures[-1][..., None])[..., 0])[0]
            )
        kept, links = np.ones((1, 1)), []
        for (parent_set, matrices), future in zip(exact, reversed(futures), strict=True):
            messages, totals = _normalised((kept @ matrices).reshape(-1, matrices.shape[2]))
            alive = totals > 0
            chosen, blends = _blends(messages[alive] @ future.T, width)
            weights = np.zeros((len(messages), len(chosen)))
            weights[alive], kept = blends / totals[alive, None], messages[alive][chosen]
            links.append(ChainLink(parent_set, weights.reshape(len(matrices), -1, len(chosen))))
        return CloneChain(parent_sets, links)

    @property
    def note(self) -> str:
        return f"a chain of up to {max(link.matrices.shape[2] for link in self.links)} states"

    def log_g(self, states: np.ndarray) -> np.ndarray:
        """ln g, (states,), at states of the shield nodes."""
        rows, logs = self.parent_sets.rows(states), np.zeros(len(states))
        messages = np.ones((len(states), 1))
        for parent_set, matrices in self.links:
            moved = np.empty((len(states), matrices.shape[2]))
            for row, matrix in enumerate(matrices):
                moved[reads] = messages[reads := rows[parent_set] == row] @ matrix
            messages, totals = _normalised(moved)
            logs += np.log(np.maximum(totals, 1e-300))
        return logs

    def add_to(self, gadget: Gadget) -> None:
        """Add each link as a hidden node with its normalised rows, and findings for their sums."""
        previous: list[int] = []
        for parent_set, matrices in self.links:
            parents = [*self.parent_sets.scopes[parent_set], *previous]
            shape = [gadget.sizes[parent] for parent in parents]
            chances, totals = _normalised(matrices.reshape(-1, matrices.shape[2]))
            chances[totals == 0, 0] = 1
            gadget.weigh("shield", parents, log_of(totals).reshape(shape))
            several = chances.shape[1] > 1
            previous = (
                [gadget.add("clone", parents, chances.reshape(*shape, -1))] if several else []
            )


def _blends(values: np.ndarray, most: int) -> tuple[list[int], np.ndarray]:
    """Choose up to `most` typical messages, and write each message as a blend of them.

    Args:
        values: a . b, (messages, sampled b).

    Returns:
        The positions of those chosen, and weights (messages, chosen) with which the reciprocals of
        their rows add up to about the reciprocal of each row.
    """
    from scipy.optimize import nnls

    logs = np.log(values := np.maximum(values, _TINY))
    logs -= np.median(logs, axis=1, keepdims=True)
    logs = np.clip(logs - np.median(logs, axis=0), -20, 20)
    chosen = farthest_points(logs, most, near=1e-9)
    gaps = (logs[chosen] ** 2).sum(axis=1) - 2 * logs @ logs[chosen].T
    weights = np.zeros_like(gaps)
    for products, row, near in zip(
        values, weights, gaps.argsort(axis=1)[:, :_BLENDED], strict=True
    ):
        # Where a . b is 0, so is f, and any g serves.
        if len(ratios := (products / values[np.take(chosen, near)]).T[products > _TINY]):
            tops = ratios.max(axis=0)
            row[near] = nnls(ratios / tops, np.ones(len(ratios)), maxiter=50 * _BLENDED)[0] / tops
        else:
            row[near[0]] = 1
    return chosen, weights
