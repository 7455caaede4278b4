"""Writing noisy tables and gates as chains of small ordinary nodes, or as full tables.

Each helper node of a chain combines one more parent with the result so far (parent divorcing), so
the size is linear in the number of parents. The engine and most file formats need this form.
"""

import math
from collections.abc import Container, Mapping, Sequence
from weakref import WeakValueDictionary

import numpy as np

from jaxshield.errors import TooLarge
from jaxshield.model.arrays import MOST_ENTRIES
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.sharing import seal
from jaxshield.tracing import Array

COMPACT = NoisyMax, KOfN
"""The kinds of table that have no axis for each parent, and are expanded into helpers."""

_MOST_IN_FULL = 2**22
"""The most entries of a noisy table or gate that is written out with an axis for each parent."""
_MOST_WHOLE_STATES = 100
"""Up to this many states, one table of states**3 entries takes the higher of two.

With more, ranks are split into two digits, which are compared one after the other.
"""

_CERTAIN = WeakValueDictionary[tuple[tuple[int, ...], bytes], np.ndarray]()
"""The tables that `_certain` has made, for as long as they are in use."""


def fresh_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or that with a number added if the name is taken."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def combining_entries(states: int) -> int:
    """The total size of the tables that take the higher of two states, for a node of `states`."""
    if states <= _MOST_WHOLE_STATES:
        return states**3
    base = _base(states)
    return states * base * (base + 2) + 5 * base**3


def _base(states: int) -> int:
    """The least base in which so many ranks have two digits."""
    return math.isqrt(states - 1) + 1


def _certain(outcomes: np.ndarray, states: int) -> np.ndarray:
    """The deterministic table of a node that takes the state `outcomes[parents' states]`."""
    key = (*outcomes.shape, states), outcomes.tobytes()
    if (table := _CERTAIN.get(key)) is None:
        table = _CERTAIN[key] = seal(1.0 * (outcomes[..., None] == np.arange(states)))
    return table


class _Helpers:
    """Builds the helper nodes of one noisy node or gate.

    `by_pairs`, `by_digits` and `counting` each fill `helpers`, and return the node with helpers for
    its parents. The names of the helpers are added to `taken`.
    """

    def __init__(self, node: Node, taken: set[str]) -> None:
        self.node, self.taken = node, taken
        self.helpers: list[Node] = []

    @property
    def ranks(self) -> np.ndarray:
        return np.array(self.node.table.ranks(self.node.states))

    def add(
        self, role: str, parents: Sequence[str], table: Array, states: Sequence[Label] = ()
    ) -> str:
        """Add a helper, by default with the node's states, and return its name."""
        name = fresh_name(f"{self.node.name}_{role}", self.taken)
        self.taken.add(name)
        self.helpers.append(Node(name, states or self.node.states, parents, table))
        return name

    def by_pairs(self) -> Node:
        """Noisy-max as a chain: each helper takes the higher of the last and of one link."""
        node, ranks = self.node, self.ranks
        higher = _certain(ranks.argsort()[np.maximum.outer(ranks, ranks)], len(ranks))
        pair = [self.add("leak", [], node.table.leak)]
        for number, (parent, link) in enumerate(
            zip(node.parents, node.table.links, strict=True), 1
        ):
            so_far = self.add(f"max{number - 1}", pair, higher) if number > 1 else pair[0]
            pair = [so_far, self.add(f"link{number}", [parent], link)]
        return node.replace(parents=pair, table=higher)

    def by_digits(self) -> Node:
        """Noisy-max for many states: helpers hold the highest rank so far as two digits."""
        node, ranks, base = self.node, self.ranks, _base(len(self.ranks))
        first, second = np.indices((base, base))
        larger = np.maximum(first, second)
        splits = [_certain(digit, base) for digit in divmod(ranks, base)]
        ahead = _certain(np.sign(second - first) + 1, 3)  # The first, neither, or the second.
        highs, lows = _certain(larger, base), _certain(np.stack([first, larger, second]), base)

        def digits(role: str, parents: list[str], table: Array) -> list[str]:
            whole = self.add(role, parents, table)
            pairs = zip(("high", "low"), splits, strict=True)
            return [self.add(f"{role}_{which}", [whole], x, range(base)) for which, x in pairs]

        high, low = digits("leak", [], node.table.leak)
        for number, (parent, link) in enumerate(
            zip(node.parents, node.table.links, strict=True), 1
        ):
            new_high, new_low = digits(f"link{number}", [parent], link)
            leader = self.add(f"ahead{number}", [high, new_high], ahead, range(3))
            high = self.add(f"max{number}_high", [high, new_high], highs, range(base))
            low = self.add(f"max{number}_low", [leader, low, new_low], lows, range(base))
        joined = ranks.argsort().take(first * base + second, mode="clip")
        return node.replace(parents=[high, low], table=_certain(joined, len(ranks)))

    def counting(self, states: Mapping[str, tuple[Label, ...]]) -> Node:
        """A gate as a chain of counters, which stop at the count that settles the outcome."""
        node, gate = self.node, self.node.table
        masks = zip(node.parents, gate.masks([states[p] for p in node.parents]), strict=True)
        counted = {parent: mask for parent, mask in masks if mask.any()}
        # Count the parents that are off instead, where fewer of those settle the outcome.
        spare = len(counted) - gate.k + len(gate.others)
        downwards, size = spare < gate.k, min(spare, gate.k, len(counted)) + 1
        if size**2 * max(map(len, counted.values()), default=0) > MOST_ENTRIES:
            raise TooLarge(
                f"k_of_n of {node.name!r} needs more than {MOST_ENTRIES:.1e} entries to count up "
                f"to {size - 1:,}. Choose a k nearer to 1 or to the number of parents."
            )
        so_far, levels = [], np.arange(size)
        for number, (parent, mask) in enumerate(counted.items(), 1):
            sums = np.add.outer(levels if so_far else 0, mask != downwards).clip(max=size - 1)
            so_far = [
                self.add(f"count{number}", [*so_far, parent], _certain(sums, size), range(size))
            ]
        table = gate.chances(len(counted) - levels if downwards else levels)
        return node.replace(parents=so_far, table=table if so_far else table[0], experience=None)


