"""Numbers that carry labels, put in the order of a model's axes or of a table's rows.

Every argument that takes numbers goes through `align` or `align_rows`, so that a Series, a frame
or a dictionary is never read by position. Plain lists and arrays pass through unchanged.
"""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.arrays import as_array
from jaxshield.model.labels import Label, LabelIndex, as_label, none_moved, value_key
from jaxshield.tracing import Array, namespace

if TYPE_CHECKING:
    import pandas as pd

Labels = tuple[Label, ...]
AxisLabels = tuple[Labels | None, ...]
"""The labels along each axis of an array. None for an axis that was given by position."""

_UNNAMED = re.compile(r"(row|col|dim)_\d+|state")
"""Names that pandas, xarray and `to_frame` give to an axis that has none of its own."""

_BY_POSITION = "To go by position, pass a list or an array."
"""The remedy that ends most error messages here."""


def is_labelled(values: object) -> bool:
    """Whether `values` is, or is a list that holds, a dictionary, Series, frame or DataArray."""
    if isinstance(values, np.ndarray | float | int):
        return False
    if isinstance(values, list | tuple) and not hasattr(values, "_asdict"):
        flat = not values or isinstance(values[0], float | int)
        return not flat and any(map(is_labelled, values))
    marks = ("_asdict", "columns", "coords")
    return (
        isinstance(values, Mapping)
        or is_pandas(values)
        or any(hasattr(type(values), mark) for mark in marks)
    )


