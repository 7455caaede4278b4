"""Selective naive Bayes: deleting or adding columns while the prediction of held-out rows gains."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import OptionError, check_choice, check_whole
from jaxshield.evidence.cases import Cases
from jaxshield.learn.structure.builders import naive_bayes
from jaxshield.learn.structure.columns import (
    counter_of,
    keep_columns,
    one_row_each,
    states_of,
    target_number,
)
from jaxshield.learn.structure.measures import all_pairs, one_against
from jaxshield.learn.structure.reading.states import LearnerOptions, read_cases
from jaxshield.learn.structure.revising.revision import Revision, Step

_SCORED_ROWS = 20_000  # The most rows that are scored. All rows are counted.
_SCORES_AT_ONCE = 2**20  # Numbers in one batch: classes times features times rows.
_LEAST_GAIN = 1e-9  # Nats a row that a change must gain.
# The level of the G-test by which two columns count as dependent given the target.
_SIGNIFICANCE = 0.01


def select_nodes(
    data: Any,
    target: str,
    direction: str = "backward",
    *,
    pseudocount: float = 1,
    seed: int = 0,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> Revision:
    """Naive Bayes on the columns that help to predict the target.

    The score is the mean of ln P(target given the columns), each row held out in turn.

    Args:
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`.
        target: the column to predict.
        direction: "backward" starts from all columns. Among those that depend on another given the
            target, it deletes the one whose deletion gains most, until none gains. "forward" starts
            from none, and adds the column most dependent on the target among those that gain.
        pseudocount: a number, as in `fit`.
        seed: for the choice of 20,000 rows to score, where there are more.
        ignore: columns to leave out.
        reading: `weights`, `bands` and the options for reading, as in `learn.read_cases`.

    Example:
        >>> cells = ["0000", "1111"] * 60 + ["0111", "1000"] * 20
        >>> rows = [dict(zip("YABC", row)) for row in cells]
        >>> js.learn.select_nodes(rows, "Y").dropped  # B and C repeat A.
        ('B', 'C')
    """
    check_choice("direction", direction, ("backward", "forward"))
    seed = check_whole("seed", seed)
    cases = one_row_each(read_cases(data, ignore=ignore, **reading), "select_nodes")
    number = target_number(cases, target)
    features = [n for n in range(len(cases.names)) if n != number]
    scorer = LeaveOneOut(cases, number, features, search_pseudocount(pseudocount), seed)
    if direction == "backward":
        scorer.toggle(range(len(features)))
    before = scorer.score()
    steps = (_backward if direction == "backward" else _forward)(scorer)
    kept = sorted([number, *(features[f] for f in np.flatnonzero(scorer.used))])
    network = naive_bayes(keep_columns(cases, kept), cases.names[number], pseudocount=pseudocount)
    dropped = tuple(name for name in cases.names if name not in network)
    return Revision(network, tuple(steps), before, scorer.score(), dropped)


def search_pseudocount(pseudocount: Any) -> float:
    """The pseudo-count for scoring. Without any, one unseen state would make every score -inf."""
    if not (isinstance(pseudocount, Real) and 0 <= float(pseudocount) < np.inf):
        raise OptionError(f"pseudocount must be a number of at least 0 here, not {pseudocount!r}.")
    return float(pseudocount) or 0.1


class LeaveOneOut:
    """The leave-one-out score of naive Bayes, as features are switched on and off.

    Each feature adds the term ln P(its state | class) to each row's log probability of each class.
    Leaving a row out takes 1 from the counts of its own class, so no model is fitted again.

    Attributes:
        used: a mask of the features that are in the model.
        classes: the true class of each scored row, (rows,).
        truth: the same, one-hot: (classes, rows).
        logs: the unnormalised log posteriors under the features in use, (classes, rows).
        others, own: the terms, (classes, 1 + the states of all features). Column 0 is for a blank.
        places: the column of those for each feature and row, (features, rows).
    """

    def __init__(
        self, cases: Cases, target: int, features: list[int], pseudocount: float, seed: int
    ) -> None:
        self.cases, self.target, self.features = cases, target, features
        self.names = [cases.names[feature] for feature in features]
        sizes, labelled = states_of(cases).sizes, np.flatnonzero(cases.codes[:, target] >= 0)
        counter, classes = counter_of(cases), cases.codes[labelled, target].astype(np.intp)
        scored = np.random.default_rng(seed).permutation(len(labelled))[:_SCORED_ROWS]
        self.classes, count = classes[scored], sizes[target]

        # A term depends on the row's class and state alone, so it is looked up: in `others` for
        # the other classes, and in `own` for the row's class, whose counts lose the row.
        others, own, places, start = [np.zeros((count, 1))], [np.zeros((count, 1))], [], 1
        for feature in features:
            codes, size = cases.codes[labelled, feature].astype(np.intp), sizes[feature]
            counts = counter.table([target, feature])
            others.append(_log_shares(counts, pseudocount, 0))
            own.append(_log_shares(counts, pseudocount, 1))
            places.append(np.where(codes < 0, 0, start + codes)[scored])
            start += size
        self.others, self.own = np.hstack(others), np.hstack(own)
        self.places = np.array(places, np.int32).reshape(len(features), len(scored))
        self.used = np.zeros(len(features), bool)
        self.truth = self.classes == np.arange(count)[:, None]
        self.logs = np.log(counter.table([target])[:, None] - self.truth + pseudocount)

    def _changes(self, features: np.ndarray) -> np.ndarray:
        """What toggling each feature adds to `logs`: (classes, features, rows)."""
        places = self.places[features]
        terms = np.where(
            self.truth[:, None], self.own[self.classes, places], self.others[:, places]
        )
        return terms * np.where(self.used[features], -1, 1)[:, None]

    def _scores(self, logs: np.ndarray) -> np.ndarray:
        """The mean log posterior of the true class, for each of a batch: (classes, batch, rows)."""
        logs = logs - logs.max(axis=0)
        right = (logs * self.truth[:, None]).sum(axis=0)
        return (right - np.log(np.exp(logs).sum(axis=0))).mean(axis=1)

    def score(self) -> float:
        return float(self._scores(self.logs[:, None])[0])

    def gains(self, features: np.ndarray) -> np.ndarray:
        """What toggling each of some features would gain, as one batch."""
        batches = np.array_split(features, len(features) * self.logs.size // _SCORES_AT_ONCE + 1)
        scores = [self._scores(self.logs[:, None] + self._changes(batch)) for batch in batches]
        return np.concatenate(scores) - self.score()

    def toggle(self, features: Iterable[int]) -> None:
        """Add each of some features to the model, or remove it if it is in."""
        for feature in features:
            self.logs = self.logs + self._changes(np.array([feature]))[:, 0]
            self.used[feature] ^= True


def _log_shares(counts: np.ndarray, pseudocount: float, without: int) -> np.ndarray:
    """ln P(state | class) from counts (classes, states), each less `without` cases."""
    totals = np.maximum(counts.sum(axis=1, keepdims=True) - without, 0)
    shares = (np.maximum(counts - without, 0) + pseudocount) / (
        totals + pseudocount * counts.shape[1]
    )
    return np.log(shares)


def _backward(scorer: LeaveOneOut) -> list[Step]:
    """Delete dependent features while one gains. The last step may be one that was not kept."""
    sums = all_pairs(scorer.cases, scorer.features, [scorer.target])
    dependence = np.where(sums.p_values < _SIGNIFICANCE, sums.information, 0)
    np.fill_diagonal(dependence, 0)
    steps: list[Step] = []
    while len(dependent := np.flatnonzero(dependence.any(axis=1))[::-1]):
        # The list runs backwards, so that of two copies the later one goes.
        gains = scorer.gains(dependent)
        best = int(gains.round(12).argmax())
        feature, kept = dependent[best], bool(gains[best] > _LEAST_GAIN)
        partner = dependence[feature].argmax()
        note = f"{dependence[feature, partner]:.3f} nats with {scorer.names[partner]}"
        steps.append(Step("delete", (scorer.names[feature],), float(gains[best]), kept, note))
        if not kept:
            break
        scorer.toggle([feature])
        dependence[feature] = dependence[:, feature] = 0
    return steps


def _forward(scorer: LeaveOneOut) -> list[Step]:
    """Add features while one gains. At the end, those that were not added are listed as steps."""
    strength = one_against(scorer.cases, scorer.target, scorer.features, ()).information
    waiting, steps = np.argsort(-strength.round(13), kind="stable"), []
    while len(waiting):
        gains = scorer.gains(waiting)
        useful = np.flatnonzero(gains > _LEAST_GAIN)
        for place in useful[:1] if len(useful) else range(len(waiting)):
            note = f"{strength[waiting[place]]:.3f} nats with the target"
            name = scorer.names[waiting[place]]
            steps.append(Step("add", (name,), float(gains[place]), bool(len(useful)), note))
        if not len(useful):
            break
        scorer.toggle(waiting[useful[:1]])
        waiting = np.delete(waiting, useful[0])
    return steps
