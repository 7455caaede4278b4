"""A scan inside the caller's `jit`, `vmap` and `grad`.

It runs in plain floats, and again with exponents for a block that may have underflowed. The
gradient of the log mass comes from the scan's backward pass, by a `custom_vjp`. For any other
derivative, JAX differentiates the scan with exponents.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.graph import FactorGraph, GraphStructure
from jaxshield.engine.kernels.arithmetic import Precision, each
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.scan import loops
from jaxshield.engine.scan.blocks import BlockShape, block_of, by_sequence, draws_of, log_least_soft
from jaxshield.engine.scan.passes import Passes, SequenceBlock
from jaxshield.engine.scan.plans import SlicePlan, plans_of
from jaxshield.engine.scan.scaling import compiled_arithmetic
from jaxshield.engine.scan.types import GRADIENTS, PATHS, ScanEvidence, ScanKind, ScanResult, Slice
from jaxshield.modes import default_platform
from jaxshield.packing import join
from jaxshield.tracing import Array, constant

Values = tuple[Array, ...]
"""The vector of values of each slice's graph."""

_FUNCTIONS: Cache[Callable[..., Any]] = Cache(32)


class TracedScan(NamedTuple):
    """All that is static about a traced scan, and so the key of its jitted function.

    Attributes:
        as_logs: for each slice, whether its concrete values come as logarithms, because some are
            too small for the caller's precision.
    """

    plans: tuple[SlicePlan, ...]
    layout: BlockShape
    dtype: str
    platform: str
    as_logs: tuple[bool, ...]

    @property
    def logs(self) -> tuple[np.ndarray, ...]:
        """Which values of each slice come as logarithms."""
        return tuple(map(_logs, [plan.structure for plan in self.plans], self.as_logs))


def _logs(structure: GraphStructure, as_logs: bool) -> np.ndarray:
    """Which of a graph's values are logarithms."""
    places = np.arange(structure.length)
    return (places < structure.logs) | (as_logs & (places >= structure.traced))


def scan_traced(
    slices: tuple[Slice, ...], evidence: ScanEvidence, kind: ScanKind, options: Options
) -> ScanResult:
    """As `scan`, in the caller's precision. A table that is not valid gives log masses of NaN."""
    real, (count, steps) = jnp.result_type(float), evidence.codes.shape[:2]
    values, as_logs = zip(*[_values(part.graph, real) for part in slices], strict=True)
    machine = this_machine().on(default_platform())
    limit = options.memory_limit or machine.device_memory or machine.memory

    def job(kind: ScanKind) -> TracedScan:
        plans = plans_of(slices, kind, options.optimize)
        lanes = plans[-1].lanes(max(count, 1), machine.platform)
        layout = BlockShape.within(
            limit, plans, Precision(real.name, True), lanes, steps + 1 - len(plans)
        )
        return TracedScan(plans, layout, real.name, machine.platform, as_logs)

    evidence = evidence._replace(
        soft=jnp.asarray(evidence.soft, real),
        start=evidence.start
        and evidence.start._replace(mantissa=jnp.asarray(evidence.start[0], real)),
        weights=jnp.asarray(np.ones(count) if evidence.weights is None else evidence.weights, real),
    )
    if kind in PATHS:  # States have no derivative.
        values, evidence = jax.tree.map(constant, (values, evidence))
    jobs = (job(kind), job("derivatives")) if kind == "mass" else (job(kind),)
    function = _FUNCTIONS.fetch(
        jobs, jax.jit, partial(_mass if kind == "mass" else _scan_in_range, *jobs)
    )
    found = function(values, evidence)
    valid = ~jnp.isnan(jnp.concatenate(values)).any()
    return found._replace(log_mass=jnp.where(valid, found.log_mass, np.nan))


def _values(graph: FactorGraph, real: np.dtype) -> tuple[Array, bool]:
    """A graph's values as one JAX vector, and whether its concrete ones became logarithms."""
    known = graph.values[graph.structure.traced :]
    if as_logs := bool(known.min(where=known > 0, initial=1) < np.finfo(real).tiny):
        with np.errstate(divide="ignore"):
            known = np.log(known)
    return jnp.asarray(join([*[packed.vector for packed in graph.traced], known]), real), as_logs


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mass(
    job: TracedScan, backward: TracedScan, values: Values, evidence: ScanEvidence
) -> ScanResult:
    """The log masses alone. `backward` is the scan that gives their gradient."""
    return _scan_in_range(job, values, evidence)._replace(last=None)


def _mass_forward(
    job: TracedScan, backward: TracedScan, values: Values, evidence: ScanEvidence
) -> Any:
    """The log masses, and what `_mass_backward` needs.

    The gradient is a sum over sequences, weighted by cotangents that are not known yet. With one
    sequence the weight is a mere factor, so one scan gives both its mass and its gradient.
    """
    found = _scan_in_range(backward if len(evidence.codes) == 1 else job, values, evidence)
    return found._replace(last=None, values=None), (values, evidence, found.values)


