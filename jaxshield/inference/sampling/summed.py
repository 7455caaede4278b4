"""Drawing only the causes of a wide group, and summing its effects exactly (Rao-Blackwellisation).

Given a sample's causes, the engine finds the probability of the group's evidence, which goes into
the sample's weight. It also finds the marginals of the group's nodes, which the estimate averages
in place of drawn states.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, RowFactors, Rows, Task
from jaxshield.errors import TooLarge
from jaxshield.inference.sampling.batch import LogLikelihoods, SampleBatch, SamplingStep
from jaxshield.inference.sampling.forward import TableStep
from jaxshield.inference.sampling.group_step import GroupStep, draw_members, repays_compiling
from jaxshield.model.network import Network
from jaxshield.reductions import log_of
from jaxshield.segments import split
from jaxshield.tracing import concrete

_TILTING_WORK = 1e10
"""The most multiply-adds to spend on finding a group's `tilts`."""
_STRONGEST_TILT = 12.0
"""ln of the most by which a tilt favours one state over another, so that all still get drawn."""


class SummedGroup:
    """The step for a wide group and for the descendants that it takes in.

    Args:
        below: those descendants, parents first. Each has just one parent in or below the group, so
            they close no loops. Their other parents count as causes.
        summed: the nodes whose marginals go into `SampleBatch.beliefs`.
        drawn: the nodes whose states are filled in, since later steps or the estimate read them.

    Attributes:
        place: each node's variable in `graph`, which is the group's graph with the tables of
            `below`.
    """

    def __init__(
        self,
        net: Network,
        group: GroupStep,
        below: Sequence[int],
        summed: Sequence[int],
        drawn: Sequence[int],
    ) -> None:
        self.group, self.summed, self.drawn = group, summed, drawn
        self.nodes, parents = (*group.nodes, *below), net.structure.parents
        other_parents = {p for node in below for p in parents[node]}.difference(
            self.nodes, group.parents
        )
        self.parents = (*group.parents, *sorted(other_parents))
        alone, added = group.problem.graph, (*below, *sorted(other_parents))
        self.place = group.problem.variable_of | {
            n: v for v, n in enumerate(added, len(alone.sizes))
        }
        tables = [Factor(self._scope([*parents[n], n]), net.tables[n], True) for n in below]
        self.graph = FactorGraph(
            [*alone.sizes, *[net.variables.sizes[node] for node in added]],
            [*alone.factors, *tables],
            observable=alone.observable,
            log_scale=alone.log_scale,
        )

    def _scope(self, nodes: Sequence[int]) -> tuple[int, ...]:
        return tuple([self.place[node] for node in nodes])

    def table_draws(self) -> None:
        return None

    def _with_evidence(self, rows: Rows, seen: LogLikelihoods) -> tuple[Rows, float]:
        """The rows with the evidence on the step's nodes, and ln of a factor that they leave out.

        A likelihood that allows one state becomes a column, and its weight goes into that factor.
        """
        evidence = {self.place[node]: seen[node] for node in self.nodes if node in seen}
        hard = {
            v: int(logs.argmax()) for v, logs in evidence.items() if np.isfinite(logs).sum() == 1
        }
        soft = [
            RowFactors.of((v,), np.broadcast_to(logs, (rows.length, len(logs))), log=True)
            for v, logs in evidence.items()
            if v not in hard
        ]
        states = np.array([*hard.values()], np.min_scalar_type(-max(self.graph.sizes)))
        codes = np.hstack([rows.codes, np.tile(states, (rows.length, 1))])
        log_weight = sum([float(evidence[variable][state]) for variable, state in hard.items()])
        return Rows((*rows.columns, *hard), codes, (*rows.soft, *soft)), log_weight

    def draw(self, batch: SampleBatch) -> None:
        group, count = self.group, len(batch) if self.parents else 1
        causes = Rows(self._scope(self.parents), batch.states[list(self.parents), :count].T)
        rows, log_weight = self._with_evidence(causes, batch.seen)
        options = replace(batch.options, dtype="float64")
        if options.backend == "auto" and not repays_compiling(self.graph, count):
            options = replace(options, backend="numpy")  # So a seed repeats to the last digit.
        if self.drawn:
            log_mass = draw_members(self.graph, rows, self._scope(self.drawn), self.drawn, batch)
            if self.summed:
                self._sum(rows, batch, options)
        else:
            log_mass = self._sum(rows, batch, options)
        # The weight is P(evidence | causes) = P(evidence, constraints hold | causes) / f.
        log_f = log_mass
        if not batch.seen.keys().isdisjoint(self.nodes):
            shield = Rows(group.inputs, causes.codes[:, : len(group.inputs)])
            log_f = solve(group.problem.graph, shield, MASS, options).log_mass
            with np.errstate(invalid="ignore"):
                batch.log_weights += np.where(log_f > -np.inf, log_mass + log_weight - log_f, 0)
        group.drop_unsatisfiable(batch, np.broadcast_to(log_f, len(batch)))

    def _sum(self, rows: Rows, batch: SampleBatch, options: Options) -> np.ndarray:
        """Fill in the batch's beliefs. Returns each row's log mass."""
        task = Task("marginals", tuple(zip(self._scope(self.summed))))
        log_mass, values = map(concrete, solve(self.graph, rows, task, options))
        values[:, log_mass == -np.inf] = 0
        values = np.broadcast_to(values, (len(values), len(batch)))
        sizes = [self.graph.sizes[variable] for (variable,) in task.outputs]
        batch.beliefs.update(zip(self.summed, split(values, sizes), strict=True))
        return log_mass

    def tilts(self, batch: SampleBatch, options: Options) -> LogLikelihoods:
        """For each hidden cause, roughly ln of the likelihood of the step's evidence.

        That is how far the evidence moves the cause if the constraint is a plain condition, and the
        causes are independent with the frequencies that they have in `batch`.
        """
        if batch.seen.keys().isdisjoint(self.nodes):
            return {}
        scope, sizes = self._scope(self.parents), self.graph.sizes
        priors = []
        for node, variable in zip(self.parents, scope, strict=True):
            counts = np.bincount(batch.states[node], minlength=sizes[variable]) + 1e-3
            priors.append(Factor((variable,), counts / counts.sum(), True))
        graph = FactorGraph(sizes, [*self.graph.factors, *priors])
        options = replace(options, work_limit=_TILTING_WORK, backend="numpy", dtype="float64")
        with suppress(TooLarge), np.errstate(invalid="ignore"):
            before, after = (
                solve(graph, rows, Task("marginals", tuple(zip(scope))), options).values[:, 0]
                for rows in (NO_EVIDENCE, self._with_evidence(NO_EVIDENCE, batch.seen)[0])
            )
            logs = np.nan_to_num(log_of(after) - log_of(before), neginf=-_STRONGEST_TILT)
            parts = split(logs, [sizes[variable] for variable in scope])
            return {
                node: (part - part.max()).clip(min=-_STRONGEST_TILT)
                for node, part in zip(self.parents, parts, strict=True)
            }
        return {}


