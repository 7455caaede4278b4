"""The zeros of f: states of the shield nodes under which a group's constraints cannot hold.

If such a state can occur, no shield exists (thesis, theorem 1). This module describes the zeros
from the group alone, and `occurrence` asks whether the rest of the network can reach them.
"""

from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.solve import solve
from jaxshield.engine.types import MASS, NO_EVIDENCE, Factor, Rows, Scope
from jaxshield.errors import TooLarge
from jaxshield.packing import unpack
from jaxshield.shielding.groups.blocks import by_block, split_count
from jaxshield.shielding.groups.counter import add_table_counter
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.problem import MOST_STATES, UNCOMPILED, Problem
from jaxshield.shielding.groups.rules import Tally
from jaxshield.tracing import Array, constant, is_traced, namespace

SMALL = 2**12
"""Joint states of the shield nodes, up to which f is simply enumerated."""
MOST_TRACED = 2**16
"""The most joint states that are searched for zeros under tracing, where each takes a pass."""


class Obstacle(NamedTuple):
    """A set of states of the shield nodes at which f is 0, written as an indicator function."""

    gadget: Gadget
    """Any hidden nodes that the indicator needs, such as a count of the nodes that are forced
    on."""
    scope: Scope
    """The shield nodes or hidden nodes that it reads."""
    where: Array
    """A table over `scope`: 1 in the set and 0 outside. NaN if tracing could not tell."""

    def within(self, group: Problem, piece: Problem) -> "Obstacle":
        """The obstacle of a piece, numbered as in its group."""
        if piece is group:
            return self
        gadget = Gadget(group.sizes)
        place = gadget.include(self.gadget, group.places(piece))
        return Obstacle(gadget, tuple([place[variable] for variable in self.scope]), self.where)

    def met(self) -> Gadget:
        """A gadget that is 1 in the set and 0 outside."""
        return self.gadget.observing("unsatisfiable", self.scope, self.where)

    def avoided(self) -> Gadget:
        """A gadget that is 0 in the set and 1 outside."""
        return self.gadget.observing("satisfiable", self.scope, 1 - self.where)


class Undecided(TooLarge):
    """The shield nodes that can make f zero have too many joint states to go through."""


def obstacles(problem: Problem, most: int = MOST_STATES) -> list[Obstacle]:
    """Obstacles that together hold all the zeros of f. Empty if it is known to have none.

    Args:
        most: joint states of the shield nodes, past which `Undecided` is raised.
    """
    if problem.volume <= SMALL and not problem.traced and problem.log_f.min() > -np.inf:
        return []
    found = None
    if problem.tally is not None and problem.volume > SMALL:
        found = _of_count(problem, problem.tally.shortest())
    found = [_by_enumeration(problem, most)] if found is None else found
    return [each for each in found if is_traced(each.where) or each.where.any()]


def _of_count(problem: Problem, tally: Tally) -> list[Obstacle] | None:
    """The zeros of a count, without enumeration: too many nodes must be on, or too few can be.

    None if the count does not split into suitable blocks.
    """
    if tally.low > tally.high:
        return [Obstacle(Gadget(problem.sizes), (), np.array(1.0))]
    if tally.high > 1 and tally.cap > 1 and not problem.independent:
        return None
    if (batches := split_count(problem, tally)) is None:
        return None
    possible = [chances > 0 for _, chances in batches]
    found = []
    if tally.high < len(tally.scope):
        fewest = [~p[..., 0] for p in possible]
        if not problem.independent:
            fewest = [(~p[..., 0]) * (1 + (tally.high > 0) * ~p[..., 1]) for p in possible]
        gadget = Gadget(problem.sizes)
        scope, total = add_table_counter(gadget, by_block(batches, fewest), tally.high + 1)
        found.append(Obstacle(gadget, scope, 1.0 * (total > tally.high)))
    able = [p[..., 1] | (p[..., 2] & (tally.cap == 1)) for p in possible]
    always = sum(x.reshape(len(x), -1).all(axis=1).sum() for x in able if not is_traced(x))
    if always < tally.low:
        gadget = Gadget(problem.sizes)
        scope, total = add_table_counter(gadget, by_block(batches, able), tally.low)
        found.append(Obstacle(gadget, scope, 1.0 * (total < tally.low)))
    return found


def _by_enumeration(problem: Problem, most: int) -> Obstacle:
    """The zeros of any group, from f at each joint state of its `moving_nodes`.

    The other shield nodes cannot change whether f is 0, so they are held at their first states.
    """
    gadget = Gadget(problem.sizes)
    moving = moving_nodes(problem)
    volume = problem.volume_of(moving)
    others = tuple(sorted(set(range(problem.inputs)).difference(moving)))
    if problem.volume <= SMALL:
        log_f = problem.log_f[
            tuple([0 if v in others else np.s_[:] for v in range(problem.inputs)])
        ]
        return Obstacle(gadget, tuple(moving), 1.0 * (log_f == -np.inf))
    if volume > SMALL:
        problem.enforcement.check_work(problem)
        always = _always_satisfiable(problem)
        if is_traced(always) and volume > MOST_TRACED:
            return Obstacle(gadget, (), namespace(always).where(always, 0.0, np.nan))
        if not is_traced(always) and always:
            return Obstacle(gadget, (), np.array(0.0))
    undecided = Undecided(
        f"Whether {problem} can always hold depends on {len(moving)} parents, which have too many "
        "joint states to check. In a query, observe them in every row, on a network without "
        'unsatisfiable="exclude". Or replace the zeros in the tables of the constrained nodes by '
        'small probabilities, split the constraint, or estimate marginals with method="sampling".'
    )
    if volume > most:
        raise undecided
    try:
        log_f = problem.log_f_given(Rows(others, np.zeros((1, len(others)), np.int32)))[0]
    except TooLarge as error:
        raise undecided if volume > SMALL else error from None
    return Obstacle(gadget, tuple(moving), 1.0 * (log_f == -np.inf))


def is_checked_by_row(problem: Problem) -> bool:
    """Whether a group has too many states that may be zeros to check them all before a query."""
    volume = problem.volume_of(moving_nodes(problem))
    return volume > (SMALL if problem.enforcement.tallies else MOST_STATES)


def moving_nodes(problem: Problem) -> list[int]:
    """The shield nodes on whose states the zeros of some member's table depend."""
    return sorted({v for factor in problem.tables for v in _moving(factor, problem.inputs)})


def _moving(factor: Factor, inputs: int) -> list[int]:
    """The shield nodes in a table's scope along whose axes its pattern of zeros changes."""
    axes = [(axis, variable) for axis, variable in enumerate(factor.scope) if variable < inputs]
    if is_traced(factor.table):
        return [variable for _, variable in axes]
    zero = factor.table == 0
    return [v for axis, v in axes if (zero.any(axis) != zero.all(axis)).any()] if zero.any() else []


def _always_satisfiable(problem: Problem) -> Array:
    """Whether one state of the members meets the rules and is possible whatever their parents.

    That is enough for f to have no zeros, and takes one pass.
    """
    factors = problem.constraint.factors()
    for scope, table, _ in problem.tables:
        axes = tuple([axis for axis, variable in enumerate(scope) if variable < problem.inputs])
        members = tuple([variable for variable in scope if variable >= problem.inputs])
        factors.append(Factor(members, constant(unpack(table)).min(axis=axes)))
    graph = FactorGraph(problem.constraint.sizes, factors)
    return solve(graph, NO_EVIDENCE, MASS, UNCOMPILED).log_mass[0] > -np.inf
