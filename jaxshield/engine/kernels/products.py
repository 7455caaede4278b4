"""A core's contractions as tables, and the scalar loops that run them for one row after another.

All numbers lie in one array, the *workspace*. A tensor of the boundary, or its adjoint, lies there
*whole*: with all its states, and the rows last. Any other is *packed*: it has only the states that
are possible in the current row, and gets its start and its strides as it is made.

A contraction takes three moves: `_tabulate` lists the offsets of its terms, `_allocate` makes room
for its result, and `_add_terms` runs it. The loops are cut into functions of a few operations each,
because XLA emits a loop as one piece of code only if its body is that short.
"""

from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.kernels.arithmetic import Plain, Wide, pick
from jaxshield.engine.kernels.loops import as_one_function, filled, get, loop, put, sum_of_products
from jaxshield.engine.plan.core import Core
from jaxshield.segments import starts_of
from jaxshield.tracing import Array

INNER = 48
"""The innermost loop takes on further variables until it has this many terms."""


class ContractionTables(NamedTuple):
    """The contractions of both passes, each of the form `out += a * b`.

    After the core's own tensors comes the scalar 1, and then the adjoints in the same order.

    Attributes:
        tensors: (products + 1, 8): out, a and b; whether each is whole; the first place in `axes`;
            and whether out needs a new place in the workspace.
        axes: (axes, 7): a variable; its first state and its size; its places in `strides` for out,
            a and b; and the place where its stride is stored, which is spare unless out is packed.
        starts, strides: those of the whole tensors, in lines. The last two strides are 0 and spare.
    """

    tensors: np.ndarray
    axes: np.ndarray
    starts: np.ndarray
    strides: np.ndarray


def contraction_tables(core: Core, sizes: np.ndarray, gradient: bool) -> ContractionTables:
    """The tables of a core's forward pass, and of its backward pass if there is a `gradient`.

    The workspace begins with the boundary, any adjoints of it, and a 1.

    Args:
        sizes: those of the core's variables, in its order.
    """
    scopes = [[core.variables[v] for v in reversed(scope)] for scope in [*core.scopes, ()]]
    count, inputs, entries = len(scopes), len(core.boundary), core.starts[-1]
    steps = [(result, left, right % count, True) for left, right, result, _, _ in core.steps]
    one, volumes = count - 1, [*core.volumes, 0]
    adjoints = {one - 1: one}
    for result, *operands, _ in steps[::-1] if gradient else ():
        small, large = sorted(operands, key=lambda tensor: (tensor >= inputs, volumes[tensor]))
        small, large = (large, small) if large == one else (small, large)
        # The large operand is read for the last time here, and its adjoint then takes its place.
        adjoints |= {small: small + count, large: large + count * (large < inputs)}
        steps += [(small + count, adjoints[result], large, small >= inputs)] * (small != one)
        steps += [(adjoints[large], adjoints[result], small, False)]
    places, firsts = [0, *accumulate(map(len, scopes))], starts_of(sizes)
    strides = [int(sizes[scope[:k]].prod()) for scope in scopes for k in range(len(scope))]
    tensors, axes, absent = [], [], len(strides)
    for *operands, new in steps:
        primal = [tensor % count for tensor in operands]
        whole = [tensor < inputs or tensor == one for tensor in primal]
        tensors.append((*operands, *whole, len(axes), new))
        out, a, b = (scopes[tensor] for tensor in primal)
        # The output's variables change fastest, so that no term waits for the one before.
        for v in dict.fromkeys(out + sorted(a + b, reverse=True)):
            at = [places[t] + scopes[t].index(v) if v in scopes[t] else absent for t in primal]
            stored = at[0] if v in out and not whole[0] else absent + 1
            axes.append((v, firsts[v], sizes[v], *at, stored))
    tensors.append((0, 0, 0, 0, 0, 0, len(axes), 0))
    starts = np.zeros((2, count), int)
    starts[:, :inputs] = np.add.outer([0, entries], core.starts[:-1])
    starts[0, one] = entries * (1 + gradient)
    arrays = tensors, [*axes, (0,) * 7], starts.ravel(), [*strides, 0, 0]
    return ContractionTables(*(np.array(array, np.uint32) for array in arrays))


def run_rows(
    arithmetic: Plain | Wide,
    inner: int,
    free: int,
    root: int,
    memory: Any,
    chosen: Array,
    words: Array,
    counts: Array,
    tensors: Array,
    axes: Array,
) -> Any:
    """Run all contractions for each `chosen` row, and return the new `memory`.

    Args:
        inner: the most lines of the innermost table of offsets.
        free: where the packed tensors begin in the workspace.
        root: the tensor that holds the mass.
        memory: the workspace, offsets, starts, strides and masses.
        words, counts: the possible states, and their number for each variable and row.
        tensors, axes: those of `ContractionTables`.
    """

    def row(lane: Any, state: Any) -> Any:
        def product(number: Any, state: Any) -> Any:
            workspace, offsets, starts, strides, free = state
            header = lax.dynamic_slice_in_dim(tensors, number, 2, allow_negative_indices=False)
            tabulate = partial(_tabulate, inner)
            offsets, strides, lengths = as_one_function(
                tabulate, header, axes, words, counts, lane, offsets, strides
            )
            workspace, starts, free = as_one_function(
                partial(_allocate, arithmetic), header, lengths, workspace, starts, free
            )
            bases = pick(starts, header[0, :3]) + header[0, 3:6] * lane + offsets[0]
            workspace = as_one_function(
                partial(_add_terms, inner), workspace, offsets, bases, lengths
            )
            return workspace, offsets, starts, strides, free

        *memory, masses = state
        stop = jnp.where(get(chosen, lane), len(tensors) - 1, 0)
        *memory, _ = loop(0, stop, product, (*memory, np.uint32(free)))
        found = get(memory[0], memory[2][root]), get(masses, lane)
        mass = jax.tree.map(partial(jnp.where, get(chosen, lane)), *found)
        return *memory, put(masses, lane, mass)

    return loop(0, len(chosen), row, memory)


