"""Derivatives of ln P(rows) by a network's entries, through its shields and noisy tables.

The *entries* are all the numbers of a network as one vector (`model.entries`). `sensitivity`, `fit`
and `calibrate` state what they need as weighted sums of ln P(row), and get the gradient here.

A shield multiplies the network by 1 / f(s), where f(s) is the probability that a group's
constraints hold given the state s of its shield nodes. Since f depends on the entries too,

    d ln P(row) = (the derivative with 1/f held constant) - sum over s of P(s | row) d ln f(s)

`differentiable` chooses one of three ways to compute this:

    OnEngine    each term is a plain call of the engine; each 1/f must be a small table, or
                have all its shield nodes observed
    ByCase      the same, with the noisy leaves lowered for each case
    ByTracing   JAX differentiates the whole query, which suits any shield but must compile
"""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, Result, Rows, Scope, Task
from jaxshield.errors import TooLarge
from jaxshield.lowering.graphs import lower, solve_model
from jaxshield.lowering.noisy.case import Rest
from jaxshield.lowering.noisy.leaves import NoisyLeaves
from jaxshield.lowering.noisy.reuse import Reused
from jaxshield.lowering.noisy.solving import solve_cases
from jaxshield.model.constraints import Constraint
from jaxshield.model.entries import Block, blocks_of, entries_of
from jaxshield.model.network import Network
from jaxshield.modes import own_settings
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import LOG_RANGE
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.shielding.groups.problem import all_states
from jaxshield.shielding.groups.zeros import SMALL
from jaxshield.tracing import Array, Packed, Part, concrete

DERIVATIVES = Task("derivatives")
_PLANS_OF_CASES = 2**29
"""The bytes of plans that `ByCase` keeps from one call to the next."""


class Derivatives(NamedTuple):
    """Each row's log mass, and the gradient of their weighted sum by the entries.

    The gradient is right up to a constant added to each row of a table. That constant drops out
    along any change that keeps the row's sum at 1.

    Attributes:
        log_mass: (rows,).
        gradient: (entries,).
        direct: the gradient with every 1/f held constant, if that is known. Times the entries, it
            gives their expected counts, as EM needs them.
    """

    log_mass: np.ndarray
    gradient: np.ndarray
    direct: np.ndarray | None


def grouped(net: Network) -> set[int | None]:
    """The nodes whose tables some f depends on, and None, which stands for constraints' weights."""
    return {None, *(node for group in groups_of(net) for node in group.members)}


def differentiable(
    net: Network,
    moving: Set[int | None],
    groups: Sequence[int],
    known: Set[int],
    options: Options,
    task: Task = DERIVATIVES,
    leaves: NoisyLeaves | None = None,
    widest: int = SMALL,
) -> "OnEngine | ByCase | ByTracing":
    """A function `(entries, rows) -> Derivatives`, by the fastest way that suits the shields.

    Args:
        net: gives the shapes and the zeros. Weights that move must be at most 1.
        moving: the nodes whose entries change, and None if constraints' weights do.
        groups: the positions of the groups that the rows can depend on, from `groups_for`.
        known: the nodes that all rows observe.
        task: the engine's task, which says whether derivatives by entries that are 0 are needed.
        leaves: noisy nodes that are best lowered for each case.
        widest: the most joint states of a shield whose 1/f is made a table.
    """
    if leaves is not None:
        others = moving - set(leaves.nodes)
        inner = differentiable(leaves.rest, others, groups, known, options, task)
        if isinstance(inner, OnEngine):
            return ByCase(net, leaves, inner)
    # The mass without evidence needs all of a shield, not just what the rows show of it.
    shown = known if lower(net, NO_EVIDENCE, (), options).normalised else set()
    base = Base.of(net)
    wide = [number for number in groups if base.problems[number].volume > widest]
    if all(shown >= set(base.groups[number].shield) for number in wide):
        found = _enumerated(base, groups, shown, None in moving, options, task, widest)
        if not groups or found.graph(concrete(entries_of(net))) is not None:
            return found
    if not moving & grouped(net):
        try:
            return with_fixed_shields(
                net, lower(net, NO_EVIDENCE, range(len(net)), options).graph, options
            )
        except TooLarge:
            pass
    return ByTracing(net, moving, known, options, task.at_zeros)


