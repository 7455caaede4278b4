"""The forward and backward passes over time for one block of sequences, as a pure function.

The forward pass carries the distribution of the interface from step to step. It divides each
message by a power of two, and the sum of those powers gives the log mass. The backward pass takes
the stored messages in reverse. It carries the derivative of the log mass by the message (the beta
of the forward-backward algorithm), or for a path the states chosen for the interface.

Where the messages do not fit in memory, the steps come in segments. Only each segment's first
message is stored, and the backward pass computes the others again.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshield.engine.kernels.arithmetic import ROW, Plain, Precision, Wide, WideValue, each
from jaxshield.engine.kernels.traceback import choose
from jaxshield.engine.scan.plans import SlicePlan
from jaxshield.engine.scan.scaling import Rescaler, over_states, times_two_to, widened
from jaxshield.engine.scan.step import StepInputs, TimeStep, add_at
from jaxshield.engine.scan.types import GRADIENTS, PATHS, ScanResult
from jaxshield.tracing import Array

Loop = Callable[..., tuple[Any, Any]]
"""A function of `loops`, which is called like `jax.lax.scan`."""


class SequenceBlock(NamedTuple):
    """The arrays of some sequences, with the rows last.

    Attributes:
        values: those of the graph of step 0, if there is one, and then of the later steps' graph.
        first: the evidence of step 0, if it has a slice.
        later: that of the other steps, with the axes (segments, steps) in front.
        start, weights: as in `ScanEvidence`.
        log_least: as for `Rescaler`.
    """

    values: tuple[Array, ...]
    first: StepInputs | None
    later: StepInputs
    start: WideValue | None
    log_least: Array
    weights: Array


class BlockGradients(NamedTuple):
    """The derivatives of the weighted log masses by the arrays of a `SequenceBlock`.

    Attributes:
        values: by each graph's values.
        first, later: by the soft entries of step 0, and of the later steps.
        start: by the mantissas of the starting distribution.
    """

    values: tuple[Array, ...]
    first: Array | None
    later: Array
    start: Array | None


class Passes:
    """A scan of one block in one precision, on NumPy or JAX. `run` gives its result.

    Args:
        plans: that of step 0, if it has a slice, and then that of the later steps.
        loops: one over the segments, and one over the steps of a segment.
        logs: which values of each slice come as logarithms.
    """

    def __init__(
        self,
        plans: tuple[SlicePlan, ...],
        precision: Precision,
        arithmetic: Plain | Wide,
        loops: tuple[Loop, Loop],
        block: SequenceBlock,
        logs: tuple[np.ndarray | bool, ...] = (False, False),
    ) -> None:
        self.arithmetic, self.xp, self.block = arithmetic, arithmetic.xp, block
        (self.outer, self.inner), self.kind = loops, plans[0].kind
        self.rescaler = Rescaler(self.xp, precision, block.log_least)
        steps = [
            TimeStep(plan, arithmetic, arithmetic.lift(values, is_log))
            for plan, values, is_log in zip(plans, block.values, logs, strict=False)
        ]
        self.first, self.later = steps[0], steps[-1]
        self.rows, self.shape = len(block.log_least), plans[0].shape
        self.scope = (*range(len(self.shape)), ROW)
        self.unit = self._filled(())
        # Whether the forward pass keeps all its messages for the backward pass.
        self.stores = self.kind not in ("mass", "filter") and len(block.later.live) == 1
        self.weights = self.xp.asarray(block.weights, arithmetic.dtype)

    def _filled(self, shape: tuple[int, ...]) -> Any:
        """Ones in the arithmetic, (*shape, rows)."""
        return each(lambda x: self.xp.broadcast_to(x, (*shape, self.rows)), self.later.one[0])

    def _where(self, rows: Array, a: Any, b: Any) -> Any:
        """The value `a` in the chosen rows, and `b` in the others."""
        return each(partial(self.xp.where, rows), a, b)

    def _total(self, a: Any, b: Any = None, maximise: bool = False) -> Any:
        """The sum over the states of a message, or of the product of two, (rows,)."""
        other = self.later.one if b is None else (b, self.scope)
        return self.arithmetic.contract((a, self.scope), other, frozenset(), maximise)[0]

    def _not_zero(self, total: Any) -> Any:
        """A total with 1 in place of 0, so that an impossible row can be divided by it."""
        return self._where((total.mantissa if self.rescaler.wide else total) > 0, total, self.unit)

    def _divided(self, message: Any, total: Any) -> Any:
        return self.arithmetic.multiply(message, self.arithmetic.inverse(self._not_zero(total)))

    def _over_segments(self, body: Any, carry: Any, inputs: Any, reverse: bool = False) -> Any:
        """The outer loop. A single segment is called directly, which leaves less to compile."""
        if len(self.block.later.live) > 1:
            return self.outer(body, carry, inputs, reverse)
        carry, found = body(carry, jax.tree.map(lambda x: x[0], inputs))
        return carry, jax.tree.map(lambda x: x[None], found)

    def run(self) -> ScanResult:
        """The block's result, with the rows as the last axis of each array.

        Its `values` are a pair, for step 0 and for the later steps, or `BlockGradients`. A row that
        may have underflowed has a log mass of NaN, and adds nothing to derivatives.
        """
        if self.kind == "simulate":
            return self._simulate()
        block, xp, backward = self.block, self.xp, self.kind not in ("mass", "filter")
        start, first_power, head = self._start()

        def segment(message: Any, inputs: StepInputs) -> Any:
            last, found = self.inner(partial(self._step_forward, self.stores), message, inputs)
            return last, (*found, message if backward else None)

        last, (powers, kept, starts) = self._over_segments(segment, start, block.later)
        all_powers = xp.concatenate([first_power[None], powers.reshape(-1, self.rows)])
        total = self._total(last, maximise=self.kind == "max")
        # Scales are powers of two, so their logarithms add without rounding.
        log_mass = all_powers.sum(axis=0) * math.log(2) + self.arithmetic.log(total)
        steps = xp.arange(len(all_powers), dtype=np.int32)[:, None] - (block.first is None)
        possible = xp.where(all_powers > -np.inf, len(all_powers), steps).min(axis=0)
        values = head, kept
        if backward:
            self.weights = xp.where(xp.isfinite(log_mass), self.weights, 0)
            values = self._backward(
                last, xp.isfinite(log_mass), first_power, (powers, kept, starts)
            )
        return ScanResult(log_mass, possible, widened(self._divided(last, total)), values)

    def _start(self) -> tuple[Any, Array, Array | None]:
        """The message that the later steps start from, its power of two, and step 0's marginals.

        The marginals are None unless the task is to filter.
        """
        block, xp, dtype = self.block, self.xp, self.arithmetic.dtype
        power = xp.zeros(self.rows, dtype)
        if block.start is None:  # A sequence without steps has a mass of 1.
            start = self.arithmetic.lift(np.eye(1, math.prod(self.shape)).reshape(*self.shape, 1))
        else:
            start = WideValue(block.start.mantissa.astype(dtype), block.start.exponent)
            if not self.rescaler.wide:
                start = Wide(xp, dtype).lower(start)
                lost = (start < self.rescaler.least) & (block.start.mantissa > 0)
                power = xp.where(over_states(lost).any(axis=0), np.nan, power)
        if block.first is None:
            return start, power, None
        message, first_power, marginals = self._forward(self.first, self.unit, block.first)
        return self._where(block.first.live, message, start), power + first_power, marginals

    def _forward(
        self, step: TimeStep, past: Any, inputs: StepInputs
    ) -> tuple[Any, Array, Array | None]:
        """One step forward: the rescaled message, its power of two, and any filtered marginals."""
        done = step.forward(inputs, past)
        message, power = self.rescaler.rescale(step.message(done))
        marginals = None
        if self.kind == "filter":
            seed, joint = self._seed(message, self._filled(self.shape), power)
            marginals = step.marginals(done, step.backward(done, seed), joint)
        return message, self.xp.where(inputs.live, power, 0), marginals

    def _step_forward(self, stores: bool, past: Any, inputs: StepInputs) -> Any:
        """The body of the forward loop. A row that has ended keeps its message.

        The outputs are the power of two, and the incoming message if it `stores` those, or else any
        filtered marginals.
        """
        message, power, marginals = self._forward(self.later, past, inputs)
        return self._where(inputs.live, message, past), (power, past if stores else marginals)

    def _seed(self, message: Any, future: Any, power: Array) -> tuple[Any, Array]:
        """The adjoint of a step's message before it was rescaled, and the interface's posterior.

        With the forward message a = `message` and the backward one b = `future`, these are b / (2
        ** `power` * sum(a * b)) and a * b / sum(a * b).
        """
        arithmetic, total = self.arithmetic, self._total(message, future)
        seed = times_two_to(self._divided(future, total), -self.rescaler.exponent(power))
        joint = arithmetic.ratio(arithmetic.multiply(message, future), self._not_zero(total))
        return self.rescaler.in_range(seed), joint

    def _backward(self, last: Any, usable: Array, first_power: Array, stored: Any) -> Any:
        """The backward pass over all steps, which gives the `values` of `run`.

        Args:
            last: the forward message after the final step.
            usable: the rows with a finite log mass. The others start from a message of zeros.
            first_power: the power of two of step 0.
            stored: from the forward pass, for each segment: the power of each step, each step's
                incoming message if those were kept, and the segment's first message.
        """
        block, differentiating, xp = self.block, self.kind in GRADIENTS, self.xp
        if self.kind in PATHS:
            uniforms = (block.first or jax.tree.map(lambda x: x[0, 0], block.later)).uniforms
            draw = None if self.kind == "max" else lambda _: uniforms[-1]
            states = choose((last, self.scope), self.scope[:-1], self.shape, self.rows, draw)
            future = xp.array(states if self.shape else np.zeros((0, self.rows)), np.int32)
        else:
            ones = self._filled(self.shape)
            future = self._where(usable, ones, each(lambda x: 0 * x, ones))

        def segment(carry: Any, per_segment: Any) -> Any:
            (message, future, sums), (inputs, powers, pasts, start) = carry, per_segment
            if not self.stores:
                pasts = self.inner(partial(self._step_forward, True), start, inputs)[1][1]
            step_back = partial(self._step_back, self.later)
            (message, future, tables), found = self.inner(
                step_back, (message, future, sums[0]), (inputs, powers, pasts), True
            )
            lookups, found = self._add_line_derivatives(sums[1], found)
            return (message, future, (tables, lookups)), found

        carry = last, future, self.later.zeros() if differentiating else ([], [])
        (message, future, sums), later = self._over_segments(
            segment, carry, (block.later, *stored), True
        )
        gradients, first = [self.later.gradient(*sums)] if differentiating else [], None
        if block.first is not None:
            tables, lookups = self.first.zeros() if differentiating else ([], [])
            at_first = block.first, first_power, self.unit
            (_, _, tables), first = self._step_back(self.first, (message, future, tables), at_first)
            lookups, first = self._add_line_derivatives(lookups, first)
            gradients = (
                [self.first.gradient(tables, lookups), *gradients] if differentiating else []
            )
        if not differentiating:
            return first, later
        by_start = None
        if block.start is not None:
            adjoint = widened(self._divided(future, self._total(message, future)))
            adjoint = WideValue(adjoint.mantissa, adjoint.exponent + block.start.exponent)
            by_start = Wide(xp, self.arithmetic.dtype).lower(adjoint) * self.weights
            by_start = by_start if block.first is None else xp.where(block.first.live, 0, by_start)
        return BlockGradients(tuple(gradients), first, later, by_start)

    def _step_back(self, step: TimeStep, carry: Any, at_step: Any) -> Any:
        """The body of the backward loop.

        Args:
            carry: this step's outgoing message; the backward message, or the states chosen for the
                interface; and the sums of the derivatives by the tables.
            at_step: this step's evidence, power of two and incoming message.
        """
        (message, future, tables), (inputs, power, past) = carry, at_step
        done, later = step.forward(inputs, past), step is self.later
        if self.kind in PATHS:
            found, earlier = step.trace_back(done, future)
        else:
            seed, joint = self._seed(message, future, power)
            if self.kind == "smooth":
                adjoints = step.backward(done, seed)
                found = step.marginals(done, adjoints, joint)
            else:
                weights = self.xp.where(inputs.live, self.weights, 0)
                seed = self._where(inputs.live, seed, each(lambda x: 0 * x, seed))
                adjoints = step.backward(done, seed, self.arithmetic.lift(weights))
                more, by_line, soft = step.derivatives(done, adjoints, weights)
                tables = [total + term for total, term in zip(tables, more, strict=True)]
                found = done.lines, by_line, soft
            earlier = step.backward_message(adjoints, past)
        return (past, self._where(inputs.live, earlier, future) if later else None, tables), found

    def _add_line_derivatives(self, lookups: list[Array], found: Any) -> tuple[list[Array], Array]:
        """Add some steps' derivatives by the lines that they took to the sum for each lookup.

        Returns the new sums, and the rest of the steps' outputs: the derivatives by soft entries.
        Doing this after the loop takes one scatter for all its steps.
        """
        if self.kind not in GRADIENTS:
            return lookups, found
        sums = []
        for total, lines, terms in zip(lookups, *found[:2], strict=True):
            terms = self.xp.broadcast_to(terms, (*lines.shape, *total.shape[1:]))
            sums.append(add_at(total, lines.ravel(), terms.reshape(lines.size, *total.shape[1:])))
        return sums, found[2]

    def _simulate(self) -> ScanResult:
        """Draw each step given the one before, without evidence.

        The later slice takes the previous step's states as its columns. They are the first of the
        outputs. The log mass is 0, or NaN where a step may have underflowed.
        """
        block, nothing = self.block, np.zeros((0, self.rows), np.int32)

        def draw(step: TimeStep, carry: Any, inputs: StepInputs) -> Any:
            done = step.forward(inputs._replace(codes=carry[0]), self.unit)
            states = step.trace_back(done, nothing)[0]
            power = self.rescaler.rescale(step.message(done))[1]
            return (states[: len(self.later.plan.roles.columns)], carry[1] + 0 * power), states

        assert block.first is not None
        zeros = self.xp.zeros(self.rows, self.arithmetic.dtype)
        carry, first = draw(self.first, (nothing, zeros), block.first)
        segment = partial(self.inner, partial(draw, self.later))
        (_, log_mass), later = self._over_segments(segment, carry, block.later)
        return ScanResult(log_mass, zeros.astype(np.int32), widened(self.unit), (first, later))
