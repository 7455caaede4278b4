"""One discrete variable with its parents and its conditional table."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxshield.errors import ModelError, listing
from jaxshield.model.arrays import check_rows
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, check_names, check_states
from jaxshield.model.noisy import NoisyMax, NoisyOr


class Node(Frozen):
    """A variable of a Bayesian network.

    Args:
        name: text, unique in its network.
        states: its labels in order: text, integers or booleans.
        parents: the names of its parents.
        table: P(node | parents), with an axis for each parent in order and then one for the node;
            or `noisy_or(...)` or `noisy_max(...)`. A node without one can only be fitted.
        title: a longer name to show, kept by the file formats that have one.
        position: (x, y) in a drawing, likewise.
    """

    name: str
    states: tuple[Label, ...]
    parents: tuple[str, ...]
    table: Any
    title: str | None
    position: tuple[float, float] | None
    _checked: bool

    def __init__(
        self,
        name: str,
        states: Sequence[Label],
        parents: Sequence[str] = (),
        table: Any = None,
        *,
        title: str | None = None,
        position: tuple[float, float] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"A node's name must be text and not empty, but is {name!r}.")
        states = check_states(states, name)
        parents = check_names(parents, f"The parents of {name!r}")
        if table is not None and not isinstance(table, NoisyMax | NoisyOr):
            table = check_rows(table, f"The table of {name!r}")
            if table.ndim != len(parents) + 1 or table.shape[-1] != len(states):
                raise ModelError(
                    f"The table of {name!r} has shape {table.shape}. It needs an axis for each of "
                    f"its {len(parents)} parents, and then one for its {len(states)} states."
                )
        self.__dict__.update(
            name=name,
            states=states,
            parents=parents,
            table=table,
            title=title,
            position=None if position is None else tuple(position),
            _checked=True,
        )

    def replace(self, **changes: Any) -> "Node":
        """A copy with some of the constructor's arguments changed."""
        arguments = ("name", "states", "parents", "table", "title", "position")
        return Node(**{name: getattr(self, name) for name in arguments} | changes)

    def checked(self) -> "Node":
        """This node with its table validated, as one taken from a mapped network is not."""
        return self if self._checked else self.replace()

    def bound_table(self, states: Mapping[str, tuple[Label, ...]]) -> Any:
        """The table, checked against the `states` of the network that the node joins."""
        if isinstance(self.table, NoisyMax | NoisyOr):
            return self.table.bind(self.name, states, self.parents)
        shape = tuple([len(states[name]) for name in (*self.parents, self.name)])
        if self.table is not None and self.table.shape != shape:
            raise ModelError(
                f"The table of {self.name!r} has shape {self.table.shape}. It needs {shape}: an "
                f"axis for each of its parents ({listing(self.parents)}), and then one for its own "
                "states."
            )
        return self.table

    def __repr__(self) -> str:
        parents = f", parents={list(self.parents)}" if self.parents else ""
        return f"Node({self.name!r}, {list(self.states)}{parents})"