def with_summed_groups(
    net: Network, steps: Sequence[SamplingStep], asked: Collection[int], seen: Collection[int]
) -> list[SamplingStep]:
    """The steps that estimate the marginals of the nodes `asked`, given evidence on those `seen`.

    Each wide group becomes a `SummedGroup`. Below one, what nothing depends on is left out.
    """
    wide = [step for step in steps if isinstance(step, GroupStep) and not step.small]
    # The nodes of the wide groups, and their descendants.
    later = {node for group in wide for node in group.nodes}
    for step in steps:
        if not later.isdisjoint(step.parents):
            later.update(step.nodes)
    # The nodes that the weights depend on: the evidence, groups that exclude the states at which
    # they cannot hold, and the ancestors of both. The answer also needs those that are asked for.
    excluding = [s for s in steps if isinstance(s, GroupStep) and net.unsatisfiable == "exclude"]
    weighing = {*seen, *[node for step in excluding for node in step.nodes]}
    needed = {*asked, *weighing}
    for step in reversed(steps):
        for nodes in weighing, needed:
            if not nodes.isdisjoint(step.nodes):
                nodes.update(step.parents)
    # A table with just one parent in or below a wide group joins that group's graph.
    owner = {node: group for group in wide for node in group.nodes}
    below: dict[GroupStep, list[int]] = {group: [] for group in wide}
    rest: list[SamplingStep] = []
    for step in steps:
        if later.isdisjoint(step.nodes) or needed.isdisjoint(step.nodes):
            continue
        joins = [parent for parent in step.parents if parent in later]
        if isinstance(step, TableStep) and len(joins) == 1 and joins[0] in owner:
            owner[step.nodes[0]] = owner[joins[0]]
            below[owner[joins[0]]].append(step.nodes[0])
        else:
            rest.append(step)
    read = {parent for step in rest for parent in step.parents}
    weighed = {p for step in rest if not weighing.isdisjoint(step.nodes) for p in step.parents}

    def summed(group: GroupStep) -> SummedGroup:
        nodes = (*group.nodes, *below[group])
        # Evidence further down reaches the group only through the weights of its drawn states,
        # so where there is any, the group's marginals must come from those states too.
        sums = [node for node in nodes if node in asked] * weighed.isdisjoint(nodes)
        drawn = [node for node in nodes if node in read or (node in asked and not sums)]
        return SummedGroup(net, group, below[group], sums, drawn)

    first = [step for step in steps if later.isdisjoint(step.nodes)]
    return first + [summed(s) if isinstance(s, GroupStep) and s in below else s for s in rest]
