"""Where filtering has got to, so that a later call can go on from there."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxshield.engine.kernels.arithmetic import ROW, Wide, WideValue, each
from jaxshield.engine.runtime.machine import this_machine
from jaxshield.engine.scan.scaling import in_order
from jaxshield.engine.types import Scope
from jaxshield.errors import EvidenceError, Intractable, ModelError, OptionError, TooLarge, listing
from jaxshield.evidence.sequence_encoding import ObservedSequences
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd


class Carried(NamedTuple):
    """The static part of a `FilterState`: the nodes that pass from one step to the next."""

    variables: Variables
    seen: Scope
    """Those that were observed at the last step of every sequence."""
    hidden: tuple[Scope, ...]
    """The others, in sets that are independent of each other."""


@jax.tree_util.register_pytree_node_class
class FilterState:
    """All that the steps so far say about the steps to come. Pass it to a query as `after=`.

    Its size does not depend on the number of steps. It is a pytree, and can be pickled.

    Attributes:
        steps: how many steps each sequence has had, (sequences,).
        log_evidence: ln P(the evidence of all those steps), (sequences,).
        index: the labels of the sequences, if they have any.
        codes: the states of the nodes that were observed at the last step, (sequences, nodes).
        beliefs: the joint distribution of each set of the others, (sequences, *states), with an
            exponent for each entry.
        times: the time of each sequence's last step, where a table gave one.
    """

    def __init__(
        self,
        carried: Carried,
        steps: Array,
        log_evidence: Array,
        codes: Array,
        beliefs: tuple[WideValue, ...],
        index: "pd.Index | None" = None,
        times: np.ndarray | None = None,
    ) -> None:
        self.carried, self.steps, self.log_evidence = carried, steps, log_evidence
        self.codes, self.beliefs, self.index, self.times = codes, beliefs, index, times

    def tree_flatten(self) -> tuple[Any, Carried]:
        return (self.steps, self.log_evidence, self.codes, self.beliefs), self.carried

    @classmethod
    def tree_unflatten(cls, carried: Carried, leaves: Any) -> "FilterState":
        return cls(carried, *leaves)

    def __repr__(self) -> str:
        names = self.carried.variables.names
        nodes = sorted([*self.carried.seen, *[n for own in self.carried.hidden for n in own]])
        shown = listing(names[node] for node in nodes)
        return f"FilterState(sequences: {np.size(self.steps)}, nodes: {shown})"

    @staticmethod
    def of(after: Any, net: DynamicNetwork) -> "FilterState":
        """The state in an argument `after=`, checked, and with an axis of sequences."""
        state = getattr(after, "state", after)
        if not isinstance(state, FilterState):
            raise OptionError(
                "after= takes the result of marginals(..., filtered=True), or its .state, not "
                f"{'a smoothed result or a forecast' if state is None else type(after).__name__}."
            )
        variables, seen, hidden = state.carried
        nodes = {*seen, *[node for own in hidden for node in own]}
        if variables != net.variables or nodes != set(carried_nodes(net)):
            raise ModelError(
                "The state in after= comes from a network with other nodes, states or arcs from "
                "the step before. Filter the earlier steps again with this one."
            )
        leading = (None,) * (np.ndim(state.steps) == 0)
        own = jax.tree.map(lambda x: (x if is_traced(x) else np.asarray(x))[(*leading, ...)], state)
        own.index, own.times = state.index, state.times
        return own

    def joint(self, nodes: Scope) -> WideValue:
        """The distribution of some nodes, (sequences, *states). It holds whole sets, or none."""
        xp = namespace(*jax.tree.leaves(self))
        wide = Wide(xp, float if xp is np else jax.numpy.result_type(float))
        variables, seen, hidden = self.carried
        volume = math.prod([variables.sizes[node] for node in nodes])
        if 24 * volume * len(self.steps) > this_machine().free:
            raise Intractable(
                f"The {len(nodes)} nodes that pass from step to step have {volume:.3g} joint "
                "states when they are hidden, which do not fit in free memory."
            )
        parts = [
            (x, (ROW, *own))
            for x, own in zip(self.beliefs, hidden, strict=True)
            if {*own} & {*nodes}
        ]
        for place, node in enumerate(seen):
            if node in nodes:
                certain = self.codes[:, place, None] == np.arange(variables.sizes[node])
                parts.append((wide.lift(certain), (ROW, node)))
        product = wide.lift(np.ones(len(self.steps))), (ROW,)
        for value, scope in parts:
            value = WideValue(xp.asarray(value.mantissa, wide.dtype), xp.asarray(value.exponent))
            product = wide.contract(product, (value, scope), set(nodes))
        joint = in_order(product, (ROW, *nodes))
        # A sequence that has not begun only needs some distribution.
        first = wide.lift(np.eye(1, math.prod(shape := joint.mantissa.shape[1:])).reshape(shape))
        begun = (self.steps > 0).reshape(-1, *[1] * len(nodes))
        return each(partial(xp.where, begun), joint, first)

    def with_seen(self, nodes: Scope, codes: np.ndarray) -> "FilterState":
        """With the hidden ones among these nodes settled at their `codes`, (sequences, nodes)."""
        variables, seen, hidden = self.carried
        known, rows = dict(zip(nodes, codes.T, strict=True)), np.arange(len(codes))
        beliefs, sets, more = [], [], []
        for belief, own in zip(self.beliefs, hidden, strict=True):
            settled, rest = [n for n in own if n in known], [n for n in own if n not in known]
            belief = in_order((belief, (ROW, *own)), (ROW, *settled, *rest))
            more += settled
            if rest:
                beliefs.append(each(lambda x, s=settled: x[rows, *map(known.get, s)], belief))
                sets.append(tuple(rest))
        both = namespace(self.codes).column_stack([self.codes, *map(known.get, more)])
        carried = Carried(variables, (*seen, *more), tuple(sets))
        return FilterState(carried, self.steps, self.log_evidence, both, tuple(beliefs))


def carried_nodes(net: DynamicNetwork) -> Scope:
    """Those that tell the next step anything: they have several states."""
    return tuple([node for node in net.carried if net.variables.sizes[node] > 1])


class Resumption(NamedTuple):
    """How new evidence lines up with a state: the state's sequences, and then any new ones.

    Attributes:
        state: with a row for each of them. A new one has had no steps.
        sources: for each, its row in the evidence, or -1.
        gaps: for each, the blank steps between its last time and its next.
    """

    state: FilterState
    sources: np.ndarray
    gaps: np.ndarray

    @staticmethod
    def of(state: FilterState, seen: ObservedSequences, every: Any) -> "Resumption":
        count, labels = len(state.steps), seen.timeline.labels
        if labels is None or state.index is None or labels.equals(state.index):
            if len(seen.codes) != count:
                raise EvidenceError(
                    f"The state in after= has {count} sequences, and the evidence "
                    f"{len(seen.codes)}. Give each one, with the length 0 if it has no new steps."
                )
            state.index, sources = state.index if labels is None else labels, np.arange(count)
        elif not (labels.is_unique and state.index.is_unique):
            raise EvidenceError(
                "Labels of sequences repeat, so after= cannot match them. Make them distinct."
            )
        else:
            index = state.index.append(labels[~labels.isin(state.index)])
            sources, times, old = (
                labels.get_indexer(index),
                state.times,
                np.arange(len(index)) < count,
            )
            state = jax.tree.map(lambda x: x[np.arange(len(index)) * old], state)
            state.steps, state.index = state.steps * old, index
            state.log_evidence = namespace(state.log_evidence).where(old, state.log_evidence, 0)
            state.times = (
                None if times is None else np.append(times, np.full(len(index) - count, None))
            )
        return Resumption(state, sources, _gaps(state, seen, sources, every))

    def last_times(self, seen: ObservedSequences) -> np.ndarray | None:
        """Each sequence's last time, once the evidence has been added."""
        if (new := last_times(seen)) is None:
            return None
        new, old = np.append(new, np.array(None))[self.sources], self.state.times
        return new if old is None else np.where([time is None for time in new], old, new)


