"""BIC and BDeu of families on complete rows, and what each further parent would gain.

A *family* is a node with its parents, and a graph's score is the sum over its families. Both scores
are differences of one function F of sets of columns: a node with parents P has F(P and the node) -
F(P). With n the counts of a set's q cells,

    BIC:   F = sum of n ln n, less q ln(rows) / 2
    BDeu:  F = sum of ln gamma(n + a / q) - ln gamma(a / q), for an equivalent sample size a

So one pass over the rows for a set serves each of its members as the child. The values of F that
are stored lack BIC's penalty, which is cheap to add.

Throughout this package, a set of columns is an integer with bit i set for column i, and a graph is
a list with the set of each node's parents.
"""

import math
from bisect import bisect
from numbers import Real
from typing import NamedTuple

import numpy as np

from jaxshield.errors import EvidenceError, OptionError, check_choice
from jaxshield.learn.counting import Counter
from jaxshield.learn.structure.builders import MOST_ENTRIES
from jaxshield.segments import starts_of

# Above this many states, a column's pairs are counted faster by a pass of its own.
_PAIRED_STATES = 12
# Values of F that are cached, beyond those of pairs, before the cache is cleared.
_MOST_KEPT = 2**25
_NONE = np.empty(0)


def members(columns: int) -> list[int]:
    """The columns of a set, in order."""
    found = []
    while columns:
        lowest = columns & -columns
        found.append(lowest.bit_length() - 1)
        columns ^= lowest
    return found


class Criterion(NamedTuple):
    """A score by name, with the equivalent sample size of BDeu."""

    name: str
    prior: float

    @staticmethod
    def of(name: str, prior: float) -> "Criterion":
        """The caller's options, checked."""
        check_choice("score", name, ("bic", "bdeu"))
        if not (isinstance(prior, Real) and 0 < float(prior) < math.inf):
            raise OptionError(f"equivalent_sample_size must be a number above 0, not {prior!r}.")
        return Criterion(name, float(prior))


