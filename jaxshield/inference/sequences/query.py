"""What the queries over time share: the evidence, the strands, and impossible sequences."""

from collections.abc import Iterator
from contextlib import nullcontext
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxshield.engine.options import Options
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.scan.solve import scan
from jaxshield.engine.scan.types import PATHS, ScanEvidence, ScanKind, ScanResult, Slice
from jaxshield.engine.types import Scope
from jaxshield.errors import ImpossibleEvidence, OptionError, TooLarge, check_choice, listing
from jaxshield.evidence.cases import BLANK
from jaxshield.evidence.sequence_encoding import (
    ObservedSequences,
    observe_sequences,
    take_sequence_reading,
)
from jaxshield.evidence.timeline import Timeline
from jaxshield.inference.maximising import max_task
from jaxshield.inference.sequences.state import (
    Carried,
    FilterState,
    Resumption,
    carried_nodes,
    last_times,
)
from jaxshield.inference.sequences.steps import StepEvidence
from jaxshield.lowering.dynamic import Question, Strand, step_graphs, strands_of
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.modes import numpy_rules
from jaxshield.tracing import Array, concrete, is_traced, namespace

Tree = TypeVar("Tree")


class Answer(NamedTuple):
    """The result of a query over time, with an axis of sequences.

    Attributes:
        possible: how many of each sequence's first steps have a probability above 0.
        parts: by node, its marginals (sequences, steps, states), or its states (sequences, steps)
            if it is observed throughout or a path was asked for. NaN or -1 where there is none.
    """

    log_evidence: Array
    possible: Array
    parts: dict[int, Array]
    state: FilterState | None


def blank_steps(count: int, steps: int, single: bool, timeline: Timeline) -> ObservedSequences:
    codes = np.zeros((count, steps, 0), np.int8)
    return ObservedSequences((), codes, np.full(count, steps), {}, single, None, timeline)


