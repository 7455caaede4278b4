"""Experience: the number of cases that each row of a table counts as, when `update` adds more."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import AxisLabels, Labels, axis_orders, is_labelled, tabulate
from jaxshield.model.arrays import check_weights, permute
from jaxshield.model.formulas import Formula
from jaxshield.model.frozen import Frozen
from jaxshield.model.noisy import NoisyMax
from jaxshield.segments import split
from jaxshield.tracing import is_traced


def by_link(counts: np.ndarray | None, table: Any) -> list[np.ndarray]:
    """A noisy table's counts, split into those of each link's rows and then that of the leak.

    Empty unless the table is noisy and the counts are a vector of that length.
    """
    if counts is None or not isinstance(table, NoisyMax):
        return []
    lengths = [*map(len, table.links), 1]
    return split(counts, lengths) if counts.shape == (sum(lengths),) else []


class Experience(Frozen):
    """A node's experience, with the labels that let it follow its parents' states."""

    counts: np.ndarray
    """One number for all rows, an array (*parents' states), or a vector for `by_link`."""
    states: AxisLabels | None
    """The order in which `counts` has each parent's states, where that is known."""
    labelled: bool
    """As `Node._labelled`: whether the user gave `states`, and not a network."""

    def __init__(
        self, counts: np.ndarray, states: AxisLabels | None = None, labelled: bool = False
    ) -> None:
        self.__setstate__({"counts": counts, "states": states, "labelled": labelled})

    def bound(self, name: str, parents: Mapping[str, Labels], table: Any) -> np.ndarray:
        """The counts, checked and ordered by the parents' states in a network.

        One number becomes one for each row, unless the `table` is noisy, a gate or None.
        """
        counts, shape = self.counts, tuple(map(len, parents.values()))
        if not counts.ndim:
            dense = hasattr(table, "shape") or isinstance(table, Formula)
            return np.broadcast_to(counts, shape) if dense else counts
        what, orders = f"The experience of {name!r}", {}
        if self.states is not None:
            orders = axis_orders(self.states, parents, what, renaming=not self.labelled)
        if parts := by_link(counts, table):
            return np.hstack([permute(part, {0: orders.get(n)}) for n, part in enumerate(parts)])
        counts = np.asarray(permute(counts, orders))
        if counts.shape != shape:
            raise ModelError(
                f"{what} has shape {counts.shape}. It needs one number, or {shape}: an axis for "
                f"each of its parents ({listing(parents)})."
            )
        return counts

    def reordered(self, old: Sequence[str], new: Sequence[str], table: Any) -> "Experience":
        """The same counts for a node whose parents go from the order `old` to `new`."""
        if not self.counts.ndim or old == new:
            return self
        axes = [old.index(parent) for parent in new]
        states = self.states and tuple([self.states[axis] for axis in axes])
        if parts := by_link(self.counts, table):
            return Experience(np.hstack([parts[n] for n in [*axes, -1]]), states, self.labelled)
        return Experience(self.counts.transpose(axes), states, self.labelled)


def check_experience(given: Any, name: str, parents: Sequence[str], table: Any) -> Experience:
    """A node's `experience=`, checked as far as its `table` shows the parents' states."""
    what, states = f"The experience of {name!r}", None
    if is_labelled(given):
        given, states = tabulate(given, dict.fromkeys(parents), what)
    counts = check_weights(given, what)
    if is_traced(counts):
        raise ModelError(f"{what} is traced. Give concrete numbers.")
    if counts.ndim not in (0, len(parents)) and not by_link(counts, table):
        raise ModelError(
            f"{what} has shape {counts.shape}. It needs one number, or an axis for each of its "
            f"{len(parents)} parents."
        )
    if not counts.ndim and hasattr(table, "shape"):
        counts = np.broadcast_to(counts, table.shape[:-1])
    return Experience(counts, states, states is not None)
