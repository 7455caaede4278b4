"""The tensors that a plan starts from: tables, masks and soft factors."""

from collections.abc import Iterator, Sequence, Set
from enum import Enum
from typing import Any, NamedTuple

from jaxshield.engine.types import Scope


class Source(Enum):
    """Where a leaf's entries come from."""

    TABLE = "a factor of the graph"
    MASK = "the evidence on a variable"
    SOFT = "a factor of the rows"
    ONES = "ones, which bring the variables of an output together"
    STACKS = "a result of the steps that run in stacks"


class Leaf(NamedTuple):
    """A tensor that the tree starts from."""

    source: Source
    number: int
    """Which factor, variable, soft factor or tensor."""
    axes: Scope
    """The variables of the source's axes."""
    scope: Scope
    """Those that stay axes in the tree."""
    sliced: Scope = ()
    """Those that every row observes. The row's states index these axes away."""


class LeafTable(Sequence[Leaf]):
    """A plan's leaves, stored field by field.

    A `Leaf` is made only when it is asked for, as most of those of a large plan never are.

    Args:
        gone: the variables that are no axes in the tree: the `sliced`, and those with one state.
    """

    def __init__(self, sliced: Set[int], gone: Set[int]) -> None:
        self.sliced, self.gone = sliced, gone
        self.sources: list[Source] = []
        self.numbers: list[int] = []
        self.axes: list[Scope] = []
        self.spans: dict[Source, slice] = {}

    def add(self, source: Source, numbers: Sequence[int], axes: list[Scope]) -> None:
        """Append all the leaves of one source."""
        self.spans[source] = slice(len(self), len(self) + len(axes))
        self.sources += [source] * len(axes)
        self.numbers += numbers
        self.axes += axes

    def __len__(self) -> int:
        return len(self.axes)

    def __getitem__(self, tensor: Any) -> Any:
        fields: Any = self.sources[tensor], self.numbers[tensor], self.axes[tensor]
        return list(map(self._leaf, *fields)) if isinstance(tensor, slice) else self._leaf(*fields)

    def __iter__(self) -> Iterator[Leaf]:
        return map(self._leaf, self.sources, self.numbers, self.axes)

    def _leaf(self, source: Source, number: int, axes: Scope) -> Leaf:
        gone, sliced = self.gone, self.sliced
        if gone.isdisjoint(axes):
            return Leaf(source, number, axes, axes)
        scope = tuple([variable for variable in axes if variable not in gone])
        return Leaf(source, number, axes, scope, tuple([v for v in axes if v in sliced]))
