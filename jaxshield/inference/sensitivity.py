"""The derivative of one posterior probability by every table entry."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import accumulate, chain, pairwise, starmap
from typing import Any, Unpack

import numpy as np

from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.seen import always_seen
from jaxshield.engine.types import RowFactors, Rows, Task
from jaxshield.errors import ModelError, ShieldError
from jaxshield.evidence.likelihood import one_of
from jaxshield.inference.advice import EXACT_SHIELDS, OBSERVE, advises
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, check_network, refuse_traced, with_column
from jaxshield.inference.swings import Sensitivity
from jaxshield.lowering.gradients import ByCase, ByTracing, OnEngine, differentiable, groups_for
from jaxshield.model.entries import Block, Distributions, blocks_of, entries_of
from jaxshield.model.expansion import COMPACT
from jaxshield.model.labels import AnyOf, Label
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.tracing import concrete

_Differentiator = OnEngine | ByCase | ByTracing

_DERIVATIVES = Task("derivatives", at_zeros=True, skip_barren=True)
_DIFFERENCE = np.array([1.0, -1.0])
"""Weights for two rows, so that the gradient is that of the first log mass minus the second."""
_TINY = 1e-7
"""Derivatives by entries below this are checked for being mere rounding error."""
_ROUNDING = 64 * np.finfo(float).eps
"""The relative error that a derivative of a log mass may have."""


@advises(evidence=OBSERVE, **EXACT_SHIELDS)
def sensitivity(
    net: Network,
    node: str,
    state: Label | float | AnyOf,
    evidence: Any = None,
    *,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Sensitivity:
    """The derivative of P(`node` = `state` given the evidence) by each entry of each table.

    As an entry moves, the rest of its row varies in proportion, so that the row still sums to 1.
    Where the rest is all zeros, it varies evenly. Shields follow the tables.

    Args:
        state: a label, a number in a band, or `one_of(labels)`.
        evidence: as in `marginals`, and so are the other arguments.

    Returns:
        A `Sensitivity`, `{name: array}`. Each array is shaped like the node's table, after a
        leading axis of rows if the evidence is a table. For a noisy table it is (rows of the table,
        states): the rows of each link in turn, and then the leak. `.swings()` gives the answer
        itself for changed entries.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> js.sensitivity(net, "Rain", "yes", {"Wet": "yes"})["Wet"].round(3)
        array([[ 0.237, -0.237],
               [-2.13 ,  2.13 ]])
    """
    net = check_network(net, "sensitivity")
    target = net.variables.number(node)
    codes = net.variables.codes(target, state, ModelError)
    query = Query(net, evidence, None, options)
    rows, count, quiet = query.rows, query.rows.length, query.options
    refuse_traced("sensitivity", net, rows)
    query.prepare((target,), kept=(target,))
    entries = net.memo.get("sensitivity") or net.memo.setdefault("sensitivity", _Entries(net))
    if count > 1:
        quiet = replace(quiet, progress=False, distributed=False)
    groups, leaves = groups_for(net, rows, (target,)), query.lowered.leaves
    shield = {node for number in groups for node in groups_of(net)[number].shield} - {target}

    def way_for(rows: Rows) -> _Differentiator:
        known = always_seen(rows) & shield if shield else frozenset[int]()
        arguments = net, entries.nodes, groups, known, quiet, _DERIVATIVES, leaves
        return entries.ways.fetch(arguments[2:], differentiable, *arguments)

    shared = None if query.by_pattern else way_for(rows)
    query.check_room(entries.size)
    slopes, log_mass = np.empty((count, entries.size), quiet.dtype), np.empty(count)
    with progress_bar(count, count > 1 and query.options.progress, 0.01 * count) as advance:
        for row in range(count):
            twice = rows.take([row, row])._replace(weights=_DIFFERENCE)
            found = [_gradient(shared or way_for(twice), entries, twice, target, c) for c in codes]
            log_mass[row], gradient = found[0][0], reduce(np.add, [part for _, part in found])
            slopes[row] = entries.covary(gradient[: entries.size])
            advance(1)
    if np.isnan(log_mass).any():
        raise ShieldError(
            "The shield of a wide constraint has no certified derivative at these tables, as they "
            "are too extreme. Compare two calls of marginals on changed tables instead."
        )
    if len(refused := query.impossible_rows(log_mass, impossible)):
        slopes[refused] = np.nan
    name = net.names[target]
    labels = [net.variables[name][code] for code in codes]
    state = one_of(labels) if labels[1:] else labels[0]
    asked = {"node": name, "state": state, "_rows": rows, "_options": quiet}
    return Sensitivity.of(entries.by_name(query.unbatch(slopes)), source=net, **asked)


class _Entries:
    """What `sensitivity` needs of a network's tables, kept between calls.

    Attributes:
        values: all the network's numbers as one vector, as `entries_of` lays them out.
        size: how many of them are table entries. The weights of constraints come after those.
        tiny: the places of the table entries that are above 0 and below `_TINY`.
        ways: the functions that give a gradient by `values`, for recent kinds of evidence.
    """

    def __init__(self, net: Network) -> None:
        self.values = concrete(entries_of(net))
        self.values.flags.writeable = False
        blocks = [block for block in blocks_of(net) if block.node is not None]
        self.size = blocks[-1].span.stop
        self.sizes, self.nodes = net.variables.sizes, {*range(len(net))}
        in_tables = self.values[: self.size]
        self.tiny = np.flatnonzero((in_tables > 0) & (in_tables < _TINY))
        self.covary = _Covariation(in_tables, Distributions.of([x.shape for x in blocks]))
        self.by_name = _Unpacking(net, blocks)
        self.ways: Cache[_Differentiator] = Cache(8)


class _Covariation:
    """Turns partial derivatives into those with the rest of each row varying in proportion.

    For the entry p_i of a row with partial derivatives g, that is g_i minus the mean of the other
    g_j, weighted by p_j, which equals (g_i - sum of p_j g_j over the row) / (1 - p_i). As 1 - p_i
    loses its digits near 1, the g are measured from that of the row's largest entry, and that entry
    takes the weighted mean directly.
    """

    def __init__(self, values: np.ndarray, rows: Distributions) -> None:
        self._starts, self._lengths = starts, lengths = rows.starts, rows.lengths
        largest = np.flatnonzero(values == np.maximum.reduceat(values, starts).repeat(lengths))
        self._tops = largest[largest.searchsorted(starts)]  # One in each row.
        others = values.copy()
        others[self._tops] = 0
        self._rests, self._scales = np.add.reduceat(others, starts), 1 / (1 - others)
        rests, even = self._rests.repeat(lengths), 1 / np.maximum(lengths - 1, 1)
        self._shares = np.divide(others, rests, out=even.repeat(lengths), where=rests > 0)

    def __call__(self, gradient: np.ndarray) -> np.ndarray:
        gains = gradient - gradient[self._tops].repeat(self._lengths)
        means = np.add.reduceat(gains * self._shares, self._starts)
        gains -= (self._rests * means).repeat(self._lengths)
        gains *= self._scales
        gains[self._tops] = 0 - means  # Unlike -means, this gives no -0.0.
        return gains


class _Unpacking:
    """Cuts a last axis of table entries into an array for each node.

    Tables of one shape are cut out as one stack, since a network may have many thousands.
    """

    def __init__(self, net: Network, blocks: list[Block]) -> None:
        last = {block.node: block.span.stop for block in blocks}  # A gate has no blocks.
        stops = np.maximum.accumulate([last.get(node, 0) for node in range(len(net))]).tolist()
        alike: dict[tuple[int, ...], list[tuple[int, np.ndarray]]] = {}
        for node, (start, stop) in enumerate(pairwise([0, *stops])):
            compact, size = isinstance(net.tables[node], COMPACT), net.variables.sizes[node]
            shape = ((stop - start) // size, size) if compact else net.tables[node].shape
            alike.setdefault(shape, []).append((node, np.arange(start, stop).reshape(shape)))
        stacks = [np.array([places for _, places in tables]) for tables in alike.values()]
        self._places = np.concatenate(stacks, axis=None)
        spans = starmap(slice, pairwise([0, *accumulate(stack.size for stack in stacks)]))
        self._stacks = [(span, stack.shape) for span, stack in zip(spans, stacks, strict=True)]
        self._names = net.names
        self._order = np.argsort([node for tables in alike.values() for node, _ in tables]).tolist()

    def __call__(self, slopes: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """(name, array) for each node, from (entries,) or (rows, entries)."""
        moved, rows = slopes.take(self._places, axis=-1), slopes.shape[:-1]
        stacks = [moved[..., span].reshape(rows + shape) for span, shape in self._stacks]
        parts = [*chain(*[stack.swapaxes(0, 1) for stack in stacks] if rows else stacks)]
        return zip(self._names, map(parts.__getitem__, self._order), strict=True)


def _gradient(
    derive: _Differentiator, entries: _Entries, twice: Rows, target: int, code: int
) -> tuple[float, np.ndarray]:
    """The log mass of a case, and the gradient of P(`target` = `code` | case) by the entries.

    The posterior is the mass with that state over the mass without it. So the gradient of its
    logarithm is a difference of two, which one call gives for the case `twice`, as two rows.
    """
    values, tiny = entries.values, entries.tiny
    seen = twice.codes[0, twice.columns.index(target)] if target in twice.columns else -1
    asked = twice if seen >= 0 else with_column(twice, target, np.array([code, -1], np.int32))
    (part, whole), gradient, _ = derive(values, asked)
    if seen >= 0 or not whole > -np.inf:
        return whole, np.zeros_like(gradient)
    if not (part > -np.inf and np.isfinite(gradient).all()):
        # ln of a posterior at or near 0 has no finite slope. So take the posterior of the other
        # states, which is near 1 and moves the opposite way.
        others = np.ones((2, entries.sizes[target]))
        others[0, code] = 0
        asked = twice._replace(soft=(*twice.soft, RowFactors.of((target,), others)))
        return whole, -derive(values, asked).gradient
    # By a tiny entry p, each log mass has a derivative of up to 1 / p. Where the two cancel, their
    # rounding error can still look large. A difference within that error is set to 0.
    left = abs(gradient[tiny])
    if len(tiny) and ((left > 1e-12) & (left * values[tiny] < _ROUNDING)).any():
        _, total, direct = derive(values, asked._replace(weights=np.ones(2)))
        gradient[tiny[left < _ROUNDING * abs(total if direct is None else direct)[tiny]]] = 0
    return whole, np.exp(part - whole) * gradient
