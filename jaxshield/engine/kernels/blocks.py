"""The kernels: a plan as a pure JAX function, which works through its rows block by block.

A kernel takes operands (the graph's values, codes, soft entries, and then cotangents or seeds) and
returns each row's log mass and its results. Plain calls compile it, and traced calls embed it. A
*block* is the rows that run side by side, one in each of its *lanes*.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.circuit.allocation import Allocation
from jaxshield.engine.circuit.building import BuiltCircuit
from jaxshield.engine.circuit.circuit import (
    CODES,
    SOFT,
    Circuit,
    Input,
    ResultEntries,
    Stage,
    TermGroup,
)
from jaxshield.engine.kernels import serial, tiled
from jaxshield.engine.kernels.arithmetic import UNCHECKED, Precision, pick
from jaxshield.engine.kernels.core import CoreContext, DenseCore, in_slices, uniforms
from jaxshield.engine.kernels.dense import DensePass
from jaxshield.engine.kernels.loops import as_one_function, as_stored, filled
from jaxshield.engine.kernels.rowwise import RowWise
from jaxshield.engine.kernels.walk import first_entries, states_of, walk
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.types import Rows
from jaxshield.tracing import Array

RunBlock = Callable[[Any, list[Any], Array], tuple[Any, list[Array]]]
"""Takes a state, the operands of some rows with the rows last, and which of those rows count.
Returns the next state, and the rows' results with the rows last."""


@dataclass
class RowBlocks:
    """The rows that a kernel runs on.

    Attributes:
        total: their number. Only the first `count` need answers.
        take: gives all operands, for `lanes` rows from a given one on.
        axis: that of the rows in the results.
        dtype: the results' type of float.
    """

    total: int
    count: Array | int
    lanes: int
    take: Callable[[Array | int], list[Any]]
    axis: int
    dtype: Any

    def run(
        self, block: RunBlock, state: Any, shapes: Sequence[tuple[int, bool]]
    ) -> tuple[Any, Any]:
        """Run `block` on all the rows. Returns the last state and the results.

        Args:
            shapes: for each result, its length in one row and whether it holds floats.
        """
        blocks, kinds = -(-self.count // self.lanes), (np.int32, self.dtype)

        def step(turn: Any, carried: tuple[Any, Any]) -> tuple[Any, Any]:
            # The last block is moved back to fit, and goes first so that its neighbour overwrites
            # the rows that they share.
            first = (blocks - 1 - turn) * self.lanes
            start = jnp.minimum(first, self.total - self.lanes) if carried[1] else 0
            numbers = start + lax.iota(np.int32, self.lanes)
            live = (numbers >= first) & (numbers < self.count)
            state, parts = block(carried[0], self.take(start), live)
            parts = [x.astype(kinds[real]) for x, (_, real) in zip(parts, shapes, strict=True)]
            parts = [part if self.axis else part.T for part in parts]
            put = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=self.axis)
            return state, list(map(put, carried[1], parts)) or parts

        if self.total == self.lanes:
            return step(blocks - 1, (state, []))
        order = 1 if self.axis else -1
        results = [jnp.zeros((n, self.total)[::order], kinds[real]) for n, real in shapes]
        return lax.fori_loop(0, blocks, step, (state, results))


class DenseKernel:
    """The dense pass as one XLA program, which takes longer to compile the more steps it has."""

    code: Any = ()

    def __init__(self, plan: Plan, precision: Precision) -> None:
        self.plan, self.precision = plan, precision

    def __call__(self, code: Any, shared: list[Any], rows: RowBlocks) -> list[Array]:
        plan, floor = self.plan, self.precision.floor(self.plan.structure.headroom)

        # Under autodiff each block is computed again, so that memory does not grow with the rows.
        @jax.checkpoint
        def block(state: None, operands: list[Any], live: Array) -> tuple[None, list[Array]]:
            (values, codes, soft), arithmetic = operands[:3], self.precision.arithmetic(jnp)
            evidence = Rows(plan.columns, codes[: len(plan.columns)].T)
            done = DensePass(plan, arithmetic, values, evidence, soft, floor)
            return None, [done.log_mass[None], done.marginals().values]

        return rows.run(block, None, [(1, True), (plan.entries, True)])[1]


