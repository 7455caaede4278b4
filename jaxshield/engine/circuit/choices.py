"""What a traceback needs of a circuit: for each entry of each step, the terms to choose among."""

from typing import NamedTuple

import numpy as np

from jaxshield.engine.circuit.sparse import SCALAR, Support, Terms, project
from jaxshield.engine.plan.plan import Plan
from jaxshield.engine.plan.tree import NOTHING


class Choices(NamedTuple):
    """The entries of all tensors are numbered in one series.

    Attributes:
        steps: (steps, 4), root first: the result's tensor, the operands', and the most terms that
            an entry has.
        firsts: the first entry of each tensor.
        entries: (3, entries): an entry's slot, its first term, and the number of its terms.
        terms: (4, terms): the entries of the two operands, and their slots.
        outputs: (3, outputs): a tensor; what to add to its chosen entry for a place in `states`;
            and the column of the codes that holds the state instead, or -1.
    """

    steps: np.ndarray
    firsts: np.ndarray
    entries: np.ndarray
    terms: np.ndarray
    outputs: np.ndarray
    states: np.ndarray


def choices_of(
    plan: Plan, supports: list[Support], terms: list[Terms], slots: list[np.ndarray]
) -> Choices:
    """`slots` has those of each tensor's entries, and last the one of the scalar 1."""
    tree, supports = plan.tree, [*supports, SCALAR]
    firsts = np.cumsum([0, *map(len, slots)])[:-1]
    asked = {variable for (variable,) in plan.task.outputs}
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
    for (left, right, result, _, _), own in zip(tree.steps, terms, strict=True):
        if result in walked:
            each = np.bincount(own.result, minlength=len(slots[result]))
            counts[firsts[result] :][: len(each)] = each
            steps.append((result, left, right % len(slots), each.max(initial=0)))
            parts.append(np.array([own.left + firsts[left], own.right + firsts[right]]))
    slot_of = np.concatenate(slots)
    operands = np.hstack([*parts, np.full((2, 1), firsts[NOTHING])])  # One spare: none is empty.

    column = {v: place for place, v in enumerate(plan.columns) if v in plan.pattern.sliced}
    outputs, states, length = [], [np.zeros(1, int)], 1
    for (variable,) in plan.task.outputs:
        tensor = source.get(variable, len(slots) - 1)
        own = project(supports[tensor], (variable,), plan.sizes)
        states.append(plan.states[variable][own] if variable in plan.states else own)
        outputs.append((tensor, length - firsts[tensor], column.get(variable, -1)))
        length += len(own)
    arrays = (
        np.reshape(steps[::-1], (-1, 4)),
        firsts,
        np.array([slot_of, counts.cumsum() - counts, counts]),
        np.vstack([operands, slot_of[operands]]),
        np.reshape(outputs, (-1, 3)).T,
        np.concatenate(states),
    )
    return Choices(*(array.astype(np.int32) for array in arrays))
