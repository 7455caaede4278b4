"""Running a schedule: the best policies for rows that have one pattern of evidence."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Scope
from jaxshield.inference.decisions.expectation import (
    Expectations,
    Expected,
    PolicyTable,
    aligned,
    at_codes,
    jit_if_traced,
)
from jaxshield.inference.decisions.relevance import RelevanceGraph
from jaxshield.inference.decisions.schedule import DecisionSchedule, DecisionStage
from jaxshield.lowering.diagrams import UtilityFactor
from jaxshield.model.nan_derivative import with_nan_derivative
from jaxshield.shielding.groups.problem import all_states
from jaxshield.tracing import Array, is_traced, namespace

_TIES = {"float64": 32, "float32": 2}
"""An option ties with the best if it is within so many machine epsilons of it, relatively."""
_GAIN = 1e-11
"""The relative difference below which a new policy is no gain, and two risks count as equal."""
_MOST_SWEEPS = 100
"""The most times that each unsolved decision's policy is improved in turn."""


class Solution:
    """The policies that a schedule gives for some rows. Making one runs the stages.

    Args:
        committed: the exact stages for the schedule's unsolved decisions. Without them, the
            policies of those are improved one at a time.

    Attributes:
        length: the number of rows.
        exact: whether the policies are known to be the best.
        policies: for each decision not yet taken.
        outcome: each row's expectations under those policies.
    """

    def __init__(
        self,
        expectations: Expectations,
        schedule: DecisionSchedule,
        committed: DecisionSchedule | None,
    ) -> None:
        self.expectations = expectations
        self.schedule = schedule
        self.sizes = expectations.lowered.sizes
        self.length = expectations.rows.length
        self.exact = not schedule.unsolved or committed is not None
        self.policies: dict[int, PolicyTable] = {}
        self._utilities = dict(enumerate(expectations.lowered.utilities))
        self._staged: dict[int, tuple[Expected, list[int]]] = {}
        """By decision: its stage's expectations, and the numbers of the other utilities then."""
        self._options: dict[int, tuple[Array, Array]] = {}
        self._remaining = dict.fromkeys(self._utilities)
        for stage in schedule.stages:
            self.policies[stage.decision] = self._maximise(stage, schedule.arcs.sizes, {})
        self._left_by_stages = list(self._remaining)
        if committed is not None:
            self._commit(committed)
        elif schedule.unsolved:
            self._improve()
        left = [self._utilities[number] for number in self._remaining]
        outcome = evaluate_policies(expectations, left, {} if self.exact else self.policies)
        self._nan_gradient = self._unknown_derivatives() if expectations.lowered.traced else 0.0
        self.outcome = outcome._replace(utility=outcome.utility + self._nan_gradient)

    def _unknown_derivatives(self) -> Array | float:
        """0, with a NaN derivative by each entry of 0 that may keep a situation from occurring.

        It is added to the expected utility. Raising such an entry would call for a choice where
        none was made, or change what is forbidden, so the true derivative is not known.
        """
        lowered, seen = self.expectations.lowered, self.expectations.seen
        known = [variable for policy in self.policies.values() for variable in policy.scope]
        # Evidence, too, can rule out a state of what is known.
        known += [*seen.sliced, *seen.uncertain] if known else []
        named = [n for rule in lowered.rules for n in lowered.net.variables.select(rule.nodes)]
        owners = lowered.above([*known, *named])
        tables = [x for n, x in enumerate(lowered.net.tables) if lowered.owner[n] in owners]
        leaves = list(filter(is_traced, jax.tree.leaves((tables, lowered.rules))))
        return _nan_derivative_at_zeros(*leaves) if leaves else 0.0

    def _expected(
        self, stage: DecisionStage, sizes: Sequence[int], policies: Mapping[int, PolicyTable]
    ) -> Expected:
        """A stage's expectations. The utility is (options, *sizes of what is given, rows or 1)."""
        scope = (stage.decision, *stage.given)
        utilities = [self._utilities[n] for n in stage.utilities]
        expected = self.expectations.of(utilities, stage.request, scope, sizes, policies)
        shape = np.broadcast_shapes(
            (*[sizes[variable] for variable in scope], 1), *[x.shape for x in expected[:3]]
        )
        utility = namespace(expected.utility).broadcast_to(expected.utility, shape)
        # With each option's numbers side by side, NumPy compares them several times faster.
        utility = utility if is_traced(utility) else np.ascontiguousarray(utility)
        return expected._replace(utility=utility)

    def _maximise(
        self, stage: DecisionStage, sizes: Sequence[int], policies: Mapping[int, PolicyTable]
    ) -> PolicyTable:
        """Choose the best options, and put their utility in the place of the stage's utilities."""
        expected = self._expected(stage, sizes, policies)
        codes = first_best(_scores(expected.utility, expected.risk))
        tables = [_picked(expected.utility, codes), 1.0 * (expected.risk.min(axis=0) > 0)]
        for number in stage.utilities:
            del self._remaining[number]
        self._staged[stage.decision] = expected, list(self._remaining)
        for is_risk, (number, table) in enumerate(zip(stage.made, tables, strict=False)):
            table = namespace(table).broadcast_to(table, (*codes.shape[:-1], table.shape[-1]))
            self._utilities[number] = UtilityFactor(stage.given, table, bool(is_risk))
            self._remaining[number] = None
        return PolicyTable(stage.given, codes)

    def _commit(self, rest: DecisionSchedule) -> None:
        """Run the stages with commitments, and read each decision's policy off the chosen ones."""
        sizes, lowered, all_policies = rest.arcs.sizes, self.expectations.lowered, {}
        for variable, decision, given in rest.commitments:
            if given:
                shape = [sizes[parent] for parent in given]
                every = all_states([sizes[decision]] * rest.arcs.volume(given))
                all_policies[decision] = PolicyTable(
                    (variable, *given), every.reshape(-1, *shape, 1)
                )
        found = {
            stage.decision: self._maximise(stage, sizes, all_policies) for stage in rest.stages
        }
        for stage in rest.stages[:-1]:  # Their options depend on commitments that are now made.
            del self._staged[stage.decision]
        chosen = dict(self.expectations.codes)
        for variable, _, _ in rest.commitments:
            self._add_counts(chosen)
            chosen[variable] = at_codes(found[variable].scope, found[variable].table, chosen)[1]
        self._add_counts(chosen)
        for decision, (scope, table) in (found | all_policies).items():
            if decision in lowered.information:
                self.policies[decision] = PolicyTable(*at_codes(scope, table, chosen))

    def _add_counts(self, codes: dict[int, Array]) -> None:
        """Add the states of the running counts that follow from `codes`."""
        for counter, table in self.expectations.lowered.counters.items():
            parents = self.expectations.lowered.parents[counter]
            if counter not in codes and all(parent in codes for parent in parents):
                codes[counter] = at_codes(parents, table.argmax(axis=-1)[..., None], codes)[1]

    def _improve(self) -> None:
        """Single policy updating (Lauritzen and Nilsson, 2001), which finds a local optimum.

        From random choices, each decision in turn gets its best policy given the others', until
        none changes.
        """
        stages, policies, unchanged = self.schedule.improvements(), self.policies, 0
        for stage in stages * _MOST_SWEEPS:  # `unchanged` counts the stages since the last change.
            old = policies.pop(stage.decision, None)
            utility, risk, possible, _ = self._expected(stage, self.schedule.arcs.sizes, policies)
            scores = _scores(utility, np.where(possible, risk, np.inf))
            codes, unchanged = first_best(scores), unchanged + 1
            if old is not None:
                best, present = scores.max(axis=0), _picked(scores, old.table)
                better = (present < best - _GAIN * abs(best)) & possible.any(axis=0)
                codes = np.where(better, codes, old.table)
            if old is None or (codes != old.table).any():
                unchanged = 1
            policies[stage.decision] = PolicyTable(stage.given, codes)
            if unchanged == len(stages) and (old is not None or len(stages) == 1):
                break

    def options(self, decision: int) -> tuple[Array, Array]:
        """The value of each of a decision's options, if the others follow their policies.

        Returns two arrays. One has the expected utilities, (options, *sizes of what is given,
        rows): -inf if forbidden, and NaN where what is given cannot occur. The other has the
        probability of what is given, (*sizes, rows).
        """
        if decision not in self._options:
            self._options[decision] = self._find_options(decision)
        return self._options[decision]

    def _find_options(self, decision: int) -> tuple[Array, Array]:
        expectations, given = self.expectations, self.policies[decision].scope
        staged, numbers = self._staged.get(decision, (None, self._left_by_stages))
        # A stage's result holds whatever the earlier decisions choose, so their policies are left
        # out, and the options have values also where those policies never lead.
        free = {decision, *(given if staged else ())}
        policies = {d: policy for d, policy in self.policies.items() if d not in free}
        arcs, scope = _arcs(expectations, policies), (decision, *given)
        utilities = [self._utilities[number] for number in numbers]
        request = arcs.request([factor.scope for factor in utilities], scope)
        utility, risk, possible, _ = expectations.of(
            utilities, request, scope, self.sizes, policies
        )
        if staged:
            utility, risk = utility + staged.utility, risk + staged.risk
        chances = np.ones(1)
        if given:
            joints, _ = expectations.joints(arcs.whole([given]), [given], self.sizes, policies)
            chances = joints[given]
        utility = utility + self._nan_gradient
        xp = namespace(utility, risk, chances)
        values = xp.where(possible & (chances > 0), xp.where(risk > 0, -np.inf, utility), np.nan)
        shape = *[self.sizes[variable] for variable in scope], self.length
        return xp.broadcast_to(values, shape), xp.broadcast_to(chances, shape[1:])


