"""`Network.with_states`: giving a node other states, and updating all that refers to them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import Labels
from jaxshield.model.bands import (
    Bands,
    NumericStates,
    bands_of,
    given_values,
    inherit_numbers,
    numeric_states,
)
from jaxshield.model.constraints import AnyConstraint, Comparison, Constraint
from jaxshield.model.details import Details
from jaxshield.model.editing import edited, prior, rebuilt, with_seals
from jaxshield.model.experience import by_link
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import LabelIndex, none_moved, plain, value_key
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax, noisy_max
from jaxshield.model.records import Seal
from jaxshield.text import notify
from jaxshield.tracing import Array, is_traced, namespace


def with_states(net: Network, name: str, states: Any) -> Network:
    """`Network.with_states`."""
    change = _StateChange(net, net[name], states)
    name, findings = change.name, dict(net.findings)
    if name in findings:
        what = f"The finding {name}={findings[name]!r}"
        findings[name], *others = change.labels([findings[name]], what)
        if others:
            raise change.fault(what, "its band is split")
    children = [net[child] for child in net.children(name)]
    result = edited(
        net,
        [change.changed_node(), *map(change.changed_child, children)],
        constraints=[
            change.changed_rule(rule) if name in rule.nodes else rule for rule in net.constraints
        ],
        findings=findings,
        shielded=with_seals(net, change.changed_seal),
    )
    if change.added.any() and net[name].table is not None:
        uniform = [child.name for child in children if hasattr(child.table, "shape")]
        notify(
            "In %r, the new states %s have probability 0%s. with_row and fit can change that.",
            name,
            listing(np.array(change.new, object)[change.added]),
            f", and their rows in {listing(uniform)} are uniform" * bool(uniform),
        )
    return result


class _StateChange:
    """A change from the states `old` of one node to the states `new`.

    Renaming, reordering, adding, dropping, merging and re-banding are all one matrix, `shares`. The
    node's table is multiplied by it, and its children's rows are mixed by it.

    Attributes:
        shares: (old, new): the fraction of each old state's probability that goes to each new
            state. A dropped state has a row of zeros.
        added: (new,): True for a state that gets nothing from any old one.
    """

    def __init__(self, net: Network, node: Node, states: Any) -> None:
        self.net, self.node, self.name, self.old = net, node, node.name, node.states
        if hasattr(states, "items"):
            self.new, self.shares = self._renamed(states)
        else:
            new = numeric_states(states, node.name)
            self.shares = _by_overlap(self.name, self.old, new)
            self.new = self._with_values(inherit_numbers(self.old, new))
        self.added = ~self.shares.any(axis=0)

    def _renamed(self, names: Any) -> tuple[Labels, np.ndarray]:
        """The new states and `shares` for `{old: new}`. States with one new label are merged."""
        variables, labels = self.net.variables, list(self.old)
        for old, new in names.items():
            for code in variables.codes(variables.numbers[self.name], old, ModelError):
                labels[code] = new
        distinct = list({value_key(label): label for label in labels}.values())
        new = numeric_states(distinct, self.name)
        places = LabelIndex(new).by_value
        codes = [places[value_key(plain(label))] for label in labels]
        bands, values = bands_of(self.old), None
        if len(new) == len(labels):
            values = given_values(self.old)
        if bands is not None and codes == sorted(codes):
            edges = [*[bands.edges[codes.index(code)] for code in range(len(new))], bands.edges[-1]]
            new = Bands(edges, new, bands.closed, strict=False)
        return numeric_states(new, self.name, values), np.eye(len(distinct))[codes]

    def _with_values(self, new: Labels) -> Labels:
        """New bands keep the values that were given, if each is one of the old states."""
        values, bands = given_values(self.old), bands_of(new)
        if values is None or bands is None or given_values(new) is not None:
            return new
        if not ((self.shares == 1).sum(axis=0) == 1).all():
            return new
        return NumericStates.of(new, bands, tuple([values[n] for n in self.shares.argmax(axis=0)]))

    def fault(self, what: str, why: str) -> ModelError:
        """The error for something, `what`, that cannot follow the change."""
        return ModelError(
            f"{what} has no meaning for the new states of {self.name!r}, as {why}. Change or "
            "remove it first."
        )

    def changed_node(self) -> Node:
        """The node itself. Its rows are normalised if states are dropped."""
        node, table = self.node, self.node.table
        what = f"The table of {self.name!r}"
        if isinstance(table, KOfN):
            if self.shares.shape != (2, 2) or not (self.shares.max(axis=0) == 1).all():
                raise self.fault(what, "k_of_n needs its two states")
            gate = replace(table, negated=table.negated != bool(self.shares[0, 1]))
            return rebuilt(node, lambda _: gate, states=self.new, details=self._details())
        for leaf in jax.tree.leaves(table):
            if not is_traced(leaf) and not (left := leaf @ self.shares.sum(axis=1)).all():
                given = zip(node.parents, np.argwhere(left == 0)[0], strict=False)
                case = ", ".join(f"{p}={self.net.variables[p][code]!r}" for p, code in given)
                row = f"its row for {case}" if case and leaf is table else "a row"
                raise self.fault(what, f"{row} has no probability left")
        order = self._order(table) if isinstance(table, NoisyMax) else None

        def columns(array: Array) -> Array:
            array = array @ self.shares
            if np.allclose(self.shares.sum(axis=1), 1, rtol=1e-12):
                return array
            sums = array.sum(axis=-1, keepdims=True)
            return array / namespace(sums).where(sums > 0, sums, 1)

        def move(table: Any) -> Any:
            if order is None:
                return columns(table)
            return noisy_max(list(map(columns, table.links)), columns(table.leak), order=order)

        shapes = [(*leaf.shape[:-1], len(self.new)) for leaf in jax.tree.leaves(table)]
        free = [np.broadcast_to(self.added, shape) for shape in shapes]
        return rebuilt(node, move, free, states=self.new, details=self._details())

    def _details(self) -> Any:
        """The node's details, with the text of each state that lives on under its new label."""
        if not isinstance(details := self.node.details, Details):
            return details
        whole = (self.shares == 1) & (np.count_nonzero(self.shares, axis=0) == 1)
        labels = {self.old[old]: self.new[new] for old, new in np.argwhere(whole).tolist()}
        texts = {
            key: {labels[label]: text for label, text in getattr(details, key) if label in labels}
            for key in ("state_titles", "state_comments")
        }
        return replace(details, **texts)

    def _order(self, table: NoisyMax) -> list[Any]:
        """The new states of a noisy node from lowest to highest."""
        taken = self.shares[np.argsort(table.ranks(self.old))] > 0
        rising = taken.argmax(axis=1)[taken.any(axis=1)]
        if (taken.sum(axis=1) > 1).any() or np.count_nonzero(np.diff(rising)) >= len(set(rising)):
            why = "a state is split, or joins one that does not rank next to it"
            raise self.fault(f"The noisy table of {self.name!r}", why)
        order = list(dict.fromkeys([*rising.tolist(), *range(len(self.new))]))
        # Where the old states keep the order of the list, the new ones take their places in it.
        if (np.diff(rising) >= 0).all() or (np.diff(rising) <= 0).all():
            order.sort(reverse=bool(rising[0] > rising[-1]))
        return [self.new[code] for code in order]

    def _mixture(self, parents: Sequence[str]) -> np.ndarray:
        """(..., old, new): the weight of each old state's row in a child's row for each new state.

        Merged states are weighted by their probabilities given the child's other `parents`, which
        then make the leading axes.
        """
        weights = self.shares
        if ((weights > 0).sum(axis=0) > 1).any():
            joint = np.moveaxis(prior(self.net, parents), parents.index(self.name), -1)
            # Where the other parents' states cannot occur, the node's own distribution stands in.
            for chances in joint.reshape(-1, len(self.old)).sum(axis=0), joint:
                likely = self.shares * chances[..., None]
                weights = np.where(likely.any(axis=-2, keepdims=True), likely, weights)
        return weights / np.where(self.added, 1, weights.sum(axis=-2, keepdims=True))

    def changed_child(self, node: Node) -> Node:
        """A child of the node, with rows for the new states."""
        axis, experience = node.parents.index(self.name), node.experience
        if parts := by_link(experience, node.table):
            experience = np.hstack([*parts[:axis], parts[axis] @ self.shares, *parts[axis + 1 :]])
        elif experience is not None and experience.ndim:
            experience = np.moveaxis(np.moveaxis(experience, axis, -1) @ self.shares, -1, axis)

        def rows(array: Array, parents: Sequence[str], fill: np.ndarray) -> Array:
            xp, axis = namespace(array), parents.index(self.name)
            mixed = self._mixture(parents).swapaxes(-1, -2) @ xp.moveaxis(array, axis, -2)
            return xp.moveaxis(mixed + np.outer(self.added, fill), -2, axis)

        def move(table: Any) -> Any:
            if isinstance(table, KOfN):
                labels = list(table.labels)
                if labels[axis]:
                    labels[axis] = self.labels(labels[axis], f"k_of_n of {node.name!r}")
                return replace(table, labels=tuple(labels))
            if not isinstance(table, NoisyMax):
                return rows(table, node.parents, np.full(len(node.states), 1 / len(node.states)))
            links = list(table.links)
            links[axis] = rows(links[axis], [self.name], np.equal(table.ranks(node.states), 0))
            return noisy_max(links, table.leak, order=table.order)

        return rebuilt(node, move, experience=experience)

    def labels(self, labels: Sequence[Any], what: str) -> Labels:
        """The new states that together stand for exactly the old states `labels`, or an error."""
        chosen = np.isin(
            range(len(self.old)), LabelIndex(self.old).positions(labels, self.name, what)
        )
        inside, outside = self.shares[chosen].any(axis=0), self.shares[~chosen].any(axis=0)
        if not inside.any():
            raise self.fault(what, f"{listing(labels)} would be gone")
        if (inside & outside).any():
            raise self.fault(what, f"{listing(labels)} would be merged with other states")
        return tuple([self.new[code] for code in np.flatnonzero(inside)])

    def changed_rule(self, rule: AnyConstraint) -> AnyConstraint:
        """A constraint that names the node, over the new states."""
        axis, what = rule.nodes.index(self.name), f"The constraint {rule!r}"
        if isinstance(rule, Comparison):
            others = [self.net.variables[name] for name in rule.nodes if name != self.name]
            matches = partial(_matches, list(map(LabelIndex, others)))
            pairs = np.argwhere(self.shares).tolist()
            if any(matches(self.old[old]) != matches(self.new[new]) for old, new in pairs):
                raise self.fault(what, "it compares labels, and others would match")
            return rule
        if not isinstance(rule, Constraint):
            labels = list(rule.labels)
            labels[axis] = self.labels(labels[axis], what)
            return replace(rule, labels=tuple(labels))
        if self.added.any():
            raise self.fault(what, "it has no weights for those that are added")
        table = rule.table.take(self.shares.argmax(axis=0), axis=axis)
        old, new = np.nonzero(self.shares)
        if len(old) > len(self.new) and (rule.table.take(old, axis) != table.take(new, axis)).any():
            raise self.fault(what, "it weighs states differently that would be merged")
        return Constraint(rule.nodes, table)

    def changed_seal(self, seal: Seal) -> Seal:
        """A seal of the shield, with the new labels if states are only renamed or moved."""
        one_to_one = np.array_equal(self.shares.sum(axis=0), [1] * len(self.old))
        if seal.name != self.name or not one_to_one:
            return seal
        codes = list(map(LabelIndex(self.old).find, seal.states))
        if None in codes:
            return seal
        return seal._replace(states=tuple([self.new[self.shares[c].argmax()] for c in codes]))


