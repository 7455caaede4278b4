"""The cloned anti-network (thesis, chapters 6 and 7), for shield states that can be enumerated.

Each effect node gets a clone with the same shield nodes as parents, and the clones get one observed
child. Arcs among the effect nodes are not cloned: that child already joins all the clones.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.errors import ShieldError, TooLarge
from jaxshield.shielding.exact.anti_factor import log_inverse
from jaxshield.shielding.fitted.layouts import CloneLayout, Clones, copying, least_sizes, widenings
from jaxshield.shielding.fitted.search import MOST_WORK, Search, fit_batch, work
from jaxshield.shielding.groups.gadget import LOG_RANGE, Gadget, ShieldForm
from jaxshield.shielding.groups.problem import Problem
from jaxshield.tracing import concrete

_MOST_COPIED = 2**12
"""The most states of a clone that copies its parents. Its table has the square of that."""


class _Candidates(NamedTuple):
    """Layouts to try, narrowest first, and the problems that still need one of them."""

    layouts: list[CloneLayout]
    rows: np.ndarray


_CONSTANT, _SINGLE, _COPYING = -1, -2, -3
"""Codes for the exact solutions that need no search. A code from 0 up is the number of a fit."""


def cloned_forms(
    problems: Sequence[Problem], tolerance: float, seed: int, search: Search
) -> list[ShieldForm]:
    """The anti-network of each group. Groups of one shape are searched as one batch."""
    rng, alike, forms = np.random.default_rng(seed), defaultdict(list), {}
    for number, problem in enumerate(problems):
        alike[_layout(problem)].append(number)
    for numbers in alike.values():
        log_f = np.array([problems[number].log_f.ravel() for number in numbers])
        found = AntiNetworks(problems[numbers[0]], log_f, tolerance, search, rng)
        forms |= {number: found.form(row, problems[number]) for row, number in enumerate(numbers)}
    return [forms[number] for number in range(len(problems))]


class AntiNetworks:
    """The narrowest clones found to meet the tolerance, for each of many problems of one shape.

    Each problem starts with an exact solution that needs no search. Where that needs wider clones
    than the effect nodes, narrower layouts are searched in turn, and the first that meets the
    tolerance replaces it.

    Args:
        problem: any one of them.
        log_f: (problems, shield states).

    Attributes:
        errors: the error of each, (problems,).
        failed: whether its clones are insufficient and may not be widened, (problems,).
    """

    def __init__(
        self,
        problem: Problem,
        log_f: np.ndarray,
        tolerance: float,
        search: Search,
        rng: np.random.Generator,
    ) -> None:
        self.errors, self.failed = np.zeros(len(log_f)), np.zeros(len(log_f), bool)
        self._tolerance, self._fits = tolerance, list[Clones]()
        self._ways, pending = _without_search(problem, log_f, search)
        self._places = np.zeros(len(log_f), int)  # Of each problem in its fit.
        candidates = _candidates(problem, log_f, pending, tolerance, search)
        while candidates:
            for layout, rows in _next_layouts(candidates).items():
                fit = fit_batch(layout, log_f[rows], tolerance, search.restarts, rng)
                missed = (fit.errors > tolerance) | (fit.errors == np.inf)
                self.failed[rows] = missed & (not search.widen)
                self._keep(fit, rows, np.flatnonzero(~missed | self.failed[rows]))
            left = [
                _Candidates(layouts[1:], rows[self._ways[rows] < 0]) for layouts, rows in candidates
            ]
            candidates = [each for each in left if each.layouts and len(each.rows)]

    def _keep(self, fit: Clones, rows: np.ndarray, places: np.ndarray) -> None:
        """Take the results at `places` in a fit of the problems `rows`."""
        if len(rows := rows[places]):
            self._ways[rows], self._places[rows] = len(self._fits), places
            self.errors[rows] = fit.errors[places]
            self._fits.append(fit)

    def form(self, row: int, problem: Problem) -> ShieldForm:
        """The anti-network of one of the problems. Raises `ShieldError` if it has failed."""
        if (way := int(self._ways[row])) < 0:
            known = {_CONSTANT: _constant_form, _SINGLE: _single_form, _COPYING: _copying_form}
            return known[way](problem)
        if self.failed[row]:
            raise _insufficient(problem, self.errors[row], self._tolerance)
        return _fitted_form(problem, self._fits[way], self._places[row])


def _layout(problem: Problem) -> CloneLayout:
    """Clones of the effect nodes' own sizes. A node with no shield node as parent needs none."""
    scopes = tuple([table.scope for table in problem.tables])
    return _layout_of(problem.sizes, problem.inputs, scopes)


