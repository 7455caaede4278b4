"""Sharing the storage of tables: nodes that are given one array get one read-only copy of it.

An array is *sealed* if the library has made it and nobody holds a writable view of it. It can then
be kept without a copy.
"""

import weakref
from collections.abc import Callable, Hashable

import numpy as np

_SMALL = 1024
"""Up to this many entries, arrays are compared as bytes, which is faster than NumPy."""
_SEALED = weakref.WeakValueDictionary[int, np.ndarray]()
"""The arrays that own the memory of sealed arrays, by their `id`."""


def seal(array: np.ndarray) -> np.ndarray:
    """Make read-only a new array that nobody else holds, and register it as sealed."""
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
    """A weak reference to a source array, with what `ArrayCache` keeps for it.

    A network may need millions, so one object with slots serves as both reference and entry.
    """

    __slots__ = "contents", "key", "result"
    key: Hashable
    result: "_Entry"
    contents: np.ndarray | None
    """A copy of the source, to detect changes. None if it is sealed, or equal to the result."""


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.size <= _SMALL and first.dtype == second.dtype and first.shape == second.shape:
        return first.tobytes() == second.tobytes()
    return np.array_equal(first, second)


class ArrayCache:
    """A cache from a source array, by identity, to a sealed array that was made from it.

    An entry keeps neither array alive, and goes when either does.

    Args:
        copies: whether each result is an exact copy of its source, which saves comparing them.
    """

    def __init__(self, *, copies: bool = False) -> None:
        self._copies = copies
        entries = self._entries = dict[Hashable, _Entry]()
        self._forget = lambda reference: entries.pop(reference.key, None)

    def fetch(
        self, source: np.ndarray, make: Callable[[], np.ndarray], variant: Hashable = None
    ) -> np.ndarray:
        """The cached result for `source`, or `make()` if there is none or the source has changed.

        Args:
            variant: distinguishes several results that are made from one source.
        """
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
