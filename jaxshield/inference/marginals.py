"""The posterior distribution of each node."""

from collections.abc import Callable
from typing import Any, Literal, Unpack, overload

from jaxshield.errors import check_choice
from jaxshield.inference.advice import OBSERVE, advises, approximate, fewer_nodes
from jaxshield.inference.cutset import CutsetMarginals, cutset_marginals
from jaxshield.inference.loopy import LoopyMarginals, loopy_marginals
from jaxshield.inference.options import (
    AnyModelOptions,
    FilterOptions,
    LoopyOptions,
    MethodOptions,
    QueryOptions,
    SamplingOptions,
)
from jaxshield.inference.query import Query, check_model
from jaxshield.inference.results.beliefs import Marginals, Selection
from jaxshield.inference.sampling.weighting import SampledMarginals, sampled_marginals
from jaxshield.inference.sequences.beliefs import sequence_marginals
from jaxshield.inference.sequences.results import SequenceMarginals
from jaxshield.inference.shortcut import Shortcut
from jaxshield.lowering.graphs import Model
from jaxshield.model.dynamic import DynamicNetwork

_OTHER_METHODS: dict[str, Callable[..., Marginals]] = {
    "cutset": cutset_marginals,
    "loopy": loopy_marginals,
    "sampling": sampled_marginals,
}
"""Each takes the model, the evidence, the selection, `impossible`, and the options by keyword."""


@overload
def marginals(
    net: DynamicNetwork,
    evidence: Any,
    *,
    nodes: Any = None,
    impossible: str = "error",
    **options: Unpack[FilterOptions],
) -> SequenceMarginals: ...
@overload
def marginals(
    net: Model,
    evidence: Any = None,
    *,
    nodes: Any = None,
    method: Literal["cutset"],
    impossible: str = "error",
    **options: Unpack[QueryOptions],
) -> CutsetMarginals: ...
@overload
def marginals(
    net: Model,
    evidence: Any = None,
    *,
    nodes: Any = None,
    method: Literal["loopy"],
    impossible: str = "error",
    **options: Unpack[LoopyOptions],
) -> LoopyMarginals: ...
@overload
def marginals(
    net: Model,
    evidence: Any = None,
    *,
    nodes: Any = None,
    method: Literal["sampling"],
    impossible: str = "error",
    **options: Unpack[SamplingOptions],
) -> SampledMarginals: ...
@overload
def marginals(
    net: Model,
    evidence: Any = None,
    *,
    nodes: Any = None,
    method: str = "exact",
    impossible: str = "error",
    **options: Unpack[MethodOptions],
) -> Marginals: ...
@advises(nodes=fewer_nodes, evidence=OBSERVE, method=approximate)
def marginals(
    net: Model | DynamicNetwork,
    evidence: Any = None,
    *,
    nodes: Any = None,
    method: str = "exact",
    impossible: str = "error",
    **options: Unpack[AnyModelOptions],
) -> Marginals:
    """The posterior distribution of every node, or of `nodes`, for one case or a table of them.

    Constraints are shielded. Works under `jax.jit`, `vmap` and `grad`, except by sampling.

    Args:
        net: a `Network` or `MarkovNetwork`. A `DynamicNetwork` takes `Sequences`, or a table with a
            row for each step, and gives `SequenceMarginals`, each given all steps. With
            `filtered=True` each is given the steps so far, and a later call goes on from the result
            if it gets that as `after=`.
        evidence: `{name: value}`, a list of `{name: label}`, a data frame, the path of a CSV file,
            or `Cases`. A value is a label, an array of labels with one for each row, a `Likelihood`
            or `one_of(labels)`.
        nodes: a name or a list of names. Asking for fewer can be much faster.
        method: "exact", or one of these.

            - "cutset" is exact too. It instantiates nodes that break the loops, and its result
              names them in `.cutset`.
            - "loopy" approximates by belief propagation. It takes `damping`, `max_iterations` and
              `tolerance`, and its result adds `.converged` and `.iterations` for each case.
            - "sampling" estimates by likelihood weighting, with the effect nodes of wide groups
              summed exactly. It takes `samples` (50,000 a case) and `seed`, and its result adds
              `.stderr[name]` and `.effective_samples`.
        impossible: "error" raises `ImpossibleEvidence`; "nan" gives NaN in those rows.
        options: `ignore`, a list of columns to skip; `blanks`, `encoding`, `separator` and
            `header`, as in `encode`; and the fields of `Options`.

    Returns:
        `Marginals`, in which `m[name]` is (states,) for one case and (rows, states) for a table.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> js.marginals(net, {"Wet": "yes"})["Rain"].round(3)
        array([0.692, 0.308])
        >>> js.marginals(net, {"Wet": ["yes", "no", None]})["Rain", "yes"].round(3)
        array([0.692, 0.027, 0.2  ])
    """
    if isinstance(net, DynamicNetwork):
        return sequence_marginals(net, evidence, nodes, method, impossible, **options)
    model = check_model(net)
    selection = Selection.of(model, nodes)
    if method != "exact":
        check_choice("method", method, ("exact", *_OTHER_METHODS))
        return _OTHER_METHODS[method](model, evidence, selection, impossible, **options)
    ordinary = type(evidence) is dict and not options and impossible in ("error", "nan")
    if ordinary and selection.shortcut and (found := selection.shortcut(evidence)):
        return Marginals(selection, *found)
    query = Query(model, evidence, selection.numbers, options)
    result = query.run(selection.task)
    if ordinary and not (selection.shortcut or query.lowered.leaves):
        selection.shortcut = Shortcut.after(query, selection.task)
    packed = query.unbatch(query.possible_values(result, impossible).T)
    selection = selection.for_rows(query.index)
    return Marginals(selection, packed, query.log_evidence(result.log_mass), query.lowered.exact)
