"""What a network keeps of the call to `shield` that made it.

A shield is valid only for the tables that it was computed from. Its `ShieldRecord` therefore has a
`Binding`, with a `Seal` (a fingerprint) of each node that it depends on. The module `binding` makes
these and checks them. All are hashable, as they are static data of a pytree.
"""

import math
import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from jaxshield.model.labels import Label


class Mask(NamedTuple):
    """A boolean array as compressed bits, which can be hashed and compared."""

    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(array: np.ndarray) -> "Mask":
        return Mask(array.shape, zlib.compress(np.packbits(array, axis=None).tobytes(), 1))

    def array(self) -> np.ndarray:
        size = math.prod(self.shape)
        packed = np.frombuffer(zlib.decompressobj().decompress(self.data, size // 8 + 1), np.uint8)
        return np.unpackbits(packed)[:size].view(bool).reshape(self.shape)


class Seal(NamedTuple):
    """The fingerprint of one node at the time that a shield was made.

    Of a shield node, which is a parent of a group, only the states matter. Of a member of a group,
    the parents and the table do too.
    """

    name: str
    position: int
    """The node's number in the network, by which it is found if it has been renamed."""
    states: tuple[Label, ...]
    group: int | None = None
    """The group of which it is an effect node or a helper. None for a shield node."""
    parents: tuple[int, ...] = ()
    """The positions of its parents in `Binding.seals`."""
    helper: bool = False
    finding: int | None = None
    """The position of the state in which a helper is observed."""
    checksums: tuple[float, ...] = ()
    """Those of the table, from the module `checksums`."""


class Obstacle(NamedTuple):
    """A set of states of a group's shield nodes in which its constraints cannot hold.

    Each factor is a scope and a boolean table. A state is in the set if all factors are true for
    some state of the auxiliary variables. In a scope, numbers from 0 up are positions in
    `Binding.seals`, and those from -1 down are auxiliary variables.
    """

    group: int
    factors: tuple[tuple[tuple[int, ...], Mask], ...]


class Binding(NamedTuple):
    """The part of a network that a shield was made for."""

    seals: tuple[Seal, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()
    """The obstacles that had probability 0. The shield is stale if one becomes possible."""
    fault: str = ""
    """Why the shield is stale, if reading its file has shown that already."""


class _Guarantee(NamedTuple):
    """The fields of `ShieldRecord`, which as a subclass can have a further attribute."""

    error: float
    certified: bool
    log_findings: float = 0.0
    """ln of the probability of the shield's findings. Other tools fail where it is very low."""


class ShieldRecord(_Guarantee):
    """What `shield` guarantees of a network, as its attribute `shielded`.

    Attributes:
        error, certified: as in the result of `shield`.
        log_findings: ln of the probability of the shield's findings.
        binding: the tables that the guarantee depends on. It takes no part in comparisons.
    """

    binding = Binding()

    def bound(self, binding: Binding) -> Self:
        """The same guarantee with this binding."""
        record = type(self)(*self)
        record.binding = binding
        return record

    def _replace(self, **changes: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super()._replace(**changes).bound(self.binding)
