"""All the numbers of a network as one vector, its *entries*, to work on in a few array steps."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.model.network import Network
from jaxshield.packing import join
from jaxshield.segments import starts_of
from jaxshield.tracing import (
    Array,
    Packed,
    Part,
    SameArray,
    Table,
    constant,
    is_subnormal,
    is_traced,
    namespace,
)


class Distributions:
    """A vector cut into segments of the given lengths, each a row of some table."""

    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths, self.starts = lengths, starts_of(lengths)

    @staticmethod
    def of(shapes: Sequence[tuple[int, ...]]) -> "Distributions":
        """The rows of tables of these shapes, laid end to end."""
        widths, rows = [shape[-1] for shape in shapes], [math.prod(shape[:-1]) for shape in shapes]
        return Distributions(np.repeat(np.array(widths, int), rows))

    @cached_property
    def row_of(self) -> np.ndarray:
        """For each entry, the number of its row."""
        return np.arange(len(self.lengths), dtype=np.int32).repeat(self.lengths)

    def sums(self, values: SameArray) -> SameArray:
        """For each entry, the sum of its row. A NumPy array may have leading axes."""
        return cast(SameArray, self._spread(np.add, jax.ops.segment_sum, values))

    def log_softmax(self, logits: Array) -> Array:
        """ln of the softmax of each row."""
        shifted = logits - self._spread(np.maximum, jax.ops.segment_max, constant(logits))
        xp = namespace(logits)
        return shifted - xp.log(self.sums(xp.exp(shifted)))

    def _spread(self, ufunc: np.ufunc, segmented: Any, values: Array) -> Array:
        """Reduce each row, by `ufunc` or under tracing by `segmented`, and repeat that along it."""
        if is_traced(values):
            rows = segmented(values, self.row_of, len(self.lengths), indices_are_sorted=True)
            return rows.at[self.row_of].get(mode="promise_in_bounds", indices_are_sorted=True)
        return ufunc.reduceat(values, self.starts, axis=-1).repeat(self.lengths, axis=-1)


class Block(NamedTuple):
    """Where one array of a network lies in its entries: a table, link, leak or table of weights."""

    node: int | None
    """None for the weights of a constraint."""
    span: slice
    """Its place in the vector."""
    shape: tuple[int, ...]


def blocks_of(net: Network) -> list[Block]:
    """A `Block` for each leaf of the network as a pytree, in order."""
    owners = [*enumerate(net.packed_tables), (None, net.constraints)]
    shapes = [(node, leaf.shape) for node, tree in owners for leaf in jax.tree.leaves(tree)]
    stops = accumulate(math.prod(shape) for _, shape in shapes)
    return [
        Block(node, slice(stop - math.prod(shape), stop), shape)
        for (node, shape), stop in zip(shapes, stops, strict=True)
    ]


def entries_of(net: Network) -> Array:
    """The network's entries: all its arrays end to end, as `blocks_of` lays them out."""
    return join(jax.tree.leaves(net))


def with_parts(net: Network) -> Network:
    """The network with its traced tables normalised, as `Part`s of one vector, for lowering.

    A negative entry becomes NaN, since traced values cannot raise an error.
    """
    leaves, treedef = jax.tree.flatten(net.packed_tables)
    unpacked = {id(x): x for x in leaves if is_traced(x) and not isinstance(x, Part)}
    if unpacked:
        vector = join(list(unpacked.values()))
        sums = Distributions.of([table.shape for table in unpacked.values()]).sums(vector)
        scaled = vector / sums * jnp.where(vector < 0, np.nan, 1)
        # Dividing would turn a subnormal entry into 0. In a row that sums to 1 it needs none.
        packed = Packed(jnp.where(is_subnormal(vector) & (abs(sums - 1) < 1e-3), vector, scaled))
        starts = accumulate([table.size for table in unpacked.values()], initial=0)
        parts: dict[int, Table] = {
            key: Part(packed, start, table.shape)
            for (key, table), start in zip(unpacked.items(), starts, strict=False)
        }
        leaves = [parts.get(id(leaf), leaf) for leaf in leaves]
    # Unlike a network `of_parts`, this one shows its `Part`s in `tables`.
    fields = {"structure": net.structure, "constraints": net.constraints, "_checked": True}
    return Network._unchecked(tables=treedef.unflatten(leaves), **fields)
