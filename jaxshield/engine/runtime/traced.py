"""The engine inside the caller's `jit`, `vmap` and `grad`: one JAX primitive.

The primitive stands for a kernel, and its rules for the transformations give the same primitive on
another circuit or on more rows. JAX never looks inside, so the time to trace does not depend on
the network, and the kernel can work in float64 whatever the caller's precision.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxshield.engine.circuit.circuit import CODES, SOFT, VALUES
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.kernels.arithmetic import Precision, pick
from jaxshield.engine.kernels.blocks import RowBlocks
from jaxshield.engine.options import Options
from jaxshield.engine.plan.plan import Pattern
from jaxshield.engine.runtime.route import TRACED_CALLS, Call, check_work
from jaxshield.engine.runtime.solver import Solver, machine_for
from jaxshield.engine.types import Result, RowFactors, Rows, Scope, Task
from jaxshield.modes import numpy_rules
from jaxshield.tracing import Array, constant, is_subnormal, is_traced, join

Derivative = tuple[tuple[tuple[int, int], ...], tuple[int, ...]]
"""The arguments of `adjoint`: pairs of an operand and its length, and the results with a seed."""


@dataclass(frozen=True, repr=False)
class Function:
    """What the primitive computes.

    Its arguments are the concrete values and soft entries as raw bits, which no cast can round,
    and then the kernel's operands: traced values, codes, traced soft entries, and cotangents or
    seeds. Rows come first. It returns the log masses, (rows, 1), and the results.

    Attributes:
        solve: the engine's plain call, for what is too large for a circuit.
        derivatives: each is taken of the one before.
    """

    solver: Solver
    pattern: Pattern
    columns: Scope
    options: Options
    solve: Callable[..., Result]
    derivatives: tuple[Derivative, ...] = ()

    def __repr__(self) -> str:
        return f"{self.solver.planner.task.kind}{chr(39) * len(self.derivatives)}"

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        return _PRIMITIVE.bind(*arguments, function=self)

    def adjoint(self, arguments: Any, wanted: list[int], seeded: list[int]) -> "Function":
        lengths = tuple([(operand, _aval(arguments[2 + operand]).shape[-1]) for operand in wanted])
        return replace(self, derivatives=(*self.derivatives, (lengths, tuple(seeded))))


def solve_traced(
    solver: Solver, graph: FactorGraph, rows: Rows, options: Options, solve: Callable[..., Result]
) -> Result:
    """As `solve`, in the caller's precision. What would be an error gives a log mass of NaN."""
    planner, real = solver.planner, jnp.result_type(float)
    rows = rows._replace(soft=tuple(sorted(rows.soft, key=lambda x: not is_traced(x.table))))
    pattern = planner.pattern(rows)
    check_work(planner.plan(pattern, TRACED_CALLS * rows.length).work[1], options)
    soft = [
        rows._replace(
            soft=tuple([x for x in rows.soft if is_traced(x.table) == traced])
        ).soft_entries()
        for traced in (False, True)
    ]
    values = jnp.asarray(join([packed.vector for packed in graph.traced]), real)
    operands = [values, jnp.asarray(rows.codes), jnp.asarray(soft[1], real)]
    if planner.task.kind != "marginals":  # States have no derivative.
        operands = [*map(constant, operands), *[rows.seeds] * (planner.task.kind == "sample")]
    bits = [_bits(graph.values[graph.structure.traced :]), _bits(soft[0])]
    arguments = _varying_alike([*bits, *operands])
    log_mass, results = Function(solver, pattern, rows.columns, options, solve)(*arguments)
    # Pruning must not hide a table that is not a distribution.
    valid = ~jnp.isnan(values).any()
    if is_traced(rows.codes):
        sizes = np.array([graph.sizes[variable] for variable in rows.columns], np.int32)
        lowest = -1 if rows.codes.dtype.kind == "i" else 0
        valid &= ((rows.codes >= lowest) & (rows.codes < sizes)).all(axis=1)
    return Result(jnp.where(valid, log_mass[:, 0], np.nan), results.T)


def _bits(array: Array) -> np.ndarray:
    return np.ascontiguousarray(array, np.float64).view(np.uint32).reshape(*array.shape, 2)


def _varying_alike(arrays: list[Any]) -> list[Any]:
    """Under `shard_map`, all vary over the devices if one does, so that gradients are summed."""
    axes = [jax.typeof(array).mat.varying for array in arrays]
    lacking = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [
        lax.pcast(x, own, to="varying") if own else x
        for x, own in zip(arrays, lacking, strict=True)
    ]


def _aval(argument: Any) -> Any:
    return argument.aval if ad.is_undefined_primal(argument) else jax.typeof(argument)


