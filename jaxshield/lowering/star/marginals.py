"""Marginals on a star for a table of rows, as a few matrix products.

An arm has few patterns of evidence, so all that a row needs of it is in a table. For a pattern and
a state of the hubs, let a be its mass with no counted node on, and b that with one on (with any,
for at least one). The mass of the star is then, summed over the hubs' states:

    at least one   prod(a + b) (1 - exp(-x))    x = sum of ln(1 + b / a)
    exactly one    prod(a) x                    x = sum of b / a
    at most one    prod(a) (1 + x)              x = sum of b / a

The products are sums of logarithms, so no row is too improbable for one pass. Arms with a = 0 are
counted apart: they are on for certain, and stand in the products with b.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.distributed import share_rows
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.seen import with_columns
from jaxshield.engine.types import Result, Rows, Task
from jaxshield.lowering.parts import Subgraph, solve_by_nodes
from jaxshield.lowering.star.arms import ArmEvidence, Star, Stars
from jaxshield.progress import progress_bar
from jaxshield.segments import chunk_slices, split, starts_of
from jaxshield.shielding.exact.shields import WideCount
from jaxshield.tracing import concrete

_FEWEST_ROWS, _FEWEST_NODES, _FEWEST_CELLS = 4, 64, 2**13
"""Rows, counted nodes, and their product, below which the engine's compiled code is faster."""
_MOST_PATTERNS = 256
"""The most patterns of evidence on one stack of arms. Each row takes time for all of them."""
_MOST_ROWS = 4096
"""The most rows in one chunk."""
_ENTRIES = 2**20
"""The most entries of the arrays of one step. Below, `room` is this, or less with little memory."""
_BYTES_AN_ENTRY = 64
"""The working memory for each of those entries, with all temporary arrays."""
_IMPOSSIBLE = -1e200
"""Stands for ln 0, since a matrix product would turn -inf into NaN."""
_DOMINANT = 1 - 1e-5
"""A row goes to the engine if the sum of the squared terms of x passes this share of x squared.

One arm's term is then nearly all of x. That arm's marginal subtracts its term from x, and would
lose digits.
"""
_SECONDS_A_CELL = 2e-7
"""The estimated time for a variable in a row, which decides whether a progress bar is shown."""


def stars_pay(
    graph: FactorGraph, counts: Sequence[WideCount], rows: Rows, task: Task, options: Options
) -> bool:
    """Whether this module can run a task, and would be faster than the engine."""
    nodes = max([len(count.tally.scope) for count in counts])
    if rows.length < _FEWEST_ROWS or nodes < _FEWEST_NODES or rows.length * nodes < _FEWEST_CELLS:
        return False
    if graph.traced or rows.traced or rows.soft or options.backend == "jax" or options.optimize:
        return False
    single_and_distinct = tuple(zip(dict.fromkeys(chain(*task.outputs))))
    return task.kind == "marginals" and task.outputs == single_and_distinct


def solve_stars(
    graph: FactorGraph, stars: Stars, rows: Rows, task: Task, options: Options
) -> Result:
    """As `engine.solve`, for a task for which `stars_pay`.

    The functions below write their marginals into `values`, (states of all outputs, rows), in which
    variable v starts at `starts[v]`. That is -1 for a variable that is not asked for.
    """
    if options.distributed:
        alone = replace(options, distributed=False)
        return share_rows(rows, False, partial(solve_stars, graph, stars, task=task, options=alone))
    asked = [variable for (variable,) in task.outputs]
    sizes = np.array(graph.sizes)[asked]
    starts = np.full(len(graph.sizes), -1)
    starts[asked] = starts_of(sizes)
    log_mass, values = np.empty(rows.length), np.empty((sizes.sum(), rows.length), options.dtype)
    room = min(_ENTRIES, (options.memory_limit or default_limit()) / _BYTES_AN_ENTRY)
    hubs = max([math.prod(star.sizes) for star in stars.each])
    step = int(min(_MOST_ROWS, room / hubs / 2, 128 * room / len(graph.sizes)))
    step, quiet = max(step, 1), replace(options, progress=False)
    seconds = _SECONDS_A_CELL * rows.length * len(graph.sizes)
    with progress_bar(rows.length, options.progress, seconds) as advance:
        for span in chunk_slices(rows.length, step):
            chunk, filled = rows.take(span), values[:, span]
            log_mass[span] = sum(_in_star(star, chunk, starts, filled, room) for star in stars.each)
            advance(chunk.length)
    log_mass += _outside(graph, stars.others, rows, starts, values, quiet)
    if len(unsure := np.flatnonzero(np.isnan(log_mass))):
        log_mass[unsure], values[:, unsure] = solve_by_nodes(graph, rows.take(unsure), task, quiet)
    return Result(log_mass.astype(options.dtype), values)


