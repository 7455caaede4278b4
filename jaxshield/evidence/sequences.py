"""Evidence over time as arrays: a code for each sequence, step and node."""

from collections.abc import Iterator, Mapping, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, cast

import jax
import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.cases import (
    BLANK,
    Cases,
    Likelihoods,
    adds_axis,
    as_codes,
    as_index,
    check_row_weights,
)
from jaxshield.evidence.likelihood import Key, Likelihood, OneOf, as_evidence, subject
from jaxshield.evidence.timeline import Timeline
from jaxshield.model.alignment import align_rows, is_labelled
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, as_tuple
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, concrete, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd

NOT_CASES = (
    "Sequences are evidence for a DynamicNetwork. To take each step as a case, give their "
    ".to_frame() without the columns of the sequence and the time. The state positions are .codes."
)
"""The message for `Sequences` that are given where a table or an array is expected."""


@jax.tree_util.register_pytree_node_class
class Sequences(Frozen):
    """Evidence over time as integers: the fast form, and a pytree that JAX can trace.

    `data[:100]` takes some sequences, and `data[:, 10:]` some steps. `encode` makes `Sequences`
    from a table of labels.

    Args:
        names: the node of each column.
        codes: state positions, (sequences, steps, names), with -1 for a blank; or a list of (steps,
            names) arrays of different lengths. One such array alone is one sequence, as `vmap`
            makes it, and its results have no axis of sequences.
        lengths: the number of steps in each sequence, (sequences,). What lies past it is ignored.
        states: `{name: states}` that the codes refer to. Queries check it against the network.
        likelihoods: `{name: Likelihood}` of (sequences, steps, states), or under a tuple of names
            (sequences, steps, names, states). One without the leading axes holds for all.
        weights: how many sequences each stands for in fitting, (sequences,). By default 1.
        index: a pandas index of the sequences, which results carry on. It does not pass into `jit`.

    Attributes:
        names: as given, in a tuple.
        codes: one array, (sequences, steps, names). A list of arrays is padded with -1.
        states: `{name: states}` for the nodes with evidence, or None.
        weights: (sequences,), or None.
        timeline: the labels of the sequences and of their steps.

    Example:
        >>> codes = [[[0], [-1], [1]], [[1]]]
        >>> data = js.Sequences(["Sign"], codes, states={"Sign": ["quiet", "loud"]})
        >>> data.codes.shape, data.lengths.tolist()
        ((2, 3, 1), [3, 1])
        >>> data[:, 2:].to_frame()["Sign"].tolist()
        ['loud']
    """

    names: tuple[str, ...]
    codes: Array
    states: Variables | None
    weights: Array | None
    timeline: Timeline = Timeline()
    _lengths: Array | None
    _keys: tuple[Key, ...]
    _likelihoods: tuple[Likelihood | OneOf, ...]

    def __init__(
        self,
        names: Sequence[str],
        codes: Any,
        lengths: Any = None,
        *,
        states: Mapping[str, Sequence[Label]] | None = None,
        likelihoods: Mapping[Any, Likelihood | OneOf] | None = None,
        weights: Any = None,
        index: Any = None,
    ) -> None:
        names = as_evidence(as_tuple, names, "The names of Sequences")
        if not isinstance(likelihoods, Mapping | None):
            raise EvidenceError("likelihoods must be a dictionary, {name: Likelihood}.")
        codes, padded_lengths = _as_steps(codes, names, likelihoods or {})
        shape = codes.shape[:-1]
        index = as_index(index, "The index of Sequences")
        if index is not None and (len(index),) != shape[:-1]:
            raise EvidenceError("The index of Sequences needs one label for each sequence.")
        if lengths is not None:
            lengths = _check_lengths(lengths, shape, index)
        if weights is not None:
            weights = check_row_weights(weights, shape[0] if len(shape) == 2 else 1, index)
        uncertain = {key: _at_all_steps(key, x, shape) for key, x in (likelihoods or {}).items()}
        # `Cases` checks the names, states and likelihoods. One blank case is enough for that.
        blank = np.full(len(names), BLANK)
        named = {key: _without_steps(x, len(shape)) for key, x in uncertain.items()}
        self.__dict__.update(
            names=names,
            codes=codes,
            states=Cases(names, blank, states, likelihoods=named).states,
            weights=None if weights is None else weights.reshape(shape[:-1]),
            timeline=Timeline(index),
            _lengths=padded_lengths if lengths is None else lengths,
            _keys=tuple(uncertain),
            _likelihoods=tuple(uncertain.values()),
        )

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Codes are data, and nothing is cached on them, so a slice need not be a read-only copy.
        self.__dict__.update(fields)

    def tree_flatten(self) -> tuple[Any, Any]:
        leaves = self.codes, self._lengths, self.weights, self._likelihoods
        return leaves, (self.names, self.states, self._keys)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Sequences":
        fields = ("names", "states", "_keys", "codes", "_lengths", "weights", "_likelihoods")
        return cls._unchecked(**dict(zip(fields, (*static, *leaves), strict=True)))

    def with_timeline(self, timeline: Timeline) -> "Sequences":
        """For internal use: the same evidence with other labels for its sequences and steps."""
        return Sequences._unchecked(**vars(self) | {"timeline": timeline})

    @property
    def steps(self) -> int:
        """The length of the axis of steps."""
        return self.codes.shape[-2]

    @property
    def lengths(self) -> Array:
        """The number of steps in each sequence, (sequences,)."""
        if self._lengths is None:
            return np.full(self.codes.shape[:-2], self.steps)
        return self._lengths

    @property
    def index(self) -> "pd.Index | None":
        """The labels of the sequences, if they have any."""
        return self.timeline.labels

    @property
    def likelihoods(self) -> Likelihoods:
        """`{name or tuple of names: Likelihood}`, each with the leading axes of `codes`."""
        return Likelihoods(zip(self._keys, self._likelihoods, strict=True))

    def __len__(self) -> int:
        return self.codes.shape[0] if self.codes.ndim == 3 else 1

    def __getitem__(self, chosen: Any) -> "Sequences":
        """Some of the sequences, chosen as in NumPy. `[:, 10:20]` also takes a slice of steps."""
        chosen, *rest = chosen if isinstance(chosen, tuple) else (chosen, slice(None))
        steps = rest[0] if len(rest) == 1 else None
        if (
            isinstance(chosen, str | EllipsisType)
            or adds_axis(chosen)
            or not isinstance(steps, slice)
            or steps.step not in (None, 1)
        ):
            raise EvidenceError(
                "Sequences are indexed by sequence, and then by a slice of steps: data[:, 10:20]. "
                "For a column use .to_frame()[name]."
            )
        if self.codes.ndim == 2:
            return jax.tree.map(lambda leaf: leaf[None], self)[chosen, steps]
        if is_labelled(chosen):
            chosen = as_evidence(align_rows, chosen, self.index, "The choice").to_numpy()
        start, stop, _ = steps.indices(self.steps)
        lengths = (self.lengths[chosen] - start).clip(0, max(stop - start, 0))
        codes = self.codes[chosen, steps]
        labelled = codes.ndim == 3 and not is_traced(chosen)
        return Sequences._unchecked(
            names=self.names,
            states=self.states,
            codes=codes,
            weights=None if self.weights is None else self.weights[chosen],
            timeline=self.timeline.take(chosen, start) if labelled else Timeline(),
            _lengths=None if self._lengths is None else lengths,
            _keys=self._keys,
            _likelihoods=jax.tree.map(lambda values: values[chosen, steps], self._likelihoods),
        )

    def __iter__(self) -> Iterator["Sequences"]:
        return (self[number] for number in range(len(self)))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise EvidenceError(NOT_CASES)

    def __repr__(self) -> str:
        nodes = sum(len(key) if isinstance(key, tuple) else 1 for key in self._keys)
        uncertain = f", likelihoods: {nodes}" if nodes else ""
        counts = f"sequences: {len(self)}, steps: {self.steps}, columns: {len(self.names)}"
        return f"Sequences({counts}{uncertain})"

    def to_frame(self) -> "pd.DataFrame":
        """A row for each step: a column "sequence", a column "time", and the labels."""
        if self._keys or self.states is None:
            raise EvidenceError(
                "A table holds labels, and these Sequences have likelihoods or carry no labels. "
                "Use Sequences(data.names, data.codes, data.lengths, states=net.variables)."
            )
        sequences, steps, index = self.timeline.every_step(np.atleast_1d(concrete(self.lengths)))
        codes = concrete(self.codes).reshape(len(self), self.steps, len(self.names))
        frame = Cases(self.names, codes[sequences, steps], self.states, index=index).to_frame()
        return frame if set(index.names) & set(self.names) else frame.reset_index()