class EntryGraph:
    """A factor graph as a function of a network's entries, which some of its factors copy.

    Args:
        like: gives the structure, and the values of the other factors.
        blocks: for each factor that is a copy, the block of entries that it holds.
        size: the number of entries.
    """

    def __init__(self, like: FactorGraph, blocks: Mapping[int, Block], size: int) -> None:
        self.like, self._size = like.unshared(), size
        sources = np.full(len(self.like.values), -1)
        for factor, (_, span, _) in blocks.items():
            sources[self.like.structure.spans[factor][0]] = np.arange(span.start, span.stop)
        self._places = np.flatnonzero(sources >= 0)
        self._sources: Any = sources[self._places]
        if np.array_equal(sources[:size], np.arange(size)) and len(self._places) == size:
            self._places = self._sources = slice(size)  # As without noisy tables and weights.

    def values(self, entries: np.ndarray) -> np.ndarray:
        """The graph's vector of values at these entries."""
        values = self.like.values.copy()
        values[self._places] = entries[self._sources]
        return values

    def graph(self, values: np.ndarray, log_scale: float = 0.0) -> FactorGraph:
        """The graph with these values, times exp(log_scale)."""
        return FactorGraph.of_values(self.like.structure, values, self.like.log_scale + log_scale)

    def gradient(self, slopes: Array) -> np.ndarray:
        """Derivatives by the graph's values, as derivatives by the entries."""
        gradient = np.zeros(self._size)
        gradient[self._sources] = slopes[self._places]
        return gradient


class _Shield(NamedTuple):
    """A constrained group whose f is computed anew for each set of entries.

    Attributes:
        local: its tables and constraints. With the shield nodes observed, their mass is f.
        nodes: the shield nodes, by their numbers in the network. In `local` they come first.
        factor: the place of 1/f in the whole graph. None where the rows observe all shield nodes:
            1/f is then one number a row, which no posterior depends on.
    """

    local: EntryGraph
    nodes: tuple[int, ...]
    factor: int | None


class _GraphsAt(NamedTuple):
    """The graphs at some entries: the whole one if 1/f fits a table, and each shield's."""

    entries: np.ndarray
    whole: FactorGraph | None
    local: list[FactorGraph]


class OnEngine:
    """Derivatives from plain calls of the engine: one on the whole graph, and one for each f."""

    def __init__(
        self, whole: EntryGraph, shields: list[_Shield], options: Options, task: Task
    ) -> None:
        self.whole, self._shields, self.options, self.task = whole, shields, options, task
        self._for_f = replace(options, dtype="float64", distributed=False, progress=False)
        self._last: _GraphsAt | None = None

    def _states(self, shield: _Shield) -> Rows:
        """A row for each joint state of the shield nodes."""
        inputs = len(shield.nodes)
        return Rows(tuple(range(inputs)), all_states(shield.local.like.sizes[:inputs]))

    def graph(self, entries: np.ndarray) -> FactorGraph | None:
        """The graph at `entries`, or None if some 1/f has too wide a range for a table."""
        return self._graphs(entries).whole

    def _graphs(self, entries: np.ndarray) -> _GraphsAt:
        last = self._last
        if last and (last.entries is entries or np.array_equal(last.entries, entries)):
            return last
        values, log_scale = self.whole.values(entries), 0.0
        local = [shield.local.graph(shield.local.values(entries)) for shield in self._shields]
        for shield, f_graph in zip(self._shields, local, strict=True):
            if shield.factor is not None:
                log_f = solve(f_graph, self._states(shield), MASS, self._for_f).log_mass
                logs = np.where(log_f > -np.inf, log_f, np.inf)
                if log_f.max() - logs.min() > LOG_RANGE:
                    return _GraphsAt(entries, None, local)
                span = self.whole.like.structure.spans[shield.factor][0]
                values[span] = np.exp(logs.min() - logs)  # 1/f, scaled to at most 1.
                log_scale -= logs.min()
        kept = entries.copy() if entries.flags.writeable else entries
        self._last = last = _GraphsAt(kept, self.whole.graph(values, float(log_scale)), local)
        return last

    def __call__(
        self, entries: np.ndarray, rows: Rows, run: Callable[..., Result] | None = None
    ) -> Derivatives:
        """`run`, if given, is called in place of `engine.solve` on the whole graph."""
        _, graph, local = self._graphs(entries)
        if graph is None:
            return Derivatives(np.full(rows.length, np.nan), entries * np.nan, None)
        log_mass, slopes = (run or solve)(graph, rows, self.task, self.options)
        gradient = direct = self.whole.gradient(slopes)
        for shield, f_graph in zip(self._shields, local, strict=True):
            if shield.factor is None:
                codes = rows.codes[:, [rows.columns.index(node) for node in shield.nodes]]
                weights = np.where(log_mass > -np.inf, rows.weighting, 0)
                states = Rows(tuple(range(len(shield.nodes))), codes, weights=weights)
            else:
                span = graph.structure.spans[shield.factor][0]
                states = self._states(shield)._replace(weights=slopes[span] * graph.values[span])
            log_f, by_f = solve(f_graph, states, self.task, self._for_f)
            gradient = gradient - shield.local.gradient(by_f)
            if shield.factor is None:
                log_mass = log_mass - np.where(log_f > -np.inf, log_f, 0)
        return Derivatives(np.asarray(log_mass), gradient, direct)


