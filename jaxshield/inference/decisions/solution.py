"""The maxima of the stages: best policies for rows of evidence that have one pattern."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.inference.decisions.expectation import (
    Choices,
    Expectations,
    Prospect,
    at,
    in_one_piece,
    spread,
)
from jaxshield.inference.decisions.relevance import Arcs
from jaxshield.inference.decisions.schedule import Schedule, Stage
from jaxshield.lowering.diagrams import Worth
from jaxshield.model.nan_derivative import with_nan_derivative
from jaxshield.shielding.groups.problem import all_states
from jaxshield.tracing import Array, is_traced, namespace

_TIES = {"float64": 32, "float32": 2}  # Options within so many roundings of the best tie with it.
_GAIN = 1e-11  # The share by which a change of policy must be better, when improving one at a time.
_MOST_SWEEPS = 100


class Solution:
    """Runs a schedule.

    Args:
        committed: the exact stages for the schedule's stuck decisions. Without them, the policies
            of those are improved one at a time.

    Attributes:
        policies: for each decision not yet taken.
        outcome: what following them gives.
    """

    def __init__(self, sums: Expectations, schedule: Schedule, committed: Schedule | None) -> None:
        self.sums, self.schedule, self.sizes = sums, schedule, sums.lowered.sizes
        self.length, self.exact = sums.rows.length, not schedule.stuck or committed is not None
        self.policies: dict[int, Choices] = {}
        self._worths = dict(enumerate(sums.lowered.worths))
        self._staged: dict[int, tuple[Prospect, list[int]]] = {}
        """A stage's prospect for each option, and the utilities that were left beside it."""
        self._options: dict[int, tuple[Array, Array]] = {}
        self._alive = dict.fromkeys(self._worths)
        for stage in schedule.stages:
            self.policies[stage.decision] = self._maximise(stage, schedule.arcs.sizes, {})
        self._stuck_worths = list(self._alive)
        if committed is not None:
            self._commit(committed)
        elif schedule.stuck:
            self._improve()
        left = [self._worths[number] for number in self._alive]
        outcome = follow(sums, left, {} if self.exact else self.policies)
        self._doubt = self._unknown_derivatives() if sums.lowered.traced else 0.0
        self.outcome = outcome._replace(utility=outcome.utility + self._doubt)

    def _unknown_derivatives(self) -> Array | float:
        """0, with a NaN derivative by each entry of 0 that may keep a situation from occurring.

        Raising such an entry calls for a choice where none was made, or changes what is forbidden.
        """
        lowered, seen = self.sums.lowered, self.sums.seen
        known = [variable for policy in self.policies.values() for variable in policy.scope]
        # Evidence, too, can rule out a state of what is known.
        known += [*seen.sliced, *seen.weighed] if known else []
        named = [n for rule in lowered.rules for n in lowered.net.variables.select(rule.nodes)]
        owners = lowered.above([*known, *named])
        tables = [x for n, x in enumerate(lowered.net.tables) if lowered.owner[n] in owners]
        leaves = list(filter(is_traced, jax.tree.leaves((tables, lowered.rules))))
        return _nan_derivative_at_zeros(*leaves) if leaves else 0.0

    def _prospect(
        self, stage: Stage, sizes: Sequence[int], policies: Mapping[int, Choices]
    ) -> Prospect:
        """With the decision's axis first, and utilities for all states of what is given."""
        scope, worths = (stage.decision, *stage.given), [self._worths[n] for n in stage.worths]
        prospect = self.sums.of(worths, stage.request, scope, sizes, policies)
        shape = np.broadcast_shapes(
            (*[sizes[variable] for variable in scope], 1), *[x.shape for x in prospect[:3]]
        )
        utility = namespace(prospect.utility).broadcast_to(prospect.utility, shape)
        # With each option's numbers side by side, NumPy compares them several times faster.
        utility = utility if is_traced(utility) else np.ascontiguousarray(utility)
        return prospect._replace(utility=utility)

    def _maximise(
        self, stage: Stage, sizes: Sequence[int], policies: Mapping[int, Choices]
    ) -> Choices:
        """Choose the best options, and put their utility in the place of the stage's utilities."""
        prospect = self._prospect(stage, sizes, policies)
        codes = first_best(_scores(prospect.utility, prospect.risk))
        tables = [_picked(prospect.utility, codes), 1.0 * (prospect.risk.min(axis=0) > 0)]
        for number in stage.worths:
            del self._alive[number]
        self._staged[stage.decision] = prospect, list(self._alive)
        for kind, (number, table) in enumerate(zip(stage.made, tables, strict=False)):
            table = namespace(table).broadcast_to(table, (*codes.shape[:-1], table.shape[-1]))
            self._worths[number], self._alive[number] = Worth(stage.given, table, bool(kind)), None
        return Choices(stage.given, codes)

    def _commit(self, rest: Schedule) -> None:
        """Solve with whole policies as choices, and then fill in the ones that were chosen."""
        sizes, lowered, menus = rest.arcs.sizes, self.sums.lowered, {}
        for variable, decision, given in rest.commitments:
            if given:
                shape = [sizes[parent] for parent in given]
                every = all_states([sizes[decision]] * rest.arcs.volume(given))
                menus[decision] = Choices((variable, *given), every.reshape(-1, *shape, 1))
        found = {stage.decision: self._maximise(stage, sizes, menus) for stage in rest.stages}
        for stage in rest.stages[:-1]:  # Their options depend on choices that are now settled.
            del self._staged[stage.decision]
        chosen = dict(self.sums.codes)
        for variable, _, _ in rest.commitments:
            self._count(chosen)
            chosen[variable] = at(found[variable].scope, found[variable].table, chosen)[1]
        self._count(chosen)
        for decision, (scope, table) in (found | menus).items():
            if decision in lowered.informs:
                self.policies[decision] = Choices(*at(scope, table, chosen))

    def _count(self, codes: dict[int, Array]) -> None:
        """Add the states of the running counts that follow from `codes`."""
        for counter, table in self.sums.lowered.counters.items():
            parents = self.sums.lowered.parents[counter]
            if counter not in codes and all(parent in codes for parent in parents):
                codes[counter] = at(parents, table.argmax(axis=-1)[..., None], codes)[1]

    def _improve(self) -> None:
        """From random choices, give each decision in turn its best policy until none changes."""
        stages, policies, unchanged = self.schedule.improvements(), self.policies, 0
        for stage in stages * _MOST_SWEEPS:
            old = policies.pop(stage.decision, None)
            utility, risk, possible, _ = self._prospect(stage, self.schedule.arcs.sizes, policies)
            scores = _scores(utility, np.where(possible, risk, np.inf))
            codes, unchanged = first_best(scores), unchanged + 1
            if old is not None:
                best, present = scores.max(axis=0), _picked(scores, old.table)
                better = (present < best - _GAIN * abs(best)) & possible.any(axis=0)
                codes = np.where(better, codes, old.table)
            if old is None or (codes != old.table).any():
                unchanged = 1
            policies[stage.decision] = Choices(stage.given, codes)
            if unchanged == len(stages) and (old is not None or len(stages) == 1):
                break

    def options(self, decision: int) -> tuple[Array, Array]:
        """The expected utility of each option, (options, *sizes of what is given, rows), and the
        probability of what is given, (*sizes, rows). The other decisions follow their policies."""
        if decision not in self._options:
            self._options[decision] = self._find_options(decision)
        return self._options[decision]

    def _find_options(self, decision: int) -> tuple[Array, Array]:
        sums, given = self.sums, self.policies[decision].scope
        staged, numbers = self._staged.get(decision, (None, self._stuck_worths))
        # A stage holds for any earlier choices, so its options are given for all of them.
        free = {decision, *(given if staged else ())}
        policies = {d: policy for d, policy in self.policies.items() if d not in free}
        arcs, scope = _arcs(sums, policies), (decision, *given)
        worths = [self._worths[number] for number in numbers]
        request = arcs.request([worth.scope for worth in worths], scope)
        utility, risk, possible, _ = sums.of(worths, request, scope, self.sizes, policies)
        if staged:
            utility, risk = utility + staged.utility, risk + staged.risk
        chances = np.ones(1)
        if given:
            chances = sums.joints(arcs.whole([given]), [given], self.sizes, policies)[0][given]
        utility = utility + self._doubt
        xp = namespace(utility, risk, chances)
        values = xp.where(possible & (chances > 0), xp.where(risk > 0, -np.inf, utility), np.nan)
        shape = *[self.sizes[variable] for variable in scope], self.length
        return xp.broadcast_to(values, shape), xp.broadcast_to(chances, shape[1:])


