"""How probable the evidence is."""

from typing import Any, Unpack

from jaxshield.engine.types import MASS
from jaxshield.inference.advice import OBSERVE, advises
from jaxshield.inference.options import QueryOptions, ResumingOptions
from jaxshield.inference.query import Query, check_model
from jaxshield.inference.sequences.beliefs import sequence_log_evidence
from jaxshield.lowering.graphs import Model
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.tracing import Array


@advises(evidence=OBSERVE)
def log_evidence(
    net: Model | DynamicNetwork, evidence: Any, **options: Unpack[ResumingOptions]
) -> Array:
    """ln P(evidence given the network's findings), with blanks summed out.

    Works under `jax.jit`, `vmap` and `grad`. The arguments are those of `marginals`.

    Returns:
        A number for one case, or (rows,) for a table, with -inf where the evidence is impossible. A
        `DynamicNetwork` gives (sequences,), each given any steps that it comes `after`.

    Example:
        >>> yn = ["yes", "no"]
        >>> wet = js.Node("Wet", yn, ["Rain"], [[0.9, 0.1], [0.1, 0.9]])
        >>> net = js.Network([js.Node("Rain", yn, table=[0.2, 0.8]), wet])
        >>> np.exp(js.log_evidence(net, {"Wet": ["yes", "no", None]})).round(3)
        array([0.26, 0.74, 1.  ])
    """
    if isinstance(net, DynamicNetwork):
        return sequence_log_evidence(net, evidence, **options)
    query = Query(check_model(net), evidence, (), options)
    return query.log_evidence(query.run(MASS).log_mass)


@advises(evidence=OBSERVE)
def log_partition(model: Model, evidence: Any = None, **options: Unpack[QueryOptions]) -> Array:
    """ln of the unnormalised mass that agrees with the evidence, and with a network's findings.

    For a `MarkovNetwork` without evidence this is ln Z, the sum over all states of the product of
    the factors. Works under `jax.jit`, `vmap` and `grad`. The arguments are those of `marginals`.

    Returns:
        A number for one case, or (rows,) for a table.

    Example:
        >>> model = js.MarkovNetwork({"A": [0, 1], "B": [0, 1]}, [(["A", "B"], [[1, 2], [3, 4]])])
        >>> print(np.exp(js.log_partition(model)).round(6))
        10.0
        >>> print(np.exp(js.log_partition(model, {"A": 1})).round(6))
        7.0
    """
    query = Query(check_model(model), evidence, (), options)
    return query.unbatch(query.run(MASS).log_mass)
