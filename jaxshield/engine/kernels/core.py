"""A core on a GPU, as dense contractions with the rows last; and any core, slice by slice."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.kernels.arithmetic import (
    ROW,
    UNCHECKED,
    Plain,
    Tensor,
    Wide,
    broadcastable,
    pick,
)
from jaxshield.engine.kernels.loops import as_stored, filled, loop, sum_of_products
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.tree import NOTHING
from jaxshield.reductions import inverse_cdf
from jaxshield.tracing import Array

_FEW_STATES = 3  # Up to here a fused multiply and sum beats a product of matrices on a GPU.


class CoreResult(NamedTuple):
    """What a core gives for a block of rows.

    Attributes:
        mass: (lanes,).
        gradient: of the mass by the boundary, (entries, lanes), or with no entries if not wanted.
        states: for a task with a traceback, those of `Core.variables`, (variables, lanes).
    """

    mass: Any
    gradient: Any
    states: Array | None = None


class CoreContext(NamedTuple):
    """What a core takes beside its boundary.

    Attributes:
        gradient: whether the gradient of the mass is wanted.
        live: which lanes hold a row that counts, (lanes,).
        keys: for sampling, a random key for each lane.
    """

    arithmetic: Plain | Wide
    gradient: bool
    live: Array
    keys: Array | None


def uniforms(keys: Array, stream: Any, count: int) -> Array:
    """Uniform random numbers, (count, lanes), from each lane's key. Streams are independent."""

    def draw(key: Array) -> Array:
        return jax.random.uniform(jax.random.fold_in(key, stream), (count,), float)

    return jax.vmap(draw, out_axes=1)(keys)


class DenseCore:
    """A core with each step as an operation of the XLA program. More steps compile more slowly."""

    code: Any = ()

    def __init__(self, core: Core) -> None:
        self.core = core

    def __call__(self, code: Any, context: CoreContext, boundary: Any) -> CoreResult:
        core, arithmetic, lanes = self.core, context.arithmetic, len(context.live)
        values: list[Tensor] = []
        for start, stop, scope in zip(core.starts, core.starts[1:], core.scopes, strict=False):
            flat = pick(boundary, np.arange(start, stop))
            shape = *core.shape(scope), lanes
            values.append((jax.tree.map(partial(jnp.reshape, shape=shape), flat), (*scope, ROW)))
        one: Tensor = arithmetic.lift(np.ones(())), ()
        contract = partial(self._contract, arithmetic)
        for left, right, result, _, maximise in core.steps:
            other = one if right == NOTHING else values[right]
            values.append(contract(values[left], other, result, maximise))
        values.append(one)  # NOTHING picks the last.
        adjoints: dict[int, Tensor] = {core.steps[-1].result: one}
        gradient = filled(arithmetic, [0, lanes])
        if context.gradient:
            for left, right, result, _, _ in reversed(core.steps):
                for operand, other in [(left, right), (right, left)][: 1 + (right != NOTHING)]:
                    adjoints[operand] = contract(adjoints[result], values[other], operand, False)
            parts = [self._flat(adjoints[t], t, lanes) for t in range(len(core.boundary))]
            gradient = as_stored(jax.tree.map(lambda *x: jnp.concatenate(x), *parts))
        states = self._states(context, values) if core.traced_back else None
        return CoreResult(as_stored(values[-2][0]), gradient, states)

    def _contract(
        self, arithmetic: Plain | Wide, x: Tensor, y: Tensor, result: int, maximise: bool
    ) -> Tensor:
        """The contraction of `x` and `y` down to the scope of the core's tensor `result`."""
        both, keep = {*x[1], *y[1]}, frozenset(self.core.scopes[result])
        scope = tuple([v for v in self.core.variables if v in both])
        few = max(self.core.shape(scope), default=0) <= _FEW_STATES
        if maximise or not few or isinstance(arithmetic, Wide):
            return arithmetic.contract(x, y, keep, maximise)
        scope += (ROW,) * (ROW in both)
        product = broadcastable(*x, scope) * broadcastable(*y, scope)
        summed = tuple([axis for axis, v in enumerate(scope) if v != ROW and v not in keep])
        return product.sum(axis=summed), tuple([v for v in scope if v == ROW or v in keep])

    def _flat(self, tensor: Tensor, number: int, lanes: int) -> Any:
        """A tensor as (entries, lanes), in the axis order of the core's tensor `number`."""
        scope = self.core.scopes[number]

        def flatten(array: Array) -> Array:
            aligned = broadcastable(array, tensor[1], (*scope, ROW))
            return jnp.broadcast_to(aligned, (*self.core.shape(scope), lanes)).reshape(-1, lanes)

        return jax.tree.map(flatten, tensor[0])

    def _states(self, context: CoreContext, values: list[Tensor]) -> Array:
        """The traceback: each step, last first, picks states for the variables that it dropped.

        It weighs them by their terms, given the states picked so far. Returns (variables, lanes).
        """
        core, arithmetic, lanes = self.core, context.arithmetic, len(context.live)
        settled: dict[int, Any] = dict.fromkeys(core.variables, jnp.zeros(lanes, np.int32))
        drawn = None if context.keys is None else uniforms(context.keys, 1, len(core.steps))

        def at(states: dict[int, Any], tensor: int) -> Any:
            value, scope = values[tensor]
            return pick(value, tuple([states[v] for v in scope])) if scope else value

        for number, (left, right, result, dropped, maximise) in reversed([*enumerate(core.steps)]):
            if dropped and (maximise or drawn is not None):
                grid = np.indices(core.shape(tuple(dropped))).reshape(len(dropped), -1, 1)
                states = settled | dict(zip(dropped, grid, strict=True)) | {ROW: np.arange(lanes)}
                terms = arithmetic.multiply(at(states, left), at(states, right))
                shares = arithmetic.ratio(terms, at(states, result))
                if drawn is None:
                    choice = shares.argmax(axis=0)
                else:
                    choice = inverse_cdf(shares, drawn[number])
                picked = jnp.asarray(grid[..., 0], np.int32)[:, choice]
                settled.update(zip(dropped, picked, strict=True))
        return jnp.stack([*settled.values()])