def evaluate_policies(
    expectations: Expectations,
    utilities: Sequence[UtilityFactor],
    policies: Mapping[int, PolicyTable],
) -> Expected:
    """Each row's expected sum of `utilities`, if the decisions follow `policies`."""
    request = _arcs(expectations, policies).whole([factor.scope for factor in utilities])
    return expectations.of(utilities, request, (), expectations.lowered.sizes, policies)


@jax.jit
def _nan_derivative_at_zeros(*tables: Array) -> Array:
    """0, whose derivative is NaN by each entry that is 0, and 0 by the others."""
    entries = jnp.concatenate([table.ravel() for table in tables])
    return with_nan_derivative(jnp.where(entries == 0, entries, 0.0)).sum()


def _arcs(expectations: Expectations, policies: Mapping[int, PolicyTable]) -> RelevanceGraph:
    """The graph in which each decision with a policy is a child of what that is given."""
    return RelevanceGraph(
        expectations.lowered, expectations.seen, {d: policy.scope for d, policy in policies.items()}
    )


def _scores(utility: Array, risk: Array) -> Array:
    """The options' utilities, along the first axis, with -inf for all but those of least risk."""
    if len(risk) == 1:
        return utility
    safest = risk <= risk.min(axis=0) * (1 + _GAIN)
    return namespace(utility, risk).where(safest, utility, -np.inf)


@jit_if_traced(arrays=1)
def first_best(scores: Array) -> Array:
    """The first position along the first axis whose score ties with the best."""
    best = scores.max(axis=0)
    tied = scores >= best - _TIES[scores.dtype.name] * np.finfo(scores.dtype).eps * abs(best)
    return tied.argmax(axis=0).astype(np.min_scalar_type(-len(scores)))


@jit_if_traced(arrays=2)
def _picked(values: Array, codes: Array) -> Array:
    """`values` at a position along their first axis, for each place along the others."""
    xp = namespace(values, codes)
    chosen = codes == np.arange(len(values)).reshape(-1, *[1] * codes.ndim)
    return xp.where(chosen, values, 0.0).sum(axis=0)


def filled_out(axes: Scope, table: Array, scope: Scope, sizes: Sequence[int], rows: int) -> Array:
    """A table over `axes` and the rows, broadcast to all states of `scope` and so many rows."""
    shape = *[sizes[variable] for variable in scope], rows
    return namespace(table).broadcast_to(aligned(axes, table, scope), shape)
