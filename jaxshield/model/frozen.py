"""The base classes of immutable model objects."""

from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np

from jaxshield.model.sharing import ArrayCache, seal

_COPIES = ArrayCache(copies=True)


class Frozen:
    """An object whose attributes are set once, through `__dict__`. Its arrays are read-only."""

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"This {type(self).__name__} is immutable. Build a new one instead.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        # Copying and unpickling make new arrays, which NumPy leaves writable.
        self.__dict__.update({name: read_only(value) for name, value in fields.items()})

    @classmethod
    def _unchecked(cls, **fields: Any) -> Self:
        """An instance made without the constructor's checks. Writable arrays are copied.

        JAX needs this, as it fills pytrees with gradients and placeholders that are not valid.
        """
        made = object.__new__(cls)
        made.__setstate__(fields)
        return made

    @classmethod
    def _trusted(cls, **fields: Any) -> Self:
        """As `_unchecked`, for fields whose arrays are known to be read-only."""
        made = object.__new__(cls)
        made.__dict__.update(fields)
        return made


class FrozenModel(Frozen):
    """A whole model: a network of any kind, or a diagram."""

    @cached_property
    def memo(self) -> dict[Any, Any]:
        """For internal use: a cache of what is computed from the tables, freed with the model."""
        return {}


def read_only(value: Any) -> Any:
    """`value`, with a read-only copy of each writable array in it or in its tuples."""
    if type(value) is np.ndarray and value.flags.writeable:
        return _COPIES.fetch(value, lambda: seal(value.copy(order="K")))
    if type(value) is tuple and value and type(value[-1]) not in (str, int, bool):
        return tuple(map(read_only, value))
    return value
