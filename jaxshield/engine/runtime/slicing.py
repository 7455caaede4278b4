"""Cutset conditioning: fix some variables to each of their joint states in turn, and combine.

Those variables are the *cut*. A row with one joint state of the cut added to its evidence is a
*piece*. Pieces are rows like any others, so the smaller plan runs as any other does.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from jaxshield.engine.plan.annealing import TOUCH_UP
from jaxshield.engine.plan.memory import (
    TERMS_A_CALL,
    choose_recomputed,
    peak_bytes,
    repeated_work,
    stack_bytes,
)
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.planner import annealed
from jaxshield.engine.types import Result, Rows, Scope
from jaxshield.errors import Intractable
from jaxshield.tracing import concrete

Run = Callable[[Rows], Result]
Pieces = Callable[[], Iterator[tuple[np.ndarray, Rows]]]

_ROWS_AT_ONCE = 4096
"""The most pieces in one run."""
_MOST_CUTS = 40
"""A cut of more variables than this has too many joint states to run."""
_BYTES_A_TERM = 48
"""About the most bytes that a step holds, for each of its multiply-adds."""
_STACKS_SHARE = 0.7
"""A plan whose stacks need more than this share of the memory runs step by step instead."""


def sliced_plan(plan: Plan, cut: Scope, wide: bool, memory: float) -> Plan:
    """The plan with `cut` sliced out. It recomputes large tensors if it still exceeds `memory`."""
    for some in [(), *zip(cut)]:
        plan = _sliced(plan, some, wide, memory)
    return plan


def _sliced(plan: Plan, cut: Scope, wide: bool, memory: float) -> Plan:
    """One step of `sliced_plan`. The tree starts from the same order, and is then annealed."""
    sliced, masked = plan.pattern.sliced.union(cut), plan.pattern.masked.difference(cut)
    pattern = plan.pattern._replace(sliced=sliced, masked=masked)
    worth = plan.worth * plan.tree.volume(cut)
    stacked = 0 < stack_bytes(plan, wide) <= _STACKS_SHARE * memory
    job = plan.structure, plan.task, pattern, worth
    smaller = annealed(Plan(*job, case=plan.case, order=plan.tree.order, stacked=stacked), TOUCH_UP)
    if peak_bytes(smaller, wide) > memory:
        choose_recomputed(smaller.rest, memory - stack_bytes(smaller, wide))
    return smaller


def fit_memory(plan: Plan, wide: bool, memory: float, limit: float, barred: set[int]) -> Scope:
    """The variables to slice so that a row fits in `memory` at the least cost.

    The cut grows greedily, by the variable in the heaviest steps and largest tensors.

    Args:
        limit: the multiply-adds of a case beyond which no further variable is tried.
        barred: variables that cannot be sliced.
    """
    cut: list[int] = []
    if plan.task.kind == "max":
        barred = barred | set(range(len(plan.sizes))).difference(*plan.task.outputs)
    best, least, smaller, before = None, math.inf, plan, math.inf
    while True:
        smaller, pieces = _sliced(smaller, tuple(cut[-1:]), wide, memory), plan.tree.volume(cut)
        work = pieces * (TERMS_A_CALL * smaller.rest.work.contractions + smaller.work.cost)
        peak = peak_bytes(smaller, wide)
        if peak <= memory and (total := work + pieces * repeated_work(smaller)) < least:
            best, least = tuple(cut), total
        tree, gains = smaller.rest.tree, Counter[int]()
        for step, cost in zip(tree.steps, tree.step_costs, strict=True):
            for variable in (tree.scopes[step.result] | step.dropped) - barred:
                size = 0 if variable in step.dropped else tree.volumes[step.result]
                gains[variable] += cost + size**2
        # A plan that fits does not end the search: more slices may be cheaper than recomputing.
        if not gains or work >= least or pieces * smaller.tree.cost > limit:
            break
        # Give up if the memory falls too slowly, as when very many small tensors hold it.
        gain = max(before - peak, _BYTES_A_TERM * max(tree.step_costs))
        if _MOST_CUTS * gain < peak - memory:
            break
        before = peak
        cut.append(gains.most_common(1)[0][0])
    if best is None:
        raise Intractable(
            f"One case needs {peak_bytes(plan, wide):.3g} bytes, and slicing it down to the "
            f"memory_limit of {memory:.3g} leaves {peak:.3g} at best.",
            ["memory_limit"],
        )
    return best


def run_sliced(plan: Plan, cut: Scope, rows: Rows, run: Run, floor: float, memory: float) -> Result:
    """The result of `plan` on `rows`, from `run`, which takes rows that observe all of `cut`.

    A piece that may have underflowed counts as 0. That is safe in a row whose log mass reaches
    `floor`, and the other rows get NaN. The pieces' results take at most `memory` bytes at a time.
    """

    def run_piece(piece: Rows) -> Result:
        log_mass, values = run(piece)
        return Result(np.where(np.isnan(concrete(log_mass)), -np.inf, log_mass), values)

    combine = {"marginals": _average, "max": _best, "sample": _draw, "derivatives": _add}
    log_mass = np.full(rows.length, -np.inf)
    entries = 0 if plan.task.kind == "derivatives" else plan.entries
    at_once = int(min(_ROWS_AT_ONCE, memory // (40 * (entries + len(plan.columns) + 1)) + 1))
    pieces = partial(_pieces, plan, cut, rows, at_once)
    with np.errstate(invalid="ignore"):
        values = combine[plan.task.kind](plan, pieces, rows, run_piece, log_mass)
    unsafe = log_mass < floor
    if plan.task.kind == "derivatives" and (unsafe & np.isfinite(log_mass)).any():
        return Result(np.full(rows.length, np.nan), 0 * values)
    return Result(np.where(unsafe, np.nan, log_mass), values)


def _pieces(plan: Plan, cut: Scope, rows: Rows, at_once: int) -> Iterator[tuple[np.ndarray, Rows]]:
    """Each row with each joint state of `cut` that it allows, and the row that each came from."""
    states = [plan.states.get(variable, np.arange(plan.sizes[variable])) for variable in cut]
    shape = [rows.length, *map(len, states)]
    others = [place for place, variable in enumerate(rows.columns) if variable not in cut]
    columns = (*(rows.columns[place] for place in others), *cut)
    for start in range(0, math.prod(shape), at_once):  # Too many to list in advance.
        numbers = np.arange(start, min(start + at_once, math.prod(shape)))
        origin, *places = np.unravel_index(numbers, shape)
        codes = np.stack([kept[place] for kept, place in zip(states, places, strict=True)], axis=1)
        allowed = np.ones(len(origin), bool)
        for column, variable in zip(codes.T, cut, strict=True):
            if variable in rows.columns:
                seen = rows.codes[origin, rows.columns.index(variable)]
                allowed &= (seen < 0) | (seen == column)
        if allowed.any():
            piece = rows.take(origin[allowed])
            codes = np.hstack([piece.codes[:, others], codes[allowed]], dtype=np.int32)
            yield origin[allowed], piece._replace(columns=columns, codes=codes)


# One way to combine the pieces for each task. Each fills in `log_mass` and returns the values.


def _average(plan: Plan, pieces: Pieces, rows: Rows, run: Run, log_mass: np.ndarray) -> np.ndarray:
    """Marginals, weighted by the masses of their pieces."""
    values = np.zeros((plan.entries, rows.length))
    for origin, piece in pieces():
        part, (touched, starts) = run(piece), np.unique(origin, return_index=True)
        before = log_mass[touched]
        np.logaddexp.at(log_mass, origin, part.log_mass)
        shares = np.exp(part.log_mass - log_mass[origin])
        weighted = np.where(shares > 0, part.values * shares, 0)
        values[:, touched] *= np.nan_to_num(np.exp(before - log_mass[touched]))
        values[:, touched] += np.add.reduceat(weighted, starts, axis=1)
    return values


def _best(plan: Plan, pieces: Pieces, rows: Rows, run: Run, log_mass: np.ndarray) -> np.ndarray:
    """The states of each row's piece with the largest mass."""
    states = np.zeros((len(plan.task.outputs), rows.length), np.int32)
    for origin, piece in pieces():
        part = run(piece)
        np.maximum.at(log_mass, origin, part.log_mass)
        best = np.flatnonzero(part.log_mass == log_mass[origin])
        touched, first = np.unique(origin[best], return_index=True)
        states[:, touched] = part.values[:, best[first]]
    return states


