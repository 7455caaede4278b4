"""The one loop that fits every anti-network: it minimises the variance of ln(f g) over states s.

A perfect g makes f g constant, so this is non-linear least squares on the centred values of ln(f
g). A model gives ln g for one state, and JAX its derivatives. Levenberg-Marquardt steps converge
quadratically, which a first-order method would take thousands of steps to match.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.runtime import programs
from jaxshield.tracing import Array

Model = Callable[[Any, Array, Any], Array]
"""`model(shared, parameters, state)`: ln g at one state. `shared` is any constant data."""
LinearSolver = Literal["elimination", "cholesky", "conjugate gradients"]
"""How a step solves its normal equations."""

_SOLVED = 1e-26
"""The sum of squared residuals that counts as 0."""
_FEWEST_IN_FLOAT32 = 400
"""Parameters, from which on the normal matrix is most of the work, and is formed in float32."""
_CONJUGATE_STEPS = 30
"""The most iterations of conjugate gradients in one step."""


class Targets(NamedTuple):
    """The states to fit on. Each array has a first axis of states."""

    states: Any
    """What the model reads of each state: any pytree of arrays."""
    log_f: Array
    weights: Array
    """The factor on each residual. Where f is 0 it is 0, since any g serves there."""

    def centred(self, values: Array) -> Array:
        """Weighted differences from the mean, for `values` with a first axis of states."""
        weights = self.weights.reshape(-1, *[1] * (values.ndim - 1))
        return weights * (values - (weights**2 * values).sum(axis=0) / (weights**2).sum())

    def residuals(self, log_g: Array) -> Array:
        """The weighted, centred ln(f g), (states,)."""
        return self.centred(jnp.where(self.weights > 0, self.log_f + log_g, 0))


class Damping(NamedTuple):
    """The state of `levenberg_marquardt`."""

    factor: Array
    """The ridge on the normal matrix, over the norm of the residuals."""
    loss: Array
    """The sum of squared residuals at the current parameters."""
    moving: Array
    """False once steps have stopped paying."""


def levenberg_marquardt(solver: LinearSolver, least_gain: float) -> Any:
    """Damped Gauss-Newton steps, as an optax transformation.

    With residuals r and their Jacobian J, the step solves (J'J + factor |r| I) step = -J'r. It is
    taken if it lowers |r|, and the factor then falls. If not, the update is 0 and it rises.
    Like optax's line searches, `update` takes the function itself: `log_g(parameters, state)`, and
    the `targets`. It needs no gradient.

    Args:
        least_gain: the share of the loss that a step must remove for the fit to go on.
    """
    import optax

    def init(params: Any) -> Any:
        return Damping(jnp.array(0.1, float), jnp.array(np.inf, float), jnp.array(True))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        log_g, targets = extra_args["log_g"], extra_args["targets"]

        def residuals_at(parameters: Array) -> Array:
            return targets.residuals(jax.vmap(log_g, (None, 0))(parameters, targets.states))

        if solver == "conjugate gradients":
            residuals, forward = jax.linearize(residuals_at, params)
            solve = partial(_iterative_step, forward, params)
        else:
            values, slopes = jax.vmap(jax.value_and_grad(log_g), (None, 0))(params, targets.states)
            residuals = targets.residuals(values)
            solve = partial(_direct_step, targets.centred(slopes), solver == "elimination")
        loss = (residuals**2).sum()
        step = -solve(residuals, state.factor * jnp.sqrt(loss))
        tried = (residuals_at(params + step) ** 2).sum()
        better = state.moving & (tried < loss)
        stuck = jnp.where(better, tried > (1 - least_gain) * loss, state.factor > 1e6)
        factor = state.factor * jnp.where(better, 0.4, 4.0)
        state = Damping(factor, jnp.where(better, tried, loss), state.moving & ~stuck)
        return jnp.where(better, step, 0), state

    return optax.GradientTransformationExtraArgs(init, update)


def _direct_step(jacobian: Array, eliminate: bool, residuals: Array, ridge: Array) -> Array:
    """Solves the normal equations, or their dual where there are fewer states than parameters."""
    dual = jacobian.shape[0] <= jacobian.shape[1]
    half, right = (jacobian, residuals) if dual else (jacobian.T, residuals @ jacobian)
    if not dual and len(half) >= _FEWEST_IN_FLOAT32:
        half = half.astype(np.float32)
    # A GPU fuses these products and the steps of an elimination. Its libraries tile larger ones.
    fused = eliminate and not programs.on_cpu()
    gram = (half[:, None] * half).sum(-1) if fused else jnp.dot(half, half.T, precision="highest")
    matrix = jnp.add(gram, (ridge + 1e-15 * (jacobian * jacobian).sum()) * jnp.eye(len(gram)))
    if eliminate:
        solution = _eliminate(matrix, right, fused)
    else:
        factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        solution = jax.scipy.linalg.cho_solve((factor, True), right)
    return solution @ jacobian if dual else solution


def _eliminate(matrix: Array, right: Array, unroll: bool) -> Array:
    """Gauss-Jordan elimination, which needs no pivoting on a positive definite matrix."""

    def clear(column: Array, rows: Array) -> Array:
        pivot = rows[column] / rows[column, column]
        is_pivot = jnp.arange(len(rows))[:, None] == column
        return jnp.where(is_pivot, pivot, rows - rows[:, column, None] * pivot)

    rows = jnp.column_stack([matrix, right])
    return jax.lax.fori_loop(0, len(rows), clear, rows, unroll=unroll)[:, -1]


def _iterative_step(
    forward: Callable[[Array], Array], parameters: Array, residuals: Array, ridge: Array
) -> Array:
    """Solves the normal equations roughly, from products with J and J' alone."""
    backward = jax.linear_transpose(forward, parameters)

    def normal(step: Array) -> Array:
        return backward(forward(step))[0] + ridge * step

    right = backward(residuals)[0]
    return jax.scipy.sparse.linalg.cg(normal, right, tol=1e-3, maxiter=_CONJUGATE_STEPS)[0]


class Limits(NamedTuple):
    """When `descend` stops."""

    steps: Array
    """The most steps."""
    spared: Array = np.array(0)
    """So many problems may be left unfinished, since a step costs as much for a few as for all."""
    loss: Array = np.array(_SOLVED)
    """A problem is solved at this sum of squares."""


def descend(
    shared: Any,
    targets: Targets,
    starts: Array,
    problems: Array,
    limits: Limits,
    *,
    model: Model,
    solver: LinearSolver,
    least_gain: float,
) -> tuple[Array, Array]:
    """Fit a batch of *lanes*, each one start of one problem, side by side under `vmap`.

    It runs until each problem is solved in one of its lanes or stuck in all, or the `limits` end
    it.

    Args:
        targets: `log_f` and `weights` are (lanes, states). The states are the same in all lanes.
        starts: (lanes, parameters).
        problems: (lanes,), a number below that of the lanes. Restarts of one problem share it.

    Returns:
        The parameters, and for each problem whether it was left unfinished, (lanes,).
    """
    optimiser, lanes = levenberg_marquardt(solver, least_gain), len(starts)

    def improve(parameters: Array, state: Damping, lane: Targets) -> tuple[Array, Damping]:
        log_g = partial(model, shared)
        step, state = optimiser.update(None, state, parameters, log_g=log_g, targets=lane)
        return parameters + step, state

    def advance(carried: tuple[Array, Array, Damping]) -> tuple[Array, Array, Damping]:
        count, parameters, state = carried
        axes: Any = 0, 0, targets._replace(states=None, log_f=0, weights=0)
        parameters, state = jax.vmap(improve, axes)(parameters, state, targets)
        losses = jax.ops.segment_min(state.loss, problems, lanes)[problems]
        return count + 1, parameters, state._replace(moving=state.moving & (losses > limits.loss))

    def unfinished(count: Array, state: Damping) -> Array:
        return (count < limits.steps) & (jax.ops.segment_sum(1 * state.moving, problems, lanes) > 0)

    count, parameters, state = jax.lax.while_loop(
        lambda carried: unfinished(carried[0], carried[2]).sum() > limits.spared,
        advance,
        (jnp.array(0), starts, jax.vmap(optimiser.init)(starts)),
    )
    return parameters, unfinished(count, state)


def fit_one(
    model: Model,
    shared: Any,
    targets: Targets,
    start: np.ndarray,
    limits: Limits,
    solver: LinearSolver,
    *,
    least_gain: float = 0.005,
    brief: bool = False,
) -> np.ndarray:
    """`descend` for one problem and one start, from and to NumPy. Returns the parameters.

    Args:
        brief: compile quickly, for slower code, as in `programs.run`.
    """
    lane = targets._replace(log_f=targets.log_f[None], weights=targets.weights[None])
    arguments = shared, lane, start[None], np.zeros(1, int), limits
    static = {"model": model, "solver": solver, "least_gain": least_gain}
    return programs.run(descend, *arguments, brief=brief, **static)[0][0]
