"""One query on many variants of a network, which differ in the numbers of some tables.

Where it can be, each pair of a variant and a case is one row for the engine, so all share one plan.
There are two ways to give each row its tables:

- With few cases, a table that varies has 1 for each nonzero entry in the graph, and each row brings
  the variant's table as a factor of its own. A shield divides by f, the probability that its
  constraint holds, which changes with the tables. So each row also brings the network's f over the
  variant's.
- With more cases, and no constraints, the variant is an observed variable, and a further parent in
  each table that varies. No table is then copied for each case.

Otherwise each variant is built as a network, and answered on its own.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.seen import always_seen
from jaxshield.engine.types import Factor, RowFactors, Rows, Scope, Task
from jaxshield.errors import TooLarge
from jaxshield.lowering.gradients import groups_for, table_blocks
from jaxshield.lowering.graphs import Lowered, lower_apart, solve_model
from jaxshield.lowering.parts import solve_by_nodes
from jaxshield.model.entries import blocks_of
from jaxshield.model.network import Network, trusted_copy
from jaxshield.model.structure import reach
from jaxshield.progress import progress_bar
from jaxshield.segments import chunk_slices
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.membership import dependencies_of, groups_of
from jaxshield.shielding.groups.zeros import SMALL
from jaxshield.shielding.stacked.normalisers import log_f_of
from jaxshield.tracing import concrete

Tables = Mapping[int, np.ndarray]
"""`{position in blocks_of(net): (variants, *that block's shape)}`, with the network's zeros."""

_ENTRIES_AT_ONCE = 1 << 22
"""The most table entries that are held at a time, over all variants of a chunk."""
_BYTES_AN_ENTRY = 64
"""Memory for one of those, with the copies that are made on its way to the kernel."""
_MANY_CASES = 40
"""From so many cases on, a call for each variant is faster than a copy of it for each case."""
_LOOKUPS_A_NODE = 1 << 15
"""Table entries that the engine looks up by row in the time that a call spends on each node."""


def bearing_on(net: Network, rows: Rows, asked: Sequence[int]) -> set[int]:
    """The nodes whose tables the posteriors of `asked` depend on."""
    starts = {*asked, *rows.columns, *net.variables.select(net.findings)}.union(*rows.soft_scopes)
    if net.unsatisfiable == "exclude":
        groups = groups_of(net)
        starts.update(*[groups[number].shield for number in groups_for(net, rows, asked)])
    return reach(starts, dependencies_of(net))


