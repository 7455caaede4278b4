"""Which rows of a table can occur, judged by the zeros of the tables above it."""

import numpy as np

from jaxshield.formats.problems import MAX_ENTRIES
from jaxshield.model.network import Network


def possible_rows(net: Network, name: str) -> np.ndarray | None:
    """For each row of a node's table, whether its parents' states have a probability above 0.

    Findings are left aside, and the tables must be plain. The result is flat, or None if the
    question takes too much memory.
    """
    from opt_einsum import contract, contract_path, get_symbol

    parents, sizes = net.structure.parents, net.variables.sizes
    asked = parents[net.variables.numbers[name]]
    factors: list[tuple[tuple[int, ...], np.ndarray]]
    factors = [((node,), np.ones(sizes[node], bool)) for node in asked]
    pending, seen = list(asked), set(asked)
    for node in pending:
        # A table without zeros allows each state whatever its parents are: the search ends there.
        if not (allowed := net.tables[node] > 0).all():
            factors.append(((*parents[node], node), allowed))
            pending += [parent for parent in parents[node] if parent not in seen]
            seen.update(parents[node])
    if not factors:
        return np.ones(1, bool)
    # On booleans, a sum of products is an "or" of "and"s, which cannot underflow.
    inputs = ",".join("".join(map(get_symbol, scope)) for scope, _ in factors)
    formula = f"{inputs}->{''.join(map(get_symbol, asked))}"
    tables = [table for _, table in factors]
    path, plan = contract_path(formula, *tables, optimize="greedy")
    if plan.largest_intermediate > MAX_ENTRIES or plan.opt_cost > 100 * MAX_ENTRIES:
        return None
    return np.ravel(contract(formula, *tables, optimize=path))
