"""What an exported shield depends on, so that an edit which makes it stale can be detected.

That is the tables of the members and helpers, and that the zeros of f stay impossible.
"""

from collections.abc import Sequence

import numpy as np

from jaxshield.model.binding import Cover, cover_of
from jaxshield.model.network import Network
from jaxshield.model.support import Allowed
from jaxshield.shielding.exact.shields import Shields
from jaxshield.shielding.groups.gadget import ShieldForm
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.groups.zeros import Obstacle, obstacles
from jaxshield.tracing import concrete


def cover(
    shields: Shields, forms: Sequence[ShieldForm], exported: Network, added: Sequence[Sequence[str]]
) -> Cover:
    """What the shields of all groups cover, with any that the source network had already.

    Args:
        exported: the source's nodes in their order, and then the helpers.
        added: the names of each group's helpers.
    """
    base = shields.base
    earlier = cover_of(base.net)
    groups, helpers, relied_on = dict(earlier.groups), set(earlier.helpers), list(earlier.obstacles)
    first = max(groups.values(), default=-1) + 1
    for number, (group, problem) in enumerate(zip(base.groups, base.problems, strict=True)):
        new = [exported.variables.numbers[name] for name in added[number]]
        groups |= dict.fromkeys([*group.members, *new], first + number)
        helpers.update(new)
        # Findings exclude whatever state needs it. New tables exclude only those that could occur.
        if base.net.unsatisfiable == "exclude" and forms[number].tables is None:
            continue
        found = obstacles(problem)
        excluded = [_factors(problem, way) for way in shields.excluding.get(number, ())]
        for factors in [_factors(problem, way) for way in found]:
            if not any(_same(factors, other) for other in excluded):
                relied_on.append((first + number, factors))
    return Cover(groups, helpers, relied_on)


def _factors(problem: Problem, obstacle: Obstacle) -> list[Allowed]:
    """An obstacle as boolean factors: shield nodes by their numbers, helpers by negative ones."""
    return [
        (
            [problem.numbers[v] if v < problem.inputs else -1 - v for v in scope],
            np.asarray(concrete(t) > 0),
        )
        for scope, t, _ in obstacle.met().factors()
    ]


def _same(first: list[Allowed], second: list[Allowed]) -> bool:
    return len(first) == len(second) and all(
        a[0] == b[0] and np.array_equal(a[1], b[1]) for a, b in zip(first, second, strict=True)
    )
