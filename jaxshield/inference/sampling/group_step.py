"""Drawing the members of a constrained group together, given its shield nodes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.runtime.slicing import row_seeds
from jaxshield.engine.solve import solve
from jaxshield.engine.types import Rows, Scope, Task
from jaxshield.errors import ShieldError, excluding, listing
from jaxshield.inference.sampling.batch import SampleBatch
from jaxshield.inference.sampling.categorical import Categorical, TableDraw, row_numbers
from jaxshield.model.network import Network
from jaxshield.shielding.groups.problem import UNCOMPILED, Problem, all_states
from jaxshield.tracing import concrete

_MOST_ENTRIES = 1 << 16
"""The most entries of a group's joint table, P(members | shield nodes)."""
_ENTRIES_A_FACTOR = 100
"""The fixed cost of a factor on NumPy, in table entries."""
_WORTH_COMPILING = 5e7
"""Rows times table entries that take NumPy about as long as compiling does."""


class GroupStep:
    """Draws a group's members from P(members | shield nodes, the constraints hold).

    That is the posterior in the group's own graph, so no shield is needed. Its normaliser is f, the
    probability that the constraints hold given the shield nodes. A small group becomes one table.
    The engine draws a wide one, with each sample as a row.

    Attributes:
        inputs, members: the variables of the group's graph that are shield nodes, and member nodes.
        parents, nodes: the same as numbers in the network.
        small: whether the group is drawn from one table.
    """

    def __init__(self, net: Network, problem: Problem) -> None:
        self.variables, self.unsatisfiable, self.problem = net.variables, net.unsatisfiable, problem
        self.inputs = tuple(range(problem.inputs))
        local = range(problem.inputs, len(problem.sizes))
        self.members = tuple([v for v in local if problem.numbers[v] < len(net)])
        self.nodes = tuple([problem.numbers[variable] for variable in self.members])
        self.parents = problem.shield_nodes
        self.shape = [problem.sizes[variable] for variable in self.members]
        entries = problem.volume * math.prod(self.shape)
        self.small = entries <= _MOST_ENTRIES and len(self.shape) <= 32

    def table_draws(self) -> list[TableDraw] | None:
        # With parents, lowering the network has refused or excluded the states where f is 0.
        if not self.small or not (self.parents or self._joint_table[1][0] > -np.inf):
            return None
        members = zip(self.nodes, all_states(self.shape).T, strict=True)
        return [
            TableDraw(node, self.parents, self._joint_table[0], states) for node, states in members
        ]

    def draw(self, batch: SampleBatch) -> None:
        self.drop_unsatisfiable(
            batch, (self._from_table if self.small else self._from_engine)(batch)
        )

    def drop_unsatisfiable(self, batch: SampleBatch, log_f: np.ndarray) -> None:
        """Refuse or exclude the samples in which the constraints cannot hold."""
        failed = np.flatnonzero((log_f == -np.inf) & (batch.log_weights > -np.inf))
        if len(failed) and (self.unsatisfiable == "error" or not self.parents):
            names, indexes = self.variables.names, self.variables.state_indexes
            codes = batch.states[:, failed[0]]
            case = listing(f"{names[n]}={indexes[n].labels[codes[n]]}" for n in self.parents)
            raise ShieldError(
                f"No shield exists for {self.problem}: it cannot hold given {case or 'nothing'}. "
                f"Loosen it, or {excluding()}."
            )
        batch.log_weights[failed] = -np.inf

    @cached_property
    def _joint_table(self) -> tuple[Categorical, np.ndarray]:
        """The members' joint table for each state of the shield nodes, and ln f."""
        rows = Rows(self.inputs, all_states(self.problem.shape))
        task = Task("marginals", (self.members,))
        log_f, values = solve(self.problem.graph, rows, task, UNCOMPILED)
        return Categorical(np.where(log_f > -np.inf, values, 1 / len(values)).T), concrete(log_f)

    def _from_table(self, batch: SampleBatch) -> np.ndarray:
        """Fill in the members and weigh their evidence. Returns ln f of each sample."""
        (distributions, log_f), likelihood = self._joint_table, None
        if any(node in batch.seen for node in self.nodes):
            pairs = zip(self.nodes, self.shape, strict=True)
            parts = [batch.seen.get(node, np.zeros(size)) for node, size in pairs]
            likelihood = reduce(np.add.outer, parts).ravel()
        rows = row_numbers(batch.states, self.parents, self.variables.sizes)
        drawn = batch.draw_from(distributions, rows, likelihood)
        batch.states[list(self.nodes)] = all_states(self.shape).T.take(drawn, axis=1)
        return log_f.take(rows)

    def _from_engine(self, batch: SampleBatch) -> np.ndarray:
        """Fill in the members, and return ln f. A wide group with evidence is a `SummedGroup`."""
        rows = Rows(self.inputs, batch.states[list(self.parents)].T)
        rows = rows if self.inputs else rows.take([0])
        return draw_members(self.problem.graph, rows, self.members, self.nodes, batch)


def repays_compiling(graph: FactorGraph, rows: int) -> bool:
    """Whether so many rows on a group's graph repay compiling it."""
    entries = sum([_ENTRIES_A_FACTOR + factor.table.size for factor in graph.factors])
    return rows * entries > _WORTH_COMPILING


def draw_members(
    graph: FactorGraph, rows: Rows, variables: Scope, nodes: Sequence[int], batch: SampleBatch
) -> np.ndarray:
    """Fill in `nodes` with draws of a graph's `variables`. Returns each row's log mass.

    There is a row for each sample, or one for all.
    """
    options = batch.options
    if options.backend == "auto" and repays_compiling(graph, rows.length):
        options = replace(options, backend="jax")
    rows = rows._replace(
        seeds=row_seeds(batch.random, rows.length), draws=len(batch) // rows.length
    )
    log_mass, drawn = solve(graph, rows, Task("sample", tuple(zip(variables))), options)
    sizes = np.array([[graph.sizes[variable]] for variable in variables])
    # The draws of an impossible row are meaningless, and later steps need states to go on from.
    batch.states[list(nodes)] = drawn.reshape(len(nodes), len(batch)).clip(0, sizes - 1)
    return concrete(log_mass)
