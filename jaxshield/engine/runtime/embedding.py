"""A traced call as part of the caller's program: a kernel in float64, or a call back to NumPy."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import mlir

from jaxshield.engine.circuit.adjoint import Derivative
from jaxshield.engine.circuit.circuit import CODES, KNOWN_SOFT, KNOWN_VALUES, SOFT, VALUES
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.kernels.arithmetic import LEAST_LOG, Precision, pick
from jaxshield.engine.kernels.blocks import CircuitKernel, DenseKernel, RowBlocks
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.runtime.route import Call
from jaxshield.engine.types import RowFactors, Rows, Task
from jaxshield.errors import OptionError
from jaxshield.modes import numpy_rules
from jaxshield.tracing import Array, is_subnormal

if TYPE_CHECKING:
    from jaxshield.engine.runtime.traced import TracedKernel


def embed(context: Any, *arguments: Any, function: "TracedKernel") -> Any:
    """The primitive's lowering rule: choose a route, and emit its code into the caller's program.

    The choice waits until now, because only now are the platform and the derivatives known.
    """
    solver, (platform, *others) = function.solver, context.module_context.platforms
    count, planner = context.avals_in[CODES].shape[0], solver.planner
    if others or not isinstance(count, int):
        raise OptionError("A query is exported for one platform and a fixed number of rows.")
    wide = Precision("float64").floor(planner.structure.headroom) >= 0
    rows, precision = Rows((), np.zeros((count, 0), np.int8)), Precision("float64", wide)
    call = Call(planner, rows, function.pattern, precision, function.options, function.derivatives)
    machine = this_machine().on(platform, share=0.25)  # The caller's program needs room too.
    setup = (route := solver.route(call, machine)).setup
    if route.sliced:  # Refuse now what would be refused while the program runs.
        solver.cut_to_fit(call, setup.plan, machine)
    if setup.kernel == "numpy":
        run = partial(_through_host, function, context.avals_out[1].shape)
    else:
        lanes = min(count, setup.lanes)
        kernel = solver.kernel(setup, function.derivatives)
        run = partial(_run, kernel, lanes, function)
    for derivative in function.derivatives if setup.kernel == "dense" else ():
        run = partial(_by_autodiff, run, derivative)
    # The kernel knows nothing of the caller's mesh, so its types have none.
    ins = [ShapedArray(x.shape, x.dtype) for x in context.avals_in]
    outs = [ShapedArray(x.shape, x.dtype) for x in context.avals_out]
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.enable_x64(True), numpy_rules(), no_mesh:
        return mlir.lower_fun(run, True)(context.replace(avals_in=ins, avals_out=outs), *arguments)


def _joined(traced: jax.Array, bits: jax.Array) -> jax.Array:
    """Traced entries and then concrete ones, which come from `as_bits`, as one float64 array."""
    wide = traced.astype(np.float64)
    if traced.dtype == np.float32:  # The cast takes subnormal numbers for 0.
        exact = lax.bitcast_convert_type(traced, np.int32).astype(np.float64) * 2.0**-149
        wide = jnp.where(is_subnormal(traced), exact, wide)
    return jnp.concatenate([wide, lax.bitcast_convert_type(bits, np.float64)], axis=-1)


def _run(
    kernel: CircuitKernel | DenseKernel, lanes: int, function: "TracedKernel", *arguments: jax.Array
) -> list[Array]:
    """Call a kernel on the primitive's arguments, which have their rows first."""
    operands, real, total = list(arguments), arguments[VALUES].dtype, len(arguments[CODES])
    operands[VALUES] = operands[KNOWN_VALUES] = _joined(operands[VALUES], operands[KNOWN_VALUES])
    order = np.array([function.columns.index(variable) for variable in kernel.plan.columns], int)

    def take(start: Any) -> list[Any]:
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=lanes)
        block = [cut(x) if x.ndim > 1 else x for x in operands]
        block[SOFT] = _joined(block[SOFT], block[KNOWN_SOFT])
        block[CODES] = pick(block[CODES].T, order).T.astype(np.int32)
        return [x.T for x in block]

    return kernel(kernel.code, operands, RowBlocks(total, total, lanes, take, 0, real))


