"""Evidence over time as the arrays that a scan takes."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshield.engine.solve import scale_soft
from jaxshield.engine.types import Scope
from jaxshield.evidence.cases import BLANK
from jaxshield.evidence.observations import Observations
from jaxshield.evidence.sequence_encoding import ObservedSequences, steps_as_rows
from jaxshield.inference.rows import rows_of
from jaxshield.reductions import by_column
from jaxshield.tracing import Array, is_traced, namespace


class StepEvidence(NamedTuple):
    """Codes and likelihoods for each sequence and step. Past a sequence's end all is blank.

    Attributes:
        columns: the node of each column of the codes.
        codes: state positions, (sequences, steps, columns), with -1 for a blank.
        lengths: the number of steps in each sequence, (sequences,).
        uncertain: the node of each likelihood.
        logs: for each likelihood, whether it is held as logarithms.
        soft: the likelihoods side by side, (sequences, steps, entries), each scaled to a maximum of
            1.
        log_scale: ln of the product of those scales over all steps, (sequences,).
        complete: the nodes whose columns are known to have no blanks.
    """

    columns: Scope
    codes: Array
    lengths: Array
    uncertain: Scope
    logs: tuple[bool, ...]
    soft: Array
    log_scale: Array
    complete: frozenset[int]

    @staticmethod
    def of(seen: ObservedSequences, traced: bool) -> "StepEvidence":
        """The arrays for checked evidence.

        With `traced`, a likelihood with entries too small for JAX's precision becomes logarithms.
        """
        (count, steps), columns, codes = seen.codes.shape[:2], seen.columns, seen.codes
        flat = {key: steps_as_rows(x, 2) for key, x in seen.likelihoods.items()}
        rows = rows_of(Observations((), np.zeros((count * steps, 0), np.int8), False, flat))
        rows, scales = scale_soft(rows, np.zeros(count * steps if flat else 0))
        blocks, tiny = list(rows.soft), np.finfo(jnp.result_type(float)).tiny
        for number, (_, table, log) in enumerate(blocks if traced else ()):
            if not (log or is_traced(table)) and table.min(where=table > 0, initial=1) < tiny:
                with np.errstate(divide="ignore"):
                    blocks[number] = blocks[number]._replace(table=np.log(table), log=True)
        soft = rows._replace(soft=tuple(blocks)).soft_entries()
        complete = frozenset[int]()
        if not is_traced(codes):
            seen_steps = np.full(len(columns), seen.lengths.sum())
            if codes.min(initial=0) < 0:
                observed = (codes >= 0).reshape(count * steps, len(columns))
                seen_steps = by_column(np.add, observed)
            complete = frozenset(np.compress(seen_steps == seen.lengths.sum(), columns).tolist())
            if not seen_steps.all():  # A column of blanks is no evidence.
                columns = tuple(np.compress(seen_steps, columns).tolist())
                codes = codes[..., seen_steps > 0]
        return StepEvidence(
            columns,
            codes,
            seen.lengths,
            tuple([node for (node,) in rows.soft_scopes]),
            tuple([block.log for block in blocks for _ in block.scopes]),
            soft.reshape(count, steps, soft.shape[1]),
            namespace(scales).reshape(scales, (count, steps * bool(flat))).sum(axis=1),
            complete.intersection(columns),
        )

    def shifted(self, rows: np.ndarray, offsets: Array, most: int, sizes: Scope) -> "StepEvidence":
        """The sequences `rows` in that order, each with `offsets` blank steps put in front.

        The row -1 is a sequence without steps. `most` is a concrete bound on the offsets, by which
        the axis of steps grows.
        """
        steps = np.arange(self.codes.shape[1] + most) - offsets[:, None]
        kept = (rows >= 0)[:, None] & (steps >= 0) & (steps < self.codes.shape[1])
        neutral = 1.0 - np.repeat(self.logs, [sizes[node] for node in self.uncertain])

        def move(array: Array, fill: Array) -> Array:
            xp = namespace(array, offsets)
            array = xp.pad(array, [(0, 1), (0, 1), (0, 0)])
            return xp.where(kept[..., None], array[rows[:, None], xp.where(kept, steps, -1)], fill)

        return self._replace(
            codes=move(self.codes.astype(np.int32), np.array(BLANK, np.int32)),
            soft=move(self.soft, neutral),
            lengths=namespace(self.lengths).append(self.lengths, 0)[rows] + offsets,
            log_scale=namespace(self.log_scale).append(self.log_scale, 0)[rows],
        )

    def valid(self, sizes: Scope) -> Array | bool:
        """Which sequences have their codes and lengths in range. Only traced ones may not."""
        if not is_traced(self.codes):
            return True
        limits = np.array([sizes[node] for node in self.columns], np.int32)
        lowest = BLANK if self.codes.dtype.kind == "i" else 0
        fine = ((self.codes >= lowest) & (self.codes < limits)).all(axis=(1, 2))
        return fine & (self.lengths >= 0) & (self.lengths <= self.codes.shape[1])
