"""How well a network predicts one node of some cases from the rest of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from jaxshield.display import MOST_ITEMS, Sheet, clip, more, probability_text
from jaxshield.engine.options import Options
from jaxshield.engine.types import Task
from jaxshield.errors import EvidenceError, ModelError, check_choice, check_whole, listing, spelled
from jaxshield.evidence.reading import take_reading
from jaxshield.inference.advice import advises
from jaxshield.inference.conflicts import counted_rows, impossible_error
from jaxshield.inference.omission import omitting
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.query import check_model, refuse_traced
from jaxshield.inference.results.shown import Shown
from jaxshield.learn.fitting.data import Data
from jaxshield.learn.fitting.fit import MORE_COLUMNS
from jaxshield.lowering.graphs import Model, solve_model
from jaxshield.model.findings import given_findings, refuse_columns, shown_findings
from jaxshield.model.labels import Label
from jaxshield.model.variables import Variables
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd

_TIES = {"float64": 1e-11, "float32": 1e-5}
"""The relative difference below which two probabilities count as equal, by their precision."""


class Reliability(NamedTuple):
    """The points of a reliability diagram. Each field is (bins that hold rows,).

    Attributes:
        predicted: the mean predicted probability of the state in each bin.
        observed: the share of the bin's rows that have the state.
        weight: the total weight of the bin's rows.
    """

    predicted: np.ndarray
    observed: np.ndarray
    weight: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Shown):
    """What `evaluate` returns. Scores are means over the scored rows, with their weights.

    Attributes:
        target: the name of the node that was predicted.
        states: its labels.
        probabilities: the posterior of each scored row, (rows, states).
        truth: the position of each one's true state, (rows,).
        weights: the weight of each, (rows,).
        rows: the position of each in the data, counted from 0, (rows,).
        blank: the number of rows that were left out because they do not show the target.
        dropped: the positions of the rows that `impossible="drop"` left out.
    """

    target: str
    states: tuple[Label, ...]
    probabilities: np.ndarray
    truth: np.ndarray
    weights: np.ndarray
    rows: np.ndarray
    blank: int
    dropped: tuple[int, ...]
    _findings: str

    def _mean(self, values: np.ndarray) -> float:
        return float(np.average(values, weights=self.weights))

    @cached_property
    def _tie(self) -> float:
        return _TIES[self.probabilities.dtype.name]

    @cached_property
    def _predicted(self) -> np.ndarray:
        best = self.probabilities.max(axis=1, keepdims=True)
        return (self.probabilities >= best * (1 - self._tie)).argmax(axis=1)

    @cached_property
    def _true_probabilities(self) -> np.ndarray:
        return self.probabilities[np.arange(len(self.truth)), self.truth].astype(float)

    @cached_property
    def accuracy(self) -> float:
        """The share of rows whose most probable state is the true one. Ties go to the first."""
        return self._mean(self._predicted == self.truth)

    @cached_property
    def log_loss(self) -> float:
        """The mean of -ln P(true state). It is inf if a true state had probability 0."""
        with np.errstate(divide="ignore"):
            return 0.0 - self._mean(np.log(self._true_probabilities))

    @cached_property
    def brier(self) -> float:
        """The mean squared error of the posterior, summed over the states.

        For two states it is the error of one state, half that sum, as in scikit-learn.
        """
        errors = self.probabilities - (self.truth[:, None] == np.arange(len(self.states)))
        return self._mean(np.einsum("ij,ij->i", errors, errors)) / (1 + (len(self.states) == 2))

    @cached_property
    def auc(self) -> float:
        """The area under the ROC curve of each state against the rest, averaged over the states.

        States that never occur are left out, and a tie counts as a half. It is NaN if only one
        state occurs.
        """
        present = np.flatnonzero(np.bincount(self.truth)).tolist()
        if len(present) < 2:
            return float("nan")
        return float(np.mean([self._area(x) for x in present[len(self.states) == 2 :]]))

    def _area(self, state: int) -> float:
        """The chance that a row with the state ranks above one without it (Mann-Whitney)."""
        # Log odds tell apart probabilities that round to 1.
        rest = self.probabilities @ (np.arange(len(self.states)) != state).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            scores = np.log(self.probabilities[:, state], dtype=float) - np.log(rest)
            order = scores.argsort()
            ranks = np.r_[0, np.cumsum(np.diff(scores[order]) > self._tie)]
        weights, true = self.weights[order], self.truth[order] == state
        hits, misses = np.bincount(ranks, weights * true), np.bincount(ranks, weights * ~true)
        return float(hits @ (misses.cumsum() - misses / 2) / hits.sum() / misses.sum())

    @cached_property
    def _confusion(self) -> np.ndarray:
        size = len(self.states)
        counts = np.bincount(self.truth * size + self._predicted, self.weights, size * size)
        return counts.reshape(size, size).astype(int if (self.weights == 1).all() else float)

    @property
    def confusion(self) -> "pd.DataFrame":
        """The weight of the rows, as a pandas table: true states down, most probable across."""
        import pandas as pd

        axes = [pd.Index(self.states, name=name) for name in ("true", "predicted")]
        return pd.DataFrame(self._confusion, *axes, copy=True)

    def calibration(self, state: Label, bins: int = 10) -> Reliability:
        """`(predicted, observed, weight)` of one state, in `bins` equal intervals of probability.

        Each is an array with an entry for each interval that holds rows: the mean prediction, the
        share of the rows that have the state, and their weight.
        """
        bins = check_whole("bins", bins, 1)
        code = Variables({self.target: self.states}).code(0, state, ModelError)
        probabilities = self.probabilities[:, code]
        places = (np.ceil(probabilities * (1 - self._tie) * bins) - 1).clip(0, bins - 1)
        places = np.unique(places, return_inverse=True)[1]
        weight, *sums = (
            np.bincount(places, self.weights * x) for x in (1, probabilities, self.truth == code)
        )
        return Reliability(sums[0] / weight, sums[1] / weight, weight)

    def scores(self) -> dict[str, float]:
        """The accuracy, log loss, Brier score and AUC, by name."""
        scores = {"accuracy": self.accuracy, "log loss": self.log_loss}
        return scores | {"Brier": self.brier, "AUC": self.auc}

    def sheet(self) -> Sheet:
        shown = [f"{what} {probability_text(score)}" for what, score in self.scores().items()]
        title = f"Predicting {clip(self.target)} in {len(self.rows):,} rows: {', '.join(shown)}"
        labels = [clip(state, 20) for state in self.states[:MOST_ITEMS]]
        rows = [
            [label, *(f"{count:.10g}" for count in counts[:MOST_ITEMS])]
            for label, counts in zip(labels, self._confusion, strict=False)
        ]
        where = spelled(".confusion", "--format json")
        notes = more(len(self.states), f"states: see {where}", MOST_ITEMS)
        notes += [f"Rows left out as the target is blank: {self.blank:,}"] * bool(self.blank)
        missed = self.rows[self._true_probabilities == 0].tolist()
        listed = {
            "Impossible rows left out": self.dropped,
            "Rows whose true state had probability 0": missed,
        }
        for what, positions in listed.items():
            if positions:
                notes.append(f"{what}: {len(positions):,} (counted from 0: {listing(positions)})")
        notes += given_findings(self._findings)
        return Sheet(title, ["true \\ predicted", *labels], rows, notes)


@advises(data=MORE_COLUMNS)
def evaluate(
    net: Model,
    data: Any,
    target: str,
    *,
    weights: Any = None,
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Evaluation:
    """Score how well a network predicts one node from the other columns of each row.

    Args:
        net: the model. Score it on cases that it was not fitted to.
        data: a data frame, a list of dictionaries, the path of a file, or `Cases`. Rows in which
            the target is blank are left out.
        target: the node to predict. Its column holds the true states.
        weights: what each row counts for: an array (rows,), or the name of a column.
        impossible: "error" raises `ImpossibleEvidence` for rows that have probability 0 even
            without their target. "drop" leaves them out, and lists them in the result.
        options: as for `marginals`.

    Returns:
        An `Evaluation`, with the scores and the posteriors, (scored rows, states).

    Example:
        >>> rain = js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])
        >>> wet = js.Node("Wet", ["yes", "no"], ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> days = [("yes", "yes"), ("no", "no"), ("no", "no"), ("no", "yes")]
        >>> rows = [{"Rain": r, "Wet": w} for r, w in days]
        >>> scores = js.evaluate(js.Network([rain, wet]), rows, "Rain")
        >>> scores.accuracy, round(scores.log_loss, 3), scores.probabilities.shape
        (0.75, 0.4, (4, 2))
    """
    model = check_model(net)
    refuse_traced("evaluate", model)
    check_choice("impossible", impossible, ("error", "drop"))
    name = model.names[node := model.variables.number(target)]
    reading = take_reading(options)
    ignore, limits = options.pop("ignore", ()), Options.of(options)
    cases = Data.read(model.variables, data, weights, ignore, reading)
    refuse_columns(model, [*cases.rows.columns, *(v for (v,) in cases.rows.soft_scopes)])
    if name in getattr(model, "findings", ()):
        raise ModelError(f"The network has a finding on {name!r}, which gives it away. Remove it.")
    blank = cases.column.get(node, np.full(cases.rows.length, -1)) < 0
    if blank.all():
        raise EvidenceError(f"No row of the data shows the target {name!r}. Give it a column.")
    cases = cases.without(blank) if blank.any() else cases
    rows = omitting(cases.rows, [node], np.ones((cases.rows.length, 1), bool))
    log_mass, values = solve_model(model, rows, Task("marginals", ((node,),)), limits)
    possible = concrete(log_mass) > -np.inf
    dropped = tuple(cases.positions[~possible].tolist())
    if dropped and (impossible == "error" or not possible.any()):
        remedy = ', or pass impossible="drop" to leave them out.' if possible.any() else "."
        cause = (
            f"Even without the target, {counted_rows(dropped)} have "
            "probability 0 in this model. Take the first."
        )
        first = rows.take([int(possible.argmin())])
        raise impossible_error(model, first, limits, cause, f"Correct the rows{remedy}", dropped)
    return Evaluation(
        name,
        model.variables[name],
        concrete(values).T[possible],
        cases.column[node][possible].astype(np.intp),
        concrete(cases.rows.weighting)[possible],
        cases.positions[possible],
        int(blank.sum()),
        dropped,
        shown_findings(model),
    )
