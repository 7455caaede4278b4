"""Running a circuit on a CPU: one instruction after another, each on a vector of rows."""

from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from jaxshield.engine.circuit.allocation import Allocation, EncodedCircuit
from jaxshield.engine.circuit.circuit import SPARE, ZERO
from jaxshield.engine.kernels.loops import as_one_function, get, loop, put, sum_of_products
from jaxshield.segments import starts_of

# At level 3 LLVM unrolls a loop over a few lanes before it can vectorise it, and leaves it scalar.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 2,
    "xla_cpu_prefer_vector_width": 512,
}

_LEAST_GAIN = 4500, 0.04
"""What a further form must save to repay compiling it: so many reads for each row, and this share
of all reads.
"""


class InstructionForm(NamedTuple):
    """A kind of instruction: `c = d + a * b + ...`, written as the lines (c, d, a, b, ...).

    Attributes:
        scalar: each `a` is a constant, and not a line.
        adds: it has a `d`, so that several instructions can make one sum.
    """

    products: int
    scalar: bool
    adds: bool

    @property
    def reads(self) -> float:
        """Its time, in reads of a line."""
        return 1.5 + self.adds + self.products * (1.1 if self.scalar else 2)


_FORMS = [
    InstructionForm(n, scalar, adds)
    for adds in (True, False)
    for scalar in (False, True)
    for n in range(1, 5)
]


def encode(allocation: Allocation, most_forms: int) -> EncodedCircuit:
    """A circuit as instructions for `run`, in at most `most_forms` forms.

    A stage's code is an array of instructions for each form, and a schedule. The stage runs in
    rounds, in each of which the forms take turns. Line r of the schedule has each form's first
    instruction of round r.
    """
    batches, sums = allocation.batches, allocation.sums
    first_sums = sums.searchsorted(batches)
    chosen = _choose_forms(allocation, first_sums, most_forms)
    scalar = np.array([form.scalar for form in _FORMS])[chosen]
    allocation.place_inputs(scalar.repeat(np.diff(batches)))
    allocation.place_sums()
    code, stages = [], []
    for start, stop in pairwise(batches.searchsorted(allocation.stages)):
        in_stage, arrays, schedule = chosen[start:stop], [], []
        turns = np.append(np.flatnonzero(np.diff(in_stage, prepend=len(_FORMS)) < 0), len(in_stage))
        for form in (forms := np.unique(in_stage)):
            alike = np.flatnonzero((in_stage == form).repeat(np.diff(first_sums[start : stop + 1])))
            instructions, heads = _pack(allocation, _FORMS[form], first_sums[start] + alike)
            arrays.append(instructions)
            schedule.append(heads.searchsorted(batches[start + turns]))
        code.append((arrays, np.array(schedule, np.uint32).T.copy()) if arrays else None)
        stages.append([_FORMS[form] for form in forms])
    return allocation.program(code, stages)


def _choose_forms(allocation: Allocation, first_sums: np.ndarray, most: int) -> np.ndarray:
    """The form of each group of terms, as its place in `_FORMS`.

    Each form in use takes time to compile, so they are added greedily, by the reads that they save.
    """
    starts, lengths = first_sums[:-1], np.diff(allocation.sums).astype(np.int32)
    if not len(starts):
        return np.zeros(0, int)
    constant = (allocation.constant >= 0)[allocation.left]
    constant = np.logical_and.reduceat(constant, allocation.batches[:-1])
    growing = allocation.circuit.accumulators()[allocation.target[allocation.sums[:-1]]]
    growing = np.logical_or.reduceat(growing, starts)
    counts = {n: np.add.reduceat((lengths + (n - 1)) // n, starts) for n in range(1, 5)}
    reads = np.full((len(_FORMS), len(starts)), np.inf)
    for by_group, form in zip(reads, _FORMS, strict=True):
        fits = form.adds | ((counts[form.products] == np.diff(first_sums)) & ~growing)
        fits &= constant | (not form.scalar)
        by_group[fits] = counts[form.products][fits] * form.reads
    forms = [int(reads.sum(axis=1).argmin())]
    while len(forms) < most:
        best = reads[forms].min(axis=0)
        gains = np.maximum(best - reads, 0).sum(axis=1)
        if gains.max() < max(_LEAST_GAIN[0], _LEAST_GAIN[1] * best.sum()):
            break
        forms.append(int(gains.argmax()))
    return np.array(forms)[reads[forms].argmin(axis=0)]


def _pack(
    allocation: Allocation, form: InstructionForm, sums: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The instructions of some sums, and the first term of each."""
    lines, n = allocation.lines, form.products
    starts, stops = allocation.sums[sums], allocation.sums[sums + 1]
    counts = (stops - starts + (n - 1)) // n
    first = starts_of(counts)
    heads = np.arange(0, n * counts.sum(), n) + (starts - n * first).repeat(counts)
    written = allocation.target[starts]
    packed = np.empty((len(heads), 2 + 2 * n), np.uint32)
    packed[:, :2] = lines[written].repeat(counts)[:, None]
    packed[first[~allocation.circuit.accumulators()[written]], 1] = ZERO
    for k in range(n):
        left, right = (x.take(heads + k, mode="clip") for x in (allocation.left, allocation.right))
        packed[:, 2 + 2 * k] = (allocation.constant if form.scalar else lines)[left]
        packed[:, 3 + 2 * k] = lines[right]
        short = heads[first + counts - 1] + k >= stops
        packed[(first + counts - 1)[short], 2 + 2 * k : 4 + 2 * k] = ZERO
    return packed, heads


def run(lines: Any, constants: Any, code: Any, forms: list[InstructionForm], maximise: bool) -> Any:
    """The lines, (lines, lanes), after one stage."""

    def stage(lines: Any, constants: Any, instructions: list[Any], schedule: Any) -> Any:
        def step(form: InstructionForm, code: Any, number: Any, state: Any) -> Any:
            # A result is stored one step late. Reads and the write are then separate loops over
            # separate memory, which is what lets the compiler vectorise them.
            lines, operands = put(*state), get(code, number)
            left = constants if form.scalar else lines
            terms = [
                [get(left, operands[2 + 2 * k]), get(lines, operands[3 + 2 * k])]
                for k in range(form.products)
            ]
            terms += [[get(lines, operands[1])]] if form.adds else []
            return lines, operands[0], sum_of_products(terms, maximise)

        def one_round(number: Any, state: Any) -> Any:
            starts, stops = get(schedule, number), get(schedule, number + 1)
            for k, (form, of_form) in enumerate(zip(forms, instructions, strict=True)):
                state = loop(starts[k], stops[k], partial(step, form, of_form), state)
            return state

        state = lines, np.uint32(SPARE), get(lines, np.uint32(ZERO))
        return put(*loop(0, len(schedule) - 1, one_round, state))

    used = constants if any(form.scalar for form in forms) else None
    return as_one_function(stage, lines, used, *code)
