"""A hidden state for any count: 1/f as a mixture of products over the effect nodes.

With p_i the probability that node i is on, state h has the factors (1 - p_i + p_i z_h) ^ -a_h.
At a = 1 their product is the reciprocal of the count's generating function, which is what the
saddle-point approximation of 1/f is made of.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.runtime.blas import one_blas_thread
from jaxshield.errors import TooLarge
from jaxshield.reductions import log_of
from jaxshield.shielding.exact.anti_factor import log_inverse
from jaxshield.shielding.fitted.assessment import assessed, error_of, on_all_states
from jaxshield.shielding.fitted.count_samples import CountSampler, CountSamples
from jaxshield.shielding.fitted.descent import Limits, Targets, fit_one
from jaxshield.shielding.groups.gadget import Gadget, ShieldForm, largest
from jaxshield.shielding.groups.problem import Problem, all_states
from jaxshield.shielding.groups.rules import Tally
from jaxshield.tracing import Array

MOST_LISTED = 2**16
"""The most joint states of shield nodes that a hidden state lists one by one."""

_GRID = np.hstack(
    [
        # Dense around z = 1, where large counts need it, and out to z = 1/900 and 900.
        np.reshape(np.meshgrid(np.sinh(np.linspace(-4, 4, 33)) / 4, [0.5, 1, 1.6]), (2, -1)),
        # Powers of the probability that no node is on, whose sum is 1/f for at-least-one.
        np.reshape(np.meshgrid([-7, -1], -np.geomspace(1, 256, 13)), (2, -1)),
    ]
)
"""The states to start from: ln z and a, (2, states)."""
_AROUND = np.array([[1, -1, 0, 0, 1, 1, -1, -1], [0, 0, 1, -1, 1, -1, 1, -1]])
"""The eight neighbours of a point on a grid, (2, 8)."""
_SPACINGS = (0.4, 0.2, 0.1, 0.1, 0.05)
"""The spacing of each finer grid that is laid around the states in use, in turn."""
_STEPS = 30
"""The Levenberg-Marquardt steps that refine the states."""
_PADDED = 32
"""States are padded to a multiple of this, so that most fits share their compiled code."""
_TYPICAL_ROWS = 24
"""How many chances stand in for those of all rows in `_refined`."""
_FAR_WEIGHT = 1e-4
"""The weight of a far sample in the fit. Without those, g could be huge out there, and the shield
would then draw the causes to such states."""


class _Mixture(NamedTuple):
    """The hidden states: ln of each one's weight, and the `shapes` of its factors."""

    log_weights: np.ndarray
    shapes: np.ndarray
    """ln z and a, (2, states)."""
    loss: float
    """The mean square of f g - 1."""


def _log_factors(on: np.ndarray, shapes: np.ndarray) -> np.ndarray:
    """ln of (1 - p + p z) ^ -a, for each chance p in `on` and each state: (rows, states)."""
    return -shapes[1] * np.log(1 - on[:, None] + on[:, None] * np.exp(shapes[0]))


def _log_g(on: Array, parameters: Array, counts: Array) -> Array:
    """ln g at a shield state in which `counts[i]` of the nodes have the chance `on[i]`."""
    log_weights, log_z, powers = parameters.reshape(3, -1)
    bases = jnp.log(1 - on[:, None] + on[:, None] * jnp.exp(log_z))
    return jax.nn.logsumexp(log_weights - powers * (counts @ bases))


def _weights(samples: CountSamples) -> np.ndarray:
    """The weight of each sample in the fit."""
    return np.where(samples.far, _FAR_WEIGHT, 1)


def _weighted(samples: CountSamples, shapes: np.ndarray) -> _Mixture:
    """The mixture of these candidate states that brings f g closest to 1.

    Non-negative least squares finds the weights. It gives most states none, and those are dropped.
    """
    from scipy.optimize import nnls

    logs = samples.summed(_log_factors(samples.on, shapes)) + samples.log_f[:, None]
    wanted = _weights(samples)
    tops = largest((logs := logs + np.log(wanted)[:, None]).T, keep=1)
    design = np.exp(logs - tops, out=np.zeros_like(logs), where=logs - tops > -200)
    triangle = np.asarray(np.linalg.qr(np.column_stack([design, wanted]), "r"))
    weights = nnls(triangle[:, :-1], triangle[:, -1], maxiter=100 * design.shape[1])[0]
    used, loss = weights > 0, np.mean((design @ weights - wanted) ** 2)
    return _Mixture((log_of(weights) - tops)[used], shapes[:, used], float(loss))