def row_seeds(random: np.random.Generator, rows: int) -> np.ndarray:
    """Random words for `Rows.seeds`, (rows, 2)."""
    return random.integers(2**32, size=(rows, 2), dtype=np.uint32)


def _draw(plan: Plan, pieces: Pieces, rows: Rows, run: Run, log_mass: np.ndarray) -> np.ndarray:
    """Reservoir sampling: a piece replaces each draw with its share of the mass so far."""
    random = np.random.default_rng([*concrete(rows.seeds).ravel(), 1])
    states = np.zeros((len(plan.task.outputs), rows.draws, rows.length), np.int32)
    for origins, piece in pieces():
        piece = piece._replace(seeds=row_seeds(random, piece.length))
        for number, origin in enumerate(origins):
            part = run(piece.take([number]))
            log_mass[origin] = np.logaddexp(log_mass[origin], part.log_mass[0])
            taken = random.random(rows.draws) < np.exp(part.log_mass[0] - log_mass[origin])
            states[:, taken, origin] = part.values.reshape(-1, rows.draws)[:, taken]
    return states.reshape(-1, rows.length)


def _add(plan: Plan, pieces: Pieces, rows: Rows, run: Run, log_mass: np.ndarray) -> np.ndarray:
    """Derivatives take two rounds, since a piece's weight depends on the mass of all."""
    masses, total = [], np.zeros(plan.entries)
    for origin, piece in pieces():
        masses.append(run(piece).log_mass)
        np.logaddexp.at(log_mass, origin, masses[-1])
    for logs, (origin, piece) in zip(masses, pieces(), strict=True):
        shares = np.nan_to_num(np.exp(logs - log_mass[origin]))
        total += run(piece._replace(weights=piece.weights * shares)).values
    return total
