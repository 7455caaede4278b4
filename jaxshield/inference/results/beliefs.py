"""The marginals of several nodes, packed in one array and found by name."""

from collections.abc import Iterator, Mapping
from copy import copy
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxshield.collector import collector_paused
from jaxshield.display import MOST_ITEMS, Bar, Sheet, clip, first, more, short_probability, some
from jaxshield.engine.types import Task
from jaxshield.errors import ModelError
from jaxshield.evidence.row_index import NO_INDEX, RowIndex
from jaxshield.inference.results.pytree import result, static
from jaxshield.lowering.graphs import Model
from jaxshield.model.bands import bands_of, values_of
from jaxshield.model.findings import shown_findings
from jaxshield.model.labels import AnyOf, Label
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, namespace

if TYPE_CHECKING:
    import pandas as pd

    from jaxshield.inference.shortcut import Shortcut

_CASES_SHOWN = 5
"""The most rows of a table that a printed result shows."""


class Selection:
    """The nodes that were asked for, and where each lies in a packed array of their marginals.

    This is the static part of a `Marginals`.

    Attributes:
        numbers: those nodes, in the order asked for.
        spans: each one's slice of the packed array, by name.
        task: the engine's task for their marginals.
        findings: the network's findings as text, for printing.
        row_index: the index of the frame that is answered.
    """

    row_index = NO_INDEX
    shortcut: "Shortcut | None" = None
    """The quick way to answer one case, once `marginals` has found one."""

    @collector_paused()
    def __init__(self, variables: Variables, numbers: tuple[int, ...], findings: str = "") -> None:
        self.variables, self.numbers, self.findings = variables, numbers, findings
        self.task = Task("marginals", tuple([(number,) for number in numbers]))
        stops = accumulate([variables.sizes[number] for number in numbers])
        self.spans = {
            variables.names[number]: slice(stop - variables.sizes[number], stop)
            for number, stop in zip(numbers, stops, strict=True)
        }

    def for_rows(self, index: "pd.Index | None") -> "Selection":
        """This selection for the answers to a frame with that index."""
        if index is None:
            return self
        selection = copy(self)
        selection.row_index = RowIndex(index)
        return selection

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "shortcut": None}

    def __hash__(self) -> int:
        return hash(self.numbers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Selection) and all(
            getattr(self, part) == getattr(other, part)
            for part in ("variables", "numbers", "findings", "row_index")
        )

    @staticmethod
    def of(model: Model, nodes: Any) -> "Selection":
        """The selection of a name, a list of names, or with None all nodes.

        The model keeps that of all nodes and the latest other, so repeated calls find their
        shortcut.
        """
        variables = model.variables
        numbers = None if nodes is None else tuple(dict.fromkeys(variables.select(nodes)))
        last = model.memo.get(slot := "all nodes" if nodes is None else "some nodes")
        if last is None or (numbers is not None and last.numbers != numbers):
            chosen = tuple(range(len(variables))) if numbers is None else numbers
            last = model.memo[slot] = Selection(variables, chosen, shown_findings(model))
        return last