@lru_cache(maxsize=256)
def _layout_of(sizes: tuple[int, ...], inputs: int, scopes: tuple[Scope, ...]) -> CloneLayout:
    cloned = [scope for scope in scopes if min(scope) < inputs]
    parents = tuple([tuple([v for v in scope if v < inputs]) for scope in cloned])
    return CloneLayout(sizes[:inputs], parents, ()).resized([sizes[scope[-1]] for scope in cloned])


def _without_search(
    problem: Problem, log_f: np.ndarray, search: Search
) -> tuple[np.ndarray, np.ndarray]:
    """Each problem's exact solution (`_CONSTANT`, `_SINGLE` or `_COPYING`), and those to search.

    A search is wanted where copying would widen the clones, or where `starts` is "random".
    """
    constant = (problem.volume == 1) | ~(log_f > -np.inf).any(axis=1)
    ways, layout = np.where(constant, _CONSTANT, _COPYING), _layout(problem)
    if search.starts == "auto" and not constant.all():
        if all(map(int.__le__, copying(layout).sizes, layout.sizes)):
            return ways, np.zeros(0, int)
        if problem.inputs in map(len, layout.scopes):
            lowest = log_f.min(axis=1, where=log_f > -np.inf, initial=np.inf)
            ways[~constant & (log_f.max(axis=1) - lowest <= LOG_RANGE)] = _SINGLE
    return ways, np.flatnonzero(ways == _COPYING)


def _candidates(
    problem: Problem, log_f: np.ndarray, rows: np.ndarray, tolerance: float, search: Search
) -> list[_Candidates]:
    """The problems `rows`, split by the layouts that the rank of 1/f and `MOST_WORK` allow."""
    layout = _layout(problem)
    if not len(rows) or (search.widen and work(layout) > MOST_WORK):
        return []
    if work(layout) > MOST_WORK:
        raise TooLarge(
            f"The anti-network of {problem} is too large to search for. Leave widen=True, "
            'or use method="auto".'
        )
    if not search.widen:
        return [_Candidates([layout], rows)]
    least = least_sizes(layout, log_f[rows], tolerance)
    # Problems with the same least sizes get the same key, and try the same layouts.
    keys = least @ np.cumprod([1, *least.max(axis=0)[:-1]])
    candidates = []
    for first in np.unique(keys, return_index=True)[1]:
        sizes = least[first].tolist()
        original = [layout] * (tuple(sizes) == layout.sizes)
        wider = widenings(
            layout.resized([math.ceil(1.5 * n) for n in sizes] if original else sizes)
        )
        if layouts := original + [each for each in wider if work(each) <= MOST_WORK]:
            candidates.append(_Candidates(layouts, rows[keys == keys[first]]))
    return candidates


def _next_layouts(candidates: list[_Candidates]) -> dict[CloneLayout, np.ndarray]:
    """The problems that try each layout next."""
    parts = defaultdict(list)
    for layouts, rows in candidates:
        parts[layouts[0]].append(rows)
    return {layout: np.concatenate(rows) for layout, rows in parts.items()}


def _constant_form(problem: Problem) -> ShieldForm:
    """No clones, for an f that has one state or is 0 throughout."""
    gadget = Gadget(problem.sizes)
    gadget.weigh("shield", (), log_inverse(problem.log_f.max()))
    return ShieldForm("anti-network", gadget, note="f is constant, so no clones are needed")


