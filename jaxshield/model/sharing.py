"""One read-only array for all who are given the same array, so that its storage is shared."""

import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

_SEALED = weakref.WeakValueDictionary[int, np.ndarray]()


def seal(array: np.ndarray) -> np.ndarray:
    """Make a new array, which nobody else holds, read-only. It and its views need no copy."""
    owner = _owner(array)
    array.flags.writeable = owner.flags.writeable = False
    _SEALED[id(owner)] = owner
    return array


def is_sealed(array: np.ndarray) -> bool:
    """Whether an array cannot change. One that is merely read-only may, through its base."""
    return not array.flags.writeable and id(_owner(array)) in _SEALED


def _owner(array: np.ndarray) -> np.ndarray:
    return array.base if isinstance(array.base, np.ndarray) else array


class _Entry(NamedTuple):
    source: weakref.ref[np.ndarray]
    result: weakref.ref[np.ndarray]
    contents: np.ndarray | None
    """What the source held, unless the result shows that or the source is sealed."""


class Derived:
    """Sealed arrays by the array object that each was made from, for as long as both live.

    Args:
        copies: each is known to be an exact copy of its source.
    """

    def __init__(self, *, copies: bool = False) -> None:
        self._copies = copies
        self._entries: dict[Hashable, _Entry] = {}

    def fetch(
        self, source: np.ndarray, make: Callable[[], np.ndarray], how: Hashable = None
    ) -> np.ndarray:
        """What `make` gave for this `source` and `how`, or gives now if the source has changed."""
        entries, key, fixed = self._entries, (id(source), how), is_sealed(source)
        if (entry := entries.get(key)) and (result := entry.result()) is not None:
            before = result if entry.contents is None else entry.contents
            intact = entry.source() is source and is_sealed(result)
            if intact and (fixed or np.array_equal(source, before)):
                return result
        result = make()
        shown = fixed or self._copies or np.array_equal(source, result)
        contents = None if shown else source.copy()

        def forget(_: object) -> None:
            entries.pop(key, None)

        entries[key] = _Entry(weakref.ref(source, forget), weakref.ref(result, forget), contents)
        return result
