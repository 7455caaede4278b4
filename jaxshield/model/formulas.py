"""Tables that a Python function fills in, a row at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, TooLarge
from jaxshield.model.alignment import Labels
from jaxshield.model.arrays import MOST_ENTRIES, check_rows
from jaxshield.model.bands import values_of
from jaxshield.model.labels import LabelIndex, plain, value_key
from jaxshield.tracing import Array, is_traced, namespace

_MOST_ROWS = 2**22
"""The most rows that a formula fills. Each is one call in Python."""


@dataclass(frozen=True, repr=False)
class Formula:
    """What `formula` returns. A network turns it into an array once the states are known."""

    function: Callable[..., Any]
    values: bool
    arguments: tuple[int, ...] | None = None
    """The parent that each argument takes, if the parents have been reordered."""

    def __repr__(self) -> str:
        return f"formula({getattr(self.function, '__name__', '...')})"

    def without_labels(
        self, name: str, states: Labels, parents: Sequence[str]
    ) -> tuple["Formula", None]:
        """As for `NoisyMax`. A formula has nothing to put in order."""
        return self, None

    def rearranged(
        self, parents: list[int] | None, old: Labels, new: Labels, states: list[int] | None
    ) -> "Formula":
        """As for `NoisyMax`. A formula goes by the labels of states, and not by their order."""
        if parents is None:
            return self
        before = self.arguments or range(len(parents))
        return replace(self, arguments=tuple(map(parents.index, before)))

    def bind(self, name: str, states: Mapping[str, Labels], parents: Sequence[str]) -> Array:
        """The table, (*parents' states, states), from one call of the function for each row."""
        shape, index = [len(states[parent]) for parent in parents], LabelIndex(states[name])
        rows, size = math.prod(shape), len(states[name])
        if rows > _MOST_ROWS or rows * size > MOST_ENTRIES:
            raise TooLarge(
                f"The formula of {name!r} would fill {rows:,} rows of {size:,} entries, and the "
                f"limits are {_MOST_ROWS:,} rows and {MOST_ENTRIES:,} entries. Use k_of_n or "
                "noisy_or, or combine a few parents at a time in nodes of their own."
            )
        table, traced, codes = np.zeros((rows, size)), [], {}
        for row, given in enumerate(product(*[self._inputs(name, p, states[p]) for p in parents])):
            try:
                result = self.function(*[given[n] for n in self.arguments or range(len(given))])
                if type(result) in (list, np.ndarray) and np.ndim(result):
                    raise ModelError("It returned a list. Return {label: probability}, or a label.")
                for label, chance in result.items() if hasattr(result, "items") else [(result, 1)]:
                    if (key := value_key(plain(label))) not in codes:
                        (codes[key],) = index.positions([label], name, "It returned")
                    if is_traced(chance):
                        traced.append((row, codes[key], chance))
                    else:
                        table[row, codes[key]] += chance
            except Exception as error:
                case = ", ".join(f"{p}={x!r}" for p, x in zip(parents, given, strict=True))
                cause = error if isinstance(error, ModelError) else repr(error)
                raise ModelError(
                    f"The formula of {name!r} failed given {case or 'no parents'}. {cause}"
                ) from error
        if traced:
            at, code, chances = zip(*traced, strict=True)
            xp = namespace(*chances)
            table = xp.asarray(table).at[np.array(at), np.array(code)].add(xp.stack(chances))
        return check_rows(table.reshape(*shape, size), f"The formula of {name!r}")

    def _inputs(self, name: str, parent: str, states: Labels) -> Sequence[Any]:
        """What the function is passed for each state of a parent: its label or its value."""
        if (inputs := values_of(states) if self.values else states) is None:
            raise ModelError(
                f"The formula of {name!r} takes values, but {parent!r} has none. Give it values=."
            )
        return inputs


def formula(function: Callable[..., Any], *, values: bool = False) -> Formula:
    """A table that a function fills in, once for each joint state of the parents.

    The function is called when a network is built, which keeps only the table, (*parents' states,
    states).

    Args:
        function: takes the parents' labels, in their order. Returns a label, a number in one of the
            node's bands, or `{label: probability}`, where states left out have probability 0.
        values: pass the parents' values, such as the middles of their bands, in place of labels.

    Example:
        >>> coins = [js.Node(name, [0, 1], table=[0.5, 0.5]) for name in "AB"]
        >>> total = js.Node("Total", [0, 1, 2], ["A", "B"], js.formula(lambda a, b: a + b))
        >>> js.marginals(js.Network([*coins, total]))["Total"].round(2).tolist()
        [0.25, 0.5, 0.25]
    """
    if not callable(function):
        raise ModelError(f"formula takes a function of the parents' labels, not {function!r}.")
    return Formula(function, values)