def _by_autodiff(run: Callable[..., Any], derivative: Derivative, *arguments: Any) -> list[Array]:
    """A derivative of a kernel that is not a circuit, by JAX's own `vjp`."""
    wanted, seeded = derivative.operands, derivative.seeded
    given, seeds = arguments[: -len(seeded)], arguments[-len(seeded) :]

    def seeded_results(*varied: Array) -> tuple[Any, Array]:
        chosen = dict(zip(wanted, varied, strict=True))
        results = run(*map(chosen.get, range(len(given)), given))
        return tuple([results[number] for number in seeded]), results[0]

    _, pull, log_mass = jax.vjp(seeded_results, *[given[i] for i in wanted], has_aux=True)
    return [log_mass, *pull(seeds)]


def _through_host(
    function: "TracedKernel", shape: tuple[int, ...], *arguments: jax.Array
) -> list[Array]:
    """A plain call on NumPy, made while the caller's program runs.

    Floats travel as bits, since JAX may round a callback's to float32.
    """
    values, codes, soft, known, known_soft, *last = arguments
    floats = [_joined(values, known), _joined(soft, known_soft)]
    floats += [weights.astype(np.float64) for weights in last if function.derivatives]
    bits = [lax.bitcast_convert_type(array, np.uint32) for array in floats]
    shapes = [jax.ShapeDtypeStruct((*axes, 2), np.uint32) for axes in ((len(codes), 1), shape)]
    seeds = last[0] if last and not function.derivatives else None
    host = partial(_on_host, function)
    found = jax.pure_callback(host, shapes, codes.astype(np.int32), seeds, *bits)
    states = function.solver.planner.task.kind != "marginals"
    kinds = values.dtype, np.int32 if states else values.dtype
    return [
        lax.bitcast_convert_type(x, np.float64).astype(y) for x, y in zip(found, kinds, strict=True)
    ]


def _on_host(
    function: "TracedKernel", codes: Array, seeds: Array | None, *bits: Array
) -> list[np.ndarray]:
    """The callback of `_through_host`: make a graph and rows of the arguments, and solve them."""
    given, soft, *weights = (np.array(array).view(np.float64)[..., 0] for array in bits)
    structure, task = function.solver.planner.structure, function.solver.planner.task
    logs, traced, blocks = structure.logs, structure.traced, []
    values = np.nan_to_num(np.concatenate([np.exp(given[:logs]), given[logs:]]))
    for scope, log in zip(function.pattern.soft, function.pattern.logs, strict=True):
        shape = [structure.sizes[variable] for variable in scope]
        table, soft = np.hsplit(soft, [math.prod(shape)])
        blocks.append(RowFactors.of(scope, table.reshape(-1, *shape), log))
    sizes = np.array([structure.sizes[variable] for variable in function.columns], np.int32)
    rows = Rows(function.columns, np.clip(np.asarray(codes), -1, sizes - 1), tuple(blocks))
    if weights:
        task = Task("derivatives", at_zeros=not values[logs:traced].all(), skip_barren=True)
        rows = rows._replace(weights=weights[0][:, 0])
    elif seeds is not None:
        rows = rows._replace(seeds=np.asarray(seeds))
    options = replace(function.options, backend="numpy", dtype="float64", distributed=False)
    log_mass, found = function.solve(FactorGraph.of_values(structure, values), rows, task, options)
    if weights:
        found = np.concatenate([(found * values)[:logs], found[logs:traced]])
    # An entry whose logarithm is below the range of floats has become 0. That can only matter to a
    # tiny mass, so such rows get NaN.
    if ((given[:logs] > LEAST_LOG) & (values[:logs] < np.finfo(float).tiny)).any():
        unsure = log_mass < Precision("float64").floor(structure.headroom)
        log_mass = np.where(unsure, np.nan, log_mass)
        found = found * np.nan if weights and unsure.any() else found
    return [as_bits(log_mass[:, None]), as_bits(found.T)]


def as_bits(array: Array) -> np.ndarray:
    """Each float64 as two 32-bit words, along a new last axis."""
    return np.ascontiguousarray(array, np.float64).view(np.uint32).reshape(*array.shape, 2)
