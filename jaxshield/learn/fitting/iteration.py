"""The iterative part of a fit: building the optimiser, and running it from several starts."""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.learn.fitting.losses import Loss, UserLoss
from jaxshield.learn.fitting.optimisers.boundary import raise_small, run_to_end
from jaxshield.learn.fitting.optimisers.em import EMStep, run_em
from jaxshield.learn.fitting.optimisers.lbfgs import run_lbfgs
from jaxshield.learn.fitting.optimisers.objective import (
    Advance,
    Objective,
    Optimiser,
    Run,
    Stopping,
    ValueAndGrad,
)
from jaxshield.learn.fitting.optimisers.optax_descent import OptaxDescent
from jaxshield.learn.fitting.problem import FitProblem
from jaxshield.learn.fitting.settings import Settings
from jaxshield.progress import progress_bar

_RACE_ITERATIONS = 45  # The most iterations that every start gets before the best is chosen.
_RACE_TOLERANCE = 1e-3  # The gain, in nats, below which a start is done racing.
_STUCK_PROBABILITY = 1e-4
"""A probability below this is stuck: the gradient by its logit is too small to move it."""


def iterate(problem: FitProblem, method: str, starts: np.ndarray, settings: Settings) -> Run:
    """Race all `starts`, (starts, values), for a few iterations, and run the best to the end."""
    options = replace(problem.options, progress=False)
    unit, stopping = problem.data.unit, settings.stopping(problem.data.unit)
    if method == "em":
        optimise, objective = _em(problem, starts, options)
    else:
        loss = problem.loss(starts[0], settings, options)
        optimise, objective = _gradient(problem, loss, settings)
        if isinstance(loss, UserLoss):
            # The scale of the caller's loss is unknown. If the first step gains less than 1, the
            # tolerance is taken as relative to that gain.
            whole = Objective(problem.parameters, partial(loss, rows=problem.data.weighted))
            first = whole.gain(starts[0], whole.start(starts[0]))
            stopping = stopping._replace(tolerance=stopping.tolerance * np.clip(first, 1e-12, 1))

    def from_one(values: np.ndarray, stopping: Stopping, advance: Advance) -> Run:
        return optimise(values[None], stopping, advance)

    if settings.uses_optax and stopping.iterations:
        # Raise tiny entries first: an optax optimiser may use up all its iterations on the others,
        # and leave none for `run_to_end` to do it.
        for values in starts:
            moved = raise_small(objective, values, stopping.tolerance, _STUCK_PROBABILITY)
            values[:] = values if moved is None else moved
    with progress_bar(None, problem.options.progress, unit="iteration") as advance:
        if len(starts) == 1:
            return run_to_end(from_one, objective, starts[0], stopping, advance)
        loose = max(stopping.tolerance, _RACE_TOLERANCE * unit * (not callable(settings.loss)))
        race = optimise(
            starts, Stopping(min(_RACE_ITERATIONS, stopping.iterations), loose), advance
        )
        rest = stopping._replace(iterations=stopping.iterations + 1 - len(race.history))
        run = run_to_end(from_one, objective, race.values, rest, advance)
    return run._replace(history=race.history[:-1] + run.history)


def _em(problem: FitProblem, starts: np.ndarray, options: Options) -> tuple[Optimiser, Objective]:
    """EM as an optimiser, and the objective that it minimises, for `raise_small`."""
    parameters = problem.parameters
    derive, rows, log_total = problem.expectation(starts[0], options)

    def optimise(starts: np.ndarray, stopping: Stopping, advance: Advance) -> Run:
        step = EMStep(parameters, derive, rows, len(starts), log_total)
        return run_em(step, starts, stopping, advance)

    single = EMStep(parameters, derive, rows, 1, log_total)

    def loss(values: np.ndarray) -> ValueAndGrad:
        (log_likelihood,), (counts,) = single.expect(values[None])
        return ValueAndGrad(-log_likelihood, -counts / np.where(values > 0, values, 1), counts)

    return optimise, Objective(parameters, loss, problem.data.unit, options.dtype)


def _gradient(problem: FitProblem, loss: Loss, settings: Settings) -> tuple[Optimiser, Objective]:
    """L-BFGS or an optax optimiser, which takes the starts in turn, and its objective."""
    data = problem.data
    # Repeated rows are merged, unless the caller's loss or the mini-batches would notice.
    as_given = isinstance(loss, UserLoss) or settings.batch_size is not None
    rows = data.weighted if as_given else data.distinct
    if isinstance(loss, UserLoss):
        settings.check_user_loss(loss.arity, data.rows)
    objective = Objective(loss.parameters, partial(loss, rows=rows), data.unit, loss.options.dtype)
    descend: Optimiser
    if settings.uses_optax:
        optimizer, batch_size = settings.optimizer, settings.batch_size
        descend = OptaxDescent(loss, rows, optimizer, batch_size, data.unit, settings.seed)
    else:
        descend = partial(run_lbfgs, objective)

    def optimise(starts: np.ndarray, stopping: Stopping, advance: Advance) -> Run:
        runs = (descend(values, stopping, advance) for values in starts)
        return max(runs, key=lambda run: max(run.history))

    return optimise, objective