class ByCase:
    """Derivatives where the noisy leaves are lowered for each case.

    `inner` differentiates the network without them, in which each leaf has a stand-in table.
    """

    def __init__(self, net: Network, leaves: NoisyLeaves, inner: OnEngine) -> None:
        self.leaves, self.inner, self._reused = leaves, inner, Reused(_PLANS_OF_CASES)
        self._entries = concrete(entries_of(leaves.rest))
        self._of_leaves, self._stand_ins = self._marks(net), self._marks(leaves.rest)

    def _marks(self, net: Network) -> np.ndarray:
        """For each entry of `net`, whether it belongs to one of the leaves."""
        blocks, holds = blocks_of(net), self.leaves.holds
        marks = [block.node is not None and holds[block.node] for block in blocks]
        return np.repeat(marks, [block.span.stop - block.span.start for block in blocks])

    def __call__(self, entries: np.ndarray, rows: Rows) -> Derivatives:
        leaf_entries, others = entries[self._of_leaves], self._entries.copy()
        others[~self._stand_ins] = entries[~self._of_leaves]
        by_leaves = np.full(len(leaf_entries), np.nan)

        def run(graph: FactorGraph, rows: Rows, task: Task, options: Options) -> Result:
            rest = Rest(self.leaves, graph, leaf_entries, self._reused)
            log_mass, slopes = solve_cases(rest, rows, task, options)
            by_leaves[:] = slopes[len(graph.values) :]
            return Result(log_mass, slopes[: len(graph.values)])

        def joined(by_others: np.ndarray) -> np.ndarray:
            gradient = np.empty(len(entries))
            gradient[self._of_leaves], gradient[~self._of_leaves] = (
                by_leaves,
                by_others[~self._stand_ins],
            )
            return gradient

        log_mass, gradient, direct = self.inner(others, rows, run)
        return Derivatives(log_mass, joined(gradient), None if direct is None else joined(direct))


def table_blocks(base: Base, blocks: list[Block]) -> dict[int, Block]:
    """The factors of a lowered network that are a table, link or leak, with the block of each."""
    of_node: dict[int, list[Block]] = {}
    for block in blocks:
        if block.node is not None:
            of_node.setdefault(block.node, []).append(block)
    plain = {node: held[0] for node, held in of_node.items() if len(held) == 1}
    noisy = {node: held for node, held in of_node.items() if len(held) > 1}
    # Among the helpers of noisy nodes, leaks and links are those with no helper for a parent.
    parents, first = base.plain.structure.parents, len(base.net)
    chains = [helper for node in noisy for helper in base.helpers_of(node)]
    helpers = [helper for helper in chains if max(parents[helper], default=0) < first]
    leaks_first = [block for *links, leak in noisy.values() for block in (leak, *links)]
    return plain | dict(zip(helpers, leaks_first, strict=True))


def with_fixed_shields(net: Network, graph: FactorGraph, options: Options) -> OnEngine:
    """Derivatives on a lowered graph of `net`. They are right for entries that no f depends on."""
    blocks = blocks_of(net)
    whole = EntryGraph(graph, table_blocks(Base.of(net), blocks), blocks[-1].span.stop)
    return OnEngine(whole, [], options, DERIVATIVES)


