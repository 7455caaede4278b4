"""The part of a dense pass on NumPy that runs a plan's stacks, each as one contraction.

A stack's members are merged with the rows into one axis, so the arithmetic sees only more rows.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from jaxshield.engine.kernels.arithmetic import ROW, Plain, Tensor, Wide, broadcastable, each
from jaxshield.engine.plan.leaves import Leaf, Source
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.stacks import LeafLoad, Operand, Stacks, StepStack
from jaxshield.engine.types import Rows, Scope
from jaxshield.segments import starts_of
from jaxshield.tracing import Array, concrete

_TERMS_AT_ONCE = 1 << 16
"""The most multiply-adds of one contraction: few enough for its operands to stay in cache."""


class Pool:
    """The tensors of a plan's stacks, for some rows. The forward pass is run at once.

    The backward pass replaces each tensor by its adjoint. After the last entry comes a 0, which
    stands for all padding.

    Args:
        values, soft: as for `DensePass`.

    Attributes:
        logs: of the stacks' roots, (roots, rows).
    """

    def __init__(
        self,
        plan: Plan,
        stacks: Stacks,
        arithmetic: Plain | Wide,
        values: np.ndarray,
        rows: Rows,
        soft: np.ndarray,
    ) -> None:
        self.plan, self.stacks, self.arithmetic, self.count = plan, stacks, arithmetic, rows.length
        self._rows = (rows.length,) * (rows.length > 1)  # One case needs no axis of rows.
        self._values, self._soft = values, soft
        self._codes = np.full((len(stacks.sizes), rows.length), -1, np.int32)
        self._codes[list(rows.columns)] = rows.codes.T
        self.known = np.where(stacks.sliced[:, None], self._codes, stacks.state[:, None])
        """The state of each variable that is no axis in the tree, (variables, rows)."""
        self._one = arithmetic.lift(np.ones(())), ()
        self._pool = each(
            lambda x: np.zeros((stacks.entries + 1, *self._rows), x.dtype), self._one[0]
        )
        for load in stacks.loads:
            for part in self._parts(load.stack):
                self._write(
                    self._places(part, part.result), self._leaves(LeafLoad(load.source, part))
                )
        for stack in stacks.stacks:
            for part in self._parts(stack):
                operands = [self._get(self._places(part, x), x.axes) for x in part.operands]
                left, right, *_ = *operands, self._one
                made = arithmetic.contract(left, right, frozenset(part.result.axes), part.maximise)
                self._put(self._places(part, part.result), part.result.axes, made)
        self._roots = stacks.starts[stacks.roots]
        self.logs = arithmetic.log(self._get(self._roots, ())[0]).reshape(-1, rows.length)

    def _parts(self, stack: StepStack) -> Iterator[StepStack]:
        return stack.in_parts(_TERMS_AT_ONCE // self.count)

    def _offsets(
        self, stack: StepStack, operand: Operand, starts: np.ndarray, end: int
    ) -> np.ndarray:
        """The place of each entry of an operand, (*shape, members), or `end` for padding."""
        places = starts
        for axis, strides in zip(operand.axes[::-1], operand.strides[::-1], strict=True):
            states = np.arange(stack.shape[axis]).reshape(-1, *[1] * places.ndim)
            steps = states * strides
            if stack.padded:
                steps = np.where(states < self.stacks.sizes[stack.variables[axis]], steps, end)
            places = places + steps
        return np.minimum(places, end) if stack.padded else places

    def _places(self, stack: StepStack, operand: Operand) -> np.ndarray:
        """Where the entries of an operand lie in the pool, (*shape, members)."""
        starts = self.stacks.starts.take(operand.tensors)
        return self._offsets(stack, operand, starts, self.stacks.entries)

    def _get(self, places: np.ndarray, axes: Scope) -> Tensor:
        """The tensor at some places, with members and rows merged into its last axis."""
        shape = *places.shape[:-1], places.shape[-1] * self.count
        return each(lambda pool: pool.take(places, 0).reshape(shape), self._pool), (*axes, ROW)

    def _put(self, places: np.ndarray, axes: Scope, tensor: Tensor) -> None:
        """The reverse of `_get`."""
        self._write(places, each(lambda x: self._unfolded(x, tensor[1], axes), tensor[0]))

    def _unfolded(self, array: Array, scope: Scope, axes: Scope) -> np.ndarray:
        """An array over `scope` as (*axes, members, rows)."""
        moved = concrete(broadcastable(array, scope, (*axes, ROW)))
        return moved.reshape(*moved.shape[:-1], -1, self.count)

    def _write(self, places: np.ndarray, value: Any) -> None:
        """Store a value that has a last axis of rows, or of length 1."""

        def write(pool: np.ndarray, array: np.ndarray) -> None:
            pool[places] = array if self._rows else array[..., 0]
            pool[-1] = 0

        each(write, self._pool, value)

    def _origins(self, load: LeafLoad, end: int) -> np.ndarray:
        """The place of each leaf's entries in their source, (*shape, members, rows or 1)."""
        stacks, (operand,) = self.stacks, load.stack.operands
        starts = np.zeros(len(operand.tensors), int)
        if load.source is not Source.MASK:
            starts = self._starts[load.source].take(stacks.numbers[operand.tensors])
        places = self._offsets(load.stack, operand, starts, end)[..., None]
        axes = stacks.axes.take(operand.tensors, 1)
        if stacks.gone[axes].any():
            strides = stacks.strides.take(operand.tensors, 1)[..., None]
            places = np.minimum(places + (self.known.take(axes, 0) * strides).sum(axis=0), end)
        return places

    @cached_property
    def _starts(self) -> dict[Source, np.ndarray]:
        tables, soft = self.plan.structure.start_array, np.array(self.plan.soft_starts)
        return {Source.TABLE: tables, Source.SOFT: soft}

    def _leaves(self, load: LeafLoad) -> Any:
        """The values of the leaves that a load copies, (*shape, members, rows or 1)."""
        numbers, lift = self.stacks.numbers[load.stack.result.tensors], self.arithmetic.lift
        if load.source is Source.MASK:
            codes = self._codes.take(numbers, 0)
            return lift((self._origins(load, 2**31) == codes) | (codes < 0))
        if load.source is Source.SOFT:
            entries = self._soft[self._origins(load, len(self._soft) - 1), np.arange(self.count)]
            return lift(entries, np.array(self.plan.pattern.logs)[numbers, None])
        places = self._origins(load, len(self._values) - 1)
        logs = self.plan.structure.logs
        return lift(self._values.take(places), places < logs if logs else False)

    def _view(self, leaf: Leaf) -> Any:
        start, shape = self.stacks.starts[leaf.number], [self.plan.sizes[v] for v in leaf.scope]
        span = slice(start, start + self.stacks.volumes[leaf.number])
        return each(lambda pool: pool[span].reshape(*shape, *self._rows), self._pool)

    def result(self, leaf: Leaf) -> Any:
        """The value of a leaf of the rest of the tree."""
        return each(np.copy, self._view(leaf))

    def hand_back(self, leaf: Leaf, adjoint: Tensor) -> None:
        """Store the adjoint of a leaf of the rest of the tree, for the stacks' backward pass."""
        scope = leaf.scope + (ROW,) * len(self._rows)
        aligned = each(lambda array: broadcastable(array, adjoint[1], scope), adjoint[0])
        each(np.copyto, self._view(leaf), aligned)

    def _backward(self) -> Iterator[tuple[StepStack, int, Tensor, Tensor]]:
        """For each operand whose adjoint is needed: its stack, side, value and adjoint."""
        needed, arithmetic = self.stacks.adjoints, self.arithmetic
        self._put(self._roots, (), (arithmetic.inverse(self._get(self._roots, ())[0]), (ROW,)))
        for stack in reversed(self.stacks.stacks):
            for part in self._parts(stack) if needed[stack.result.tensors].any() else ():
                above = self._get(self._places(part, part.result), part.result.axes)
                places = [self._places(part, operand) for operand in part.operands]
                values = [self._get(p, x.axes) for p, x in zip(places, part.operands, strict=True)]
                for side, operand in enumerate(part.operands):
                    if needed[operand.tensors].any():
                        other = values[1 - side] if len(values) > 1 else self._one
                        adjoint = arithmetic.contract(above, other, frozenset(operand.axes))
                        self._put(places[side], operand.axes, adjoint)
                        yield part, side, values[side], adjoint

    def marginals(self, rest: np.ndarray) -> np.ndarray:
        """All the task's marginals, (entries, rows), given those of the rest of the plan."""
        stacks, arithmetic = self.stacks, self.arithmetic
        firsts, end = starts_of(stacks.sizes), int(stacks.sizes.sum())
        beliefs = np.zeros((end + 1 + len(rest), self.count), arithmetic.dtype)
        beliefs[end + 1 :] = rest
        gone = np.flatnonzero(stacks.gone)
        beliefs[firsts[gone, None] + self.known[gone], np.arange(self.count)] = 1
        for stack, side, value, adjoint in self._backward():
            for axis in range(stack.dropped):
                if stack.smallest_with(axis) == side:
                    found, scope = arithmetic.contract(value, adjoint, frozenset([axis]))
                    found = self._unfolded(arithmetic.lower(found), scope, (axis,))
                    variables = stack.variables[axis]
                    states = Operand(variables, (axis,), np.ones((1, 1), int))
                    # The sums are 1 up to rounding. Dividing makes a certain state exactly 1.
                    beliefs[self._offsets(stack, states, firsts[variables], end)] = (
                        found / found.sum(0)
                    )
        return beliefs.take(stacks.places, 0)

    def add_derivatives(self, total: np.ndarray, weights: np.ndarray) -> None:
        """Add the derivatives by the pool's tables to `total`. Rows of weight 0 may hold NaN."""
        for _ in self._backward():
            pass
        for source, stack in self.stacks.loads:
            for part in self._parts(stack) if source is Source.TABLE else ():
                value, scope = self._get(self._places(part, part.result), part.result.axes)
                slopes = self._unfolded(self.arithmetic.lower(value), scope, part.result.axes)
                terms = np.where(weights != 0, slopes * weights, 0)
                places = self._origins(LeafLoad(source, part), len(total) - 1)
                terms = terms if places.shape == terms.shape else terms.sum(axis=-1)
                np.add.at(total, places.ravel(), terms.ravel())

    def given(self, stack: StepStack, states: np.ndarray, origin: np.ndarray) -> list[Tensor]:
        """A stack's two operands over the axes that it drops, at the `states` of the others.

        Args:
            states: (variables, draws), for draws from the rows `origin`.
        """
        tensors = []
        for operand in stack.operands:
            count = sum(axis < stack.dropped for axis in operand.axes)
            axes, kept = operand.axes[:count], list(operand.axes[count:])
            places = self._places(stack, Operand(operand.tensors, axes, operand.strides[:count]))
            steps = states[stack.variables[kept]] * operand.strides[count:, :, None]
            places = np.minimum(places[..., None] + steps.sum(axis=0), self.stacks.entries)
            places = (places * self.count + origin).reshape(*places.shape[:-2], -1)
            tensors.append((each(lambda pool, at=places: pool.take(at), self._pool), (*axes, ROW)))
        return [*tensors, self._one][:2]
