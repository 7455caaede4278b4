"""A table of cases, split into parts that one schedule solves, and their answers joined again."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.runtime.cache import Cache
from jaxshield.engine.runtime.chunks import merge_repeats, rows_by_pattern
from jaxshield.engine.runtime.machine import default_limit, this_machine
from jaxshield.engine.seen import always_seen, ever_seen, with_columns
from jaxshield.engine.types import Rows
from jaxshield.errors import EvidenceError, Intractable, OptionError, TooLarge, listing
from jaxshield.inference.decisions.expectation import Expectations
from jaxshield.inference.decisions.relevance import EvidencePattern
from jaxshield.inference.decisions.schedule import DecisionSchedule
from jaxshield.inference.decisions.solution import Solution
from jaxshield.lowering.diagrams import LoweredDiagram
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.tracing import Array, is_traced, namespace

_BYTES = 40
"""Bytes for each entry of a stage: its tables, and their copies while it runs."""
_ENTRIES_A_PLAN = 2**16
"""How many entries of a stage take as long to compute as planning one more pattern of blanks."""
_FEW_PATTERNS = 256
"""The most patterns of blanks that are solved apart in the hope that each is soluble."""
_MOST_AT_ONCE = 2**24
"""The most entries of a stage, over all the rows of one part."""


class SolvedRows(NamedTuple):
    """A table of cases, solved in parts."""

    parts: list[Solution]
    places: np.ndarray | None
    """Each row's position among the parts' rows end to end, or None if they are in order."""

    def joined(self, tables: Sequence[Array]) -> Array:
        """A table for each part, (..., its rows or 1), joined into one of (rows, ...)."""
        xp = namespace(*tables)
        filled = [
            xp.moveaxis(xp.broadcast_to(table, (*table.shape[:-1], part.length)), -1, 0)
            for part, table in zip(self.parts, tables, strict=True)
        ]
        whole = xp.concatenate(filled)
        return whole if self.places is None else whole[self.places]

    @property
    def length(self) -> int:
        return sum(part.length for part in self.parts) if self.places is None else len(self.places)


class _Schedules(NamedTuple):
    """How to solve one pattern of evidence."""

    schedule: DecisionSchedule
    committed: DecisionSchedule | None
    """The exact stages for its unsolved decisions, if it has any and they fit in memory."""
    entries: int
    """Roughly how many numbers one row takes in the largest stage of either."""


class DiagramSolver:
    """Solves rows of evidence on one lowered diagram."""

    def __init__(
        self, model: InfluenceDiagram, lowered: LoweredDiagram, memory: str, options: Options
    ) -> None:
        self.lowered, self.memory, self.traced = lowered, memory, model.traced
        # In float32, a small risk of violating a constraint could underflow to none.
        self.options = options if options.dtype == "float64" else replace(options, dtype="float64")
        self._limit = options.memory_limit or default_limit()
        key = "schedules", memory, bool(lowered.conditions)
        self._plans: Cache[_Schedules] = (
            Cache(1) if model.traced else model.memo.setdefault(key, Cache(64))
        )

    def solve(self, rows: Rows) -> SolvedRows:
        """Solve all rows. Repeated ones are solved once, and an empty table as one blank case."""
        if uncertain := [v for (v,) in rows.soft_scopes if v in self.lowered.information]:
            raise EvidenceError(
                f"The decision {self.lowered.names[uncertain[0]]!r} has uncertain evidence. Give "
                "the choice that was made, or leave it blank. To rule out options, use a "
                "constraint."
            )
        if not rows.length:
            batch = self.solve(Rows((), np.zeros((1, 0), np.int8)))
            return batch._replace(places=np.zeros(0, int))
        distinct = None
        if rows.length > 1 and not rows.traced:
            rows, distinct = merge_repeats(rows, 0.9)
        groups = list(self._groups(rows, np.arange(rows.length)))
        kept = sum(8 * len(group) * self._plan(seen).entries for group, seen in groups)
        if rows.length > 1 and kept > this_machine().free:
            raise TooLarge(
                f"The policies for these rows take about {kept:.3g} bytes, more than is free. Pass "
                "fewer rows at a time, or observe more of what the decisions know."
            )
        parts = [self._part(rows if len(groups) == 1 else rows.take(g), s) for g, s in groups]
        if len(groups) == 1:
            return SolvedRows(parts, distinct)
        places = np.concatenate([group for group, _ in groups]).argsort()
        return SolvedRows(parts, places if distinct is None else places[distinct])

    def _groups(
        self, rows: Rows, numbers: np.ndarray
    ) -> Iterator[tuple[np.ndarray, EvidencePattern]]:
        """The rows' numbers in groups that one schedule solves, and that fit in memory."""
        seen = self._seen(rows)
        if len(patterns := self._patterns(rows, seen)) > 1:
            for pattern in patterns:
                yield from self._groups(rows.take(pattern), numbers[pattern])
            return
        self._check_size(seen)
        step = max(int(min(_MOST_AT_ONCE, self._limit / _BYTES) // self._plan(seen).entries), 1)
        step = len(numbers) if rows.traced or self.traced else step
        yield from [(numbers[n : n + step], seen) for n in range(0, len(numbers), step)]

    def _patterns(self, rows: Rows, seen: EvidencePattern) -> list[np.ndarray]:
        """The rows' numbers by their patterns of blanks, if they are to be solved apart.

        They must be if they differ in which decisions are taken. They also are if that may make the
        diagram soluble, or saves more work than the further plans cost.
        """
        information = self.lowered.information
        if is_traced(rows.codes) or seen.uncertain.isdisjoint(rows.columns):
            return []
        if not seen.uncertain.isdisjoint(information):
            return rows_by_pattern(with_columns(rows, information))
        plan = self._plan(seen)
        # The diagram may be soluble given what a row observes, though not with those as blanks.
        if plan.schedule.unsolved and len(patterns := rows_by_pattern(rows)) <= _FEW_PATTERNS:
            return patterns
        # A blank in what a decision knows costs an axis in all the rows that are solved with it.
        affordable = rows.length * plan.entries / _ENTRIES_A_PLAN
        if _BYTES * plan.entries > self._limit:
            affordable = rows.length
        if affordable < 2:
            return []
        patterns = rows_by_pattern(with_columns(rows, set().union(*information.values())))
        return patterns if len(patterns) <= affordable else []

    def _seen(self, rows: Rows) -> EvidencePattern:
        """Which variables all these rows observe, and which have blanks or likelihoods."""
        sliced = always_seen(rows).union(self.lowered.fixed)
        if is_traced(rows.codes):  # Which decisions are taken must be known before the codes are.
            sliced = sliced.union(filter(self.lowered.information.__contains__, rows.columns))
        soft = [variable for (variable,) in rows.soft_scopes]
        return EvidencePattern(sliced, (ever_seen(rows) - sliced).union(soft))

    def _plan(self, seen: EvidencePattern) -> _Schedules:
        def make() -> _Schedules:
            self._refuse_effects(seen)
            schedule = DecisionSchedule(self.lowered, seen, self.memory)
            rest = schedule.committed() if schedule.unsolved else None
            if rest is not None and _BYTES * rest.entries > self._limit:
                rest = None
            return _Schedules(schedule, rest, max(schedule.entries, rest.entries if rest else 0))

        return self._plans.fetch((seen, self.options.memory_limit), make)

    def _refuse_effects(self, seen: EvidencePattern) -> None:
        """Refuse evidence that a decision not yet taken would cause."""
        lowered = self.lowered
        observed = sorted((seen.sliced | seen.uncertain).difference(lowered.conditions))
        for decision in lowered.above(observed).intersection(lowered.information) - seen.sliced:
            effects = lowered.named([v for v in observed if decision in lowered.above([v])])
            name = lowered.names[decision]
            raise EvidenceError(
                f"There is evidence on {listing(effects)}, which the decision {name!r} would cause "
                f"or change, but that is not yet taken. Give the choice made for {name!r} too, or "
                "leave that evidence out."
            )

    def _check_size(self, seen: EvidencePattern) -> None:
        """Refuse a pattern whose largest stage does not fit in memory for one row."""
        schedule, _, entries = self._plan(seen)
        if _BYTES * entries > self._limit:
            stages = [*schedule.stages, *schedule.improvements()]
            stage = max(stages, key=lambda stage: stage.request.entries)
            raise Intractable(
                f"The policy of {self.lowered.names[stage.decision]!r} depends on "
                f"{len(stage.given)} nodes ({listing(self.lowered.named(stage.given), 6)}). It "
                f"needs 2^{(_BYTES * entries).bit_length()} bytes, and the limit is "
                f"{self._limit:.3g}.",
                ["memory_limit"],
            )

    def _part(self, rows: Rows, seen: EvidencePattern) -> Solution:
        """Solve rows of one pattern: exactly if that fits, or else one policy at a time."""
        schedule, rest, _ = self._plan(seen)
        expectations = Expectations(self.lowered, rows, seen, self.options)
        traced = self.traced or rows.traced
        if rest is not None:
            with suppress(TooLarge):
                return Solution(expectations, schedule, rest)
        if schedule.unsolved and traced:
            names = listing(self.lowered.named(list(schedule.unsolved)), 6)
            raise OptionError(
                f"The policies of {names} can only be improved one at a time, which cannot run "
                "under jax.jit, vmap or grad. Call decide outside, or give these decisions more of "
                "the earlier nodes as parents."
            )
        return Solution(expectations, schedule, None)
