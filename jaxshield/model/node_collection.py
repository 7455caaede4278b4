"""What all models with named nodes do alike: iterating over the names, and printing."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxshield.display import Sheet


def children_by_name(nodes: Iterable[Any]) -> dict[str, list[str]]:
    """For each name that some of the nodes list as a parent, the names of those nodes."""
    children: dict[str, list[str]] = {}
    for node in nodes:
        for parent in node.parents:
            children.setdefault(parent, []).append(node.name)
    return children


class NodeCollection:
    """A model that iterates over the names of its nodes, and prints as a table of them."""

    @property
    @abstractmethod
    def names(self) -> tuple[str, ...]: ...

    @abstractmethod
    def _counts(self) -> Mapping[str, int]:
        """`{what: how many}` for the `repr`, which leaves out those of 0."""

    @abstractmethod
    def _sheet(self) -> Sheet:
        """The table of the nodes."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        counts = ", ".join(f"{what}: {n}" for what, n in self._counts().items() if n)
        return f"{type(self).__name__}({counts})"

    def __str__(self) -> str:
        return self._sheet().text()

    def _repr_html_(self) -> str:
        return self._sheet().html()
