"""A tree of pairwise contractions, with what it costs."""

import copy
import math
from collections import Counter
from collections.abc import Collection, Container, Iterator, Sequence, Set
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from opt_einsum.path_random import RandomOptimizer
from opt_einsum.paths import BranchBound, get_path_fn

from jaxshield.engine.plan.elimination import Elimination, Path
from jaxshield.engine.plan.ordering import MinFill
from jaxshield.engine.types import Scope
from jaxshield.errors import TooLarge

NOTHING = -1
"""The second operand of a step that has only one."""


class Contraction(NamedTuple):
    """`result` = `left` * `right`, with the `dropped` variables summed out or maximised."""

    left: int
    right: int
    result: int
    dropped: frozenset[int]
    maximise: bool


class Work(NamedTuple):
    """What one case takes: so many calls of a contraction, with `cost` multiply-adds in all."""

    contractions: int
    cost: int


class Tree:
    """An order of pairwise contractions. Each drops the variables that no other tensor still has.

    Tensors are numbered: first the leaves, then the result of each step. Every connected part ends
    in a scalar of its own, a *root*. The product of the roots is the total mass.

    Args:
        path: as opt_einsum's optimisers give it.
        maximised: the variables to maximise over, once all others in their tensor are summed.
        numbered: the path holds lasting numbers, with a new one for each of its steps, and not
            positions among the tensors that are left, which take quadratic time to follow.
    """

    def __init__(
        self,
        leaves: Sequence[Collection[int]],
        sizes: Sequence[int],
        path: Path,
        maximised: Set[int] = frozenset(),
        numbered: bool = False,
    ) -> None:
        self.sizes = sizes
        self.scopes = scopes = [frozenset(scope) for scope in leaves]
        self.steps: list[Contraction] = []
        holders = Counter(chain.from_iterable(leaves))

        def contract(left: int, right: int) -> int:
            scope = scopes[left]
            if right != NOTHING:
                for variable in scope & scopes[right]:
                    holders[variable] -= 1
                scope = scope | scopes[right]
            dropped = frozenset([variable for variable in scope if holders[variable] == 1])
            maximise = bool(maximised) and scope <= maximised
            if maximised and not maximise:
                dropped -= maximised
            if right == NOTHING and not dropped:
                return left
            self.steps.append(Contraction(left, right, len(scopes), dropped, maximise))
            scopes.append(scope - dropped)
            return len(scopes) - 1

        unused, self.roots = dict(enumerate(range(len(leaves)))), []
        for number, operands in enumerate(path if numbered else _numbered(path, len(leaves))):
            tensor, *others = map(unused.pop, operands)
            for other in others:
                if scopes[tensor] and scopes[other]:
                    tensor = contract(tensor, other)
                else:  # Scalars stay apart, as their product may underflow.
                    root, tensor = (other, tensor) if scopes[tensor] else (tensor, other)
                    self.roots.append(root)
            unused[len(leaves) + number] = tensor if others else contract(tensor, NOTHING)
        self.roots += [contract(contract(tensor, NOTHING), NOTHING) for tensor in unused.values()]

    def volume(self, scope: Collection[int]) -> int:
        """The number of joint states of some variables."""
        return math.prod(map(self.sizes.__getitem__, scope))

    @cached_property
    def volumes(self) -> list[int]:
        """The number of entries of each tensor."""
        size_of = self.sizes.__getitem__
        return [math.prod(map(size_of, scope)) for scope in self.scopes]

    @cached_property
    def step_costs(self) -> list[int]:
        """The multiply-adds of each step."""
        volumes, size_of = self.volumes, self.sizes.__getitem__
        return [volumes[s.result] * math.prod(map(size_of, s.dropped)) for s in self.steps]

    @cached_property
    def cost(self) -> int:
        """Multiply-adds of the forward pass."""
        return sum(self.step_costs)

    @property
    def order(self) -> list[int]:
        """The variables, as they are eliminated."""
        return [variable for step in self.steps for variable in step.dropped]

    def smallest_holders(self, excluded: Container[int] = ()) -> dict[int, int]:
        """For each variable, the smallest tensor that has it, leaving out the `excluded` tensors.

        Among equals the later tensor wins: it is nearer the root, so its adjoint comes sooner.
        """
        scopes = self.scopes
        largest_first = sorted(range(len(scopes)), key=self.volumes.__getitem__, reverse=True)
        return {
            v: tensor for tensor in largest_first if tensor not in excluded for v in scopes[tensor]
        }

    def above(self, tensors: Collection[int]) -> set[int]:
        """The given tensors and all that are made from them."""
        found = set(tensors)
        for step in self.steps:
            if step.left in found or step.right in found:
                found.add(step.result)
        return found


def _numbered(path: Path, leaves: int) -> Iterator[list[int]]:
    """A path in opt_einsum's positions, as one in lasting numbers."""
    left = list(range(leaves))
    for result, places in enumerate(path, leaves):
        yield [left[place] for place in places]
        for place in sorted(places, reverse=True):
            del left[place]
        left.append(result)


def find_tree(
    leaves: Sequence[Collection[int]],
    sizes: Sequence[int],
    optimizer: Any = None,
    maximised: Set[int] = frozenset(),
) -> Tree:
    """The tree that an opt_einsum optimiser, or its name, finds. By default one quick search."""
    if optimizer is None or len(leaves) <= 2:
        optimizer = MinFill(0.0, maximised)
    elif isinstance(optimizer, RandomOptimizer | BranchBound):
        optimizer = copy.deepcopy(optimizer)  # These remember one problem, and refuse another.
    search: Any = optimizer if callable(optimizer) else get_path_fn(optimizer)
    inputs, size_of = [frozenset(scope) for scope in leaves], dict(enumerate(sizes))
    if isinstance(search, Elimination):
        return Tree(inputs, sizes, search.steps(inputs, size_of), maximised, numbered=True)
    return Tree(inputs, sizes, search(inputs, frozenset(), size_of, None), maximised)


def plan_cost(shapes: tuple[tuple[int, ...], tuple[Scope, ...]]) -> float:
    """The multiply-adds to sum out all variables by a quick plan, or inf if that is hopeless.

    Args:
        shapes: the variables' sizes and the factors' scopes, as one key that callers can cache by.
    """
    sizes, scopes = shapes
    try:
        return find_tree(scopes, sizes).cost
    except TooLarge:
        return math.inf
