"""Reading the options of `fit` that name nodes: `frozen`, `tied` and `pseudocount`."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxshield.errors import ModelError, OptionError, listing
from jaxshield.model.alignment import is_labelled, is_pandas
from jaxshield.model.constraints import AnyConstraint
from jaxshield.model.network import Network


def frozen_items(frozen: Any) -> list[Any]:
    """`frozen`, which is None, one name or constraint, or any iterable of them, as a list."""
    if frozen is None:
        return []
    many = isinstance(frozen, Iterable) and not isinstance(frozen, str)
    return list(frozen) if many else [frozen]


def tied_sets(tied: Any) -> list[list[Any]]:
    """`tied` as lists of names, which can be read more than once. None has no sets."""

    def listed(items: Any) -> list[Any]:
        if isinstance(items, str) or not isinstance(items, Iterable):
            raise OptionError(
                "tied takes lists of names, such as tied=[['A1', 'A2'], ['B1', 'B2']]."
            )
        return list(items)

    return [] if tied is None else [listed(names) for names in listed(tied)]


def read_frozen(net: Network, frozen: Any) -> tuple[set[int], set[tuple[str, ...]]]:
    """The frozen nodes, and the nodes of each frozen constraint."""
    items = frozen_items(frozen)
    nodes = set(net.variables.select([x for x in items if not isinstance(x, AnyConstraint)]))
    held = {rule.nodes for rule in items if isinstance(rule, AnyConstraint)}
    if unknown := held - {rule.nodes for rule in net.constraints}:
        raise ModelError(f"The network has no constraint on {listing(min(unknown))} to freeze.")
    if empty := [net.names[node] for node in sorted(nodes) if net.tables[node] is None]:
        raise ModelError(f"{listing(empty)}: frozen, but without a table. Give one, or unfreeze.")
    return nodes, held


def read_ties(net: Network, sets: list[list[Any]], frozen: set[int]) -> dict[int, int]:
    """For each node in the `sets` of names, the first node of its set, whose table it shares."""
    leaders: dict[int, int] = {}
    for nodes in map(net.variables.select, sets):
        for node in nodes:
            if node in leaders or node in frozen:
                problem = "tied twice" if node in leaders else "both frozen and tied"
                raise OptionError(f"{net.names[node]!r} is {problem}. Name it once.")
            _check_alike(net, nodes[0], node)
            leaders[node] = nodes[0]
    return leaders


def _check_alike(net: Network, first: int, second: int) -> None:
    """Refuse to tie two nodes unless each entry means the same in both their tables."""
    states, others = (
        [net.variables[net.names[n]] for n in (*net.structure.parents[node], node)]
        for node in (first, second)
    )
    # A noisy table also ranks its node's states.
    orders = [getattr(net.tables[node], "order", None) for node in (first, second)]
    ranks = [x and list(map(s[-1].index, x)) for x, s in zip(orders, (states, others), strict=True)]
    if (
        list(map(len, states)) != list(map(len, others))
        or any(a != b and set(a) == set(b) for a, b in zip(states, others, strict=True))
        or ranks[0] != ranks[1]
    ):
        raise ModelError(
            f"{net.names[first]!r} and {net.names[second]!r} cannot be tied. Their tables must be "
            "of one kind and shape, with the states of each axis in the same order."
        )


def has_one_level(counts: Any) -> bool:
    """Whether labelled numbers have one level of labels, as a Series or a flat dictionary has."""
    if isinstance(counts, Mapping):
        return not any(
            isinstance(key, tuple) or is_labelled(value) or np.ndim(value)
            for key, value in counts.items()
        )
    if is_pandas(counts):
        return counts.ndim == 1 and counts.index.nlevels == 1
    return hasattr(counts, "_asdict") or getattr(counts, "ndim", 0) == 1
