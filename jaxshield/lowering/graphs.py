"""Lowering: turning a model into the factor graph that the engine runs, with its shields added.

`lower` gives one graph that holds everything. A few kinds of model are too large or too slow that
way, so a `Lowered` may carry parts that the graph lacks, and `Lowered.solve` picks the way to run
it:

    chunks   a shield too large for one table, made a chunk at a time      lowering.chunks
    counts   a count over many nodes, for a table of rows                  lowering.star, .roots
    leaves   noisy nodes without children, added for each case             lowering.noisy
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import DEFAULTS, Options
from jaxshield.engine.runtime.chunks import rows_by_pattern
from jaxshield.engine.types import Factor, Result, RowFactors, Rows, Task
from jaxshield.errors import TooLarge
from jaxshield.lowering.chunks import solve_chunks
from jaxshield.lowering.noisy.case import Rest
from jaxshield.lowering.noisy.leaves import NoisyLeaves, leaves_for
from jaxshield.lowering.noisy.solving import solve_cases
from jaxshield.lowering.parts import solve_by_nodes, solve_by_rows
from jaxshield.lowering.roots import solve_without_priors
from jaxshield.lowering.star.arms import Stars, stars_of
from jaxshield.lowering.star.marginals import solve_stars, stars_pay
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.modes import numpy_rules
from jaxshield.shielding.exact.chunks import Chunks
from jaxshield.shielding.exact.shields import Shields, WideCount
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.room import room
from jaxshield.tracing import is_traced

Model = Network | MarkovNetwork


class Lowered(NamedTuple):
    """A model's factor graph, with what else is needed to run a task on it."""

    graph: FactorGraph
    """Variable i is node i of the model, and factor i its table. The helpers of noisy nodes follow,
    numbered as in `expand_noisy(model)`, each with its table. Constraints and shields come last."""
    normalised: bool
    """The graph's mass without evidence is known to be 1."""
    exact: bool = True
    """False for a network whose exported shield is only approximate."""
    row_factors: tuple[RowFactors, ...] = ()
    """Factors that differ from row to row, to go with the evidence."""
    leaves: NoisyLeaves | None = None
    """Noisy nodes whose tables the graph lacks, as they are lowered for each case."""
    chunks: Chunks | None = None
    """Anti-factors for which the graph only has stand-ins, as they are made chunk by chunk."""
    counts: tuple[WideCount, ...] = ()
    """The graph's counts of at least, at most or exactly one, which may form stars."""

    def rest(self, leaves: NoisyLeaves) -> Rest:
        """The graph and the leaves' entries, from which the graph of each case is built."""
        if self.graph.traced or is_traced(leaves.entries):
            with numpy_rules():
                return Rest(leaves, self.graph, leaves.entries)
        return self.graph.memo.fetch("rest", Rest, leaves, self.graph, leaves.entries)

    def stars(self) -> Stars | None:
        """The parts of a concrete graph that are stars (see `lowering.star`), or None."""
        if not self.counts or self.leaves or self.chunks:
            return None
        stars = self.graph.memo.fetch("stars", stars_of, self.graph, self.counts)
        return stars if stars.each else None

    def stars_for(self, rows: Rows, task: Task, options: Options) -> Stars | None:
        """`stars()`, if they are the faster way to run this task. Otherwise None."""
        worth = self.counts and stars_pay(self.graph, self.counts, rows, task, options)
        return self.stars() if worth else None

    def solve(self, rows: Rows, task: Task, options: Options) -> Result:
        """Run a task as `engine.solve` would. `rows.soft` must already include `row_factors`."""
        if self.chunks is not None:
            return solve_chunks(self.graph, self.chunks, rows, task, options)
        if stars := self.stars_for(rows, task, options):
            return solve_stars(self.graph, stars, rows, task, options)
        if self.leaves is None:
            run = solve_without_priors if self.counts else solve_by_nodes
            return run(self.graph, rows, task, options)
        return solve_cases(self.rest(self.leaves), rows, task, options)


