"""The posterior distribution of several nodes together."""

import math
from itertools import product
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxshield.display import Sheet, clip, first, more, probability_text
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.types import Task
from jaxshield.errors import ModelError, TooLarge, listing
from jaxshield.evidence.row_index import RowIndex
from jaxshield.inference.advice import OBSERVE, advises, fewer_nodes
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, check_model
from jaxshield.inference.results.pytree import result, static
from jaxshield.lowering.graphs import Model
from jaxshield.model.findings import given_findings, shown_findings
from jaxshield.model.labels import check_distinct
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced

if TYPE_CHECKING:
    import pandas as pd


@result
class Joint:
    """The posterior of several nodes together.

    `j[label, label, ...]`, with a label or `one_of(labels)` for each node, is the probability of
    that joint state: a number, or (rows,). `np.asarray(j)` is `j.values`.

    Attributes:
        states: `{name: labels}` for the axes of `values`, in order.
        values: the table, (states of the first node, of the second, ...), after a leading axis of
            rows if the evidence was a table.
        log_evidence: ln P(evidence given the findings): a number, or (rows,).
        exact: whether the answer is exact.
    """

    states: Variables = static()
    values: Array
    log_evidence: Array
    exact: bool = static()
    _row_index: RowIndex = static()
    _findings: str = static()

    @property
    def names(self) -> tuple[str, ...]:
        """The node of each axis."""
        return self.states.names

    def __getitem__(self, labels: Any) -> Array:
        labels = labels if isinstance(labels, tuple) else (labels,)
        if len(labels) != len(self.names):
            raise ModelError(
                f"An entry takes one label for each of {listing(self.names)}, not {labels!r}. "
                "To index by position, use .values."
            )
        codes = [self.states.codes(axis, label, ModelError) for axis, label in enumerate(labels)]
        return self.values[(..., *np.ix_(*codes))].sum(axis=tuple(range(-len(codes), 0)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    @property
    def index(self) -> "pd.Index | None":
        """The index of the pandas frame that this answers, if it does."""
        return self._row_index.of(len(self.values)) if self.values.ndim > len(self.names) else None

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each case, and a column for each joint state."""
        import pandas as pd

        columns = pd.MultiIndex.from_product(list(self.states.values()), names=self.names)
        return pd.DataFrame(np.reshape(self.values, (-1, len(columns))), self.index, columns)

    def __repr__(self) -> str:
        title = f"Joint([{listing(self.names)}], shape: {np.shape(self.values)})"
        return Sheet(title, notes=given_findings(self._findings)).text()

    def __str__(self) -> str:
        if is_traced(self.values) or self.values.ndim > len(self.names):
            return repr(self)
        cells = zip(product(*self.states.values()), np.ravel(self.values), strict=True)
        rows = [[*map(clip, labels), probability_text(value, 6)] for labels, value in first(cells)]
        header = [*map(clip, self.names), "probability"]
        notes = more(self.values.size, "joint states") + given_findings(self._findings)
        return Sheet("", header, rows, notes).text()


@advises(nodes=lambda given: fewer_nodes(given) and "name fewer nodes", evidence=OBSERVE)
def joint(
    net: Model,
    nodes: Any,
    evidence: Any = None,
    *,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Joint:
    """The joint posterior of `nodes`, with an axis for each in the order given.

    Works under `jax.jit`, `vmap` and `grad`. The other arguments are those of `marginals`.

    Returns:
        A `Joint`, whose `.values` is (*states) for one case and (rows, *states) for a table.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> pair = js.joint(net, ["Rain", "Wet"])
        >>> pair.values.round(3)
        array([[0.18, 0.02],
               [0.08, 0.72]])
        >>> print(pair["no", "yes"].round(3))
        0.08
    """
    model = check_model(net)
    numbers = model.variables.select(nodes)
    names = [model.names[number] for number in numbers]
    check_distinct(names, "The nodes of a joint")
    if not names:
        raise ModelError("A joint needs at least one node. Name some in a list.")
    states = Variables({name: model.variables[name] for name in names})
    query = Query(model, evidence, numbers, options, kept=numbers)
    entries, limit = math.prod(states.sizes), query.options.memory_limit or default_limit()
    if 8 * entries > limit:
        raise TooLarge(
            f"The joint of these {len(names)} nodes has 10^{math.log10(entries):.1f} entries, more "
            f"than fit in {limit:.3g} bytes. Ask for fewer nodes, raise memory_limit, or use "
            "sample or most_probable."
        )
    solved = query.run(Task("marginals", (numbers,)))
    values = query.possible_values(solved, impossible).T.reshape(query.rows.length, *states.sizes)
    log_evidence = query.log_evidence(solved.log_mass)
    return Joint(
        states,
        query.unbatch(values),
        log_evidence,
        query.lowered.exact,
        RowIndex(query.index),
        shown_findings(model),
    )
