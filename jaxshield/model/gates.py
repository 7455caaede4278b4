"""Voting gates: deterministic tables whose size is linear in the number of parents."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import filterfalse
from numbers import Integral
from typing import Any

import jax
import numpy as np

from jaxshield.errors import ModelError, listing
from jaxshield.model.alignment import AxisLabels, Labels, label_order, new_order
from jaxshield.model.arrays import check_rows
from jaxshield.model.labels import LabelIndex, one_or_many, state_mask
from jaxshield.tracing import is_traced


@jax.tree_util.register_static
@dataclass(frozen=True, repr=False)
class KOfN:
    """What `k_of_n` returns. It has no numbers to fit or trace, so it is a pytree without leaves.

    Attributes:
        k, others, negated: the arguments of `k_of_n`.
        state: the labels that count in any parent, if they were given for all alike.
        labels: for each parent, the labels that count. A parent with none has no effect.
        names: the parent that each of `labels` is for, until a `Node` has put them in its order.
    """

    k: int
    state: Labels | None
    labels: tuple[Labels, ...] = ()
    names: Labels | None = None
    others: tuple[float, ...] = (1.0,)
    negated: bool = False

    def __repr__(self) -> str:
        unseen, idle = len(self.others) - 1, self.labels.count(())
        text = f"{self.k}" + f" of {len(self.labels) - idle} parents" * bool(self.labels)
        text += f" and {unseen} unseen" * bool(unseen) + f", {idle} not counted" * bool(idle)
        return f"k_of_n({text}{', negated' * self.negated})"

    def without_labels(
        self, name: str, states: Labels, parents: Sequence[str]
    ) -> tuple["KOfN", None]:
        """As for `NoisyMax`: this gate with its `labels` in the order of `parents`."""
        what, labels = f"k_of_n of {name!r}", self.labels
        if len(states) != 2:
            raise ModelError(f"{what} needs two states, but the node has {listing(states)}.")
        if self.names:
            labels = tuple([labels[p] for p in label_order(self.names, "parent", parents, what)])
        elif len(labels) != len(parents):
            if self.state is None:
                raise ModelError(
                    f"{what} names the states that count for {len(labels)} parents, but the node "
                    f"has {len(parents)}. Give it a new k_of_n(k, {{parent: label}})."
                )
            labels = (self.state,) * len(parents)
        most = sum(map(bool, labels)) + len(self.others) - 1
        if self.k > most:
            raise ModelError(
                f"{what} asks for at least {self.k} of {most} parents, which can never hold. "
                "Lower k, or add parents."
            )
        return replace(self, labels=labels, names=None), None

    def moved(self, old: Sequence[str], new: Sequence[str], reversed_states: bool) -> "KOfN":
        """The gate for a node whose parents change from `old` to `new`.

        If their number is the same, a new parent takes the labels of one that has gone. Otherwise
        it takes `state`. `reversed_states` says that the node's two states change places.
        """
        known, labels = dict(zip(old, self.labels, strict=True)), ()
        if len(old) == len(new):
            spare = filterfalse(set(new).__contains__, old)
            labels = tuple([known[parent if parent in known else next(spare)] for parent in new])
        elif self.state is not None or known.keys() >= set(new):
            labels = tuple([known.get(parent, self.state or ()) for parent in new])
        return replace(self, labels=labels or self.labels, negated=self.negated != reversed_states)

    def bind(
        self,
        name: str,
        states: Mapping[str, Labels],
        parents: Sequence[str],
        former: AxisLabels | None = None,
    ) -> "KOfN":
        """This gate with each label as its parent spells it.

        Args:
            former: the parents' states when the gate was last bound, to follow renamed labels.
        """
        spelled = []
        for place, (parent, labels) in enumerate(zip(parents, self.labels, strict=True)):
            new, old = states[parent], former[place] if former else None
            what = f"k_of_n of {name!r} was made when the states of {parent!r}"
            in_place = old and len(old) == len(new) and new_order(old, new, what) is None
            index = LabelIndex(old if old and in_place else new)
            complaint = f"k_of_n of {name!r} counts"
            spelled.append(tuple([new[n] for n in index.positions(labels, parent, complaint)]))
        return replace(self, labels=tuple(spelled))

    def masks(self, states: Sequence[Labels]) -> list[np.ndarray]:
        """For each parent, given its states, which of them count."""
        return [state_mask(*pair) for pair in zip(states, self.labels, strict=True)]

    def chances(self, counts: np.ndarray) -> np.ndarray:
        """(*counts.shape, 2): the node's distribution, given how many of its parents count."""
        others = np.array(self.others)
        # Both tails are summed, as taking one from 1 would lose a small probability.
        reached = np.append(others[::-1].cumsum()[::-1], 0)
        missed = np.append(0, others.cumsum())
        lacking = np.clip(self.k - counts, 0, len(others))
        sides = np.stack([reached, missed][:: -1 if self.negated else 1], axis=-1)
        return (sides / sides.sum(axis=-1, keepdims=True))[lacking]

    def in_full(self, states: Sequence[Labels]) -> np.ndarray:
        """The table with an axis for each parent, given their states."""
        return self.chances(np.asarray(sum(np.ix_(*[1 * mask for mask in self.masks(states)]))))


def k_of_n(k: int, state: Any, *, others: Any = None, negated: bool = False) -> KOfN:
    """A table for a node that is in its first state when at least `k` parents are in `state`.

    Otherwise the node is in its second state. k = 1 is an OR gate, and k = n an AND gate. The table
    is never written out: a query takes about n min(k, n - k + 1)^2 steps. `fit` leaves it as it is.

    Args:
        state: a label or a list of labels, or `{parent: label or labels}` where parents differ.
        others: the probabilities of 0, 1, 2, ... further votes, from parts that have no nodes and
            are independent of the parents. `without_arc` sets this.
        negated: swap the node's two states, for a NOR or NAND gate.

    Example:
        >>> pumps = [js.Node(name, ["failed", "works"], table=[0.1, 0.9]) for name in "ABC"]
        >>> plant = js.Node("Plant", ["down", "up"], ["A", "B", "C"], js.k_of_n(2, "failed"))
        >>> js.marginals(js.Network([*pumps, plant]))["Plant"].round(3).tolist()
        [0.028, 0.972]
    """
    if not isinstance(k, Integral) or isinstance(k, bool) or int(k) < 1:
        raise ModelError(f"k_of_n takes a whole number k of at least 1, not {k!r}.")
    chances = check_rows([1.0] if others is None else others, "The others= of k_of_n")
    if is_traced(chances) or chances.ndim != 1:
        raise ModelError("The others= of k_of_n must be one list of concrete probabilities.")
    gate = KOfN(int(k), None, others=tuple(chances.tolist()), negated=bool(negated))
    if hasattr(state, "items"):
        by_parent = dict(state.items())
        labels = tuple(map(one_or_many, by_parent.values()))
        return replace(gate, labels=labels, names=tuple(by_parent))
    if state is None or not one_or_many(state):
        raise ModelError("k_of_n has no state to count. Name at least one.")
    return replace(gate, state=one_or_many(state))
