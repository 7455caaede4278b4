"""The two forms of evidence that jaxshield defines: coded rows, and likelihoods."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxshield.errors import EvidenceError, ModelError, listing
from jaxshield.evidence.row_index import NO_INDEX, RowIndex
from jaxshield.model.alignment import (
    Labels,
    align_rows,
    is_labelled,
    is_pandas,
    label_order,
    last_axis_labels,
)
from jaxshield.model.arrays import check_weights, permute
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, as_tuple, check_states
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd

BLANK = -1


@jax.tree_util.register_pytree_node_class
class Cases(Frozen):
    """Rows of evidence as integers: the fast form, and the one that JAX can trace.

    Args:
        names: the node of each column.
        codes: state positions, (rows, names), with -1 for a blank. One row alone, (names,), is
            one case, as `vmap` makes it. Masked cells are blank. The columns of a frame or a
            dictionary are found by name.
        states: `{name: states}` that the codes refer to. Queries check it against the network.
        weights: how many cases each row stands for in fitting and learning. By default 1.
        index: a pandas index of the rows, which results carry on. By default that of `codes`.
            It does not pass into `jit`, which would compile anew for each index.
    """

    names: tuple[str, ...]
    codes: Array
    states: Variables | None
    weights: Array | None = None
    index: "pd.Index | None" = None

    def __init__(
        self,
        names: Sequence[str],
        codes: Any,
        states: Mapping[str, Sequence[Label]] | None = None,
        *,
        weights: Any = None,
        index: "pd.Index | None" = None,
    ) -> None:
        try:
            names = as_tuple(names, "The names of Cases")
            if index is None and is_pandas(codes) and codes.ndim == 2:
                index = codes.index
            codes = codes if is_traced(codes) else _as_codes(codes, names)
            if states is not None:
                states = Variables({name: check_states(states[name], name) for name in names})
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
        self.__dict__.update(names=names, codes=codes, states=states)
        if index is not None:
            import pandas as pd

            if len(index) != len(self):
                raise EvidenceError(
                    f"The index of these Cases needs {len(self)} labels, one a row."
                )
            self.__dict__["index"] = index if isinstance(index, pd.Index) else pd.Index(index)
        if weights is not None:
            self.__dict__["weights"] = check_row_weights(weights, len(self), self.index)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Codes are data, and nothing is cached on them, so a slice need not be a read-only copy.
        self.__dict__.update(fields)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.codes, self.weights), (self.names, self.states)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Cases":
        return cls._unchecked(names=static[0], states=static[1], codes=leaves[0], weights=leaves[1])

    def __len__(self) -> int:
        return self.codes.shape[0] if self.codes.ndim == 2 else 1

    def __getitem__(self, rows: Any) -> "Cases":
        """Some of the rows, chosen as in NumPy."""
        if isinstance(rows, str):
            raise EvidenceError(
                f"Cases are indexed by row. For a column use .to_frame()[{rows!r}]."
            )
        if is_pandas(rows) and rows.to_numpy().dtype == bool and self.index is not None:
            rows = _as_evidence(align_rows, rows, self.index, "The choice of rows")
        rows = rows.to_numpy() if is_pandas(rows) else rows
        codes = self.codes[rows, :]
        indexed = self.index is not None and codes.ndim == 2 and not is_traced(rows)
        return Cases._unchecked(
            names=self.names,
            states=self.states,
            codes=codes,
            weights=None if self.weights is None else self.weights[rows],
            index=self.index[rows] if indexed and self.index is not None else None,
        )

    def __repr__(self) -> str:
        return f"Cases(rows: {len(self)}, columns: {len(self.names)})"

    def to_frame(self) -> "pd.DataFrame":
        """The rows as labels, in a pandas table of categorical columns."""
        import pandas as pd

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


@jax.tree_util.register_pytree_node_class
class Likelihood(Frozen):
    """Uncertain evidence on a node: how likely the observation is under each of its states.

    `weights` has one entry a state, or is (rows, states) for a table of such observations. A
    Series or a dictionary is read by its labels, and a frame by those of its columns.
    """

    weights: Array
    states: Labels | None = None
    """The state of each weight, if they came with labels."""
    row_index: RowIndex = NO_INDEX

    def __init__(self, weights: Any) -> None:
        if is_labelled(weights):
            if is_pandas(weights) and weights.ndim == 2:
                self.__dict__["row_index"] = RowIndex(weights.index)
            weights, self.__dict__["states"] = _as_evidence(
                last_axis_labels, weights, "state", "A Likelihood"
            )
        self.__dict__["weights"] = _as_evidence(check_weights, weights, "A Likelihood")

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.weights,), (self.states, self.row_index)

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> "Likelihood":
        return cls._unchecked(weights=leaves[0], states=static[0], row_index=static[1])

    def __repr__(self) -> str:
        states = "" if self.states is None else f", for {listing(self.states)}"
        return f"Likelihood({self.weights}{states})"

    def bind(self, name: str, states: Labels, index: "pd.Index | None") -> Array:
        """The checked weights, in the order of a node's `states` and of the rows of `index`."""
        what = f"The Likelihood of {name!r}"
        weights = _as_evidence(check_weights, self.weights, what)
        if self.states is not None:
            order = _as_evidence(label_order, self.states, name, states, what)
            weights = permute(weights, {-1: order})
        if index is not None and (own := self.index) is not None:
            import pandas as pd

            rows = _as_evidence(align_rows, pd.Series(range(len(own)), own), index, what)
            weights = permute(weights, {0: rows.to_numpy()})
        return weights

    @property
    def index(self) -> "pd.Index | None":
        """The index of the frame that the weights came from."""
        return self.row_index.of(len(self.weights)) if np.ndim(self.weights) == 2 else None


def check_row_weights(weights: Any, rows: int, index: "pd.Index | None") -> Array:
    """What each of a table's rows counts for. A Series is matched to the table's `index`."""
    what = "The column of weights"
    if isinstance(weights, Mapping):
        import pandas as pd

        weights = pd.Series(weights)
    weights = _as_evidence(check_weights, _as_evidence(align_rows, weights, index, what), what)
    if weights.shape != (rows,):
        raise EvidenceError(
            f"The weights have shape {weights.shape}. Give one for each of {rows} rows."
        )
    return weights


def _as_evidence(check: Callable[..., Any], *arguments: Any) -> Any:
    """Run a check that models share, with its error as one of evidence."""
    try:
        return check(*arguments)
    except ModelError as error:
        raise EvidenceError(str(error)) from None


def _as_codes(codes: Any, names: Sequence[str]) -> np.ndarray:
    if is_labelled(codes):
        array, labels = last_axis_labels(codes, "column", "The table of codes")
        if labels is not None:
            array = array[..., label_order(labels, "column", names, "The table of codes")]
        array = np.where(np.isnan(array), BLANK, array)
        whole = (abs(array) < 2**31).all() and (array == array.round()).all()
        return array.astype(np.int32) if whole else array
    if type(codes).__name__ == "MaskedArray" and codes.dtype.kind in "iu":
        return codes.astype(np.int64 if codes.dtype.kind == "u" else codes.dtype).filled(BLANK)
    return np.asarray(codes)
