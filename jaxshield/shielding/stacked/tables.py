"""Reading and checking the tables of a batch of problems."""

import math
from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from jaxshield.engine.runtime.machine import this_machine
from jaxshield.errors import ModelError, TooLarge, listing
from jaxshield.model.alignment import Labels, is_labelled, is_pandas, label_order, tabulate
from jaxshield.model.arrays import as_array, check_rows
from jaxshield.model.constraints import Constraint
from jaxshield.model.labels import check_distinct
from jaxshield.model.network import Network
from jaxshield.model.sharing import seal
from jaxshield.shielding.groups.base import Base
from jaxshield.tracing import concrete, is_traced

_SHAPE = attrgetter("parents", "findings", "unsatisfiable", "helpers", "shielded")
"""The fields of a structure, beside names and states, that the networks of a stack must share."""
_COPIES = 3
"""The copies of the tables that exist while they are checked."""


class TableStack(NamedTuple):
    """Networks that differ only in some tables.

    Attributes:
        net: the first of them.
        tables: `{node: (problems, *the shape of its table)}`, checked and read-only.
        labels: of the problems, if the tables had any.
        listed: the networks, if they came as a list. `tables` then has only what shields need.
    """

    net: Network
    tables: dict[int, np.ndarray]
    labels: Labels | None
    listed: Sequence[Network] = ()

    @property
    def problems(self) -> int:
        """The number of problems."""
        return len(next(iter(self.tables.values())))

    def network(self, problem: int) -> Network:
        """The network of one problem. It has copies, so as not to keep the stack alive."""
        if self.listed:
            return self.listed[problem]
        net, tables = self.net, list(self.net.tables)
        for node, stack in self.tables.items():
            tables[node] = seal(stack[problem].copy())
        fields = {"structure": net.structure, "constraints": net.constraints}
        return Network._trusted(
            tables=tuple(tables), _checked=net.structure.shielded is None, **fields
        )

    def title(self, problem: int) -> str:
        """The words that an error about one problem starts with."""
        return listed_title(problem) if self.listed else _title(problem, self.labels)


def listed_title(number: int) -> str:
    """The words that an error about one network of a list starts with."""
    return f"Network {number} (counted from 0)"


def stack_of(nets: Sequence[Any]) -> TableStack | None:
    """Networks as a stack, if they are valid and differ in ordinary tables alone."""
    if not all(isinstance(net, Network) and net._checked is True for net in nets):
        return None
    first = nets[0]
    if not first.constraints or not all(_alike(net, first) for net in nets):
        return None
    if any(type(table) is not np.ndarray for net in nets for table in net.tables):
        return None
    base = Base.of(first)
    needed = base.above([*base.fixed, *[group.members[0] for group in base.groups]])
    tables = {node: np.array([net.tables[node] for net in nets]) for node in sorted(needed)}
    return TableStack(first, tables, None, nets)


def _alike(net: Network, other: Network) -> bool:
    """Whether they pose problems of one shape. This is far quicker than comparing structures."""
    a, b = net.structure, other.structure
    same = a.variables.names == b.variables.names and a.variables.states == b.variables.states
    if not same or _SHAPE(a) != _SHAPE(b) or len(net.constraints) != len(other.constraints):
        return False
    return net.constraints == other.constraints or all(
        a.nodes == b.nodes and not is_traced(a.table) and np.array_equal(a.table, b.table)
        if isinstance(a, Constraint) and isinstance(b, Constraint)
        else a == b
        for a, b in zip(net.constraints, other.constraints, strict=True)
    )


