"""One discrete variable with its parents and its conditional table."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import AxisLabels, axis_orders, is_labelled, new_order, tabulate
from jaxshield.model.arrays import check_rows, permute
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
            or `noisy_or(...)` or `noisy_max(...)`. A node without one can only be fitted. A
            Series, a frame or a dictionary is read by its labels, and a state of the node that
            it leaves out has probability 0.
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
    _parent_states: AxisLabels | None = None
    """The order in which `table` has each parent's states, where that is known."""
    _labelled: bool = False
    """Whether those labels came with the table, and not from a network that the node was in."""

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
        parent_states = None
        if isinstance(table, NoisyMax | NoisyOr):
            table, parent_states = table.without_labels(name, states, parents)
        elif table is not None:
            what = f"The table of {name!r}"
            if is_labelled(table):
                axes = {**dict.fromkeys(parents), name: states}
                table, labels = tabulate(table, axes, what, fill=0)
                parent_states = labels[:-1]
            table = check_rows(table, what)
            if table.ndim != len(parents) + 1 or table.shape[-1] != len(states):
                raise ModelError(
                    f"{what} has shape {table.shape}. It needs an axis for each of "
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
            _parent_states=parent_states,
            _labelled=parent_states is not None,
        )

    def replace(self, **changes: Any) -> "Node":
        """A copy with some of the constructor's arguments changed.

        The table follows parents or states that are given in another order, so the model stays
        the same. New names or labels take the places of the old ones.
        """
        fields = ("name", "states", "parents", "table", "title", "position")
        arguments = {name: getattr(self, name) for name in fields} | changes
        if "table" in changes or self.table is None:
            return Node(**arguments)
        new = Node(arguments["name"], arguments["states"], arguments["parents"])
        parents = new_order(self.parents, new.parents, f"The parents of {self.name!r}")
        states = new_order(self.states, new.states, f"The states of {self.name!r}")
        table, known = self.table, self._parent_states
        if isinstance(table, NoisyMax | NoisyOr):
            table = table.rearranged(parents, self.states, new.states, states)
        else:
            table = permute(table, {-1: states})
            table = table if parents is None else table.transpose(*parents, len(parents))
        node = Node(**arguments | {"states": new.states, "parents": new.parents, "table": table})
        if known is not None and len(known) == len(new.parents):
            known = known if parents is None else tuple(known[parent] for parent in parents)
            node.__dict__.update(_parent_states=known, _labelled=self._labelled)
        return node

    def checked(self) -> "Node":
        """This node with its table validated, as one taken from a mapped network is not."""
        return self if self._checked else self.replace()

    def bound_table(self, states: Mapping[str, tuple[Label, ...]]) -> Any:
        """The table, checked against and ordered by the `states` of the network that it joins."""
        table, orders = self.table, {}
        if table is None:
            return None
        if self._parent_states is not None:
            axes = {parent: states[parent] for parent in self.parents}
            what = f"The table of {self.name!r}"
            orders = axis_orders(self._parent_states, axes, what, renaming=not self._labelled)
        if isinstance(table, NoisyMax):
            return table.with_rows(orders).bind(self.name, states, self.parents)
        if isinstance(table, NoisyOr):
            return table.bind(self.name, states, self.parents)
        shape = tuple([len(states[name]) for name in (*self.parents, self.name)])
        if table.shape != shape:
            raise ModelError(
                f"The table of {self.name!r} has shape {table.shape}. It needs {shape}: an "
                f"axis for each of its parents ({listing(self.parents)}), and then one for its own "
                "states."
            )
        return permute(table, orders) if orders else table

    def __repr__(self) -> str:
        parents = f", parents={list(self.parents)}" if self.parents else ""
        return f"Node({self.name!r}, {list(self.states)}{parents})"
