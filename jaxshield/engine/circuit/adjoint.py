"""The derivative of a circuit, as another circuit: reverse-mode differentiation.

Each term c += a * b gives the terms a' += c' * b and b' += c' * a, where x' is the derivative of
the weighted results by x. The outcome can be differentiated again, so the kernels give derivatives
of any order without knowing of them.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxshield.engine.circuit.circuit import (
    FIRST_INPUT,
    MINUS_ONE,
    ONE,
    ZERO,
    Circuit,
    Input,
    InputKind,
    Readout,
    ResultEntries,
    Stage,
    TermGroup,
    given_input,
    paired,
)
from jaxshield.engine.circuit.sparse import stable_order


class Derivative(NamedTuple):
    """The arguments of `adjoint` in hashable form, with `wanted` as pairs (operand, length)."""

    wanted: tuple[tuple[int, int], ...]
    seeded: tuple[int, ...]

    @property
    def operands(self) -> list[int]:
        """The operands that it differentiates by."""
        return [operand for operand, _ in self.wanted]


def adjoint(circuit: Circuit, wanted: Mapping[int, int], seeded: Sequence[int]) -> Circuit:
    """The circuit of a vector-Jacobian product.

    Args:
        wanted: `{operand: length}`. Each gives a result: the derivative by its first entries.
        seeded: 0 for the log mass, and 1 + i for result i. Each adds an operand: its cotangent.
    """
    tape = _Tape(circuit)
    seeds = [tape.seed(number) for number in seeded]
    varied = {
        operand: [x.only(x.places < length) for x in circuit.inputs if x.operand == operand]
        for operand, length in wanted.items()
    }
    derivative_of = tape.reverse(
        np.hstack(seeds), [x for inputs in varied.values() for x in inputs]
    )
    results = []
    for operand, length in wanted.items():
        # By a logarithm, the derivative is that by the value times the value.
        outputs = [
            ResultEntries(
                x.kind,
                paired(derivative_of[x.slots], np.where(x.logs, x.slots, ONE)),
                x.places,
                x.keys,
            )
            for x in varied[operand]
        ]
        if circuit.by_row[operand]:
            slots, places = paired(np.full(length, ZERO), ONE), np.arange(length, dtype=np.int32)
            for output in outputs:
                slots[:, output.places] = output.slots
            outputs = [ResultEntries("row", slots, places, places)]
        results.append(Readout(length, circuit.by_row[operand], outputs))
    parts = tape.slots, tuple(tape.by_row), tape.inputs, circuit.strides, tape.batches
    return _without_dead_slots(Circuit(*parts, circuit.roots, results, circuit.boundary))


class _Tape:
    """A circuit while its derivative is added to it."""

    def __init__(self, circuit: Circuit) -> None:
        self.circuit, self.slots, self.by_row = circuit, circuit.slots, list(circuit.by_row)
        self.inputs, self.batches = list(circuit.inputs), list(circuit.batches)

    def _fresh(self, count: int) -> np.ndarray:
        """So many new slots."""
        self.slots += count
        return np.arange(self.slots - count, self.slots, dtype=np.int32)

    def _input(
        self, kind: InputKind, operand: int, places: np.ndarray, keys: np.ndarray
    ) -> np.ndarray:
        """Add an input, and return its slots."""
        if len(places):
            self.inputs.append(given_input(kind, operand, self.slots, places, keys))
        return self._fresh(len(places))

    def _multiply(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The slots of the products a * b, with new terms unless b is 1 or a is 0."""
        products, needed = a.copy(), (b != ONE) & (a != ZERO)
        products[needed] = self._fresh(int(needed.sum()))
        self.batches.append(TermGroup(Stage.DERIVATIVE, np.array([products, a, b])[:, needed]))
        return products

    def _invert(self, slots: np.ndarray) -> np.ndarray:
        """The slots of 1 over each of these."""
        distinct, places = np.unique(slots, return_inverse=True)
        # An unused slot below each inverse, which `_through_inverses` needs.
        self._fresh(len(distinct))
        return self._input("inverse", -1, distinct, distinct)[places]

    def seed(self, number: int) -> np.ndarray:
        """Take a result's cotangent as an operand. Returns terms (x, y, z) for x' += y * z."""
        operand, roots = len(self.by_row), self.circuit.roots
        self.by_row.append(not number or self.circuit.results[number - 1].by_row)
        if not number:
            first = np.zeros(1, np.int32)
            weights = self._input("row", operand, first, first).repeat(len(roots))
            seeds = np.array([roots, weights, self._invert(roots)])
            if len(self.circuit.boundary):
                return np.hstack([seeds, self._through_core(seeds)])
            return seeds
        seeds = [np.zeros((3, 0), np.int32)]
        for kind, (a, b), places, keys in self.circuit.results[number - 1].outputs:
            entries = self._multiply(a, self._invert(b) if kind == "ratio" else b)
            weights = self._input("row" if kind == "ratio" else kind, operand, places, keys)
            seeds.append(np.vstack([entries, paired(weights, ONE)]))
        return np.hstack(seeds)

    def _through_core(self, seeds: np.ndarray) -> np.ndarray:
        """The seeds of the boundary, from that of the core's mass, which is the last root.

        A core gives its gradient and no more, so this holds for one derivative of the log mass.
        """
        boundary, weight = self.circuit.boundary, self._multiply(seeds[1, -1:], seeds[2, -1:])
        places = np.flatnonzero(boundary).astype(np.int32)
        gradient = self._input("core", -1, places, places)
        return np.array([boundary[places], gradient, weight.repeat(len(places))])

    def _through_inverses(self) -> list[np.ndarray]:
        """Terms whose reversal carries derivatives through r = 1 / z, as z' += (r' * r) * -r.

        The brackets matter, as r * r alone could overflow. The product r' * r needs a slot, and
        gets that of the derivative of an unused slot u below r. So the terms are r += u * r and u
        += z * -r. They are never run, and only their first factors are differentiated.
        """
        batches = []
        for _, _, r, z, _, _ in (x for x in self.inputs if x.kind == "inverse"):
            between, negated = r - len(r), self._multiply(r, np.full_like(r, MINUS_ONE))
            batches += [np.array([between, z, negated]), np.array([r, between, r])]
        return batches

    def reverse(self, seeds: np.ndarray, varied: list[Input]) -> np.ndarray:
        """Add the backward pass. Returns for each slot the slot of its derivative.

        Args:
            seeds: as `seed` gives them.
            varied: the inputs to differentiate by.
        """
        inverting = self._through_inverses()
        order = [(batch.terms, True) for batch in self.batches if batch.stage < Stage.DERIVATIVE]
        order += [(terms, False) for terms in inverting]
        order += [(batch.terms, True) for batch in self.batches if batch.stage == Stage.DERIVATIVE]
        # Mark the slots that depend on those inputs, and the inputs whose derivatives are summed
        # over the rows.
        varies, summed = np.zeros(self.slots, bool), np.zeros(self.slots, bool)
        for factor in varied:
            varies[factor.slots], summed[factor.slots] = True, factor.kind == "shared"
        for (c, a, b), both in order:
            varies[c[varies[a] | (both & varies[b])]] = True

        # A term (x, c, y) stands for x' += c' * y. Only the seeds name the weight itself.
        seeds = seeds[:, varies[seeds[0]]]
        reached, found = np.zeros(self.slots, bool), []
        reached[seeds[0]] = True
        for (c, a, b), both in reversed(order):
            live = reached[c]
            for factor, other in [(a, b), (b, a)][: 1 + both]:
                found.append(np.array([factor, c, other]).compress(live & varies[factor], axis=1))
                reached[found[-1][0]] = True

        # Derivatives take slots in the reverse order, so that each reads only lower ones.
        top = 2 * self.slots - 1
        terms = np.hstack([seeds, *found])
        terms[0], terms[1, seeds.shape[1] :] = top - terms[0], top - terms[1, seeds.shape[1] :]
        terms = terms.take(stable_order(terms[0]), axis=1)
        # A lone product with 1 is its other operand. Sums over the rows need a slot of their own.
        same = np.arange(top + 1, dtype=np.int32)
        lone = (np.bincount(terms[0], minlength=top + 1)[terms[0]] == 1) & (terms[2] == ONE)
        lone &= ~summed[top - terms[0]]
        copies = terms[0, lone]
        same[copies] = terms[1, lone]
        while not np.array_equal(further := same[same[copies]], same[copies]):
            same[copies] = further
        terms = terms.compress(~lone, axis=1)
        terms[1] = same[terms[1]]
        bounds = np.unique([top + 1 - c[0] for (c, _, _), _ in order if len(c)])
        parts = np.split(terms, terms[0].searchsorted(bounds), axis=1)
        self.batches += [TermGroup(Stage.DERIVATIVE, part) for part in parts]
        self.slots = top + 1
        return np.where(reached, same[: top // 2 : -1], ZERO)


def _without_dead_slots(circuit: Circuit) -> Circuit:
    """The circuit with only the slots that its results depend on, numbered afresh."""
    live = np.zeros(circuit.slots, bool)
    live[:FIRST_INPUT] = live[circuit.roots] = live[circuit.boundary] = True
    for output in (output for result in circuit.results for output in result.outputs):
        live[output.slots] = True
    inverses, kept = [x for x in circuit.inputs if x.kind == "inverse"], []
    for late in True, False:
        for stage, terms in reversed(circuit.batches):
            if (stage == Stage.DERIVATIVE) == late and (used := live[terms[0]]).any():
                kept.append(TermGroup(stage, terms if used.all() else terms.compress(used, axis=1)))
                live[kept[-1].terms[1:]] = True
        for inverse in inverses if late else ():
            live[sources := inverse.places[live[inverse.slots]]] = True
            live[inverse.slots[0] - 1 - np.arange(len(sources))] = True  # See `_through_inverses`.
    new = live.cumsum(dtype=np.int32) - 1
    inputs = [x.only(live[x.slots]) for x in circuit.inputs if live[x.slots].any()]
    return circuit._replace(inputs=inputs, batches=kept[::-1]).renumbered(new, int(new[-1]) + 1)