def _outside(
    graph: FactorGraph,
    others: list[int],
    rows: Rows,
    starts: np.ndarray,
    values: np.ndarray,
    options: Options,
) -> np.ndarray:
    """The log mass of all that is not joined to a star. Fills in the marginals there."""
    part = Subgraph(graph, others)
    asked = [variable for variable in part.place if starts[variable] >= 0]
    task = Task("marginals", tuple([part.scope([variable]) for variable in asked]))
    part_rows = part.rows(with_columns(rows, part.place))
    log_mass, found = solve_by_nodes(part.graph(), part_rows, task, options)
    values[[starts[v] + state for v in asked for state in range(graph.sizes[v])]] = found
    return concrete(log_mass)


class _ArmMasses(NamedTuple):
    """The masses of the arms in `part` of a stack. The last axis is that of the hubs' states."""

    part: slice
    chosen: np.ndarray
    """(arms, patterns, rows): whether a row has a pattern."""
    off: np.ndarray
    """(arms, joint states, hubs): the product of the tables, where no counted node is on."""
    on: np.ndarray
    """The same where one is on, or for "at least one" where any is."""
    forced: np.ndarray
    """(arms, patterns, hubs), as are the two below: whether a is 0."""
    norm: np.ndarray
    """The arm's factor in the product: a, a + b, or b where a is 0."""
    odds: np.ndarray
    """b / a, or 0 where a is."""


