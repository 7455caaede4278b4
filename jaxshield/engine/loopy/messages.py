"""Loopy belief propagation over all factors and rows at once, in logarithms.

A step compares each factor's belief about a variable with the variable's own, and moves the
factor's message by the difference. A state that some factor rules out is -inf from then on, in
every message, which leaves the beliefs as they would be and never takes -inf from -inf.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.graph import FactorGraph, GraphStructure
from jaxshield.engine.loopy.core import core
from jaxshield.engine.loopy.indexes import Groups, Indexes, indexes_of
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.chunks import in_threads
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.types import Rows
from jaxshield.errors import TooLarge
from jaxshield.modes import default_platform, numpy_rules, own_settings
from jaxshield.packing import join
from jaxshield.progress import progress_bar
from jaxshield.tracing import Array, is_traced, namespace

DAMPING = 0.3
MAX_ITERATIONS = 500
_TERMS_AT_ONCE = 2**21
_BYTES_A_TERM = 48
_TERMS_TO_COMPILE = 1.5e6
"""Terms times rows whose propagation on NumPy takes about as long as compiling."""


class Schedule(NamedTuple):
    """How to iterate. None leaves a choice to the graph: one without loops needs no damping."""

    damping: Any = None
    max_iterations: Any = None
    tolerance: Any = 0.0
    enough: Any = 0
    """If not 0, the graph has no loops, and so many undamped iterations are exact."""


class Beliefs(NamedTuple):
    """Each array has the rows last."""

    log_mass: Array
    """The Bethe estimate. -inf only where a row is certainly impossible."""
    values: Array
    """The beliefs of all variables end to end."""
    converged: Array
    iterations: Array


@dataclass
class LoopyPlan:
    """What graphs with one structure share."""

    indexes: Indexes
    enough: int
    spent: float = 0.0

    @staticmethod
    def of(structure: GraphStructure) -> "LoopyPlan":
        looped, rounds = core([set(scope) for scope in structure.scopes])
        return LoopyPlan(indexes_of(structure), 0 if looped else 2 * rounds + 1)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.indexes))

    def settle(self, asked: Schedule, dtype: Any) -> Schedule:
        damping = (0.0 if self.enough else DAMPING) if asked.damping is None else asked.damping
        enough = 0 if damping else self.enough
        most = asked.max_iterations or max(MAX_ITERATIONS, enough)
        tolerance = max(asked.tolerance, 64 * float(np.finfo(dtype).eps))
        return Schedule(float(damping), int(most), float(tolerance), enough)


_PLANS: Cache[LoopyPlan] = Cache(32, room=2**30)


def propagate(graph: FactorGraph, rows: Rows, schedule: Schedule, options: Options) -> Beliefs:
    """The beliefs for each row, whose soft factors must each be on one variable.

    A row stops when it has converged, so its answer does not depend on the rows beside it.
    """
    plan = graph.memo.fetch("loopy", _PLANS.fetch, graph.structure, LoopyPlan.of, graph.structure)
    indexes = plan.indexes
    if graph.traced or rows.traced:
        with numpy_rules():
            entries, own, constant = _logs(jnp, indexes, graph)
            start = _enter(jnp, indexes, graph, own, rows)
            found = _run_traced(indexes, entries, start, plan.settle(schedule, start.dtype))
            return found._replace(log_mass=found.log_mass + constant)

    dtype, terms = options.dtype, len(indexes.terms) + len(indexes.incoming)
    schedule = plan.settle(schedule, dtype)
    entries, own, constant = graph.memo.fetch("loopy logs", _logs, np, indexes, graph)
    entries = entries.astype(dtype, copy=False)
    plan.spent += (terms + 3000) * min(rows.length, 1) + terms * rows.length
    pays = options.backend == "auto" and plan.spent > _TERMS_TO_COMPILE
    compiled = (pays or options.backend == "jax") and this_machine().compiles
    lanes, threads = _lanes(terms, rows.length, options, compiled)
    if compiled:
        with own_settings():
            placed = graph.memo.fetch(("loopy", dtype), jax.device_put, (indexes, entries))
        run = partial(_run_compiled, *placed)
    else:
        run = partial(_run_numpy, indexes, entries)
    result = Beliefs(
        np.empty(rows.length, dtype),
        np.empty((len(own), rows.length), dtype),
        np.empty(rows.length, bool),
        np.empty(rows.length, np.int32),
    )

    def work(first: int) -> int:
        count = min(lanes, rows.length - first)
        chosen = first + np.arange(lanes if compiled else count) % count
        with np.errstate(all="ignore"), own_settings() if compiled else nullcontext():
            start = _enter(np, indexes, graph, own, rows.take(chosen)).astype(dtype, copy=False)
            part = run(start, schedule)
            for whole, piece in zip(result, part, strict=True):
                whole[..., first : first + count] = np.asarray(piece)[..., :count]
        return count

    with progress_bar(rows.length, options.progress, 2e-7 * terms * rows.length) as advance:
        for count in in_threads(work, range(0, rows.length, lanes), threads):
            advance(count)
    result.log_mass[:] += constant
    return result


def _lanes(terms: int, rows: int, options: Options, compiled: bool) -> tuple[int, int]:
    """How many rows run together, one of a few sizes, and how many such chunks at a time."""
    memory = options.memory_limit or this_machine().memory
    fitting = int(memory // (terms * _BYTES_A_TERM))
    if not fitting:
        raise TooLarge(
            f"Loopy propagation needs {terms * _BYTES_A_TERM:.3g} bytes for one case, and the "
            f"limit is {memory:.3g}. Raise memory_limit."
        )
    roomy = 128 * terms <= _TERMS_AT_ONCE or (compiled and default_platform() != "cpu")
    lanes = 128 if rows >= 128 and roomy else 8 if rows >= 4 else 1
    lanes = lanes if lanes <= fitting else 1
    return lanes, min(this_machine().cores, fitting // lanes)


def _log(values: Array) -> Array:
    """ln, with a finite derivative at 0. NaN stays NaN."""
    xp = namespace(values)
    return xp.where(values == 0, -np.inf, xp.log(xp.where(values == 0, 1, values)))


def log_values(graph: FactorGraph) -> Array:
    """ln of a graph's values. Concrete ones are taken before any cast to the caller's precision."""
    traced = [packed.vector if packed.log else _log(packed.vector) for packed in graph.traced]
    return join([*traced, _log(graph.values[graph.structure.traced :])])


def _logs(xp: Any, indexes: Indexes, graph: FactorGraph) -> tuple[Array, Array, Array]:
    """ln of the entries, of each state's weight before any message, and of the constant factor."""
    logs, own = xp.asarray(log_values(graph)), np.zeros(len(indexes.variables.owners))
    for variable, state in graph.fixed.items():
        first = indexes.variables.starts[variable]
        own[first : first + graph.sizes[variable]] = -np.inf
        own[first + state] = 0
    singles = logs[indexes.single_places]
    if xp is np:
        np.add.at(own, indexes.single_states, singles)
    else:
        own = jnp.asarray(own, logs.dtype).at[indexes.single_states].add(singles)
    return logs[indexes.entry_places], own, logs[indexes.constant_places].sum() + graph.log_scale


