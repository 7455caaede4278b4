"""An influence diagram as numbered factors on a directed graph, with its constraints shielded.

Finding what a decision depends on needs a directed graph, and a shielded group is none: its factors
tie all its members together. So each group gets a *hub*. That is a node of one state whose parents
are the shield nodes, which is the only parent of each member, and which holds all the group's
factors.

What a constraint forbids becomes a *risk*: a table of 1 for the forbidden states and 0 for the
rest. It is averaged like a utility, and an option whose expected risk is above 0 is forbidden.
"""

from collections.abc import Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from jaxshield.engine.types import Factor, Scope
from jaxshield.errors import ModelError, ShieldError, TooLarge, listing
from jaxshield.lowering.restrictions import Rewriting
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.structure import reach
from jaxshield.packing import unpack
from jaxshield.shielding.exact.choice import cheapest_form
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.occurrence import refuse, ruled_out_nearby
from jaxshield.shielding.groups.pieces import split
from jaxshield.shielding.groups.problem import MOST_STATES, Problem
from jaxshield.shielding.groups.zeros import MOST_TRACED, SMALL, Undecided, obstacles
from jaxshield.tracing import Array, is_traced, namespace


class UtilityFactor(NamedTuple):
    """A table of utilities, (*sizes of `scope`, rows). Its axis of rows may have length 1."""

    scope: Scope
    table: Array
    risk: bool = False
    """Whether it is a risk, and not a utility."""


class LoweredDiagram:
    """A checked diagram, by number. Its own nodes keep their numbers, and added ones follow them.

    Args:
        conditioned: take the constraints on chance nodes as plain findings, without shields.

    Attributes:
        net: the diagram as a network without findings, in which decisions are uniform roots.
        rules: the diagram's constraints, as they were given.
        traced: whether any of its tables or weights is a tracer.
        names: of the first nodes. Hubs and the helpers of shields have none.
        sizes: the number of states of each node.
        parents: of each node. A decision has none here.
        factors: of each node.
        owner: for each node, the node whose factors give it its distribution: itself or a hub.
        information: `{decision: its parents in the diagram}`, earlier decisions first.
        utilities: the diagram's utilities, and then the risks.
        counters: `{node: table}` for the running counts of wide constraints on decisions. Each is a
            function of its parents, and so is known wherever they are.
        fixed: `{node: state}` that holds in every row.
        conditions: if `conditioned`, the fixed nodes that stand for the constraints.
    """

    def __init__(self, model: InfluenceDiagram, conditioned: bool = False) -> None:
        skeleton, select = model.skeleton, model.variables.select
        self.rules, self.traced = skeleton.constraints, skeleton.traced
        information = {select(d.name)[0]: select(d.parents) for d in model.decisions}
        rewritten = Rewriting(skeleton, information)
        helpers, nodes = [*rewritten.copies, *rewritten.counters], list(skeleton.nodes)
        for number in information:
            size = len(nodes[number].states)
            nodes[number] = nodes[number].replace(parents=(), table=np.full(size, 1 / size))
        self.net = skeleton.replace(
            nodes=nodes + helpers,
            constraints=rewritten.rules,
            findings={},
            helpers=skeleton.helpers.union([helper.name for helper in helpers]),
        )
        base, select = Base(self.net), self.net.variables.select
        self.names, self.sizes = base.plain.names, list(base.plain.variables.sizes)
        self.parents: list[Scope] = list(base.plain.structure.parents)
        self.factors = [[] if n in information else [f] for n, f in enumerate(base.factors)]
        self.owner = list(range(len(self.sizes)))
        self.counters = {select(node.name)[0]: node.table for node in rewritten.counters}
        self.fixed = {
            (n := select(name)[0]): model.variables.code(n, label)
            for name, label in model.findings.items()
        }
        self.information = information
        self.conditions: list[int] = []
        self.utilities = [
            UtilityFactor(select(u.parents), u.table[..., None]) for u in model.utilities
        ]
        self.utilities += [
            UtilityFactor(select(n), 1.0 * x[..., None], True) for n, x in rewritten.breaches
        ]
        chosen = base.below(information)
        for problem in base.problems:
            excludes = model.unsatisfiable == "exclude" and chosen.isdisjoint(problem.numbers)
            self._add_group(base, problem, conditioned, excludes)
        self.information = self._in_order()

    def _add(self, size: int, parents: Scope = (), factors: Sequence[Factor] = ()) -> int:
        """Add a node without a name, and return its number."""
        self.owner.append(node := len(self.sizes))
        self.sizes.append(size)
        self.parents.append(parents)
        self.factors.append(list(factors))
        return node

    def _add_group(self, base: Base, problem: Problem, conditioned: bool, excludes: bool) -> None:
        """Put a constrained group under a hub.

        Where f, the probability that the constraints hold, is 0 for some states of the shield
        nodes, a further node is 1 in just those. With `excludes` it is fixed at 0, which rules them
        out. Otherwise it carries a risk, so that the decisions must avoid them.
        """
        problem.enforcement.check_work(problem)
        numbers, gadgets = problem.numbers, [problem.constraint]
        shield, members = numbers[: problem.inputs], numbers[problem.inputs :]
        if not conditioned and (wide := _wide_shield(base, problem)):
            gadget, zero_or_nan = wide
            gadgets.append(gadget)
            self.utilities.append(UtilityFactor((), zero_or_nan + np.zeros(1)))
        elif not conditioned:
            gadgets, impossible = _shielded(problem)
            if impossible is not None:
                table = namespace(impossible).stack([~impossible, impossible], axis=-1) * 1.0
                violation = self._add(2, shield, [Factor((*shield, len(self.sizes)), table, True)])
                shield, numbers = (*shield, violation), (*numbers, violation)
                if excludes:
                    self.fixed[violation] = 0
                else:
                    self.utilities.append(
                        UtilityFactor((violation,), np.array([[0.0], [1.0]]), True)
                    )
        hub = self._add(1, shield)
        for member in members:
            self.factors[hub] += self.factors[member]
            self.parents[member], self.factors[member], self.owner[member] = (hub,), [], hub
        for gadget in gadgets:
            self.factors[hub] += gadget.factors(numbers, len(self.sizes))
            for size in gadget.sizes[gadget.given :]:
                self.owner[self._add(size)] = hub
        if conditioned:
            self.conditions.append(finding := self._add(1, (hub,)))
            self.fixed[finding] = 0
            # A utility of 0 on the hub shows under which options the finding is impossible.
            self.factors[hub].append(Factor((hub,), np.ones(1)))
            self.utilities.append(UtilityFactor((hub,), np.zeros((1, 1))))

    def with_information(self) -> list[Scope]:
        """The parents of each node, those of the decisions included."""
        return [self.information.get(node, parents) for node, parents in enumerate(self.parents)]

    def _in_order(self) -> dict[int, Scope]:
        """`information`, sorted by the longest run of decisions before each, and then as given."""
        arcs, information = dict(enumerate(self.with_information())), self.information
        depth: dict[int, int] = {}
        try:
            for node in TopologicalSorter(arcs).static_order():
                depth[node] = max(map(depth.__getitem__, arcs[node]), default=0) + (
                    node in information
                )
        except CycleError as error:
            cycle = listing(dict.fromkeys(self.named(error.args[1])))
            raise ModelError(
                f"Through a constraint, a decision would change what is known before it: {cycle} "
                "form a cycle. Take the earlier node out of the constraint, or name the decision "
                "in it too, which makes all that comes before the decision given."
            ) from None
        return dict(sorted(information.items(), key=lambda item: depth[item[0]]))

    def named(self, nodes: Sequence[int]) -> list[str]:
        """The names of those of the nodes that have one."""
        return [self.names[node] for node in nodes if node < len(self.names)]

    def above(self, nodes: Sequence[int]) -> set[int]:
        """The nodes and their causes. What a decision merely knows is not among those."""
        return reach(nodes, self.parents)