def _matches(indexes: Sequence[LabelIndex], label: Any) -> list[int | None]:
    return [index.find(label) for index in indexes]


def _by_label(old: Labels, new: Labels) -> np.ndarray:
    """`shares` for a list of labels: each keeps its probability, or if none moves, its position."""
    found = list(map(LabelIndex(old).find, new))
    if len(old) == len(new) and none_moved(found):
        return np.eye(len(old))
    exact = LabelIndex(old).by_value
    shares = np.zeros((len(old), len(new)))
    # Of "a" and "A", the one that is spelled as before is the old state.
    for code in sorted(range(len(new)), key=lambda code: value_key(new[code]) not in exact):
        if found[code] is not None and not shares[found[code]].any():
            shares[found[code], code] = 1
    return shares


def _by_overlap(name: str, old: Labels, new: Labels) -> np.ndarray:
    """`shares` for a list of states.

    From bands to other bands, each old one is divided in proportion to its overlap with the new
    ones. Other states go by label, and so do bands that keep a label for a different interval.
    """
    first, second = bands_of(old), bands_of(new)
    if first is None or second is None or first.edges == second.edges:
        return _by_label(old, new)
    before, after = (np.sort([b.edges[:-1], b.edges[1:]], axis=0) for b in (first, second))
    kept = [(p, code) for code, p in enumerate(map(LabelIndex(old).find, new)) if p is not None]
    if any((before[:, place] != after[:, code]).any() for place, code in kept):
        return _by_label(old, new)
    (low, high), (start, stop) = before[..., None], after
    within = (start <= low) & (high <= stop) & (low < high)
    partly = (np.maximum(low, start) < np.minimum(high, stop)) & ~within
    if (endless := partly.any(axis=1) & np.isinf(before).any(axis=0)).any():
        raise ModelError(
            f"The table of {name!r} does not say how the infinite band {old[endless.argmax()]!r} "
            "divides. Give the bands labels of their own first, and keep that label for one part."
        )
    with np.errstate(invalid="ignore", divide="ignore"):
        overlap = (np.minimum(high, stop) - np.maximum(low, start)) / (high - low)
    points = (low == high) & (second.codes(low) == np.arange(len(new)))
    return np.where(partly, overlap, within | points)
