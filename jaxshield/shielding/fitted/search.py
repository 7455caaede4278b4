"""Fitting the clones of many groups of one shape, with random restarts where a fit has failed.

A *round* is one call of the compiled descent. It has a fixed number of *lanes*, each of which holds
one start of one problem.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import jax
import numpy as np

from jaxshield.engine.runtime import programs
from jaxshield.engine.runtime.chunks import in_threads
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.errors import check_choice, check_whole
from jaxshield.modes import chosen_device
from jaxshield.shielding.fitted.descent import Limits, Targets, descend
from jaxshield.shielding.fitted.layouts import CloneLayout, Clones, Wiring, wire
from jaxshield.tracing import Array, namespace

MOST_WORK = 2**25
"""Multiply-adds in a step for one start, past which a fit takes many seconds and is not tried."""
_MOST_STEPS = 150
"""The most Levenberg-Marquardt steps in a round."""
_SPREAD = 0.3
"""The standard deviation of the logits at a random start. Wider ones end in more local minima."""
_BRIEF_WORK = 2**20
"""Multiply-adds in a step of all lanes, below which quick compiling is worth slower code."""
_BRIEF_WORK_IN_ALL = 2**18
"""The multiply-adds in a step for each of the problems, in all, must also be below this."""
_MOST_LANES = {"cpu": 256, "accelerator": 16384}
"""The most lanes in a round, by the kind of device."""
_BATCH_WORK = {"cpu": 2**25, "accelerator": 2**30}
"""The most multiply-adds in a step of all lanes, by the kind of device."""
_SPARED = 8
"""A round ends when all but one in so many of its problems are done. The rest start anew."""
_FEWEST_TO_SPARE = 512
"""The fewest pending problems for which a round ends early in that way. With fewer, or with over
four starts for each, the further round would cost more than it saves."""


@dataclass(frozen=True)
class Search:
    """How an anti-network is looked for.

    Args:
        restarts: the random starts that a group gets before its clones count as insufficient.
        starts: "auto" first tries the solutions that need no search; "random" does not.
        widen: whether insufficient clones are given more states.
    """

    restarts: int = 8
    starts: str = "auto"
    widen: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "restarts", check_whole("restarts", self.restarts, 1))
        check_choice("starts", self.starts, ("auto", "random"))
        check_choice("widen", self.widen, (True, False))


@lru_cache(maxsize=256)
def work(layout: CloneLayout) -> int:
    """Multiply-adds in one second-order step for one start."""
    states, joint, widest = math.prod(layout.shape), math.prod(layout.sizes), max(layout.sizes)
    parameters = sum(layout.heights) * (widest - 1) + joint
    return states * (parameters * min(states, parameters) + 2 * joint * widest * len(layout.sizes))


def fit_batch(
    layout: CloneLayout,
    log_f: np.ndarray,
    tolerance: float,
    restarts: int,
    rng: np.random.Generator,
) -> Clones:
    """The best clones found for each row of `log_f`, (problems, shield states).

    A problem gets new starts until it meets the tolerance or has had `restarts` finished ones.
    """
    count, wiring = len(log_f), wire(layout)
    lanes, each = _lanes(layout, max(count, restarts)), work(layout)
    brief = lanes * each < _BRIEF_WORK and count * each < _BRIEF_WORK_IN_ALL
    shapes = wiring.present.shape, wiring.members.shape[2:], (), ()
    best = Clones(layout, *[np.empty((count, *shape)) for shape in shapes])
    best.errors[:] = np.inf
    tries, pending = np.zeros(count, int), np.arange(count)
    device, threads = chosen_device(), _threads(wiring, brief)

    def attempt(task: tuple[np.ndarray, np.random.Generator]) -> tuple[Array, ...]:
        # Every round has the same number of lanes, so spare ones take further starts.
        chosen, random = task
        places = np.arange(lanes) % len(chosen)
        crowded = len(pending) >= _FEWEST_TO_SPARE and 4 * len(chosen) >= lanes
        spared = np.int64(crowded * len(chosen) // _SPARED)
        with jax.default_device(device):
            found = _round(wiring, log_f[chosen[places]], places, spared, random, brief)
        return chosen, places, *found

    while len(pending):
        rounds = np.split(pending, range(lanes, len(pending), lanes))
        tasks = list(zip(rounds, rng.spawn(len(rounds)), strict=True))
        for chosen, places, *found, unfinished in in_threads(attempt, tasks, threads):
            errors = np.append(found[2], np.full(-lanes % len(chosen), np.inf))
            by_start = errors.reshape(-1, len(chosen))
            winners = by_start.argmin(axis=0) * len(chosen) + np.arange(len(chosen))
            winners = winners[errors[winners] <= best.errors[chosen]]
            for kept, new in zip(best[1:], found, strict=True):
                kept[chosen[places[winners]]] = new.take(winners, axis=0)
            tries[chosen] += np.bincount(places) * ~unfinished[: len(chosen)]
        # A loose tolerance is no reason to keep a fit that was cut short.
        unsolved = best.errors[pending] > np.where(tries[pending], tolerance, -1)
        pending = pending[unsolved & (tries[pending] < restarts)]
    return best


def _round(
    wiring: Wiring,
    log_f: np.ndarray,
    places: np.ndarray,
    spared: np.integer,
    rng: np.random.Generator,
    brief: bool,
) -> tuple[Array, ...]:
    """One start in each lane: the arrays of `Clones`, and which problems were left unfinished.

    Args:
        log_f: (lanes, shield states).
        places: the problem in each lane, (lanes,).
        spared: how many problems may be left unfinished.
    """
    if not programs.on_cpu():
        words = rng.integers(2**32, size=2, dtype=np.uint32)
        return programs.run(_whole_round, wiring, log_f, words, places, spared)
    # On a CPU, NumPy does the steps around the descent, which then compiles sooner.
    starts = rng.normal(scale=_SPREAD, size=(len(log_f), wiring.parameters))
    arguments, eliminate = (wiring, log_f, starts, places, spared), wiring.small and not brief
    *tables, unfinished = programs.run(_descend, *arguments, brief=brief, eliminate=eliminate)
    return *tables, *_errors(wiring, log_f, *tables), unfinished


def _descend(
    wiring: Wiring, log_f: Array, starts: Array, places: Array, spared: Array, *, eliminate: bool
) -> tuple[Array, Array, Array]:
    """`Wiring.tables` in each lane, and which problems were left unfinished."""
    targets = Targets(wiring.rows, log_f, 1.0 * (log_f > -np.inf))
    arguments = wiring, targets, starts, places, Limits(np.array(_MOST_STEPS), spared)
    solver = "elimination" if eliminate else "cholesky"
    logits, unfinished = descend(*arguments, model=Wiring.log_g, solver=solver, least_gain=1e-5)
    tables, children = jax.vmap(wiring.tables)(logits)
    return tables, children / children.max(axis=1, keepdims=True), unfinished


def _whole_round(
    wiring: Wiring, log_f: Array, words: jax.Array, places: Array, spared: Array
) -> tuple[Array, ...]:
    """`_round` as one program, for an accelerator."""
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    starts = _SPREAD * jax.random.normal(key, (len(log_f), wiring.parameters))
    *tables, unfinished = _descend(wiring, log_f, starts, places, spared, eliminate=wiring.small)
    return *tables, *_errors(wiring, log_f, *tables), unfinished


def _lanes(layout: CloneLayout, wanted: int) -> int:
    """The lanes of a round: a power of two, so that batches of about one size share their code."""
    kind = "cpu" if programs.on_cpu() else "accelerator"
    most = min(_MOST_LANES[kind], max(_BATCH_WORK[kind] // work(layout), 1))
    return 1 << (min(wanted, most) - 1).bit_length()


def _threads(wiring: Wiring, brief: bool) -> int:
    """How many rounds to have under way. LAPACK, where steps call it, has threads of its own."""
    if not programs.on_cpu():
        return 3  # One computes while others travel.
    return this_machine().cores if wiring.small and not brief else 1


def _errors(wiring: Wiring, log_f: Array, tables: Array, children: Array) -> tuple[Array, Array]:
    """The error and the log scale in each lane, from the tables as they will be exported."""
    xp, possible = namespace(tables), log_f > -np.inf
    with np.errstate(all="ignore"):
        logs = log_f + xp.log(wiring.g(tables[:, wiring.rows], children[:, None]))
        high = logs.max(axis=1, where=possible, initial=-np.inf)
        low = logs.min(axis=1, where=possible, initial=np.inf)
        return xp.where(high - low >= 0, xp.expm1(high - low), np.inf), -(high + low) / 2