def _as_steps(
    codes: Any, names: Sequence[str], likelihoods: Mapping[Key, Any]
) -> tuple[Array, np.ndarray | None]:
    """The codes as one array, and the lengths of a list of sequences that had to be padded."""
    lengths = None
    try:
        if isinstance(codes, list | tuple) and len(codes) and np.ndim(codes[0]) == 2:
            parts = [as_codes(part, names) for part in codes]
            lengths = np.array([len(part) for part in parts])
            joined = np.concatenate(parts)
            kind = np.result_type(joined, np.int8)
            codes = np.full((len(parts), lengths.max(), joined.shape[-1]), BLANK, kind)
            codes[np.arange(lengths.max()) < lengths[:, None]] = joined
            lengths = lengths if np.ptp(lengths) else None
        elif not is_traced(codes):
            codes = as_codes([] if codes is None else codes, names)
    except jax.errors.TracerArrayConversionError:
        raise EvidenceError("Traced codes must be one array. Use jnp.array(codes).") from None
    except ValueError as error:
        raise EvidenceError(f"These Sequences are not valid. {error}") from None
    codes = cast(Array, codes)
    if codes.shape == (0,) and not names:
        leading = [
            np.shape(x.values)[: -1 - isinstance(key, tuple)]
            for key, x in likelihoods.items()
            if isinstance(x, Likelihood)
        ]
        codes = codes.reshape(*max(leading, key=len, default=()), 0)
    if codes.size == 0:
        codes = codes.astype(np.int32)
    if codes.dtype.kind not in "iu" or codes.ndim not in (2, 3) or codes.shape[-1] != len(names):
        raise EvidenceError(
            f"The codes of Sequences must be integers of shape (sequences, steps, {len(names)}), "
            f"with -1 for a blank, but are {codes.dtype} of shape {codes.shape}. For labels, give "
            "a table with a row for each step."
        )
    return codes, lengths


