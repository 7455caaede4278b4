"""`Network.with_states`: giving a node other states, and updating all that refers to them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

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
from jaxshield.model.editing import edited, priors_of, rebuilt, with_seals
from jaxshield.model.experience import by_link
from jaxshield.model.gates import KOfN
from jaxshield.model.labels import LabelIndex, none_moved, plain, value_key
from jaxshield.model.network import Network
from jaxshield.model.node import Node
from jaxshield.model.noisy import NoisyMax, noisy_max
from jaxshield.model.records import Seal
from jaxshield.segments import ranges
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


class _Shares(NamedTuple):
    """A sparse matrix, (old, new): the fraction of each old state that goes to each new state.

    Attributes:
        old, new, fractions: (entries,): the row, the column and the value of each nonzero entry.
        shape: the numbers of old and of new states.
    """

    old: np.ndarray
    new: np.ndarray
    fractions: np.ndarray
    shape: tuple[int, int]

    @staticmethod
    def whole(targets: Mapping[int, int], shape: tuple[int, int]) -> "_Shares":
        """No state is split: `targets` is `{old position: new position}`."""
        old, new = np.array([list(targets), list(targets.values())], np.intp)
        return _Shares(old, new, np.ones(len(old)), shape)

    def targets(self) -> dict[int, int]:
        """`{old position: new position}` for the states that are neither split nor dropped."""
        whole = self.fractions == 1
        return dict(zip(self.old[whole].tolist(), self.new[whole].tolist(), strict=True))

    def sum_by_new(self, values: Array, axis: int = -1) -> Array:
        """Add up an axis over the entries into one over the new states."""
        values = values.swapaxes(0, axis)
        if is_traced(values):
            sums = jax.ops.segment_sum(values, self.new, self.shape[1])
        else:
            np.add.at(sums := np.zeros((self.shape[1], *values.shape[1:])), self.new, values)
        return sums.swapaxes(0, axis)

    def carry(self, array: Array) -> Array:
        """The product of `array`, (..., old), and this matrix: (..., new)."""
        return self.sum_by_new(array[..., self.old] * self.fractions)


class _StateChange:
    """A change from the states `old` of one node to the states `new`.

    Renaming, reordering, adding, dropping, merging and re-banding are all one matrix, `shares`. The
    node's table is multiplied by it, and its children's rows are mixed by it.

    Attributes:
        sources: (new,): the number of old states that each gets something from.
        added: (new,): True for a state that has no source.
        kept: (old,): the fraction of each state's probability that goes to any new state.
    """

    def __init__(self, net: Network, node: Node, states: Any) -> None:
        self.net, self.node, self.name, self.old = net, node, node.name, node.states
        if hasattr(states, "items"):
            self.new, self.shares = self._renamed(states)
        else:
            new = numeric_states(states, node.name)
            self.shares = _by_overlap(self.name, self.old, new)
            self.new = self._with_values(inherit_numbers(self.old, new))
        self.sources = np.bincount(self.shares.new, minlength=len(self.new))
        self.added = self.sources == 0
        self.kept = np.bincount(self.shares.old, self.shares.fractions, len(self.old))
        self._prior = priors_of(net)

    def _renamed(self, names: Any) -> tuple[Labels, _Shares]:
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
            edges = [bands.edges[place] for place in np.searchsorted(codes, range(len(new) + 1))]
            new = Bands(edges, new, bands.closed, strict=False)
        shares = _Shares.whole(dict(enumerate(codes)), (len(labels), len(distinct)))
        return numeric_states(new, self.name, values), shares

    def _with_values(self, new: Labels) -> Labels:
        """New bands keep the values that were given, if each is one of the old states."""
        values, bands = given_values(self.old), bands_of(new)
        if values is None or bands is None or given_values(new) is not None:
            return new
        targets = self.shares.targets()
        if sorted(targets.values()) != list(range(len(new))):
            return new
        in_new_order = sorted(targets, key=targets.__getitem__)
        return NumericStates.of(new, bands, tuple([values[old] for old in in_new_order]))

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
            targets = self.shares.targets()
            if self.shares.shape != (2, 2) or set(targets.values()) != {0, 1}:
                raise self.fault(what, "k_of_n needs its two states")
            gate = replace(table, negated=table.negated != bool(targets[0]))
            return rebuilt(node, lambda _: gate, states=self.new, details=self._details())
        for leaf in jax.tree.leaves(table):
            if not is_traced(leaf) and not (left := leaf @ self.kept).all():
                given = zip(node.parents, np.argwhere(left == 0)[0], strict=False)
                case = ", ".join(f"{p}={self.net.variables[p][code]!r}" for p, code in given)
                row = f"its row for {case}" if case and leaf is table else "a row"
                raise self.fault(what, f"{row} has no probability left")
        order = self._order(table) if isinstance(table, NoisyMax) else None

        def columns(array: Array) -> Array:
            array = self.shares.carry(array)
            if np.allclose(self.kept, 1, rtol=1e-12):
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
        pairs = self.shares.targets().items()
        labels = {self.old[old]: self.new[new] for old, new in pairs if self.sources[new] == 1}
        texts = {
            key: {labels[label]: text for label, text in getattr(details, key) if label in labels}
            for key in ("state_titles", "state_comments")
        }
        return replace(details, **texts)

    def _order(self, table: NoisyMax) -> list[Any]:
        """The new states of a noisy node from lowest to highest."""
        shares = self.shares
        rising = shares.new[np.argsort(np.take(table.ranks(self.old), shares.old))]
        split = np.bincount(shares.old).max(initial=0) > 1
        if split or np.count_nonzero(np.diff(rising)) >= len(set(rising)):
            why = "a state is split, or joins one that does not rank next to it"
            raise self.fault(f"The noisy table of {self.name!r}", why)
        order = list(dict.fromkeys([*rising.tolist(), *range(len(self.new))]))
        # Where the old states keep the order of the list, the new ones take their places in it.
        if (np.diff(rising) >= 0).all() or (np.diff(rising) <= 0).all():
            order.sort(reverse=bool(rising[0] > rising[-1]))
        return [self.new[code] for code in order]

    def _mixture(self, parents: Sequence[str]) -> np.ndarray:
        """(..., entries of `shares`): the weight of the old state's row in the new state's row.

        Merged states are weighted by their probabilities given the child's other `parents`, which
        then make the leading axes.
        """
        shares, weights = self.shares, self.shares.fractions
        if self.sources.max() > 1:
            joint = np.moveaxis(self._prior(tuple(parents)), parents.index(self.name), -1)
            # Where the other parents' states cannot occur, the node's own distribution stands in.
            for chances in joint.reshape(-1, len(self.old)).sum(axis=0), joint:
                likely = shares.fractions * chances[..., shares.old]
                weights = np.where(shares.sum_by_new(likely)[..., shares.new] > 0, likely, weights)
        return weights / shares.sum_by_new(weights)[..., shares.new]

    def changed_child(self, node: Node) -> Node:
        """A child of the node, with rows for the new states."""
        axis, experience = node.parents.index(self.name), node.experience
        if parts := by_link(experience, node.table):
            carried = self.shares.carry(parts[axis])
            experience = np.hstack([*parts[:axis], carried, *parts[axis + 1 :]])
        elif experience is not None and experience.ndim:
            experience = self.shares.carry(experience.swapaxes(axis, -1)).swapaxes(axis, -1)

        def rows(array: Array, parents: Sequence[str], fill: np.ndarray) -> Array:
            xp, axis = namespace(array), parents.index(self.name)
            old_rows = xp.moveaxis(array, axis, -2)[..., self.shares.old, :]
            mixed = self.shares.sum_by_new(self._mixture(parents)[..., None] * old_rows, -2)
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
        chosen = np.isin(self.shares.old, LabelIndex(self.old).positions(labels, self.name, what))
        inside, outside = np.unique(self.shares.new[chosen]), self.shares.new[~chosen]
        if not len(inside):
            raise self.fault(what, f"{listing(labels)} would be gone")
        if np.isin(inside, outside).any():
            raise self.fault(what, f"{listing(labels)} would be merged with other states")
        return tuple([self.new[code] for code in inside])

    def changed_rule(self, rule: AnyConstraint) -> AnyConstraint:
        """A constraint that names the node, over the new states."""
        axis, what = rule.nodes.index(self.name), f"The constraint {rule!r}"
        if isinstance(rule, Comparison):
            others = [self.net.variables[name] for name in rule.nodes if name != self.name]
            matches = partial(_matches, list(map(LabelIndex, others)))
            pairs = zip(self.shares.old.tolist(), self.shares.new.tolist(), strict=True)
            if any(matches(self.old[old]) != matches(self.new[new]) for old, new in pairs):
                raise self.fault(what, "it compares labels, and others would match")
            return rule
        if not isinstance(rule, Constraint):
            labels = list(rule.labels)
            labels[axis] = self.labels(labels[axis], what)
            return replace(rule, labels=tuple(labels))
        if self.added.any():
            raise self.fault(what, "it has no weights for those that are added")
        old, new = self.shares.old, self.shares.new
        table = rule.table.take(old[np.unique(new, return_index=True)[1]], axis=axis)
        if len(old) > len(self.new) and (rule.table.take(old, axis) != table.take(new, axis)).any():
            raise self.fault(what, "it weighs states differently that would be merged")
        return Constraint(rule.nodes, table)

    def changed_seal(self, seal: Seal) -> Seal:
        """A seal of the shield, with the new labels if states are only renamed or moved."""
        if seal.name != self.name:
            return seal
        targets = self.shares.targets()
        if not len(set(targets.values())) == len(self.old) == len(self.new):
            return seal
        codes = [code for code in map(LabelIndex(self.old).find, seal.states) if code is not None]
        if len(codes) < len(seal.states):
            return seal
        return seal._replace(states=tuple([self.new[targets[code]] for code in codes]))


def _matches(indexes: Sequence[LabelIndex], label: Any) -> list[int | None]:
    return [index.find(label) for index in indexes]


def _by_label(old: Labels, new: Labels) -> _Shares:
    """`shares` for a list of labels: each keeps its probability, or if none moves, its position."""
    found, shape = list(map(LabelIndex(old).find, new)), (len(old), len(new))
    if len(old) == len(new) and none_moved(found):
        return _Shares.whole({code: code for code in range(len(old))}, shape)
    exact, targets = LabelIndex(old).by_value, {}
    # Of "a" and "A", the one that is spelled as before is the old state.
    for code in sorted(range(len(new)), key=lambda code: value_key(new[code]) not in exact):
        if found[code] is not None:
            targets.setdefault(found[code], code)
    return _Shares.whole(targets, shape)


def _by_overlap(name: str, old: Labels, new: Labels) -> _Shares:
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
    rows, columns = _touching(before, after)
    (low, high), (start, stop) = before[:, rows], after[:, columns]
    within = (start <= low) & (high <= stop) & (low < high)
    partly = (np.maximum(low, start) < np.minimum(high, stop)) & ~within
    if len(endless := rows[partly & (np.isinf(low) | np.isinf(high))]):
        raise ModelError(
            f"The table of {name!r} does not say how the infinite band {old[endless[0]]!r} "
            "divides. Give the bands labels of their own first, and keep that label for one part."
        )
    with np.errstate(invalid="ignore", divide="ignore"):
        overlap = (np.minimum(high, stop) - np.maximum(low, start)) / (high - low)
    points = (low == high) & (second.codes(low) == columns)
    fractions = np.where(partly, overlap, within | points)
    some = fractions > 0
    return _Shares(rows[some], columns[some], fractions[some], (len(old), len(new)))


def _touching(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of each pair of an old and a new band that overlap or share an edge.

    Args:
        before, after: (2, bands): the lower and the upper edge of each old and each new band.
    """
    rising = np.lexsort(after)
    firsts = after[1, rising].searchsorted(before[0], "left")
    counts = after[0, rising].searchsorted(before[1], "right") - firsts
    return np.arange(len(counts)).repeat(counts), rising[ranges(firsts, counts)]
