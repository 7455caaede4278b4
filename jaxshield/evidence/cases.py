"""Rows of evidence as arrays: state positions, and likelihoods beside them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxshield.errors import EvidenceError
from jaxshield.evidence.likelihood import Key, Likelihood, OneOf, as_evidence, check_uncertain
from jaxshield.evidence.shared_rows import Extent, SharedRows
from jaxshield.model.alignment import (
    align_rows,
    is_labelled,
    is_pandas,
    label_order,
    last_axis_labels,
)
from jaxshield.model.arrays import check_weights
from jaxshield.model.bands import numeric_states
from jaxshield.model.findings import given_findings
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, as_tuple
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, concrete, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd

BLANK = -1
"""The code of a value that was not observed."""


@jax.tree_util.register_pytree_node_class
class Cases(Frozen):
    """Rows of evidence as integers: the fast form, and a pytree that JAX can trace.

    `len(cases)` is the number of rows, and `cases[rows]` selects some as NumPy would.

    Args:
        names: the node of each column.
        codes: state positions, (rows, names), with -1 for a blank. One row alone, (names,), is one
            case, as `vmap` makes it. Masked cells are blank. The columns of a frame or a dictionary
            are found by name.
        states: `{name: states}` that the codes refer to. Queries check it against the network.
        likelihoods: `{name: Likelihood}`, or `{(name, name, ...): Likelihood}` for several nodes at
            once. One without an axis of rows holds for all. A node may have a code too.
        weights: (rows,): how many cases each row stands for in fitting and learning. By default 1.
        index: a pandas index of the rows, which results carry on. By default that of `codes`. It
            does not pass into `jit`, which would compile anew for each index.

    Attributes:
        names: a tuple with the node of each column.
        codes: integers, (rows, names) or (names,).
        states: a mapping `{name: states}`, or None.
        likelihoods: `{name or tuple of names: Likelihood}`.
        weights: (rows,), or None.
        index: a pandas index, or None.

    Example:
        >>> net = js.Network([js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])])
        >>> cases = js.Cases(["Rain"], [[0], [1], [-1]])
        >>> np.exp(js.log_evidence(net, cases)).round(2).tolist()
        [0.2, 0.8, 1.0]
    """

    names: tuple[str, ...]
    codes: Array
    states: Variables | None
    weights: Array | None = None
    index: "pd.Index | None" = None
    _keys: tuple[Key, ...] = ()
    """The keys of `likelihoods`, which are static. Their values, `_likelihoods`, are leaves."""
    _likelihoods: tuple[Likelihood | OneOf, ...] = ()
    _findings: str = ""
    """For samples, the network's findings as they are printed."""

    def __init__(
        self,
        names: Sequence[str],
        codes: Any,
        states: Mapping[str, Sequence[Label]] | None = None,
        *,
        likelihoods: Mapping[Any, Likelihood | OneOf] | None = None,
        weights: Any = None,
        index: "pd.Index | None" = None,
    ) -> None:
        if not isinstance(likelihoods, Mapping | None):
            raise EvidenceError("likelihoods must be a dictionary, {name: Likelihood}.")
        uncertain = {key: check_uncertain(key, x) for key, x in (likelihoods or {}).items()}
        try:
            names = as_tuple(names, "The names of Cases")
            if index is None and is_pandas(codes) and codes.ndim == 2:
                index = codes.index
            codes = codes if is_traced(codes) else as_codes(codes, names)
            if states is not None:
                others = [n for k in uncertain for n in (k if isinstance(k, tuple) else [k])]
                named = [*names, *[name for name in others if name in states]]
                states = Variables({name: numeric_states(states[name], name) for name in named})
        except jax.errors.TracerArrayConversionError:
            raise EvidenceError("Traced codes must be one array. Use jnp.array(codes).") from None
        except KeyError as error:
            raise EvidenceError(f"The states of Cases lack the column {error}.") from None
        except ValueError as error:
            raise EvidenceError(f"These Cases are not valid. {error}") from None
        if codes.size == 0:
            codes = codes.astype(np.int32)
        if (
            codes.dtype.kind not in "iu"
            or codes.ndim not in (1, 2)
            or codes.shape[-1] != len(names)
        ):
            raise EvidenceError(
                f"The codes of Cases must be integers of shape (rows, {len(names)}), with -1 for a "
                f"blank, but are {codes.dtype} of shape {codes.shape}. For labels, use encode()."
            )
        index = as_index(index, "The index of Cases")
        if uncertain:
            parts = [Extent("The table of codes", len(codes), index)] if codes.ndim == 2 else []
            rows = SharedRows(parts, uncertain)
            if codes.ndim == 1 and rows.count is not None:
                codes = namespace(codes).broadcast_to(codes, (rows.count, len(names)))
            leaves = [_with_all_rows(*item, rows.count) for item in rows.likelihoods.items()]
            self.__dict__.update(_keys=tuple(uncertain), _likelihoods=tuple(leaves))
            index = rows.index if index is None else index
        self.__dict__.update(names=names, codes=codes, states=states, index=index)
        if index is not None and len(index) != len(self):
            raise EvidenceError(f"The index of these Cases needs {len(self)} labels, one a row.")
        if weights is not None:
            self.__dict__["weights"] = check_row_weights(weights, len(self), self.index)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Codes are data, and nothing is cached on them, so a slice need not be a read-only copy.
        self.__dict__.update(fields)

    def tree_flatten(self) -> tuple[Any, Any]:
        """For JAX: the codes, weights and likelihoods are the leaves. The index is dropped."""
        return (self.codes, self.weights, self._likelihoods), (self.names, self.states, self._keys)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Cases":
        """For JAX: cases that are not checked until a query takes them."""
        fields = ("names", "states", "_keys", "codes", "weights", "_likelihoods")
        return cls._unchecked(**dict(zip(fields, (*static, *leaves), strict=True)))

    @property
    def likelihoods(self) -> "Likelihoods":
        """`{name or tuple of names: Likelihood}`. In a table each has an axis of rows."""
        return Likelihoods(zip(self._keys, self._likelihoods, strict=True))

    def __len__(self) -> int:
        return self.codes.shape[0] if self.codes.ndim == 2 else 1

    def __getitem__(self, rows: Any) -> "Cases":
        """Some of the rows, chosen as in NumPy."""
        if isinstance(rows, str):
            raise EvidenceError(
                f"Cases are indexed by row. For a column use .to_frame()[{rows!r}]."
            )
        if self.codes.ndim == 2 and adds_axis(rows):
            raise EvidenceError(f"Choose rows of Cases by positions or by a mask, not by {rows}.")
        if is_pandas(rows) and rows.to_numpy().dtype == bool and self.index is not None:
            rows = as_evidence(align_rows, rows, self.index, "The choice of rows")
        rows = rows.to_numpy() if is_pandas(rows) else rows
        codes = self.codes[rows, :]
        indexed = self.index is not None and codes.ndim == 2 and not is_traced(rows)
        return Cases._unchecked(
            names=self.names,
            states=self.states,
            codes=codes,
            _keys=self._keys,
            _findings=self._findings,
            _likelihoods=jax.tree.map(lambda values: values[rows], self._likelihoods),
            weights=None if self.weights is None else self.weights[rows],
            index=self.index[rows] if indexed and self.index is not None else None,
        )

    def __repr__(self) -> str:
        nodes = sum(len(key) if isinstance(key, tuple) else 1 for key in self._keys)
        uncertain = f", likelihoods: {nodes}" if nodes else ""
        title = f"Cases(rows: {len(self)}, columns: {len(self.names)}{uncertain})"
        return "\n".join([title, *given_findings(self._findings)])

    def to_frame(self) -> "pd.DataFrame":
        """The rows as labels, in a pandas frame (rows, names) of categorical columns."""
        import pandas as pd

        if self._keys:
            raise EvidenceError(
                "A table of labels cannot hold the likelihoods of these Cases. For the labels "
                "alone, use Cases(cases.names, cases.codes, cases.states).to_frame()."
            )
        if self.states is None:
            raise EvidenceError("These Cases carry no labels. Use encode(net, cases).to_frame().")
        columns = np.atleast_2d(self.codes).T
        return pd.DataFrame(
            {
                name: pd.Categorical.from_codes(codes, categories=pd.Index(self.states[name]))
                for name, codes in zip(self.names, columns, strict=True)
            },
            index=self.index,
        )


