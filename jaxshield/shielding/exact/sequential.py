"""The clique and the chain: new tables for the members, and no findings (thesis, 3 and 4.1).

Both write P(members | shield nodes) as one table after another, by bucket elimination. Going
backwards, each table is the product of all factors that hold its node, divided by that product's
sum over the node. The sum passes on to the earlier nodes, and what is left at the end is f.
"""

import math
from functools import reduce

import numpy as np

from jaxshield.engine.kernels.arithmetic import Tensor, Wide, broadcastable
from jaxshield.engine.types import Factor, Scope
from jaxshield.errors import ShieldError, TooLarge
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.groups.room import reserve
from jaxshield.shielding.groups.rules import enforce
from jaxshield.tracing import concrete

_MOST_ENTRIES = 2**24
"""The most entries of one new table."""
_TINY = np.finfo(float).tiny
_WIDE = Wide(np, np.float64)
"""Arithmetic with a separate exponent for each entry, so that products cannot underflow."""


def clique(problem: Problem) -> ShieldForm:
    """Each member gets the earlier ones as parents, and the shield nodes of the later ones."""
    rules = enforce(problem.sizes, problem.rules, chain=True)
    order = list(range(problem.inputs, len(rules.sizes)))
    return ShieldForm(
        "clique", Gadget(problem.sizes), tables=_rewrite(problem, rules, order, "clique")
    )


def chain(problem: Problem) -> ShieldForm:
    """As `clique`, but counters between the members stand in for the earlier ones."""
    rules = enforce(problem.sizes, problem.rules, chain=True)
    after = list(range(len(problem.sizes)))
    for helper in rules.hidden:
        after.append(max(after[parent] for parent in helper.parents))
    order = sorted(range(problem.inputs, len(after)), key=after.__getitem__)
    counters = Gadget(problem.sizes)
    for helper in rules.hidden:
        counters.add(*helper)
    return ShieldForm("chain", counters, tables=_rewrite(problem, rules, order, "chain"))


def _rewrite(problem: Problem, rules: Gadget, order: list[int], method: str) -> dict[int, Factor]:
    """The members' new tables, from eliminating the variables in the reverse of `order`.

    Args:
        rules: the gadget that enforces the constraints.
        method: its name, for messages.
    """
    rank = dict.fromkeys(range(problem.inputs), -1) | {v: place for place, v in enumerate(order)}
    factors = *problem.tables, *rules.factors()
    volumes = _volumes([factor.scope for factor in factors], rules.sizes, rank)
    if max(volumes, default=0) > _MOST_ENTRIES:
        raise TooLarge(
            f'The method "{method}" needs a table of more than {_MOST_ENTRIES} entries for '
            f'{problem}. Use method="auto".'
        )
    for volume in volumes:  # Its products have exponents of their own.
        reserve(2 * volume, problem, 'Use method="auto".')
    buckets: list[list[Tensor]] = [[] for _ in range(len(order) + 1)]  # The last takes f.

    def post(tensor: Tensor) -> None:
        buckets[max([rank[v] for v in tensor[1]], default=-1)].append(tensor)

    for factor in factors:
        post((_WIDE.lift(concrete(factor.table)), factor.scope))
    tables = {factor.scope[-1]: factor for factor in problem.tables}
    one = _WIDE.lift(np.ones(())), ()
    for variable in reversed(order):
        bucket = buckets[rank[variable]]
        held = {v for _, scope in bucket for v in scope}
        product = reduce(lambda x, y: _WIDE.contract(x, y, {*x[1], *y[1]}), bucket)
        total = _WIDE.contract(product, one, held - {variable})
        bucket.clear()
        post(total)
        # A node that its parents settle keeps its table: the rules act on those parents.
        if (
            variable in tables
            and np.count_nonzero(concrete(tables[variable].table), axis=-1).max() > 1
        ):
            ratio, axes = _WIDE.contract(product, (_WIDE.inverse(total[0]), total[1]), held)
            scope = (*sorted(held - {variable}), variable)
            table = broadcastable(_WIDE.lower(ratio), axes, scope)
            if np.count_nonzero(table >= _TINY) < np.count_nonzero(ratio[0]):
                raise ShieldError(
                    f'The method "{method}" needs a probability below {_TINY:.0e} for {problem}, '
                    'which a table cannot hold. Use method="auto".'
                )
            unreachable = ~table.any(axis=-1, keepdims=True)
            tables[variable] = Factor(scope, table + unreachable / table.shape[-1], True)
    return tables


def _volumes(scopes: list[Scope], sizes: list[int], rank: dict[int, int]) -> list[int]:
    """The sizes of `_rewrite`'s tables, up to the first that is too large."""
    volumes = []
    held: dict[int, set[int]] = {variable: set() for variable in rank}
    for scope in scopes:
        held[max(scope, key=rank.__getitem__)].update(scope)
    for variable in sorted(rank, key=rank.__getitem__, reverse=True):
        if rank[variable] < 0:
            break
        volumes.append(math.prod([sizes[v] for v in held[variable]]))
        if volumes[-1] > _MOST_ENTRIES:
            break
        if rest := held[variable] - {variable}:
            held[max(rest, key=rank.__getitem__)] |= rest
    return volumes
