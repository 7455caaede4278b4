"""The first steps of a large tree, held as arrays, and grouped so that many run as one.

A *stack* is a set of steps, its *members*, of one round and of about one shape. One call to NumPy
runs them all. The tensors that stacks use lie end to end in one array, the *pool*, each with its
variables in rising order. As in `rounds`, scopes are padded with a *filler* variable of one state.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from jaxshield.engine.plan.leaves import Leaf, LeafTable, Source
from jaxshield.engine.plan.rounds import MOST_TERMS, Round, Rounds
from jaxshield.engine.plan.tree import Work
from jaxshield.engine.types import Scope, Task
from jaxshield.segments import chunk_slices, ranges, starts_of

_MOST_AXES = 6
"""A leaf with more axes takes no part in stacks."""
_BUSY_ENTRIES = (
    2000  # With so many entries in all its rows, copying a tensor costs more than a call.
)
"""With so many entries over all rows, copying a tensor into the pool costs more than a call."""
_PADDING = 4096
"""The most multiply-adds that a stack may waste on padding. Starting another takes as long."""


class Operand(NamedTuple):
    """One tensor for each member of a stack.

    Attributes:
        axes: those of the stack that these tensors have.
        strides: (axes, members).
    """

    tensors: np.ndarray
    axes: Scope
    strides: np.ndarray

    def take(self, members: slice) -> "Operand":
        return Operand(self.tensors[members], self.axes, self.strides[:, members])


class StepStack(NamedTuple):
    """Steps with one pattern of axes. The first `dropped` axes are summed or maximised.

    Attributes:
        variables: (axes, members).
        shape: the largest size along each axis. If `padded`, some members' are smaller.
        operands: the left ones, and the right ones unless those are NOTHING.
    """

    variables: np.ndarray
    shape: tuple[int, ...]
    padded: bool
    operands: tuple[Operand, ...]
    result: Operand
    dropped: int = 0
    maximise: bool = False

    def in_parts(self, terms: int) -> Iterator["StepStack"]:
        """This stack split into stacks of at most `terms` multiply-adds, or else of one member."""
        length, count = max(1, terms // math.prod(self.shape)), self.variables.shape[1]
        for part in chunk_slices(count, length):
            yield self._replace(
                variables=self.variables[:, part],
                operands=tuple([operand.take(part) for operand in self.operands]),
                result=self.result.take(part),
            )

    def smallest_with(self, axis: int) -> int:
        """Which operand is the smaller of those that have an axis."""
        return len(self.operands) - 1 if axis in self.operands[-1].axes else 0


class LeafLoad(NamedTuple):
    """Leaves of one source, as a stack that copies them from there into the pool."""

    source: Source
    stack: StepStack


class Stacks:
    """The steps of a plan that `Rounds` finds.

    Args:
        sizes: of the variables, with all their states.
        states: those that remain, for the variables that have lost some.
        most_extra: as for `Rounds`.

    Attributes:
        loads, stacks: what is to run, in order.
        shallow: whether any step serves only to save rounds.
        rest: the leaves of the rest of the tree, and `remaining` their numbers in the whole.
        rest_task: the task, with the outputs that the rest must give.
        outputs: the variable of each output of the whole task, or the filler for a joint one.
        roots: the scalars among the leaves and the results.
        adjoints: for each tensor, whether the backward pass must reach its adjoint.
        starts: where each tensor begins in the pool, which has `entries` entries.
        gone: for each variable, whether it is `sliced` or has one state, which is then its `state`.
        numbers, axes, strides: those of each leaf in its source, with the leaves on the last axis.
    """

    def __init__(
        self,
        leaves: LeafTable,
        sizes: tuple[int, ...],
        states: Mapping[int, np.ndarray],
        task: Task,
        most_extra: float,
    ) -> None:
        filler = self._filler = len(sizes)
        self.sizes = np.array([*sizes, 1], np.int32)
        self.gone, self.sliced = self._mask_of(leaves.gone), self._mask_of(leaves.sliced)
        self.state = np.zeros_like(self.sizes)
        self.state[list(states)] = [kept[0] for kept in states.values()]
        self.state *= self.gone
        self.outputs = np.array([s[0] if len(s) == 1 else filler for s in task.outputs], np.int32)
        asked = self._mask_of(self.outputs)

        used, held = self._read(leaves, self._mask_of(states.keys()) & ~self.gone)
        scopes = np.sort(np.where(self.gone[self.axes], filler, self.axes), axis=0)
        numbers = np.flatnonzero(used & (scopes[0] != filler))
        last = asked & (task.kind == "max")
        found = Rounds(numbers, scopes[:, numbers], len(leaves), self.sizes, held, last, most_extra)
        used[found.numbers[found.numbers < len(leaves)]] = False

        self.shallow, self.stacks, self.cost = found.shallow, list[StepStack](), 0
        volumes = [np.where(used, self.sizes[scopes].prod(axis=0), 0)]
        for steps in found.steps:
            volumes.append(self._add(steps, sum(map(len, volumes))))
        self.volumes = np.concatenate(volumes)
        self.starts, self.entries = starts_of(self.volumes), int(self.volumes.sum())
        self.roots = np.flatnonzero(self.volumes == 1)
        self.loads = [load for source in leaves.spans for load in self._loads(leaves, source, used)]

        self.remaining: list[int] = np.flatnonzero(~used).tolist()
        self.rest = [leaves[tensor] for tensor in self.remaining]
        for tensor, column in zip(found.numbers.tolist(), found.scopes.T.tolist(), strict=True):
            if tensor >= len(leaves):
                scope = tuple([variable for variable in column if variable != filler])
                self.remaining.append(tensor)
                self.rest.append(Leaf(Source.STACKS, tensor, scope, scope))
        settled = self.gone.copy()
        for stack in self.stacks:
            settled[stack.variables[: stack.dropped]] = True
        self._in_rest = ~settled[self.outputs]
        self.rest_task = replace(task, outputs=(*compress(task.outputs, self._in_rest.tolist()),))
        tables = leaves.spans[Source.TABLE].stop * (task.kind == "derivatives")
        self.adjoints = self._above(asked & (task.kind == "marginals"), tables)

    def _mask_of(self, variables: Collection[int] | np.ndarray) -> np.ndarray:
        marks = np.zeros(len(self.sizes), bool)
        marks[variables if isinstance(variables, np.ndarray) else list(variables)] = True
        return marks

    def _read(self, leaves: LeafTable, pruned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Set `numbers`, `axes` and `strides` from the leaves.

        Returns which leaves can take part in stacks, and for each variable how many of the other
        leaves have it.
        """
        self.numbers = np.array(leaves.numbers, np.int32)
        ranks = np.fromiter(map(len, leaves.axes), int, len(leaves))
        variables = np.fromiter(chain.from_iterable(leaves.axes), np.int32)
        owners = np.arange(len(leaves)).repeat(ranks)
        places = np.arange(len(owners)) - starts_of(ranks)[owners]
        fit = ranks <= _MOST_AXES
        self.axes = np.full((ranks[fit].max(initial=1), len(leaves)), self._filler, np.int32)
        self.axes[places[fit[owners]], owners[fit[owners]]] = variables[fit[owners]]
        sizes = self.sizes[self.axes]
        self.strides = _strides(sizes.astype(int))
        fit &= np.where(self.gone[self.axes], 1, sizes).prod(axis=0, dtype=float) <= MOST_TERMS
        fit &= ~pruned[self.axes].any(axis=0)
        fit[leaves.spans[Source.ONES]] = False
        return fit, np.bincount(variables[~fit[owners]], minlength=len(self.sizes))

    def _add(self, steps: Round, first: int) -> np.ndarray:
        """Group a round's steps into stacks. Returns the volumes of the results, from tensor
        `first`.
        """
        # A variable's part in a step has three bits: dropped, in the left operand, in the right.
        # Steps can share a stack if their variables, sorted by part, have the same parts.
        left, right, dropped = (x.view(np.uint8) for x in steps[-3:])
        parts = 4 * dropped + 2 * left + right
        # Each variable with its part in the step, sorted, and the fillers cut off.
        keys = np.sort(steps.variables.astype(np.int64) << 3 | parts, axis=0)
        keys = keys[: (keys >> 3 != self._filler).any(axis=1).sum()]
        variables, parts = (keys >> 3).astype(np.int32), (keys & 7).astype(np.int8)
        sizes = self.sizes[variables]
        has = [parts & 2 > 0, parts & 1 > 0, (parts > 0) & (parts < 4)]
        strides = [_strides(np.where(present, sizes, 1)) for present in has]
        self.cost += int(sizes.prod(axis=0).sum())
        order = np.argsort(-parts, axis=0, kind="stable") * len(steps.left)
        order += np.arange(len(steps.left))
        kinds = 2 * 8 ** np.arange(len(parts)) @ parts.take(order) + steps.maximise
        tensors = steps.left, steps.right, np.arange(first, first + len(steps.left))
        for members, shape, padded in _alike(kinds, sizes.take(order)):
            cells, operands = order[: len(shape)].take(members, 1), []
            for present, stride, numbers in zip(has, strides, tensors, strict=True):
                axes = np.flatnonzero(present.take(cells[:, 0]))
                chosen = numbers[members].astype(np.int32)
                operands.append(Operand(chosen, tuple(axes.tolist()), stride.take(cells[axes])))
            result = operands.pop()
            used = tuple([operand for operand in operands if operand.axes])
            how = len(shape) - len(result.axes), bool(steps.maximise[members[0]])
            self.stacks.append(StepStack(variables.take(cells), shape, padded, used, result, *how))
        return np.where(has[2], sizes, 1).prod(axis=0)

    def _loads(self, leaves: LeafTable, source: Source, used: np.ndarray) -> Iterator[LeafLoad]:
        """The stacks that copy the `used` leaves of one source into the pool."""
        tensors = np.flatnonzero(used[leaves.spans[source]]) + leaves.spans[source].start
        axes = self.axes.take(tensors, 1)
        axes[self.gone[axes]] = self._filler
        order = axes.argsort(axis=0)
        variables = np.take_along_axis(axes, order, 0)
        sizes = self.sizes[variables]
        strides = np.take_along_axis(self.strides.take(tensors, 1), order, 0), _strides(sizes)
        for members, shape, padded in _alike((sizes > 1).sum(axis=0), sizes):
            rank, loaded = len(shape), tensors[members].astype(np.int32)
            given, pooled = (Operand(loaded, (*range(rank),), x[:rank, members]) for x in strides)
            yield LeafLoad(
                source, StepStack(variables[:rank, members], shape, padded, (given,), pooled)
            )

    def are_faster(self, rows: int) -> bool:
        """Whether stacks beat single steps, which many rows make long enough already."""
        return rows * self.entries < _BUSY_ENTRIES * len(self.volumes)

    @cached_property
    def places(self) -> np.ndarray:
        """For each entry of the task's marginals, its place in the array that the pool fills.

        That array has the states of all variables and of the filler, one entry for padding, and
        then the marginals of the rest.
        """
        lengths = self.sizes[self.outputs].astype(int)
        size_of = self.sizes.tolist().__getitem__
        others = [math.prod(map(size_of, scope)) for scope in self.rest_task.outputs]
        lengths[self._in_rest] = others
        starts = starts_of(self.sizes)[self.outputs]
        starts[self._in_rest] = self.sizes.sum() + 1 + starts_of(others)
        return ranges(starts, lengths)

    def _above(self, asked: np.ndarray, leaves: int) -> np.ndarray:
        """For each tensor, whether the backward pass needs its adjoint.

        It does for the first `leaves` tensors, for those at which the marginals of the `asked`
        variables are read, and for all that are made from those.
        """
        needed = np.arange(len(self.volumes)) < leaves
        for stack in self.stacks:
            for axis in range(stack.dropped):
                reader = stack.operands[stack.smallest_with(axis)]
                needed[reader.tensors] |= asked[stack.variables[axis]]
            for operand in stack.operands:
                needed[stack.result.tensors] |= needed[operand.tensors]
        return needed

    @property
    def work(self) -> Work:
        """As `Plan.work`."""
        adjoints, contractions, cost = self.adjoints, 0, 0
        for stack in self.stacks:
            uses = 1 + sum(adjoints[operand.tensors].astype(int) for operand in stack.operands)
            contractions += int(np.sum(uses))
            cost += int((uses * self.sizes[stack.variables].prod(axis=0)).sum())
            for axis in range(stack.dropped):
                read = stack.operands[stack.smallest_with(axis)].tensors
                read = read[adjoints[read]]
                contractions, cost = contractions + len(read), cost + int(self.volumes[read].sum())
        return Work(contractions, cost)


def _strides(sizes: np.ndarray) -> np.ndarray:
    """The strides, in entries, of arrays in C order whose shapes are the columns of `sizes`."""
    strides = np.ones_like(sizes)
    for axis in reversed(range(1, len(sizes))):
        strides[axis - 1] = strides[axis] * sizes[axis]
    return strides


def _alike(kinds: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, Scope, bool]]:
    """The columns of `sizes` in groups of one kind, split until little padding fills each up.

    Yields each group's members, its shape less the axes of size 1, and whether it is padded.
    """
    order = kinds.argsort(kind="stable")
    pending = np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1) if len(order) else []
    while pending:
        group = sizes.take(members := pending.pop(), 1)
        shape = group.max(axis=1).tolist()
        padding = len(members) * math.prod(shape) - int(group.prod(axis=0).sum())
        if padding <= _PADDING:
            yield members, tuple([size for size in shape if size > 1]), padding > 0
        else:
            means = group.mean(axis=1)
            axis = np.argmax(shape / means)
            pending += members[group[axis] <= means[axis]], members[group[axis] > means[axis]]
