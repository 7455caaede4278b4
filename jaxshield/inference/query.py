"""What all queries share: checking the arguments, lowering the model, and impossible rows."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import DEFAULTS, Options
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.types import MASS, NO_EVIDENCE, Result, Rows, Task
from jaxshield.errors import (
    Intractable,
    ModelError,
    OptionError,
    TooLarge,
    check_choice,
    unrolled,
    way_to_network,
)
from jaxshield.evidence.encoding import observe
from jaxshield.evidence.reading import take_reading
from jaxshield.inference.conflicts import impossible_error, impossible_rows_error
from jaxshield.inference.options import QueryOptions
from jaxshield.inference.rows import rows_of
from jaxshield.lowering.graphs import Model, blank_patterns, lower, lower_apart, together_or_apart
from jaxshield.lowering.noisy.leaves import refuse_hopeless
from jaxshield.lowering.parts import solve_by_rows
from jaxshield.model.diagram import InfluenceDiagram
from jaxshield.model.dynamic import DynamicNetwork, at_step
from jaxshield.model.findings import refuse_columns
from jaxshield.model.markov import MarkovNetwork
from jaxshield.model.network import Network
from jaxshield.tracing import Array, SameArray, is_traced, namespace


def check_model(model: Any) -> Model:
    """The model, validated. Anything but a `Network` or a `MarkovNetwork` is refused."""
    if not isinstance(model, Network | MarkovNetwork):
        if isinstance(model, DynamicNetwork):
            raise ModelError(
                f"This call does not take a DynamicNetwork. Give it {unrolled()}, whose nodes "
                f"are named like {at_step(model.names[0], 0)!r}."
            )
        hint = way_to_network(model)
        raise ModelError(
            f"Expected a Network or a MarkovNetwork, not {type(model).__name__}.{hint}"
        )
    return model.checked()


def refuse_shielded(net: Model, what: str) -> None:
    """Refuse a network made by `shield`, as the call named `what` changes or varies tables."""
    if isinstance(net, Network) and net.shielded is not None:
        raise ModelError(
            f"{what} cannot take a network made by shield(), whose helper nodes hold for its "
            f"present tables alone. Call {what} on the source network, which has the constraints."
        )


def check_network(model: Any, what: str) -> Network:
    """The model, validated, for the call named `what`, which needs tables that it may change."""
    net = check_model(model)
    if not isinstance(net, Network):
        raise ModelError(
            f"{what} needs a Network. A MarkovNetwork has no arcs and no conditional tables."
        )
    refuse_shielded(net, what)
    return net


def own_nodes(model: Model) -> tuple[int, ...]:
    """The numbers of all nodes but the helpers."""
    helpers = model.helpers if isinstance(model, Network) else ()
    if not helpers:
        return tuple(range(len(model.names)))
    return tuple([number for number, name in enumerate(model.names) if name not in helpers])


def refuse_traced(what: str, model: Model | InfluenceDiagram, rows: Rows = NO_EVIDENCE) -> None:
    """Refuse a traced model or evidence, as the call named `what` needs concrete values."""
    if model.traced or rows.traced:
        raise OptionError(
            f"{what} cannot run under jax.jit, vmap or grad. Call it outside, with ordinary "
            "values. marginals, joint, log_evidence, log_partition, most_probable and sample can "
            "be transformed."
        )


def with_column(rows: Rows, variable: int, codes: np.ndarray) -> Rows:
    """The rows with `codes` as their evidence on a variable, in place of any that they had."""
    kept = [place for place, column in enumerate(rows.columns) if column != variable]
    columns = (*[rows.columns[place] for place in kept], variable)
    return rows._replace(columns=columns, codes=np.column_stack([rows.codes[:, kept], codes]))


def total_mass(
    model: Model, graph: FactorGraph, key: Hashable, compute: Callable[[], Array]
) -> Array | float:
    """ln of a graph's mass without evidence, from `compute`, kept on the graph under `key`.

    Raises `ImpossibleEvidence` if that mass is 0, since no evidence is then to blame.
    """
    if (known := graph.memo.get(key)) is not None:
        return known
    if is_traced(total := compute()):
        return total
    if total == -np.inf:
        cause = (
            "The model itself has probability 0: its findings, constraints or factors rule "
            "out every state."
        )
        raise impossible_error(model, NO_EVIDENCE, DEFAULTS, cause, "Remove or loosen one of them.")
    return graph.memo.put(key, float(total))


class Query:
    """A model and evidence, checked and ready for the engine.

    Args:
        asked: the numbers of the nodes that the answer is about. With None the model is not lowered
            until the caller calls `lower` or `prepare`, which a method without the engine need not
            do.
        options: the call's other keyword arguments: `ignore`, those of `Reading` and of `Options`.
            The dictionary is consumed.
        kept: noisy nodes that must stay in the graph, as for `lower_apart`.

    Attributes:
        single: whether the evidence was one case, whose results have no axis of rows.
        index: the index of the pandas frame that the evidence came from, or None.
        rows: the evidence, and after lowering also the factors that shields add to each row.
        lowered, graph: the lowered model and its factor graph.
        by_pattern: no one graph takes all the rows, so each pattern of blanks is lowered apart.
    """

    def __init__(
        self,
        model: Model,
        evidence: Any,
        asked: Sequence[int] | None,
        options: QueryOptions,
        kept: Collection[int] = (),
    ) -> None:
        self.model = model
        seen = observe(model.variables, evidence, options.pop("ignore", ()), take_reading(options))
        self.single, self.index, self.rows = seen.single, seen.index, rows_of(seen)
        if not self.single:
            refuse_columns(model, [*seen.columns, *seen.uncertain])
        self.options = Options.of(options)
        self._given = self.rows  # Without what lowering adds.
        self._kept: Collection[int] | None = None  # None: the model must be one graph.
        self.by_pattern = False
        if asked is not None:
            self.prepare(asked, kept)

    def lower(self, asked: Sequence[int], exact: bool = True) -> None:
        """Lower the model as one graph, for all nodes and all rows.

        With `exact`, noisy nodes that are far past exact inference are refused before they are
        expanded.
        """
        if exact and isinstance(self.model, Network):
            refuse_hopeless(self.model, self.rows, asked)
        self._asked, self._kept, self._given = asked, None, self.rows
        self._lower(self.rows)

    def prepare(self, asked: Sequence[int], kept: Collection[int] = ()) -> None:
        """Lower the model for `answer` and `run`, which can work in parts.

        `graph` may then lack the noisy leaves, or serve only the rows with the most blanks.
        """
        self._asked, self._kept, self._given = asked, kept, self.rows
        try:
            self._lower(self.rows)
        except TooLarge:
            if len(groups := blank_patterns(self.rows)) == 1:
                raise
            self._lower(self.rows.take(groups[0]))
            self.rows, self.by_pattern = self._given, True

    def _lower(self, rows: Rows) -> None:
        arguments = self.model, rows, self._asked, self.options
        kept = self._kept
        lowered = lower(*arguments) if kept is None else lower_apart(*arguments, kept, chunked=True)
        self.lowered, self.graph, added = lowered, lowered.graph, lowered.row_factors
        self.rows = rows._replace(soft=rows.soft + added) if added else rows

    def _part(self, rows: Rows, options: Options, kept: Collection[int] | None) -> "Query":
        """This query for some of its rows, lowered anew. `kept` is None for one whole graph."""
        part = copy(self)
        part.options, part._kept, part._given, part.by_pattern = options, kept, rows, False
        part._lower(rows)
        return part

    def hardest_part(self) -> "Query":
        """This query, or if one graph cannot take all its rows, its part with the most blanks."""
        if not self.by_pattern:
            return self
        return self._part(
            self._given.take(blank_patterns(self._given)[0]), self.options, self._kept
        )

    def answer(self, work: Callable[["Query"], Result]) -> Result:
        """`work(self)`, or if that is too large, `work` on the model lowered in another way.

        That is a graph for each pattern of blanks, or one whole graph if each case had its own.
        """

        def run(rows: Rows, options: Options) -> Result:
            return work(self._part(rows, options, self._kept))

        if self.by_pattern:
            return solve_by_rows(self._given_with_seeds(), blank_patterns, run, self.options)
        if self._kept is None:
            return work(self)
        if (leaves := self.lowered.leaves) is None:
            return together_or_apart(
                lambda: work(self), self._given_with_seeds(), run, self.options
            )
        try:
            return work(self)
        except Intractable as error:
            if not (error.final or leaves.mostly_idle(self.rows, self._asked)):
                with suppress(TooLarge):  # One graph may share work that each case repeats.
                    refuse_hopeless(cast(Network, self.model), self.rows, self._asked)
                    return work(self._part(self._given_with_seeds(), self.options, None))
            raise

    def _given_with_seeds(self) -> Rows:
        """The rows without the shields' factors, but with any seeds that sampling has set."""
        return self._given._replace(seeds=self.rows.seeds, draws=self.rows.draws)

    def check_room(self, entries: int) -> None:
        """Refuse a table whose result, of `entries` numbers a row, does not fit in free memory."""
        if self.single or self.rows.traced or self.model.traced:
            return
        needed = self.rows.length * entries * np.dtype(self.options.dtype).itemsize
        if needed > this_machine().free:
            raise TooLarge(
                f"The result for {self.rows.length} rows takes {needed:.3g} bytes, more than is "
                "free. Pass fewer rows at a time, or ask for fewer nodes."
            )

    def run(self, task: Task) -> Result:
        """The engine's result for a task on all rows, in parts if need be."""
        if not self.single and task.kind == "marginals":
            self.check_room(task.entries(self.graph.sizes))
        result = self.answer(lambda part: part.lowered.solve(part.rows, task, part.options))
        blank = self.single and not (self.rows.columns or self.rows.soft)
        if blank and task.kind == "marginals" and self.options.dtype == "float64":
            total = result.log_mass[0]
            if not is_traced(total) and total > -np.inf:
                self.log_total = float(total)  # `log_total` then needs no plan of its own.
        return result

    @cached_property
    def log_total(self) -> Array | float:
        """ln of the mass without evidence: findings and exclusions take some away."""
        if self.lowered.normalised:
            return 0.0
        try:
            blank = lower_apart(self.model, NO_EVIDENCE, (), DEFAULTS, chunked=True)
        except TooLarge as error:
            if not (self.graph.fixed and self.rows.columns):
                raise
            raise TooLarge(
                "The probability of the network's findings is too costly to find without the "
                "evidence. Pass them with the evidence instead, on net.replace(findings={}). "
                f"Without the evidence: {error}"
            ) from None
        options = replace(self.options, dtype="float64", progress=False)
        return total_mass(
            self.model,
            blank.graph,
            "total",
            lambda: blank.solve(NO_EVIDENCE, MASS, options).log_mass[0],
        )

    def log_evidence(self, log_mass: Array) -> Array:
        """ln P(evidence given the findings), for one case or for each row."""
        return self.unbatch(log_mass if self.lowered.normalised else log_mass - self.log_total)

    def unbatch(self, values: SameArray) -> SameArray:
        """Drop the leading axis of rows if the evidence was one case."""
        return cast(SameArray, values[0]) if self.single else values

    def possible_values(self, result: Result, impossible: str) -> Array:
        """A result's marginals, with NaN in impossible rows if those are not an error."""
        log_mass, values = result
        if is_traced(log_mass):
            xp = namespace(log_mass)
            return xp.where(xp.isfinite(log_mass), values, np.nan)
        if len(rows := self.impossible_rows(log_mass, impossible)):
            values[:, rows] = np.nan
        return values

    def impossible_rows(self, log_mass: Array, impossible: str) -> Sequence[int]:
        """The rows of probability 0. Raises for them unless `impossible` is "nan"."""
        if impossible != "error":
            check_choice("impossible", impossible, ("error", "nan"))
        if (log_mass[0] if self.single else log_mass.min(initial=0)) > -np.inf:
            return ()
        rows = np.flatnonzero(log_mass == -np.inf).tolist()
        if impossible == "nan":
            return rows
        _ = self.log_total  # Raises if the fault is the model's.
        raise impossible_rows_error(self.model, self._given, self.options, rows, self.single)
