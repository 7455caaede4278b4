"""What the engine is given beside a graph, and what it gives back."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from jaxshield.tracing import Array, Table, is_traced, namespace

Scope = tuple[int, ...]


class Factor(NamedTuple):
    """A table with one axis for each variable in `scope`."""

    scope: Scope
    table: Table
    conditional: bool = False
    """The table sums to 1 over its last variable, so it drops out where nothing needs that one."""


@dataclass(frozen=True, eq=False)
class IndicatorForm:
    """A function of some variables, as factors over a yes/no variable for each of their states.

    Attributes:
        sizes: a 2 for each state of each variable in turn, and then the sizes of any helper
            variables.
        factors: their product is 0 unless each variable has exactly one indicator in state 1.
        cost: roughly the multiply-adds of a pass over this form.
        rival: the same for the function's usual form, over the variables themselves.
    """

    sizes: tuple[int, ...]
    factors: tuple[Factor, ...]
    cost: float
    rival: float


class Recast(NamedTuple):
    """An `IndicatorForm`, applied to these variables of a graph."""

    form: IndicatorForm
    variables: Scope


class Replaceable(Factor):
    """A factor that a `Recast` can replace, together with all the others that name the same one."""

    recast: Recast | None = None
    """None in a copy from `_replace`, whose variables may have other numbers."""


class RowFactors(NamedTuple):
    """Soft evidence: factors of one shape whose tables differ from row to row."""

    scopes: tuple[Scope, ...]
    table: Array
    """(rows, scopes, *shape)."""
    log: bool = False
    """The table holds logarithms."""

    @staticmethod
    def of(scope: Scope, table: Array, log: bool = False) -> "RowFactors":
        """One such factor, from its table (rows, *shape)."""
        return RowFactors((scope,), table[:, None], log)

    @property
    def entries(self) -> Array:
        """(rows, entries)."""
        return self.table.reshape(len(self.table), math.prod(self.table.shape[1:]))


class Rows(NamedTuple):
    """A table of evidence, with a row for each case."""

    columns: Scope
    """The variable of each column of `codes`."""
    codes: Array
    """State positions, (rows, columns), with -1 for a blank."""
    soft: tuple[RowFactors, ...] = ()
    weights: Array | None = None
    """What each row counts for in a sum of derivatives."""
    seeds: Array | None = None
    """For sampling: two random 32-bit words for each row, (rows, 2)."""
    draws: int = 1
    """For sampling: how many samples each row gets."""
    complete: frozenset[int] | None = None
    """For traced codes: the columns without blanks, if that is known."""

    @property
    def length(self) -> int:
        return self.codes.shape[0]

    @property
    def weighting(self) -> Array:
        """The weights, which are all 1 if none were given."""
        return np.ones(self.length) if self.weights is None else self.weights

    @property
    def soft_scopes(self) -> tuple[Scope, ...]:
        return tuple([scope for block in self.soft for scope in block.scopes])

    @property
    def traced(self) -> bool:
        return any(map(is_traced, [self.codes, self.seeds, *[block.table for block in self.soft]]))

    def take(self, rows: slice | list[int] | np.ndarray) -> "Rows":
        """The rows chosen by a slice or an array of positions."""
        soft = tuple([block._replace(table=block.table[rows]) for block in self.soft])
        weights, seeds = (None if x is None else x[rows] for x in (self.weights, self.seeds))
        return Rows(self.columns, self.codes[rows], soft, weights, seeds, self.draws, self.complete)

    def soft_entries(self) -> Array:
        """The entries of all soft factors side by side, (rows, entries)."""
        parts = [block.entries for block in self.soft] or [np.zeros((self.length, 0))]
        return parts[0] if len(parts) == 1 else namespace(*parts).concatenate(parts, axis=1)


NO_EVIDENCE = Rows((), np.zeros((1, 0), np.int32))


@dataclass(frozen=True)
class Task:
    """What to compute beside each row's log mass, which is ln of the sum over all joint states.

    - "marginals": the normalised table over each scope in `outputs`.
    - "derivatives": the gradient of the rows' weighted log masses by every table entry. Where an
      entry is 0 it is only right if `at_zeros` is set, which gives up sparsity.
    - "max": the best states of the variables in `outputs`, all others summed out. The mass is then
      that of those states.
    - "sample": states of the variables in `outputs`, drawn from the posterior.
    """

    kind: Literal["marginals", "derivatives", "max", "sample"]
    outputs: tuple[Scope, ...] = ()
    at_zeros: bool = False
    skip_barren: bool = False
    """For derivatives: give 0 for the conditional tables that no evidence depends on."""

    def entries(self, sizes: Sequence[int]) -> int:
        """The length of one row's marginals or states, for variables of these sizes."""
        if self.kind != "marginals":
            return len(self.outputs)
        return sum([math.prod(map(sizes.__getitem__, scope)) for scope in self.outputs])

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind, self.outputs, self.at_zeros))

    def __hash__(self) -> int:
        return self._hash


MASS = Task("marginals")
"""The task that computes each row's mass alone."""


class Result(NamedTuple):
    """What a `Task` gives for some rows."""

    log_mass: Array
    """(rows,). -inf where a row is impossible, and its values are then meaningless."""
    values: Array
    """Marginals end to end, (entries, rows); states, (outputs * draws, rows); or derivatives, laid
    out like `FactorGraph.values`."""
