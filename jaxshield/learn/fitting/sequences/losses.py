"""What a gradient fit of a dynamic network minimises."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.types import Rows
from jaxshield.evidence.sequence_encoding import ObservedSequences
from jaxshield.inference.sequences.beliefs import (
    sequence_log_evidence,
    sequence_marginals,
)
from jaxshield.learn.fitting.losses import TracedLoss, UserLoss
from jaxshield.learn.fitting.optimisers.objective import ValueAndGrad
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.learn.fitting.sequences.data import as_rows, from_rows
from jaxshield.learn.fitting.sequences.gradients import SequenceDerivatives
from jaxshield.learn.fitting.settings import Settings
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.network import Network
from jaxshield.tracing import Array, concrete


class SequenceLoss(TracedLoss):
    """A built-in loss of `fit`, summed over the steps of each sequence.

    Args:
        derive: gives the gradients of likelihoods. The squared error, and a likelihood that it does
            not cover, are traced by JAX.
        counts: the expected counts at the start, which scale the steps of a traced loss.
    """

    def __init__(
        self,
        derive: SequenceDerivatives,
        parameters: Parameters,
        settings: Settings,
        counts: np.ndarray,
    ) -> None:
        super().__init__(parameters, derive.options)
        self.derive, self.targets = derive, settings.targets
        self.squared, self._totals = settings.loss == "squared", parameters.sums(counts)

    def counts(self, values: np.ndarray, rows: Rows) -> np.ndarray:
        return values * self._totals

    def __call__(self, values: np.ndarray, rows: Rows) -> ValueAndGrad:
        if self.squared or not self.derive.covers_all:
            return super().__call__(values, rows)
        entries, gathered = self.parameters.entries(values), self.parameters.gathered
        logs, gradient, direct = self.derive(entries, rows)
        counts = values * gathered(concrete(direct))
        if self.targets:
            denominator = self.derive(entries, as_rows(self._inputs(from_rows(rows))))
            logs, gradient = logs - denominator.log_mass, gradient - denominator.gradient
        return ValueAndGrad(-float(logs @ rows.weighting), -gathered(gradient), counts)

    def of_network(self, net: Network, rows: Rows) -> Array:
        model, seen = self.derive.net.with_template(net), from_rows(rows)
        if self.squared:
            return self._squared_errors(model, seen) @ rows.weighting
        logs = sequence_log_evidence(model, seen, **vars(self.options))
        if self.targets:
            logs = logs - sequence_log_evidence(model, self._inputs(seen), **vars(self.options))
        return -logs @ rows.weighting

    def _inputs(self, seen: ObservedSequences) -> ObservedSequences:
        """The evidence without the targets' columns."""
        kept = [place for place, node in enumerate(seen.columns) if node not in self.targets]
        columns = tuple([seen.columns[place] for place in kept])
        return seen._replace(columns=columns, codes=seen.codes[..., np.array(kept, int)])

    def _squared_errors(self, net: DynamicNetwork, seen: ObservedSequences) -> Array:
        """For each sequence, the squared error of the posteriors of the observed targets."""
        names = [net.names[node] for node in self.targets]
        beliefs = sequence_marginals(net, self._inputs(seen), names, **vars(self.options))
        total = jnp.zeros(())
        for node, name in zip(self.targets, names, strict=True):
            shown = seen.codes[..., seen.columns.index(node), None]
            errors = beliefs[name] - (shown == np.arange(net.variables.sizes[node]))
            total += (jnp.where(shown >= 0, errors, 0) ** 2).sum(axis=(1, 2))
        return total


class UserSequenceLoss(UserLoss):
    """The caller's function of the dynamic network, and of `Sequences`."""

    def __init__(
        self,
        net: DynamicNetwork,
        parameters: Parameters,
        function: Callable[..., Any],
        options: Options,
    ) -> None:
        super().__init__(parameters, function, options)
        self.net = net

    def arguments(self, net: Network, rows: Rows) -> tuple[Any, Any]:
        data = from_rows(rows._replace(weights=None)).named(self.net.variables)
        return self.net.with_template(net), data
