"""What a gradient fit minimises.

The gradient of each built-in loss is that of a weighted sum of ln P(row), which
`lowering.gradients` gives without tracing. Every loss can also be traced by JAX, which optax
optimisers with a line search need.
"""

import inspect
from collections.abc import Callable, Sequence, Set
from functools import cache, reduce
from operator import add
from typing import Any

import jax
import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.seen import with_columns
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Result, RowFactors, Rows, Task
from jaxshield.errors import OptionError
from jaxshield.inference.rows import cases_of
from jaxshield.learn.fitting.optimisers.objective import ValueAndGrad
from jaxshield.learn.fitting.parameters import Parameters
from jaxshield.lowering.gradients import OnEngine, arrays_of, differentiable, with_arrays
from jaxshield.lowering.graphs import lower_apart, solve_model
from jaxshield.lowering.noisy.leaves import leaves_for
from jaxshield.model.network import Network
from jaxshield.modes import own_settings
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.tracing import Array


def log_mass_of(net: Network, options: Options) -> Array:
    """ln of a network's mass without evidence. Findings and excluded states make it less than 0."""
    return solve_model(net, NO_EVIDENCE, MASS, options).log_mass[0]


def run_query(net: Network, rows: Rows, nodes: Sequence[int], options: Options) -> Result:
    """Each row's ln P(row | findings), and the marginals of `nodes`. `net` may be traced."""
    task = Task("marginals", tuple([(n,) for n in nodes]))
    log_mass, values = solve_model(net, rows._replace(weights=None), task, options)
    if net.findings or net.unsatisfiable == "exclude":
        log_mass = log_mass - log_mass_of(net, options)
    return Result(log_mass, values)


class Loss:
    """A sum over weighted rows, as a function of the parameters."""

    def __init__(self, parameters: Parameters, options: Options) -> None:
        self.parameters, self.options = parameters, options

    def of_network(self, net: Network, rows: Rows) -> Array:
        """The loss, for a network and rows that may be traced."""
        raise NotImplementedError

    def __call__(self, values: np.ndarray, rows: Rows) -> ValueAndGrad:
        """The loss and its gradient at a concrete parameter vector."""
        raise NotImplementedError

    def traced(self, values: Array, rows: Rows) -> Array:
        """The loss at a traced parameter vector."""
        return self.of_network(self.parameters.traced(values), rows)


class BuiltInLoss(Loss):
    """A loss whose gradient is that of the log masses of some weighted rows.

    Args:
        start: a parameter vector with no free entry at 0. It fixes the pattern of zeros.
        rows: all the data, of which a call may be given any part.
        targets: the nodes that are predicted from the other columns.
        known: the nodes that every row observes, the targets aside.
        counts: returns a stand-in for `ValueAndGrad.counts`, for gradients that come without them.
    """

    def __init__(
        self,
        parameters: Parameters,
        start: np.ndarray,
        rows: Rows,
        options: Options,
        targets: Sequence[int] = (),
        known: Set[int] = frozenset(),
        counts: Callable[[], np.ndarray | float] = lambda: 0.0,
    ) -> None:
        super().__init__(parameters, options)
        net, self.targets, self._counts = parameters.network(start), targets, cache(counts)
        self.normalised = lower_apart(net, NO_EVIDENCE, (), options).normalised
        groups = range(len(groups_of(net)))
        leaves = leaves_for(net, self._inputs(rows), range(len(net)), kept=targets)
        self.derive = differentiable(net, parameters.moving, groups, known, options, leaves=leaves)

    def _inputs(self, rows: Rows) -> Rows:
        """The rows without the targets' columns."""
        return with_columns(rows, set(rows.columns).difference(self.targets))

    def masses(self, values: np.ndarray, rows: Rows) -> tuple[np.ndarray, ValueAndGrad]:
        """Each row's log mass, and their weighted sum with its gradient."""
        parameters = self.parameters
        logs, gradient, direct = self.derive(parameters.entries(values), rows)
        counts = (
            self._counts() + 0 * values if direct is None else values * parameters.gathered(direct)
        )
        with np.errstate(invalid="ignore"):
            return logs, ValueAndGrad(
                float((logs * rows.weighting).sum()), parameters.gathered(gradient), counts
            )


class Likelihood(BuiltInLoss):
    """-ln P(row), or -ln P(targets | the other columns) if there are targets.

    Either is a ratio of masses: that of the row over that of no evidence, or of the other columns.
    """

    def of_network(self, net: Network, rows: Rows) -> Array:
        logs = run_query(net, rows, (), self.options).log_mass
        if self.targets:
            logs = logs - run_query(net, self._inputs(rows), (), self.options).log_mass
        return -(logs * rows.weighting).sum()

    def __call__(self, values: np.ndarray, rows: Rows) -> ValueAndGrad:
        _, numerator = self.masses(values, rows)
        if self.normalised and not self.targets:
            return ValueAndGrad(-numerator.value, -numerator.gradient, numerator.counts)
        nothing = NO_EVIDENCE._replace(weights=rows.weighting.sum(keepdims=True))
        _, denominator = self.masses(values, self._inputs(rows) if self.targets else nothing)
        return ValueAndGrad(
            denominator.value - numerator.value,
            denominator.gradient - numerator.gradient,
            numerator.counts,
        )


