"""The entry point of a scan, and for concrete arrays the choice of NumPy or compiled code."""

import math
import threading
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxshield.engine.kernels.arithmetic import Precision, WideValue
from jaxshield.engine.kernels.serial import COMPILER_OPTIONS
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.chunks import in_threads
from jaxshield.engine.runtime.costs import SCAN
from jaxshield.engine.runtime.machine import Machine, this_machine
from jaxshield.engine.runtime.programs import GPU_OPTIONS, to_host
from jaxshield.engine.runtime.route import check_work
from jaxshield.engine.scan import loops
from jaxshield.engine.scan.blocks import (
    BlockShape,
    block_of,
    blocks_by_length,
    by_sequence,
    draws_of,
    log_least_soft,
)
from jaxshield.engine.scan.passes import Passes, SequenceBlock
from jaxshield.engine.scan.plans import CACHED_ENTRIES, SlicePlan, plans_of
from jaxshield.engine.scan.scaling import compiled_arithmetic
from jaxshield.engine.scan.traced import scan_traced
from jaxshield.engine.scan.types import GRADIENTS, PATHS, ScanEvidence, ScanKind, ScanResult, Slice
from jaxshield.engine.solve import PRECISIONS
from jaxshield.modes import Device, default_platform, local_devices, numpy_rules, own_settings
from jaxshield.progress import progress_bar
from jaxshield.segments import chunk_slices
from jaxshield.tracing import concrete, is_traced

Plans = tuple[SlicePlan, ...]
"""The plan of step 0, if it has a slice, and then that of the later steps."""

_NUMPY_ENTRIES = 2**19
"""How many numbers a step of one block holds on NumPy. More leave the cache, fewer add calls."""
_SHORTER = 4
"""The ratio between the lengths that compiled code is made for in one call."""
_PROGRAMS: Cache[Any] = Cache(32)
"""Compiled code, by job, device and block shape."""
_SAVINGS: Cache[float] = Cache(64)
"""The seconds that compiled code would have saved, by job or by the key of a shorter program."""
_COMPILING = threading.Lock()


def scan(
    slices: tuple[Slice, ...], evidence: ScanEvidence, kind: ScanKind, options: Options
) -> ScanResult:
    """Run a task over time. No result is lost to underflow.

    With tracers in the graphs or the evidence the result is traced, and JAX gives the derivatives.
    The log masses leave out the graphs' `log_scale`.

    Args:
        slices: that of step 0, unless all sequences go on from `evidence.start`, and then that of
            the later steps.
    """
    plans = plans_of(slices, kind, options.optimize)
    traced = any(part.graph.traced for part in slices) or any(
        map(is_traced, jax.tree.leaves(evidence))
    )
    check_work(plans[-1].passes * plans[-1].cost * evidence.codes.shape[1], options)
    if traced:
        with numpy_rules():
            return scan_traced(slices, evidence, kind, options)
    precisions = PRECISIONS[options.dtype == "float64" :]
    if kind == "simulate":  # Redrawing only the samples that underflowed would bias them.
        risky = min(part.graph.log_least for part in slices) < PRECISIONS[1].floor(0) / 3
        precisions = PRECISIONS[1 + risky :]
    found = _in_range(plans, slices, evidence, options, precisions)
    if kind in ("smooth", "filter"):
        found = found._replace(values=found.values.astype(options.dtype, copy=False))
    return found


def _in_range(
    plans: Plans,
    slices: tuple[Slice, ...],
    evidence: ScanEvidence,
    options: Options,
    precisions: tuple[Precision, ...],
) -> ScanResult:
    """Run at one precision, and again at the next for the sequences that may have underflowed."""
    found = _run(plans, slices, evidence, options, precisions[0])
    if len(precisions) == 1 or not len(unsure := np.flatnonzero(np.isnan(found.log_mass))):
        return found
    again = _in_range(plans, slices, _take(evidence, unsure), options, precisions[1:])
    if plans[0].kind in GRADIENTS:
        values = [a + b for a, b in zip(found.values, again.values, strict=True)]
        found, again = found._replace(values=None), again._replace(values=None)
    else:
        values = found.values
    for whole, part in zip(jax.tree.leaves(found), jax.tree.leaves(again), strict=True):
        whole[unsure] = part
    return found._replace(values=values)


