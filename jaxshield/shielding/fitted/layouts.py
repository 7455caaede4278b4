"""The shapes of cloned anti-networks: their g from parameters, and how to widen them."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.segments import split, starts_of
from jaxshield.tracing import Array

_MOST_ELIMINATED = 12
"""Equations in a step, up to which elimination in all lanes at once beats a library's Cholesky."""


class CloneLayout(NamedTuple):
    """The shape of a cloned anti-network. Shield nodes are numbered by their axes in f."""

    shape: tuple[int, ...]
    """The states of each shield node."""
    scopes: tuple[tuple[int, ...], ...]
    """The parents of each clone."""
    sizes: tuple[int, ...]
    """The states of each clone."""

    @property
    def heights(self) -> list[int]:
        """The rows of each clone's table."""
        return [math.prod(self.shape[axis] for axis in scope) for scope in self.scopes]

    def resized(self, sizes: list[int]) -> "CloneLayout":
        """With other sizes. A clone has no use for more states than its table has rows."""
        return self._replace(sizes=tuple(map(min, sizes, self.heights)))


class Clones(NamedTuple):
    """An anti-network for each of some problems, and how far f g is from constant."""

    layout: CloneLayout
    tables: np.ndarray
    """(problems, rows of all clones, states of the largest)."""
    children: np.ndarray
    """The probability of the child's finding, (problems, joint states of the clones)."""
    errors: np.ndarray
    """max(f g) / min(f g) - 1, (problems,)."""
    log_scales: np.ndarray
    """ln of the factor that brings f g closest to 1."""

    def tables_of(self, problem: int) -> list[np.ndarray]:
        """(rows, states) for each clone."""
        pairs = zip(
            split(self.tables[problem], self.layout.heights), self.layout.sizes, strict=True
        )
        return [table[:, :size] for table, size in pairs]


class Wiring(NamedTuple):
    """A layout as index arrays, for computing g. The rows of all the clones' tables are stacked."""

    rows: np.ndarray
    """(shield states, clones): the row that each clone reads."""
    present: np.ndarray
    """(rows, states of the largest clone): False for the states that a row's clone lacks."""
    members: np.ndarray
    """(clones, states, joint states of the clones): 1 where the joint state has the clone in that
    state."""

    @property
    def parameters(self) -> int:
        """The number of free logits."""
        return self.present[:, 1:].size + self.members.shape[-1]

    @property
    def small(self) -> bool:
        """Whether elimination is the faster way to solve a step."""
        return min(len(self.rows), self.parameters) <= _MOST_ELIMINATED

    def tables(self, logits: Array) -> tuple[Array, Array]:
        """The clones' tables, (rows, states), and their child's, (joint states,), from logits."""
        rows, states = self.present.shape
        free, child = jnp.split(logits, [rows * (states - 1)])
        if states == 2:
            on = jax.nn.sigmoid(free) * self.present[:, 1]
            return jnp.column_stack([1 - on, on]), jax.nn.sigmoid(child)
        padded = jnp.pad(free.reshape(rows, -1), [(0, 0), (1, 0)])
        return jax.nn.softmax(padded, where=self.present), jax.nn.sigmoid(child)

    def g(self, read: Array, child: Array) -> Array:
        """The sum over e of child(e) * prod_i clone_i(e_i). `read` is (..., clones, states)."""
        chances = [
            read[..., clone, :] @ membership for clone, membership in enumerate(self.members)
        ]
        return math.prod(chances, start=child).sum(axis=-1)

    def log_g(self, logits: Array, rows: Array) -> Array:
        """ln g for the shield state that reads `rows`."""
        clones, child = self.tables(logits)
        # The rows are picked by a product: the derivative of indexing is a scatter, which is slow.
        read = (rows[:, None] == jnp.arange(len(clones))).astype(float) @ clones
        return jnp.log(self.g(read, child))


@lru_cache(maxsize=16)
def wire(layout: CloneLayout) -> Wiring:
    """The index arrays of a layout."""
    shape, scopes, sizes = layout
    states, heights = np.indices(shape).reshape(len(shape), -1), layout.heights
    rows = [np.ravel_multi_index(states[list(s)], [shape[axis] for axis in s]) for s in scopes]
    owners = np.repeat(np.arange(len(sizes)), heights)
    joint, each_state = np.indices(sizes).reshape(len(sizes), 1, -1), np.arange(max(sizes))
    return Wiring(
        np.stack(rows, axis=1) + starts_of(heights),
        each_state < np.array(sizes)[owners, None],
        (joint == each_state[:, None]).astype(float),
    )


@lru_cache(maxsize=256)
def copying(layout: CloneLayout) -> CloneLayout:
    """A layout whose clones copy each shield node once between them, and so can be exact.

    Shield nodes are shared out greedily, to keep the clones within the sizes of `layout` if
    possible.
    """
    shape, scopes, sizes = layout
    readers = [[i for i, scope in enumerate(scopes) if axis in scope] for axis in range(len(shape))]
    copied: list[list[int]] = [[] for _ in scopes]
    loads, left = [1] * len(scopes), set(range(len(shape)))

    def with_room(axis: int) -> list[int]:
        return [i for i in readers[axis] if loads[i] * shape[axis] <= sizes[i]]

    while left:
        axis = min(left, key=lambda axis: (len(with_room(axis)), -shape[axis], axis))
        clone = min(with_room(axis) or readers[axis], key=lambda i: loads[i] / sizes[i])
        left.remove(axis)
        copied[clone].append(axis)
        loads[clone] *= shape[axis]
    return CloneLayout(shape, tuple(map(tuple, copied)), tuple(loads))


def least_sizes(layout: CloneLayout, log_f: np.ndarray, tolerance: float) -> np.ndarray:
    """The clones' sizes, raised where no tables can meet the tolerance: (problems, clones).

    Fix the parents that a clone shares, and write g as a matrix with a row for each state of the
    parents that it has to itself. The rank of that matrix is at most the clone's size.

    Args:
        log_f: (problems, shield states). Where f has zeros, nothing is known.
    """
    least = np.tile(layout.sizes, (len(log_f), 1))
    for clone, scope in enumerate(layout.scopes):
        others = {axis for i, s in enumerate(layout.scopes) if i != clone for axis in s}
        shared, private = [a for a in scope if a in others], [a for a in scope if a not in others]
        parts = shared, private, others.difference(scope)
        lengths = [math.prod(layout.shape[axis] for axis in axes) for axes in parts]
        if min(lengths[1:]) <= layout.sizes[clone]:
            continue
        logs = log_f[positive := (log_f > -np.inf).all(axis=1)]
        target = np.exp(logs.min(axis=1, keepdims=True) - logs).reshape(-1, *layout.shape)
        matrices = target.transpose(0, *[1 + axis for axes in parts for axis in axes])
        values = np.linalg.svd(matrices.reshape(-1, *lengths), compute_uv=False)
        noise = (tolerance + 1e-14) * np.linalg.norm(values, axis=-1, keepdims=True)
        ranks = (values > noise).sum(axis=-1)
        least[positive, clone] = ranks.max(axis=1, initial=layout.sizes[clone])
    return least


def widenings(layout: CloneLayout) -> Iterator[CloneLayout]:
    """`layout`, and ever wider ones while their child is smaller than that of copying clones."""
    while math.prod(layout.sizes) < math.prod(layout.shape):
        yield layout
        layout = layout.resized([math.ceil(1.5 * size) for size in layout.sizes])
