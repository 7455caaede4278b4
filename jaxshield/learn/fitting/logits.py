"""A network as unconstrained numbers, for a training loop of the caller's own."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError
from jaxshield.inference.query import check_network
from jaxshield.learn.fitting.parameters import axes_of, is_soft, with_tables
from jaxshield.model.alignment import align
from jaxshield.model.arrays import as_array
from jaxshield.model.constraints import Constraint
from jaxshield.model.expansion import fresh_name
from jaxshield.model.findings import refuse_unconfirmed
from jaxshield.model.fitted_zeros import fitted_zeros, lifted, marked
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.tracing import Array, is_traced, namespace

_FITTED_ZERO = 1e-15
"""Stands for a zero that a fit produced: too small to matter, yet within an optimiser's reach."""


def _constraint_keys(net: Network) -> dict[str, int]:
    return {
        fresh_name(f"constraint {position}", net): position
        for position, rule in enumerate(net.constraints)
        if isinstance(rule, Constraint)
    }


def to_logits(net: Network) -> dict[str, Any]:
    """The logarithms of a network's numbers: a pytree for optax, which `from_logits` turns back.

    Each node's name holds an array in the shape of its table, or for a noisy table a list of one
    array for each link and one for the leak. A node without a table gets zeros. A soft `Constraint`
    at position i of `net.constraints` is under "constraint i". All are finite: a zero that you
    wrote has the logit 0, which `from_logits` ignores, and one that a fit produced has ln(1e-15).
    """
    net = check_network(net, "to_logits")
    refuse_unconfirmed(net, "a fit of its logits")
    net = with_tables(lifted(net, _FITTED_ZERO))

    def logs(array: Array) -> Array:
        xp = namespace(array)
        return xp.log(xp.where(array > 0, array, 1.0))

    logits = {
        name: list(map(logs, jax.tree.leaves(table)))
        if isinstance(table, NoisyMax)
        else logs(table)
        for name, table in zip(net.names, net.tables, strict=True)
    }
    for key, position in _constraint_keys(net).items():
        (table,) = jax.tree.leaves(rule := net.constraints[position])
        if is_traced(table) or is_soft(rule):
            logits[key] = logs(table)
    return logits


def from_logits(net: Network, logits: Mapping[str, Any]) -> Network:
    """The network whose rows are the softmax of `logits`. Works under `jit`, `vmap` and `grad`.

    Args:
        net: gives the structure, the zeros that you wrote, which stay 0, and the tables that
            `logits` leaves out.
        logits: some or all of what `to_logits` returns. Weights of constraints are `exp(logits)`.
            A Series, frame or dictionary in place of an array is read by its labels.
    """
    net = check_network(net, "from_logits")
    if not isinstance(logits, Mapping):
        raise ModelError("from_logits takes {name: array}, as to_logits returns it.")
    filled, keys = with_tables(lifted(net, _FITTED_ZERO)), _constraint_keys(net)
    tables, rules = list(net.tables), list(net.constraints)
    zeros = fitted_zeros(net)
    for key, given in logits.items():
        what = f"The logits of {key!r}"
        if key in keys:
            rule = rules[keys[key]]
            arrays = _arrays([given], [rule.nodes], net, what)
            rules[keys[key]] = _rebuild(rule, arrays, key, normalise=False)
            continue
        table = filled.tables[number := net.variables.number(key)]
        name, parents = net.names[number], net.nodes[number].parents
        if isinstance(table, NoisyMax) and isinstance(given, Iterable):
            arrays = _arrays(given, [*[(parent, name) for parent in parents], (name,)], net, what)
        else:
            arrays = _arrays([given], [(*parents, name)], net, what)
        tables[number] = _rebuild(table, arrays, key, normalise=True)
        if not any(map(is_traced, made := jax.tree.leaves(tables[number]))):
            # A finite logit that underflows is the work of an optimiser, not a written zero.
            parts = zip(made, arrays, jax.tree.leaves(table), strict=True)
            lost = [(new == 0) & np.isfinite(own) & (old > 0) for new, own, old in parts]
            zeros[number] = np.concatenate(lost, axis=None)
    rebuilt = Network.tree_unflatten(net.structure, (tuple(tables), tuple(rules)))
    return marked(rebuilt, zeros).checked()


def _arrays(
    given: Iterable[Any], scopes: list[tuple[str, ...]], net: Network, what: str
) -> list[Array]:
    """The logits of each array of a table, with any labels in the order of its scope's states."""
    arrays = list(given)
    if len(arrays) == len(scopes):
        arrays = [align(a, axes_of(net, s), what) for a, s in zip(arrays, scopes, strict=True)]
    return [as_array(array, what) for array in arrays]


def _rebuild(tree: Any, arrays: list[Array], key: str, normalise: bool) -> Any:
    leaves, treedef = jax.tree.flatten(tree)
    shapes, wanted = ([array.shape for array in some] for some in (arrays, leaves))
    if shapes != wanted:
        raise ModelError(
            f"The logits of {key!r} have the shapes {shapes}. They need those of its numbers, "
            f"{wanted}, as to_logits returns them."
        )
    made = []
    for logits, leaf in zip(arrays, leaves, strict=True):
        xp = namespace(logits, leaf)
        logits = xp.where(leaf > 0, logits, -np.inf)
        if normalise:
            with np.errstate(invalid="ignore"):
                weights = xp.exp(logits - logits.max(axis=-1, keepdims=True))
            made.append(weights / weights.sum(axis=-1, keepdims=True))
        else:
            made.append(xp.exp(logits))
    return jax.tree.unflatten(treedef, made)
