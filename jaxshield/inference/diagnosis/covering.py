"""The best states under factors and wide noisy leaves, as a mixed-integer linear program.

A leaf that is on adds h(push) = ln(1 - exp(-push)), where its causes' pushes add up. That is
concave, so it lies under planes, and a program with some of them bounds the best score from above.
Planes are added until a solution's true score meets that bound (outer approximation). SciPy's HiGHS
solves each program.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.errors import Intractable
from jaxshield.inference.diagnosis.dominance import LogFactor

_SCALE = 1e5
"""Scores are multiplied by this, since HiGHS takes objectives within 1e-6 for equal."""
_ROUNDING = 1e-12
"""The share of a score that sums of its terms in different orders can differ by."""
_DROPPED = 1e-9
"""HiGHS takes coefficients up to this for 0."""
_WORK_A_SECOND = 2e10
"""The multiply-adds that a second of HiGHS counts for. It has no count of its own work."""
_FIRST_PLANES = 12
"""The planes that each leaf starts with, at pushes that are spread geometrically."""


class LeafOn(NamedTuple):
    """A leaf that is on.

    Attributes:
        push: that of its leak and of the causes whose states are settled.
        causes: for each other cause, the push of each of its states.
    """

    push: float
    causes: Mapping[int, np.ndarray]


class _MixedProgram:
    """A mixed-integer linear program that grows, and is solved again after each addition.

    Args:
        seconds: of processor time, for all its solutions together.

    Attributes:
        gains: each variable's coefficient in the objective, which is maximised. -inf holds it at 0.
        rows: the constraints, each (variables, their coefficients, lower bound, upper bound).
    """

    def __init__(self, seconds: float) -> None:
        self._seconds, self._began = seconds, (time.monotonic(), time.thread_time())
        self.gains: list[float] = []
        self.rows: list[tuple[np.ndarray, np.ndarray, float, float]] = []

    def variables(self, gains: np.ndarray) -> np.ndarray:
        """Add variables with these coefficients in the objective. Returns their numbers."""
        self.gains += gains.tolist()
        return np.arange(len(self.gains) - len(gains), len(self.gains))

    def _time_left(self) -> float:
        """The processor time left, in seconds of the wall clock, which HiGHS goes by.

        It supposes that the thread keeps the share of a processor that it has had so far.
        """
        passed, used = time.monotonic() - self._began[0], time.thread_time() - self._began[1]
        return (self._seconds - used) * max(passed / max(used, 0.01), 1)

    def solve(self, integers: int, bounded: int) -> np.ndarray | None:
        """The best values of the variables, or None if the program is infeasible.

        The first `bounded` variables lie between 0 and 1, and the first `integers` of those are
        integers. The others are at most 0.
        """
        from scipy.optimize import Bounds, LinearConstraint, milp
        from scipy.sparse import csr_array

        columns, weights, low, high = zip(*self.rows, strict=True)
        starts, gains = np.cumsum([0, *map(len, columns)]), np.array(self.gains)
        matrix = csr_array((np.hstack(weights), np.hstack(columns), starts), (len(low), len(gains)))
        place, allowed = np.arange(len(gains)), gains > -np.inf
        found = (seconds := self._time_left()) > 0 and milp(
            -_SCALE * np.where(allowed, gains, 0),
            integrality=place < integers,
            bounds=Bounds(np.where(place < bounded, 0, -np.inf), allowed & (place < bounded)),
            constraints=LinearConstraint(matrix, low, high),
            # Presolving, and the restarts that come with it, take longer than they save.
            options={"mip_rel_gap": 0, "time_limit": seconds, "presolve": False},
        )
        if not found or found.status not in (0, 2):
            raise Intractable(
                "The search for the most probable causes of the noisy nodes did not end within "
                "the limit of work.",
                ["work_limit"],
                final=True,
            )
        return found.x


def best_cover(
    sizes: Mapping[int, int], factors: Sequence[LogFactor], leaves: Sequence[LeafOn], work: float
) -> dict[int, int] | None:
    """The states that maximise the factors' sum and each leaf's h, or None if all give -inf."""
    program = _MixedProgram(work / _WORK_A_SECOND)
    scores = {variable: np.zeros(size) for variable, size in sizes.items()}
    for scope, table in factors:
        if len(scope) == 1:
            scores[scope[0]] += table
    # A 0/1 variable for each state of each cause, of which one is chosen.
    chosen = {variable: program.variables(row) for variable, row in scores.items()}
    program.rows += [(row, np.ones(len(row)), 1, 1) for row in chosen.values()]
    integers = len(program.gains)
    # A variable for each entry of each wider factor. Those of a state add up to its 0/1 variable.
    for scope, table in factors:
        if len(scope) > 1:
            entries = program.variables(table.ravel()).reshape(table.shape)
            for axis, variable in enumerate(scope):
                for state, row in zip(chosen[variable], entries.swapaxes(0, axis), strict=True):
                    program.rows.append(
                        (np.r_[state, row.ravel()], np.r_[-1, [1] * row.size], 0, 0)
                    )
    bounded = len(program.gains)
    envelopes = [_LeafEnvelope(program, leaf, chosen) for leaf in leaves]
    best, best_score = None, -np.inf
    while (solution := program.solve(integers, bounded)) is not None:
        states = {variable: int(solution[row].argmax()) for variable, row in chosen.items()}
        pushes = [envelope.push_at(solution) for envelope in envelopes]
        score = sum([table[*map(states.get, scope)] for scope, table in factors if scope])
        if (score := score + log_on(np.array(pushes)).sum()) > best_score:
            best, best_score = states, score
        bound = np.nan_to_num(program.gains, neginf=0) @ solution
        if bound - best_score <= _ROUNDING * max(abs(bound), 10):
            break
        missing = [x for x in zip(envelopes, pushes, strict=True) if x[1] not in x[0].tangent_at]
        for envelope, push in missing:
            envelope.add_plane(push)
        if not missing:  # The solver's tolerances overrated these states, so try without them.
            taken = np.array([row[states[variable]] for variable, row in chosen.items()])
            program.rows.append((taken, np.ones(len(taken)), 0, len(taken) - 1))
    return best


def log_on(push: np.ndarray | float) -> np.ndarray:
    """h(push) = ln(1 - exp(-push)), the log probability that so much push switches a node on."""
    with np.errstate(divide="ignore"):
        return np.log(-np.expm1(-push))


class _LeafEnvelope:
    """A variable of the program that stands for one leaf's h, and the planes that bound it above.

    Attributes:
        least: the leaf's push with each cause in its weakest state.
        states, more: the 0/1 variables of the other states, and the push that each adds.
        tangent_at: the pushes at which a plane meets h.
    """

    def __init__(
        self, program: _MixedProgram, leaf: LeafOn, chosen: Mapping[int, np.ndarray]
    ) -> None:
        self.program, (self.variable,) = program, program.variables(np.ones(1))
        self.least = leaf.push + sum([pushes.min() for pushes in leaf.causes.values()])
        more = np.hstack([pushes - pushes.min() for pushes in leaf.causes.values()])
        self.states = np.hstack([chosen[cause] for cause in leaf.causes])[more > 0]
        self.more, self.tangent_at = more[more > 0], set[float]()
        if self.least == 0:  # h(0) is -inf, so some cause must push.
            program.rows.append((self.states, np.ones(len(self.states)), 1, np.inf))
        if self.least > 0:
            self.add_plane(self.least)
        if len(self.more):
            for more in np.geomspace(self.more.min(), 4 * self.more.max(), _FIRST_PLANES):
                self.add_plane(self.least + more)

    def add_plane(self, push: float) -> None:
        """Add a plane that meets h wherever the pushes add up to `push`.

        Take h's tangent there up to `push`, and h beyond. That is concave too, so several causes
        together gain no more on it than the sum of what each gains alone.
        """
        self.tangent_at.add(push)
        pushes = self.least + np.r_[0, self.more]
        heights = log_on(np.maximum(pushes, push)) - (push - pushes).clip(min=0) / np.expm1(push)
        columns, weights = np.r_[self.variable, self.states], np.r_[1, heights[0] - heights[1:]]
        tiny = abs(weights) <= _DROPPED  # These go into the height, so that it stays a bound.
        height = heights[0] + abs(weights[tiny]).sum()
        self.program.rows.append((columns[~tiny], weights[~tiny], -np.inf, height))

    def push_at(self, solution: np.ndarray) -> float:
        """The leaf's total push in a solution of the program."""
        return self.least + self.more[solution[self.states] > 0.5].sum()
