"""The links and leaks of many noisy nodes, as index arrays into one vector of entries.

A noisy-max node's states have *ranks*, from 0 for the lowest. Each cause, and the leak, draws a
rank from its *link* table, and the node takes the highest. To observe rank r is thus to say that no
cause passed r and that some cause reached it. Throughout, `less` is a cause's chance of a rank
below r, and `equal` its chance of r itself.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxshield.model.network import Network
from jaxshield.packing import join, unpack
from jaxshield.segments import ranges, starts_of
from jaxshield.tracing import Array, Part, Table, concrete, constant, is_traced, namespace


def sum_by(places: np.ndarray, values: Array, length: int) -> Array:
    """`np.bincount(places, values, length)`, for traced values too."""
    if is_traced(values):
        return jnp.zeros(length, values.dtype).at[places].add(values)
    return np.bincount(places, values, length).astype(float, copy=False)


def end_to_end(tables: Sequence[Table]) -> Array:
    """Tables flattened into one vector. All parts of a packed vector take one traced operation."""
    parts = [table for table in tables if isinstance(table, Part)]
    if not parts:
        return join([concrete(table) for table in tables])
    pieces: list[Array] = [
        np.concatenate([[], *[x for x in tables if not isinstance(x, Part)]], axis=None)
    ]
    offsets, starts, length = {}, [], 0
    for packed in dict.fromkeys([part.packed for part in parts]):
        offsets[packed] = sum(map(len, pieces))
        pieces.append(unpack(Part(packed, 0, packed.vector.shape)))
    for table in tables:
        starts.append(offsets[table.packed] + table.start if isinstance(table, Part) else length)
        length += 0 if isinstance(table, Part) else table.size
    return join(pieces)[ranges(np.array(starts), np.array([table.size for table in tables]))]


class Links:
    """The layout of some noisy nodes' tables: each node's links and then its leak, end to end.

    A leak counts as a link from a cause with one state, numbered after the network's nodes. A
    *line* is one row of a link: what one state of a cause does to the node. The states of all nodes
    are numbered in one run, from 0 to `states`.

    Attributes:
        sizes, offsets: for each node and the leak, the number of its states, and the number of the
            first.
        owner: for each state, its node.
        first_link, link_count: for each node, its first link and how many it has; 0 for other
            nodes.
        cause, node, first_line: for each link, its two ends and its first line.
        link, state, start: for each line, its link, the state of its cause, and its place among the
            entries.
        lowest: for each line, the entry that is its chance of the node's lowest state.
        rank: for each state, its rank within its node.
        by_rank: the inverse. At `offsets[node] + r` it has the code of the node's state of rank r.
    """

    def __init__(self, net: Network, nodes: Sequence[int]) -> None:
        parents, leak, variables = net.structure.parents, len(net), net.variables
        self.sizes = sizes = np.array([*variables.sizes, 1])
        self.offsets = starts_of(sizes)
        self.states = int(sizes.sum())
        self.owner = np.arange(len(sizes)).repeat(sizes)
        self.link_count = np.zeros(len(sizes), int)
        self.link_count[list(nodes)] = [len(parents[node]) + 1 for node in nodes]
        self.first_link = starts_of(self.link_count)
        self.cause = np.fromiter(chain.from_iterable([(*parents[n], leak) for n in nodes]), int)
        self.node = np.arange(len(sizes)).repeat(self.link_count)
        heights = sizes[self.cause]
        self.first_line = starts_of(heights)
        self.link = np.arange(len(heights)).repeat(heights)
        self.state = ranges(self.offsets[self.cause], heights)
        self.rank = np.arange(self.states) - self.offsets[self.owner]
        for node in nodes:
            ranks = net.packed_tables[node].ranks(variables[variables.names[node]])
            self.rank[self.offsets[node] : self.offsets[node + 1]] = ranks
        self.by_rank = np.lexsort((self.rank, self.owner)) - self.offsets[self.owner]
        owners = self.node[self.link]
        self.start = starts_of(sizes[owners])
        self.lowest = self.start + self.by_rank[self.offsets[owners]]

    def of_nodes(self, nodes: np.ndarray) -> np.ndarray:
        """The links of some nodes, end to end."""
        return ranges(self.first_link[nodes], self.link_count[nodes])

    def lines(self, links: np.ndarray) -> np.ndarray:
        """The lines of some links, end to end."""
        return ranges(self.first_line[links], self.sizes[self.cause[links]])

    def states_of(self, causes: np.ndarray) -> np.ndarray:
        """The numbers of the states of some nodes, end to end."""
        return ranges(self.offsets[causes], self.sizes[causes])

    def thresholds(self, links: np.ndarray, ranks: np.ndarray) -> "Thresholds":
        """Where to find `less` and `equal` for the lines of some links, given a rank for each
        link.
        """
        lines, heights = self.lines(links), self.sizes[self.cause[links]]
        starts, firsts = self.start[lines], self.offsets[self.node[links]].repeat(heights)
        ranks = ranks.repeat(heights)
        lower = starts.repeat(ranks) + self.by_rank[ranges(firsts, ranks)]
        at = starts + self.by_rank[firsts + ranks]
        return Thresholds(lines, lower, np.arange(len(lines)).repeat(ranks), at)


class Thresholds(NamedTuple):
    """Some lines, each with a rank, and the places of their `less` and `equal` among the entries.

    Attributes:
        lines: their numbers.
        lower: the entries for all ranks below the line's.
        lower_line: for each of those, its position in `lines`.
        at: for each line, the entry for its rank.
    """

    lines: np.ndarray
    lower: np.ndarray
    lower_line: np.ndarray
    at: np.ndarray

    def chances(self, entries: Array) -> tuple[Array, Array]:
        """`less` and `equal` for each line."""
        return sum_by(self.lower_line, entries[self.lower], len(self.lines)), entries[self.at]

    def add_gradient(self, gradient: np.ndarray, slopes: np.ndarray) -> None:
        """Add `slopes`, (lines, 2, 2) derivatives by `chain_tables`, to a gradient by the
        entries.
        """
        np.add.at(gradient, self.lower, (slopes[:, 0, 0] + slopes[:, 1, 1])[self.lower_line])
        np.add.at(gradient, self.at, slopes[:, 0, 1] + slopes[:, 1, 1])


def chain_tables(less: Array, equal: Array, states: int = 2) -> Array:
    """The transition tables (..., before, after) of a chain that takes in one cause after another.

    The chain's state says whether the highest rank so far is below r (0), at r (1) or above r (2).
    With two states the last is left out, as evidence of rank r rules it out:

        [[less, equal       ],
         [0,    less + equal]]
    """
    xp, never = namespace(less, equal), 0 * less
    rows = [[less, equal], [never, less + equal]]
    if states == 3:
        more = 1 - less - equal
        more = more - constant(more).clip(max=0)  # Rounding can leave it below 0.
        rows = [[*rows[0], more], [*rows[1], more], [never, never, never + 1]]
    return xp.stack([*chain(*rows)], axis=-1).reshape(*less.shape, states, states)


class GroupProducts:
    """The product of the chances in each of `count` groups, as `exp(logs) * gate`.

    Logarithms keep long products in range, but have no derivative at 0. So chances of 0 stay
    outside them, in the gate.

    Attributes:
        logs: for each group, the sum of ln of its chances that are not 0.
        gate: 1 for a group without a chance of 0, and otherwise 0. With just one such chance, the
            gate is that chance, and so has the right derivative.
    """

    def __init__(self, groups: np.ndarray, chances: Array, count: int) -> None:
        xp, self._groups, self._zero = namespace(chances), groups, chances == 0
        self._nonzero = xp.where(self._zero, 1, chances)
        self.logs = sum_by(groups, xp.log(self._nonzero), count)
        self._zeros = sum_by(groups, self._zero * 1.0, count)
        only = sum_by(groups, self._zero * chances, count)
        self.gate = xp.where(self._zeros == 0, 1, only * (self._zeros == 1))

    @property
    def values(self) -> Array:
        return namespace(self.logs).exp(self.logs) * self.gate

    def gradient(self, slopes: np.ndarray) -> np.ndarray:
        """Derivatives by the chances, from `slopes` by `gate`."""
        others = self._zeros[self._groups] - self._zero
        return np.where(others == 0, slopes[self._groups], 0) / concrete(self._nonzero)


def combined_chances(
    less: Array, equal: Array, groups: np.ndarray, count: int
) -> tuple[Array, Array]:
    """`less` and `equal` for the highest rank in each group of independent causes.

    They are prod(less), and prod(less + equal) - prod(less). The second is computed as prod(less +
    equal) (1 - exp(-sum of ln(1 + equal / less))), which subtracts nothing.
    """
    xp = namespace(less, equal)
    below, at_most = (
        GroupProducts(groups, less, count),
        GroupProducts(groups, less + equal, count).values,
    )
    push = sum_by(groups, xp.log1p(equal / xp.where(less > 0, less, 1)), count)
    # The difference would lose digits, except where it takes away 0.
    at = xp.where(below.gate == 0, at_most - below.values, -xp.expm1(-push) * at_most)
    return below.values, at


def push_of(less: Array, equal: Array) -> np.ndarray:
    """-ln of the chance that a cause stays below a rank, given that it does not pass it."""
    return np.log1p(np.where(equal > 0, equal / less, 0))


class Lowest(GroupProducts):
    """The probability of some noisy nodes that are observed in their lowest state.

    Every cause must have drawn rank 0, so this factorises over the causes. The groups are the
    states of all nodes, and each has the product of the chances of rank 0 over the links from it.

    Attributes:
        causes: for each node and the leak, whether it has a link to one of those nodes.
        places: the entries that are multiplied.
    """

    def __init__(self, links: Links, nodes: np.ndarray, entries: Array) -> None:
        lines = links.lines(node_links := links.of_nodes(nodes))
        self.causes = np.bincount(links.cause[node_links], minlength=len(links.sizes)) > 0
        self.places = links.lowest[lines]
        super().__init__(links.state[lines], entries[self.places], links.states)
