"""The structure learners as a scikit-learn classifier. Importing this imports scikit-learn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from jaxshield.errors import EvidenceError, check_choice
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.encoding import encode, read_table
from jaxshield.evidence.frames import Column
from jaxshield.inference.marginals import marginals
from jaxshield.learn.structure.columns import states_of
from jaxshield.learn.structure.comparison import MODELS, Learner, search_options
from jaxshield.learn.structure.reading.states import read_cases
from jaxshield.model.alignment import align_rows, is_pandas
from jaxshield.model.expansion import fresh_name
from jaxshield.model.labels import LabelIndex, as_label

# The loopy kind is the dependency network again, queried in another way.
_KINDS = [kind for kind in MODELS if kind != "dependency_loopy"]


class NetworkClassifier(ClassifierMixin, BaseEstimator):
    """A Bayesian network learned from labels and measurements, any of which may be blank.

    Args:
        model: a kind of `learn.compare`, such as "naive_bayes" or "tree_augmented".
        pseudocount: as in `fit`.
        unknown: "error" refuses a value that training never saw; "blank" takes it as not observed.
        states: `{column: states}`, as in `learn.read_cases`. An array's columns are "x0", "x1", ...
        seed: for the kinds that search.
        blanks: the values that mean "not observed", as in `encode`.
        bands: `{column: Bands}`, as in `learn.read_cases`. Other measurements get bands in `fit`.
        criterion: the `score` of `learn.search`, for `model="search"`.

    The other arguments are those of `learn.search` too. They call the class by the name of `y`,
    or else "class".

    Attributes:
        network_: the fitted `Network`.
        target_: the name of its node for the class.
        classes_: the classes, in the order of the columns of `predict_proba`, (classes,).
        n_features_in_: the number of columns of `X` in `fit`.
        feature_names_in_: their names, (columns,), if `X` was a data frame.

    Example:
        >>> X = [["sun", "warm"], ["sun", "cold"], ["rain", "cold"], ["rain", "warm"]]
        >>> model = js.NetworkClassifier("naive_bayes").fit(X, ["out", "out", "in", "in"])
        >>> model.classes_.tolist(), model.predict_proba([["sun", None]]).round(2).tolist()
        (['in', 'out'], [[0.25, 0.75]])
    """

    def __init__(
        self,
        model: str = "tree_augmented",
        *,
        pseudocount: float = 1,
        unknown: str = "error",
        states: Any = None,
        seed: int = 0,
        blanks: Any = None,
        bands: Any = None,
        criterion: str | None = None,
        required: Any = None,
        forbidden: Any = None,
        tiers: Any = None,
        max_parents: int | None = None,
        effort: int | None = None,
    ) -> None:
        self.model, self.pseudocount, self.unknown = model, pseudocount, unknown
        self.states, self.seed, self.blanks, self.bands = states, seed, blanks, bands
        self.required, self.forbidden, self.tiers = required, forbidden, tiers
        self.criterion, self.max_parents, self.effort = criterion, max_parents, effort

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "NetworkClassifier":
        """Learn the arcs and tables from a data frame or array `X` and its classes `y`.

        `X` is (rows, columns) and `y` is (rows,). `sample_weight`, (rows,), is how many cases each
        row counts for. Pandas objects are matched by index.
        """
        check_choice("model", self.model, _KINDS)
        shared = {
            n: getattr(self, n) for n in ("required", "forbidden", "tiers", "max_parents", "effort")
        }
        options = search_options([self.model], score=self.criterion, **shared)
        table = read_table(self._frame(X, reset=True), blanks=self.blanks)
        features = read_cases(table, states=self.states, bands=self.bands, weights=sample_weight)
        wanted = str(getattr(y, "name", None) or "class")
        if is_pandas(X):
            y = align_rows(y, X.index, "y")
        y = column_or_1d(y, warn=True)
        check_consistent_length(features.codes, y)
        if pd.isna(y).any():
            raise EvidenceError("Some rows have no class. Leave them out, or use jaxshield.learn.")
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._columns = [str(name) for name, _ in table.columns]
        self.target_ = fresh_name(wanted, self._columns)
        labels = list(map(as_label, self.classes_))
        states = {**states_of(features), self.target_: labels}
        codes = np.column_stack([features.codes, codes])
        cases = read_cases(Cases(list(states), codes, states, weights=features.weights))
        learner = Learner(cases, self.target_, self.pseudocount, self.seed, options)
        self.network_ = MODELS[self.model](learner)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """The exact posterior of each class, (rows, classes)."""
        check_is_fitted(self)
        check_choice("unknown", self.unknown, ("error", "blank"))
        net, table = self.network_, read_table(self._frame(X, reset=False), blanks=self.blanks)
        columns: list[Any] = [
            (name, partial(self._read, name, read) if self.unknown == "blank" else read)
            for name, (_, read) in zip(self._columns, table.columns, strict=True)
            if name in net
        ]
        try:
            cases = encode(net, table._replace(columns=columns))
        except EvidenceError as error:
            raise EvidenceError(f'{error} unknown="blank" does so for all new values.') from None
        return np.array(marginals(net, cases, nodes=self.target_)[self.target_])

    def predict_frame(self, X: Any) -> pd.DataFrame:
        """`predict_proba` with a column for each class, and with the index of a pandas `X`."""
        index = X.index if is_pandas(X) else None
        return pd.DataFrame(self.predict_proba(X), index, self.classes_)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class of each row, (rows,)."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def _frame(self, X: Any, reset: bool) -> Any:
        """A data frame as it is, with its declared categories, and an array as a data frame."""
        if not nw.dependencies.is_into_dataframe(X):
            # NumPy would turn a list of text and NaN into text alone.
            kind: Any = None if hasattr(X, "dtype") else object
            X = check_array(X, dtype=kind, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        return pd.DataFrame(X).add_prefix("x") if isinstance(X, np.ndarray) else X

    def _read(self, name: str, read: Callable[[], Column]) -> Column:
        """A column with blanks in place of the values that are not states of its node."""
        column, index = read(), LabelIndex(self.network_.variables[name])
        return column._replace(
            values=[None if index.match(v) is None else v for v in column.values]
        )