def noisy_nodes(node: Node, taken: set[str]) -> list[Node]:
    """A noisy node as ordinary nodes: its helpers, and last the node itself.

    The leak and then each link is the table of one helper. The other helpers have only helpers for
    parents, and find the highest state. The helpers' names are added to `taken`.
    """
    if not node.parents:
        return [node.replace(table=node.table.leak)]
    if combining_entries(len(node.states)) > MOST_ENTRIES:
        raise TooLarge(
            f"The noisy table of {node.name!r} needs more than {MOST_ENTRIES:.1e} entries to "
            "combine its causes. Give the node fewer states."
        )
    chain = _Helpers(node, taken)
    last = chain.by_pairs() if len(node.states) <= _MOST_WHOLE_STATES else chain.by_digits()
    return [*chain.helpers, last]


def gate_nodes(node: Node, taken: set[str], states: Mapping[str, tuple[Label, ...]]) -> list[Node]:
    """As `noisy_nodes`, for a gate in a network with these `states`."""
    chain = _Helpers(node, taken)
    last = chain.counting(states)
    return [*chain.helpers, last]


def full_table(node: Node, states: Mapping[str, tuple[Label, ...]], remedy: str) -> Array:
    """A node's table with an axis for each parent, or `TooLarge` with the `remedy`."""
    if not isinstance(node.table, COMPACT):
        return node.table
    above = [states[parent] for parent in node.parents]
    refuse_large(node.name, len(node.states) * math.prod(map(len, above)), remedy, _MOST_IN_FULL)
    if isinstance(node.table, KOfN):
        return node.table.in_full(above)
    return node.table.in_full(node.states)


def refuse_large(name: str, entries: int, remedy: str, most: int = MOST_ENTRIES) -> None:
    """Raise `TooLarge` if the table of the node `name` would have more than `most` entries."""
    if entries > most:
        raise TooLarge(
            f"The full table of {name!r} would have 10^{math.log10(entries):.1f} entries, and the "
            f"limit is {most:,}. {remedy}"
        )


def has_compact(net: Network) -> bool:
    """Whether the network has a noisy table or a gate."""
    return not set(map(type, net.tables)).isdisjoint(COMPACT)


def expand_noisy(net: Network) -> Network:
    """The network without noisy tables or gates: its nodes keep their places, and helpers follow.

    The result has the same distribution only where no constraint's group holds a noisy node,
    since that node's parents change.
    """
    nodes, helpers, taken = [], [], set(net.names)
    for node in net.nodes:
        if isinstance(node.table, KOfN):
            *chain, last = gate_nodes(node, taken, net.variables)
        else:
            *chain, last = noisy_nodes(node, taken) if isinstance(node.table, NoisyMax) else [node]
        nodes.append(last)
        helpers += chain
    marks = net.helpers | {helper.name for helper in helpers}
    return net.replace(nodes=nodes + helpers, helpers=marks)
