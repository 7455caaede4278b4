"""A *gadget*: helper nodes that multiply a group's distribution by a function of its variables.

Constraints and shields are both gadgets. The factors of a query and the nodes of an exported
network are made from the same gadget.
"""

import math
from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from jaxshield.engine.types import Factor, Recast, Replaceable, Scope
from jaxshield.packing import unstack
from jaxshield.tracing import Array, Packed, Part, SameArray, Table, constant, is_traced, namespace

LOG_RANGE = 600.0
"""How far apart, in natural logarithms, the entries of one float64 table may lie."""


class Helper(NamedTuple):
    """One node of a gadget."""

    role: str
    """A word for the exported node's name, such as "count"."""
    parents: Scope
    table: Table
    """Hidden: P(node | parents). Observed: P(its finding | parents), with no axis of its own."""


class Gadget:
    """Hidden and observed helper nodes below some given variables.

    It stands for a function of the given variables: exp(`log_scale`) times the probability of all
    its findings, with the hidden nodes summed out.

    An export takes `hidden` and `observed` as they are. A query takes `factors`, which are fewer
    where `merged` and `joined` say so.

    Args:
        sizes: the number of states of each given variable. Hidden nodes take the next numbers.

    Attributes:
        sizes: those of the given variables, and then those of the hidden nodes.
        given: the number of given variables.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.given = list(sizes), len(sizes)
        self.hidden: list[Helper] = []
        self.observed: list[Helper] = []
        self.log_scale: Array | float = 0.0
        self.merged: dict[int, tuple[Scope, Table]] = {}
        """`{position of a finding: (hidden nodes, product of their tables and its own)}`."""
        self.joined: list[tuple[slice, Factor]] = []
        """Runs of findings, in order, each with the one factor that queries take for it."""
        self.recast: tuple[Recast, int] | None = None
        """The same counts on indicators, and the position of the first finding that they replace.
        A query may take them in place of the findings from there on, and of all hidden nodes."""

    def add(self, role: str, parents: Sequence[int], table: Table) -> int:
        """Add a hidden node, whose table sums to 1 over its last axis. Returns its number."""
        self.hidden.append(Helper(role, tuple(parents), table))
        self.sizes.append(table.shape[-1])
        return len(self.sizes) - 1

    def observe(self, role: str, parents: Sequence[int], chance: Table) -> None:
        """Add a finding, which multiplies by a table over `parents` with entries from 0 to 1."""
        self.observed.append(Helper(role, tuple(parents), chance))

    def merge(self, hidden: Sequence[int], product: Table) -> None:
        """Let queries take one factor for the last finding and for some hidden nodes.

        Args:
            hidden: nodes whose parents are all among the finding's.
            product: of all their tables, over the finding's parents and then `hidden`.
        """
        self.merged[len(self.observed) - 1] = tuple(hidden), product

    def weigh(self, role: str, parents: Sequence[int], log_weights: Array) -> None:
        """Multiply by exp(`log_weights`), a table over `parents` of any scale and range.

        The largest weight goes into `log_scale`. Traced weights stay logarithms. If concrete ones
        span more than `LOG_RANGE`, k findings each take their k-th root.
        """
        top = largest(log_weights)
        self.log_scale, logs = self.log_scale + top, log_weights - top
        if is_traced(logs):
            self.observe(role, parents, Part(Packed(logs.ravel(), log=True), 0, logs.shape))
        elif parents or logs == -np.inf:
            parts = int(-np.min(logs, where=logs > -np.inf, initial=0) // LOG_RANGE) + 1
            root = np.asarray(np.exp(logs / parts))
            for _ in range(parts):
                self.observe(role, parents, root)

    def mix(
        self,
        log_weights: Array,
        terms: Sequence[tuple[Sequence[Scope], Array]],
        gains: Sequence[Array] = (),
    ) -> int:
        """Multiply by a mixture of products: the sum over h of w(h) * product of t_i(h, scope_i).

        This adds a root H, whose number is returned, and an observed child of H for each scope. For
        each h, a child's table is scaled to a maximum of 1, and the scale goes into H's prior.

        Args:
            log_weights: ln w, (states of H,).
            terms: batches of scopes of one shape, each with its ln t:
                (scopes, states of H, *shape).
            gains: for each batch, a factor on its tables that is not in logarithms, and so keeps
                its derivatives at 0.
        """
        xp = namespace(log_weights, *[logs for _, logs in terms])
        tops = [largest(logs, keep=2) for _, logs in terms]
        log_prior = log_weights + sum(top.sum(axis=0) for top in tops)
        peak = largest(log_prior)
        # What would underflow in H's prior is shared among its children instead.
        deepest = 0.5 * math.log(np.finfo(log_prior.dtype).tiny)
        excess = constant(
            xp.where(log_prior > -np.inf, xp.minimum(log_prior - peak - deepest, 0), 0)
        )
        prior = xp.exp(log_prior - peak - excess)
        self.log_scale = self.log_scale + peak + xp.log(prior.sum())
        state = self.add("state", (), prior / prior.sum())
        children = sum(len(scopes) for scopes, _ in terms)
        share = excess / max(1, children)
        if xp is not np or share.min() < deepest:  # Too much to share: H gets findings for it.
            self.weigh("shield", (state,), excess)
            share = 0 * share
        for (scopes, logs), top, gain in zip(terms, tops, gains or [1.0] * len(terms), strict=True):
            shift = (share - top).reshape(top.shape + (1,) * (logs.ndim - 2))
            for scope, table in zip(scopes, unstack(xp.exp(logs + shift) * gain), strict=True):
                self.observe("shield", (state, *scope), table)
        return state

    def include(self, other: "Gadget", numbers: Sequence[int]) -> list[int]:
        """Multiply by another gadget, whose given variables are this one's variables `numbers`.

        Only its nodes are copied, not what it has merged, joined or recast. Returns the number here
        of each of its variables.
        """
        place = list(numbers)
        for role, parents, table in other.hidden:
            place.append(self.add(role, [place[parent] for parent in parents], table))
        for role, parents, table in other.observed:
            self.observe(role, [place[parent] for parent in parents], table)
        self.log_scale = self.log_scale + other.log_scale
        return place

    def observing(self, role: str, parents: Sequence[int], chance: Array) -> "Gadget":
        """A copy with one more finding."""
        twin = copy(self)
        twin.sizes, twin.hidden = list(self.sizes), list(self.hidden)
        twin.observed = [*self.observed, Helper(role, tuple(parents), chance)]
        return twin

    def unjoined(self) -> "Gadget":
        """A copy without `joined` factors, for a method whose cost grows with each table's size."""
        twin = copy(self)
        twin.joined = []
        return twin

    def factors(self, numbers: Sequence[int] | None = None, first: int = 0) -> list[Factor]:
        """The hidden nodes' tables in order, unless merged, and then a factor for each finding.

        Args:
            numbers: new numbers for the given variables. By default all keep theirs.
            first: with `numbers`, the new number of the first hidden node.
        """
        new = range(len(self.sizes))
        place = new if numbers is None else [*numbers, *range(first, first + len(self.hidden))]
        at = place.__getitem__
        findings = [
            Factor(tuple(map(at, helper.parents)), helper.table) for helper in self.observed
        ]
        absent = set[int]()
        for position, (hidden, product) in self.merged.items():
            findings[position] = Factor((*findings[position].scope, *map(at, hidden)), product)
            absent.update(hidden)
        for run, (scope, table, _) in reversed(self.joined):
            findings[run] = [Factor(tuple(map(at, scope)), table)]
        tables = [
            Factor((*map(at, helper.parents), at(number)), helper.table, True)
            for number, helper in enumerate(self.hidden, self.given)
            if number not in absent
        ]
        if self.recast is not None:
            (form, variables), start = self.recast
            recast = Recast(form, tuple(map(at, variables)))
            tables, findings[start:] = _marked(tables, recast), _marked(findings[start:], recast)
        return tables + findings