class SquaredError(BuiltInLoss):
    """For each target, the squared distance from its posterior to its observed state."""

    def _errors(self, posteriors: Array, rows: Rows) -> list[tuple[Array, Array]]:
        """For each target, its posterior and the error of that, both (states, rows)."""
        found, start = [], 0
        for node in self.targets:
            size, codes = self.parameters.net.variables.sizes[node], rows.codes
            shown, posterior = codes[:, rows.columns.index(node)], posteriors[start : start + size]
            found.append(
                (posterior, (posterior - (shown == np.arange(size)[:, None])) * (shown >= 0))
            )
            start += size
        return found

    def of_network(self, net: Network, rows: Rows) -> Array:
        posteriors = run_query(net, self._inputs(rows), self.targets, self.options).values
        return reduce(
            add, [(error**2 * rows.weighting).sum() for _, error in self._errors(posteriors, rows)]
        )

    def __call__(self, values: np.ndarray, rows: Rows) -> ValueAndGrad:
        # Let p be a target's posterior, and c the derivative of the loss by p. By the chain rule
        # the gradient is that of c·p with c held fixed. Now c·p is a ratio of masses: that of the
        # row with c as a likelihood on the target, over that of the row. So its gradient is c·p
        # times the gradient of the difference of their logarithms. As p sums to 1, a constant added
        # to c changes no gradient, and one is added to make c positive.
        inputs, task = self._inputs(rows), Task("marginals", tuple([(n,) for n in self.targets]))
        if not isinstance(self.derive, OnEngine):
            posteriors = solve_model(
                self.parameters.network(values), inputs, task, self.options
            ).values
        elif graph := self.derive.graph(self.parameters.entries(values)):
            posteriors = solve(graph, inputs, task, self.options).values
        else:
            return ValueAndGrad(np.nan, values * np.nan, values)
        value, gradient, counts, total_weights = 0.0, 0 * values, 0 * values, np.zeros(rows.length)
        for node, (posterior, error) in zip(
            self.targets, self._errors(posteriors, rows), strict=True
        ):
            value += float((error**2 * rows.weighting).sum())
            shifted = 2 * (error - error.min(axis=0)) + 1
            weights = (shifted * posterior).sum(axis=0) * rows.weighting
            soft = (*inputs.soft, RowFactors.of((node,), shifted.T))
            _, part = self.masses(values, inputs._replace(soft=soft, weights=weights))
            gradient = gradient + part.gradient
            counts = counts + part.counts
            total_weights = total_weights + weights
        _, denominator = self.masses(values, inputs._replace(weights=total_weights))
        return ValueAndGrad(
            value,
            gradient - denominator.gradient,
            counts * (rows.weighting.sum() / total_weights.sum()),
        )


class TracedLoss(Loss):
    """A loss whose gradient JAX takes from `of_network`. It compiles for each shape of rows."""

    _compiled: Callable[..., Any] | None = None

    def counts(self, values: np.ndarray, rows: Rows) -> np.ndarray:
        """A stand-in for `ValueAndGrad.counts`, as if all cases informed every row."""
        return values * max(rows.weighting.sum(), 1)

    def __call__(self, values: np.ndarray, rows: Rows) -> ValueAndGrad:
        if self._compiled is None:
            of_batch = jax.value_and_grad(lambda v, batch: self.traced(v, with_arrays(rows, batch)))
            self._compiled = jax.jit(of_batch)
        with own_settings():
            value, gradient = jax.device_get(self._compiled(values, arrays_of(rows)))
        return ValueAndGrad(float(value), gradient, self.counts(values, rows))


class UserLoss(TracedLoss):
    """The caller's function of the network, and of the rows and their weights if it takes them."""

    def __init__(
        self, parameters: Parameters, function: Callable[..., Any], options: Options
    ) -> None:
        super().__init__(parameters, options)
        arguments = inspect.signature(function).parameters.values()
        positional = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        needed = [a for a in arguments if a.kind in positional and a.default is a.empty]
        self.function, self.arity = function, max(len(needed), 1)
        if self.arity > 3:
            raise OptionError("A loss takes (net), (net, cases) or (net, cases, weights).")

    def arguments(self, net: Network, rows: Rows) -> tuple[Any, Any]:
        """The network and the data, in the public types that the function takes."""
        return net, cases_of(rows, net.variables)

    def of_network(self, net: Network, rows: Rows) -> Array:
        loss = self.function(*(*self.arguments(net, rows), rows.weights)[: self.arity])
        if np.shape(loss) != ():
            raise OptionError(f"The loss must be one number, but has shape {np.shape(loss)}.")
        return 1.0 * loss
