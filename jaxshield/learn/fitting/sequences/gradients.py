"""Derivatives of the log-evidence of sequences by the entries of a template, without tracing.

Step 0 and a later step are each a `Network`. `lowering.gradients` turns their entries into the
factors of a graph, and carries derivatives by those factors back to the entries, through the
shields too. In between, the forward-backward scan gives the derivatives by the factors.
"""

from collections.abc import Set

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.types import NO_EVIDENCE, Result, Rows
from jaxshield.inference.sequences.beliefs import expected_counts
from jaxshield.learn.fitting.sequences.data import from_rows
from jaxshield.lowering.dynamic import step_graphs, with_graphs
from jaxshield.lowering.gradients import (
    Derivatives,
    OnEngine,
    differentiable,
    grouped,
    with_fixed_shields,
)
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.entries import blocks_of
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.tracing import concrete

_WIDEST = 2**20
"""The most joint states of a shield that is made as a table. Beyond that the loss is traced."""


class SequenceDerivatives:
    """A callable that gives the `Derivatives` for a template's entries and rows from `as_rows`.

    Args:
        net: gives the shapes and the zeros.
        moving: the nodes of the template whose entries change, and None if constraints' weights do.

    Attributes:
        covers_all: whether the gradient is complete. It is not if a shield that depends on the
            moving entries is too wide for a table: that shield is then treated as a constant.
    """

    def __init__(self, net: DynamicNetwork, moving: Set[int | None], options: Options) -> None:
        self.net, self.options, self.covers_all = net, options, True
        spans: dict[int | None, list[slice]] = {}
        for block in blocks_of(net.template):
            spans.setdefault(block.node, []).append(block.span)
        self._steps: list[tuple[OnEngine, np.ndarray]] = []
        """For each step, its derivatives, and the places of its entries among the template's."""
        steps = (net.initial, net.initial_sources), (net.transition, net.transition_sources)
        for (step, sources), graph in zip(steps, step_graphs(net, options), strict=True):
            own = {n for n, source in [*enumerate(sources), (None, None)] if source in moving}
            derive = with_fixed_shields(step, graph, options)
            if own & grouped(step):
                groups = range(len(groups_of(step)))
                found = differentiable(step, own, groups, set(), options, widest=_WIDEST)
                self.covers_all &= isinstance(found, OnEngine)
                derive = found if isinstance(found, OnEngine) else derive
            places = [span for source in (*sources, None) for span in spans.get(source, ())]
            self._steps.append((derive, np.r_[(slice(0), *places)].astype(np.intp)))

    def __call__(self, entries: np.ndarray, rows: Rows) -> Derivatives:
        first, later = (derive.graph(entries[places]) for derive, places in self._steps)
        if first is None or later is None:
            return Derivatives(np.full(rows.length, np.nan), entries * np.nan, entries)
        net = with_graphs(self.net, first, later)
        logs, *counts = expected_counts(net, from_rows(rows), **vars(self.options))
        gradient, direct = np.zeros((2, len(entries)))
        for (derive, places), graph, own in zip(self._steps, (first, later), counts, strict=True):
            # The scan's result takes the place of a call of the engine.
            result = Result(logs, _slopes(graph, own))
            found = derive(entries[places], NO_EVIDENCE, lambda *_, result=result: result)
            gradient[places] += found.gradient
            direct[places] += concrete(found.direct)
        return Derivatives(logs, gradient, direct)


def _slopes(graph: FactorGraph, counts: list[np.ndarray]) -> np.ndarray:
    """The derivatives by a graph's values: the expected count of each, divided by the value."""
    slopes = np.zeros(len(graph.values))
    for (span, _), own in zip(graph.structure.spans, counts, strict=True):
        slopes[span] = own.ravel()
    return slopes / np.where(graph.values > 0, graph.values, 1)
