"""Loopy belief propagation (sum-product) over all factors and rows at once, in logarithms.

A step compares each factor's belief about a variable with the variable's own, and moves the
factor's message by the difference. Without damping, that is the usual parallel update. A state that
some factor rules out is -inf from then on, in every message, which leaves the beliefs as they would
be and never subtracts -inf from -inf.

`indexes` defines edges, slots and entries. A *term* is one summand of a message or of a belief, and
is the unit of work here. Functions that take `xp`, `numpy` or `jax.numpy`, run on either.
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
from jaxshield.engine.loopy.core import loop_core
from jaxshield.engine.loopy.indexes import MessageIndexes, Segments, indexes_of
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.chunks import in_threads
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.types import Rows
from jaxshield.errors import TooLarge
from jaxshield.modes import default_platform, numpy_rules, own_settings
from jaxshield.packing import join
from jaxshield.progress import progress_bar
from jaxshield.reductions import log_of
from jaxshield.tracing import Array, is_traced

DAMPING = 0.3
"""The default share of the old message, in logarithms, that a step keeps on a graph with loops."""
MAX_ITERATIONS = 500
_TERMS_AT_ONCE = 2**21
"""The most terms times rows for which a CPU takes chunks of 128 rows."""
_BYTES_A_TERM = 48
"""Working memory for each term of each row."""
_OVERHEAD_TERMS = 3000
"""The fixed cost of a call on NumPy, in terms."""
_SECONDS_A_TERM = 2e-7
"""About what a term of one row takes over all iterations, for the progress bar."""
_TERMS_TO_COMPILE = 1.5e6
"""Terms times rows whose propagation on NumPy takes about as long as compiling."""


class IterationSettings(NamedTuple):
    """How to iterate. In compiled code the fields are traced numbers.

    None leaves a choice to `LoopyPlan.complete`: a graph without loops needs no damping.
    """

    damping: Any = None
    max_iterations: Any = None
    tolerance: Any = 0.0
    exact_after: Any = 0
    """If not 0, the graph has no loops, and so many undamped iterations are exact."""


class Beliefs(NamedTuple):
    """The result of propagation. Each array has the rows last."""

    log_mass: Array
    """The Bethe estimate. -inf only where a row is certainly impossible."""
    values: Array
    """The beliefs of all variables end to end."""
    converged: Array
    iterations: Array


@dataclass
class LoopyPlan:
    """What graphs with one structure share.

    Attributes:
        exact_after: the undamped iterations after which the beliefs are exact, or 0 if there are
            loops.
        spent: the terms that calls have run so far, which count towards the decision to compile.
    """

    indexes: MessageIndexes
    exact_after: int
    spent: float = 0.0

    @staticmethod
    def of(structure: GraphStructure) -> "LoopyPlan":
        looped, rounds = loop_core([set(scope) for scope in structure.scopes])
        return LoopyPlan(indexes_of(structure), 0 if looped else 2 * rounds + 1)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in jax.tree.leaves(self.indexes))

    def complete(self, asked: IterationSettings, dtype: Any) -> IterationSettings:
        """The settings with this graph's defaults, and a tolerance that `dtype` can meet."""
        damping = (0.0 if self.exact_after else DAMPING) if asked.damping is None else asked.damping
        exact_after = 0 if damping else self.exact_after
        most = asked.max_iterations or max(MAX_ITERATIONS, exact_after)
        tolerance = max(asked.tolerance, 64 * float(np.finfo(dtype).eps))
        return IterationSettings(float(damping), int(most), float(tolerance), exact_after)


_PLANS: Cache[LoopyPlan] = Cache(32, room=2**30)


