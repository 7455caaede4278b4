"""A task planned for one pattern of evidence: its leaves, its tree, where answers are read."""

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.engine.graph import GraphStructure
from jaxshield.engine.plan.elimination import Elimination
from jaxshield.engine.plan.leaves import Leaf, LeafTable, Source
from jaxshield.engine.plan.ordering import MinFill
from jaxshield.engine.plan.pruning import needed_factors, possible_states
from jaxshield.engine.plan.stacked_tree import StackedTree
from jaxshield.engine.plan.stacks import Stacks
from jaxshield.engine.plan.tree import NOTHING, Tree, Work, find_tree
from jaxshield.engine.types import Rows, Scope, Task
from jaxshield.reductions import by_column
from jaxshield.tracing import SameArray, is_traced

_WORTH_PRUNING = 3e-5
"""The seconds for each leaf that removing impossible states takes. A plan that justifies less
search than that is not pruned.
"""
_MANY_LEAVES = 3000
"""With fewer leaves, too few steps are alike to repay stacking them."""
_SAVED_A_STEP = 2e-6
"""The seconds that running a step in a stack saves, to weigh against `worth`."""


class Pattern(NamedTuple):
    """How evidence enters a plan."""

    sliced: frozenset[int]
    """Variables observed in every row: tables are indexed by them, and lose their axes."""
    masked: frozenset[int] = frozenset()
    """Variables that may be blank: they keep their axes, and get a vector of zeros and ones."""
    soft: tuple[Scope, ...] = ()
    """The scopes of the factors that differ from row to row."""
    logs: tuple[bool, ...] = ()
    """Which of those come as logarithms."""

    @staticmethod
    def of(rows: Rows, unsliceable: frozenset[int]) -> "Pattern":
        """The cheapest pattern that takes these rows. `unsliceable` variables are always masked."""
        columns, codes = frozenset(rows.columns), rows.codes
        soft = rows.soft_scopes
        logs = tuple([block.log for block in rows.soft for _ in block.scopes])
        masked = columns & unsliceable.union(*soft)
        if is_traced(codes):
            masked |= columns.difference(rows.complete or ())
        elif codes.size and codes.min() < 0:
            least, most = (by_column(ufunc, codes) for ufunc in (np.minimum, np.maximum))
            columns = frozenset(np.compress(most >= 0, rows.columns).tolist())
            masked = columns & masked.union(np.compress(least < 0, rows.columns).tolist())
        return Pattern(columns - masked, masked, soft, logs)

    def covers(self, other: "Pattern") -> bool:
        """Whether a plan with this pattern can run rows that have the other."""
        return (
            (self.soft, self.logs) == (other.soft, other.logs)
            and self.sliced <= other.sliced
            and other.masked <= self.masked
            and other.sliced - self.sliced <= self.masked
        )


class PlannedOutput(NamedTuple):
    """Where an output is read: it is `tensor` times its adjoint, summed down to `scope`.

    A tensor's *adjoint* is the derivative of the log mass by it.
    """

    tensor: int
    """NOTHING if the output does not depend on the tree."""
    scope: Scope
    observed: Leaf | None = None
    """For a sliced variable, whose evidence is itself the answer."""