@result
class Marginals(Mapping[str, Array]):
    """Posterior distributions by node name, as a read-only mapping.

    `m[name]` is an array in state order, (states,) for one case and (rows, states) for a table.
    `m[name, label]` is the probability of one state: a number, or (rows,). For a node with bands, a
    number in place of the label stands for its band. `m[name, one_of(labels)]` is the probability
    of any of several states.

    Attributes:
        packed: all of them side by side in the order of iteration, (entries,) or (rows, entries).
        log_evidence: ln P(evidence given the findings): a number, or (rows,).
        exact: whether the answer is exact.
        selection: the layout of `packed`. `selection.spans[name]` is a node's slice of it.
    """

    selection: Selection = static()
    packed: Array
    log_evidence: Array
    exact: bool = static()

    def __getitem__(self, key: Any) -> Array:
        try:
            span = self.selection.spans.get(key)
        except TypeError:
            raise _bad_key(key) from None
        if span is not None:
            return self.packed[span] if self.packed.ndim == 1 else self.packed[..., span]
        if isinstance(key, tuple) and len(key) != 2:
            raise _bad_key(key)
        if not isinstance(key, tuple):
            return self[self._name(key)]
        variables, name = self.selection.variables, self._name(key[0])
        number, label = variables.numbers[name], key[1]
        if not isinstance(label, AnyOf):
            return self[name][..., variables.code(number, label, ModelError)][()]
        return self[name][..., np.array(variables.codes(number, label, ModelError))].sum(axis=-1)

    def _name(self, name: Any) -> str:
        """The name as the model spells it."""
        variables = self.selection.variables
        if (name := variables.names[variables.number(name)]) not in self.selection.spans:
            raise ModelError(f"The marginal of {name!r} was not asked for. Add it to nodes=.")
        return name

    def mean(self, name: str) -> Array:
        """The expectation of a node's `values`: one number, or (rows,). It may be traced."""
        return self._moments(name)[0]

    def std(self, name: str) -> Array:
        """The standard deviation of a node's `values`, in the shape of `mean`.

        A band counts as its value alone, so the spread within bands is not part of it.
        """
        return self._moments(name)[1]

    def _moments(self, name: str) -> tuple[Array, Array]:
        """The mean and the standard deviation of a node's values."""
        name = self._name(name)
        probabilities, states = self[name], self.states(name)
        if (given := values_of(states)) is None:
            why = "its labels are not numbers" if bands_of(states) is None else "a band is infinite"
            raise ModelError(
                f"{name!r} has no mean, as {why}. Give the node values=, a number for each state."
            )
        xp = namespace(probabilities)
        # Measured from the most probable value, a small spread survives a large mean.
        values = xp.asarray(given, float if xp is np else probabilities.dtype)
        mode = values[probabilities.argmax(axis=-1)]
        gaps = values - mode[..., None]
        shift = (probabilities * gaps).sum(axis=-1)
        variance = (probabilities * (gaps - shift[..., None]) ** 2).sum(axis=-1)
        # The root of 0 has no derivative, which must not spoil those of other rows.
        root = xp.where(variance == 0, 0, xp.sqrt(xp.where(variance == 0, 1, variance)))
        return mode + shift, root[()]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Mapping) or self.keys() != other.keys():
            return False
        return all(np.array_equal(self[name], other[name]) for name in self)

    def __contains__(self, name: object) -> bool:
        return name in self.selection.spans

    def get(self, name: str, default: Any = None) -> Any:
        """`m[name]`, or `default` if that node was not asked for."""
        return self[name] if name in self.selection.spans else default

    def __iter__(self) -> Iterator[str]:
        return iter(self.selection.spans)

    def __len__(self) -> int:
        return len(self.selection.spans)

    def states(self, name: str) -> tuple[Label, ...]:
        """The labels along the last axis of `m[name]`."""
        return self.selection.variables[name]

    @property
    def index(self) -> "pd.Index | None":
        """The index of the pandas frame that these answer, if they do."""
        return self.selection.row_index.of(len(self.packed)) if self.packed.ndim == 2 else None

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each case, and a column for each (node, state)."""
        import pandas as pd

        pairs = [(name, label) for name in self for label in self.states(name)]
        columns = pd.MultiIndex.from_tuples(pairs, names=["node", "state"])
        return pd.DataFrame(np.atleast_2d(self.packed), self.index, columns)

    def _title(self) -> str:
        facts = {"nodes": len(self), **self._facts()}
        if self.selection.findings:
            facts["given the findings"] = self.selection.findings
        return f"Marginals({', '.join(f'{what}: {value}' for what, value in facts.items())})"

    def _sheet(self) -> Sheet:
        """A row a state, and a column for each of the first cases."""
        if not isinstance(self.packed, np.ndarray):
            return Sheet(self._title())
        cases = np.atleast_2d(self.packed)
        heads = [f"row {row}" for row in range(len(cases[:_CASES_SHOWN]))]
        rows: list[list[str | Bar]] = []
        for name, span in first(self.selection.spans.items()):
            states, values = self.states(name), cases[:_CASES_SHOWN, span].T
            for place, state in enumerate(states[:MOST_ITEMS]):
                rows.append([clip(name) * (not place), clip(state), *map(Bar, values[place])])
            for text in more(len(states), "", MOST_ITEMS):
                rows.append(["", text, *[""] * len(heads)])
        header = ["node", "state", *(heads if self.packed.ndim > 1 else ["probability"])]
        notes = more(len(self), "nodes") + more(len(cases), "rows: see .to_frame()", _CASES_SHOWN)
        return Sheet(self._title(), header, rows, notes)

    def __repr__(self) -> str:
        if not isinstance(self.packed, np.ndarray) or self.packed.ndim > 1:
            return self._title()
        rows = []
        for name in first(self):
            pairs = zip(self.states(name), self[name].tolist(), strict=True)
            rows.append(
                [clip(name), some([f"{clip(s, 28)}: {short_probability(p)}" for s, p in pairs])]
            )
        return Sheet(self._title(), (), rows, more(len(self), "nodes")).text()

    def __str__(self) -> str:
        return self._sheet().text() if np.ndim(self.packed) > 1 else repr(self)

    def _repr_html_(self) -> str:
        return self._sheet().html()

    def _facts(self) -> dict[str, Any]:
        """What the printed form says beside the number of nodes."""
        shape: Any = getattr(self.packed, "shape", ())
        rows = {"rows": shape[0]} if len(shape) > 1 else {}
        return rows if self.exact else {**rows, "exact": False}


def _bad_key(key: Any) -> ModelError:
    return ModelError(f"Marginals are indexed as m[name] or m[name, label], not by {key!r}.")