def propagate(
    graph: FactorGraph, rows: Rows, settings: IterationSettings, options: Options
) -> Beliefs:
    """The beliefs for each row, whose soft factors must each be on one variable.

    A row stops when it has converged, so its answer does not depend on the rows beside it.
    """
    plan = graph.memo.fetch("loopy", _PLANS.fetch, graph.structure, LoopyPlan.of, graph.structure)
    indexes = plan.indexes
    if graph.traced or rows.traced:
        with numpy_rules():
            entries, log_priors, constant = _logs(jnp, indexes, graph)
            start = _log_weights(jnp, indexes, graph, log_priors, rows)
            found = _run_traced(indexes, entries, start, plan.complete(settings, start.dtype))
            return found._replace(log_mass=found.log_mass + constant)

    dtype, terms = options.dtype, len(indexes.terms) + len(indexes.incoming)
    settings = plan.complete(settings, dtype)
    entries, log_priors, constant = graph.memo.fetch("loopy logs", _logs, np, indexes, graph)
    entries = entries.astype(dtype, copy=False)
    plan.spent += (terms + _OVERHEAD_TERMS) * min(rows.length, 1) + terms * rows.length
    pays = options.backend == "auto" and plan.spent > _TERMS_TO_COMPILE
    compiled = (pays or options.backend == "jax") and this_machine().compiles
    width, threads = _chunking(terms, rows.length, options, compiled)
    if compiled:
        with own_settings():
            placed = graph.memo.fetch(("loopy", dtype), jax.device_put, (indexes, entries))
        run = partial(_run_compiled, *placed)
    else:
        run = partial(_run_numpy, indexes, entries)
    result = Beliefs(
        np.empty(rows.length, dtype),
        np.empty((len(log_priors), rows.length), dtype),
        np.empty(rows.length, bool),
        np.empty(rows.length, np.int32),
    )

    def work(first: int) -> int:
        count = min(width, rows.length - first)
        # Compiled code takes one shape, so a short last chunk repeats its rows.
        chosen = first + np.arange(width if compiled else count) % count
        with np.errstate(all="ignore"), own_settings() if compiled else nullcontext():
            start = _log_weights(np, indexes, graph, log_priors, rows.take(chosen)).astype(
                dtype, copy=False
            )
            part = run(start, settings)
            for whole, piece in zip(result, part, strict=True):
                whole[..., first : first + count] = np.asarray(piece)[..., :count]
        return count

    with progress_bar(
        rows.length, options.progress, _SECONDS_A_TERM * terms * rows.length
    ) as advance:
        for count in in_threads(work, range(0, rows.length, width), threads):
            advance(count)
    result.log_mass[:] += constant
    return result


