"""Writing out a plan's contractions as the multiply-adds of a circuit."""

from typing import NamedTuple

import numpy as np

from jaxshield.engine.circuit.adjoint import adjoint
from jaxshield.engine.circuit.choices import TracebackTables, traceback_tables
from jaxshield.engine.circuit.circuit import (
    FIRST_INPUT,
    ONE,
    OPERANDS_BY_ROW,
    VALUES,
    ZERO,
    Circuit,
    Readout,
    ResultEntries,
    Stage,
    TermGroup,
    given_input,
    paired,
)
from jaxshield.engine.circuit.inputs import load
from jaxshield.engine.circuit.sparse import (
    OverBudget,
    boundary_places,
    find_terms,
    firsts,
    project,
    stable_order,
)
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.leaves import Source
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.tree import NOTHING
from jaxshield.segments import split

BuiltCircuit = tuple[Circuit, TracebackTables | None]
"""A circuit and, if its task gives states, the tables for its traceback."""


class TensorSlots(NamedTuple):
    """The slot of each entry of a tensor, and the stage by which they are all computed.

    Entries that are certain to be equal share a slot.
    """

    slots: np.ndarray
    stage: Stage = Stage.SHARED


_UNIT = TensorSlots(np.full(1, ONE, np.int32))


def build_circuit(plan: Plan, budget: float, core: Core | None = None) -> BuiltCircuit:
    """The circuit of a plan and, if its task gives states, the choices of their traceback.

    Args:
        budget: the most multiply-adds that the forward pass may have, or `OverBudget` is raised.
        core: steps to leave out, for the kernel to run as contractions.
    """
    builder, kind, results, choices = _Builder(plan, budget, core), plan.task.kind, [], None
    if kind == "marginals":
        places = np.arange(plan.entries, dtype=np.int32)
        outputs = [ResultEntries("ratio", builder.marginals(), places, places)]
        results.append(Readout(plan.entries, True, outputs))
    elif kind != "derivatives":
        slots = [cells.slots for cells in builder.values]
        choices = traceback_tables(plan, builder.supports, builder.terms, slots, core)
    circuit = Circuit(
        slots=builder.slots,
        by_row=OPERANDS_BY_ROW,
        inputs=builder.inputs,
        strides=builder.strides,
        batches=builder.batches,
        roots=builder.roots,
        results=results,
        boundary=builder.boundary,
    )
    if kind == "derivatives":
        circuit = adjoint(circuit, {VALUES: plan.entries}, [0])
    return circuit, choices