def _shapes(*arguments: Any, function: Function) -> list[Any]:
    operands, task = arguments[2:], function.solver.planner.task
    rows, real = operands[CODES].shape[0], operands[VALUES].dtype
    if function.derivatives:
        shapes = [(operands[operand].shape, real) for operand, _ in function.derivatives[-1][0]]
    elif task.kind == "marginals":
        sizes = function.solver.planner.structure.sizes
        shapes = [((rows, sum(math.prod([sizes[v] for v in s]) for s in task.outputs)), real)]
    else:
        shapes = [((rows, len(task.outputs)), np.int32)]
    return [
        operands[VALUES].update(shape=x, dtype=y, weak_type=False)
        for x, y in [((rows, 1), real), *shapes]
    ]


def _eagerly(*arguments: Any, function: Function) -> Any:
    with jax.disable_jit(False):
        return function.solver.traced.fetch(function, jax.jit, partial(function))(*arguments)


def _jvp(primals: Any, tangents: Any, *, function: Function) -> Any:
    """A vector-Jacobian product is linear in the vector, and its own derivative by that vector is
    the Jacobian-vector product. Neither circuit is built unless the result is used."""
    results = function(*primals)
    wanted = [i - 2 for i, t in enumerate(tangents) if type(t) is not ad.Zero and t.size]
    if not wanted:
        return results, [ad.Zero(jax.typeof(result)) for result in results]
    backward = function.adjoint(primals, wanted, list(range(len(results))))
    arguments = [*primals, *map(jnp.zeros_like, results)]
    cotangents = list(range(len(primals) - 2, len(arguments) - 2))
    forward = backward.adjoint(arguments, cotangents, [1 + i for i in range(len(wanted))])
    return results, forward(*arguments, *[tangents[2 + i] for i in wanted])[1:]


def _transpose(cotangents: Any, *arguments: Any, function: Function) -> list[Any]:
    linear = [i for i, argument in enumerate(arguments) if ad.is_undefined_primal(argument)]
    seeded = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]
    seeds, wanted = [cotangents[i] for i in seeded], [i - 2 for i in linear]
    given = [
        jnp.zeros(x.aval.shape, x.aval.dtype) if i in linear else x for i, x in enumerate(arguments)
    ]
    if len(function.derivatives) > 1:
        (inner, inner_seeded), (outer, outer_seeded) = function.derivatives[-2:]
        first = len(arguments) - len(outer_seeded)  # Where the last cotangents begin.
        start = first - len(inner_seeded)
        if (
            linear[0] >= first
            and [2 + i for i, _ in outer] == [*range(start, first)]
            and all(outer_seeded)
        ):
            # This undoes what `_jvp` did, so the product that it started from serves.
            wanted = [inner[outer_seeded[i - first] - 1][0] for i in linear]
            seeds, seeded = (
                [cotangents[i] for i in seeded if i],
                [inner_seeded[i - 1] for i in seeded if i],
            )
            function, given = (
                replace(function, derivatives=function.derivatives[:-2]),
                given[:start],
            )
    found = function.adjoint(given, wanted, seeded)(*given, *seeds)[1:] if seeded else []
    return list(map(dict(zip(linear, found, strict=False)).get, range(len(arguments))))


def _batch(arguments: Any, axes: Any, *, function: Function) -> Any:
    """A batch of rows becomes one longer table. Any other batch is run member by member."""
    pairs = list(zip(arguments, axes, strict=True))
    arguments = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    by_row = [i > 0 and x.ndim - (axis is not None) > 1 for i, (x, axis) in enumerate(pairs)]
    summed = not size or any(
        not by_row[2 + i] for wanted, _ in function.derivatives[-1:] for i, _ in wanted
    )
    if summed or any(axis is not None and not own for axis, own in zip(axes, by_row, strict=True)):
        mapped = {i: x for i, x in enumerate(arguments) if axes[i] is not None}
        results = lax.map(lambda own: function(*map(own.get, range(len(axes)), arguments)), mapped)
        return results, [0] * len(results)
    for i in np.flatnonzero(by_row):
        x = (
            arguments[i]
            if axes[i] is not None
            else jnp.broadcast_to(arguments[i], (size, *arguments[i].shape))
        )
        arguments[i], rows = x.reshape(size * x.shape[1], *x.shape[2:]), x.shape[1]
    results = [x.reshape(size, rows, x.shape[1]) for x in function(*arguments)]
    return results, [0] * len(results)


