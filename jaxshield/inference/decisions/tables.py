"""Policies and the values of options, as labelled tables."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product, takewhile
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxshield.display import Sheet, clip, first, more
from jaxshield.errors import ModelError, listing
from jaxshield.evidence.row_index import RowIndex
from jaxshield.inference.results.labels import labels_of
from jaxshield.inference.results.pytree import result, static
from jaxshield.inference.results.shown import Shown
from jaxshield.model.labels import Label
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd


def utility_text(value: Any) -> str:
    """An expected utility, or why there is none."""
    return "forbidden" if value == -np.inf else "-" if np.isnan(value) else f"{value:z.8g}"


@result
class _Table(Shown):
    """An array for one decision: rows first if `batched`, and then an axis for each of `given`."""

    _array: Array
    _axes: Variables = static()
    """The states of the nodes `given`, and then those of the decision."""
    _row_index: RowIndex = static()
    batched: bool = static()

    @property
    def name(self) -> str:
        """The name of the decision."""
        return self._axes.names[-1]

    @property
    def states(self) -> tuple[Label, ...]:
        """The decision's options."""
        return self._axes[self.name]

    @property
    def given(self) -> tuple[str, ...]:
        """The nodes that the choice depends on. Those in the evidence are left out."""
        return self._axes.names[:-1]

    def _at(self, key: Any, most: int) -> Array:
        """The array at a label for each of `given`, and perhaps more, up to `most` in all."""
        labels = key if isinstance(key, tuple) else (key,)
        if isinstance(key, Mapping):
            # A name that is lacking ends the labels, so that no later one takes its axis.
            labels = tuple([key[x] for x in takewhile(key.__contains__, self._axes.names[:most])])
        if not len(self.given) <= len(labels) <= most:
            raise ModelError(
                f"The choice for {self.name!r} depends on {listing(self.given) or 'nothing'}. Give "
                f"a label for each, in order or as {{name: label}}, not {key!r}."
            )
        codes = [self._axes.code(axis, label, ModelError) for axis, label in enumerate(labels)]
        return self._array[(*[slice(None)] * self.batched, *codes)]

    def __iter__(self) -> Iterator[Any]:
        """Over the values, as a pandas Series does."""
        return iter(np.atleast_1d(np.asarray(self)))

    def _situations(self) -> Iterator[tuple[Label, ...]]:
        """The joint states of `given`, in the order of the array."""
        return product(*[self._axes[name] for name in self.given])

    def _frame(self, cells: np.ndarray, columns: "pd.Index") -> "pd.DataFrame":
        """A row for each state of what is given; for a table of cases, a row for each case."""
        import pandas as pd

        levels = [pd.Index(list(self._axes[name]), name=name) for name in self.given]
        if self.batched:
            columns = pd.MultiIndex.from_product([*levels, columns]) if levels else columns
            index = self._row_index.of(len(cells))
        else:
            index = pd.MultiIndex.from_product(levels) if levels[1:] else (levels or [None])[0]
        return pd.DataFrame(cells.reshape(-1, len(columns)), index, columns)

    def _sheet(self, header: list[str], width: int, text: Callable[[Any], str]) -> Sheet:
        """A printed table with `width` cells for each situation, each written by `text`."""
        if is_traced(self._array) or self.batched:
            given = f" given {listing(self.given)}" * bool(self.given)
            return Sheet(f"{type(self).__name__}({self.name!r}{given}, shape: {self._array.shape})")
        cells = np.reshape(self._array, (-1, width))
        pairs = first(zip(self._situations(), cells, strict=True))
        rows = [[*map(clip, labels), *map(text, row)] for labels, row in pairs]
        return Sheet("", [*map(clip, self.given), *header], rows, more(len(cells), "rows"))


@result
class Policy(_Table):
    """The best choice for each state of what a decision needs to know.

    `policy[label, ...]` takes a label for each of `given`. `policy[{name: label}]` may name other
    nodes too. Both give a choice, or for a table of cases an array with a choice for each row.

    Attributes:
        name: of the decision.
        states: its options.
        given: the nodes that the choice depends on. Those in the evidence are left out.
        batched: whether the evidence was a table.
    """

    @property
    def codes(self) -> Array:
        """The positions of the choices: (*sizes of `given`), after an axis of rows for a table.

        -1 in a row that has taken the decision, or has no answer.
        """
        return self._array

    @property
    def choice(self) -> Any:
        """The choice of a decision that depends on nothing."""
        return self[()]

    def _labels(self, codes: Array) -> Any:
        return labels_of(self._axes, [self.name], codes[..., None])[self.name]

    def __getitem__(self, key: Any) -> Any:
        return self._labels(self._at(key, len(self.given)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._labels(self._array), dtype or object)

    def to_frame(self) -> "pd.DataFrame":
        """The choices as a pandas frame, with a row for each state of `given`, or for each case."""
        import pandas as pd

        return self._frame(np.asarray(self), pd.Index([self.name]))

    def sheet(self) -> Sheet:
        """The table that is printed."""
        return self._sheet([clip(self.name)], 1, lambda code: clip((*self.states, "-")[code]))


@result
class OptionValues(_Table):
    """The expected utility of each option of a decision, if the others follow their policies.

    Indexed like a `Policy`, it gives the values of all options. With one more label it gives that
    option's. A forbidden option has -inf, and a situation that cannot occur has NaN.

    Attributes:
        name: of the decision.
        states: its options.
        given: as in the policy.
        batched: whether the evidence was a table.
    """

    @property
    def values(self) -> Array:
        """Expected utilities: (*sizes of `given`, options), after an axis of rows for a table."""
        return self._array

    def __getitem__(self, key: Any) -> Array:
        return self._at(key, len(self.given) + 1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype, copy=copy)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas frame with a column for each option, and rows as in the policy's."""
        import pandas as pd

        return self._frame(np.asarray(self), pd.Index(list(self.states), name=self.name))

    def sheet(self) -> Sheet:
        """The table that is printed."""
        header = [clip(f"{self.name}={state}") for state in self.states]
        return self._sheet(header, len(header), utility_text)
