"""An elimination order for the findings that are on: a *sweep* over their causes.

Each finding is a chain with a link for each cause. All chains take their causes in one order, so
the sweep's *state*, the tensor that is carried along, has one bit for each finding that has been
begun and is not yet finished: whether a cause has explained it so far. Causes that touch the same
few findings form a *block*, whose links are multiplied into one small matrix before that meets the
state. Operations on the large state are then few, and are matrix products.

A set of chains is held as a *mask*, an integer with a bit for each chain.
"""

import math
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxshield.engine.options import WORK_LIMIT
from jaxshield.engine.plan.elimination import Elimination
from jaxshield.engine.plan.ordering import MinFill
from jaxshield.engine.types import Scope
from jaxshield.lowering.parts import HOPELESS, quick_cost, wider_than

_LOOK_AHEAD = 1000
"""The most candidates that are compared for the next cause."""
_ROOT = -1
"""The parent of all trees of the elimination forest."""
_NARROW_BLOCK = 3
"""The chains in a block of the first sweep that is tried."""
_WIDEST_BLOCK = 7
"""The most chains in a block, which is used where the state is large."""
_PLANNING_A_FACTOR = 2e5
"""A sweep's multiply-adds for each factor past which it pays to price a greedy order too."""
_MATRIX_SPEED = 8
"""How many times as fast a sweep's multiply-adds are as those of an arbitrary order."""


class FindingChain(NamedTuple):
    """The chain of one finding.

    Attributes:
        causes: the variables of its causes.
        first: the chain's first variable, which holds the leak's effect. One for each link follows
            it.
    """

    causes: Scope
    first: int

    def scopes(self, places: Sequence[int]) -> list[Scope]:
        """The scopes (cause, before, after) of the links, with the causes taken in this order."""
        return [(self.causes[place], v, v + 1) for v, place in enumerate(places, self.first)]


class Turn(NamedTuple):
    """One step of a sweep: its block, a variable, and the mask of the chains that link to it
    now.
    """

    block: int
    variable: int
    chains: int


