"""The stronger search for a tree of contractions, for jobs that repay it: simulated annealing."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
from opt_einsum.paths import PathOptimizer, ssa_to_linear

from jaxshield.engine.plan.elimination import Elimination, Path
from jaxshield.engine.plan.rotations import RotatingTree, sweep_seconds
from jaxshield.engine.plan.spectral import spectral_order
from jaxshield.engine.plan.tree import Tree, find_tree


class Effort(NamedTuple):
    """The most seconds of annealing, as estimated from its moves, and where each run starts."""

    seconds: float
    temperature: float


THOROUGH = Effort(5.0, 1.0)
"""Hot enough to forget the first tree."""
TOUCH_UP = Effort(0.3, 0.25)
"""For a good tree whose tensors have changed a little."""

_COLD = 0.04
_FEWEST_SWEEPS, _FIRST_SWEEPS, _POLISHING_SWEEPS, _SWEEPS_A_TENSOR = 60, 1000, 20, 30
_FIRST_SECONDS = 0.6  # The longest first run. A job that repays as much also repays loading SciPy.
_SHARE = 0.25  # The longest run, as a share of the seconds that the best tree's cost is worth.
_IDLE_RUNS = 8  # The most runs in a row that do not repay themselves.
_POOR_START = 1e4  # A second start that scores this many times the first is not tried.
_WITHIN_REACH = 2e12  # About the score at the default work limit. Above it, a search ends early.
_MOST_HOSTS = 32  # To look through for a tensor, where its variables are in very many.
_SECONDS_A_TENSOR = 1.8e-4  # For the shortest search, with the trees that are made around it.


def repays(tensors: int, seconds: float, effort: Effort) -> bool:
    """Whether so many seconds, and the limit on a search, are enough to anneal so many tensors."""
    return tensors > 3 and _SECONDS_A_TENSOR * tensors < min(seconds, effort.seconds)


class Annealing(PathOptimizer):
    """Anneals another optimiser's tree, in runs that grow longer while the work ahead repays them.

    The search counts its moves instead of reading a clock, so that plans are reproducible.

    Args:
        start: the optimiser whose tree to start from.
        worth: the seconds of search that saving one multiply-add is worth.
        last: variables to eliminate after all others.
    """

    def __init__(
        self,
        start: PathOptimizer,
        worth: float,
        last: Set[int] = frozenset(),
        effort: Effort = THOROUGH,
        seed: int = 0,
    ) -> None:
        self.start, self.worth, self.last, self.effort, self.seed = start, worth, last, effort, seed

    def __call__(self, inputs: Any, output: Any, size_dict: Any, memory_limit: Any = None) -> Path:
        """The path to a scalar. Each step lists positions among the tensors that are left."""
        sizes = [size_dict[variable] for variable in range(len(size_dict))]
        random = np.random.default_rng(self.seed)
        steps, core = _absorb(inputs, sizes, self.last)
        if _FEWEST_SWEEPS * sweep_seconds([*core.values()], sizes) > self.effort.seconds:
            return self.start(inputs, output, size_dict, memory_limit)
        found = self._search([*core.values()], sizes, random).steps()
        made = len(inputs) + len(steps)
        numbers = [*core, *range(made, made + len(found))]
        steps += [tuple([numbers[tensor] for tensor in step]) for step in found]
        if _POLISHING_SWEEPS * sweep_seconds(inputs, sizes) < self.effort.seconds / 4:
            # A few cold sweeps over all tensors find better places for those that were absorbed.
            whole = RotatingTree(Tree(inputs, sizes, ssa_to_linear(steps), self.last), self.last)
            steps = whole.annealed(_POLISHING_SWEEPS, _COLD, _COLD / 4, random).steps()
        return ssa_to_linear(steps)

    def _search(
        self, scopes: list[frozenset[int]], sizes: list[int], random: np.random.Generator
    ) -> RotatingTree:
        """The first run starts from the given tree, and later ones from the best so far.

        Annealing is slow to change a tree's overall direction, so a heavy job tries a second start.
        """
        (most, hot), sweep = self.effort, sweep_seconds(scopes, sizes)
        tree = find_tree(scopes, sizes, self.start, self.last)
        best = given = RotatingTree(tree, self.last)
        spent, idle = 0.0, 0
        for run in count():
            before = best.score
            seconds = min(_SHARE * before * self.worth, most - spent)
            length = min(_FIRST_SWEEPS << max(run - 1, 0), _SWEEPS_A_TENSOR * len(scopes))
            length = max(min(length, max(_FIRST_SECONDS, spent) / sweep), _FEWEST_SWEEPS)
            if (sweeps := int(min(length, seconds / sweep))) < _FEWEST_SWEEPS:
                break
            start = best
            if run == 1 and seconds >= _FIRST_SECONDS:
                order = sorted(spectral_order(scopes, tree.order), key=self.last.__contains__)
                along = find_tree(scopes, sizes, Elimination(order), self.last)
                other = RotatingTree(along, self.last)
                start = other if other.score < _POOR_START * given.score else best
            found = start.annealed(sweeps, hot, _COLD, random)
            best = found if found.score < before else best
            spent, after = spent + sweeps * sweep, best.score
            repaid = before - after > max(0.05 * before, sweeps * sweep / self.worth)
            idle = 0 if repaid else idle + 1
            if idle >= (_IDLE_RUNS if spent < _seconds_without_gain(after * self.worth) else 1):
                break
            if run and after * (after / before) > _WITHIN_REACH:  # Even if it gains as much again.
                break
        return best


def _seconds_without_gain(worth: float) -> float:
    """The seconds for which a search goes on without a gain, for a tree that is worth so many."""
    return min(_SHARE * worth, 1.5 + 0.01 * worth)


def _absorb(
    inputs: Sequence[Collection[int]], sizes: Sequence[int], last: Set[int]
) -> tuple[Path, dict[int, frozenset[int]]]:
    """Multiply each tensor into one that has all its variables, and drop those that no other has.

    Returns the steps, in which each result takes the next free number, and the tensors left.
    """
    scopes = [frozenset(scope) for scope in inputs]
    numbers = dict(enumerate(range(len(inputs))))
    holders: dict[int, set[int]] = defaultdict(set)
    for tensor, scope in enumerate(scopes):
        for variable in scope:
            holders[variable].add(tensor)

    def volume(tensor: int) -> int:
        return math.prod(map(sizes.__getitem__, scopes[tensor]))

    steps: Path = []

    def contract(kept: int, *other: int) -> None:
        steps.append((numbers[kept], *map(numbers.pop, other)))
        numbers[kept] = len(inputs) + len(steps) - 1

    pending = sorted(numbers, key=volume)
    for tensor in pending:
        if tensor not in numbers:
            continue
        scope = scopes[tensor]
        own = {variable for variable in scope if len(holders[variable]) == 1}
        if own := own if scope <= last else own - last:
            scopes[tensor] = scope - own
            contract(tensor)
            pending.append(tensor)
        elif scope:
            near = islice(min(map(holders.__getitem__, scope), key=len), _MOST_HOSTS)
            hosts = [other for other in near if other != tensor and scope <= scopes[other]]
            if scope <= last:  # It may hold a maximum, which no sum may follow.
                hosts = [other for other in hosts if scopes[other] <= last]
            if hosts:
                # Among equals the oldest, which keeps the tree shallow.
                host = min(hosts, key=lambda other: (volume(other), numbers[other]))
                contract(host, tensor)
                for variable in scope:
                    holders[variable].remove(tensor)
                pending.append(host)
    return steps, {number: scopes[tensor] for tensor, number in numbers.items()}
