"""Giving the entries of a plan's leaves their slots in a circuit."""

import math

import numpy as np

from jaxshield.engine.circuit.circuit import (
    CODES,
    FIRST_INPUT,
    ONE,
    SOFT,
    VALUES,
    Input,
    InputKind,
    paired,
)
from jaxshield.engine.plan.leaves import Leaf, Source
from jaxshield.engine.plan.plan import Plan

_OPERANDS: dict[InputKind, int] = {"shared": VALUES, "mask": CODES, "sliced": VALUES, "row": SOFT}


def load(
    plan: Plan, leaves: list[Leaf], entries: list[np.ndarray]
) -> tuple[list[Input], np.ndarray, list[np.ndarray]]:
    """A circuit's inputs and strides, and the slots of the chosen `entries` of each leaf."""
    sizes, column = plan.structure.sizes, {v: place for place, v in enumerate(plan.columns)}
    found: dict[InputKind, dict[int, np.ndarray]] = {kind: {} for kind in _OPERANDS}
    strides: list[list[tuple[int, int]]] = []
    for tensor, (leaf, chosen) in enumerate(zip(leaves, entries, strict=True)):
        shape = [sizes[variable] for variable in leaf.axes]
        if leaf.source is Source.MASK:
            states = plan.view(leaf, np.arange(shape[0])).ravel()[chosen]
            found["mask"][tensor] = paired(states, column[leaf.number])
        elif leaf.source is Source.SOFT:
            places = np.arange(math.prod(shape)).reshape(shape) + plan.soft_starts[leaf.number]
            found["row"][tensor] = paired(plan.view(leaf, places).ravel()[chosen], leaf.number)
        elif leaf.source is Source.TABLE and leaf.sliced:
            places = plan.positions(leaf).reshape(plan.tree.volume(leaf.scope), -1)[chosen, 0]
            found["sliced"][tensor] = paired(places, len(strides))
            steps = {v: math.prod(shape[axis + 1 :]) for axis, v in enumerate(leaf.axes)}
            strides.append([(column[variable], steps[variable]) for variable in leaf.sliced])
        elif leaf.source is Source.TABLE:
            found["shared"][tensor] = paired(plan.positions(leaf).ravel()[chosen], 0)

    inputs, start = [], FIRST_INPUT
    slots = [np.full(len(chosen), ONE, np.int32) for chosen in entries]
    for kind, parts in found.items():
        places, keys = np.hstack([np.zeros((2, 0), np.int32), *parts.values()])
        new_slots = numbers = np.arange(start, start + len(places), dtype=np.int32)
        if kind == "shared":  # One slot for each value, however many factors share it.
            loaded = np.zeros(plan.structure.length, bool)
            loaded[places] = True
            loaded &= ~_certain_entries(plan, [leaves[tensor].number for tensor in parts])
            numbers = np.where(loaded, start - 1 + loaded.cumsum(dtype=np.int32), ONE)[places]
            places = np.flatnonzero(loaded).astype(np.int32)
            new_slots, keys = new_slots[: len(places)], keys[: len(places)]
        logs = (places < plan.structure.logs) & (kind != "mask")
        logs = np.array(plan.pattern.logs, bool)[keys] if kind == "row" else logs
        inputs.append(Input(kind, _OPERANDS[kind], new_slots, places, keys, logs))
        start, stop = start + len(new_slots), 0
        for tensor in parts:
            slots[tensor] = numbers[stop : (stop := stop + len(entries[tensor]))]
    padded = np.zeros((2, max(map(len, strides), default=0), len(strides)), np.int32)
    for number, pairs in enumerate(strides):
        padded[:, : len(pairs), number] = np.transpose(pairs)
    return [each for each in inputs if len(each.slots)], padded, slots


def _certain_entries(plan: Plan, factors: list[int]) -> np.ndarray:
    """A mask of the values in rows of conditional tables that have just one nonzero entry.

    That entry is exactly 1, so it needs no slot, unless a derivative by it is wanted.
    """
    structure = plan.structure
    certain = np.zeros_like(structure.nonzero)
    for factor in [] if plan.task.kind == "derivatives" else factors:
        if structure.conditional[factor]:
            nonzero = structure.part(structure.nonzero, factor)
            structure.part(certain, factor)[...] = nonzero.sum(axis=-1, keepdims=True) == 1
    return certain
