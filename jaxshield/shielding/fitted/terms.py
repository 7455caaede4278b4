"""The local part of a wide anti-network: observed children of a few neighbouring causes.

Its ln g is a polynomial in the features: a weighted sum of *terms*, each a product of features of
different parent sets. Terms are chosen by forward selection along the constraints: one is extended
by a set that small rules or arcs tie to its own, where the extension explains some of what is left
of ln(f g).
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.segments import chunk_slices
from jaxshield.shielding.fitted.descent import Limits, Targets, fit_one
from jaxshield.shielding.fitted.features import Features, ParentSets
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.tracing import Array

Term = tuple[int, ...]
"""The numbers of the features that are multiplied, sorted."""

_MOST_TIED = 16
"""The most parent sets that one rule makes neighbours. `sums` takes care of wider rules."""
_LARGEST_TABLE = 2**12
"""The most joint states of the causes of one term."""
_SIGNIFICANT = 3.2
"""Standard errors, from which on a correlation with the residuals is taken to be real."""
_AT_ONCE = 128
"""The terms whose products are computed at a time, to bound memory."""


def neighbours(parent_sets: ParentSets) -> list[set[int]]:
    """For each parent set, the others that a small rule or an arc ties it to.

    Members without shield nodes as parents pass a tie on.
    """
    problem = parent_sets.problem
    # A member without a parent set stands in `ties` as the negative number ~member.
    set_of = {member: ~member for member in range(len(problem.sizes))} | parent_sets.of_member
    arcs = [[v for v in table.scope if v >= problem.inputs] for table in problem.tables]
    ties: dict[int, set[int]] = defaultdict(set)
    for scope in [*arcs, *[rule.scope for rule in problem.rules]]:
        if len(tied := {set_of[member] for member in scope}) <= _MOST_TIED:
            for one in tied:
                ties[one] |= tied - {one}
    for member in [one for one in ties if one < 0]:
        tied = ties.pop(member)
        for one in tied:
            ties[one].discard(member)
            ties[one] |= tied - {one} if len(tied) <= _MOST_TIED else set()
    return [ties[parent_set] for parent_set in range(len(parent_sets.scopes))]


def _log_g(shared: Any, coefficients: Array, products: Array) -> Array:
    """The `descent.Model` of the terms, which is linear in their `products`."""
    return jnp.dot(products, coefficients.astype(products.dtype), precision="highest").astype(float)


def _products(terms: Sequence[Term], values: np.ndarray) -> np.ndarray:
    """The value of each term at each state, (terms, states), from the features' `values`."""
    found = np.empty((len(terms), values.shape[1]), values.dtype)
    for row, term in zip(found, terms, strict=True):
        values[list(term)].prod(axis=0, out=row)
    return found