def _lower(context: Any, *arguments: Any, function: Function) -> Any:
    solver, (platform, *_) = function.solver, context.module_context.platforms
    count, planner = context.avals_in[2 + CODES].shape[0], solver.planner
    precision = Precision(
        "float64", wide=Precision("float64").floor(planner.structure.headroom) >= 0
    )
    rows = Rows((), np.zeros((count, 0), np.int8))
    call = Call(planner, rows, function.pattern, precision, function.options, function.derivatives)
    setup = solver.route(call, machine_for(call, platform)).setup
    if setup.kernel == "numpy":
        run = partial(_through_host, function, context.avals_out[1].shape)
    else:
        # Blocks of equal length, each a whole number of vectors.
        lanes = min(count, setup.lanes, 8 * -(-count // (8 * -(-count // setup.lanes))))
        precision = Precision("float64", precision.wide or setup.kernel == "dense")
        kernel = solver.kernel(
            setup._replace(lanes=lanes, precision=precision), function.derivatives
        )
        run = partial(_run, kernel, lanes, function)
    for derivative in function.derivatives if setup.kernel == "dense" else ():
        run = partial(_by_autodiff, run, *derivative)
    # The kernel knows nothing of the caller's mesh, so its types have none.
    with (
        jax.enable_x64(True),
        numpy_rules(),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
    ):
        ins, outs = (
            [jax.core.ShapedArray(x.shape, x.dtype) for x in own]
            for own in (context.avals_in, context.avals_out)
        )
        return mlir.lower_fun(run, True)(context.replace(avals_in=ins, avals_out=outs), *arguments)


def _joined(traced: jax.Array, bits: jax.Array) -> jax.Array:
    """Traced entries and then concrete ones, in float64."""
    wide = traced.astype(np.float64)
    if traced.dtype == np.float32:  # The cast takes subnormal numbers for 0.
        exact = lax.bitcast_convert_type(traced, np.int32).astype(np.float64) * 2.0**-149
        wide = jnp.where(is_subnormal(traced), exact, wide)
    return jnp.concatenate([wide, lax.bitcast_convert_type(bits, np.float64)], axis=-1)


def _run(kernel: Any, lanes: int, function: Function, *arguments: jax.Array) -> list[Array]:
    (values, soft), operands = arguments[:2], list(arguments[2:])
    real, total = operands[VALUES].dtype, len(operands[CODES])
    operands[VALUES] = _joined(operands[VALUES], values)
    order = np.array([function.columns.index(variable) for variable in kernel.plan.columns], int)

    def take(start: Any) -> list[Any]:
        cut = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=lanes)
        own = [cut(x) if x.ndim > 1 else x for x in operands]
        own[SOFT] = _joined(own[SOFT], cut(soft))
        own[CODES] = pick(own[CODES].T, order).T.astype(np.int32)
        return [x.T for x in own]

    return kernel(kernel.code, operands, RowBlocks(total, total, lanes, take, 0, real))


def _by_autodiff(run: Callable[..., Any], wanted: Any, seeded: Any, *arguments: Any) -> list[Array]:
    """The derivative of a kernel that is not a circuit."""
    given, seeds = arguments[: -len(seeded)], arguments[-len(seeded) :]

    def seeded_results(*varied: Array) -> tuple[Any, Array]:
        chosen = dict(zip([2 + operand for operand, _ in wanted], varied, strict=True))
        results = run(*map(chosen.get, range(len(given)), given))
        return tuple([results[number] for number in seeded]), results[0]

    _, pull, log_mass = jax.vjp(seeded_results, *[given[2 + i] for i, _ in wanted], has_aux=True)
    return [log_mass, *pull(seeds)]


def _through_host(function: Function, shape: tuple[int, ...], *arguments: jax.Array) -> list[Array]:
    """A plain call on NumPy, made while the caller's program runs.

    Floats travel as bits, since JAX may round a callback's to float32.
    """
    known, known_soft, values, codes, soft, *last = arguments
    floats = [_joined(values, known), _joined(soft, known_soft)]
    floats += [weights.astype(np.float64) for weights in last if function.derivatives]
    bits = [lax.bitcast_convert_type(array, np.uint32) for array in floats]
    shapes = [jax.ShapeDtypeStruct((*own, 2), np.uint32) for own in ((len(codes), 1), shape)]
    seeds = last[0] if last and not function.derivatives else None
    found = jax.pure_callback(
        partial(_on_host, function), shapes, codes.astype(np.int32), seeds, *bits
    )
    states = function.solver.planner.task.kind != "marginals"
    kinds = values.dtype, np.int32 if states else values.dtype
    return [
        lax.bitcast_convert_type(x, np.float64).astype(y) for x, y in zip(found, kinds, strict=True)
    ]


def _on_host(
    function: Function, codes: Array, seeds: Array | None, *bits: Array
) -> list[np.ndarray]:
    given, soft, *weights = (np.array(array).view(np.float64)[..., 0] for array in bits)
    structure, task = function.solver.planner.structure, function.solver.planner.task
    logs, traced, blocks = structure.logs, structure.traced, []
    values = np.nan_to_num(np.concatenate([np.exp(given[:logs]), given[logs:]]))
    for scope, log in zip(function.pattern.soft, function.pattern.logs, strict=True):
        shape = [structure.sizes[variable] for variable in scope]
        own, soft = np.hsplit(soft, [math.prod(shape)])
        blocks.append(RowFactors.of(scope, own.reshape(-1, *shape), log))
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
    if ((given[:logs] > -np.inf) & (values[:logs] < np.finfo(float).tiny)).any():
        log_mass, found = log_mass * np.nan, found * (np.nan if weights else 1)  # One underflowed.
    return [_bits(log_mass[:, None]), _bits(found.T)]


_PRIMITIVE = Primitive("jaxshield")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_eagerly)
_PRIMITIVE.def_abstract_eval(_shapes)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
mlir.register_lowering(_PRIMITIVE, _lower)
