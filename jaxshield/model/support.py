"""Which states can occur, judged by where a network's tables have zeros."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxshield.model.network import Network
from jaxshield.tracing import Array, is_traced

Allowed = tuple[Sequence[int], Array]
"""A boolean factor: some variables, and which of their joint states are allowed."""

_MOST_ENTRIES = 10**8
"""The largest intermediate array of `satisfiable`. It may take 100 times as many operations."""


def allowed_above(net: Network, nodes: Iterable[int]) -> list[Allowed]:
    """A boolean factor `table > 0` for some nodes and for their ancestors, the nearest first.

    The tables must be arrays, not noisy or gates. A table without zeros allows each state whatever
    its parents are, so it is left out, and the search does not go on to its parents.
    """
    parents, factors = net.structure.parents, []
    pending = list(dict.fromkeys(nodes))
    seen = set(pending)
    for node in pending:
        table = net.tables[node]
        if table is not None and (is_traced(table) or not table.all()):
            factors.append(((*parents[node], node), table > 0))
            pending += [parent for parent in parents[node] if parent not in seen]
            seen.update(parents[node])
    return factors


def satisfiable(factors: Sequence[Allowed], asked: Sequence[int] = ()) -> Array | None:
    """For each joint state of `asked`, whether some state of the rest makes all factors true.

    None if the question takes too much memory or time.
    """
    from opt_einsum import contract, contract_path, get_symbol

    symbols: dict[int, str] = {}

    def spell(scope: Sequence[int]) -> str:
        return "".join(symbols.setdefault(v, get_symbol(len(symbols))) for v in scope)

    # On booleans, a sum of products is an "or" of "and"s, which cannot underflow.
    formula = f"{','.join(spell(scope) for scope, _ in factors)}->{spell(asked)}"
    tables = [table for _, table in factors]
    path, plan = contract_path(formula, *tables, optimize="greedy")
    if plan.largest_intermediate > _MOST_ENTRIES or plan.opt_cost > 100 * _MOST_ENTRIES:
        return None
    backend: Any = "jax" if any(map(is_traced, tables)) else "numpy"
    return contract(formula, *tables, optimize=path, backend=backend, use_blas=False)


def possible_rows(net: Network, name: str) -> np.ndarray | None:
    """(rows,): for each row of a node's table, whether its parents' states can occur.

    Findings are ignored, and the tables must be arrays. None if the question is too costly.
    """
    asked = net.structure.parents[net.variables.numbers[name]]
    if not asked:
        return np.ones(1, bool)
    anything = [((node,), np.ones(net.variables.sizes[node], bool)) for node in asked]
    possible = satisfiable(anything + allowed_above(net, asked), asked)
    return None if possible is None else np.ravel(possible)