class SweepOrder(Elimination):
    """An elimination order that compares by value, so that cases with equal orders share plans."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SweepOrder) and self.given == other.given

    def __hash__(self) -> int:
        return hash(self.given)


class SweepLayout(NamedTuple):
    """The order of each chain's links, and the elimination order that goes with it.

    Attributes:
        places: for each chain, the positions of its causes, in the order of its links.
        scopes: those of all factors, without the fixed variables.
        order: None where the engine's own search does better.
        cost: about how many multiply-adds the mass takes.
        state: log2 of the number of entries in the sweep's largest state.
    """

    places: list[list[int]]
    scopes: list[Scope]
    order: SweepOrder | None
    cost: float
    state: float


def lay_out(
    chains: Sequence[FindingChain],
    given: Sequence[Scope],
    sizes: Sequence[int],
    fixed: Container[int],
) -> SweepLayout | None:
    """The best layout of chains beside the factors with the scopes `given`. None if hopeless."""
    causes = _free([chain.causes for chain in chains], fixed)
    if len(causes) > HOPELESS and wider_than(causes, HOPELESS):
        return None
    masks: dict[int, int] = {}
    for number, variables in enumerate(causes):
        for variable in variables:
            masks[variable] = masks.get(variable, 0) | 1 << number
    sweep = _Sweep(given := _free(given, fixed), sizes, masks)
    found = _follow(sweep.steps(_NARROW_BLOCK), chains, given, sizes, fixed)
    # Wider blocks are faster but take more multiply-adds, which must stay within the limit.
    widest = min(int(found.state) // 3 + 1, _WIDEST_BLOCK) * (3 * found.cost < WORK_LIMIT)
    for width in range(widest, _NARROW_BLOCK, -1):
        wider = _follow(sweep.steps(width), chains, given, sizes, fixed)
        if 4 * wider.cost < WORK_LIMIT:
            found = wider
            break
    if found.cost > _PLANNING_A_FACTOR * len(found.scopes):
        searched = quick_cost(found.scopes, sizes)
        if searched * (_MATRIX_SPEED if 3 * found.cost < WORK_LIMIT else 1) < found.cost:
            return found._replace(order=None, cost=searched)
    return found


def _free(scopes: Sequence[Scope], fixed: Container[int]) -> list[Scope]:
    """The scopes without the fixed variables."""
    return [tuple([variable for variable in scope if variable not in fixed]) for scope in scopes]


def _bits(mask: int) -> Iterator[int]:
    """The positions of the bits that are set."""
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


class _Sweep:
    """The variables of some factors, in an order that suits both those factors and the chains.

    Causes that depend on one another are visited along the elimination tree of the factors, a
    subtree at a time, so that few of their variables join the state.

    Args:
        chains: for each cause, the mask of the chains that it is in.
    """

    def __init__(
        self, scopes: Sequence[Collection[int]], sizes: Sequence[int], chains: Mapping[int, int]
    ) -> None:
        order = MinFill().order(scopes, dict(enumerate(sizes)))
        rank = {variable: place for place, variable in enumerate(order)}.__getitem__
        self._chains, self._children = chains, dict[int, list[int]]()
        # For each subtree of the elimination tree: the chains of its variables, and their number.
        self._below = {variable: chains.get(variable, 0) for variable in (*order, _ROOT)}
        self._weight = dict.fromkeys(self._below, 1)
        later = {variable: set[int]() for variable in self._below}
        for scope in filter(None, scopes):
            later[min(scope, key=rank)].update(scope)
        for variable in order:
            others = later.pop(variable) - {variable}
            parent = min(others, key=rank, default=_ROOT)
            later[parent] |= others
            self._children.setdefault(parent, []).append(variable)
            self._below[parent] |= self._below[variable]
            self._weight[parent] += self._weight[variable]

    def steps(self, width: int) -> list[Turn]:
        """The sweep, in blocks of at most `width` chains."""
        found: list[Turn] = []
        begun = held = block = 0  # The first two are masks: all chains so far, and the block's.

        def novelty(mask: int) -> tuple[int, int, int]:
            """Ranks a subtree by its chains: first few new ones, then few outside the block."""
            fits = held and (held | mask).bit_count() <= width
            added = (mask & ~held).bit_count() if fits else width
            return (mask & ~begun).bit_count(), added * bool(mask), -mask.bit_count()

        def children(parent: int) -> Iterator[int]:
            alike: dict[int, list[int]] = {}
            for child in self._children.get(parent, ()):
                # With the heavy child first, few ancestors wait for a subtree at any time.
                if 2 * self._weight[child] > self._weight[parent]:
                    yield child
                else:
                    alike.setdefault(self._below[child], []).append(child)
            while alike:
                yield from alike.pop(min(islice(alike, _LOOK_AHEAD), key=novelty))

        path = [(_ROOT, children(_ROOT))]
        while True:
            if (child := next(path[-1][1], None)) is not None:
                path.append((child, children(child)))
                continue
            if (variable := path.pop()[0]) == _ROOT:
                return found
            chains = list(_bits(self._chains.get(variable, 0)))
            for start in range(0, len(chains) or 1, width):
                mask = sum([1 << chain for chain in chains[start : start + width]])
                if (held | mask).bit_count() > width:
                    block, held = block + 1, 0
                begun, held = begun | mask, held | mask
                found.append(Turn(block, variable, mask))


def _follow(
    steps: Sequence[Turn],
    chains: Sequence[FindingChain],
    given: Sequence[Scope],
    sizes: Sequence[int],
    fixed: Container[int],
) -> SweepLayout:
    """The layout in which each factor joins a sweep at the turn of its first variable."""
    turn_of = {step.variable: turn for turn, step in reversed([*enumerate(steps)])}
    taken: list[dict[int, int]] = [{} for _ in chains]
    for turn, (_, variable, mask) in enumerate(steps):
        for number in _bits(mask):
            taken[number][variable] = turn
    scopes, places = list(given), []
    turns = [min(map(turn_of.__getitem__, scope), default=0) for scope in given]
    for chain, when in zip(chains, taken, strict=True):
        begin = min(when.values(), default=0)  # Observed causes go with the first.
        timed = sorted([(when.get(v, begin), place) for place, v in enumerate(chain.causes)])
        places.append([place for _, place in timed])
        turns += [turn for turn, _ in timed]
        scopes += _free(chain.scopes(places[-1]), fixed)
    blocks = [step.block for step in steps] or [0]
    return SweepLayout(places, scopes, *_eliminate(scopes, turns, blocks, sizes))


def _eliminate(
    scopes: Sequence[Scope], turns: Sequence[int], blocks: Sequence[int], sizes: Sequence[int]
) -> tuple[SweepOrder, float, float]:
    """The `order`, `cost` and `state` of a `SweepLayout`.

    Each variable is eliminated in the last block that holds it. Those that lie wholly inside that
    block go first, which makes the block's small matrix before it meets the state.

    Args:
        turns: for each scope, the turn at which it joins the sweep.
        blocks: for each turn, its block.
    """
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for turn, scope in sorted(zip(turns, scopes, strict=True)):
        for variable in scope:
            first.setdefault(variable, blocks[turn])
            last[variable] = turn
    ends = {variable: blocks[turn] for variable, turn in last.items()}
    order = sorted(last, key=lambda v: (ends[v], first[v] < ends[v], last[v], v))
    # In bits, for each block: the change in the state, and what is summed out of the state.
    carried, touched = np.zeros((2, blocks[-1] + 1))
    for variable, end in ends.items():
        if (start := first[variable]) < end:
            size = math.log2(sizes[variable])
            carried[start] += size
            carried[end] -= size
            touched[end] += size
    state = carried.cumsum()
    cost = np.exp2((state + touched).clip(max=200)).sum()
    return SweepOrder(tuple(order)), float(cost), float(state.max())
