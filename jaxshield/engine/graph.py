"""A product of factors, held as a static structure and one vector of values."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from jaxshield.engine.headroom import headroom_of
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.types import Factor, Recast, Replaceable, Scope
from jaxshield.packing import unpack
from jaxshield.tracing import (
    Array,
    Packed,
    Part,
    SameArray,
    Table,
    concrete,
    constant,
    is_subnormal,
    is_traced,
    namespace,
)

_TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class GraphStructure:
    """The part of a factor graph that plans and compiled code depend on: shapes, and zeros.

    Attributes:
        sizes: the number of states of each variable.
        scopes, conditional: those of each `Factor`.
        fixed: pairs (variable, state) that hold in every row.
        observable, headroom: as for `FactorGraph`.
        starts: where each factor's table begins among the values. Factors can share a table.
        zeros: a bit for each value, set where it is 0.
        length: the number of values. The first `traced` of them are JAX tracers, and the first
            `logs` of those are logarithms.
        recasts: the forms over indicators, each with the numbers of the factors that it can
            replace.
    """

    sizes: tuple[int, ...]
    scopes: tuple[Scope, ...]
    conditional: tuple[bool, ...]
    fixed: tuple[tuple[int, int], ...]
    observable: int
    headroom: float
    starts: tuple[int, ...]
    zeros: bytes
    length: int
    traced: int
    logs: int
    recasts: tuple[tuple[Recast, Scope], ...] = ()

    @cached_property
    def _hash(self) -> int:
        return hash((self.scopes, self.zeros))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def nonzero(self) -> np.ndarray:
        """For each value, whether it can be other than 0, (length,)."""
        return np.unpackbits(np.frombuffer(self.zeros, np.uint8), count=self.length) == 0

    @cached_property
    def start_array(self) -> np.ndarray:
        return np.array(self.starts, int)

    @cached_property
    def spans(self) -> list[tuple[slice, list[int]]]:
        """The `span` of every factor."""
        return list(map(self.span, range(len(self.scopes))))

    @cached_property
    def _spans(self) -> dict[int, tuple[slice, list[int]]]:
        return {}

    def span(self, factor: int) -> tuple[slice, list[int]]:
        """The place of a factor's table among the values, and its shape."""
        if (span := self._spans.get(factor)) is None:
            start, shape = self.starts[factor], [self.sizes[v] for v in self.scopes[factor]]
            span = self._spans[factor] = slice(start, start + math.prod(shape)), shape
        return span

    def part(self, values: SameArray, factor: int) -> SameArray:
        """One factor's table, as a view of an array that is laid out like `FactorGraph.values`."""
        span, shape = self.span(factor)
        return values[span].reshape(shape)

    def reduce(self, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Each factor's `part` of such an array, reduced to one number by `ufunc`, (factors,)."""
        starts, factors = np.unique(self.start_array, return_inverse=True)
        return ufunc.reduceat(values, starts)[factors]


class FactorGraph:
    """A product of factors over the variables 0, 1, ..., times exp(`log_scale`).

    The check for underflow needs two bounds from the caller: no entry is above 1, and no sum over a
    product of some of the factors is above exp(`headroom`). The tables of a Bayesian network meet
    them with a headroom of 0, also with further factors that are at most 1. For other factors,
    `FactorGraph.of_any` rescales the tables and works out the headroom.

    Args:
        sizes: the number of states of each variable. Each must occur in some factor.
        factors: with float64 NumPy arrays, tracers, or parts of packed tracers.
        fixed: `{variable: state}` that holds in every row.
        observable: evidence is expected on the variables below this number. By default on all.
        share: factors whose tables are the same object share their values, and so their derivative.

    Attributes:
        values: all tables end to end, and then a 1. In place of a tracer's entry stands a 1, or a 0
            if it is known to be 0.
        traced: the vectors that hold the traced entries, which come first among the values.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        factors: Iterable[Factor],
        fixed: Mapping[int, int] | None = None,
        *,
        observable: int | None = None,
        log_scale: Array | float = 0.0,
        headroom: float = 0.0,
        share: bool = True,
    ) -> None:
        self.factors = tuple(factors)
        values, starts, traced = _pack([factor.table for factor in self.factors], share)
        structure = GraphStructure(
            tuple(sizes),
            tuple([factor.scope for factor in self.factors]),
            tuple([factor.conditional for factor in self.factors]),
            tuple((fixed or {}).items()),
            len(sizes) if observable is None else observable,
            headroom,
            starts,
            np.packbits(values == 0).tobytes(),
            len(values),
            sum(len(packed.vector) for packed in traced),
            sum(len(packed.vector) for packed in traced if packed.log),
            _recasts(self.factors) if Replaceable in map(type, self.factors) else (),
        )
        self._set(structure, values, log_scale, traced)

    def _set(
        self,
        structure: GraphStructure,
        values: np.ndarray,
        log_scale: Array | float,
        traced: list[Packed],
    ) -> None:
        self.structure, self.values, self.log_scale = structure, values, log_scale
        self.sizes, self.fixed, self.traced = structure.sizes, dict(structure.fixed), traced
        self.observable, self.headroom = structure.observable, structure.headroom
        self.memo: Cache[Any] = Cache(64)
        """What was derived from these values, such as their copy on a device."""

    @classmethod
    def of_any(cls, sizes: Sequence[int], factors: Iterable[Factor]) -> "FactorGraph":
        """The graph of any non-negative factors, which keep their positions and are rescaled."""
        scaled, log_scale = scale_factors(factors)
        used = {variable for factor in scaled for variable in factor.scope}
        scaled += [Factor((v,), np.ones(size)) for v, size in enumerate(sizes) if v not in used]
        headroom = headroom_of(sizes, [(scope, unpack(table)) for scope, table, _ in scaled])
        return cls(sizes, scaled, log_scale=log_scale, headroom=headroom)

    @classmethod
    def of_values(
        cls, like: GraphStructure, values: np.ndarray, log_scale: Array | float = 0.0
    ) -> "FactorGraph":
        """The graph with these concrete values in the shapes of `like`."""
        graph, zeros = cls.__new__(cls), np.packbits(values == 0).tobytes()
        same = zeros == like.zeros and not like.traced
        graph._set(
            like if same else replace(like, zeros=zeros, traced=0, logs=0), values, log_scale, []
        )
        return graph

    def unshared(self) -> "FactorGraph":
        """The same graph with no table shared, so that each factor has a derivative of its own."""
        if len(set(self.structure.starts)) == len(self.structure.starts):
            return self
        return FactorGraph(
            self.sizes,
            self.factors,
            self.fixed,
            observable=self.observable,
            log_scale=self.log_scale,
            headroom=self.headroom,
            share=False,
        )

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        """The factors as given. In a graph from `of_values` they are views of `values`."""
        structure = self.structure
        tables = [structure.part(self.values, factor) for factor in range(len(structure.scopes))]
        return tuple(map(Factor, structure.scopes, tables, structure.conditional))

    @cached_property
    def log_least(self) -> float:
        """A lower bound on ln of any product of entries, one from each factor, that is not 0."""
        least = self.structure.reduce(np.minimum, np.where(self.values > 0, self.values, 1))
        return -math.inf if self.traced else float(np.log(least).sum())


def _recasts(factors: Sequence[Factor]) -> tuple[tuple[Recast, Scope], ...]:
    """Each `Recast` that the factors name, with the numbers of the factors that name it."""
    found: dict[Recast, list[int]] = {}
    for number, factor in enumerate(factors):
        if isinstance(factor, Replaceable) and factor.recast:
            found.setdefault(factor.recast, []).append(number)
    return tuple([(recast, tuple(numbers)) for recast, numbers in found.items()])


def _pack(tables: list[Table], share: bool) -> tuple[np.ndarray, tuple[int, ...], list[Packed]]:
    """The vector of values, the start of each table in it, and the traced vectors."""
    sources = [table.packed if isinstance(table, Part) else table for table in tables]
    traced: dict[int, Packed] = {}
    for source in sources:
        if isinstance(source, Packed):
            traced[id(source)] = source
        elif is_traced(source) and id(source) not in traced:
            traced[id(source)] = Packed(source.ravel())
    # Vectors of logarithms come first, as `GraphStructure.logs` says.
    traced = dict(sorted(traced.items(), key=lambda item: not item[1].log))
    pieces, place, length, starts = [], {}, 0, []
    for key, packed in traced.items():
        pieces.append(np.ones(len(packed.vector)) if packed.nonzero is None else packed.nonzero)
        place[key], length = length, length + len(packed.vector)
    for table, source in zip(tables, sources, strict=True):
        if (key := id(source)) not in place or not (share or key in traced):
            pieces.append(concrete(table).ravel())
            place[key], length = length, length + table.size
        starts.append(place[key] + (table.start if isinstance(table, Part) else 0))
    return np.concatenate([*pieces, np.ones(1)]), tuple(starts), list(traced.values())


def scale_factors(factors: Iterable[Factor]) -> tuple[list[Factor], Array | float]:
    """The factors scaled by `scale_to_one`, and ln of the product of their scales.

    If a table's smallest entries would underflow when scaled, it is replaced by three copies of its
    cube root. One keeps the factor's position, and two are added at the end.
    """
    scaled, further, log_scale = [], [], 0.0
    for scope, given, _ in factors:
        table, log_top = scale_to_one(given := unpack(given))
        if underflows(given, table):
            table, _ = scale_to_one(np.cbrt(given))
            further += [Factor(scope, table)] * 2
        scaled.append(Factor(scope, table))
        log_scale = log_scale + log_top
    return scaled + further, log_scale


def underflows(given: Array, scaled: Array) -> bool:
    """Whether a concrete table has lost digits in being scaled."""
    return not is_traced(scaled) and bool(((scaled < _TINY) & (given > 0)).any())


def scale_to_one(table: Array, keep: int = 0) -> tuple[Array, Array]:
    """A table divided by its largest entry, and ln of that entry.

    A negative traced entry becomes NaN. So does a traced table with an entry that would underflow
    when scaled, unless `keep` is above 0. That table is then left unscaled, and the kernel runs its
    row with exponents.

    Args:
        keep: the number of leading axes, such as that of the rows, whose tables are scaled
            separately. The logarithms have the shape of these axes.
    """
    xp = namespace(table)
    axes = tuple(range(keep, table.ndim))
    top = constant(table).max(axis=axes, keepdims=True, initial=0)
    top = xp.where(top > 0, top, 1.0)
    scaled = xp.asarray(table / top)
    if is_traced(table):
        lost = ((scaled == 0) & ((table > 0) | is_subnormal(table))).any(axis=axes, keepdims=True)
        scaled = xp.where(lost, table if keep else np.nan, scaled)
        scaled, top = xp.where(table < 0, np.nan, scaled), xp.where(lost, 1, top)
    return scaled, xp.log(top).reshape(table.shape[:keep])