def _take(evidence: ScanEvidence, rows: Any) -> ScanEvidence:
    """The evidence of some sequences."""
    return jax.tree.map(lambda array: array[rows], evidence._replace(seed=None))._replace(
        seed=evidence.seed
    )


def _run(
    plans: Plans,
    slices: tuple[Slice, ...],
    evidence: ScanEvidence,
    options: Options,
    precision: Precision,
) -> ScanResult:
    """All sequences at one precision. They are sorted by length, so that blocks need few pads."""
    kind, skip, lengths = plans[0].kind, len(plans) - 1, concrete(evidence.lengths)
    count = len(lengths)
    ragged = count > 1 and lengths.min() < lengths.max()
    order = np.argsort(-lengths, kind="stable") if ragged else np.arange(count)
    route = _ScanRoute(plans, precision, evidence, lengths[order], options)
    values = tuple([graph.values for graph, _ in slices])
    least = log_least_soft(evidence, plans[-1]) + min(graph.log_least for graph, _ in slices)
    shape = count, *plans[0].shape
    last = WideValue(np.empty(shape), np.empty(shape, np.int32))
    found = ScanResult(
        np.empty(count),
        np.empty(count, np.int32),
        last,
        _empty_values(plans, evidence, precision, ragged),
    )

    def work(block: slice) -> ScanResult:
        """Run the sequences `order[block]`, and copy their results into `found`."""
        rows, start = order[block] if ragged else block, block.start
        longest = int(lengths[order[start]])
        cut = evidence._replace(codes=evidence.codes[:, :longest], soft=evidence.soft[:, :longest])
        chosen = _take(cut, rows)
        uniforms = np.zeros((len(chosen.codes), 0, 0))
        if draws := draws_of(plans):
            random: Any = np.random.default_rng([*concrete(evidence.seed), start, precision.wide])
            uniforms = random.random((len(chosen.codes), longest, draws), precision.dtype)
        layout = route.layout_for(len(chosen.codes), longest - skip)
        arrays = block_of(values, chosen, uniforms, least[rows], layout)
        done = route.run(arrays, layout, longest - skip)
        for whole, part in zip(jax.tree.leaves(found[:3]), jax.tree.leaves(done[:3]), strict=True):
            whole[rows] = part.transpose(-1, *range(part.ndim - 1))[: len(chosen.codes)]
        if found.values is not None:
            for first, part in enumerate(by_sequence(*done.values)):
                part = part[: len(chosen.codes), : max(longest - first, 0)]
                found.values[rows, first : first + part.shape[1]] = part
        return done

    sums = [np.zeros(len(vector)) for vector in values]
    with progress_bar(count, options.progress, route.seconds, "sequence") as advance:
        blocks = route.blocks
        for block, done in zip(blocks, in_threads(work, blocks, route.threads), strict=True):
            for total, part in zip(
                sums, done.values.values if kind in GRADIENTS else (), strict=False
            ):
                total += part
            advance(block.stop - block.start)
    return found._replace(values=sums) if kind in GRADIENTS else found


def _empty_values(
    plans: Plans, evidence: ScanEvidence, precision: Precision, ragged: bool
) -> np.ndarray | None:
    """An array for the results at each step, (sequences, steps, entries), if the task has any.

    Unless the sequences are `ragged`, a block is a run of rows. That is copied fastest if the rows
    are the last axis in memory, as they are in the block.
    """
    plan, (count, steps) = plans[-1], evidence.codes.shape[:2]
    if plan.kind == "mass" or plan.kind in GRADIENTS:
        return None
    sizes = [plan.structure.sizes[variable] for variable in plan.roles.outputs]
    entries, dtype = (len(sizes), np.int32) if plan.kind in PATHS else (sum(sizes), precision.dtype)
    if ragged:
        return np.empty((count, steps, entries), dtype)
    return np.empty((steps, entries, count), dtype).transpose(2, 0, 1)


