"""Ordering variables so that few of the sets over them are begun and unfinished at any one place.

This minimises the cutwidth of a weighted hypergraph, greedily. In a roster the sets are the people
and the days, and a good order takes one person after another.
"""

import math
from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from itertools import chain

import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.segments import starts_of

_LOG_MOST_STATES = 600.0
"""The cap on ln of a number of states, which keeps it within the range of floats."""


class Hypergraph:
    """Sets of variables. A set is *open* from its first variable in an order to its last.

    Args:
        scopes: the variables of each set.
        states: for each set, how many states it takes to remember what it has seen so far.
    """

    def __init__(self, scopes: Sequence[Scope], states: Sequence[int]) -> None:
        self.scopes, self.weights = scopes, [math.log(count) for count in states]
        self.sets_of: dict[int, list[int]] = {}
        for number, scope in enumerate(scopes):
            for variable in scope:
                self.sets_of.setdefault(variable, []).append(number)
        self._flat = np.fromiter(chain.from_iterable(scopes), int)
        self._lengths = np.array([len(scope) for scope in scopes])

    def spans(self, order: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The positions in an order of the first and of the last variable of each set."""
        position = np.empty(self._flat.max() + 1, int)
        position[list(order)] = np.arange(len(order))
        places, starts = position[self._flat], starts_of(self._lengths)
        return np.minimum.reduceat(places, starts), np.maximum.reduceat(places, starts)

    def open_states(self, order: Sequence[int]) -> np.ndarray:
        """At each position, the joint states of the open sets."""
        return _volumes(*self.spans(order), np.array(self.weights))

    def most_open(self, order: Sequence[int]) -> int:
        """The most sets that are open at one position."""
        return int(_sums(*self.spans(order), np.ones(len(self.scopes))).max())

    def held_states(self, order: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
        """At each position, the joint states of the variables so far that are in an open set."""
        until = np.zeros(self._flat.max() + 1, int)
        np.maximum.at(until, self._flat, self.spans(order)[1].repeat(self._lengths))
        return _volumes(np.arange(len(order)), until[list(order)], np.log(sizes)[list(order)])

    def has_treewidth(self, width: float) -> bool:
        """True only if the graph that joins each set to its variables has at least this treewidth.

        This is the minor-min-width lower bound: no minor of a graph has a least degree above the
        graph's treewidth. It merges a vertex of least degree into its neighbour of least degree,
        again and again.
        """
        links = {~number: set(scope) for number, scope in enumerate(self.scopes)}
        links |= {variable: {~number for number in sets} for variable, sets in self.sets_of.items()}
        heap = [(len(others), vertex) for vertex, others in links.items()]
        heapify(heap)
        while heap:
            degree, vertex = heappop(heap)
            if vertex not in links or degree != len(links[vertex]):
                continue
            if degree >= width:
                return True
            others = links.pop(vertex)
            into = min(others, key=lambda other: len(links[other]), default=vertex)
            for other in others:
                links[other].remove(vertex)
                if other != into:
                    links[other].add(into)
                    links[into].add(other)
            for other in others:
                heappush(heap, (len(links[other]), other))
        return False

    def best_order(self) -> list[int]:
        """The order with the fewest open states among a few greedy ones and the numbering."""
        given = sorted(self.sets_of)
        first = self._greedy(given, price_first=True)
        # One pass ends at a far side. From there a band is swept with one front instead of two.
        again = [first[-1], *given]
        orders = (
            first,
            self._greedy(again, price_first=True),
            self._greedy(again, price_first=False),
            given,
        )
        return min(orders, key=lambda order: round(math.log(self.open_states(order).sum()), 1))

    def _greedy(self, starts: Sequence[int], price_first: bool) -> list[int]:
        """An order that takes next a variable of the set that has been open longest.

        Ties go to the lowest *price*: the weight of the sets that a variable would open, each
        shared among that set's variables. On a full grid this opens the direction of less total
        weight.

        Args:
            starts: the variables to begin with, in turn, whenever no set is open.
            price_first: go by the price first, and by the age of the set only among equals.
        """
        scopes, sets_of = self.scopes, self.sets_of
        # Whole numbers, so that equal prices are equal whatever the order of the sums.
        shares = [round(2**40 * w / len(s)) for w, s in zip(self.weights, scopes, strict=True)]
        prices = {v: sum([shares[number] for number in sets]) for v, sets in sets_of.items()}
        ages: dict[int, int] = {}
        opened: set[int] = set()
        order: dict[int, None] = {}
        for start in starts:
            heap = [(0, 0, start)]
            while heap:
                if (variable := heappop(heap)[-1]) in order:
                    continue
                order[variable] = None
                for number in sets_of[variable]:
                    if number in opened:
                        continue
                    opened.add(number)
                    for other in scopes[number]:
                        if other not in order:
                            prices[other] = price = prices[other] - shares[number]
                            age = ages.setdefault(other, len(opened))
                            heappush(
                                heap, (price, age, other) if price_first else (age, price, other)
                            )
        return list(order)


def _volumes(first: np.ndarray, last: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`_sums` for weights that are logarithms, as products."""
    return np.exp(np.minimum(_sums(first, last, weights), _LOG_MOST_STATES))


def _sums(first: np.ndarray, last: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """At each position, the summed weights of the intervals that hold it."""
    length = last.max() + 2
    changes = np.bincount(first, weights, length) - np.bincount(last + 1, weights, length)
    return changes.cumsum()[:-1]
