"""What a traceback needs of a circuit: for each entry of each step, the terms to choose among."""

from typing import NamedTuple

import numpy as np

from jaxshield.engine.circuit.sparse import SCALAR, StepTerms, Support, boundary_places, project
from jaxshield.engine.plan.core import Core
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.tree import NOTHING
from jaxshield.segments import starts_of


class CoreHandover(NamedTuple):
    """From the states of a core's variables to an entry of each tensor of its boundary.

    Attributes:
        strides: (tensors, variables), for a place among the tensors lying end to end from `starts`.
        entries: for each such place, its number among the entries of `TracebackTables`.
        labels: (variables, states): the graph's state for each that the plan has kept.
    """

    tensors: np.ndarray
    starts: np.ndarray
    strides: np.ndarray
    entries: np.ndarray
    labels: np.ndarray


class TracebackTables(NamedTuple):
    """The arrays that `kernels.walk` follows from the roots of a circuit down to states.

    The entries of all tensors are numbered in one series.

    Attributes:
        steps: (steps, 4), root first: the result's tensor, the operands', and the most terms that
            an entry has.
        firsts: the first entry of each tensor.
        entries: (3, entries): an entry's slot, its first term, and the number of its terms.
        terms: (4, terms): the entries of the two operands, and their slots.
        outputs: (3, outputs): a tensor; what to add to its chosen entry for a place in `states`;
            and the column of the codes that holds the state instead, or -1. A core's states
            count as further columns.
        handover: where a core has settled its variables, the walk starts from these.
    """

    steps: np.ndarray
    firsts: np.ndarray
    entries: np.ndarray
    terms: np.ndarray
    outputs: np.ndarray
    states: np.ndarray
    handover: CoreHandover | None

    def renumbered(self, new: np.ndarray) -> "TracebackTables":
        """These with `new[slot]` in place of each slot."""
        entries = np.vstack([new[self.entries[:1]], self.entries[1:]])
        return self._replace(
            entries=entries, terms=np.vstack([self.terms[:2], new[self.terms[2:]]])
        )


def traceback_tables(
    plan: Plan,
    supports: list[Support],
    terms: list[StepTerms],
    slots: list[np.ndarray],
    core: Core | None,
) -> TracebackTables:
    """The tables for the steps between the roots and those that drop an output's variable.

    Args:
        slots: those of each tensor's entries, and last that of the scalar 1.
    """
    tree, supports = plan.tree, [*supports, SCALAR]
    firsts = starts_of([*map(len, slots)])
    in_core = core.variables if core else {}
    asked = {variable for (variable,) in plan.task.outputs}.difference(in_core)
    source = {
        variable: min(
            (t for t in (step.left, step.right) if variable in supports[t].scope),
            key=lambda tensor: len(slots[tensor]),
        )
        for step in tree.steps
        for variable in step.dropped & asked
    }
    walked = tree.above([step.result for step in tree.steps if step.dropped & asked])
    steps, parts = [], [np.zeros((2, 0), int)]
    counts = np.zeros(firsts[-1] + 1, int)
    for (left, right, result, _, _), products in zip(tree.steps, terms, strict=True):
        if result in walked and not (core and result in core.inner):
            each = np.bincount(products.result, minlength=len(slots[result]))
            counts[firsts[result] :][: len(each)] = each
            steps.append((result, left, right % len(slots), each.max(initial=0)))
            parts.append(np.array([products.left + firsts[left], products.right + firsts[right]]))
    slot_of = np.concatenate(slots)
    operands = np.hstack([*parts, np.full((2, 1), firsts[NOTHING])])  # One spare: none is empty.

    column = {v: place for place, v in enumerate(plan.columns) if v in plan.pattern.sliced}
    column |= {variable: len(plan.columns) + place for variable, place in in_core.items()}
    outputs, states, length = [], [np.zeros(1, int)], 1
    for (variable,) in plan.task.outputs:
        tensor = source.get(variable, len(slots) - 1)
        state = project(supports[tensor], (variable,), plan.sizes)
        states.append(plan.states[variable][state] if variable in plan.states else state)
        outputs.append((tensor, length - firsts[tensor], column.get(variable, -1)))
        length += len(state)
    arrays = (
        np.reshape(steps[::-1], (-1, 4)),
        firsts,
        np.array([slot_of, starts_of(counts), counts]),
        np.vstack([operands, slot_of[operands]]),
        np.reshape(outputs, (-1, 3)).T,
        np.concatenate(states),
    )
    handover = core and _handover(core, supports, firsts)
    return TracebackTables._make([*(array.astype(np.int32) for array in arrays), handover])


def _handover(core: Core, supports: list[Support], firsts: np.ndarray) -> CoreHandover:
    plan, starts = core.plan, core.whole_starts
    # A place outside a tensor's support gets its first entry. Only an impossible row comes there.
    entries = firsts[core.boundary].repeat(np.diff(starts))
    for places in boundary_places(core, supports).values():
        entries[places] += np.arange(len(places))
    labels = np.zeros((len(core.variables), max(core.shape(tuple(core.variables)))), int)
    for line, variable in zip(labels, core.variables, strict=True):
        line[: plan.sizes[variable]] = plan.states.get(variable, range(plan.sizes[variable]))
    strides = [core.strides(core.axes(tensor), core.variables) for tensor in core.boundary]
    arrays = core.boundary, starts[:-1], strides, entries, labels
    return CoreHandover(*(np.array(array, np.int32) for array in arrays))
