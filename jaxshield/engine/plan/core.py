"""The core of a plan: its heavy steps, and all the steps between them and the root.

A few steps usually hold nearly all the work. Written out term by term they would make a circuit too
large, so they stay contractions of whole tensors. The circuit computes the tensors that they start
from, the *boundary*. The core returns the mass and its derivatives by the boundary (their
*adjoints*), and the circuit's backward pass goes on from those.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np

from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.pruning import possible_states
from jaxshield.engine.plan.tree import NOTHING, Contraction
from jaxshield.engine.types import Scope


@dataclass(frozen=True)
class Core:
    """The heavy part of a plan's tree, as a small tree of its own.

    It numbers its tensors afresh: first the boundary, then the result of each step. The last result
    is a scalar, the mass of all the parts of the tree that reach the core.

    Attributes:
        lightest: the multiply-adds of the lightest step that counts as heavy.
        cut: variables that are fixed to each of their joint states in turn, to save memory.
    """

    plan: Plan
    lightest: float
    cut: Scope = ()

    @cached_property
    def inner(self) -> set[int]:
        """The tree's tensors that the core computes."""
        tree = self.plan.tree
        costs = zip(tree.steps, tree.step_costs, strict=True)
        return tree.above([step.result for step, cost in costs if cost >= self.lightest])

    @cached_property
    def _tree_steps(self) -> list[Contraction]:
        return [step for step in self.plan.tree.steps if step.result in self.inner]

    @cached_property
    def boundary(self) -> list[int]:
        """The tree's tensors that the core starts from."""
        operands = [tensor for step in self._tree_steps for tensor in (step.left, step.right)]
        return [tensor for tensor in operands if tensor != NOTHING and tensor not in self.inner]

    @cached_property
    def variables(self) -> dict[int, int]:
        """Each variable's place in the order of elimination, which all axes follow."""
        order = [variable for step in self._tree_steps for variable in sorted(step.dropped)]
        return {variable: place for place, variable in enumerate(order)}

    @cached_property
    def steps(self) -> list[Contraction]:
        """The contractions, in the core's numbers. The last ones multiply its roots together."""
        tensors = [*self.boundary, *[step.result for step in self._tree_steps]]
        new = {NOTHING: NOTHING} | {tensor: number for number, tensor in enumerate(tensors)}
        steps = [
            Contraction(new[left], new[right], new[result], dropped.difference(self.cut), maximise)
            for left, right, result, dropped, maximise in self._tree_steps
        ]
        *others, product = sorted(new[root] for root in self.plan.tree.roots if root in self.inner)
        for result, root in enumerate(others, len(tensors)):
            steps.append(Contraction(root, product, result, frozenset(), False))
            product = result
        return steps

    def axes(self, tensor: int) -> Scope:
        """The variables of one of the tree's tensors, those of the cut included, in axis order."""
        return tuple(sorted(self.plan.tree.scopes[tensor], key=self.variables.__getitem__))

    @cached_property
    def scopes(self) -> list[Scope]:
        """The axes of each of the core's tensors in one slice, so without the cut."""
        whole = map(self.axes, [*self.boundary, *[step.result for step in self._tree_steps]])
        scopes = [tuple([v for v in axes if v not in self.cut]) for axes in whole]
        return scopes + [()] * (len(self.steps) - len(self._tree_steps))

    def shape(self, scope: Scope) -> list[int]:
        return [self.plan.sizes[variable] for variable in scope]

    def strides(self, scope: Scope, among: Iterable[int]) -> list[int]:
        """The stride of each variable of `among` in an array over `scope`, or 0 if it is absent."""
        steps = {v: self.plan.tree.volume(scope[axis + 1 :]) for axis, v in enumerate(scope)}
        return [steps.get(variable, 0) for variable in among]

    @property
    def traced_back(self) -> bool:
        """Whether the task asks for states, which a traceback finds."""
        return self.plan.task.kind in ("max", "sample")

    @cached_property
    def volumes(self) -> list[int]:
        """The number of entries of each of the core's tensors in one slice."""
        return [*map(self.plan.tree.volume, self.scopes)]

    @cached_property
    def starts(self) -> list[int]:
        """Where each boundary tensor of a slice begins when they lie end to end, then the total."""
        return [0, *accumulate(self.volumes[: len(self.boundary)])]

    @cached_property
    def whole_starts(self) -> list[int]:
        """As `starts`, for the boundary's whole tensors, which have the axes of the cut too."""
        return [0, *accumulate([self.plan.tree.volumes[tensor] for tensor in self.boundary])]

    @cached_property
    def step_scopes(self) -> list[Scope]:
        """All the variables of each step."""
        return [(*step.dropped, *self.scopes[step.result]) for step in self.steps]

    @property
    def slices(self) -> int:
        """The number of joint states of the cut."""
        return self.plan.tree.volume(self.cut)

    @cached_property
    def cost(self) -> int:
        """Multiply-adds of the forward pass, over all slices."""
        return self.slices * sum(map(self.plan.tree.volume, self.step_scopes))

    @cached_property
    def entries(self) -> int:
        """The numbers that one row needs at a time: each tensor of a slice, and its adjoint."""
        return 2 * (sum(self.volumes) + self.whole_starts[-1] * bool(self.cut))

    @cached_property
    def maximised(self) -> set[int]:
        """The variables that it maximises over."""
        return {v for step in self._tree_steps if step.maximise for v in step.dropped}

    def cut_down(self, entries: float, cost: float) -> "Core | None":
        """This core with a cut that leaves at most `entries`, or None if that costs over `cost`.

        The cut grows greedily, by the variable whose tensors have the most entries.
        """
        core = self
        while core.entries > entries and core.cost <= cost:
            gains = Counter[int]()
            for scope, volume in zip(core.scopes, core.volumes, strict=True):
                gains.update(dict.fromkeys(scope, volume))
            # Slices are combined last, so with a maximum only maximised variables can be cut.
            allowed = [v for v, _ in gains.most_common() if v in (self.maximised or gains)]
            if not allowed:
                return None
            core = replace(core, cut=(*core.cut, allowed[0]))
        return core if core.cost <= cost else None

    def cost_given(self, case: dict[int, int]) -> float:
        """As `cost`, over just the states that some evidence and the tables' zeros leave."""
        plan, sizes = self.plan, np.array(self.plan.sizes, float)
        known = plan.states | {variable: np.array([state]) for variable, state in case.items()}
        for variable, states in possible_states(plan.structure, plan.factors, known).items():
            sizes[variable] = min(sizes[variable], len(states))
        size_of = sizes.tolist().__getitem__
        return self.slices * sum(math.prod(map(size_of, scope)) for scope in self.step_scopes)