class _Builder:
    """A plan's circuit while it grows. The forward pass is written at once."""

    def __init__(self, plan: Plan, budget: float, core: Core | None) -> None:
        self.plan, count = plan, len(plan.leaves)
        self.inner = core.inner if core else set()
        self.batches: list[TermGroup] = []
        self.supports, self.terms, self._useful = find_terms(plan, budget, core)

        # The useful entries of the leaves get slots, and so does evidence that is an output.
        observed = {n: x.observed for n, x in enumerate(plan.outputs) if x.observed is not None}
        entries = [self.supports[t].positions[self._useful[t]] for t in range(count)]
        entries += [np.arange(plan.sizes[leaf.number]) for leaf in observed.values()]
        self.inputs, self.strides, loaded = load(plan, [*plan.leaves, *observed.values()], entries)
        self.slots = FIRST_INPUT + sum(len(each.slots) for each in self.inputs)
        self._observed = dict(zip(observed, loaded[count:], strict=True))
        self.values = values = [_UNIT] * (len(plan.tree.scopes) + 1)  # NOTHING picks the last.
        for tensor, leaf in enumerate(plan.leaves):
            slots = np.zeros(len(self._useful[tensor]), np.int32)
            slots[self._useful[tensor]] = loaded[tensor]
            varies = bool(leaf.sliced) or leaf.source in (Source.MASK, Source.SOFT)
            values[tensor] = TensorSlots(slots, Stage.SUM if varies else Stage.SHARED)

        for step, (result, left, right) in zip(plan.tree.steps, self.terms, strict=True):
            if step.result in self.inner:
                continue
            x, y = values[step.left], values[step.right]
            if step.dropped and step.maximise:
                x = x._replace(stage=Stage.MAX)
            elif step.dropped and Stage.MAX in (x.stage, y.stage):
                raise OverBudget  # A kernel runs all sums before the maxima.
            values[step.result] = self._add(
                len(self._useful[step.result]), result, x, left, y, right
            )
        roots = [_scalar(values[root]) for root in plan.tree.roots if root not in self.inner]
        self.boundary = np.zeros(0, np.int32)
        self._places: dict[int, np.ndarray] = {}
        """For each tensor of the boundary, the place there of each entry of its support."""
        if core:
            self._places = boundary_places(core, self.supports)
            self.boundary = np.zeros(core.whole_starts[-1], np.int32)
            for tensor, places in self._places.items():
                self.boundary[places] = values[tensor].slots
            roots += self._from_core(np.array([-1])).tolist()
        self.roots = np.array([ONE, *roots], np.int32)

    def _from_core(self, places: np.ndarray) -> np.ndarray:
        """New slots that the core fills: with its mass for place -1, or else with its gradient."""
        added = given_input("core", -1, self.slots, places, places)
        self.inputs += [added] if len(places) else []
        self.slots += len(places)
        return added.slots

    def marginals(self) -> np.ndarray:
        """Add the backward pass. Returns the slots of each entry's numerator and denominator.

        A marginal is read where a tensor meets its adjoint. The pass goes tensor by tensor, so that
        it stops at the smallest tensor that holds each variable.
        """
        plan, outputs = self.plan, self.plan.outputs
        if not self.inner.isdisjoint(plan.readers):  # A core's own tensors have no slots to read.
            outside = plan.tree.smallest_holders(self.inner)
            outputs = [
                x._replace(tensor=outside[x.scope[0]]) if x.tensor in self.inner else x
                for x in outputs
            ]
        needed = plan.tree.above({output.tensor for output in outputs} - {NOTHING})
        adjoints = dict.fromkeys(plan.tree.roots, _UNIT)
        if given := {tensor: x for tensor, x in self._places.items() if tensor in needed}:
            slots = self._from_core(np.concatenate([*given.values()]))
            parts = split(slots, [*map(len, given.values())])
            adjoints |= {
                t: TensorSlots(x, Stage.DERIVATIVE) for t, x in zip(given, parts, strict=True)
            }
        for step in reversed(plan.tree.steps):
            result, left, right = self.terms.pop()
            for operand, operand_entries, other, other_entries in (
                (step.left, left, step.right, right),
                (step.right, right, step.left, left),
            ):
                if operand in needed and step.result not in self.inner:
                    order, size = stable_order(operand_entries), len(self._useful[operand])
                    above = adjoints[step.result], result[order]
                    beside = self.values[other], other_entries[order]
                    adjoints[operand] = self._add(size, operand_entries[order], *above, *beside)
        parts = [
            paired(self._observed.get(number, _UNIT.slots), ONE)
            if tensor == NOTHING
            else self._read(tensor, adjoints[tensor], scope)
            for number, (tensor, scope, _) in enumerate(outputs)
        ]
        pairs = np.hstack([*parts, paired(np.array([ZERO]), ONE)])
        return pairs[:, :-1] if plan.index_map is None else pairs[:, plan.index_map]

    def _read(self, tensor: int, adjoint: TensorSlots, scope: tuple[int, ...]) -> np.ndarray:
        """Add the marginal over `scope` at a tensor. Returns slots as `marginals` does."""
        entries = np.flatnonzero(self._useful[tensor])
        targets = project(self.supports[tensor], scope, self.plan.sizes)[entries]
        order = stable_order(targets)
        operands = self.values[tensor], entries[order], adjoint, entries[order]
        top = self._add(self.plan.tree.volume(scope), targets[order], *operands)
        # Dividing by its own sum rather than by the root makes a certain state exactly 1.
        used = np.flatnonzero(top.slots)
        return paired(top.slots, _scalar(self._add(1, 0 * used, top, used, _UNIT, 0 * used)))

    def _add(
        self,
        size: int,
        entries: np.ndarray,
        x: TensorSlots,
        xs: np.ndarray,
        y: TensorSlots,
        ys: np.ndarray,
    ) -> TensorSlots:
        """A tensor of `size` entries, of which `entries[i]` (sorted) gains x[xs[i]] * y[ys[i]]."""
        slots, stage = np.zeros(size, np.int32), max(x.stage, y.stage)
        if not len(entries):
            return TensorSlots(slots)
        a, b = x.slots[xs], y.slots[ys]
        a, b = np.minimum(a, b), np.maximum(a, b)
        new = firsts(entries)
        starts, sums = new.nonzero()[0], new.cumsum() - 1
        counts = np.bincount(sums)
        # A lone product with 1 is its other operand, and sums with the same terms are one sum.
        found = b[starts]
        computed = (counts > 1) | (a[starts] != ONE)
        original = _first_equal_sums(a, b, starts, counts, sums)
        if original is not None:
            computed &= original == np.arange(len(starts))
        fresh = int(np.count_nonzero(computed))
        found[computed] = np.arange(self.slots, self.slots + fresh)
        self.slots += fresh
        slots[entries[starts]] = found if original is None else found[original]
        if fresh:
            terms = np.array([found[sums], a, b])
            terms = terms if fresh == len(starts) else terms.compress(computed[sums], axis=1)
            self.batches.append(TermGroup(stage, terms))
        return TensorSlots(slots, stage)


def _scalar(cells: TensorSlots) -> int:
    """The slot of a tensor without axes, which is ZERO if it has no support."""
    return int(cells.slots[0]) if len(cells.slots) else ZERO


def _first_equal_sums(
    a: np.ndarray, b: np.ndarray, starts: np.ndarray, counts: np.ndarray, sums: np.ndarray
) -> np.ndarray | None:
    """For each sum, the first one with the same terms. None if all differ, or if they are few.

    Sums are matched by a hash, with the constants of SplitMix64, and then compared term by term.

    Args:
        a, b: the slots of each term's factors.
        starts, counts: each sum's first term, and its number of terms.
        sums: the sum that each term belongs to.
    """
    if len(starts) < 8:
        return None
    pairs = a.astype(np.uint64) << np.uint64(32) | b.astype(np.uint64)
    mixed = pairs * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    mixed *= np.uint64(0xBF58476D1CE4E5B9)
    hashes = (np.add.reduceat(mixed, starts) >> np.uint64(28)).view(np.int64)
    order = stable_order(hashes)
    new = firsts(hashes[order])
    if new.all():
        return None
    itself = np.arange(len(starts))
    original = np.empty_like(itself)
    original[order] = order[new][new.cumsum() - 1]
    original = np.where(counts[original] == counts, original, itself)
    differs = pairs != pairs[np.arange(len(pairs)) + (starts[original] - starts)[sums]]
    return np.where(np.logical_or.reduceat(differs, starts), itself, original)
