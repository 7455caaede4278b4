"""The calls that take an influence diagram."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from jaxshield.display import Sheet
from jaxshield.engine.options import Options
from jaxshield.errors import ModelError, OptionError, ShieldError, TooLarge, check_choice, listing
from jaxshield.evidence.encoding import observe
from jaxshield.evidence.reading import take_reading
from jaxshield.inference.advice import advises
from jaxshield.inference.conflicts import impossible_rows_error, which_rows
from jaxshield.inference.decisions.batches import DiagramSolver, SolvedRows
from jaxshield.inference.decisions.expectation import Expectations
from jaxshield.inference.decisions.solution import evaluate_policies
from jaxshield.inference.decisions.strategy import Strategy
from jaxshield.inference.decisions.tables import utility_text
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.rows import rows_of
from jaxshield.lowering.diagrams import LoweredDiagram, lower_diagram
from jaxshield.model.diagram import Decision, InfluenceDiagram, Utility
from jaxshield.model.findings import refuse_columns, shown_findings
from jaxshield.model.labels import one_or_many
from jaxshield.model.structure import reach
from jaxshield.modes import numpy_rules
from jaxshield.shielding.groups.room import room
from jaxshield.tracing import Array, is_traced, namespace

_advises = advises(
    evidence="observe more of what the decisions know",
    memory=lambda given: (
        None if given.get("memory") == "limited" else 'let decisions forget with memory="limited"'
    ),
)


class _DiagramQuery:
    """The arguments of a call, checked. The evidence is read once, for any number of solutions."""

    def __init__(
        self, model: Any, evidence: Any, memory: str, impossible: str, options: QueryOptions
    ) -> None:
        if not isinstance(model, InfluenceDiagram):
            raise ModelError(
                f"Expected an InfluenceDiagram, not {type(model).__name__}. Build one from chance "
                "nodes, decisions and utilities: InfluenceDiagram([*net.nodes, decision, ...])."
            )
        check_choice("memory", memory, ("full", "limited"))
        check_choice("impossible", impossible, ("error", "nan"))
        self.model, self.memory, self.impossible = model.checked(), memory, impossible
        seen = observe(model.variables, evidence, options.pop("ignore", ()), take_reading(options))
        self.single, self.index, self.rows = seen.single, seen.index, rows_of(seen)
        if not self.single:
            refuse_columns(model.skeleton, [*seen.columns, *seen.uncertain])
        self.options = Options.of(options)
        self.traced = model.traced or self.rows.traced

    def lower(self, model: InfluenceDiagram, conditioned: bool = False) -> LoweredDiagram:
        """The query's diagram or a variant of it, lowered within the call's limits."""
        with numpy_rules(), room(self.options.memory_limit, self.options.work_limit):
            return lower_diagram(model, conditioned)

    def solve(self, model: InfluenceDiagram, conditioned: bool = False) -> Strategy:
        """The best strategy for the query's diagram or a variant of it, given the evidence."""
        lowered = self.lower(model, conditioned)
        with numpy_rules() if self.traced else nullcontext():
            batch = DiagramSolver(model, lowered, self.memory, self.options).solve(self.rows)
            values = self._values(batch, lowered)
        findings = shown_findings(model.skeleton)
        return Strategy.of(batch, values, self.memory, not self.single, self.index, findings)

    def _values(self, batch: SolvedRows, lowered: LoweredDiagram) -> Array:
        """Each row's expected utility. A row without one is an error, or NaN if that is allowed."""
        outcomes = [part.outcome for part in batch.parts]
        utility, risk, _, log_mass = map(batch.joined, zip(*outcomes, strict=True))
        xp, codes = namespace(utility, risk, log_mass, self.rows.codes), self.rows.codes
        possible = xp.isfinite(log_mass)
        if is_traced(codes):
            taken = np.flatnonzero([column in lowered.information for column in self.rows.columns])
            possible = possible & (codes[:, taken] >= 0).all(axis=1)
        if self.impossible == "error" and not self.traced:
            if not possible.all():
                raise self._impossible(lowered, np.flatnonzero(~possible).tolist())
            if risk.any():
                raise self._no_policy(batch, np.flatnonzero(risk).tolist())
        return xp.where(possible & (risk == 0), utility, np.nan)

    def _impossible(self, lowered: LoweredDiagram, rows: list[int]) -> Exception:
        net = lowered.net.replace(findings=dict(self.model.findings), unsatisfiable="exclude")
        return impossible_rows_error(net, self.rows, self.options, rows, self.single)

    def _no_policy(self, batch: SolvedRows, rows: list[int]) -> Exception:
        nodes = dict.fromkeys(name for rule in self.model.constraints for name in rule.nodes)
        verb = "is left" if all(part.exact for part in batch.parts) else "was found"
        which = which_rows(self.rows, rows, self.single)
        return ShieldError(
            f"No policy {verb}{which}: whatever is still to be chosen, a state can "
            f"occur in which the constraints on {listing(nodes)} cannot hold. Loosen them, let a "
            "decision know more, or correct a choice in the evidence."
            + ' To get NaN for such rows, pass impossible="nan".'
            * (not self.single)
        )


