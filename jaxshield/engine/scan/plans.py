"""The plan of one slice: a tree of contractions from the incoming message to the outgoing one."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from jaxshield.engine.graph import GraphStructure
from jaxshield.engine.kernels.arithmetic import ROW
from jaxshield.engine.plan.leaves import Source
from jaxshield.engine.plan.plan import Pattern
from jaxshield.engine.plan.planner import Planner
from jaxshield.engine.plan.tree import NOTHING, Tree
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.scan.lookups import lookups_of
from jaxshield.engine.scan.types import ABSENT, GRADIENTS, ScanKind, Slice, SliceRoles
from jaxshield.engine.types import MASS, Task

_ROWS = 1000
"""The number of rows that the planner is told to expect, which sets how hard it searches.

It is fixed, so that a slice has one plan for sequences of any number and length.
"""
CACHED_ENTRIES = 2**15
"""How many numbers a step may hold, over all rows of a block, and stay in a CPU's cache."""
_MOST_LANES = 512
"""The most rows in a compiled block on a CPU."""
_SHARED_LANES = 256
"""The same where there are too few rows to give each core a wider block."""
_SMALL = 1024
"""Multiply-adds, over a block's rows, up to which an operation is quicker to run than to start."""
_PLANS: Cache["SlicePlan"] = Cache(128)