class LocalTerms(NamedTuple):
    """ln g as the sum of `coefficients[i]` times the product of the features in `terms[i]`."""

    features: Features
    terms: list[Term]
    coefficients: np.ndarray

    @staticmethod
    def single(features: Features, coefficients: np.ndarray) -> "LocalTerms":
        """One term for each feature. All later terms are added after these."""
        return LocalTerms(features, [(feature,) for feature in range(len(features))], coefficients)

    @property
    def note(self) -> str:
        most = max(map(len, self.scopes()), default=0)
        return f"children of up to {most} causes" if most > 1 else "a child of each cause"

    def log_g(self, values: np.ndarray) -> np.ndarray:
        """ln g, (states,), from the features' `values`, (features, states)."""
        total = np.zeros(values.shape[1])
        for some in chunk_slices(len(self.terms), _AT_ONCE):
            total += self.coefficients[some] @ _products(self.terms[some], values)
        return total

    def slopes(self, values: np.ndarray) -> np.ndarray:
        """The derivatives of `log_g` by the features."""
        found = np.zeros_like(values)
        for term, coefficient in zip(self.terms, self.coefficients, strict=True):
            for feature in term:
                found[feature] += coefficient * values[[f for f in term if f != feature]].prod(0)
        return found

    def extended(self, more: Sequence[Term]) -> "LocalTerms":
        """With more terms, whose coefficients are 0."""
        coefficients = np.pad(self.coefficients, (0, len(more)))
        return LocalTerms(self.features, [*self.terms, *more], coefficients)

    def fitted(self, targets: Targets) -> "LocalTerms":
        """With the best coefficients. The `states` of the targets are the features' values."""
        count, values = len(self.terms), targets.states.astype(np.float32)
        # Padded to one of a few lengths, which share their compiled code.
        length = max(256, 2 ** math.ceil(math.log2(count)))
        length = 3 * length // 4 if 1024 < count <= 3 * length // 4 else length
        products = np.zeros((values.shape[1], length), np.float32)
        for some in chunk_slices(count, _AT_ONCE):
            products[:, some] = _products(self.terms[some], values).T
        # Only the change is fitted, so that float32 rounds what is small.
        log_f = targets.log_f + self.log_g(targets.states)
        rest, limits = Targets(products, log_f, targets.weights), Limits(np.array(2))
        change = fit_one(_log_g, (), rest, np.zeros(length), limits, "conjugate gradients")
        return self._replace(coefficients=self.coefficients + change[:count])

    def candidates(self, near: list[set[int]], targets: Targets) -> list[Term]:
        """New terms that would lower the loss, the best first.

        Each is a present term times a feature of a `near` set, and has a significant correlation
        with the residuals. The weakest, which together promise 0.5% of the gain, are left out.
        """
        parent_set, parent_sets = self.features.parent_set, self.features.parent_sets
        # `pull` is the derivative of the loss by ln g at each state, up to a constant factor.
        pull = targets.weights * targets.centred(targets.log_f + self.log_g(targets.states))
        values, known, gains = targets.states.astype(np.float32), set(self.terms), {}
        pull, ordered = (pull / (np.abs(pull).max() or 1)).astype(np.float32), sorted(self.terms)
        for span in chunk_slices(len(ordered), _AT_ONCE):
            some = ordered[span]
            allowed = np.zeros((len(some), len(near)), bool)
            for row, term in zip(allowed, some, strict=True):
                sets = parent_set[list(term)]
                row[list(set().union(*[near[f] for f in sets]).difference(sets))] = True
            columns = np.flatnonzero(np.take(allowed.any(axis=0), parent_set))
            left, right = _products(some, values) * pull, values[columns].T
            # For each new term, its squared gradient, and what that would be by chance alone.
            sums, noise = (left @ right) ** 2, left**2 @ right**2
            real = allowed[:, parent_set[columns]] & (sums > _SIGNIFICANT**2 * noise)
            for row, column in np.argwhere(real):
                gains[tuple(sorted((*some[row], int(columns[column]))))] = sums[row, column]

        def fits(term: Term) -> bool:
            return math.prod(parent_sets.shape(self.scope(term))) <= _LARGEST_TABLE

        found = sorted(filter(fits, gains.keys() - known), key=lambda term: (-gains[term], term))
        shares = np.cumsum([gains[term] for term in found])
        return found[: np.searchsorted(shares, 0.995 * shares[-1]) + 1] if found else []

    def scope(self, term: Term) -> Scope:
        """The shield nodes that a term depends on."""
        return self.features.parent_sets.union(self.features.parent_set[list(term)].tolist())

    def scopes(self) -> dict[Scope, list[int]]:
        """The parents of each observed child, and the terms that go into its table.

        A term joins a larger term's child if that has all its causes.
        """
        of_term = list(map(self.scope, self.terms))
        found: dict[Scope, list[int]] = {}
        holding: dict[int, set[Scope]] = defaultdict(set)
        for number in sorted(range(len(of_term)), key=lambda number: -len(of_term[number])):
            scope = min(_common(holding[v] for v in of_term[number]), default=of_term[number])
            found.setdefault(scope, []).append(number)
            for variable in of_term[number]:
                holding[variable].add(scope)
        return dict(sorted(found.items()))

    def add_to(self, gadget: Gadget) -> None:
        """Add the observed children."""
        features, parent_sets = self.features, self.features.parent_sets
        for scope, numbers in self.scopes().items():
            logs = np.zeros(parent_sets.shape(scope))
            for number in numbers:
                term = self.terms[number]
                parts = [
                    parent_sets.spread(features.parent_set[f], features.column(f), scope)
                    for f in term
                ]
                logs += math.prod(parts, start=self.coefficients[number])
            gadget.weigh("shield", scope, logs)


def _common(sets: Iterable[set[Scope]]) -> set[Scope]:
    """The intersection of some sets."""
    smallest, *others = sorted(sets, key=len)
    return smallest.intersection(*others)