def read_stack(net: Network, tables: Any) -> TableStack:
    """A stack from a network and the caller's `{name: tables}`, checked and in one order."""
    if not isinstance(tables, Mapping) or not tables:
        raise ModelError(
            "tables must be {name: array} for at least one node. Each array has an axis of "
            "problems, and then the axes of that node's table."
        )
    nodes = net.variables.select(tables)
    check_distinct([net.names[node] for node in nodes], "The names in tables")
    read = {n: _read(net, n, values) for n, values in zip(nodes, tables.values(), strict=True)}
    counts = {net.names[node]: len(array) for node, (array, _) in read.items()}
    if len(set(counts.values())) > 1:
        found = listing(f"{count} for {name}" for name, count in counts.items())
        raise ModelError(f"The tables differ in their number of problems: {found}. Give all alike.")
    if (needed := 8 * _COPIES * sum(x.size for x, _ in read.values())) > this_machine().free:
        raise TooLarge(
            f"Checking these tables takes {needed:.3g} bytes, more than is free. "
            "Pass fewer problems at a time."
        )
    labels = next((given for _, given in read.values() if given is not None), None)
    stacks = {
        node: _checked(_in_order(array, given, labels, net.names[node]), net.names[node], labels)
        for node, (array, given) in read.items()
    }
    if all(counts.values()):
        nodes = list(net.nodes)
        for node, stack in stacks.items():
            nodes[node] = nodes[node].replace(table=stack[0])
        net = net.replace(nodes=nodes)
    return TableStack(net, stacks, labels)


def _read(net: Network, node: int, values: Any) -> tuple[np.ndarray, Labels | None]:
    """One node's tables with their axes and states in the network's order, and their labels."""
    family = [net.names[n] for n in (*net.structure.parents[node], node)]
    what, labels = f"The stack of tables of {family[-1]!r}", None
    if isinstance(values, Mapping):
        raise ModelError(
            f"{what} is a dictionary, whose keys could be problems or states. "
            "Give a list with a table for each problem, a frame or an array."
        )
    if is_labelled(values):
        axis = _axis_of_problems(values, family)
        if hasattr(values, "coords") and axis in values.dims and axis not in values.indexes:
            values = values.assign_coords({axis: np.arange(values.sizes[axis])})
        axes = {axis: None, **{name: net.variables[name] for name in family}}
        values, (labels, *_) = tabulate(values, axes, what, fill=0)
    # An array keeps its type, which says how far rounding may have moved the sum of a row.
    if is_traced(values := values if hasattr(values, "dtype") else as_array(values, what)):
        raise ModelError(f"{what} is traced. shield_many needs ordinary values.")
    array = np.asanyarray(values)
    shape = tuple([len(net.variables[name]) for name in family])
    if array.shape[1:] != shape:
        raise ModelError(
            f"{what} has shape {array.shape}. It needs (problems, {listing(shape, len(shape))}): "
            f"an axis of problems, and then one for each of {listing(family)}."
        )
    return array, labels


def _axis_of_problems(values: Any, family: list[str]) -> Any:
    """The name of the axis of problems in a frame, Series or DataArray.

    It is the first level that is not named for a node. Without one, it is a name that no node has.
    """
    names: list[Hashable] = list(values.dims) if hasattr(values, "coords") else []
    if is_pandas(values):
        names = [name for index in values.axes for name in index.names]
    spare = "problem" + "_" * max(len(name) for name in family) * ("problem" in family)
    return next((name for name in names if name not in (None, "state", *family)), spare)


def _in_order(
    array: np.ndarray, given: Labels | None, wanted: Labels | None, name: str
) -> np.ndarray:
    """An array whose problems have the labels `given`, with them in the order `wanted`."""
    if wanted is None or given == wanted:
        return array
    what = f"The stack of tables of {name!r}"
    if given is None and set(wanted) != set(given := tuple(range(len(array)))):
        raise ModelError(
            f"{what} has no labels for its problems, but another has. Label all, or none."
        )
    return array[label_order(given, "problem", wanted, what)]


def _checked(array: np.ndarray, name: str, labels: Labels | None) -> np.ndarray:
    """`check_rows` on all tables at once. If it fails, bisection finds the first faulty one."""
    if not len(array):
        return array
    if (checked := _valid(array)) is not None:
        return checked
    low, high = 0, len(array)
    while high - low > 1:
        middle = math.ceil((low + high) / 2)
        low, high = (low, middle) if _valid(array[low:middle]) is None else (middle, high)
    check_rows(array[low], f"{_title(low, labels)}: The table of {name!r}")
    return concrete(check_rows(array, f"The stack of tables of {name!r}"))


def _valid(array: np.ndarray) -> np.ndarray | None:
    try:
        return concrete(check_rows(array, ""))
    except ModelError:
        return None


def _title(problem: int, labels: Labels | None) -> str:
    if labels is None:
        return f"Problem {problem} (counted from 0)"
    return f"Problem {labels[problem]!r}"
