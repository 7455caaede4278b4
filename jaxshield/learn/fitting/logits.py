"""A network as unconstrained numbers, for a training loop of the caller's own."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, cast, overload

import jax
import numpy as np

from jaxshield.errors import ModelError
from jaxshield.inference.query import check_network
from jaxshield.learn.fitting.parameters import axes_of, is_soft, with_tables
from jaxshield.learn.fitting.result import Fitted
from jaxshield.model.alignment import align, is_labelled
from jaxshield.model.arrays import as_array
from jaxshield.model.constraints import Constraint
from jaxshield.model.dynamic import DynamicNetwork
from jaxshield.model.entries import Block, Distributions, blocks_of, entries_of
from jaxshield.model.expansion import fresh_name
from jaxshield.model.findings import refuse_unconfirmed
from jaxshield.model.fitted_zeros import fitted_zeros, lifted, marked
from jaxshield.model.network import Network
from jaxshield.model.noisy import NoisyMax
from jaxshield.modes import numpy_rules
from jaxshield.packing import join
from jaxshield.tracing import Array, Packed, Part, concrete, is_traced, namespace

_FITTED_ZERO = 1e-15
"""Stands for a zero that a fit produced: too small to matter, yet within an optimiser's reach."""


def _constraint_keys(net: Network) -> dict[str, int]:
    """`{key among the logits: position in net.constraints}`, for the constraints with weights."""
    return {
        fresh_name(f"constraint {position}", net): position
        for position, rule in enumerate(net.constraints)
        if isinstance(rule, Constraint)
    }


@overload
def to_logits(net: Network | DynamicNetwork, packed: Literal[False] = False) -> dict[str, Any]: ...
@overload
def to_logits(net: Network | DynamicNetwork, packed: Literal[True]) -> Array: ...
@overload
def to_logits(net: Network | DynamicNetwork, packed: bool) -> dict[str, Any] | Array: ...
def to_logits(net: Network | DynamicNetwork, packed: bool = False) -> dict[str, Any] | Array:
    """The logarithms of a network's numbers: a pytree for optax, which `from_logits` turns back.

    Each node's name holds an array in the shape of its table, or for a noisy table a list of one
    array for each link and one for the leak. A node without a table gets zeros. A soft `Constraint`
    at position i of `net.constraints` is under "constraint i". All are finite: a zero that you
    wrote has the logit 0, which `from_logits` ignores, and one that a fit produced has ln(1e-15).
    In a `DynamicNetwork`, the stand-in of a node at step 0 is under "name[0]".

    Args:
        packed: give one vector, with those arrays end to end in that order. Under `jit` and `grad`
            a large network then compiles faster, as JAX works on one array and not on hundreds.

    Example:
        >>> net = js.Network([js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])])
        >>> js.to_logits(net)["Rain"].round(3)
        array([-1.609, -0.223])
    """
    net, layout = _laid_out(net, "to_logits")
    refuse_unconfirmed(net, "a fit of its logits")
    xp = namespace(layout.entries)
    logits = xp.log(xp.where(layout.entries > 0, layout.entries, 1.0))
    if packed:
        return logits[layout.places(layout.learned)]
    found = {}
    for key in layout.learned:
        arrays = [logits[span].reshape(shape) for _, span, shape in layout.blocks[key]]
        noisy = key in layout.net and isinstance(layout.net[key].table, NoisyMax)
        found[key] = arrays if noisy else arrays[0]
    return found


def from_logits(net: Fitted, logits: Any) -> Fitted:
    """The network whose rows are the softmax of `logits`. Works under `jit`, `vmap` and `grad`.

    Traced logits reach a query as logarithms, so no probability is too small for float32.

    Args:
        net: gives the structure, the zeros that you wrote, which stay 0, and the tables that
            `logits` leaves out.
        logits: what `to_logits` returns: the packed vector, or some or all of the dictionary,
            with each array in the shape of its table. Weights of constraints are `exp(logits)`.
            A Series, frame or dictionary in place of an array is read by its labels.

    Example:
        >>> net = js.Network([js.Node("Rain", ["yes", "no"], table=[0.2, 0.8])])
        >>> js.from_logits(net, {"Rain": np.log([3.0, 1.0])})["Rain"].table.round(3)
        array([0.75, 0.25])
    """
    found = _with_logits(*_laid_out(net, "from_logits"), logits)
    return cast(Fitted, net.with_template(found) if isinstance(net, DynamicNetwork) else found)


def _laid_out(model: Any, what: str) -> tuple[Network, "_LogitLayout"]:
    """A model's network, or its template if it is dynamic, and the cached layout of its logits."""
    dynamic = isinstance(model, DynamicNetwork)
    net = check_network(model.template if dynamic else model, what)
    layout = net.memo.get("logits") or _LogitLayout(net, model.table_count if dynamic else len(net))
    return net, layout if net.traced else net.memo.setdefault("logits", layout)