class Plan:
    """How to run a task for one pattern of evidence. Of the values, only the zeros matter to it.

    Args:
        worth: the seconds of planning that saving one multiply-add is worth.
        optimize: the caller's opt_einsum optimiser, if any.
        case: states to take as given, for a plan that serves one row alone.
        order: an elimination order to follow instead of searching.
        shallow: a large plan may spend multiply-adds so that more of its steps run side by side.
        stacked: a large plan gets stacks even with `optimize` or `order`, which serve for the rest.

    Attributes:
        factors: the numbers of the factors that the task needs. They are the first leaves.
        sizes: the number of states that each variable has left after pruning.
        leaves, tree: the tensors to start from, and their contractions.
    """

    recomputed: frozenset[int] = frozenset()
    """Tensors that a dense pass does not store, to save memory."""
    stacks: Stacks | None = None
    """In a large plan, the tree's first steps, which NumPy runs many at a time."""
    handed_back: frozenset[int] = frozenset()
    """In the `rest` of such a plan, the leaves whose adjoints the stacks need."""
    _rest: "Plan | None" = None

    @collector_paused()
    def __init__(
        self,
        structure: GraphStructure,
        task: Task,
        pattern: Pattern,
        worth: float,
        optimize: Any = None,
        case: dict[int, int] | None = None,
        order: Sequence[int] | None = None,
        shallow: bool = True,
        stacked: bool = False,
    ) -> None:
        self.structure, self.task, self.pattern, self.worth = structure, task, pattern, worth
        self.case, self.shallow = case, shallow
        asked = set(chain.from_iterable(task.outputs))
        fixed = {**(case or {}), **dict(structure.fixed)}
        needed = asked.union(fixed, pattern.sliced, pattern.masked, *pattern.soft)
        everything = task.kind == "derivatives" and not task.skip_barren
        self.factors = needed_factors(
            structure, range(len(structure.sizes)) if everything else needed
        )
        maximised = asked if task.kind == "max" else set()
        self.states = {variable: np.array([state]) for variable, state in fixed.items()}
        """The states that remain, for the variables that have lost some."""

        def prune() -> bool:
            before = sum(map(len, self.states.values())), len(self.states)
            if not task.at_zeros:
                self.states = possible_states(structure, self.factors, self.states)
            return before != (sum(map(len, self.states.values())), len(self.states))

        pruned = order is not None or case is not None or optimize is not None
        if pruned:
            prune()
        stacked = stacked or (order is None and optimize is None)
        most_extra = shallow * _SAVED_A_STEP / max(worth, 1e-12) if stacked else None
        scopes = self._lay_out(most_extra)
        if not pruned and not structure.nonzero.all():
            # A quick plan tells whether the plan is heavy enough to repay pruning and a search.
            self._set_tree(find_tree(scopes, self.sizes, None, maximised))
            if self.tree.cost * worth < _WORTH_PRUNING * len(self.leaves):
                return
            if prune():
                scopes = self._lay_out(most_extra)
        optimizer = optimize or MinFill(worth, maximised) if order is None else Elimination(order)
        self._set_tree(find_tree(scopes, self.sizes, optimizer, maximised))

    def _lay_out(self, most_extra: float | None) -> list[Scope]:
        """Make the leaves for the states that remain. Returns the scopes that are left to order.

        Args:
            most_extra: as for `Stacks`, or None to make none.
        """
        structure, pattern = self.structure, self.pattern
        for variable in pattern.sliced & self.states.keys():
            del self.states[variable]
        self.sizes = list(structure.sizes)
        for variable, states in self.states.items():
            self.sizes[variable] = len(states)
        gone = pattern.sliced.union([v for v, size in enumerate(self.sizes) if size == 1])
        leaves, masked = LeafTable(pattern.sliced, gone), sorted(pattern.masked)
        leaves.add(Source.TABLE, self.factors, [structure.scopes[f] for f in self.factors])
        leaves.add(Source.MASK, masked, [*zip(masked)])
        leaves.add(Source.SOFT, range(len(pattern.soft)), [*pattern.soft])
        joints = [axes for axes in self.task.outputs if len(axes) > 1]
        leaves.add(Source.ONES, [0] * len(joints), joints)
        if most_extra is not None and len(leaves) >= _MANY_LEAVES:
            self.stacks = Stacks(leaves, structure.sizes, self.states, self.task, most_extra)
        self.leaves: Sequence[Leaf] = leaves if self.stacks else list(leaves)
        return [leaf.scope for leaf in (self.stacks.rest if self.stacks else self.leaves)]

    def _set_tree(self, tree: Tree) -> None:
        """Take the tree of what `_lay_out` left to order."""
        self.tree = tree
        if (stacks := self.stacks) is None:
            return
        assert isinstance(self.leaves, LeafTable)
        rest = copy.copy(self)
        rest.stacks, rest._rest, rest.leaves, rest.task = None, None, stacks.rest, stacks.rest_task
        rest.factors = [leaf.number for leaf in rest.leaves if leaf.source is Source.TABLE]
        made = np.array(stacks.remaining, int) >= len(self.leaves)
        needed = made & stacks.adjoints[stacks.remaining]
        rest.handed_back = frozenset(np.flatnonzero(needed).tolist())
        self.tree, self._rest = StackedTree(self.leaves, stacks, tree), rest

    @property
    def rest(self) -> "Plan":
        """The plan of what runs step by step after the stacks. Without stacks, this one."""
        return self._rest or self

    def again(self, optimize: Any, shallow: bool) -> "Plan":
        """A plan for the same job, with stacks if this one has any."""
        arguments = self.structure, self.task, self.pattern, self.worth, optimize, self.case
        return Plan(*arguments, shallow=shallow, stacked=self.stacks is not None)

    def view(self, leaf: Leaf, array: SameArray) -> SameArray:
        """A leaf's tensor, from an array whose first axes are the leaf's `axes`.

        Pruned states are taken out. The axes are then `scope`, `sliced`, and any further ones.
        """
        wanted = leaf.scope + leaf.sliced
        if len(wanted) == len(leaf.axes) and self.states.keys().isdisjoint(leaf.axes):
            if wanted == leaf.axes:
                return array
            return array.transpose([*map(leaf.axes.index, wanted), *range(len(wanted), array.ndim)])
        kept: list[int] = []
        for variable in leaf.axes:
            states = self.states.get(variable)
            if variable not in leaf.scope and variable not in leaf.sliced:
                array = array[
                    (slice(None),) * len(kept) + (0 if states is None else states[0], ...)
                ]
                continue
            if states is not None:
                array = array.take(states, len(kept))
            kept.append(variable)
        if not leaf.sliced:
            return array
        axes = [kept.index(variable) for variable in wanted]
        return array.transpose([*axes, *range(len(kept), array.ndim)])

    def positions(self, leaf: Leaf) -> np.ndarray:
        """The view of a table leaf, as positions in `FactorGraph.values`."""
        span, shape = self.structure.span(leaf.number)
        return self.view(leaf, np.arange(span.start, span.stop).reshape(shape))

    @cached_property
    def soft_starts(self) -> list[int]:
        """Where each soft factor begins among a row's soft entries, and where the last ends."""
        size_of = self.structure.sizes.__getitem__
        return [0, *accumulate([math.prod(map(size_of, scope)) for scope in self.pattern.soft])]

    @cached_property
    def outputs(self) -> list[PlannedOutput]:
        """One for each output of marginals, or for each table leaf if derivatives are wanted."""
        if self.task.kind == "derivatives":
            return [PlannedOutput(t, self.leaves[t].scope) for t in range(len(self.factors))]
        if self.task.kind != "marginals" or not self.task.outputs:
            return []
        smallest = self.tree.smallest_holders()
        joints = {
            leaf.axes: PlannedOutput(tensor, leaf.scope)
            for tensor, leaf in enumerate(self.leaves[len(self.factors) :], len(self.factors))
            if leaf.source is Source.ONES
        }
        outputs = []
        for axes in self.task.outputs:
            if len(axes) > 1:
                outputs.append(joints[axes])
            elif axes and axes[0] in self.pattern.sliced:
                outputs.append(PlannedOutput(NOTHING, axes, Leaf(Source.MASK, axes[0], axes, axes)))
            elif axes and axes[0] in smallest:
                outputs.append(PlannedOutput(smallest[axes[0]], axes))
            else:
                outputs.append(PlannedOutput(NOTHING, ()))
        return outputs

    @cached_property
    def readers(self) -> dict[int, list[int]]:
        """For each tensor at which outputs are read, the numbers of those outputs."""
        readers: dict[int, list[int]] = {}
        for number, output in enumerate(self.outputs):
            readers.setdefault(output.tensor, []).append(number)
        return readers

    @cached_property
    def adjoints(self) -> set[int]:
        """The tensors whose adjoints the backward pass must reach."""
        return self.tree.above(self.readers.keys() - {NOTHING} | self.handed_back)

    @cached_property
    def index_map(self) -> np.ndarray | None:
        """For each entry of the marginals, its place among those computed, or -1 if it is pruned.

        None if no output has lost a state.
        """
        outputs = self.task.outputs if self.task.kind == "marginals" else ()
        if self.states.keys().isdisjoint(chain.from_iterable(outputs)):
            return None
        parts, start = [], 0
        for axes in self.task.outputs:
            part = np.full([self.structure.sizes[variable] for variable in axes], -1)
            kept = [self.states.get(v, np.arange(self.sizes[v])) for v in axes]
            shape = tuple(map(len, kept))
            part[np.ix_(*kept)] = np.arange(start, start + math.prod(shape)).reshape(shape)
            parts.append(part.ravel())
            start += math.prod(shape)
        return np.concatenate(parts)

    @cached_property
    def columns(self) -> Scope:
        """The variables whose codes this plan reads."""
        return tuple(sorted(self.pattern.sliced | self.pattern.masked))

    @cached_property
    def entries(self) -> int:
        """The length of the first axis of a result's values."""
        if self.task.kind == "derivatives":
            return self.structure.length
        return self.task.entries(self.structure.sizes)

    @cached_property
    def work(self) -> Work:
        """Contractions and multiply-adds for one case, forward and back."""
        if self.stacks:
            rest, stacked = self.rest.work, self.stacks.work
            return Work(rest.contractions + stacked.contractions, rest.cost + stacked.cost)
        tree, adjoints = self.tree, self.adjoints
        uses = [1 + (step.left in adjoints) + (step.right in adjoints) for step in tree.steps]
        read = sum(
            tree.volumes[output.tensor] for output in self.outputs if output.tensor != NOTHING
        )
        cost = sum(map(int.__mul__, uses, tree.step_costs))
        return Work(sum(uses) + len(self.outputs), cost + read)
