"""All the numbers of a network as one flat vector, and which of them may move."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError, OptionError, TooLarge
from jaxshield.learn.fitting.node_options import has_one_level, read_frozen, read_ties, tied_sets
from jaxshield.lowering.gradients import traced_network
from jaxshield.model.alignment import align, is_labelled, is_pandas
from jaxshield.model.arrays import check_weights
from jaxshield.model.constraints import AnyConstraint, Constraint
from jaxshield.model.entries import Block, Distributions, blocks_of
from jaxshield.model.fitted_zeros import fitted_zeros, marked
from jaxshield.model.labels import Label
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.model.sharing import seal
from jaxshield.segments import split
from jaxshield.tracing import Array, Packed, SameArray

TINY = 1e-100
"""Stands for 0 in a free entry, as compiled code is only reused while the zeros stay the same."""

NEGLIGIBLE = 1e-50
"""A count or an entry below this is what remains of a `TINY`, and means 0."""

MOST_ENTRIES = 10**8  # The most entries in a table that is made for a node without one.


def is_soft(rule: AnyConstraint) -> bool:
    """Whether a constraint has weights that do more than allow and forbid."""
    if not isinstance(rule, Constraint):
        return False
    return bool(rule.table.all() or np.ptp(rule.table[rule.table > 0]) > 0)


def with_tables(net: Network) -> Network:
    """The network with a uniform table for each node that has none."""
    tables, sizes = list(net.tables), net.variables.sizes
    for node, parents in enumerate(net.structure.parents):
        if tables[node] is None:
            shape = [sizes[variable] for variable in (*parents, node)]
            if math.prod(shape) > MOST_ENTRIES:
                raise TooLarge(
                    f"The table of {net.names[node]!r} would have over {MOST_ENTRIES:,} entries. "
                    "Give it fewer parents, or a noisy_or or noisy_max table to start from."
                )
            tables[node] = np.full(shape, 1 / sizes[node])
    return Network.tree_unflatten(net.structure, (tuple(tables), net.constraints))


def axes_of(net: Network, names: Iterable[str]) -> dict[str, tuple[Label, ...]]:
    """`{name: states}` for the axes of an array, as `align` takes them."""
    return {name: net.variables[name] for name in names}


class Parameters:
    """The layout of a fit's parameter vector, and which of its entries may move.

    The vector, called `values` throughout, holds the rows of all tables end to end, and then the
    weights of each constraint as one row that sums to 1. A table that is tied stands in it once.
    The network's own *entries* (see `model.entries`) have it once for each node.

    The arguments are those of `fit`.

    Attributes:
        net: the network as it was given.
        filled: the same with a uniform table for each node that has none.
        leaves: the arrays of `filled` as a pytree.
        blocks: the place of each of those in the vector. Tied tables share a span.
        of_node: each node's blocks: one, or the links and leak of a noisy table, or none for a
            gate.
        rows: how the vector is cut into rows.
        frozen: the nodes whose tables stay as they are.
        given: the values in the network, uniform where it has no table.
        free: a mask of the entries that may move: not frozen, not zeros that the user wrote, and
            not yet fixed by `fix`.
        allowed: `free` as it was before any call of `fix`.
        prior: the pseudo-count of each entry.
    """

    def __init__(
        self,
        net: Network,
        frozen: Any = (),
        tied: Any = (),
        pseudocount: Any = 0,
        learn_weights: bool | None = None,
        keep_zeros: bool = True,
    ) -> None:
        self.net, self.filled = net, with_tables(net)
        self.leaves, self._treedef = jax.tree.flatten(self.filled)
        self.frozen, held = read_frozen(net, frozen)
        leaders = read_ties(net, tied_sets(tied), self.frozen)
        self._lay_out(leaders)
        rules = [rule for rule in net.constraints if isinstance(rule, Constraint)]
        learned = iter(
            rule.nodes not in held and (is_soft(rule) if learn_weights is None else learn_weights)
            for rule in rules
        )
        size = int(self.rows.lengths.sum())
        self.given, self.free = np.full(size, np.nan), np.ones(size, bool)
        # For each node with zeros from an earlier fit, their mask in each of its blocks in turn.
        earlier = {
            node: iter(split(zeros, [math.prod(block.shape) for block in self.of_node[node]]))
            for node, zeros in fitted_zeros(net).items()
        }
        for block, leaf in zip(self.blocks, self.leaves, strict=True):
            node, span, values = block.node, block.span, leaf.ravel()
            if node is None:
                self.given[span] = values / values.sum()
                self.free[span] = (values > 0) & next(learned)
                continue
            if np.isnan(self.given[span.start]) and net.tables[node] is not None:
                self.given[span] = values
            if node in self.frozen:
                self.free[span] = False
            elif keep_zeros or isinstance(net.tables[node], NoisyMax):
                self.free[span] &= (values > 0) | (node in earlier and next(earlier[node]))
        np.copyto(self.given, 1 / self.sums(np.ones(size)), where=np.isnan(self.given))
        if leaders:
            self._share_zeros()
        self.prior = self._pseudocounts(pseudocount) * self.free
        self.allowed = self.free

    def _lay_out(self, leaders: dict[int, int]) -> None:
        """Give each array its span. `leaders` maps each tied node to the first node of its set."""
        self.blocks: list[Block] = []
        self.of_node: list[list[Block]] = [[] for _ in self.net.names]
        spans: dict[Any, slice] = {}
        shapes, size = [], 0
        for number, (node, _, shape) in enumerate(blocks_of(self.filled)):
            key = number if node is None else (leaders.get(node, node), len(self.of_node[node]))
            if key not in spans:
                spans[key] = slice(size, size := size + math.prod(shape))
                shapes.append((math.prod(shape),) if node is None else shape)
            self.blocks.append(Block(node, spans[key], shape))
            if node is not None:
                self.of_node[node].append(self.blocks[-1])
        self.rows = Distributions.of(shapes)
        # With ties, the position in the vector of each of the network's entries.
        self._sources = np.hstack([np.r_[block.span] for block in self.blocks]) if leaders else None

    def entries(self, values: SameArray) -> SameArray:
        """The network's entries for a vector: each tied table is repeated for each of its nodes."""
        return values if self._sources is None else values[self._sources]

    def gathered(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient by the network's entries as one by the vector: tied tables add up."""
        return gradient if self._sources is None else np.bincount(self._sources, gradient)

    @property
    def moving(self) -> set[int | None]:
        """The nodes that have a free entry, and None if a constraint has."""
        return {block.node for block in self.blocks if self.free[block.span].any()}

    def _share_zeros(self) -> None:
        """A zero in one of several tied tables holds for them all."""
        for node, blocks in enumerate(self.of_node):
            rows = [self.view(self.free, block).any(axis=-1).all() for block in blocks]
            if node not in self.frozen and not all(rows):
                raise ModelError(
                    f"The zeros of the tables tied to {self.net.names[node]!r} leave a row "
                    "with no state. Give the tied nodes the same zeros."
                )
        self.given = self.normalised(self.given, self.given)

    def _pseudocounts(self, pseudocount: Any) -> np.ndarray:
        """The argument `pseudocount` as a vector."""
        prior, names = np.zeros(len(self.given)), self.net.names
        if pseudocount is None:
            return prior
        if (  # A Series that is indexed by nodes, and not by states.
            has_one_level(pseudocount)
            and is_pandas(pseudocount)
            and set(pseudocount.index) <= set(names)
        ):
            pseudocount = dict(pseudocount.items())
        if not isinstance(pseudocount, Mapping):
            used = is_labelled(pseudocount) or np.any(pseudocount != 0)
            pseudocount = dict.fromkeys(names, pseudocount) if used else {}
        for name, counts in pseudocount.items():
            node = self.net.variables.number(name)
            what, own = f"The pseudocount of {name!r}", self.net.nodes[node]
            try:
                if is_labelled(counts):
                    by_state = has_one_level(counts) or isinstance(own.table, NoisyMax)
                    axes = axes_of(self.net, [*(() if by_state else own.parents), own.name])
                    counts = align(counts, axes, what, fill=0.0)
                counts = check_weights(counts, what)
                blocks = self.of_node[node]
                if len(blocks) > 1 and counts.shape == self.rows_of(prior, node).shape:
                    # A noisy table: the rows of each link in turn, and then the leak.
                    self.rows_of(prior, node)[:] = counts
                    continue
                for block in blocks:
                    self.view(prior, block)[...] = counts
            except ModelError as error:
                raise OptionError(str(error)) from None
            except ValueError:
                shape = self.of_node[node][0].shape
                raise OptionError(
                    f"The pseudocount of {name!r} has shape {counts.shape}. Give a number, one "
                    f"for each state, or one for each entry of its table: {shape}."
                ) from None
        return prior

    @staticmethod
    def view(values: SameArray, block: Block) -> SameArray:
        """A block's part of a vector, in the block's shape."""
        return values[block.span].reshape(block.shape)

    def span_of(self, node: int) -> slice:
        """Where a node's blocks lie in the vector. Tied nodes have the same span."""
        blocks = self.of_node[node]
        return slice(blocks[0].span.start, blocks[-1].span.stop)

    def rows_of(self, vector: np.ndarray, node: int) -> np.ndarray:
        """A view of a node's part of a vector, as (rows, states)."""
        return vector[self.span_of(node)].reshape(-1, self.net.variables.sizes[node])

    def has_choice(self, node: int) -> bool:
        """Whether some row of a node's table allows more than one state, and so could differ."""
        return bool((self.rows_of(self.allowed, node).sum(axis=1) > 1).any())

    def mask(self, nodes: Collection[int | None]) -> np.ndarray:
        """The entries that belong to any of some nodes. None stands for the constraints."""
        chosen = np.zeros(len(self.given), bool)
        for block in self.blocks:
            if block.node in nodes:
                chosen[block.span] = True
        return chosen

    def fix(self, entries: np.ndarray, values: np.ndarray) -> None:
        """Give the whole rows under the mask `entries` their final values, and stop them moving."""
        self.given = np.where(entries, values, self.given)
        self.free = self.free & ~entries

    def sums(self, values: np.ndarray) -> np.ndarray:
        """For each entry, the sum of its row. Leading axes are kept."""
        return self.rows.sums(values)

    def normalised(self, weights: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
        """The free entries of `weights`, scaled so that each row sums to 1.

        Rows in which they sum to 0 are taken from `otherwise`.
        """
        weights = weights * self.free
        sums = self.sums(weights)
        out = np.broadcast_to(otherwise, weights.shape).copy()
        return np.divide(weights, sums, out=out, where=sums > 0)

    def lifted(self, values: np.ndarray) -> np.ndarray:
        """`values` with each free entry at `TINY` or above."""
        return np.maximum(values, TINY * self.free)

    def log_prior(self, values: np.ndarray) -> Any:
        """Σ pseudo-count ln(value) over the last axis of `values`."""
        used = self.prior > 0
        return np.log(values[..., used]) @ self.prior[used]

    def traced(self, values: Array) -> Network:
        """The network of a traced vector. Tables with no free entry stay concrete."""
        packed = Packed(self.entries(values), nonzero=self.entries(self.free | (self.given > 0)))
        return traced_network(self.network(self.given), packed, self.moving)

    def network(self, values: np.ndarray) -> Network:
        """The network with these values. Tied nodes share one array.

        A constraint's learned weights are scaled so that their largest is what it was.
        """
        leaves, values = [], seal(np.array(values))
        views = {block.span.start: self.view(values, block) for block in self.blocks}
        for block, leaf in zip(self.blocks, self.leaves, strict=True):
            array = leaf if block.node in self.frozen else views[block.span.start]
            if block.node is None:
                array = array * (leaf.max() / array.max()) if self.free[block.span].any() else leaf
            leaves.append(array)
        return jax.tree.unflatten(self._treedef, leaves).checked()

    def result(self, values: np.ndarray) -> Network:
        """`network(values)`, with a record of the zeros that the fit produced.

        A later fit may move those, unlike the zeros that the user wrote.
        """
        zeros, found = self.allowed & (values == 0), {}
        if zeros.any():
            for node, blocks in enumerate(self.of_node):
                found[node] = np.concatenate([zeros[:0], *[zeros[block.span] for block in blocks]])
        kept = {node: own for node, own in fitted_zeros(self.net).items() if node in self.frozen}
        return marked(self.network(values), found | kept)
