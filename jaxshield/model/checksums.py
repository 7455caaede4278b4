"""Checksums of tables, which detect an edit but tolerate the rounding of another tool.

Each run of 64 entries p[k] has the complex checksum sum(ln p[k] * exp(i k g)), where g is the
golden angle. Logarithms make the test relative, as a shield's error is. The differing phases keep
opposite changes, or two entries that swap places, from cancelling.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.segments import starts_of
from jaxshield.tracing import Array, namespace

_RUN = 64
"""The entries that share one checksum."""
_ANGLES = np.arange(_RUN) * np.pi * (3 - math.sqrt(5))
_TURNS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
"""(_RUN, 2): the real and the imaginary part of exp(i k g)."""

_ROUNDING = 1e-5
"""The relative change of an entry that is put down to rounding. Some tools keep six digits."""


def length(table: Array) -> int:
    """The number of reals in the checksums of a table."""
    return 2 * math.ceil(table.size / _RUN)


def checksums(tables: Sequence[np.ndarray]) -> list[tuple[float, ...]]:
    """For each table, the real and the imaginary part of the checksum of each run."""
    sums = iter(_sums(tables)[0].round(7).ravel().tolist())
    return [tuple([next(sums) for _ in range(length(table))]) for table in tables]


def unchanged(tables: Sequence[Array], recorded: Sequence[tuple[float, ...]]) -> Array:
    """For each table, whether it has its recorded checksums, which must be of its `length`."""
    sums, slack = _sums(tables)
    wrong = ~(abs(sums - np.concatenate(recorded).reshape(-1, 2)).max(axis=1) <= slack)
    return _add_runs(1 * wrong, np.array([len(reals) // 2 for reals in recorded])) == 0


def _sums(tables: Sequence[Array]) -> tuple[Array, Array]:
    """The checksums of all runs, (runs, 2), and how far rounding can move each."""
    xp = namespace(*tables)
    # A concrete entry may be too small for the precision of the traced ones, but its log is not.
    logs = xp.concatenate([_logs(table) for table in tables])
    places = np.concatenate([np.arange(table.size) % _RUN for table in tables])
    runs = np.diff(np.flatnonzero(places == 0), append=len(places))
    arithmetic = 4 * np.finfo(logs.dtype).eps * _add_runs(abs(logs), runs)
    return _add_runs(logs[:, None] * _TURNS[places], runs), _ROUNDING * np.sqrt(runs) + arithmetic


def _logs(table: Array) -> Array:
    """ln of the entries as a vector, with 1 in place of ln 0. No probability has that logarithm."""
    xp = namespace(table)
    return xp.log(xp.where(table == 0, np.e, table)).ravel()


def _add_runs(values: Array, runs: np.ndarray) -> Array:
    """The sums of consecutive segments of `values`, whose lengths are `runs`."""
    if namespace(values) is np:
        return np.add.reduceat(values, starts_of(runs))
    owners = jnp.repeat(jnp.arange(len(runs)), runs, total_repeat_length=len(values))
    return jax.ops.segment_sum(values, owners, len(runs), indices_are_sorted=True)