def _tabulate(
    inner: int,
    header: Any,
    axes: Any,
    words: Any,
    counts: Any,
    lane: Any,
    offsets: Any,
    strides: Any,
) -> Any:
    """Fill three tables of offsets into out, a and b. A term's offsets are a line of each, summed.

    The first table has one line, for the variables with one possible state. The second, for the
    inner loop, begins at line 1. The third, for the outer loop, begins `inner` lines later. Returns
    the offsets, the strides, and `lengths`: those of the three tables, and the entries of a packed
    out.

    Args:
        header: this contraction's line of `ContractionTables.tensors`, and the next line.
    """

    def add_axis(number: Any, state: Any) -> Any:
        (offsets, strides, lengths), axis = state, get(axes, number)
        count = lax.dynamic_slice(counts, (axis[0], lane), (1, 1))[0, 0]
        strides = put(strides, axis[6], lengths[3])
        spare = axis[6] == len(strides) - 1
        place, lengths = as_one_function(partial(_choose_table, inner), lengths, count, spare)
        offsets = as_one_function(
            _extend, offsets, place, count, strides, header, axis, words, lane
        )
        return offsets, strides, lengths

    for start in 0, 1, 1 + inner:
        offsets = put(offsets, np.uint32(start), np.zeros(3, np.uint32))
    return loop(header[0, 6], header[1, 6], add_axis, (offsets, strides, np.ones(4, np.uint32)))


def _choose_table(inner: int, lengths: Any, count: Any, spare: Any) -> Any:
    """The start and length of the table for a variable of `count` states, and new `lengths`."""
    single, near, places = count <= 1, lengths[1] < INNER, np.arange(4)
    start = jnp.where(single, 0, jnp.where(near, 1, 1 + inner)).astype(np.uint32)
    table = jnp.minimum(start, 2)
    grows = (places == table) | ((places == 3) & ~spare)
    return (start, get(lengths, table)), jnp.where(grows, lengths * count, lengths)


def _extend(
    offsets: Any,
    place: Any,
    count: Any,
    strides: Any,
    header: Any,
    axis: Any,
    words: Any,
    lane: Any,
) -> Any:
    """Repeat a table's lines for each possible state of a variable."""
    (start, length), steps = place, pick(strides, axis[3:6])

    def add_state(turn: Any, carried: Any) -> Any:
        # The last state goes first, as the first one overwrites the lines that all are made from.
        (offsets, rank), state = carried, axis[2] - 1 - turn
        possible = (get(words, axis[1] + state) >> lane.astype(np.uint64) & 1).astype(np.uint32)
        rank -= possible
        shift = jnp.where(header[0, 3:6], state, rank) * steps

        def copy(line: Any, offsets: Any) -> Any:
            return put(offsets, line + rank * length, get(offsets, line) + shift)

        return loop(start, start + length * possible, copy, offsets), rank

    return loop(0, axis[2], add_state, (offsets, count))[0]


def _allocate(
    arithmetic: Plain | Wide, header: Any, lengths: Any, workspace: Any, starts: Any, free: Any
) -> Any:
    """Give `out` a place in the workspace if it needs a new one, and clear it if it is packed."""
    out, whole, new, zero = header[0, 0], header[0, 3], header[0, 7], filled(arithmetic, [])
    start, length = jnp.where(new, free, get(starts, out)), jnp.where(whole, 0, lengths[3])
    workspace = loop(start, start + length, lambda entry, x: put(x, entry, zero), workspace)
    return workspace, put(starts, out, start), free + new * length


def _add_terms(inner: int, workspace: Any, offsets: Any, bases: Any, lengths: Any) -> Any:
    """`out += a * b` for each pair of a line of the outer table and one of the inner table."""

    def outer(line: Any, workspace: Any) -> Any:
        starts = bases + get(offsets, line)

        def term(line: Any, workspace: Any) -> Any:
            out, a, b = (starts[k] + get(offsets, line)[k] for k in range(3))
            terms = [get(workspace, a), get(workspace, b)], [get(workspace, out)]
            return put(workspace, out, sum_of_products(terms))

        return loop(1, 1 + lengths[1], term, workspace)

    return loop(1 + inner, 1 + inner + lengths[0] * lengths[2], outer, workspace)
