"""From a finished dense pass back to states: the best ones, or random ones."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshield.engine.kernels.arithmetic import (
    ROW,
    Plain,
    Tensor,
    Wide,
    WideValue,
    broadcastable,
    each,
    rank,
    shift,
)
from jaxshield.engine.kernels.dense import DensePass
from jaxshield.engine.kernels.pool import Pool
from jaxshield.engine.plan.tree import Contraction
from jaxshield.engine.types import Result, Scope
from jaxshield.reductions import inverse_cdf
from jaxshield.tracing import Array, concrete

Draw = Callable[[int], Array] | None
"""Gives so many uniform random numbers. None takes the best states instead."""

_ENTRIES_AT_ONCE = 1 << 21
"""The most weights that are held at a time. Draws are made in batches that keep to it."""


def trace_back(done: DensePass) -> Result:
    """The states of the task's outputs, on NumPy."""
    plan, rows = done.plan, done.rows
    draws = rows.draws
    if done.all_unsure:
        return Result(done.log_mass, np.zeros((done.entries * draws, rows.length), np.int32))
    sampled = plan.task.kind == "sample"
    random = np.random.default_rng(concrete(rows.seeds).ravel()).random if sampled else None
    widest = max((plan.tree.volume(step.dropped) for step in plan.tree.steps), default=1)
    if done.pool:  # Each draw then holds a state of every variable, if only a small integer.
        widest = max(widest, len(plan.sizes) // 16)
    origins = np.arange(rows.length).repeat(draws)
    batches = np.array_split(origins, -(-len(origins) * widest // _ENTRIES_AT_ONCE) or 1)
    states = np.hstack([_settle(done, origin, random) for origin in batches])
    by_row = states.reshape(len(states), rows.length, draws).transpose(0, 2, 1)
    return Result(done.log_mass, by_row.reshape(len(states) * draws, rows.length))


def settle(
    steps: Sequence[Contraction],
    sizes: Sequence[int],
    arithmetic: Plain | Wide,
    value: Callable[[int], Tensor],
    settled: dict[int, Any],
    random: Draw,
) -> None:
    """Pick states for the variables that some steps dropped, and add them to `settled`.

    Each step, last first, picks its own variables given those picked already. So the states belong
    together even under ties.

    Args:
        value: gives a tensor of the forward pass by its number.
        settled: each variable's state in each draw. Under `ROW` it has the row of each draw.
    """
    for step in reversed(steps):
        if not step.dropped or (random is None and not step.maximise):
            continue
        scope = tuple(step.dropped)
        left, right = (_given(value(t), settled, scope) for t in (step.left, step.right))
        weights = arithmetic.contract(left, right, step.dropped)
        shape = tuple([sizes[variable] for variable in scope])
        states = choose(weights, scope, shape, len(settled[ROW]), random)
        settled.update(zip(scope, states, strict=True))


def _settle(done: DensePass, origin: np.ndarray, random: Draw) -> np.ndarray:
    """The states of the task's outputs, (outputs, draws), for draws from the rows `origin`."""
    plan = done.plan
    settled: dict[int, np.ndarray] = {ROW: origin}
    settle(plan.tree.steps, plan.sizes, done.arithmetic, done.value, settled, random)
    if done.pool:
        return _settle_stacks(done.pool, settled, random)
    states = np.empty((len(plan.task.outputs), len(origin)), np.int32)
    for found, (variable,) in zip(states, plan.task.outputs, strict=True):
        if variable in plan.pattern.sliced:
            found[:] = np.atleast_1d(done.codes[variable])[origin]
        else:
            code = settled.get(variable, 0)
            found[:] = plan.states[variable][code] if variable in plan.states else code
    return states


def _settle_stacks(pool: Pool, settled: dict[int, np.ndarray], random: Draw) -> np.ndarray:
    """The states of all outputs, given those that the rest of the tree has settled."""
    plan, origin = pool.plan, settled.pop(ROW)
    states = pool.known.take(origin, 1)
    for variable, code in settled.items():
        states[variable] = plan.states[variable][code] if variable in plan.states else code
    for stack in reversed(pool.stacks.stacks):
        if not stack.dropped or (random is None and not stack.maximise):
            continue
        scope, shape = tuple(range(stack.dropped)), stack.shape[: stack.dropped]
        for part in stack.in_parts(_ENTRIES_AT_ONCE // len(origin)):
            left, right = pool.given(part, states, origin)
            weights = pool.arithmetic.contract(left, right, frozenset(scope))
            count = part.variables.shape[1] * len(origin)
            picked = np.reshape(
                choose(weights, scope, shape, count, random), (len(scope), -1, len(origin))
            )
            states[part.variables[: part.dropped]] = picked
    return states[pool.stacks.outputs]


def choose(tensor: Tensor, scope: Scope, shape: Scope, count: int, random: Draw) -> Any:
    """Pick `count` joint states of `scope` by a tensor's weights: the best, or random ones.

    Returns each variable's states, (count,).
    """
    weights = _relative(tensor, scope)
    xp = np if isinstance(weights, np.ndarray) else jnp
    if random is None:
        choice = xp.broadcast_to(weights.argmax(axis=0), count)
    else:
        choice = inverse_cdf(weights, random(count))
    return xp.unravel_index(choice, shape) if len(shape) > 1 else [choice]


def _given(tensor: Tensor, settled: dict[int, np.ndarray], open_: Scope) -> Tensor:
    """A tensor at each row's settled states, over the variables that are still open."""
    value, scope = tensor
    free = tuple(variable for variable in scope if variable in open_)
    known = [variable for variable in scope if variable not in open_]
    if not known:
        return tensor
    order = [scope.index(variable) for variable in (*free, *known)]
    index = (..., *[settled[variable] for variable in known])
    return each(lambda array: array.transpose(order)[index], value), (*free, ROW)


def _relative(tensor: Tensor, scope: Scope) -> Any:
    """The weights of the joint states of `scope`, (states, rows), each row on its own scale."""
    value, axes_of_value = tensor
    if isinstance(value, WideValue):
        ranks = rank(*value)
        axes = tuple(axes_of_value.index(variable) for variable in scope)
        value = shift(value.mantissa, ranks - ranks.max(axis=axes, keepdims=True))
    value = broadcastable(value, axes_of_value, (*scope, ROW))
    return value.reshape(-1, value.shape[-1])
