"""Minimising a loss with any optax optimiser, on all rows at once or in mini-batches."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Rows
from jaxshield.learn.fitting.losses import Loss
from jaxshield.learn.fitting.optimisers.objective import (
    Advance,
    Objective,
    Run,
    Stopping,
    ValueAndGrad,
)
from jaxshield.lowering.gradients import arrays_of, with_arrays
from jaxshield.modes import own_settings
from jaxshield.tracing import Array, concrete


class OptaxDescent:
    """An optax optimiser on the logits of the free entries. It is given the mean loss of a row.

    The loss and its gradient come from `Loss`, outside JAX's tracing. Only the optimiser's update
    is compiled.

    Args:
        optimizer: None for Adam, with steps that shrink whenever a pass does not gain.
        batch_size: the rows of one step. An iteration is one pass over all rows.
    """

    def __init__(
        self, loss: Loss, rows: Rows, optimizer: Any, batch_size: int | None, unit: float, seed: int
    ) -> None:
        import optax

        self.loss, self.rows, self.parameters, self.unit = loss, rows, loss.parameters, unit
        self.batch_size = batch_size if batch_size and batch_size < rows.length else None
        self.shrinks, self.rng = optimizer is None, np.random.default_rng(seed)
        self.optimizer = optax.with_extra_args_support(optimizer or optax.adam(0.05))
        self.total = rows.weighting.sum() or 1.0
        self.share = self.batch_size / rows.length if self.batch_size else 1.0
        self._update = jax.jit(self._traced_update)

    def _softmax(self, logits: Array, xp: Any) -> Array:
        """The parameter vector for some logits. `xp` is NumPy, or `jax.numpy` under a trace."""
        parameters = self.parameters
        # The clip prevents overflow. Logits start at 0 or below, and move far less than 200.
        weights = xp.exp(xp.clip(logits, -200, 200)) * parameters.free
        if xp is np:
            return parameters.lifted(parameters.normalised(weights, parameters.given))
        sums = parameters.sums(weights)
        return jnp.where(sums > 0, weights / jnp.where(sums > 0, sums, 1), parameters.given)

    def _traced_update(
        self, logits: Array, state: Any, value: Array, grad: Array, batch: Any
    ) -> Any:
        """The optimiser's step and next state. `batch` holds the arrays of a batch of rows."""
        rows = with_arrays(self.rows, batch)

        def value_fn(logits: Array) -> Array:
            """Called, and so compiled, only by optimisers that search along a line."""
            values, prior = self._softmax(logits, jnp), self.parameters.prior
            log_prior = prior @ jnp.log(jnp.where(prior > 0, values, 1))
            return (self.loss.traced(values, rows) / self.share - log_prior) / self.total

        return self.optimizer.update(grad, state, logits, value=value, grad=grad, value_fn=value_fn)

    def _objective(self, rows: Rows, share: float) -> Objective:
        """The objective over all the data, estimated from `rows`, which are a `share` of it."""

        def loss(values: np.ndarray) -> ValueAndGrad:
            value, gradient, counts = self.loss(values, rows)
            return ValueAndGrad(value / share, gradient / share, counts)

        return Objective(self.parameters, loss, self.unit)

    def _batches(self) -> Iterable[Rows]:
        """The batches of one pass. The last wraps around, so that all have one shape."""
        if self.batch_size is None:
            return [self.rows]
        shape = math.ceil(self.rows.length / self.batch_size), self.batch_size
        return map(self.rows.take, np.resize(self.rng.permutation(self.rows.length), shape))

    def __call__(self, values: np.ndarray, stopping: Stopping, advance: Advance) -> Run:
        """Optimise from `values`. Returns the best point visited, as not every step gains."""
        whole = self._objective(self.rows, 1.0)
        evaluated = whole.start(values)
        best, history, gains = (
            (values, evaluated),
            [-evaluated.value],
            [np.inf, whole.gain(values, evaluated)],
        )
        logits, pace = np.log(np.where(self.parameters.free, values, 1)), 1.0
        with own_settings():
            state = self.optimizer.init(jnp.asarray(logits))
        while len(history) <= stopping.iterations and not stopping.done(gains[-1], gains[-2]):
            for batch in self._batches():
                local = self._objective(batch, self.share)(values) if self.batch_size else evaluated
                mean = local.value / self.total, values * local.gradient / self.total
                with own_settings():
                    step, state = self._update(logits, state, *mean, arrays_of(batch))
                logits = logits + pace * np.asarray(step)
                if not np.isfinite(logits).all():
                    return Run(best[0], history, False, best[1].counts)
                values = concrete(self._softmax(logits, np))
            evaluated = whole(values)
            if not evaluated.finite:
                break
            pace *= 0.5 if self.shrinks and -evaluated.value < history[-1] else 1
            best = min((values, evaluated), best, key=lambda point: point[1].value)
            history.append(-evaluated.value)
            gains.append(whole.gain(values, evaluated))
            advance(1)
        return Run(best[0], history, gains[-1] <= stopping.tolerance, best[1].counts)