def _enumerated(
    base: Base,
    groups: Collection[int],
    known: Set[int],
    weights_move: bool,
    options: Options,
    task: Task,
    widest: int,
) -> OnEngine:
    """An `OnEngine` whose graph has each 1/f as one table over all states of its shield nodes.

    A shield of more than `widest` states gets no table, so its nodes must be `known`. Constraints'
    weights that move are not rescaled, so that their factors are plain copies of entries.
    """
    net, blocks = base.net, blocks_of(base.net)
    tables, size = table_blocks(base, blocks), blocks[-1].span.stop
    weighted = [i for i, rule in enumerate(net.constraints) if isinstance(rule, Constraint)]
    weights = dict(zip(weighted, [block for block in blocks if block.node is None], strict=True))
    added: list[tuple[Factor, Block | None]] = []
    gadgets, shields = [], []
    for number in groups:
        group, problem = base.groups[number], base.problems[number]
        numbers, factors = problem.numbers, list(problem.tables)
        copied = {i: tables[n] for i, n in enumerate(problem.member_nodes) if n in tables}
        # Weights that move become plain factors. The other rules are enforced as in a query.
        moving = [rule for rule in problem.rules if weights_move and isinstance(rule, Factor)]
        for rule, position in zip(moving, filter(weights.get, group.rules), strict=weights_move):
            copied[len(factors)] = weights[position]
            factors.append(rule)
            scope = tuple([numbers[variable] for variable in rule.scope])
            added.append((rule._replace(scope=scope), weights[position]))
        still = [rule for rule in problem.rules if not (weights_move and isinstance(rule, Factor))]
        enforced = replace(problem, rules=tuple(still)) if moving else problem
        gadget, apart = enforced.constraint, enforced.nearly_observed(known)
        gadgets.append((problem, enforced.enforcement.apart if apart else gadget))
        factors += gadget.factors()
        local = FactorGraph(
            gadget.sizes, factors, observable=problem.inputs, log_scale=gadget.log_scale
        )
        shields.append(_Shield(EntryGraph(local, copied, size), group.shield, None))
        if problem.volume <= widest:
            shields[-1] = shields[-1]._replace(factor=len(added))
            added.append((Factor(group.shield, np.ones(problem.shape)), None))
    rest = base.graph(gadgets)
    first, factors = len(rest.factors), [*rest.factors, *(factor for factor, _ in added)]
    tables |= {first + place: block for place, (_, block) in enumerate(added) if block}
    whole = FactorGraph(
        rest.sizes, factors, rest.fixed, observable=len(net), log_scale=rest.log_scale
    )
    shields = [x if x.factor is None else x._replace(factor=first + x.factor) for x in shields]
    return OnEngine(EntryGraph(whole, tables, size), shields, options, task)


class ByTracing:
    """Derivatives from `jax.grad`, for shields of any form. It compiles for each shape of rows."""

    def __init__(
        self,
        net: Network,
        moving: Set[int | None],
        known: Set[int],
        options: Options,
        at_zeros: bool,
    ) -> None:
        self.net, self.moving, self.known, self.options = net, moving, frozenset(known), options
        self._nonzero = None if at_zeros else concrete(entries_of(net)) != 0
        self._compiled = jax.jit(jax.grad(self._weighted, has_aux=True), static_argnums=(2, 3))

    def _weighted(
        self, entries: Array, arrays: Any, columns: Scope, soft: Any
    ) -> tuple[Array, Array]:
        net = traced_network(self.net, Packed(entries, nonzero=self._nonzero), self.moving)
        rows = with_arrays(Rows(columns, arrays[0], soft, complete=self.known), arrays)
        log_mass = solve_model(net, rows, MASS, self.options).log_mass
        return (log_mass * rows.weighting).sum(), log_mass

    def __call__(self, entries: np.ndarray, rows: Rows) -> Derivatives:
        soft = tuple([block._replace(table=None) for block in rows.soft])
        with own_settings():
            gradient, log_mass = self._compiled(entries, arrays_of(rows), rows.columns, soft)
            return Derivatives(np.asarray(log_mass), np.array(gradient), None)


def traced_network(net: Network, entries: Packed, moving: Set[int | None]) -> Network:
    """The network with the `moving` nodes' tables taken from traced entries, unchecked."""
    leaves, treedef = jax.tree.flatten(net)
    for number, (node, span, shape) in enumerate(blocks_of(net)):
        if node in moving:
            leaves[number] = Part(entries, span.start, shape)
    return Network.of_parts(net.structure, *treedef.unflatten(leaves).tree_flatten()[0])


def arrays_of(rows: Rows) -> Any:
    """The codes, weights and soft tables of some rows: the arguments of a compiled function."""
    return rows.codes, rows.weights, [block.table for block in rows.soft]


def with_arrays(rows: Rows, arrays: Any) -> Rows:
    """The inverse of `arrays_of`: rows with the columns and scopes of `rows`, and these arrays."""
    codes, weights, tables = arrays
    soft = [block._replace(table=table) for block, table in zip(rows.soft, tables, strict=True)]
    return rows._replace(codes=codes, weights=weights, soft=tuple(soft))


def groups_for(net: Network, rows: Rows, asked: Sequence[int]) -> tuple[int, ...]:
    """The positions of the constrained groups that a query depends on.

    A group that excludes states of its causes changes their distribution, so it always counts.
    """
    if not net.constraints:
        return ()
    shields = Shields.of(net, for_rows=True)
    return tuple(sorted({*shields.active(rows, asked).groups, *shields.excluding}))
