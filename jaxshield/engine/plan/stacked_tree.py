"""The whole tree of a plan that has stacks, for code that reads a tree step by step."""

# pyright: reportIncompatibleVariableOverride=false

from functools import cached_property
from itertools import repeat
from operator import attrgetter

from jaxshield.collector import collector_paused
from jaxshield.engine.plan.leaves import LeafTable
from jaxshield.engine.plan.stacks import Stacks
from jaxshield.engine.plan.tree import NOTHING, Contraction, Tree


class StackedTree(Tree):
    """The steps of some stacks and then those of the `rest`, written out only when asked for."""

    def __init__(self, leaves: LeafTable, stacks: Stacks, rest: Tree) -> None:
        self.sizes, self.cost = rest.sizes, stacks.cost + rest.cost
        self._leaves, self._stacks, self._rest = leaves, stacks, rest

    @cached_property
    def _numbers(self) -> list[int]:
        """For each tensor of the rest, its number in the whole tree. NOTHING stays NOTHING."""
        first = len(self._stacks.volumes)
        return [*self._stacks.remaining, *range(first, first + len(self._rest.steps)), NOTHING]

    @cached_property
    @collector_paused()
    def steps(self) -> list[Contraction]:
        steps: list[Contraction] = []
        for stack in self._stacks.stacks:
            left, right, *_ = *[x.tensors.tolist() for x in stack.operands], repeat(NOTHING)
            dropped = map(frozenset, stack.variables[: stack.dropped].T.tolist())
            results = stack.result.tensors.tolist()
            steps += map(Contraction, left, right, results, dropped, repeat(stack.maximise))
        steps.sort(key=attrgetter("result"))
        numbers = self._numbers
        return steps + [
            Contraction(numbers[left], numbers[right], numbers[result], dropped, maximise)
            for left, right, result, dropped, maximise in self._rest.steps
        ]

    @cached_property
    @collector_paused()
    def scopes(self) -> list[frozenset[int]]:
        scopes = [frozenset(leaf.scope) for leaf in self._leaves]
        for left, right, _, dropped, _ in self.steps:
            both = scopes[left] if right == NOTHING else scopes[left] | scopes[right]
            scopes.append(both - dropped)
        return scopes

    @cached_property
    def roots(self) -> list[int]:
        return self._stacks.roots.tolist() + [self._numbers[root] for root in self._rest.roots]
