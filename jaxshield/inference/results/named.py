"""Results that are dictionaries of arrays, with attributes that say what was asked."""

from collections.abc import Iterable
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxshield.tracing import is_traced


class _Uncompared(tuple[tuple[str, Any], ...]):
    """(name, value) pairs that go through a `tree_map`, but never make two trees differ."""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Uncompared)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Named(dict[str, np.ndarray]):
    """`{name: array}` with attributes. Each subclass is a pytree whose leaves are the arrays."""

    _static_attributes: ClassVar[bool] = False
    """Whether the attributes are hashable, and count as the tree's structure. If not, the result
    is a plain `dict` inside `jit`, which would hand its first call's attributes to later ones."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, np.ndarray]], **attributes: Any) -> Self:
        """The dictionary of these (name, array) pairs, with those attributes."""
        made = cls(pairs)
        vars(made).update(attributes)
        return made

    def _flatten(self) -> tuple[Any, Any]:
        attributes = (tuple if self._static_attributes else _Uncompared)(vars(self).items())
        return tuple(self.values()), (tuple(self), attributes)

    @classmethod
    def _unflatten(cls, static: Any, leaves: Any) -> Any:
        names, attributes = static
        pairs = zip(names, leaves, strict=True)
        if not cls._static_attributes and any(map(is_traced, leaves)):
            return dict(pairs)
        return cls.of(pairs, **dict(attributes))
