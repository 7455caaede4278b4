"""One read-only array for all who are given the same array, so that its storage is shared."""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

_SMALL = 1024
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


class _Entry(weakref.ref[np.ndarray]):
    """A weak reference that knows its entry. A network may have millions, so they are light."""

    __slots__ = "contents", "key", "result"
    key: Hashable
    result: "_Entry"
    contents: np.ndarray | None
    """What the source held, unless the result shows that or the source is sealed."""


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.size <= _SMALL and first.dtype == second.dtype and first.shape == second.shape:
        return first.tobytes() == second.tobytes()
    return np.array_equal(first, second)


class ArrayCache:
    """Sealed arrays by the array object that each was made from, for as long as both live.

    Args:
        copies: each is known to be an exact copy of its source.
    """

    def __init__(self, *, copies: bool = False) -> None:
        self._copies = copies
        entries = self._entries = dict[Hashable, _Entry]()
        self._forget = lambda reference: entries.pop(reference.key, None)

    def fetch(
        self, source: np.ndarray, make: Callable[[], np.ndarray], variant: Hashable = None
    ) -> np.ndarray:
        """What `make` gave for this `source` and `variant`, or gives now if the source has changed."""
        key, sealed = id(source) if variant is None else (id(source), variant), is_sealed(source)
        if (entry := self._entries.get(key)) and (result := entry.result()) is not None:
            before = result if entry.contents is None else entry.contents
            intact = entry() is source and is_sealed(result)
            if intact and (sealed or _equal(source, before)):
                return result
        result = make()
        entry, reference = _Entry(source, self._forget), _Entry(result, self._forget)
        entry.key = reference.key = key
        comparable = sealed or self._copies or _equal(source, result)
        entry.result, entry.contents = reference, None if comparable else source.copy()
        self._entries[key] = entry
        return result
