"""The state of a filter after its last step, and how new evidence continues from it."""

import math
from dataclasses import replace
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
from jaxshield.inference.results.pytree import dropped, result, static
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced, namespace

if TYPE_CHECKING:
    import pandas as pd


class Carried(NamedTuple):
    """The static part of a `FilterState`: the nodes that the next step has as parents."""

    variables: Variables
    observed: Scope
    """Those that were observed at the last step of every sequence."""
    hidden: tuple[Scope, ...]
    """The others, in sets that are independent of each other."""

    @property
    def nodes(self) -> list[int]:
        """All of them, in the network's order."""
        return sorted([*self.observed, *[node for group in self.hidden for node in group]])


@result
class FilterState:
    """All that the steps so far say about the steps to come. Pass it to a query as `after=`.

    Its size does not depend on the number of steps. It is a pytree, and can be pickled. One
    sequence that was given alone has no axis of sequences.

    Attributes:
        steps: how many steps each sequence has had, (sequences,).
        log_evidence: ln P(the evidence of all those steps), (sequences,).
        index: the labels of the sequences, if they have any. It does not pass out of `jit`.
        times: the time of each sequence's last step, (sequences,), where a table gave one. It does
            not pass out of `jit` either.
        carried: the numbers of the nodes that the next step looks back at: `.observed` at the last
            step, and `.hidden` in independent sets.
        codes: the states of the observed ones, (sequences, nodes).
        beliefs: the joint distribution of each hidden set, (sequences, *states), as a pair of
            mantissas and exponents of 2.

    Example:
        >>> wear = js.Node("Wear", ["good", "worn"], [js.previous("Wear")], [[0.9, 0.1], [0, 1]])
        >>> sign = js.Node("Sign", ["quiet", "loud"], ["Wear"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.DynamicNetwork([wear, sign], [js.Node("Wear", wear.states, table=[1, 0])])
        >>> state = js.marginals(net, {"Sign": ["quiet", "loud"]}, filtered=True).state
        >>> now = js.marginals(net, {"Sign": ["loud"]}, filtered=True, after=state)
        >>> now["Wear", "worn"].round(3).tolist(), now.state.steps.tolist()
        ([[0.655]], [3])
    """

    carried: Carried = static()
    steps: Array
    log_evidence: Array
    codes: Array
    beliefs: tuple[WideValue, ...]
    index: "pd.Index | None" = dropped(default=None)
    times: np.ndarray | None = dropped(default=None)

    def __repr__(self) -> str:
        names = self.carried.variables.names
        shown = listing(names[node] for node in self.carried.nodes)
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
        if state.carried.variables != net.variables or state.carried.nodes != [*carried_nodes(net)]:
            raise ModelError(
                "The state in after= comes from a network with other nodes, states or arcs from "
                "the step before. Filter the earlier steps again with this one."
            )
        leading = (None,) * (np.ndim(state.steps) == 0)
        rows = jax.tree.map(lambda x: (x if is_traced(x) else np.asarray(x))[*leading, ...], state)
        return replace(rows, index=state.index, times=state.times)

    def joint(self, nodes: Scope) -> WideValue:
        """The joint distribution of some carried nodes, (sequences, *states).

        Of each hidden set, `nodes` must hold all or none.
        """
        xp = namespace(*jax.tree.leaves(self))
        wide = Wide(xp, float if xp is np else jax.numpy.result_type(float))
        variables, observed, hidden = self.carried
        volume = math.prod([variables.sizes[node] for node in nodes])
        # An entry takes 12 bytes with its exponent, and is held twice while the product is made.
        if 24 * volume * len(self.steps) > this_machine().free:
            raise Intractable(
                f"The {len(nodes)} nodes that pass from step to step have {volume:.3g} joint "
                "states when they are hidden, which do not fit in free memory."
            )
        parts = [
            (x, (ROW, *group))
            for x, group in zip(self.beliefs, hidden, strict=True)
            if {*group} & {*nodes}
        ]
        for place, node in enumerate(observed):
            if node in nodes:
                certain = self.codes[:, place, None] == np.arange(variables.sizes[node])
                parts.append((wide.lift(certain), (ROW, node)))
        product = wide.lift(np.ones(len(self.steps))), (ROW,)
        for value, scope in parts:
            value = WideValue(xp.asarray(value.mantissa, wide.dtype), xp.asarray(value.exponent))
            product = wide.contract(product, (value, scope), set(nodes))
        joint = in_order(product, (ROW, *nodes))
        # For a sequence that has not begun, any valid distribution will do.
        first = wide.lift(np.eye(1, math.prod(shape := joint.mantissa.shape[1:])).reshape(shape))
        begun = (self.steps > 0).reshape(-1, *[1] * len(nodes))
        return each(partial(xp.where, begun), joint, first)

    def with_observed(self, nodes: Scope, codes: np.ndarray) -> "FilterState":
        """For internal use: this state with `nodes` observed at `codes`, (sequences, nodes).

        The beliefs must already be certain of those states, so that they need no normalising.
        """
        variables, observed, hidden = self.carried
        known, rows = dict(zip(nodes, codes.T, strict=True)), np.arange(len(codes))
        beliefs, sets, more = [], [], []
        for belief, group in zip(self.beliefs, hidden, strict=True):
            given, rest = [n for n in group if n in known], [n for n in group if n not in known]
            belief = in_order((belief, (ROW, *group)), (ROW, *given, *rest))
            more += given
            if rest:
                beliefs.append(each(lambda x, s=given: x[rows, *map(known.get, s)], belief))
                sets.append(tuple(rest))
        both = namespace(self.codes).column_stack([self.codes, *map(known.get, more)])
        carried = Carried(variables, (*observed, *more), tuple(sets))
        return FilterState(carried, self.steps, self.log_evidence, both, tuple(beliefs))


def carried_nodes(net: DynamicNetwork) -> Scope:
    """The nodes that the next step looks back at, but for those of one state, which say nothing."""
    return tuple([node for node in net.carried if net.variables.sizes[node] > 1])


class Resumption(NamedTuple):
    """How new evidence lines up with a state. Its rows are the state's sequences, then new ones.

    Attributes:
        state: with a row for each of them. A new sequence has had no steps.
        sources: for each, its row in the evidence, or -1 if it has no new steps.
        gaps: for each, the number of blank steps between its last time and its next.
    """

    state: FilterState
    sources: np.ndarray
    gaps: np.ndarray

    @staticmethod
    def of(state: FilterState, seen: ObservedSequences, every: Any) -> "Resumption":
        """Match sequences by their labels if both sides have any, and otherwise by position."""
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
            sources, new = labels.get_indexer(index), len(index) - count
            times = None if state.times is None else np.append(state.times, np.full(new, None))
            # A new sequence gets zeros: no steps, a log-evidence of 0, and beliefs never read.
            state = jax.tree.map(
                lambda x: namespace(x).pad(x, [(0, new)] + [(0, 0)] * (x.ndim - 1)), state
            )
            state.index, state.times = index, times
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
    """`Resumption.gaps`. Refuses new steps that do not come after the state's last time."""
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
    from jaxshield.evidence.times import as_ticks, step_size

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
        apart = as_ticks(first) - as_ticks(last)
        blanks = np.maximum(np.rint(np.asarray(apart / size, float)) - 1, 0)
        if blanks.max() > MOST_BLANK_STEPS:
            raise TooLarge(
                f"{describe(blanks.argmax())} That would make {blanks.max():,.0f} blank steps. "
                "Correct the time, or give the time from one step to the next with every=."
            )
        gaps[rows] = blanks
    return gaps