def in_slices(
    core: Core, run: Callable[[CoreContext, Any], CoreResult], context: CoreContext, whole: Any
) -> CoreResult:
    """The result of a core on its whole boundary, from `run` on each joint state of its cut."""
    if not core.cut:
        return run(context, whole)
    # A slice's entry lies in the whole boundary at its base, plus `steps` times the cut's states.
    bases, steps = [], []
    for tensor, scope, start in zip(core.boundary, core.scopes, core.whole_starts, strict=False):
        grid = np.indices(core.shape(scope)).reshape(len(scope), math.prod(core.shape(scope)))
        bases.append(start + np.array(core.strides(core.axes(tensor), scope), int) @ grid)
        steps.append(core.strides(core.axes(tensor), core.cut))
    arithmetic, lanes = context.arithmetic, len(context.live)
    tensors = np.arange(len(bases)).repeat([*map(len, bases)])

    def add_slice(number: Array, total: CoreResult) -> CoreResult:
        states = jnp.stack(jnp.unravel_index(number.astype(np.int32), core.shape(core.cut)))
        places = np.concatenate(bases) + pick(np.array(steps) @ states, tensors)
        part = run(context, pick(whole, places))
        mass = sum_of_products([[total.mass], [part.mass]], bool(core.maximised))
        gradient = total.gradient
        if context.gradient:
            sums = sum_of_products([[pick(gradient, places)], [part.gradient]])
            gradient = jax.tree.map(lambda x, y: x.at[places].set(y, **UNCHECKED), gradient, sums)
        if part.states is None or total.states is None:
            return CoreResult(mass, gradient)
        # A slice's states replace a row's if it is the best slice so far or, when sampling, with
        # its share of the mass so far as the probability.
        if context.keys is None:
            taken = arithmetic.ratio(total.mass, mass) < 1
        else:
            taken = uniforms(context.keys, 2 + number, 1)[0] < arithmetic.ratio(part.mass, mass)
        cut = np.array([core.variables[variable] for variable in core.cut])
        with_cut = jnp.asarray(part.states).at[cut].set(states[:, None])
        return CoreResult(mass, gradient, jnp.where(taken, with_cut, total.states))

    states = jnp.zeros((len(core.variables), lanes), np.int32) if core.traced_back else None
    gradient = filled(arithmetic, [core.whole_starts[-1] * context.gradient, lanes])
    nothing = CoreResult(filled(arithmetic, [lanes]), gradient, states)
    return loop(0, core.slices, add_slice, nothing)