def _refined(samples: CountSamples, fit: _Mixture) -> np.ndarray:
    """Better `shapes`, from Levenberg-Marquardt steps on all parameters.

    A factor's logarithm is smooth in the node's chance, so every row is a linear blend of a few
    typical ones, which a pivoted QR picks. The steps see only those, and cost the same for any
    number of nodes.
    """
    from scipy.linalg import qr

    log_z = np.add.outer(fit.shapes[0], [-2, -1, 0, 1, 2]).ravel()
    logs = _log_factors(samples.on, np.array([log_z, np.ones_like(log_z)]))
    logs /= np.maximum(np.abs(logs).max(axis=0), 1e-300)
    typical = np.resize(qr(logs.T, mode="r", pivoting=True)[-1], _TYPICAL_ROWS)
    counts = samples.summed(np.linalg.lstsq(logs[typical].T, logs.T)[0].T)
    targets = Targets(counts, samples.log_f, _weights(samples) / len(counts) ** 0.5)
    count = len(fit.log_weights)
    start = np.pad(np.vstack([fit.log_weights, fit.shapes]), [(0, 0), (0, -count % _PADDED)])
    start[0, count:] = -1e300
    arguments = samples.on[typical], targets, start.ravel(), Limits(np.array(_STEPS))
    found = fit_one(_log_g, *arguments, "cholesky", least_gain=0, brief=True)
    return found.reshape(3, -1)[1:, :count]


def _saddle_points(samples: CountSamples, tally: Tally) -> np.ndarray:
    """Further starts for a count far from its mean: the z that tilt the mean to near its bounds."""
    log_z = np.sinh(np.linspace(-7, 7, 400))
    on = samples.on[samples.rows[-1], None]
    means = (on * np.exp(log_z) / (1 - on + on * np.exp(log_z))).sum(axis=0)
    targets = np.outer([tally.low, tally.high], [0.5, 0.8, 1, 1.25]).ravel()
    reachable = targets[(means[0] < targets) & (targets < means[-1])]
    return np.reshape(np.meshgrid(np.interp(reachable, means, log_z), [0.8, 1.2]), (2, -1))


def _around(fit: _Mixture, spacing: float) -> np.ndarray:
    """Shapes near those in use. Some keep a ln z, which is nearly all that matters near z = 1."""
    shapes, ratios = fit.shapes[:, None], np.exp(np.outer([spacing, -spacing], [-2, -1, 1, 2]))
    near = np.hstack([shapes + spacing * _AROUND[..., None], shapes * ratios[..., None]])
    return near.reshape(2, -1)


def _fit(samples: CountSamples, tally: Tally) -> _Mixture:
    """Choose states from ever finer grids, move them by `_refined`, and weigh them once more."""
    grid = np.hstack([_GRID, _saddle_points(samples, tally)])
    with one_blas_thread():
        fit = _weighted(samples, grid)
        if fit.loss < 1e-24:
            return fit
        for spacing in _SPACINGS:
            fit = _weighted(samples, np.hstack([fit.shapes, _around(fit, spacing), grid]))
        return _weighted(samples, np.hstack([fit.shapes, _refined(samples, fit), grid]))


def mixture_form(sampler: CountSampler, reach: float) -> ShieldForm:
    """A hidden state fitted on one draw of shield states, and assessed on another.

    Args:
        reach: as in `CountSampler.draw`. The fit reaches further, since g can grow steeply just
            past the states that it was fitted on.
    """
    training, fresh = sampler.draw(1.25 * reach), sampler.draw(reach)
    log_weights, shapes, _ = _fit(training, sampler.tally)
    factors, gadget = _log_factors(fresh.on, shapes), Gadget(sampler.problem.sizes)
    tables = zip(sampler.scopes, sampler.split(factors), strict=True)
    gadget.mix(log_weights, [([scope], np.moveaxis(logs, -1, 0)[None]) for scope, logs in tables])
    form = ShieldForm("hidden-state", gadget, note=f"a hidden root of {len(log_weights)} states")
    logs = fresh.log_f + np.logaddexp.reduce(fresh.summed(factors) + log_weights, axis=1)
    if fresh.from_prior is None:
        return form._replace(error=error_of(logs))
    everywhere = on_all_states(sampler.problem, gadget) if reach == np.inf else None
    near = ~fresh.far
    return assessed(form, fresh.log_f[near], logs[near], fresh.from_prior[near], everywhere)


def listing_form(problem: Problem) -> ShieldForm:
    """The exact form of any small group: a state for each joint state of the shield nodes."""
    if problem.volume > MOST_LISTED:
        raise TooLarge(
            f"A hidden state for {problem} needs more than {MOST_LISTED} states. It is compact "
            'only for a single count. Use method="auto".'
        )
    gadget, states = Gadget(problem.sizes), all_states(problem.shape)
    if problem.log_f.max() == -np.inf:
        return ShieldForm("hidden-state", gadget, note="f is constant")
    terms = [
        ([(v,)], np.where(states[None, :, [v]] == np.arange(size), 0, -np.inf))
        for v, size in enumerate(problem.shape)
    ]
    gadget.mix(log_inverse(problem.log_f).ravel(), terms)
    return ShieldForm(
        "hidden-state", gadget, note="one state for each joint state of the shield nodes"
    )