def _marked(factors: list[Factor], recast: Recast) -> list[Factor]:
    """The factors, marked as ones that the engine may replace by the `recast`."""
    marked = [Replaceable(*factor) for factor in factors]
    for factor in marked:
        factor.recast = recast
    return [*marked]


class ShieldForm(NamedTuple):
    """One group's shield, as a method found it. Variables are numbered as in its `Problem`."""

    method: str
    gadget: Gadget
    """Stands for g(s), which is 1/f(s) up to `error`, scale included. Any value serves where f is
    0. It does not hold the constraints themselves."""
    error: float = 0.0
    """max(f g) / min(f g) - 1 over the states with f > 0."""
    certified: bool = True
    """The error was enumerated or bounded, not estimated from samples."""
    note: str = ""
    """A few words for the printed account, such as "clones widened to 3 states"."""
    tables: Mapping[int, Factor] | None = None
    """New tables for the members, if the method rewrites them. The constraints are then part of
    these, and are not added."""


def largest(logs: SameArray, keep: int = 0) -> SameArray:
    """The maximum over all but the first `keep` axes, as a constant: 0 where all are -inf."""
    top = constant(logs).max(axis=tuple(range(keep, logs.ndim)))
    return namespace(top).where(top == -np.inf, 0.0, top)[()]
