"""Cross-validation of each kind of model on one table."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from jaxshield.errors import (
    EvidenceError,
    OptionError,
    TooLarge,
    check_choice,
    check_whole,
    listing,
)
from jaxshield.evidence.cases import Cases
from jaxshield.inference.marginals import marginals
from jaxshield.inference.planning import plan
from jaxshield.learn.structure.builders import (
    dependency_network,
    naive_bayes,
    spanning_tree,
    tree_augmented,
)
from jaxshield.learn.structure.columns import keep_columns, one_row_each, target_number
from jaxshield.learn.structure.reading.states import LearnerOptions, read_cases
from jaxshield.learn.structure.revising.hidden import add_hidden
from jaxshield.learn.structure.revising.holdout import Holdout
from jaxshield.learn.structure.revising.loops import remove_loops
from jaxshield.learn.structure.revising.revision import Revision
from jaxshield.learn.structure.revising.selection import select_nodes
from jaxshield.learn.structure.searching.search import search
from jaxshield.model.labels import one_or_many
from jaxshield.model.network import Network
from jaxshield.progress import progress_bar
from jaxshield.tracing import concrete

if TYPE_CHECKING:
    import pandas as pd


@dataclass
class Learner:
    """What `MODELS` learn from: one table, and the options that all kinds of model share.

    Models that several kinds start from are cached, so that each is learned once.
    """

    cases: Cases
    target: str
    pseudocount: float
    seed: int
    searching: Mapping[str, Any] = field(default_factory=dict)
    """The options of `search`."""

    def call(self, learn: Callable[..., Any], *arguments: Any, **options: Any) -> Network:
        """The network from a learner that takes the data first, such as `naive_bayes`."""
        return learn(self.cases, *arguments, pseudocount=self.pseudocount, **options)

    def revise(self, learn: Callable[..., Any], *start: Network, **options: Any) -> Revision:
        """The result of a learner that holds out rows, from a `start` network if it takes one."""
        options |= {"target": self.target, "pseudocount": self.pseudocount, "seed": self.seed}
        return learn(*start, self.cases, **options)

    @cached_property
    def naive(self) -> Network:
        return self.call(naive_bayes, self.target)

    @cached_property
    def tree(self) -> Network:
        return self.call(spanning_tree, self.target)

    @cached_property
    def network(self) -> Network:
        return self.call(dependency_network, root=self.target)

    @cached_property
    def hidden(self) -> Revision:
        return self.revise(add_hidden, self.naive)

    def trained(self, training: str) -> Network:
        """What `add_hidden` gives with that training, without a second search."""
        net, given = self.hidden.network, (self.target, training, self.pseudocount, self.seed)
        return Holdout("add_hidden", net, self.cases, *given, ()).train(net, self.hidden.hidden)

    @property
    def prior(self) -> Network:
        """The target alone, as a baseline that uses no other column."""
        alone = keep_columns(self.cases, [self.cases.names.index(self.target)])
        return naive_bayes(alone, self.target, pseudocount=self.pseudocount)


MODELS: dict[str, Callable[[Learner], Network]] = {
    "prior": lambda x: x.prior,
    "naive_bayes": lambda x: x.naive,
    "select_backward": lambda x: x.revise(select_nodes, direction="backward").network,
    "select_forward": lambda x: x.revise(select_nodes, direction="forward").network,
    "spanning_tree": lambda x: x.tree,
    "tree_augmented": lambda x: x.call(tree_augmented, x.target),
    "dependency_network": lambda x: x.network,
    "dependency_loopy": lambda x: x.network,
    "search": lambda x: x.call(search, seed=x.seed, **x.searching),
    "remove_loops": lambda x: x.revise(remove_loops, x.network).network,
    "hidden_naive": lambda x: x.hidden.network,
    "hidden_tree": lambda x: x.revise(add_hidden, x.tree).network,
    "hidden_backward": lambda x: x.trained("backward"),
    "hidden_forward": lambda x: x.trained("forward"),
    "hidden_alternating": lambda x: x.trained("alternating"),
}
"""How each kind of model is learned."""

USUAL_MODELS = tuple(x for x in MODELS if x not in ("hidden_forward", "hidden_alternating"))
"""The kinds that `compare` tries by default."""


def search_options(kinds: Sequence[str], **options: Any) -> dict[str, Any]:
    """Those options of `search` that are not None. Only that kind of model can follow them."""
    given = {name: value for name, value in options.items() if value is not None}
    if given and "search" not in kinds:
        raise OptionError(
            f'{next(iter(given))}= is for the model "search", and {listing(kinds)} would not '
            "follow it. Choose that model, or leave the option out."
        )
    return given


class Score(NamedTuple):
    """How one kind of model did. The numbers are NaN if it was too large, and `note` says why.

    Attributes:
        model: the name of the kind, as in `compare(models=...)`.
        accuracy: the share of held-out rows whose most probable state is the right one.
        log_loss: the mean of -ln P(right state) over those rows.
        stderr: the standard error of the log loss.
        cost: multiply-adds to predict one row, averaged over the folds.
        seconds: the time to learn and to predict, over all the folds. A model that several kinds
            start from counts for the first.
        note: the message of the error that stopped it, or "".
    """

    model: str
    accuracy: float
    log_loss: float
    stderr: float
    cost: float
    seconds: float
    note: str = ""


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. `c[model]` is one of its `scores`.

    Attributes:
        target: the column that was predicted.
        scores: a `Score` for each kind of model.
        rows: the number of rows that show the target, each of which was held out once.
        folds: the number of parts that were held out in turn.
        best: the name of the kind with the least log loss.
    """

    target: str
    scores: tuple[Score, ...]
    rows: int
    folds: int

    @property
    def best(self) -> str:
        """The kind of model with the least log loss."""
        return min(self.scores, key=lambda s: np.nan_to_num(s.log_loss, nan=np.inf)).model

    def __getitem__(self, model: str) -> Score:
        check_choice("model", model, [score.model for score in self.scores])
        return next(score for score in self.scores if score.model == model)

    def __iter__(self) -> Iterator[Score]:
        return iter(self.scores)

    def to_frame(self) -> "pd.DataFrame":
        """A pandas table with a row for each kind of model."""
        import pandas as pd

        return pd.DataFrame(self.scores).set_index("model")

    def __repr__(self) -> str:
        numbers = f"{'accuracy':>9}{'log loss':>10}{'stderr':>9}{'cost':>10}{'seconds':>9}"
        lines = [
            f"Predicting {self.target}: {self.rows} rows in {self.folds} folds",
            f"  {'model':<20}{numbers}",
        ]
        for s in self.scores:
            mark = "  least log loss" if s.model == self.best else ""
            numbers = f"{s.accuracy:>9.3f}{s.log_loss:>10.4f}{s.stderr:>9.4f}{s.cost:>10.0f}"
            rest = f" {s.note}" if s.note else f"{numbers}{s.seconds:>9.1f}{mark}"
            lines.append(f"  {s.model:<20}{rest}")
        return "\n".join(lines)


