"""Smoothing, filtering, forecasting, the log-evidence, and expected counts."""

from typing import Any, Unpack

import numpy as np

from jaxshield.errors import ModelError, OptionError, check_choice, check_whole, unrolled
from jaxshield.evidence.sequence_encoding import ObservedSequences
from jaxshield.evidence.timeline import Timeline
from jaxshield.inference.advice import advises, fewer_nodes
from jaxshield.inference.options import SequenceOptions
from jaxshield.inference.results.beliefs import Selection
from jaxshield.inference.sequences.query import (
    SequenceAnswer,
    SequenceQuery,
    blank_steps,
    check_room,
)
from jaxshield.inference.sequences.results import SequenceMarginals
from jaxshield.inference.sequences.state import FilterState
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.tracing import Array


def sequence_marginals(
    net: DynamicNetwork,
    data: Any,
    nodes: Any = None,
    method: str = "exact",
    impossible: str = "error",
    *,
    filtered: bool = False,
    after: Any = None,
    **options: Any,
) -> SequenceMarginals:
    """`marginals` for a dynamic network. `data` may be `ObservedSequences`."""
    if method != "exact":
        raise OptionError(
            f"method={method!r} does not take a DynamicNetwork. Query {unrolled()} with it."
        )
    check_choice("filtered", filtered, (False, True))
    query = SequenceQuery(net, data, options, after)
    selection = Selection.of(query.net.initial, nodes)
    answer = query.answer("filter" if filtered else "smooth", selection.numbers, bool(filtered))
    query.refuse_impossible(answer, impossible)
    return _result(query, selection, answer)


def _result(
    query: SequenceQuery, selection: Selection, answer: SequenceAnswer
) -> SequenceMarginals:
    """An answer of marginals with its names and labels."""
    names, seen = selection.variables.names, query.seen
    parts = {names[node]: part for node, part in answer.parts.items()}
    coded = frozenset([names[node] for node in answer.parts if node in query.sliced])
    found = query.unbatch((parts, answer.log_evidence, seen.lengths))
    return SequenceMarginals(
        selection, *found, answer.state, seen.timeline, coded, query.options.dtype
    )


@advises(nodes=fewer_nodes)
def forecast(
    net: DynamicNetwork,
    data: Any,
    steps: int,
    *,
    nodes: Any = None,
    after: Any = None,
    impossible: str = "error",
    **options: Unpack[SequenceOptions],
) -> SequenceMarginals:
    """The distribution of each node at each of the `steps` steps that follow a sequence's end.

    `result[name]` is (sequences, steps, states), without the first axis for one sequence that was
    given alone. Works under `jax.jit`, `vmap` and `grad`.

    Args:
        data: the steps so far, as for `marginals`. With None, the forecast goes on from `after`, or
            else begins at step 0.
        after: the result of `marginals(..., filtered=True)` on earlier steps, or its `.state`.

    The other arguments are those of `marginals`.

    Example:
        >>> wear = js.Node("Wear", ["good", "worn"], [js.previous("Wear")], [[0.9, 0.1], [0, 1]])
        >>> sign = js.Node("Sign", ["quiet", "loud"], ["Wear"], [[0.8, 0.2], [0.3, 0.7]])
        >>> net = js.DynamicNetwork([wear, sign], [js.Node("Wear", wear.states, table=[1, 0])])
        >>> js.forecast(net, None, 3)["Wear", "worn"].round(2).tolist()
        [0.0, 0.1, 0.19]
        >>> js.forecast(net, {"Sign": ["quiet", "loud"]}, 2)["Wear", "worn"].round(3).tolist()
        [[0.352, 0.417]]
    """
    if not isinstance(net, DynamicNetwork):
        raise ModelError(
            f"forecast needs a DynamicNetwork, not {type(net).__name__}. For a network without "
            "steps, use marginals."
        )
    steps = check_whole("steps", steps, 0)
    if data is None and after is not None:
        state = FilterState.of(after, net)
        single = np.ndim(getattr(after, "state", after).steps) == 0
        data = blank_steps(len(state.steps), 0, single, Timeline(state.index))
    elif data is None:
        data = blank_steps(1, 0, True, Timeline())
    past = SequenceQuery(net, data, options, after)
    selection, seen = Selection.of(past.net.initial, nodes), past.seen
    so_far = past.answer("filter", state=True)
    past.refuse_impossible(so_far, impossible)
    check_room(len(seen.codes), steps, 1, past.traced)
    blank = blank_steps(len(seen.codes), steps, seen.single, Timeline(seen.timeline.labels))
    ahead = SequenceQuery(net, blank, dict(options), so_far.state)
    answer = ahead.answer("filter", selection.numbers)
    result = _result(ahead, selection, answer._replace(log_evidence=so_far.log_evidence))
    result.timeline = _ahead(blank.timeline, len(seen.codes), steps)
    return result


def _ahead(timeline: Timeline, count: int, steps: int) -> Timeline:
    """The timeline of a forecast, whose steps are labelled 1, 2, ... by how far ahead they lie."""
    import pandas as pd

    return timeline._replace(
        times=pd.RangeIndex(1, steps + 1, name="ahead"), starts=np.zeros(count, int)
    )


def sequence_log_evidence(
    net: DynamicNetwork, data: Any, after: Any = None, **options: Any
) -> Array:
    """`log_evidence` for a dynamic network. `data` may be `ObservedSequences`."""
    query = SequenceQuery(net, data, options, after)
    return query.unbatch(query.answer("mass").log_evidence)


def expected_counts(
    net: DynamicNetwork, seen: ObservedSequences, **options: Any
) -> tuple[np.ndarray, list[np.ndarray], list[np.ndarray]]:
    """Each sequence's log-evidence, and the expected counts of step 0 and of all later steps.

    This is the E step of EM. The counts are weighted sums over the possible sequences. Each list
    has an array for each factor of its graph in `step_graphs`, where the tables of the nodes come
    first. Nothing is traced.
    """
    query = SequenceQuery(net, seen, options)
    weights = seen.weights
    found = list(query.scans("counts", (), True, weights=weights))
    log_evidence = np.asarray(query.log_evidence([scanned for _, scanned in found]))
    if len(found) > 1 and not (possible := log_evidence > -np.inf).all():
        weights = possible * (1.0 if weights is None else weights)  # Drop them from all components.
        found = list(query.scans("counts", (), True, weights=weights))
    first, later = ([np.zeros(f.table.shape) for f in graph.factors] for graph in query.graphs)
    for component, scanned in found:
        for counts, part, factors, values in zip(
            (first, later), component.slices, component.factors, scanned.values, strict=True
        ):
            for place, factor in enumerate(factors):
                counts[factor] = part.graph.structure.part(values, place)
    return log_evidence, first, later