def is_pandas(values: object) -> bool:
    """Whether `values` is a pandas Series or frame. Does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(values, pandas.Series | pandas.DataFrame)


def align(
    values: Any, axes: Mapping[str, Sequence[Label]], what: str, *, fill: float | None = None
) -> Any:
    """Labelled `values` as an array with the given axes. Other values are returned as they are.

    The levels of a Series, a frame (its index, then its columns) or a DataArray are matched to
    axes by name, and those without a name take the remaining axes in order. A dictionary has a
    level of nesting, or a place in a tuple key, for each axis in order; its innermost values may
    be lists for the last axes, and may be traced. Labels match as they do in evidence.

    Args:
        axes: `{name: labels}`, in the order of the result's axes.
        what: the subject of an error message, such as "The table of 'Rain'".
        fill: the value of an entry that is left out. By default that is an error.

    Raises:
        ModelError: for a label that is unknown or repeated, or an entry that is missing.

    Example:
        >>> align({"no": 3, "yes": 1}, {"Rain": ["yes", "no"]}, "The counts")
        array([1., 3.])
    """
    return tabulate(values, axes, what, fill=fill)[0] if is_labelled(values) else values


def tabulate(
    values: Any,
    axes: Mapping[str, Sequence[Label] | None],
    what: str,
    *,
    fill: float | None = None,
) -> tuple[Array, AxisLabels]:
    """`align`, for a caller that does not yet know the labels of some axes and gives None.

    Such an axis takes its labels from `values`, and needs an entry for each. Returns the array
    and the labels of each axis, for `axis_orders` to use once the right order is known.
    """
    readers = [_Axis(name, labels, what) for name, labels in axes.items()]
    blocks = list(_entries(values, readers, what))
    if not blocks:
        blocks = [_Entries([np.zeros(0, np.intp)] * len(readers), np.zeros(0))]
    codes = [
        np.concatenate([np.broadcast_to(b.codes[axis], b.values.shape).ravel() for b in blocks])
        for axis in range(len(readers))
    ]
    needed = [n for n, axis in enumerate(readers) if fill is None or axis.known is None]
    _check_entries([readers[n] for n in needed], [codes[n] for n in needed], what)
    shape = tuple(axis.size for axis in readers)
    places = np.ravel_multi_index(codes, shape) if len(codes[0]) else codes[0]
    source = np.full(math.prod(shape), len(places))
    source[places] = np.arange(len(places))
    if len(repeats := np.flatnonzero(source[places] != np.arange(len(places)))):
        entry = _describe(readers, [axis[repeats[0]] for axis in codes])
        raise ModelError(f"{what} has two entries for {entry}. Keep one.")
    parts = [block.values.ravel() for block in blocks]
    xp = namespace(*parts)
    entries = xp.concatenate([*parts, xp.full(1, fill or 0.0)])
    return entries[source.reshape(shape)], tuple(axis.labels for axis in readers)


def last_axis_labels(values: Any, name: str, what: str) -> tuple[Array, Labels | None]:
    """A labelled vector, or a table of such rows, as an array and the labels of its last axis.

    The labels are those of a Series, of a frame's columns, or the keys of a dictionary, whose
    values may be columns. Rows stay in their order. `name` names the last axis in messages.
    """
    if isinstance(values, list | tuple) and not hasattr(values, "_asdict"):
        array, labels = tabulate(values, {"row": None, name: None}, what)
        return array, labels[1]
    if isinstance(values, Mapping | tuple):
        if isinstance(values, Mapping) and any(map(is_labelled, values.values())):
            raise ModelError(f"{what} has labels on its rows too. Make it a pandas frame.")
        columns = isinstance(values, Mapping) and any(map(np.ndim, values.values()))
        array, labels = tabulate(values, dict.fromkeys([name, "row"][: 1 + columns]), what)
        return array.T, labels[0]
    array, indexes = _array_and_indexes(values, what)
    names = [index.name for index in indexes if index is not None]
    if len(names) == 2 and names[0] == name:
        raise ModelError(f"{what} has a row for each {name}. Transpose it.")
    return array, tuple(map(as_label, indexes[-1]))


def label_order(given: Sequence[Any], name: str, wanted: Sequence[Label], what: str) -> list[int]:
    """For each label `wanted` on the axis `name`, its position in `given`.

    `given` must hold exactly those labels, each once.
    """
    axis = _Axis(name, wanted, what)
    codes = axis.codes(given)
    _check_entries([axis], [codes], what)
    if len(codes) > len(wanted):
        twice = _describe([axis], [np.bincount(codes).argmax()])
        raise ModelError(f"{what} has two entries for {twice}. Keep one.")
    return np.argsort(codes).tolist()


def axis_orders(
    given: AxisLabels, axes: Mapping[str, Labels], what: str, *, renaming: bool = False
) -> dict[int, list[int]]:
    """The `orders` for `permute` that take an array with the labels `given` to those of `axes`.

    Args:
        renaming: accept labels in `axes` that are new names for the same positions.
    """
    orders = {}
    for number, (labels, (name, wanted)) in enumerate(zip(given, axes.items(), strict=True)):
        if labels is None or labels is wanted:
            continue
        if not renaming:
            orders[number] = label_order(labels, name, wanted, what)
        elif order := new_order(labels, wanted, f"{what} was made when the states of {name!r}"):
            orders[number] = order
    return orders


def new_order(old: Sequence[Label], new: Sequence[Label], what: str) -> list[int] | None:
    """Where each of the labels `new` stood in `old`, if they are the same in another order.

    None if no label has moved, so that any new ones only rename their places. A mixture of
    moving and renaming has no one meaning, and is refused.
    """
    if old is new or len(old) != len(new):
        return None
    index = LabelIndex(old)
    places = [index.find(label) for label in new]
    found = [place for place in places if place is not None]
    if none_moved(places):
        return None
    if len(set(found)) < len(old):
        raise ModelError(
            f"{what} were {listing(old)}. Going to {listing(new)} both moves and renames them. "
            "Do one at a time, or give the table anew."
        )
    return found


def align_rows(values: Any, index: "pd.Index | None", what: str) -> Any:
    """A pandas Series or frame with its rows in the order of `index`. Others are left as they are.

    Args:
        values: something for each row of a table, such as its weight. It may have further rows.
        index: the table's index, as in `Observations.index`, or None if it has none. Then only
            an index that counts from 0 says which row is meant.
        what: the subject of an error message, such as "The column of weights".

    Raises:
        ModelError: if a row has no value, or repeated labels leave in doubt which it has.
    """
    if not is_pandas(values):
        return values
    labels = values.index
    if index is None:
        if labels.nlevels == 1 and np.array_equal(labels, np.arange(len(labels))):
            return values
        raise ModelError(f"{what} has an index, but the data has none to match. {_BY_POSITION}")
    if labels.nlevels > 1 and labels.names != index.names and set(labels.names) == set(index.names):
        labels = labels.reorder_levels(index.names)
    if labels.equals(index):
        return values
    if not labels.is_unique:
        raise ModelError(
            f"{what} has an index that differs from the data's and repeats labels, so its rows "
            f"cannot be matched. {_BY_POSITION}"
        )
    places = (
        labels.get_indexer(index) if labels.nlevels == index.nlevels else np.full(len(index), -1)
    )
    if (places < 0).any():
        raise ModelError(
            f"{what} has nothing for the data's rows {listing(index[places < 0], 5)}. "
            f"Rows are matched by their index. {_BY_POSITION}"
        )
    return values.iloc[places]


class _Axis:
    """One axis of the result of `tabulate`, which turns labels into positions along it.

    If its labels are not `known` beforehand, it numbers them in the order in which they are seen.
    """

    def __init__(self, name: str, labels: Sequence[Label] | None, what: str) -> None:
        self.name, self.what = name, what
        self.known = None if labels is None else LabelIndex(labels)
        self._seen: dict[Any, tuple[int, Label]] = {}
        self._length: int | None = None if labels is None else len(labels)

    @property
    def size(self) -> int:
        return len(self._seen) if self._length is None else self._length

    @property
    def labels(self) -> Labels | None:
        if self.known is not None:
            return tuple(self.known.labels)
        return tuple(label for _, label in self._seen.values()) if self._length is None else None

    def codes(self, labels: Sequence[Any]) -> np.ndarray:
        """The position of each label."""
        return np.array([self._code(label) for label in labels], np.intp)

    def in_order(self, length: int) -> np.ndarray:
        """The positions of a list that has no labels."""
        if self._seen:
            raise self._mixed()
        if self._length not in (None, length):
            raise ModelError(
                f"{self.what} has a list of {length} for {self.name!r}, which needs {self._length}."
            )
        self._length = length
        return np.arange(length)

    def _code(self, label: Any) -> int:
        if self.known is None:
            if self._length is not None:
                raise self._mixed()
            label = as_label(label)
            return self._seen.setdefault(value_key(label), (len(self._seen), label))[0]
        if (code := self.known.find(label)) is None:
            raise ModelError(
                f"{self.what} has the label {label!r}, which {self.name!r} does not have. "
                f"{self.known.advice(label)} {_BY_POSITION}"
            )
        return code

    def _mixed(self) -> ModelError:
        return ModelError(
            f"{self.what} gives {self.name!r} by label in one place and by position in another. "
            "Use labels throughout."
        )


class _Entries(NamedTuple):
    """Some entries of the result.

    `codes` has an array for each axis with their positions on it, which broadcasts against
    `values`.
    """

    codes: list[np.ndarray]
    values: Array


def _entries(values: Any, axes: list[_Axis], what: str) -> Iterator[_Entries]:
    """All entries of `values`, found by descending through its lists and dictionaries."""
    if not is_labelled(values):
        array = as_array(values, what)
        if array.ndim != len(axes):
            raise _wrong_depth(what, axes, array.ndim)
        spans = [axis.in_order(size) for axis, size in zip(axes, array.shape, strict=True)]
        yield _Entries(list(np.ix_(*spans)), array)
    elif not axes:
        raise ModelError(f"{what} has more levels of labels than it has axes. Remove one.")
    elif isinstance(values, Mapping | list | tuple):
        for codes, inner in _branches(values, axes, what):
            for block in _entries(inner, axes[len(codes) :], what):
                yield _Entries([*codes, *block.codes], block.values)
    else:
        yield _grid(values, axes, what)


def _branches(values: Any, axes: list[_Axis], what: str) -> Iterator[tuple[list[np.ndarray], Any]]:
    """The items of a list or dictionary, each with its position on the first axes."""
    values = values._asdict() if hasattr(values, "_asdict") else values
    if not isinstance(values, Mapping):
        for code, inner in zip(axes[0].in_order(len(values)), values, strict=True):
            yield [code], inner
        return
    for key, inner in values.items():
        several = isinstance(key, tuple) and (len(axes) > 1 or len(key) == 1)
        labels = key if several else (key,)
        if len(labels) > len(axes):
            raise _wrong_depth(what, axes, len(labels))
        yield [axis.codes([label])[0] for axis, label in zip(axes, labels, strict=False)], inner


def _grid(values: Any, axes: list[_Axis], what: str) -> _Entries:
    """The entries of a Series, a frame or a DataArray."""
    array, indexes = _array_and_indexes(values, what)
    depths = [1 if index is None else index.nlevels for index in indexes]
    # A frame with one row or one column stands for a Series.
    for side, length in enumerate(array.shape):
        if length == 1 and depths[side] == 1 and sum(depths) > len(axes):
            depths[side] = 0
    if sum(depths) != len(axes):
        raise _wrong_depth(what, axes, sum(depths))
    levels = [(side, level) for side, depth in enumerate(depths) for level in range(depth)]
    names = [None if (ix := indexes[side]) is None else ix.names[level] for side, level in levels]
    found: dict[int, np.ndarray] = {}
    for (side, level), number in zip(levels, _match_axes(names, axes, what), strict=True):
        if (index := indexes[side]) is None:
            codes = axes[number].in_order(array.shape[side])
        else:
            positions, labels = index.get_level_values(level).factorize(use_na_sentinel=False)
            codes = axes[number].codes(list(labels))[positions]
        found[number] = codes.reshape([-1 if n == side else 1 for n in range(array.ndim)])
    return _Entries([found[number] for number in range(len(axes))], array)


def _array_and_indexes(values: Any, what: str) -> tuple[Array, list[Any]]:
    """The numbers, and for each of their dimensions a pandas index or None."""
    import narwhals as nw
    import pandas as pd

    if is_pandas(values):
        numbers = values.to_numpy(na_value=np.nan) if values.isna().any(axis=None) else values
        return as_array(numbers, what), list(values.axes)
    if hasattr(values, "coords"):
        if bare := [dim for dim in values.dims if dim not in values.indexes]:
            raise ModelError(f"{what} has no coordinates for {listing(bare)}. {_BY_POSITION}")
        return as_array(values, what), [values.indexes[dim] for dim in values.dims]
    frame = nw.from_native(values, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        raise ModelError(f"{what} is a {type(values).__name__}. Give a pandas frame or an array.")
    return as_array(frame.to_numpy(), what), [None, pd.Index(frame.columns)]


def _match_axes(names: list[Any], axes: list[_Axis], what: str) -> list[int]:
    """For each level's name, the number of its axis."""
    if len(axes) == 1:
        return [0]
    index = LabelIndex([axis.name for axis in axes])
    numbers = [index.find(name) for name in names]
    for name, number in zip(names, numbers, strict=True):
        unknown = number is None and name is not None and not _UNNAMED.fullmatch(str(name))
        if unknown or (number is not None and numbers.count(number) > 1):
            raise ModelError(
                f"{what} has levels named {listing(names)}, but its axes are "
                f"{listing(index.labels)}. Name each level for its axis, with rename_axis."
            )
    free = (number for number in range(len(axes)) if number not in numbers)
    return [next(free) if number is None else number for number in numbers]


def _check_entries(axes: list[_Axis], codes: list[np.ndarray], what: str) -> None:
    """Refuse a combination of labels that has no entry, without making an array of them all."""
    if not axes:
        return
    shape = [axis.size for axis in axes]
    if not 0 < math.prod(shape) < 2**62:
        raise ModelError(f"{what} has too few entries. Give one for each combination of labels.")
    present = np.unique(np.ravel_multi_index(codes, shape))
    if len(present) < math.prod(shape):
        first = np.count_nonzero(present == np.arange(len(present)))
        entry = _describe(axes, np.unravel_index(first, shape))
        raise ModelError(f"{what} has no entry for {entry}. Add one.")


def _describe(axes: list[_Axis], codes: Sequence[Any]) -> str:
    """One entry for a message, such as "Rain='yes', Grass='wet'"."""
    return ", ".join(
        f"{axis.name}={(axis.labels or range(axis.size))[code]!r}"
        for axis, code in zip(axes, codes, strict=True)
    )


def _wrong_depth(what: str, axes: list[_Axis], depth: int) -> ModelError:
    wanted = f"one for each of {listing(axis.name for axis in axes)}" if axes else "a number"
    return ModelError(f"{what} has a depth of {depth} in labels or lists where it needs {wanted}.")
