"""Running a table of rows in parts: chunks on threads, groups with equal blanks, and repeats."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.types import Result, Rows
from jaxshield.progress import progress_bar
from jaxshield.segments import chunk_slices
from jaxshield.tracing import concrete

T = TypeVar("T")
Item = TypeVar("Item")
RowNumbers = slice | np.ndarray


def in_threads(work: Callable[[Item], T], items: Sequence[Item], threads: int) -> Iterator[T]:
    """`map(work, items)` on several threads. An error or Ctrl-C drops the work not yet begun."""
    if threads == 1 or len(items) == 1:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        # Starting a thread takes as long as a short chunk does. So if no item has to wait for a
        # free thread, the calling thread runs the first one instead of standing idle.
        here = 1 if len(items) <= threads else 0
        others = pool.map(work, items[here:])
        yield from map(work, items[:here])
        yield from others


def even_chunks(rows: int, most: int, grain: int, threads: int) -> list[slice]:
    """Chunks of at most `most` rows, in multiples of `grain`, that give all threads equal work."""
    rounds = math.ceil(rows / (most * threads))
    length = min(most, math.ceil(rows / (rounds * threads * grain)) * grain)
    return chunk_slices(rows, length)


def each_part(
    run: Callable[[int, Rows], Result],
    rows: Rows,
    parts: Sequence[RowNumbers],
    threads: int,
    progress: tuple[bool | None, float],
) -> Iterator[Result]:
    """`run(number, rows)` on each part of the rows, in order.

    Args:
        progress: the option of that name, and an estimate of the seconds.
    """
    with progress_bar(rows.length, *progress) as advance:
        for part in in_threads(lambda n: run(n, rows.take(parts[n])), range(len(parts)), threads):
            advance(len(part.log_mass))
            yield part


def run_in_parts(
    run: Callable[[int, Rows], Result],
    plan: Plan,
    rows: Rows,
    parts: Sequence[RowNumbers],
    dtype: str,
    threads: int = 1,
    progress: tuple[bool | None, float] = (False, 0.0),
) -> Result:
    """The result of all rows, from `each_part`. The threads write their parts straight into it."""
    summed, real = plan.task.kind == "derivatives", plan.task.kind == "marginals"
    shape = plan.entries * rows.draws, rows.length
    values = np.zeros(plan.entries) if summed else np.empty(shape, dtype if real else np.int32)
    log_mass = np.empty(rows.length, dtype)

    def work(number: int, part_rows: Rows) -> Result:
        part = run(number, part_rows)
        log_mass[parts[number]] = part.log_mass
        if not summed:
            values[:, parts[number]] = part.values
        return part if summed else Result(part.log_mass, values)

    for _, sums in each_part(work, rows, parts, threads, progress):
        if summed:
            values += sums
    return Result(log_mass, values)


def rows_by_pattern(rows: Rows) -> list[np.ndarray]:
    """The rows' numbers, grouped by which of their cells are blank."""
    return equal_rows(np.packbits(rows.codes < 0, axis=1))


def equal_rows(matrix: np.ndarray) -> list[np.ndarray]:
    """The numbers of a matrix's rows, in groups of equal rows."""
    _, inverse = distinct_rows(matrix)
    order = inverse.argsort(kind="stable")
    return np.split(order, np.flatnonzero(np.diff(inverse[order])) + 1)


def distinct_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The position of one copy of each distinct row, and for each row which of those it equals."""
    if not matrix.shape[1]:
        return np.zeros(1, int), np.zeros(len(matrix), int)
    whole = np.ascontiguousarray(matrix).view(f"V{matrix.shape[1] * matrix.itemsize}").ravel()
    _, first, inverse = np.unique(whole, return_index=True, return_inverse=True)
    return first, inverse


def merge_repeats(rows: Rows, share: float) -> tuple[Rows, np.ndarray | None]:
    """Each distinct row once, with its weights summed, and for each row which of those it equals.

    The rows are returned as they are, with None, if they have soft factors or if at least `share`
    of a sample of them are distinct.
    """
    codes = concrete(rows.codes)
    sample = codes[:: rows.length // 2048 + 1]
    if rows.soft or len(distinct_rows(sample)[0]) >= share * len(sample):
        return rows, None
    first, kinds = distinct_rows(codes)
    weights = None if rows.weights is None else np.bincount(kinds, rows.weights)
    return Rows(rows.columns, codes[first], weights=weights), kinds