def marginals_of_variants(
    net: Network,
    rows: Rows,
    asked: Sequence[int],
    options: Options,
    count: int,
    varying: Collection[int],
    tables: Callable[[slice], Tables],
) -> np.ndarray:
    """The marginals of `asked` end to end, (variants, rows, entries), for rows that are possible.

    Args:
        varying: the positions in `blocks_of(net)` of the arrays that vary. Their nodes must be
            among those that `bearing_on` gives.
        tables: gives those arrays for a slice of the `count` variants. It is called in order.
    """
    task, blocks = Task("marginals", tuple([(node,) for node in asked])), blocks_of(net)
    width = task.entries(net.variables.sizes)
    found = np.empty((count, rows.length, width), options.dtype)
    if not found.size:
        return found
    room = (options.memory_limit or default_limit()) / 2
    quiet = replace(options, progress=False, memory_limit=options.memory_limit and room)
    entries = sum(blocks[block].span.stop - blocks[block].span.start for block in varying)
    if as_rows := _VariantsAsRows.of(net, rows, task, quiet, varying):
        entries = (entries + as_rows.shield_entries + width) * rows.length
    elif as_rows := _VariantAsParent.of(net, rows, task, quiet, varying, entries):
        evidence = len(rows.columns) + sum(block.table[0].size for block in rows.soft)
        entries += (evidence + width) * rows.length
    most = int(min(_ENTRIES_AT_ONCE, room / _BYTES_AN_ENTRY))
    if entries > most:
        as_rows = None
    # Parts of one length share their compiled code.
    step = -(-count // -(-count // max(most // max(entries, 1), 1)))
    with progress_bar(count, options.progress, 1e-7 * count * entries, "variant") as advance:
        for span in chunk_slices(count, step):
            stacks, length = tables(span), span.stop - span.start
            if as_rows:
                try:
                    found[span] = as_rows(stacks, length)
                    advance(length)
                    continue
                except TooLarge:  # A network of its own can still be answered in parts.
                    as_rows = None
            for place in range(length):
                variant = _variant(net, {block: stack[place] for block, stack in stacks.items()})
                found[span.start + place] = solve_model(variant, rows, task, quiet).values.T
                advance(1)
    return found


def _variant(net: Network, tables: Mapping[int, np.ndarray]) -> Network:
    """The network with other arrays at some positions of `blocks_of(net)`."""
    leaves, treedef = jax.tree.flatten(net.tables)
    leaves = [tables.get(block, leaf) for block, leaf in enumerate(leaves)]
    return trusted_copy(net, tables=treedef.unflatten(leaves), checked=True)


def _sources(net: Network, varying: Collection[int]) -> dict[int, int]:
    """For each factor of the lowered network that varies, its position in `blocks_of(net)`."""
    blocks = blocks_of(net)
    starts = {blocks[block].span.start: block for block in varying}
    return {
        factor: starts[block.span.start]
        for factor, block in table_blocks(Base.of(net), blocks).items()
        if block.span.start in starts
    }


class _VariantAsParent(NamedTuple):
    """Answers a chunk of variants in one call, with the variant as an observed parent.

    Attributes:
        graph: that of the network.
        sources: for each factor that varies, its position in `blocks_of(net)`.
    """

    graph: FactorGraph
    sources: dict[int, int]
    rows: Rows
    task: Task
    options: Options

    @staticmethod
    def of(
        net: Network,
        rows: Rows,
        task: Task,
        options: Options,
        varying: Collection[int],
        entries: int,
    ) -> "_VariantAsParent | None":
        """None with constraints, or if so many varying `entries` are slow to look up by row."""
        if net.constraints or not 0 < entries * rows.length <= _LOOKUPS_A_NODE * len(net):
            return None
        try:
            lowered = lower_apart(net, rows, [node for (node,) in task.outputs], options)
        except TooLarge:
            return None
        if lowered.leaves:  # Each case has its own graph.
            return None
        return _VariantAsParent(lowered.graph, _sources(net, varying), rows, task, options)

    def __call__(self, tables: Tables, count: int) -> np.ndarray:
        """The marginals for `count` variants, (variants, cases, entries)."""
        whole, cases = self.graph, self.rows.length
        variant, factors = len(whole.sizes), list(whole.factors)
        for number, block in self.sources.items():
            scope, _, conditional = factors[number]
            factors[number] = Factor((variant, *scope), tables[block], conditional)
        graph = FactorGraph((*whole.sizes, count), factors, whole.fixed, headroom=whole.headroom)
        rows = self.rows.take(np.tile(np.arange(cases), count))
        codes = np.column_stack([rows.codes, np.arange(count, dtype=np.int32).repeat(cases)])
        rows = rows._replace(columns=(*rows.columns, variant), codes=codes)
        result = solve_by_nodes(graph, rows, self.task, self.options)
        return concrete(result.values).T.reshape(count, cases, -1)


class _VariantsAsRows:
    """Answers a chunk of variants in one call, with a row for each variant and case.

    Attributes:
        known: the state in each case of each variable that all cases observe.
        sources: for each factor that varies, its position in `blocks_of(net)`.
        problems: the groups whose shields change with the tables.
        shield_entries: the entries of those shields together.
    """

    def __init__(
        self, net: Network, rows: Rows, task: Task, options: Options, varying: Collection[int]
    ) -> None:
        self.task, self.options, self.base = task, options, Base.of(net)
        self.lowered = lower_apart(net, rows, [node for (node,) in task.outputs], options)
        self.rows = rows._replace(soft=rows.soft + self.lowered.row_factors)
        self.known = {v: rows.codes[:, rows.columns.index(v)] for v in always_seen(rows)}
        self.known |= {v: np.full(rows.length, state) for v, state in self.base.fixed.items()}
        blocks = blocks_of(net)
        self.sources = _sources(net, varying)
        groups = self.base.groups_among([blocks[block].node or 0 for block in varying])
        # Where all shield nodes are known, 1/f is one number a row, which no posterior depends on.
        self.problems = [
            self.base.problems[number]
            for number in groups
            if not self.known.keys() >= set(self.base.groups[number].shield)
        ]
        self._lowered: dict[float, Lowered] = {}
        self.shield_entries = sum(problem.volume for problem in self.problems)

    @staticmethod
    def of(
        net: Network, rows: Rows, task: Task, options: Options, varying: Collection[int]
    ) -> "_VariantsAsRows | None":
        """None where the cases are many, each has its own graph, or a shield is not one table."""
        if rows.length >= _MANY_CASES:
            return None
        try:
            as_rows = _VariantsAsRows(net, rows, task, options, varying)
        except TooLarge:
            return None
        wide = any(problem.volume > SMALL for problem in as_rows.problems)
        return None if wide or as_rows.lowered.leaves else as_rows

    def __call__(self, tables: Tables, count: int) -> np.ndarray:
        """The marginals for `count` variants, (variants, cases, entries)."""
        stacks = {factor: tables[block] for factor, block in self.sources.items()}
        alike: dict[tuple[bool, Scope], list[tuple[Scope, np.ndarray]]] = {}

        # Factors of one shape are stacked into one block of the rows.
        def add(scope: Scope, stack: np.ndarray, log: bool) -> np.ndarray:
            table = self._by_row(scope, stack)
            if free := tuple([variable for variable in scope if variable not in self.known]):
                alike.setdefault((log, table.shape), []).append((free, table))
            return table

        # ln of how far the scaling of each row's tables, described below, can raise a sum.
        growth = np.zeros(count * self.rows.length)
        for factor, stack in stacks.items():
            scope = self.base.factors[factor].scope
            table = add(scope, stack, False)
            if scope[-1] not in self.known:
                growth -= np.log(table.reshape(len(table), -1).max(axis=1))
        for problem in self.problems:
            given = concrete(problem.log_f)
            logs = log_f_of(problem, stacks)[0].reshape(count, *problem.shape)
            ratio = np.subtract(given, logs, out=np.zeros_like(logs), where=given > -np.inf)
            add(problem.numbers[: problem.inputs], ratio, True)
        soft = [
            RowFactors(
                tuple([scope for scope, _ in members]), np.stack([x for _, x in members], 1), log
            )
            for (log, _), members in alike.items()
        ]
        rows = self.rows.take(np.tile(np.arange(self.rows.length), count))
        rows = rows._replace(soft=(*rows.soft, *soft))
        # The engine scales each row's table to a maximum of 1, after which sums can pass 1. The
        # bound on them is rounded up, so that other draws find their code compiled.
        lowered = self._with_headroom(2.0 ** math.ceil(math.log2(growth.max() + 16)))
        values = concrete(lowered.solve(rows, self.task, self.options).values)
        return values.T.reshape(count, self.rows.length, -1)

    def _with_headroom(self, more: float) -> Lowered:
        """The graph with 1 for each entry that varies, and `more` added to its headroom."""
        if more not in self._lowered:
            whole = self.lowered.graph
            factors = list(whole.factors)
            for number in self.sources:
                factors[number] = Factor(
                    factors[number].scope, 1.0 * (concrete(factors[number].table) > 0)
                )
            graph = FactorGraph(
                whole.sizes,
                factors,
                whole.fixed,
                observable=whole.observable,
                headroom=whole.headroom + more,
            )
            self._lowered[more] = Lowered(graph, normalised=False)
        return self._lowered[more]

    def _by_row(self, scope: Scope, stack: np.ndarray) -> np.ndarray:
        """A stack of tables at each case's known states, (variants * cases, *the other axes).

        The engine could not slice an observed variable out of the graph if a row's factor had it.
        """
        axes = [axis for axis, variable in enumerate(scope, 1) if variable in self.known]
        if not axes:
            return stack.repeat(self.rows.length, axis=0)
        codes = [self.known[scope[axis - 1]] for axis in axes]
        taken = np.moveaxis(stack, axes, range(1, len(axes) + 1))[:, *codes]
        return taken.reshape(-1, *taken.shape[2:])
