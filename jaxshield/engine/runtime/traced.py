"""The engine inside the caller's `jit`, `vmap` and `grad`: one JAX primitive.

The primitive stands for a kernel, and its rules for the transformations give the same primitive on
another circuit or on more rows. JAX never looks inside, so the time to trace does not depend on
the network, and the kernel can work in float64 whatever the caller's precision.
"""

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

from jaxshield.engine.circuit.adjoint import Derivative
from jaxshield.engine.circuit.circuit import CODES, KNOWN_VALUES, VALUES
from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.plan.plan import Pattern
from jaxshield.engine.runtime.embedding import as_bits, embed
from jaxshield.engine.runtime.route import check_work, plan_traced
from jaxshield.engine.runtime.solver import Solver
from jaxshield.engine.types import Result, Rows, Scope
from jaxshield.packing import join
from jaxshield.tracing import constant, is_traced


@dataclass(frozen=True, repr=False)
class TracedKernel:
    """What the primitive computes. It is the primitive's one static parameter.

    Its arguments are a kernel's operands, with the rows first: traced values, codes, traced soft
    entries, and then the concrete values and soft entries as raw bits, which no cast can round.
    Each derivative adds its cotangents. It returns the log masses, (rows, 1), and the results.

    Attributes:
        solve: the engine's plain call, for what is too large for a circuit.
        derivatives: each is taken of the one before.
        tangent_of: the function whose Jacobian this multiplies by its last arguments, if it does.
    """

    solver: Solver
    pattern: Pattern
    columns: Scope
    options: Options
    solve: Callable[..., Result]
    derivatives: tuple[Derivative, ...] = ()
    tangent_of: "TracedKernel | None" = None

    def __repr__(self) -> str:
        return self.solver.planner.task.kind + "'" * len(self.derivatives)

    def __call__(self, *arguments: Any) -> list[jax.Array]:
        return _PRIMITIVE.bind(*arguments, function=self)

    def adjoint(self, arguments: Any, wanted: list[int], seeded: list[int]) -> "TracedKernel":
        """The vector-Jacobian product by the `wanted` arguments, for the `seeded` results."""
        derivative = Derivative(tuple([(i, arguments[i].shape[-1]) for i in wanted]), tuple(seeded))
        return replace(self, derivatives=(*self.derivatives, derivative), tangent_of=None)


def solve_traced(
    solver: Solver, graph: FactorGraph, rows: Rows, options: Options, solve: Callable[..., Result]
) -> Result:
    """As `solve`, in the caller's precision. What would be an error gives a log mass of NaN."""
    planner, real = solver.planner, jnp.result_type(float)
    traced = rows._replace(soft=tuple([block for block in rows.soft if is_traced(block.table)]))
    known = rows._replace(soft=tuple([block for block in rows.soft if not is_traced(block.table)]))
    pattern = planner.pattern(rows._replace(soft=traced.soft + known.soft))
    check_work(plan_traced(planner, pattern, rows.length).work.cost, options)
    values = jnp.asarray(join([packed.vector for packed in graph.traced]), real)
    operands: list[Any] = [
        values,
        jnp.asarray(rows.codes),
        jnp.asarray(traced.soft_entries(), real),
    ]
    operands += [as_bits(graph.values[len(values) :]), as_bits(known.soft_entries())]
    if planner.task.kind != "marginals":  # States have no derivative.
        operands = [*map(constant, operands), *[rows.seeds] * (planner.task.kind == "sample")]
    function = TracedKernel(solver, pattern, rows.columns, options, solve)
    log_mass, results = function(*_varying_alike(operands))
    # Pruning must not hide a table that is not a distribution.
    valid = ~jnp.isnan(values).any()
    if is_traced(rows.codes):
        sizes = np.array([graph.sizes[variable] for variable in rows.columns], np.int32)
        lowest = -1 if rows.codes.dtype.kind == "i" else 0
        valid &= ((rows.codes >= lowest) & (rows.codes < sizes)).all(axis=1)
    return Result(jnp.where(valid, log_mass[:, 0], np.nan), results.T)


def _varying_alike(arrays: list[Any]) -> list[Any]:
    """Under `shard_map`, mark all the arrays as varying over each mesh axis that any varies over.

    JAX then sums the gradients of shared arrays over the devices.
    """
    axes = [jax.typeof(array).mat.varying for array in arrays]
    lacking = [tuple(frozenset().union(*axes) - mesh_axes) for mesh_axes in axes]
    return [
        lax.pcast(x, mesh_axes, to="varying") if mesh_axes else x
        for x, mesh_axes in zip(arrays, lacking, strict=True)
    ]


