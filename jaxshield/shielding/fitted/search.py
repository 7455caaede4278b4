"""Runs the compiled fit on groups of one shape, and starts again where it has failed."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from numbers import Integral

import numpy as np

from jaxshield.errors import OptionError, check_choice
from jaxshield.shielding.fitted.clones import Clones, Layout, wire
from jaxshield.shielding.fitted.descent import Wiring, descend
from jaxshield.shielding.fitted.kernels import on_cpu, run

MOST_WORK = 2**25
"""Multiply-adds in a step for one start, past which a fit takes many seconds and is not tried."""
_BRIEF_WORK = 2**20
_MOST_LANES = {"cpu": 256, "accelerator": 16384}
_BATCH_WORK = {"cpu": 2**25, "accelerator": 2**30}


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
        if not (isinstance(self.restarts, Integral) and self.restarts >= 1):
            raise OptionError(f"restarts must be a whole number from 1 up, not {self.restarts!r}.")
        check_choice("starts", self.starts, ("auto", "random"))
        check_choice("widen", self.widen, (True, False))


@lru_cache(maxsize=256)
def work(layout: Layout) -> int:
    """Multiply-adds in one second-order step for one start."""
    states, joint, widest = math.prod(layout.shape), math.prod(layout.sizes), max(layout.sizes)
    parameters = sum(layout.heights) * (widest - 1) + joint
    return states * (parameters * min(states, parameters) + 2 * joint * widest * len(layout.sizes))


def fit_batch(
    layout: Layout, log_f: np.ndarray, tolerance: float, restarts: int, rng: np.random.Generator
) -> list[Clones]:
    """The best clones found for each row of `log_f`, (problems, shield states)."""
    wiring, lanes = wire(layout), _lanes(layout, max(len(log_f), restarts))
    brief = lanes * work(layout) < _BRIEF_WORK
    tables: np.ndarray = np.zeros((len(log_f), *wiring.present.shape))
    children = np.zeros((len(log_f), wiring.members.shape[1]))
    errors, scales = np.full((2, len(log_f)), np.inf)
    tries = np.zeros(len(log_f), int)
    while len(
        pending := np.flatnonzero(((errors > tolerance) | (tries == 0)) & (tries < restarts))
    ):
        # Every round has the same number of lanes, so spare ones take further starts.
        chosen = pending[np.argsort(tries[pending], kind="stable")][:lanes]
        places = np.arange(lanes) % len(chosen)
        problems = chosen[places]
        starts = rng.normal(size=(lanes, wiring.parameters))
        table, child = run(descend, wiring, log_f[problems], starts, places, brief=brief)
        table, child = np.exp(table), np.exp(child - child.max(axis=1, keepdims=True))
        error, scale = _errors(wiring, log_f[problems], table, child)
        order = np.argsort(error)
        best = order[np.unique(places[order], return_index=True)[1]]
        best = best[error[best] <= errors[chosen]]
        kept = problems[best]
        tables[kept], children[kept] = table[best], child[best]
        errors[kept], scales[kept] = error[best], scale[best]
        tries[chosen] += np.bincount(places)
    spans = zip(pairwise(accumulate(layout.heights, initial=0)), layout.sizes, strict=True)
    cuts = [np.s_[start:end, :size] for (start, end), size in spans]
    return [
        Clones(layout, [stack[cut] for cut in cuts], child, float(error), scale)
        for stack, child, error, scale in zip(tables, children, errors, scales, strict=True)
    ]


def _lanes(layout: Layout, wanted: int) -> int:
    """A power of two, so that batches of about one size share their compiled code."""
    kind = "cpu" if on_cpu() else "accelerator"
    most = min(_MOST_LANES[kind], max(_BATCH_WORK[kind] // work(layout), 1))
    return 1 << (min(wanted, most) - 1).bit_length()


def _errors(
    wiring: Wiring, log_f: np.ndarray, tables: np.ndarray, children: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The error and the log scale in each lane, from the tables as they will be exported."""
    possible = log_f > -np.inf
    with np.errstate(all="ignore"):
        read = np.maximum(np.log(tables), -1e4)[:, wiring.rows].reshape(*log_f.shape, -1)
        logs = log_f + np.log(np.exp(read @ wiring.members) @ children[..., None])[..., 0]
        high = logs.max(axis=1, where=possible, initial=-np.inf)
        low = logs.min(axis=1, where=possible, initial=np.inf)
        return np.where(high >= low, np.expm1(high - low), np.inf), -(high + low) / 2
