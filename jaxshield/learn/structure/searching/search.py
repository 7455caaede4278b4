"""The network with the best score that the expert's knowledge allows, and the score of any."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from typing import Any, Unpack

import numpy as np

from jaxshield.errors import EvidenceError, Intractable, TooLarge, check_whole
from jaxshield.evidence.cases import Cases
from jaxshield.inference.sampling.exact import sample
from jaxshield.learn.fitting.fit import fit
from jaxshield.learn.fitting.optimisers.objective import Advance
from jaxshield.learn.structure.builders import fit_graph, heaviest_tree
from jaxshield.learn.structure.columns import (
    MOST_CELLS,
    counter_of,
    keep_columns,
    split_weighted_rows,
    states_of,
    take_rows,
)
from jaxshield.learn.structure.measures import all_pairs, check_pairs
from jaxshield.learn.structure.reading.states import LearnerOptions, cases_for, read_cases
from jaxshield.learn.structure.searching import exhaustive
from jaxshield.learn.structure.searching.climbing import climb
from jaxshield.learn.structure.searching.equivalence import class_arcs, parents_of
from jaxshield.learn.structure.searching.families import AllowedFamilies
from jaxshield.learn.structure.searching.knowledge import StatedKnowledge, read_knowledge
from jaxshield.learn.structure.searching.orders import OrderSearch
from jaxshield.learn.structure.searching.scores import Criterion, FamilyScores, members
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.progress import progress_bar
from jaxshield.tracing import concrete

_CLIMBS = 12  # The budget of a search with effort 1, as a multiple of the work of its first climb.
_LEAST_MICROSECONDS = 40_000  # The least budget for each unit of effort, in estimated work.
_EM_ROUNDS = 8  # The most rounds of structural EM.
# Structural EM completes each row often enough to get about this many, from 2 to 10 times.
_COMPLETED_ROWS, _MOST_COPIES = 30_000, 10
_TOLERANCE_A_CASE = 1e-6  # The tolerance of the last fit after structural EM, in nats a case.
# Whole weights are written out as copies up to this many rows, or up to this mean weight.
_WRITTEN_OUT_ROWS, _WRITTEN_OUT_WEIGHT = 100_000, 8


def search(
    data: Any,
    *,
    score: str = "bic",
    required: Any = (),
    forbidden: Any = (),
    tiers: Any = (),
    max_parents: int | None = None,
    effort: int = 1,
    seed: int = 0,
    equivalent_sample_size: float = 1,
    pseudocount: Any = 1,
    ignore: Any = (),
    progress: bool | None = None,
    **reading: Unpack[LearnerOptions],
) -> Network:
    """The network with the best score that a search finds, fitted.

    The result does not depend on the order of the columns. Blanks are handled by structural EM.

    Args:
        data: a data frame, a list of dictionaries, the path of a file, or `Cases`.
        score: "bic" or "bdeu", as in `learn.score`.
        required: arcs `(parent, child)` that the network must have.
        forbidden: arcs that it must not have. The opposite arc stays possible.
        tiers: lists of columns. No arc goes from a later tier to an earlier one. A column in no
            tier is free.
        max_parents: the most parents of a node.
        effort: 0 is one greedy climb. Each unit above 0 allows a further search of about 12 times
            the climb's work, and at least one round over the nodes. Above 0, the result for up to
            10 columns is the best of all graphs.
        seed: for the search, and for the draws that stand in for blanks.
        equivalent_sample_size: that of BDeu's prior.
        pseudocount: for the tables, as in `fit`.
        ignore: columns to leave out.
        progress: whether to show a bar. By default long work shows one on a terminal.
        reading: `weights`, `bands` and the options for reading, as in `learn.read_cases`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> net = js.learn.search(rows, tiers=[["A"], ["B", "C"]])
        >>> [node.parents for node in net.nodes]
        [(), ('A',), ('B',)]
    """
    criterion = Criterion.of(score, equivalent_sample_size)
    cases = read_cases(data, ignore=ignore, **reading)
    knowledge = StatedKnowledge(required, forbidden, tiers, max_parents)
    searcher = Searcher(cases, criterion, knowledge, effort, seed)
    # Each pair of columns takes about a nanosecond a row, and the search so many times more.
    seconds = (
        1e-9 * len(cases.names) ** 2 * max(len(cases), 10_000) * (1 + _CLIMBS * searcher.effort)
    )
    with progress_bar(None, progress, seconds + searcher.blanks, unit="step") as advance:
        graph = searcher.find(searcher.cases, advance)
    return searcher.network(graph, pseudocount, progress)


def score(
    net: Network,
    data: Any,
    score: str = "bic",
    *,
    equivalent_sample_size: float = 1,
    ignore: Any = (),
    **reading: Unpack[LearnerOptions],
) -> float:
    """The score of a network's arcs, in nats. Higher is better.

    Its tables, constraints and findings play no part.

    Args:
        score: "bic" is the greatest log-likelihood, less ln(cases) / 2 for each free parameter.
            With blanks or hidden nodes, EM finds the likelihood. "bdeu" is the log probability of
            the data under a uniform Dirichlet prior, and needs complete data.

    The other arguments are those of `search`.

    Example:
        >>> cells = ["000", "111"] * 30 + ["011", "100", "001", "110"] * 5
        >>> rows = [dict(zip("ABC", row)) for row in cells]
        >>> tree, naive = js.learn.spanning_tree(rows), js.learn.naive_bayes(rows, "A")
        >>> round(js.learn.score(tree, rows), 1), round(js.learn.score(naive, rows), 1)
        (-126.7, -141.5)
    """
    criterion, parents = Criterion.of(score, equivalent_sample_size), parents_of(net, "score")
    cases = _simply_weighted(cases_for(net, data, ignore, **reading))
    scores = FamilyScores(counter_of(cases), criterion)
    if len(cases.names) == len(net) and cases.codes.min() >= 0:
        bit = {name: 1 << column for column, name in enumerate(cases.names)}
        graph = [sum(map(bit.__getitem__, parents[name])) for name in cases.names]
        return math.fsum(map(scores.family, range(len(graph)), graph))
    if not scores.bic:
        raise EvidenceError(
            'score="bdeu" needs a value for every node in every row, and this data has blanks or '
            'lacks a column. Use score="bic".'
        )
    states = net.variables
    free = sum((len(states[n]) - 1) * math.prod(len(states[p]) for p in parents[n]) for n in states)
    bare = Network([Node(name, states[name], parents[name]) for name in states])
    return fit(bare, cases).log_likelihood - scores.penalty * free


class Searcher:
    """A search that is set up for one table, and can be run on it or on resamples of it.

    Attributes:
        given: the table, with its columns in the caller's order.
        cases: the table with its columns sorted by number of states and by name. Graphs number the
            nodes in this order, so that nothing depends on the caller's.
        blanks: whether any cell is blank, so that structural EM is needed.
    """

    def __init__(
        self, cases: Cases, criterion: Criterion, knowledge: StatedKnowledge, effort: int, seed: int
    ) -> None:
        self.effort, self.seed = check_whole("effort", effort), check_whole("seed", seed)
        check_pairs(len(cases.names))
        self.given = cases = _simply_weighted(cases)
        self.criterion = criterion
        keys = list(zip(states_of(cases).sizes, cases.names, strict=True))
        self.cases = keep_columns(cases, sorted(range(len(keys)), key=keys.__getitem__))
        self.knowledge, self.random = read_knowledge(self.cases, knowledge), Random(self.seed)
        self.blanks = bool(cases.codes.min() < 0)
        self._completed: Cases | None = None

    def find(self, cases: Cases, advance: Advance) -> list[int]:
        """The best graph that is found for `self.cases`, or for a resample of them."""
        graph = self.knowledge.required
        if not self.blanks:
            return self._search(FamilyScores(counter_of(cases), self.criterion), graph, advance)
        # Structural EM. The engine draws each row's blanks from their posterior under the network
        # so far, which starts as a tree. The completed rows give the next arcs and tables.
        cases = split_weighted_rows(cases, "Structural EM draws the blanks of")
        copies = min(max(_COMPLETED_ROWS // len(cases), 2), _MOST_COPIES)
        weights = None if cases.weights is None else cases.weights.repeat(copies)
        tree = heaviest_tree(all_pairs(cases, range(len(graph))).information, 0)
        parents = {child: [parent] for child, parent in tree.items()}
        net = fit_graph(cases, parents, 1, max_iterations=5, progress=False)
        seed, arcs = self.random.getrandbits(32), None
        for _ in range(_EM_ROUNDS):
            with _advising_on_blanks():
                drawn = sample(net, copies, cases, seed=seed, progress=False)
            self._completed = completed = Cases(
                drawn.names, np.asfortranarray(drawn.codes), cases.states, weights=weights
            )
            scores = FamilyScores(counter_of(completed), self.criterion, copies)
            graph = self._search(scores, graph, advance)
            parents = dict(enumerate(map(members, graph)))
            previous, arcs = arcs, class_arcs(parents)
            if arcs == previous:
                break
            net = fit_graph(completed, parents, copies / 10)
        return graph

    def _search(self, scores: FamilyScores, start: list[int], advance: Advance) -> list[int]:
        """The search on complete rows: exhaustive, or a climb, a search over orders and a climb."""
        scores.count_pairs()
        families = AllowedFamilies(scores, self.knowledge)
        if self.effort and families.count <= exhaustive.MOST_COLUMNS:
            return exhaustive.best_graph(families)
        graph = climb(families, start, advance)
        if not self.effort:
            return graph
        orders = OrderSearch(families, graph, self.random)
        # Work is estimated and not timed, so that a seed gives the same result on every machine.
        budget = self.effort * max(_CLIMBS * scores.work, _LEAST_MICROSECONDS)
        for step, _ in enumerate(orders.steps(), 1):
            advance(1)
            if orders.work > budget and step >= 2 * families.count:  # After a whole round.
                break
        return climb(families, orders.graph, advance)

    def network(self, graph: list[int], pseudocount: Any, progress: bool | None = None) -> Network:
        """A graph fitted to the table, with the nodes in the order of the caller's columns."""
        cases, place = self.given, states_of(self.given).numbers
        moved = [place[name] for name in self.cases.names]
        parents = {moved[n]: [moved[p] for p in members(own)] for n, own in enumerate(graph)}
        if self._completed is None:
            return fit_graph(cases, parents, pseudocount)
        # From the tables of the last completed rows, EM has little left to do.
        start = fit_graph(keep_columns(self._completed, np.argsort(moved).tolist()), parents, 1)
        options: Any = {"tolerance": _TOLERANCE_A_CASE * len(cases), "progress": progress}
        with _advising_on_blanks():
            return fit(start, cases, pseudocount=pseudocount, **options).network


def _simply_weighted(cases: Cases) -> Cases:
    """The cases without rows of weight 0, and with small whole weights written out as copies.

    Rows without weights are counted many times faster. And the search then takes the very steps
    that it takes on the repeated rows.
    """
    if cases.weights is None:
        return cases
    weights = concrete(cases.weights)
    most = max(_WRITTEN_OUT_ROWS, _WRITTEN_OUT_WEIGHT * len(cases))
    if weights.sum() <= min(most, MOST_CELLS / (len(cases.names) + 8)) and not (weights % 1).any():
        return split_weighted_rows(cases, "The search counts")
    rows = np.flatnonzero(weights)
    return take_rows(cases, rows, weights[rows])


@contextmanager
def _advising_on_blanks() -> Iterator[None]:
    """Reword the error of a query that is too large, for a caller who asked for no query."""
    try:
        yield
    except Intractable as error:
        raise TooLarge(
            f"Blanks need exact inference in the network that was found. {error.cause} Lower "
            "max_parents=, or leave out columns with many blanks."
        ) from None
