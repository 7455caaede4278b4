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

from jaxshield.engine.circuit.circuit import CODES, VALUES
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.plan.plan import Pattern
from jaxshield.engine.runtime.embedding import as_bits, embed
from jaxshield.engine.runtime.route import TRACED_CALLS, check_work
from jaxshield.engine.runtime.solver import Solver
from jaxshield.engine.types import Result, Rows, Scope
from jaxshield.packing import join
from jaxshield.tracing import constant, is_traced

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
    bits = [as_bits(graph.values[graph.structure.traced :]), as_bits(soft[0])]
    arguments = _varying_alike([*bits, *operands])
    log_mass, results = Function(solver, pattern, rows.columns, options, solve)(*arguments)
    # Pruning must not hide a table that is not a distribution.
    valid = ~jnp.isnan(values).any()
    if is_traced(rows.codes):
        sizes = np.array([graph.sizes[variable] for variable in rows.columns], np.int32)
        lowest = -1 if rows.codes.dtype.kind == "i" else 0
        valid &= ((rows.codes >= lowest) & (rows.codes < sizes)).all(axis=1)
    return Result(jnp.where(valid, log_mass[:, 0], np.nan), results.T)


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
    rows = 0
    for i in np.flatnonzero(by_row):
        x = (
            arguments[i]
            if axes[i] is not None
            else jnp.broadcast_to(arguments[i], (size, *arguments[i].shape))
        )
        arguments[i], rows = x.reshape(size * x.shape[1], *x.shape[2:]), x.shape[1]
    results = [x.reshape(size, rows, x.shape[1]) for x in function(*arguments)]
    return results, [0] * len(results)


_PRIMITIVE = Primitive("jaxshield")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_eagerly)
_PRIMITIVE.def_abstract_eval(_shapes)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
mlir.register_lowering(_PRIMITIVE, embed)
