"""Register allocation for a circuit: giving its slots their lines in a kernel's memory.

A kernel's memory is an array (lines, lanes), with a *lane* for each row of evidence in a block. In
a circuit each number has a slot of its own, but a line for each would overflow the caches. So table
entries get none where possible, as they are the same in every row, and a line whose number has been
read for the last time is used again.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxshield.engine.circuit.circuit import FIRST_INPUT, Circuit, Stage
from jaxshield.engine.circuit.sparse import firsts, stable_order

_MOST_ROUNDS = 2048
"""`place_sums` frees lines in at most about so many rounds, each a few calls to NumPy."""
_FEWEST_A_ROUND = 32
"""The fewest sums in such a round."""


class EncodedCircuit(NamedTuple):
    """A circuit, encoded for a kernel.

    Its *constants* are one vector of the numbers that are the same in every row: the slots below
    `FIRST_INPUT`, and then the shared inputs.

    Attributes:
        circuit: without its terms, and with lines in place of slots.
        lines: the line of each slot.
        spread: the constants that are copied into the first lines, as places in that vector.
        code: the instructions, as arrays.
        stages: for each stage, the kernel's description of its share of the code, if it has one.
    """

    circuit: Circuit
    lines: np.ndarray
    spread: np.ndarray
    code: Any
    stages: list[Any]


class Allocation:
    """A circuit's terms in the order of running, while their slots are given lines.

    Args:
        all_read: every slot is read at the end, as by a traceback.

    Attributes:
        target, left, right: the slots of the terms. A constant factor is on the left.
        batches, stages: the first term of each, and then the number of terms.
        constant: for each slot its place among the constants, or -1.
        lines: for each slot. One that nothing writes keeps line 0, which holds 0.
        size: the number of lines so far.
    """

    def __init__(self, circuit: Circuit, all_read: bool) -> None:
        self.circuit, self.all_read = circuit, all_read
        batches = sorted([x for x in circuit.batches if x.terms.size], key=lambda x: x.stage)
        self.batches = np.cumsum([0, *[batch.terms.shape[1] for batch in batches]])
        stages = np.searchsorted([batch.stage for batch in batches], range(len(Stage) + 1))
        self.stages = self.batches[stages]
        shared = [given.slots for given in circuit.inputs if given.kind == "shared"]
        constants = np.concatenate([np.arange(FIRST_INPUT), *shared])
        self.constant = np.full(circuit.slots, -1, np.int32)
        self.constant[constants] = np.arange(len(constants))
        self.target, a, b = np.hstack([np.zeros((3, 0), np.int32), *[x.terms for x in batches]])
        self.left, self.right = a, b
        if len(swapped := np.flatnonzero((self.constant >= 0)[b])):
            a[swapped], b[swapped] = b[swapped], a[swapped]
        self.lines, self.size = np.zeros(circuit.slots, np.int32), 0

    @cached_property
    def sums(self) -> np.ndarray:
        """The first term of each sum, and then the number of terms."""
        return np.append(np.flatnonzero(firsts(self.target)), len(self.target))

    @cached_property
    def _read_outside(self) -> np.ndarray:
        """Which slots are read by anything but a term."""
        circuit, read = self.circuit, np.full(self.circuit.slots, self.all_read)
        read[:FIRST_INPUT] = read[circuit.roots] = read[circuit.boundary] = True
        for given in (given for given in circuit.inputs if given.kind == "inverse"):
            read[given.places] = True
        for output in (output for result in circuit.results for output in result.outputs):
            read[output.slots] = True
        return read

    def give_new_lines(self, slots: np.ndarray) -> None:
        self.lines[slots] = np.arange(self.size, self.size + len(slots))
        self.size += len(slots)

    def place_inputs(self, scalar: np.ndarray) -> None:
        """Give the inputs lines. The terms marked `scalar` read their left factor without one."""
        needed = self._read_outside.copy()
        needed[self.right] = needed[self.left[~scalar]] = True
        spread = np.flatnonzero(needed & (self.constant >= 0))
        self._spread = self.constant[spread]
        self.give_new_lines(spread)
        for given in self.circuit.inputs:
            if given.kind != "shared":
                self.give_new_lines(given.slots)

    def place_sums(self) -> None:
        """Give the sums lines in the order of running, using the most recently freed lines first.

        Lines are freed and taken in rounds of several sums, which keeps this fast. Within a round
        they are taken in ascending order, which a processor can prefetch.
        """
        written, lines = self.target[self.sums[:-1]], self.lines
        lasting = self.circuit.accumulators()  # These keep their numbers from block to block.
        lasting[self.target[: self.stages[Stage.SUM]]] = True
        self.give_new_lines(written[lasting[written] | self.all_read])
        if self.all_read:
            return
        each = max(_FEWEST_A_ROUND, len(written) // _MOST_ROUNDS)
        bounds = np.append(self.sums[:-1:each], len(self.target))
        count = len(bounds) - 1
        rounds = np.arange(count, dtype=np.int16).repeat(np.diff(bounds))
        # The last round that reads each slot as a left and as a right factor.
        last = np.full((2, self.circuit.slots), -1, np.int16)
        last[0, self.left], last[1, self.right] = rounds, rounds  # The last assignment holds.
        passing = ~lasting[written]
        taken = np.append(0, passing.cumsum())[
            np.minimum(np.arange(count + 1) * each, len(written))
        ]
        written = written[passing]
        ends = np.where(self._read_outside[written], -1, np.maximum(*last)[written])
        order = stable_order(ends + 1)
        dying, freed = written[order], ends[order].searchsorted(np.arange(count + 1)).tolist()
        # A stack of the free lines.
        free, height = np.empty(len(written), np.int32), 0
        for number in range(count):
            new = written[taken[number] : taken[number + 1]]
            reused = min(height, len(new))
            lines[new[:reused]] = np.sort(free[height - reused : height])
            self.give_new_lines(new[reused:])
            dead, height = dying[freed[number] : freed[number + 1]], height - reused
            free[height : height + len(dead)] = lines[dead][::-1]
            height += len(dead)

    def program(self, code: Any, stages: list[Any]) -> EncodedCircuit:
        """The finished circuit, with a kernel's instructions."""
        circuit = self.circuit._replace(batches=[]).renumbered(self.lines, self.size)
        return EncodedCircuit(circuit, self.lines, self._spread, code, stages)