def _with_logits(net: Network, layout: "_LogitLayout", logits: Any) -> Network:
    """The network with the tables and weights that `logits` gives replaced.

    All logits go through one softmax as a single vector, so a trace holds a few operations however
    many nodes there are. Traced tables are then parts of that vector, kept in logarithms.
    """
    keys, vector = layout.read(logits)
    old = layout.entries[layout.places(keys)]
    with numpy_rules(), np.errstate(invalid="ignore", over="ignore"):
        xp, nodes = namespace(vector, old), [key for key in keys if key in net]
        logs = xp.where(old > 0, vector, -np.inf)
        shapes = [block.shape for key in nodes for block in layout.blocks[key]]
        size = sum(map(math.prod, shapes))
        if size:
            logs = xp.concatenate([Distributions.of(shapes).log_softmax(logs[:size]), logs[size:]])
        source: np.ndarray | Packed = (
            np.exp(logs)
            if xp is np
            else Packed(logs, True, None if net.traced else concrete(old > 0))
        )

    tables = list(net.packed_tables)
    rules = list(net.constraints)
    zeros = fitted_zeros(net)
    start = 0
    for key in keys:
        first, arrays = start, []
        for _, _, shape in layout.blocks[key]:
            span = slice(start, start := start + math.prod(shape))
            arrays.append(
                Part(source, span.start, shape)
                if isinstance(source, Packed)
                else source[span].reshape(shape)
            )
        if key not in net:
            position = layout.rules[key]
            rules[position] = jax.tree.structure(rules[position]).unflatten(arrays)
            continue
        number = net.variables.numbers[key]
        tables[number] = jax.tree.structure(layout.net.tables[number]).unflatten(arrays)
        if not isinstance(source, Packed):
            # A finite logit that underflows is an optimiser's work, not a written zero.
            zeros[number] = (source[first:start] == 0) & np.isfinite(logs[first:start])
    if xp is not np:
        return Network.of_parts(net.structure, tuple(tables), tuple(rules))
    return marked(
        Network.tree_unflatten(net.structure, (tuple(tables), tuple(rules))), zeros
    ).checked()


class _LogitLayout:
    """Where the logits of each node and constraint lie among a network's entries.

    Attributes:
        net: the network with a table for every node, and `_FITTED_ZERO` for each fitted zero.
        nodes: how many of its first nodes have logits. A template's others are the previous step.
        entries: all its numbers as one vector.
        rules: as from `_constraint_keys`.
        blocks: the arrays under each key, with their spans in `entries`.
        learned: the keys that `to_logits` gives: those nodes, and the soft constraints.
    """

    def __init__(self, net: Network, nodes: int) -> None:
        self.net = net = with_tables(lifted(net, _FITTED_ZERO))
        self.nodes = nodes
        self.rules, self.entries = _constraint_keys(net), entries_of(net)
        self.blocks: dict[str, list[Block]] = {}
        rules = iter(self.rules)
        for block in blocks_of(net):
            key = next(rules) if block.node is None else net.names[block.node]
            self.blocks.setdefault(key, []).append(block)
        soft = [
            key
            for key, position in self.rules.items()
            if is_traced(*jax.tree.leaves(net.constraints[position]))
            or is_soft(net.constraints[position])
        ]
        self.learned = [*filter(self.blocks.get, net.names[:nodes]), *soft]

    def places(self, keys: list[str]) -> np.ndarray:
        """The positions in `entries` of the numbers under some keys, in that order."""
        spans = [block.span for key in keys for block in self.blocks[key]]
        return np.r_[(slice(0), *spans)].astype(int)

    def read(self, logits: Any) -> tuple[list[str], Array]:
        """The keys that some logits have, nodes first, and their arrays end to end."""
        if not isinstance(logits, Mapping):
            size = len(self.places(self.learned))
            if is_labelled(logits) or (vector := as_array(logits, "The logits")).shape != (size,):
                raise ModelError(
                    "from_logits takes what to_logits returns: {name: array}, or with packed=True "
                    f"one array of shape ({size},)."
                )
            return self.learned, vector
        net, found = self.net, {}
        for key, given in logits.items():
            if key in self.rules:
                given, scopes = [given], [net.constraints[self.rules[key]].nodes]
            elif isinstance((node := net[key]).table, NoisyMax) and isinstance(given, Iterable):
                key, scopes = node.name, [*[(p, node.name) for p in node.parents], (node.name,)]
            else:
                key, given, scopes = node.name, [given], [(*node.parents, node.name)]
            if key in net and net.variables.numbers[key] >= self.nodes:
                raise ModelError(f"{key!r} has no table of its own, and so no logits. Remove it.")
            found[key] = arrays = _arrays(given, scopes, net, f"The logits of {key!r}")
            shapes, wanted = ([x.shape for x in some] for some in (arrays, self.blocks[key]))
            if shapes != wanted:
                raise ModelError(
                    f"The logits of {key!r} have the shapes {shapes}. They need those of its "
                    f"numbers, {wanted}, as to_logits returns them."
                )
        keys = [key for key in self.blocks if key in found]
        return keys, join([array for key in keys for array in found[key]])


def _arrays(
    given: Iterable[Any], scopes: list[tuple[str, ...]], net: Network, what: str
) -> list[Array]:
    """The logits of each array of a table, with any labels in the order of its scope's states."""
    arrays = list(given)
    if len(arrays) == len(scopes):
        arrays = [align(a, axes_of(net, s), what) for a, s in zip(arrays, scopes, strict=True)]
    return [as_array(array, what) for array in arrays]
