"""Anti-factors that are too large to hold, one chunk at a time.

A chunk is 1/f with the first few hidden shield nodes, the *cut*, held at one of their joint states.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.machine import default_limit
from jaxshield.engine.types import Factor, Rows, Scope
from jaxshield.errors import Intractable
from jaxshield.shielding.exact.anti_factor import anti_factor_given
from jaxshield.shielding.groups.gadget import Gadget
from jaxshield.shielding.groups.problem import MOST_STATES, Problem
from jaxshield.shielding.groups.refusal import no_exact_shield
from jaxshield.shielding.groups.room import ALWAYS_ALLOWED
from jaxshield.tracing import concrete

MOST_IN_CHUNKS = 2**28
"""The most joint states of hidden shield nodes that are gone through in chunks."""

_LARGEST = 2**20
"""The most entries of a chunk. Larger ones gain no speed."""
_BYTES_AN_ENTRY = 256
"""The memory for each entry of a chunk, in the passes that make and use it."""


class Chunked(NamedTuple):
    """How one group's anti-factor is cut into chunks. Variables are numbered as in the problem."""

    problem: Problem
    seen: Scope
    """The shield nodes that are observed."""
    cut: Scope
    """The hidden shield nodes whose joint states are gone through."""

    @staticmethod
    def of(problem: Problem, seen: Rows, asked: Collection[int], options: Options) -> "Chunked":
        """Cut as few nodes as make a chunk fit in memory.

        Those that are `asked` for go first, since a best state can only be cut at its own nodes.
        """
        room = min(_LARGEST, _memory(options) / _BYTES_AN_ENTRY)
        hidden = sorted(problem.unseen(seen), key=lambda v: problem.numbers[v] not in asked)
        while hidden[1:] and problem.volume_of(hidden) > room:
            del hidden[0]
        cut = tuple([variable for variable in problem.unseen(seen) if variable not in hidden])
        return Chunked(problem, seen.columns, cut)

    def stand_in(self) -> Gadget:
        """Ones in the shape of a chunk, which hold its place in the graph for planning."""
        problem, gadget = self.problem, Gadget(self.problem.sizes)
        free = sorted(set(range(problem.inputs)).difference(self.seen, self.cut))
        gadget.observe("shield", free, np.ones([problem.sizes[variable] for variable in free]))
        return gadget


class Chunks(NamedTuple):
    """The chunked anti-factors of a query, whose graph ends with their stand-ins."""

    groups: Sequence[Chunked]
    on_zero: Callable[[Problem], None]
    """Called for a group whose f is 0 somewhere in a chunk."""

    @property
    def cut(self) -> Scope:
        """The nodes to go through, by their numbers in the network."""
        return tuple(dict.fromkeys([x.problem.numbers[v] for x in self.groups for v in x.cut]))

    @property
    def given(self) -> Scope:
        """The nodes whose states choose a chunk: the cut, and the observed shield nodes."""
        seen = [x.problem.numbers[variable] for x in self.groups for variable in x.seen]
        return tuple(dict.fromkeys([*self.cut, *seen]))

    def count(self, graph: FactorGraph) -> int:
        """The number of chunks."""
        return math.prod([graph.sizes[node] for node in self.cut])

    def graph(self, like: FactorGraph, states: Mapping[int, int], options: Options) -> FactorGraph:
        """The graph `like`, with its stand-ins replaced by the chunks for `states` of `given`."""
        options = replace(options, memory_limit=_memory(options))
        factors: list[Factor] = [*like.factors[: -len(self.groups)]]
        log_scale = like.log_scale
        for problem, seen, cut in self.groups:
            codes = np.array([[states[problem.numbers[v]] for v in seen + cut]], np.int32)
            gadget = anti_factor_given(problem, Rows(seen + cut, codes), options)
            if not all(concrete(helper.table).all() for helper in gadget.observed):
                self.on_zero(problem)
            factors += gadget.factors(problem.numbers)
            log_scale = log_scale + gadget.log_scale
        return FactorGraph(
            like.sizes, factors, like.fixed, observable=like.observable, log_scale=log_scale
        )


def too_many_states(problem: Problem, hidden: Sequence[int]) -> Intractable:
    """The refusal of a group whose `hidden` shield nodes have too many states for one table."""
    fits = problem.volume_of(hidden) <= MOST_IN_CHUNKS
    cause = (
        f"No exact shield fits {problem}{' in one table' * fits}: it has no closed form, and its "
        f"{len(hidden)} hidden causes have more than "
        f"{MOST_STATES if fits else MOST_IN_CHUNKS:,} joint states."
    )
    plain = " Most direct queries on this network need no such table, and are exact."
    return no_exact_shield(cause + plain * fits)


def _memory(options: Options) -> float:
    return max(options.memory_limit or default_limit(), ALWAYS_ALLOWED)