class CircuitKernel:
    """A circuit, with any core that was left out of it, as a JAX function.

    Args:
        in_tiles: encode it for a GPU (`tiled`), and not for a CPU (`serial`).
        redo: run a block again with exponents if one of its rows may have underflowed. Otherwise
            such a row gets a log mass of NaN, and adds nothing to sums over the rows.

    Attributes:
        code: the large arrays that a call takes as its first argument.
    """

    def __init__(
        self,
        plan: Plan,
        built: BuiltCircuit,
        core: Core | None,
        precision: Precision,
        in_tiles: bool,
        redo: bool = False,
    ) -> None:
        (circuit, choices), self.plan, self.precision, self.redo = built, plan, precision, redo
        self.backend = tiled if in_tiles else serial
        allocation = Allocation(_with_few_stages(circuit, precision.wide), choices is not None)
        forms = 2 if redo or precision.wide else 4  # Loops with exponents are slow to compile.
        program = tiled.encode(allocation) if in_tiles else serial.encode(allocation, forms)
        self.circuit, self.spread, self.stages = program.circuit, program.spread, program.stages
        self.gradient = any(x.kind == "core" and x.places[0] >= 0 for x in circuit.inputs)
        self.core = core and (DenseCore(core) if in_tiles else RowWise(core, self.gradient))
        self.code = (
            program.code,
            choices and choices.renumbered(program.lines),
            self.core and self.core.code,
        )

    def __call__(self, code: Any, shared: list[Any], rows: RowBlocks) -> list[Array]:
        """The log masses, and then each result.

        Args:
            shared: the operands, of which only those without an axis of rows are read.
        """
        results, lanes = self.circuit.results, rows.lanes
        first = _CircuitRun(self, code, shared, self.precision)
        zeros = [jnp.zeros(x.length, self.precision.dtype) for x in results if not x.by_row]

        def block(state: Any, operands: list[Any], live: Array) -> tuple[Any, list[Array]]:
            state, parts = first.block(state, operands, live)
            if not self.redo:
                return state, parts
            unsure = jnp.isnan(parts[0][0])

            def redo(sums: list[Array]) -> Any:
                again = _CircuitRun(self, code, shared, self.precision._replace(wide=True))
                state_again, more = again.block((again.start(lanes), sums), operands, unsure & live)
                pairs = zip(more, parts, strict=True)
                return again.finish(*state_again), [jnp.where(unsure, *pair) for pair in pairs]

            sums, parts = lax.cond(unsure.any(), redo, lambda sums: (sums, parts), state[1])
            return (state[0], sums), parts

        shapes = [(1, True), *[(result.length, True) for result in results if result.by_row]]
        shapes += [(self.plan.entries, False)] * (code[1] is not None)
        state, (log_mass, *by_row) = rows.run(block, (first.start(lanes), zeros), shapes)
        sums = [total.astype(rows.dtype) for total in first.finish(*state)]
        return [log_mass, *[(by_row if x.by_row else sums).pop(0) for x in results], *by_row]


def _with_few_stages(circuit: Circuit, always: bool) -> Circuit:
    """The circuit with its shared stage merged into the next, if it is short or `always`.

    That repeats the shared terms for each block, but leaves one loop less to compile.
    """
    shared = sum(terms.shape[1] for stage, terms in circuit.batches if stage == Stage.SHARED)
    if not always and 16 * shared >= circuit.terms:
        return circuit
    return circuit._replace(
        batches=[TermGroup(max(x.stage, Stage.SUM), x.terms) for x in circuit.batches]
    )


