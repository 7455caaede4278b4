"""Cutting sequences into blocks that fit in memory, and putting the results back in order."""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxshield.engine.kernels.arithmetic import Precision, each
from jaxshield.engine.scan.passes import SequenceBlock
from jaxshield.engine.scan.plans import SlicePlan
from jaxshield.engine.scan.step import StepInputs
from jaxshield.engine.scan.types import GRADIENTS, ScanEvidence
from jaxshield.errors import Intractable
from jaxshield.segments import chunk_slices
from jaxshield.tracing import Array, constant, namespace

_COPIES = 4
"""How many times a step's tensors are held at once: values, derivatives and temporary arrays."""
_MOST_STORED = 2**26
"""Bytes of stored messages in one block. Above this, fewer rows are faster than more memory."""
_SETUP_STEPS = 5
"""Starting a block on NumPy takes about as long as the fixed cost of this many steps."""


class BlockShape(NamedTuple):
    """The size of a block of sequences, which is what compiled code is specialised to.

    Attributes:
        lanes: the number of rows.
        segments: the number of runs that the steps after step 0 are cut into. With more than one,
            the forward pass stores only the first message of each (checkpointing).
        length: the number of steps in each segment.
    """

    lanes: int
    segments: int
    length: int

    @staticmethod
    def within(
        limit: float, plans: tuple[SlicePlan, ...], precision: Precision, lanes: int, steps: int
    ) -> "BlockShape":
        """A shape for up to `lanes` rows of `steps` later steps that takes at most `limit` bytes.

        It first takes fewer rows, down to 8. If those do not fit, it cuts the steps into about
        sqrt(steps) segments, which needs the least memory. Raises `Intractable` if not even one
        sequence fits then.
        """
        message, stored, working = _bytes(plans, precision)
        steps = max(steps, 1)
        efficient = max(8, _MOST_STORED // max(steps * stored, 1))
        if (most := min(lanes, efficient, int(limit // (working + steps * stored)))) >= min(
            lanes, 8
        ):
            return BlockShape(lanes if most == lanes else 1 << most.bit_length() - 1, 1, steps)
        length = max(1, round(math.sqrt(steps * message / max(stored, 1))))
        segments = -(-steps // length)
        needed = working + length * stored + segments * message * bool(stored)
        if needed > limit:
            raise Intractable(
                f"Exact inference needs {needed:.3g} bytes for one sequence, as {message:.3g} pass "
                f"from each step to the next, and the limit is {limit:.3g}.",
                ["memory_limit"],
            )
        most = min(lanes, 8, int(limit // needed))
        return BlockShape(most, segments, length) if stored else BlockShape(most, 1, steps)

    def bytes(self, plans: tuple[SlicePlan, ...], precision: Precision) -> int:
        """The memory that a block of this shape takes while it runs."""
        message, stored, working = _bytes(plans, precision)
        return self.lanes * (working + self.length * stored + self.segments * message)


def _bytes(plans: tuple[SlicePlan, ...], precision: Precision) -> tuple[int, int, int]:
    """One row's bytes: of a message, of what a step stores for the backward pass, and of a step."""
    later, size = plans[-1], np.dtype(precision.dtype).itemsize + 4 * precision.wide
    message = size * math.prod(later.shape)
    stored = 0 if later.kind in ("mass", "filter", "simulate") else message
    if later.kind in GRADIENTS:
        stored += 2 * size * sum(lookup.entries for lookup in later.lookups)
    # A contraction with exponents, or a maximum, holds all its terms at once.
    expands = precision.wide or later.kind == "max"
    working = max(plan.entries + expands * plan.widest for plan in plans)
    return message, stored, _COPIES * size * working


def blocks_by_length(lengths: np.ndarray, lanes: int, overhead: float) -> list[slice]:
    """Sequences, longest first, cut into blocks of at most `lanes` rows and of like length.

    All rows of a block run for as many steps as its first. So a block is cut in two, where that
    saves most, for as long as the padding saved outweighs the cost of one more loop.

    Args:
        overhead: the fixed cost of a step, as a number of rows whose arithmetic costs as much.
    """
    pending, blocks = chunk_slices(len(lengths), lanes)[::-1], []
    while pending:
        steps = lengths[block := pending.pop()]
        if len(steps) * int(steps[0] - steps[-1]) > overhead * _SETUP_STEPS:
            padding = np.arange(len(steps), 0, -1) * (steps[0] - steps)
            saved = padding - overhead * (steps + float(_SETUP_STEPS))
            if saved.max() > 0:
                cut = block.start + int(saved.argmax())
                pending += [slice(cut, block.stop), slice(block.start, cut)]
                continue
        blocks.append(block)
    return blocks


def draws_of(plans: tuple[SlicePlan, ...]) -> int:
    """How many uniform random numbers a row takes at each step: 0 unless it is being sampled.

    The last one is for the state of the interface after the final step.
    """
    return max(plan.draws for plan in plans) + 1 if plans[0].kind in ("sample", "simulate") else 0


def log_least_soft(evidence: ScanEvidence, plan: SlicePlan) -> Array:
    """ln of a lower bound on the nonzero products of a step's soft factors, (sequences,).

    It is NaN for a sequence with an entry above 1, for which plain floats are not to be trusted.
    """
    xp, roles, soft = namespace(evidence.soft), plan.roles, constant(evidence.soft)
    if not roles.soft:
        return np.zeros(len(soft))
    logs = np.repeat(roles.logs, [plan.structure.sizes[variable] for variable in roles.soft])
    least = xp.where(soft > np.where(logs, -np.inf, 0), soft, 1 - logs).min(axis=1, initial=1)
    least = xp.where(logs, least, xp.log(xp.where(logs, 1, least))).min(axis=1)
    return xp.where((soft > 1).any(axis=(1, 2)), np.nan, len(roles.soft) * xp.minimum(least, 0))


def block_of(
    values: tuple[Array, ...],
    evidence: ScanEvidence,
    uniforms: Array,
    log_least: Array,
    layout: BlockShape,
) -> SequenceBlock:
    """Some sequences with the rows as the last axis, cut or padded to a block's shape.

    Args:
        values: those of each slice's graph.
        uniforms: random numbers, (sequences, steps, draws).
        log_least: as for `Rescaler`, (sequences,).
    """
    xp, (lanes, segments, length) = namespace(*jax.tree.leaves((evidence, uniforms))), layout
    skip = len(values) - 1
    steps = skip + segments * length

    def rows_last(array: Array, *shape: int) -> Array:
        """The array with its leading axes cut or padded to `shape`, and the first moved last."""
        array = array[tuple(map(slice, shape))].transpose(*range(1, array.ndim), 0)
        lacking = [n - size for n, size in zip(shape[1:], array.shape, strict=False)]
        lacking += [0] * (array.ndim - len(shape)) + [lanes - array.shape[-1]]
        if xp is np and not any(lacking):
            return array
        if xp is not np:
            return xp.pad(array, [(0, n) for n in lacking])
        padded = np.zeros([a + b for a, b in zip(array.shape, lacking, strict=True)], array.dtype)
        padded[tuple(map(slice, array.shape))] = array
        return padded

    live = np.arange(steps, dtype=np.int32)[:, None] < rows_last(evidence.lengths, lanes)
    codes, soft, uniforms = (
        rows_last(x, lanes, steps)
        for x in (evidence.codes.astype(np.int32), evidence.soft, uniforms)
    )
    inputs, first = StepInputs(codes, soft, live, uniforms), None
    later = StepInputs(*[x[skip:].reshape(segments, length, *x.shape[1:]) for x in inputs])
    if skip:
        first = StepInputs(*[x[0] for x in inputs])
        if evidence.resumed is not None:
            first = first._replace(live=first.live & ~rows_last(evidence.resumed, lanes))
    start = evidence.start and each(lambda x: rows_last(x, lanes), evidence.start)
    weights = np.ones(len(evidence.codes)) if evidence.weights is None else evidence.weights
    return SequenceBlock(
        values, first, later, start, rows_last(log_least, lanes), rows_last(weights, lanes)
    )


def by_sequence(first: Array | None, later: Array) -> list[Array]:
    """A block's results for step 0, if any, and for the later steps, each (rows, steps, entries).

    Args:
        first: (entries, rows).
        later: (segments, length, entries, rows).
    """
    later = later.reshape(later.shape[0] * later.shape[1], *later.shape[2:])
    parts = [later] if first is None else [first[None], later]
    return [part.transpose(2, 0, 1) for part in parts]
