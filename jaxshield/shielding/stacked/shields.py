"""f, its zeros and any anti-networks for all problems of a stack, in chunks of problems."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxshield.segments import chunk_slices
from jaxshield.shielding.groups.base import Base
from jaxshield.shielding.groups.gadget import ShieldForm
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.stacked.normalisers import log_f_of, unshieldable
from jaxshield.shielding.stacked.tables import TableStack

if TYPE_CHECKING:
    from jaxshield.shielding.fitted import AntiNetworks

_CHUNK_ENTRIES = 2**23
"""The entries of tables and of f, over all problems, that one chunk may have."""
_MOST_KEPT = 64
"""Shield states, up to which each problem's f is kept. A larger one is computed again on demand."""


class _GroupArrays(NamedTuple):
    """What is kept of one group in one chunk."""

    log_f: np.ndarray | None
    """(problems, shield states), or None if it was too large to keep."""
    fits: "AntiNetworks | None"
    varies: bool
    """Whether the group differs among the problems. If not, its arrays have a single row."""


class StackedShields:
    """f, its zeros and any anti-networks for all problems of a stack.

    Args:
        fit: finds anti-networks for a group and its `log_f`, if they are wanted.
    """

    def __init__(
        self, stack: TableStack, fit: "Callable[[Problem, np.ndarray], AntiNetworks] | None"
    ) -> None:
        self._stack, self._fit, self._chunks = stack, fit, list[list[_GroupArrays]]()
        entries = sum(table[0].size for table in stack.tables.values())
        entries += sum(problem.volume for problem in Base.of(stack.net).problems)
        # Chunks are of one length, so that they share their compiled code.
        self._length = math.ceil(
            stack.problems / math.ceil(stack.problems * entries / _CHUNK_ENTRIES)
        )

    def chunks(self, careful: bool) -> Iterator[tuple[slice, list[np.ndarray], np.ndarray]]:
        """Compute all chunks in turn. Must be run to its end before `base` or `fitted_forms`.

        Args:
            careful: also doubt the problems whose products of entries could underflow.

        Yields:
            The chunk's problems; the errors of each fitted group, (problems,); and a mask of the
            doubtful problems, which may have no shield and must be tried on their own.
        """
        base, count = Base.of(self._stack.net), self._stack.problems
        for rows in chunk_slices(count, self._length):
            tables = {node: stack[rows] for node, stack in self._stack.tables.items()}
            found = [log_f_of(problem, tables) for problem in base.problems]
            doubtful = unshieldable(base, tables, [log_f for log_f, _ in found])
            groups: list[_GroupArrays] = []
            for number, (log_f, extreme) in enumerate(found):
                problem = base.problems[number]
                varies = not tables.keys().isdisjoint(base.groups[number].members)
                if rows.start and not varies:
                    groups.append(self._chunks[0][number])
                else:
                    fits = self._fit and self._fit(problem, log_f)
                    kept = log_f if problem.volume <= _MOST_KEPT else None
                    groups.append(_GroupArrays(kept, fits, varies))
                doubtful |= extreme & careful
                doubtful |= fits.failed if (fits := groups[-1].fits) else False
            self._chunks.append(groups)
            yield rows, [group.fits.errors for group in groups if group.fits], doubtful

    def base(self, number: int) -> Base:
        """The network of one problem, with f filled in where it was kept."""
        base = Base.of(self._stack.network(number))
        for problem, (group, row) in zip(base.problems, self._groups(number), strict=True):
            if group.log_f is not None:
                vars(problem)["log_f"] = group.log_f[row].reshape(problem.shape).copy()
        return base

    def fitted_forms(self, number: int, base: Base) -> list[ShieldForm]:
        """The anti-networks of one problem, which has this `base`."""
        pairs = zip(base.problems, self._groups(number), strict=True)
        return [group.fits.form(row, problem) for problem, (group, row) in pairs if group.fits]

    def _groups(self, number: int) -> list[tuple[_GroupArrays, int]]:
        """For one problem, each group's arrays and the problem's row in them."""
        chunk, row = divmod(number, self._length)
        return [(group, row * group.varies) for group in self._chunks[chunk]]
