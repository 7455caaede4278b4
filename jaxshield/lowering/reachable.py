"""The shielded graphs of a dynamic network's steps, with the check that the shields exist.

A shield divides by f, the probability that its constraints hold given their causes, so f must not
be 0 at any state of the causes that can occur. For a later step those causes include the step
before. The states that can occur there are found by iterating from step 0 to a fixed point.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.solve import solve
from jaxshield.engine.types import NO_EVIDENCE, RowFactors, Scope, Task
from jaxshield.errors import ShieldError, TooLarge, excluding
from jaxshield.lowering.graphs import lower
from jaxshield.model.constraints import Constraint
from jaxshield.model.dynamic import DynamicNetwork, previous
from jaxshield.model.network import Network
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.shielding.groups.problem import MOST_STATES, UNCOMPILED
from jaxshield.shielding.groups.room import room
from jaxshield.tracing import Array, Part, constant


def checked_transition(net: DynamicNetwork, first: FactorGraph, options: Options) -> FactorGraph:
    """The graph of a later step, with 1/f taken as 0 where f is 0. `first` is that of step 0.

    Raises `ShieldError` if f can be 0 at any step. Under tracing, the graph's scale is NaN instead.
    """
    step = net.transition
    excluding = _excluding(step) if net.constraints else step
    graph, normalised, *_ = lower(excluding, NO_EVIDENCE, range(len(step)), options)
    if normalised or _needs_no_check(step):
        return graph
    base, rules = Base.of(excluding), list(step.constraints)
    groups = range(len(base.groups)) if net.traced else Shields.of(excluding).excluding
    # One more constraint confines the step before to the states that can occur.
    for nodes in filter(
        None, dict.fromkeys([_carried_ancestors(net, base, group) for group in groups])
    ):
        names = [previous(net.names[node]) for node in nodes]
        confined = Constraint(names, 1.0 * _reachable(net, first, graph, nodes))
        rules.append(confined.bind(step.variables.states))
    with _dynamic_advice(""), room(options.memory_limit, options.work_limit):
        shields = Shields.of(_changed(step, constraints=tuple(rules)))
    if net.traced:
        graph.log_scale = graph.log_scale + shields.factors(NO_EVIDENCE, ())[0].log_scale
    return graph


def checked_initial(net: DynamicNetwork, options: Options) -> FactorGraph:
    """The graph of step 0. Raises `ShieldError` if its constraints cannot always hold."""
    step = _excluding(net.initial) if _needs_no_check(net.initial) else net.initial
    with _dynamic_advice("At step 0: "):
        return lower(step, NO_EVIDENCE, range(len(net)), options).graph


@contextmanager
def _dynamic_advice(opening: str) -> Iterator[None]:
    """Rewords a `ShieldError`: adds `opening`, and drops the advice to exclude states.

    A dynamic network cannot exclude states, since a step would then depend on how many follow it.
    """
    try:
        yield
    except ShieldError as error:
        advice = f", or {re.escape(excluding())}.*"
        raise ShieldError(opening + re.sub(advice, ".", str(error))) from None


def _needs_no_check(step: Network) -> bool:
    """Whether a step is traced, and its constrained nodes' tables are known to hold no 0.

    f is then 0 nowhere, or everywhere, which makes every sequence impossible. So no check need be
    compiled.
    """
    tables = [step.packed_tables[node] for group in groups_of(step) for node in group.members]
    return step.traced and bool(tables) and all(map(_positive, tables))


def _excluding(step: Network) -> Network:
    """The step with `unsatisfiable="exclude"`, which lowers without an error where f is 0."""
    return _changed(step, structure=replace(step.structure, unsatisfiable="exclude"))


def _positive(table: object) -> bool:
    """Whether a table is known to hold no 0."""
    if isinstance(table, Part) and table.packed.nonzero is not None:
        table = table.packed.nonzero[table.start : table.start + table.size]
    return isinstance(table, np.ndarray) and bool(table.all())


def _changed(step: Network, **changes: object) -> Network:
    """An unchecked copy with some attributes changed. Packed tables stay packed."""
    kept = ("structure", "tables", "packed_tables", "constraints", "traced", "_checked")
    return Network._trusted(**{k: x for k, x in vars(step).items() if k in kept} | changes)


def _carried_ancestors(net: DynamicNetwork, base: Base, group: int) -> Scope:
    """The carried nodes that a group's shield nodes depend on, over any number of steps.

    A carried node is one that the next step looks back at.
    """
    nodes: set[int] = set()
    while True:
        above = base.above([*base.groups[group].shield, *nodes])
        found = {node for place, node in enumerate(net.carried) if len(net) + place in above}
        if found == nodes:
            return tuple(sorted(nodes))
        nodes = found


def _reachable(net: DynamicNetwork, first: FactorGraph, later: FactorGraph, nodes: Scope) -> Array:
    """The joint states of some carried nodes that occur at any step, as a table of booleans.

    It starts from those of step 0, and adds their successors until no state is new.
    """
    if math.prod([net.variables.sizes[node] for node in nodes]) > MOST_STATES:
        raise TooLarge(
            f"Whether the constraints can always hold depends on {len(nodes)} nodes of the step "
            "before, which have too many joint states to check. Replace the zeros in the tables of "
            "the constrained nodes by small probabilities."
        )
    earlier = tuple([len(net) + net.carried.index(node) for node in nodes])

    def support(graph: FactorGraph, *soft: RowFactors) -> Array:
        log_mass, values = solve(
            graph, NO_EVIDENCE._replace(soft=soft), Task("marginals", (nodes,)), UNCOMPILED
        )
        return ((constant(values) > 0) & (log_mass > -np.inf)).reshape(
            [graph.sizes[v] for v in nodes]
        )

    def grow(state: tuple[Array, Array]) -> tuple[Array, Array]:
        found = state[1] | support(later, RowFactors.of(earlier, 1.0 * state[1][None]))
        return (found != state[1]).any(), found

    state = np.array(True), support(first)
    if net.traced:
        return jax.lax.while_loop(lambda x: x[0], grow, state)[1]
    while state[0]:
        state = grow(state)
    return state[1]
