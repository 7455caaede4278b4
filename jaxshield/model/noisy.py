"""Noisy-or and noisy-max tables, whose size is linear in the number of parents.

Like gates and formulas, such a table is completed in two steps. `Node` calls `without_labels`,
which knows the node's states and its parents' names. `Network` then calls `bind`, which knows the
parents' states too.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import (
    AxisLabels,
    Labels,
    align,
    is_labelled,
    is_pandas,
    label_order,
    tabulate,
)
from jaxshield.model.arrays import as_array, check_rows, check_weights, permute
from jaxshield.model.frozen import Frozen
from jaxshield.model.labels import Label, LabelIndex, as_tuple, one_or_many, text_key
from jaxshield.model.sharing import is_sealed, seal
from jaxshield.segments import split
from jaxshield.tracing import Array, is_traced, namespace

_ON_WORDS = frozenset(map(text_key, ["yes", "y", "true", "t", "on", "present", "positive", 1]))
"""The labels that `noisy_or` takes to mean "on" if it is not told."""


@jax.tree_util.register_pytree_node_class
class NoisyMax(Frozen):
    """The table of a node that takes the highest of the states that its parents cause.

    Attributes:
        links: for each parent, (parent's states, node's states): the distribution that it causes,
            independently of the others.
        leak: (node's states,): the distribution that everything else causes.
        order: the node's states from lowest to highest, or None for their declared order.
    """

    links: tuple[Array, ...]
    leak: Array
    order: tuple[Label, ...] | None

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.links, self.leak), self.order

    @classmethod
    def tree_unflatten(cls, order: Any, leaves: Any) -> "NoisyMax":
        links = leaves[0] if isinstance(leaves[0], Mapping) else tuple(leaves[0])
        return cls._unchecked(links=links, leak=leaves[1], order=order)

    def __repr__(self) -> str:
        return f"noisy_max({len(self.links)} parents)"

    def ranks(self, states: Sequence[Label]) -> list[int]:
        """For each of the node's states, its place from lowest (0) to highest."""
        index = LabelIndex(self.order or states)
        return [index.by_value[key] for key in LabelIndex(states).by_value]

    def in_full(self, states: Sequence[Label]) -> Array:
        """The table as (*parents' states, states), given the node's states.

        For independent X and Y, P(max = k) = P(X = k) P(Y <= k) + P(X < k) P(Y = k).
        """
        ranks = np.array(self.ranks(states))
        rising, xp = ranks.argsort(), namespace(self.leak, *self.links)
        # P(max = k) is built from sums of products, as a difference would lose small entries.
        result = self.leak[rising]
        for link in self.links:
            link, result = link[:, rising], result[..., None, :]
            below = xp.concatenate([0 * result[..., :1], result[..., :-1].cumsum(axis=-1)], axis=-1)
            result = result * link.cumsum(axis=-1) + below * link
        return result[..., ranks]

    def without_labels(
        self, name: str, states: Labels, parents: Sequence[str]
    ) -> tuple["NoisyMax", AxisLabels | None]:
        """This table with labelled links and leak as arrays, in the order of parents and states.

        Also returns the labels of each link's rows, or None if nothing had labels.
        """
        links: Any = self.links
        if not (is_labelled(links) or is_labelled(self.leak)):
            return self, None
        what = f"The noisy table of {name!r}"
        if isinstance(links, Mapping):
            listed = list(links.values())
            links = [listed[place] for place in _parent_order(list(links), name, parents)]
        if len(links) != len(parents):
            raise ModelError(f"{what} needs one link for each of its {len(parents)} parents.")
        found = [
            tabulate(link, {parent: None, name: states}, what, fill=0)
            if is_labelled(link)
            else (link, (None,))
            for parent, link in zip(parents, links, strict=True)
        ]
        leak = align(self.leak, {name: states}, f"The leak of {name!r}", fill=0)
        arrays = tuple(array for array, _ in found)
        table = NoisyMax._unchecked(links=arrays, leak=leak, order=self.order)
        return table, tuple(labels[0] for _, labels in found)

    def with_rows(self, orders: Mapping[int, Sequence[int]]) -> "NoisyMax":
        """This table with the rows of some links in a new order, given as `{link: positions}`."""
        if not orders:
            return self
        links = [_permuted(link, 0, orders.get(i)) for i, link in enumerate(self.links)]
        return NoisyMax._unchecked(links=tuple(links), leak=self.leak, order=self.order)

    def rearranged(
        self, parents: list[int] | None, old: Labels, new: Labels, states: list[int] | None
    ) -> "NoisyMax":
        """The same table for a node whose states go from `old` to `new`.

        `parents` and `states` hold the former position of each, or are None if none has moved.
        """
        links, order = self.links, self.order
        if parents is not None and len(links) == len(parents):
            links = tuple(links[parent] for parent in parents)
        if states is not None:
            order = order or old
        elif order is not None and len(old) == len(new):
            places = zip(map(LabelIndex(old).find, order), order, strict=True)
            order = tuple(label if place is None else new[place] for place, label in places)
        links = tuple(_permuted(link, -1, states) for link in links)
        return NoisyMax._unchecked(links=links, leak=_permuted(self.leak, -1, states), order=order)

    def bind(self, name: str, states: Mapping[str, tuple], parents: Sequence[str]) -> "NoisyMax":
        """This table, checked against its node and that node's parents."""
        labels, what = states[name], f"The noisy table of {name!r}"
        order = labels if self.order is None else self.order
        positions = [p for p in map(LabelIndex(labels).find, order) if p is not None]
        if len(order) != len(labels) or len(set(positions)) != len(labels):
            raise ModelError(f"{what} must order each of the states {listing(labels)} once.")
        links = _checked_links(self.links, len(labels), what)
        lowest = np.arange(len(labels)) == positions[0]
        leak = check_rows(lowest if self.leak is None else self.leak, f"The leak of {name!r}")
        shapes = [link.shape for link in (*links, leak)]
        wanted = [(len(states[parent]), len(labels)) for parent in parents] + [(len(labels),)]
        if shapes != wanted:
            raise ModelError(
                f"{what} has arrays of shapes {listing(shapes)}. It needs one link for each "
                f"parent and then the leak: {listing(wanted)}."
            )
        return NoisyMax._trusted(links=links, leak=leak, order=tuple(labels[p] for p in positions))


class NoisyOr(Frozen):
    """What `noisy_or` returns. A network turns it into a `NoisyMax` once the states are known."""

    strengths: Array
    leak: Array
    on: Any
    names: Labels | None = None
    """The parent of each strength, if they came with names."""

    def __repr__(self) -> str:
        return f"noisy_or({self.strengths.size} parents)"

    def without_labels(
        self, name: str, states: Labels, parents: Sequence[str]
    ) -> tuple["NoisyOr", None]:
        """This table with its strengths in the order of `parents`."""
        order = None if self.names is None else _parent_order(self.names, name, parents)
        return self.rearranged(order, states, states, None), None

    def rearranged(
        self, parents: list[int] | None, old: Labels, new: Labels, states: list[int] | None
    ) -> "NoisyOr":
        """As for `NoisyMax`. This table goes by the labels of states, and not by their order."""
        strengths = permute(self.strengths, {0: parents})
        return NoisyOr._unchecked(strengths=strengths, leak=self.leak, on=self.on)

    def bind(self, name: str, states: Mapping[str, tuple], parents: Sequence[str]) -> NoisyMax:
        """The equivalent noisy-max table, checked against the node and its parents."""
        if len(states[name]) != 2:
            raise ModelError(
                f"noisy_or needs two states, but {name!r} has {len(states[name])}: use noisy_max."
            )
        if self.strengths.shape != (len(parents),):
            raise ModelError(
                f"noisy_or of {name!r} needs one strength for each of its {len(parents)} parents, "
                f"but was given shape {self.strengths.shape}."
            )
        on = self._mask(name, states[name])
        xp = namespace(self.strengths, self.leak)

        def rows(chance: Array) -> Array:
            return xp.where(on, chance[..., None], 1 - chance[..., None])

        masks = self._masks(parents, states)
        if xp is np and masks:
            sizes = list(map(len, masks))
            strengths = np.repeat(self.strengths, sizes) * np.concatenate(masks)
            links = split(seal(np.asarray(rows(strengths))), sizes)
        else:
            links = [rows(self.strengths[i] * mask) for i, mask in enumerate(masks)]
        order = states[name][::-1] if on[0] else states[name]
        return noisy_max(links, rows(self.leak), order=order).bind(name, states, parents)

    def _masks(self, names: Sequence[str], states: Mapping[str, tuple]) -> list[np.ndarray]:
        """For each node, which states mean "on". Nodes with the same labels are matched once."""
        named = self.on if isinstance(self.on, Mapping) else ()
        keys = [(repr(states[name]), name in named and name) for name in names]
        first = dict(zip(keys[::-1], names[::-1], strict=True))
        masks = {key: self._mask(first[key], states[first[key]]) for key in dict.fromkeys(keys)}
        return [masks[key] for key in keys]

    def _mask(self, name: str, states: tuple[Label, ...]) -> np.ndarray:
        chosen = self.on.get(name) if isinstance(self.on, Mapping) else self.on
        if chosen is None:
            mask = np.array([text_key(state) in _ON_WORDS for state in states])
        else:
            found = list(map(LabelIndex(states).match, one_or_many(chosen)))
            mask = np.array([i in found and None not in found for i in range(len(states))])
        if mask.all() or not mask.any() or (chosen is None and len(states) > 2):
            raise ModelError(
                f"noisy_or cannot tell which state of {name!r} ({listing(states)}) means 'on'. "
                f"Say so with on={{{name!r}: label}}."
            )
        return mask


def _checked_links(links: tuple[Any, ...], states: int, what: str) -> tuple[Array, ...]:
    """`check_rows` of each link. Sealed links are checked in one call, which is much faster."""
    sealed = all(
        type(link) is np.ndarray
        and link.shape[1:] == (states,)
        and link.dtype == np.float64
        and is_sealed(link)
        for link in links
    )
    if sealed and links:
        stacked = np.concatenate(links)
        with suppress(ModelError):  # A check of one link can say where the fault is.
            if np.array_equal(check_rows(stacked, what), stacked):
                return links
    return tuple(check_rows(link, what) for link in links)


def _parent_order(given: Sequence[Any], name: str, parents: Sequence[str]) -> list[int]:
    return label_order(given, "parent", parents, f"The noisy table of {name!r}")


def _permuted(values: Any, axis: int, order: Sequence[int] | None) -> Any:
    """`permute` along one axis, for a link or leak that may still be a list or None."""
    if order is None or values is None:
        return values
    array = values if type(values) is np.ndarray else as_array(values, "A noisy table")
    return permute(array, {axis: order})


def noisy_or(strengths: Any, leak: Any = 0.0, *, on: Any = None) -> NoisyOr:
    """A table for a two-state node that any of its parents can switch on.

    P(off | parents) = (1 - leak) * product of (1 - strengths[i]) over the parents that are on.

    Args:
        strengths: (parents,): for each parent, the probability that it alone switches the node on.
            A list, or a dictionary or Series by the names of the parents.
        leak: the probability that the node is on when no parent is.
        on: the label that means "on", or `{name: label or labels}` for the node and its parents.
            Not needed where it is one of yes, y, true, t, on, present, positive and 1.

    Example:
        >>> causes = [js.Node(name, ["yes", "no"], table=[0.1, 0.9]) for name in ("Flu", "Cold")]
        >>> fever = js.Node("Fever", ["yes", "no"], ["Flu", "Cold"], js.noisy_or([0.8, 0.5]))
        >>> net = js.Network([*causes, fever])
        >>> js.marginals(net, {"Flu": "yes", "Cold": "yes"})["Fever"].round(2).tolist()
        [0.9, 0.1]
    """
    names = None
    if is_labelled(strengths):
        strengths, (names,) = tabulate(
            strengths, {"parent": None}, "The first argument of noisy_or"
        )
    on = on.to_dict() if is_pandas(on) else on
    arrays = [check_weights(values, "An argument of noisy_or") for values in (strengths, leak)]
    if arrays[1].ndim or any(not is_traced(a) and (a > 1).any() for a in arrays):
        raise ModelError("noisy_or takes a list of probabilities and one leak, each from 0 to 1.")
    return NoisyOr._unchecked(strengths=arrays[0], leak=arrays[1], on=on, names=names)


def noisy_max(links: Any, leak: Any = None, *, order: Sequence[Label] | None = None) -> NoisyMax:
    """A table for a graded node that takes the highest state that any parent causes.

    Args:
        links: for each parent, an array (parent's states, node's states): the distribution of the
            node if that parent were its only cause. A list, or `{parent: link}`. Each link, and the
            leak, may carry labels as the table of a `Node` may.
        leak: (node's states,): the distribution caused by all else. By default the lowest state,
            for certain.
        order: the node's states from lowest to highest. By default their declared order.

    Example:
        >>> flu = js.Node("Flu", ["yes", "no"], table=[0.1, 0.9])
        >>> table = js.noisy_max([[[0.2, 0.3, 0.5], [1, 0, 0]]], leak=[0.9, 0.1, 0])
        >>> fever = js.Node("Fever", ["none", "mild", "high"], ["Flu"], table)
        >>> js.marginals(js.Network([flu, fever]), {"Flu": "yes"})["Fever"].round(2).tolist()
        [0.18, 0.32, 0.5]
    """
    links = links.to_dict() if is_pandas(links) else links
    links = dict(links) if isinstance(links, Mapping) else as_tuple(links, "The links of noisy_max")
    order = None if order is None else as_tuple(order, "The order of noisy_max")
    return NoisyMax._unchecked(links=links, leak=leak, order=order)
