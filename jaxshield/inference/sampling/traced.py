"""Exact samples inside the caller's `jit` or `vmap`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.graph import FactorGraph
from jaxshield.engine.loopy.messages import log_values
from jaxshield.engine.types import Task
from jaxshield.evidence.cases import BLANK
from jaxshield.inference.query import Query
from jaxshield.inference.sampling.categorical import parent_strides
from jaxshield.model.network import Network
from jaxshield.model.structure import reach
from jaxshield.modes import numpy_rules
from jaxshield.shielding.groups.membership import groups_of
from jaxshield.tracing import Array, constant


def traced_samples(query: Query, n: int, words: Array, restricted: Sequence[int]) -> jax.Array:
    """`n` samples for each row of a query, (rows * n, variables), blank where a row is impossible.

    The engine draws the constrained nodes, those with evidence, and all above them. The rest are
    drawn from their own tables in one loop, so the time to compile does not grow with the network.

    Args:
        words: the seed, as two 32-bit words.
        restricted: the nodes of which the model itself may rule out states.
    """
    model, rows = query.model, query.rows
    groups = groups_of(model) if isinstance(model, Network) else ()
    wanted = {*restricted, *rows.columns}.union(*rows.soft_scopes, *[x.members for x in groups])
    query.lower(sorted(wanted))
    graph, order = query.graph, model.structure.order if isinstance(model, Network) else ()
    # Variable i has factor i as its table, as do the helpers of noisy nodes.
    tables = (
        graph.structure.scopes if order else [(variable,) for variable in range(len(graph.sizes))]
    )
    parents = [scope[:-1] for scope in tables]
    upstream = sorted(reach(wanted, parents))
    with numpy_rules():
        upstream_key, forward_key = jax.random.split(
            jax.random.wrap_key_data(jnp.asarray(words), impl="threefry2x32")
        )
        origins = np.arange(rows.length).repeat(n)
        seeds = jax.random.bits(upstream_key, (len(origins), 2), np.uint32)
        query.rows = query.rows.take(origins)._replace(seeds=seeds)
        log_mass, drawn = query.run(Task("sample", tuple([(variable,) for variable in upstream])))
        states = (
            jnp.zeros((len(graph.sizes), len(origins)), np.int32)
            .at[np.array(upstream, int)]
            .set(drawn)
        )
        if rest := _parents_first(order, parents, set(upstream)):
            states = _draw_forward(graph, rest, states, forward_key)
        return jnp.where(jnp.isfinite(log_mass), states, BLANK).T


def _parents_first(
    nodes: Sequence[int], parents: Sequence[Sequence[int]], done: set[int]
) -> list[int]:
    """The `nodes` that are not `done`, in their order, each after its helper variables."""
    order: list[int] = []
    for node in (node for node in nodes if node not in done):
        helpers = [node]
        for child in helpers:
            helpers += [parent for parent in parents[child] if parent >= len(nodes)]
        order += [*sorted(helpers[1:]), node]
    return order


def _draw_forward(
    graph: FactorGraph, order: list[int], states: jax.Array, key: jax.Array
) -> jax.Array:
    """Fill in `states`, (variables, samples), in `order`, each variable from its table.

    This takes the Gumbel-max trick and not an inverse CDF: traced tables may be given as
    logarithms, and it reads those as they are.
    """
    structure, logs = graph.structure, constant(log_values(graph))
    parents, strides = parent_strides([structure.scopes[v][:-1] for v in order], graph.sizes)
    starts, sizes = (np.array(each, np.int32)[order] for each in (structure.starts, graph.sizes))
    choices = np.arange(sizes.max(), dtype=np.int32)[:, None]

    def draw(states: jax.Array, step: tuple[Array, ...]) -> tuple[jax.Array, None]:
        variable, start, size, parents, strides, key = step
        row = start + size * (states[parents] * strides[:, None]).sum(axis=0)
        logits = jnp.where(choices < size, jnp.take(logs, row + choices, mode="clip"), -np.inf)
        drawn = jax.random.categorical(key, logits, axis=0)
        return states.at[variable].set(drawn.astype(np.int32)), None

    steps = np.array(order), starts, sizes, parents, strides, jax.random.split(key, len(order))
    return jax.lax.scan(draw, states, steps)[0]