def _chunking(terms: int, rows: int, options: Options, compiled: bool) -> tuple[int, int]:
    """How many rows run together, one of a few sizes, and how many such chunks at a time."""
    memory = options.memory_limit or this_machine().memory
    fitting = int(memory // (terms * _BYTES_A_TERM))
    if not fitting:
        raise TooLarge(
            f"Loopy propagation needs {terms * _BYTES_A_TERM:.3g} bytes for one case, and the "
            f"limit is {memory:.3g}. Raise memory_limit=."
        )
    roomy = 128 * terms <= _TERMS_AT_ONCE or (compiled and default_platform() != "cpu")
    width = 128 if rows >= 128 and roomy else 8 if rows >= 4 else 1
    width = width if width <= fitting else 1
    return width, min(this_machine().cores, fitting // width)


def log_values(graph: FactorGraph) -> Array:
    """ln of a graph's values. Concrete ones are taken before any cast to the caller's precision."""
    traced = [packed.vector if packed.log else log_of(packed.vector) for packed in graph.traced]
    return join([*traced, log_of(graph.values[graph.structure.traced :])])


def _logs(xp: Any, indexes: MessageIndexes, graph: FactorGraph) -> tuple[Array, Array, Array]:
    """ln of the entries, of each state's weight before any message, and of the constant factor."""
    logs, log_priors = xp.asarray(log_values(graph)), np.zeros(len(indexes.variables.owners))
    for variable, state in graph.fixed.items():
        first = indexes.variables.starts[variable]
        log_priors[first : first + graph.sizes[variable]] = -np.inf
        log_priors[first + state] = 0
    singles = logs[indexes.single_places]
    if xp is np:
        np.add.at(log_priors, indexes.single_states, singles)
    else:
        log_priors = jnp.asarray(log_priors, logs.dtype).at[indexes.single_states].add(singles)
    return (
        logs[indexes.entry_places],
        log_priors,
        logs[indexes.constant_places].sum() + graph.log_scale,
    )


def _log_weights(
    xp: Any, indexes: MessageIndexes, graph: FactorGraph, log_priors: Array, rows: Rows
) -> Array:
    """ln of each state's weight under the evidence, (states, rows). NaN for a code out of range."""
    owners, starts = indexes.variables
    column = np.full(len(starts), len(rows.columns))
    column[list(rows.columns)] = np.arange(len(rows.columns))
    codes = xp.concatenate([rows.codes.T.astype(np.int32), np.full((1, rows.length), -1, np.int32)])
    seen, state = codes[column[owners]], np.arange(len(owners)) - starts[owners]
    start = xp.where((seen < 0) | (seen == state[:, None]), log_priors[:, None], -np.inf)
    for block in rows.soft:
        places = np.add.outer(
            starts[np.ravel(block.scopes)], np.arange(block.table.shape[2])
        ).ravel()
        logs = block.entries.T if block.log else log_of(block.entries.T)
        if xp is np:
            start[places] += logs
        else:
            start = start.at[places].add(logs)
    if is_traced(codes):
        sizes = np.array(graph.sizes)[owners, None]
        start = xp.where(((seen < -1) | (seen >= sizes)).any(axis=0), np.nan, start)
    return start


def _reduce(xp: Any, values: Array, segments: Segments, largest: bool = False) -> Array:
    """The sum of each segment along the first axis, or its `largest` entry."""
    if xp is np:
        return (np.maximum if largest else np.add).reduceat(values, segments.starts, axis=0)
    reduce = jax.ops.segment_max if largest else jax.ops.segment_sum
    return reduce(values, segments.owners, len(segments.starts), True, mode="promise_in_bounds")


def _take(xp: Any, values: Array, places: Array) -> Array:
    if xp is np:
        return values.take(places, 0)
    return jnp.asarray(values).at[places].get(mode="promise_in_bounds")


def _log_sum(xp: Any, logs: Array, segments: Segments) -> Array:
    """ln of the sum of exp(logs) over each segment."""
    top = _reduce(xp, logs if xp is np else jax.lax.stop_gradient(logs), segments, largest=True)
    top = xp.where(top == -np.inf, 0, top)
    return top + log_of(_reduce(xp, xp.exp(logs - _take(xp, top, segments.owners)), segments))


def _minus(xp: Any, left: Array, right: Array) -> Array:
    """ln of a quotient in which 0 / 0 is 0."""
    return left - xp.where(right == -np.inf, 0, right)


def _normalise(xp: Any, logs: Array, segments: Segments) -> tuple[Array, Array]:
    """Each segment of log weights as ln of a distribution, and ln of its sum."""
    totals = _log_sum(xp, logs, segments)
    return _minus(xp, logs, _take(xp, totals, segments.owners)), totals


def _log_beliefs(
    xp: Any, indexes: MessageIndexes, start: Array, messages: Array
) -> tuple[Array, Array]:
    """ln of the variables' beliefs, and of what each summed to."""
    padded = xp.concatenate([messages, xp.zeros_like(start[:1])])
    incoming = _reduce(xp, _take(xp, padded, indexes.incoming), indexes.receivers)
    return _normalise(xp, start + incoming, indexes.variables)


class _Iterate(NamedTuple):
    """The state of propagation between two steps. All but `messages` are (rows,)."""

    messages: Array
    """ln of the messages from factors to variables, (slots, rows)."""
    log_mass: Array
    converged: Array
    iterations: Array

    @staticmethod
    def first(xp: Any, indexes: MessageIndexes, start: Array) -> "_Iterate":
        rows = start.shape[1]
        messages = xp.zeros((len(indexes.slot_states), rows), start.dtype)
        log_mass = xp.zeros(rows, start.dtype)
        return _Iterate(messages, log_mass, xp.zeros(rows, bool), xp.zeros(rows, np.int32))

    def active(self, settings: IterationSettings) -> Array:
        return ~self.converged & (self.iterations < settings.max_iterations)


def _step(
    xp: Any,
    indexes: MessageIndexes,
    entries: Array,
    start: Array,
    settings: IterationSettings,
    state: _Iterate,
) -> _Iterate:
    """One parallel update of all messages, in the rows that are still active.

    `log_mass` is the Bethe estimate for the messages before the update: the sum of ln Z over the
    variables' and the factors' beliefs, where the factors' are formed from normalised variable
    beliefs.

    Args:
        entries: ln of the factors' nonzero entries.
        start: ln of each state's weight before any message, (states, rows).
    """
    beliefs, variable_totals = _log_beliefs(xp, indexes, start, state.messages)
    log_mass, iterations = variable_totals.sum(axis=0), state.iterations + 1
    if not indexes.entry_slots:
        return _Iterate(state.messages, log_mass, xp.ones_like(state.converged), iterations)
    # The message from a variable to a factor is its belief over that factor's message to it.
    variable_beliefs = _take(xp, beliefs, indexes.slot_states)
    sent = _minus(xp, variable_beliefs, state.messages)
    # A factor's belief in an entry is the entry times those messages. Sum that for each slot.
    products = [sum(_take(xp, sent, axis) for axis in block) for block in indexes.entry_slots]
    products = xp.concatenate([*products, xp.full_like(start[:1], -np.inf)])
    products += xp.concatenate([entries, xp.zeros(1, entries.dtype)])[:, None]
    summed = _log_sum(xp, _take(xp, products, indexes.terms), indexes.slots)
    factor_beliefs, edge_totals = _normalise(xp, summed, indexes.edges)
    log_mass += (edge_totals * indexes.shares.astype(start.dtype)[:, None]).sum(axis=0)

    eps, shift = float(np.finfo(start.dtype).eps), _minus(xp, factor_beliefs, variable_beliefs)
    # Around a loop of certainties a message can double at every turn. Stopping it far below the
    # least positive float keeps it from overflowing to a zero that no table holds.
    moved = xp.maximum(state.messages + (1 - settings.damping) * shift, -(eps**-0.5))
    messages = xp.where(factor_beliefs == -np.inf, -np.inf, moved)
    # Without loops even the least probable states must settle: later messages may revive them.
    settled = (variable_beliefs == -np.inf) | (xp.abs(shift) <= 64 * eps)
    close = xp.abs(xp.exp(factor_beliefs) - xp.exp(variable_beliefs)) <= settings.tolerance
    close &= (factor_beliefs > -np.inf) | (variable_beliefs == -np.inf)
    converged = xp.where(settings.exact_after > 0, settled, close).all(axis=0)
    converged |= (iterations == settings.exact_after) | ~(log_mass > -np.inf)
    new, active = _Iterate(messages, log_mass, converged, iterations), state.active(settings)
    return _Iterate(*(xp.where(active, a, b) for a, b in zip(new, state, strict=True)))


def _finish(xp: Any, indexes: MessageIndexes, start: Array, state: _Iterate) -> Beliefs:
    beliefs, totals = _log_beliefs(xp, indexes, start, state.messages)
    log_mass = xp.where((totals == -np.inf).any(axis=0), -np.inf, state.log_mass)
    return Beliefs(log_mass, xp.exp(beliefs), state.converged, state.iterations)


def _run_numpy(
    indexes: MessageIndexes, entries: Array, start: Array, settings: IterationSettings
) -> Beliefs:
    state = _Iterate.first(np, indexes, start)
    while state.active(settings).any():
        state = _step(np, indexes, entries, start, settings, state)
    return _finish(np, indexes, start, state)


@jax.jit
def _run_compiled(
    indexes: MessageIndexes, entries: Array, start: Array, settings: IterationSettings
) -> Beliefs:
    state = jax.lax.while_loop(
        lambda state: state.active(settings).any(),
        lambda state: _step(jnp, indexes, entries, start, settings, state),
        _Iterate.first(jnp, indexes, start),
    )
    return _finish(jnp, indexes, start, state)


def _run_traced(
    indexes: MessageIndexes, entries: Array, start: Array, settings: IterationSettings
) -> Beliefs:
    """A loop of fixed length, which unlike a while loop can be differentiated in reverse."""
    outer = math.isqrt(settings.max_iterations - 1) + 1

    def repeat(step: Any) -> Any:
        # Two loops, one inside the other, keep only the square root of the steps in memory.
        @jax.checkpoint
        def body(_: Any, state: _Iterate) -> _Iterate:
            return jax.lax.cond(state.active(settings).any(), step, lambda same: same, state)

        return lambda state: jax.lax.fori_loop(0, outer, body, state)

    run = repeat(repeat(lambda state: _step(jnp, indexes, entries, start, settings, state)))
    return _finish(jnp, indexes, start, run(_Iterate.first(jnp, indexes, start)))