def lower(
    model: Model,
    rows: Rows,
    asked: Sequence[int],
    options: Options = DEFAULTS,
    chunked: bool = False,
) -> Lowered:
    """The factor graph of a checked model, valid for the evidence `rows` and the nodes `asked`.

    A constrained group with nothing observed or asked at or below it is left out, with its
    constraints.

    Args:
        options: apply where a shield's f is computed for the rows, and limit the tables that are
            made.
        chunked: allow a shield to come in `chunks`. Only `Lowered.solve` can then run the graph.
    """
    lowered = model.memo.get("lowered")
    if lowered is not None:
        return lowered
    traced = model.traced or is_traced(rows.codes)
    limits = options.memory_limit, options.work_limit
    with numpy_rules() if traced else nullcontext(), room(*limits):
        return _lower(model, rows, asked, options, chunked and not (traced or rows.traced))


def lower_apart(
    model: Model,
    rows: Rows,
    asked: Sequence[int],
    options: Options,
    kept: Collection[int] = (),
    chunked: bool = False,
) -> Lowered:
    """As `lower`, but with the noisy leaves kept apart from the graph where that is faster.

    The nodes `kept` stay in the graph in any case. Run the result with `Lowered.solve`.
    """
    leaves = leaves_for(model, rows, asked, kept) if isinstance(model, Network) else None
    if leaves is None:
        return lower(model, rows, asked, options, chunked)
    lowered = lower(leaves.rest, rows, leaves.needed(rows, asked), options)
    return lowered._replace(normalised=lowered.normalised and not leaves.fixed, leaves=leaves)


def blank_patterns(rows: Rows) -> list[np.ndarray]:
    """The rows' numbers, grouped by their blanks, most blanks first. Traced rows stay together."""
    if is_traced(rows.codes) or rows.length < 2:
        return [np.arange(rows.length)]
    return sorted(rows_by_pattern(rows), key=lambda group: -(rows.codes[group[0]] < 0).sum())


def solve_model(model: Model, rows: Rows, task: Task, options: Options) -> Result:
    """Lower a checked model, and run a task on it.

    The log masses include the model's own findings: they are not yet divided by P(findings).
    """
    asked = [node for scope in task.outputs for node in scope]

    def run(rows: Rows, options: Options) -> Result:
        lowered = lower_apart(model, rows, asked, options, chunked=task.kind != "derivatives")
        return lowered.solve(rows._replace(soft=rows.soft + lowered.row_factors), task, options)

    return together_or_apart(lambda: run(rows, options), rows, run, options)


def together_or_apart(
    together: Callable[[], Result],
    rows: Rows,
    run: Callable[[Rows, Options], Result],
    options: Options,
) -> Result:
    """The result of `together()`, or if that is `TooLarge`, of `run` on each pattern of blanks.

    A column with any blank is hidden in a plan for all rows, so each pattern alone can be far
    cheaper.
    """
    try:
        return together()
    except TooLarge as error:
        if getattr(error, "final", False) or len(blank_patterns(rows)) == 1:
            raise
    return solve_by_rows(rows, blank_patterns, run, options)


def _lower(
    model: Model, rows: Rows, asked: Sequence[int], options: Options, chunked: bool
) -> Lowered:
    """A graph without constraints serves any query, so it is kept on the model."""
    if isinstance(model, MarkovNetwork):
        variables = model.variables
        factors = [Factor(variables.select(names), table) for names, table in model.factors]
        lowered = Lowered(FactorGraph.of_any(variables.sizes, factors), normalised=False)
    elif model.constraints:
        shields = Shields.of(model, for_rows=True)
        graph, row_factors, chunks, counts = shields.factors(rows, asked, options, chunked)
        normalised = not (graph.fixed or shields.excluding)
        return Lowered(graph, normalised, _exact(model), row_factors, chunks=chunks, counts=counts)
    else:
        graph = Base(model).graph()
        lowered = Lowered(graph, not graph.fixed, _exact(model))
    if not lowered.graph.traced:
        model.memo["lowered"] = lowered
    return lowered


def _exact(net: Network) -> bool:
    """Whether the network has no exported shield, or one that is certified to be exact."""
    record = net.structure.shielded
    return record is None or (record.certified and record.error <= 1e-9)