def _copying_form(problem: Problem) -> ShieldForm:
    """Clones that copy the shield nodes between them. Their child's table is then 1/f itself."""
    layout, gadget = copying(_layout(problem)), Gadget(problem.sizes)
    if max(layout.sizes) > _MOST_COPIED:
        raise TooLarge(
            f"An exact anti-network of {problem} needs a clone of {max(layout.sizes)} states. "
            'Use method="anti-factor", which is smaller here.'
        )
    copies = [pair for pair in zip(layout.scopes, layout.sizes, strict=True) if pair[0]]
    clones = [_add_clone(gadget, scope, np.eye(size)) for scope, size in copies]
    logs = log_inverse(problem.log_f).transpose([axis for scope, _ in copies for axis in scope])
    gadget.weigh("shield", clones, logs.reshape([size for _, size in copies]))
    return ShieldForm(
        "anti-network", gadget, note=_note(_layout(problem), layout, "copying their parents")
    )


def _single_form(problem: Problem) -> ShieldForm:
    """A binary clone that sees every shield node can be on with probability min(f) / f."""
    logs = log_inverse(problem.log_f).ravel()
    top, gadget = logs.max(), Gadget(problem.sizes)
    table = np.column_stack([np.exp(logs - top), -np.expm1(logs - top)])
    clone = _add_clone(gadget, range(problem.inputs), table)
    gadget.weigh("shield", [clone], np.array([top, -np.inf]))
    return ShieldForm(
        "anti-network", gadget, note="one clone of 2 states that sees all shield nodes"
    )


def _fitted_form(problem: Problem, clones: Clones, row: int) -> ShieldForm:
    """The clones that a fit found for the problem at `row`."""
    layout, gadget = clones.layout, Gadget(problem.sizes)
    pairs = zip(layout.scopes, clones.tables_of(row), strict=True)
    parents = [_add_clone(gadget, scope, table) for scope, table in pairs]
    gadget.observe("shield", parents, clones.children[row].reshape(layout.sizes))
    gadget.log_scale = clones.log_scales[row]
    note = _note(_layout(problem), layout, "fitted")
    return ShieldForm("anti-network", gadget, float(clones.errors[row]), note=note)


def _add_clone(gadget: Gadget, scope: Sequence[int], table: np.ndarray) -> int:
    return gadget.add("clone", scope, table.reshape(*[gadget.sizes[v] for v in scope], -1))


def _states(sizes: Sequence[int]) -> str:
    low, high = min(sizes), max(sizes)
    return f"{low} states" if low == high else f"{low} to {high} states"


@lru_cache(maxsize=256)
def _note(original: CloneLayout, layout: CloneLayout, how: str) -> str:
    """The words for the printed account, on how `original` became `layout`."""
    before, sizes = original.sizes, [size for size in layout.sizes if size > 1] or [1]
    if all(map(int.__le__, layout.sizes, before)):
        return f"clones of {_states(sizes)}, {how}"
    verdict = "too many to fit" if work(original) > MOST_WORK else "insufficient"
    return f"clones of {_states(before)} are {verdict}; widened to {_states(sizes)}, {how}"


def _insufficient(problem: Problem, error: float, tolerance: float) -> ShieldError:
    """The error for clones that miss the tolerance and may not be widened."""
    sizes = (layout := _layout(problem)).sizes
    (least,) = least_sizes(layout, concrete(problem.log_f).reshape(1, -1), tolerance)
    ranks = [rank for rank, size in zip(least, sizes, strict=True) if rank > size]
    return ShieldError(
        f"Clones of {_states(sizes)} are insufficient for {problem}: the best fit has an error of "
        f"{error:.3g}, above the tolerance of {tolerance:.3g}. "
        + (
            f"No start can succeed, since 1/f has rank {max(ranks)}. Leave widen=True."
            if ranks
            else "Leave widen=True, or raise restarts."
        )
    )
