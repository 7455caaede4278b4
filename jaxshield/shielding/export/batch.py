"""What `shield_many` returns for stacked tables."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, overload
from weakref import WeakValueDictionary

import numpy as np

from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label
from jaxshield.shielding.export.account import Shielded


class ShieldedBatch(Frozen, Sequence[Shielded]):
    """The result of `shield_many` with `tables=`: a sequence with a `Shielded` for each problem.

    A problem's `Shielded` is made when it is indexed. A slice gives another batch.

    Attributes:
        errors: the `.error` of each problem, (problems,).
        labels: the label of each problem, if the tables had any. Else None.
    """

    errors: np.ndarray
    labels: tuple[Label, ...] | None
    _make: Callable[[int], Shielded]
    _numbers: range

    def __init__(
        self,
        make: Callable[[int], Shielded],
        numbers: range,
        errors: np.ndarray,
        labels: tuple[Label, ...] | None,
    ) -> None:
        self.__setstate__({"errors": errors, "labels": labels, "_make": make, "_numbers": numbers})

    @cached_property
    def _in_use(self) -> WeakValueDictionary[int, Shielded]:
        """The results that the caller still holds, so that indexing again gives the same object."""
        return WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, place: int) -> Shielded: ...

    @overload
    def __getitem__(self, place: slice) -> "ShieldedBatch": ...

    def __getitem__(self, place: int | slice) -> "Shielded | ShieldedBatch":
        if isinstance(place, slice):
            labels = self.labels and self.labels[place]
            return ShieldedBatch(self._make, self._numbers[place], self.errors[place], labels)
        if not isinstance(place, int | np.integer):
            raise TypeError(
                "A batch is indexed by a position or a slice. For a label use "
                "batch.labels.index(label), and for a mask numpy.flatnonzero(mask)."
            )
        if not -len(self) <= place < len(self):
            raise IndexError(f"There is no problem {place} in a batch of {len(self)}.")
        number = self._numbers[place]
        return self._in_use.get(number) or self._in_use.setdefault(number, self._make(number))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_in_use"}

    def __repr__(self) -> str:
        largest = self.errors.max(initial=0)
        return f"ShieldedBatch(problems: {len(self):,}, largest error: {largest:.2g})"
