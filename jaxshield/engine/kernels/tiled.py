"""Running a circuit on a GPU: in tiles of terms that do not depend on each other."""

from itertools import accumulate, pairwise
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxshield.engine.circuit.circuit import SPARE, ZERO, Circuit, Stage
from jaxshield.engine.kernels.arithmetic import UNCHECKED, WideValue, pick, shift, widen
from jaxshield.tracing import Array

_TILE_ENTRIES = 2**24


def encode(circuit: Circuit, lanes: int) -> tuple[np.ndarray, list[range]]:
    """Tiles (tiles, 3, width) that read only what earlier ones complete, and each stage's."""
    depths, levels = np.zeros(circuit.slots, np.int32), dict[tuple[int, int], list[np.ndarray]]()
    for stage, terms in circuit.batches:
        depths[terms[0]] = depth = depths[terms[1:]].max() + 1
        levels.setdefault((stage, int(depth)), []).append(terms)
    width = max(8, min(_TILE_ENTRIES // lanes, circuit.terms // (2 * len(levels) + 1)))
    padding = np.repeat(np.array([[SPARE], [ZERO], [ZERO]], np.int32), width, axis=1)
    parts, counts = [padding[:, :0]], [0] * len(Stage)
    for (stage, _), terms in sorted(levels.items()):
        total = sum(part.shape[1] for part in terms)
        parts += [*terms, padding[:, : -total % width]]
        counts[stage] -= -total // width
    tiles = np.concatenate(parts, axis=1).reshape(3, -1, width).transpose(1, 0, 2).copy()
    return tiles, [range(*pair) for pair in pairwise([0, *accumulate(counts)])]


def run(slots: Any, code: Array, stretch: range, maximise: bool = False) -> Any:
    """The slots, (slots, lanes), after a stretch of tiles. Those that it writes must hold 0."""

    def join(array: Any, targets: Array, terms: Array) -> Array:
        return (array.at[targets].max if maximise else array.at[targets].add)(terms, **UNCHECKED)

    def step(number: Array, slots: Any) -> Any:
        targets, left, right = jnp.asarray(code)[number]
        a, b = pick(slots, left), pick(slots, right)
        if not isinstance(slots, WideValue):
            return join(slots, targets, a * b)
        product = widen(a.mantissa * b.mantissa, a.exponent + b.exponent)
        before = pick(slots, targets)
        mantissas, exponents = map(jnp.asarray, slots)
        exponents = exponents.at[targets].max(product.exponent, **UNCHECKED)
        after = pick(exponents, targets)
        rescaled = shift(before.mantissa, before.exponent - after)
        mantissas = mantissas.at[targets].set(rescaled, **UNCHECKED)
        terms = shift(product.mantissa, product.exponent - after)
        return WideValue(join(mantissas, targets, terms), exponents)

    return lax.fori_loop(stretch.start, stretch.stop, step, slots) if stretch else slots