def lower_diagram(model: InfluenceDiagram, conditioned: bool = False) -> LoweredDiagram:
    """The lowered form, kept with the diagram unless it holds tracers."""
    lowered = model.memo.get(("lowered", conditioned)) or LoweredDiagram(model, conditioned)
    return lowered if model.traced else model.memo.setdefault(("lowered", conditioned), lowered)


def _wide_shield(base: Base, problem: Problem) -> tuple[Gadget, Array | float] | None:
    """A closed-form shield, for a group with too many shield nodes to list their joint states.

    f must be above 0 in all of those that can occur. The shield comes with a number to add to the
    utility: 0, or NaN if traced tables turn out to allow a state with f = 0. Returns None if the
    states are to be listed after all.
    """
    if problem.volume <= (MOST_TRACED if base.net.traced else SMALL):
        return None
    with suppress(Undecided, ShieldError):
        found = [
            x.within(problem, piece) for piece in split(problem).pieces for x in obstacles(piece)
        ]
        faults = [refuse(base, problem, x) for x in found if not ruled_out_nearby(base, problem, x)]
        if form := cheapest_form(base, problem, stable=True):
            return form.gadget, sum(faults, 0.0)
    if problem.volume > MOST_STATES:
        raise TooLarge(
            f"The {problem.inputs} causes and decisions of {problem} have more than "
            f"{MOST_STATES:,} joint states. With so many, it must be a count with a closed-form "
            "shield that can hold in each of them. Split it, or give it fewer."
        )
    return None


def _shielded(problem: Problem) -> tuple[list[Gadget], Array | None]:
    """A group's constraints and shield 1/f, and the states of its shield nodes with f = 0, if any.

    If there are such states, the gadget has one more given variable, which is 1 in them. The
    constraints are switched off there, so that those states keep their probability, and their risk
    can be found.
    """
    rules, log_f = problem.constraint, problem.log_f
    xp, impossible = namespace(log_f), log_f == -np.inf
    lifted = is_traced(impossible) or bool(impossible.any())
    gadget = Gadget([*problem.sizes, *[2] * lifted])
    weights = xp.where(impossible, 0.0, rules.log_scale - log_f)
    gadget.weigh("shield", range(problem.inputs), weights)
    if not lifted:
        return [rules, gadget], None
    first = len(gadget.observed)
    gadget.include(rules, range(len(problem.sizes)))
    for position, helper in enumerate(gadget.observed[first:], first):
        table = unpack(helper.table)
        either = namespace(table).stack([table, np.ones(table.shape)], axis=-1)
        parents = *helper.parents, len(problem.sizes)
        gadget.observed[position] = helper._replace(parents=parents, table=either)
    return [gadget], impossible