def _arm_masses(
    star: Star, patterns: ArmEvidence, entries: int, room: float
) -> Iterator[_ArmMasses]:
    """A stack's masses, a few arms at a time, so that the caller's arrays fit in `room`.

    The caller makes `entries` numbers for each arm, pattern and row.
    """
    arms, agrees, found = patterns
    hubs, (kinds, states) = math.prod(star.sizes), agrees.shape
    step = int(room // (kinds * entries * max(found.shape[1], 4 * hubs) + 4 * states * hubs)) + 1
    for part in chunk_slices(len(found), step):
        joint, count = arms.joint(star.sizes, part), arms.on[part, :, None]
        off, on = joint * (count == 0), joint * (count == 1 if star.high else count > 0)
        a, b = agrees @ off, agrees @ on
        norm = np.where(a > 0, a, b) if star.high else a + b
        chosen = found[part, None] == np.arange(kinds, dtype=found.dtype)[:, None]
        yield _ArmMasses(part, chosen, off, on, a == 0, norm, np.where(a > 0, b / a, 0))


@np.errstate(all="ignore")
def _in_star(
    star: Star, rows: Rows, starts: np.ndarray, values: np.ndarray, room: float
) -> np.ndarray:
    """The rows' log masses, or NaN where they need the engine. Fills in the marginals."""
    evidence = [ArmEvidence.of(arms, rows) for arms in star.arms]
    if max([len(patterns.agrees) for patterns in evidence]) > _MOST_PATTERNS:
        return np.full(rows.length, np.nan)
    hubs = math.prod(star.sizes)
    # Sums over the arms, for each row: the largest log factor; then for each state of the hubs
    # the log factor less that, the term of x, its square, and whether a is 0.
    sums = np.zeros((4 * hubs + 1, rows.length))
    for patterns in evidence:
        for masses in _arm_masses(star, patterns, 1, room):
            logs = np.log(masses.norm).clip(min=_IMPOSSIBLE)
            # The largest is summed apart, so that the differences from it keep their digits.
            top = logs.max(axis=2, keepdims=True)
            x = masses.odds if star.high else np.log1p(masses.odds)
            parts = [top, logs - top, x, x * x, masses.forced][: 4 + masses.forced.any()]
            table = np.concatenate(parts, axis=2).reshape(-1, 1 + (len(parts) - 1) * hubs)
            sums[: table.shape[1]] += table.T @ masses.chosen.reshape(len(table), -1).astype(float)
    logs, x, squares, forced = sums[1:].reshape(4, hubs, -1)
    # `whole` is the factor after the product in the formulas above; `slope` is its derivative by x.
    free = forced == 0
    if star.high:
        whole, slope = np.where(free, x + (1 - star.low), forced == 1), 1.0 * free
    else:
        whole, slope = np.where(free, -np.expm1(-x), 1), free * np.exp(-x)
    logs = np.where((logs + sums[0] > _IMPOSSIBLE / 2) & (whole > 0), logs, -np.inf)
    log_mass = np.logaddexp.reduce(logs + np.log(whole), axis=0)
    shares = np.exp(logs - log_mass)
    weights = np.nan_to_num(np.vstack([shares * whole, shares * slope]))
    for patterns in evidence:
        _marginals(star, patterns, weights, starts, values, room)
    # Squares that leave the range of floats fail this test too.
    dominated = ~(squares < _DOMINANT * (x + bool(star.high) * (1 - star.low)) ** 2)
    unsure = (dominated & free & (x > 0) & (shares > 0)) | ~np.isfinite(squares)
    return np.where(unsure.any(axis=0), np.nan, log_mass + sums[0])


def _marginals(
    star: Star,
    patterns: ArmEvidence,
    weights: np.ndarray,
    starts: np.ndarray,
    values: np.ndarray,
    room: float,
) -> None:
    """Fill in the marginals of a stack of arms.

    Given the hubs, an arm's marginal is its distribution as if it had no part in x, plus a
    correction for that part.

    Args:
        weights: (2 * hubs, rows). For each state of the hubs, first the weight of that
            distribution, which is the hubs' posterior, and then the weight of the correction.
    """
    arms, agrees, _ = patterns
    places = starts[arms.variables]
    if not (asked := np.flatnonzero((places >= 0).any(axis=0)).tolist()):
        return
    sizes = [arms.shape[local] for local in asked]
    # Row (pattern, asked state) of `reader` sums the joint states that agree with both.
    picks = np.vstack([arms.states[:, v] == np.arange(arms.shape[v])[:, None] for v in asked])
    reader = (agrees[:, None] * picks).reshape(-1, agrees.shape[1])
    for part, chosen, off, on, forced, norm, odds in _arm_masses(star, patterns, len(picks), room):
        shape = len(off), len(agrees), len(picks), -1
        off, on = (reader @ off).reshape(shape), (reader @ on).reshape(shape)
        alone = np.where(forced[:, :, None], on, off) if star.high else off + on
        table = np.concatenate([alone, on - off * odds[:, :, None]], axis=3)
        table /= np.tile(np.where(norm > 0, norm, 1), 2)[:, :, None]
        every = (table.reshape(-1, len(weights)) @ weights).reshape(shape)
        found = np.einsum("aper,apr->aer", every, chosen.astype(float))
        for local, by_state in zip(asked, split(found.swapaxes(0, 1), sizes), strict=True):
            # Normalising again makes a certain state exactly 1.
            marginal = (by_state / by_state.sum(axis=0)).swapaxes(0, 1)
            wanted = slice(None) if (first := places[part, local]).min() >= 0 else first >= 0
            values[first[wanted, None] + np.arange(marginal.shape[1])] = marginal[wanted]
