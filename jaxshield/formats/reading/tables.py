"""Checking and normalising the tables of a file, and naming the rows that are wrong or made up.

In each function, `nodes` has all the file's drafts by name.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxshield.errors import listing
from jaxshield.formats.common.diagrams import UTILITY
from jaxshield.formats.common.limits import ParseError
from jaxshield.formats.reading.node_draft import Draft
from jaxshield.model.arrays import _NORMALISED, ROUNDING, beyond_rounding
from jaxshield.model.network import Network
from jaxshield.model.sharing import seal
from jaxshield.model.support import possible_rows
from jaxshield.segments import starts_of
from jaxshield.text import notify

_ROWS_SHOWN = 3
ROUND_OFF = 1e-6
"""How far from 1 a sum, or below 0 a probability, may be where a tool computed in float32."""


def without_round_off(values: np.ndarray) -> np.ndarray:
    """Probabilities, with 0 for those that are negative by round-off alone."""
    return np.where((values < 0) & (values >= -ROUND_OFF), 0.0, values)


def finish_tables(nodes: Mapping[str, Draft], drafts: list[Draft], counts: bool) -> None:
    """Replace the flat table of each of `drafts` by a checked, normalised and shaped one.

    All are handled as one vector, as most are too small to repay NumPy calls of their own. With
    `counts`, a row may have any positive sum.
    """
    if not drafts:
        return
    values = np.concatenate([draft.table for draft in drafts])
    if values.min() < 0:
        values = without_round_off(values)
    rows = [draft.table.size // draft.shape[-1] for draft in drafts]
    widths = np.repeat([draft.shape[-1] for draft in drafts], rows)
    starts = starts_of(widths)
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(values, starts)
    gaps = abs(sums - 1)
    good = (sums > 0) & (sums < np.inf) if counts else gaps <= ROUNDING + 1e-12
    if not (good.all() and values.min() >= 0):
        row = int(np.argmin(good & (np.minimum.reduceat(values, starts) >= 0)))
        owner = int(np.searchsorted(np.cumsum(rows), row, side="right"))
        found = values[starts[row] :][: widths[row]]
        raise _bad_row(nodes, drafts[owner], row - sum(rows[:owner]), found.tolist())
    if not counts:
        _check_rounding(nodes, drafts, values, gaps)
    if gaps.max() > _NORMALISED:
        values /= np.where(gaps > _NORMALISED, sums, 1.0).repeat(widths)
    seal(values)
    end = 0
    for draft in drafts:
        start, end = end, end + draft.table.size
        draft.table = values[start:end].reshape(draft.shape)


def _check_rounding(
    nodes: Mapping[str, Draft], drafts: list[Draft], values: np.ndarray, gaps: np.ndarray
) -> None:
    """Refuse a row whose sum is further from 1 than rounding to its digits can explain.

    `values` has the tables of `drafts` end to end, and `gaps` each row's distance from a sum of 1.
    """
    if gaps.max() <= ROUND_OFF:
        return
    for draft in drafts:
        rows = values[: draft.table.size].reshape(-1, draft.shape[-1])
        node_gaps, gaps, values = gaps[: len(rows)], gaps[len(rows) :], values[rows.size :]
        if node_gaps.max() > ROUND_OFF and (wrong := beyond_rounding(rows)).any():
            row = int(wrong.argmax())
            raise _bad_row(nodes, draft, row, rows[row].tolist())


def _describe_row(nodes: Mapping[str, Draft], draft: Draft, row: int) -> str:
    """A row of a table by its number and the states of the parents."""
    codes = np.unravel_index(row, draft.shape[:-1])
    given = ", ".join(
        f"{parent}={nodes[parent].states[code]}"
        for parent, code in zip(draft.parents, codes, strict=True)
    )
    return f"row {row} ({given})" if given else f"row {row}"


def describe_rows(nodes: Mapping[str, Draft], draft: Draft, rows: Sequence[int]) -> str:
    """Some rows of a node's table, in words for a message. Only the first few are named."""
    shown = ", ".join(_describe_row(nodes, draft, row) for row in rows[:_ROWS_SHOWN])
    rest = f" and {len(rows) - _ROWS_SHOWN:,} more" if len(rows) > _ROWS_SHOWN else ""
    return f"{shown}{rest} of {draft.name!r}"


def _bad_row(nodes: Mapping[str, Draft], draft: Draft, row: int, values: list[float]) -> ParseError:
    return ParseError(
        f"In the table of {draft.name!r}, {_describe_row(nodes, draft, row)} is not a "
        f"distribution: {listing(values)} sums to {sum(values):.6g}. Correct it so that it "
        "sums to 1, with no entry below 0.",
        draft.at,
    )


def check_impossible_rows(nodes: Mapping[str, Draft], net: Network) -> None:
    """Refuse a row that is marked as impossible but can occur, as Netica does."""
    drafts = list(nodes.values())
    # Parents first: a wrong mark makes others below it look wrong.
    for draft in map(drafts.__getitem__, net.structure.order):
        if not draft.impossible or len(draft.states) == 1:
            continue
        possible = possible_rows(net, draft.name)
        wrong = [row for row in draft.impossible if possible is None or possible[row]]
        if wrong:
            verdict = "is too hard to check" if possible is None else "can occur"
            raise ParseError(
                f"The file marks {describe_rows(nodes, draft, wrong)} as impossible, but that "
                f"{verdict}. Enter probabilities there.",
                draft.at,
            )
        notify(
            "The file rightly marks %s as impossible. If an edit or an intervention makes "
            "that possible, all states are equally likely there.",
            describe_rows(nodes, draft, draft.impossible),
        )


def warn_of_undefined_rows(nodes: Mapping[str, Draft]) -> None:
    """Give notice of every table and row that the file lacks, and that was made up."""
    whole = []
    for draft in nodes.values():
        if draft.undefined and draft.kind == UTILITY:
            rows = describe_rows(nodes, draft, draft.undefined)
            notify("The file has no utilities for %s. They are taken as 0.", rows)
        if not draft.undefined or len(draft.states) == 1:
            continue
        if len(draft.undefined) == math.prod(draft.shape[:-1]):
            whole.append(draft.name)
        else:
            rows = describe_rows(nodes, draft, draft.undefined)
            notify("The file has no probabilities for %s. They are taken as uniform.", rows)
    if whole:
        names = listing(whole, len(whole))
        notify("The file has no probabilities for %s. They are taken as uniform.", names)
