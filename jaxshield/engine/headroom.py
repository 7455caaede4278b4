"""A bound on the sums that a pass over some factors can make, for the check for underflow."""

import math
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from jaxshield.engine.types import Scope
from jaxshield.tracing import Array, is_traced

_WORTH_TIGHTENING = 500, 20_000
"""The loose bounds, in nats, that are worth tightening. Below this range plain floats serve anyway,
and above it they hardly ever do.
"""
_ROUNDING_STEP = 32
"""Bounds are rounded up to a multiple of so many nats, so that similar graphs share plans."""


def headroom_of(sizes: Sequence[int], factors: Sequence[tuple[Scope, Array]]) -> float:
    """ln of a bound on any sum over a product of these factors, whose entries are at most 1.

    Summing a variable out multiplies the bound by its size. If a factor has it as its last axis, as
    a conditional table does, the largest sum along that axis serves instead. That needs an order in
    which each such variable is summed before the others of its factor.
    """
    logs = [math.log(size) for size in sizes]
    if not _WORTH_TIGHTENING[0] < (loose := sum(logs)) < _WORTH_TIGHTENING[1]:
        return loose
    parents: dict[int, Scope] = {}
    for scope, table in factors:
        if scope and not is_traced(table):
            log = math.log(max(table.sum(axis=-1).max(), 1))
            if log < logs[scope[-1]]:
                logs[scope[-1]], parents[scope[-1]] = log, scope[:-1]
    try:
        TopologicalSorter(parents).prepare()
    except CycleError:
        return loose
    return min(loose, _ROUNDING_STEP * math.ceil(sum(logs) / _ROUNDING_STEP + 1e-9))
