"""How likely each counted node is to be on, given the shield nodes, and how many then are."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxshield.engine.types import Factor
from jaxshield.errors import TooLarge
from jaxshield.shielding.groups.blocks import by_block, split_count
from jaxshield.shielding.groups.problem import Problem
from jaxshield.shielding.groups.rules import Tally
from jaxshield.tracing import Array, concrete


def chances_on(problem: Problem, tally: Tally) -> list[Factor]:
    """P(on | shield nodes) for each block of the group's count, over the nodes it depends on.

    A counted parent is taken to be off. These only shape the fit: f comes from the true tables.
    """
    off = {node: mask.argmin() for node, mask in zip(tally.scope, tally.masks, strict=True)}

    def cut(factor: Factor) -> Factor:
        *parents, node = factor.scope
        index = tuple([off.get(parent, slice(None)) for parent in parents])
        return Factor(
            (*[p for p in parents if p not in off], node), concrete(factor.table)[index], True
        )

    batches = split_count(replace(problem, tables=tuple(map(cut, problem.tables))), tally)
    if batches is None:
        raise TooLarge(
            f"A node of {problem} depends on too many shield nodes for the table of a fitted "
            "shield. Observe the shield nodes in each query, or give that node fewer causes."
        )
    on = [np.minimum(chances[..., 1] + chances[..., 2], 1) for _, chances in batches]
    return [Factor(scope, np.asarray(table)) for scope, table in by_block(batches, on)]


def log_counts(on: Array, rows: Array, empty: Array) -> Array:
    """ln P(count) of independent events, (counts, samples), with -inf near underflow.

    Args:
        on: the events' possible chances.
        rows: (events, samples), positions in `on`.
        empty: the distribution of a count of nothing. Its last entry stands for all above it.
    """

    def add(counts: Array, row: Array) -> tuple[Array, None]:
        moved = counts[:-1] * on[row]
        return counts + (jnp.pad(moved, [(1, 0), (0, 0)]) - jnp.pad(moved, [(0, 1), (0, 0)])), None

    counts, _ = jax.lax.scan(add, jnp.tile(empty[:, None], rows.shape[1]), rows)
    return jnp.where(counts > 1e-200, jnp.log(jnp.maximum(counts, 1e-200)), -np.inf)