def last_times(seen: ObservedSequences) -> np.ndarray | None:
    """The time of each sequence's last step, or None for one without steps."""
    timeline, lengths = seen.timeline, seen.lengths
    if timeline.times is None or timeline.starts is None or is_traced(lengths):
        return None
    found = np.full(len(lengths), None)
    found[lengths > 0] = timeline.times[(timeline.starts + lengths - 1)[lengths > 0]].astype(object)
    return found


def _gaps(
    state: FilterState, seen: ObservedSequences, sources: np.ndarray, every: Any
) -> np.ndarray:
    gaps, timeline = np.zeros(len(sources), np.int64), seen.timeline
    if (
        state.times is None
        or timeline.times is None
        or timeline.starts is None
        or is_traced(seen.lengths)
    ):
        return gaps
    import pandas as pd

    from jaxshield.evidence.step_rows import MOST_BLANK_STEPS
    from jaxshield.evidence.times import step_size

    rows = np.flatnonzero(pd.notna(state.times) & (np.append(seen.lengths, 0)[sources] > 0))
    if not len(rows):
        return gaps
    last, first = pd.Index(list(state.times[rows])), timeline.times[timeline.starts[sources[rows]]]

    def describe(place: Any) -> str:
        label = (
            "" if state.index is None else f" of the sequence {state.index.tolist()[rows[place]]!r}"
        )
        return (
            f"The new steps{label} begin at the time {first[place]}, and the state in after= "
            f"ends at {last[place]}."
        )

    try:
        early = np.asarray(first <= last)
    except TypeError:
        raise EvidenceError(f"{describe(0)} Give times of one kind.") from None
    if early.any():
        raise EvidenceError(f"{describe(early.argmax())} Pass only the rows that came since.")
    if (size := step_size(first, every)) is not None:
        ticks: Any = [x.asi8 if isinstance(x, pd.PeriodIndex) else x for x in (first, last)]  # pyright: ignore[reportAttributeAccessIssue]
        blanks = np.maximum(np.rint(np.asarray((ticks[0] - ticks[1]) / size, float)) - 1, 0)
        if blanks.max() > MOST_BLANK_STEPS:
            raise TooLarge(
                f"{describe(blanks.argmax())} That would make {blanks.max():,.0f} blank steps. "
                "Correct the time, or give the time from one step to the next with every=."
            )
        gaps[rows] = blanks
    return gaps