def _shapes(*operands: Any, function: TracedKernel) -> list[Any]:
    """The primitive's abstract evaluation: the shapes and types of its results."""
    task = function.solver.planner.task
    rows = operands[CODES].shape[0]
    real = operands[VALUES].dtype
    if function.derivatives:
        shapes = [(operands[operand].shape, real) for operand in function.derivatives[-1].operands]
    else:
        entries = task.entries(function.solver.planner.structure.sizes)
        shapes = [((rows, entries), real if task.kind == "marginals" else np.int32)]
    return [
        operands[VALUES].update(shape=x, dtype=y, weak_type=False)
        for x, y in [((rows, 1), real), *shapes]
    ]


def _eagerly(*arguments: Any, function: TracedKernel) -> Any:
    """The primitive outside `jit`, as under a bare `grad`: compile it on its own, and keep that."""
    with jax.disable_jit(False):
        return function.solver.traced.fetch(function, jax.jit, partial(function))(*arguments)


def _jvp(primals: Any, tangents: Any, *, function: TracedKernel) -> Any:
    """The primitive's forward derivative, as the adjoint of its adjoint.

    A vector-Jacobian product is linear in the vector, and its own derivative by that vector is the
    Jacobian-vector product. Neither circuit is built unless the result is used.
    """
    results = function(*primals)
    wanted = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero and t.size]
    if not wanted:
        return results, [ad.Zero(jax.typeof(result)) for result in results]
    backward = function.adjoint(primals, wanted, list(range(len(results))))
    arguments = [*primals, *map(jnp.zeros_like, results)]
    cotangents = list(range(len(primals), len(arguments)))
    forward = backward.adjoint(arguments, cotangents, [1 + i for i in range(len(wanted))])
    forward = replace(forward, tangent_of=function)
    return results, forward(*arguments, *[tangents[i] for i in wanted])[1:]


def _transpose(cotangents: Any, *arguments: Any, function: TracedKernel) -> list[Any]:
    """The transpose of a linear function is its vector-Jacobian product, at any point."""
    wanted = linear = [i for i, x in enumerate(arguments) if ad.is_undefined_primal(x)]
    given = [
        ad.instantiate_zeros(ad.Zero(x.aval)) if i in linear else x for i, x in enumerate(arguments)
    ]
    if function.tangent_of is not None:
        # The arguments are those of `_jvp`: primals, a zero for each result, and tangents.
        varied = function.derivatives[-2].operands
        if linear[0] >= (first := len(arguments) - len(varied)):
            function, cotangents = function.tangent_of, cotangents[1:]
            given, wanted = given[: first - len(cotangents)], [varied[i - first] for i in linear]
    seeds = {i: x for i, x in enumerate(cotangents) if type(x) is not ad.Zero}
    found = function.adjoint(given, wanted, [*seeds])(*given, *seeds.values())[1:] if seeds else []
    return list(map(dict(zip(linear, found, strict=False)).get, range(len(arguments))))


def _batch(arguments: Any, axes: Any, *, function: TracedKernel) -> Any:
    """The rule for `vmap`. A batch of rows becomes one longer table; others run one by one."""
    mapped = {i: jnp.moveaxis(arguments[i], x, 0) for i, x in enumerate(axes) if x is not None}
    size, shapes = len(next(iter(mapped.values()))), [np.shape(x) for x in arguments]
    shapes = [mapped[i].shape[1:] if i in mapped else shape for i, shape in enumerate(shapes)]
    shared = {i for i, shape in enumerate(shapes) if i == KNOWN_VALUES or len(shape) == 1}
    varied = {i for last in function.derivatives[-1:] for i in last.operands}
    if not size or not shared.isdisjoint({*mapped, *varied}):
        results = lax.map(
            lambda member: function(*map(member.get, range(len(axes)), arguments)), mapped
        )
        return results, [0] * len(results)
    merged, rows = list(arguments), shapes[CODES][0]
    for i in set(range(len(axes))) - shared:
        whole = jnp.broadcast_to(mapped[i] if i in mapped else merged[i], (size, *shapes[i]))
        merged[i] = whole.reshape(size * rows, *shapes[i][1:])
    results = [x.reshape(size, rows, x.shape[1]) for x in function(*merged)]
    return results, [0] * len(results)


_PRIMITIVE = Primitive("jaxshield")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_eagerly)
_PRIMITIVE.def_abstract_eval(_shapes)
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batch
mlir.register_lowering(_PRIMITIVE, embed)