def _mass_backward(job: TracedScan, backward: TracedScan, given: Any, cotangent: ScanResult) -> Any:
    """The cotangents of the values and of the evidence, given those of the log masses."""
    (values, evidence, derivatives), weights = given, cotangent.log_mass
    if derivatives is None:
        derivatives = _scan_in_range(backward, values, evidence._replace(weights=weights)).values
    else:
        derivatives = jax.tree.map(lambda slope: slope * weights[0], derivatives)
    by_values, by_soft, by_start = derivatives
    start = evidence.start and evidence.start._replace(mantissa=by_start, exponent=None)
    return by_values, jax.tree.map(lambda _: None, evidence)._replace(soft=by_soft, start=start)


_mass.defvjp(_mass_forward, _mass_backward)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scan_in_range(job: TracedScan, values: Values, evidence: ScanEvidence) -> ScanResult:
    """Any kind of scan, safe from underflow."""
    return _in_blocks(job, _with_fallback, values, evidence)


@_scan_in_range.defjvp
def _scan_in_range_jvp(job: TracedScan, primals: Any, tangents: Any) -> Any:
    """Differentiates the scan with exponents, as the fallback's `while_loop` has no transpose."""

    def wide(job: TracedScan, block: SequenceBlock) -> ScanResult:
        return _passes(job, block, wide=True, differentiable=True)

    return jax.jvp(
        partial(_in_blocks, job, jax.checkpoint(wide, static_argnums=0)), primals, tangents
    )


def _passes(
    job: TracedScan, block: SequenceBlock, wide: bool, differentiable: bool = False
) -> ScanResult:
    """Scan one block, in plain floats or `wide` ones."""
    precision = Precision(job.dtype, wide)
    small = job.plans[-1].is_small(job.layout.lanes, job.platform)
    outer = inner = loops.differentiable if differentiable else loops.compiled
    if small and not differentiable:
        inner = partial(loops.counted, None, small=True)
    arithmetic = compiled_arithmetic(precision, small, max(plan.drift_bits for plan in job.plans))
    return Passes(job.plans, precision, arithmetic, (outer, inner), block, job.logs).run()


def _with_fallback(job: TracedScan, block: SequenceBlock) -> ScanResult:
    """Scan one block in plain floats, and again with exponents if a row may have underflowed.

    The fallback is a loop of one turn or none, as `vmap` would run both branches of a `cond`.
    """
    found = _passes(job, block, False)
    state: Any = jnp.isnan(found.log_mass).any(), found
    return lax.while_loop(lambda x: x[0], lambda _: (False, _passes(job, block, True)), state)[1]


def _log_least(values: Array, structure: GraphStructure, logs: np.ndarray) -> Array:
    """As `FactorGraph.log_least`: the sum over the factors of ln of their least nonzero entry."""
    starts, factors = np.unique([0, *structure.starts], return_inverse=True)
    values = jnp.where(logs, constant(values), jnp.log(constant(values)))
    owners = starts.searchsorted(np.arange(structure.length), "right") - 1
    finite = jnp.where(values > -np.inf, jnp.minimum(values, 0), 0)
    return jax.ops.segment_min(finite, owners, len(starts), True)[factors[1:]].sum()


def _in_blocks(
    job: TracedScan, run: Callable[..., ScanResult], values: Values, evidence: ScanEvidence
) -> ScanResult:
    """Scan all sequences by calling `run` on a block at a time.

    For gradients, the result's `values` are the derivatives by the graphs' values, by the soft
    entries, and by the mantissas of the starting distribution.
    """
    (count, steps), lanes, kind = evidence.codes.shape[:2], job.layout.lanes, job.plans[0].kind
    structures = [plan.structure for plan in job.plans]
    least = jnp.stack([*map(_log_least, values, structures, job.logs)]).min()
    least = (least + log_least_soft(evidence, job.plans[-1])).astype(job.dtype)
    blocks, seed = max(1, -(-count // lanes)), evidence.seed

    def cut(array: Array) -> Array:
        padding = [(0, blocks * lanes - count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(blocks, lanes, *array.shape[1:])

    def work(inputs: Any) -> tuple[ScanResult, Values]:
        chosen, least, number = inputs
        uniforms = np.zeros((lanes, 0, 0), job.dtype)
        if seed is not None:
            key = jax.random.fold_in(
                jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32"), number
            )
            uniforms = jax.random.uniform(key, (lanes, steps, draws_of(job.plans)), job.dtype)
        done = run(job, block_of(values, chosen, uniforms, least, job.layout))
        first = partial(jnp.moveaxis, source=-1, destination=0)
        done, found = done._replace(last=each(first, done.last), values=None), done.values
        if kind == "mass":
            return done, ()
        parts = (found.first, found.later) if kind in GRADIENTS else found
        by_step = jnp.concatenate(by_sequence(*parts), axis=1)
        if kind not in GRADIENTS:
            return done._replace(values=by_step[:, :steps]), ()
        by_start = None if found.start is None else first(found.start)
        return done._replace(values=(by_step[:, :steps], by_start)), found.values

    inputs = jax.tree.map(cut, (evidence._replace(seed=None), least))
    inputs = *inputs, np.arange(blocks, dtype=np.uint32)
    if blocks == 1:
        done, sums = jax.tree.map(lambda x: x[None], work(jax.tree.map(lambda x: x[0], inputs)))
    else:
        done, sums = lax.map(work, inputs)
    done = jax.tree.map(lambda x: x.reshape(blocks * lanes, *x.shape[2:])[:count], done)
    if kind in GRADIENTS:
        return done._replace(values=(tuple([x.sum(axis=0) for x in sums]), *done.values))
    return done
