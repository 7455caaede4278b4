"""One discrete variable with its parents and its conditional table."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import AxisLabels, axis_orders, is_labelled, new_order, tabulate
from jaxshield.model.arrays import check_rows, permute, table_size, table_to_vector, vector_to_table
from jaxshield.model.bands import Bands, bands_of, inherit_numbers, numeric_states, values_of
from jaxshield.model.details import Details
from jaxshield.model.experience import Experience, by_link, check_experience
from jaxshield.model.formulas import Formula
from jaxshield.model.frozen import Frozen
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import Label, as_tuple, check_names
from jaxshield.model.noisy import NoisyMax, NoisyOr
from jaxshield.model.records import Mask


class Node(Frozen):
    """A variable of a Bayesian network.

    Args:
        name: text, unique in its network.
        states: its labels in order: text, integers or booleans. Or `Bands`, for a measurement.
        parents: the names of its parents.
        table: P(node | parents), (*parents' states, states): an axis for each parent in order, and
            then one for the node. Or what `noisy_or`, `noisy_max`, `k_of_n` or `formula` returns. A
            node without a table can only be fitted. A Series, a frame or a dictionary is read by
            its labels, and a state of the node that it leaves out has probability 0. Nodes that are
            given the same NumPy array, or one another's table, share one read-only copy.
        title: a longer name to show, kept by the file formats that have one.
        position: (x, y) in a drawing, likewise.
        values: (states,): a number for each state, for means and deviations. By default the middles
            of finite bands, or labels that are numbers.
        experience: the number of cases that each row of the table counts as in `update`: one
            number, or an array (*parents' states). A noisy table may instead have a vector with a
            number for each row of each link in turn, and then one for the leak.
        details: what else a model file says of the node, kept for saving it again.

    Attributes:
        name, title, position, details: as in the arguments.
        states, parents: tuples of labels and of names.
        table: a read-only float64 array (*parents' states, states), a noisy table, a gate or None.
            A formula becomes an array when the node joins a network. There a noisy table has the
            `links`, `leak` and `order` of `noisy_max`, and a gate has the `k` of `k_of_n`.
        bands: the `Bands` that the states stand for, or None.
        values: a tuple with a number for each state, or None.
        experience: an array as in the argument, or None.

    Example:
        >>> table = {"yes": {"wet": 0.9, "dry": 0.1}, "no": {"dry": 1}}
        >>> grass = js.Node("Grass", ["wet", "dry"], ["Rain"], table)
        >>> grass.table.tolist()
        [[0.9, 0.1], [0.0, 1.0]]
        >>> grass.replace(states=["dry", "wet"]).table.tolist()
        [[0.1, 0.9], [1.0, 0.0]]
    """

    name: str
    states: tuple[Label, ...]
    parents: tuple[str, ...]
    table: Any
    title: str | None
    position: tuple[float, float] | None
    details: Details | None = None
    _checked: bool
    _experience: Experience | None = None
    _parent_states: AxisLabels | None = None
    """The order in which `table` has each parent's states, where that is known."""
    _labelled: bool = False
    """Whether the user gave `_parent_states` with the table, so that they must match a network's.

    Otherwise they come from a network that the node was in, and may since have been renamed.
    """
    _fitted_zeros: Mask | None = None
    """The entries of `table_to_vector(table)` that a fit left at 0."""
    _former_states: tuple[Label, ...] | None = None
    """The states in their original order, if `replace` has reordered them."""

    def __init__(
        self,
        name: str,
        states: Sequence[Label] | Bands,
        parents: Sequence[str] = (),
        table: Any = None,
        *,
        title: str | None = None,
        position: tuple[float, float] | None = None,
        values: Any = None,
        experience: Any = None,
        details: Details | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ModelError(f"A node's name must be text and not empty, but is {name!r}.")
        states = numeric_states(states, name, values)
        parents = check_names(parents, f"The parents of {name!r}")
        parent_states = None
        if isinstance(table, (NoisyMax, NoisyOr, KOfN, Formula)):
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
        if position is not None:
            position = as_tuple(position, f"The position of {name!r}")
        self.__dict__.update(
            name=name,
            states=states,
            parents=parents,
            table=table,
            title=title,
            position=position,
            _checked=True,
            _parent_states=parent_states,
            _labelled=parent_states is not None,
        )
        if experience is not None:
            self.__dict__["_experience"] = check_experience(experience, name, parents, table)
        if details is not None:
            self.__dict__["details"] = details

    @property
    def bands(self) -> Bands | None:
        """The intervals that the states stand for, if they do."""
        return bands_of(self.states)

    @property
    def values(self) -> tuple[float, ...] | None:
        """A number for each state, or None if there are neither given nor default ones."""
        return values_of(self.states)

    @property
    def experience(self) -> np.ndarray | None:
        """The cases that each row counts as. A noisy table may have them link by link."""
        return None if self._experience is None else self._experience.counts

    def replace(self, **changes: Any) -> "Node":
        """A copy with some of the constructor's arguments changed.

        The table follows parents or states that are given in another order, so the model stays
        the same. New names or labels take the places of the old ones. A network refuses a table
        without labels over a node whose states were moved, as it may be meant for either order.
        Bands, values and experience stay for as long as they fit the states and the rows.
        """
        if "states" in changes or "values" in changes:
            states = numeric_states(changes.get("states", self.states), self.name)
            states = inherit_numbers(self.states, states)
            if "values" in changes:
                states = bands_of(states) or tuple(states)
            changes["states"] = states
        node, former = self._replaced(changes), self._former_states or self.states
        if self._experience is not None and "experience" not in changes:
            node.__dict__.update(_experience=self._experience_for(node, "table" in changes))
        # Remember the first order of the states, in their present labels, if it differs.
        if set(node.states) != set(self.states):
            if len(node.states) != len(self.states):
                return node
            renamed = dict(zip(self.states, node.states, strict=True))
            former = tuple([renamed[state] for state in former])
        if former != node.states:
            node.__dict__.update(_former_states=former)
        return node

    def _experience_for(self, node: "Node", new_table: bool) -> Experience | None:
        """This node's experience for its changed copy `node`, or None if that has other rows."""
        if (known := self._experience) is None or len(node.parents) != len(self.parents):
            return None
        if set(node.parents) == set(self.parents):
            known = known.reordered(self.parents, node.parents, self.table)
        elif new_table:
            return None
        if hasattr(node.table, "shape") and known.counts.ndim:
            return known if known.counts.shape == node.table.shape[:-1] else None
        stays = not (new_table and known.counts.ndim) or by_link(known.counts, node.table)
        return known if stays else None

    def _replaced(self, changes: dict[str, Any]) -> "Node":
        """The copy for `replace`. Without a new table, the old one follows parents and states."""
        fields = ("name", "states", "parents", "table", "title", "position", "details")
        arguments = {name: getattr(self, name) for name in fields} | changes
        if "table" in changes or self.table is None:
            node = Node(**arguments)
            if node.table is self.table:
                node.__dict__.update(_fitted_zeros=self._fitted_zeros)
            return node
        new = (
            Node(arguments["name"], arguments["states"], arguments["parents"]) if changes else self
        )
        states = new_order(self.states, new.states, f"The states of {self.name!r}")
        if isinstance(self.table, KOfN):
            gate = self.table.moved(self.parents, new.parents, states is not None)
            node = Node(**arguments | {"states": new.states, "parents": new.parents, "table": gate})
            before = dict(zip(self.parents, self._parent_states or (), strict=False))
            node.__dict__.update(_parent_states=tuple(map(before.get, new.parents)))
            return node
        parents = new_order(self.parents, new.parents, f"The parents of {self.name!r}")

        def moved(table: Any) -> Any:
            if isinstance(table, NoisyMax | NoisyOr | Formula):
                return table.rearranged(parents, self.states, new.states, states)
            return permute(table, {-1: states}, parents and [*parents, len(parents)])

        table, known = moved(self.table), self._parent_states
        node = Node(**arguments | {"states": new.states, "parents": new.parents, "table": table})
        node.__dict__.update(_fitted_zeros=self._moved_zeros(moved))
        if known is not None and len(known) == len(new.parents):
            known = known if parents is None else tuple(known[parent] for parent in parents)
            node.__dict__.update(_parent_states=known, _labelled=self._labelled)
        return node

    def checked(self) -> "Node":
        """This node with its table validated, which it is not in the result of `jax.tree.map`."""
        return self if self._checked else self.replace()

    def bound_table(self, states: Mapping[str, tuple[Label, ...]]) -> Any:
        """For internal use: the table, checked and ordered by a network's `{name: states}`."""
        if (table := self.table) is None:
            return None
        if type(table) is KOfN:
            return table.bind(self.name, states, self.parents, self._parent_states)
        orders = self._row_orders(states) if self._parent_states else {}
        if isinstance(table, NoisyMax):
            return table.with_rows(orders).bind(self.name, states, self.parents)
        if isinstance(table, (NoisyOr, Formula)):
            return table.bind(self.name, states, self.parents)
        shape = tuple([len(states[name]) for name in (*self.parents, self.name)])
        if table.shape != shape:
            raise ModelError(
                f"The table of {self.name!r} has shape {table.shape}. It needs {shape}: an "
                f"axis for each of its parents ({listing(self.parents)}), and then one for its own "
                "states."
            )
        return permute(table, orders) if orders else table

    def bound_experience(self, states: Mapping[str, tuple[Label, ...]]) -> np.ndarray | None:
        """For internal use: the experience, checked and ordered as `bound_table` is."""
        if self._experience is None:
            return None
        parents = {parent: states[parent] for parent in self.parents}
        try:
            return self._experience.bound(self.name, parents, self.table)
        except ModelError:
            if self._experience.states is None or self._experience.labelled:
                raise
        return None  # It came from a network whose rows were others than those of the new table.

    def bound_zeros(self, states: Mapping[str, tuple[Label, ...]]) -> Mask | None:
        """For internal use: the entries of `bound_table` that a fit left at 0."""
        if self._fitted_zeros is None or not (orders := self._row_orders(states)):
            return self._fitted_zeros
        move = NoisyMax.with_rows if isinstance(self.table, NoisyMax) else permute
        return self._moved_zeros(lambda table: move(table, orders))

    def _row_orders(self, states: Mapping[str, tuple[Label, ...]]) -> Mapping[int, Sequence[int]]:
        """For each parent whose states are in another order now, their former positions."""
        if self._parent_states is None:
            return {}
        axes = {parent: states[parent] for parent in self.parents}
        what = f"The table of {self.name!r}"
        return axis_orders(self._parent_states, axes, what, renaming=not self._labelled)

    def _moved_zeros(self, move: Callable[[Any], Any]) -> Mask | None:
        """The fitted zeros of `move(self.table)`, found by applying `move` to their mask."""
        zeros = self._fitted_zeros
        if zeros is None or zeros.shape != (table_size(self.table),):
            return None
        return Mask.of(table_to_vector(move(vector_to_table(zeros.array(), self.table))) > 0)

    def __repr__(self) -> str:
        parents = f", parents={list(self.parents)}" if self.parents else ""
        return f"Node({self.name!r}, {self.bands or list(self.states)}{parents})"