@_advises
def decide(
    model: InfluenceDiagram,
    evidence: Any = None,
    *,
    memory: str = "full",
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Strategy:
    """The policies of highest expected utility, for one case or for each row of a table.

    The result's `.expected_utility` is a number, or (rows,) for a table. Works under `jax.jit`,
    `vmap` and `grad`, unless the result would not be exact.

    Args:
        evidence: what is known to all decisions, in any form that `marginals` takes. Evidence on a
            decision is the choice that was made.
        memory: with "full", a decision knows its parents, the earlier decisions and all that those
            knew. With "limited" it knows its parents alone; see `.exact` of the result.
        impossible: "nan" gives NaN, and no error, for a case that is impossible or has no policy.

    Example:
        >>> model = js.InfluenceDiagram([
        ...     js.Node("Rain", ["yes", "no"], table=[0.3, 0.7]),
        ...     js.Decision("Umbrella", ["take", "leave"]),
        ...     js.Utility("Comfort", ["Umbrella", "Rain"], [[70, 80], [0, 100]]),
        ... ])
        >>> best = js.decide(model)
        >>> best.action, best.options["Umbrella"].values.round(6).tolist()
        ('take', [77.0, 70.0])
        >>> js.decide(model, [{"Rain": "yes"}, {"Rain": "no"}]).action.tolist()
        ['take', 'leave']
    """
    query = _DiagramQuery(model, evidence, memory, impossible, options)
    return query.solve(query.model)


@_advises
def value_of_information(
    model: InfluenceDiagram,
    node: Any,
    before: str,
    evidence: Any = None,
    *,
    memory: str = "full",
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> Array:
    """What observing a node, or a list of nodes, before a decision adds to the expected utility.

    A number, or (rows,) for a table of cases. The other arguments are those of `decide`.

    Args:
        node: the name of what is observed, or a list of names.
        before: the name of the decision, which gets those nodes as further parents.

    Example:
        >>> model = js.InfluenceDiagram([
        ...     js.Node("Rain", ["yes", "no"], table=[0.3, 0.7]),
        ...     js.Decision("Umbrella", ["take", "leave"]),
        ...     js.Utility("Comfort", ["Umbrella", "Rain"], [[70, 80], [0, 100]]),
        ... ])
        >>> round(float(js.value_of_information(model, "Rain", before="Umbrella")), 6)
        14.0
    """
    query = _DiagramQuery(model, evidence, memory, impossible, options)
    model, lowered = query.model, query.lower(query.model)
    if not isinstance(decision := model[before], Decision):
        names = listing(each.name for each in model.decisions)
        raise ModelError(f"{before!r} is not a decision. Set before= to one of {names}.")
    observed = [model[name] for name in one_or_many(node)]
    for each in observed:
        if isinstance(each, Utility):
            raise ModelError(
                f"The utility {each.name!r} has no states to observe. Name its parents."
            )
        above = reach(model.variables.select(each.name), lowered.with_information())
        if model.variables.number(decision.name) in above:
            raise ModelError(
                f"{each.name!r} depends on the decision {decision.name!r}, and so cannot be "
                "observed before it. Name one of its causes, or a later decision."
            )
    parents = dict.fromkeys([*decision.parents, *[each.name for each in observed]])
    plain = query.solve(model)
    informed = query.solve(model.with_node(decision.replace(parents=list(parents))))
    if not (plain.exact and informed.exact):
        raise TooLarge(
            "With limited memory this diagram is too large to solve exactly, so the value of "
            'information is not known. Use memory="full", or compare two calls of decide.'
        )
    gain = informed.expected_utility - plain.expected_utility
    return namespace(gain).where(gain < 0, 0.0, gain)[()]  # Only rounding makes it negative.


@dataclass(frozen=True, eq=False, repr=False)
class DecisionEffects:
    """What modelling a diagram's constraints as plain observed nodes would do to its decisions.

    Attributes:
        shielded: the `Strategy` that `decide` gives.
        conditioned: the `Strategy` with plain nodes, and the expected utility that it seems to
            have.
        followed: what that strategy is really worth: -inf if it takes a forbidden option. A number,
            or (rows,) for a table.
        loss: the shielded expected utility less `followed`, in the same shape.
    """

    shielded: Strategy
    conditioned: Strategy
    followed: Array
    loss: Array

    def _sheets(self) -> list[Sheet]:
        sheets = []
        for word, strategy in ("Shielded", self.shielded), ("Conditioned", self.conditioned):
            head, *policies = strategy.sheets()
            sheets += [head._replace(title=f"{word}. {head.title}"), *policies, Sheet("")]
        if self.shielded.batched:
            return [*sheets, Sheet(f"Rows that lose: {np.sum(self.loss > 0):,}")]
        last = f"is worth {utility_text(self.followed)}, and so loses {utility_text(self.loss)}"
        last = "takes a forbidden option" if self.followed == -np.inf else last
        return [*sheets, Sheet(f"Following the conditioned strategy {last}.")]

    def __repr__(self) -> str:
        return "\n".join([sheet.text() for sheet in self._sheets()])

    def _repr_html_(self) -> str:
        return "".join([sheet.html() for sheet in self._sheets()])


def decision_effects(
    model: InfluenceDiagram,
    evidence: Any,
    memory: str = "full",
    impossible: str = "error",
    **options: Any,
) -> DecisionEffects:
    """`side_effects` for a diagram: both strategies, and the conditioned one's shielded value."""
    query = _DiagramQuery(model, evidence, memory, impossible, QueryOptions(**options))
    if query.traced:
        raise OptionError("side_effects cannot run under jax.jit, vmap or grad. Call it outside.")
    shielded, conditioned = query.solve(query.model), query.solve(query.model, conditioned=True)
    lowered, batch, values = query.lower(query.model), conditioned._batch, []
    for part in batch.parts:
        rows, seen = part.expectations.rows, part.expectations.seen
        sliced = seen.sliced.difference(part.expectations.lowered.conditions).union(lowered.fixed)
        expectations = Expectations(
            lowered, rows, seen._replace(sliced=sliced), part.expectations.options
        )
        utility, risk, _, _ = evaluate_policies(expectations, lowered.utilities, part.policies)
        values.append(np.where(risk > 0, -np.inf, utility))
    best = shielded.expected_utility
    followed = np.where(np.isnan(best), np.nan, batch.joined(values).reshape(np.shape(best)))
    followed = np.where(np.isclose(followed, best, rtol=1e-13, atol=0), best, followed)[()]
    return DecisionEffects(shielded, conditioned, followed, best - followed)
