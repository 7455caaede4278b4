"""Which entries of a tree's tensors can be nonzero, and which products make each of them."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.leaves import Leaf, Source
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.tree import NOTHING
from jaxshield.engine.types import Scope


class Support(NamedTuple):
    """The entries of a tensor that can be nonzero, by their flat positions."""

    scope: Scope
    positions: np.ndarray


class StepTerms(NamedTuple):
    """The products of a step: entry `result[i]` gains entry `left[i]` times entry `right[i]`."""

    result: np.ndarray
    left: np.ndarray
    right: np.ndarray


class OverBudget(Exception):
    """The plan has more nonzero products than were allowed, or otherwise has no circuit."""


SCALAR = Support((), np.zeros(1, np.int64))


def find_terms(
    plan: Plan, budget: float, core: Core | None
) -> tuple[list[Support], list[StepTerms], list[np.ndarray]]:
    """For each tensor its support, for each step its terms, and which entries reach a root.

    The core's own steps get no terms.
    """
    tree, inner = plan.tree, core.inner if core else ()
    if sum(tree.volumes[: len(plan.leaves)]) > 20 * budget:
        raise OverBudget
    supports = [_leaf_support(plan, leaf) for leaf in plan.leaves]
    terms = []
    for step in tree.steps:
        if step.result in inner:
            supports.append(Support((), none := np.zeros(0, np.int32)))
            terms.append(StepTerms(none, none, none))
            continue
        left, right = supports[step.left], SCALAR if step.right == NOTHING else supports[step.right]
        scope = tuple(v for v in dict.fromkeys(left.scope + right.scope) if v not in step.dropped)
        support, products = _join(left, right, scope, plan.sizes, budget)
        budget -= len(products.result)
        supports.append(support)
        terms.append(products)
    useful = [np.zeros(len(support.positions), bool) for support in [*supports, SCALAR]]
    for root in tree.roots + (core.boundary if core else []):
        useful[root][:] = True
    for number, step in reversed(list(enumerate(tree.steps))):
        if not useful[step.result].all():
            kept = useful[step.result][terms[number].result]
            terms[number] = StepTerms(*(entries[kept] for entries in terms[number]))
        useful[step.left][terms[number].left] = True
        useful[step.right][terms[number].right] = True
    return supports, terms, useful


def boundary_places(core: Core, supports: list[Support]) -> dict[int, np.ndarray]:
    """For each tensor of a core's boundary, where its support lies in the boundary's vector."""
    return {
        tensor: start + project(supports[tensor], core.axes(tensor), core.plan.sizes)
        for tensor, start in zip(core.boundary, core.whole_starts, strict=False)
    }


def project(support: Support, onto: Scope, sizes: list[int], but: Scope = ()) -> np.ndarray:
    """For each entry of a support, its flat position in an array over the variables `onto`.

    Variables that the support lacks, and those in `but`, count as being in state 0.
    """
    strides, stride = {}, 1
    for variable in reversed(onto):
        strides[variable] = 0 if variable in but else stride
        stride *= sizes[variable]
    axes = tuple([(sizes[variable], strides.get(variable, 0)) for variable in support.scope])
    return _translate(support.positions, axes)


def _translate(positions: np.ndarray, axes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Flat positions under other strides, looked up a few axes at a time.

    Args:
        axes: the size and the new stride of each axis.
    """
    split, volume = len(axes), 1
    while split and (volume == 1 or volume * axes[split - 1][0] <= 4096):
        split -= 1
        volume *= axes[split][0]
    if not split:
        return _lookup(axes)[positions]
    high = positions // volume
    return _translate(high, axes[:split]) + _lookup(axes[split:])[positions - high * volume]


@lru_cache(maxsize=1024)
def _lookup(axes: tuple[tuple[int, int], ...]) -> np.ndarray:
    """`_translate` of every position."""
    table = np.zeros(1, np.int64)
    for size, stride in axes:
        table = (table[:, None] + np.arange(size) * stride).ravel()
    return table


def stable_order(keys: np.ndarray) -> np.ndarray:
    """`argsort`, stable. Sorting keys and positions as one integer is several times faster."""
    bits = len(keys).bit_length()
    if len(keys) < 512 or int(keys.max()) >> (62 - bits):
        return keys.argsort(kind="stable")
    packed = keys.astype(np.int64) << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def firsts(keys: np.ndarray) -> np.ndarray:
    """Which of the sorted keys differ from the one before."""
    new = np.empty(len(keys), bool)
    new[:1] = True
    np.not_equal(keys[1:], keys[:-1], out=new[1:])
    return new


def _leaf_support(plan: Plan, leaf: Leaf) -> Support:
    """A leaf's entries that can be nonzero, for any states of its sliced variables."""
    if leaf.source is not Source.TABLE or plan.task.at_zeros:
        return Support(leaf.scope, np.arange(plan.tree.volume(leaf.scope)))
    nonzero = plan.view(leaf, plan.structure.part(plan.structure.nonzero, leaf.number))
    if leaf.sliced:
        nonzero = nonzero.any(axis=tuple(range(len(leaf.scope), nonzero.ndim)))
    return Support(leaf.scope, np.flatnonzero(nonzero))


def _join(
    a: Support, b: Support, scope: Scope, sizes: list[int], budget: float
) -> tuple[Support, StepTerms]:
    """The support and terms of a sparse contraction down to `scope`, by a sort-merge join.

    Each entry of `a` is paired with those of `b` that agree with it on the shared variables. The
    terms are sorted by the entry that they add to.
    """
    shared = tuple([variable for variable in a.scope if variable in b.scope])
    a_keys, b_keys = project(a, shared, sizes), project(b, shared, sizes)
    b_order = stable_order(b_keys)
    if (volume := math.prod([sizes[variable] for variable in shared])) <= 4 * len(a_keys) + 4096:
        per_key = np.bincount(b_keys, minlength=volume)
        stops, counts = per_key.cumsum()[a_keys], per_key[a_keys]
    else:
        ordered = b_keys[b_order]
        stops = ordered.searchsorted(a_keys, "right")
        counts = stops - ordered.searchsorted(a_keys)
    ends = counts.cumsum()
    total = ends[-1] if len(ends) else 0
    if total > budget:
        raise OverBudget
    left = np.arange(len(counts), dtype=np.int32).repeat(counts)
    right = b_order.astype(np.int32)[np.arange(total) + (stops - ends).repeat(counts)]
    targets = project(a, scope, sizes)[left] + project(b, scope, sizes, but=shared)[right]
    order = stable_order(targets)
    targets = targets[order]
    new = firsts(targets)
    result = new.cumsum(dtype=np.int32) - 1
    return Support(scope, targets[new]), StepTerms(result, left[order], right[order])
