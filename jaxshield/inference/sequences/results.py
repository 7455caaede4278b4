"""Marginals and paths over time, found by name."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxshield.display import Sheet
from jaxshield.errors import OptionError
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.sequences import Sequences
from jaxshield.evidence.timeline import Timeline
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.results.labels import labels_of
from jaxshield.inference.results.pytree import dropped, result, static
from jaxshield.inference.sequences.state import FilterState
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd


def _rows(array: Array, lengths: Array, timeline: Timeline) -> tuple[np.ndarray, "pd.Index"]:
    """An array (sequences, steps, entries) as the rows of a table, and their index."""
    if is_traced(array):
        raise OptionError("A frame cannot be traced. Return the whole result, and convert that.")
    sequences, steps, index = timeline.rows(np.atleast_1d(lengths))
    array = np.asarray(array)
    return (array if np.ndim(lengths) else array[None])[sequences, steps], index


@jax.tree_util.register_pytree_node_class
class SequenceMarginals(Marginals):
    """Posterior distributions over time, by node name.

    `m[name]` is (sequences, steps, states), with NaN past a sequence's end, and `m[name, label]` is
    (sequences, steps). One sequence that was given alone has no axis of sequences. `mean`, `std`
    and `states` are those of `Marginals`.

    Attributes:
        log_evidence: ln P(evidence) of each sequence, given any steps before it, (sequences,).
        lengths: the number of steps in each sequence, (sequences,).
        state: after filtering, the `FilterState` that the next call can go on from. Otherwise None.
        timeline: the labels of the sequences and steps. It does not pass out of `jit`.
        exact: always True.
    """

    exact = True

    def __init__(
        self,
        selection: Selection,
        parts: dict[str, Array],
        log_evidence: Array,
        lengths: Array,
        state: FilterState | None = None,
        timeline: Timeline = Timeline(),  # noqa: B008
        coded: frozenset[str] = frozenset(),
        dtype: str = "float64",
    ) -> None:
        """The `coded` nodes were observed throughout, and their `parts` are state positions.

        They become marginals only when they are read, which saves memory with many sensors.
        """
        self.selection, self.log_evidence, self.lengths = selection, log_evidence, lengths
        self.state, self.timeline, self._dtype = state, timeline, dtype
        self._parts = {name: part for name, part in parts.items() if name not in coded}
        self._codes = {name: parts[name] for name in coded}

    def tree_flatten(self) -> tuple[Any, Any]:
        # Not a dataclass of its fields: the leaves are marginals, also of nodes held as codes.
        return ([*self.values()], self.log_evidence, self.lengths, self.state), self.selection

    @classmethod
    def tree_unflatten(cls, selection: Selection, leaves: Any) -> "SequenceMarginals":
        return cls(selection, dict(zip(selection.spans, leaves[0], strict=True)), *leaves[1:])

    def __getitem__(self, key: Any) -> Array:
        if not (isinstance(key, str) and key in self):
            return super().__getitem__(key)
        if key not in self._parts:
            codes, size = self._codes[key], len(self.states(key))
            xp = namespace(codes)
            certain = (codes[..., None] == np.arange(size)).astype(
                self._dtype if xp is np else float
            )
            self._parts[key] = xp.where(codes[..., None] < 0, np.nan, certain)
        return self._parts[key]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SequenceMarginals) or self.keys() != other.keys():
            return False
        return all(np.array_equal(self[name], other[name], equal_nan=True) for name in self)

    @property
    def packed(self) -> Array:  # pyright: ignore[reportIncompatibleVariableOverride]
        """All marginals side by side, (sequences, steps, entries)."""
        if not len(self):
            steps = 0 if is_traced(self.lengths) else self.lengths.max(initial=0)
            return np.zeros((*self.lengths.shape, steps, 0), self._dtype)
        return namespace(*self.values()).concatenate([*self.values()], axis=-1)

    @property
    def variables(self) -> Variables:
        """`{name: states}` for the nodes of a step."""
        return self.selection.variables

    @property
    def index(self) -> "pd.Index | None":
        """The labels of the sequences, if they have any."""
        return self.timeline.labels

    def _as_table(self) -> Marginals:
        """These marginals with each step as a case."""
        rows, index = _rows(self.packed, self.lengths, self.timeline)
        return Marginals(self.selection.for_rows(index), rows, self.log_evidence, True)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a column for each (node, state), and a row for each step.

        For a pandas frame those are its own rows, with its index. Otherwise they are all steps,
        with an index of (sequence, time).
        """
        return self._as_table().to_frame()

    def __repr__(self) -> str:
        lengths = {"sequences": np.size(self.lengths)} if np.ndim(self.lengths) else {}
        parts = [*self._codes.values(), *self._parts.values()]
        shape = np.shape(parts[0])[np.ndim(self.lengths) :] if parts else ()
        steps = {"steps": shape[0]} if shape else {}
        facts = {"nodes": len(self), **lengths, **steps}
        return f"SequenceMarginals({', '.join(f'{what}: {n}' for what, n in facts.items())})"

    def _sheet(self) -> Sheet:
        """A table with a row for each state, and a column for each of the first steps."""
        if (
            not len(self)
            or not isinstance(self.lengths, np.ndarray | np.integer)
            or is_traced(self.log_evidence)
        ):
            return Sheet(repr(self))
        return self._as_table()._sheet()._replace(title=repr(self))

    def __str__(self) -> str:
        return self._sheet().text()


@result
class SequenceExplanation:
    """The most probable path of each sequence.

    One sequence that was given alone has no axis of sequences.

    Attributes:
        names: the nodes that it covers, observed ones too.
        codes: their state positions, (sequences, steps, names). -1 past a sequence's end, and
            throughout an impossible one.
        log_probability: ln P(path, evidence), (sequences,).
        lengths: the number of steps in each sequence, (sequences,).
        timeline: the labels of the sequences and steps. It does not pass out of `jit`.
        variables: `{name: states}` for the nodes of a step.
        exact: always True.
    """

    exact = True

    variables: Variables = static()
    names: tuple[str, ...] = static()
    codes: Array
    log_probability: Array
    lengths: Array
    timeline: Timeline = dropped(default=Timeline())

    @cached_property
    def states(self) -> dict[str, np.ndarray]:
        """`{name: labels}`, each (sequences, steps), with None where a code is -1."""
        return labels_of(self.variables, self.names, self.codes)

    @property
    def index(self) -> "pd.Index | None":
        """The labels of the sequences, if they have any."""
        return self.timeline.labels

    @property
    def sequences(self) -> Sequences:
        """The paths as `Sequences`, which any query takes as evidence."""
        paths = Sequences(self.names, self.codes, self.lengths, states=self.variables)
        return paths.with_timeline(self.timeline)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table of labels, with rows as in `SequenceMarginals.to_frame`."""
        codes, index = _rows(self.codes, self.lengths, self.timeline)
        return Cases(self.names, codes, self.variables, index=index).to_frame()

    def __repr__(self) -> str:
        counts = f"sequences: {np.size(self.lengths)}, steps: {np.shape(self.codes)[-2]}"
        return f"SequenceExplanation({counts}, nodes: {len(self.names)})"