class SlicePlan:
    """All about running a slice that depends on shapes alone.

    The planner gets the messages from the past and from the future as soft factors, and orders the
    slice as it would any graph. Its tree is then rooted at the message from the future. The tensor
    that is multiplied with that last is the forward message, so the steps below it are a forward
    pass, and their derivatives are the backward pass.

    Tensors are numbered as in `Tree`: first the leaves, and then the results of the steps.

    Attributes:
        lookups: the tables that the evidence indexes.
        factors: the numbers of the other factors, which `plan` is made for.
        leaves: tables, masks, soft factors (from `first_soft` on), lookups (from `first_lookup`
            on), and last the incoming message, whose number is `past`.
        steps: the contractions that lead to the outgoing message, whose number is `message`.
        scopes: the variables of each tensor.
        varying: the tensors that differ from row to row.
        readers: for each output of several states, the tensor that its marginal is read from.
        planned_outputs: the outputs other than maximised sensors, whose states the lookups give.
        output_order: each output's place among `planned_outputs` followed by those sensors.
        adjoints: the tensors whose derivatives the backward pass must compute.
        shape: that of a message, without the rows.
        cost: multiply-adds for one row in one forward step.
        widest: the multiply-adds of the largest contraction among those.
        entries: how many numbers one row holds in one forward step.
        operations: roughly how many array operations a forward step takes.
        drift_bits: the most bits by which a step's sums of products of mantissas can differ from 1.
        draws: how many random numbers a row takes to sample one step.
        passes: all the work of a step, as a multiple of its forward pass.
    """

    def __init__(
        self, structure: GraphStructure, roles: SliceRoles, kind: ScanKind, optimize: Any
    ) -> None:
        self.structure, self.roles, self.kind = structure, roles, kind
        asked = roles.maximised or roles.outputs
        self.lookups, self.factors = lookups_of(structure, roles, kind)
        sensors = {variable: lookup for lookup in self.lookups for variable in lookup.sensors}
        task = Task("derivatives") if kind in GRADIENTS else MASS
        if outputs := tuple([(variable,) for variable in asked if variable not in sensors]):
            task = Task("max" if kind == "max" else "marginals", outputs)
        rest = replace(
            structure,
            scopes=tuple([structure.scopes[factor] for factor in self.factors]),
            conditional=tuple([structure.conditional[factor] for factor in self.factors]),
            starts=tuple([structure.starts[factor] for factor in self.factors]),
        )
        soft = (
            *zip(roles.soft),
            *[lookup.scope for lookup in self.lookups],
            roles.past,
            roles.future,
        )
        masked = frozenset(roles.columns) - {ABSENT, *roles.sliced, *sensors}
        pattern = Pattern(frozenset(), masked, soft, (False,) * len(soft))
        self.plan = Planner(rest, replace(task, at_zeros=True), optimize).plan(pattern, _ROWS)

        self.leaves = list(self.plan.leaves)[:-1]
        self.past = len(self.leaves) - 1
        self.first_lookup = self.past - len(self.lookups)
        self.first_soft = self.first_lookup - len(roles.soft)
        # ROW is in every scope, and so keeps the tree in one piece.
        scopes = [(*leaf.scope, ROW) for leaf in self.plan.leaves]
        maximised = {*asked, ROW} if kind == "max" else set[int]()
        path = _path_towards(self.plan.tree, len(self.leaves))
        tree = Tree(scopes, [*structure.sizes, 1], path, maximised, numbered=True)
        last = next(n for n, step in enumerate(tree.steps) if step.right == len(self.leaves))
        self.steps, self.message = tree.steps[:last], tree.steps[last].left
        self.scopes = [scope - {ROW} for scope in tree.scopes]
        self.varying = tree.above(
            [t for t, leaf in enumerate(self.leaves) if leaf.source is not Source.TABLE]
        )

        # Each marginal is read from the smallest tensor that has its variable.
        made = [t for t in range(self.message + 1) if t != len(self.leaves)]
        smallest = {
            variable: tensor
            for tensor in sorted(made, key=tree.volumes.__getitem__, reverse=True)
            for variable in self.scopes[tensor]
        }
        smallest |= dict.fromkeys(roles.future, self.message)
        smallest |= {
            v: self.first_lookup + self.lookups.index(lookup) for v, lookup in sensors.items()
        }
        self.readers = {v: smallest[v] for v in roles.outputs if structure.sizes[v] > 1}
        wanted = range(len(self.leaves)) if kind in GRADIENTS else self.readers.values()
        self.adjoints = tree.above({*wanted, *[self.past] * (kind != "filter")})

        best = [v for lookup in self.lookups if lookup.choices for v in lookup.sensors]
        self.planned_outputs = sorted(set(roles.outputs).difference(best))
        place = {v: number for number, v in enumerate([*self.planned_outputs, *best])}
        self.output_order = np.array([place[v] for v in roles.outputs], np.int32)

        looked_up = sum(lookup.entries for lookup in self.lookups)
        self.shape = tuple([structure.sizes[variable] for variable in roles.future])
        self.cost = sum(tree.step_costs[:last]) + looked_up + math.prod(self.shape)
        self.widest = max(tree.step_costs[:last], default=1)
        self.entries = sum(tree.volumes[t] for t in self.varying) + 2 * looked_up
        halvings = sum(1 + len(lookup.first_lines).bit_length() for lookup in self.lookups)
        self.operations = len(self.steps) + halvings + len(masked) + len(self.readers) // 4
        members = sum(len(lookup.first_lines) for lookup in self.lookups)
        self.drift_bits = len(self.leaves) + members + sum(map(math.log2, structure.sizes))
        self.draws = sum(bool(step.dropped) for step in self.steps)
        self.passes = 1 if kind == "mass" else 2 + (kind in GRADIENTS)

    def is_small(self, lanes: int, platform: str) -> bool:
        """Whether a compiled step takes less time to run than its operations take to start."""
        widest = max([self.widest, *[lookup.entries for lookup in self.lookups]])
        return platform == "cpu" and lanes * widest <= _SMALL and lanes < 8

    def lanes(self, rows: int, platform: str, cores: int = 1) -> int:
        """How many of `rows` go into one compiled block: a power of two.

        On a CPU a step of the block stays in the cache, and the block is narrower where cores would
        otherwise be idle.
        """
        most = max(CACHED_ENTRIES // self.entries, 8)
        # Counts write no result at each step, so the overhead of a call weighs more.
        most *= 2 if self.kind == "counts" else 1
        most = min(most, _MOST_LANES if 2 * rows > cores * _MOST_LANES else _SHARED_LANES)
        most = 1 << most.bit_length() - 1 if platform == "cpu" else 2**16
        return min(1 << (rows - 1).bit_length(), most)


def plans_of(slices: tuple[Slice, ...], kind: ScanKind, optimize: Any) -> tuple[SlicePlan, ...]:
    """The plan of each slice, cached. Slices that differ only in the places of zeros share one."""
    keys = [
        (replace(graph.structure, zeros=bytes(len(graph.structure.zeros))), roles, kind, optimize)
        for graph, roles in slices
    ]
    return tuple([_PLANS.fetch(key, SlicePlan, *key) for key in keys])


def _path_towards(tree: Tree, leaf: int) -> list[tuple[int, ...]]:
    """A tree's contractions, reordered so that its last leaf, `leaf`, is multiplied in last.

    The steps on the way from that leaf to the root are taken in reverse, so none grows. In the
    path, each result gets the next free number, and no tensor is renumbered.
    """
    path: list[tuple[int, ...]] = []
    numbers = {tensor: tensor for tensor in range(leaf + 1)}

    def join(*operands: int) -> int:
        path.append(operands)
        return leaf + len(path)

    top, beside = leaf, []
    for left, right, result, _, _ in tree.steps:
        operands = [numbers[x] for x in (left, right) if x not in (top, NOTHING)]
        if top in (left, right):
            top, beside = result, beside + operands
        else:
            numbers[result] = join(*operands)
    message, *others = [*[numbers[root] for root in tree.roots if root != top], *beside[::-1]]
    for other in others:
        message = join(message, other)
    # Two steps with one operand sum, and then maximise, the variables that are not passed on.
    join(join(join(message)), leaf)
    return path
