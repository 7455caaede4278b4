"""A core on a CPU: one row after another, over just the states that each row leaves possible.

Evidence and the tables' zeros rule out many states, and a heavy tensor shrinks by the product of
what its variables lose: often a hundredfold. Rows differ in which states those are, so they cannot
share vectors. Like a circuit, the core is data here, which one program of scalar loops runs.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.kernels.arithmetic import Plain, pick
from jaxshield.engine.kernels.core import CoreContext, CoreResult
from jaxshield.engine.kernels.loops import as_one_function, filled
from jaxshield.engine.kernels.possible import possible_by_row, supports_of
from jaxshield.engine.kernels.products import INNER, contraction_tables, run_rows
from jaxshield.engine.plan.core import Core

TERMS_AN_ENTRY = 6
"""The tables of offsets are sized for contractions of this many terms for each workspace entry."""
_WORKSPACES = (6, 2**16), (5, 2**19)
"""Code is compiled for several sizes of workspace. For blocks of up to two rows, and for larger
ones: the ratio between one size and the next, and the fewest entries.
"""


class RowWise:
    """A core that is run row by row, called as a `DenseCore` is.

    The gradient is right wherever the boundary is not 0. Elsewhere it may be given as 0.
    """

    def __init__(self, core: Core, gradient: bool) -> None:
        self.core, self.adjoints = core, core.starts[-1] * gradient
        self.sizes = np.array([*core.shape(tuple(core.variables)), 1])
        place_of, ends = core.variables.__getitem__, self.sizes.cumsum()
        scopes = [[*map(place_of, scope)] for scope in core.scopes]
        products = contraction_tables(core, self.sizes, gradient)
        self.code = supports_of(scopes[: len(core.boundary)], self.sizes), products
        placed = products.tensors[products.tensors[:, 7] == 1, 0] % (len(scopes) + 1)
        # Padded lists: each variable's states, and the variables of packed tensors and of steps.
        self.states = _padded([*map(list, map(range, ends - self.sizes, ends))], ends[-1])
        self.packed = _padded([scopes[tensor] for tensor in placed], len(core.variables))
        self.steps = _padded([[*map(place_of, x)] for x in core.step_scopes], len(core.variables))

    def __call__(self, code: Any, context: CoreContext, boundary: Any) -> CoreResult:
        (supports, products), (arithmetic, _, live, _) = code, context
        core, lanes = self.core, len(live)
        words = possible_by_row(supports, jax.tree.leaves(boundary)[0], live, int(self.sizes.sum()))
        words = jnp.append(words, np.zeros(1, np.uint64))
        bits = pick(words, self.states)[..., None] >> lax.iota(np.uint64, lanes) & np.uint64(1)
        counts = lax.optimization_barrier(bits.sum(axis=1).astype(np.uint32))
        packed, terms = (pick(counts, x).prod(axis=1, dtype=int) for x in (self.packed, self.steps))
        needs = jnp.maximum(packed.sum(axis=0), terms.max(axis=0) // TERMS_AN_ENTRY)
        entries, inner = core.starts[-1], INNER * int(self.sizes.max())

        def run(size: int) -> CoreResult:
            free = (entries + self.adjoints + 1) * lanes
            given = jax.tree.map(jnp.ravel, boundary), filled(arithmetic, [lanes], 1.0)
            workspace = filled(arithmetic, [free + size])
            for part, start in zip(given, (0, free - lanes), strict=True):
                store = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
                workspace = jax.tree.map(store, lax.optimization_barrier(workspace), part)
            offsets = jnp.zeros((inner + 2 + (size + 1) * TERMS_AN_ENTRY // INNER, 3), np.uint32)
            starts, strides = (x * np.uint32(lanes) for x in products[2:])
            memory = workspace, offsets, starts, strides, filled(arithmetic, [lanes])
            rows = partial(run_rows, arithmetic, inner, free, len(core.scopes) - 1)
            workspace, *_, mass = as_one_function(rows, memory, live, words, counts, *products[:2])
            adjoints = slice(entries * lanes, free - lanes)
            return CoreResult(
                mass, jax.tree.map(lambda x: x[adjoints].reshape(-1, lanes), workspace)
            )

        # XLA clears whatever it allocates, so a block pays for a large workspace only if one of its
        # rows needs that much.
        packed, terms = (self.sizes[x].prod(axis=1) for x in (self.packed, self.steps))
        sizes = [int(max(packed.sum(), terms.max() // TERMS_AN_ENTRY))]
        ratio, least = _WORKSPACES[lanes > 2]
        while sizes[-1] >= ratio * least and isinstance(arithmetic, Plain):
            sizes.append(sizes[-1] // ratio)
        fitting = (jnp.where(live, needs, 0).max() <= np.array(sizes[1:], int)).sum()
        return lax.switch(fitting, [partial(run, size) for size in sizes])


def _padded(lists: list[list[int]], padding: Any) -> np.ndarray:
    """Lists of different lengths as the rows of a matrix."""
    array = np.full((len(lists), max(1, *map(len, lists))), padding, np.int32)
    for line, items in zip(array, lists, strict=True):
        line[: len(items)] = items
    return array
