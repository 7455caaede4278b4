"""A factor graph as the index arrays that loopy propagation runs on.

An *edge* joins a factor to one of its variables, and has a *slot* for each state of that variable.
An *entry* is a nonzero value of a table. Nothing here depends on the tables' shapes but through
their number of axes, so the compiled program is short however varied the factors are.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import GraphStructure
from jaxshield.engine.types import Scope
from jaxshield.segments import Lengths, starts_of


class Segments(NamedTuple):
    """Consecutive runs along the first axis of an array. None is empty.

    Attributes:
        owners: the run that each place belongs to, for JAX's segment sums.
        starts: where each run starts, for NumPy's `reduceat`.
    """

    owners: np.ndarray
    starts: np.ndarray

    @staticmethod
    def of(lengths: Lengths) -> "Segments":
        lengths = np.asarray(lengths, int)
        owners = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
        return Segments(owners, starts_of(lengths).astype(np.int32))


class MessageIndexes(NamedTuple):
    """Index arrays. All variables' states are numbered end to end, and so are all slots."""

    variables: Segments
    """The states of each variable."""
    edges: Segments
    """The slots of each edge."""
    shares: np.ndarray
    """For each edge, 1 over the number of edges of its factor."""
    slot_states: np.ndarray
    """The state of each slot."""
    incoming: np.ndarray
    """The slots in order of state. A state without any gets the number past the last slot."""
    receivers: Segments
    """The entries of `incoming` that each state receives."""
    entry_slots: tuple[np.ndarray, ...]
    """For each number of axes, (axes, entries): the slots that an entry lies in."""
    entry_places: np.ndarray
    """Where each entry is in `FactorGraph.values`."""
    terms: np.ndarray
    """The entries in order of slot. A slot without any gets the number past the last entry."""
    slots: Segments
    """The `terms` that each slot sums."""
    single_states: np.ndarray
    single_places: np.ndarray
    """The values of factors on one variable, which send no messages: their states and places."""
    constant_places: np.ndarray
    """The places of the factors on no variable."""


def indexes_of(structure: GraphStructure) -> MessageIndexes:
    """The index arrays of a graph. Factors of one shape are handled together."""
    sizes, starts = np.array(structure.sizes, int), np.array(structure.starts)
    variables = Segments.of(sizes)
    alike: dict[Scope, list[int]] = defaultdict(list)
    for factor, scope in enumerate(structure.scopes):
        alike[tuple([structure.sizes[variable] for variable in scope])].append(factor)

    none = np.zeros(0, int)
    parts: dict[str, list[np.ndarray]] = defaultdict(lambda: [none])
    entry_slots: dict[int, list[np.ndarray]] = defaultdict(list)
    used = 0
    for shape in sorted(alike, key=len):
        factors = alike[shape]
        scopes = np.array([structure.scopes[factor] for factor in factors], int)
        places = starts[factors, None] + np.arange(np.prod(shape, dtype=int))
        if not shape:
            parts["constants"].append(places.ravel())
        elif len(shape) == 1:
            parts["single states"].append((variables.starts[scopes] + np.arange(*shape)).ravel())
            parts["single places"].append(places.ravel())
        else:
            which, position = structure.nonzero[places].nonzero()
            within = (
                np.stack(np.unravel_index(position, shape)) + Segments.of(shape).starts[:, None]
            )
            entry_slots[len(shape)].append(used + which * sum(shape) + within)
            parts["places"].append(places[which, position])
            parts["ends"].append(scopes.ravel())
            parts["shares"].append(np.full(scopes.size, 1 / len(shape)))
            used += len(factors) * sum(shape)

    def whole(name: str) -> np.ndarray:
        return np.concatenate(parts[name])

    ends = whole("ends")
    edges = Segments.of(sizes[ends])
    slot_states = (variables.starts[ends] - edges.starts)[edges.owners] + np.arange(used)
    blocks = tuple(np.hstack(blocks).astype(np.int32) for blocks in entry_slots.values())
    entries, term_entries = 0, [none]
    for block in blocks:
        term_entries.append(np.tile(entries + np.arange(block.shape[1]), len(block)))
        entries += block.shape[1]
    term_slots = np.concatenate([none, *(block.ravel() for block in blocks)])
    return MessageIndexes(
        variables,
        edges,
        whole("shares").astype(float),
        slot_states.astype(np.int32),
        *_sorted_by(slot_states, np.arange(used), sizes.sum(), filler=used),
        blocks,
        whole("places"),
        *_sorted_by(term_slots, np.concatenate(term_entries), used, filler=entries),
        whole("single states"),
        whole("single places"),
        whole("constants"),
    )


def _sorted_by(
    owners: np.ndarray, items: np.ndarray, count: int, filler: int
) -> tuple[np.ndarray, Segments]:
    """The items in order of their owners, with `filler` for each owner that has none."""
    lengths = np.bincount(owners, minlength=count)
    empty = np.flatnonzero(lengths == 0)
    order = np.concatenate([owners, empty]).argsort(kind="stable")
    items = np.concatenate([items, np.full(len(empty), filler)])
    return items[order].astype(np.int32), Segments.of(np.maximum(lengths, 1))
