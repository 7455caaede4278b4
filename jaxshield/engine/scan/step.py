"""One time step of a scan: a slice's contractions, forward and back, on NumPy or JAX.

Marginals come from derivatives, as in the rest of the engine. The *adjoint* of a tensor is the
derivative of the log mass by it, and a tensor times its adjoint is the posterior of its variables.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshield.engine.kernels.arithmetic import ROW, Plain, Tensor, Wide, broadcastable, each
from jaxshield.engine.kernels.traceback import choose, settle
from jaxshield.engine.plan.leaves import Source
from jaxshield.engine.scan.lookups import Lookup
from jaxshield.engine.scan.plans import SlicePlan
from jaxshield.engine.scan.scaling import in_order
from jaxshield.segments import split
from jaxshield.tracing import Array

MEMBER = -2
"""In a scope, the axis over the tables of a `Lookup`."""
SUMMED_ROW = -3
"""In a scope, the axis of rows where it is to be summed. A contraction never sums `ROW`."""


class StepInputs(NamedTuple):
    """The evidence of one step for a block of rows. Over time, each array has axes in front."""

    codes: Array
    """State positions, (columns, rows), with -1 for a blank."""
    soft: Array
    """The soft factors end to end, (entries, rows)."""
    live: Array
    """(rows,): the sequences that have not ended."""
    uniforms: Array
    """For sampling, (draws, rows)."""


class ForwardValues(NamedTuple):
    """What the forward pass of one step has computed, which its backward pass reads."""

    inputs: StepInputs
    tensors: list[Any]
    """By their numbers in the plan."""
    lines: list[Array]
    """For each lookup, the numbers of the lines that were taken, (members, rows)."""
    products: list[list[Any]]
    """For each lookup, those lines, then their products in pairs, and so on down to one."""


class TimeStep:
    """A slice's plan with the values of its tables.

    The contractions that do not depend on the evidence are done here, once for all steps.

    Args:
        values: the graph's values, lifted into the arithmetic.
    """

    def __init__(self, plan: SlicePlan, arithmetic: Plain | Wide, values: Any) -> None:
        self.plan, self.arithmetic, self.xp = plan, arithmetic, arithmetic.xp
        self.sizes = sizes = plan.structure.sizes
        self.soft_starts = [0, *accumulate([sizes[variable] for variable in plan.roles.soft])]
        self.matrices: list[Any] = []
        # By lookup of maximised sensors, the sensor's state for each entry of the matrix.
        self.sensor_states: dict[int, Array] = {}
        for number, lookup in enumerate(plan.lookups):
            positions = lookup.positions
            if lookup.choices:
                positions, self.sensor_states[number] = self._best_for_blanks(lookup, values)
            self.matrices.append(each(lambda x, places=positions: x[places], values))
        self.one = arithmetic.lift(np.ones(())), ()
        # A contraction with one operand has `NOTHING`, which is -1, for the other.
        self.constants: list[Any] = [None] * len(plan.scopes) + [self.one]
        for tensor, leaf in enumerate(plan.leaves):
            if leaf.source is Source.TABLE:
                table = each(lambda x, f=leaf.number: plan.plan.structure.part(x, f), values)
                self.constants[tensor] = (
                    each(lambda x, f=leaf: plan.plan.view(f, x), table),
                    leaf.scope,
                )
        self._contract(self.constants, varying=False)

    def _best_for_blanks(self, lookup: Lookup, values: Any) -> tuple[Array, Array]:
        """A lookup's `positions` with each blank at the sensor's most probable state.

        Also returns the state that each entry then stands for, (lines, joint states of the scope).
        """
        xp, count, width = self.xp, lookup.choices, lookup.positions[0].size
        runs = lookup.positions[:-2].reshape(-1, 1 + count, width)[:, 1:]
        weights = each(lambda x: x[runs.transpose(1, 0, 2).reshape(count, -1)], values)
        (best,) = choose((weights, (0, ROW)), (0,), (count,), len(runs) * width, None)
        observed = np.indices(runs.shape, np.int32)[1]
        states = xp.concatenate([best.reshape(-1, 1, width).astype(np.int32), observed], axis=1)
        positions = xp.take_along_axis(runs, states, axis=1).reshape(-1, *lookup.positions[0].shape)
        return xp.concatenate([positions, lookup.positions[-2:]]), states.reshape(-1, width)

    def _contract(self, tensors: list[Any], varying: bool) -> None:
        """Fill in the results of the contractions that vary by row, or of those that do not."""
        plan, contract = self.plan, self.arithmetic.contract
        for left, right, result, _, maximise in plan.steps:
            if (result in plan.varying) == varying:
                keep = plan.scopes[result]
                tensors[result] = contract(tensors[left], tensors[right], keep, maximise)

    def forward(self, inputs: StepInputs, past: Any) -> ForwardValues:
        """Every tensor of the step, given the incoming message `past`, (*states, rows)."""
        plan = self.plan
        lift = self.arithmetic.lift
        done = ForwardValues(inputs, [*self.constants], [], [])
        for tensor in range(len(plan.plan.factors), plan.first_lookup):
            leaf, number = plan.leaves[tensor], tensor - plan.first_soft
            if leaf.source is Source.MASK:
                code = inputs.codes[plan.roles.columns.index(leaf.number)]
                value = lift((np.arange(self.sizes[leaf.number])[:, None] == code) | (code < 0))
            else:
                value = lift(
                    inputs.soft[slice(*self.soft_starts[number : number + 2])],
                    plan.roles.logs[number],
                )
            value = value if leaf.scope else each(lambda x: x[0], value)
            done.tensors[tensor] = value, (*leaf.scope, ROW)
        for number, lookup in enumerate(plan.lookups):
            lines = self._lines(lookup, inputs.codes)
            products = [each(lambda x, n=lines: x.take(n, 0, mode="clip"), self.matrices[number])]
            for _ in range(len(lookup.first_lines).bit_length() - 1):
                products.append(self._multiply(*_halves(products[-1]), lookup))
            done.lines.append(lines)
            done.products.append(products)
            whole = each(lambda x: x[0], products[-1])
            done.tensors[plan.first_lookup + number] = whole, (ROW, *lookup.scope)
        done.tensors[plan.past] = past, (*plan.roles.past, ROW)
        self._contract(done.tensors, varying=True)
        return done

    def _lines(self, lookup: Lookup, codes: Array) -> Array:
        """The line that each of a lookup's tables takes for these codes, (members, rows)."""
        lines = lookup.first_lines[:, None]
        for columns, strides in zip(lookup.columns.T, lookup.strides.T, strict=True):
            observed = codes[columns] if len(columns) > 1 else codes[columns[0], None]
            lines = lines + observed * strides[:, None]
        return lines

    def _multiply(self, a: Any, b: Any, lookup: Lookup) -> Any:
        """The product of two stacks of a lookup's lines, entry by entry."""
        scope = MEMBER, ROW, *lookup.scope
        keep = frozenset([MEMBER, *lookup.scope])
        return in_order(self.arithmetic.contract((a, scope), (b, scope), keep), scope)

    def message(self, done: ForwardValues) -> Any:
        """The message to the next step, before it is rescaled, (*states, rows)."""
        return in_order(done.tensors[self.plan.message], (*self.plan.roles.future, ROW))

    def backward(self, done: ForwardValues, seed: Any, weights: Any = None) -> dict[int, Tensor]:
        """The adjoints that the plan needs, by tensor, given `seed`: that of the outgoing message.

        With `weights`, (rows,), the adjoint of a tensor that all rows share is their weighted sum.
        """
        plan, contract, tensors = self.plan, self.arithmetic.contract, done.tensors
        adjoints: dict[int, Tensor] = {plan.message: (seed, (*plan.roles.future, ROW))}
        for left, right, result, _, _ in reversed(plan.steps):
            for operand, other in (left, right), (right, left):
                if operand not in plan.adjoints:
                    continue
                adjoint, cofactor = adjoints[result], tensors[other]
                if weights is not None and result in plan.varying and operand not in plan.varying:
                    adjoint = contract(adjoint, (weights, (ROW,)), plan.scopes[result])
                    adjoint, cofactor = _rows_summed(adjoint), _rows_summed(cofactor)
                adjoints[operand] = contract(adjoint, cofactor, plan.scopes[operand])
        return adjoints

    def backward_message(self, adjoints: dict[int, Tensor], past: Any) -> Any:
        """The message to the step before: the adjoint of `past`, in the same shape."""
        adjoint = in_order(adjoints[self.plan.past], (*self.plan.roles.past, ROW))
        return each(lambda x, like: self.xp.broadcast_to(x, like.shape), adjoint, past)

    def marginals(
        self, done: ForwardValues, adjoints: dict[int, Tensor], interface: Array
    ) -> Array:
        """The outputs' marginals end to end, (entries, rows).

        Args:
            interface: the joint posterior of the interface, (*states, rows).
        """
        plan, arithmetic, xp, rows = self.plan, self.arithmetic, self.xp, len(done.inputs.live)
        joints: dict[int, Tensor] = {plan.message: (interface, (*plan.roles.future, ROW))}
        parts = {plan.roles.future[0]: interface} if len(plan.roles.future) == 1 else {}
        for tensor in sorted(set(plan.readers.values()) - {plan.message}):
            scope = plan.scopes[tensor]
            joint, axes = arithmetic.contract(done.tensors[tensor], adjoints[tensor], scope)
            joints[tensor] = arithmetic.lower(joint), axes
        for number, lookup in enumerate(plan.lookups):
            if sensors := [variable for variable in lookup.sensors if variable in plan.readers]:
                parts |= self._of_sensors(done, number, sensors, joints[plan.first_lookup + number])
        for variable in plan.readers.keys() - parts.keys():
            joint, axes = joints[plan.readers[variable]]
            others = tuple([axis for axis, v in enumerate(axes) if v not in (variable, ROW)])
            kept = tuple([v for v in axes if v in (variable, ROW)])
            part = broadcastable(joint.sum(axis=others), kept, (variable, ROW))
            total = part.sum(axis=0)  # It is 1 up to rounding; a certain state becomes exactly 1.
            parts[variable] = part / xp.where(total > 0, total, 1)
        certain = xp.ones((1, rows), arithmetic.dtype)
        return xp.concatenate([certain[:0], *[parts.get(v, certain) for v in plan.roles.outputs]])

    def _of_sensors(
        self, done: ForwardValues, number: int, sensors: list[int], joint: Tensor
    ) -> dict[int, Array]:
        """The marginals of some sensors of one lookup, given the posterior `joint` of its scope.

        An observed sensor is certain. A blank one has its table, averaged by that posterior.
        """
        lookup, xp = self.plan.lookups[number], self.xp
        parents = in_order(joint, (*lookup.scope, ROW)).reshape(-1, len(done.inputs.live))
        matrix = self.arithmetic.lower(self.matrices[number]).reshape(-1, len(parents))
        expected = Plain(xp, matrix.dtype).contract(
            (matrix, (0, 1)), (parents, (1, ROW)), frozenset([0])
        )
        sizes = [self.sizes[variable] for variable in sensors]
        members = np.repeat([lookup.sensors[variable] for variable in sensors], sizes)
        columns = np.repeat([self.plan.roles.columns.index(v) for v in sensors], sizes)
        states = np.concatenate([*map(np.arange, sizes)])[:, None]
        codes = done.inputs.codes[columns]
        lines = (done.lines[number][members] - codes + states).clip(0, len(matrix) - 1)
        found = xp.take_along_axis(in_order(expected, (0, ROW)), lines, axis=0)
        found = xp.where(codes < 0, found, codes == states)
        return dict(zip(sensors, split(found, sizes), strict=True))

    def derivatives(
        self, done: ForwardValues, adjoints: dict[int, Tensor], weights: Array
    ) -> tuple[list[Array], list[Array], Array]:
        """The step's weighted derivatives: by each table, each lookup's lines, and soft entries.

        For "counts", and for a value that came as a logarithm, each is multiplied by its value,
        since d/d(ln x) = x d/dx.
        """
        plan, arithmetic, counts = self.plan, self.arithmetic, self.plan.kind == "counts"

        def read(tensor: int, log: bool, *rows: int) -> Array:
            adjoint, scope = adjoints[tensor], plan.leaves[tensor].scope
            if log:
                adjoint = arithmetic.contract(adjoint, done.tensors[tensor], plan.scopes[tensor])
            adjoint = arithmetic.lower(in_order(adjoint, (*scope, *rows)))
            return self.xp.broadcast_to(
                adjoint, (*[self.sizes[v] for v in scope], *adjoint.shape[len(scope) :])
            )

        starts, logs = plan.plan.structure.starts, plan.structure.logs
        tables = [read(t, counts or starts[f] < logs) for t, f in enumerate(plan.plan.factors)]
        soft = [done.inputs.soft[:0].astype(arithmetic.dtype)]
        for number, log in enumerate(() if counts else plan.roles.logs):
            soft.append(
                read(plan.first_soft + number, log, ROW).reshape(-1, len(weights)) * weights
            )
        lines = []
        for number, (lookup, products) in enumerate(zip(plan.lookups, done.products, strict=True)):
            adjoint = in_order(adjoints[plan.first_lookup + number], (MEMBER, ROW, *lookup.scope))
            relative = counts or lookup.logs[lookup.strides[:, 0] > 0].all()
            if relative:  # A line times its derivative is the marginal of the lookup's scope.
                adjoint = arithmetic.lower(self._multiply(adjoint, products[-1], lookup))
            else:
                adjoint = self._of_lines(lookup, products, adjoint)
            lines.append(adjoint * weights.reshape(-1, *[1] * len(lookup.scope)))
        return tables, lines, self.xp.concatenate(soft)

    def _of_lines(self, lookup: Lookup, products: list[Any], adjoint: Any) -> Array:
        """The derivative by each line that was looked up: that by their product, times the others.

        It goes back down the tree of pairwise products, and so needs no division by a line.
        """
        for level in products[-2::-1]:
            halves = [self._multiply(adjoint, half, lookup) for half in _halves(level)[::-1]]
            adjoint = each(lambda *x: self.xp.concatenate(x), *halves)
        derivatives = self.arithmetic.lower(adjoint)
        if not lookup.logs.any():
            return derivatives
        relative = self.arithmetic.lower(self._multiply(adjoint, products[0], lookup))
        return self.xp.where(
            lookup.logs.reshape(-1, *[1] * (derivatives.ndim - 1)), relative, derivatives
        )

    def zeros(self) -> tuple[list[Array], list[Array]]:
        """Zeros to add derivatives to: an array for each table and for each lookup's matrix."""
        plan, dtype = self.plan, self.arithmetic.dtype
        tables = [
            [self.sizes[v] for v in leaf.scope] for leaf in plan.leaves[: len(plan.plan.factors)]
        ]
        lookups = [lookup.positions.shape for lookup in plan.lookups]
        return [self.xp.zeros(x, dtype) for x in tables], [self.xp.zeros(x, dtype) for x in lookups]

    def gradient(self, tables: list[Array], lookups: list[Array]) -> Array:
        """Those sums of derivatives as one vector, laid out like the graph's values."""
        plan, xp = self.plan, self.xp
        positions = [plan.plan.positions(leaf) for leaf in plan.leaves[: len(tables)]]
        sums = list(tables)
        for lookup, matrix, by_line in zip(plan.lookups, self.matrices, lookups, strict=True):
            if lookup.sensors:  # A blank stands for the sum over the sensor's states.
                relative = (plan.kind == "counts") | (lookup.positions < plan.structure.logs)
                by_line = by_line + by_line[lookup.blanks] * xp.where(
                    relative, self.arithmetic.lower(matrix), 1
                )
            positions.append(lookup.positions)
            sums.append(by_line)
        total = xp.zeros(plan.structure.length, self.arithmetic.dtype)
        if not sums:
            return total
        places = np.concatenate([np.ravel(x) for x in positions])
        return add_at(total, places, xp.concatenate([x.ravel() for x in sums]))

    def trace_back(self, done: ForwardValues, future: Array) -> tuple[Array, Array]:
        """The best or sampled states of the outputs and of the past interface, given the future's.

        All three are (variables, rows).
        """
        plan, xp, roles = self.plan, self.xp, self.plan.roles
        rows = xp.arange(len(done.inputs.live), dtype=np.int32)
        settled = {ROW: rows, **dict(zip(roles.future, future, strict=True))}
        uniforms = iter(done.inputs.uniforms)
        draw = None if plan.kind == "max" else lambda _: next(uniforms)
        settle(plan.steps, self.sizes, self.arithmetic, done.tensors.__getitem__, settled, draw)

        def stacked(variables: Sequence[int]) -> Array:
            states = [settled[v] if v in settled else 0 * rows for v in variables]
            return xp.stack([rows, *states])[1:].astype(np.int32)

        if not self.sensor_states:
            return stacked(roles.outputs), stacked(roles.past)
        parts = [stacked(plan.planned_outputs)]
        for number, states in self.sensor_states.items():
            lookup = plan.lookups[number]
            entries = done.lines[number][: len(lookup.sensors)]
            for variable in lookup.scope:
                entries = entries * self.sizes[variable] + settled[variable]
            parts.append(states.take(entries, mode="clip"))
        return xp.concatenate(parts)[plan.output_order], stacked(roles.past)


def add_at(total: Array, places: Array, terms: Array) -> Array:
    """`total` with `terms` added along its first axis. A NumPy array is changed in place.

    A place may be out of range only where the term is 0, or the sum is not used.
    """
    if isinstance(total, jax.Array):
        return total.at[places].add(terms, mode="drop", wrap_negative_indices=False)
    np.add.at(total, np.clip(places, 0, len(total) - 1), terms)
    return total


def _halves(stack: Any) -> tuple[Any, Any]:
    """The first and the second half of a stack of lines."""
    return each(lambda x: x[: len(x) // 2], stack), each(lambda x: x[len(x) // 2 :], stack)


def _rows_summed(tensor: Tensor) -> Tensor:
    """The tensor with its axis of rows renamed, so that the next contraction sums over it."""
    return tensor[0], tuple([SUMMED_ROW if v == ROW else v for v in tensor[1]])
