"""A hidden state for any count: 1/f as a mixture of products over the effect nodes.

With p_i the probability that node i is on, state h has the factors (1 - p_i + p_i z_h) ^ -a_h.
At a = 1 their product is the reciprocal of the count's generating function, which is what the
saddle-point approximation of 1/f is made of.
"""

import numpy as np

from jaxshield.errors import TooLarge
from jaxshield.shielding.exact.anti_factor import log_inverse
from jaxshield.shielding.fitted.projection import MOST_PARAMETERS, Fit, project, refine
from jaxshield.shielding.fitted.samples import Sampler, Samples
from jaxshield.shielding.groups.gadget import Form, Gadget
from jaxshield.shielding.groups.problem import Problem, all_states
from jaxshield.shielding.groups.rules import Tally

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
_ROUNDS = 3
_STEPS = 30


class Mixture:
    """The parameters are ln z for each state, and then a for each."""

    def __init__(self, samples: Samples) -> None:
        from scipy.sparse import csr_array

        rows, self.on = samples.rows, samples.on[:, None]
        starts = np.arange(len(rows) + 1) * rows.shape[1]
        shape = len(rows), len(self.on)
        self.reads = csr_array((np.ones(rows.size), rows.ravel(), starts), shape)

    def log_factors(self, parameters: np.ndarray) -> np.ndarray:
        """(rows, states)."""
        log_z, powers = parameters.reshape(2, -1)
        return -powers * np.log(1 - self.on + self.on * np.exp(log_z))

    def log_values(self, parameters: np.ndarray) -> np.ndarray:
        return self.reads @ self.log_factors(parameters)

    def pull_back(self, parameters: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        log_z, powers = parameters.reshape(2, -1)
        tilted = self.on * np.exp(log_z)
        total = 1 - self.on + tilted
        derivatives = np.stack([-powers * tilted / total, -np.log(total)])
        return (derivatives * (self.reads.T @ slopes)).sum(axis=1).ravel()


def _used(fit: Fit) -> np.ndarray:
    """The parameters of the states that have any weight, (2, states)."""
    return fit.parameters.reshape(2, -1)[:, fit.log_weights > -np.inf]


def _saddle_points(samples: Samples, tally: Tally) -> np.ndarray:
    """Further starts for a count far from its mean: the z that tilt the mean to near its bounds."""
    log_z = np.sinh(np.linspace(-7, 7, 400))
    on = samples.on[samples.rows[-1], None]
    means = (on * np.exp(log_z) / (1 - on + on * np.exp(log_z))).sum(axis=0)
    targets = np.outer([tally.low, tally.high], [0.5, 0.8, 1, 1.25]).ravel()
    reachable = targets[(means[0] < targets) & (targets < means[-1])]
    return np.reshape(np.meshgrid(np.interp(reachable, means, log_z), [0.8, 1.2]), (2, -1))


def _fit(samples: Samples, tally: Tally) -> Fit:
    """Offer the grid's states again after each refinement, since its best use has then changed."""
    family, log_f = Mixture(samples), samples.log_f
    grid = np.hstack([_GRID, _saddle_points(samples, tally)])
    fit = project(family, grid.ravel(), log_f)
    for done in range(_ROUNDS):
        if done:
            fit = project(family, np.hstack([_used(fit), grid]).ravel(), log_f)
        if _used(fit).size > MOST_PARAMETERS:
            break
        fit = refine(family, project(family, _used(fit).ravel(), log_f), log_f, _STEPS)
    return fit


def mixture_form(sampler: Sampler) -> Form:
    """A hidden state fitted on one draw of shield states, and assessed on another."""
    training, fresh = sampler.draw(), sampler.draw()
    fit = _fit(training, sampler.tally)
    parameters, log_weights = _used(fit).ravel(), fit.log_weights[fit.log_weights > -np.inf]
    family, gadget = Mixture(fresh), Gadget(sampler.problem.sizes)
    tables = zip(sampler.scopes, sampler.split(family.log_factors(parameters)), strict=True)
    gadget.mix(log_weights, [([scope], np.moveaxis(logs, -1, 0)[None]) for scope, logs in tables])
    form = Form("hidden-state", gadget, note=f"fitted states: {len(log_weights)}")
    return fresh.assess(form, family.log_values(parameters) + log_weights)


def listing_form(problem: Problem) -> Form:
    """The exact form of any small group: a state for each joint state of the shield nodes."""
    if problem.volume > MOST_LISTED:
        raise TooLarge(
            f"A hidden state for {problem} needs more than {MOST_LISTED} states. It is compact "
            'only for a single count. Use method="auto".'
        )
    gadget, states = Gadget(problem.sizes), all_states(problem.shape)
    if problem.log_f.max() == -np.inf:
        return Form("hidden-state", gadget, note="f is constant")
    terms = [
        ([(v,)], np.where(states[None, :, [v]] == np.arange(size), 0, -np.inf))
        for v, size in enumerate(problem.shape)
    ]
    gadget.mix(log_inverse(problem.log_f).ravel(), terms)
    return Form("hidden-state", gadget, note="one state for each joint state of the shield nodes")
