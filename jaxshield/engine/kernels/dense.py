"""Running a plan on whole arrays: a forward pass for the mass, a backward pass for the rest."""

import math
from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.engine.kernels.arithmetic import ROW, Plain, Tensor, Wide, broadcastable
from jaxshield.engine.kernels.pool import Pool
from jaxshield.engine.plan.leaves import Leaf, Source
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.tree import NOTHING
from jaxshield.engine.types import Result, Rows, Scope
from jaxshield.segments import starts_of
from jaxshield.tracing import Array, concrete


class DensePass:
    """One run of a plan over some rows, on NumPy or JAX. The forward pass runs on construction.

    `marginals`, `derivatives` or a traceback can then follow, once.

    Args:
        values: the graph's.
        rows: their soft factors are not read here, but from `soft`, (entries, rows).
        floor: masses whose logarithm is below this may have underflowed, and are given as NaN.

    Attributes:
        pool: on NumPy, what runs the plan's stacks, if it has any. `plan` is then the rest of it.
    """

    @collector_paused()
    def __init__(
        self,
        plan: Plan,
        arithmetic: Plain | Wide,
        values: Array,
        rows: Rows,
        soft: Array,
        floor: float,
    ) -> None:
        self.pool, self.entries = None, plan.entries
        if plan.stacks and arithmetic.xp is np and plan.stacks.are_faster(rows.length):
            self.pool = Pool(plan, plan.stacks, arithmetic, concrete(values), rows, concrete(soft))
            plan = plan.rest
        self.plan, self.arithmetic, self.rows = plan, arithmetic, rows
        self._tables, self._soft = values, soft
        self.xp = xp = arithmetic.xp
        # One case needs no axis of rows, and its tables are sliced without a copy.
        self.row_axis: Scope = () if rows.length == 1 and xp is np else (ROW,)
        codes = rows.codes.T if self.row_axis else rows.codes[0].tolist()
        self.codes = dict(zip(rows.columns, codes, strict=True))
        self.one = arithmetic.lift(np.ones(())), ()
        self.values: list[Any] = [self._load(leaf) for leaf in plan.leaves]
        self._forward()
        logs = [arithmetic.log(self.values[root][0]) for root in plan.tree.roots]
        least = 0.0 if self.pool is None else self.pool.logs.min(axis=0, initial=0)
        total = 0.0 if self.pool is None else self.pool.logs.sum(axis=0, dtype=float)
        least, total = reduce(xp.minimum, logs, least), sum(logs, total)
        self.log_mass = xp.where(least < floor, np.nan, total) + xp.zeros(rows.length)

    @property
    def all_unsure(self) -> bool:
        """Whether every row may have underflowed. All will run again, so results are not needed."""
        return self.xp is np and math.isnan(self.log_mass[0]) and np.isnan(self.log_mass).all()

    def select(self, leaf: Leaf, view: Array) -> Tensor:
        """The view of a table, at the rows' states of its sliced variables."""
        if not leaf.sliced:
            return view, leaf.scope
        index = (..., *[self.codes[variable] for variable in leaf.sliced])
        return (view if self.xp is np else self.xp.asarray(view))[index], leaf.scope + self.row_axis

    def _load(self, leaf: Leaf) -> Tensor:
        """A leaf's tensor in the arithmetic, with an axis of rows if it depends on the evidence."""
        plan, structure = self.plan, self.plan.structure
        scope, log = leaf.scope + self.row_axis, False
        if leaf.source is Source.TABLE:
            table = structure.part(self._tables, leaf.number)
            array, scope = self.select(leaf, plan.view(leaf, table))
            log = structure.starts[leaf.number] < structure.logs
        elif leaf.source is Source.MASK:
            states = plan.view(leaf, np.arange(plan.structure.sizes[leaf.number]))
            code = self.codes[leaf.number]
            array = ((states[..., None] if self.row_axis else states) == code) | (code < 0)
        elif leaf.source is Source.SOFT:
            start, stop = plan.soft_starts[leaf.number : leaf.number + 2]
            shape = [structure.sizes[v] for v in leaf.axes] + [-1] * len(self.row_axis)
            array = plan.view(leaf, self._soft[start:stop].reshape(shape))
            log = plan.pattern.logs[leaf.number]
        elif leaf.source is Source.STACKS and self.pool:
            return self.pool.result(leaf), scope
        else:
            array, scope = np.ones([plan.sizes[variable] for variable in leaf.scope]), leaf.scope
        return self.arithmetic.lift(array, log), scope

    def _forward(self) -> None:
        """Run the steps. If only the mass is wanted, each tensor is dropped after its use."""
        plan, values = self.plan, self.values
        values += [None] * len(plan.tree.steps) + [self.one]  # NOTHING picks the last.
        mass_only = plan.task.kind == "marginals" and not (plan.task.outputs or plan.handed_back)
        contract, value, scopes = self.arithmetic.contract, self.value, plan.tree.scopes
        for left, right, result, _, maximise in plan.tree.steps:
            if result not in plan.recomputed:
                operands = values[left] or value(left), values[right] or value(right)
                values[result] = contract(*operands, scopes[result], maximise)
                if mass_only:
                    values[left], values[right], values[NOTHING] = None, None, self.one

    def value(self, tensor: int) -> Tensor:
        """A tensor of the forward pass, made from its operands if it is not stored."""
        if (stored := self.values[tensor]) is not None:
            return stored
        tree = self.plan.tree
        left, right, _, _, maximise = tree.steps[tensor - len(self.plan.leaves)]
        operands = self.value(left), self.value(right)
        return self.arithmetic.contract(*operands, tree.scopes[tensor], maximise)

    def _backward(self) -> Iterator[tuple[int, Tensor]]:
        """Each needed tensor with the derivative of the log mass by it, roots first.

        An adjoint lacks the axes along which it is constant.
        """
        tree, needed, values = self.plan.tree, self.plan.adjoints, self.values
        contract, adjoints, leaves = self.arithmetic.contract, {}, len(self.plan.leaves)
        for root in needed.intersection(tree.roots):
            adjoints[root] = self.arithmetic.inverse(values[root][0]), values[root][1]
            yield root, adjoints[root]
        for left, right, result, _, _ in reversed(tree.steps):
            if result in needed:
                above = adjoints.pop(result)
                values[result] = None
                for operand, other in (left, right), (right, left):
                    if operand in needed:
                        new = contract(
                            above, values[other] or self.value(other), tree.scopes[operand]
                        )
                        if self.pool and operand in self.plan.handed_back:
                            self.pool.hand_back(self.plan.leaves[operand], new)
                        yield (
                            operand,
                            new if operand < leaves else adjoints.setdefault(operand, new),
                        )

    @collector_paused()
    def marginals(self) -> Result:
        """The task's marginals: each is a tensor times its adjoint, summed down to its scope."""
        plan, arithmetic, xp, rows = self.plan, self.arithmetic, self.xp, self.rows.length
        if self.all_unsure:
            return Result(self.log_mass, np.zeros((self.entries, rows), arithmetic.dtype))
        parts: list[Any] = [None] * len(plan.outputs)

        def read(number: int, tensor: Tensor) -> None:
            array, scope = arithmetic.lower(tensor[0]), plan.outputs[number].scope
            if self.row_axis:
                array = broadcastable(array, tensor[1], (*scope, ROW))
                array = xp.broadcast_to(array, (*array.shape[:-1], rows))
            elif len(scope) > 1:
                array = broadcastable(array, tensor[1], scope)
            parts[number] = array.reshape(-1, rows)

        for number in plan.readers.get(NOTHING, ()):
            observed = plan.outputs[number].observed
            read(number, self.one if observed is None else self._load(observed))
        for tensor, adjoint in self._backward():
            for number in plan.readers.get(tensor, ()):
                keep = frozenset(plan.outputs[number].scope)
                read(number, arithmetic.contract(self.value(tensor), adjoint, keep))
        packed = xp.concatenate([*parts, xp.zeros((1, rows), arithmetic.dtype)])
        if xp is np and parts:
            # The sums are 1 up to rounding. Dividing by them makes a certain state exactly 1.
            lengths = np.array([len(part) for part in parts])
            packed[:-1] /= np.add.reduceat(packed, starts_of(lengths)).repeat(lengths, 0)
        packed = packed[slice(-1) if plan.index_map is None else plan.index_map]
        if self.pool and self.entries:
            packed = self.pool.marginals(packed)
        return Result(self.log_mass, packed)

    def derivatives(self) -> Result:
        """The gradient of the weighted log masses by the graph's values. On NumPy only."""
        plan, usable = self.plan, np.isfinite(self.log_mass)
        weights = np.where(usable, self.rows.weighting, 0)
        total = np.zeros(plan.entries)
        if self.all_unsure:
            return Result(self.log_mass, total)
        for tensor, (value, axes) in self._backward():
            if tensor < len(plan.factors):
                leaf = plan.leaves[tensor]
                slopes = broadcastable(self.arithmetic.lower(value), axes, (*leaf.scope, ROW))
                slopes = slopes if usable.all() else np.where(usable, slopes, 0)
                positions, scope = self.select(leaf, plan.positions(leaf))
                if ROW in scope:
                    terms = np.broadcast_to(slopes * weights, positions.shape)
                    np.add.at(total, positions.ravel(), terms.ravel())
                else:
                    total[positions] += (slopes * weights).sum(axis=-1)
        if self.pool:
            self.pool.add_derivatives(total, weights)
        return Result(self.log_mass, total)