class SequenceQuery:
    """A dynamic network and evidence, checked and ready for the engine.

    Args:
        data: evidence in any form, or `ObservedSequences`.
        options: the call's other keyword arguments.
        after: a state to go on from, or a result that holds one.
    """

    def __init__(self, net: DynamicNetwork, data: Any, options: Any, after: Any = None) -> None:
        self.net = net = net.checked()
        reading, ignore = take_sequence_reading(options), options.pop("ignore", ())
        self.options = Options.of(options)
        if self.options.distributed:
            raise OptionError("distributed= is not for sequences. Give each process its own.")
        if not isinstance(data, ObservedSequences):
            data = observe_sequences(net.variables, data, ignore, reading)
        self.seen, self.resumption, self.resumed = data, None, None
        if after is not None:
            self.resumption = Resumption.of(FilterState.of(after, net), data, reading.get("every"))
        arrays = jax.tree.leaves((data[1:3], [*data.likelihoods.values()], self.before))
        self.traced = net.traced or any(map(is_traced, arrays))
        self.offsets = None
        with self.rules():
            self.evidence = StepEvidence.of(data, self.traced)
            if self.resumption:
                self._line_up(*self.resumption)

    @property
    def before(self) -> FilterState | None:
        return self.resumption and self.resumption.state

    def rules(self) -> Any:
        return numpy_rules() if self.traced else nullcontext()

    def _line_up(self, state: FilterState, sources: np.ndarray, gaps: np.ndarray) -> None:
        """If some sequences begin here, the others skip step 0, which has tables of its own."""
        offsets, most, evidence = gaps, int(gaps.max(initial=0)), self.evidence
        if (traced := is_traced(state.steps)) or not state.steps.all():
            self.resumed = state.steps > 0
            offsets, most = gaps + self.resumed, most + 1
        if most or not np.array_equal(sources, np.arange(len(evidence.codes))):
            self.evidence = evidence.moved(sources, offsets, most, self.net.variables.sizes)
            self.offsets = offsets
        unknown = {node for own in state.carried.hidden for node in own}
        complete = frozenset() if traced or gaps.any() else evidence.complete - unknown
        self.evidence = self.evidence._replace(complete=complete)

    def outcomes(
        self, kind: ScanKind, asked: Scope, whole: bool = False, **more: Any
    ) -> Iterator[tuple[Strand, ScanResult]]:
        """Each strand, scanned. `whole` is as in `Question`, and `more` has fields of `ScanEvidence`."""
        evidence, before, sizes = self.evidence, self.before, self.net.variables.sizes
        self.graphs = step_graphs(self.net, self.options)
        self.sliced = evidence.complete.difference(evidence.uncertain)
        tied = before.carried.hidden if before else ()
        question = Question(
            evidence.columns, self.sliced, evidence.uncertain, evidence.logs, asked, whole, tied
        )
        starts = [0, *accumulate([sizes[node] for node in evidence.uncertain])]
        for number, strand in enumerate(strands_of(self.net, self.graphs, question)):
            entries = [n for place in strand.soft for n in range(*starts[place : place + 2])]
            soft = evidence.soft
            soft = soft if len(entries) == starts[-1] else soft[..., np.array(entries, int)]
            start = before and before.joint(strand.hidden)
            series = ScanEvidence(
                self._codes(strand), soft, evidence.lengths, start, self.resumed, **more
            )
            if series.seed is not None:  # Far apart, so that no nearby seed repeats the draws.
                apart = np.random.SeedSequence(number).generate_state(2)
                series = series._replace(seed=series.seed ^ apart)
            slices = self._maximising(strand, asked) if kind == "max" else strand.slices
            resuming = before is not None and self.resumed is None
            yield strand, scan(slices[resuming:], series, kind, self.options)

    def _codes(self, strand: Strand) -> Array:
        """The columns that a strand reads. Those of the step before are moved on by one."""
        evidence, before = self.evidence, self.before
        now, back = ([n for n, own in strand.columns if own == steps] for steps in (0, 1))
        codes = evidence.codes
        if tuple(now) != evidence.columns:
            codes = codes[..., np.array([*map(evidence.columns.index, now)], int)]
        if not back:
            return codes
        earlier = evidence.codes[..., np.array([*map(evidence.columns.index, back)])]
        earlier = namespace(earlier).roll(earlier, 1, axis=1)
        if before is not None:
            seen = before.carried.seen
            places = np.array([seen.index(node) if node in seen else -1 for node in back])
            last = namespace(before.codes).pad(before.codes, [(0, 0), (0, 1)])[:, places]
            first = np.zeros(len(codes), int) if self.resumed is None else 2 * self.resumed - 1
            here = np.arange(codes.shape[1]) == first[:, None]
            earlier = namespace(last, earlier).where(here[..., None], last[:, None], earlier)
        return namespace(earlier).concatenate([codes, earlier], axis=2)

    def _maximising(self, strand: Strand, asked: Scope) -> tuple[Slice, ...]:
        """The slices with what is maximised: the nodes asked for, and helpers that they settle."""
        net, slices = self.net, []
        if summed := [net.names[node] for node in strand.hidden if node not in asked]:
            raise OptionError(
                f"Summing out {listing(summed)} would tie all steps together, as the next step "
                "looks back at them. Add them to nodes=, or query net.unroll(steps)."
            )
        for (graph, roles), place in zip(strand.slices, strand.places, strict=True):
            own = [variable for node, variable in place.items() if node < len(net)]
            numbers = (*roles.outputs, *roles.past)
            task = max_task(graph, numbers, [*own, *roles.sliced], roles.sliced)
            slices.append(
                Slice(graph, roles._replace(maximised=tuple([v for (v,) in task.outputs])))
            )
        return tuple(slices)

    def log_evidence(self, outcomes: list[ScanResult]) -> Array:
        """The strands' log masses, with the scales of the likelihoods and of the shields."""
        evidence, before, (first, later) = self.evidence, self.before, self.graphs
        total = sum([outcome.log_mass for outcome in outcomes], evidence.log_scale)
        begun = evidence.lengths > 0
        fresh = before is None if self.resumed is None else ~self.resumed
        steps = evidence.lengths - (0 if before and self.resumed is None else begun * 1)
        total = total + (begun & fresh) * first.log_scale + steps * later.log_scale
        xp, valid = namespace(total), evidence.valid(self.net.variables.sizes)
        if before is not None:  # What follows the impossible is impossible.
            total = xp.where(before.log_evidence == -np.inf, -np.inf, total)
        return (
            xp.where(valid, total, np.nan) if is_traced(total) else total.astype(self.options.dtype)
        )

    def answer(self, kind: ScanKind, asked: Scope = (), state: bool = False, **more: Any) -> Answer:
        """Run a task. With `state`, the answer holds one for a later call."""
        evidence, sizes = self.evidence, self.net.variables.sizes
        widths = [1 if kind in PATHS else sizes[n] for n in asked if n not in evidence.complete]
        check_room(len(evidence.codes), evidence.codes.shape[1], sum(widths), self.traced)
        with self.rules():
            found = list(self.outcomes(kind, asked, state, **more))
            log_evidence = self.log_evidence([outcome for _, outcome in found])
            xp, possible = namespace(log_evidence), evidence.lengths
            for _, own in found:
                possible = xp.where(
                    own.log_mass == -np.inf, xp.minimum(possible, own.possible), possible
                )
            lost = xp.isnan(log_evidence) | (
                self.before is not None and self.before.log_evidence == -np.inf
            )
            possible = xp.where(lost, 0, possible)
            shown = (
                possible if kind == "filter" else xp.where(xp.isfinite(log_evidence), possible, 0)
            )
            parts = self._parts(found, kind, asked, shown)
            answer = Answer(log_evidence, possible, parts, None)
            last = self._state(found, log_evidence) if state else None
            return self._as_given(answer)._replace(state=last)

    def _parts(
        self, found: list[tuple[Strand, ScanResult]], kind: ScanKind, asked: Scope, shown: Array
    ) -> dict[int, Array]:
        evidence, sizes, parts = self.evidence, self.net.variables.sizes, {}
        steps, xp = evidence.codes.shape[1], namespace(shown)
        whole = not asked or (not is_traced(shown) and shown.min(initial=steps) == steps)
        beyond = None if whole else np.arange(steps) >= shown[:, None]

        def cut_short(values: Array, fill: float) -> Array:
            if beyond is not None and xp is not np:
                return xp.where(beyond[..., None], fill, values)
            if beyond is not None:
                concrete(values)[beyond] = fill
            return values

        for strand, outcome in found:
            values: Any = strand.asked and cut_short(
                outcome.values, BLANK if kind in PATHS else np.nan
            )
            stops = accumulate([sizes[node] for node in strand.asked])
            for place, (node, stop) in enumerate(zip(strand.asked, stops, strict=True)):
                parts[node] = values[
                    ..., place if kind in PATHS else slice(stop - sizes[node], stop)
                ]
        if observed := [node for node in asked if node in self.sliced]:
            codes = evidence.codes[..., np.array([*map(evidence.columns.index, observed)])]
            codes = cut_short(codes.astype(np.result_type(codes, np.int8), copy=False), BLANK)
            parts |= {node: codes[..., place] for place, node in enumerate(observed)}
        return {node: parts[node] for node in asked}

    def _state(self, found: list[tuple[Strand, ScanResult]], log_evidence: Array) -> FilterState:
        evidence, before, net = self.evidence, self.before, self.net
        lengths = evidence.lengths - (0 if self.resumed is None else self.resumed)
        chains = [(strand.hidden, outcome.last) for strand, outcome in found if strand.hidden]
        carried = [node for node in carried_nodes(net) if node in evidence.columns]
        seen = tuple([node for node in carried if node in self.sliced])
        last = np.zeros((len(lengths), 0), np.int32)
        if carried and not is_traced(evidence.codes):
            padded = np.pad(evidence.codes, [(0, 0), (1, 0), (0, 0)], constant_values=BLANK)
            last = padded[np.arange(len(lengths)), evidence.lengths].astype(np.int32)
            last = last[:, [*map(evidence.columns.index, carried)]]
        codes, steps = last[:, [*map(carried.index, seen)]], lengths
        if before is not None:
            for place, node in enumerate(seen):
                if node in before.carried.seen:
                    old = before.codes[:, before.carried.seen.index(node)]
                    here = (lengths == 0)[:, None] & (np.arange(len(seen)) == place)
                    codes = namespace(old).where(here, old[:, None], codes)
            steps, log_evidence = before.steps + lengths, before.log_evidence + log_evidence
        hidden, beliefs = tuple([own for own, _ in chains]), tuple([x for _, x in chains])
        state = FilterState(
            Carried(net.variables, seen, hidden), steps, log_evidence, codes, beliefs
        )
        if not self.traced:  # A node that was blank before need not stay in the messages.
            known = ((last >= 0) | (steps == 0)[:, None]).all(axis=0)
            state = state.with_seen(tuple(np.compress(known, carried).tolist()), last[:, known])
        if self.seen.single and len(lengths) == 1:
            state = jax.tree.map(lambda x: x[0], state)
        state.index = before.index if before else self.seen.timeline.labels
        state.times = (
            self.resumption.last_times(self.seen) if self.resumption else last_times(self.seen)
        )
        return state

    def _as_given(self, answer: Answer) -> Answer:
        """The answer for the sequences and steps of the evidence, as it was before lining up."""
        if self.offsets is None or self.resumption is None:
            return answer
        sources = self.resumption.sources
        rows = np.flatnonzero(sources >= 0)[sources[sources >= 0].argsort()]
        steps = self.offsets[rows, None] + np.arange(self.seen.codes.shape[1])
        xp = namespace(steps, answer.log_evidence)
        parts = {node: xp.asarray(x)[rows[:, None], steps] for node, x in answer.parts.items()}
        possible = (answer.possible - self.offsets)[rows].clip(0)
        return Answer(answer.log_evidence[rows], possible, parts, None)

    def unbatch(self, values: Tree) -> Tree:
        """Drop the leading axis of sequences if the evidence was one."""
        return jax.tree.map(lambda x: x[0], values) if self.seen.single else values

    def refuse_impossible(self, answer: Answer, impossible: str) -> None:
        """Raise for sequences of probability 0, unless `impossible` is "nan"."""
        check_choice("impossible", impossible, ("error", "nan"))
        if impossible == "nan" or is_traced(answer.log_evidence):
            return
        if not (rows := np.flatnonzero(answer.log_evidence == -np.inf).tolist()):
            return
        seen, variables, step = self.seen, self.net.variables, int(answer.possible[rows[0]])
        labels, times, starts, _ = seen.timeline
        named = rows if labels is None else labels[rows].tolist()
        where = f"step {step} (counted from 0)"
        if times is not None and starts is not None and step < seen.lengths[rows[0]]:
            where = f"the time {times[starts[rows[0]] + step]}, which is {where}"
        codes = seen.codes[rows[0], step : step + 1].ravel().tolist()
        case = listing(
            f"{variables.names[node]}={variables.state_indexes[node].labels[code]}"
            for node, code in zip(seen.columns, codes, strict=False)
            if code >= 0
        )
        subject = "The sequence has probability 0 in this model. It"
        if len(seen.codes) > 1:
            subject = (
                f"Of {len(seen.codes)} sequences, {len(rows)} cannot occur in this model: "
                f"{listing(named)}. The sequence {named[0]!r}"
            )
        raise ImpossibleEvidence(
            f"{subject} becomes impossible at {where}, given the steps before: "
            f'{case or "its likelihoods"}. Correct the evidence, or pass impossible="nan" to get '
            "NaN for such sequences.",
            rows,
        )


def check_room(count: int, steps: int, entries: int, traced: bool) -> None:
    """Refuse a result, of so many numbers a step, that does not fit in free memory."""
    if not traced and (needed := 8 * count * steps * entries) > this_machine().free:
        raise TooLarge(
            f"The result for {count:,} sequences of {steps:,} steps takes {needed:.3g} bytes, more "
            "than is free. Take fewer sequences or steps at a time, or ask for fewer nodes."
        )