class _CircuitRun:
    """The parts of a `CircuitKernel` in one precision: `start`, each `block`, and `finish`.

    The state that passes between them has the lines, (lines, lanes), and the sums over the rows.
    """

    def __init__(
        self, kernel: CircuitKernel, code: Any, shared: list[Any], precision: Precision
    ) -> None:
        self.kernel, self.circuit, self.precision = kernel, kernel.circuit, precision
        self.instructions, self.choices, self.core_code = code
        self.arithmetic = arithmetic = precision.arithmetic(jnp)
        self.summed = [result for result in self.circuit.results if not result.by_row]
        # The slots ZERO, ONE, MINUS_ONE and SPARE. Without the barrier XLA would work out the whole
        # first array of lines while compiling.
        first = lax.optimization_barrier(jnp.array([0.0, 1, -1, 0]))
        parts = [arithmetic.lift(first)]
        for source in (source for source in self.circuit.inputs if source.kind == "shared"):
            parts.append(arithmetic.lift(pick(shared[source.operand], source.places), source.logs))
        self.constants = as_stored(jax.tree.map(lambda *x: jnp.concatenate(x), *parts))

    def _run(self, lines: Any, stage: Stage) -> Any:
        if not (description := self.kernel.stages[stage]):
            return lines
        code = self.instructions[stage]
        return self.kernel.backend.run(lines, self.constants, code, description, stage == Stage.MAX)

    def _zero_unless(self, kept: Array, value: Any) -> Any:
        return jax.tree.map(partial(jnp.where, kept), value, filled(self.arithmetic, []))

    def _store(self, lines: Any, where: Input, value: Any) -> Any:
        put = partial(lax.dynamic_update_slice_in_dim, start_index=int(where.slots[0]), axis=0)
        return jax.tree.map(put, lines, value)

    def start(self, lanes: int) -> Any:
        """The lines, with all that is the same in every row in place and zeros elsewhere."""
        size, spread = self.circuit.slots, self.kernel.spread
        parts = pick(self.constants, spread), filled(self.arithmetic, [size - len(spread)])
        column = jax.tree.map(lambda *x: jnp.concatenate(x)[:, None], *parts)
        column = lax.optimization_barrier(column)  # Or XLA works it out anew for each lane.
        lines = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, lanes)), column)
        return self._run(lines, Stage.SHARED)

    def _places(self, entries: Input | ResultEntries, codes: Array) -> Array:
        """Where each row finds some sliced entries among the values."""
        columns, strides = self.circuit.strides
        offsets = (pick(codes, columns) * strides[..., None]).sum(axis=0, dtype=np.int32)
        return entries.places[:, None] + pick(offsets, entries.keys)

    def _load(self, source: Input, operands: list[Any]) -> Any:
        """The values of an input that differs from row to row, (slots, lanes)."""
        operand, codes = operands[source.operand], operands[CODES]
        if source.kind == "mask":
            seen = pick(codes, source.keys)
            given = (seen == source.places[:, None]) | (seen < 0)
        else:
            places = self._places(source, codes) if source.kind == "sliced" else source.places
            given = pick(operand, places)
        can_redo = self.kernel.redo and not self.precision.wide
        if source.operand == SOFT and can_redo and not source.logs.all():
            # Weights that could not be scaled would break the bound on underflow. With zeros in
            # their place, the row is done again.
            given = jnp.where((given > 1).any(axis=0), 0, given)
        return as_stored(self.arithmetic.lift(given, source.logs[:, None]))

    def _read(self, lines: Any, entries: ResultEntries) -> Array:
        """Some entries of a result as plain floats, (entries, lanes)."""
        arithmetic, (a, b) = self.arithmetic, (pick(lines, places) for places in entries.slots)
        if entries.kind == "ratio":
            return arithmetic.ratio(a, b)
        return arithmetic.lower(arithmetic.multiply(a, b))

    def block(self, state: Any, operands: list[Any], live: Array) -> tuple[Any, list[Array]]:
        """A `RunBlock`: load the rows, run the stages and any core, and read the results."""
        (lines, sums), circuit, plan = state, self.circuit, self.kernel.plan
        for entries in circuit.inputs:
            if entries.kind not in ("shared", "core", "inverse"):
                lines = self._store(lines, entries, self._load(entries, operands))
        lines = self._run(self._run(lines, Stage.SUM), Stage.MAX)
        keys = None
        if plan.task.kind == "sample":
            keys = jax.random.wrap_key_data(operands[-1].T, impl="threefry2x32")
        context = CoreContext(self.arithmetic, self.kernel.gradient, live, keys)
        lines, settled = self._run_core(lines, context)
        logs = self.arithmetic.log(pick(lines, circuit.roots))
        lines, logs = lax.optimization_barrier((lines, logs))  # Or XLA copies all lines for these.
        floor = self.precision.floor(plan.structure.headroom)
        if self.kernel.redo and plan.task.kind == "marginals" and plan.task.outputs:
            floor = max(floor, floor / 2)  # A loss may take the logarithm of a tiny marginal.
        unsure = logs.min(axis=0) < floor
        log_mass = jnp.where(unsure, np.nan, logs.sum(axis=0))
        # Every derivative has an inverse as a factor, so a 0 there takes a row out of all sums.
        for entries in circuit.inputs:
            if entries.kind == "inverse":
                inverse = as_stored(self.arithmetic.inverse(pick(lines, entries.places)))
                inverse = self._zero_unless(live & (log_mass > -np.inf), inverse)
                lines = self._store(lines, entries, inverse)
        lines = self._run(lines, Stage.DERIVATIVE)

        parts = [self._read(lines, x.outputs[0]) for x in circuit.results if x.by_row]
        sums = list(sums)
        for number, result in enumerate(self.summed):
            for entries in (output for output in result.outputs if output.kind == "sliced"):
                places = self._places(entries, operands[CODES])
                sums[number] = sums[number].at[places].add(self._read(lines, entries), **UNCHECKED)
        if self.choices is not None:
            parts.append(self._states(lines, operands[CODES], keys, settled))
        return (lines, sums), [log_mass[None], *parts]

    def _run_core(self, lines: Any, context: CoreContext) -> tuple[Any, Array | None]:
        """The lines with the core's results in place, and any states that it has settled."""
        if (runner := self.kernel.core) is None:
            return lines, None
        boundary = pick(lines, self.circuit.boundary)
        run = partial(runner, self.core_code)
        mass, gradient, settled = in_slices(runner.core, run, context, boundary)
        for entries in (x for x in self.circuit.inputs if x.kind == "core"):
            if entries.places[0] < 0:
                lines = self._store(lines, entries, jax.tree.map(lambda x: x[None], mass))
            else:
                lines = self._store(lines, entries, pick(gradient, entries.places))
        return lines, settled

    def _states(self, lines: Any, codes: Array, keys: Array | None, settled: Array | None) -> Array:
        """The best or sampled states of the task's outputs, (outputs, lanes)."""
        choices, call = self.choices, partial(walk, self.arithmetic)
        drawn = None if keys is None else uniforms(keys, 0, len(choices.steps))
        chosen, labels = first_entries(choices, codes.shape[1], settled)
        tree = choices._replace(firsts=None, outputs=None, states=None, handover=None)
        tree = jax.tree.map(jnp.asarray, tree)
        if self.kernel.backend is serial and len(tree.steps):
            call = partial(as_one_function, call)
        known = jnp.concatenate([codes[: len(self.kernel.plan.columns)], labels], dtype=np.int32)
        return states_of(choices, call(tree, lines, chosen, drawn), known)

    def finish(self, lines: Any, sums: list[Any]) -> list[Array]:
        """The sums over all rows, with what each lane has accumulated added in."""
        sums = list(sums)
        for number, result in enumerate(self.summed):
            for entries in (output for output in result.outputs if output.kind == "shared"):
                gathered = self._read(lines, entries).sum(axis=1)
                sums[number] = sums[number].at[entries.places].add(gathered, **UNCHECKED)
        return sums
