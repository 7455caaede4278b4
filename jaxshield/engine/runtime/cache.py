"""A bounded cache that several threads can share."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

V = TypeVar("V")


class Cache(Generic[V]):
    """A least-recently-used cache of at most `most` values. None counts as no value.

    It keeps fewer if the values' `nbytes` add up to more than `room`, but always the newest.
    """

    def __init__(self, most: int, room: float | None = None) -> None:
        self._most, self._room = most, room
        self._values: OrderedDict[Hashable, V] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._values)

    def keys(self) -> list[Any]:
        with self._lock:
            return list(self._values)

    def values(self) -> list[V]:
        with self._lock:
            return list(self._values.values())

    def get(self, key: Hashable) -> V | None:
        with self._lock:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
            return value

    def fetch(self, key: Hashable, make: Callable[..., V], *arguments: Any) -> V:
        """The value of `key`, from `make(*arguments)` if there is none."""
        value = self.get(key)
        return self.put(key, make(*arguments)) if value is None else value

    def put(self, key: Hashable, value: V) -> V:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            while len(self._values) > self._most or (len(self._values) > 1 and self._crowded()):
                self._values.popitem(last=False)
        return value

    def clear(self) -> None:
        with self._lock:
            self._values.clear()

    def _crowded(self) -> bool:
        sizes = (getattr(value, "nbytes", 0) for value in self._values.values())
        return self._room is not None and sum(sizes) > self._room