class Likelihoods(dict[Key, Likelihood | OneOf]):
    """The likelihoods of `Cases`. One name also finds its slice of one under a tuple of names."""

    def __missing__(self, name: Key) -> Likelihood:
        for key, value in self.items():
            if isinstance(key, tuple) and name in key and isinstance(value, Likelihood):
                return value.with_values(value.values[..., key.index(name), :])
        raise KeyError(name)


def as_index(labels: Any, what: str) -> "pd.Index | None":
    """The labels of rows or sequences as a pandas index. None stays None."""
    if labels is None:
        return None
    import pandas as pd

    try:
        return labels if isinstance(labels, pd.Index) else pd.Index(labels)
    except (TypeError, ValueError):
        raise EvidenceError(f"{what} must be a list of labels, not {labels!r}.") from None


def adds_axis(subscript: Any) -> bool:
    """Whether NumPy would add an axis for this subscript, and not select along one."""
    return subscript is None or isinstance(subscript, bool | np.bool_)


def check_row_weights(weights: Any, rows: int, index: "pd.Index | None") -> Array:
    """Checked weights, (rows,). A Series or a dictionary is matched to the table's `index`."""
    what = "The column of weights"
    if isinstance(weights, Mapping):
        import pandas as pd

        weights = pd.Series(weights)
    weights = as_evidence(check_weights, as_evidence(align_rows, weights, index, what), what)
    if weights.shape != (rows,):
        raise EvidenceError(
            f"The weights have shape {weights.shape}. Give one for each of {rows} rows."
        )
    return weights


def _with_all_rows(key: Key, value: Likelihood | OneOf, rows: int | None) -> Likelihood | OneOf:
    """A likelihood repeated for each row, so that `vmap` and slicing treat all leaves alike."""
    if rows is None or isinstance(value, OneOf) or value.rows(key) is not None:
        return value
    values = value.values
    return value.with_values(namespace(values).broadcast_to(values, (rows, *values.shape)))


def as_codes(codes: Any, names: Sequence[str]) -> np.ndarray:
    """Codes as an array, with labelled columns in the order of `names`, and -1 for blanks."""
    if is_labelled(codes):
        array, labels = last_axis_labels(codes, "column", "The table of codes")
        if labels is not None:
            array = array[..., label_order(labels, "column", names, "The table of codes")]
        array = np.where(np.isnan(concrete(array)), BLANK, array)
        whole = (abs(array) < 2**31).all() and (array == array.round()).all()
        return array.astype(np.int32) if whole else array
    if type(codes).__name__ == "MaskedArray" and codes.dtype.kind in "iu":
        return codes.astype(np.int64 if codes.dtype.kind == "u" else codes.dtype).filled(BLANK)
    return np.asarray(codes)
