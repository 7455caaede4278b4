"""What a network remembers of the `shield` or the fit that made it."""

import math
import zlib
from typing import Any, NamedTuple, Self

import numpy as np

from jaxshield.model.labels import Label


class Mask(NamedTuple):
    """A boolean array, compressed and hashable, so that it can be static data of a pytree."""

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
    """One node as it was when a shield was made. Of a shield node, only the states matter."""

    name: str
    position: int
    """The node's number in the network, by which it is found if it has been renamed."""
    states: tuple[Label, ...]
    group: int | None = None
    """The group of which it is an effect node or a helper. None for a shield node."""
    parents: tuple[int, ...] = ()
    """Positions in the list of seals."""
    helper: bool = False
    finding: int | None = None
    """The position of the state in which a helper is observed."""
    checksums: tuple[float, ...] = ()


class Obstacle(NamedTuple):
    """States of a group's shield nodes in which its constraints cannot hold.

    They are those where all `factors` are true, for some state of the variables that are not
    nodes. A scope numbers nodes from 0 up, and those other variables from -1 down.
    """

    group: int
    factors: tuple[tuple[tuple[int, ...], Mask], ...]


class Binding(NamedTuple):
    """The part of a network that a shield was made for. Nodes are numbered as in `seals`."""

    seals: tuple[Seal, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()
    """Those that the shield takes to have probability 0."""
    fault: str = ""
    """Why the shield is stale, where that was found as its file was read."""


class _Guarantee(NamedTuple):
    error: float
    certified: bool
    log_findings: float = 0.0
    """ln of the probability of the shield's findings. Other tools fail where it is very low."""


class ShieldRecord(_Guarantee):
    """What `shield` guarantees of a network, and in `binding` the tables that this depends on."""

    binding = Binding()

    def bound(self, binding: Binding) -> Self:
        """The same guarantee with this binding."""
        record = type(self)(*self)
        record.binding = binding
        return record

    def _replace(self, **changes: Any) -> Self:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super()._replace(**changes).bound(self.binding)