class FamilyScores:
    """The scores of families, each counted once.

    Args:
        counter: over columns without blanks. `gains` needs them sorted by number of states.
        copies: how many rows stand for one case, as in structural EM, which completes each case
            several times.

    Attributes:
        penalty: what each free parameter costs, in nats.
        tolerance: a gain no greater than this may be an error of rounding.
        work: the microseconds spent on counting so far. It is estimated from the sizes of the
            passes and not timed, so it is the same on every machine.
    """

    def __init__(self, counter: Counter, criterion: Criterion, copies: int = 1) -> None:
        self.counter, self.criterion, self.copies = counter, criterion, copies
        self.sizes, self.bic = np.array(counter.sizes), criterion.name == "bic"
        cases = (counter.rows if counter.weights is None else counter.weights.sum()) / copies
        if counter.weights is not None and cases < min(2, counter.rows / copies):
            raise EvidenceError(
                f"The weights add up to {cases:.3g}. A score takes them for numbers of cases, and "
                "not for shares: scale them so that they add up to the size of the sample."
            )
        self.penalty = math.log(cases) / 2 if self.bic else 0.0
        # Adding this and taking it away again rounds off the last 16 bits or so of a value of F,
        # so that equivalent graphs tie exactly, in whatever order their terms were added.
        self._rounding = 3 * 2.0 ** (math.frexp(cases + 1)[1] + 16)
        self.tolerance = 8 * math.ulp(self._rounding)
        self.work = 0.0
        self._starts = np.cumsum([0, *counter.sizes])
        self._term_of_count = None
        if self.bic and counter.weights is None:
            self._term_of_count = _n_log_n(np.arange(counter.rows + 1) / copies)
        self._single: dict[int, float] = {}  # F of a set.
        self._cells_of: dict[int, int] = {0: 1}
        self._extended: dict[int, np.ndarray] = {}
        """For a set, F of its union with column 0, with column 1, and so on for some columns."""

    def cells(self, columns: int) -> int:
        """The number of joint states of a set."""
        if (cells := self._cells_of.get(columns)) is None:
            cells = math.prod([self.counter.sizes[column] for column in members(columns)])
            self._cells_of[columns] = cells
        return cells

    def _terms(self, counts: np.ndarray, cells: np.ndarray | float) -> np.ndarray:
        """Each count's term of F, without BIC's penalty. `cells` is the q of its set."""
        if self._term_of_count is not None:
            return self._term_of_count.take(counts.astype(np.intp, copy=False))
        if self.bic:
            return _n_log_n(counts / self.copies)
        from scipy.special import gammaln

        terms, seen = np.zeros(counts.shape), counts > 0
        prior = np.asarray(self.criterion.prior / cells)
        own, base = (np.broadcast_to(x, counts.shape)[seen] for x in (prior, gammaln(prior)))
        terms[seen] = gammaln(counts[seen] / self.copies + own) - base
        return terms

    def _of_set(self, columns: int) -> float:
        """F of a set: from the caches if it is in one, or else by a pass over the rows."""
        if (value := self._single.get(columns)) is None:
            listed = members(columns)
            for column in listed:
                if column < len(known := self._extended.get(columns ^ 1 << column, _NONE)):
                    value = known.item(column)
                    break
            else:
                self.work += 15 + self.counter.rows / 600
                counts = self.counter.count(self.counter.cells(listed))
                value = float(np.add.reduce(self._terms(counts, self.cells(columns))))
            value = self._single[columns] = value + self._rounding - self._rounding
        return value

    def family(self, child: int, parents: int) -> float:
        """The score of a node with some parents."""
        free = self.cells(parents) * (self.counter.sizes[child] - 1)
        return self._of_set(parents | 1 << child) - self._of_set(parents) - self.penalty * free

    def gains(self, child: int, parents: int) -> np.ndarray:
        """What the family's score gains by each column as one more parent, for the first columns.

        The array ends where the columns have too many states to gain, or to fit in a table. The
        entries for the family's own columns mean nothing.
        """
        family = parents | 1 << child
        fit = self._of_set(family) - self._of_set(parents)
        cost = self.penalty * (self.cells(family) - self.cells(parents))
        # `fit` is the family's log-likelihood under BIC, and a parent with s states costs (s - 1)
        # times `cost`. At best it makes the child certain and gains -fit, which bounds s.
        most = min(MOST_ENTRIES / self.cells(family), 1 - fit / cost if cost else math.inf)
        if most < 2 or not (first := bisect(self.counter.sizes, most)):
            return _NONE
        change = self._extend(parents, child, first) - self._extend(parents, None, first)
        change -= self.sizes[:first] * cost + (fit - cost)
        return change

    def _extend(self, parents: int, child: int | None, first: int) -> np.ndarray:
        """F of the parents, the child if any, and each of the first columns in turn."""
        columns = parents if child is None else parents | 1 << child
        if len(known := self._extended.get(columns, _NONE)) >= first:
            return known[:first]
        if len(self._extended) * len(self.sizes) > _MOST_KEPT + len(self.sizes) ** 2:
            self._extended = {key: x for key, x in self._extended.items() if key.bit_count() < 2}
        cells = self.counter.cells(members(parents) + ([] if child is None else [child]))
        states = self._starts.item(first)
        self.work += 100 + (self.counter.rows * (3 + states / 36) + 4 * cells.size * states) / 1e3
        # If the cells are numbered as in a table, summing out the child gives the counts for the
        # parents alone, which saves their pass.
        lacking = child is not None and len(self._extended.get(parents, _NONE)) < first
        margin = np.empty(first) if lacking and cells.size == self.cells(columns) else None
        known = self._extended[columns] = np.empty(first)
        for run, counts in self.counter.against(cells, first):
            known[run] = self._sums(columns, run, counts)
            if margin is not None:
                by_child = counts.reshape(self.cells(parents), -1, counts.shape[1])
                margin[run] = self._sums(parents, run, np.add.reduce(by_child, axis=1))
                self._extended[parents] = margin
        return known

    def _sums(self, columns: int, run: slice, counts: np.ndarray) -> np.ndarray:
        """F of a set with each column of a run, from the counts of `Counter.against`."""
        sizes, starts = self.sizes[run], self._starts[run]
        cells = 0.0 if self.bic else (float(self.cells(columns)) * sizes).repeat(sizes)
        by_state = np.add.reduce(self._terms(counts, cells))
        sums = np.add.reduceat(by_state, starts - starts[0] if run.start else starts)
        return sums + self._rounding - self._rounding

    def count_pairs(self) -> None:
        """Find F for all pairs of columns at once, which is faster than one column at a time."""
        count, paired = len(self.sizes), bisect(self.counter.sizes, _PAIRED_STATES)
        values = np.empty((count, count))
        for left, right, counts in self.counter.pairs(np.arange(paired)):
            a, b = self.sizes[left], self.sizes[right]
            terms = self._terms(counts, 0.0 if self.bic else np.outer(a.repeat(a), b.repeat(b)))
            sums = np.add.reduceat(np.add.reduceat(terms, starts_of(a)), starts_of(b), axis=1)
            values[left[:, None], right] = sums = sums + self._rounding - self._rounding
            values[right[:, None], left] = sums.T
        for column in range(paired, count):
            values[column, :column] = values[:column, column] = self._extend(0, column, column)
        self.work += 500 + self.counter.rows * self._starts.item(paired) ** 2 / 2e5
        # The diagonal must be F of each column alone. Its pair with itself gives that for BIC, but
        # not for BDeu, whose prior depends on the number of cells.
        for column in range(paired if self.bic else 0, count):
            values[column, column] = self._of_set(1 << column)
        self._extended = {1 << column: values[column] for column in range(count)}
        self._extended[0] = values.diagonal()


def _n_log_n(counts: np.ndarray) -> np.ndarray:
    return counts * np.log(np.where(counts > 0, counts, 1))
