"""Sharing rows among the processes of `jax.distributed`."""

from collections.abc import Callable

import jax
import numpy as np

from jaxshield.engine.types import Result, Rows
from jaxshield.modes import own_settings


def share_rows(rows: Rows, summed: bool, run: Callable[[Rows], Result]) -> Result:
    """Run this process's share of the rows, and gather the result of all on every process.

    Args:
        summed: the values are derivatives, which are added up and not put side by side.
    """
    from jax.experimental.multihost_utils import process_allgather

    processes, total = jax.process_count(), rows.length
    if total < processes:
        return run(rows)
    each = -(-total // processes)
    numbers = np.arange(each) + each * jax.process_index()
    # All shares have one length. Past the end the last row stands in, and counts for nothing.
    share = rows.take(np.minimum(numbers, total - 1))
    if summed:
        share = share._replace(weights=share.weighting * (numbers < total))
    result = run(share)
    with own_settings():
        log_mass, values = process_allgather(tuple(result))
    values = values.sum(axis=0) if summed else np.hstack(list(values))[:, :total]
    return Result(log_mass.ravel()[:total], values)