class _ScanRoute:
    """How a job's blocks run: on NumPy, or compiled once the time that this saves would repay it.

    A *job* is what compiled code depends on, apart from the device and the shape of a block. All
    times are estimates from `costs.SCAN`.

    Args:
        lengths: of the sequences, longest first.

    Attributes:
        device: where compiled code runs, or None for NumPy.
        layout: the largest shape that a block may have.
        blocks: the places in `lengths` of each block's sequences.
        threads: how many blocks run at once.
        seconds: the estimated time of the whole call.
    """

    def __init__(
        self,
        plans: Plans,
        precision: Precision,
        evidence: ScanEvidence,
        lengths: np.ndarray,
        options: Options,
    ) -> None:
        self.plans, self.precision, self.machine = plans, precision, this_machine()
        plan, count = plans[-1], max(len(lengths), 1)
        steps = int(lengths.max(initial=0)) - (len(plans) - 1)
        limit = options.memory_limit or self.machine.memory
        lanes = min(count, max(1, _NUMPY_ENTRIES // plan.entries))
        self.layout = BlockShape.within(limit, plans, precision, lanes, steps)
        self.device: Device | None = None
        self.threads = 1
        operations = plan.operations + SCAN.own_operations
        # Random draws depend on the blocks, which are therefore not cut by estimates of time.
        overhead = math.inf if draws_of(plans) else operations * SCAN.call / SCAN.term
        self.blocks = blocks_by_length(lengths, self.layout.lanes, overhead / plan.cost)
        calls = sum([int(lengths[block.start]) for block in self.blocks]) * operations
        terms = int(lengths.sum()) * plan.cost
        passes = plan.passes * (SCAN.wide if precision.wide else 1)
        self.seconds = passes * (calls * SCAN.call + terms * SCAN.term)
        if options.backend == "jax" or (options.backend != "numpy" and self.machine.compiles):
            self._compile_if_it_pays(evidence, count, steps, passes * calls * SCAN.call, options)
        if self.device is not None:  # Compiled code runs all its lanes, however many are used.
            self.blocks = chunk_slices(len(lengths), self.layout.lanes)

    def _compile_if_it_pays(
        self, evidence: ScanEvidence, count: int, steps: int, overhead: float, options: Options
    ) -> None:
        """Switch to compiled code if there is some that fits, or if making it is now worthwhile.

        Args:
            count, steps: the number of sequences, and of later steps in the longest.
            overhead: the part of `seconds` that NumPy spends on starting its operations.
        """
        plans, plan, precision = self.plans, self.plans[-1], self.precision
        limit = options.memory_limit or self.machine.memory
        types = tuple([np.asarray(x).dtype for x in jax.tree.leaves(evidence._replace(seed=None))])
        self.job = job = plans, precision, types, evidence.start is None
        # Random draws depend on the shape of the blocks. For a seed to give the same draws each
        # time, the route of a sampling job must not depend on earlier calls.
        sampled = bool(draws_of(plans))
        # A row that does not fit in a CPU's cache is bound by memory traffic on either route, so
        # compiled code saves only the overhead of NumPy's calls.
        bound = plan.entries > CACHED_ENTRIES and default_platform() == "cpu"
        saved = overhead if bound else self.seconds
        savings = saved + (0 if sampled else _SAVINGS.get(job) or 0)
        pays = options.backend == "jax" or savings >= self._seconds_to_compile()
        if saved > SCAN.noticed:  # If such a job comes again, it is likely to come many times.
            savings += SCAN.repeats * saved
        programs = _PROGRAMS.keys()
        if not pays and (sampled or not any(key[0] == job for key in programs)):
            _SAVINGS.put(job, savings)
            return
        device, layout, threads = self._compiled(count, steps, options)
        known = [shape for *key, shape in programs if key == [job, device]]

        def is_reusable(other: BlockShape) -> bool:
            fits = other == layout or other.bytes(plans, precision) * threads <= limit
            return fits and _can_reuse(other, layout) and not sampled

        fitting = list(filter(is_reusable, known))
        if not (fitting or pays):
            _SAVINGS.put(job, savings)
            return
        if not fitting:
            _SAVINGS.put(job, 0.0)
            if known:  # Lengths vary, so leave room for longer ones.
                fitting = list(
                    filter(is_reusable, [layout._replace(length=1 << steps.bit_length())])
                )
        self.device, self.layout = device, min(fitting, default=layout, key=math.prod)
        self.threads, self.seconds = threads, self.seconds / SCAN.gain

    def _seconds_to_compile(self) -> float:
        plan = self.plans[-1]
        seconds = SCAN.compile + SCAN.compile_an_operation * plan.passes * plan.operations
        return seconds * (1 + self.precision.wide)

    def _compiled(self, count: int, steps: int, options: Options) -> tuple[Device, BlockShape, int]:
        """The device, block shape and number of threads that compiled code would have."""
        plan, machine = self.plans[-1], self.machine
        if count * plan.cost >= SCAN.gpu_terms:
            machine = machine.on(default_platform())
        limit = options.memory_limit or machine.device_memory or machine.memory
        # Draws depend on the shape of the blocks, and must not depend on the number of cores.
        lanes = plan.lanes(count, machine.platform, 1 if draws_of(self.plans) else machine.cores)
        layout = BlockShape.within(limit, self.plans, self.precision, lanes, steps)
        threads = _threads(machine, -(-count // layout.lanes), self.seconds)
        threads = max(1, min(threads, int(limit // layout.bytes(self.plans, self.precision))))
        return local_devices(machine.platform)[0], layout, threads

    def layout_for(self, rows: int, steps: int) -> BlockShape:
        """The shape for one block. NumPy needs no padding."""
        if self.device is not None:
            return self._compiled_layout_for(steps)
        length = max(1, min(steps, self.layout.length))
        return BlockShape(rows, max(1, -(-steps // length)), length)

    def _compiled_layout_for(self, steps: int) -> BlockShape:
        """The call's shape, or for a far shorter block a shape of its own, once that pays.

        The loop stops after `steps` steps in any shape, but the arrays that it stores have the full
        length. Shorter code is compiled when filling those has cost as much as compiling does.
        """
        layout, length = self.layout, self.layout.length
        while length // _SHORTER >= max(steps, _SHORTER):
            length //= _SHORTER
        if layout.segments > 1 or length == layout.length:
            return layout
        shorter = layout._replace(length=length)
        if _PROGRAMS.get(key := (self.job, self.device, shorter)) is not None:
            return shorter
        full, needed = (shape.bytes(self.plans, self.precision) for shape in (layout, shorter))
        seconds = (full - needed) / np.dtype(self.precision.dtype).itemsize * SCAN.term
        savings = seconds + (_SAVINGS.get(key) or 0)
        pays = savings >= self._seconds_to_compile()
        _SAVINGS.put(key, 0.0 if pays else savings)
        return shorter if pays else layout

    def run(self, block: SequenceBlock, layout: BlockShape, steps: int) -> ScanResult:
        """Scan a block of this shape, whose longest sequence has `steps` steps after step 0."""
        if self.device is None:
            arithmetic, both = self.precision.arithmetic(np), (loops.on_numpy, loops.on_numpy)
            with np.errstate(all="ignore"):
                return Passes(self.plans, self.precision, arithmetic, both, block).run()
        turns = np.uint32(max(0, -(-steps // layout.length) if layout.segments > 1 else steps))
        with own_settings(), jax.default_device(self.device):
            with _COMPILING:
                key = self.job, self.device, layout
                program = _PROGRAMS.fetch(key, self._compile, block, turns)
            found = program(block, turns)
            return (
                jax.tree.map(np.asarray, found) if self.device.platform == "cpu" else to_host(found)
            )

    def _compile(self, *arguments: Any) -> Any:
        """The compiled scan for arguments of these shapes: a block, and the turns of its loop."""
        assert self.device is not None
        plans, precision, platform = self.plans, self.precision, self.device.platform
        segmented, small = self.layout.segments > 1, plans[-1].is_small(self.layout.lanes, platform)

        def program(block: SequenceBlock, turns: jax.Array) -> ScanResult:
            count = None if segmented else turns
            inner = partial(loops.counted, count, small=small)
            outer = partial(loops.counted, turns)
            arithmetic = compiled_arithmetic(
                precision, small, max(plan.drift_bits for plan in plans)
            )
            return Passes(plans, precision, arithmetic, (outer, inner), block).run()

        lowered = jax.jit(program).lower(*arguments)
        return lowered.compile(COMPILER_OPTIONS if platform == "cpu" else GPU_OPTIONS)


def _can_reuse(known: BlockShape, wanted: BlockShape) -> bool:
    """Whether code compiled for the shape `known` takes blocks of `wanted` without much waste."""
    if wanted.segments > 1 or known.segments > 1:
        return known == wanted
    return known.lanes == wanted.lanes and wanted.length <= known.length <= 4 * wanted.length


def _threads(machine: Machine, blocks: int, seconds: float) -> int:
    """How many threads are worth starting for a compiled job that takes `seconds` on NumPy."""
    worth = int(seconds / SCAN.gain / SCAN.start_a_thread)
    return 1 if machine.platform != "cpu" else max(1, min(machine.cores, blocks, worth))
