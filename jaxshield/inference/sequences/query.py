"""What the queries over time share: reading evidence, running the scans, and joining results."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.options import Options
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.scan.solve import scan
from jaxshield.engine.scan.types import PATHS, ScanEvidence, ScanKind, ScanResult, Slice
from jaxshield.engine.types import Scope
from jaxshield.errors import (
    ImpossibleEvidence,
    OptionError,
    TooLarge,
    check_choice,
    listing,
    unrolled,
)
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
from jaxshield.lowering.dynamic import Component, SliceQuery, components_of, step_graphs
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.modes import numpy_rules
from jaxshield.tracing import Array, concrete, is_traced, namespace

PyTree = TypeVar("PyTree")


class SequenceAnswer(NamedTuple):
    """The result of a query over time. Each array has an axis of sequences.

    Attributes:
        log_evidence: (sequences,).
        possible: how many of each sequence's first steps have a probability above 0.
        parts: by node, its marginals (sequences, steps, states), or its states (sequences, steps)
            if it is observed throughout or a path was asked for. NaN or -1 where there is none.
        state: what a later call can continue from, if that was asked for.
    """

    log_evidence: Array
    possible: Array
    parts: dict[int, Array]
    state: FilterState | None


def blank_steps(count: int, steps: int, single: bool, timeline: Timeline) -> ObservedSequences:
    """`count` sequences of `steps` steps in which nothing is observed."""
    codes = np.zeros((count, steps, 0), np.int8)
    return ObservedSequences((), codes, np.full(count, steps), {}, single, None, timeline)


class SequenceQuery:
    """A dynamic network and evidence, checked and ready for the engine.

    Args:
        data: evidence in any form, or `ObservedSequences`.
        options: the call's other keyword arguments. Those for reading are removed from it.
        after: a `FilterState` to continue from, or a result that holds one.

    Attributes:
        seen: the evidence as it was given.
        evidence: the same as the scans take it. With `after`, it has a row for each sequence of the
            state, and blank steps in front where the times have a gap.
        resumption: how the evidence lines up with the state of `after`, or None.
        resumed: which sequences have had steps before, or None if all have or there is no `after`.
        offsets: how many steps were put in front of each sequence, or None if none was moved.
        graphs: those of `step_graphs`. Set by `scans`.
        sliced: the nodes that are observed at every step, without a likelihood. Set by `scans`.
    """

    graphs: tuple[FactorGraph, FactorGraph]
    sliced: frozenset[int]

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
        arrays = jax.tree.leaves(
            (data.codes, data.lengths, [*data.likelihoods.values()], self.before)
        )
        self.traced = net.traced or any(map(is_traced, arrays))
        self.offsets = None
        with self.rules():
            self.evidence = StepEvidence.of(data, self.traced)
            if self.resumption:
                self._align_with_state(*self.resumption)

    @property
    def before(self) -> FilterState | None:
        """The state that this query continues from, if any."""
        return self.resumption and self.resumption.state

    def rules(self) -> AbstractContextManager[Any]:
        """The context in which to mix NumPy arrays with tracers, if there are any."""
        return numpy_rules() if self.traced else nullcontext()

    def _align_with_state(self, state: FilterState, sources: np.ndarray, gaps: np.ndarray) -> None:
        """Put the evidence in the order of the state's sequences, with blank steps for any gaps.

        If some sequences begin in this call, the scan needs the slice of step 0. The others must
        skip that slice, so they get one more step in front.
        """
        offsets, most, evidence = gaps, int(gaps.max(initial=0)), self.evidence
        if (traced := is_traced(state.steps)) or not state.steps.all():
            self.resumed = state.steps > 0
            offsets, most = gaps + self.resumed, most + 1
        if most or not np.array_equal(sources, np.arange(len(evidence.codes))):
            self.evidence = evidence.shifted(sources, offsets, most, self.net.variables.sizes)
            self.offsets = offsets
        unknown = {node for group in state.carried.hidden for node in group}
        complete = frozenset() if traced or gaps.any() else evidence.complete - unknown
        self.evidence = self.evidence._replace(complete=complete)

    def scans(
        self, kind: ScanKind, asked: Scope, whole: bool = False, **more: Any
    ) -> Iterator[tuple[Component, ScanResult]]:
        """Each independent component of the network, with the result of its scan.

        Args:
            whole: keep the nodes that nothing asked or observed depends on.
            more: further fields of `ScanEvidence`.
        """
        evidence, before, sizes = self.evidence, self.before, self.net.variables.sizes
        self.graphs = step_graphs(self.net, self.options)
        self.sliced = evidence.complete.difference(evidence.uncertain)
        tied = before.carried.hidden if before else ()
        wanted = SliceQuery(
            evidence.columns, self.sliced, evidence.uncertain, evidence.logs, asked, whole, tied
        )
        starts = [0, *accumulate([sizes[node] for node in evidence.uncertain])]
        for number, component in enumerate(components_of(self.net, self.graphs, wanted)):
            entries = [n for place in component.soft for n in range(*starts[place : place + 2])]
            soft = evidence.soft
            soft = soft if len(entries) == starts[-1] else soft[..., np.array(entries, int)]
            start = before and before.joint(component.hidden)
            arrays = ScanEvidence(
                self._codes(component), soft, evidence.lengths, start, self.resumed, **more
            )
            if arrays.seed is not None:
                # Each component gets a hashed seed, which no nearby seed of the caller repeats.
                apart = np.random.SeedSequence(number).generate_state(2)
                arrays = arrays._replace(seed=arrays.seed ^ apart)
            slices = self._maximising(component, asked) if kind == "max" else component.slices
            resuming = before is not None and self.resumed is None
            yield component, scan(slices[resuming:], arrays, kind, self.options)

    def _codes(self, component: Component) -> Array:
        """The codes that a component reads, (sequences, steps, columns).

        A column for the step before is the node's column delayed by one step. Its first entry comes
        from the state being continued.
        """
        evidence, before = self.evidence, self.before
        now, back = ([n for n, lag in component.columns if lag == steps] for steps in (0, 1))
        codes = evidence.codes
        if tuple(now) != evidence.columns:
            codes = codes[..., np.array([*map(evidence.columns.index, now)], int)]
        if not back:
            return codes
        earlier = evidence.codes[..., np.array([*map(evidence.columns.index, back)])]
        earlier = namespace(earlier).roll(earlier, 1, axis=1)
        if before is not None:
            observed = before.carried.observed
            places = np.array([observed.index(node) if node in observed else -1 for node in back])
            last = namespace(before.codes).pad(before.codes, [(0, 0), (0, 1)])[:, places]
            first = np.zeros(len(codes), int) if self.resumed is None else 2 * self.resumed - 1
            here = np.arange(codes.shape[1]) == first[:, None]
            earlier = namespace(last, earlier).where(here[..., None], last[:, None], earlier)
        return namespace(earlier).concatenate([codes, earlier], axis=2)

    def _maximising(self, component: Component, asked: Scope) -> tuple[Slice, ...]:
        """The slices with `maximised` set: the nodes asked for, and helpers that they determine."""
        net, slices = self.net, []
        if summed := [net.names[node] for node in component.hidden if node not in asked]:
            raise OptionError(
                f"Summing out {listing(summed)} would tie all steps together, as the next step "
                f"looks back at them. Add them to nodes=, or query {unrolled()}."
            )
        for (graph, roles), place in zip(component.slices, component.places, strict=True):
            nodes = [variable for node, variable in place.items() if node < len(net)]
            numbers = (*roles.outputs, *roles.past)
            task = max_task(graph, numbers, [*nodes, *roles.sliced], roles.sliced)
            slices.append(
                Slice(graph, roles._replace(maximised=tuple([v for (v,) in task.outputs])))
            )
        return tuple(slices)

    def log_evidence(self, scans: list[ScanResult]) -> Array:
        """Each sequence's log-evidence: the sum of the components' log masses and of all scales.

        Those are the scales of the likelihoods, and of the shields at each step.
        """
        evidence, before, (first, later) = self.evidence, self.before, self.graphs
        total = sum([scanned.log_mass for scanned in scans], evidence.log_scale)
        begun = evidence.lengths > 0
        fresh = before is None if self.resumed is None else ~self.resumed
        steps = evidence.lengths - (0 if before and self.resumed is None else begun * 1)
        total = total + (begun & fresh) * first.log_scale + steps * later.log_scale
        xp, valid = namespace(total), evidence.valid(self.net.variables.sizes)
        if before is not None:  # A sequence that was impossible before stays so.
            total = xp.where(before.log_evidence == -np.inf, -np.inf, total)
        return (
            xp.where(valid, total, np.nan) if is_traced(total) else total.astype(self.options.dtype)
        )

    def answer(
        self, kind: ScanKind, asked: Scope = (), state: bool = False, **more: Any
    ) -> SequenceAnswer:
        """Run a task for the nodes `asked`. With `state`, the answer holds a `FilterState`."""
        evidence, sizes = self.evidence, self.net.variables.sizes
        widths = [1 if kind in PATHS else sizes[n] for n in asked if n not in evidence.complete]
        check_room(len(evidence.codes), evidence.codes.shape[1], sum(widths), self.traced)
        with self.rules():
            found = list(self.scans(kind, asked, state, **more))
            log_evidence = self.log_evidence([scanned for _, scanned in found])
            xp, possible = namespace(log_evidence), evidence.lengths
            for _, part in found:
                possible = xp.where(
                    part.log_mass == -np.inf, xp.minimum(possible, part.possible), possible
                )
            lost = xp.isnan(log_evidence) | (
                self.before is not None and self.before.log_evidence == -np.inf
            )
            possible = xp.where(lost, 0, possible)
            shown = (
                possible if kind == "filter" else xp.where(xp.isfinite(log_evidence), possible, 0)
            )
            parts = self._parts(found, kind, asked, shown)
            answer = SequenceAnswer(log_evidence, possible, parts, None)
            last = self._state(found, log_evidence) if state else None
            return self._as_given(answer)._replace(state=last)

    def _parts(
        self, found: list[tuple[Component, ScanResult]], kind: ScanKind, asked: Scope, shown: Array
    ) -> dict[int, Array]:
        """`SequenceAnswer.parts`, blanked after the first `shown` steps of each sequence."""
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

        for component, scanned in found:
            values: Any = component.asked and cut_short(
                scanned.values, BLANK if kind in PATHS else np.nan
            )
            stops = accumulate([sizes[node] for node in component.asked])
            for place, (node, stop) in enumerate(zip(component.asked, stops, strict=True)):
                parts[node] = values[
                    ..., place if kind in PATHS else slice(stop - sizes[node], stop)
                ]
        if observed := [node for node in asked if node in self.sliced]:
            codes = evidence.codes[..., np.array([*map(evidence.columns.index, observed)])]
            codes = cut_short(codes.astype(np.result_type(codes, np.int8), copy=False), BLANK)
            parts |= {node: codes[..., place] for place, node in enumerate(observed)}
        return {node: parts[node] for node in asked}

    def _state(self, found: list[tuple[Component, ScanResult]], log_evidence: Array) -> FilterState:
        """The state after each sequence's last step, with the steps of any earlier calls."""
        evidence, before, net = self.evidence, self.before, self.net
        lengths = evidence.lengths - (0 if self.resumed is None else self.resumed)
        chains = [
            (component.hidden, scanned.last) for component, scanned in found if component.hidden
        ]
        carried = [node for node in carried_nodes(net) if node in evidence.columns]
        observed = tuple([node for node in carried if node in self.sliced])
        last = np.zeros((len(lengths), 0), np.int32)
        if carried and not is_traced(evidence.codes):
            padded = np.pad(evidence.codes, [(0, 0), (1, 0), (0, 0)], constant_values=BLANK)
            last = padded[np.arange(len(lengths)), evidence.lengths].astype(np.int32)
            last = last[:, [*map(evidence.columns.index, carried)]]
        codes, steps = last[:, [*map(carried.index, observed)]], lengths
        if before is not None:
            for place, node in enumerate(observed):
                if node in before.carried.observed:
                    old = before.codes[:, before.carried.observed.index(node)]
                    here = (lengths == 0)[:, None] & (np.arange(len(observed)) == place)
                    codes = namespace(old).where(here, old[:, None], codes)
            steps, log_evidence = before.steps + lengths, before.log_evidence + log_evidence
        hidden, beliefs = tuple([group for group, _ in chains]), tuple([x for _, x in chains])
        state = FilterState(
            Carried(net.variables, observed, hidden), steps, log_evidence, codes, beliefs
        )
        if not self.traced:
            # A node with blanks at earlier steps leaves the messages if its last step is observed.
            known = ((last >= 0) | (steps == 0)[:, None]).all(axis=0)
            state = state.with_observed(tuple(np.compress(known, carried).tolist()), last[:, known])
        if self.seen.single and len(lengths) == 1:
            state = jax.tree.map(lambda x: x[0], state)
        state.index = before.index if before else self.seen.timeline.labels
        state.times = (
            self.resumption.last_times(self.seen) if self.resumption else last_times(self.seen)
        )
        return state

    def _as_given(self, answer: SequenceAnswer) -> SequenceAnswer:
        """The answer for the sequences and steps as they were given: undoes `_align_with_state`."""
        if self.offsets is None or self.resumption is None:
            return answer
        sources = self.resumption.sources
        rows = np.flatnonzero(sources >= 0)[sources[sources >= 0].argsort()]
        steps = self.offsets[rows, None] + np.arange(self.seen.codes.shape[1])
        xp = namespace(steps, answer.log_evidence)
        parts = {node: xp.asarray(x)[rows[:, None], steps] for node, x in answer.parts.items()}
        possible = (answer.possible - self.offsets)[rows].clip(0)
        return SequenceAnswer(answer.log_evidence[rows], possible, parts, None)

    def unbatch(self, values: PyTree) -> PyTree:
        """Drop the leading axis of sequences if the evidence was one."""
        return jax.tree.map(lambda x: x[0], values) if self.seen.single else values

    def refuse_impossible(self, answer: SequenceAnswer, impossible: str) -> None:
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
    """Refuse a result of `entries` numbers for each step, if it does not fit in free memory."""
    if not traced and (needed := 8 * count * steps * entries) > this_machine().free:
        raise TooLarge(
            f"The result for {count:,} sequences of {steps:,} steps takes {needed:.3g} bytes, more "
            "than is free. Take fewer sequences or steps at a time, or ask for fewer nodes."
        )
