"""Ancestral sampling: steps that draw each node given its parents, and weigh its evidence."""

from collections.abc import Sequence
from graphlib import TopologicalSorter

import numpy as np

from jaxshield.inference.sampling.batch import SampleBatch, SamplingStep
from jaxshield.inference.sampling.categorical import Categorical, TableDraw, row_numbers
from jaxshield.inference.sampling.gate_step import GateStep
from jaxshield.inference.sampling.group_step import GroupStep
from jaxshield.lowering.graphs import Model
from jaxshield.model.gates import KOfN
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.reductions import log_of
from jaxshield.shielding.groups.base import Base
from jaxshield.tracing import concrete


class TableStep:
    """A node with an ordinary table."""

    def __init__(self, net: Network, node: int) -> None:
        self.nodes, self.parents = (node,), net.structure.parents[node]
        self.sizes = net.variables.sizes
        self.distributions = Categorical(net.tables[node].reshape(-1, self.sizes[node]))

    def draw(self, batch: SampleBatch) -> None:
        (node,), rows = self.nodes, row_numbers(batch.states, self.parents, self.sizes)
        batch.states[node] = batch.draw_from(self.distributions, rows, batch.seen.get(node))

    def table_draws(self) -> list[TableDraw]:
        return [TableDraw(self.nodes[0], self.parents, self.distributions)]


class NoisyStep:
    """A noisy-max node: P(at most rank r) is the product of that over its causes and its leak.

    Attributes:
        ranks: the rank of each state, 0 for the lowest.
        by_rank: the leak and then each link, with their columns in order of rank.
        leak, links: ln P(at most rank r) by the leak, (1, ranks), and by each cause, (its states,
            ranks).
    """

    def __init__(self, net: Network, node: int) -> None:
        self.nodes, self.parents = (node,), net.structure.parents[node]
        table: NoisyMax = net.tables[node]
        self.ranks = table.ranks(net.nodes[node].states)
        ordered = [link[..., np.argsort(self.ranks)] for link in (table.leak[None], *table.links)]
        self.by_rank = [*map(concrete, ordered)]
        self.leak, *self.links = map(_log_cumulative, self.by_rank)

    def draw(self, batch: SampleBatch) -> None:
        (node,), at_most = self.nodes, self.leak.repeat(len(batch), axis=0)
        for parent, link in zip(self.parents, self.links, strict=True):
            at_most += link.take(batch.states[parent], axis=0)
        # P(rank r) = P(at most r) * (1 - P(at most r - 1) / P(at most r)), in logarithms.
        with np.errstate(invalid="ignore"):
            below = np.nan_to_num(at_most[:, :-1] - at_most[:, 1:], nan=0, neginf=-np.inf)
        at_most[:, 1:] += log_of(-np.expm1(below.clip(max=0)))
        batch.draw_node(node, at_most[:, self.ranks])

    def table_draws(self) -> list[TableDraw]:
        """A draw for each cause. The node holds the highest rank so far, and at last its state."""
        causes = zip([(), *[(parent,) for parent in self.parents]], self.by_rank, strict=True)
        *first, last = [
            TableDraw(self.nodes[0], p, Categorical(table), highest=True) for p, table in causes
        ]
        return [*first, last._replace(outcomes=np.argsort(self.ranks))]


def _log_cumulative(table: np.ndarray) -> np.ndarray:
    """ln of the running sums of each row, with the digits of a sum near 1 kept."""
    below, above = table.cumsum(axis=1), np.zeros_like(table)
    above[:, :-1] = table[:, :0:-1].cumsum(axis=1)[:, ::-1]
    return np.where(below < 0.5, log_of(below), np.log1p(-above.clip(max=0.75)))


class FactorStep:
    """A variable of a Markov network, drawn in proportion to the factors in which it comes last."""

    def __init__(self, model: MarkovNetwork, node: int) -> None:
        self.nodes, self.sizes = (node,), model.variables.sizes
        self.parents: tuple[int, ...] = ()
        self.factors: list[tuple[list[int], np.ndarray]] = []

    def add(self, scope: Sequence[int], table: np.ndarray) -> None:
        """Take a factor whose other variables are all drawn earlier."""
        (node,) = self.nodes
        others = [variable for variable in scope if variable != node]
        table = np.moveaxis(table, scope.index(node), -1) if scope else table[..., None]
        self.factors.append((others, log_of(table.reshape(-1, table.shape[-1]))))
        self.parents += tuple(others)

    def draw(self, batch: SampleBatch) -> None:
        (node,) = self.nodes
        logs = np.zeros((len(batch), self.sizes[node]))
        for others, table in self.factors:
            logs += table.take(row_numbers(batch.states, others, self.sizes), axis=0)
        batch.draw_node(node, logs)

    def table_draws(self) -> None:
        """None: these samples carry weights even without evidence."""


def steps_of(model: Model) -> list[SamplingStep]:
    """The steps that draw all nodes of a model, each after those that it depends on."""
    if "steps" not in model.memo:
        steps = _network_steps(model) if isinstance(model, Network) else _markov_steps(model)
        model.memo["steps"] = steps
    return model.memo["steps"]


def _network_steps(net: Network) -> list[SamplingStep]:
    problems = Base(net, narrow=False).problems if net.constraints else []
    groups: list[SamplingStep] = [GroupStep(net, problem) for problem in problems]
    step_of = {node: step for step in groups for node in step.nodes}
    for node, table in enumerate(net.tables):
        if node not in step_of:
            kind = {NoisyMax: NoisyStep, KOfN: GateStep}.get(type(table), TableStep)
            step_of[node] = kind(net, node)
    needs = {step: [step_of[parent] for parent in step.parents] for step in step_of.values()}
    return list(TopologicalSorter(needs).static_order())


def _markov_steps(model: MarkovNetwork) -> list[SamplingStep]:
    steps = [FactorStep(model, node) for node in range(len(model.names))]
    for names, table in model.factors:
        scope = model.variables.select(names)
        steps[max(scope, default=0)].add(scope, concrete(table))
    return list(steps)
