"""Keeping the plans of many cases, for a fit that meets each again in every iteration."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.runtime.solver import solver_for, use_solver
from jaxshield.engine.types import Task

T = TypeVar("T")


class Reused:
    """A cache of up to `room` bytes, in which the first values to come stay.

    A fit meets its rows in a cycle, so dropping the least recently used would drop each just before
    its turn.
    """

    def __init__(self, room: float) -> None:
        self._room, self._values = room, dict[Hashable, tuple[Any, int]]()

    def fetch(self, key: Hashable, make: Callable[[], T], size: Callable[[T], int]) -> T:
        """The value of `key`, from `make` if there is none.

        Its `size` in bytes is taken anew each time, since a solver grows as it gains plans.
        """
        value, counted = self._values.pop(key, None) or (make(), 0)
        self._room += counted
        if (needed := size(value)) <= self._room:
            self._values[key] = value, needed
            self._room -= needed
        return value

    def lend_solver(self, graph: FactorGraph, task: Task, optimize: Any) -> None:
        """Give a new graph the solver kept for its structure, which saves planning it again."""
        if self._values or self._room:
            solver = self.fetch(
                (graph.structure, task, optimize),
                lambda: solver_for(graph, task, optimize),
                # A solver without plans is about to make one, which doubles its size.
                lambda solver: solver.nbytes * (1 if len(solver.planner.plans) else 2),
            )
            use_solver(graph, solver)
