"""An arithmetic circuit: a list of multiply-adds on numbered slots, with zeros left out.

A *slot* holds one number for each row of evidence, and a *term* is `slot += slot * slot`. A circuit
is data. One small compiled loop runs any circuit, so compiling takes the same short time for every
network, and the rows of a table fill the lanes of the processor's vectors.
"""

from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

ZERO, ONE, MINUS_ONE, SPARE = range(4)
"""The first slots: three constants, and one that takes what padding writes."""

FIRST_INPUT = 4

VALUES, CODES, SOFT, KNOWN_VALUES, KNOWN_SOFT = range(5)
"""A kernel's first operands. A circuit reads the first three; a traced call brings the concrete
part of the values and of the soft entries in the other two. Cotangents or seeds follow them."""

OPERANDS_BY_ROW = False, True, True, False, True
"""Which of those operands have an axis of rows."""


class Stage(IntEnum):
    """When a multiply-add runs."""

    SHARED = 0
    """Once for all rows, as no evidence touches it."""
    SUM = 1
    MAX = 2
    """Products are maximised over, not added."""
    DERIVATIVE = 3
    """After the core has run, and the inverses of the masses are in place."""


class TermGroup(NamedTuple):
    """Terms that do not depend on each other, sorted by the slot that they write.

    They read only lower slots than any that they write.
    """

    stage: Stage
    terms: np.ndarray
    """(3, terms): the slot added to, and the two that are multiplied."""


InputKind = Literal["shared", "sliced", "row", "mask", "core", "inverse"]


class Input(NamedTuple):
    """Consecutive slots, and where each gets its value.

    - "shared": `operand[place]`, the same in every row.
    - "sliced": `operand[place + offset]`, where the row's codes give the offset of leaf `key`.
    - "row": the row's own `operand[place]`.
    - "mask": 1 if the row's code in column `key` is `place` or is blank, else 0.
    - "core": the core's mass if `place` is -1, or else its derivative by that boundary entry.
    - "inverse": 1 over the slot `place`.
    """

    kind: InputKind
    operand: int
    slots: np.ndarray
    places: np.ndarray
    keys: np.ndarray
    logs: np.ndarray
    """Where the operand holds the value's logarithm."""

    def only(self, chosen: np.ndarray) -> "Input":
        """This input with only the `chosen` slots."""
        return Input(self.kind, self.operand, *(array[chosen] for array in self[2:]))


class ResultEntries(NamedTuple):
    """Entries of a result, each made of two slots.

    - "ratio", "row": the next entries of the row's own result: a quotient, or a product.
    - "shared", "sliced": a product, summed over the rows at a place that is found as for an input.
    """

    kind: InputKind | Literal["ratio"]
    slots: np.ndarray
    """(2, entries)."""
    places: np.ndarray
    keys: np.ndarray


class Readout(NamedTuple):
    """One result: (length,) for each row, or summed over the rows."""

    length: int
    by_row: bool
    outputs: list[ResultEntries]


class Circuit(NamedTuple):
    """A function from operands to each row's log mass and further results.

    Attributes:
        slots: their number. A slot is computed from lower ones alone.
        by_row: for each operand, whether it has an axis of rows.
        strides: (2, axes, sliced leaves): a column of the codes, and what a step in it adds to the
            leaf's offset.
        roots: the slots whose product is the mass.
        boundary: if the plan has a `Core`, the slot of each entry that it starts from.
    """

    slots: int
    by_row: tuple[bool, ...]
    inputs: list[Input]
    strides: np.ndarray
    batches: list[TermGroup]
    roots: np.ndarray
    results: list[Readout]
    boundary: np.ndarray

    @property
    def terms(self) -> int:
        return sum(batch.terms.shape[1] for batch in self.batches)

    @property
    def nbytes(self) -> int:
        return 12 * self.terms

    def renumbered(self, new: np.ndarray, slots: int) -> "Circuit":
        """The circuit with `new[slot]` in place of each slot."""
        return self._replace(
            slots=slots,
            inputs=[
                x._replace(
                    slots=new[x.slots], places=new[x.places] if x.kind == "inverse" else x.places
                )
                for x in self.inputs
            ],
            batches=[TermGroup(stage, new[terms]) for stage, terms in self.batches],
            roots=new[self.roots],
            results=[
                result._replace(outputs=[x._replace(slots=new[x.slots]) for x in result.outputs])
                for result in self.results
            ],
            boundary=new[self.boundary],
        )

    def accumulators(self) -> np.ndarray:
        """A mask of the slots that sum over all rows, and so last from block to block."""
        mask = np.zeros(self.slots, bool)
        for output in (output for result in self.results for output in result.outputs):
            mask[output.slots[0]] |= output.kind == "shared"
        return mask


def given_input(
    kind: InputKind, operand: int, first: int, places: np.ndarray, keys: np.ndarray
) -> Input:
    """An input without logarithms, in the slots from `first` on."""
    slots = np.arange(first, first + len(places), dtype=np.int32)
    return Input(kind, operand, slots, places, keys, np.zeros(len(slots), bool))


def paired(values: np.ndarray, number: np.ndarray | int) -> np.ndarray:
    """(2, values): the values, and `number` below each."""
    pairs = np.empty((2, len(values)), np.int32)
    pairs[0], pairs[1] = values, number
    return pairs