def _check_lengths(lengths: Any, shape: tuple[int, ...], index: "pd.Index | None") -> Array:
    """The lengths as integers, one for each sequence of codes of `shape`, and within its steps."""
    if not is_traced(lengths):
        lengths = np.array(as_evidence(align_rows, lengths, index, "The lengths"))
        lengths = lengths if lengths.size else lengths.astype(int)
    if lengths.dtype.kind not in "iu" or lengths.shape != shape[:-1]:
        raise EvidenceError(
            f"The lengths of Sequences must be integers of shape {shape[:-1]}, one for each "
            f"sequence, but are {lengths.dtype} of shape {lengths.shape}."
        )
    if is_traced(lengths):
        return lengths
    if (wrong := (lengths < 0) | (lengths > shape[-1])).any():
        raise EvidenceError(
            f"Sequence {wrong.argmax()} has the length {lengths[wrong][0]}. Give lengths from 0 to "
            f"{shape[-1]}, the number of steps in the codes."
        )
    return lengths.astype(np.int64)


def _at_all_steps(key: Key, value: Any, shape: tuple[int, ...]) -> Any:
    """A likelihood broadcast to `shape`, the leading axes of the codes.

    With those axes on every leaf, `vmap` and slicing treat all leaves alike.
    """
    if not isinstance(value, Likelihood):
        return value
    values, trailing = value.values, 1 + isinstance(key, tuple)
    if values.ndim == trailing and isinstance(key, tuple):
        values = (value := value.by_name(key)).values
    leading = values.shape[:-trailing]
    if values.ndim < trailing or leading not in (shape, shape[-1:], ()):
        axes = "names, states" if isinstance(key, tuple) else "states"
        raise EvidenceError(
            f"{subject(key)} has shape {values.shape}. It needs ({', '.join(map(str, shape))}, "
            f"{axes}), for each sequence and step, or ({axes}) to hold for all."
        )
    if leading == shape:
        return value.with_values(values)
    return value.with_values(
        namespace(values).broadcast_to(values, shape + values.shape[-trailing:])
    )


def _without_steps(value: Any, axes: int) -> Any:
    """A likelihood of ones in the shape of one step of `value`, which has `axes` leading axes."""
    if not isinstance(value, Likelihood):
        return value
    return value.with_values(np.ones(value.values.shape[axes:]))