def _enter(xp: Any, indexes: Indexes, graph: FactorGraph, own: Array, rows: Rows) -> Array:
    """ln of each state's weight under the evidence, (states, rows). NaN for a code out of range."""
    owners, starts = indexes.variables
    column = np.full(len(starts), len(rows.columns))
    column[list(rows.columns)] = np.arange(len(rows.columns))
    codes = xp.concatenate([rows.codes.T.astype(np.int32), np.full((1, rows.length), -1, np.int32)])
    seen, state = codes[column[owners]], np.arange(len(owners)) - starts[owners]
    start = xp.where((seen < 0) | (seen == state[:, None]), own[:, None], -np.inf)
    for block in rows.soft:
        places = np.add.outer(
            starts[np.ravel(block.scopes)], np.arange(block.table.shape[2])
        ).ravel()
        logs = block.entries.T if block.log else _log(block.entries.T)
        if xp is np:
            start[places] += logs
        else:
            start = start.at[places].add(logs)
    if is_traced(codes):
        sizes = np.array(graph.sizes)[owners, None]
        start = xp.where(((seen < -1) | (seen >= sizes)).any(axis=0), np.nan, start)
    return start


def _reduce(xp: Any, values: Array, groups: Groups, largest: bool = False) -> Array:
    if xp is np:
        return (np.maximum if largest else np.add).reduceat(values, groups.starts, axis=0)
    reduce = jax.ops.segment_max if largest else jax.ops.segment_sum
    return reduce(values, groups.owners, len(groups.starts), True, mode="promise_in_bounds")


def _take(xp: Any, values: Array, places: Array) -> Array:
    if xp is np:
        return values.take(places, 0)
    return jnp.asarray(values).at[places].get(mode="promise_in_bounds")


def _log_sum(xp: Any, logs: Array, groups: Groups) -> Array:
    top = _reduce(xp, logs if xp is np else jax.lax.stop_gradient(logs), groups, largest=True)
    top = xp.where(top == -np.inf, 0, top)
    return top + _log(_reduce(xp, xp.exp(logs - _take(xp, top, groups.owners)), groups))


def _minus(xp: Any, left: Array, right: Array) -> Array:
    """ln of a quotient in which 0 / 0 is 0."""
    return left - xp.where(right == -np.inf, 0, right)


def _normalise(xp: Any, logs: Array, groups: Groups) -> tuple[Array, Array]:
    totals = _log_sum(xp, logs, groups)
    return _minus(xp, logs, _take(xp, totals, groups.owners)), totals