def compare(
    data: Any,
    target: str,
    *,
    models: Sequence[str] = USUAL_MODELS,
    folds: int = 5,
    pseudocount: float = 1,
    seed: int = 0,
    score: str | None = None,
    required: Any = None,
    forbidden: Any = None,
    tiers: Any = None,
    max_parents: int | None = None,
    effort: int | None = None,
    ignore: Any = (),
    progress: bool | None = None,
    **reading: Unpack[LearnerOptions],
) -> Comparison:
    """The cross-validated accuracy, log loss and query cost of each kind of model.

    Structure and tables are learned anew in each fold, and every fold has its share of each state
    of the target. Rows without the target are learned from, but not scored.

    Args:
        data: a data frame, a list of dictionaries, the path of a CSV file, or `Cases`.
        target: the column to predict from all the others.
        models: the kinds to try. The default leaves out "hidden_forward" and "hidden_alternating".
        folds: the number of parts that are held out in turn.
        pseudocount: a number above 0, as in `fit`.
        seed: for the folds and the searches.
        ignore: columns to leave out.
        reading: `weights`, `bands` and the options for reading, as in `learn.read_cases`.
        progress: whether to show a bar. By default long work shows one on a terminal.

    The other arguments are those of `search`, and apply only to the model "search".

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> found = js.learn.compare(rows, "A", models=["prior", "spanning_tree"])
        >>> found.best, round(found["spanning_tree"].accuracy, 3)
        ('spanning_tree', 0.875)
    """
    kinds = list(dict.fromkeys(one_or_many(models)))
    for kind in kinds or [models]:
        check_choice("models", kind, list(MODELS))
    knowledge = {"required": required, "forbidden": forbidden, "tiers": tiers}
    options = search_options(
        kinds, score=score, max_parents=max_parents, effort=effort, **knowledge
    )
    folds, seed = check_whole("folds", folds, 2), check_whole("seed", seed)
    if pseudocount == 0:
        raise OptionError("With pseudocount=0 a held-out row can be impossible. Give one above 0.")
    cases = one_row_each(read_cases(data, ignore=ignore, **reading), "compare")
    number = target_number(cases, target)
    truth, target = cases.codes[:, number], cases.names[number]
    fold_of = _folds(concrete(truth), folds, seed)
    settings = target, pseudocount, seed, options | {"progress": False}
    learners = [Learner(cases[fold_of != fold], *settings) for fold in range(folds)]
    scores = []
    with progress_bar(len(kinds), progress, unit="model") as advance:
        for kind in kinds:
            try:
                scores.append(_score(kind, learners, cases, fold_of))
            except (TooLarge, EvidenceError) as error:
                scores.append(Score(kind, np.nan, np.nan, np.nan, np.nan, np.nan, str(error)))
            advance(1)
    return Comparison(target, tuple(scores), int((fold_of >= 0).sum()), folds)