def follow(
    sums: Expectations, worths: Sequence[Worth], policies: Mapping[int, Choices]
) -> Prospect:
    """What each row can expect if the decisions follow `policies`."""
    request = _arcs(sums, policies).whole([worth.scope for worth in worths])
    return sums.of(worths, request, (), sums.lowered.sizes, policies)


@jax.jit
def _nan_derivative_at_zeros(*tables: Array) -> Array:
    entries = jnp.concatenate([table.ravel() for table in tables])
    return with_nan_derivative(jnp.where(entries == 0, entries, 0.0)).sum()


def _arcs(sums: Expectations, policies: Mapping[int, Choices]) -> Arcs:
    return Arcs(sums.lowered, sums.seen, {d: policy.scope for d, policy in policies.items()})


def _scores(utility: Array, risk: Array) -> Array:
    """The utilities of the options, along the first axis, with -inf for all but the safest."""
    if len(risk) == 1:
        return utility
    safest = risk <= risk.min(axis=0) * (1 + _GAIN)
    return namespace(utility, risk).where(safest, utility, -np.inf)


@in_one_piece(arrays=1)
def first_best(scores: Array) -> Array:
    """The first position along the first axis whose score ties with the best."""
    best = scores.max(axis=0)
    tied = scores >= best - _TIES[scores.dtype.name] * np.finfo(scores.dtype).eps * abs(best)
    return tied.argmax(axis=0).astype(np.min_scalar_type(-len(scores)))


@in_one_piece(arrays=2)
def _picked(values: Array, codes: Array) -> Array:
    """`values` at a position along their first axis, for each place along the others."""
    xp = namespace(values, codes)
    chosen = codes == np.arange(len(values)).reshape(-1, *[1] * codes.ndim)
    return xp.where(chosen, values, 0.0).sum(axis=0)


def widened(own: Scope, table: Array, scope: Scope, sizes: Sequence[int], rows: int) -> Array:
    """A table over `own` and the rows, repeated to fill `scope` and so many rows."""
    shape = *[sizes[variable] for variable in scope], rows
    return namespace(table).broadcast_to(spread(own, table, scope), shape)