def _believe(xp: Any, indexes: Indexes, start: Array, messages: Array) -> tuple[Array, Array]:
    """ln of the variables' beliefs, and of what each summed to."""
    padded = xp.concatenate([messages, xp.zeros_like(start[:1])])
    incoming = _reduce(xp, _take(xp, padded, indexes.incoming), indexes.receivers)
    return _normalise(xp, start + incoming, indexes.variables)


class State(NamedTuple):
    messages: Array
    """ln of the messages from factors to variables, (slots, rows)."""
    log_mass: Array
    converged: Array
    iterations: Array

    @staticmethod
    def first(xp: Any, indexes: Indexes, start: Array) -> "State":
        rows = start.shape[1]
        messages = xp.zeros((len(indexes.slot_states), rows), start.dtype)
        log_mass = xp.zeros(rows, start.dtype)
        return State(messages, log_mass, xp.zeros(rows, bool), xp.zeros(rows, np.int32))

    def active(self, schedule: Schedule) -> Array:
        return ~self.converged & (self.iterations < schedule.max_iterations)


def _step(
    xp: Any, indexes: Indexes, entries: Array, start: Array, schedule: Schedule, state: State
) -> State:
    beliefs, variable_totals = _believe(xp, indexes, start, state.messages)
    log_mass, iterations = variable_totals.sum(axis=0), state.iterations + 1
    if not indexes.entry_slots:
        return State(state.messages, log_mass, xp.ones_like(state.converged), iterations)
    variable_beliefs = _take(xp, beliefs, indexes.slot_states)
    sent = _minus(xp, variable_beliefs, state.messages)
    products = [sum(_take(xp, sent, axis) for axis in block) for block in indexes.entry_slots]
    products = xp.concatenate([*products, xp.full_like(start[:1], -np.inf)])
    products += xp.concatenate([entries, xp.zeros(1, entries.dtype)])[:, None]
    summed = _log_sum(xp, _take(xp, products, indexes.terms), indexes.slots)
    factor_beliefs, edge_totals = _normalise(xp, summed, indexes.edges)
    log_mass += (edge_totals * indexes.shares.astype(start.dtype)[:, None]).sum(axis=0)

    eps, shift = float(np.finfo(start.dtype).eps), _minus(xp, factor_beliefs, variable_beliefs)
    # Around a loop of certainties a message can double at every turn. Stopping it far below the
    # least positive float keeps it from overflowing to a zero that no table holds.
    moved = xp.maximum(state.messages + (1 - schedule.damping) * shift, -(eps**-0.5))
    messages = xp.where(factor_beliefs == -np.inf, -np.inf, moved)
    # Without loops even the least probable states must settle: later messages may revive them.
    settled = (variable_beliefs == -np.inf) | (xp.abs(shift) <= 64 * eps)
    close = xp.abs(xp.exp(factor_beliefs) - xp.exp(variable_beliefs)) <= schedule.tolerance
    close &= (factor_beliefs > -np.inf) | (variable_beliefs == -np.inf)
    converged = xp.where(schedule.enough > 0, settled, close).all(axis=0)
    converged |= (iterations == schedule.enough) | ~(log_mass > -np.inf)
    new, active = State(messages, log_mass, converged, iterations), state.active(schedule)
    return State(*(xp.where(active, a, b) for a, b in zip(new, state, strict=True)))


def _finish(xp: Any, indexes: Indexes, start: Array, state: State) -> Beliefs:
    beliefs, totals = _believe(xp, indexes, start, state.messages)
    log_mass = xp.where((totals == -np.inf).any(axis=0), -np.inf, state.log_mass)
    return Beliefs(log_mass, xp.exp(beliefs), state.converged, state.iterations)


def _run_numpy(indexes: Indexes, entries: Array, start: Array, schedule: Schedule) -> Beliefs:
    state = State.first(np, indexes, start)
    while state.active(schedule).any():
        state = _step(np, indexes, entries, start, schedule, state)
    return _finish(np, indexes, start, state)


@jax.jit
def _run_compiled(indexes: Indexes, entries: Array, start: Array, schedule: Schedule) -> Beliefs:
    state = jax.lax.while_loop(
        lambda state: state.active(schedule).any(),
        lambda state: _step(jnp, indexes, entries, start, schedule, state),
        State.first(jnp, indexes, start),
    )
    return _finish(jnp, indexes, start, state)


def _run_traced(indexes: Indexes, entries: Array, start: Array, schedule: Schedule) -> Beliefs:
    """A loop of fixed length, which unlike a while loop can be differentiated in reverse."""
    outer = math.isqrt(schedule.max_iterations - 1) + 1

    def repeat(step: Any) -> Any:
        # Two loops, one inside the other, keep only the square root of the steps in memory.
        @jax.checkpoint
        def body(_: Any, state: State) -> State:
            return jax.lax.cond(state.active(schedule).any(), step, lambda same: same, state)

        return lambda state: jax.lax.fori_loop(0, outer, body, state)

    run = repeat(repeat(lambda state: _step(jnp, indexes, entries, start, schedule, state)))
    return _finish(jnp, indexes, start, run(State.first(jnp, indexes, start)))