def _folds(truth: np.ndarray, folds: int, seed: int) -> np.ndarray:
    """The fold of each row, or -1 where the target is blank. Folds are stratified by `truth`."""
    rows = np.random.default_rng(seed).permutation(np.flatnonzero(truth >= 0))
    if len(rows) < folds:
        raise EvidenceError(
            f"Only {len(rows)} rows show the target, too few for {folds} folds. Give more rows."
        )
    fold_of = np.full(len(truth), -1)
    fold_of[rows[truth[rows].argsort(kind="stable")]] = np.arange(len(rows)) % folds
    return fold_of


def _score(kind: str, learners: list[Learner], cases: Cases, fold_of: np.ndarray) -> Score:
    """Learn one kind of model in each fold, and score it on the rows that the fold holds out."""
    start, right, chances, costs = time.perf_counter(), [], [], []
    for fold, learner in enumerate(learners):
        net, held, target = MODELS[kind](learner), cases[fold_of == fold], learner.target
        unused = [name for name in held.names if name == target or name not in net]
        asked: dict[str, Any] = {"nodes": target, "ignore": unused, "progress": False}
        if kind == "dependency_loopy":
            # Observed columns cut nearly all loops, so damping would only multiply the iterations.
            answer: Any = marginals(net, held, method="loopy", damping=0, **asked)
            costs.append(answer.iterations.mean() * sum(t.size * t.ndim for t in net.tables))
        else:
            answer = marginals(net, held, **asked)
            costs.append(plan(net, held, **asked).cost)
        truth = held.codes[:, held.names.index(target)]
        right.append(answer[target].argmax(axis=1) == truth)
        chances.append(answer[target][np.arange(len(held)), truth])
    with np.errstate(divide="ignore", invalid="ignore"):
        losses = -np.log(np.concatenate(chances))
        stderr = losses.std() / np.sqrt(len(losses))
    numbers = np.concatenate(right).mean(), losses.mean(), stderr, np.mean(costs)
    accuracy, log_loss, error, cost = map(float, numbers)
    return Score(kind, accuracy, log_loss, error, cost, time.perf_counter() - start)
