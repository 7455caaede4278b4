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
    """How hard to anneal.

    Attributes:
        seconds: the limit on the search, as estimated from its number of moves.
        temperature: at which each run starts.
    """

    seconds: float
    temperature: float


THOROUGH = Effort(5.0, 1.0)
"""For a new plan: hot enough that the result does not depend on the first tree."""
TOUCH_UP = Effort(0.3, 0.25)
"""For a good tree whose tensors have changed a little."""

_COLD = 0.04
"""The temperature at which each run ends."""
_FEWEST_SWEEPS, _FIRST_SWEEPS, _POLISHING_SWEEPS, _SWEEPS_A_TENSOR = 60, 1000, 20, 30
"""A sweep tries one rotation at each step. These are the sweeps of the shortest run, the first run
and the final polish, and the most of a run for each tensor.
"""
_FIRST_SECONDS = 0.6
"""The longest first run. A job that repays a run this long also repays importing SciPy."""
_SHARE = 0.25
"""The longest run, as a share of the search time that the best tree's cost would justify."""
_IDLE_RUNS = 8
"""The most consecutive runs that may gain less than they cost."""
_POOR_START = 1e4
"""The spectral start is not tried if its score is this many times the given tree's."""
_WITHIN_REACH = 2e12
"""About the score of a tree at the default work limit. A search that stays above it ends early."""
_MOST_HOSTS = 32
"""How many tensors `_absorb` looks through for one that has all the variables of another."""
_SECONDS_A_TENSOR = 1.8e-4
"""The time of the shortest search, with the trees built around it, for each tensor."""


def repays(tensors: int, seconds: float, effort: Effort) -> bool:
    """Whether a search of so many tensors fits both in `seconds` and in the effort's limit."""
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
        """The best tree of several runs, each of which starts from the best so far.

        Annealing is slow to change a tree's overall direction, so in a heavy job the second run
        starts from the spectral order instead.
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
            # Give up if gaining the same factor again would still leave the tree out of reach.
            if run and after * (after / before) > _WITHIN_REACH:
                break
        return best


def _seconds_without_gain(worth: float) -> float:
    """How long a search may go on without a gain, if its tree justifies `worth` seconds."""
    return min(_SHARE * worth, 1.5 + 0.01 * worth)


def _absorb(
    inputs: Sequence[Collection[int]], sizes: Sequence[int], last: Set[int]
) -> tuple[Path, dict[int, frozenset[int]]]:
    """The steps that need no search, because they make no tensor larger.

    Each tensor is multiplied into one that has all its variables, and a variable that only one
    tensor has is summed out. Returns these steps, in which each result takes the next free number,
    and the scopes of the tensors that are left, by their numbers.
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
        unshared = {variable for variable in scope if len(holders[variable]) == 1}
        if unshared := unshared if scope <= last else unshared - last:
            scopes[tensor] = scope - unshared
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
