"""The cloned anti-network (thesis, chapters 6 and 7), for shield states that can be enumerated.

Each effect node gets a clone with the same shield nodes as parents, and the clones get one observed
child. Arcs among the effect nodes are not cloned: that child already joins all the clones.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.errors import ShieldError, TooLarge
from jaxshield.shielding.exact.anti_factor import log_inverse
from jaxshield.shielding.fitted.clones import Clones, Layout, copying, least_sizes, widenings
from jaxshield.shielding.fitted.search import MOST_WORK, Search, fit_batch, work
from jaxshield.shielding.groups.gadget import LOG_RANGE, Form, Gadget
from jaxshield.shielding.groups.problem import Problem
from jaxshield.tracing import concrete

_MOST_COPIED = 2**12
"""The most states of a clone that copies its parents. Its table has the square of that."""


def cloned_forms(
    problems: Sequence[Problem], tolerance: float, seed: int, search: Search
) -> list[Form]:
    """The anti-network with the narrowest clones found to meet the tolerance, for each group."""
    rng, forms = np.random.default_rng(seed), {}
    ladders: dict[int, Iterator[Layout]] = {}
    for number, problem in enumerate(problems):
        if form := _without_search(problem, search):
            forms[number] = form
        else:
            ladders[number] = _ladder(problem, tolerance, search)
    while ladders:
        batches = defaultdict(list)
        for number, ladder in list(ladders.items()):
            if layout := next(ladder, None):
                batches[layout].append(number)
            else:
                forms[number] = _copying_form(problems[number])
                del ladders[number]
        for layout, numbers in batches.items():
            log_f = np.array([problems[number].log_f.ravel() for number in numbers])
            fits = fit_batch(layout, log_f, tolerance, search.restarts, rng)
            for number, clones in zip(numbers, fits, strict=True):
                if clones.error <= tolerance and clones.error < np.inf:
                    forms[number] = _fitted_form(problems[number], clones)
                    del ladders[number]
                elif not search.widen:
                    raise _insufficient(problems[number], clones, tolerance)
    return [forms[number] for number in range(len(problems))]


def _layout(problem: Problem) -> Layout:
    """Clones of the effect nodes' own sizes. A node with no shield node as parent needs none."""
    scopes = tuple([table.scope for table in problem.tables])
    return _layout_of(problem.sizes, problem.inputs, scopes)


@lru_cache(maxsize=256)
def _layout_of(sizes: tuple[int, ...], inputs: int, scopes: tuple[Scope, ...]) -> Layout:
    cloned = [scope for scope in scopes if min(scope) < inputs]
    parents = tuple([tuple([v for v in scope if v < inputs]) for scope in cloned])
    return Layout(sizes[:inputs], parents, ()).resized([sizes[scope[-1]] for scope in cloned])


def _without_search(problem: Problem, search: Search) -> Form | None:
    """An exact anti-network that needs no wider clones, if one is known."""
    if problem.volume == 1 or problem.log_f.max() == -np.inf:
        gadget = Gadget(problem.sizes)
        gadget.weigh("shield", (), log_inverse(problem.log_f.max()))
        return Form("anti-network", gadget, note="f is constant, so no clones are needed")
    if search.starts == "random":
        return None
    layout = _layout(problem)
    if all(map(int.__le__, copying(layout).sizes, layout.sizes)):
        return _copying_form(problem)
    if problem.inputs in map(len, layout.scopes):
        return _single_clone_form(problem)
    return None


def _ladder(problem: Problem, tolerance: float, search: Search) -> Iterator[Layout]:
    """The layouts worth a search, narrowest first."""
    layout = _layout(problem)
    if not search.widen:
        if work(layout) > MOST_WORK:
            raise TooLarge(
                f"The anti-network of {problem} is too large to search for. Leave widen=True, "
                'or use method="auto".'
            )
        yield layout
        return
    if work(layout) > MOST_WORK:
        return
    least = least_sizes(layout, concrete(problem.log_f), tolerance)
    if all(map(int.__le__, least, layout.sizes)):
        yield layout
        least = [math.ceil(1.5 * size) for size in layout.sizes]
    for wider in widenings(layout.resized(list(map(max, least, layout.sizes)))):
        if work(wider) <= MOST_WORK:
            yield wider


def _copying_form(problem: Problem) -> Form:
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
    return Form(
        "anti-network", gadget, note=_note(_layout(problem), layout, "copying their parents")
    )


def _single_clone_form(problem: Problem) -> Form | None:
    """A binary clone that sees every shield node can be on with probability min(f) / f."""
    logs = log_inverse(problem.log_f).ravel()
    top = logs.max()
    if top - logs[logs > -np.inf].min() > LOG_RANGE:
        return None
    gadget = Gadget(problem.sizes)
    table = np.column_stack([np.exp(logs - top), -np.expm1(logs - top)])
    clone = _add_clone(gadget, range(problem.inputs), table)
    gadget.weigh("shield", [clone], np.array([top, -np.inf]))
    return Form("anti-network", gadget, note="one clone of 2 states that sees all shield nodes")


def _fitted_form(problem: Problem, clones: Clones) -> Form:
    layout, gadget = clones.layout, Gadget(problem.sizes)
    pairs = zip(layout.scopes, clones.tables, strict=True)
    parents = [_add_clone(gadget, scope, table) for scope, table in pairs]
    gadget.observe("shield", parents, clones.child.reshape(layout.sizes))
    gadget.log_scale = clones.log_scale
    return Form(
        "anti-network", gadget, clones.error, note=_note(_layout(problem), layout, "fitted")
    )


def _add_clone(gadget: Gadget, scope: Sequence[int], table: np.ndarray) -> int:
    return gadget.add("clone", scope, table.reshape(*[gadget.sizes[v] for v in scope], -1))


def _states(sizes: Sequence[int]) -> str:
    low, high = min(sizes), max(sizes)
    return f"{low} states" if low == high else f"{low} to {high} states"


@lru_cache(maxsize=256)
def _note(original: Layout, layout: Layout, how: str) -> str:
    own, sizes = original.sizes, [size for size in layout.sizes if size > 1] or [1]
    if all(map(int.__le__, layout.sizes, own)):
        return f"clones of {_states(sizes)}, {how}"
    verdict = "too many to fit" if work(original) > MOST_WORK else "insufficient"
    return f"clones of {_states(own)} are {verdict}; widened to {_states(sizes)}, {how}"


def _insufficient(problem: Problem, clones: Clones, tolerance: float) -> ShieldError:
    sizes = clones.layout.sizes
    least = least_sizes(clones.layout, concrete(problem.log_f), tolerance)
    ranks = [rank for rank, size in zip(least, sizes, strict=True) if rank > size]
    return ShieldError(
        f"Clones of {_states(sizes)} are insufficient for {problem}: the best fit has an error of "
        f"{clones.error:.3g}, above the tolerance of {tolerance:.3g}. "
        + (
            f"No start can succeed, since 1/f has rank {max(ranks)}. Leave widen=True."
            if ranks
            else "Leave widen=True, or raise restarts."
        )
    )
