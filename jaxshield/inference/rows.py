"""Evidence as the engine's rows, and such rows as `Cases` again."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import RowFactors, Rows
from jaxshield.evidence.cases import Cases
from jaxshield.evidence.likelihood import Key, Likelihood
from jaxshield.evidence.observations import Observations
from jaxshield.model.variables import Variables
from jaxshield.tracing import Array, is_traced, namespace


def rows_of(seen: Observations) -> Rows:
    """Encoded evidence as the engine's rows.

    Likelihoods of one shape and type are stacked into one block, which keeps traced operations few.
    Concrete ones stay apart from traced ones, and so keep their float64.
    """
    if not seen.likelihoods:
        return Rows(seen.columns, seen.codes, complete=seen.complete)
    alike: dict[tuple[bool, object], tuple[list[int], list[Array]]] = {}
    for key, likelihood in seen.likelihoods.items():
        values = likelihood.values
        kind = key if isinstance(key, tuple) else (values.shape, values.dtype, is_traced(values))
        nodes, arrays = alike.setdefault((likelihood.log is not None, kind), ([], []))
        nodes += key if isinstance(key, tuple) else [key]
        arrays.append(values)
    soft = [
        RowFactors(tuple([(node,) for node in nodes]), _block(arrays, nodes, len(seen.codes)), log)
        for (log, _), (nodes, arrays) in alike.items()
    ]
    return Rows(seen.columns, seen.codes, tuple(soft), complete=seen.complete)


def _block(arrays: list[Array], nodes: list[int], rows: int) -> Array:
    """Likelihoods of one shape as one array of floats, (rows, nodes, states)."""
    first = table = arrays[0]
    if len(arrays) > 1:
        table = (jax.lax if is_traced(first) else np).concatenate(arrays, first.ndim - 1)
    if table.dtype not in (np.float32, np.float64):
        table = table.astype(jnp.result_type(float))
    shape = len(nodes), first.shape[-1]
    table = table.reshape(table.size // (shape[0] * shape[1]), *shape)
    return table if len(table) == rows else namespace(table).broadcast_to(table, (rows, *shape))


def cases_of(rows: Rows, variables: Variables) -> Cases:
    """The inverse of `rows_of`, for rows whose soft factors are each on one variable."""
    likelihoods: dict[Key, Likelihood] = {}
    for scopes, table, log in rows.soft:
        names = tuple([variables.names[node] for (node,) in scopes])
        key, values = (names[0], table[:, 0]) if len(names) == 1 else (names, table)
        likelihoods[key] = Likelihood.of(values, log)
    columns = [variables.names[node] for node in rows.columns]
    return Cases(columns, rows.codes, variables, likelihoods=likelihoods)
