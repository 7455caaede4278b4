"""What each finding of a case does to one node's posterior."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from jaxshield.display import MOST_ITEMS, Sheet, clip, first, more, probability_text
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.types import Rows
from jaxshield.inference.advice import OBSERVE, advises
from jaxshield.inference.omission import findings_by_node, omitting
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import Query, check_model, refuse_traced
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.results.named import Named
from jaxshield.inference.results.shown import Shown
from jaxshield.lowering.graphs import Model, solve_model
from jaxshield.model.findings import given_findings
from jaxshield.progress import progress_bar
from jaxshield.segments import chunk_slices
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd

_BYTES_AT_ONCE = 1 << 25
"""The most memory for the copies of rows that are answered together."""
_ROUNDING = {"float64": 1e-13, "float32": 2e-6}
"""For each precision, the relative change of a probability that counts as none."""


class Impact(Shown, Named):
    """What `impact` returns: `{name: array}`, each (states,), or (rows, states) for a table.

    Attributes:
        node: the name of the node whose posterior moves.
        beliefs: its `Marginals` given all the evidence.
        labels: for one case, `{name: label}` of the findings that are states and not likelihoods.
    """

    node: str
    beliefs: Marginals
    labels: dict[str, Any]

    @property
    def index(self) -> "pd.Index | None":
        """The index of the pandas frame that this answers, if it does."""
        return self.beliefs.index

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each case, and a column for each (finding, state)."""
        import pandas as pd

        axes = [list(self), self.beliefs.states(self.node)]
        columns = pd.MultiIndex.from_product(axes, names=["finding", "state"])
        empty = np.empty((len(np.atleast_2d(self.beliefs.packed)), 0))
        values = np.hstack([empty, *map(np.atleast_2d, self.values())])
        return pd.DataFrame(values, self.index, columns)

    def finding(self, name: str) -> str:
        """A finding as text, such as "Fever=yes"."""
        return clip(name) + (f"={clip(self.labels[name], 20)}" if name in self.labels else "")

    def sheet(self, whole: bool = False) -> Sheet:
        """The table that printing shows. With `whole`, no finding or state is left out."""
        title, posterior = f"Impact of each finding on {clip(self.node)}", self.beliefs.packed
        notes = given_findings(self.beliefs.selection.findings)
        if posterior.ndim > 1:
            return Sheet(f"{title}, for {len(posterior):,} rows: see .to_frame()", notes=notes)
        states = self.beliefs.states(self.node)
        most, names = (len(states), list(self)) if whole else (MOST_ITEMS, first(self))
        rows = [["(posterior)", *map(probability_text, posterior[:most])]]
        for name in names:
            shifts = [probability_text(x, signed=True) for x in self[name][:most]]
            rows.append([self.finding(name), *shifts])
        notes = more(len(self), "findings", len(names)) + more(len(states), "states", most) + notes
        return Sheet(title, ["finding", *map(clip, states[:most])], rows, notes)


@advises(evidence=OBSERVE)
def impact(
    net: Model,
    node: str,
    evidence: Any,
    *,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Impact:
    """For each finding, the posterior of `node` minus its posterior without that one finding.

    A finding is what the evidence says of one node: a state or a likelihood. The network's own
    findings hold throughout. Impacts need not add up: of two findings that say the same, each has
    none. The other arguments are those of `marginals`.

    Returns:
        An `Impact`, `{name: array}`. For one case each array is (states of `node`,), and the
        largest comes first. For a table each is (rows, states), and 0 at a blank.

    Example:
        >>> yn = ["yes", "no"]
        >>> flu = js.Node("Flu", yn, table=[0.1, 0.9])
        >>> fever = js.Node("Fever", yn, ["Flu"], [[0.9, 0.1], [0.05, 0.95]])
        >>> cough = js.Node("Cough", yn, ["Flu"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.Network([flu, fever, cough])
        >>> shifts = js.impact(net, "Flu", {"Fever": "yes", "Cough": "no"})
        >>> {name: shift.round(3).tolist() for name, shift in shifts.items()}
        {'Fever': [0.333, -0.333], 'Cough': [-0.303, 0.303]}
    """
    model = check_model(net)
    selection = Selection.of(model, [node])
    query = Query(model, evidence, None, options)
    rows, size = query.rows, model.variables.sizes[selection.numbers[0]]
    refuse_traced("impact", model, rows)
    shown_in = findings_by_node(rows)
    query.check_room(size * (len(shown_in) + 1) + len(shown_in))
    query.prepare(selection.numbers)
    result = query.run(selection.task)
    posterior = concrete(query.possible_values(result, impossible)).T

    # Each pair of a possible row and one of its findings becomes a row without that finding.
    shifts = np.tile(posterior * 0, (len(shown_in), 1, 1))
    has_finding = np.array(list(shown_in.values()), bool).reshape(len(shown_in), rows.length)
    findings, cases = np.nonzero(has_finding & (result.log_mass > -np.inf))
    for span in _chunks(query, rows, len(cases), size):
        reduced = omitting(
            rows.take(cases[span]), list(shown_in), findings[span, None] == range(len(shown_in))
        )
        quiet = replace(query.options, progress=False)
        without = solve_model(model, reduced, selection.task, quiet).values.T
        shift = (whole := posterior[cases[span]]) - without
        # Rounding error must not pass for a tiny impact.
        shift[abs(shift) <= _ROUNDING[query.options.dtype] * whole] = 0
        shifts[findings[span], cases[span]] = shift

    # The columns of states come first among the findings, and then the likelihoods.
    names, labels = [model.names[number] for number in shown_in], {}
    pairs = list(zip(names, shifts[:, 0] if query.single else shifts, strict=True))
    if query.single:
        codes = dict(zip(names, rows.codes[0].tolist(), strict=False))
        labels = {n: model.variables[n][codes[n]] for n in names[: len(codes)] if codes[n] >= 0}
        blank = codes.keys() - labels.keys() - {model.names[v] for (v,) in rows.soft_scopes}
        pairs = sorted([x for x in pairs if x[0] not in blank], key=lambda x: -abs(x[1]).max())
    log_evidence, selection = query.log_evidence(result.log_mass), selection.for_rows(query.index)
    beliefs = Marginals(selection, query.unbatch(posterior), log_evidence, query.lowered.exact)
    return Impact.of(pairs, node=next(iter(beliefs)), beliefs=beliefs, labels=labels)


def _chunks(query: Query, rows: Rows, count: int, states: int) -> Iterator[slice]:
    """Slices of `count` copies of rows, each of which fits in memory, under a progress bar."""
    each = 8 * (len(rows.columns) + 3 * rows.take(slice(1)).soft_entries().size + 4 * states + 4)
    step = int(min(_BYTES_AT_ONCE, (query.options.memory_limit or default_limit()) / 4) // each) + 1
    with progress_bar(count, query.options.progress, 0.5 * (count > step)) as advance:
        for span in chunk_slices(count, step):
            yield span
            advance(span.stop - span.start)
